"""A session with open dimensions: each input shape's program is checked, locked and announced."""

import shutil
from pathlib import Path

import pytest
from support import models
from support.harness import (
    answer,
    app,
    contents,
    entries,
    finish,
    flip_a_weight,
    lingering,
    make_read_only,
    obey_permissions,
    posix,
    programs,
    said,
    start_app,
)
from support.models import expected
from support.plain import binding_works

from mxr_cache.cache.entries import RECORD


@pytest.fixture
def model(tmp_path):
    return models.dense(tmp_path / "model.onnx", batch="N")


@pytest.mark.windows
@pytest.mark.thorough
@pytest.mark.slow
def test_w5_a_flipped_program_is_compiled_again_and_the_others_stay(amd, model, cache):
    app(amd, model, cache, batches=[2])
    healthy = programs(cache)
    app(amd, model, cache)
    (victim,) = programs(cache).keys() - healthy.keys()
    flip_a_weight(victim, models.weights(0))
    seen = app(amd, model, cache, batches=[1, 2])
    assert seen["y"] == [expected(0), expected(0, 2)] and said(seen, "damaged")
    assert programs(cache).items() > healthy.items() and app(amd, model, cache)["outcomes"] == ["hit"]


def test_w5_under_a_running_session(amd, model, cache):
    user = lingering(amd, model, cache, then=[2, 1])
    flip_a_weight(next(iter(programs(cache))), models.weights(0))
    assert answer(user)["y"] == [expected(0), expected(0, 2), expected(0)]


@posix
def test_w5_in_a_read_only_install(amd, model, cache):
    app(amd, model, cache)
    flip_a_weight(next(iter(programs(cache))), models.weights(0))
    seen = app(amd, model, cache, make_read_only(cache), batches=[1, 1])
    assert seen["y"] == [expected(0)] * 2 and len(said(seen, "Not cached")) == 1


def test_w5_where_cpu_nodes_hide_which_program_a_shape_loads(amd, cache, tmp_path):
    split, model = amd.with_env(STANDIN_UNSUPPORTED="Scaler"), models.scale(tmp_path / "m.onnx", 2, "N", cpu_node=True)
    app(split, model, cache)
    flip_a_weight(next(iter(programs(cache))), models.np.eye(4, dtype="f") * 2)
    assert app(split, model, cache)["y"] == [[[4] * 4]]


@pytest.mark.thorough
def test_w5_l1_where_the_data_decides_a_partitions_shape(amd, cache, tmp_path):
    split, counts = amd.with_env(STANDIN_UNSUPPORTED="Compress"), [1, 2, 3, 4]
    model, right = models.compressed(tmp_path / "m.onnx"), [expected(0, count) for count in counts]
    assert app(split, model, cache, scenario="masks", counts=counts)["y"] == right and len(programs(cache)) == 4
    for program in programs(cache):
        flip_a_weight(program, models.weights(0))
    assert app(split, model, cache, scenario="masks", counts=counts)["y"] == right
    assert app(split, model, model, scenario="masks", counts=counts * 5)["y"] == right * 5  # uncached


@pytest.mark.thorough
def test_an_old_version_that_still_runs_removes_nothing_of_the_new_one(amd, model, cache):
    user = lingering(amd, model, cache)
    changes = [{"dims": {"N": size}} for size in range(1, 6)]
    app(amd, models.dense(model, seed=1, batch="N"), cache, scenario="variants", changes=changes)
    assert answer(user)["y"][1] == expected(0, 3) and len(entries(cache)) == 6


def test_a_damaged_record_vouches_for_no_program(amd, model, cache):
    app(amd, model, cache)
    flip_a_weight(next(iter(programs(cache))), models.weights(0))
    (entries(cache)[0] / RECORD).write_text("[")
    assert app(amd, model, cache)["y"] == [expected(0)]


def test_a_program_that_a_killed_process_never_recorded_is_not_trusted(standin, model, cache):
    assert finish(start_app(standin.with_env(STANDIN_FAULT="kill_application:run"), model, cache)).code
    flip_a_weight(next(iter(programs(cache))), models.weights(0))
    assert app(standin, model, cache)["y"] == [expected(0)]


@pytest.mark.version
@pytest.mark.parametrize("way", ["run", "ort_values", "bind_cpu", "bind_value", "bind_pointer", "own_binding", "async"])
@pytest.mark.sampled
def test_l1_four_threads_share_a_session(amd, model, cache, way):
    if "bind" in way and not binding_works(amd, model):
        pytest.skip("this release's I/O binding is broken even with no cache")
    seen = app(amd, model, cache, scenario="shared", way=way)
    assert seen["y"] == [[expected(0, batch)] * 10 for batch in range(1, 5)]
    assert len(programs(cache)) == 4 and len(said(seen, "compiling for")) == (0 if way == "own_binding" else 4)
    assert amd.events("compile") == 4


def test_l1_on_an_uncached_session_too(amd, model, cache):
    seen = app(amd, model, cache, scenario="shared", way="run", options={"disable_caching": "1"})
    assert seen["y"] == [[expected(0, batch)] * 10 for batch in range(1, 5)]


@posix
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.sampled
def test_l2_the_cache_is_deleted_under_a_session(amd, cache, tmp_path, external):
    user = lingering(amd, models.dense(tmp_path / "model.onnx", batch="N", external=external), cache, then=[3, 1, 3, 1])
    shutil.rmtree(cache)
    assert answer(user)["y"] == [expected(0), *[expected(0, 3), expected(0)] * 2]
    assert amd.events("compile") == 2


def test_a_save_that_fails_leaves_the_session_right(standin, model, cache):
    app(standin, model, cache)
    seen = app(standin.with_env(STANDIN_FAULT="no_space:save"), model, cache, batches=[1, 2, 1])
    assert seen["y"] == [expected(0), expected(0, 2), expected(0)] and said(seen, "Not cached")


@pytest.mark.windows
@pytest.mark.slow
@pytest.mark.thorough
def test_c2_four_processes_compile_a_new_shape_once(amd, model, cache):
    slow = amd.with_env(STANDIN_FAULT="slow:compile", STANDIN_COMPILE_SECONDS="1")
    app(amd, model, cache)
    users = [lingering(slow, model, cache) for _ in range(4)]
    for user in users:
        user.stdin.write(b"\n")
        user.stdin.flush()
    seen = [answer(user) for user in users]
    assert all(one["y"][1] == expected(0, 3) for one in seen) and amd.events("compile") == 2
    assert sum(len(said(one, "compiling for")) for one in seen) == 1


def test_c3_the_log_speaks_before_the_compile(amd, model, cache):
    app(amd, model, cache, batches=[])
    assert "hit" not in app(amd, model, cache, batches=[5])["outcomes"] and amd.events("compile") == 1
    events = Path(amd.env["STANDIN_LOG"]).read_text().splitlines()
    before = [line for line in events[: events.index("compile")] if line.startswith("said")]
    assert before[-1].startswith("said miss: compiling for the inputs x [5, 32]")


@posix
def test_c4_another_users_entry_in_a_folder_that_all_may_write(amd, model, cache):
    app(amd, model, cache)
    (theirs,) = entries(cache)
    make_read_only(theirs)
    before = contents(theirs)
    for _ in range(2):
        seen = app(amd, model, cache, {"preexec_fn": obey_permissions}, batches=[1, 2])
        assert seen["y"] == [expected(0), expected(0, 2)]
    assert contents(theirs) == before and len(entries(cache)) == 2 and amd.events("compile") == 2


@pytest.mark.parametrize("switch", ["option", "variable"])
@pytest.mark.sampled
def test_w6_branches_that_name_their_outputs_alike(amd_2610, cache, tmp_path, switch):
    options = {"cpu_control_flow": "1"} if switch == "option" else {}
    backend = amd_2610 if options else amd_2610.with_env(ORT_MIGRAPHX_CPU_CONTROL_FLOW="1")
    twins, apart = models.branches(tmp_path / "t.onnx", "out", "out"), models.branches(tmp_path / "a.onnx", "a", "b")
    seen = app(backend, twins, cache, scenario="each_branch", options=options)
    assert seen["y"] == [-2, 2] and said(seen, "share one .mxr")
    seen = [app(backend, apart, cache, scenario="each_branch", options=options) for _ in range(2)][-1]
    assert (seen["y"], seen["outcomes"], seen["imported"]) == ([-2, 2], ["hit"], False)


def test_the_built_in_provider_never_returns_another_shapes_outputs(built_in, model, cache):
    for batches in ([5, 7, 9, 6], [6, 5]):
        seen = app(built_in, model, cache, batches=batches)
        assert seen["y"] == [expected(0, batch) for batch in batches] and said(seen, "Pin them all with `dims`")
    assert [app(built_in, model, cache, dims={"N": 2})["outcomes"] for _ in range(2)] == [["miss"], ["hit"]]


@pytest.mark.thorough
def test_shapes_that_pile_up_get_one_warning(amd, model, cache):
    assert not said(app(amd, model, cache, batches=list(range(1, 9))), "pad the inputs")
    assert len(said(app(amd, model, cache, batches=[9, 10, 11]), "pad the inputs")) == 1


def test_a_start_with_50_shapes_reads_only_those_that_it_runs(amd, model, cache):
    app(amd, model, cache, frozen=True, batches=list(range(1, 51)))
    seen = app(amd, model, cache, scenario="audited", batches=[7, 30, 7])
    assert len(seen["read"]) == 2 and seen["outcomes"] == ["hit"] and seen["is_session"] and not seen["imported"][1:]


@pytest.mark.thorough
def test_only_if_cached(amd, model, cache):
    def tries(*batches):
        return app(amd, model, cache, scenario="tries", only_if_cached=True, batches=batches)["y"]

    assert tries(1) == "NotCached"
    app(amd, model, cache, batches=[])
    assert tries(1) == "NotCached"
    app(amd, model, cache)
    assert tries(1, 2, 1) == [expected(0), "NotCached", expected(0)]
    flip_a_weight(next(iter(programs(cache))), models.weights(0))
    assert tries(1) == ["NotCached"] and amd.events("compile") == 1
