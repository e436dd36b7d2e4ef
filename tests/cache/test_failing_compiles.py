"""A compile that crashes, hangs, fails or is interrupted is an error, and leaves nothing behind."""

import logging
import signal
from pathlib import Path

import psutil
import pytest
from caller import NO_CHILD, program_entries, temporary_folders
from support import models
from support.harness import CPU, finish, posix, programs, start_app, wait_for
from support.models import expected

from mxr_cache import UserError

CRASH = "SIGSEGV|access violation"


def all_have_ended(pids):
    def is_running(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_for(lambda: not any(map(is_running, pids.read_text().split())))


@pytest.mark.parametrize(
    ("fault", "batch", "words"),
    [
        pytest.param("crash:compile", 1, f"({CRASH}).*last words", marks=pytest.mark.windows),
        ("crash:compile", "N", rf"for the inputs x \[1, 32\].*({CRASH})"),
        ("crash:save", 1, CRASH),
        ("crash:load", 1, CRASH),
        ("crash:load", "N", CRASH),
        pytest.param("kill:compile", 1, "out of memory", marks=posix),
        ("raise:compile", 1, "MIGraphX could not compile"),
        ("raise:compile", "N", "MIGraphX could not compile"),
    ],
)
def test_the_error_names_the_cause_and_nothing_is_stored(start, standin, cache, tmp_path, fault, batch, words):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    with pytest.raises(UserError, match=words):
        start(standin.with_env(STANDIN_FAULT=fault), model, children=True)
    assert not programs(tmp_path) and not temporary_folders(tmp_path) and standin.events("compile") == 1
    assert start(standin, model).y == [expected(0)]


def test_a_crash_costs_nothing_that_is_stored_or_loaded(start, standin, open_model, cache):
    start(standin, open_model)
    before = programs(cache)
    seen, loads = start(standin.with_env(STANDIN_FAULT="crash:save"), open_model, children=True), standin.events("load")
    with pytest.raises(UserError, match=CRASH):
        seen.infer(2)
    assert seen.infer(1) == expected(0) and programs(cache) == before and standin.events("load") == loads


def test_a_crash_beside_a_node_on_the_cpu_names_its_operator(start, standin, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch, ops=["Relu", "Neg"])
    with pytest.raises(UserError, match="replace Neg"):
        start(standin.with_env(STANDIN_FAULT="crash:run", STANDIN_UNSUPPORTED="Neg"), model, children=True)


def test_a_child_that_crashes_only_as_it_exits_has_done_its_work(start, standin, model, cache):
    seen = start(standin.with_env(STANDIN_FAULT="crash_at_exit:compile"), model, children=True)
    assert seen.y == [expected(0)] and seen.said("the results were saved") and len(programs(cache)) == 1


def test_what_the_child_prints_reaches_the_log_as_debug(start, standin, model, caplog):
    caplog.set_level(logging.DEBUG, "mxr_cache_example")
    seen = start(standin.with_env(STANDIN_FAULT="noise:compile"), model, children=True)
    assert seen.y == [expected(0)] and len(seen.said('DEBUG {"not": json')) == 10_000 and not seen.said("\x1b")


@pytest.mark.parametrize(
    ("event", "batch"), [pytest.param("compile", 1, marks=pytest.mark.windows), ("compile", "N"), ("cpu session", 1)]
)
def test_timeout_ends_a_compile_or_a_check_that_hangs(start, standin, cache, tmp_path, event, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    with pytest.raises(UserError, match="passed `timeout` 2 s"):
        start(standin.with_env(STANDIN_FAULT=f"hang:{event}"), model, children=True, timeout=2)
    assert not programs(cache) and not psutil.Process().children()


def test_timeout_holds_on_the_cpu_too(start, model, cache):
    with pytest.raises(UserError, match="passed `timeout`"):
        start(CPU, model, children=True, timeout=0.001)
    assert not program_entries(cache)
    assert start(CPU, model, children=True, timeout=600).y == [expected(0)] and len(program_entries(cache)) == 1


def test_with_no_child_it_compiles_here_and_says_so(start, amd, cache, tmp_path, batch, caplog):
    assert start(amd, models.dense(tmp_path / "model.onnx", batch=batch), timeout=9).y == [expected(0)]
    assert f"{NO_CHILD}, so it compiles in this process: a crash ends it, and `timeout` is not enforced" in caplog.text
    assert len(programs(cache)) == 1


@posix
@pytest.mark.parametrize(("ending", "batch"), [("SIGINT", 1), ("SIGINT", "N"), ("SIGKILL", 1)])
def test_the_child_and_its_helpers_end_with_the_application(standin, cache, tmp_path, ending, batch):
    model, pids = models.dense(tmp_path / "model.onnx", batch=batch), tmp_path / "pids"
    hanging = standin.with_env(STANDIN_FAULT="hang:compile", STANDIN_PIDS=pids)
    process = start_app(hanging, model, cache)
    assert wait_for(pids.exists)
    process.send_signal(getattr(signal, ending))
    assert all_have_ended(pids)
    result = finish(process)
    assert ending == "SIGKILL" or ("KeyboardInterrupt" in result.err and not temporary_folders(tmp_path))
    assert not program_entries(cache)


@posix
def test_ctrl_c_waits_for_a_compile_in_the_applications_process_to_be_stored(start, standin, cache, tmp_path, batch):
    model, gated = models.dense(tmp_path / "model.onnx", batch=batch), standin.with_env(STANDIN_FAULT="gate:compile")
    process = start_app(gated, model, cache, frozen=True)
    assert wait_for(Path("compiling").exists)
    process.send_signal(signal.SIGINT)
    Path("go").touch()
    assert "KeyboardInterrupt" in finish(process).err
    assert start(standin, model).outcomes == ["hit"]
