"""The shape of the project: a short script, and a package whose imports go one way."""

import ast
import graphlib
import sys

import pytest
from support.harness import ROOT, SCRIPT

import mxr_cache
import mxr_cache_example as script

pytestmark = pytest.mark.quick
SOURCE = SCRIPT.read_text("utf-8")
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("mxr_cache/**/*.py")}


def imports(source):
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {getattr(node, "module", None) or node.names[0].name for node in nodes}


def test_the_script_is_short_and_narrow_and_knows_the_package_only_at_its_end():
    assert len(SOURCE.splitlines()) < 540 and [line for line in SOURCE.splitlines() if len(line) > 100] == []
    body = {name.partition(".")[0] for name in imports(SOURCE.rpartition("\n# --- ")[0])}
    assert body - sys.stdlib_module_names == {"numpy", "onnxruntime", "requests"}


def test_the_packages_files_are_short_and_their_imports_go_one_way():
    uses = {name: imports(path.read_text("utf-8")) & MODULES.keys() for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(uses).static_order()) == MODULES.keys()  # which raises on a circle
    upward = [name for name in uses if ".check." not in name and any(".check." in used for used in uses[name])]
    assert upward == ["mxr_cache.__init__"]
    assert [name for name, path in MODULES.items() if len(path.read_bytes().splitlines()) > 400] == []


def test_the_public_names():
    assert set(script.__all__) == {
        *("cached_session", "UserError", "NotCached", "main", "__version__", "demo", "open_session"),
        *("with_cache_dir", "with_env_var", "with_epcontext", "with_optimized_model", "with_dml_export"),
    }
    assert all(getattr(script, name) is getattr(mxr_cache, name) for name in script.__all__)
