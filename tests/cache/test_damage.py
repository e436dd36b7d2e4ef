"""A damaged entry is a miss, and never a wrong answer."""

import errno
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from caller import model_copies, program_entries
from support import models
from support.harness import CPU, contents, entries, flip_a_weight, posix, programs, scramble
from support.models import expected

from mxr_cache import NotCached, UserError


def damage(file, rng):
    """Flip a bit, cut the file or delete it. Its date stays."""
    data, before, how = bytearray(file.read_bytes()), file.stat(), rng.choice(["flip", "flip", "cut", "delete"])
    if how == "delete" or not data:
        return file.unlink()
    place = rng.randrange(len(data))
    data[place] ^= 1 << rng.randrange(8)
    file.write_bytes(data[:place] if how == "cut" else data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.windows
def test_damage_to_any_file_is_a_miss_that_replaces_the_entry(start, backend, model, cache):
    rng = random.Random(7)
    start(backend, model)
    for _ in range(10 if backend.name == "qnn" else 60):
        damage(rng.choice(sorted(cache.glob("mxr-*/*"), key=lambda path: path.name)), rng)
        seen = start(backend, model)
        assert (seen.y, seen.outcomes) == ([expected(0)], ["miss"]) and seen.said("is damaged"), seen.log
        assert len(entries(cache)) == 1
        del seen  # the CPU provider maps its file


@pytest.mark.version
@pytest.mark.parametrize("spoil", [lambda data: bytes(len(data)), lambda data: b""], ids=["zeroed", "emptied"])
def test_the_cpu_does_not_answer_with_weights_that_fail_their_checksum(start, model, cache, spoil):
    start(CPU, model)
    weights = entries(cache)[0] / "optimized.data"
    weights.write_bytes(spoil(weights.read_bytes()))
    seen = start(CPU, model)
    assert (seen.y, seen.outcomes) == ([expected(0)], ["miss"]) and seen.said("is damaged")


@pytest.mark.parametrize("first_run", ["", "1"], ids=["loads at opening", "loads at the first run"])
def test_the_plugin_never_reads_a_program_that_fails_its_checksum(start, standin, model, cache, first_run):
    plugin = standin.with_env(STANDIN_FIRST_RUN=first_run)
    start(plugin, model)
    flip_a_weight(*programs(cache), models.weights(0))
    loads = standin.events("load")
    with pytest.raises(NotCached, match="damaged"):
        start(plugin, model, only_if_cached=True)
    assert standin.events("load") == loads and not entries(cache)
    assert start(plugin, model).y == [expected(0)]


def test_damage_between_opening_and_the_first_run_does_not_reach_the_answer(start, standin, model, cache):
    seen = start(standin.with_env(STANDIN_FIRST_RUN="1"), model, batches=[])
    flip_a_weight(*programs(cache), models.weights(0))
    assert seen.infer() == expected(0)


def test_a_program_that_the_manifest_does_not_list_is_never_loaded(start, amd, open_model, cache):
    start(amd, open_model, "elsewhere", batches=[2])
    (stray,) = programs(cache.with_name("elsewhere"))
    flip_a_weight(stray, models.weights(0))
    start(amd, open_model)
    shutil.copy(stray, *program_entries(cache))
    assert start(amd, open_model, batches=[1, 2]).y == [expected(0), expected(0, 2)]


@pytest.mark.parametrize("manifest", ['{"format": 0}', "[", "[]", "null", "", "[" * 10**5], ids=lambda text: text[:14])
def test_an_entry_with_an_unreadable_manifest_is_replaced(start, amd, model, cache, manifest):
    start(amd, model)
    flip_a_weight(*programs(cache), models.weights(0))
    (entries(cache)[0] / "manifest.json").write_text(manifest)
    seen = start(amd, model)
    assert (seen.y, seen.outcomes, len(entries(cache))) == ([expected(0)], ["miss"], 1)


def test_an_error_in_reading_a_manifest_is_a_miss_that_costs_nothing(start, amd, model, monkeypatch):
    def read_bytes(path, real=Path.read_bytes):
        if path.name == "manifest.json":
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    start(amd, model)
    with monkeypatch.context() as failing, pytest.raises(NotCached):
        failing.setattr(Path, "read_bytes", read_bytes)
        start(amd, model, only_if_cached=True)
    assert start(amd, model).outcomes == ["hit"]


def test_a_later_releases_entry_stays_through_a_miss_and_an_eviction(start, amd, model, cache):
    start(amd, model)
    (entry,) = entries(cache)
    (entry / "manifest.json").write_text('{"format": 99}')
    theirs = contents(entry)
    assert [start(amd, model, max_bytes=1).outcomes for _ in range(2)] == [["miss"], ["hit"]]
    assert contents(entry) == theirs


@pytest.mark.parametrize("restored", ["*.mxr", "*"], ids=["programs", "programs and manifest"])
def test_an_old_versions_files_restored_over_the_new_entry_are_a_miss(start, amd, open_model, cache, restored):
    start(amd, open_model)
    (old,) = program_entries(cache)
    start(amd, models.dense(open_model, seed=1, batch="N"))
    (new,) = set(program_entries(cache)) - {old}
    for file in old.glob(restored):
        shutil.copy2(file, new)
    seen = start(amd, open_model)
    assert (seen.y, seen.outcomes) == ([expected(1)], ["miss"])


def test_one_shapes_damage_costs_no_other_shape(start, amd, open_model, cache):
    start(amd, open_model, batches=[2])
    healthy = programs(cache)
    start(amd, open_model)
    flip_a_weight(*programs(cache).keys() - healthy.keys(), models.weights(0))
    seen = start(amd, open_model, batches=[1, 2])
    assert (seen.y, seen.outcomes) == ([expected(0), expected(0, 2)], ["miss", "hit"]) and seen.said("damaged")
    assert programs(cache).items() > healthy.items() and start(amd, open_model).outcomes == ["hit"]


@pytest.mark.parametrize("resident", [1, 2])
def test_damage_under_a_live_session_does_not_reach_its_answers(start, amd, open_model, cache, resident):
    seen = start(amd, open_model, resident=resident)
    flip_a_weight(*programs(cache), models.weights(0))
    assert [seen.infer(batch) for batch in (1, 2, 1)] == [expected(0), expected(0, 2), expected(0)]


@posix
def test_damage_in_a_read_only_cache_is_compiled_around(start, read_only, amd, open_model, cache):
    start(amd, open_model)
    flip_a_weight(*programs(cache), models.weights(0))
    with read_only(cache):
        seen = start(amd, open_model, batches=[1, 1])
    assert seen.y == [expected(0)] * 2 and len(seen.said("Not cached")) == 1


def test_damage_behind_a_node_on_the_cpu_is_seen(start, amd, cache, tmp_path):
    split, model = amd.with_env(STANDIN_UNSUPPORTED="Scaler"), models.scale(tmp_path / "m.onnx", 2, "N", cpu_node=True)
    start(split, model)
    flip_a_weight(*programs(cache), np.eye(4, dtype="f") * 2)
    assert start(split, model).y == [[[4] * 4]]


def test_a_damaged_copy_of_the_weights_is_not_compiled(start, amd, cache, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=True)
    seen = start(amd, model)
    scramble(model_copies(cache)[0] / "model" / "weights.bin")
    assert [seen.infer(2), seen.infer(1)] == [expected(0, 2), expected(0)]
    later = start(amd, model, batches=[2, 1])
    assert (later.y, later.outcomes) == ([expected(0, 2), expected(0)], ["hit", "hit"])


def test_a_passing_fault_of_the_gpu_costs_no_entry(start, standin, model):
    start(standin, model)
    with pytest.raises(UserError, match="Memory ran out"):
        start(standin.with_env(STANDIN_FAULT="no_memory:device 0"), model)
    assert start(standin, model).outcomes == ["hit"] and standin.events("compile") == 1


@pytest.mark.parametrize("first_run", ["", "1"], ids=["loads at opening", "loads at the first run"])
def test_a_passing_fault_at_loading_costs_no_entry(start, standin, model, first_run):
    plugin = standin.with_env(STANDIN_FIRST_RUN=first_run)
    start(plugin, model)
    with pytest.raises(NotCached):
        start(plugin.with_env(STANDIN_FAULT="no_memory:load"), model, only_if_cached=True)
    assert start(plugin, model, only_if_cached=True).outcomes == ["hit"]


@posix
@pytest.mark.parametrize("external", [False, True])
def test_a_live_session_outlasts_its_cache_folder(start, amd, cache, tmp_path, external):
    seen = start(amd, models.dense(tmp_path / "model.onnx", batch="N", external=external))
    shutil.rmtree(cache)
    assert [seen.infer(batch) for batch in (3, 1, 3, 1)] == [expected(0, 3), expected(0)] * 2
    assert amd.events("compile") == 2


@posix
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("number", range(4))
def test_the_cache_folder_may_be_deleted_during_a_build(start, meddle, amd, open_model, cache, moment, number):
    seen = start(amd, open_model)
    meddle(**{moment: lambda: shutil.rmtree(cache)}, number=number)
    assert [seen.infer(batch) for batch in (2, 1, 2, 3)] == [expected(0, batch) for batch in (2, 1, 2, 3)]


@posix
@pytest.mark.parametrize("seed", range(6))
def test_after_any_series_of_mishaps_an_answer_is_right_or_an_error(start, amd, cache, tmp_path, seed):
    rng, model, version = random.Random(seed), tmp_path / "model.onnx", [0]

    def retrain():
        version[0] = rng.randrange(3)
        models.dense(model, version[0], batch="N", external=seed % 2 == 1)

    def damage_any_file():
        if files := sorted(contents(cache)):
            damage(rng.choice(files), rng)

    def feed_integers():
        with pytest.raises(Exception, match=r"Unexpected input data type|Open a new session"):
            seen.run(x=np.ones((rng.randint(1, 3), 32), np.int64))

    mishaps = [*[damage_any_file] * 3, retrain, feed_integers, lambda: shutil.rmtree(cache, ignore_errors=True)]
    retrain()
    for _ in range(4):
        seen = start(amd, model, resident=rng.randint(1, 2), max_bytes=rng.choice([None, 12_000]))
        opened = version[0]
        assert seen.y == [expected(opened)]
        for _ in range(6):
            rng.choice(mishaps)()
            batch = rng.randint(1, 3)
            try:
                assert seen.infer(batch) == expected(opened, batch)
            except UserError as error:
                assert version[0] != opened and "The model has changed" in str(error)
