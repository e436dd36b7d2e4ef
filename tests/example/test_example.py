"""The script, copied alone into an empty folder, where it can import none of the package's requirements."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import harness, models
from support.harness import CPU, ODD, SCRIPT, contents, finish, programs, spawn

MODES = ("cache_dir", "env_var", "epcontext")
ALONE = """
import os, runpy, sys
sys.modules.update(dict.fromkeys(["xxhash", "filelock", "mxr_cache"]))
before = dict(os.environ), os.getcwd(), sorted(os.listdir())
try:
    runpy.run_path("my copy.py", run_name="__main__")
finally:
    assert before == (dict(os.environ), os.getcwd(), sorted(os.listdir()))
"""


def lines_of(result):
    return re.findall(r"^(\w+) +loaded from disk: (\w+) +(?:outputs vs fresh: (\w+))?", result.out, re.MULTILINE)


@pytest.fixture
def alone():
    shutil.copy(SCRIPT, "my copy.py")

    def run(backend, model, *flags):
        library = ["--ep-library", backend.library] if backend.library else []
        result = finish(spawn(backend, "-c", ALONE, "--model", model, *library, *flags))
        assert "Traceback" not in result.err, result.err
        return result

    return run


@pytest.mark.quick
@pytest.mark.windows
@pytest.mark.version
def test_it_shows_three_loads_and_leaves_all_as_it_was(alone, each_amd, tmp_path):
    model, temp = models.dense(tmp_path / "my models" / "model.onnx", batch="N"), tmp_path / ODD
    for folder in (temp, tmp_path / "theirs"):
        folder.mkdir()
    env = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], temp) | {"ORT_MIGRAPHX_CACHE_DIR": tmp_path / "theirs"}
    result = alone(each_amd.with_env(**env), model.relative_to(tmp_path))
    lines = lines_of(result)
    assert [line[:2] for line in lines] == [(mode, "yes") for mode in MODES] and result.code == 0, result.err
    assert {line[2] for line in lines} <= {"identical", "close"} and not programs(tmp_path)
    assert len(re.findall(r"cold [\d.]+ s, warm [\d.]+ s", result.out)) == 3 and not contents(temp)


@pytest.mark.parametrize(
    ("switches", "loaded", "outputs"),
    [
        ({"STANDIN_GPUS": "1m,0", "STANDIN_ONNXRUNTIME": "1.30.1", "STANDIN_ARCH": "gfx1030"}, "yes", "identical"),
        pytest.param({"ORT_MIGRAPHX_FORCE_RECOMPILE": "1"}, "NO", "identical", marks=pytest.mark.quick),
        ({"ORT_MIGRAPHX_DISABLE_COMPILED_MODEL_CACHING": "1"}, "NO", "identical"),
        ({"STANDIN_UNSUPPORTED": "MatMul,Relu"}, "NO", "identical"),
        ({"STANDIN_FAULT": "last_bits:load"}, "yes", "close"),
        ({"STANDIN_FAULT": "wrong:load"}, "yes", "different"),
        ({"STANDIN_FAULT": "crash:load"}, "NO", ""),
    ],
)
def test_each_verdict_can_come_out_the_other_way(alone, standin, model, switches, loaded, outputs):
    result = alone(standin.with_env(**switches), model)
    assert lines_of(result)[:2] == [(mode, loaded, outputs) for mode in MODES[:2]]
    assert result.code == (0 if loaded == "yes" and outputs != "different" else 1)


def test_outputs_that_are_all_nan_prove_nothing(alone, standin, tmp_path):
    result = alone(standin, models.dense(tmp_path / "model.onnx", ops=["Abs", "Exp", "Neg", "Sqrt"]))
    assert result.code == 1 and {line[2] for line in lines_of(result)} == {"inconclusive"}


def test_where_onnxruntime_refuses_the_umbrella_its_back_end_serves(alone, standin, model):
    harness.standin(standin.library.parent, "migraphx-backend")
    result = alone(standin.with_env(STANDIN_GPUS="1m,0", STANDIN_ONNXRUNTIME="1.32.0"), model)
    assert result.code == 0 and standin.events("backend on adapter 0") == 7 and standin.events("compile") == 4


def test_it_says_which_gpu_it_took(alone, standin, model):
    result = alone(standin.with_env(STANDIN_GPUS="1,0i", STANDIN_ONNXRUNTIME="1.30.1"), model)
    assert re.search(r"^GPU: .*integrated.*adapter 0\. Not used: .*adapter 1.*--device", result.out, re.MULTILINE)


@pytest.mark.parametrize(
    ("fault", "content", "words"), [("crash:compile", None, "crashed"), ("", b"", "CPU failed"), ("", b"<html>", "CPU")]
)
def test_a_crash_or_a_bad_model_is_one_message(alone, standin, model, fault, content, words):
    if content is not None:
        model.write_bytes(content)
    result = alone(standin.with_env(STANDIN_FAULT=fault), model)
    assert result.code == 2 and result.err.count("error: ") == 1 and words in result.err.splitlines()[-1]


def test_with_no_plugin_it_says_what_to_install(alone, model):
    result = alone(CPU, model, "--ep-library", ".")
    assert result.code == 2 and "Install AMD's Windows ML package" in result.err


def test_a_flag_of_the_checker_names_the_package(alone, model):
    result = alone(CPU, model, "--json")
    assert result.code == 2 and "--json" in result.err and "copy the project's folder mxr_cache" in result.err


def test_a_released_name_that_is_in_the_package_says_how_to_get_it():
    shutil.copy(SCRIPT, ".")
    code = "import sys; sys.modules['mxr_cache'] = None; from mxr_cache_example import cached_session"
    error = finish(spawn(CPU, "-c", code)).err.splitlines()[-1]
    assert error.startswith("ImportError: cached_session is in the package") and "copy the project's folder" in error


def test_a_failed_download_says_how_to_get_the_model(alone, server):
    server.plan = [403]
    result = alone(CPU.with_env(HF_ENDPOINT=server.url), "resnet50.onnx")
    assert result.code == 2 and "403" in result.err and f"Save {server.url}/" in result.err


def test_demo_runs_the_example(standin, model):
    shutil.copy(SCRIPT, ".")
    code = "import sys; from mxr_cache_example import demo; assert demo(*sys.argv[1:]) is None"
    result = finish(spawn(standin, "-c", code, model, standin.library))
    assert result.code == 0 and lines_of(result) == [(mode, "yes", "identical") for mode in MODES]


@pytest.mark.parametrize(("fault", "code"), [("", 0), ("wrong:load", 1), ("crash:register", 2)])
def test_beside_the_package_only_a_failure_goes_on_to_the_checker(standin, model, fault, code):
    backend = standin.with_env(STANDIN_FAULT=fault)
    result = finish(spawn(backend, SCRIPT, "--model", model, "--ep-library", standin.library))
    assert result.code == code and ("takes over" in result.err) == bool(code)
    assert ("Versions" in result.out + result.err) == bool(code)


def test_exchanged_outputs_are_named(alone, standin, tmp_path):
    result = alone(standin.with_env(STANDIN_FAULT="exchange:run"), models.two_outputs(Path("model.onnx")))
    assert "under each other's names, cached or not: ['n2', 'n1']" in result.out


def test_inputs_that_are_whole_numbers(alone, standin):
    table = {"table": np.random.default_rng(0).random((9, 4), "f")}
    nodes = [models.node("Gather", ["table", "ids"], ["t"]), models.node("Relu", ["t"], ["y"])]
    ends = [models.tensor("ids", 7, ["N", "S"])], [models.tensor("y", models.FLOAT, ["N", "S", 4])]
    assert alone(standin, models.save(Path("model.onnx"), nodes, *ends, table)).code == 0


def test_an_input_of_text_is_named(alone, standin):
    result = alone(standin, models.unary(Path("model.onnx"), "Identity", kind=8))
    assert result.code == 2 and "cannot make an input of tensor(string)" in result.err
