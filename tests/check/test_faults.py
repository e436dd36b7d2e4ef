"""Children that crash, hang or shout, and users who press Ctrl-C."""

import os
import signal
from contextlib import suppress

import onnxruntime as ort
import psutil
import pytest
from check.pretend import check
from support import models
from support.harness import finish, posix, start_script, wait_for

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
        ("no_space:save", ["Failed to call function", "prints the cause on stderr"]),
    ],
)
def test_a_fault_fails_its_own_row(standin, model, fault, words):
    result = check(standin.with_env(STANDIN_FAULT=f"{fault}:cache_dir"), model, *TWO_MODES)
    assert (result.code, result.statuses) == (1, {"cache_dir": "failed", "env_var": "ok"})
    assert all(word in result.rows["cache_dir"]["reason"] for word in words), result.rows["cache_dir"]
    assert result.rows["cache_dir"]["loaded_from_disk"] is None


@pytest.mark.parametrize(
    ("event", "message"), [("compile", "The fresh compile failed"), ("register", "cannot be used")]
)
@pytest.mark.windows
def test_a_crash_before_any_mode_is_exit_2(standin, model, event, message):
    result = check(standin.with_env(STANDIN_FAULT=f"crash:{event}"), model)
    assert result.code == 2 and message in result.json["error"] and "last words" in result.err


def test_a_crash_at_exit_is_a_note(standin, model):
    result = check(standin.with_env(STANDIN_FAULT="crash_at_exit:load"), model, "--mode", "cache_dir")
    assert result.code == 0 and "warm start: the results were saved, and then it" in result.json["notes"][0]


@pytest.mark.windows
def test_a_time_out_ends_the_child_and_its_helpers_and_frees_its_folder(standin, model, temp, tmp_path):
    hanging = standin.with_env(STANDIN_FAULT="hang:save:cache_dir", STANDIN_PIDS=tmp_path / "pids", **temp)
    seconds = 20 if WINDOWS else 5  # for the one real child to get as far as its hang
    result = check(hanging, model, *TWO_MODES, "--timeout", seconds)
    assert result.statuses == {"cache_dir": "failed", "env_var": "ok"}
    assert f"passed --timeout {seconds} s" in result.rows["cache_dir"]["reason"]
    assert wait_for(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    assert not os.listdir(temp["TMP"])


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_ctrl_c_leaves_nothing(standin, model, temp, tmp_path, name):
    hanging = standin.with_env(STANDIN_FAULT="hang:save", STANDIN_PIDS=tmp_path / "pids", **temp)
    process = start_script(hanging, model, "--out-dir=out")
    assert wait_for((tmp_path / "pids").exists)
    process.send_signal(getattr(signal, name))
    result = finish(process)
    assert (result.code, result.out) == (130, "") and "Traceback" not in result.err
    assert wait_for(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    assert not os.listdir(temp["TMP"]) and not os.listdir("out")


@pytest.mark.parametrize("event", ["trial", "load"])
def test_the_json_survives_a_noisy_provider(standin, model, event, capfd):
    result = check(standin.with_env(STANDIN_FAULT=f"noise:{event}"), model, "--mode", "cache_dir")
    assert result.row["status"] == "ok" and "json" not in result.err + "".join(capfd.readouterr())


@pytest.mark.windows
def test_killing_the_command_ends_its_child_and_the_helpers(standin, model, temp, tmp_path):
    process = start_script(
        standin.with_env(STANDIN_FAULT="hang:register", STANDIN_PIDS=tmp_path / "pids", **temp), model
    )
    assert wait_for((tmp_path / "pids").exists)
    process.kill()
    assert wait_for(lambda: all(gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))
    finish(process)


@pytest.mark.parametrize(("event", "step"), [("compile", "creating the session"), ("run:fresh", "in run()")])
def test_a_crash_still_reports_what_was_known(standin, tmp_path, event, step):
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
