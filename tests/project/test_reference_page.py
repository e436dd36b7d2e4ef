"""The reference's snippet runs, and its tables and figures agree with the code."""

import inspect
import json
import re
import shutil

import pytest
from support.harness import ROOT, finish, programs, spawn
from support.hub import fetch

import mxr_cache
from mxr_cache.building.request import DEFAULT_MAX_BYTES, HARMLESS_SETTINGS
from mxr_cache.graph.inputs import INPUT_LIMIT
from mxr_cache.provider.modes import MODES
from mxr_cache.provider.reference import QUANTIZED_DISTANCE
from mxr_cache.provider.trial import TRIAL_SECONDS
from mxr_cache.store.evict import EARLIER_VERSIONS, SETUPS
from mxr_cache.system.errors import symptoms

PAGE = (ROOT / "mxr_cache" / "README.md").read_text("utf-8")
PROSE = " ".join(PAGE.split())
(APPLICATION,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SENTENCES = """
import json, numpy as np, onnxruntime
from concurrent.futures import ThreadPoolExecutor
cpu, rng = onnxruntime.InferenceSession("minilm.onnx"), np.random.default_rng(0)
def error(ids):
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return float(abs(session.run(None, feed)[0] - cpu.run(None, feed)[0]).max())
sentences = [rng.integers(1000, 20000, (1, length)) for length in range(3, 17)]
first = error(sentences[0]), session.get_providers()
session.wait()
with ThreadPoolExecutor(4) as pool:
    print(json.dumps([first, (max(pool.map(error, sentences)), session.get_providers())]))
"""


def section(title):
    return PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]


@pytest.mark.slow
def test_the_application_answers_on_the_cpu_and_then_from_one_program(amd, tmp_path):
    shutil.copy(fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "minilm.onnx")
    (tmp_path / "onnxruntime_ep_amdgpu.py").write_text(f"def get_library_path(): return {str(amd.library)!a}")
    result = finish(spawn(amd, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!a})\n{APPLICATION}{SENTENCES}"))
    assert result.code == 0, result.err
    assert [(error < 1e-3, len(providers)) for error, providers in json.loads(result.out)] == [(True, 1), (True, 2)], (
        result.err
    )
    assert len(programs(tmp_path)) == amd.events("compile") == 1


def flags_in_help(capsys, *command):
    with pytest.raises(SystemExit):
        mxr_cache.main([*command, "--help"])
    return re.findall(r"^  (--[a-z-]+(?: [A-Z][\w=.]*)?)", capsys.readouterr().out, re.MULTILINE)


def test_the_flag_table_agrees_with_help(capsys):
    assert sorted(re.findall(r"^\| `(--[^`]*)` \|", section("Flags"), re.MULTILINE)) == sorted(flags_in_help(capsys))


@pytest.mark.parametrize("command", ["list", "clear", "warm"])
def test_every_flag_of_a_command_is_documented(command, capsys):
    flags = [flag.split()[0] for flag in flags_in_help(capsys, command)]
    assert flags and [flag for flag in flags if flag not in section("Commands")] == []


def test_the_signature_is_the_functions():
    shown = re.search(r"`cached_session\((model, .*?)\)` returns", PROSE)[1]
    assert re.findall(r"(\w+)(?:=[^,]*)?(?:,|$)", shown) == list(inspect.signature(mxr_cache.cached_session).parameters)


def test_every_mode_and_json_key_is_documented(model, capsys, monkeypatch):
    def report(*flags):
        mxr_cache.main(["--json", "--provider", "cpu", *flags])
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr("sys.frozen", True, raising=False)  # so that it starts no process
    good = report("--model", str(model), "--mode", "optimized_model", "--benchmark", "1")
    parts = [good, good["versions"], good["provider"], good["model"], good["fresh"], good["modes"][0]]
    keys = [key for part in [*parts, good["fresh"]["benchmark"], report("--model", "nowhere")] for key in part]
    assert [key for key in keys if f"`{key}`" not in section("JSON")] == []
    assert [mode for mode in [*MODES, "safe"] if f"\n| `{mode}` |" not in PAGE] == []


def test_the_stated_limits_are_the_codes():
    stated = [
        f"{EARLIER_VERSIONS} earlier versions of the model stay, and the {SETUPS} most recently used setups",
        f"Default: {DEFAULT_MAX_BYTES // 10**9} GB",
        f"limited to {INPUT_LIMIT // 2**30} GiB",
        f"but {TRIAL_SECONDS} s for loading",
        f"a relative distance of {QUANTIZED_DISTANCE}.",
        *(f"`{name}`" for name in HARMLESS_SETTINGS),
    ]
    assert [words for words in stated if words not in PROSE] == []


def test_each_message_in_the_troubleshooting_table_is_ours_or_known_to_us():
    files = [*ROOT.glob("mxr_cache/**/*.py"), ROOT / "tests/support/standin/amd_standin.py"]
    source = "".join(path.read_text("utf-8") for path in files)
    messages = re.findall("`(.*?)`", " ".join(re.findall(r"^\| (.*?) \|", section("Troubleshooting"), re.MULTILINE)))
    assert len(messages) > 10 and [text for text in messages if not symptoms(text) and text not in source] == []
