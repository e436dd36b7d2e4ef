"""The README's snippets are the lesson's code and they run, and its tables agree with the script."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
from support import models
from support.harness import CPU, LESSON, ODD, ROOT, check, finish, make_read_only, posix, programs, spawn, text
from support.hub import fetch

from mxr_cache.cache.request import HARMLESS_SETTINGS
from mxr_cache.cache.sweep import KEEP_SETUPS, KEEP_SUPERSEDED
from mxr_cache.discovery import find_plugins
from mxr_cache.inputs import INPUT_LIMIT
from mxr_cache.providers import Wish
from mxr_cache.recipes import MODES
from mxr_cache.trial import TRIAL_SECONDS

README = (ROOT / "README.md").read_text("utf-8")
*TUTORIAL, PROOF, STALE, CURE, APPLICATION = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
FOUND = 'find_packages()[0] / "ExecutionProvider" / "amdgpu-ep.dll"'
SENTENCES = """
import json, random, onnxruntime
from concurrent.futures import ThreadPoolExecutor
vocabulary, rng = json.loads(open("tokenizer.json", "rb").read())["model"]["vocab"], random.Random(0)
words = "the cache keeps a compiled program for every shape that this model has seen so far".split()
texts = [["[CLS]", *rng.choices(words, k=rng.randint(2, 100)), "[SEP]"] for _ in range(100)]
sentences = [[vocabulary[word] for word in text] for text in texts]
session, cpu = start(), onnxruntime.InferenceSession("minilm.onnx", providers=["CPUExecutionProvider"])
def error(ids):
    plain = {name: array[:, : len(ids)] for name, array in padded(ids).items()}
    return float(abs(session.run(None, padded(ids))[0][:, : len(ids)] - cpu.run(None, plain)[0]).max())
with ThreadPoolExecutor(4) as pool:
    print(json.dumps([max(pool.map(error, sentences)), session.get_providers()]))
"""


def definitions(source):
    found = {}
    for node in ast.parse(source).body:
        name = getattr(node, "name", None) or (isinstance(node, ast.Assign) and ast.unparse(node.targets[0]))
        found[name] = ast.get_source_segment(source, node)
    return found


@pytest.fixture
def run(amd):
    """Runs snippets as one program, which finds the test's library where the README looks for Windows ML's."""
    if "amdgpu-ep" not in amd.library.name:
        pytest.skip("the snippets are written for amdgpu-ep")

    def run(*snippets, backend=amd, **popen):
        wheel = Path("onnxruntime_ep_amdgpu.py").absolute()  # so that cached_session() finds the same library
        wheel.write_text(f"def get_library_path(): return {str(amd.library)!a}")
        path = f"import sys; sys.path += [{str(ROOT)!a}, {str(wheel.parent)!a}]"
        code = "\n".join([path, *snippets]).replace(FOUND, f"Path({str(amd.library)!a})")
        result = finish(spawn(backend, "-c", code, **popen))
        assert result.code == 0, result.err
        return result.out.splitlines()

    return run


def test_the_snippets_are_the_lessons_own_code():
    lesson, shown = definitions(LESSON), definitions("".join([*TUTORIAL, PROOF]))
    names = {name for name in shown if name and (name in lesson or shown[name].startswith("def "))}
    assert names >= {"find_packages", "register", "with_cache_dir", "with_env_var", "with_epcontext", "was_loaded"}
    assert {name: shown[name] for name in names} == {name: lesson.get(name) for name in names}


@pytest.mark.parametrize("mode", ["with_cache_dir", "with_env_var", "with_epcontext"])
def test_each_mode_compiles_once_and_then_loads_from_any_working_directory(run, tmp_path, mode):
    model = models.dense(tmp_path / ODD / "model.onnx", batch="my batch")
    folder = tmp_path / ("mxr" if mode == "with_env_var" else "my cache")
    proof = PROOF.replace('"resnet50.onnx"', ascii(str(model))).replace('"mxr"', ascii(str(folder)))
    proof = proof.replace("= with_cache_dir(", f"= {mode}(")
    assert run(*TUTORIAL, proof)[-1] == "loaded from disk: False"
    proof = proof.replace(ascii(str(folder)), f"Path({str(folder)!a})")  # a Path names the same folder as a str
    assert run(*TUTORIAL, proof, cwd=model.parent)[-1] == "loaded from disk: True" and len(programs(tmp_path)) == 1


def test_the_stale_trap_and_its_cures(run, amd):
    assert run(*TUTORIAL, STALE, CURE)[-3:] == ["[4.]", "[4.]", "[9.]"]
    model, *flags = re.search(r"python mxr_cache_example.py --model (scale[^`\n]*)", README)[1].split()
    result = text(amd, model, *flags)
    assert result.code == 1 and "existing: loads but is stale" in result.out


@posix
@pytest.mark.slow
def test_the_application_with_minilm_and_100_sentences_on_four_threads(run, amd, tmp_path):
    for name, target in (("onnx/model.onnx", "minilm.onnx"), ("tokenizer.json", "tokenizer.json")):
        shutil.copy(fetch("Xenova/all-MiniLM-L6-v2", name), target)
    first = run(APPLICATION, SENTENCES)
    stored = programs(tmp_path)
    second = run(APPLICATION, SENTENCES, **make_read_only(tmp_path / "cache"))
    assert "this once" in "".join(first) and "this once" not in "".join(second)
    for error, providers in (json.loads(launch[-1]) for launch in (first, second)):
        assert error < 1e-3 and len(providers) == 2
    assert programs(tmp_path) == stored and len(stored) == amd.events("compile") == 3


def test_the_application_falls_back_to_the_cpu(run, standin, amd):
    if amd != standin:
        pytest.skip("needs a fault")
    inputs = [models.tensor(name, 7, ["N", "S"]) for name in ("input_ids", "attention_mask", "token_type_ids")]
    nodes = [models.node("Add", ["input_ids", "attention_mask"], ["y"])]
    models.save(Path("minilm.onnx"), nodes, inputs, [models.tensor("y", 7, None)])
    lines = run(APPLICATION, "print(start().get_providers())", backend=standin.with_env(STANDIN_FAULT="error:register"))
    assert "cannot be used" in lines[0] and lines[-1] == "['CPUExecutionProvider']"


def test_the_line_for_ci_fails_without_the_gpu(model):
    flags = re.search(r"python mxr_cache_example.py --model model.onnx (--provider[^>`\n]*)", README)[1].split()
    if find_plugins(Wish())[0]:
        pytest.skip("this machine has AMD's plugin")
    result = text(CPU, model, *flags)
    assert result.code == 2 and "not available" in result.json["error"]


def test_the_flag_table_agrees_with_help():
    shown = re.findall(r"^  (--[a-z-]+(?: [A-Z][\w=.]*)?)", text(CPU, "any", "--help").out, re.MULTILINE)
    assert re.findall(r"^\| `(--[^`]*)` \|", README, re.MULTILINE) == shown


def test_every_mode_and_json_key_is_documented(model):
    report = check(CPU, model, "--mode", "optimized_model", "--benchmark", "1").json
    parts = [report, report["versions"], report["provider"], report["model"], report["fresh"], report["modes"][0]]
    keys = [key for part in [*parts, report["fresh"]["benchmark"], check(CPU, "nowhere").json] for key in part]
    section = README.partition("### JSON")[2].partition("###")[0]
    assert [key for key in keys if f"`{key}`" not in section] == []
    assert [mode for mode in [*MODES, "safe"] if f"\n| `{mode}` |" not in README] == []


def test_the_stated_limits_are_the_scripts():
    assert f"{KEEP_SETUPS} most recently used setups and {KEEP_SUPERSEDED} of earlier versions" in README
    assert f"limited to {INPUT_LIMIT // 2**30} GiB" in README and f"{TRIAL_SECONDS} s" in README
    assert [name for name in HARMLESS_SETTINGS if f"`{name}`" not in README] == []


def test_the_stand_in_command(model):
    result = finish(spawn(CPU, ROOT / re.search(r"uv run (tests/on_standin.py)", README)[1], "--model", model))
    assert result.code == 0 and "STAND-IN" in result.out and result.out.count(" yes ") == 3
