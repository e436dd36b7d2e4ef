"""The recipes and the comparison stand twice: plain in the script, complete in the package. They must agree."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import plugin  # noqa: F401 (a fixture)
from outputs import PAIRS
from support import models

import mxr_cache
import mxr_cache_example as script
from mxr_cache.graph.compare import DEVICE_NOISE, KERNEL_NOISE, Tolerance, compare


def packages_verdict(expected, actual, half, noise):
    return compare({"y": expected}, {"y": actual}, Tolerance(half=half, noise=noise)).verdict


@pytest.mark.parametrize("name", PAIRS)
def test_both_judge_two_compiles_alike(name):
    fresh, other, _ = PAIRS[name]
    half = ", e" in name or name.startswith("fp16")
    assert packages_verdict(fresh, other, half, KERNEL_NOISE) == script.compare([fresh], [other], script.KERNEL_NOISE)


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.sampled_from("efd"), st.integers(1, 300), st.floats(-3, 4), st.floats(-8, 0), st.floats(0, 1), st.integers(0))
def test_both_judge_generated_outputs_alike(dtype, size, magnitude, error, share, seed):
    rng = np.random.default_rng(seed)
    fresh = rng.standard_normal(size) * 10 ** rng.uniform(-3, magnitude, size) * (rng.random(size) < 0.9)
    other = fresh + rng.standard_normal(size) * 10 ** (magnitude + error) * (rng.random(size) < share)
    fresh, other = fresh.astype(dtype) + 0, other.astype(dtype) + 0  # only the package tells -0.0 from 0.0
    assert packages_verdict(fresh, other, False, KERNEL_NOISE) == script.compare([fresh], [other], script.KERNEL_NOISE)


def test_large_sums_in_another_order_are_close():
    x, w = (np.random.default_rng(seed).standard_normal((256, 256), np.float32) * 35 for seed in (0, 1))
    assert script.compare([x @ w], [x[:, ::-1] @ w[::-1]], script.KERNEL_NOISE) == "close"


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
    assert len(list(Path("saved").glob("*/optimized.onnx"))) == len(os.listdir("saved")) == 2


def test_the_packages_recipe_for_the_cpu_follows_the_pinned_sizes():
    model = models.dense(Path("model.onnx"), batch="N")
    for size in (1, 3, 1):
        session = mxr_cache.with_optimized_model(
            model, script.new_settings({"N": size}), "CPUExecutionProvider", {}, "a"
        )
        assert session.run(None, {"x": np.ones((size, 32), np.float32)})[0].tolist() == models.expected(0, size)
