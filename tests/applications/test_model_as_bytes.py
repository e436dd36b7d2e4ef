"""cached_session() takes a model's bytes."""

import pytest
from applications.helpers import answerer, programs
from support import harness, models

from mxr_cache import UserError


@pytest.mark.parametrize("batch", [1, "N"])
def test_bytes_hit_at_the_next_start_and_other_weights_miss(amd, waiting, tmp_path, batch):
    old, new = (models.dense(tmp_path / "model.onnx", seed, batch).read_bytes() for seed in (0, 1))
    for content in (old, bytearray(old), memoryview(old)):
        assert answerer(waiting(amd, content)) == "gpu"
    assert amd.events("compile") == 1
    assert answerer(waiting(amd, new), seed=1) == answerer(waiting(amd, old, only_if_cached=True)) == "gpu"


def test_the_cpu_provider_caches_bytes(waiting, model, log):
    assert [answerer(waiting(harness.CPU, model.read_bytes())) for _ in range(2)] == ["cpu", "cpu"]
    assert len(log.saying("miss: ")) == len(log.saying("hit: ")) == 1


def test_a_buffer_that_is_reused_does_not_change_the_session(amd, waiting, open_model):
    buffer = bytearray(open_model.read_bytes())
    session = waiting(amd, buffer)
    buffer[:] = models.dense(open_model, seed=1, batch="N").read_bytes()
    assert answerer(session, seed=0) == "gpu"


@harness.posix
def test_only_the_user_can_read_what_came_as_bytes(amd, waiting, model, cache):
    waiting(amd, model.read_bytes())
    (program,) = programs(cache)
    assert program.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda path: b"", "is empty"),
        (lambda path: bytes(models.dense(path)), "not an ONNX file"),
        (lambda path: models.dense(path).read_bytes()[:900], "cut short"),
        (lambda path: b"<!DOCTYPE html>", "HTML page"),
        (lambda path: models.dense(path, external=True).read_bytes(), r"weights\.bin.*Give the model's path"),
    ],
    ids=["empty", "a path", "cut short", "a page", "external data"],
)
def test_bad_bytes_are_refused_with_the_cure(standin, waiting, at_once, tmp_path, content, words):
    for open_session in (waiting, at_once):
        with pytest.raises(UserError, match=words):
            open_session(standin, content(tmp_path / "model.onnx"))
