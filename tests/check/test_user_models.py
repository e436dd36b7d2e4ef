"""Models and inputs that must just work."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from check.pretend import app, check, text
from onnx import TensorProto, helper
from support import harness, models
from support.harness import CPU, SCRIPT, finish, posix, spawn
from support.models import FLOAT, node, tensor

from mxr_cache.graph.inputs import convert, make_inputs
from mxr_cache.graph.model import DTYPES, Input, read_model

TYPES = [number for number in DTYPES if number not in (TensorProto.COMPLEX64, TensorProto.COMPLEX128)]


def passes(model, *flags, backend=CPU, mode="optimized_model"):
    result = check(backend, model, "--mode", mode, *flags)
    assert result.code == 0, result.err + result.out
    return result.json


def feed_for(model, npz=None, **dims):
    return make_inputs(read_model(model), dims, npz)[0]


@pytest.mark.version
def test_every_type_as_a_tensor_and_as_a_scalar_under_any_name(tmp_path):
    specs = [(f"../{kind} é\n'{len(shape)}:0", kind, shape) for kind in TYPES for shape in ([2, 3], [])]
    nodes = [node("Identity", [name], [f"{name}/out"]) for name, _, _ in specs]
    outputs = [tensor(f"{name}/out", kind, shape) for name, kind, shape in specs]
    model = models.save(tmp_path / "model.onnx", nodes, [tensor(*spec) for spec in specs], outputs)
    assert passes(model)["model"]["inputs"] == {name: shape for name, _, shape in specs}


def test_the_type_table_agrees_with_onnx():
    for number, dtype in DTYPES.items():
        assert np.dtype(dtype) == helper.tensor_dtype_to_np_dtype(number) or number == TensorProto.STRING


@pytest.mark.version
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


@pytest.mark.version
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


def test_external_data_with_a_relative_path_from_another_folder(backend, tmp_path, monkeypatch):
    models.dense(tmp_path / "models" / "model.onnx", external=True)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    result = check(backend, "../models/model.onnx", "--mode", "all")
    assert set(result.statuses.values()) == {"ok"}, result.out
    assert sorted(os.listdir(tmp_path / "models")) == ["model.onnx", "weights.bin"]


@posix
def test_a_model_and_its_data_as_links_into_a_download_cache(tmp_path):
    model = models.dense(tmp_path / "blobs" / "model.onnx", external=True)
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(model.with_name(name))
    assert read_model(tmp_path / "snapshot" / "model.onnx").data == ("weights.bin",)


@pytest.mark.slow
def test_a_model_over_2_gb(standin, tmp_path):
    model = models.tables(tmp_path / "model.onnx", count=3, rows=180_000)
    skipped = check(standin, model, "--mode", "epcontext_embedded")
    assert skipped.code == 2 and "over 2 GB" in skipped.row["reason"] and standin.events("compile") == 0
    assert sum(file["bytes"] for file in harness.check(CPU, model).rows["optimized_model"]["files"]) > 2**31


def test_a_scalar_input_rules_out_epcontext_before_any_compile(standin, tmp_path):
    result = check(standin, models.scaled(tmp_path / "model.onnx"), "--mode", "epcontext", "--mode", "cache_dir")
    assert result.statuses == {"epcontext": "skipped", "cache_dir": "ok"} and standin.events("compile") == 2
    assert "scalar input 'scale'. Use cache_dir" in result.rows["epcontext"]["reason"]


def test_a_model_that_is_partly_on_the_provider(standin, tmp_path):
    model = models.dense(tmp_path / "model.onnx", ops=["Neg", "Abs", "Relu"])
    result = text(standin.with_env(STANDIN_UNSUPPORTED="Neg"), model, "--mode", "cache_dir", "--mode", "epcontext")
    assert "3 of 4 nodes (75%) on the provider; left on the CPU: Neg" in result.out
    assert "epcontext  skipped: the model is in 2 partitions" in result.out and result.code == 0


def test_a_cpu_node_in_front_of_the_provider(amd, tmp_path):
    nodes = [node("Det", ["x"], ["a"]), node("Neg", ["a"], ["b"]), node("Exp", ["b"], ["y"])]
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


@pytest.mark.parametrize("mode", ["epcontext", "epcontext_embedded"])
def test_a_shape_that_depends_on_the_data_is_refused_where_it_reaches_the_gpu(amd, tmp_path, mode):
    model = models.compressed(tmp_path / "m.onnx")
    result = check(amd.with_env(STANDIN_UNSUPPORTED="Compress"), model, "--mode", mode)
    assert result.code == 2 and "the size of what Compress gives" in result.json["error"]


def test_text_inputs(tmp_path):
    assert convert(Input("x", "U", (1,), 0), np.array(["é".encode()])).tolist() == ["é"]
    np.savez("in.npz", x=np.array([["é", "two words"]]))
    assert not passes(models.unary(tmp_path / "model.onnx", "Identity", [1, 2], TensorProto.STRING), "--inputs=in.npz")[
        "notes"
    ]


@pytest.mark.parametrize("flags", [[], ["--dim", "None=2"]])
def test_a_batch_that_is_named_none(amd, tmp_path, cache, flags):
    model = models.dense(tmp_path / "model.onnx", batch="None")
    assert passes(model, *flags, backend=amd, mode="epcontext")["model"]["inputs"] == {"x": [1 + bool(flags), 32]}
    assert app(CPU, model, cache, dims={"None": 2}).y == models.expected(0, 2)


@pytest.mark.parametrize("given", [["x"], ["x", "bias"], ["x", "maybe"], ["other"]])
def test_some_inputs_optional_ones_and_ones_with_a_default(tmp_path, given):
    maybe = helper.make_value_info("maybe", helper.make_optional_type_proto(helper.make_tensor_type_proto(FLOAT, [3])))
    inputs = [tensor("x", FLOAT, ["N"]), tensor("other", FLOAT, ["N"]), tensor("bias", FLOAT, [3]), maybe]
    nodes = [node("Sum", ["x", "other", "bias"], ["y"]), node("OptionalHasElement", ["maybe"], ["has"])]
    outputs = [tensor("y", FLOAT, [3]), tensor("has", TensorProto.BOOL, [])]
    model = models.save(tmp_path / "model.onnx", nodes, inputs, outputs, {"bias": np.ones(3, "f")}, opset=18)
    np.savez("in.npz", **dict.fromkeys(given, np.float32([1, 2, 3])))
    assert passes(model, "--inputs=in.npz")["model"]["inputs"] == {name: [3] for name in {"x", "other", *given}}
    assert all(feed_for(model, tmp_path / "in.npz")[name].tolist() == [1, 2, 3] for name in given)


@pytest.mark.parametrize(("save", "name"), [(np.save, "in.npy"), (np.savez, "in.npz")])
def test_a_nameless_array_for_the_only_input(tmp_path, save, name):
    save(name, np.full((3, 32), 7, "f"))
    model = models.dense(tmp_path / "model.onnx", batch="N")
    assert passes(model, "--inputs", name)["model"]["inputs"] == {"x": [3, 32]}
    assert (feed_for(model, tmp_path / name)["x"] == 7).all()


def test_big_endian_text(tmp_path):
    np.savez("in.npz", x=np.array([["é", "two words"]], ">U9"))
    model = models.unary(tmp_path / "model.onnx", "Identity", [1, 2], TensorProto.STRING)
    passes(model, "--inputs=in.npz")
    session = ort.InferenceSession(model)
    assert session.run(None, feed_for(model, tmp_path / "in.npz"))[0].tolist() == [["é", "two words"]]


def test_flags_as_people_type_them(tmp_path):
    inputs = [tensor("x", FLOAT, ["N", 4]), tensor("before", FLOAT, ["past", 4])]
    nodes = [node("Concat", ["before", "x"], ["y"], axis=0)]
    model = models.save(tmp_path / "model.onnx", nodes, inputs, [tensor("y", FLOAT, None)])
    flags = ["--dim", "past=0", "--dim", "N = 2", "--provider", "CPU", "--optimization", "Basic"]
    assert passes(model, *flags, mode="optimized-model")["model"]["inputs"] == {"x": [2, 4], "before": [0, 4]}


def test_a_tilde_in_an_option(qnn, model):
    library = Path(qnn.options["backend_path"])
    backend = replace(qnn, options={"backend_path": f"~/{library.name}"}).with_env(HOME=library.parent)
    assert passes(model, backend=backend, mode="epcontext")["provider"]["options"]["backend_path"] == str(library)


def test_generated_inputs_that_do_not_suit_the_model(tmp_path):
    ends = [tensor("x", FLOAT, [1, 1, "height", "width"])], [tensor("y", FLOAT, None)]
    model = models.save(
        tmp_path / "m.onnx", [node("Conv", ["x", "w"], ["y"])], *ends, {"w": np.ones((1, 1, 3, 3), "f")}
    )
    error = check(CPU, model).json["error"]
    assert "x [1, 1, 1, 1]" in error and "--dim height=1 --dim width=1" in error
    passes(model, "--dim=height=8", "--dim=width=8")


@pytest.mark.version
def test_branches_with_external_weights_run_or_name_the_version(tmp_path):
    def branch(name):
        weights = [models.external_tensor(f"w {name}", [32, 16], "w.bin")]
        return helper.make_graph(
            [node("MatMul", ["x", f"w {name}"], [name])], name, [], [tensor(name, FLOAT, None)], weights
        )

    models.weights(0).tofile("w.bin")
    nodes = [node("If", ["which"], ["y"], then_branch=branch("a"), else_branch=branch("b"))]
    inputs = [tensor("x", FLOAT, [1, 32]), tensor("which", TensorProto.BOOL, [])]
    row = check(
        CPU, models.save(tmp_path / "m.onnx", nodes, inputs, [tensor("y", FLOAT, None)]), "--mode=optimized_model"
    ).row
    if int(ort.__version__.split(".")[1]) >= 31:
        assert row["status"] == "ok"
    else:
        assert "Update to onnxruntime 1.31" in row["reason"]


@posix
@pytest.mark.slow
def test_large_inputs_and_outputs_cost_a_few_copies(tmp_path):
    code = "import sys, tracemalloc, onnx, mxr_cache; tracemalloc.start(); "
    code += "assert mxr_cache.main(sys.argv[1:]) == 0; print(tracemalloc.get_traced_memory()[1])"
    model = models.unary(tmp_path / "model.onnx", "Neg", [10_000_000])
    result = finish(
        spawn(CPU.with_env(PYTHONPATH=SCRIPT.parent), "-c", code, "--model", model, *CPU.flags, "--mode=all")
    )
    assert int(result.out.split()[-1]) < 4.5 * 4 * 10**7, result.err


def test_weights_in_the_folder_that_an_option_names(tmp_path):
    model = models.dense(tmp_path / "elsewhere" / "model.onnx", external=True).rename(tmp_path / "model.onnx")
    result = check(CPU, model, "--mode=safe", "--option=session.model_external_initializers_file_folder_path=elsewhere")
    assert result.json["fresh"] and "its external data was not beside it" in result.row["reason"]
