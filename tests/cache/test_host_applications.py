"""Applications that are frozen, register the plugin themselves, wrap onnxruntime or end their main thread early."""

import json
import os
import subprocess
import sys
from pathlib import Path

import onnxruntime as ort
import pytest
from caller import program_entries
from support import models
from support.harness import CPU, ROOT, app, environment, finish, posix, said, spawn
from support.models import expected

from mxr_cache import cached_session


@pytest.mark.slow
@posix
def test_an_application_that_pyinstaller_froze_gets_a_hit(model, tmp_path):
    pytest.importorskip("PyInstaller")
    source = "import logging, mxr_cache; logging.basicConfig(level='INFO')\n"
    Path("app.py").write_text(source + "mxr_cache.cached_session('model.onnx', 'cache', provider='cpu')")
    unused = [f"--exclude-module={name}" for name in ("sympy", "pytest", "setuptools", "hypothesis", "requests")]
    freeze = [sys.executable, "-m", "PyInstaller", "--paths", ROOT, *unused, "app.py"]
    subprocess.run(freeze, env=environment({"PYINSTALLER_CONFIG_DIR": tmp_path}), check=True, capture_output=True)
    logs = [subprocess.run("dist/app/app", capture_output=True, text=True, check=True).stderr for _ in range(2)]
    assert "miss: no entry" in logs[0] and "hit: " in logs[1], logs


def test_the_plugin_that_the_application_registered_is_used(amd, model, cache):
    seen = app(amd, model, cache, scenario="registered")
    assert (seen["outcomes"], seen["y"], len(seen["providers"])) == (["miss", "hit"], [expected(0)], 2)


def test_a_library_may_wrap_inference_session_in_a_function(start, amd, tmp_path, batch):
    def traced(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    seen = start(amd, models.dense(tmp_path / "first.onnx"))
    original, calls = ort.InferenceSession, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ort, "InferenceSession", traced)
        seen.session = cached_session(models.dense(tmp_path / "m.onnx", seed=1, batch=batch), "cache", **amd.keywords)
        assert seen.infer() == expected(1) and calls and not seen.said("WARNING")


def test_a_thread_that_outlives_the_main_one_is_cached_too(cache, tmp_path):
    model = models.tables(tmp_path / "model.onnx", count=1, rows=3000)  # large enough to be hashed by a pool
    seen = app(CPU, model, cache, scenario="after_main_thread", batches=[])
    assert not said(seen, "WARNING") and len(program_entries(cache)) == 1


def test_a_thread_that_outlives_the_main_one_can_compile_for_the_gpu(amd, open_model, cache):
    assert app(amd, open_model, cache, scenario="after_main_thread")["y"] == [expected(0)]
    assert len(program_entries(cache)) == 1


@posix
def test_a_daemon_that_has_closed_its_standard_input_can_compile(amd, model, cache):
    seen = app(amd, model, cache, {"preexec_fn": lambda: os.close(0)})
    assert seen["y"] == [expected(0)] and not said(seen, "WARNING")


def test_importing_has_no_side_effect():
    state = "(dict(os.environ), os.getcwd(), os.listdir(), logging.root.handlers[:], signal.getsignal(15))"
    code = f"""import json, logging, os, signal, sys, threading
before = {state}
sys.path.insert(0, {str(ROOT)!a}); import mxr_cache
print(json.dumps([before == {state}, threading.active_count(), list(sys.modules)]))"""
    same, threads, modules = json.loads(finish(spawn(CPU, "-c", code)).out)
    assert same and threads == 1 and not {"onnx", "requests"} & set(modules)
