"""A first start compiles and stores, and later ones load."""

import gc
import os
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
from caller import program_entries, temporary_folders
from support import models
from support.harness import CPU, ODD, app, contents, programs
from support.models import expected

from mxr_cache import NotCached, UserError

PROGRAM_FILES = {"cpu": "optimized.onnx", "qnn": "model_ctx.onnx", "amd": "*.mxr"}


@pytest.mark.windows
@pytest.mark.version
def test_a_later_process_loads_with_no_child_and_no_import_of_onnx(backend, tmp_path):
    model, cache = models.dense(tmp_path / ODD / "model.onnx"), tmp_path / ODD / "my cache"
    cold = app(backend, model, cache)
    before = contents(cache)
    warm = app(backend, model, cache, scenario="audited")
    assert (cold["outcomes"], warm["outcomes"]) == (["miss"], ["hit"]), cold["log"] + warm["log"]
    assert cold["y"] == warm["y"] == [expected(0)]
    assert contents(cache) == before and list(cache.glob(f"mxr-*/{PROGRAM_FILES[backend.name]}"))
    assert cold["restored"] and warm["restored"] and warm["is_session"]
    assert not warm["children"] and not {"onnx", "requests"} & set(warm["imported"])
    assert len(warm["providers"]) == 1 + (backend != CPU)


@pytest.mark.windows
def test_each_amd_library_takes_a_path_with_spaces(start, each_amd, model, tmp_path):
    assert [start(each_amd, model, tmp_path / ODD).outcomes for _ in range(2)] == [["miss"], ["hit"]]


def test_the_built_in_provider_takes_a_path_with_spaces(start, built_in, model, tmp_path):
    assert [start(built_in, model, tmp_path / ODD).outcomes for _ in range(2)] == [["miss"], ["hit"]]
    assert built_in.events("compile") == 1


def test_a_return_to_an_earlier_version_is_a_hit_with_its_own_answers(start, backend, tmp_path):
    seen = [start(backend, models.dense(tmp_path / "model.onnx", seed)) for seed in (0, 1, 0, 1)]
    assert [one.outcomes for one in seen] == [["miss"], ["miss"], ["hit"], ["hit"]]
    assert [one.y for one in seen] == [[expected(seed)] for seed in (0, 1, 0, 1)]


def test_a_cache_moves_with_its_model(start, backend, tmp_path):
    start(backend, models.dense(tmp_path / "a" / "model.onnx", external=True), tmp_path / "a" / "cache")
    gc.collect()
    moved = (tmp_path / "a").rename(tmp_path / "b")
    seen = start(backend, moved / "model.onnx", moved / "cache")
    assert (seen.outcomes, seen.y) == (["hit"], [expected(0)])


def test_only_if_cached_never_compiles(start, backend, model, cache):
    with pytest.raises(NotCached, match="no entry for this model yet"):
        start(backend, model, only_if_cached=True)
    assert not cache.exists() and issubclass(NotCached, UserError)
    start(backend, model)
    assert start(backend, model, only_if_cached=True).y == [expected(0)]
    with pytest.raises(NotCached, match="force_recompile"):
        start(replace(backend, options=backend.options | {"force_recompile": "1"}), model, only_if_cached=True)
    with pytest.raises(NotCached, match="weights"):
        start(backend, models.dense(model, seed=1), only_if_cached=True)
    assert len(program_entries(cache)) == 1


def test_a_plugin_that_compiles_only_at_the_first_run_is_cached_by_opening(start, standin, model):
    late = standin.with_env(STANDIN_FIRST_RUN="1")
    start(late, model, batches=[])
    seen = start(late, model, only_if_cached=True)
    assert (seen.outcomes, seen.y, late.events("compile")) == (["hit"], [expected(0)], 1)


def test_a_hit_loads_once_and_changes_nothing_but_the_date_of_last_use(start, amd, cache, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    start(amd, model)
    (entry,) = program_entries(cache)
    os.utime(entry, (1000, 1000))
    before, loads = contents(cache), amd.events("load")
    assert start(amd, model, batches=[1] * 3).y == [expected(0)] * 3
    assert contents(cache) == before and entry.stat().st_mtime > 1000
    assert (amd.events("compile"), amd.events("load")) == (1, loads + 1)


def test_a_new_shape_changes_no_entry_that_is_there(start, amd, open_model, cache):
    seen = start(amd, open_model)
    (first,) = program_entries(cache)
    before = contents(first)
    assert seen.infer(2) == expected(0, 2) and start(amd, open_model, batches=[3]).y == [expected(0, 3)]
    assert contents(first) == before and [len(programs(entry)) for entry in program_entries(cache)] == [1] * 3


@pytest.mark.parametrize("runs", [[], [1]], ids=["unused", "used"])
def test_a_session_goes_with_its_last_reference(start, backend, cache, tmp_path, temporary, batch, runs):
    model = models.dense(tmp_path / "model.onnx", batch=1 if backend.name == "qnn" else batch)
    gc.disable()
    try:
        for _ in ("miss", "hit"):
            session = weakref.ref(start(backend, model, batches=runs).session)
            assert session() is None and not temporary_folders(cache, temporary)
    finally:
        gc.enable()


def test_the_log_tells_of_a_miss_before_the_compile(start, amd, open_model, meddle):
    seen, at_the_compile = start(amd, open_model, batches=[]), []
    meddle(before=lambda: at_the_compile.extend([amd.events("compile"), *seen.log]))
    seen.infer(5)
    assert at_the_compile[0] == 0 and "miss: " in at_the_compile[-1] and "inputs x [5, 32]" in at_the_compile[-1]
    assert amd.events("compile") == 1


def test_log_lines_name_the_model_and_the_operators_on_the_cpu(start, standin, tmp_path):
    model = models.dense(tmp_path / "second.onnx", ops=["Relu", "Abs"], batch="N")
    seen = start(standin.with_env(STANDIN_UNSUPPORTED="MatMul"), model)
    assert all(line.endswith(f"[{model}]") for line in seen.log) and seen.said("left on the CPU: MatMul")


def test_log_lines_escape_a_terminals_codes(start, standin):
    seen = start(standin, models.unary(Path("odd.onnx"), "Relu", ["N", 32], name="x\x1b[2J"))
    assert seen.said(r"x\x1b[2J [1, 32]") and not seen.said("\x1b")
