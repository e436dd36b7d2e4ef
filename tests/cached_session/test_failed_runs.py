"""A session that failed is never used again, and whatever happens to the files, no answer is wrong."""

import random
import shutil

import numpy as np
import onnx
import pytest
from support import models
from support.harness import RELEASES, app, contents, entries, posix, programs, released, said, scramble, wait_for
from support.models import FLOAT, expected, node, tensor
from support.remote import Raised, Remote


@pytest.fixture
def model(tmp_path):
    return models.conv(tmp_path / "model.onnx")


@posix
def test_the_cache_is_deleted_during_a_compile(standin, model, cache):
    app(standin, model, cache)
    with Remote(standin.with_env(STANDIN_FAULT="slow:compile", STANDIN_COMPILE_SECONDS=1), model, cache) as user:
        assert user.run(1) == "right"
        user.send(feed := user.feed(2))
        assert wait_for(lambda: standin.events("compile") == 2)
        shutil.rmtree(cache)
        assert [user.judge(feed, user.receive()), *user.runs([1, 2, 3])] == ["right"] * 4
    assert said(user.seen, "Not cached") and not cache.exists()


@pytest.mark.parametrize("resident", [1, 4])
@pytest.mark.sampled
def test_every_save_fails(standin, model, cache, resident):
    app(standin, model, cache)
    before = programs(cache)
    with Remote(standin.with_env(STANDIN_FAULT="raise:save"), model, cache, resident=resident) as user:
        assert user.runs([1, 2, 1]) == ["right"] * 3
    assert programs(cache) == before and said(user.seen, "compiles in this process")


@pytest.mark.quick
def test_inputs_that_do_not_fit_each_other_cost_no_stored_shape(amd, cache, tmp_path):
    inputs = [tensor("a", FLOAT, ["N", 4]), tensor("b", FLOAT, ["M", 4])]
    nodes = [node("Add", ["a", "b"], ["t"]), node("Tanh", ["t"], ["y"])]
    with Remote(amd, models.save(tmp_path / "m.onnx", nodes, inputs, [tensor("y", FLOAT, None)]), cache) as user:
        assert user.runs([2, 3]) == ["right"] * 2 and isinstance(user.run(2, 3), Raised)
        stored, compiles = programs(cache), amd.events("compile")
        assert user.runs([2, 3]) == ["right"] * 2
    assert len(stored) == 2 and programs(cache) == stored and amd.events("compile") == compiles


def test_a_bad_feed_raises_what_onnxruntime_does_and_its_session_goes(amd, model, cache):
    with Remote(amd, model, cache) as user:
        assert user.run_on({}).kind == "ValueError" and user.run(1) == "right"
        for batch in (1, 2):  # on the loaded session, and in a child
            assert user.run_on({"x": np.ones((batch, 8, 8, 8), np.int64)}).kind == "InvalidArgument"
        loads = amd.events("load")
        assert user.run(1) == "right" and amd.events("load") == loads + 1


@posix
@pytest.mark.parametrize("external", [False, True])
def test_the_cache_fails_and_the_model_is_retrained(amd, cache, tmp_path, external):
    model = models.conv(tmp_path / "model.onnx", external=external)
    with Remote(amd, model, cache) as user:
        assert user.run(1) == "right"
        shutil.rmtree(cache)
        models.conv(model, seed=1, external=external)
        error = user.run(2)
        assert error.kind == "UserError" and "Start again" in error.text
        assert user.run(1) != "wrong"


def test_damage_to_the_entrys_copy_of_the_weights(amd, cache, tmp_path):
    model = models.conv(tmp_path / "model.onnx", external=True)
    with Remote(amd, model, cache) as user:
        assert user.run(1) == "right"
        scramble(next(cache.glob("*/source/weights.bin")))
        assert user.runs([2, 1]) == ["right"] * 2
    with Remote(amd, model, cache) as user:
        assert user.runs([2, 1]) == ["right"] * 2
    assert user.seen["outcomes"] == ["hit"]


@pytest.mark.parametrize("writer", ["today", *RELEASES])
@pytest.mark.sampled
def test_a_lost_record_vouches_for_no_program(amd, model, cache, writer):
    app(amd if writer == "today" else released(amd, writer), model, cache)
    assert app(amd, model, cache)["outcomes"][0] == "hit"
    scramble(next(iter(programs(cache))))
    for name in ("manifest.shapes", "manifest.lock"):  # Windows leaves no lock file
        (entries(cache)[0] / name).unlink(missing_ok=True)
    with Remote(amd, model, cache) as user:
        assert user.run(1) == "right"


def test_run_async_answers_each_request_on_a_few_threads(amd, cache, tmp_path):
    seen = app(amd, models.dense(tmp_path / "m.onnx", batch="N"), cache, scenario="asynchronous")
    assert seen["y"] == [(np.array(expected(0)) * number).tolist() for number in range(20)] and seen["threads"] <= 4


@pytest.mark.parametrize("writer", ["today", RELEASES[1]])
@pytest.mark.sampled
def test_a_stale_value_info_behind_a_node_on_the_cpu(amd, cache, tmp_path, writer):
    split, model = amd.with_env(STANDIN_UNSUPPORTED="Scaler"), models.scale(tmp_path / "m.onnx", 2, "N", cpu_node=True)
    proto = onnx.load(model)
    proto.graph.value_info[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(proto, model)
    app(split if writer == "today" else released(split, writer), model, cache)
    for _ in range(2):
        seen = app(split, model, cache, scenario="shared", way="run", width=4)
        assert seen["y"] == [[[[4] * 4] * batch] * 10 for batch in range(1, 5)]
    assert seen["outcomes"] == ["hit"] and amd.events("compile") == 4


@posix
@pytest.mark.parametrize(("during", "status"), [(True, 3), (False, 0)])
def test_a_fork_during_a_run_raises_and_one_after_it_runs(standin, model, cache, during, status):
    gated = standin.with_env(STANDIN_FAULT="gate:compile")
    assert app(gated, model, cache, scenario="forked_in_run", during=during)["status"] == status


@posix
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled
def test_seeded_runs_failures_deletions_and_restarts(amd, cache, tmp_path, seed):
    """Every answer is right or an error, and a new start is always right."""
    rng, external, model = random.Random(seed), seed % 2 == 1, tmp_path / "model.onnx"

    def any_file():
        return rng.choice(sorted(contents(cache)) or [tmp_path / "none"])

    def flip():
        if (file := any_file()).exists() and file.stat().st_size > 128:
            scramble(file)

    harms = [
        flip,
        flip,
        lambda: any_file().unlink(missing_ok=True),
        lambda: shutil.rmtree(cache, ignore_errors=True),
        lambda: models.conv(model, rng.randrange(3), external=external),
        lambda: user.run_on({"x": np.ones((rng.randint(1, 3), 8, 8, 8), np.int64)}),
    ]
    models.conv(model, external=external)
    for _ in range(3):
        with Remote(amd, model, cache, resident=rng.randint(1, 2), max_bytes=rng.choice([None, 12_000])) as user:
            assert user.run(rng.randint(1, 3)) == "right"
            for _ in range(4):
                rng.choice(harms)()
                outcome = user.run(rng.randint(1, 3))
                assert outcome == "right" or outcome.kind == "UserError", outcome


def test_a_session_outlives_its_models_file_and_a_bad_feed(amd, model, cache):
    with Remote(amd, model, cache) as user:
        assert user.run(1) == "right"
        model.unlink()
        assert user.run_on({"x": np.ones((1, 8, 8, 8), np.int64)}).kind == "InvalidArgument"
        assert user.runs([1, 2]) == ["right"] * 2
    assert not said(user.seen, "WARNING")
