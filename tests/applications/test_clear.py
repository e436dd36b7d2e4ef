"""The command clear."""

import os
import shutil
from pathlib import Path

import pytest
from applications.helpers import answerer, command, error_of, listed, programs
from support import harness, models

from mxr_cache.store.folder import Store


@pytest.fixture
def clear(capsys, cache):
    return lambda *flags: command(capsys, "clear", "--cache-dir", cache, *flags)


@pytest.fixture
def models_left(capsys, cache):
    return lambda: [entry["model"] for entry in listed(capsys, cache)]


def test_all_removes_every_entry_and_says_how_much_it_freed(standin, waiting, model, open_model, cache, clear):
    answerer(waiting(standin, open_model))
    waiting(harness.CPU, model.read_bytes())
    size = harness.size_of(cache)
    assert clear("--all", "--json").json == {"freed_bytes": size} and harness.size_of(cache) == 0
    assert not harness.entries(cache) and clear("--all") == harness.Result(0, f"Freed 0.0 kB in {cache}\n", "")


def test_a_copy_of_the_model_that_has_lost_its_manifest_goes_too_but_no_file_of_the_users(
    standin, waiting, cache, clear
):
    waiting(standin, models.dense(Path("model.onnx"), batch="N", external=True))
    (copy,) = harness.entries(cache)
    (copy / "manifest.json").unlink()
    (copy / "model" / "notes.txt").write_text("mine")
    assert clear("--all").code == 0 and list(harness.contents(cache)) == [copy / "model" / "notes.txt"]


def test_model_removes_every_version_shape_and_setup_of_that_model(standin, waiting, model, open_model, cache, clear):
    waiting(standin, model)
    others = harness.contents(cache)
    answerer(waiting(standin, open_model), 2)
    answerer(waiting(standin, models.dense(open_model, seed=1, batch="N")), seed=1)
    waiting(harness.CPU, open_model)
    assert clear("--model", open_model.name).code == 0 and harness.contents(cache) == others


def test_a_model_that_was_moved_or_deleted_can_be_cleared(standin, waiting, model, open_model, clear, models_left):
    waiting(standin, model)
    answerer(waiting(standin, open_model))
    os.mkdir("elsewhere")
    open_model.unlink()
    assert clear("--model", shutil.move(model, "elsewhere")).code == 0 and models_left() == [str(open_model)]
    assert clear("--model", open_model).code == 0 and models_left() == []


def test_a_model_with_the_same_graph_and_other_external_data_stays(standin, waiting, tmp_path, clear, models_left):
    first, second = (models.dense(tmp_path / str(seed) / "model.onnx", seed, external=True) for seed in range(2))
    for model in (first, second):
        waiting(standin, model)
    assert clear("--model", first).code == 0 and models_left() == [str(second)]


def test_other_files_stay_and_a_damaged_entry_goes(standin, waiting, model, cache, clear):
    waiting(standin, model)
    waiting(standin, model, optimization="basic")
    sound, damaged = harness.entries(cache)
    (damaged / "manifest.json").write_text("{")
    for name in ["a.mxr", "mxr-mine/manifest.json", ".mxr-work/notes", sound / "notes.txt", damaged / "mine.mxr"]:
        (cache / name).parent.mkdir(exist_ok=True)
        (cache / name).write_text("mine")
    assert clear("--all").code == 0
    assert [content for content, _ in harness.contents(cache).values()] == [b"mine"] * 5


def link_folder(link, target):
    if os.name == "nt":
        import _winapi

        _winapi.CreateJunction(str(target), str(link))
    else:
        link.symlink_to(target)


@pytest.mark.parametrize("linked", ["mxr-*", "mxr-*/model", ".mxr-work"])
def test_no_link_is_followed(standin, waiting, open_model, cache, tmp_path, clear, linked):
    answerer(waiting(standin, open_model))
    (cache / ".mxr-work" / "mxr-tmp-0123456789").mkdir()
    (cache / ".mxr-work" / "mxr-tmp-0123456789" / "left").write_text("by a kill")
    folder = next(cache.glob(linked))
    link_folder(folder, folder.rename(tmp_path / "outside"))
    before = harness.contents(tmp_path / "outside")
    assert clear("--all").code == 0 and before and harness.contents(tmp_path / "outside") == before


@pytest.mark.parametrize("which", [["--all"], ["--model", "open.onnx"]])
def test_entries_of_an_earlier_release_are_listed_and_cleared(standin, open_model, cache, clear, capsys, which):
    harness.app(harness.released(standin, "4752fdf"), open_model, cache, batches=[1, 2])
    (row,) = listed(capsys, cache)
    assert clear(*which, "--json").json == {"freed_bytes": row["bytes"]} and row["bytes"]
    assert not harness.entries(cache)


def test_running_applications_go_on(amd, waiting, model, open_model, clear):
    unused, used, on_cpu = waiting(amd, model), waiting(amd, open_model), waiting(harness.CPU, model)
    answerer(used, 1)
    assert clear("--all").code == (2 if os.name == "nt" else 0)  # Windows keeps a file that the CPU has mapped
    assert [answerer(unused), answerer(used, 1), answerer(used, 2), answerer(on_cpu)] == ["gpu", "gpu", "gpu", "cpu"]
    assert amd.events("compile") == 3


def test_a_compile_that_is_under_way_is_stored(amd, at_once, gate, model, cache, clear):
    session = at_once(amd, model)
    assert gate.reached() and clear("--all").code == 0
    gate.open()
    assert session.wait() and answerer(session) == "gpu" and programs(cache)


def test_an_entry_that_its_builder_has_yet_to_load_stays(standin, waiting, model, clear, log, monkeypatch):
    publish, codes = Store.publish, []
    monkeypatch.setattr(Store, "publish", lambda *given: (publish(*given), codes.append(clear("--all").code))[0])
    assert answerer(waiting(standin, model)) == "gpu"
    assert codes == [0] and standin.events("compile") == 1 and not log.warnings


def test_a_remembered_failure_is_cleared(standin, at_once, model, clear, monkeypatch):
    at_once(standin.with_env(STANDIN_FAULT="raise:compile"), model).wait()
    monkeypatch.delenv("STANDIN_FAULT")
    assert clear("--model", model).code == 0
    session = at_once(standin, model)
    assert session.wait() and answerer(session) == "gpu"


@harness.posix
def test_a_read_only_cache_is_an_error(standin, waiting, model, cache):
    waiting(standin, model)
    words = "-m", "mxr_cache", "clear", "--all", "--cache-dir", cache
    process = harness.spawn(harness.CPU.with_env(PYTHONPATH=harness.ROOT), *words, **harness.make_read_only(cache))
    assert "could not be removed" in error_of(harness.finish(process))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--model --all is required"),
        (["--all", "--model", "model.onnx"], "not allowed with"),
        (["--model", "typo.onnx"], "There is no model"),
        (["--model", ""], "There is no model"),
        (["--al"], "See --help"),
    ],
)
def test_bad_flags_remove_nothing(standin, waiting, model, cache, clear, flags, words):
    waiting(standin, model)
    assert words in error_of(clear(*flags)) and programs(cache)
