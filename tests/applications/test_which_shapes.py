"""wait=False with open dimensions: which shapes are compiled, and which stay loaded."""

import numpy as np
import pytest
from applications.helpers import answerer, assert_same, encoder, last_answerer, plain_session, programs, sentence
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument


def settled(session, batch):
    """One run, and whatever it sets going."""
    who = answerer(session, batch)
    assert session.wait()
    return who


@pytest.fixture
def stored(amd, waiting, open_model):
    """The batch sizes 1 to 3 are in the cache."""
    session = waiting(amd, open_model)
    assert [answerer(session, batch) for batch in (1, 2, 3)] == ["gpu"] * 3
    return open_model


def test_a_shape_compiles_from_its_second_use(amd, at_once, open_model, cache):
    session = at_once(amd, open_model)
    assert [settled(session, batch) for batch in (1, 2, 3)] == ["cpu"] * 3 and not programs(cache)
    assert [settled(session, batch) for batch in (2, 2, 4, 2)] == ["cpu", "gpu", "cpu", "gpu"]
    assert amd.events("compile") == 1


def test_a_size_of_pad_compiles_from_its_first_use_and_a_larger_input_does_not(amd, at_once, gate, tmp_path):
    model = encoder(tmp_path / "encoder.onnx")
    session = at_once(amd, model, pad={"sequence_length": [8, 16]})
    session.run(None, sentence(17))
    assert session.wait(0)
    assert_same(session.run(None, sentence(5)), plain_session(model).run(None, sentence(5)))
    assert gate.reached() and last_answerer(session) == "cpu"
    gate.open()
    session.wait()
    assert_same(session.run(None, sentence(3)), plain_session(model).run(None, sentence(3)))
    assert last_answerer(session) == "gpu" and amd.events("compile") == 1


def test_a_stored_shape_runs_on_the_gpu_from_its_first_use(amd, at_once, stored):
    session = at_once(amd, stored)
    assert [answerer(session, batch) for batch in (3, 1, 4, 2)] == ["gpu", "gpu", "cpu", "gpu"]
    assert session.wait(0) and amd.events("compile") == 3


def test_more_shapes_than_resident_do_not_thrash(amd, at_once, stored):
    session, loads = at_once(amd, stored, resident=2), amd.events("load")
    rounds = [[settled(session, batch) for batch in (1, 2, 3, 4)] for _ in range(10)]
    assert rounds == [["gpu", "gpu", "cpu", "cpu"]] * 10
    assert (amd.events("load") - loads, amd.events("compile")) == (2, 3)


def test_a_shape_that_is_used_much_more_takes_the_place_of_the_least_used(amd, at_once, stored):
    session = at_once(amd, stored, resident=2)
    for batch in [1] * 6 + [2] * 2 + [3] * 6:
        settled(session, batch)
    assert [answerer(session, batch) for batch in (1, 2, 3)] == ["gpu", "cpu", "gpu"]


def test_the_resident_shapes_follow_a_change_in_the_inputs(amd, at_once, stored, monkeypatch):
    monkeypatch.setattr("mxr_cache.session.resident.FORGET_AFTER", 20)
    session = at_once(amd, stored, resident=1)
    assert {settled(session, 1) for _ in range(200)} == {"gpu"}
    assert [settled(session, 2) for _ in range(60)][-1] == "gpu"


def test_no_more_than_resident_shapes_wait_for_a_compile(amd, at_once, gate, open_model):
    session = at_once(amd, open_model, resident=1)
    assert {answerer(session, batch) for batch in [1, 2, 3, 4] * 3} == {"cpu"}
    gate.open()
    assert session.wait() and amd.events("compile") == 1


def test_shapes_that_never_settle_are_logged_once_with_the_cure(amd, at_once, open_model, log, cache):
    session = at_once(amd, open_model)
    assert {settled(session, batch) for batch in range(1, 40)} == {"cpu"}
    (warning,) = log.warnings
    assert "`pad`" in warning and not programs(cache)


def test_wrong_inputs_start_no_compile(amd, at_once, gate, open_model):
    session = at_once(amd, open_model)
    for _ in range(3):
        with pytest.raises(InvalidArgument, match="invalid dimensions"):
            session.run(None, {"x": np.ones((2, 5), np.float32)})
    assert session.wait(0)
