"""What cached_session() removes, and what it must leave."""

import os
import time

import pytest
from support import models
from support.harness import CPU, answer, app, contents, entries, finish, lingering, said, size_of, start_app
from support.models import expected

from mxr_cache.cache.sweep import KEEP_SETUPS


@pytest.mark.windows
@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.thorough
def test_superseded_entries_are_pruned_and_nothing_else(backend, model, cache, tmp_path):
    app(backend, models.dense(tmp_path / "other" / "model.onnx", seed=99), cache)
    (cache / "mxr-notes").mkdir()
    for name in ("theirs.mxr", "mxr-notes/manifest"):
        (cache / name).write_text("theirs")
    others = contents(cache)
    app(backend, model, cache)
    (first,) = (path for path in entries(cache) if path / "manifest" not in others)
    (first / "notes.txt").write_text("theirs")
    versions = [str(models.dense(tmp_path / f"{seed}.onnx", seed)) for seed in range(1, 7)]
    assert app(backend, model, cache, scenario="versions", versions=versions)["y"] == [expected(s) for s in range(1, 7)]
    assert len(list(cache.glob(f"{first.name[:12]}-*/manifest"))) == 3
    assert contents(cache).items() > others.items() and os.listdir(first) == ["notes.txt"]


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.sampled
def test_a_dropped_session_stops_holding_its_entry_at_once(backend, cache, tmp_path, batch):
    def start(seed):
        model = models.dense(tmp_path / "model.onnx", seed, batch=1 if backend.name == "qnn" else batch)
        seen = app(backend, model, cache, scenario="dropped")
        assert (seen["y"], seen["freed"]) == (expected(seed), True), seen["log"]

    for seed in (0, 0, 1, 0):  # a first start, a hit, an update, and a return to the earlier version
        start(seed)
    for file in contents(cache):
        if file.suffix in (".data", ".mxr", ".bin"):
            file.write_bytes(file.read_bytes() + b"damage")
    start(0)


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.sampled
@pytest.mark.thorough
def test_l3_the_users_files_in_an_entry_stay(backend, cache, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=1 if backend.name == "qnn" else batch, external=True)
    app(backend, model, cache)
    (entry,) = entries(cache)
    (entry / "source").mkdir(exist_ok=True)
    names = ["good.mxr", "manifest.bak", "model_ctx.onnx.bak", "optimized.onnx.bak", "source/train.py"]
    for name in names:
        (entry / name).write_text("mine")
    for seed in range(4):
        models.weights(seed).tofile("weights.bin")
        assert app(backend, model, cache)["y"] == [expected(seed)]
    assert sorted(path.relative_to(entry).as_posix() for path in contents(entry)) == names


def heavy(path, seed):
    """A megabyte, so that bookkeeping does not count."""
    model = models.dense(path, seed)
    proto = models.onnx.load(model)
    proto.doc_string = "x" * 10**6
    model.write_bytes(proto.SerializeToString())
    return model


def test_c5_superseded_entries_make_room(cache, tmp_path):
    versions = [str(heavy(tmp_path / f"{seed}.onnx", seed)) for seed in (0, 1, 2, 3, 4, 4)]
    seen = app(CPU, tmp_path / "model.onnx", cache, scenario="small_volume", size=3_500_000, versions=versions)
    assert seen["outcomes"] == ["miss"] * 5 + ["hit"] and not said(seen, "WARNING")


@pytest.mark.parametrize("killed", ["model.onnx", "another model.onnx"])
@pytest.mark.sampled
def test_c5_what_a_kill_left_makes_room(standin, cache, tmp_path, killed):
    assert finish(
        start_app(standin.with_env(STANDIN_FAULT="kill_application:save"), heavy(tmp_path / killed, 0), cache)
    ).code
    versions = [str(heavy(tmp_path / "new.onnx", 1))] * 2
    seen = app(standin, tmp_path / "model.onnx", cache, scenario="small_volume", size=1_500_000, versions=versions)
    assert seen["outcomes"] == ["miss", "hit"]


def test_c6_ten_setups_in_turn_are_hits(cache, tmp_path):
    changes = [{"dims": {"N": size}} for size in range(1, 11)] * 2
    seen = app(CPU, models.dense(tmp_path / "model.onnx", batch="N"), cache, scenario="variants", changes=changes)
    assert seen["outcomes"] == ["miss"] * 10 + ["hit"] * 10


def test_c6_setups_are_bounded_and_those_dated_in_the_future_go_first(cache, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N")
    app(CPU, model, cache, scenario="variants", changes=[{"dims": {"N": 3 + n}} for n in range(KEEP_SETUPS)])
    for entry in entries(cache):
        os.utime(entry, (time.time() + 365 * 86400,) * 2)
    seen = app(CPU, model, cache, scenario="variants", changes=[{"dims": {"N": 1}}, {"dims": {"N": 2}}] * 2)
    assert seen["outcomes"] == ["miss", "miss", "hit", "hit"] and said(seen, "WARNING Over 64 setups")
    assert len(entries(cache)) == KEEP_SETUPS


def test_c7_max_bytes_bounds_all_models_and_the_least_recently_used_go_first(cache, tmp_path):
    paths = [str(heavy(tmp_path / f"v{seed}" / "model.onnx", seed)) for seed in range(12)]
    cache.mkdir()
    (cache / "theirs.bin").write_bytes(bytes(5_000_000))
    changes = [{"model": path} for newer in paths[1:] for path in (paths[0], newer)] + [{"model": paths[10]}]
    seen = app(CPU, "", cache, scenario="variants", changes=changes, max_bytes=3_500_000)
    assert seen["outcomes"][2::2] == ["hit"] * 11 and len(entries(cache)) == 3
    assert sum(map(size_of, entries(cache))) <= 3_500_000 and (cache / "theirs.bin").exists()


@pytest.mark.windows
@pytest.mark.slow
def test_max_bytes_spares_what_is_in_use_and_applies_only_when_something_is_stored(cache, tmp_path):
    first, second, third = (models.dense(tmp_path / f"{seed}.onnx", seed) for seed in range(3))
    user = lingering(CPU, first, cache)
    assert said(app(CPU, second, cache, max_bytes=1), "over max_bytes") and len(entries(cache)) == 2
    assert answer(user)["y"] == [expected(0)] * 2
    assert app(CPU, first, cache, max_bytes=1)["outcomes"] == ["hit"] and len(entries(cache)) == 2
    app(CPU, third, cache, max_bytes=1)
    assert len(entries(cache)) == 1


@pytest.mark.thorough
def test_a_new_shape_applies_max_bytes(amd, cache, tmp_path):
    model = models.dense(tmp_path / "open.onnx", batch="N")
    app(amd, model, cache)
    app(amd, models.dense(tmp_path / "other.onnx"), cache)
    app(amd, model, cache, batches=[1, 2], max_bytes=size_of(cache))
    assert len(entries(cache)) == 1 and len(list(cache.glob("*/*.mxr"))) == 2
