"""--benchmark: steady latency with numpy arrays, and with tensors that stay on the device."""

import importlib.util
import os
import re

import pytest
from check.another_program import attempt
from check.pretend import check, text
from support import harness
from support.harness import CPU, Backend
from support.plain import BIND, START


def assert_timed(start, device):
    assert start["benchmark"]["device"] == device
    assert start["benchmark"]["numpy_s"] > 0 and start["benchmark"]["device_s"] > 0


def binding_works(amd, model):
    """On release 2608 it returns garbage, cached or not."""
    result = attempt(amd, model, code=f'{START}place = ("gpu", 0, 0x1002){BIND}')
    assert result.code == 0, result.err
    return result.out.split()[-1] == "True"


def test_amd_is_timed_with_tensors_on_the_gpu(amd, model):
    result = check(amd, model, "--benchmark", "3", "--mode", "cache_dir", "--mode", "epcontext")
    assert_timed(result.json["fresh"], "gpu")
    works = binding_works(amd, model)
    assert any("I/O binding gives wrong outputs" in note for note in result.json["notes"]) != works
    for row in result.rows.values():
        assert_timed(row["warm"], "gpu")
        assert (row["status"], row["warm"]["benchmark"]["outputs"]) == ("ok", "identical" if works else "different")


def test_the_report_has_both_medians(model):
    report = text(CPU, model, "--benchmark", "3").out
    assert re.search(
        r"optimized_model +median [\d.]+ ms with numpy, [\d.]+ ms bound on the cpu \(outputs identical", report
    )


def test_wrong_outputs_on_the_device_fail_the_row(standin, model):
    row = check(
        standin.with_env(STANDIN_FAULT="wrong:bind:cache_dir"), model, "--benchmark", "1", "--mode", "cache_dir"
    ).row
    assert (row["status"], row["outputs"], row["warm"]["benchmark"]["outputs"]) == ("failed", "identical", "different")


def test_a_binding_that_fails_is_a_note(standin, model):
    result = check(standin.with_env(STANDIN_FAULT="error:bind"), model, "--benchmark", "1", "--mode", "cache_dir")
    assert result.code == 0 and result.row["warm"]["benchmark"]["device_s"] is None
    assert result.json["notes"][0].startswith("I/O binding was not timed")


@pytest.mark.skipif(
    not (os.environ.get("MXR_TEST_LAVAPIPE") and importlib.util.find_spec("onnxruntime_ep_webgpu")),
    reason="needs onnxruntime-ep-webgpu, and MXR_TEST_LAVAPIPE set to a prefix with mesa-lavapipe",
)
def test_on_real_device_memory_with_webgpu(model):
    import onnxruntime_ep_webgpu

    prefix = os.environ["MXR_TEST_LAVAPIPE"]
    env = {
        "LD_LIBRARY_PATH": f"{prefix}/lib",
        "VK_DRIVER_FILES": f"{prefix}/share/vulkan/icd.d/lvp_icd.x86_64.json",
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
    }
    webgpu = Backend("webgpu", onnxruntime_ep_webgpu.get_library_path(), env=env)
    result = harness.check(webgpu, model, "--benchmark", "3", "--mode", "epcontext")
    assert_timed(result.json["fresh"], "gpu")
    assert result.json["fresh"]["benchmark"]["outputs"] == "identical"
    assert result.row["reason"].startswith("nothing written")  # it has no EPContext
