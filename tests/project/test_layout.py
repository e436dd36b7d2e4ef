"""The shape of the project: a script and a package that each stand alone, and imports that go one way."""

import ast
import graphlib
import sys

from support.harness import ROOT, SCRIPT

import mxr_cache
import mxr_cache_example as script

SOURCE = SCRIPT.read_text("utf-8")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("mxr_cache/**/*.py")
}


def imports(tree):
    """Every module that it may import, also inside a function."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape these tests"
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found


def packages(tree):
    return {name.partition(".")[0] for name in imports(tree)} - sys.stdlib_module_names


TREES = {name: ast.parse(path.read_bytes()) for name, path in FILES.items()}
USES = {name: imports(tree) & FILES.keys() for name, tree in TREES.items()}


def test_the_script_its_tutorial_and_each_file_of_the_package_are_short():
    assert len(SOURCE.splitlines()) <= 500 and len((ROOT / "README.md").read_bytes().splitlines()) <= 200
    assert [name for name, path in FILES.items() if len(path.read_bytes().splitlines()) > 400] == []


def test_the_script_knows_the_package_only_in_its_last_function():
    statements = ast.parse(SOURCE).body
    last = [statement for statement in statements if isinstance(statement, ast.FunctionDef)][-1]
    assert [statement for statement in statements if "mxr_cache." in ast.unparse(statement)] == [last]
    assert packages(ast.parse(SOURCE)) == {"numpy", "onnxruntime", "requests"}


def test_the_package_imports_nothing_from_the_script():
    assert [name for name, tree in TREES.items() if SCRIPT.stem in packages(tree)] == []


def test_no_imports_form_a_circle():
    assert set(graphlib.TopologicalSorter(USES).static_order()) == FILES.keys()  # which raises on one


def test_each_folder_uses_only_those_below_it():
    order = ["system", "graph", "provider", "store", "building", "session", "enabling", "check", "cli", "pyinstaller"]
    level = {name: order.index(name.split(".")[1]) for name in FILES if name.count(".") > 1}
    uses = [(name, used) for name in level for used in USES[name] & level.keys()]
    assert len(uses) > 100 and [(name, used) for name, used in uses if level[used] > level[name]] == []


def test_the_packages_public_names():
    assert set(mxr_cache.__all__) == {
        *("cached_session", "enable", "UserError", "NotCached", "main", "__version__", "open_session"),
        *("with_cache_dir", "with_env_var", "with_epcontext", "with_optimized_model", "with_dml_export"),
    }
    assert all(hasattr(mxr_cache, name) for name in mxr_cache.__all__)


def test_the_scripts_public_names():
    assert vars(script).keys() >= {
        *("find_plugin", "pick_gpu", "new_settings", "open_session", "backdate", "was_loaded"),
        *("with_cache_dir", "with_env_var", "with_epcontext"),
    }
