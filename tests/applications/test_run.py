"""The command run, and MXR_CACHE_DISABLE."""

import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest
from applications.helpers import InferenceSession, answerer, command, error_of, in_own_process, programs
from support import harness

import mxr_cache

TOOL = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
for _ in range(3):
    print(session.run(None, {"x": numpy.ones((1, 32), "f")})[0].round(3).tolist())
"""
CURIOUS = """
import atexit, pickle, sys, threading
class Own: pass
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0], sys.stdin.read())
threading.Timer(0.1, lambda: print(len(pickle.dumps(Own())))).start()
atexit.register(print, "the end", file=sys.stderr)
"""
NO_GPU = "mxr_cache: The cache was off: no AMD plugin is installed"


@pytest.fixture(autouse=True)
def package():
    """As in a clone: only the working directory has it."""
    shutil.copytree(harness.ROOT / "mxr_cache", "mxr_cache", copy_function=shutil.copyfile)  # Wine lacks CopyFile2


def run(backend, *words, **popen):
    return harness.finish(harness.spawn(backend, "-m", "mxr_cache", "run", *words, **popen))


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return path


@pytest.mark.windows
def test_a_tool_goes_from_the_cpu_to_the_gpu_and_each_start_says_so(amd, gate, model, cache):
    amd = amd.with_env(PYTHONIOENCODING="utf-8")  # as the harness reads it
    tool, flags = write("tools/tool.py", TOOL), ["--cache-dir", cache, *amd.flags]
    plain, first = harness.finish(harness.spawn(amd, tool, model)), run(amd, *flags, tool, model)
    assert first.err.splitlines()[-1].startswith(f"mxr_cache: {model}: 0 runs on the GPU, 3 on the CPU. The program")
    gate.open()
    assert harness.wait_for(lambda: programs(cache))
    second = run(amd, *flags, tool, model)
    assert second.err.splitlines()[-1] == f"mxr_cache: {model}: 3 runs on the GPU, 0 on the CPU."
    assert plain.out == first.out == second.out != "" and (first.code, second.code) == (0, 0)


@pytest.mark.parametrize("own_call", ["", "import mxr_cache; mxr_cache.enable('other')"])
def test_with_wait_the_first_start_is_on_the_gpu(amd, model, cache, own_call):
    result = run(amd, "--wait", "--cache-dir", cache, *amd.flags, write("tool.py", own_call + TOOL), model)
    assert "3 runs on the GPU, 0 on" in result.err and programs(cache)


def test_a_package_that_lacks_a_module_is_not_called_missing():
    write("app/__init__.py", "import sys; print(sys.argv); import lacking")
    result = run(harness.CPU, "-m", "app", "word")
    assert (result.code, result.out.strip()) == (1, "['-m', 'word']") and "No module named 'lacking'" in result.err


@pytest.mark.parametrize("program", [["in/app.py"], ["-m", "top"], ["-m", "in"], ["-m", "in.app"], ["in"], ["in.zip"]])
def test_the_program_sees_what_python_would_show_it(program):
    for file in ("in/app.py", "in/__main__.py", "top.py"):
        write(file, CURIOUS)
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("__main__.py", CURIOUS)
    words = [*program, "--help", "--", "-m", "--wait", "", "a b", "--cache-dir=x"]
    with open(write("input", "typed")) as first, open("input") as second:
        plain, ours = (
            harness.finish(harness.spawn(harness.CPU, *words, stdin=first)),
            run(harness.CPU, *words, stdin=second),
        )
    assert (ours.code, ours.out) == (0, plain.out) and "typed" in ours.out
    assert ours.err.splitlines()[0] == "the end" and ours.err.splitlines()[1].startswith(NO_GPU)


@pytest.mark.parametrize(
    "text",
    [
        "raise SystemExit(7)",
        "raise SystemExit('why')",
        "def f(): 1 / 0\nf()",
        "def",
        "import mxr_cache as m; raise m.UserError",
    ],
)
def test_its_exit_code_and_its_traceback_are_its_own(text):
    plain = harness.finish(harness.spawn(harness.CPU, write("app.py", text)))
    ours = run(harness.CPU, "app.py")
    assert ours.code == plain.code != 0 and ours.err.partition(NO_GPU)[0] == plain.err


@harness.posix
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_it_as_it_would_end_python(ending):
    write("app.py", "import time\nprint(flush=True); time.sleep(60)")
    process = harness.spawn(harness.CPU, "-m", "mxr_cache", "run", "app.py", stdin=subprocess.PIPE)
    process.stdout.readline()
    process.send_signal(number := getattr(signal, ending))
    result = harness.finish(process)
    assert result.code == -number and (NO_GPU in result.err) == (ending == "SIGINT")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the program"),
        (["-m"], "Name the program"),
        (["missing.py"], "no script"),
        (["mxr_cache/cli"], "no script"),
        (["-m", "missing"], "no module 'missing'"),
        (["-m", "missing.py"], "cannot be found"),
        (["-m", "json.missing"], "no module"),
        (["--cache-dir", ".", "app.py"], "not a cache of ours"),
        (["--device", "first", "app.py"], "whole number"),
        (["--option", "cache_dir=x", "app.py"], "cache_dir"),
    ],
)
def test_bad_input_runs_nothing(words, message):
    write("app.py", "print('ran')")
    result = run(harness.CPU, *words)
    assert message in error_of(result) and len(result.err.splitlines()) == 1


def test_a_program_with_no_model_is_told_so(standin):
    assert "opened no model" in run(standin, *standin.flags, write("app.py", "")).err


def test_when_disabled_it_runs_the_program_and_says_why(standin, model, tmp_path):
    result = run(standin.with_env(MXR_CACHE_DISABLE=1), *standin.flags, "--wait", write("tool.py", TOOL), model)
    assert result.out and "MXR_CACHE_DISABLE is set" in result.err and not (tmp_path / "default cache").exists()


@pytest.mark.parametrize(
    ("value", "expected"), [("1", "cpu"), ('"1" ', "cpu"), ("true", "cpu"), ("0", "gpu"), ("", "gpu")]
)
@in_own_process
def test_the_variable_turns_enable_off(standin, model, value, expected):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MXR_CACHE_DISABLE", value)
        mxr_cache.enable(wait=True, **standin.keywords)
    assert answerer(InferenceSession(model)) == expected


def test_help_begins_with_the_commands(capsys):
    with pytest.raises(SystemExit):
        command(capsys, "--help")
    first_words = [line.split()[0] for line in capsys.readouterr().out.splitlines()[3:8]]
    assert first_words == ["run", "stats", "warm", "list", "clear"]
