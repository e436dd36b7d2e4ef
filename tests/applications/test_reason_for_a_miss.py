"""A miss is logged with what differs from the nearest entry."""

import pytest
from applications.helpers import answerer
from support import models

from mxr_cache import NotCached


@pytest.fixture
def reason(standin, waiting, log):
    def miss(model, backend=standin, batch=1, seed=0, **keywords):
        log.records.clear()
        answerer(waiting(backend, model, **keywords), batch, seed)
        (line,) = log.saying("miss: ")
        return line.removeprefix("miss: ").partition("; compiling")[0]

    return miss


def test_another_models_entry_is_not_near(reason, model, open_model):
    assert reason(model) == reason(open_model) == "no entry for this model yet"


@pytest.mark.parametrize(("external", "words"), [(False, "the model's weights or graph"), (True, "external data")])
def test_the_weights(reason, tmp_path, external, words):
    reason(models.dense(tmp_path / "model.onnx", external=external))
    changed = reason(models.dense(tmp_path / "model.onnx", seed=1, external=external), seed=1)
    assert changed.endswith(words) and "," not in changed


def test_an_option_and_a_variable_by_name(reason, standin, model):
    reason(model)
    tuned = {"exhaustive_tune": "1"}
    assert reason(model, options=tuned) == "changed: the options (exhaustive_tune)"
    half = standin.with_env(ORT_MIGRAPHX_FP16_ENABLE=1)
    assert reason(model, half, options=tuned) == "changed: the variables (ORT_MIGRAPHX_FP16_ENABLE)"


def test_the_plugin(reason, standin, model):
    reason(model)
    standin.library.write_text("AMD stand-in, updated")
    assert reason(model).startswith(f"changed: the plugin ({standin.library.name})")


def test_the_nearest_entry_is_not_the_newest(reason, open_model):
    reason(open_model)
    reason(open_model, batch=2, optimization="basic", options={"exhaustive_tune": "1"})
    assert reason(open_model, batch=3) == "changed: the input shapes"


def test_not_cached_gives_the_reason_too(standin, waiting, model):
    waiting(standin, model)
    with pytest.raises(NotCached, match=r"the optimization level \(it was all\)"):
        waiting(standin, model, optimization="basic", only_if_cached=True)


@pytest.mark.parametrize("batch", [1, "N"])
def test_an_unreadable_entry_is_not_taken_for_a_missing_one(standin, waiting, tmp_path, cache, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    answerer(waiting(standin, model))
    for manifest in cache.glob("mxr-*/manifest.json"):
        manifest.write_text('{"format": 99}')
    with pytest.raises(NotCached, match="is unreadable: a later release has stored it"):
        waiting(standin, model, only_if_cached=True)
