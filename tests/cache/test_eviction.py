"""What cached_session() removes, and what it must leave."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
from caller import model_copies, program_entries
from support import models
from support.harness import CPU, contents, entries, finish, posix, programs, size_of, start_app
from support.models import expected

from mxr_cache.store.folder import Store

SETUPS = 64


def heavy(path, seed):
    """A megabyte, so that bookkeeping does not count."""
    proto = onnx.load(models.dense(path, seed))
    proto.doc_string = "x" * 10**6
    onnx.save(proto, path)
    return path


@pytest.fixture
def volume(cache, monkeypatch):
    """Puts the cache alone on a volume of so many bytes."""

    def of_size(size):
        def usage(_):
            used = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
            return shutil._ntuple_diskusage(size, used, size - used)

        monkeypatch.setattr(shutil, "disk_usage", usage)

    return of_size


@pytest.mark.windows
def test_two_earlier_versions_stay_and_so_does_all_that_is_not_this_models(start, backend, model, cache, tmp_path):
    start(backend, models.dense(tmp_path / "other" / "model.onnx", seed=99))
    (cache / "mxr-notes").mkdir()
    for name in ("theirs.mxr", "mxr-notes/manifest.json"):
        (cache / name).write_text("theirs")
    others = contents(cache)
    assert [start(backend, models.dense(model, seed)).y for seed in range(5)] == [[expected(seed)] for seed in range(5)]
    assert contents(cache).items() > others.items() and len(entries(cache)) == 2 + 3
    assert [start(backend, models.dense(model, seed)).outcomes for seed in (2, 3, 4)] == [["hit"]] * 3


def test_an_earlier_version_goes_with_all_its_shapes_and_its_copy(start, amd, open_model, cache):
    for seed in range(4):
        start(amd, models.dense(open_model, seed, "N"), batches=[1, 2])
    assert (len(program_entries(cache)), len(model_copies(cache))) == (6, 3)


def test_the_users_files_in_an_entry_stay(start, backend, cache, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N" if backend.name == "amd" else 1, external=True)
    start(backend, model)
    names = ["good.mxr", "manifest.bak", "model/train.py", "model_ctx.onnx.bak", "optimized.onnx.bak"]
    first = entries(cache)
    for file in (entry / name for entry in first for name in names):
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    for seed in range(5):
        models.weights(seed).tofile("weights.bin")
        assert start(backend, model).y == [expected(seed)]
    for entry in first:
        assert sorted(path.relative_to(entry).as_posix() for path in contents(entry)) == names


@posix
def test_an_entry_that_is_a_link_is_not_followed(start, model, cache, tmp_path):
    start(CPU, model)
    (entry,) = entries(cache)
    entry.symlink_to(entry.rename(tmp_path / "kept"))
    before = contents(tmp_path / "kept")
    assert start(CPU, models.dense(model, seed=1), max_bytes=1).y == [expected(1)]
    assert contents(tmp_path / "kept") == before


@pytest.mark.windows
def test_a_live_session_outlasts_the_eviction_of_its_entry(start, backend, model, cache, tmp_path):
    user = start(backend, model, batches=[])
    assert start(backend, models.dense(tmp_path / "other.onnx", seed=1), max_bytes=1).y == [expected(1)]
    assert user.infer() == expected(0)
    del user
    start(backend, models.dense(tmp_path / "third.onnx", seed=2), max_bytes=1)
    assert len(entries(cache)) == 1


def test_an_old_version_that_still_runs_removes_nothing_of_the_new_one(start, amd, open_model, cache):
    user = start(amd, open_model)
    models.dense(open_model, seed=1, batch="N")
    for size in range(1, 6):
        start(amd, open_model, dims={"N": size})
    assert user.infer(3) == expected(0, 3) and len(program_entries(cache)) == 7


def test_on_a_small_volume_earlier_versions_make_room(start, volume, model):
    volume(4_500_000)
    seen = [start(CPU, heavy(model, seed)) for seed in (0, 1, 2, 3, 4, 4)]
    assert [one.outcomes for one in seen] == [["miss"]] * 5 + [["hit"]] and not seen[0].said("WARNING")


def test_on_a_small_volume_what_a_kill_left_makes_room(start, volume, standin, model, cache, tmp_path):
    killing = standin.with_env(STANDIN_FAULT="kill_application:save")
    assert finish(start_app(killing, heavy(tmp_path / "another.onnx", 0), cache, frozen=True)).code
    volume(3_200_000)
    assert size_of(cache) > 1_400_000
    assert [start(standin, heavy(model, 1)).outcomes for _ in range(2)] == [["miss"], ["hit"]]


def test_setups_are_bounded_and_those_dated_in_the_future_go_first(start, open_model, cache):
    for size in range(3, 3 + SETUPS):
        start(CPU, open_model, dims={"N": size})
    assert len(entries(cache)) == SETUPS
    for entry in entries(cache):
        os.utime(entry, (time.time() + 365 * 86400,) * 2)
    seen = [start(CPU, open_model, dims={"N": size}).outcomes for size in (1, 2, 1, 2)]
    assert seen == [["miss"], ["miss"], ["hit"], ["hit"]] and len(entries(cache)) == SETUPS
    start(CPU, open_model, dims={"N": 99}, max_bytes=10**9)  # which replaces that bound
    assert len(entries(cache)) == SETUPS + 1


def test_max_bytes_bounds_all_models_and_the_least_recently_used_go_first(start, cache, tmp_path):
    favourite, *others = (heavy(tmp_path / f"v{seed}" / "model.onnx", seed) for seed in range(7))
    cache.mkdir()
    (cache / "theirs.bin").write_bytes(bytes(5_000_000))
    start(CPU, favourite)
    for other in others:
        assert [start(CPU, one, max_bytes=3_500_000).outcomes for one in (other, favourite)] == [["miss"], ["hit"]]
    assert start(CPU, others[-2]).outcomes == ["hit"] and len(entries(cache)) == 3
    assert sum(map(size_of, entries(cache))) <= 3_500_000 and (cache / "theirs.bin").exists()


def test_max_bytes_applies_only_when_something_is_stored_and_spares_that(start, cache, tmp_path):
    first, second, third = (models.dense(tmp_path / f"{seed}.onnx", seed) for seed in range(3))
    start(CPU, first)
    start(CPU, second)
    assert start(CPU, first, max_bytes=1).outcomes == ["hit"] and len(entries(cache)) == 2
    assert [start(CPU, third, max_bytes=1).outcomes for _ in range(2)] == [["miss"], ["hit"]]
    assert len(entries(cache)) == 1


def test_the_least_recently_used_shapes_go_under_a_live_session(start, amd, open_model, cache):
    start(amd, open_model)
    (first,) = program_entries(cache)
    bound = size_of(cache) + 4 * size_of(first)
    seen = start(amd, open_model, resident=1, max_bytes=bound)
    for batch in range(2, 9):
        assert [seen.infer(batch), seen.infer(1)] == [expected(0, batch), expected(0)] and size_of(cache) <= bound
    assert first.exists() and not seen.said("WARNING")
    assert start(amd, open_model, batches=[8, 7, 1], only_if_cached=True).outcomes == ["hit"] * 3


def test_a_copy_of_the_model_pushes_out_no_program(start, amd, open_model, cache, tmp_path):
    start(amd, models.dense(tmp_path / "other.onnx"))
    before = contents(cache)
    start(amd, open_model, batches=[], max_bytes=size_of(cache) + 1500)
    assert contents(cache) == before


def test_max_bytes_holds_while_another_thread_compiles(start, monkeypatch, standin, open_model, cache):
    start(standin, open_model)
    seen = start(standin, open_model, resident=2, max_bytes=7 * size_of(*program_entries(cache)))
    compiling, go, publish = threading.Event(), threading.Event(), Store.publish

    def hold_the_first(*arguments):
        if not compiling.is_set():
            compiling.set()
            go.wait(120)
        return publish(*arguments)

    monkeypatch.setattr(Store, "publish", hold_the_first)
    with ThreadPoolExecutor(4) as pool:
        try:
            held = pool.submit(seen.infer, 99)
            assert compiling.wait(60)
            assert list(pool.map(seen.infer, range(2, 26))) == [expected(0, batch) for batch in range(2, 26)]
            assert 3 <= len(programs(cache)) <= 7
        finally:
            go.set()
    assert held.result() == expected(0, 99)
