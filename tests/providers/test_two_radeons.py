"""A Ryzen's integrated Radeon beside a Radeon card."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from support.harness import RELEASES, app, check, finish, released, said, start_app, text
from support.models import expected

from mxr_cache.gpus import driver_version


def gpus_of(result):
    return [(gpu["adapter"], gpu["device"], gpu["used"]) for gpu in result.json["provider"]["gpus"]]


def test_the_report_names_both_and_how_to_pick_the_card(machine, model):
    backend = machine("0i,1,2m")
    lines = [line for line in text(backend, model, "--mode=cache_dir").out.splitlines() if line.startswith("GPU ")]
    assert (
        "gfx1036, adapter 0: used (--device 0)" in lines[0] and "adapter 1: not used; --device 1 picks it" in lines[1]
    )
    assert "adapter 2: cannot be used. It is a mirror" in lines[2]
    result = check(backend, model, "--mode=cache_dir", "--device=1")
    assert gpus_of(result) == [(0, 0, False), (1, 1, True), (2, None, False)]
    assert result.json["provider"]["gpus"][1].keys() >= {"name", "arch", "driver"}


@pytest.mark.parametrize("onnxruntime", ["1.30.1", "1.32.0"])
@pytest.mark.parametrize(("gpus", "hip_reversed"), [("0i,1", "1"), ("1,0i", ""), ("1,0i", "1")])
@pytest.mark.sampled
def test_the_card_is_reached_whichever_way_windows_and_hip_order_them(machine, model, gpus, hip_reversed, onnxruntime):
    backend = machine(gpus, onnxruntime=onnxruntime, STANDIN_HIP_REVERSED=hip_reversed)
    result = check(backend, model, "--mode=safe", "--device=1")
    assert result.code == 0 and gpus_of(result) == [(0, 0, False), (1, 1, True)]
    assert backend.events("computing on adapter 1") and not backend.events("computing on adapter 0")


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("boots", [("0i,1", "1,0i"), ("1,0i", "0i,1")])
@pytest.mark.sampled
def test_an_application_keeps_its_gpu_and_its_entry_when_a_reboot_changes_the_order(
    machine, model, cache, boots, device
):
    seen = [app(machine(gpus, onnxruntime="1.32.0"), model, cache, device=device) for gpus in boots]
    assert [(one["outcomes"], one["y"], one["restored"]) for one in seen] == [
        ([outcome], [expected(0)], True) for outcome in ("miss", "hit")
    ]
    assert not machine("").events(f"computing on adapter {1 - device}") and machine("").events("trial") == 1


def test_an_entry_from_when_the_other_gpu_was_dropped_stays_a_hit(machine, model, cache):
    backend = machine("0i,1", onnxruntime="1.32.0", STANDIN_HIP_REVERSED="1")
    app(released(backend, RELEASES[1]), model, cache)
    assert [app(backend, model, cache, device=device)["outcomes"] for device in (0, 1)] == [["hit"]] * 2
    assert not backend.events("computing on adapter 0")


def test_the_users_own_choice_of_visible_gpus_stands(machine, model):
    result = check(machine("0i,1", onnxruntime="1.32.0", HIP_VISIBLE_DEVICES="1"), model, "--mode=cache_dir")
    assert result.code == 0 and gpus_of(result) == [(1, 0, True)]


@pytest.mark.quick
def test_a_gpu_without_kernels_is_passed_over_before_the_long_compile(machine, model, cache):
    backend = machine("0i,1", STANDIN_NO_CONV="gfx1036")
    result = check(backend, model, "--mode=cache_dir")
    assert result.code == 0 and gpus_of(result) == [(0, None, False), (1, 1, True)] and backend.events("compile") == 2
    assert "MIGraphX could not compile" in result.json["provider"]["gpus"][0]["reason"]
    assert said(app(backend, model, cache), "Running on device 1")


def test_a_device_that_is_not_there_lists_those_that_are(machine, model):
    assert "--device 1 is " in check(machine("0i,1"), model, "--device=2").json["error"]


@pytest.mark.parametrize("gpus", ["0i,1", "0,1"])
def test_a_process_that_hip_shows_one_gpu_never_passes_it_off_as_the_other(machine, model, cache, gpus):
    backend = machine(gpus, onnxruntime="1.32.0", STANDIN_HIP_REVERSED="1")
    assert [app(backend, model, cache, device=device)["outcomes"] for device in (0, 1)] == [["miss"]] * 2
    both = finish(start_app(backend, model, cache, scenario="variants", changes=[{"device": 0}, {"device": 1}]))
    assert "Use that GPU from a process of its own" in both.err.splitlines()[-1]


@pytest.mark.quick
def test_the_driver_is_that_of_the_display_adapter_with_the_gpus_name(monkeypatch):
    adapters = {"0000": ("Another", "1.0"), "0002": ("A Radeon", "32.0")}

    def open_key(_, path):
        if path[-4:] not in adapters:
            raise FileNotFoundError
        return nullcontext(dict(zip(("DriverDesc", "DriverVersion"), adapters[path[-4:]], strict=True)))

    registry = SimpleNamespace(HKEY_LOCAL_MACHINE=0, OpenKey=open_key, QueryValueEx=lambda key, name: (key[name], 1))
    monkeypatch.setitem(sys.modules, "winreg", registry)
    monkeypatch.setattr("mxr_cache.gpus.sys", SimpleNamespace(platform="win32"))
    assert [driver_version(name) for name in ("A Radeon", "None such")] == ["32.0", None]
