"""What the script prints and returns, and when it hands over to the checker."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from in_process import plugin  # noqa: F401 (a fixture)
from support import harness, models
from support.server import BODY

import mxr_cache_example as script
from mxr_cache.provider.advice import shell_word

CHECKERS_CODE = 42


@pytest.fixture
def run(plugin, capsys, monkeypatch):  # noqa: F811
    """Runs the command with these variables. The package is absent, unless the fixture `checker` follows."""
    monkeypatch.setitem(sys.modules, "mxr_cache.cli.main", None)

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
    cli = ModuleType("mxr_cache.cli.main")
    cli.run = lambda argv, download=True: calls.append((argv, download)) or CHECKERS_CODE
    monkeypatch.setitem(sys.modules, "mxr_cache.cli.main", cli)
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
    assert ("--provider amdgpu" in result.out.splitlines()[-1]) == bool(code)


def test_one_mode_that_fails_is_enough(run, model):
    result = run(model, STANDIN_FAULT="raise:load")  # a cache folder then compiles again, and so does a context
    assert result.code == 1 and [row[0] for row in rows(result)] == ["NO"] * 3
    del os.environ["STANDIN_FAULT"]
    with patch.dict(script.MODES, env_var=lambda *arguments: script.open_session(*arguments[:-1])):
        result = run(model)
    assert result.code == 1 and [row[0] for row in rows(result)] == ["yes", "NO", "yes"]


RULED_OUT = {
    "a scalar input": (models.scaled, {}),
    "an unnamed dimension": (partial(models.dense, batch=None), {}),
    "two partitions": (partial(models.dense, ops=["Relu", "Tanh", "Abs", "Neg"]), {"STANDIN_UNSUPPORTED": "Tanh"}),
    "a shape that values decide": (models.compressed, {"STANDIN_UNSUPPORTED": "Compress"}),
}


@pytest.mark.parametrize("release", ["2609", "2610.2"])
@pytest.mark.parametrize(("make", "env"), RULED_OUT.values(), ids=RULED_OUT)
def test_a_mode_that_the_model_rules_out_is_skipped(run, make, env, release):
    result = run(make(Path("model.onnx")), STANDIN_RELEASE=release, **env)
    assert result.code == 0 and [row[0] for row in rows(result)] == ["yes", "yes"]
    assert re.match("epcontext +skipped: EPContext needs .* Use cache_dir", result.out.splitlines()[-1])


def test_a_loop_is_refused_before_any_compile(run, standin):
    assert "A Loop cannot be cached" in the_error(run(models.doubling_loop(Path("model.onnx"))))
    assert not standin.events("compile")


@pytest.mark.parametrize("operator", ["RandomNormalLike", "NonZero"])
def test_what_migraphx_cannot_compute_gets_no_verdict_and_the_driver_no_blame(run, operator):
    nodes = [models.node(operator, ["x"], ["t"]), models.node("Cast", ["t"], ["y"], to=models.FLOAT)]
    ends = [models.tensor("x", models.FLOAT, [4])], [models.tensor("y", models.FLOAT, None)]
    result = run(models.save(Path("model.onnx"), nodes, *ends))
    assert f"MIGraphX cannot compute {operator}" in the_error(result) and "driver" not in result.err


@pytest.mark.parametrize(("error", "verdict"), [(0.1, "close"), (0.5, "different")])
def test_a_quantized_model_may_be_further_from_the_cpu(run, error, verdict):
    with patch.dict(sys.modules["standin_faults"].ACTIONS, off=lambda: error):
        assert f"vs CPU: {verdict}" in run(models.quantized(Path("int8.onnx")), STANDIN_FAULT="off:run").out
        assert "vs CPU: different" in run(models.dense(Path("fp32.onnx"))).out


@pytest.mark.parametrize(
    ("fault", "verdict", "code"),
    [("honest_error:run", "close", 0), ("wrong:run", "different", 1), ("exchange:run", "different", 1)],
)
def test_a_fresh_compile_must_agree_with_the_cpu(run, checker, fault, verdict, code):
    result = run(models.two_outputs(Path("model.onnx")), STANDIN_FAULT=fault)
    assert f"outputs vs CPU: {verdict}" in result.out and rows(result) == [("yes", "identical")] * 3
    assert (result.code, checker) == (code, [])


def test_outputs_that_are_all_nan_prove_nothing(run):
    result = run(models.dense(Path("model.onnx"), ops=["Abs", "Exp", "Neg", "Sqrt"]))
    assert result.code == 1 and rows(result) == [("yes", "inconclusive")] * 3


@pytest.mark.parametrize("version", ["1.30.1", "1.32.0"])
@pytest.mark.parametrize("reversed_in_hip", ["", "1"])
@pytest.mark.parametrize(("gpus", "card"), [("0i,1", 1), ("1,0i", 1), ("0,1i", 0), ("1i,0", 0), ("1m,0", 0)])
def test_it_finds_the_card_in_any_order_of_adapters(run, standin, model, gpus, card, reversed_in_hip, version):
    harness.standin(standin.library.parent, "migraphx-backend")
    result = run(model, STANDIN_GPUS=gpus, STANDIN_HIP_REVERSED=reversed_in_hip, STANDIN_ONNXRUNTIME=version)
    assert result.code == 0 and re.match(rf"GPU: STAND-IN for a gfx1100[^.]*adapter {card}\b", result.out)
    assert standin.events(f"computing on adapter {card}") and not standin.events(f"computing on adapter {1 - card}")
    assert ("Not used: STAND-IN for an integrated" in result.out) == ("i" in gpus)


def test_it_goes_on_to_the_next_gpu_and_names_those_that_it_tried(run, standin, model):
    harness.standin(standin.library.parent, "migraphx-backend")
    result = run(model, STANDIN_GPUS="0i,1", STANDIN_FAULT="error:run on adapter 1")
    assert result.code == 0 and re.match("GPU: .*integrated.*adapter 0. Not used: .*adapter 1", result.out)
    assert re.search("compile on .*adapter 1.*\nThat failed: stand-in: refused", result.err)
    assert re.search("adapter 1; .*integrated.*adapter 0", the_error(run(model, STANDIN_FAULT="error:run")))


def test_the_steps_are_counted(run, model):
    assert re.findall(r"^\[(\d)/8\]", run(model).err, re.MULTILINE) == list("12345678")


@pytest.mark.parametrize("form", ["{}", '"{}" '])
def test_the_variable_names_the_library_unless_one_is_given(standin, monkeypatch, form):
    monkeypatch.setenv("MXR_EP_LIBRARY", form.format(standin.library))
    other = harness.standin(Path("other").absolute()).library
    assert (script.find_plugin(None), script.find_plugin(other)) == (standin.library, other)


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
    assert re.search("no whole ONNX model, download or export it again", the_error(run(model)))


def test_a_missing_model_is_named(run):
    assert "There is no file nowhere.onnx. Give --model" in the_error(run("nowhere.onnx"))


def test_a_plugin_that_lists_no_gpu_points_to_the_driver(run, model):
    assert "lists no GPU. Check the driver" in the_error(run(model, STANDIN_GPUS=""))


def test_a_model_that_cannot_run_at_size_one_points_to_the_checkers_flags(run, tmp_path):
    ends = ([models.tensor(name, models.FLOAT, [1, 1, f"{name} length"])] for name in "xy")
    nodes = [models.node("Conv", ["x", "w"], ["y"])]
    model = models.save(tmp_path / "model.onnx", nodes, *ends, {"w": np.ones((1, 1, 3), np.float32)})
    result = run(model)
    assert "The checker takes --dim" in the_error(result) and "each open dimension at 1" in result.err


@pytest.mark.skipif(not shutil.which("pwsh"), reason="PowerShell 7 is not on the PATH")
def test_powershell_reads_a_suggested_command_as_it_was_meant(monkeypatch):
    words = ["C:\\Users\\O'Brien\\m.onnx", "Zoë’s $(model); x.onnx"]
    program = [sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))"]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        command = "& " + " ".join(map(shell_word, program + words))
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
    assert "--install-ep" in error and "--ep-library" in error and zoo.seen == []


def test_a_full_disk_is_no_verdict(run, model, monkeypatch):
    monkeypatch.setattr(script.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    result = run(model, STANDIN_FAULT="no_space:save")
    assert re.match("error: The disk .* is full. Free some space", the_error(result)) and "NO" not in result.out


def test_a_flag_of_the_checker_names_the_package(run, model):
    assert "--json is a flag of the checker. For the checker, run this file in a clone" in the_error(
        run(model, "--json")
    )


@pytest.mark.parametrize("flag", ["--json", "--help", "list"])
def test_any_other_flag_goes_straight_to_the_checker(run, checker, model, flag):
    result = run(model, flag)
    ((argv, download),) = checker
    assert result == harness.Result(CHECKERS_CODE, "", "") and (argv[1], argv[-1], download) == (str(model), flag, True)


def test_with_no_plugin_the_checker_runs_and_alone_says_why(run, checker, model):
    assert run(model, library=".") == harness.Result(CHECKERS_CODE, "", "") and checker[0][1]


def test_with_no_gpu_that_works_one_line_says_why_and_the_checker_runs(run, checker, model):
    result = run(model, STANDIN_FAULT="error:register")
    assert result.code == CHECKERS_CODE and "cannot be used: stand-in: refused" in result.err and not result.out


def test_a_failed_download_is_not_tried_again_by_the_checker(run, checker, zoo):
    zoo.plan = [403]
    assert run("resnet50.onnx").err.count("The download failed: 403") == 1
    assert [download for _, download in checker] == [False] and len(zoo.seen) == 1


@pytest.mark.parametrize(("answer", "why"), [(403, "403"), ("wrong", "SHA-256"), ("cut", "")])
def test_a_failed_download_says_how_to_get_the_model_and_leaves_nothing(run, zoo, answer, why):
    zoo.plan = [answer]
    error = the_error(run("resnet50.onnx"))
    assert why in error and f"Save {zoo.url}/" in error and not list(Path().glob("resnet50*"))


def test_a_download_gets_its_name_when_it_is_whole(zoo):
    zoo.plan = [200]
    assert Path(script.obtain_model(Path("resnet50.onnx"))).read_bytes() == BODY
    assert os.listdir() == ["resnet50.onnx"] and zoo.seen == [("/resnet50-v2-7.onnx", False)]


def test_a_file_that_appears_during_the_download_is_kept(zoo, monkeypatch):
    zoo.plan = [200]
    monkeypatch.setattr(script, "say", lambda _: Path("resnet50.onnx").write_text("mine"))
    script.obtain_model(Path("resnet50.onnx"))
    assert os.listdir() == ["resnet50.onnx"] and Path("resnet50.onnx").read_text() == "mine" and zoo.seen
