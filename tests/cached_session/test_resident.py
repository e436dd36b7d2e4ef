"""A few shapes stay loaded, and max_bytes holds shape by shape."""

import numpy as np
import onnx
import pytest
from support import models
from support.harness import app, programs, said, size_of
from support.models import FLOAT, expected, node, tensor
from support.plain import binding_works
from support.remote import Remote

from mxr_cache.cache import pool
from mxr_cache.cache.keys import libraries_beside
from mxr_cache.cache.padding import padding_of
from mxr_cache.discovery import plugin_at
from mxr_cache.providers import Setup


@pytest.fixture
def model(tmp_path):
    return models.conv(tmp_path / "model.onnx")


@pytest.mark.parametrize(("resident", "loads"), [pytest.param(None, 0, marks=pytest.mark.quick), (2, 60)])
@pytest.mark.sampled
def test_three_sizes_in_turn_make_no_load_if_they_fit(amd, model, cache, resident, loads):
    with Remote(amd, model, cache, resident=resident) as user:
        user.runs([1, 2, 3])
        before = amd.events("load")
        assert user.runs([1, 2, 3] * 20) == ["right"] * 60
    assert amd.events("load") - before == loads and amd.events("compile") == 3


@pytest.mark.quick
@pytest.mark.parametrize(
    ("resident", "size", "kept"), [(None, 1, 4), (None, 4 * 10**8, 2), (None, 10**10, 1), (3, 10**10, 3)]
)
def test_by_default_fewer_stay_where_their_files_are_large(resident, size, kept):
    seats = pool.Pool(resident, pool.Seat())
    for shape in range(6):
        seats.release(seats.assign(shape, size))
    assert [seat.shape for seat in seats.seats] == list(range(6 - kept, 6))


def test_four_threads_on_more_shapes_than_stay_loaded(amd, cache, tmp_path):
    seen = app(amd, models.dense(tmp_path / "m.onnx", batch="N"), cache, scenario="shared", way="run", resident=2)
    assert seen["y"] == [[expected(0, batch)] * 10 for batch in range(1, 5)] and amd.events("compile") == 4


def test_a_binding_follows_its_shapes_from_session_to_session(amd, cache, tmp_path):
    model = models.dense(tmp_path / "m.onnx", batch="N")
    if not binding_works(amd, model):
        pytest.skip("this release's I/O binding is broken even with no cache")
    assert app(amd, model, cache, scenario="rebound")["y"] == [expected(0, batch) for batch in (1, 2, 1)]


def test_the_least_recently_used_shapes_go_under_a_live_session(amd, model, cache):
    with Remote(amd, model, cache, resident=2) as user:
        user.run(1)
    (first,) = programs(cache)
    bound = size_of(cache) + int(3.5 * first.stat().st_size)
    with Remote(amd, model, cache, resident=2, max_bytes=bound) as user:
        for batch in range(2, 9):
            assert user.runs([batch, *[1] * (batch % 3 == 0)])[0] == "right" and size_of(cache) <= bound
    assert first in programs(cache) and len(programs(cache)) == 4 and not said(user.seen, "WARNING")
    assert app(amd, model, cache, batches=[8, 7, 1], only_if_cached=True)["outcomes"] == ["hit"]


@pytest.mark.windows
def test_no_program_goes_that_any_process_has_loaded(amd, model, cache):
    with Remote(amd, model, cache) as other, Remote(amd, model, cache, resident=1, max_bytes=1) as user:
        other.run(1)
        theirs = programs(cache)
        assert user.runs([2, 3]) == ["right"] * 2
        assert len(programs(cache)) == 2 and programs(cache).items() > theirs.items()
    assert said(user.seen, "over max_bytes")


def test_a_batch_that_the_plugin_pads_to_a_stored_one(amd, standin, cache, tmp_path):
    standin.library.write_text("AMD stand-in, which knows ORT_MIGRAPHX_COMPILE_BATCHES")
    if not any(b"COMPILE_BATCHES" in file.read_bytes() for file in libraries_beside(amd.library)):
        pytest.skip("needs release 2609 or later")
    padding, model = amd.with_env(ORT_MIGRAPHX_COMPILE_BATCHES="1,4,8"), models.dense(tmp_path / "m.onnx", batch="N")
    app(padding, model, cache, batches=[1, 4, 8])
    with Remote(padding, model, cache, only_if_cached=True) as user:
        assert user.runs([3, 2, 7]) == ["right"] * 3 and user.run(9).kind == "NotCached"
    assert amd.events("compile") == 3


@pytest.mark.quick
@pytest.mark.parametrize(
    ("variables", "given", "padded"),
    [
        ({"COMPILE_BATCHES": "8, 4,x,0"}, (3, 5), (4, 5)),
        ({"COMPILE_BATCHES": "1,4"}, (5, 5), (5, 5)),
        ({"MAX_DYNAMIC_BATCH": "6"}, (5, 5), (8, 5)),
        ({"STATIC_PAD_SEQ": "1", "STATIC_PAD_SEQ_LEN": "64", "STATIC_PAD_INPUTS": "ids"}, (1, 5), (1, 64)),
        ({"STATIC_PAD_SEQ": "1", "STATIC_PAD_SEQ_LEN": "64", "STATIC_PAD_INPUTS": "ids:1"}, (1, 1), (1, 1)),
        ({"STATIC_PAD_SEQ_LEN": "64", "STATIC_PAD_INPUTS": "ids:1"}, (1, 5), (1, 5)),
    ],
)
def test_the_plugins_rules_for_padding(standin, variables, given, padded):
    setup = Setup(plugin_at(standin.library), {}, variables={f"ORT_MIGRAPHX_{k}": v for k, v in variables.items()})
    assert padding_of(setup) is None  # as on release 2608
    standin.library.write_text("ORT_MIGRAPHX_COMPILE_BATCHES")
    assert padding_of(setup).apply({"ids": given}, ["ids"]) == {"ids": padded}


def test_shapes_that_depend_on_ever_new_data_get_the_warning_and_the_bound(amd, cache, tmp_path):
    split, model = amd.with_env(STANDIN_UNSUPPORTED="Compress"), models.compressed(tmp_path / "m.onnx", rows=16)
    with Remote(split, model, cache, max_bytes=15_000) as user:
        for count in range(1, 14):
            assert user.run_on({"x": np.ones((16, 32), "f"), "mask": np.arange(16) < count}) == "right"
            assert size_of(cache) <= 15_000
    assert len(said(user.seen, "pad the inputs")) == 1


def test_with_a_node_on_the_cpu_a_change_of_shape_looks_at_one_program(amd, cache, tmp_path):
    split, model = amd.with_env(STANDIN_UNSUPPORTED="Scaler"), models.scale(tmp_path / "m.onnx", 2, "N", cpu_node=True)
    app(split, model, cache, frozen=True, batches=list(range(1, 21)))
    seen = app(split, model, cache, scenario="looks")
    assert (seen["y"], seen["looked"]) == ([[4] * 4] * 2, 1)


def test_a_sequence_of_arrays_of_different_lengths(amd, cache, tmp_path):
    nodes = [
        node("ConcatFromSequence", ["parts"], ["x"], axis=0),
        node("MatMul", ["x", "w"], ["t"]),
        node("Relu", ["t"], ["y"]),
    ]
    parts = onnx.helper.make_tensor_sequence_value_info("parts", FLOAT, [None, 32])
    model = models.save(tmp_path / "m.onnx", nodes, [parts], [tensor("y", FLOAT, [None, 16])], {"w": models.weights(0)})
    with Remote(amd.with_env(STANDIN_UNSUPPORTED="ConcatFromSequence"), model, cache) as user:
        for lengths in ((1, 3), (2, 2), (4, 1, 2)):
            assert user.run_on({"parts": [np.ones((n, 32), np.float32) for n in lengths]}) == "right"
