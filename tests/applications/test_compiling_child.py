"""wait=False: one child compiles at a time, at low priority, and ends with the application."""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from applications.helpers import answerer, programs, run_process, start_process
from support import harness, models

from mxr_cache import cached_session


def pythons_of(process):
    """Its children that run. On Windows a virtual environment's python.exe only starts the real one."""
    return [child for child in psutil.Process(process).children() if child.status() != psutil.STATUS_ZOMBIE]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_child_compiles_for_all_sessions_at_low_priority(amd, at_once, gate, tmp_path):
    """Not marked `windows`, since Wine ignores the priority that a process is started with."""
    others = pythons_of(os.getpid())
    sessions = [at_once(amd, models.dense(tmp_path / f"{seed}.onnx", seed)) for seed in range(2)]
    assert gate.reached()
    (child,) = set(pythons_of(os.getpid())) - set(others)
    assert child.nice() == getattr(psutil, "IDLE_PRIORITY_CLASS", 19)
    assert [session.wait(0) for session in sessions] == [False, False] and amd.events("compile") == 1
    gate.open()
    for seed, session in enumerate(sessions):
        assert session.wait() and answerer(session, seed=seed) == "gpu"


def compile_until_told(model, cache, keywords):
    sessions = []
    atexit.register(lambda: [session.wait() for session in sessions])
    sessions += [cached_session(model, cache, wait=False, optimization=level, **keywords) for level in ("all", "basic")]
    atexit.register(harness.wait_for, iter([False] * 5 + [True]).__next__)  # the application takes a while to end
    sys.stdin.buffer.read(1)


@pytest.mark.parametrize("killed", [pytest.param(False, marks=pytest.mark.windows), True])
def test_the_child_ends_with_the_application_and_no_failure_is_remembered(amd, at_once, gate, model, cache, killed):
    application = start_process(amd, compile_until_told, model, cache, amd.keywords)
    assert gate.reached()
    family = psutil.Process(application.pid).children(recursive=True)
    if killed:
        application.kill()
    else:
        application.stdin.write(b".")
        application.stdin.flush()
    assert family and harness.wait_for(lambda: application.poll() is not None and all(map(has_ended, family)))
    if not killed:
        assert harness.finish(application) == harness.Result(0, "", "")
        assert not [path for path in cache.rglob("*") if path.is_file()]
    assert not programs(cache)
    gate.open()
    session = at_once(amd, model)
    assert session.wait() and answerer(session) == "gpu"


def watch_the_end(model, cache, keywords):
    def remove(folder, *arguments):
        print(f"{len(pythons_of(os.getpid()))} children")
        remove_folder(folder, *arguments)

    from mxr_cache.system import temporary

    remove_folder, temporary.remove_folder = temporary.remove_folder, remove
    cached_session(model, cache, wait=False, **keywords)
    assert harness.wait_for(Path("compiling").exists)


def test_at_exit_the_child_ends_before_its_folder_is_removed(amd, gate, model, cache):
    """Else it could fail for that reason, and the failure be remembered."""
    assert run_process(amd, watch_the_end, model, cache, amd.keywords).out.splitlines() == ["0 children"]


def fork_in_mid_compile(model, cache, keywords):
    session = cached_session(model, cache, wait=False, resident=1, **keywords)
    assert [answerer(session), answerer(session)] == ["cpu", "cpu"] and harness.wait_for(Path("compiling").exists)
    if fork := os.fork():
        Path("go").touch()
        assert os.waitpid(fork, 0)[1] == 0
    else:
        assert session.wait(0) and answerer(session) == "cpu"
    assert session.wait() and answerer(session) == "gpu"


@harness.posix
def test_a_fork_in_mid_compile_reaches_the_gpu_too(standin, gate, open_model, cache):
    run_process(standin, fork_in_mid_compile, open_model, cache, standin.keywords)
    assert standin.events("compile") == 1


def fork_while_a_child_starts(model, cache, keywords):
    """The fork inherits a session with threads, and whatever the worker holds in its search for the GPU."""
    starting, popen = threading.Event(), subprocess.Popen.__init__

    def slow_start(*arguments, **options):
        starting.set()
        time.sleep(0.3)
        popen(*arguments, **options)

    subprocess.Popen.__init__ = slow_start
    session = cached_session(model, cache, wait=False, settings={"intra_op_num_threads": 4}, **keywords)
    starting.wait()
    fork = os.fork()
    signal.alarm(120)  # so that the test fails where it would hang
    answerer(session)
    assert session.wait() and answerer(session) == "gpu"
    assert not fork or os.waitpid(fork, 0)[1] == 0


@harness.posix
def test_a_fork_right_after_opening_reaches_the_gpu_and_exits(amd, model, cache):
    run_process(amd, fork_while_a_child_starts, model, cache, amd.keywords)
    assert amd.events("compile") == 1
