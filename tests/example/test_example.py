"""The script as a command, copied alone into a folder where it can import none of the package's requirements."""

import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from support import harness, models
from support.harness import ODD, SCRIPT, contents, finish, posix, programs, spawn, wait_for

MODES = ("cache_dir", "env_var", "epcontext")
ALONE = """
import os, runpy, sys
sys.modules.update(dict.fromkeys(["xxhash", "filelock", "onnx", "platformdirs", "mxr_cache"]))
before = dict(os.environ), os.getcwd(), sorted(os.listdir())
try:
    runpy.run_path("my copy.py", run_name="__main__")
finally:
    assert before == (dict(os.environ), os.getcwd(), sorted(os.listdir()))
"""


def lines_of(result):
    return re.findall(r"^(\w+) +loaded from disk: (\w+) +(?:outputs vs fresh: (\w+))?", result.out, re.MULTILINE)


def start_alone(backend, model, *flags, **popen):
    shutil.copy(SCRIPT, "my copy.py")
    return spawn(backend, "-c", ALONE, "--model", model, "--ep-library", backend.library, *flags, **popen)


def alone(backend, model, *flags):
    result = finish(start_alone(backend, model, *flags))
    assert "Traceback" not in result.err, result.err
    return result


@pytest.mark.windows
@pytest.mark.version
def test_it_shows_three_loads_and_leaves_all_as_it_was(amd, tmp_path):
    model, temp = models.dense(tmp_path / "my models" / "model.onnx", batch="N", external=True), tmp_path / ODD
    for folder in (temp, tmp_path / "theirs"):
        folder.mkdir()
    env = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], temp) | {"ORT_MIGRAPHX_CACHE_DIR": tmp_path / "theirs"}
    result = alone(amd.with_env(**env), model.relative_to(tmp_path))
    lines = lines_of(result)
    assert [line[:2] for line in lines] == [(mode, "yes") for mode in MODES] and result.code == 0, result.err
    assert {line[2] for line in lines} <= {"identical", "close"} and not programs(tmp_path)
    assert len(re.findall(r"cold [\d.]+ s, warm [\d.]+ s", result.out)) == 3 and not contents(temp)
    assert (amd.events("compile"), amd.events("load")) == (4, 3)


def test_a_crash_on_loading_is_a_no_and_the_last_line_leads_to_the_checker(standin, model):
    result = alone(standin.with_env(STANDIN_FAULT="crash:load"), model)
    assert lines_of(result) == [(mode, "NO", "") for mode in MODES] and result.code == 1
    assert re.search("--provider amdgpu.*pip install -r requirements.txt", result.out.splitlines()[-1])


def test_a_crash_of_the_first_compile_is_one_message_that_names_the_gpu(standin, model):
    result = alone(standin.with_env(STANDIN_FAULT="crash:compile"), model)
    assert result.code == 2 and result.err.count("\nerror: ") == 1 and not result.out
    assert "That failed: It crashed." in result.err and "process pool" not in result.err
    message = "error: No GPU ran the model: STAND-IN.*adapter 0. It crashed.*a CPU node after the GPU's part"
    assert re.match(message, result.err.splitlines()[-1])


@pytest.mark.parametrize("lacking", ["filelock", "onnx", "platformdirs", "xxhash"])
def test_in_a_clone_that_lacks_a_requirement_it_behaves_as_if_alone(lacking):
    code = f"import runpy, sys; sys.modules[{lacking!r}] = None; sys.path.insert(0, {str(SCRIPT.parent)!r}); "
    code += f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    helped, *refused = (finish(spawn(harness.CPU, "-c", code, *flags)) for flags in (["--help"], [], ["--json"]))
    assert helped.code == 0 and "--ep-library" in helped.out
    for result in refused:
        assert result.code == 2 and re.fullmatch(r"error: .*`pip install -r requirements.txt`\.\s", result.err)


@posix
def test_a_terminal_shows_the_steps_and_the_time_passing(standin, model):
    import pty

    ours, theirs = pty.openpty()
    process = start_alone(
        standin.with_env(STANDIN_FAULT="gate:compile", TMPDIR=Path("plugin").absolute()), model, stderr=theirs
    )
    shown = b""
    while b"2 s\r" not in shown.partition(b"[2/8]")[2]:
        shown += os.read(ours, 1000)
    process.kill()
    process.communicate()
    assert re.search(rb"^This makes four compiles.*\[1/8\].*\[2/8\].*1 s\r2 s", shown, re.DOTALL)


@pytest.mark.windows
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\noid sha256:79\nsize 1\n"])
def test_a_file_that_is_no_model_is_one_message_and_is_kept(standin, model, content):
    model.write_bytes(content)
    result = alone(standin, model)
    assert result.code == 2 and result.err.count("\nerror: ") == 1 and model.read_bytes() == content
    assert re.search("no whole ONNX model, download or export it again", result.err.splitlines()[-1])
    assert "\0" not in result.err


def test_names_cannot_steer_the_terminal(standin):
    """The node fails as it runs, which onnxruntime also logs, under the node's name."""
    nodes = [models.node("Gather", ["x", "row"], ["y"], name="node\x1b]0;title\x07")]
    inputs = [models.tensor("x", models.FLOAT, [1, 4]), models.tensor("row", 7, [1])]
    name = "model.onnx" if os.name == "nt" else "\x1b[2J.onnx"
    result = alone(standin, models.save(Path(name), nodes, inputs, [models.tensor("y", models.FLOAT, None)]))
    assert result.code == 2 and r"node\x1b]0;title\x07" in result.err and "\x1b" not in result.out + result.err


def test_a_library_that_is_damaged_is_one_message(standin, model):
    standin.library.write_text("not a library")
    result = alone(standin, model)
    assert result.code == 2 and result.err.count("\nerror: ") == 1
    assert "Update AMD's package" in result.err.splitlines()[-1]


def test_where_onnxruntime_refuses_the_umbrella_its_back_end_serves(standin, model):
    harness.standin(standin.library.parent, "migraphx-backend")
    result = alone(standin.with_env(STANDIN_GPUS="1m,0", STANDIN_ONNXRUNTIME="1.32.0"), model)
    assert result.code == 0 and standin.events("backend on adapter 0") >= 7 and standin.events("compile") == 4


@posix
def test_ctrl_c_ends_a_compile_and_leaves_nothing(standin, model, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    backend = standin.with_env(STANDIN_FAULT="hang:compile", STANDIN_PIDS=tmp_path / "plugin" / "pids", TMPDIR=temp)
    process = start_alone(backend, model, start_new_session=True)
    started = wait_for((tmp_path / "plugin" / "pids").exists)
    os.killpg(process.pid, signal.SIGINT)
    result = finish(process)
    compiler = int((tmp_path / "plugin" / "pids").read_text().split()[0])
    assert started and result.code == 130 and not psutil.pid_exists(compiler) and not os.listdir(temp)


@posix
def test_the_compiling_process_ends_when_the_script_is_killed(standin, model, tmp_path):
    pids = tmp_path / "plugin" / "pids"
    backend = standin.with_env(STANDIN_FAULT="hang:compile", STANDIN_PIDS=pids, TMPDIR=tmp_path)
    with start_alone(backend, model) as process:
        assert wait_for(pids.exists)
        compiler, its_helper = (psutil.Process(int(pid)) for pid in pids.read_text().split())
        its_helper.kill()
        process.kill()
        assert wait_for(lambda: has_ended(compiler))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_cache_folder_named_like_the_package_is_not_taken_for_it(standin):
    shutil.copy(SCRIPT, ".")
    Path("mxr_cache").mkdir()
    code = "import sys, mxr_cache_example as script; sys.path[:] = ['.']; sys.exit(script.main(['--json']))"
    result = finish(spawn(standin, "-c", code))
    assert result.code == 2 and result.err.startswith("error: --json is a flag of the checker")


@pytest.mark.skipif(os.name != "nt", reason="needs Windows")
@pytest.mark.windows
def test_it_finds_the_newest_windows_ml_package(standin, tmp_path):
    families = {"1.8.9.0": "Microsoft.WinML.AMD.GPU.EP.2", "1.8.65.0": "MicrosoftCorporationII.WinML.AMD.GPU.EP.1.8"}
    for version, family in families.items():
        harness.standin(tmp_path / ODD / f"{family}_{version}_x64__8wekyb3d8bbwe" / "ExecutionProvider")
    shutil.copy(SCRIPT, ".")
    code = "import mxr_cache_example as script; print(*script.find_plugin(None).parts[-3:])"
    result = finish(spawn(standin.with_env(STANDIN_PACKAGES=tmp_path / ODD), "-c", code))
    assert result.out.split() == [f"{family}_1.8.65.0_x64__8wekyb3d8bbwe", "ExecutionProvider", "amdgpu-ep.dll"]
