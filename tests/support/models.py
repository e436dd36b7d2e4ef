"""Models for the tests. None is committed."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT = TensorProto.FLOAT
node, tensor = helper.make_node, helper.make_tensor_value_info


def save(path, nodes, inputs, outputs, weights=None, opset=17, ir_version=8):
    arrays = [
        value if isinstance(value, TensorProto) else numpy_helper.from_array(np.asarray(value), name)
        for name, value in (weights or {}).items()
    ]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, arrays)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def weights(seed):
    """Quarters, so that sums are exact in any precision and any order."""
    return (np.random.default_rng(seed).integers(-8, 9, (32, 16)) / 4).astype(np.float32)


def dense(path, seed=0, batch=1, ops=("Relu",), external=False):
    """y = ops(x @ w). Every seed gives a file of the same size, with the same names in it."""
    names = [f"t{index}" for index in range(len(ops))] + ["y"]
    nodes = [node("MatMul", ["x", "w"], names[:1])] + [node(op, [names[i]], [names[i + 1]]) for i, op in enumerate(ops)]
    x, y = tensor("x", FLOAT, [batch, 32]), tensor("y", FLOAT, [batch, 16])
    if not external:
        return save(path, nodes, [x], [y], {"w": weights(seed)})
    save(path, nodes, [x], [y], {"w": external_tensor("w", [32, 16], "weights.bin")})
    weights(seed).tofile(path.with_name("weights.bin"))
    return path


def expected(seed, batch=1):
    """What dense() gives for an input of ones."""
    return np.maximum(np.ones((batch, 32), np.float32) @ weights(seed), 0).tolist()


def unary(path, op, shape=(4, 8), kind=FLOAT, name="x", **attributes):
    nodes = [node(op, [name], ["y"], **attributes)]
    return save(path, nodes, [tensor(name, kind, shape)], [tensor("y", kind, None)])


def scaled(path):
    """It has a scalar input."""
    inputs = [tensor("x", FLOAT, [1, 8]), tensor("scale", FLOAT, [])]
    return save(path, [node("Mul", ["x", "scale"], ["y"])], inputs, [tensor("y", FLOAT, [1, 8])])


def external_tensor(name, shape, location, offset=0):
    proto = TensorProto(name=name, data_type=FLOAT, dims=shape, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, "offset": offset, "length": 4 * int(np.prod(shape))}.items():
        proto.external_data.add(key=key, value=str(value))
    return proto


def tables(path, count, rows, filled=False):
    """Sums one row from each of `count` tables of `rows` x 1024 floats, which lie in a file: sparse, or `filled`."""
    nodes = [node("Gather", [f"table{i}", "row"], [f"picked{i}"]) for i in range(count)]
    nodes.append(node("Sum", ["x", *(f"picked{i}" for i in range(count))], ["y"]))
    inputs = [tensor("x", FLOAT, [1, 1024]), tensor("row", TensorProto.INT64, [1])]
    size = rows * 4096
    stored = {i: external_tensor(f"table{i}", [rows, 1024], "tables.bin", i * size) for i in range(count)}
    save(path, nodes, inputs, [tensor("y", FLOAT, [1, 1024])], stored)
    with open(path.with_name("tables.bin"), "wb") as file:
        file.truncate(count * size)
        for seed in range(count * filled):
            np.random.default_rng(seed).random(rows * 1024, np.float32).tofile(file)
    return path


def real_resnet50(path, safetensors_file):
    """The checker's ResNet-50 graph, with the weights of microsoft/resnet-50 in place of the seeded ones."""
    from safetensors.numpy import load_file

    from mxr_cache.check.resnet import build_resnet50

    layers = ["resnet.embedder.embedder"]
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            parts = ["shortcut"] * (block == 0) + ["layer.0", "layer.1", "layer.2"]
            layers += [f"resnet.encoder.stages.{stage}.layers.{block}.{part}" for part in parts]
    fields = ["convolution.weight", *(f"normalization.{f}" for f in ("weight", "bias", "running_mean", "running_var"))]
    names = [f"{layer}.{field}" for layer in layers for field in fields] + ["classifier.1.weight", "classifier.1.bias"]
    trained = load_file(safetensors_file)
    assert set(names) == {name for name in trained if not name.endswith("num_batches_tracked")}
    build_resnet50(path)
    model = onnx.load(path)
    for initializer, name in zip(model.graph.initializer, names, strict=True):
        assert tuple(initializer.dims) == trained[name].shape, name
        initializer.raw_data = trained[name].tobytes()
    onnx.save(model, path)
    return path


def scale(path, k, batch=1, cpu_node=False):
    """Ones in, k out; or k * k, with a node in front that MIGraphX lacks."""
    nodes = [node("MatMul", ["scaled" if cpu_node else "x", "w"], ["t"]), node("Relu", ["t"], ["y"])]
    if cpu_node:
        nodes.insert(0, node("Scaler", ["x"], ["scaled"], domain="ai.onnx.ml", scale=[float(k)], offset=[0.0]))
    ends = [tensor("x", FLOAT, [batch, 4])], [tensor("y", FLOAT, [batch, 4])]
    proto = onnx.load(save(path, nodes, *ends, {"w": np.eye(4, dtype="f") * k}))
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    if cpu_node:  # onnxruntime cannot infer this shape, and the partition behind it would count as open
        proto.graph.value_info.append(tensor("scaled", FLOAT, [batch, 4]))
    path.write_bytes(proto.SerializeToString())
    return path


def branches(path, then_name, else_name):
    """-2x if the input `which` is true, and else 2|x|."""

    def branch(op, name):
        nodes = [node(op, ["x"], [f"{name} inner"]), node("Add", [f"{name} inner", f"{name} inner"], [name])]
        return helper.make_graph(nodes, op, [], [tensor(name, FLOAT, [1, 4])])

    choice = node("If", ["which"], ["y"], then_branch=branch("Neg", then_name), else_branch=branch("Abs", else_name))
    inputs = [tensor("x", FLOAT, [1, 4]), tensor("which", TensorProto.BOOL, [1])]
    return save(path, [choice], inputs, [tensor("y", FLOAT, [1, 4])])


def compressed(path, rows=8):
    """dense() on the rows that a mask keeps. MIGraphX has no Compress, so the data decides its partition's shape."""
    nodes = [
        node("Compress", ["x", "mask"], ["a"], axis=0),
        node("MatMul", ["a", "w"], ["b"]),
        node("Relu", ["b"], ["y"]),
    ]
    inputs = [tensor("x", FLOAT, [rows, 32]), tensor("mask", TensorProto.BOOL, [rows])]
    return save(path, nodes, inputs, [tensor("y", FLOAT, [None, 16])], {"w": weights(0)})


def with_default(path, batch=1):
    """y = x * k, where the input k has an initializer of twos."""
    inputs = [tensor("x", FLOAT, [batch, 4]), tensor("k", FLOAT, [4])]
    nodes = [node("Mul", ["x", "k"], ["t"]), node("Relu", ["t"], ["y"])]
    return save(path, nodes, inputs, [tensor("y", FLOAT, [batch, 4])], {"k": np.full(4, 2, np.float32)})


def two_outputs(path, shape=(2, 4)):
    """The smallest model whose outputs AMD's plugin code has returned under each other's names."""
    nodes = [node("Mul", ["x", "z"], ["n0"]), node("Mul", ["n0", "x"], ["n1"]), node("Mul", ["z", "n0"], ["n2"])]
    inputs, outputs = ([tensor(name, FLOAT, shape) for name in names] for names in ("xz", ["n2", "n1"]))
    return save(path, nodes, inputs, outputs)


def conv(path, seed=0, batch="N", external=False):
    kernel = np.random.default_rng(seed).standard_normal((8, 8, 3, 3), np.float32)
    nodes = [node("Conv", ["x", "w"], ["t"], pads=[1] * 4), node("Relu", ["t"], ["y"])]
    ends = [tensor("x", FLOAT, [batch, 8, 8, 8])], [tensor("y", FLOAT, [batch, 8, 8, 8])]
    save(path, nodes, *ends, {"w": external_tensor("w", kernel.shape, "weights.bin") if external else kernel})
    if external:
        kernel.tofile(path.with_name("weights.bin"))
    return path


def random_graph(path, seed, batch=2):
    """A few element-wise nodes, of which two or more are outputs, in any order."""
    rng, names, nodes = np.random.default_rng(seed), ["x", "z"], []
    for number in range(rng.integers(3, 8)):
        op = str(rng.choice(["Add", "Mul", "Sub", "Tanh", "Relu", "Abs"]))
        nodes.append(node(op, rng.choice(names, 2 if op in ("Add", "Mul", "Sub") else 1).tolist(), [f"n{number}"]))
        names.append(f"n{number}")
    chosen = rng.permutation(names[2:])[: rng.integers(2, 4)].tolist()
    return save(path, nodes, *([tensor(name, FLOAT, [batch, 4]) for name in group] for group in ("xz", chosen)))


def detector(path, seed, offset=-22.0):
    """One output: four columns of boxes in pixels, and four of scores. The seed is that of the scores' head alone."""
    nodes = [
        node("MatMul", ["x", "body"], ["boxes"]),
        node("MatMul", ["x", "head"], ["logits"]),
        node("Add", ["logits", "offset"], ["low"]),
        node("Sigmoid", ["low"], ["scores"]),
        node("Concat", ["boxes", "scores"], ["y"], axis=1),
    ]
    body, head = (np.random.default_rng(n).standard_normal((16, 4), np.float32) for n in (99, seed))
    stored = {"body": body * 50, "head": head / 4, "offset": np.float32(offset)}
    return save(path, nodes, [tensor("x", FLOAT, [32, 16])], [tensor("y", FLOAT, [32, 8])], stored)


def doubling_loop(path):
    """It doubles a whole number three times."""
    whole, flag = TensorProto.INT64, TensorProto.BOOL
    nodes = [node("Identity", ["go"], ["go on"]), node("Add", ["value", "value"], ["doubled"])]
    inputs = [tensor("turn", whole, []), tensor("go", flag, []), tensor("value", whole, [1])]
    body = helper.make_graph(nodes, "body", inputs, [tensor("go on", flag, []), tensor("doubled", whole, [1])])
    nodes = [node("Loop", ["turns", "always", "x"], ["t"], body=body), node("Abs", ["t"], ["y"])]
    constants = {"turns": np.int64(3), "always": np.bool_(True)}
    return save(path, nodes, [tensor("x", whole, [1])], [tensor("y", whole, [1])], constants)


def quantized(path):
    """dense(), on an input that is rounded to 8 bits."""
    nodes = [
        node("QuantizeLinear", ["x", "step"], ["q"]),
        node("DequantizeLinear", ["q", "step"], ["d"]),
        node("MatMul", ["d", "w"], ["y"]),
    ]
    ends = [tensor("x", FLOAT, [1, 32])], [tensor("y", FLOAT, [1, 16])]
    return save(path, nodes, *ends, {"w": weights(0), "step": np.float32(0.02)})
