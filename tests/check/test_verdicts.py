"""Every way in which a verdict comes out as "no"."""

import numpy as np
import pytest
from check.pretend import check
from support import models
from support.harness import CPU
from support.models import FLOAT, node, tensor

from mxr_cache.check.measure import Start
from mxr_cache.check.verdicts import Trial, judge_load
from mxr_cache.provider.modes import MODES
from mxr_cache.provider.sessions import Placement
from mxr_cache.system.failure import Failure

FILES = {"a.mxr": (10, 1), "model_ctx.onnx": (5, 1)}


def started(*operators, on_cpu=(), hit=None):
    outputs = {"y": np.ones(2)}
    return Start(
        1.0, 1.0, Placement(*([("", op) for op in side] for side in (operators, on_cpu)), 1), outputs, outputs, hit=hit
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["disable_caching=1"], "nothing written"),
        (["force_recompile=1"], "recompiled"),
        (["force_recompile=1", "disable_caching=1"], "nothing written"),
    ],
)
def test_no_option_gives_a_false_yes(amd, model, options, reason):
    result = check(amd, model, "--mode=cache_dir", "--mode=env_var", "--mode=safe", *(f"--option={o}" for o in options))
    assert result.code == 1
    assert [(row["status"], row["loaded_from_disk"]) for row in result.rows.values()] == [("failed", False)] * 3
    assert result.rows["cache_dir"]["reason"].startswith(reason)
    assert "turns the cache off" in result.rows["safe"]["reason"]


def test_other_files_are_no_evidence(standin, model):
    flags = ["--mode=cache_dir", "--option=ep.migraphx.dump_subgraphs=1"]
    assert check(standin, model, *flags).row["loaded_from_disk"] is True
    row = check(standin, model, *flags, "--option=disable_caching=1").row
    assert row["files"] and row["loaded_from_disk"] is False


def test_a_model_that_ran_on_the_cpu_is_no_load(amd, tmp_path):
    model = models.unary(tmp_path / "model.onnx", "Det", (3, 2, 2))
    result = check(amd.with_env(STANDIN_UNSUPPORTED="Det"), model, "--mode", "cache_dir", "--mode", "epcontext")
    assert result.code == 1
    assert all(row["reason"].startswith("ran on the CPU") for row in result.rows.values())
    assert all(row["loaded_from_disk"] is False for row in result.rows.values())


def test_would_not_load_and_the_other_modes_go_on(standin, model):
    result = check(standin.with_env(STANDIN_FAULT="error:load"), model, "--mode", "epcontext", "--mode", "cache_dir")
    assert result.rows["epcontext"]["reason"].startswith("would not load")
    assert result.rows["cache_dir"]["reason"].startswith("recompiled")
    assert [row["loaded_from_disk"] for row in result.rows.values()] == [False, False]


@pytest.mark.parametrize(
    ("fault", "flags", "status", "outputs", "reason"),
    [
        ("wrong:load", [], "failed", "different", "outputs differ"),
        ("last_bits:load", [], "failed", "close", "bit for bit"),
        ("last_bits:run:fresh", [], "ok", "close", ""),
        ("last_bits:run:fresh", ["--rtol=0"], "failed", "different", "outputs differ"),
        ("honest_error:run:fresh", [], "failed", "different", "outputs differ"),
        ("honest_error:run:fresh", ["--atol=100"], "ok", "close", ""),
        ("jitter:run", [], "ok", "close", ""),  # a provider that never repeats itself is not held to that
        ("jitter:run", ["--rtol=1e-12"], "inconclusive", "inconclusive", "other outputs at each run"),
    ],
)
def test_the_outputs_decide_the_status_of_a_mode_that_loaded(standin, model, fault, flags, status, outputs, reason):
    result = check(standin.with_env(STANDIN_FAULT=fault), model, "--mode", "cache_dir", *flags)
    assert (result.row["status"], result.row["outputs"], result.code) == (status, outputs, int(status != "ok"))
    assert reason in (result.row["reason"] or "") and result.row["max_abs_diff"] > 0


def test_random_operators_are_inconclusive(tmp_path):
    result = check(CPU, models.unary(tmp_path / "model.onnx", "RandomUniformLike", seed=1.0), "--mode=optimized_model")
    assert (result.code, result.row["status"], result.row["outputs"]) == (1, "inconclusive", "inconclusive")


@pytest.mark.parametrize(("ops", "status"), [(["Log"], "ok"), (["Abs", "Neg", "Log"], "inconclusive")])
def test_outputs_that_are_all_nan_prove_nothing(tmp_path, ops, status):
    assert check(CPU, models.dense(tmp_path / "model.onnx", ops=ops), "--mode=optimized_model").row["status"] == status


@pytest.mark.parametrize(
    ("mode", "warm", "after", "loaded"),
    [
        ("cache_dir", started("Conv"), FILES, True),
        ("cache_dir", started(on_cpu=["Conv"]), FILES, False),
        ("cache_dir", started(), FILES, None),  # onnxruntime recorded no node anywhere
        ("cache_dir", started("Conv"), FILES | {"a.mxr": (10, 2)}, False),
        ("cache_dir", started("Conv"), FILES | {"b.mxr": (10, 1)}, False),
        ("cache_dir", started("Conv"), {}, False),
        ("cache_dir", started("Conv", hit=True), FILES, True),
        ("cache_dir", started("Conv", hit=False), FILES, False),
        ("cache_dir", Failure("killed", died=True), FILES, None),
        ("epcontext", started("EPContext"), FILES, True),
        ("epcontext", started("EPContext", "Conv"), FILES, False),
        ("epcontext", started("EPContext"), FILES | {"a.mxr": (10, 2)}, False),
        ("epcontext", started("EPContext"), FILES | {"model_ctx.onnx": (5, 2)}, False),
    ],
)
def test_each_piece_of_evidence_is_needed(mode, warm, after, loaded):
    trial = Trial(started("Conv"), warm, FILES, after)
    assert judge_load(MODES[mode], trial, on_cpu=False)[0] is loaded


def test_fp16_by_option_widens_the_tolerance_but_only_then(standin, model):
    rough = standin.with_env(STANDIN_FAULT="half_noise:run:fresh")
    assert check(rough, model, "--mode=cache_dir").row["outputs"] == "different"
    assert check(rough, model, "--mode=cache_dir", "--option=ep.migraphx.fp16_enable=1").row["outputs"] == "close"


def test_noise_that_an_input_scales_can_be_turned_off(tmp_path):
    nodes = [node("RandomNormalLike", ["x"], ["noise"]), node("Mul", ["noise", "scale"], ["scaled"])]
    inputs = [tensor("x", FLOAT, [8]), tensor("scale", FLOAT, [1])]
    model = models.save(
        tmp_path / "m.onnx", [*nodes, node("Add", ["x", "scaled"], ["y"])], inputs, [tensor("y", FLOAT, [8])]
    )
    reason = check(CPU, model, "--mode=optimized_model").row["reason"]
    assert "RandomNormalLike" in reason and "--inputs" in reason and "--rtol" not in reason
    np.savez("quiet.npz", scale=np.zeros(1, "f"))
    assert check(CPU, model, "--inputs=quiet.npz").code == 0


def test_branches_that_share_a_program_are_no_yes(amd_2610, tmp_path):
    flags = ["--mode=cache_dir", "--option=cpu_control_flow=1"]
    result = check(amd_2610, models.branches(tmp_path / "twins.onnx", "out", "out"), *flags)
    assert result.row["status"] != "ok" and "share one .mxr" in result.json["notes"][0]
    assert check(amd_2610, models.branches(tmp_path / "apart.onnx", "a", "b"), *flags).row["status"] == "ok"


@pytest.mark.parametrize("batch", [1, "N"])
def test_open_dimensions_on_the_built_in_provider_are_warned_of(built_in, tmp_path, batch):
    result = check(built_in, models.dense(tmp_path / "model.onnx", batch=batch), "--mode=cache_dir")
    assert result.code == 0 and ("another shape's outputs" in "".join(result.json["notes"])) == (batch == "N")
