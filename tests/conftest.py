"""The back ends that the tests run on."""

import importlib.util
import os
import signal
from pathlib import Path
from unittest.mock import patch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort
import pytest
from support import harness, models
from support.server import serving

from mxr_cache.provider.discovery import plugin_at
from mxr_cache.provider.environment import CACHE_VARIABLE, PROGRAM_VARIABLE, variables

REAL_AMD = os.environ.get("MXR_TEST_EP_LIBRARY") and Path(os.environ["MXR_TEST_EP_LIBRARY"]).absolute()


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would each process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_report_header():
    return f"onnxruntime {ort.__version__}; tests marked amd run on {REAL_AMD or 'the stand-in'}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"amd", "each_amd"} & set(item.fixturenames):
            item.add_marker("amd")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """No variable outlives its test, in whatever order its fixtures are undone."""
    with patch.dict(os.environ):
        return (yield)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test has a working directory of its own, and none of the developer's MIGraphX settings."""
    harness.forget_shared_models()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STANDIN_GATE", str(tmp_path))
    monkeypatch.setenv("MXR_CACHE_DIR", str(tmp_path / "default cache"))
    for name in ("MXR_EP_LIBRARY", "MXR_CACHE_DISABLE"):
        monkeypatch.delenv(name, raising=False)
    for name in variables(CACHE_VARIABLE) | variables(PROGRAM_VARIABLE):
        if name.startswith("ORT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def model(tmp_path):
    return models.dense(tmp_path / "model.onnx")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving() as server:
        yield server


@pytest.fixture
def standin(tmp_path):
    """Always the stand-in: for faults, and for counting compiles."""
    return harness.standin(tmp_path / "plugin")


@pytest.fixture
def here(monkeypatch):
    """Call it with a back end to have that in this process. Compiles then happen here too, unless `children`."""

    def enter(backend, children=False):
        harness.bring_here(backend, monkeypatch, children)
        return backend.keywords

    return enter


@pytest.fixture
def amd(standin):
    """The real plugin if MXR_TEST_EP_LIBRARY names it, or else the stand-in."""
    return (
        standin
        if not REAL_AMD
        else harness.Backend("amd", plugin_at(REAL_AMD).library, env={"STANDIN_LOG": standin.env["STANDIN_LOG"]})
    )


@pytest.fixture
def amd_2610(amd):
    """For what only release 2610 and later have, such as cpu_control_flow."""
    if REAL_AMD and b"cpu_control_flow" not in amd.library.read_bytes():
        pytest.skip("needs release 2610 or later")
    return amd


@pytest.fixture(params=["real"] if REAL_AMD else ["amdgpu-ep", "migraphx-ep"])
def each_amd(request, amd, tmp_path):
    """For behaviour in which AMD's two libraries differ."""
    return amd if REAL_AMD else harness.standin(tmp_path / "each plugin", request.param)


@pytest.fixture
def refused(standin, tmp_path):
    """Runs the command, which must stop before any compile, with one line of error, and lose nothing."""

    def run(message, model, *flags, backend=standin, parsed=True, **popen):
        before = harness.contents(tmp_path)
        result = harness.check(backend, model, *flags, **popen)
        assert (result.code, standin.events("compile")) == (2, 0), result.err
        (error,) = (line for line in result.err.splitlines() if line.startswith("error: "))
        assert error == result.err.splitlines()[-1] and message in error
        assert (message in result.json["error"] and result.json["modes"] == []) if parsed else result.out == ""
        before.pop(Path(standin.env["STANDIN_LOG"]), None)
        assert harness.contents(tmp_path).items() >= before.items()

    return run


@pytest.fixture
def built_in(standin):
    return harness.Backend("built-in", env=standin.env | {"STANDIN_BUILT_IN": "MIGraphXExecutionProvider"})


@pytest.fixture
def qnn():
    if not importlib.util.find_spec("onnxruntime_qnn"):
        pytest.skip("onnxruntime-qnn runs without Qualcomm hardware only on Linux x86-64")
    folder = Path(importlib.util.find_spec("onnxruntime_qnn").origin).parent
    options = {"backend_path": str(folder / "libQnnHtp.so")}
    return harness.Backend("qnn", folder / "libonnxruntime_providers_qnn.so", options=options)


@pytest.fixture(params=["cpu", "qnn", pytest.param("amd", marks=pytest.mark.amd)])
def backend(request):
    """One for each mechanism of cached_session()."""
    return harness.CPU if request.param == "cpu" else request.getfixturevalue(request.param)


@pytest.fixture
def machine(tmp_path):
    """A package that holds both libraries."""

    def make(gpus, release="2610.2", onnxruntime="1.30.1", folder="package", **env):
        harness.standin(tmp_path / folder, "migraphx-backend")
        backend = harness.standin(tmp_path / folder)
        return backend.with_env(STANDIN_GPUS=gpus, STANDIN_RELEASE=release, STANDIN_ONNXRUNTIME=onnxruntime, **env)

    return make
