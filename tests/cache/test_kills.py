"""An application may be killed at any moment. The next start is right, and clears up."""

import errno
from pathlib import Path

import numpy as np
import pytest
from caller import program_entries, temporary_folders
from support import models
from support.harness import CPU, app, contents, entries, finish, posix, programs, start_app
from support.models import expected


def kill_at(event, standin, model, cache, **keywords):
    assert finish(start_app(standin.with_env(STANDIN_FAULT=f"kill_application:{event}"), model, cache, **keywords)).code


@posix
@pytest.mark.parametrize(("name", "batch"), [("cpu", 1), ("amd", 1), ("amd", "N")])
def test_a_kill_before_any_change_to_the_cache_costs_at_most_the_compile(start, amd, cache, tmp_path, name, batch):
    backend, model = CPU if name == "cpu" else amd, models.dense(tmp_path / "model.onnx", batch=batch)
    killed = app(backend, model, cache, scenario="killed_at_each_step", frozen=True)
    assert killed["status"] == 0 and len(killed["caches"]) > 15
    for left in map(Path, killed["caches"]):
        was_stored = bool(program_entries(left))
        seen = start(backend, model, left)
        assert (seen.y, seen.outcomes) == ([expected(0)], ["hit" if was_stored else "miss"]), left
        assert len(program_entries(left)) == 1 and not temporary_folders(left), left


@posix
def test_a_kill_at_any_step_of_an_eviction_leaves_no_entry_that_answers_wrongly(start, model, cache, tmp_path):
    other = models.dense(tmp_path / "other.onnx", seed=1)
    start(CPU, other)
    killed = app(CPU, model, cache, scenario="killed_at_each_step", max_bytes=1)
    assert killed["status"] == 0
    for left in map(Path, killed["caches"][-20:]):  # the eviction comes last
        assert [start(CPU, one, left).y for one in (other, model)] == [[expected(1)], [expected(0)]]
        assert len(program_entries(left)) == 2


@pytest.mark.parametrize("batch", [pytest.param(1, marks=pytest.mark.windows), "N"])
def test_half_a_program_is_never_loaded_and_is_swept(start, standin, cache, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    kill_at("save", standin, model, cache)
    assert programs(cache) and not program_entries(cache)
    assert start(standin, model).y == [expected(0)] and len(programs(cache)) == 1


def test_a_program_that_a_killed_process_never_checked_is_not_used(start, standin, open_model, cache):
    kill_at("run", standin, open_model, cache, frozen=True)
    assert programs(cache)
    assert start(standin, open_model).outcomes == ["miss"] and standin.events("compile") == 2


@pytest.mark.parametrize("usable", [True, False], ids=["in the cache", "in a temporary cache"])
def test_a_kill_leaves_no_inputs_and_any_later_start_sweeps_the_rest(start, standin, open_model, tmp_path, usable):
    cache = tmp_path / "cache"
    if not usable:
        cache.write_text("a file, where a folder should be")
    kill_at("compile", standin, open_model, cache, batches=[3])
    inputs = np.ones(32, np.float32).tobytes()
    assert temporary_folders(tmp_path) and not any(inputs in data for data, _ in contents(tmp_path).values())
    start(CPU, models.dense(tmp_path / "other.onnx"), cache)
    assert not temporary_folders(tmp_path)


def test_the_folders_of_a_live_session_are_not_swept(start, standin, model, temporary):
    waiting = start(standin.with_env(STANDIN_FIRST_RUN="1"), model, batches=[])  # it has yet to load its program
    folders = temporary_folders(temporary)
    app(CPU, model, "other cache")
    assert folders and temporary_folders(temporary) == folders
    assert waiting.infer() == expected(0) and standin.events("compile") == 1


@posix
def test_on_a_volume_without_locks_a_kill_holds_nobody_up(start, standin, cache, tmp_path, batch, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    model = models.dense(tmp_path / "model.onnx", batch=batch)
    kill_at("compile", standin, model, cache, frozen=True)
    unowned = temporary_folders(cache)
    monkeypatch.setattr("fcntl.flock", flock)
    seen = [start(standin, model, timeout=30) for _ in range(2)]
    assert [(one.y, one.outcomes) for one in seen] == [([expected(0)], ["miss"]), ([expected(0)], ["hit"])]
    assert temporary_folders(cache) == unowned != []  # nothing shows that their owner is dead
    assert len(entries(cache)) == 1 + (batch == "N")
