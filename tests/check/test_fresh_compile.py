"""A wrong fresh compile agrees with every cache of it, so the checker compares it with the CPU."""

import re
from pathlib import Path

import numpy as np
import pytest
from check.pretend import check, standin_module, text
from support import models
from support.models import FLOAT, node, tensor


def quantized(path):
    nodes = [
        node("MatMul", ["x", "w"], ["t"]),
        node("QuantizeLinear", ["t", "step", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["y"]),
    ]
    weights = {"w": models.weights(0), "step": np.float32(0.25), "zero": np.uint8(128)}
    return models.save(path, nodes, [tensor("x", FLOAT, [1, 32])], [tensor("y", FLOAT, [1, 16])], weights)


@pytest.fixture
def gpu_that_gives(standin, monkeypatch, tmp_path):
    """It changes each output in every start, cached or not. The trial, which has no folder of its own, is spared."""

    def make(change):
        actions = standin_module("standin_faults").ACTIONS
        monkeypatch.setitem(actions, "change", lambda: None if Path.cwd() == tmp_path else change)
        return standin.with_env(STANDIN_FAULT="change:run")

    return make


def verdict_of(result):
    """The exit code, the verdict, and whether a note explains it."""
    noted = any("disagrees with the CPU" in note for note in result.json["notes"])
    return result.code, result.json["fresh"]["vs_cpu"]["outputs"], noted


@pytest.mark.parametrize(("fault", "verdict"), [("", "identical"), ("honest_error:run", "close")])
def test_honest_rounding_is_exit_0(standin, model, fault, verdict):
    backend = standin.with_env(STANDIN_FAULT=fault)
    assert verdict_of(check(backend, model)) == (0, verdict, False)
    assert f"outputs vs CPU: {verdict}" in text(backend, model).out


def test_fp16_is_exit_0(amd, tmp_path):
    result = check(amd.with_env(ORT_MIGRAPHX_FP16_ENABLE="1"), models.conv(tmp_path / "m.onnx"), "--mode=cache_dir")
    assert verdict_of(result) == (0, "close", False)


@pytest.mark.parametrize("option", ["fp16_enable", "migraphx_fp16_enable", "ep.migraphx.fp16_enable"])
def test_fp16_by_any_of_its_names_is_compiled_and_allowed_for(amd, tmp_path, option):
    result = check(amd, models.conv(tmp_path / "m.onnx"), "--mode=cache_dir", f"--option={option}=1")
    assert verdict_of(result) == (0, "close", False) and result.json["fresh"]["vs_cpu"]["max_abs_diff"] > 1e-5


def test_wrong_outputs_are_exit_1_though_every_mode_agrees_with_them(gpu_that_gives, model):
    result = check(gpu_that_gives(lambda y: 1.5 * y), model)
    assert verdict_of(result) == (1, "different", True) and set(result.statuses.values()) == {"ok"}


@pytest.mark.parametrize("factor", [1.5, 0, np.nan])
def test_the_report_says_so_and_no_tolerance_excuses_it(gpu_that_gives, model, factor):
    result = text(gpu_that_gives(lambda y: factor * y), model, "--atol=100")
    assert result.code == 1 and "outputs vs CPU: different" in result.out
    assert re.search("Note: The fresh compile disagrees with the CPU. 'y' .* Do not trust", result.out)


def test_exchanged_outputs_are_exit_1_and_are_named(standin, tmp_path):
    model = models.two_outputs(tmp_path / "model.onnx")
    assert verdict_of(check(standin, model)) == (0, "identical", False)
    result = check(standin.with_env(STANDIN_FAULT="exchange:run"), model)
    assert verdict_of(result) == (1, "different", True) and set(result.statuses.values()) == {"ok"}
    assert "'n2' and 'n1' come back under each other's names" in result.json["notes"][0]


def test_a_quantized_model_may_be_a_step_off_but_not_wrong(gpu_that_gives, model, tmp_path):
    steps, int8 = np.float32([0.25, -0.25] * 8), quantized(tmp_path / "int8.onnx")
    assert verdict_of(check(gpu_that_gives(lambda y: y + steps), int8)) == (0, "close", False)
    assert verdict_of(check(gpu_that_gives(lambda y: y + steps), model)) == (1, "different", True)
    assert verdict_of(check(gpu_that_gives(lambda y: 1.5 * y), int8)) == (1, "different", True)


def followed_by_cast(path, operator):
    nodes = [node(operator, ["x"], ["t"]), node("Cast", ["t"], ["u"], to=FLOAT), node("Neg", ["u"], ["y"])]
    return models.save(path, nodes, [tensor("x", FLOAT, [4, 8])], [tensor("y", FLOAT, None)])


@pytest.mark.parametrize("operator", ["NonZero", "RandomNormalLike"])
def test_what_migraphx_cannot_compute_gets_no_yes(amd, tmp_path, operator):
    result = text(amd, followed_by_cast(tmp_path / "model.onnx", operator))
    assert result.code == 2 and "yes" not in result.out
    assert re.search(f"error: MIGraphX cannot compute.*{operator}.*Export the model", result.err)


def test_a_random_operator_on_the_cpu_is_not_blamed_on_the_gpu(gpu_that_gives, tmp_path):
    model = followed_by_cast(tmp_path / "model.onnx", "RandomNormalLike")
    backend = gpu_that_gives(np.negative).with_env(STANDIN_UNSUPPORTED="RandomNormalLike")
    result = check(backend, model, "--mode=cache_dir")
    assert verdict_of(result) == (1, "inconclusive", False)


def test_a_model_that_the_cpu_cannot_run_is_a_note(standin, model):
    result = check(standin.with_env(STANDIN_FAULT="error:cpu session"), model)
    assert (result.code, result.json["fresh"]["vs_cpu"]) == (0, None)
    assert "nothing checks the fresh compile itself" in result.json["notes"][0]
