"""Models and inputs that must just work."""

import os

import models
import numpy as np
import onnx
import pytest
from harness import CPU, check, text
from models import FLOAT, node, tensor
from onnx import TensorProto, helper

import mxr_cache_example as script

TYPES = [number for number in script.DTYPES if number not in (TensorProto.COMPLEX64, TensorProto.COMPLEX128)]


def passes(model, *flags, backend=CPU, mode="optimized_model"):
    result = check(backend, model, "--mode", mode, *flags)
    assert result.code == 0, result.err + result.out
    return result.json


def feed_for(model, npz=None, **dims):
    return script.make_inputs(script.read_model(model), dims, npz)[0]


def test_every_type_as_a_tensor_and_as_a_scalar_under_any_name(tmp_path):
    specs = [(f"../{kind} é\n'{len(shape)}:0", kind, shape) for kind in TYPES for shape in ([2, 3], [])]
    nodes = [node("Identity", [name], [f"{name}/out"]) for name, _, _ in specs]
    outputs = [tensor(f"{name}/out", kind, shape) for name, kind, shape in specs]
    model = models.save(tmp_path / "model.onnx", nodes, [tensor(*spec) for spec in specs], outputs)
    assert passes(model)["model"]["inputs"] == {name: shape for name, _, shape in specs}


def test_the_type_table_agrees_with_onnx():
    for number, dtype in script.DTYPES.items():
        assert np.dtype(dtype) == helper.tensor_dtype_to_np_dtype(number) or number == TensorProto.STRING


def test_sequence_outputs_and_control_flow(tmp_path):
    body_inputs = [tensor("i", TensorProto.INT64, []), tensor("go", TensorProto.BOOL, []), tensor("v", FLOAT, [3, 2])]
    body_nodes = [node("Identity", ["go"], ["go on"]), node("Add", ["v", "x"], ["sum"])]
    body = helper.make_graph(
        body_nodes, "body", body_inputs, [tensor("go on", TensorProto.BOOL, []), tensor("sum", FLOAT, [3, 2])]
    )
    nodes = [node("Loop", ["trips", "cond", "x"], ["looped"], body=body), node("SplitToSequence", ["looped"], ["rows"])]
    inputs = [tensor("x", FLOAT, [3, 2]), tensor("trips", TensorProto.INT64, []), tensor("cond", TensorProto.BOOL, [])]
    model = models.save(
        tmp_path / "model.onnx", nodes, inputs, [helper.make_tensor_sequence_value_info("rows", FLOAT, None)]
    )
    report = passes(model, "--benchmark", "1")
    assert report["modes"][0]["outputs"] == "identical" and "numeric tensors only" in report["notes"][0]


def test_named_unnamed_and_negative_dimensions(amd, tmp_path):
    model = models.unary(tmp_path / "model.onnx", "Relu", ["a=b", None, -1, 8])
    result = check(amd, model, "--dim", "a=b=3", "--mode", "cache_dir", "--mode", "epcontext")
    assert result.json["model"]["inputs"] == {"x": [3, 1, 1, 8]}
    assert result.statuses == {"cache_dir": "ok", "epcontext": "skipped"}


def test_an_old_file_that_lists_its_weights_as_inputs(backend, tmp_path):
    inputs, y = [tensor("x", FLOAT, [1, 32]), tensor("v", FLOAT, [16, 32])], tensor("y", FLOAT, [1, 16])
    nodes = [node("Transpose", ["v"], ["w"]), node("MatMul", ["x", "w"], ["y"])]  # the optimizer folds v away
    model = models.save(tmp_path / "model.onnx", nodes, inputs, [y], {"v": models.weights(0).T}, opset=8, ir_version=3)
    assert passes(model, backend=backend, mode="all")["model"]["inputs"] == {"x": [1, 32]}


def test_integer_inputs_are_valid_indices_and_masks(tmp_path):
    nodes = [node("Cast", ["kind"], ["k"], to=TensorProto.INT64), node("Gather", ["one", "k"], ["a"])]
    nodes += [node("Gather", ["many", "ids"], ["b"]), node("Div", ["ids", "attention_mask"], ["c"])]
    inputs = [
        tensor("kind", TensorProto.INT32, [99]),
        *(tensor(n, TensorProto.INT64, [99]) for n in ("ids", "attention_mask")),
    ]
    outputs = [tensor("a", FLOAT, None), tensor("b", FLOAT, None), tensor("c", TensorProto.INT64, None)]
    model = models.save(
        tmp_path / "model.onnx", nodes, inputs, outputs, {"one": np.ones((1, 4), "f"), "many": np.eye(5, dtype="f")}
    )
    assert [set(array.tolist()) for array in feed_for(model).values()] == [{0}, {0, 1, 2, 3, 4}, {1}]
    passes(model)


def test_external_data_with_a_relative_path_from_another_folder(backend, tmp_path):
    models.dense(tmp_path / "models" / "model.onnx", external=True)
    (tmp_path / "elsewhere").mkdir()
    result = check(backend, "../models/model.onnx", "--mode", "all", cwd=tmp_path / "elsewhere")
    assert set(result.statuses.values()) == {"ok"}, result.out
    assert sorted(os.listdir(tmp_path / "models")) == ["model.onnx", "weights.bin"]


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_a_model_and_its_data_as_links_into_a_download_cache(tmp_path):
    model = models.dense(tmp_path / "blobs" / "model.onnx", external=True)
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(model.with_name(name))
    assert script.read_model(tmp_path / "snapshot" / "model.onnx").data == ("weights.bin",)


@pytest.mark.slow
def test_a_model_over_2_gb(standin, tmp_path):
    model = models.tables(tmp_path / "model.onnx", count=3, rows=180_000)
    skipped = check(standin, model, "--mode", "epcontext_embedded")
    assert skipped.code == 2 and "over 2 GB" in skipped.row["reason"] and standin.events("compile") == 0
    assert sum(file["bytes"] for file in passes(model)["modes"][0]["files"]) > 2**31


def test_a_scalar_input_rules_out_epcontext_before_any_compile(standin, tmp_path):
    result = check(standin, models.scaled(tmp_path / "model.onnx"), "--mode", "epcontext", "--mode", "cache_dir")
    assert result.statuses == {"epcontext": "skipped", "cache_dir": "ok"} and standin.events("compile") == 2
    assert "scalar input 'scale'. Use cache_dir" in result.rows["epcontext"]["reason"]


def test_a_model_that_is_partly_on_the_provider(standin, tmp_path):
    model = models.dense(tmp_path / "model.onnx", ops=["Neg", "Abs", "Relu"])
    result = text(standin.with_env(STANDIN_UNSUPPORTED="Neg"), model, "--mode", "cache_dir", "--mode", "epcontext")
    assert "3 of 4 nodes (75%) on the provider; left on the CPU: Neg" in result.out
    assert "epcontext: the model is in 2 partitions" in result.out and result.code == 0


def test_a_cpu_node_in_front_of_the_provider(amd, tmp_path):
    nodes = [node("Det", ["x"], ["a"]), node("Neg", ["a"], ["y"])]
    model = models.save(tmp_path / "model.onnx", nodes, [tensor("x", FLOAT, [4, 2, 2])], [tensor("y", FLOAT, [4])])
    report = passes(model, backend=amd.with_env(STANDIN_UNSUPPORTED="Det"), mode="cache_dir")
    assert report["model"]["operators_left_on_cpu"] == ["Det"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f8", "i8"])
@pytest.mark.parametrize("order", "CF")
def test_inputs_arrive_with_their_values(tmp_path, save, dtype, order, caplog):
    values = np.arange(96).reshape(3, 32)
    save(tmp_path / "in.npz", x=np.asarray(values, dtype, order=order))
    x = feed_for(models.dense(tmp_path / "model.onnx", batch="N"), tmp_path / "in.npz")["x"]
    assert x.dtype == np.float32 and x.flags.c_contiguous and np.array_equal(x, values)
    assert ("converted" in caplog.text) == ("f4" not in dtype)


def test_inputs_set_the_dimensions_and_are_what_runs(amd, tmp_path):
    model = models.unary(tmp_path / "model.onnx", "Sqrt", ["N", 4])
    for sign, status in ((1, "ok"), (-1, "inconclusive")):
        np.savez("in.npz", x=np.full((5, 4), sign * 2.0))
        result = check(amd, model, "--inputs", "in.npz", "--mode", "epcontext")
        assert (result.row["status"], result.json["model"]["inputs"]) == (status, {"x": [5, 4]})
    assert result.json["notes"] == ["The input 'x' was converted from float64 to float32."]


def test_question_marks_are_not_one_dimension(tmp_path):
    np.savez("in.npz", x=np.ones((2, 3), "f"))
    assert feed_for(models.unary(tmp_path / "model.onnx", "Relu", ["?", "?"]), tmp_path / "in.npz")["x"].shape == (2, 3)


def test_a_shape_that_depends_on_the_data_rules_out_epcontext(amd, tmp_path):
    nodes = [node("Compress", ["x", "mask"], ["a"]), node("Neg", ["a"], ["y"])]  # MIGraphX has no Compress
    inputs = [tensor("x", FLOAT, [8]), tensor("mask", TensorProto.BOOL, [8])]
    model = models.save(tmp_path / "model.onnx", nodes, inputs, [tensor("y", FLOAT, [None])])
    row = check(amd.with_env(STANDIN_UNSUPPORTED="Compress"), model, "--mode", "epcontext").row
    assert row["status"] == "skipped" and "Use cache_dir" in row["reason"]


def test_text_inputs(tmp_path):
    assert script.convert(script.Input("x", "U", (1,), 0), np.array(["é".encode()])).tolist() == ["é"]
    np.savez("in.npz", x=np.array([["é", "two words"]]))
    assert not passes(models.unary(tmp_path / "model.onnx", "Identity", [1, 2], TensorProto.STRING), "--inputs=in.npz")[
        "notes"
    ]


def test_onnx_can_be_imported_beside_the_scripts_schema(model):
    assert script.read_model(model).operators == {n.op_type for n in onnx.load(model).graph.node}
