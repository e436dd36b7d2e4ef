"""The command warm."""

import itertools

import numpy as np
import pytest
from applications.helpers import (
    answerer,
    assert_same,
    command,
    encoder,
    error_of,
    last_answerer,
    listed,
    ones,
    plain_session,
    programs,
    sentence,
)
from support import harness

from mxr_cache import cached_session


@pytest.fixture
def warm(here, capsys, cache):
    def run(backend, model, *flags, children=False):
        here(backend, children)
        return command(capsys, "warm", "--model", model, "--cache-dir", cache, *backend.flags, *flags)

    return run


def test_each_combination_and_each_file_is_compiled_with_progress_and_then_hits(amd, warm, waiting, tmp_path):
    model = encoder(tmp_path / "model.onnx")
    np.savez("real.npz", **sentence(7, batch=3))
    flags = "--dim", "batch_size=1,2", "--dim", "sequence_length=4", "--dim=sequence_length=4,5", "--inputs", "real.npz"
    result, sizes = warm(amd, model, *flags, "--json"), [[1, 4], [1, 5], [2, 4], [2, 5], [3, 7]]
    assert result.json["entries"] == [{"shapes": dict.fromkeys(sentence(1), size), "compiled": True} for size in sizes]
    progress = [line.partition(", attention")[0] for line in result.err.splitlines() if line.startswith("[")]
    assert progress == [f"[{number}/5] input_ids {size}" for number, size in enumerate(sizes, 1)]
    session = waiting(amd, model, only_if_cached=True)
    for batch, length in sizes:
        session.run(None, sentence(length, batch))
    assert warm(amd, model, *flags, "--dim", "batch_size=3").out.startswith("Compiled 2, and found 5 stored")
    assert amd.events("compile") == 7


def test_a_fixed_shape_needs_no_flag(backend, warm, waiting, model):
    assert [warm(backend, model, "--json").json["entries"][0]["compiled"] for _ in range(2)] == [True, False]
    waiting(backend, model, only_if_cached=True)


def test_files_alone_compile_no_other_shape(standin, warm, open_model, cache, capsys):
    np.savez("five.npz", **ones(5))
    assert warm(standin, open_model, "--inputs", "five.npz").code == 0
    assert [entry["shapes"] for entry in listed(capsys, cache)] == [{"x": [5, 32]}]


def test_the_providers_flags_give_the_entry_of_those_keywords(standin, warm, waiting, model):
    two = standin.with_env(STANDIN_GPUS="0,1", STANDIN_ONNXRUNTIME="1.30.1")
    flags = "--device", "1", "--option", "exhaustive_tune=1", "--optimization", "basic"
    assert warm(two, model, *flags, children=True).code == 0
    session = waiting(two, model, device=1, options={"exhaustive_tune": 1}, optimization="basic", only_if_cached=True)
    assert answerer(session) == "gpu"


def test_an_installer_can_call_it_for_the_default_folder(amd, here, open_model):
    words = "-m", "mxr_cache", "warm", "--model", open_model, "--dim", "N=2", "--json", *amd.flags
    result = harness.finish(harness.spawn(amd, *words, cwd=harness.ROOT))
    entry = {"shapes": {"x": [2, 32]}, "compiled": True}
    assert result.code == 0 and result.json == {"entries": [entry], "provider": "amdgpu", "notes": []}
    assert answerer(cached_session(open_model, wait=False, **here(amd)), 2) == "gpu"


def test_without_a_gpu_it_says_that_it_warmed_for_the_cpu(warm, open_model):
    result = warm(harness.Backend("none"), open_model, "--dim", "N=1,2", "--json")
    assert [entry["compiled"] for entry in result.json["entries"]] == [True, False]
    assert "Running on the CPU" in result.json["notes"][0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dim", "N"], "NAME=SIZE"),
        (["--dim", "N=1,x"], "whole number"),
        (["--dim", "N=1,-1"], "0 or more"),
        (["--dim", "N=1,,2"], "whole number"),
        (["--dim", "batch=1"], "Its symbolic ones: N"),
        (["--dim", "N=1,99999999999"], "Use a smaller --dim"),
        (["--dim", "N=1", "--inputs", "missing.npz"], "cannot be read"),
        (["--inputs", "narrow.npz"], "but the model takes"),
        (["--model", "missing.onnx"], "Check the path"),
        (["--model", "narrow.npz"], "not an ONNX file"),
        (["--cache-dir", "narrow.npz"], "Choose a --cache-dir"),
        (["--option", "disable_caching=1"], "cannot be stored"),
        (["--option", "nonsense=1"], "nonsense"),
        (["--device", "3"], "--device"),
    ],
)
def test_bad_input_is_refused_before_any_compile(standin, warm, open_model, flags, words):
    np.savez("narrow.npz", x=np.ones((1, 5), np.float32))
    assert words in error_of(warm(standin, open_model, *flags, "--json")) and standin.events("compile") == 0


def test_a_crash_is_one_message_and_loses_nothing(amd, warm, open_model, cache):
    warm(amd, open_model)
    result = warm(amd.with_env(STANDIN_FAULT="crash:compile"), open_model, "--dim", "N=1,2", children=True)
    assert "cannot be compiled for the inputs x [2, 32]" in error_of(result) and len(programs(cache)) == 1


def test_a_time_out_names_the_flag(standin, warm, model):
    assert "--timeout" in error_of(warm(standin, model, "--timeout", "0.001", children=True))


def test_with_pad_the_first_run_of_a_later_start_is_on_the_gpu(amd, warm, at_once, tmp_path):
    model = encoder(tmp_path / "model.onnx")
    for compiled in (2, 0):
        result = warm(amd, model, "--pad", "sequence_length=16,64")
        assert result.out.startswith(f"Compiled {compiled}") and result.out.splitlines()[1] == "Provider: amdgpu"
    for length, pad in itertools.product((5, 40), ({"sequence_length": [16, 64]}, "auto")):
        session = at_once(amd, model, pad=pad)
        assert_same(session.run(None, sentence(length)), plain_session(model).run(None, sentence(length)))
        assert last_answerer(session) == "gpu"


def test_pad_is_proved_even_where_its_sizes_are_stored(amd, warm, at_once, tmp_path):
    model = encoder(tmp_path / "model.onnx")
    assert [warm(amd, model, flag, "sequence_length=16").code for flag in ("--dim", "--pad")] == [0, 0]
    session = at_once(amd, model, pad={"sequence_length": [16]})
    assert session.run(None, sentence(5)) and last_answerer(session) == "gpu"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("sequence_length", "NAME=SIZE"),
        ("sequence_length=0", "1 or more"),
        ("sequence_length=16;64", "whole number"),
        ("tokens=16", "no dimension 'tokens' for --pad"),
        ("sequence_length=16", "sequence_length"),
    ],
)
def test_a_bad_pad_costs_no_compile(standin, warm, tmp_path, value, message):
    assert message in error_of(warm(standin, encoder(tmp_path / "unmasked.onnx", masked=False), "--pad", value))
    assert standin.events("compile") == 0
