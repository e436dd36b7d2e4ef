"""What an installed application meets: waits, updates, long paths, freezing, and the keywords."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import models
from support.harness import (
    CPU,
    SCRIPT,
    answer,
    app,
    contents,
    entries,
    environment,
    finish,
    make_read_only,
    posix,
    said,
    start_app,
    wait_for,
)
from support.models import expected

import mxr_cache_example as script
from mxr_cache.cache import building, keys


@posix
def test_l4_a_fork_while_another_thread_compiles(amd, model, cache, tmp_path):
    seen = app(amd, model, cache, scenario="forked", other=str(models.dense(tmp_path / "other.onnx", seed=1)))
    assert seen["status"] == 0 and json.loads(Path("child.json").read_text()) == [expected(1)]


@pytest.mark.windows
def test_c8_a_wait_is_logged_while_it_lasts(standin, model, cache):
    holder = start_app(standin, model, cache, scenario="gated")
    assert wait_for(Path("compiling").exists)
    waiter, log = start_app(standin, model, cache), Path(standin.env["STANDIN_LOG"])
    told = wait_for(lambda: "said Waiting for another process" in log.read_text())
    Path("go").touch()
    assert (answer(holder)["outcomes"], answer(waiter)["outcomes"]) == (["miss"], ["hit"]) and told


@posix
@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.sampled
def test_l5_a_kill_on_a_volume_without_locks(standin, cache, tmp_path, batch):
    model, killing = (
        models.dense(tmp_path / "model.onnx", batch=batch),
        standin.with_env(STANDIN_FAULT="kill_application:compile"),
    )
    assert finish(start_app(killing, model, cache, scenario="without_locks", host="one")).code
    seen = [app(standin, model, cache, scenario="without_locks", host="two") for _ in range(2)]
    assert seen[0]["y"] == seen[1]["y"] == [expected(0)] and seen[1]["outcomes"] == ["hit"]


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.windows
@pytest.mark.sampled
@pytest.mark.slow
def test_c10_an_updated_migraphx_refuses_the_program(amd, cache, tmp_path, batch):
    model, updated = models.dense(tmp_path / "model.onnx", batch=batch), amd.with_env(STANDIN_MXR_VERSION="2")
    app(amd, model, cache)
    assert amd.events("compile") == 1
    seen = app(updated, model, cache)
    assert seen["y"] == [expected(0)] and said(seen, "update of MIGraphX") and not said(seen, "checksum")
    assert app(updated, model, cache)["outcomes"] == ["hit"] and amd.events("compile") == 2


@posix
def test_c10_in_a_read_only_install(amd, model, cache):
    app(amd, model, cache)
    seen = app(amd.with_env(STANDIN_MXR_VERSION="2"), model, cache, make_read_only(cache))
    assert seen["y"] == [expected(0)] and said(seen, "updated MIGraphX") and amd.events("compile") == 2


@posix
@pytest.mark.parametrize("batch", [1, "N"])
def test_c11_the_entry_fits_the_path_limit_but_its_program_does_not(amd, tmp_path, batch):
    cache, length = tmp_path, os.pathconf(tmp_path, "PC_PATH_MAX") - 90
    while len(str(cache)) < length:
        cache /= "d" * min(200, length - len(str(cache)))
    seen = app(amd, models.dense(tmp_path / "model.onnx", batch=batch), cache)
    assert seen["y"] == [expected(0)] and said(seen, "path limit") and amd.events("compile") == 1


@pytest.mark.slow
@posix
def test_c9_an_application_that_pyinstaller_froze(model, tmp_path):
    source = "import logging, mxr_cache_example; logging.basicConfig(level='INFO')\n"
    Path("app.py").write_text(source + "mxr_cache_example.cached_session('model.onnx', 'cache', provider='cpu')")
    unused = [f"--exclude-module={name}" for name in ("sympy", "pytest", "setuptools", "hypothesis", "requests")]
    freeze = [sys.executable, "-m", "PyInstaller", "--paths", SCRIPT.parent, *unused, "app.py"]
    subprocess.run(freeze, env=environment({"PYINSTALLER_CONFIG_DIR": tmp_path}), check=True, capture_output=True)
    logs = [subprocess.run("dist/app/app", capture_output=True, text=True, check=True).stderr for _ in range(2)]
    assert "miss: no entry" in logs[0] and "hit: " in logs[1], logs


def test_m2_log_lines_name_the_model_and_the_cpus_operators_escaped(standin, cache, tmp_path):
    model = models.dense(tmp_path / "second.onnx", ops=["Relu", "Abs"], batch="N")
    seen = app(standin.with_env(STANDIN_UNSUPPORTED="MatMul"), model, cache)
    assert all(line.endswith(f"[{model}]") for line in seen["log"]) and said(seen, "left on the CPU: MatMul")
    odd = models.unary(tmp_path / "odd.onnx", "Relu", ["N", 32], name="x\x1b[2J")
    seen = app(standin, odd, cache)
    assert said(seen, r"x\x1b[2J [1, 32]") and not said(seen, "\x1b")


def test_settings_reach_the_session_and_stay_out_of_the_key(model, cache):
    seen = [app(CPU, model, cache, settings={"intra_op_num_threads": count}) for count in (1, 2)]
    assert [(one["outcomes"], one["threads"]) for one in seen] == [(["miss"], 1), (["hit"], 2)]
    assert said(app(CPU, model, cache, options={"intra_op_num_threads": 2}), "to `settings`")


@pytest.mark.sampled
def test_only_if_cached_never_compiles(backend, model, cache):
    def tries(backend=backend):
        return app(backend, model, cache, scenario="tries", only_if_cached=True, batches=[1])["y"]

    assert tries() == "NotCached" and not cache.exists() and issubclass(script.NotCached, script.UserError)
    app(backend, model, cache)
    assert tries() == [expected(0)]
    assert tries(replace(backend, options=backend.options | {"force_recompile": "1"})) == "NotCached"
    models.dense(model, seed=1)
    assert tries() == "NotCached" and len(entries(cache)) == 1


@posix
@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.sampled
def test_programs_and_copies_are_as_private_as_the_model(backend, cache, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=1 if backend.name == "qnn" else batch, external=True)
    model.with_name("weights.bin").chmod(0o600)
    app(backend, model, cache)
    holders = [path for path in contents(cache) if not path.name.startswith("manifest") and path.suffix != ".lock"]
    assert holders and [path for path in (*entries(cache), *holders) if path.stat().st_mode & 0o077] == []


@posix
def test_an_entry_is_made_private_once_its_model_is(model, cache):
    for mode, others in ((0o644, 0o004), (0o600, 0)):
        model.chmod(mode)
        script.cached_session(model, cache, provider="cpu")
        assert (entries(cache)[0] / "optimized.data").stat().st_mode & 0o004 == others and len(entries(cache)) == 1


def test_the_plugin_that_the_application_registered_is_used(amd, model, cache):
    seen = [app(amd, model, cache, scenario="registered") for _ in range(2)]
    assert [(one["outcomes"], len(one["providers"])) for one in seen] == [(["miss"], 2), (["hit"], 2)]


@pytest.mark.parametrize("batch", [1, "N"])
def test_a_library_has_wrapped_inference_session(amd, cache, tmp_path, batch):
    seen = app(amd, models.dense(tmp_path / "model.onnx", batch=batch), cache, scenario="wrapped")
    assert seen["y"] == [expected(0)] and not said(seen, "WARNING")


@pytest.mark.quick
def test_a_cache_from_a_pc_with_another_processor_says_so(tmp_path, monkeypatch):
    here, there = (models.dense(tmp_path / folder / "model.onnx") for folder in ("here", "there"))
    with monkeypatch.context() as elsewhere:
        for module in (keys, building):
            elsewhere.setattr(module, "processor", lambda: "Another")
        script.cached_session(there, "cache", provider="cpu")
    with pytest.raises(script.NotCached, match=r"changed: processor \(it was Another\)"):
        script.cached_session(here, "cache", provider="cpu", only_if_cached=True)
