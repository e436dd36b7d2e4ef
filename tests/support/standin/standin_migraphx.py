"""What real MIGraphX does otherwise than the CPU. test_amd_behaviour.py holds this file and the real one to it."""

import os

from onnxruntime.capi.onnxruntime_pybind11_state import EPFail

FAILED_CALL = "[ONNXRuntimeError] : 11 : EP_FAIL : Failed to call function"
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")
INT = 2  # AttributeProto's type
FLOAT = 1


def fail(cause):
    """Every error has one text, and its cause goes to stderr."""
    os.write(2, f"migraphx_program: Error: {cause}\n".encode())
    raise EPFail(FAILED_CALL)


def taken(model):
    unsupported = os.environ.get("STANDIN_UNSUPPORTED", "").split(",")
    return [node for node in model.graph.node if node.op_type not in unsupported]


def parse(model):
    """Refuse what its parser does, and rewrite what it computes in its own way."""
    inputs = {value.name for value in model.graph.input} - {tensor.name for tensor in model.graph.initializer}
    for node in taken(model):
        if node.op_type == "CumSum" and node.input[1] in inputs:
            fail("PARSE_PREFIX_SCAN: axis - dynamic shape not supported")
        if node.op_type == "Reshape" and node.input[1] in inputs:
            fail("SHAPE: lens() called on a dynamic shape")
        if node.op_type == "If" and len({str(branch.g.output[0].type) for branch in node.attribute}) > 1:
            fail("PARSE_IF: then and else sub_grahps must have same output shapes!")
        if node.op_type in RANDOM and not any(attribute.name == "seed" for attribute in node.attribute):
            node.attribute.add(name="seed", type=FLOAT, f=1)
        if node.op_type == "NonZero":
            fill_to_the_largest_size(model.graph, node)
        if node.op_type == "Softplus":
            overflow_in_exp(model.graph, node)


def fill_to_the_largest_size(graph, node):
    name, node.output[0] = node.output[0], f"{node.output[0]} found"
    graph.node.add(op_type="Size", input=node.input, output=[f"{name} most"])
    graph.node.add(op_type="Shape", input=node.output, output=[f"{name} count"]).attribute.add(
        name="start", type=INT, i=1
    )
    graph.node.add(op_type="Sub", input=[f"{name} most", f"{name} count"], output=[f"{name} missing"])
    graph.initializer.add(name=f"{name} zeros", data_type=7, dims=[3], int64_data=[0, 0, 0])
    pads = graph.node.add(op_type="Concat", input=[f"{name} zeros", f"{name} missing"], output=[f"{name} pads"])
    pads.attribute.add(name="axis", type=INT, i=0)
    graph.node.add(op_type="Pad", input=[node.output[0], f"{name} pads"], output=[name])


def overflow_in_exp(graph, node):
    name, node.op_type, node.output[0] = node.output[0], "Exp", f"{node.output[0]} exp"
    graph.initializer.add(name=f"{name} one", data_type=1, float_data=[1])
    graph.node.add(op_type="Add", input=[node.output[0], f"{name} one"], output=[f"{name} sum"])
    graph.node.add(op_type="Log", input=[f"{name} sum"], output=[name])


def draws_once(model):
    """Its random numbers are constants, as a seeded session's first ones are."""
    return any(node.op_type in RANDOM for node in taken(model))


def run_loaded(model):
    if any(node.op_type in ("Loop", "Scan") for node in taken(model)):
        fail("Incorrect shape for parameter")
