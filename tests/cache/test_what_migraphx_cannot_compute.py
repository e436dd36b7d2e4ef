"""A program has fixed sizes and no source of chance. Models that need either are refused, and no others."""

from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from caller import agrees_with_cpu, write_model
from support import models
from support.harness import programs

from mxr_cache import UserError
from mxr_cache.graph.limits import Unfit, find_unfit

X = np.float32([0, 5, 0, 6])
BRANCHES = (
    "If<then_branch = a () => (float[4] p) {{ p = Relu(x) }}, else_branch = b () => (float[{}] q) {{ q = {} }}>(c)"
)
REFUSED = {
    "NonZero": ("(float[N] x) => (int64[1, ?] y)", "t = Abs(x) y = NonZero(t)", {"x": X + 1}),
    "Compress": (
        "(float[4] x, bool[4] mask) => (float y)",
        "k = Compress(x, mask) t = Abs(k) y = ReduceMean<keepdims=0>(t)",
        {"x": X, "mask": X >= 0},
    ),
    "NonMaxSuppression": (
        "(float[1, 3, 4] boxes, float[1, 1, 3] scores) => (int64[?, 3] y) <int64[1] most = {3}>",
        "s = Sigmoid(scores) y = NonMaxSuppression(boxes, s, most)",
        {"boxes": np.arange(12, dtype="f").reshape(1, 3, 4), "scores": np.ones((1, 1, 3), "f")},
    ),
    "Reshape": (
        "(float[4] x, int64[2] sizes) => (float[?, ?] y)",
        "r = Relu(x) t = Reshape(r, sizes) y = Softmax(t)",
        {"x": X, "sizes": np.array([2, 2])},
    ),
    "If": (
        "(float[4] x, bool[1] c) => (float[?] y)",
        "y = " + BRANCHES.format(8, "Concat<axis=0>(x, x)"),
        {"x": X, "c": np.array([True])},
    ),
    "RandomNormalLike": ("(float[4] x) => (float[4] y)", "r = RandomNormalLike(x) y = Add(x, r)", {"x": X}),
}
ACCEPTED = {
    "branches of one size": (
        "(float[4] x, bool[1] c) => (float[4] y)",
        "y = " + BRANCHES.format(4, "Neg(x)"),
        {"x": X, "c": np.array([False])},
    ),
    "a Reshape from Shape": (
        "(float[N] x) => (float[N] y)",
        "s = Shape(x) r = Relu(x) t = Reshape(r, s) y = Tanh(t)",
        {"x": X},
    ),
}


@pytest.mark.parametrize("options", [{}, {"disable_caching": "1"}], ids=["cached", "uncached"])
@pytest.mark.parametrize("operator", REFUSED)
def test_the_refusal_names_the_operator_and_the_cure(start, amd, cache, operator, options):
    signature, nodes, feed = REFUSED[operator]
    model = write_model(Path("m.onnx"), signature, nodes)
    with pytest.raises(UserError, match=f"MIGraphX cannot compute.*{operator}.*Export the model"):
        start(amd.with_env(STANDIN_UNSUPPORTED="Compress"), model, batches=[], options=options).run(**feed)
    assert not programs(cache)


@pytest.mark.parametrize("name", ACCEPTED)
def test_sizes_that_follow_from_the_shapes_stay_on_the_gpu(start, amd, cache, name):
    signature, nodes, feed = ACCEPTED[name]
    model = write_model(Path("m.onnx"), signature, nodes)
    assert agrees_with_cpu(start(amd, model, batches=[]).session, model, feed) and programs(cache)


def test_a_size_that_values_decide_is_fine_on_the_cpu_behind_the_gpu(start, standin, cache):
    model = write_model(Path("m.onnx"), "(float[4] x) => (int64[1, ?] y)", "r = Relu(x) t = Abs(r) y = NonZero(t)")
    seen = start(standin.with_env(STANDIN_UNSUPPORTED="NonZero"), model, batches=[])
    assert [seen.run(x=x) for x in (X + 1, X)] == [[[0, 1, 2, 3]], [[1, 3]]] and len(programs(cache)) == 1


def unfit_operators(signature, nodes, functions=""):
    header = '<ir_version: 8, opset_import: ["": 17, "own": 1]>'
    proto = onnx.parser.parse_model(f"{header} graph {signature} {{ {nodes} }} {functions}")
    return {operator for _, operator in find_unfit(proto, {"x": (4,), "n": (1,)}).reasons}


@pytest.mark.parametrize(
    ("nodes", "operators"),
    [
        ("k = NonZero(x) s = ReduceMax(k) f = Cast<to=1>(s) y = Add(x, f)", {"NonZero", "ReduceMax"}),
        ("k = NonZero(x) s = Shape(k) y = Expand(x, s)", {"NonZero", "Shape", "Expand"}),
        ("v, i = TopK(x, n) y = Relu(v)", {"TopK", "Relu"}),
        ("k = Constant<value_ints=[2]>() y, i = TopK(x, k)", set()),
        ("p = Constant<value_ints=[1, 1]>() v = ReduceMax<keepdims=0>(x) y = Pad(x, p, v)", set()),
        ("s = Shape(x) c = ConstantOfShape(s) k = NonZero(c) y = Gather(x, k)", set()),
        ("r = RandomUniformLike(x) y = Add(x, r)", {"RandomUniformLike"}),
    ],
)
def test_only_what_a_varying_size_reaches_is_unfit(nodes, operators):
    assert unfit_operators("(float[N] x, int64[1] n) => (float[?] y)", nodes) == operators


def test_a_declared_shape_and_a_function_hide_nothing():
    function = '<domain: "own", opset_import: ["": 17]> Found (a) => (b) { b = NonZero(a) }'
    signature = "(float[4] x) => (int64[1, 4] y) <int64[1, 4] k>"
    assert unfit_operators(signature, "k = own.Found(x) y = Abs(k)", function) == {"NonZero", "Abs"}


def test_an_unfit_node_that_was_fused_into_one_of_the_providers_is_found():
    front, unfit, fused = ("", "Relu"), ("", "MatMul"), ("MatMul/Add", "Gemm")
    graph = Unfit({unfit: "why"}, frozenset([front, unfit]))
    assert [
        graph.refusal(taken, left) for taken, left in [({front}, {fused}), ({fused}, {unfit}), ({fused}, set())]
    ] == [None, None, "why"]


def test_a_loop_that_is_wrong_once_loaded_is_named(start, amd, cache):
    with pytest.raises(UserError, match="MIGraphX saves a Loop wrongly"):
        start(amd, models.doubling_loop(Path("m.onnx")), batches=[], children=True)
    assert not programs(cache)


def test_an_operator_that_the_parser_refuses_is_named_as_migraphx_names_it(start, standin):
    model = write_model(
        Path("m.onnx"), "(float[2, 2] x, int64[1] axis) => (float[2, 2] y)", "t = Relu(x) y = CumSum(t, axis)"
    )
    with pytest.raises(UserError, match=r"PARSE_PREFIX_SCAN.*export the model without it") as raised:
        start(standin, model, batches=[], children=True)
    assert "disk" not in str(raised.value) and "driver" not in str(raised.value)
