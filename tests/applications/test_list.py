"""The command list."""

import json
import os
from datetime import UTC, datetime

import pytest
from applications.helpers import answerer, command, error_of, listed, programs
from support import harness, models

EACH_COMMAND = pytest.mark.parametrize("words", [["list"], ["stats"], ["clear", "--all"]], ids=lambda w: w[0])


def test_json_has_a_row_for_each_entry_the_last_used_first(amd, waiting, model, open_model, cache, capsys):
    waiting(amd, model)
    (folder,) = harness.entries(cache)
    os.utime(folder, (10**9, 10**9))
    answerer(waiting(amd, open_model), 3)
    before = harness.contents(cache)
    newer, older = listed(capsys, cache)
    assert (newer["model"], newer["shapes"]) == (str(open_model), {"x": [3, 32]})
    assert datetime.fromisoformat(older.pop("last_used")) == datetime.fromtimestamp(10**9, UTC)
    assert older == dict(model=str(model), shapes={"x": [1, 32]}, provider="amdgpu", bytes=harness.size_of(folder))
    assert harness.contents(cache) == before and folder.stat().st_mtime == 10**9


def test_the_table_ends_with_a_total_of_all_that_is_ours(standin, waiting, model, open_model, cache, capsys):
    answerer(waiting(standin, open_model), 3)
    waiting(harness.CPU, model.read_bytes())
    header, *rows, total = command(capsys, "list", "--cache-dir", cache).out.splitlines()
    assert header.split() == ["model", "input", "shapes", "provider", "size", "last", "use"]
    on_cpu, copy, on_gpu = sorted(rows, key=lambda row: ("amdgpu" in row, "(model copy)" in row))
    assert copy.startswith(str(open_model)) and len(listed(capsys, cache)) == 2
    assert on_gpu.startswith(str(open_model)) and "x [3, 32]" in on_gpu and on_cpu.startswith("(given as bytes)")
    assert on_gpu.index(" amdgpu ") == on_cpu.index(" cpu ") == header.index(" provider ")
    assert total == f"Total: 3 in {cache}, {harness.size_of(cache) / 1000:.1f} kB"


def test_rows_of_one_model_show_how_they_differ(standin, waiting, model, cache, capsys):
    waiting(standin, model)
    waiting(standin, model, options={"ep.migraphx.fp16_enable": "1"})
    waiting(standin, models.dense(model, seed=1))
    standin.library.write_text("AMD stand-in, updated")
    waiting(standin, model)
    header, *rows, _ = command(capsys, "list", "--cache-dir", cache).out.splitlines()
    hows = [row[header.index("differs in") :] for row in rows]
    assert len(set(hows)) == 4 and ["fp16_enable=1" in how for how in hows].count(True) == 1
    assert all("weights " in how and "plugin " in how and "onnxruntime" not in how for how in hows)


@harness.posix
def test_names_are_printed_as_text_whatever_they_hold(standin, here, cache, tmp_path, capsys):
    here(standin)
    model = models.unary(tmp_path / f"\x1b[2J\n\x9b\u202e{harness.ODD}.onnx", "Relu", name="x\x1b]0;title\x07")
    for words in (["warm", "--model", model, *standin.flags], ["list"], ["warm", "--model", model, "--dim", "N=1"]):
        result = command(capsys, *words, "--cache-dir", cache)
        assert (result.out + result.err).replace("\n", "").isprintable(), result
    table = command(capsys, "list", "--cache-dir", cache).out
    assert len(table.splitlines()) == 3 and rf"\x1b[2J\n\x9b\u202e{harness.ODD}.onnx" in table
    as_json = command(capsys, "list", "--cache-dir", cache, "--json").out
    assert as_json.isascii() and json.loads(as_json)["entries"][0]["model"] == str(model)


def test_a_console_that_lacks_a_letter_gets_the_table(waiting, cache, tmp_path):
    waiting(harness.CPU, models.dense(tmp_path / "模型.onnx"))
    narrow = harness.CPU.with_env(PYTHONIOENCODING="cp1252", PYTHONPATH=harness.ROOT)
    result = harness.finish(harness.spawn(narrow, "-m", "mxr_cache", "list", "--cache-dir", cache))
    assert result.code == 0 and r"\u6a21\u578b.onnx" in result.out


def test_a_damaged_entry_is_passed_over_and_stays(standin, waiting, model, cache, capsys):
    waiting(standin, model)
    (harness.entries(cache)[0] / "manifest.json").write_text("{")
    assert listed(capsys, cache) == [] and programs(cache)


@EACH_COMMAND
def test_a_cache_that_does_not_exist_yet_is_empty_and_is_not_made(cache, capsys, words):
    result = command(capsys, *words, "--cache-dir", cache)
    assert result.code == 0 and "0.0 kB" in result.out and not cache.exists()


@EACH_COMMAND
@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_a_folder_that_is_not_ours_is_refused(model, tmp_path, capsys, words, as_json):
    before = harness.contents(tmp_path)
    assert "not a cache of ours" in error_of(command(capsys, *words, *as_json, "--cache-dir", tmp_path))
    assert "Give --cache-dir the folder" in error_of(command(capsys, *words, *as_json, "--cache-dir", model))
    assert harness.contents(tmp_path) == before
