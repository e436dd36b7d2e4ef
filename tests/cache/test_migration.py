"""What a release really stored opens with no compile, unless it is wrong."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from caller import program_entries, write_model
from support import models
from support.harness import CPU, RELEASES, app, contents, entries, flip_a_weight, posix, programs, released, scramble
from support.models import expected

from mxr_cache import NotCached, UserError

MODELS = {  # how to make each, and the keywords that it is opened with
    "fixed": (models.dense, {}),
    "pinned, with external data": (lambda path: models.dense(path, batch="N", external=True), {"dims": {"N": 1}}),
    "open": (lambda path: models.dense(path, batch="N"), {"batches": [1, 2, 3]}),
    "open, with external data": (lambda path: models.dense(path, batch="N", external=True), {"batches": [1, 2, 3]}),
    "split": (lambda path: models.scale(path, 2, "N", cpu_node=True), {"batches": [1, 2, 3]}),
}
FIXED, OPEN = list(MODELS)[:2], list(MODELS)[2:4]
WRITTEN = {}  # by release and back end: a folder with each model and its cache


@pytest.fixture(params=RELEASES)
def commit(request):
    return request.param


@pytest.fixture
def old(commit, tmp_path, tmp_path_factory):
    """Copies a model, and the cache that the release made for it, into the test's folder. Returns the model."""

    def write(backend):
        folder, changes = tmp_path_factory.mktemp("released"), []
        for name in MODELS if backend.name == "amd" else FIXED:
            make, keywords = MODELS[name]
            model = make(folder / name / "model.onnx")
            changes.append({"model": str(model), "cache_dir": str(folder / name / "cache")} | keywords)
        writer = released(backend, commit).with_env(STANDIN_UNSUPPORTED="Scaler", STANDIN_LOG=folder / "events.log")
        app(writer, "", "", scenario="variants", changes=changes, frozen=True)
        return folder

    def copy(backend, name):
        key = commit, backend.name, "PYTHONPATH" in backend.env
        WRITTEN[key] = WRITTEN.get(key) or write(backend)
        shutil.copytree(WRITTEN[key] / name, tmp_path, dirs_exist_ok=True)
        assert entries(tmp_path / "cache")
        if backend.name == "amd" and (WRITTEN[key] / "events.log").exists():  # so its compiles can be counted
            Path(backend.env["STANDIN_LOG"]).touch()
        return tmp_path / "model.onnx"

    return copy


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.parametrize("only_if_cached", [False, True], ids=["", "only_if_cached"])
def test_fixed_shapes_open_with_no_compile_and_the_old_entry_goes(start, old, backend, cache, name, only_if_cached):
    model = old(backend, name)
    for _ in range(2):
        seen = start(backend, model, only_if_cached=only_if_cached, **MODELS[name][1])
        assert (seen.outcomes, seen.y) == (["hit"], [expected(0)]) and not seen.said("WARNING"), seen.log
        assert len(entries(cache)) == len(program_entries(cache)) == 1
    assert backend.name != "amd" or backend.events("compile") == 0


@pytest.mark.parametrize("name", OPEN)
@pytest.mark.parametrize("only_if_cached", [False, True], ids=["", "only_if_cached"])
def test_each_stored_shape_opens_with_no_compile(start, old, amd, cache, name, only_if_cached):
    model = old(amd, name)
    for batches in ([2], [3, 1, 2], [1, 2, 3]):
        seen = start(amd, model, batches=batches, only_if_cached=only_if_cached)
        assert (seen.y, seen.outcomes) == ([expected(0, batch) for batch in batches], ["hit"] * len(batches))
    assert amd.events("compile") == 0 and len(program_entries(cache)) == 3


def test_shapes_behind_a_node_on_the_cpu_open_with_no_compile(start, old, amd):
    seen = start(amd.with_env(STANDIN_UNSUPPORTED="Scaler"), old(amd, "split"), batches=[3, 1, 2])
    assert seen.y == [[[4] * 4] * batch for batch in (3, 1, 2)] and amd.events("compile") == 0


def test_a_shape_that_was_not_stored_is_compiled_and_costs_no_other(start, old, amd):
    model = old(amd, "open")
    with pytest.raises(NotCached):
        start(amd, model, batches=[4], only_if_cached=True)
    before = amd.events("compile")
    assert start(amd, model, batches=[4, 1, 2, 3]).y == [expected(0, batch) for batch in (4, 1, 2, 3)]
    assert amd.events("compile") == before + 1


@posix
def test_what_is_left_of_an_old_entry_becomes_as_private_as_its_model(start, old, amd, cache):
    model = old(amd, "open")
    for folder in entries(cache):
        folder.chmod(0o755)
    model.chmod(0o600)
    start(amd, model)
    assert len(entries(cache)) > 1 and not any(folder.stat().st_mode & 0o077 for folder in entries(cache))


@posix
def test_a_read_only_cache_opens_with_no_compile(start, old, read_only, backend, cache):
    name, batches = ("open", [2, 1]) if backend.name == "amd" else ("fixed", [1])
    model, before = old(backend, name), contents(cache)
    with read_only(cache):
        seen = start(backend, model, batches=batches, only_if_cached=True)
    assert (seen.y, seen.outcomes) == ([expected(0, batch) for batch in batches], ["hit"] * len(batches))
    assert contents(cache) == before and (backend.name != "amd" or backend.events("compile") == 0)


@pytest.mark.parametrize("name", ["fixed", "pinned, with external data", "open"])
def test_an_old_entry_serves_no_retrained_model(start, old, amd, name):
    model = old(amd, name)
    models.dense(model, seed=1, batch=1 if name == "fixed" else "N", external="external" in name)
    seen = start(amd, model, dims=MODELS[name][1].get("dims"))
    assert (seen.y, seen.outcomes) == ([expected(1)], ["miss"])


def test_an_old_entry_serves_no_other_setup(start, old, amd):
    assert start(amd.with_env(ORT_MIGRAPHX_FP16_ENABLE="1"), old(amd, "fixed")).outcomes == ["miss"]


def test_a_damaged_old_entry_never_answers(start, old, backend, cache):
    model = old(backend, "fixed")
    scramble(max(cache.glob("mxr-*/*"), key=lambda file: ("manifest" not in file.name, file.stat().st_size)))
    with pytest.raises(NotCached):
        start(backend, model, only_if_cached=True)
    assert start(backend, model).y == [expected(0)] and start(backend, model).outcomes == ["hit"]


@pytest.mark.parametrize("record", ["kept", "lost"])
def test_damaged_programs_for_open_dimensions_never_answer(start, old, amd, cache, record):
    model = old(amd, "open")
    for program in programs(cache):
        flip_a_weight(program, models.weights(0))
    for file in cache.glob("*/manifest.shapes") if record == "lost" else ():
        file.unlink()
    assert start(amd, model, batches=[2, 1]).y == [expected(0, 2), expected(0)]


@pytest.mark.parametrize("name", ["fixed", "open"])
@pytest.mark.parametrize("fault", ["wrong:load", "wrong:run"])
def test_an_intact_old_program_that_answers_wrongly_is_refused(start, old, standin, cache, name, fault):
    model, faulty = old(standin, name), standin.with_env(STANDIN_FAULT=fault)
    stored = set(entries(cache))
    with pytest.raises(NotCached, match="disagrees with the CPU"):
        start(faulty, model, only_if_cached=True)
    with pytest.raises(UserError, match="disagrees with the CPU"):
        start(faulty, model)
    assert entries(cache) and set(program_entries(cache)) <= stored


def test_an_old_program_that_an_updated_migraphx_refuses_is_no_hit_for_only_if_cached(start, old, standin):
    model, updated = old(standin, "fixed"), standin.with_env(STANDIN_MXR_VERSION="2")
    with pytest.raises(NotCached):
        start(updated, model, only_if_cached=True)
    assert start(updated, model).y == start(updated, model, only_if_cached=True).y == [expected(0)]


@posix
def test_a_migration_that_is_killed_at_any_step_loses_nothing(start, old, amd, cache, commit):
    name, batches = ("fixed", [1]) if commit == RELEASES[1] else ("open", [1, 2, 3])
    model = old(amd, name)
    if name == "open":  # so that the old entry is removed after the last shape
        start(amd, model, batches=batches[:-1])
    killed = app(amd, model, cache, scenario="killed_at_each_step", batches=batches[-1:], frozen=True)
    assert killed["status"] == 0 and len(killed["caches"]) > 15
    for left in killed["caches"]:
        assert start(amd, model, left, batches[-1:], only_if_cached=True).y == [expected(0, batches[-1])], left
    assert amd.events("compile") == 0


@pytest.mark.parametrize("name", ["fixed", "open, with external data"])
def test_max_bytes_evicts_old_entries_but_not_the_users_files_in_them(start, old, amd, cache, tmp_path, name):
    old(amd, name)
    entry = entries(cache)[0]
    (entry / "notes.txt").write_text("mine")
    start(amd, models.dense(tmp_path / "other.onnx", seed=1), max_bytes=1)
    assert [path.name for path in entry.rglob("*")] == ["notes.txt"] and len(entries(cache)) == 2


def test_old_entries_of_a_models_earlier_versions_go_in_time(start, commit, model, cache):
    app(released(CPU, commit), model, cache)
    for seed in range(1, 5):
        start(CPU, models.dense(model, seed))
    assert len(entries(cache)) == 3


def test_a_release_and_this_version_can_share_a_folder(start, commit, amd, open_model, cache):
    release = released(amd, commit)
    app(release, open_model, cache, batches=[1, 2])
    assert start(amd, open_model, batches=[2, 3], children=True).y == [expected(0, 2), expected(0, 3)]
    assert amd.events("compile") == 3
    ours = {path: facts for entry in program_entries(cache) for path, facts in contents(entry).items()}
    assert app(release, open_model, cache, batches=[1, 2], frozen=True)["y"] == [expected(0), expected(0, 2)]
    assert contents(cache).items() > ours.items()
    assert start(amd, open_model, batches=[1, 2, 3]).outcomes == ["hit"] * 3


@pytest.mark.windows
def test_what_the_last_release_stored_in_a_child_is_checked_in_one(start, amd, model, cache):
    app(released(amd, RELEASES[-1]), model, cache)
    seen = start(amd, model, children=True, only_if_cached=True)
    assert (seen.y, seen.outcomes, amd.events("compile")) == ([expected(0)], ["hit"], 1)


def test_a_model_that_is_hashed_in_parts_finds_its_old_entry(start, cache, tmp_path):
    model = models.tables(tmp_path / "model.onnx", count=1, rows=9000, filled=True)
    app(released(CPU), model, cache, batches=[])
    assert start(CPU, model, batches=[]).outcomes == ["hit"]


def test_the_back_end_that_passed_for_another_vendors_plugin_keeps_its_program(start, amd, model, cache):
    library = amd.library.with_name(amd.library.name.replace("amdgpu-ep", "migraphx-backend"))
    if not library.exists():
        library.write_bytes(amd.library.read_bytes())
    backend = replace(amd, library=library)
    if app(released(backend, as_other_vendor=True), model, cache)["outcomes"] != ["miss"] or not entries(cache):
        pytest.skip("the released script stored nothing with this library")
    seen = app(backend, model, cache)  # with two of AMD's libraries in this process, other tests would fail
    assert (seen["outcomes"], seen["y"], amd.events("compile")) == (["hit"], [expected(0)], 1)


@pytest.mark.parametrize("gpus", ["1m,0", "0,1m", "0,1"])
def test_a_machine_with_two_adapters_finds_its_old_entry(start, standin, model, cache, gpus):
    machine = standin.with_env(STANDIN_GPUS=gpus, STANDIN_ONNXRUNTIME="1.30.1")
    app(released(machine), model, cache, batches=[])
    assert start(machine, model).outcomes == ["hit"] and machine.events("compile") == 1


@pytest.mark.parametrize(("names", "outcomes"), [(("out", "out"), []), (("a", "b"), ["hit"])])
def test_only_old_programs_that_branches_share_are_given_up(start, amd_2610, cache, tmp_path, names, outcomes):
    model, plugin = models.branches(tmp_path / "m.onnx", *names), amd_2610.with_env(ORT_MIGRAPHX_CPU_CONTROL_FLOW="1")
    app(released(plugin), model, cache)
    seen = start(plugin, model, batches=[])
    answers = [seen.run(x=np.ones((1, 4), np.float32), which=np.array([which]))[0][0] for which in (True, False)]
    assert (answers, seen.outcomes_so_far()) == ([-2, 2], outcomes)


@pytest.mark.parametrize("batch", [2, "N"])
def test_exchanged_outputs_that_the_first_release_stored_unchecked_are_found(start, standin, cache, tmp_path, batch):
    model = models.two_outputs(tmp_path / "model.onnx", (batch, 4))
    faulty = standin.with_env(STANDIN_FAULT="exchange:run")
    app(released(faulty), model, cache, batches=[2])
    with pytest.raises(UserError, match="each other's names"):
        start(faulty, model, batches=[2])


@pytest.mark.parametrize("masked", [True, False])
def test_a_program_that_was_stored_with_the_weaker_proof_of_padding_is_kept_and_proved_again(
    start, standin, cache, masked
):
    """Without a mask, this model's padding changes its answers by a thousandth."""
    nodes = "t = Relu(x) m = ReduceMean<axes=[0]>(t) s = Mul(m, k) y = Add(t, s)"
    model = write_model(
        Path("m.onnx"), f"(float[N, 4] x) => (float[N, 4] y) <float k = {{{0 if masked else 1e-3}}}>", nodes
    )
    app(released(standin, "f159c42"), model, cache, pad={"N": [8]}, batches=[3])
    with nullcontext() if masked else pytest.raises(UserError, match="changes the model's answers"):
        assert start(standin, model, pad={"N": [8]}, batches=[5], only_if_cached=True).y == [[[1] * 4] * 5]
    assert start(standin, model, batches=[8]).outcomes == ["hit"] and standin.events("compile") == 1


def test_an_old_program_with_frozen_sizes_never_answers(start, standin, cache):
    model = write_model(Path("m.onnx"), "(float[4] x) => (int64[1, ?] y)", "t = Abs(x) y = NonZero(t)")
    assert app(released(standin, "f159c42"), model, cache)["y"] == [[[0, 1, 2, 3]]]
    with pytest.raises(UserError, match="what NonZero gives"):
        start(standin, model)
