"""A caller's mistake raises what onnxruntime raises, and costs nothing that is stored."""

from pathlib import Path

import numpy as np
import pytest
from caller import agrees_with_cpu, write_model
from onnx import TensorProto
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import models
from support.harness import programs
from support.models import FLOAT, expected, node, tensor

from mxr_cache import UserError


@pytest.mark.parametrize("stored", [[], [1]], ids=["new shape", "loaded shape"])
@pytest.mark.parametrize(
    ("feed", "error", "words"),
    [
        ({}, ValueError, "Required inputs"),
        ({"x": np.ones((1, 32), np.int64)}, InvalidArgument, "Unexpected input data type"),
        ({"x": np.ones(32, np.float32)}, InvalidArgument, "Invalid rank for input: x"),
        ({"x": np.ones((1, 1, 32), np.float32)}, InvalidArgument, "Invalid rank for input: x"),
        ({"x": np.ones((1, 31), np.float32)}, InvalidArgument, "invalid dimensions for input: x"),
        ({"x": np.ones((1, 32), np.float32), "z": np.ones(1, np.float32)}, InvalidArgument, "Invalid .*[nN]ame"),
    ],
    ids=["missing", "type", "too few axes", "too many axes", "size", "unknown name"],
)
def test_a_bad_feed_raises_onnxruntimes_error_and_the_next_run_is_right(
    start, amd, open_model, cache, stored, feed, error, words
):
    seen = start(amd, open_model, batches=stored)
    with pytest.raises(error, match=words):
        seen.run(**feed)
    assert len(programs(cache)) == len(stored)
    assert seen.infer(1) == expected(0) and len(programs(cache)) == 1 and not seen.said("WARNING")


def test_a_bad_feed_that_a_child_meets_raises_the_same(start, amd, open_model):
    with pytest.raises(InvalidArgument, match="Unexpected input data type"):
        start(amd, open_model, batches=[], children=True).run(x=np.ones((2, 32), np.int64))


def test_a_bad_feed_does_not_unload_a_program_that_has_run(start, amd, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    seen = start(amd, model)
    model.unlink()
    with pytest.raises(InvalidArgument):
        seen.run(x=np.ones((1, 32), np.int64))
    assert seen.infer(1) == expected(0) and amd.events("compile") == 1


def test_inputs_that_do_not_fit_each_other_cost_no_stored_shape(start, amd, cache):
    model = write_model(
        Path("m.onnx"), "(float[N, 4] a, float[M, 4] b) => (float[?, 4] y)", "t = Add(a, b) y = Tanh(t)"
    )
    seen = start(amd, model, batches=[2, 3])
    stored = programs(cache)
    with pytest.raises((InvalidArgument, UserError)):
        seen.run(a=np.ones((2, 4), np.float32), b=np.ones((3, 4), np.float32))
    compiles = amd.events("compile")
    for batch in (2, 3):
        assert agrees_with_cpu(seen.session, model, dict.fromkeys("ab", np.ones((batch, 4), np.float32)))
    assert len(stored) == 2 and programs(cache) == stored and amd.events("compile") == compiles


def test_values_that_the_cpu_refuses_too_are_the_callers_mistake(start, amd, tmp_path):
    nodes = [node("Gather", ["w", "ids"], ["t"]), node("Relu", ["t"], ["y"])]
    ends = [tensor("ids", TensorProto.INT64, ["N"])], [tensor("y", FLOAT, ["N", 16])]
    seen = start(amd, models.save(tmp_path / "m.onnx", nodes, *ends, {"w": models.weights(0)}), batches=[])
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        seen.run(ids=np.array([99]))
    assert not seen.said("WARNING") and seen.run(ids=np.array([9])) and amd.events("compile") == 1


def test_a_session_whose_first_run_failed_is_opened_anew(start, standin, open_model, monkeypatch):
    start(standin, open_model)
    seen = start(standin.with_env(STANDIN_FAULT="raise:run"), open_model, batches=[])
    with pytest.raises(Exception, match="Failed to call function"):
        seen.infer(1)
    monkeypatch.setenv("STANDIN_FAULT", "")
    assert seen.infer(1) == expected(0) and seen.outcomes_so_far() == ["hit", "hit"]
