"""--check-cache, on caches that another program made."""

import os
from dataclasses import replace

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest
from check.another_program import fill
from check.pretend import check, standin_module, text
from onnx import TensorProto
from support import harness, models
from support.harness import CPU, ODD, contents, obey_permissions, posix
from support.models import FLOAT, node, tensor
from support.plain import CONTEXT

from mxr_cache.check.staleness import unseen_values


@pytest.fixture
def theirs(tmp_path):
    (tmp_path / ODD).mkdir()
    return tmp_path / ODD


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
    assert row["reason"].startswith("has no entry for this model and shape")
    assert (row["status"], row["loaded_from_disk"]) == ("inconclusive", False)
    program.write_bytes(program.read_bytes()[:200])
    row = audit(backend, models.dense(model), path)
    assert row["reason"].startswith("is damaged") and not row["loaded_from_disk"]


@pytest.mark.windows
def test_a_migraphx_folder(amd, model, theirs):
    fill(amd, model, theirs)
    assert_four_verdicts(amd, model, theirs, next(theirs.glob("*.mxr")))


@pytest.mark.parametrize("name", ["qnn", pytest.param("amd", marks=pytest.mark.amd)])
@pytest.mark.parametrize("embed", ["0", "1"])
@pytest.mark.version
def test_a_context_model(request, name, model, theirs, embed):
    backend = request.getfixturevalue(name)
    fill(backend, model, theirs, CONTEXT | {"ep.context_embed_mode": embed})
    program = theirs / "ctx.onnx" if embed == "1" else next(p for p in theirs.iterdir() if p.suffix != ".onnx")
    assert_four_verdicts(backend, model, theirs / "ctx.onnx", program)


@pytest.mark.parametrize("name", ["saved.onnx", "saved.ort"])
@pytest.mark.version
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


@posix
def test_100_gb_of_other_programs_are_not_opened(standin, model, theirs):
    fill(standin, model, theirs)
    for index in range(100):
        with open(theirs / f"other-{index}.mxr", "wb") as file:
            file.truncate(10**9)
        os.chmod(file.name, 0)
    result = harness.check(standin, model, "--check-cache", theirs, preexec_fn=obey_permissions)
    assert result.code == 0 and len(result.row["files"]) == 1
    assert standin.events("compile") == 2  # theirs, and the fresh one


def test_mode_adds_rows_to_an_audit(standin, model, theirs):
    fill(standin, model, theirs)
    result = text(standin, model, "--check-cache", theirs, "--mode", "epcontext")
    assert "existing: loads and matches" in result.out and "\nepcontext " in result.out and result.code == 0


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


def class_and_constant(path, seed):
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("ArgMax", ["t"], ["y"], axis=1), node("Neg", ["c"], ["anchors"])]
    outputs = [tensor("y", TensorProto.INT64, [1, 1]), tensor("anchors", FLOAT, [3])]
    weights = {"w": models.weights(0) * (1 + seed), "c": np.float32([0.1, 0.2, 0.3])}
    return models.save(path, nodes, [tensor("x", FLOAT, [1, 32])], outputs, weights)


def saturated(path, seed):
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("Softmax", ["t"], ["y"])]
    ends = [tensor("x", FLOAT, [1, 32])], [tensor("y", FLOAT, [1, 16])]
    return models.save(path, nodes, *ends, {"w": models.weights(0) * 1e6 * (1 + seed)})


def stuck_label(path, seed):
    nodes = [node("Neg", ["x"], ["y"]), node("Add", ["x", "bias"], ["t"]), node("ArgMax", ["t"], ["label"], axis=1)]
    outputs = [tensor("y", FLOAT, [1, 2]), tensor("label", TensorProto.INT64, [1, 1])]
    return models.save(path, nodes, [tensor("x", FLOAT, [1, 2])], outputs, {"bias": np.float32([0, 50 + seed])})


def logits_and_signs(path, seed):
    nodes = [node("MatMul", ["x", "w"], ["y"]), node("Sign", ["y"], ["s"]), node("Relu", ["s"], ["positive"])]
    outputs = [tensor(name, FLOAT, [1, 16]) for name in ("y", "positive")]
    return models.save(path, nodes, [tensor("x", FLOAT, [1, 32])], outputs, {"w": models.weights(seed)})


def masked(path, seed):
    nodes = [node("Cast", ["mask"], ["on"], to=TensorProto.BOOL), node("Where", ["on", "x", "fill"], ["y"])]
    inputs = [tensor("x", FLOAT, [1, 4]), tensor("mask", TensorProto.INT64, [1, 4])]
    return models.save(path, nodes, inputs, [tensor("y", FLOAT, [1, 4])], {"fill": np.float32([1, 2, 3 + seed, 4])})


@pytest.mark.parametrize(
    ("make", "healthy", "stale"),
    [
        (class_and_constant, "inconclusive", "inconclusive"),
        (saturated, "inconclusive", "inconclusive"),
        (masked, "ok", "failed"),
        (stuck_label, "inconclusive", "inconclusive"),
        (logits_and_signs, "ok", "failed"),
    ],
)
def test_a_change_that_the_first_inputs_hide(tmp_path, make, healthy, stale):
    model = make(tmp_path / "model.onnx", seed=0)
    assert check(CPU, model, "--out-dir=out").code == 0
    saved = tmp_path / "out" / "optimized_model" / "optimized.onnx"
    assert audit(CPU, model, saved)["status"] == healthy
    assert audit(CPU, make(model, seed=1), saved)["status"] == stale


def test_quantized_outputs_and_token_inputs_can_be_ok(tmp_path):
    nodes = [node("Gather", ["table", "ids"], ["t"]), node("QuantizeLinear", ["t", "step"], ["y"])]
    ends = [tensor("ids", TensorProto.INT64, [1, 8])], [tensor("y", TensorProto.UINT8, [1, 8, 64])]
    weights = {"table": np.random.default_rng(0).random((500, 64), "f"), "step": np.float32(1 / 255)}
    model = models.save(tmp_path / "model.onnx", nodes, *ends, weights)
    check(CPU, model, "--out-dir=out")
    assert audit(CPU, model, tmp_path / "out")["status"] == "ok"


@pytest.mark.parametrize(("seed", "code"), [(0, 0), (1, 2)], ids=["touched", "replaced"])
def test_only_other_content_during_the_fresh_compile_costs_the_verdict(standin, model, theirs, monkeypatch, seed, code):
    fill(standin, model, theirs)
    monkeypatch.setitem(standin_module("standin_faults").ACTIONS, "save", lambda: models.dense(model, seed) and None)
    result = text(standin.with_env(STANDIN_FAULT="save:compile"), model, "--check-cache", theirs)
    assert (result.code, "The model changed" in result.err, "keep it" in result.out) == (code, seed == 1, seed == 0)


@pytest.mark.parametrize("inside", [False, True])
def test_a_folder_of_cached_session(backend, model, cache, inside):
    assert check(backend, model, "--mode=safe", "--out-dir", cache).code == 0
    cache /= "safe"
    result = check(backend, model, "--check-cache", next(cache.glob("mxr-*/")) if inside else cache)
    assert result.code == 2 and "belongs to cached_session()" in result.err and "--mode safe" in result.err


def test_our_own_out_dir_and_the_folders_in_it(backend, model, tmp_path):
    made = check(backend, model, "--mode=all", "--out-dir=out").statuses.keys() - {"safe"}
    for mode in made:
        assert audit(backend, model, tmp_path / "out" / mode)["status"] == "ok", mode
    result = check(backend, model, "--check-cache=out")
    assert result.code == 0 if len(made) == 1 else all(mode in result.json["error"] for mode in made)


@pytest.mark.parametrize("batch", [1, "N"])
def test_an_application_that_opens_its_model_from_bytes(amd, theirs, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    fill(amd, model, theirs, opened="bytes")
    assert audit(amd, model, theirs)["status"] == "ok"
    assert "stale" in audit(amd, models.dense(model, seed=1, batch=batch), theirs)["reason"]


def test_a_file_or_folder_beside_the_cache(model, tmp_path):
    saved = tmp_path / "out" / "optimized_model"
    check(CPU, model, "--out-dir=out")
    (saved / "optimized.onnx").rename(saved / "mine.onnx")
    assert "mine.onnx" in check(CPU, model, "--check-cache", saved).json["error"]
    assert "is neither" in check(CPU, model, "--check-cache", saved / "optimized.data").json["error"]


def test_another_plugins_context_model(qnn, standin, model, theirs):
    fill(qnn, model, theirs, CONTEXT)
    for backend in (replace(CPU, provider="auto"), standin):
        result = check(backend, model, "--check-cache", theirs / "ctx.onnx")
        assert result.code == 2 and "QNN" in result.json["error"] and "--ep-library" in result.json["error"]


def test_a_context_model_for_another_gpu_is_not_at_fault(standin, model, theirs):
    fill(standin.with_env(STANDIN_ARCH="gfx1201"), model, theirs, CONTEXT)
    row = audit(standin, model, theirs / "ctx.onnx")
    assert row["status"] == "inconclusive" and "gfx1201" in row["reason"] and "Delete" not in row["reason"]


@posix
@pytest.mark.parametrize(("target", "hidden"), [(".", "*.mxr"), ("ctx.onnx", "ctx.onnx"), ("ctx.onnx", "*.mxr")])
def test_a_cache_that_we_may_not_read(standin, model, theirs, target, hidden):
    fill(standin, model, theirs, CONTEXT)
    next(theirs.glob(hidden)).chmod(0)
    result = harness.check(standin, model, "--check-cache", theirs / target, preexec_fn=obey_permissions)
    assert result.code == 2 and "Permission denied" in result.json["error"] and "damaged" not in result.err


@pytest.mark.parametrize(("offset", "healthy"), [(-22, None), (22, "inconclusive"), (-12, "ok"), (0, "ok")])
def test_scores_that_are_too_small_or_too_stuck_beside_boxes_are_no_yes(tmp_path, offset, healthy):
    model = models.detector(tmp_path / "model.onnx", 0, offset)
    check(CPU, model, "--out-dir=out")
    assert not healthy or audit(CPU, model, tmp_path / "out")["status"] == healthy
    row = audit(CPU, models.detector(model, 1, offset), tmp_path / "out")
    assert "is stale" in row["reason"] or (row["status"] == "inconclusive" and "--inputs" in row["reason"])


@pytest.mark.parametrize(("factor", "seen"), [(1 + 1e-3, True), (2, False)])
def test_each_value_is_judged_at_its_own_scale(factor, seen):
    fresh = list(np.random.default_rng(0).random((8, 5, 3)) * [600, 600, 1e-9])
    assert unseen_values(fresh, [run * [1, 1, factor] for run in fresh]).any() != seen


@pytest.mark.parametrize(
    ("outputs", "tail", "status"),
    [
        ("float[4, 4] s", "c = Constant<value_float=0.001>() p = Sigmoid(low) s = Max(p, c)", "inconclusive"),
        (
            "float[4, 4] s",
            "c = Constant<value_float=-1e4>() on = Greater(low, x) s = Where(on, low, c)",
            "inconclusive",
        ),
        ("float[8, 4] s", "p = Sigmoid(low) r = Round(p) s = Concat<axis=0>(x, r)", "inconclusive"),
        ("float[2] s", "s = Constant<value_floats=[0.3, 0.7]>()", "ok"),
    ],
    ids=["clamped", "masked", "a stuck block", "anchors"],
)
def test_only_what_no_input_reaches_may_stand_still(tmp_path, outputs, tail, status):
    body = f"boxes = Neg(x) k = Constant<value_float=30.0>() low = Sub(x, k) {tail}"
    graph = f'<ir_version: 8, opset_import: ["": 17]> g (float[4, 4] x) => (float[4, 4] boxes, {outputs}) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(graph), model := tmp_path / "model.onnx")
    check(CPU, model, "--out-dir=out")
    assert audit(CPU, model, tmp_path / "out")["status"] == status
