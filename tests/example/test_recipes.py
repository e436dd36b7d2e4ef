"""The script's functions, as a reader copies them."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mxr_cache_example as script

pytestmark = pytest.mark.quick


def session_that_ran(*operators):
    part = SimpleNamespace(ep_name="a GPU", get_nodes=lambda: [SimpleNamespace(op_type=op) for op in operators])
    return SimpleNamespace(get_provider_graph_assignment_info=lambda: [part])


def test_untouched_files_are_no_load_if_the_cpu_took_the_model(model, tmp_path):
    (tmp_path / "left over.mxr").touch()
    session = script.open_session(str(model), script.new_settings({}), "CPUExecutionProvider", {})
    assert not script.was_loaded(session, str(tmp_path), script.backdate(tmp_path))


def test_untouched_files_are_no_load_if_the_variable_names_another_folder(tmp_path, monkeypatch):
    (tmp_path / "left over.mxr").touch()
    for variable, loaded in ((tmp_path, True), (tmp_path.parent, False)):
        monkeypatch.setenv("ORT_MIGRAPHX_CACHE_DIR", str(variable))
        assert script.was_loaded(session_that_ran("Conv"), str(tmp_path), script.backdate(tmp_path)) == loaded


def test_a_context_model_is_no_load_if_other_nodes_were_compiled(tmp_path):
    (tmp_path / "program.mxr").touch()
    assert script.was_loaded(session_that_ran("EPContext"), tmp_path, script.backdate(tmp_path))
    assert not script.was_loaded(session_that_ran("EPContext", "Conv"), tmp_path, script.backdate(tmp_path))


@pytest.mark.parametrize(
    ("fresh", "cached", "verdict"),
    [
        ([1.0, np.nan], [1.0, np.nan], "identical"),
        ([np.nan], [np.nan], "inconclusive"),
        ([1.0], [1.0, 1.0], "different"),
        ([30000], [30001], "different"),
        ([True], [True], "identical"),
        ([-np.inf, -np.inf, 1], [-np.inf, -np.inf, 2], "different"),
    ],
)
def test_odd_outputs(fresh, cached, verdict):
    assert script.compare(np.array(fresh), np.array(cached)) == verdict


def test_without_a_package_it_says_what_to_do(model, monkeypatch):
    monkeypatch.setattr(script, "find_packages", list)
    with pytest.raises(FileNotFoundError, match="--install-ep"):
        script.demo(model)


@pytest.mark.parametrize(("refusals", "moved"), [(3, True), (99, False)])
def test_a_rename_that_windows_blocks_for_a_moment_is_tried_again(monkeypatch, refusals, moved):
    replace = mock.Mock(side_effect=[PermissionError()] * refusals + ["moved"])
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(script.time, "sleep", int)
    if moved:
        assert script.rename(Path("old"), Path("new")) == "moved"
    else:
        with pytest.raises(PermissionError):
            script.rename(Path("old"), Path("new"))


def read_as_cpp_does(text):
    """std::quoted, and then the provider's check that nothing is left over."""
    characters, path = iter(text.removeprefix('"')), ""
    while (c := next(characters)) != '"':
        path += next(characters) if c == "\\" else c
    assert text.startswith('"') and not list(characters)
    return path


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text(st.sampled_from('ab \t"\\/:é模')))
def test_a_path_reaches_amdgpu_ep_whole_and_one_that_is_quoted_already_stays_so(name):
    gpu = SimpleNamespace(ep_metadata={"library_path": "amdgpu-ep.dll"})
    with mock.patch.object(Path, "mkdir"), mock.patch.object(script, "open_session", lambda *arguments: arguments[-1]):
        quoted = script.with_cache_dir("model", None, gpu, {}, f"/{name}")["cache_dir"]
        assert read_as_cpp_does(quoted) == f"/{name}"
        assert script.with_cache_dir("model", None, gpu, {}, quoted)["cache_dir"] == quoted
