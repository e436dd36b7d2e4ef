"""Processes, threads and forks that use one cache at once."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from caller import program_entries
from support import models
from support.harness import CPU, answer, app, lingering, posix, said, start_app, wait_for
from support.models import expected

from mxr_cache import UserError, cached_session


@contextmanager
def compiling_elsewhere(standin, model, cache):
    """Another application is held in its compile until the file `go` exists."""
    process = start_app(standin.with_env(STANDIN_FAULT="gate:compile"), model, cache, frozen=True)
    try:
        assert wait_for(Path("compiling").exists)
        yield
    finally:
        Path("go").touch()
        seen = answer(process)
    assert (seen["y"], seen["outcomes"]) == ([expected(0)], ["miss"])


@pytest.mark.windows
def test_cold_starts_at_once_build_once(backend, model, cache):
    slow = backend.with_env(STANDIN_FAULT="slow:compile")
    seen = [answer(process) for process in [start_app(slow, model, cache) for _ in range(4)]]
    assert [one["y"] for one in seen] == [[expected(0)]] * 4
    assert sorted(outcome for one in seen for outcome in one["outcomes"]) == ["hit"] * 3 + ["miss"]
    assert len(program_entries(cache)) == 1


def test_live_sessions_compile_a_new_shape_once(start, amd, open_model, cache):
    start(amd, open_model)
    users = [lingering(amd.with_env(STANDIN_FAULT="slow:compile"), open_model, cache) for _ in range(3)]
    for user in users:
        user.stdin.write(b"\n")
        user.stdin.flush()
    seen = [answer(user) for user in users]
    assert all(one["y"][1] == expected(0, 3) for one in seen) and amd.events("compile") == 2
    assert sum(len(said(one, "compiling for")) for one in seen) == 1


@pytest.mark.windows
def test_a_wait_is_logged_while_it_lasts_and_ends_in_a_hit(start, standin, model, cache, caplog):
    with ThreadPoolExecutor(1) as pool, compiling_elsewhere(standin, model, cache):
        waiter = pool.submit(start, standin, model)
        assert wait_for(lambda: "Waiting for another process" in caplog.text) and not waiter.done()
    assert waiter.result().outcomes == ["hit"] and standin.events("compile") == 1


def test_a_stuck_compile_holds_up_only_its_own_entry_and_only_until_timeout(start, standin, open_model, cache):
    with compiling_elsewhere(standin, open_model, cache):
        with pytest.raises(UserError, match=r"the wait passed `timeout` 0\.2 s"):
            start(standin, open_model, timeout=0.2)
        assert start(standin, open_model, batches=[2], timeout=30).y == [expected(0, 2)]
        assert start(CPU, open_model, timeout=30).y == [expected(0)]


@pytest.mark.windows
def test_threads_build_each_model_once_whatever_the_cache_variable_says(start, backend, cache, tmp_path):
    (tmp_path / "theirs").mkdir()
    seen = start(backend.with_env(ORT_MIGRAPHX_CACHE_DIR="theirs"), models.dense(tmp_path / "first.onnx"), "warm-up")
    pair = [models.dense(tmp_path / str(seed) / "model.onnx", seed) for seed in (0, 1)]
    before, gate = dict(os.environ), threading.Barrier(8)

    def work(model):
        gate.wait()
        return cached_session(model, cache, **backend.keywords).run(None, {"x": [[1.0] * 32]})[0].tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, pair * 4)) == [expected(0), expected(1)] * 4
    assert sorted(seen.outcomes_so_far()[1:]) == ["hit"] * (0 if backend.name == "amd" else 6) + ["miss"] * 2
    assert dict(os.environ) == before and not os.listdir(tmp_path / "theirs")


def test_opening_a_session_never_changes_what_another_thread_sees_in_os_environ(start, meddle, amd, model):
    during, plugin = [], amd.with_env(ORT_MIGRAPHX_CACHE_DIR="theirs", MIGRAPHX_DISABLE_MLIR="1")
    start(plugin, model)
    meddle(before=lambda: during.append(os.environ.copy()))
    assert start(plugin, model).outcomes == ["hit"] and during == [os.environ.copy()]


def test_an_entry_that_is_evicted_as_it_is_loaded_is_right_all_the_same(start, meddle, backend, model, cache):
    def evict():
        for file in cache.glob("mxr-*/*"):
            file.unlink()

    start(backend, model)
    meddle(before=evict)
    assert start(backend, model).y == [expected(0)] and start(backend, model).y == [expected(0)]


@posix
def test_a_fork_while_another_thread_opens_a_session_can_open_its_own(amd, model, cache, tmp_path):
    other = str(models.dense(tmp_path / "other.onnx", seed=1))
    assert app(amd, model, cache, scenario="forked_in_opening", other=other, frozen=True)["status"] == 0
    assert json.loads(Path("fork.json").read_text())["y"] == [expected(1)]


@posix
def test_a_fork_during_a_run_gets_an_error_and_one_after_it_runs(standin, open_model, cache):
    seen = app(standin, open_model, cache, scenario="forked_in_run")
    assert (seen["during"], seen["after"], seen["y"]) == (3, 0, expected(0, 2))
    assert standin.events("compile") == 2
