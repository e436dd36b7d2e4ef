"""The script on the stand-in, inside the test's own process."""

import contextlib
import importlib
import os
from unittest.mock import patch

import onnxruntime as ort
import pytest
from support.harness import SUPPORT

import mxr_cache_example as script

REPLACED = [
    *("register_execution_provider_library", "get_ep_devices", "get_available_providers"),
    *("SessionOptions", "InferenceSession", "IOBinding", "__version__"),
]


@pytest.fixture
def plugin(standin, monkeypatch):
    """Installs the stand-in until the test ends. Each start of the script then is a plain call."""
    monkeypatch.syspath_prepend(SUPPORT / "standin")
    monkeypatch.setenv("STANDIN_LOG", standin.env["STANDIN_LOG"])
    monkeypatch.setenv("MIGRAPHX_MLIR_USE_SPECIFIC_OPS", "")  # which registering sets on Windows
    for name in REPLACED:
        monkeypatch.setattr(ort, name, getattr(ort, name))
    for name in ("ortvalue_from_numpy", "ortvalue_from_shape_and_type"):
        monkeypatch.setattr(ort.OrtValue, name, vars(ort.OrtValue)[name])
    importlib.import_module("amd_standin").install()
    importlib.import_module("standin_machine").hip_order.cache_clear()
    monkeypatch.setattr(script, "in_new_process", in_this_process)
    return standin


def in_this_process(work, function, *arguments):
    assert script.CACHE_VARIABLE not in os.environ
    importlib.import_module("standin_machine").hip_order.cache_clear()
    with contextlib.chdir(work), patch.dict(os.environ), pytest.MonkeyPatch.context() as one_start:
        importlib.import_module("amd_standin").install(one_start.setattr)  # with nothing registered
        try:
            return function(*arguments)
        except Exception as error:
            raise RuntimeError(f"{error}.") from error
