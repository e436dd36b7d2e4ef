"""The builder compiles, checks and publishes whether or not the application lives, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from applications.helpers import answerer, programs, run_process, start_process
from support import harness, models

from mxr_cache import cached_session
from mxr_cache.building import client


def builders():
    """Those of this test."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if client.BUILDER in " ".join(process.cmdline()) and process.environ().get("STANDIN_GATE") == os.getcwd():
                found.append(process)
    return found


def leftovers(cache):
    return list(cache.glob(".mxr-work/*"))


def tool(model, cache, keywords, ending="exit"):
    """It answers once, and ends."""
    print(answerer(cached_session(model, cache, wait=False, **keywords)), flush=True)
    if ending == "stay":
        sys.stdin.buffer.read(1)


@pytest.mark.windows
def test_a_tool_that_ends_before_its_compile_is_on_the_gpu_at_a_later_start(amd, gate, model, cache):
    """run_process() reads to the end of the tool's pipes, so it would hang if the builder held them."""
    assert [run_process(amd, tool, model, cache, amd.keywords).out.split() for _ in range(3)] == [["cpu"]] * 3
    assert gate.reached() and not programs(cache)
    gate.open()
    assert harness.wait_for(lambda: programs(cache) and not leftovers(cache))
    assert run_process(amd, tool, model, cache, amd.keywords).out.split() == ["gpu"] and amd.events("compile") == 1


@harness.posix
def test_it_is_apart_from_the_application_has_a_fair_share_and_outlives_a_kill(amd, gate, model, cache):
    application = start_process(amd, tool, model, cache, amd.keywords, "stay")
    assert gate.reached()
    (builder,) = builders()
    family = [builder, *builder.children()]
    assert [process.nice() for process in family] == [os.nice(0)] * 2
    assert builder.cwd() != os.getcwd() and os.getsid(builder.pid) == builder.pid
    application.kill()
    harness.finish(application)
    gate.open()
    assert harness.wait_for(lambda: not builders()) and programs(cache) and not leftovers(cache)


@harness.posix
def test_builders_that_find_their_job_taken_end_with_their_applications(amd, gate, model, cache):
    for _ in range(3):
        run_process(amd, tool, model, cache, amd.keywords)
    assert gate.reached() and harness.wait_for(lambda: len(builders()) == 1)


def test_one_compile_runs_at_a_time_in_a_folder(amd, at_once, gate, cache, tmp_path):
    run_process(amd, tool, models.dense(tmp_path / "first.onnx"), cache, amd.keywords)
    assert gate.reached()
    sessions = [at_once(amd, models.dense(tmp_path / f"{seed}.onnx", seed)) for seed in range(2)]
    assert harness.wait_for(lambda: len(list(cache.glob(".mxr-work/*-*-*.lock"))) == 1 and len(leftovers(cache)) >= 5)
    assert not sessions[0].wait(1) and amd.events("compile") == 1
    gate.open()
    for seed, session in enumerate(sessions):
        assert session.wait() and answerer(session, seed=seed) == "gpu"


def test_an_application_hears_of_the_compile_that_an_earlier_start_asked_for(amd, at_once, gate, model, cache):
    run_process(amd, tool, model, cache, amd.keywords)
    assert gate.reached()
    session = at_once(amd, model)
    assert not session.wait(0.5)
    gate.open()
    assert session.wait() and answerer(session) == "gpu" and amd.events("compile") == 1


@harness.posix
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGTERM"])
def test_a_builder_that_is_ended_leaves_nothing_and_is_not_remembered(amd, at_once, gate, model, cache, log, ending):
    session = at_once(amd, model)
    assert gate.reached()
    (builder,) = builders()
    compilers = builder.children()
    builder.send_signal(getattr(signal, ending))
    assert session.wait() and answerer(session) == "cpu" and "did not finish" in log.warnings[0]
    assert harness.wait_for(lambda: not any(map(is_running, compilers))) and not leftovers(cache)
    gate.open()
    session = at_once(amd, model)
    assert session.wait() and answerer(session) == "gpu"


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_passing_fault_is_tried_again_by_the_same_session_in_time(amd, at_once, model, monkeypatch):
    monkeypatch.setattr("mxr_cache.session.backlog.RETRY_SECONDS", 0)
    session = at_once(amd.with_env(STANDIN_FAULT="gpu_full:compile"), model)
    assert session.wait()
    monkeypatch.delenv("STANDIN_FAULT")
    assert [answerer(session), session.wait(), answerer(session)] == ["cpu", True, "gpu"]


def test_a_builder_that_cannot_start_costs_a_log_line_and_no_answer(amd, at_once, model, log, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(Path("nowhere", "python")))
    session = at_once(amd, model)
    assert [answerer(session) for _ in range(3)] == ["cpu"] * 3 and session.wait(0)
    (warning,) = log.warnings
    assert "No process can be started" in warning


def test_a_program_that_this_process_cannot_load_is_not_asked_for_without_end(
    standin, at_once, model, log, monkeypatch
):
    monkeypatch.setattr("mxr_cache.session.program.open_in", lambda *_: 1 / 0)
    session = at_once(standin, model)
    assert {session.wait() and answerer(session) for _ in range(8)} == {"cpu"} and session.wait(0)
    assert "cannot be loaded" in log.warnings[0] and standin.events("compile") == 1


def read_only_start(model, cache, keywords):
    session = cached_session(model, cache, wait=False, **keywords)
    assert session.wait() and answerer(session) == "gpu"


def test_where_the_cache_cannot_be_written_the_program_serves_this_start(amd, model, cache, tmp_path):
    cache.write_text("a file")
    (temporary := tmp_path / "temporary").mkdir()
    result = run_process(amd.with_env(TMPDIR=temporary), read_only_start, model, cache, amd.keywords)
    assert "Not cached" in result.err and harness.wait_for(lambda: not os.listdir(temporary))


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


def fork_while_the_builder_starts(model, cache, keywords):
    """A fork that kept the builder's pipes would keep it alive, or take its answers."""
    starting, popen, sessions = threading.Event(), subprocess.Popen.__init__, []

    def slow_start(*arguments, **options):
        starting.set()
        time.sleep(0.3)
        popen(*arguments, **options)

    subprocess.Popen.__init__ = slow_start
    opening = threading.Thread(target=lambda: sessions.append(cached_session(model, cache, wait=False, **keywords)))
    opening.start()
    starting.wait()
    fork = os.fork()
    signal.alarm(120)  # so that the test fails where it would hang
    opening.join()
    session = sessions[0] if fork else cached_session(model, cache, wait=False, **keywords)
    assert session.wait() and answerer(session) == "gpu"
    assert not fork or (os.waitpid(fork, 0)[1] == 0 and harness.wait_for(lambda: not builders()))


@harness.posix
def test_a_fork_while_the_builder_starts_reaches_the_gpu_and_exits(amd, model, cache):
    run_process(amd, fork_while_the_builder_starts, model, cache, amd.keywords)
    assert amd.events("compile") == 1
