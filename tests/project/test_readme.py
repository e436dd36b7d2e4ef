"""The README's snippets and commands run, and its messages exist."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import models
from support.harness import CPU, ROOT, SCRIPT, finish, programs, spawn, text

README = (ROOT / "README.md").read_text("utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
FIRST, RECIPES, TRAP, PROOF, COMPARISON, ENABLE, CACHED_SESSION = BLOCKS
PRELUDE = FIRST.partition("fresh = ")[0]
ANSWER = 'import numpy; print(round(session.run(None, {"data": numpy.ones((1, 3, 224, 224), "f")})[0].max()))'
LIBRARY = """
import onnxruntime
session = onnxruntime.InferenceSession("resnet50.onnx", providers=["CPUExecutionProvider"])
assert session.wait(3600)
"""


@pytest.fixture
def run(amd):
    """Runs snippets as one program."""

    def run(*snippets):
        code = "\n".join([f"import sys; sys.path.insert(0, {str(SCRIPT.parent)!a})", *snippets])
        result = finish(spawn(amd.with_env(MXR_EP_LIBRARY=amd.library), "-c", code))
        assert result.code == 0, result.err
        return result.out.splitlines()

    return run


def train(weight, batch="N"):
    """A tiny model with the input of ResNet-50. For ones it answers with its weight, which is external data."""
    nodes = [models.node("Mul", ["data", "w"], ["t"]), models.node("GlobalAveragePool", ["t"], ["y"])]
    data, y = models.tensor("data", models.FLOAT, [batch, 3, 224, 224]), models.tensor("y", models.FLOAT, None)
    models.save(Path("resnet50.onnx"), nodes, [data], [y], {"w": models.external_tensor("w", [3, 1, 1], "w.bin")})
    np.full(3, weight, "f").tofile("w.bin")


@pytest.mark.parametrize(
    "snippet",
    [*(PRELUDE + recipe for recipe in RECIPES.splitlines()), f"import mxr_cache\n{CACHED_SESSION}", ENABLE + LIBRARY],
    ids=["cache_dir", "env_var", "epcontext", "cached_session", "enable"],
)
def test_each_snippet_follows_a_retraining_and_then_loads(run, amd, tmp_path, snippet):
    for weight in (2, 3):
        train(weight, batch="N" if '"N"' in snippet else 1)
        assert run(snippet, ANSWER)[-1] == str(weight)
    stored = programs(tmp_path)
    assert run(snippet, ANSWER, "print(len(session.get_providers()))")[-2:] == ["3", "2"]
    assert programs(tmp_path) == stored and len(stored) == amd.events("compile") == 2


def test_the_tutorial_runs_as_pasted_from_top_to_bottom(run):
    train(2)
    for _ in range(2):
        *lines, comparison = run(*BLOCKS)
        assert lines[-3:] == ["[4.] [4.]", "[4.] [9.]", "loaded from disk: True"] and comparison in (
            "identical",
            "close",
        )


def test_the_proof_says_no_and_then_yes(run):
    train(2)
    assert [run(PRELUDE, PROOF)[-1] for _ in range(2)] == ["loaded from disk: False", "loaded from disk: True"]


def test_the_bare_option_goes_stale_and_the_audit_finds_it(run, amd):
    assert run(PRELUDE, TRAP)[-2:] == ["[4.] [4.]", "[4.] [9.]"]
    model, *flags = re.search(r"python mxr_cache_example.py --model (scale[^`\n]*)", README)[1].split()
    result = text(amd, model, *flags)
    assert result.code == 1 and "existing: loads but is stale" in result.out


def test_the_line_for_ci_fails_without_a_gpu(standin, model):
    flags = re.search(r"python mxr_cache_example.py --model model.onnx (--provider[^>`\n]*)", README)[1].split()
    result = text(standin.with_env(STANDIN_GPUS=""), model, *flags)
    assert result.code == 2 and result.json["error"] and result.json["modes"] == []


def test_the_stand_in_command_shows_three_loads_and_says_what_it_is(model):
    result = finish(spawn(CPU, ROOT / re.search(r"uv run (tests/on_standin.py)", README)[1], "--model", model))
    assert result.code == 0 and "STAND-IN" in result.out and result.out.count(" yes ") == 3


def test_each_message_in_the_troubleshooting_table_is_ours_or_known_to_us():
    files = [SCRIPT, *ROOT.glob("mxr_cache/**/*.py"), *ROOT.glob("tests/support/standin/*.py")]
    known = "".join(path.read_text("utf-8") for path in files)
    cells = re.findall(r"^\| (.*?) \|", README.partition("## Troubleshooting")[2].partition("##")[0], re.MULTILINE)
    messages = re.findall("`(.*?)`", " ".join(cells))
    never_read_by_us = ["Init provider bridge failed", "auto_save_problem_cache: save failed", "DLL load failed"]
    assert len(messages) >= 10 and [message for message in messages if message not in known] == never_read_by_us
