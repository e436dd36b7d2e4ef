"""Each cure has its effect in the way that this Python was started. `.ci/packaging` runs the one for uv."""

import importlib.util
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import onnxruntime as ort
import pytest
from check.pretend import text
from support.harness import posix

from mxr_cache import UserError
from mxr_cache.check import checker
from mxr_cache.provider import advice
from mxr_cache.provider.advice import advise
from mxr_cache.provider.discovery import find_plugins
from mxr_cache.provider.gpus import list_gpus
from mxr_cache.provider.search import Search
from mxr_cache.provider.setup import DeviceRequest
from mxr_cache.system.failure import Failure

REFUSED = "OrtEpFactory returned an allocator that is already registered"
STORE = r"C:\Program Files\WindowsApps\PythonSoftwareFoundation.Python.3.13_3.13.0_x64__qbz5n2kfra8p0"


@pytest.fixture(autouse=True)
def not_under_uv(monkeypatch):
    monkeypatch.delenv("UV", raising=False)


def test_under_uv_the_cure_is_a_flag_of_uv(monkeypatch):
    monkeypatch.setenv("UV", "uv")
    assert 'uv run --with "onnxruntime<1.31"' in advise(REFUSED) and "pip" not in advise(REFUSED)


@posix
def test_in_a_venv_the_cure_runs_that_venvs_pip(monkeypatch, tmp_path):
    python = tmp_path / "my venv's" / "python"
    python.parent.mkdir()
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "pip")
    ran = subprocess.check_output(advise(REFUSED).split("`")[1], shell=True, text=True)
    assert ran.splitlines() == ["-m", "pip", "install", "onnxruntime<1.31"]


def test_a_venv_without_pip_is_changed_by_uv(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    assert "uv pip install --python" in advise(REFUSED)


def test_amds_own_wheel_of_1_23_is_updated_as_that_wheel(monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.23.2")
    monkeypatch.setattr(ort, "package_name", "onnxruntime-migraphx", raising=False)
    with pytest.raises(UserError, match=r'1\.23\.2 is too old.*"onnxruntime-migraphx>=1\.24"'):
        find_plugins(DeviceRequest())


@pytest.mark.parametrize(
    "error", ["Failed to find kernel", "Failed to find allocator", "LoadDynamicLibrary(): failed to load library"]
)
def test_a_fault_of_the_package_is_cured_by_install_ep(error):
    assert "--install-ep" in advise(error) and "Windows Update" not in advise(error)


@pytest.mark.parametrize(("uv", "cure"), [(False, "winget install Python"), (True, "run --managed-python")])
def test_the_stores_python_is_named_with_its_cure(monkeypatch, uv, cure):
    search = Search(DeviceRequest())
    search.plugins, search.absences = [], ["no package"]
    assert advice.store_python() is None
    monkeypatch.setattr(sys, "base_prefix", STORE)
    if uv:
        monkeypatch.setenv("UV", "uv")
    assert re.search(f"Microsoft Store's.*{cure}", search.choose(list_gpus, print).fallback_reason or "")


@posix
def test_with_no_plugin_the_advice_names_only_what_can_be_had(standin, model):
    report = text(replace(standin, library=None), model).out
    if not report.startswith("Provider      cpu"):
        pytest.skip("this machine has an AMD provider")
    assert "--ep-library the path of libamdgpu-ep.so" in report
    assert '"onnxruntime-migraphx"`' in report and not re.search("wheel|onnxruntime.ep", report)


def test_a_failed_install_advises_a_retry(monkeypatch):
    monkeypatch.setattr(checker, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(UserError, match=r"timed out\. Try again"):
        checker.install_package(SimpleNamespace(call=lambda *_: Failure("timed out")))
    checker.install_package(SimpleNamespace(call=lambda *_: None))


def test_on_windows_the_advice_is_install_ep(monkeypatch):
    monkeypatch.setattr(advice, "sys", SimpleNamespace(platform="win32"))
    assert "--install-ep" in advice.get_migraphx() and "onnxruntime-migraphx" not in advice.get_migraphx()
