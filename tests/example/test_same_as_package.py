"""The recipes and the comparison stand twice: plain in the script, complete in the package. They must agree."""

import os
from pathlib import Path

import numpy as np
import pytest
from in_process import plugin  # noqa: F401 (a fixture)
from outputs import PAIRS
from support import models

import mxr_cache
import mxr_cache_example as script
from mxr_cache.compare import DEVICE_NOISE, KERNEL_NOISE, Tolerance, compare


def packages_verdict(expected, actual, half, noise):
    return compare({"y": expected}, {"y": actual}, Tolerance(half=half, noise=noise)).verdict


@pytest.mark.parametrize("name", PAIRS)
def test_both_judge_two_compiles_alike(name):
    fresh, other, _ = PAIRS[name]
    half = ", e" in name or name.startswith("fp16")
    assert packages_verdict(fresh, other, half, KERNEL_NOISE) == script.compare([fresh], [other], script.KERNEL_NOISE)


@pytest.mark.parametrize(("half", "honest"), [(False, 1.004), (True, 1.02)])
def test_both_judge_a_gpu_against_the_cpu_alike(half, honest):
    cpu = np.random.default_rng(0).standard_normal(1000, np.float32)
    for factor, verdict in ((honest, "close"), (1.5, "different"), (np.nan, "different")):
        gpu = (cpu * factor).astype(np.float16 if half else np.float32).astype(np.float32)
        assert script.compare([gpu], [cpu], script.DEVICE_NOISE) == verdict
        assert packages_verdict(cpu, gpu, half, DEVICE_NOISE) == verdict


@pytest.mark.parametrize("name", ["with_cache_dir", "with_env_var", "with_epcontext"])
@pytest.mark.parametrize("external", [False, True], ids=["one file", "external data"])
def test_each_loads_what_the_other_stored_also_after_retraining(plugin, name, external, monkeypatch):  # noqa: F811
    Path("theirs").mkdir()
    variables = {"ORT_MIGRAPHX_CACHE_DIR": "theirs", "ORT_MIGRAPHX_FP16_ENABLE": "1", "ORT_MIGRAPHX_EMPTY": ""}
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    gpu, options = script.pick_gpu(plugin.library)
    for seed, modules in enumerate([(script, mxr_cache), (mxr_cache, script)]):
        model = str(models.dense(Path("models", "model.onnx"), seed, external=external))
        for module in modules:
            session = getattr(module, name)(model, script.new_settings({}), gpu, options, "mxr")
            assert session.run(None, {"x": np.ones((1, 32), np.float32)})[0].tolist() == models.expected(seed)
    assert plugin.events("compile") == plugin.events("load") == len(os.listdir("mxr")) == 2
    assert os.environ["ORT_MIGRAPHX_CACHE_DIR"] == "theirs" and not os.listdir("theirs")


def test_the_packages_recipe_for_the_cpu_follows_the_model_too():
    for seed in (0, 1, 0):
        model = str(models.dense(Path("model.onnx"), seed, external=True))
        session = mxr_cache.with_optimized_model(model, script.new_settings({}), "CPUExecutionProvider", {}, "saved")
        assert session.run(None, {"x": np.ones((1, 32), np.float32)})[0].tolist() == models.expected(seed)
        assert (script.subfolder_for(model, {}, "saved") / "optimized.onnx").exists()
    assert len(os.listdir("saved")) == 2
