"""Where nothing can be stored, what is there loads, and the rest runs with a warning."""

import os
import shutil
import sys

import pytest
from caller import program_entries, temporary_folders
from support import models
from support.harness import CPU, app, contents, entries, posix, programs, said
from support.models import expected

from mxr_cache import UserError


@posix
@pytest.mark.parametrize("warm", [False, True], ids=["empty", "warm"])
def test_a_read_only_cache_keeps_the_provider(start, read_only, backend, model, cache, warm):
    cache.mkdir()
    if warm:
        start(backend, model)
    with read_only(cache):
        seen = start(backend, model)
    assert seen.y == [expected(0)] and len(seen.session.get_providers()) == 1 + (backend != CPU)
    assert [seen.outcomes, seen.said("WARNING")] == [["hit"], []] if warm else seen.said("Not cached: [Errno 13]")


@posix
def test_new_shapes_beside_a_read_only_cache_are_compiled_once_each(start, read_only, amd, open_model, cache, tmp_path):
    start(amd, open_model)
    with read_only(cache):
        seen = start(amd, open_model, batches=[1, 2, 3, 2, 1], resident=1)
    assert seen.y == [expected(0, batch) for batch in (1, 2, 3, 2, 1)] and len(seen.said("Not cached")) == 1
    assert amd.events("compile") == 3
    del seen
    assert not temporary_folders(tmp_path)


@posix
def test_what_is_stored_loads_where_no_folder_at_all_can_be_written(
    start, read_only, amd, open_model, cache, temporary
):
    start(amd, open_model)
    with read_only(cache), read_only(temporary):
        seen = start(amd, open_model, batches=[1, 2])
    assert seen.y == [expected(0), expected(0, 2)] and seen.outcomes[0] == "hit"
    assert seen.said("It compiles in this process") and amd.events("compile") == 2


@posix
def test_another_users_entries_are_used_and_left_alone(start, read_only, amd, open_model, cache):
    start(amd, open_model)
    (theirs,) = program_entries(cache)
    before = contents(theirs)
    with read_only(theirs):
        for _ in range(2):
            assert start(amd, open_model, batches=[1, 2], max_bytes=1).y == [expected(0), expected(0, 2)]
    assert contents(theirs) == before and amd.events("compile") == 2


def test_a_file_in_the_cache_folders_place_stays(start, backend, model, cache):
    cache.write_text("mine")
    seen = start(backend, model)
    assert seen.y == [expected(0)] and seen.said("Not cached") and cache.read_text() == "mine"


@posix
def test_a_disk_that_fills_up_during_the_build_stores_nothing(backend, model, cache):
    import resource

    backend = backend.with_env(STANDIN_LOG=os.devnull)  # the limit holds for that file too
    seen = app(backend, model, cache, {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))})
    assert seen["y"] == [expected(0)] and said(seen, "WARNING Not cached") and not contents(cache)


def test_a_full_disk_is_seen_before_the_compile(start, amd, model, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10, 10, 0))
    seen = start(amd, model)
    assert seen.y == [expected(0)] and seen.said("No space left") and not entries(cache)
    assert amd.events("compile") == 1


@pytest.mark.parametrize("resident", [1, 4])
def test_a_save_that_finds_no_space_leaves_the_session_right(start, standin, open_model, cache, resident, monkeypatch):
    start(standin, open_model)
    monkeypatch.setattr("mxr_cache.building.compiling.can_save_more", lambda *_: False)
    before = programs(cache)
    seen = start(standin.with_env(STANDIN_FAULT="no_space:save"), open_model, batches=[1, 2, 1], resident=resident)
    assert seen.y == [expected(0), expected(0, 2), expected(0)] and seen.said("Not cached")
    assert programs(cache) == before


def test_a_save_that_fails_on_a_sound_disk_is_an_error_for_that_shape_alone(start, standin, open_model, cache):
    start(standin, open_model)
    before, seen = programs(cache), start(standin.with_env(STANDIN_FAULT="raise:save"), open_model)
    with pytest.raises(UserError, match="could not compile, save or run it"):
        seen.infer(2)
    assert seen.infer(1) == expected(0) and programs(cache) == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's path limit")
@pytest.mark.parametrize("room", [10, 90, 130, 150, 170, 200])
def test_near_the_path_limit_it_is_stored_whole_or_not_at_all(start, amd, tmp_path, batch, room):
    cache, length = tmp_path, os.pathconf(tmp_path, "PC_PATH_MAX") - room
    while len(str(cache)) < length:
        cache /= "d" * min(200, length - len(str(cache)))
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    seen = start(amd, model, cache)
    assert seen.y == [expected(0)] and amd.events("compile") == 1
    assert seen.said("path limit") or seen.said("name too long") or start(amd, model, cache).outcomes == ["hit"]
    assert room != 90 or seen.said("path limit")
