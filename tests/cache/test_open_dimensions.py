"""Each set of input shapes has an entry, and a few stay loaded."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from caller import agrees_with_cpu, write_model
from support import models
from support.harness import app, contents, flip_a_weight, programs
from support.models import FLOAT, expected, node, tensor

from mxr_cache import NotCached
from mxr_cache.session import resident as residence


@pytest.mark.parametrize("external", [False, pytest.param(True, marks=pytest.mark.windows)])
def test_each_shape_is_compiled_once_for_each_version(start, amd, cache, tmp_path, external):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=external)
    assert start(amd, model, batches=[1, 2], children=external).y == [expected(0), expected(0, 2)]
    before = contents(cache)
    assert start(amd, model, batches=[2, 1]).outcomes == ["hit", "hit"] and contents(cache) == before
    models.dense(model, seed=1, batch="N", external=external)
    assert start(amd, model, batches=[2, 3]).y == [expected(1, 2), expected(1, 3)] and amd.events("compile") == 4


def test_opening_compiles_nothing_and_describes_the_model(start, amd, open_model):
    session = start(amd, open_model, batches=[]).session
    described = [(arg.name, arg.type, arg.shape) for arg in (*session.get_inputs(), *session.get_outputs())]
    assert described == [("x", "tensor(float)", ["N", 32]), ("y", "tensor(float)", ["N", 16])]
    assert session.get_providers()[0] != "CPUExecutionProvider" and amd.events("compile") == 0


def test_only_if_cached_refuses_each_shape_that_is_not_stored(start, amd, open_model, cache):
    for _ in ("an empty cache", "only a copy of the model"):
        with pytest.raises(NotCached, match="no program is stored for any input shape"):
            start(amd, open_model, batches=[], only_if_cached=True)
        start(amd, open_model, batches=[])
    start(amd, open_model)
    seen = start(amd, open_model, only_if_cached=True)
    with pytest.raises(NotCached, match="input shapes"):
        seen.infer(2)
    assert seen.y == [seen.infer(1)] == [expected(0)]
    flip_a_weight(*programs(cache), models.weights(0))
    with pytest.raises(NotCached, match="damaged"):
        start(amd, open_model, only_if_cached=True)
    assert amd.events("compile") == 1


def test_a_start_reads_only_the_programs_of_the_shapes_that_it_runs(start, amd, cache, tmp_path):
    split, model = amd.with_env(STANDIN_UNSUPPORTED="Scaler"), models.scale(tmp_path / "m.onnx", 2, "N", cpu_node=True)
    start(split, model, batches=range(1, 13))
    seen = app(split, model, cache, scenario="audited", batches=[7, 11, 7])
    assert len(seen["read"]) == 2 and seen["outcomes"] == ["hit", "hit"] and seen["is_session"]
    assert not seen["children"] and "onnx" not in seen["imported"]


def test_shapes_that_pile_up_get_one_warning(start, amd, open_model):
    seen = start(amd, open_model, batches=range(1, 9))
    assert not seen.said("WARNING")
    assert [seen.infer(batch) for batch in (9, 10, 11)] == [expected(0, batch) for batch in (9, 10, 11)]
    assert len(seen.said("let `pad` bring them to a few sizes")) == 1


@pytest.mark.parametrize(("resident", "loads"), [(None, 0), (3, 0), (2, 12)])
def test_three_sizes_in_turn_make_no_load_if_they_may_stay(start, amd, open_model, resident, loads):
    seen = start(amd, open_model, batches=[1, 2, 3], resident=resident)
    before = amd.events("load")
    assert [seen.infer(batch) for batch in [1, 2, 3] * 4] == [expected(0, batch) for batch in [1, 2, 3] * 4]
    assert (amd.events("load") - before, amd.events("compile")) == (loads, 3)


def test_the_least_recently_used_shape_makes_way(start, amd, open_model):
    assert start(amd, open_model, batches=[1, 2, 1, 3, 1, 2], resident=2).outcomes == ["miss"] * 3 + ["hit"]


@pytest.mark.parametrize(("resident", "room", "kept"), [(None, 99, 6), (None, 2.5, 2), (None, 0.5, 1), (3, 0.5, 3)])
def test_by_default_fewer_stay_where_programs_are_large(start, standin, open_model, monkeypatch, resident, room, kept):
    monkeypatch.setattr(residence, "RESIDENT_BYTES", int(room * open_model.stat().st_size))
    seen = start(standin, open_model, batches=range(1, 7), resident=resident)
    for batch in range(6, 0, -1):
        seen.infer(batch)
    assert len(seen.said("INFO hit")) == 6 - kept


def test_a_scalar_input_is_cached(start, amd, tmp_path):
    model, feed = models.scaled(tmp_path / "m.onnx"), {"x": np.ones((1, 8), "f"), "scale": np.array(3, "f")}
    assert [start(amd, model, batches=[]).run(**feed) for _ in range(2)] == [[[3] * 8]] * 2
    assert amd.events("compile") == 1


@pytest.mark.parametrize("options", [{}, {"disable_caching": "1"}], ids=["cached", "uncached"])
def test_a_scalar_output_has_no_dimension_though_migraphx_gives_it_one(start, amd, batch, options):
    signature = f"(float[{batch}, 4] x) => (float y)"
    model = write_model(Path("m.onnx"), signature, "t = Relu(x) y = ReduceSum<keepdims=0>(t)")
    for _ in ("miss", "hit"):
        session = start(amd, model, options=options).session
        outputs = [session.run(names, {"x": np.ones((1, 4), np.float32)})[0] for names in (None, ["y"])]
        assert [(y.shape, y.item()) for y in outputs] == [((), 4)] * 2


def test_a_list_of_lists_runs_on_the_program_of_its_shape(start, amd, tmp_path, batch):
    seen = start(amd, models.dense(tmp_path / "model.onnx", batch=batch), batches=[])
    assert seen.run(x=[[1.0] * 32]) == seen.infer(1) == expected(0) and amd.events("compile") == 1


def test_a_sequence_may_hold_arrays_of_different_lengths(start, amd, tmp_path):
    nodes = [
        node("ConcatFromSequence", ["parts"], ["x"], axis=0),
        node("MatMul", ["x", "w"], ["t"]),
        node("Relu", ["t"], ["y"]),
    ]
    parts = onnx.helper.make_tensor_sequence_value_info("parts", FLOAT, [None, 32])
    model = models.save(tmp_path / "m.onnx", nodes, [parts], [tensor("y", FLOAT, [None, 16])], {"w": models.weights(0)})
    session = start(amd.with_env(STANDIN_UNSUPPORTED="ConcatFromSequence"), model, batches=[]).session
    for lengths in ((1, 3), (2, 2), (4, 1, 2)):
        assert agrees_with_cpu(session, model, {"parts": [np.ones((n, 32), np.float32) for n in lengths]})


def test_a_stale_value_info_behind_a_node_on_the_cpu_fixes_no_shape(start, amd, tmp_path):
    split, model = amd.with_env(STANDIN_UNSUPPORTED="Scaler"), models.scale(tmp_path / "m.onnx", 2, "N", cpu_node=True)
    proto = onnx.load(model)
    proto.graph.value_info[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(proto, model)
    assert start(split, model, batches=[1, 2, 3]).y == [[[4] * 4] * batch for batch in (1, 2, 3)]
    compiles, seen = amd.events("compile"), start(split, model, batches=[3, 2, 1])
    assert seen.y == [[[4] * 4] * batch for batch in (3, 2, 1)]
    assert seen.outcomes == ["hit"] * 3 and amd.events("compile") == compiles


def test_the_built_in_provider_never_returns_another_shapes_outputs(start, built_in, open_model):
    for batches in ([5, 7, 9, 6], [6, 5]):
        assert start(built_in, open_model, batches=batches).y == [expected(0, batch) for batch in batches]
    assert built_in.events("compile") == 4
    assert [start(built_in, open_model, dims={"N": 2}).outcomes for _ in range(2)] == [["miss"], ["hit"]]
