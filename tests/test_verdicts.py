"""Every way in which a verdict comes out as "no"."""

import models
import numpy as np
import pytest
from harness import CPU, check

import mxr_cache_example as script

FILES = {"a.mxr": (10, 1), "model_ctx.onnx": (5, 1)}


def started(*operators, on_cpu=(), said=()):
    outputs = {"y": np.ones(2)}
    return script.Start(1.0, 1.0, script.Placement(operators, on_cpu, 1), outputs, outputs, said=said)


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


def test_ran_on_the_cpu(amd, tmp_path):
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
        ("wrong:run:fresh", ["--atol=100"], "ok", "close", ""),
        ("jitter:run", [], "ok", "close", ""),  # a provider that never repeats itself is not held to that
        ("jitter:run", ["--rtol=1e-12"], "inconclusive", "inconclusive", "other outputs at each run"),
    ],
)
def test_outputs(standin, model, fault, flags, status, outputs, reason):
    result = check(standin.with_env(STANDIN_FAULT=fault), model, "--mode", "cache_dir", *flags)
    assert (result.row["status"], result.row["outputs"], result.code) == (status, outputs, int(status != "ok"))
    assert reason in (result.row["reason"] or "") and result.row["max_abs_diff"] > 0


def test_random_operators_are_inconclusive(tmp_path):
    result = check(CPU, models.unary(tmp_path / "model.onnx", "RandomUniformLike", seed=1.0), "--mode=optimized_model")
    assert (result.code, result.row["status"], result.row["outputs"]) == (1, "inconclusive", "inconclusive")


@pytest.mark.parametrize(("ops", "status"), [(["Log"], "ok"), (["Abs", "Neg", "Log"], "inconclusive")])
def test_nan(tmp_path, ops, status):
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
        ("cache_dir", script.Failure("killed", died=True), FILES, None),
        ("epcontext", started("EPContext"), FILES, True),
        ("epcontext", started("EPContext", "Conv"), FILES, False),
        ("epcontext", started("EPContext"), FILES | {"a.mxr": (10, 2)}, False),
        ("epcontext", started("EPContext"), FILES | {"model_ctx.onnx": (5, 2)}, False),
    ],
)
def test_each_piece_of_evidence_is_needed(mode, warm, after, loaded):
    trial = script.Trial(started("Conv"), warm, FILES, after)
    assert script.judge_load(script.MODES[mode], trial, on_cpu=False)[0] is loaded
