"""The snippets of both READMEs run, and their tables agree with the code."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import models
from support.harness import CPU, ROOT, SCRIPT, check, finish, make_read_only, posix, programs, spawn, text
from support.hub import fetch

from mxr_cache.cache.request import HARMLESS_SETTINGS
from mxr_cache.cache.sweep import KEEP_SETUPS, KEEP_SUPERSEDED
from mxr_cache.discovery import find_plugins
from mxr_cache.errors import symptoms
from mxr_cache.inputs import INPUT_LIMIT
from mxr_cache.providers import Wish
from mxr_cache.recipes import DEFAULT_MODES, MODES
from mxr_cache.trial import TRIAL_SECONDS

README, REFERENCE = ((ROOT / folder / "README.md").read_text("utf-8") for folder in (".", "mxr_cache"))
OPENING, PRELUDE, *EACH_MODE, PROOF, STALE, APPLICATION = re.findall(
    r"```python\n(.*?)```", README + REFERENCE, re.DOTALL
)
INFER = 'import numpy; session.run(None, {"data": numpy.ones((1, 3, 224, 224), "f")})'
SENTENCES = """
import json, os, random, onnxruntime
from concurrent.futures import ThreadPoolExecutor
vocabulary, rng = json.loads(open("tokenizer.json", "rb").read())["model"]["vocab"], random.Random(0)
words = "the cache keeps a compiled program for every shape that this model has seen so far".split()
texts = [["[CLS]", *rng.choices(words, k=rng.randint(2, 100)), "[SEP]"] for _ in range(100)]
sentences = [[vocabulary[word] for word in text] for text in texts]
session, cpu = start(), onnxruntime.InferenceSession("minilm.onnx", providers=["CPUExecutionProvider"])
def error(ids):
    plain = {name: array[:, : len(ids)] for name, array in padded(ids).items()}
    return float(abs(session.run(None, padded(ids))[0][:, : len(ids)] - cpu.run(None, plain)[0]).max())
def events():
    return open(os.environ["STANDIN_LOG"]).read() if os.path.exists(os.environ["STANDIN_LOG"]) else ""
with ThreadPoolExecutor(4) as pool:
    before = events()
    print(json.dumps([max(pool.map(error, sentences)), session.get_providers(), events() == before]))
"""


@pytest.fixture
def run(amd):
    """Runs snippets as one program, which finds the test's library where the README looks for Windows ML's."""
    if "amdgpu-ep" not in amd.library.name:
        pytest.skip("the snippets are written for amdgpu-ep")

    def run(*snippets, backend=amd, **popen):
        wheel = Path("onnxruntime_ep_amdgpu.py").absolute()  # so that cached_session() finds the same library
        wheel.write_text(f"def get_library_path(): return {str(amd.library)!a}")
        path = f"import sys; sys.path += [{str(ROOT)!a}, {str(wheel.parent)!a}]"
        code = "\n".join([path, *snippets]).replace("find_plugin(None)", f"find_plugin({str(amd.library)!a})")
        code = code.replace(r'r"C:\...\amdgpu-ep.dll"', ascii(str(amd.library)))
        result = finish(spawn(backend, "-c", code, **popen))
        assert result.code == 0, result.err
        return result.out.splitlines()

    return run


@pytest.fixture
def resnet():
    """Its input's name and shape, on a tiny model."""
    nodes = [models.node("Relu", ["data"], ["t"]), models.node("GlobalAveragePool", ["t"], ["y"])]
    ends = [models.tensor("data", models.FLOAT, ["N", 3, 224, 224])], [models.tensor("y", models.FLOAT, ["N", 3, 1, 1])]
    models.save(Path("resnet50.onnx"), nodes, *ends)


@pytest.mark.quick
@pytest.mark.parametrize("snippet", [OPENING, *(PRELUDE + mode for mode in EACH_MODE)], ids=["opening", *DEFAULT_MODES])
def test_each_way_compiles_once_and_then_loads(run, amd, resnet, tmp_path, snippet):
    run(snippet, INFER)
    stored = programs(tmp_path / "mxr")
    run(snippet, INFER)
    assert programs(tmp_path) == stored and len(stored) == amd.events("compile") == amd.events("load") == 1


def test_the_proof_of_a_load(run, resnet):
    assert [run(PRELUDE, PROOF)[-1] for _ in range(2)] == ["loaded from disk: False", "loaded from disk: True"]


def test_the_stale_trap_and_its_cures(run, amd):
    assert run(PRELUDE, STALE)[-4:] == ["[4.]", "[4.]", "[4.]", "[9.]"]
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
    for error, providers, no_load in (json.loads(launch[-1]) for launch in (first, second)):
        assert error < 1e-3 and len(providers) == 2 and no_load
    assert programs(tmp_path) == stored and len(stored) == amd.events("compile") == 3


@pytest.mark.parametrize(("fault", "words"), [("error:register", "cannot be used"), ("crash:compile", "be compiled")])
def test_the_application_falls_back_to_the_cpu(run, standin, amd, fault, words):
    if amd != standin:
        pytest.skip("needs a fault")
    inputs = [models.tensor(name, 7, ["N", "S"]) for name in ("input_ids", "attention_mask", "token_type_ids")]
    nodes = [models.node("Add", ["input_ids", "attention_mask"], ["y"])]
    models.save(Path("minilm.onnx"), nodes, inputs, [models.tensor("y", 7, None)])
    lines = run(APPLICATION, "print(start().get_providers())", backend=standin.with_env(STANDIN_FAULT=fault))
    assert words in lines[-2] and lines[-1] == "['CPUExecutionProvider']"


def test_the_line_for_ci_fails_without_the_gpu(model):
    flags = re.search(r"python mxr_cache_example.py --model model.onnx (--provider[^>`\n]*)", README)[1].split()
    if find_plugins(Wish())[0]:
        pytest.skip("this machine has AMD's plugin")
    result = text(CPU, model, *flags)
    assert result.code == 2 and "not available" in result.json["error"]


def test_the_flag_table_agrees_with_help():
    shown = re.findall(r"^  (--[a-z-]+(?: [A-Z][\w=.]*)?)", text(CPU, "any", "--help").out, re.MULTILINE)
    assert re.findall(r"^\| `(--[^`]*)` \|", REFERENCE, re.MULTILINE) == shown


def test_every_mode_and_json_key_is_documented(model):
    report = check(CPU, model, "--mode", "optimized_model", "--benchmark", "1").json
    parts = [report, report["versions"], report["provider"], report["model"], report["fresh"], report["modes"][0]]
    keys = [key for part in [*parts, report["fresh"]["benchmark"], check(CPU, "nowhere").json] for key in part]
    section = REFERENCE.partition("## JSON")[2].partition("##")[0]
    assert [key for key in keys if f"`{key}`" not in section] == []
    assert [mode for mode in [*MODES, "safe"] if f"\n| `{mode}` |" not in REFERENCE] == []


def test_the_stated_limits_are_the_scripts():
    assert f"{KEEP_SETUPS} most recently used setups and {KEEP_SUPERSEDED} of earlier versions" in REFERENCE
    assert f"limited to {INPUT_LIMIT // 2**30} GiB" in REFERENCE and f"{TRIAL_SECONDS} s" in REFERENCE
    assert [name for name in HARMLESS_SETTINGS if f"`{name}`" not in REFERENCE] == []


def test_the_stand_in_command(model):
    result = finish(spawn(CPU, ROOT / re.search(r"uv run (tests/on_standin.py)", README)[1], "--model", model))
    assert result.code == 0 and "STAND-IN" in result.out and result.out.count(" yes ") == 3


@pytest.mark.quick
def test_each_message_in_the_troubleshooting_table_is_ours_or_known_to_us():
    source = "".join(path.read_text("utf-8") for path in (SCRIPT, *ROOT.glob("mxr_cache/**/*.py")))
    standin = (ROOT / "tests/support/standin/amd_standin.py").read_text("utf-8")  # for what only plain calls meet
    cells = re.findall(r"^\| (.*?) \|", README.partition("## Troubleshooting")[2].partition("##")[0], re.MULTILINE)
    messages = re.findall("`(.*?)`", " ".join(cells))
    assert len(messages) > 20 and [m for m in messages if not symptoms(m) and m not in source + standin] == []
