"""wait=False: what fails leaves the CPU answering, and is not tried again for a week."""

import re
import time
from dataclasses import replace

import numpy as np
import pytest
from applications.helpers import (
    answerer,
    assert_same,
    command,
    encoder,
    last_answerer,
    plain_session,
    programs,
    sentence,
)
from support import harness, models

from mxr_cache import cached_session
from mxr_cache.store import notes
from mxr_cache.store.entry import Manifest
from mxr_cache.store.folder import Store

DAY = 86400


def settled(session):
    assert session.wait()
    return answerer(session)


@pytest.fixture
def crashed(amd, at_once, model, monkeypatch, log):
    """The model, after a start whose compile has crashed. The compiler has been mended since."""
    assert settled(at_once(amd.with_env(STANDIN_FAULT="crash:compile"), model)) == "cpu"
    monkeypatch.delenv("STANDIN_FAULT")
    log.records.clear()
    return model


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        pytest.param("crash", "cannot be compiled", marks=pytest.mark.windows),
        ("raise", "cannot be compiled"),
        ("wrong", "disagrees with the CPU"),
    ],
)
def test_the_cpu_goes_on_after_a_failure_which_the_next_start_does_not_repeat(amd, at_once, model, log, fault, words):
    faulty = amd.with_env(STANDIN_FAULT=f"{fault}:{'run' if fault == 'wrong' else 'compile'}")
    for _ in range(2):
        session = at_once(faulty, model)
        assert [settled(session) for _ in range(3)] == ["cpu"] * 3
    first, second = log.warnings
    assert words in first and words in second and "earlier start" in second
    assert amd.events("compile") == 1


def test_a_failure_is_remembered_for_a_week_and_for_this_driver(amd, at_once, crashed, cache, monkeypatch):
    (note,) = harness.entries(cache)
    manifest = Manifest.read(note)
    replace(manifest, stored_at=time.time() - 6.9 * DAY).write(note)
    assert settled(at_once(amd, crashed)) == "cpu"
    with monkeypatch.context() as updated:
        assert notes.recent_failure(Store(cache), manifest.key)
        updated.setattr(notes, "all_drivers", lambda: ["a newer one"])
        assert not notes.recent_failure(Store(cache), manifest.key)
    replace(manifest, stored_at=time.time() - 7.1 * DAY).write(note)
    assert settled(at_once(amd, crashed)) == "gpu"


def test_a_failure_is_remembered_only_for_its_model_and_setup(amd, at_once, crashed):
    assert settled(at_once(amd, crashed, optimization="basic")) == "gpu"
    session = at_once(amd, models.dense(crashed, seed=1))
    assert session.wait() and answerer(session, seed=1) == "gpu"


def test_wait_true_tries_again(amd, at_once, waiting, crashed):
    assert answerer(waiting(amd, crashed)) == "gpu" and answerer(at_once(amd, crashed)) == "gpu"


def test_warm_tries_again_also_for_an_application_that_pads(amd, at_once, here, cache, tmp_path, capsys, monkeypatch):
    model, pad = encoder(tmp_path / "encoder.onnx"), {"sequence_length": [8]}

    def start(backend):
        session = at_once(backend, model, pad=pad)
        for _ in range(2):
            session.run(None, sentence(5))
            session.wait()
        return last_answerer(session)

    assert start(amd.with_env(STANDIN_FAULT="crash:compile")) == "cpu"
    monkeypatch.delenv("STANDIN_FAULT")
    here(amd)
    flags = "--model", model, "--cache-dir", cache, "--dim", "sequence_length=8", *amd.flags
    assert command(capsys, "warm", *flags).code == 0
    assert start(amd) == "gpu" and amd.events("compile") == 2


def test_a_time_out_is_not_remembered(amd, at_once, model, log, monkeypatch):
    assert settled(at_once(amd, model, timeout=0.001)) == "cpu" and "`timeout`" in log.warnings[0]
    assert settled(at_once(amd, model)) == "gpu"


def test_a_gpu_that_fails_in_a_run_gives_way_to_the_cpu(amd, at_once, waiting, model, log, monkeypatch):
    amd.require_switches()
    waiting(amd, model)
    session = at_once(amd, model)
    assert answerer(session) == "gpu"
    monkeypatch.setenv("STANDIN_FAULT", "raise:run")
    assert [settled(session) for _ in range(3)] == ["cpu"] * 3 and len(log.warnings) == 1


def test_padding_that_changes_the_answers_leaves_them_to_the_cpu(amd, at_once, tmp_path, log):
    model = encoder(tmp_path / "encoder.onnx", masked=False)
    session = at_once(amd, model, pad={"sequence_length": [8]})
    for _ in range(2):
        assert_same(session.run(None, sentence(5)), plain_session(model).run(None, sentence(5)))
        assert session.wait() and last_answerer(session) == "cpu"
    assert "changes the model's answers" in log.warnings[0]


def test_an_application_that_can_start_no_child_compiles_nothing(amd, here, model, cache, log):
    assert settled(cached_session(model, cache, wait=False, **here(amd))) == "cpu"
    (warning,) = log.warnings
    assert "frozen" in warning and "wait=True" in warning and not programs(cache)


def test_an_option_that_turns_the_cache_off_compiles_nothing(standin, at_once, model, log):
    assert settled(at_once(standin, model, options={"disable_caching": "1"})) == "cpu"
    assert "disable_caching" in log.warnings[0] and standin.events("compile") == 0


def test_sizes_that_values_decide_stay_on_the_cpu(amd, at_once, tmp_path, log):
    session = at_once(amd.with_env(STANDIN_UNSUPPORTED="Compress"), models.compressed(tmp_path / "model.onnx"))
    for kept in (3, 3, 5):
        feed = {"x": np.ones((8, 32), np.float32), "mask": np.arange(8) < kept}
        assert session.run(None, feed)[0].tolist() == models.expected(0, kept)
        assert session.wait() and last_answerer(session) == "cpu"
    (warning,) = log.warnings
    assert "decide the size of what Compress gives" in warning


@pytest.mark.parametrize(
    ("fault", "words"), [("terminate", "Try again"), ("gpu_full", "out of memory.*Memory ran out")]
)
def test_a_passing_fault_is_named_and_not_remembered(amd, at_once, model, log, monkeypatch, fault, words):
    assert settled(at_once(amd.with_env(STANDIN_FAULT=f"{fault}:compile"), model)) == "cpu"
    assert re.search(words, log.warnings[0]) and "driver" not in log.warnings[0]
    monkeypatch.delenv("STANDIN_FAULT")
    assert settled(at_once(amd, model)) == "gpu"


def answerers_at_a_start(session, batch):
    return [session.wait() and answerer(session, batch) for _ in range(3)][-1]


@pytest.mark.parametrize(("failing", "other"), [([64], "gpu"), ([64, 32], "cpu")])
def test_a_failure_holds_for_its_shapes_and_two_for_the_model(amd, at_once, open_model, monkeypatch, failing, other):
    for batch in failing:
        assert answerers_at_a_start(at_once(amd.with_env(STANDIN_FAULT="raise:compile"), open_model), batch) == "cpu"
    monkeypatch.delenv("STANDIN_FAULT")
    assert [answerers_at_a_start(at_once(amd, open_model), batch) for batch in (64, 1)] == ["cpu", other]
