"""mxr_cache.main() in other programs, and `python -m mxr_cache`."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from check.pretend import check
from support.harness import CPU, ROOT, finish, spawn

import mxr_cache


def test_a_script_needs_no_guard_around_it(model, tmp_path):
    (tmp_path / "app.py").write_text("import mxr_cache\nprint('code', mxr_cache.main())")
    result = finish(spawn(CPU.with_env(PYTHONPATH=ROOT), "app.py", "--model", model, *CPU.flags))
    assert result.out.count("code") == 1 and "code 0" in result.out, result.err


def test_the_package_runs_as_a_module_and_passes_the_exit_code_on():
    result = finish(spawn(CPU.with_env(PYTHONPATH=ROOT), "-m", "mxr_cache", "--model=absent.onnx", *CPU.flags))
    assert result.code == 2 and "absent.onnx cannot be read" in result.err


def test_it_works_in_a_thread(model):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(check, CPU, model).result().code == 0


def test_it_works_in_a_gui_whose_streams_can_only_write_and_flush(model, monkeypatch):
    written = []
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, SimpleNamespace(write=written.append, flush=written.copy))
    assert mxr_cache.main(["--model", str(model), *CPU.flags]) == 0 and "optimized_model" in "".join(written)


def test_a_frozen_application_makes_every_start_itself_says_so_and_is_left_as_it_was(here, standin, model, capsys):
    here(standin)
    before = os.getcwd(), dict(os.environ), signal.getsignal(signal.SIGTERM)
    assert mxr_cache.main(["--model", str(model), *standin.flags]) == 0
    assert "".join(capsys.readouterr()).count("every start shares this process") == 1
    assert (os.getcwd(), dict(os.environ), signal.getsignal(signal.SIGTERM)) == before


def test_a_missing_package_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    result = check(CPU, model)
    assert result.code == 2 and "onnx" in result.json["error"] and "requirements.txt" in result.json["error"]
