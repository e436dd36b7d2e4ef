"""Children that crash, hang or shout, and users who press Ctrl-C."""

import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort
import psutil
import pytest
from support import models
from support.harness import CPU, ODD, SCRIPT, check, finish, posix, spawn, start_script, text, wait_for

import mxr_cache_example as script
from mxr_cache.children import Children

WINDOWS = os.name == "nt"
TWO_MODES = ["--mode", "cache_dir", "--mode", "env_var"]


@pytest.fixture
def temp(tmp_path):
    (tmp_path / "temp").mkdir()
    return dict.fromkeys(["TMPDIR", "TEMP", "TMP"], tmp_path / "temp")


def gone(pid):
    with suppress(psutil.NoSuchProcess):
        return not psutil.pid_exists(pid) or (not WINDOWS and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return True


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("crash:compile", ["an access violation (Windows status 0xC0000005)" if WINDOWS else "SIGSEGV", "last words"]),
        ("crash:load", ["would not load", "last words"]),
        ("kill:run", ["exited with status" if WINDOWS else "SIGKILL (Killed), which often means out of memory"]),
        ("no_memory:compile", ["bad_alloc", "Memory ran out"]),
        ("no_space:save", ["Failed to call function", "free disk space"]),
    ],
)
@pytest.mark.sampled
def test_a_fault_fails_its_own_row(standin, model, fault, words):
    result = check(standin.with_env(STANDIN_FAULT=f"{fault}:cache_dir"), model, *TWO_MODES)
    assert (result.code, result.statuses) == (1, {"cache_dir": "failed", "env_var": "ok"})
    assert all(word in result.rows["cache_dir"]["reason"] for word in words), result.rows["cache_dir"]
    assert result.rows["cache_dir"]["loaded_from_disk"] is None


@pytest.mark.parametrize(
    ("event", "message"), [("compile", "The fresh compile failed"), ("register", "cannot be used")]
)
@pytest.mark.windows
@pytest.mark.slow
def test_a_crash_before_any_mode_is_exit_2(standin, model, event, message):
    result = check(standin.with_env(STANDIN_FAULT=f"crash:{event}"), model)
    assert result.code == 2 and message in result.json["error"] and "last words" in result.err


def test_a_crash_at_exit_is_a_note(standin, model):
    result = check(standin.with_env(STANDIN_FAULT="crash_at_exit:load"), model, "--mode", "cache_dir")
    assert result.code == 0 and "warm start: the results were saved, and then it" in result.json["notes"][0]


@pytest.mark.windows
def test_a_time_out_ends_the_child_and_its_helpers_and_frees_its_folder(standin, model, temp, tmp_path):
    hanging = standin.with_env(STANDIN_FAULT="hang:save:cache_dir", STANDIN_PIDS=tmp_path / "pids", **temp)
    seconds = 30 if WINDOWS else 10  # the starts that do not hang must fit in it, under Wine too
    result = check(hanging, model, *TWO_MODES, "--timeout", seconds)
    assert result.statuses == {"cache_dir": "failed", "env_var": "ok"}
    assert f"passed --timeout {seconds} s" in result.rows["cache_dir"]["reason"]
    assert wait_for(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    assert not os.listdir(temp["TMP"])


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.sampled
def test_ctrl_c_leaves_nothing(standin, model, temp, tmp_path, name):
    hanging = standin.with_env(STANDIN_FAULT="hang:save", STANDIN_PIDS=tmp_path / "pids", **temp)
    process = start_script(hanging, model, "--out-dir=out", preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    assert wait_for((tmp_path / "pids").exists)
    process.send_signal(getattr(signal, name))
    result = finish(process)
    assert (result.code, result.out) == (130, "") and "Traceback" not in result.err
    assert wait_for(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    assert not os.listdir(temp["TMP"]) and not os.listdir("out")


@pytest.mark.parametrize("event", ["register", "run"])
@pytest.mark.sampled
def test_the_json_survives_a_noisy_provider(standin, model, event):
    assert check(standin.with_env(STANDIN_FAULT=f"noise:{event}"), model, "--mode", "cache_dir").row["status"] == "ok"


@pytest.mark.parametrize("encoding", ["cp1252", "ascii", "utf-8"])
@pytest.mark.sampled
def test_names_reach_any_console_escaped(tmp_path, encoding):
    model = models.unary(tmp_path / ODD / "model.onnx", "Relu", ["\x1b[2J"], name="模\x1b]0;x\x07\n\u202e\x9b")
    console = CPU.with_env(PYTHONIOENCODING=encoding)
    report, error = text(console, model, "--dim=\x1b[2J=9"), text(console, model, "--dim=N=1")
    assert (report.code, error.code) == (0, 2)
    assert r"\x1b]0;x\x07\n\u202e\x9b [9]" in report.out and r"\x1b[2J" in error.err
    assert "\x1b" not in report.out + report.err + error.err


@pytest.mark.parametrize("terminal", [True, False])
def test_elapsed_time_shows_on_a_terminal_only(capsys, monkeypatch, tmp_path, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    children = Children(tmp_path, dict(os.environ))
    first, second = (children.call(os.getpid, "work") for _ in range(2))
    assert len({first, second, os.getpid()}) == 3
    assert ("\rwork: " in capsys.readouterr().err) == terminal


@pytest.mark.windows
def test_l6_killing_the_command_ends_its_child_and_the_helpers(standin, model, temp, tmp_path):
    process = start_script(
        standin.with_env(STANDIN_FAULT="hang:compile", STANDIN_PIDS=tmp_path / "pids", **temp), model
    )
    assert wait_for((tmp_path / "pids").exists)
    process.kill()
    assert wait_for(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    finish(process)


@pytest.mark.parametrize(("event", "step"), [("compile", "creating the session"), ("run:fresh", "in run()")])
def test_m4_a_crash_still_reports_what_was_known(standin, tmp_path, event, step):
    model = models.dense(tmp_path / "model.onnx", ops=["Relu", "Neg"])
    crashing = standin.with_env(STANDIN_FAULT=f"crash:{event}", STANDIN_UNSUPPORTED="Neg")
    result = check(crashing, model)
    report, facts = result.json, [str(standin.library), "STAND-IN", ort.__version__, "x [1, 32]", step]
    assert result.code == 2 and [fact for fact in facts if fact not in result.err] == []
    assert (report["schema"], report["modes"], report["step"]) == (1, [], f"the fresh compile, {step}")
    assert report["provider"]["library"] == str(standin.library) and step in report["error"]
    assert report["versions"].keys() >= {"script", "python", "platform"}
    if "run" in event:
        assert report["model"]["operators_left_on_cpu"] == ["Neg"] and "replace Neg" in report["error"]


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("raise ImportError('DLL load failed while importing onnxruntime_pybind11_state')", 2, "Visual C++ runtime"),
        ("", 2, "Install what the first lines"),  # what is left when one of two onnxruntime packages is removed
        ("raise KeyboardInterrupt", 130, ""),
        ("raise ImportError('initialization failed') from KeyboardInterrupt()", 130, ""),
    ],
)
def test_m6_a_failed_import_is_one_line(model, tmp_path, source, code, words):
    (tmp_path / "onnxruntime.py").write_text(source)
    result = check(CPU.with_env(PYTHONPATH=tmp_path), model)
    assert result.code == code and len(result.err.splitlines()) <= 1 and words in result.err
    assert code == 130 or words in result.json["error"]


def test_main_works_without_a_guard_and_in_a_thread(model, tmp_path):
    call = f"script.main(['--model', {str(model)!a}, '--provider', 'cpu'])"
    (tmp_path / "app.py").write_text(
        f"import mxr_cache_example as script, threading\nprint('code', {call})\n"
        f"threading.Thread(target=lambda: print('code', {call})).start()"
    )
    assert finish(spawn(CPU.with_env(PYTHONPATH=SCRIPT.parent), "app.py")).out.count("code 0") == 2


@pytest.mark.thorough
def test_a_touch_of_the_model_costs_no_verdict(standin, model):
    process = start_script(standin.with_env(STANDIN_FAULT="slow:compile"), model, "--mode=cache_dir")
    assert wait_for(lambda: standin.events("compile") == 1)
    model.chmod(0o640)
    model.write_bytes(model.read_bytes())
    assert finish(process).code == 0


def test_exchanged_outputs_are_named_and_the_exit_code_stays(standin, tmp_path):
    model = models.two_outputs(tmp_path / "model.onnx")
    result = check(standin.with_env(STANDIN_FAULT="exchange:run"), model, "--mode=cache_dir")
    assert result.code == 0 and "'n2' and 'n1' come back under each other's names" in result.json["notes"][0]


@pytest.mark.quick
def test_main_in_a_gui_whose_streams_can_only_write_and_flush(model, monkeypatch):
    written = []
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, SimpleNamespace(write=written.append, flush=written.copy))
    assert script.main(["--model", str(model), "--provider", "cpu"]) == 0 and "optimized_model" in "".join(written)


@pytest.mark.quick
def test_kept_files_and_records_outlast_a_rename_that_is_blocked_for_a_moment(model, monkeypatch):
    replace, tries = Path.replace, Counter()

    def blocked_once(old, new):
        tries[old] += 1
        if tries[old] % 2:
            raise PermissionError
        return replace(old, new)

    monkeypatch.setattr(Path, "replace", blocked_once)
    assert script.main(["--model", str(model), "--provider", "cpu", "--out-dir", "out"]) == 0
    script.cached_session(model, "cache", provider="cpu")
    assert Path("out/optimized_model/optimized.onnx").exists() and list(Path("cache").glob("*/manifest"))
