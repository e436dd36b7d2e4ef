"""A Ryzen's integrated Radeon beside a Radeon card."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from check.pretend import app, check, process, text
from support import harness
from support.harness import RELEASES, released
from support.models import expected

from mxr_cache import UserError, cached_session
from mxr_cache.provider.gpus import driver_version, may_have_radeon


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
def test_the_card_is_reached_whichever_way_windows_and_hip_order_them(machine, model, gpus, hip_reversed, onnxruntime):
    backend = machine(gpus, onnxruntime=onnxruntime, STANDIN_HIP_REVERSED=hip_reversed)
    result = check(backend, model, "--mode=safe", "--device=1")
    assert result.code == 0 and gpus_of(result) == [(0, 0, False), (1, 1, True)]
    assert backend.events("computing on adapter 1") and not backend.events("computing on adapter 0")


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("boots", [("0i,1", "1,0i"), ("1,0i", "0i,1")])
def test_an_application_keeps_its_gpu_and_its_entry_when_a_reboot_changes_the_order(
    machine, model, cache, boots, device
):
    seen = [app(machine(gpus, onnxruntime="1.32.0"), model, cache, device=device) for gpus in boots]
    assert [(one.outcomes, one.y, one.restored) for one in seen] == [
        ([outcome], expected(0), True) for outcome in ("miss", "hit")
    ]
    assert not machine("").events(f"computing on adapter {1 - device}") and machine("").events("trial") == 1


def test_an_entry_from_when_the_other_gpu_was_dropped_stays_a_hit(machine, model, cache):
    backend = machine("0i,1", onnxruntime="1.32.0", STANDIN_HIP_REVERSED="1")
    harness.app(released(backend, RELEASES[1]), model, cache)
    assert app(backend, model, cache, device=1).outcomes == ["hit"] and backend.events("compile") == 1
    assert not backend.events("computing on adapter 0")


def test_the_users_own_choice_of_visible_gpus_stands(machine, model):
    result = check(machine("0i,1", onnxruntime="1.32.0", HIP_VISIBLE_DEVICES="1"), model, "--mode=cache_dir")
    assert result.code == 0 and gpus_of(result) == [(1, 0, True)]


def test_a_gpu_without_kernels_is_passed_over_before_the_long_compile(machine, model, cache):
    backend = machine("0i,1", STANDIN_NO_CONV="gfx1036")
    result = check(backend, model, "--mode=cache_dir")
    assert result.code == 0 and gpus_of(result) == [(0, None, False), (1, 1, True)] and backend.events("compile") == 2
    assert "MIGraphX could not compile" in result.json["provider"]["gpus"][0]["reason"]
    assert "Running on device 1" in app(backend, model, cache).log


def test_a_device_that_is_not_there_lists_those_that_are(machine, model):
    assert "--device 1 is " in check(machine("0i,1"), model, "--device=2").json["error"]


@pytest.mark.parametrize("gpus", ["0i,1", "0,1"])
def test_a_process_that_hip_shows_one_gpu_never_passes_it_off_as_the_other(machine, model, cache, gpus):
    backend = machine(gpus, onnxruntime="1.32.0", STANDIN_HIP_REVERSED="1")
    assert [app(backend, model, cache, device=device).outcomes for device in (0, 1)] == [["miss"]] * 2
    with process(harness.environment(backend.env)):
        cached_session(model, cache, device=0, **backend.keywords)
        with pytest.raises(UserError, match="Use that GPU from a process of its own"):
            cached_session(model, cache, device=1, **backend.keywords)


@pytest.fixture
def registry(monkeypatch):
    """Windows' keys of display adapters: fill it with the values of each."""
    adapters = {}

    def open_key(_, path):
        if path[-4:] not in adapters:
            raise FileNotFoundError
        return nullcontext([(*item, 1) for item in adapters[path[-4:]].items()])

    winreg = SimpleNamespace(HKEY_LOCAL_MACHINE=0, OpenKey=open_key, EnumValue=list.__getitem__)
    winreg.QueryInfoKey = lambda key: (0, len(key), 0)
    monkeypatch.setitem(sys.modules, "winreg", winreg)
    monkeypatch.setattr("mxr_cache.provider.gpus.sys", SimpleNamespace(platform="win32"))
    return adapters


def test_the_driver_is_that_of_the_display_adapter_with_the_gpus_name(registry):
    registry["0000"] = {"DriverDesc": "Another", "DriverVersion": "1.0"}
    registry["0002"] = {"DriverDesc": "A Radeon", "DriverVersion": "32.0"}
    assert [driver_version(name) for name in ("A Radeon", "None such")] == ["32.0", None]


@pytest.mark.parametrize(("vendors", "possible"), [([], True), (["10de"], False), (["8086", "1002"], True)])
def test_only_a_pc_with_other_vendors_gpus_alone_is_known_to_have_no_radeon(registry, vendors, possible):
    for number, vendor in enumerate(vendors):
        registry[f"{number:04}"] = {"MatchingDeviceId": f"pci\\ven_{vendor}&dev_0001"}
    assert may_have_radeon() == possible
