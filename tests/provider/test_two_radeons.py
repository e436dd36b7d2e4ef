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
from mxr_cache.provider import discovery
from mxr_cache.provider.machine import driver_version, may_have_radeon
from mxr_cache.provider.setup import DeviceRequest

BEFORE_CARDS_CAME_FIRST = "f159c42"


def gpus_of(result):
    return [(gpu["adapter"], gpu["device"], gpu["used"]) for gpu in result.json["provider"]["gpus"]]


def test_the_report_names_both_and_how_to_pick_the_other(machine, model):
    backend = machine("0i,1,2m")
    lines = [line for line in text(backend, model, "--mode=cache_dir").out.splitlines() if line.startswith("GPU ")]
    assert "gfx1036, adapter 0: not used; --device 0 picks it" in lines[0]
    assert "adapter 1: used (--device 1)" in lines[1]
    assert "adapter 2: cannot be used. It is a mirror" in lines[2]
    result = check(backend, model, "--mode=cache_dir", "--device=0")
    assert gpus_of(result) == [(0, 0, True), (1, 1, False), (2, None, False)]
    assert result.json["provider"]["gpus"][1].keys() >= {"name", "arch", "driver"}


@pytest.mark.parametrize("onnxruntime", ["1.30.1", "1.32.0"])
@pytest.mark.parametrize(("gpus", "hip_reversed"), [("0i,1", "1"), ("1,0i", ""), ("1,0i", "1")])
def test_the_card_is_reached_whichever_way_windows_and_hip_order_them(machine, model, gpus, hip_reversed, onnxruntime):
    backend = machine(gpus, onnxruntime=onnxruntime, STANDIN_HIP_REVERSED=hip_reversed)
    result = check(backend, model, "--mode=safe")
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
    result = check(backend, model, "--mode=cache_dir", "--device=0")
    assert result.code == 0 and gpus_of(result) == [(0, None, False), (1, 1, True)] and backend.events("compile") == 2
    assert "MIGraphX could not compile" in result.json["provider"]["gpus"][0]["reason"]
    assert "Running on device 1" in app(backend, model, cache, device=0).log


@pytest.mark.parametrize(("gpus", "adapter"), [("0,1i", 0), ("0i,1,2", 1), ("0,1", 0), ("0i", 0)])
def test_the_default_is_the_first_card_or_else_the_integrated_gpu(machine, model, gpus, adapter):
    found = gpus_of(check(machine(gpus), model, "--mode=cache_dir"))
    assert [gpu for gpu, _, used in found if used] == [adapter]


@pytest.mark.parametrize(("gpus", "adapter"), [("0i,1", 0), ("0i,1,2", 2)])
def test_the_default_goes_on_from_a_card_that_fails_and_device_1_does_not(machine, model, cache, gpus, adapter):
    backend = machine(gpus, STANDIN_FAULT="error:run on adapter 1")
    cold, warm = (app(backend, model, cache) for _ in range(2))
    assert "Passed over" in cold.log and "adapter 1" in cold.log and (warm.outcomes, warm.children) == (["hit"], 0)
    assert f"Running on device {adapter}" in warm.log and "device 1 failed" in warm.log
    with pytest.raises(UserError, match="adapter 1"):
        app(backend, model, cache, device=1)


def test_where_every_gpu_fails_each_is_named_and_the_card_first(machine, model):
    error = check(machine("0i,1", STANDIN_FAULT="error:run"), model).json["error"]
    assert error.index("adapter 1 (") < error.index("adapter 0 (")


@pytest.mark.parametrize("devices", [(None, 1), (1, None)])
@pytest.mark.parametrize(("gpus", "onnxruntime"), [("0i,1", "1.30.1"), ("1,0i", "1.32.0")])
def test_the_default_shares_the_cards_entry_whatever_adapter_0_has(machine, model, cache, gpus, onnxruntime, devices):
    backend = machine(gpus, onnxruntime=onnxruntime)
    seen = [app(backend, model, cache, device=device) for device in (0, *devices, None, 0)]
    assert [one.outcomes for one in seen[:2]] == [["miss"]] * 2
    assert [(one.outcomes, one.children) for one in seen[2:]] == [(["hit"], 0)] * 3


def test_a_card_that_is_added_later_takes_over(machine, model, cache):
    assert [app(machine(gpus), model, cache).outcomes for gpus in ("0i", "0i,1")] == [["miss"]] * 2
    assert machine("").events("computing on adapter 1")


@pytest.mark.parametrize(("gpus", "onnxruntime"), [("0", "1.30.1"), ("0i", "1.30.1"), ("1m,0i", "1.32.0")])
def test_one_gpu_keeps_what_was_stored_before_cards_came_first(machine, model, cache, gpus, onnxruntime):
    backend = machine(gpus, onnxruntime=onnxruntime)
    harness.app(released(backend, BEFORE_CARDS_CAME_FIRST), model, cache)
    seen = [app(backend, model, cache, device=device) for device in (None, 0, None)]
    assert [(one.outcomes, one.children) for one in seen] == [(["hit"], 1), (["hit"], 0), (["hit"], 0)]  # one check
    assert backend.events("compile") == 1


@pytest.mark.parametrize(
    ("gpus", "onnxruntime", "hip_reversed"), [("0i,1", "1.30.1", ""), ("1,0i", "1.32.0", ""), ("0i,1", "1.32.0", "1")]
)
def test_what_was_stored_for_adapter_0_serves_device_0_and_not_the_default(
    machine, model, cache, registry, gpus, onnxruntime, hip_reversed
):
    registry |= {f"000{n}": {"MatchingDeviceId": f"PCI\\VEN_1002&DEV_000{n}"} for n in (0, 1)}
    backend = machine(gpus, onnxruntime=onnxruntime, STANDIN_HIP_REVERSED=hip_reversed)
    harness.app(released(backend, BEFORE_CARDS_CAME_FIRST), model, cache)
    seen = [app(backend, model, cache, device=device) for device in (0, None, None, 1, 0)]
    assert [one.outcomes for one in seen] == [["hit"], ["miss"], ["hit"], ["hit"], ["hit"]]
    assert backend.events("compile") == 2 and backend.events("computing on adapter 1")


@pytest.mark.parametrize("stored_for", [0, 1])
def test_what_was_stored_on_the_card_serves_the_default(machine, model, cache, stored_for):
    backend = machine("0i,1", STANDIN_NO_CONV="gfx1036")
    harness.app(released(backend, BEFORE_CARDS_CAME_FIRST), model, cache, device=stored_for)
    app(backend, model, cache)
    seen = app(backend, model, cache)
    assert (seen.outcomes, seen.children, backend.events("compile")) == (["hit"], 0, 1)


@pytest.mark.parametrize(("fault", "is_tried_again"), [("no_memory", True), ("error", False)])
def test_a_gpu_that_was_busy_once_is_tried_again(machine, model, cache, fault, is_tried_again):
    backend = machine("0,1")
    assert "device 0 failed" in app(backend.with_env(STANDIN_FAULT=f"{fault}:run on adapter 0"), model, cache).log
    assert ("device 0 failed" not in app(backend, model, cache).log) == is_tried_again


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
    monkeypatch.setattr("mxr_cache.provider.machine.sys", SimpleNamespace(platform="win32"))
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


def test_with_no_radeon_no_process_looks_for_one(registry, monkeypatch):
    registry["0000"] = {"MatchingDeviceId": "PCI\\VEN_10DE&DEV_2684"}
    monkeypatch.setattr(discovery, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(discovery, "find_packages", list)
    monkeypatch.setattr(discovery, "ask_powershell", lambda: asked.append(True) or [])
    asked = []
    assert discovery.find_plugins(DeviceRequest()) == ([], ["Windows lists no AMD GPU"]) and not asked
    registry["0001"] = {"MatchingDeviceId": "PCI\\VEN_1002&DEV_744C"}
    assert not discovery.find_plugins(DeviceRequest())[0] and asked
