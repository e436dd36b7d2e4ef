"""MXR_EP_LIBRARY is the default for --ep-library and ep_library."""

import os
from dataclasses import replace

import pytest
from check.pretend import app, captured, check
from support import harness

import mxr_cache
from mxr_cache import UserError


def by_variable(backend, value=None):
    return replace(backend, library=None).with_env(MXR_EP_LIBRARY=backend.library if value is None else value)


@pytest.mark.parametrize("typed", ["{}", '"{}" ', "~/plugin"])
def test_the_checker_takes_it_as_people_type_it(standin, model, tmp_path, typed):
    backend = by_variable(standin, typed.format(standin.library)).with_env(HOME=tmp_path, USERPROFILE=tmp_path)
    assert check(backend, model, "--mode=cache_dir").json["provider"]["library"] == str(standin.library)


def test_warm_and_cached_session_take_it(standin, model, cache):
    backend = by_variable(standin)
    assert captured(backend, lambda: mxr_cache.main(["warm", f"--model={model}", f"--cache-dir={cache}"])).code == 0
    assert app(backend, model, cache).outcomes == ["hit"] and standin.events("compile") == 1


def test_enable_takes_it(standin, model, cache):
    code = """import sys, onnxruntime, mxr_cache
mxr_cache.enable(sys.argv[2], wait=True)
print(onnxruntime.InferenceSession(sys.argv[1]).get_providers()[0])"""
    backend = by_variable(standin)
    backend = backend.with_env(PYTHONPATH=f"{backend.env['PYTHONPATH']}{os.pathsep}{harness.ROOT}")
    result = harness.finish(harness.spawn(backend, "-c", code, model, cache))
    assert result.code == 0 and standin.events("compile") == 1, result.err


@pytest.mark.parametrize("empty", ["", " ", '""'])
def test_empty_means_unset(standin, model, empty):
    assert check(by_variable(standin, empty), model).json["provider"]["library"] != str(standin.library)


def test_a_given_library_wins(standin, model):
    assert check(standin.with_env(MXR_EP_LIBRARY="nowhere"), model, "--mode=cache_dir").code == 0


@pytest.mark.parametrize(
    ("provider", "built_in"),
    [("cpu", ""), ("migraphx", "MIGraphXExecutionProvider"), ("directml", "DmlExecutionProvider")],
)
def test_a_provider_that_is_no_plugin_ignores_it(standin, model, cache, provider, built_in):
    backend = replace(by_variable(standin), provider=provider).with_env(STANDIN_BUILT_IN=built_in)
    result = check(backend, model)
    assert (result.code, result.json["provider"]["name"]) == (0, provider) and app(backend, model, cache).y


def test_the_audit_of_the_cpus_cache_ignores_it(standin, model):
    check(harness.CPU, model, "--out-dir=out")
    assert check(by_variable(standin), model, "--check-cache=out/optimized_model").json["provider"]["name"] == "cpu"


@pytest.mark.parametrize("value", ["nowhere", ".", "model.onnx"])
def test_an_error_about_its_value_names_it(standin, model, cache, value):
    assert "MXR_EP_LIBRARY" in check(by_variable(standin, value), model).json["error"]
    assert "MXR_EP_LIBRARY" not in check(replace(standin, library=value), model).json["error"]
    with pytest.raises(UserError, match="MXR_EP_LIBRARY"):
        app(by_variable(standin, value), model, cache)
