"""Choosing a library and a GPU, on the stand-in for published Radeon machines and for each release."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from check.pretend import app, check, python, standin_module, text
from support import harness, models
from support.harness import entries
from support.models import expected

from mxr_cache import UserError

NEWEST = "1.32.0"


@pytest.mark.parametrize(
    ("gpus", "release", "onnxruntime", "library", "passed_over"),
    [
        pytest.param("1m,0", "2610.2", "1.30.1", "amdgpu-ep", "adapter 1: a mirror", id="A"),
        pytest.param("1m,0i", "2610.2", "1.25.2", "amdgpu-ep", "adapter 1: a mirror", id="B"),
        pytest.param("0,1,2i", "2609", "1.25.2", "amdgpu-ep", "", id="C"),
        pytest.param("0,2i", "2609", "1.27.1", "amdgpu-ep", "", id="D, the card first"),
        pytest.param("2i,0", "2609", "1.27.1", "migraphx-backend", "Failed to find allocator", id="D, the card last"),
        pytest.param("1m,0", "2610.2", NEWEST, "migraphx-backend", "From 1.31", id="A on the newest onnxruntime"),
        pytest.param("0,1,2i", "2609", NEWEST, "migraphx-backend", "From 1.31", id="C on the newest onnxruntime"),
        pytest.param("0", "2608", NEWEST, "migraphx-backend", "From 1.31", id="2608 on the newest onnxruntime"),
        pytest.param("1", "2609", "1.30.1", "migraphx-backend", "HIP has no GPU of this number", id="a laptop"),
    ],
)
def test_each_published_machine_works(machine, model, cache, gpus, release, onnxruntime, library, passed_over):
    backend = machine(gpus, release, onnxruntime)
    result = text(backend, model)
    header = {line[:14].strip(): line[14:] for line in result.out.split("\n\n")[0].splitlines()}
    assert result.code == 0 and result.out.count(" yes ") == 3 and backend.events("compile") == 4, result.err
    assert library in header["Library"] and passed_over in header.get("Passed over", "")
    assert bool(passed_over) == ("Passed over" in header) and backend.events("device 1") <= (gpus == "1")
    cold, warm = (app(backend, model, cache) for _ in range(2))
    assert cold.y == warm.y == expected(0) and ("Passed over" in cold.log) == (library != "amdgpu-ep")
    assert (warm.outcomes, warm.children, backend.events("compile")) == (["hit"], 0, 5)


@pytest.mark.parametrize("release", ["2609", "2610.2"])
def test_hip_failure_101_whether_it_aborts_or_raises(machine, model, release):
    result = check(machine("1", release), model, "--mode=cache_dir", "--option=device_id=0")
    assert result.code == 0 and "HIP failure 101" in result.json["notes"][0]


def test_a_gpu_whose_runs_hang_is_named_before_any_compile(tmp_path, model):
    backend = harness.standin(tmp_path / "1.8.57", "migraphx-ep").with_env(STANDIN_FAULT="hang:run")
    result = check(backend, model, "--timeout=2")
    assert result.code == 2 and backend.events("compile") == 0
    assert "passed --timeout" in result.json["error"] and "driver" in result.json["error"]


@pytest.mark.parametrize("folder", ["MicrosoftCorporationII.WinML.AMD.GPU.EP.1.8_1.8.60.0_x64__8wekyb3d8bbwe", "copy"])
def test_too_old_an_onnxruntime_for_the_package_is_named(machine, model, cache, folder):
    backend = machine("0", "2608", "1.24.5", folder)
    result = check(backend, model)
    assert result.code == 2 and "1.24.5" in result.json["error"] and "Update onnxruntime" in result.json["error"]
    if folder != "copy":  # where the package's version is known, even an application is spared the crash
        with pytest.raises(UserError, match=r"needs onnxruntime 1\.27"):
            app(backend, model, cache, frozen=True)


@pytest.mark.parametrize("gpus", ["0,1,2i", "2i,1,0", "3m,1,2i,0"])
def test_device_counts_real_gpus_in_any_order_and_keeps_device_id_in_step(machine, model, gpus):
    backend = machine(gpus)
    assert check(backend, model, "--mode=safe", "--device=1").code == 0
    assert backend.events("device 1") == backend.events("umbrella on adapter 1") >= 4
    assert backend.events("device 0") == 0
    assert "no device 3, only 3" in check(backend, model, "--device=3").json["error"]


def test_a_second_card_on_a_release_that_has_one_allocator(machine, model, cache):
    backend = machine("0,1", "2609")
    seen = app(backend, model, cache, device=1)
    assert seen.y == expected(0) and backend.events("backend on adapter 1") and not backend.events("device 0")
    assert app(backend, model, cache).outcomes == ["miss"]


@pytest.mark.parametrize("fault", ["error", "crash", "wrong", "hang"])
def test_it_moves_on_from_a_gpu_that_fails(machine, model, fault):
    backend = machine("0i,1", STANDIN_FAULT=f"{fault}:run on adapter 0")
    result = check(backend, model, "--mode=cache_dir", "--timeout=2", "--device=0")
    assert result.code == 0 and "integrated" not in result.json["provider"]["device"]
    assert ["adapter 0" in note for note in result.json["notes"]] == [True, True] and backend.events("compile") == 2


def test_only_the_default_and_device_0_give_way_to_another_and_every_start_says_so(machine, model, cache):
    assert check(machine("0,1", STANDIN_FAULT="error:run on adapter 1"), model, "--device=1").code == 2
    backend = machine("0,1", STANDIN_FAULT="error:run on adapter 0")
    for device, outcome in ((0, "miss"), (0, "hit"), (None, "hit")):
        seen = app(backend, model, cache, device=device)
        assert (seen.y, seen.outcomes) == (expected(0), [outcome]) and "Running on device 1" in seen.log


def test_a_package_that_cannot_work_is_never_passed_for_the_cpu(machine, model, cache):
    backend = machine("0,1m", STANDIN_FAULT="error:run")
    assert "driver" in check(backend, model).json["error"]
    with pytest.raises(UserError, match=r"cannot be used\. .*, adapter 0"):  # the GPU is at fault, not onnxruntime
        app(backend, model, cache)
    assert backend.events("compile") == 0


@pytest.mark.parametrize("release", ["2609", "2610.2"])
def test_a_reboot_that_changes_the_order(machine, model, cache, release):
    seen = [app(machine(gpus, release), model, cache) for gpus in ("0,1m", "1m,0", "0,1m", "1m,0")]
    assert [one.y for one in seen] == [expected(0)] * 4
    assert [one.outcomes for one in seen[2:]] == [["hit"]] * 2 and len(entries(cache)) == 1 + (release == "2609")


def test_no_trial_where_adapter_0_is_the_only_entry(machine, model, cache):
    backend = machine("0")
    assert app(backend, model, cache).y == expected(0) and backend.events("trial") == 0


@pytest.mark.parametrize(("gpus", "release"), [("1m,0", "2610.2"), ("1m,0", "2609"), ("1", "2609")])
def test_a_frozen_application_starts_no_child(machine, model, cache, gpus, release):
    seen = app(machine(gpus, release), model, cache, frozen=True)
    assert (seen.y, seen.children) == (expected(0), 0)


def test_options_for_amdgpu_ep_hold_on_its_back_end(machine, model, tmp_path):
    flags = ["--option=profile=migraphx", "--option=ep.migraphx.fp16_enable=1", "--mode=cache_dir", "--out-dir=out"]
    assert check(machine("1m,0", onnxruntime=NEWEST), model, *flags).code == 0
    assert next(tmp_path.glob("out/cache_dir/*.mxr")).read_bytes()[4] == 1  # the stand-in's mark of fp16


def test_the_back_end_is_known_as_amds(machine, model):
    backend = machine("0")
    backend = replace(
        backend, library=backend.library.with_name(backend.library.name.replace("amdgpu-ep", "migraphx-backend"))
    )
    assert check(backend, model, "--provider=amdgpu", "--mode=cache_dir").code == 0


def test_a_true_duplicate_is_told_from_the_allocator_error(standin, model, cache, tmp_path):
    theirs = harness.standin(tmp_path / "theirs").library
    code = """import sys, onnxruntime, mxr_cache
onnxruntime.register_execution_provider_library("AMDGPUExecutionProvider", sys.argv[1])
mxr_cache.cached_session("model.onnx", "cache", ep_library=sys.argv[2])"""
    error = python(standin, code, str(theirs), str(standin.library)).err.splitlines()[-1]
    assert "another library under that name" in error and "1.31" not in error
    error = check(standin.with_env(STANDIN_GPUS="0,1", STANDIN_ONNXRUNTIME=NEWEST), model).json["error"]
    assert "use onnxruntime 1.30" in error and "driver" not in error


def test_2608s_io_binding_is_a_warning(machine, model):
    result = check(machine("0", "2608"), model, "--benchmark=1", "--mode=cache_dir")
    assert (result.code, result.row["warm"]["benchmark"]["outputs"]) == (0, "different")
    assert "I/O binding gives wrong outputs" in result.json["notes"][0]


def test_a_one_node_partition_on_an_old_release_blames_the_package(machine, tmp_path):
    model = models.dense(tmp_path / "model.onnx")
    assert "1.8.65" in check(machine("0", "2609", STANDIN_UNSUPPORTED="MatMul"), model).json["error"]


@pytest.mark.parametrize("mode", ["epcontext", "epcontext_embedded"])
@pytest.mark.parametrize("release", ["2609", "2610.2"])
def test_data_dependent_shapes_rule_out_epcontext(machine, tmp_path, monkeypatch, mode, release):
    monkeypatch.setattr("mxr_cache.graph.limits.SIZED_BY", {})  # as for an operator that we do not know
    model = models.compressed(tmp_path / "model.onnx")
    row = check(machine("0", release, STANDIN_UNSUPPORTED="Compress"), model, "--mode", mode).row
    assert row["status"] == "skipped" and "Use cache_dir" in row["reason"]


@pytest.mark.parametrize(("number", "is_old"), [(0x164E, True), (0x73BF, True), (0x744C, False)])
def test_a_radeon_from_before_rdna_3_gets_the_cpu_and_is_told_of_directml(
    machine, model, cache, monkeypatch, number, is_old
):
    hardware = standin_module("standin_machine").hardware

    def renumbered(*words):
        return SimpleNamespace(**vars(hardware(*words)) | {"device_id": number})

    monkeypatch.setattr(standin_module("standin_machine"), "hardware", renumbered)
    backend = machine("0", STANDIN_NO_CONV="gfx1100")
    result = check(backend, model)
    if not is_old:
        assert result.code == 2 and "RDNA 3" not in result.json["error"]
        return
    seen = app(backend, model, cache)
    assert (result.code, result.json["provider"]["name"], seen.y) == (0, "cpu", expected(0))
    assert all(re.search("RDNA 3.*DirectML", why) for why in (seen.log, result.json["provider"]["fallback_reason"]))
    assert re.search("RDNA 3.*DirectML", check(backend, model, "--provider=amdgpu").json["error"])
