"""With enable() and no other change, libraries give the same answers, and a second start compiles nothing."""

import json

import onnx
import pytest
from applications.helpers import assert_same, encoder, image_filter, last_answerer, programs, run_process
from applications.libraries import FastEmbed, Magika, Piper, RapidOcr
from support import models

import mxr_cache


def text_detector(path):
    proto = onnx.load(image_filter(path, sides=("?", "?")))
    proto.metadata_props.add(key="character", value="a\nb")
    onnx.save(proto, path)
    return path


def open_batch(path):
    return models.dense(path, batch="N")


def application(library, model, expected, **keywords):
    """The library was imported before enable(). Prints who answered each run."""
    mxr_cache.enable(**keywords)
    tool, answerers = library(model), []
    for answer, wanted in zip(tool.answers(), expected, strict=True):
        assert_same([answer], [wanted])
        answerers.append(last_answerer(tool.session))
    assert tool.session.wait()
    print(json.dumps(answerers))


@pytest.mark.parametrize(
    ("library", "make", "keywords"),
    [
        (Magika, open_batch, {}),
        (RapidOcr, text_detector, {}),
        pytest.param(FastEmbed, encoder, {"pad": {"sequence_length": [4, 8]}}, marks=pytest.mark.version),
    ],
)
def test_the_second_start_runs_wholly_on_the_gpu(amd, tmp_path, library, make, keywords):
    model = make(tmp_path / "model.onnx")
    expected = list(library(model).answers())
    first, second = (run_process(amd, application, library, model, expected, **amd.keywords, **keywords) for _ in "12")
    assert first.json[0] == "cpu" and set(second.json) == {"gpu"} and first.err == second.err == ""
    assert amd.events("compile") == len(programs(tmp_path / "default cache")) == 2


def test_a_library_whose_model_crashes_the_compiler_goes_on_from_the_cpu(amd, tmp_path):
    model, crashing = open_batch(tmp_path / "model.onnx"), amd.with_env(STANDIN_FAULT="crash:compile")
    expected = list(Piper(model).answers())
    for _ in range(2):
        result = run_process(crashing, application, Piper, model, expected, **amd.keywords)
        assert set(result.json) == {"cpu"} and result.err.count("The CPU answers") == 1
    assert amd.events("compile") == 1


def import_after_enable(model, keywords):
    mxr_cache.enable(wait=True, **keywords)
    from onnxruntime import InferenceSession

    assert last_answerer(InferenceSession(model)) == "gpu"


def test_a_library_that_is_imported_after_enable(amd, model):
    run_process(amd, import_after_enable, model, amd.keywords)
    assert amd.events("compile") == 1
