"""The README's snippets run, and its tables agree with the script."""

import re

import models
import pytest
from harness import CPU, ROOT, check, contents, finish, spawn, text

import mxr_cache_example as script

README = (ROOT / "README.md").read_text("utf-8")
REGISTER, *MODE_SNIPPETS, STALE, CURE = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
INFER = "import numpy; print(session.run(None, {'x': numpy.ones((1, 32), 'f')})[0].tolist())"


@pytest.fixture
def run(amd):
    if "amdgpu-ep" not in amd.library.name:
        pytest.skip("the snippets are written for amdgpu-ep")

    def run(*snippets):
        register = REGISTER.replace(r'r"C:\path\to\amdgpu-ep.dll"', ascii(str(amd.library)))
        result = finish(
            spawn(amd, "-c", "\n".join([f"import sys; sys.path.append({str(ROOT)!a})", register, *snippets]))
        )
        assert result.code == 0, result.err
        return result.out.splitlines()

    return run


@pytest.mark.parametrize("snippet", MODE_SNIPPETS, ids=["cache_dir", "env_var", "epcontext", "optimized_model"])
def test_each_modes_snippet_writes_once_and_then_loads(run, tmp_path, snippet):
    (work := tmp_path / "work").mkdir()
    model = models.dense(work / "model.onnx", batch="N")
    assert run("os.chdir('work')", snippet, INFER)[-1] == str(models.expected(0))
    written = contents(work)
    assert run("os.chdir('work')", snippet, INFER)[-1] == str(models.expected(0))
    assert contents(work) == written
    models.dense(model, seed=1, batch="N")  # the old answer shows where it comes from
    assert run("os.chdir('work')", snippet, INFER)[-1] == str(models.expected(0))


def test_the_stale_recipe(run, amd):
    assert run(STALE)[-2:] == ["[2.]", "[2.]"]
    model, *flags = re.search(r"python mxr_cache_example.py --model (scale.*)", README)[1].split()
    result = text(amd, model, *flags)
    assert result.code == 1 and "existing: loads but is stale" in result.out
    assert run("import numpy as np", CURE.replace('"cache")', '"cache", ep_library=library)'))[-1] == "[3.]"


def test_the_flag_table_agrees_with_help():
    shown = re.findall(r"^  (--[a-z-]+(?: [A-Z][\w=.]*)?)", text(CPU, "any", "--help").out, re.MULTILINE)
    assert re.findall(r"^\| `(--[^`]*)` \|", README, re.MULTILINE) == shown


def test_every_mode_and_json_key_is_documented(model):
    report = check(CPU, model, "--mode", "optimized_model", "--benchmark", "1").json
    keys = [*report, *report["provider"], *report["model"], *report["fresh"], *report["fresh"]["benchmark"]]
    section = README.partition("### JSON")[2].partition("###")[0]
    assert [key for key in [*keys, *report["modes"][0]] if f"`{key}`" not in section] == []
    assert [mode for mode in [*script.MODES, "safe"] if f"\n| `{mode}` |" not in README] == []


def test_the_stated_limits_are_the_scripts():
    assert (
        f"the {script.KEEP_CURRENT} most recently used entries of the current model and the {script.KEEP_SUPERSEDED} "
        in README
    )
    assert f"limited to {script.INPUT_LIMIT // 2**30} GiB" in README


def test_the_stand_in_command(model):
    result = finish(spawn(CPU, ROOT / re.search(r"uv run (tests/on_standin.py)", README)[1], "--model", model))
    assert result.code == 0 and "STAND-IN" in result.out and result.out.count(" yes ") == 3
