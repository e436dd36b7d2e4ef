"""cached_session() under damage, kills and races. None of them may lead to a wrong answer."""

import pytest
from support import models
from support.harness import CPU, answer, app, contents, entries, finish, lingering, said, start_app
from support.models import expected


@pytest.mark.parametrize("rounds", [3, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.thorough])])
@pytest.mark.windows
@pytest.mark.slow
def test_seeded_damage(backend, model, cache, rounds):
    seen = app(backend, model, cache, scenario="damage", rounds=rounds, frozen=rounds > 3)
    assert seen["y"] == [expected(0)] * (rounds + 1)
    assert seen["outcomes"] == ["miss"] * (rounds + 1)
    assert all("is damaged" in line for line in said(seen, "INFO")[1:]), seen["log"]
    assert len(entries(cache)) == 1


@pytest.mark.version
@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: b""], ids=["zeroed", "emptied"])
def test_the_cpus_weights_which_are_checked_during_the_load(model, cache, damage):
    app(CPU, model, cache)
    weights = entries(cache)[0] / "optimized.data"
    weights.write_bytes(damage(weights.read_bytes()))
    seen = app(CPU, model, cache)
    assert (seen["y"], seen["outcomes"]) == ([expected(0)], ["miss"]) and "is damaged" in seen["log"][0]


def test_a_program_that_the_manifest_does_not_list_is_never_loaded(amd, model, cache):
    app(amd, model, cache)
    (entries(cache)[0] / "unknown.mxr").write_text("?")
    assert "unknown.mxr fails its checksum" in app(amd, model, cache)["log"][0]


@pytest.mark.sampled
def test_an_entry_of_an_unknown_format_is_rebuilt(backend, model, cache):
    app(backend, model, cache)
    (entries(cache)[0] / "manifest").write_text('{"format": 99}')
    seen = app(backend, model, cache)
    assert (seen["y"], seen["outcomes"], len(entries(cache))) == ([expected(0)], ["miss"], 1)


def test_a_provider_that_will_not_load_its_own_program_is_no_hit(standin, model, cache):
    app(standin, model, cache)
    seen = app(standin.with_env(STANDIN_FAULT="error:load"), model, cache)
    assert seen["y"] == [expected(0)] and "hit" not in seen["outcomes"]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_kill_before_each_file_operation(backend, model, tmp_path):
    for nth in range(1, 200):
        cache = tmp_path / f"cache{nth}"
        died = finish(start_app(backend, model, cache, scenario="killed", nth=nth, frozen=True)).code == 9
        seen = app(backend, model, cache, scenario="variants", changes=[{}, {}], frozen=True)
        assert seen["y"] == [expected(0)] * 2 and seen["outcomes"][1] == "hit" and len(entries(cache)) == 1
        if not died:
            break
    assert 8 < nth < 199


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.windows
@pytest.mark.sampled
@pytest.mark.slow
def test_a_kill_half_way_through_the_providers_write(standin, cache, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    assert finish(start_app(standin.with_env(STANDIN_FAULT="kill_application:save"), model, cache)).code != 0
    assert list(cache.glob("*/*.mxr"))
    assert app(standin, model, cache)["y"] == [expected(0)] and len(entries(cache)) == 1


@pytest.mark.windows
@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.thorough
def test_eight_cold_starts_at_once_build_once(backend, model, cache):
    seen = [answer(process) for process in [start_app(backend, model, cache) for _ in range(8)]]
    assert [one["y"] for one in seen] == [[expected(0)]] * 8
    assert sorted(outcome for one in seen for outcome in one["outcomes"]) == ["hit"] * 7 + ["miss"]


@pytest.mark.thorough
def test_eight_cold_starts_wait_for_one_slow_compile(standin, model, cache):
    slow = standin.with_env(STANDIN_FAULT="slow:compile")
    assert all(answer(p)["y"] == [expected(0)] for p in [start_app(slow, model, cache) for _ in range(8)])
    assert standin.events("compile") == 1


@pytest.mark.windows
@pytest.mark.sampled
@pytest.mark.thorough
def test_an_entry_in_use_is_neither_rewritten_nor_pruned(backend, model, cache, tmp_path):
    user = lingering(backend, model, cache)
    (entry,) = entries(cache)
    before = contents(entry)
    versions = [str(models.dense(tmp_path / f"{seed}.onnx", seed)) for seed in range(1, 6)]
    app(backend, model, cache, scenario="versions", versions=versions[:4])
    assert contents(entry) == before
    assert answer(user)["y"] == [expected(0)] * 2
    app(backend, model, cache, scenario="versions", versions=versions[4:])
    assert not entry.exists()


def test_retraining_under_a_running_session_does_not_poison_its_entry(amd, cache, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=True)
    user = lingering(amd, model, cache)
    models.dense(model, seed=1, batch="N", external=True)
    assert answer(user)["y"] == [expected(0), expected(0, 3)]
    models.dense(model, seed=0, batch="N", external=True)
    assert app(amd, model, cache, batches=[3])["y"] == [expected(0, 3)]


@pytest.mark.sampled
def test_a_model_replaced_during_its_compile_is_not_stored_under_the_old_key(backend, model, cache, tmp_path):
    seen = app(backend, model, cache, scenario="swapped", newer=str(models.dense(tmp_path / "newer.onnx", seed=1)))
    assert seen["y"] == [expected(1)] and "changed while" in seen["log"][-1]
    assert app(backend, models.dense(model), cache)["y"] == [expected(0)]


def test_a_model_replaced_during_a_hit_does_not_poison_an_open_entry(amd, cache, tmp_path):
    model, newer = (models.dense(tmp_path / f"{seed}.onnx", seed, batch="N") for seed in (0, 1))
    app(amd, model, cache)
    assert app(amd, model, cache, scenario="swapped", newer=str(newer), batches=[2])["y"] == [expected(1, 2)]
    assert app(amd, models.dense(model, batch="N"), cache, batches=[2])["y"] == [expected(0, 2)]


@pytest.mark.sampled
def test_an_entry_that_is_published_while_we_look_is_checked_like_any_other(backend, cache, tmp_path):
    theirs, ours = (models.dense(tmp_path / str(seed) / "model.onnx", seed, external=True) for seed in (0, 1))
    app(backend, theirs, cache)
    assert app(backend, ours, cache, scenario="published")["y"] == [expected(1)]


def test_a_passing_fault_of_the_gpu_costs_no_entry(standin, model, cache):
    app(standin, model, cache)
    assert (
        "even with no cache"
        in finish(start_app(standin.with_env(STANDIN_FAULT="no_memory:device 0"), model, cache)).err
    )
    assert app(standin, model, cache)["outcomes"] == ["hit"]


def test_a_variable_that_only_native_code_sees_cannot_defeat_the_key(amd, model, cache, tmp_path):
    versions = [str(models.dense(tmp_path / f"{seed}.onnx", seed)) for seed in (0, 1)]
    assert app(amd, model, cache, scenario="putenv", versions=versions)["y"] == [expected(0), expected(1)]
