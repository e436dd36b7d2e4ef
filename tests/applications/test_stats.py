"""The command stats, and each reason that it gives for the CPU."""

import json
from pathlib import Path

import onnxruntime as ort
import pytest
from applications.helpers import (
    InferenceSession,
    answerer,
    command,
    encoder,
    error_of,
    last_answerer,
    ones,
    run_process,
    sentence,
)
from applications.test_builder import builders, tool
from support import harness, models

import mxr_cache
from mxr_cache.building import client
from mxr_cache.session import reasons
from mxr_cache.store import usage


@pytest.fixture
def stats(capsys, cache):
    def run(*flags):
        usage.save_all()
        return command(capsys, "stats", "--cache-dir", cache, *flags)

    return run


@pytest.fixture
def reason(stats):
    def of_the_only_model():
        (row,) = stats("--json").json["models"]
        return row["reason"]

    return of_the_only_model


def test_it_counts_across_starts_and_versions_until_clear(amd, at_once, gate, model, cache, stats, capsys):
    session = at_once(amd, model)
    assert [answerer(session) for _ in range(2)] == ["cpu"] * 2 and gate.reached()
    headline, why, folder, compiling = stats().out.splitlines()
    assert (headline, why) == (f"{model}: 0 runs on the GPU, 2 on the CPU.", f"  {reasons.COMPILING}")
    assert folder.startswith(f"Cache: {cache}, ") and compiling == f"Compiling now: {model}"
    gate.open()
    assert session.wait() and answerer(session) == "gpu" and "1 run on the GPU" in stats().out
    assert reasons.COMPILED in stats().out
    session = at_once(amd, models.dense(model, seed=1))
    assert session.wait() and answerer(session, seed=1) == "gpu"
    assert stats("--json").json["models"] == [dict(model=str(model), gpu_runs=2, cpu_runs=2, reason=None)]
    assert stats().out.endswith("Compiling now: nothing\n")
    command(capsys, "clear", "--model", model, "--cache-dir", cache)
    assert stats("--json").json["models"] == [] and not usage.all_files(cache)


def test_with_no_runs_it_says_what_to_do(stats, monkeypatch):
    assert "Call mxr_cache.enable()" in stats().out and "no AMD plugin is installed" in stats().out
    monkeypatch.setenv("MXR_CACHE_DISABLE", "1")
    assert "MXR_CACHE_DISABLE is set" in stats().out


@pytest.mark.parametrize("content", [b"", b"{}", b"\xff\x00"])
def test_a_damaged_record_is_named_and_stays(standin, waiting, model, cache, stats, content):
    answerer(waiting(standin, model))
    (file,) = usage.record_files(cache)
    file.write_bytes(content)
    assert f"{file} is damaged. Delete" in error_of(stats()) and file.read_bytes() == content


@harness.posix
def test_a_name_is_printed_as_text(standin, waiting, tmp_path, stats):
    answerer(waiting(standin, models.dense(tmp_path / "\x1b[2J\n.onnx")))
    assert r"\x1b[2J\n.onnx: 1 run" in stats().out


def test_models_given_as_bytes_are_told_apart(standin, waiting, model, stats):
    for seed in range(2):
        answerer(waiting(standin, models.dense(model, seed).read_bytes()), seed=seed)
    assert len({row["model"] for row in stats("--json").json["models"]}) == 2


def test_the_pad_that_it_suggests_brings_every_run_to_the_gpu(amd, at_once, tmp_path, reason):
    model, lengths = encoder(tmp_path / "model.onnx"), (5, 9, 14, 40)
    session = at_once(amd, model)
    for length in lengths:
        session.run(None, sentence(length))
    assert reason() == reasons.NEW_SHAPES + ' Try pad={"sequence_length": [16, 64]}'
    session = at_once(amd, model, pad=json.loads(reason().partition("pad=")[2]))
    assert all(session.run(None, sentence(length)) and session.wait() for length in lengths)
    assert {session.run(None, sentence(length)) and last_answerer(session) for length in lengths} == {"gpu"}
    assert reason() == reasons.COMPILED


def test_it_suggests_no_padding_that_has_been_refused(amd, at_once, tmp_path, reason):
    session = at_once(amd, encoder(tmp_path / "model.onnx", masked=False), pad="auto")
    for length in range(5, 12):
        assert session.run(None, sentence(length)) and session.wait()
    assert "Padding sequence_length would change" in reason() and "pad=" not in reason()


def test_more_shapes_than_stay_loaded(amd, at_once, open_model, reason):
    session = at_once(amd, open_model, resident=1)
    for batch in (1, 1, 1, 1, 1, 1, 2, 2, 2):
        assert answerer(session, batch) and session.wait()
    assert reason().startswith(reasons.CROWDED) and '"N": [1, 2]' in reason()


def test_a_shape_that_is_not_stored(amd, at_once, waiting, open_model, reason):
    answerer(waiting(amd, open_model))
    session = at_once(amd, open_model, only_if_cached=True)
    assert all(answerer(session, 2) == "cpu" and session.wait() for _ in range(3))
    assert reason() == reasons.NOT_STORED


def test_a_hidden_binding(amd, at_once, open_model, reason):
    session = at_once(amd, open_model)
    binding = ort.IOBinding(session)
    binding.bind_cpu_input("x", ones()["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert reason() == reasons.HIDDEN_BINDING


def test_the_cpu_by_choice(at_once, model, reason):
    session = at_once(harness.CPU, model)
    assert session.wait() and answerer(session) == "cpu" and reason() == reasons.CPU_CHOSEN


def test_a_model_of_which_the_provider_takes_nothing(standin, waiting, model, reason):
    answerer(waiting(standin.with_env(STANDIN_UNSUPPORTED="MatMul,Relu"), model))
    assert reason() == reasons.NO_NODE


def test_a_full_queue(amd, at_once, gate, tmp_path, stats, monkeypatch):
    monkeypatch.setattr(client, "MOST_WAITING", 1)
    first, second = (at_once(amd, models.dense(tmp_path / f"{seed}.onnx", seed)) for seed in range(2))
    assert answerer(second, seed=1) == "cpu" and reasons.QUEUE_FULL in stats().out and second.wait(0)
    gate.open()
    assert first.wait() and answerer(second, seed=1) == "cpu" and second.wait() and answerer(second, seed=1) == "gpu"


def library(model, cache, keywords, batch=1):
    mxr_cache.enable(cache, **keywords)
    session = InferenceSession(model)
    assert getattr(session, "wait", lambda: True)() and answerer(session, batch) == "cpu"


def test_another_size_than_the_pinned_one(amd, open_model, cache, reason):
    run_process(amd, library, open_model, cache, amd.keywords | {"dims": {"N": 1}}, batch=2)
    assert reason() == reasons.NOT_PINNED_SIZE


def library_with_older_options(model, cache, keywords):
    settings = ort.SessionOptions()
    mxr_cache.enable(cache, **keywords)
    answerer(InferenceSession(model, settings))


def test_a_session_that_was_left_alone(standin, model, cache, reason):
    run_process(standin, library_with_older_options, model, cache, standin.keywords)
    assert reason().startswith(reasons.LEFT_ALONE.partition("{}")[0]) and "SessionOptions" in reason()


@pytest.mark.parametrize(
    ("fault", "keywords", "words"),
    [("crash:compile", {}, "cannot be compiled"), ("", {"device": 7}, "`device` counts from 0")],
)
def test_a_compile_that_fails_after_the_application_has_ended(standin, model, cache, reason, fault, keywords, words):
    run_process(standin.with_env(STANDIN_FAULT=fault), tool, model, cache, standin.keywords | keywords)
    assert harness.wait_for(lambda: reason() != reasons.COMPILING)
    assert reason().startswith(reasons.FAILED.partition("{}")[0]) and words in reason()


def test_a_refused_pad(standin, at_once, tmp_path, cache, reason, capsys):
    session = at_once(standin, encoder(tmp_path / "model.onnx", masked=False), pad={"sequence_length": [16]})
    assert session.run(None, sentence(5)) and session.wait() and "changes the model's answers" in reason()
    assert "(padding refused)" in command(capsys, "list", "--cache-dir", cache).out


@harness.posix
def test_a_compile_that_was_cut_off(standin, gate, model, cache, stats, reason):
    run_process(standin, tool, model, cache, standin.keywords)
    assert gate.reached() and reason() == reasons.COMPILING
    builders()[0].kill()
    assert harness.wait_for(lambda: "now: nothing" in stats().out) and reason() == reasons.UNFINISHED


def test_a_draft_is_no_record(standin, waiting, model, cache, stats):
    answerer(waiting(standin, model))
    usage.record_files(cache)[0].with_suffix(".01234567.new").touch()
    assert "1 run on the GPU" in stats().out


def test_every_reason_has_a_test_here():
    source = Path(__file__).read_text("utf-8")
    assert [name for name in vars(reasons) if name.isupper() and f"reasons.{name}" not in source] == []
