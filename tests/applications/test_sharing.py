"""All sessions of one model and setup share its programs, its counts and its compiles."""

import gc
import json
import multiprocessing
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime as ort
import pytest
from applications.helpers import InferenceSession, answerer, in_own_process, ones, programs
from support import harness, models

import mxr_cache
from mxr_cache import cached_session
from mxr_cache.provider.setup import DATA_FOLDER
from mxr_cache.session import sharing
from mxr_cache.session.scheduler import Scheduler
from mxr_cache.store import usage


def records(cache):
    harness.forget_shared_models()
    return [usage.read_record(file) for file in usage.record_files(cache)]


def test_a_second_session_loads_nothing_whatever_its_settings(amd, here, model, cache):
    first = cached_session(model, cache, settings={"logid": "first"}, **here(amd))
    loads = amd.events("load")
    second = cached_session(model, cache, settings={"logid": "second"}, **amd.keywords)
    assert answerer(first) == answerer(second) == "gpu" and amd.events("load") == loads
    assert [session.get_session_options().logid for session in (first, second)] == ["first", "second"]


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_retrained_model_shares_nothing_with_its_earlier_version(amd, here, model, cache, as_bytes):
    keywords, sessions = here(amd), []
    for seed in (0, 1):
        models.dense(model, seed)
        sessions.append(cached_session(model.read_bytes() if as_bytes else model, cache, **keywords))
    assert [answerer(session, seed=seed) for seed, session in enumerate(sessions)] == ["gpu"] * 2


def test_the_last_session_frees_the_model_unless_it_was_opened_twice_of_late(amd, here, model, cache, monkeypatch):
    keywords = here(amd)
    gc.disable()  # so that a cycle of references would show
    try:
        first, second = (weakref.ref(cached_session(model, cache, **keywords)._model) for _ in range(2))
        sharing.shared_models(os.getpid()).tidy()
        assert not first() and second()
        monkeypatch.setattr(sharing, "LINGER_SECONDS", -1)
        session = cached_session(model, cache, **keywords)
        sharing.shared_models(os.getpid()).tidy()
        assert session._model is second()
        del session
        sharing.shared_models(os.getpid()).tidy()
        assert not second()
    finally:
        gc.enable()


@pytest.mark.usefixtures("gate")
@in_own_process
def test_a_library_that_opens_a_session_for_each_call_reaches_the_gpu_and_piles_nothing_up(amd, open_model, cache):
    mxr_cache.enable(cache, pad={}, **amd.keywords)
    threads = [answerer(InferenceSession(open_model), 3) and threading.active_count() for _ in range(30)]
    assert harness.wait_for(Path("compiling").exists) and threads[-1] <= threads[3]
    assert sum(type(one) is InferenceSession and "_sess" in vars(one) for one in gc.get_objects()) == 1
    Path("go").touch()
    assert InferenceSession(open_model).wait() and answerer(InferenceSession(open_model), 3) == "gpu"
    loads = amd.events("load")
    assert {answerer(InferenceSession(open_model), 3) for _ in range(5)} == {"gpu"} and amd.events("load") == loads


def test_one_run_at_each_start_counts_towards_a_compile(amd, at_once, open_model, cache):
    def one_start():
        session = at_once(amd, open_model)
        return answerer(session, 3), session.wait(), len(programs(cache))

    assert [one_start() for _ in range(3)] == [("cpu", True, 0), ("cpu", True, 1), ("gpu", True, 1)]
    (record,) = records(cache)
    assert [count[:2] for count in record.counts.values()] == [(1, 2)] and record.model == str(open_model)


def test_a_run_writes_no_record(amd, waiting, model, cache):
    session = waiting(amd, model)
    assert answerer(session) == "gpu" and not usage.record_files(cache)
    del session
    assert len(usage.record_files(cache)) == 1


@pytest.mark.parametrize("content", ["", "[", "[]", '{"counts": [[{"x": "y"}, 1, 2, 3]]}', "[" * 10**5], ids=len)
def test_a_damaged_record_costs_a_log_line_and_its_counts(amd, at_once, waiting, model, cache, log, content):
    answerer(waiting(amd, model))
    (file,) = usage.record_files(cache)
    file.write_text(content)
    assert answerer(at_once(amd, model)) == "gpu" and len(log.saying("Counts of runs are lost")) == 1
    assert [count.gpu for record in records(cache) for count in record.counts.values()] == [1]


def test_a_record_keeps_its_totals_within_its_bound_and_holds_no_values(standin, at_once, open_model, cache):
    session = at_once(standin, open_model)
    assert {answerer(session, batch) for batch in range(1, 2 * usage.MOST_SHAPES)} == {"cpu"}
    (record,) = records(cache)
    assert len(record.counts) == usage.MOST_SHAPES + 1
    assert sum(count.cpu for count in record.counts.values()) == 2 * usage.MOST_SHAPES - 1
    assert json.loads(usage.record_files(cache)[0].read_bytes()).keys() == {"model", "checksum", "dimensions", "counts"}


@harness.posix
def test_a_record_is_as_private_as_its_model(standin, waiting, model, cache):
    model.chmod(0o600)
    answerer(waiting(standin, model))
    assert [file.stat().st_mode & 0o077 for file in usage.record_files(cache)] == [0]


def test_every_stored_program_is_used(amd, at_once, waiting, open_model):
    stored = waiting(amd, open_model)
    assert {answerer(stored, batch) for batch in range(1, 9)} == {"gpu"}
    session = at_once(amd, open_model)
    assert {answerer(session, batch) for batch in range(1, 9)} == {"gpu"}


def test_weights_in_a_folder_of_their_own_are_read_anew_by_each_session(standin, at_once, tmp_path):
    (tmp_path / "weights").mkdir()
    options, sessions = {DATA_FOLDER: tmp_path / "weights"}, []
    for seed in range(3):
        for old in (tmp_path / "weights").iterdir():
            old.unlink()
        model = models.dense(tmp_path / "weights" / "model.onnx", seed, external=True)
        if not seed:
            graph = model.rename(tmp_path / "model.onnx")
        sessions.append(at_once(standin, graph, options=options))
        assert answerer(sessions[-1], seed=seed) and sessions[-1].wait()


def test_each_session_has_its_own_profile(standin, at_once, gate, model):
    sessions = [at_once(standin, model, settings={"enable_profiling": True}) for _ in range(3)]
    assert all(answerer(session) and session.end_profiling() for session in sessions)
    gate.open()
    assert all(session.wait() for session in sessions)


def test_threads_that_meet_a_new_shape_together_reach_the_gpu(amd, at_once, open_model, log, monkeypatch):
    session, together = at_once(amd, open_model), threading.Barrier(8, timeout=60)
    assert [answerer(session, 2) for _ in range(2)] and session.wait() and answerer(session, 3) == "cpu"
    submit = Scheduler.submit
    monkeypatch.setattr(Scheduler, "submit", lambda *arguments: (together.wait(), submit(*arguments)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(answerer, [session] * 8, [3] * 8))
    assert session.wait() and answerer(session, 3) == "gpu" and not log.warnings


def test_a_cancelled_run_leaves_the_program_loaded(at_once, model):
    session, cancelled = at_once(harness.CPU, model), ort.RunOptions()
    assert session.wait() and answerer(session)
    cancelled.terminate, loaded = True, dict(session._model.scheduler.resident.programs)
    with pytest.raises(Exception, match="terminate"):
        session.run(None, ones(), cancelled)
    assert session._model.scheduler.resident.programs == loaded != {}


@in_own_process
def test_a_second_session_with_other_options_outlives_its_models_file(standin, open_model, cache):
    mxr_cache.enable(cache, pad={}, **standin.keywords)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    sessions = InferenceSession(open_model), InferenceSession(open_model, settings)
    open_model.unlink()
    assert [answerer(session, batch) for batch, session in enumerate(sessions, 1)] == ["cpu"] * 2


@harness.posix
@in_own_process
def test_the_runs_of_forked_workers_count_once_each(standin, open_model, cache):
    mxr_cache.enable(cache, pad={}, **standin.keywords)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1  # a fork keeps no threads
    answerer(session := InferenceSession(open_model, settings))
    for _ in range(3):
        (worker := multiprocessing.get_context("fork").Process(target=answerer, args=(session, 3))).start()
        worker.join()
    assert sorted(count.cpu for count in records(cache)[0].counts.values()) == [1, 3]
