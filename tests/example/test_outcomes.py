"""What the script prints and returns, and when it hands over to the checker."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from in_process import plugin  # noqa: F401 (a fixture)
from support import harness, models
from support.server import BODY

import mxr_cache_example as script
from mxr_cache.advice import shell_word

CHECKERS_CODE = 42


@pytest.fixture
def run(plugin, capsys, monkeypatch):  # noqa: F811
    """Runs the command with these variables. The package is absent, unless the fixture `checker` follows."""
    monkeypatch.setitem(sys.modules, "mxr_cache", None)

    def run(model, *flags, library=plugin.library, **env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        code = script.main(["--model", str(model), "--ep-library", str(library), *flags])
        return harness.Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def checker(run, monkeypatch):
    """The calls that a made-up package gets."""
    calls = []
    package, cli = ModuleType("mxr_cache"), ModuleType("mxr_cache.cli")
    package.__spec__ = SimpleNamespace(origin="__init__.py")
    cli.run = lambda argv, download=True: calls.append((argv, download)) or CHECKERS_CODE
    monkeypatch.setitem(sys.modules, "mxr_cache", package)
    monkeypatch.setitem(sys.modules, "mxr_cache.cli", cli)
    return calls


@pytest.fixture
def zoo(server, monkeypatch):
    monkeypatch.setattr(script, "RESNET_URL", f"{server.url}/resnet50-v2-7.onnx")
    monkeypatch.setattr(script, "RESNET_SHA256", hashlib.sha256(BODY).hexdigest())
    return server


def rows(result):
    return re.findall(r"^\w+ +loaded from disk: (\w+) +(?:outputs vs fresh: (\w+))?", result.out, re.MULTILINE)


def the_error(result):
    (error,) = (line for line in result.err.splitlines() if line.startswith("error: "))
    assert result.code == 2 and error == result.err.splitlines()[-1]
    return error


@pytest.mark.parametrize(
    ("env", "row", "code"),
    [
        ({}, ("yes", "identical"), 0),
        ({"STANDIN_GPUS": "1m,0", "STANDIN_ONNXRUNTIME": "1.30.1", "STANDIN_ARCH": "gfx1030"}, ("yes", "identical"), 0),
        ({"STANDIN_FAULT": "last_bits:load"}, ("yes", "close"), 0),
        ({"STANDIN_FAULT": "wrong:load"}, ("yes", "different"), 1),
        ({"ORT_MIGRAPHX_FORCE_RECOMPILE": "1"}, ("NO", "identical"), 1),
        ({"ORT_MIGRAPHX_DISABLE_COMPILED_MODEL_CACHING": "1"}, ("NO", "identical"), 1),
        ({"STANDIN_UNSUPPORTED": "MatMul,Relu"}, ("NO", "identical"), 1),
        ({"STANDIN_FAULT": "raise:save"}, ("NO", ""), 1),
    ],
)
def test_each_verdict_decides_the_exit_code_and_no_checker_can_hide_it(
    run, checker, model, monkeypatch, env, row, code
):
    monkeypatch.setattr(script.ort, "__version__", env.get("STANDIN_ONNXRUNTIME", script.ort.__version__))
    result = run(model, **env)
    assert (rows(result)[:2], result.code, checker) == ([row, row], code, [])
    assert result.out.endswith("--provider amdgpu\n") == bool(code)


def test_one_mode_that_fails_is_enough(run):
    result = run(models.scaled(Path("scalar input.onnx")))
    assert [row[0] for row in rows(result)] == ["yes", "yes", "NO"] and result.code == 1


@pytest.mark.parametrize(
    ("fault", "verdict", "code"),
    [("honest_error:run", "close", 0), ("wrong:run", "different", 1), ("exchange:run", "different", 1)],
)
def test_a_fresh_compile_must_agree_with_the_cpu(run, checker, fault, verdict, code):
    result = run(models.two_outputs(Path("model.onnx")), STANDIN_FAULT=fault)
    assert f"outputs vs CPU: {verdict}" in result.out and rows(result) == [("yes", "identical")] * 3
    assert (result.code, checker) == (code, []) and ("The checker can tell" in result.out) == bool(code)


def test_outputs_that_are_all_nan_prove_nothing(run):
    result = run(models.dense(Path("model.onnx"), ops=["Abs", "Exp", "Neg", "Sqrt"]))
    assert result.code == 1 and rows(result) == [("yes", "inconclusive")] * 3


def test_it_says_which_gpu_it_took(run, model, monkeypatch):
    monkeypatch.setattr(script.ort, "__version__", "1.30.1")
    result = run(model, STANDIN_GPUS="1,0i")
    assert re.search(r"^GPU: .*integrated.*adapter 0\. Not used: .*adapter 1.*--device", result.out, re.MULTILINE)


def test_inputs_that_are_whole_numbers(run):
    table = {"table": np.random.default_rng(0).random((9, 4), "f")}
    nodes = [models.node("Gather", ["table", "ids"], ["t"]), models.node("Relu", ["t"], ["y"])]
    ends = [models.tensor("ids", 7, ["N", "S"])], [models.tensor("y", models.FLOAT, ["N", "S", 4])]
    assert run(models.save(Path("model.onnx"), nodes, *ends, table)).code == 0


def test_a_scalar_output_may_come_back_with_one_dimension_as_from_migraphx(run, monkeypatch):
    program = sys.modules["amd_standin"].Program
    compute = program.run
    monkeypatch.setattr(program, "run", lambda *arguments: [y.reshape(1) for y in compute(*arguments)])
    assert run(models.unary(Path("model.onnx"), "ReduceSum", keepdims=0)).code == 0


def test_an_input_of_text_is_named(run):
    assert "cannot make an input of tensor(string)" in the_error(run(models.unary(Path("m.onnx"), "Identity", kind=8)))


def test_a_web_page_saved_as_the_model_is_named(run, model):
    model.write_text("<!DOCTYPE html><html>Sign in</html>")
    assert re.search("no ONNX model.*Download or export it again", the_error(run(model)))


def test_a_missing_model_is_named(run):
    assert "There is no file nowhere.onnx. Give --model" in the_error(run("nowhere.onnx"))


def test_a_plugin_that_lists_no_gpu_points_to_the_driver(run, model):
    assert "lists no GPU. Check the driver" in the_error(run(model, STANDIN_GPUS=""))


def test_a_model_that_cannot_run_at_size_one_points_to_the_checkers_flags(run, tmp_path):
    ends = ([models.tensor(name, models.FLOAT, [1, 1, f"{name} length"])] for name in "xy")
    nodes = [models.node("Conv", ["x", "w"], ["y"])]
    model = models.save(tmp_path / "model.onnx", nodes, *ends, {"w": np.ones((1, 1, 3), np.float32)})
    assert "Each open dimension was 1. The checker takes --dim" in the_error(run(model))


@pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell 7 is not on the PATH")
def test_powershell_reads_a_suggested_command_as_it_was_meant(monkeypatch):
    words = ["C:\\Users\\O'Brien\\m.onnx", "Zoë’s $(model); x.onnx"]
    program = [sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))"]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        commands = script.shell_command(program + words), "& " + " ".join(map(shell_word, program + words))
    for command in commands:
        assert subprocess.check_output(["pwsh", "-NoProfile", "-Command", command], text=True).strip() == ascii(words)


def test_too_old_an_onnxruntime_is_named(run, model, monkeypatch):
    monkeypatch.setattr(script.ort, "__version__", "1.9.0")
    assert "1.9.0 is too old. Install 1.24" in the_error(run(model))


def test_the_library_may_be_named_by_its_package(run, model):
    library = harness.standin(Path("package", "ExecutionProvider"), "migraphx-ep").library
    assert script.find_plugin("package") == library.absolute() and run(model, library="package").code == 0


@pytest.mark.parametrize("library", [".", "nowhere", "model.onnx"])
def test_without_the_plugin_it_gives_advice_and_downloads_nothing(run, model, zoo, library):
    error = the_error(run("resnet50.onnx", library=library))
    assert "--install-ep" in error and "tests/on_standin.py" in error and zoo.seen == []


def test_a_full_disk_is_no_verdict(run, checker, model, monkeypatch, capsys):
    monkeypatch.setattr(script.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(SystemExit, match="2"):
        run(model, STANDIN_FAULT="no_space:save")
    out, err = capsys.readouterr()
    assert re.fullmatch("error: The disk .* is full. Free some space.*\n", err) and "NO" not in out and checker == []


def test_a_flag_of_the_checker_names_the_package(run, model):
    assert "--json is for the checker. Run it in a clone" in the_error(run(model, "--json"))


@pytest.mark.parametrize("flag", ["--json", "--help", "list"])
def test_any_other_flag_goes_straight_to_the_checker(run, checker, model, flag):
    result = run(model, flag)
    ((argv, download),) = checker
    assert result == harness.Result(CHECKERS_CODE, "", "") and (argv[1], argv[-1], download) == (str(model), flag, True)


@pytest.mark.parametrize("case", [{"library": "."}, {"STANDIN_FAULT": "error:register"}])
def test_with_no_gpu_that_works_one_line_says_why_and_the_checker_runs(run, checker, model, case):
    result = run(model, **case)
    assert result.code == CHECKERS_CODE and [download for _, download in checker] == [True]
    assert len(result.err.splitlines()) == 1 and not result.out


def test_a_failed_download_is_not_tried_again_by_the_checker(run, checker, zoo):
    zoo.plan = [403]
    assert run("resnet50.onnx").err.count("The download failed: 403") == 1
    assert [download for _, download in checker] == [False] and len(zoo.seen) == 1


@pytest.mark.parametrize(("answer", "why"), [(403, "403"), ("wrong", "SHA-256"), ("cut", "")])
def test_a_failed_download_says_how_to_get_the_model_and_leaves_nothing(run, zoo, answer, why):
    zoo.plan = [answer]
    error = the_error(run("resnet50.onnx"))
    assert why in error and f"Save {zoo.url}/" in error and not list(Path().glob("resnet50*"))


def test_a_download_shows_progress_and_gets_its_name_when_it_is_whole(zoo, capsys, monkeypatch):
    zoo.plan = [200]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    script.download_resnet(Path("resnet50.onnx"))
    assert os.listdir() == ["resnet50.onnx"] and Path("resnet50.onnx").read_bytes() == BODY
    assert zoo.seen == [("/resnet50-v2-7.onnx", False)] and "3 of 102 MB" in capsys.readouterr().err


def test_a_file_that_appears_during_the_download_is_kept(zoo):
    zoo.plan = [200]
    Path("resnet50.onnx").write_text("mine")
    script.download_resnet(Path("resnet50.onnx"))
    assert os.listdir() == ["resnet50.onnx"] and Path("resnet50.onnx").read_text() == "mine"
