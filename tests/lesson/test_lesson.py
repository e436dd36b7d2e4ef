"""Section 1 of the script, cut out and by itself."""

import ast
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.harness import LESSON, ODD, SCRIPT, finish, programs, spawn

import mxr_cache_example as script

DEMO = """
import os, sys
sys.modules.update(dict.fromkeys(["xxhash", "filelock", "requests", "mxr_cache_example"]))
import lesson
before = dict(os.environ), os.getcwd(), sorted(os.listdir())
lesson.demo(*sys.argv[1:])
assert before == (dict(os.environ), os.getcwd(), sorted(os.listdir()))
"""


@pytest.fixture
def demo():
    Path("lesson.py").write_text(LESSON, "utf-8")

    def run(backend, model):
        result = finish(spawn(backend, "-c", DEMO, model, backend.library))
        assert result.code == 0, result.err
        return re.findall(r"^(\w+) +loaded from disk: (\w+) +outputs vs fresh: (\w+)", result.out, re.MULTILINE)

    return run


@pytest.mark.windows
@pytest.mark.version
def test_it_shows_three_loads_and_leaves_all_as_it_was(demo, each_amd, tmp_path):
    model, temp = models.dense(tmp_path / "my models" / "model.onnx", batch="N"), tmp_path / ODD
    for folder in (temp, tmp_path / "theirs"):
        folder.mkdir()
    env = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], temp) | {"ORT_MIGRAPHX_CACHE_DIR": tmp_path / "theirs"}
    lines = demo(each_amd.with_env(**env), model.relative_to(tmp_path))
    assert [line[:2] for line in lines] == [(mode, "yes") for mode in ("cache_dir", "env_var", "epcontext")]
    assert {line[2] for line in lines} <= {"identical", "close"} and not programs(tmp_path)


@pytest.mark.parametrize(
    ("switches", "loaded", "outputs"),
    [
        ({"STANDIN_GPUS": "1m,0", "STANDIN_ONNXRUNTIME": "1.30.1", "STANDIN_ARCH": "gfx1030"}, "yes", "identical"),
        ({"ORT_MIGRAPHX_FORCE_RECOMPILE": "1"}, "NO", "identical"),
        ({"ORT_MIGRAPHX_DISABLE_COMPILED_MODEL_CACHING": "1"}, "NO", "identical"),
        ({"STANDIN_UNSUPPORTED": "MatMul,Relu"}, "NO", "identical"),
        ({"STANDIN_FAULT": "last_bits:load"}, "yes", "close"),
        ({"STANDIN_FAULT": "wrong:load"}, "yes", "DIFFERENT"),
    ],
)
def test_each_verdict_can_come_out_the_other_way(demo, standin, model, switches, loaded, outputs):
    assert demo(standin.with_env(**switches), model)[:2] == [(m, loaded, outputs) for m in ("cache_dir", "env_var")]


def test_untouched_files_are_no_load_if_the_cpu_took_the_model(model, tmp_path):
    (tmp_path / "left over.mxr").touch()
    session = script.open_session(str(model), script.new_settings({}), "CPUExecutionProvider", {})
    assert not script.was_loaded(session, str(tmp_path), script.backdate(tmp_path))


def test_untouched_files_are_no_load_if_the_variable_names_another_folder(tmp_path, monkeypatch):
    (tmp_path / "left over.mxr").touch()
    session = SimpleNamespace(get_provider_graph_assignment_info=lambda: [SimpleNamespace(ep_name="a GPU")])
    for variable, loaded in ((tmp_path, True), (tmp_path.parent, False)):
        monkeypatch.setenv("ORT_MIGRAPHX_CACHE_DIR", str(variable))
        assert script.was_loaded(session, str(tmp_path), script.backdate(tmp_path)) == loaded


@pytest.mark.parametrize(
    ("fresh", "cached", "verdict"),
    [
        ([1.0, np.nan], [1.0, np.nan], "close"),
        ([np.nan], [np.nan], "unknown"),
        ([1.0], [1.0, 1.0], "DIFFERENT"),
        ([30000], [30001], "DIFFERENT"),
        ([True], [True], "identical"),
        ([-np.inf, -np.inf, 1], [-np.inf, -np.inf, 2], "DIFFERENT"),
    ],
)
def test_odd_outputs(fresh, cached, verdict):
    assert script.compare_with_fresh([np.array(fresh)], [np.array(cached)]).startswith(verdict)


def test_without_a_package_it_says_what_to_do(model, monkeypatch):
    monkeypatch.setattr(script, "find_packages", list)
    with pytest.raises(FileNotFoundError, match="--install-ep"):
        script.demo(model)


def test_it_is_short_and_narrow_and_needs_only_numpy_and_onnxruntime():
    lesson = LESSON.partition("\n# 1. ")[2].splitlines()
    assert len(lesson) < 190 and [line for line in LESSON.splitlines() if len(line) > 100] == []
    imports = [node for node in ast.walk(ast.parse(LESSON)) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", None) or node.names[0].name for node in imports}
    assert modules - sys.stdlib_module_names == {"numpy", "onnxruntime"}


def test_each_section_uses_only_those_above_it():
    source = SCRIPT.read_text("utf-8")
    sections = [ast.parse(text) for text in re.split(r"(?m)^(?=# \d+\. )", source)]
    defined = [{getattr(node, "name", None) for node in section.body} for section in sections]
    assert len(sections) == 13
    for number, section in enumerate(sections):
        used = {node.id for node in ast.walk(section) if isinstance(node, ast.Name)}
        local = {
            node.id
            for node in ast.walk(section)
            if isinstance(getattr(node, "ctx", 0), ast.Store) and hasattr(node, "id")
        }
        local |= {node.arg for node in ast.walk(section) if isinstance(node, ast.arg)}
        assert (used - local).isdisjoint(set().union(*defined[number + 1 :])), f"section {number}"


def test_the_public_names():
    assert set(script.__all__) == {
        *("cached_session", "UserError", "NotCached", "main", "__version__", "demo", "open_session"),
        *("with_cache_dir", "with_env_var", "with_epcontext", "with_optimized_model", "with_dml_export"),
    }
    assert all(hasattr(script, name) for name in script.__all__)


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
