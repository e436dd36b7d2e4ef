"""The manual's snippets and commands run, its links lead somewhere, and its tables and figures agree with the code."""

import inspect
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from support.harness import ROOT, finish, programs, spawn, wait_for
from support.hub import fetch

import mxr_cache
from mxr_cache.building import builder, client, planning, proof
from mxr_cache.building.request import DEFAULT_MAX_BYTES, HARMLESS_SETTINGS
from mxr_cache.cli.flags import COMMANDS
from mxr_cache.graph import padding
from mxr_cache.graph.inputs import INPUT_LIMIT
from mxr_cache.provider.modes import MODES
from mxr_cache.provider.reference import QUANTIZED_DISTANCE
from mxr_cache.provider.trial import TRIAL_SECONDS
from mxr_cache.session import backlog, reasons, resident, sharing
from mxr_cache.store import usage
from mxr_cache.store.evict import EARLIER_VERSIONS, SETUPS
from mxr_cache.system.errors import symptoms

FILES = [ROOT / "mxr_cache" / "README.md", *sorted(ROOT.glob("mxr_cache/docs/*.md"))]
PAGES = {file.stem: file.read_text("utf-8") for file in FILES}
PROSE = " ".join(" ".join(PAGES.values()).split())
USE_THE_SESSION = """
import numpy as np, onnxruntime
session = globals().get("session") or onnxruntime.InferenceSession("minilm.onnx")
ids = np.arange(1000, 1016)[None]
feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
first = session.run(None, feed)[0]
assert session.wait() and abs(session.run(None, feed)[0] - first).max() < 1e-3 and len(session.get_providers()) == 2
"""


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def section(page, title):
    return PAGES[page].partition(f"## {title}\n")[2].partition("\n## ")[0]


@pytest.fixture
def python(amd):
    """Runs Python beside minilm.onnx and the first screen's app.py, with the plugin and the package installed."""
    shutil.copy(fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "minilm.onnx")
    shutil.copytree(ROOT / "mxr_cache", "mxr_cache")
    Path("app.py").write_text(*blocks("python", "README"))

    def run(*words):
        result = finish(spawn(amd.with_env(MXR_EP_LIBRARY=amd.library), *words))
        assert result.code == 0, result.err
        return result

    return run


@pytest.mark.slow
def test_the_first_screen_gives_the_output_that_it_shows(python, tmp_path):
    def without_the_folder(text):
        return re.sub(r"Cache: .*", "", text.replace(str(tmp_path), "/tmp/app").replace("\\", "/")).splitlines()

    python("app.py")
    assert wait_for(lambda: "It is stored now" in python("-m", "mxr_cache", "stats").out)
    assert (
        without_the_folder(python("-m", "mxr_cache", "run", "app.py").err)[-1:]
        == blocks("text", "commands")[0].splitlines()
    )
    command, *shown = without_the_folder(*blocks("console", "README"))
    assert without_the_folder(python(*command.split()[2:]).out) == shown


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks("python", page) and page != "README"])
def test_each_snippet_reaches_the_gpu_with_one_compile(python, amd, tmp_path, page):
    (snippet,) = blocks("python", page)
    python("-c", snippet + USE_THE_SESSION)
    assert len(programs(tmp_path)) == amd.events("compile") == 1


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "python -m mxr_cache" in "".join(blocks("sh", page))])
def test_each_command_runs(python, page):
    lines = [line for line in "".join(blocks("sh", page)).splitlines() if line.startswith("python -m mxr_cache")]
    results = [python(*shlex.split(line)[1:]) for line in lines]
    assert results and all(result.out or "on the GPU" in result.err for result in results)


def test_the_first_page_lists_every_page_and_each_is_short():
    assert [file.name for file in FILES[1:] if f"(docs/{file.name}) |" not in PAGES["README"]] == []
    assert [page for page, text in PAGES.items() if len(text.split()) > 2000] == []


@pytest.mark.parametrize("file", [ROOT / "README.md", ROOT / "tests" / "README.md", *FILES], ids=lambda file: file.stem)
def test_each_link_into_the_project_has_its_file_and_heading(file):
    def exists(target, anchor):
        if not (path := file.parent / target if target else file).exists():
            return False
        headings = re.findall("^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE)
        return not anchor or anchor in (re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings)

    links = re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", file.read_text("utf-8"))
    assert [link for link in links if not exists(*link)] == []


def flags_in_help(capsys, *command):
    with pytest.raises(SystemExit):
        mxr_cache.main([*command, "--help"])
    return re.findall(r"^  (--[a-z-]+(?: [A-Z][\w=.]*)?)", capsys.readouterr().out, re.MULTILINE)


def test_the_flag_table_agrees_with_help(capsys):
    documented = re.findall(r"^\| `(--[^`]*)` \|", section("checker", "Flags"), re.MULTILINE)
    assert sorted(documented) == sorted(flags_in_help(capsys))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_of_a_command_is_documented(command, capsys):
    flags = [flag.split()[0] for flag in flags_in_help(capsys, command)]
    text = PAGES["commands"].partition("\n## ")[0] + section("commands", f"`{command}`")
    assert flags and [flag for flag in flags if flag not in text] == []


def test_every_reason_for_the_cpu_is_documented():
    beginnings = tuple(re.findall(r"^\| `(.*?)` \|", section("commands", "`stats`"), re.MULTILINE))
    known = [text for name, text in vars(reasons).items() if name.isupper()]
    assert len(known) == len(beginnings) and [text for text in known if not text.startswith(beginnings)] == []


def test_the_signature_is_the_functions():
    shown = re.search(r"`cached_session\((model, .*?)\)` returns", PROSE)[1]
    parameters = list(inspect.signature(mxr_cache.cached_session).parameters)
    assert re.findall(r"(\w+)(?:=[^,]*)?(?:,|$)", shown) == parameters
    assert [name for name in parameters if f"\n| `{name}` |" not in PAGES["cache"]] == []


def test_every_mode_and_json_key_is_documented(model, capsys, monkeypatch):
    def report(*flags):
        mxr_cache.main(["--json", "--provider", "cpu", *flags])
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr("sys.frozen", True, raising=False)  # so that it starts no process
    good = report("--model", str(model), "--mode", "optimized_model", "--benchmark", "1")
    parts = [good, good["versions"], good["provider"], good["model"], good["fresh"], good["modes"][0]]
    keys = [key for part in [*parts, good["fresh"]["benchmark"], report("--model", "nowhere")] for key in part]
    assert [key for key in keys if f"`{key}`" not in section("checker", "JSON")] == []
    assert [mode for mode in [*MODES, "safe"] if f"\n| `{mode}` |" not in PAGES["checker"]] == []


def test_the_stated_limits_are_the_codes():
    stated = [
        f"{EARLIER_VERSIONS} earlier versions of the model stay, and the {SETUPS} most recently used setups",
        f"Default: {DEFAULT_MAX_BYTES // 10**9} GB",
        f"limited to {INPUT_LIMIT // 2**30} GiB",
        f"but {TRIAL_SECONDS} s for loading",
        f"a relative distance of {QUANTIZED_DISTANCE}.",
        f"may take {builder.LONGEST_COMPILE // 3600} hours",
        f"Up to {client.MOST_WAITING} compiles wait",
        f"after {backlog.RETRY_SECONDS // 60} minutes",
        f"as many as fit in {resident.RESIDENT_BYTES // 10**9} GB, up to {resident.RESIDENT}",
        f"stays loaded for {sharing.LINGER_SECONDS} seconds",
        f"every {sharing.SAVE_SECONDS} seconds",
        f"keeps {usage.MOST_SHAPES} shapes, and the folder keeps the {usage.MOST_RECORDS} latest",
        f"{usage.STEADY_RUNS} runs, and {usage.STEADY_SHARE:.0%} of all",
        f"up to {planning.GOOD_ENOUGH} times too large spares",
        f"up to {planning.BETTER_THAN_THE_CPU} times too large serves",
        f"within {proof.ROUNDING[4]:.0e}, or {proof.ROUNDING[2]:.0e} in fp16".replace("e-0", "e-"),
        *(", ".join(map(str, sizes[:3])) for sizes in (padding.BATCH_SIZES, padding.SEQUENCE_SIZES)),
        *(f"`{name}`" for name in HARMLESS_SETTINGS),
    ]
    assert [words for words in stated if words not in PROSE] == []


def test_each_message_in_the_troubleshooting_table_is_ours_or_known_to_us():
    files = [*ROOT.glob("mxr_cache/**/*.py"), ROOT / "tests/support/standin/amd_standin.py"]
    source = "".join(path.read_text("utf-8") for path in files)
    messages = re.findall("`(.*?)`", " ".join(re.findall(r"^\| (.*?) \|", PAGES["troubleshooting"], re.MULTILINE)))
    assert len(messages) > 10 and [text for text in messages if not symptoms(text) and text not in source] == []
