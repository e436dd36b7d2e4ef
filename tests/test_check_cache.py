"""--check-cache, on caches that another program made."""

import json
import os

import models
import onnxruntime as ort
import pytest
from harness import CPU, ODD, app, check, contents, finish, obey_permissions, spawn, text
from test_amd_behaviour import CONTEXT, HERE, START, is_umbrella


@pytest.fixture
def theirs(tmp_path):
    (tmp_path / ODD).mkdir()
    return tmp_path / ODD


def fill(backend, model, folder, config=None, dims=None):
    """Plain onnxruntime calls make the cache."""
    amd = backend.name == "amd"
    options = HERE | ({"profile": "migraphx"} if is_umbrella(backend) else {}) if amd else backend.options
    code = START if amd else START.replace("MyName", "QNNExecutionProvider")
    request = [str(backend.library), str(model), options, config or {}, dims or {}, [1]]
    result = finish(spawn(backend, "-c", code, json.dumps(request), cwd=folder))
    assert result.code == 0, result.err


def audit(backend, model, path, *flags):
    folder = path if path.is_dir() else path.parent
    before = contents(folder)
    result = check(backend, model, "--check-cache", path, *flags)
    assert contents(folder) == before
    assert result.row["mode"] == "existing" and result.code == (result.row["status"] != "ok")
    return result.row


def assert_four_verdicts(backend, model, path, program):
    row = audit(backend, model, path)
    assert (row["status"], row["loaded_from_disk"]) == ("ok", True), row
    row = audit(backend, models.dense(model, seed=1), path)
    assert (row["outputs"], row["loaded_from_disk"]) == ("different", True) and "stale" in row["reason"]
    row = audit(backend, models.dense(model, batch=2), path)
    assert row["reason"].startswith("has no entry for this model and shape") and row["loaded_from_disk"] is False
    program.write_bytes(program.read_bytes()[:200])
    row = audit(backend, models.dense(model), path)
    assert row["reason"].startswith("is damaged") and not row["loaded_from_disk"]


@pytest.mark.windows
def test_a_migraphx_folder(amd, model, theirs):
    fill(amd, model, theirs)
    assert_four_verdicts(amd, model, theirs, next(theirs.glob("*.mxr")))


@pytest.mark.parametrize("name", ["qnn", pytest.param("amd", marks=pytest.mark.amd)])
@pytest.mark.parametrize("embed", ["0", "1"])
def test_a_context_model(request, name, model, theirs, embed):
    backend = request.getfixturevalue(name)
    fill(backend, model, theirs, CONTEXT | {"ep.context_embed_mode": embed})
    program = theirs / "ctx.onnx" if embed == "1" else next(p for p in theirs.iterdir() if p.suffix != ".onnx")
    assert_four_verdicts(backend, model, theirs / "ctx.onnx", program)


@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
def test_an_optimized_model(model, theirs, name):
    settings = ort.SessionOptions()
    settings.log_severity_level = 3  # under Wine, a warning from onnxruntime crashes the process
    settings.optimized_model_filepath = str(theirs / name)
    ort.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    assert_four_verdicts(CPU, model, theirs / name, theirs / name)


@pytest.mark.parametrize("stale", [None, "open", "pinned"])
def test_programs_for_open_and_for_pinned_dimensions_are_both_checked(amd, theirs, tmp_path, stale):
    model = tmp_path / "model.onnx"
    for which, dims in (("open", {}), ("pinned", {"N": 1})):
        fill(amd, models.dense(model, seed=int(which == stale), batch="N"), theirs, dims=dims)
    assert audit(amd, models.dense(model, batch="N"), theirs)["status"] == ("failed" if stale else "ok")


def test_a_program_of_another_precision_is_stale(standin, model, theirs):
    fill(standin.with_env(ORT_MIGRAPHX_FP16_ENABLE="1"), model, theirs)
    assert audit(standin, model, theirs)["outputs"] == "different"


def test_a_missing_partition_is_no_yes(standin, theirs, tmp_path):
    split = standin.with_env(STANDIN_UNSUPPORTED="Neg")
    model = models.dense(tmp_path / "model.onnx", ops=["Neg", "Relu"])
    fill(split, model, theirs)
    next(theirs.glob("*.mxr")).unlink()
    row = audit(split, model, theirs)
    assert row["loaded_from_disk"] is False and "has no entry" in row["reason"]


@pytest.mark.skipif(os.name == "nt", reason="needs sparse files")
def test_100_gb_of_other_programs_are_not_opened(standin, model, theirs):
    fill(standin, model, theirs)
    for index in range(100):
        with open(theirs / f"other-{index}.mxr", "wb") as file:
            file.truncate(10**9)
        os.chmod(file.name, 0)
    result = check(standin, model, "--check-cache", theirs, preexec_fn=obey_permissions)
    assert result.code == 0 and len(result.row["files"]) == 1
    assert standin.events("compile") == 2  # theirs, and the fresh one


def test_mode_adds_rows(standin, model, theirs):
    fill(standin, model, theirs)
    result = text(standin, model, "--check-cache", theirs, "--mode", "epcontext")
    assert "existing: loads and matches" in result.out and "\nepcontext " in result.out and result.code == 0


def test_a_folder_of_cached_session_is_recognised(standin, model, cache):
    app(standin, model, cache)
    assert "belongs to cached_session()" in audit(standin, model, cache)["reason"]


@pytest.mark.parametrize("ops", [["Abs", "Neg", "Relu"], ["Exp", "Sign"]])
def test_outputs_that_any_weights_would_give_are_no_yes(amd, theirs, tmp_path, ops):
    fill(amd, models.dense(tmp_path / "model.onnx", ops=ops), theirs)
    row = audit(amd, models.dense(tmp_path / "model.onnx", seed=1, ops=ops), theirs)
    assert (row["status"], row["outputs"]) == ("inconclusive", "inconclusive") and "--inputs" in row["reason"]


def test_it_says_what_it_did_not_check(standin, model, theirs):
    fill(standin, model, theirs)
    (theirs / "another shape.mxr").touch()
    result = text(standin.with_env(STANDIN_FAULT="last_bits:load"), model, "--check-cache", theirs)
    assert "1 other file(s) were not checked" in result.out and "a slight retraining would pass" in result.out


def test_a_fault_of_ours_is_not_blamed_on_the_cache(standin, model, theirs):
    fill(standin, model, theirs, CONTEXT)
    row = audit(standin.with_env(STANDIN_FAULT="no_memory:run:existing"), model, theirs / "ctx.onnx")
    assert row["status"] == "inconclusive" and "Delete" not in row["reason"]
    assert "ran on the CPU" in audit(standin.with_env(STANDIN_UNSUPPORTED="MatMul,Relu"), model, theirs)["reason"]
