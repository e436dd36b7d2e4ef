"""The comparison with the CPU: each allowance from both sides."""

import numpy as np
import pytest
from onnx import TensorProto
from support.models import FLOAT, node, save, tensor

from mxr_cache.graph.model import read_model
from mxr_cache.provider.reference import CpuReference
from mxr_cache.provider.setup import CPU, Provider, Setup

FP16 = {"ep.migraphx.fp16_enable": "1"}
WRONG = {
    "1.5 times": lambda y: y * np.float32(1.5),
    "zeros": np.zeros_like,
    "NaN": lambda y: np.full_like(y, np.nan),
    "one infinity": lambda y: np.where(np.arange(y.size).reshape(y.shape) == 0, np.float32(np.inf), y),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def half(array):
    return array.astype(np.float16).astype(np.float32)


class Case:
    """A model with the input x and the outputs that are named, and the CPU's answers for one feed."""

    def __init__(self, folder, nodes, x, weights=None, options=None, outputs=("y",), kind=FLOAT):
        x_kind = TensorProto.INT64 if x.dtype == np.int64 else FLOAT
        ends = [tensor("x", x_kind, x.shape)], [tensor(name, kind, None) for name in outputs]
        path = save(folder / "model.onnx", nodes, *ends, weights)
        self.cpu = CpuReference(read_model(path), path, Setup(Provider(CPU), options or {}), {})
        self.x, self.expected = x, self.cpu.run({"x": x})
        self.y = self.expected[outputs[0]]

    def on(self, x):
        return self.cpu.run({"x": x.astype(self.x.dtype)})["y"]

    def judge(self, **actual):
        return self.cpu.judge({"x": self.x}, self.expected, actual)

    def accepts(self, y):
        return self.judge(y=y).match.verdict in ("identical", "close")


def plain(folder):
    case = Case(folder, [node("MatMul", ["x", "w"], ["y"])], normal(4, 32), {"w": normal(32, 16, seed=1)})
    return case, case.y * (1 + 4e-3 * np.sign(normal(4, 16)))


def in_fp16(folder):
    w = normal(256, 16, seed=1)
    case = Case(folder, [node("MatMul", ["x", "w"], ["y"])], normal(4, 256), {"w": w}, FP16)
    return case, half(half(case.x) @ half(w))


def confident_softmax(folder):
    case = Case(folder, [node("Softmax", ["x"], ["y"])], np.float32([[21, 0]] * 6), options=FP16)
    assert 0 < case.y[0, 1] < 1e-9 and half(case.y)[0, 1] == 0
    return case, half(case.y)


def quantized(folder):
    nodes = [
        node("MatMul", ["x", "w"], ["t"]),
        node("QuantizeLinear", ["t", "step", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["y"]),
    ]
    case = Case(
        folder, nodes, normal(8, 32), {"w": normal(32, 16, seed=1), "step": np.float32(0.5), "zero": np.int8(0)}
    )
    return case, case.on(case.x + 5e-3 * normal(8, 32, seed=2))


def quantized_with_tokens(folder):
    nodes = [
        node("Gather", ["table", "x"], ["t"]),
        node("DynamicQuantizeLinear", ["t"], ["q", "step", "zero"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["y"]),
    ]
    case = Case(folder, nodes, np.arange(8), {"table": normal(8, 64)})
    return case, case.y + 0.15 * normal(8, 64, seed=3)  # as far as int8 MiniLM gets from itself


def ill_conditioned(folder):
    nodes = [node("Mul", ["x", "large"], ["t"]), node("Sin", ["t"], ["y"])]
    case = Case(folder, nodes, 1 + abs(normal(8, 64)), {"large": np.float32(3e5)})
    return case, case.on(np.nextafter(case.x, np.float32(9)))


def ill_conditioned_with_tokens(folder):
    nodes = [node("Gather", ["table", "x"], ["r"]), node("Mul", ["r", "large"], ["t"]), node("Sin", ["t"], ["y"])]
    table = 1 + abs(normal(8, 64))
    case = Case(folder, nodes, np.arange(8), {"table": table, "large": np.float32(3e5)})
    return case, np.sin(np.nextafter(table, np.float32(9)) * np.float32(3e5))


@pytest.mark.parametrize(
    "make",
    [plain, in_fp16, confident_softmax, quantized, quantized_with_tokens, ill_conditioned, ill_conditioned_with_tokens],
)
def test_honest_rounding_passes_and_wrong_values_do_not(make, tmp_path):
    case, honest = make(tmp_path)
    assert not np.array_equal(honest, case.y) and case.accepts(honest)
    assert [name for name, spoil in WRONG.items() if case.accepts(spoil(honest))] == []


def test_a_model_that_is_not_quantized_gets_no_such_allowance(tmp_path):
    case, _ = plain(tmp_path)
    assert not case.accepts(case.y + 0.15 * case.y.std() * normal(4, 16, seed=3))


def test_wrong_scores_do_not_hide_beside_large_boxes(tmp_path):
    scale = np.float32([600] * 4 + [0.5] * 4)
    case = Case(tmp_path, [node("Mul", ["x", "scale"], ["y"])], 1 + abs(normal(64, 8)), {"scale": scale}, FP16)
    assert case.accepts(half(case.y)) and not case.accepts(half(case.y) * (scale > 1))


def detections(folder, anchors, is_quantized):
    """4 boxes in pixels and 80 scores for each anchor. Returns the case, and an honest GPU's output."""
    nodes = [
        node("QuantizeLinear", ["x", "step", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "step", "zero"], ["d"]),
    ]
    nodes = [*nodes[: 2 * is_quantized], node("Sigmoid", ["d" if is_quantized else "x"], ["s"])]
    scale = np.float32([600] * 4 + [0.2] * 80).reshape(84, 1)
    stored = {"step": np.float32(0.05), "zero": np.int8(0), "scale": scale}
    case = Case(folder, [*nodes, node("Mul", ["s", "scale"], ["y"])], normal(1, 84, anchors), stored)
    return case, case.on(case.x * (1 + 2e-3 * normal(1, 84, anchors, seed=4)))


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(("anchors", "part"), [(100, np.s_[:, 4:]), (100, np.s_[:, 40]), (1, np.s_[:, 4:])])
@pytest.mark.parametrize("factor", [0, 2])
def test_a_lost_part_does_not_hide_beside_large_boxes(tmp_path, is_quantized, anchors, part, factor):
    case, output = detections(tmp_path, anchors, is_quantized)
    assert not np.array_equal(output, case.y) and case.accepts(output)
    output[part] *= factor
    assert not case.accepts(output)


@pytest.mark.parametrize("factor", [0.6, 1.45])
def test_quantized_scores_may_not_all_shrink_or_grow(tmp_path, factor):
    case, output = detections(tmp_path, 100, is_quantized=True)
    output[:, 4:] *= factor
    assert not case.accepts(output)


@pytest.mark.parametrize("kind", [TensorProto.INT64, FLOAT])
def test_another_class_passes_only_where_the_scores_nearly_tie(kind, tmp_path):
    scores = np.zeros((2, 1000), np.float32)
    scores[0, [900, 950]], scores[1, [900, 901]] = (5, 5 - 1e-6), (5, 4)
    nodes = [node("ArgMax", ["x"], ["class"], axis=1, keepdims=0), node("Cast", ["class"], ["y"], to=kind)]
    case = Case(tmp_path, nodes, scores, kind=kind)
    verdicts = [case.accepts(np.array(y, case.y.dtype)) for y in ([900, 900], [950, 900], [901, 900], [900, 901])]
    assert verdicts == [True, True, False, False]


def test_many_labels_may_tip_in_fp16_but_not_all_move_on(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["t"]), node("ArgMax", ["t"], ["y"], axis=1)]
    w = normal(64, 21, seed=1)
    case = Case(tmp_path, nodes, normal(20_000, 64), {"w": w}, FP16, kind=TensorProto.INT64)
    honest = half(half(case.x) @ half(w)).argmax(axis=1, keepdims=True)
    assert not np.array_equal(honest, case.y) and case.accepts(honest) and not case.accepts(honest + 1)


def test_a_random_output_is_not_compared_but_the_others_are_and_nan_is_never_excused(tmp_path):
    nodes = [node("RandomNormalLike", ["x"], ["y"]), node("Neg", ["x"], ["z"])]
    case = Case(tmp_path, nodes, normal(4, 8), outputs=("y", "z"))
    other, z = normal(4, 8, seed=5), case.expected["z"]
    judged = [case.judge(y=other, z=z), case.judge(y=other, z=z * 1.5), case.judge(y=other * np.nan, z=z)]
    assert [judgement.match.verdict for judgement in judged] == ["inconclusive", "different", "different"]


@pytest.mark.parametrize("factor", [3, 1.002])
def test_exchanged_outputs_are_named_even_if_they_are_nearly_alike(factor, tmp_path):
    nodes = [node("Neg", ["x"], ["y"]), node("Mul", ["y", "factor"], ["z"])]
    case = Case(tmp_path, nodes, normal(4, 8), {"factor": np.float32(factor)}, outputs=("y", "z"))
    y, z = case.expected.values()
    assert case.judge(y=y, z=z).exchanged == []
    assert (case.judge(y=z, z=y).exchanged, case.judge(y=z, z=y).match.verdict) == (["y", "z"], "different")


def test_a_scalar_may_come_back_with_dimensions_of_one_but_no_other_shape_passes(tmp_path):
    case = Case(tmp_path, [node("ReduceSum", ["x"], ["y"], keepdims=0)], normal(4, 8))
    assert [case.accepts(case.y.reshape(shape)) for shape in ((), (1,), (1, 1))] == [True] * 3
    assert not case.accepts(np.repeat(case.y, 2))


def test_bfloat16_inputs_and_outputs_are_compared_as_float32(tmp_path):
    nodes = [node("Cast", ["x"], ["a"], to=FLOAT), node("Neg", ["a"], ["b"]), node("Cast", ["b"], ["y"], to=16)]
    path = save(tmp_path / "model.onnx", nodes, [tensor("x", 16, [2])], [tensor("y", 16, [2])])
    cpu, feed = CpuReference(read_model(path), path, Setup(Provider(CPU), {}), {}), {"x": np.float32([1.5, -3])}
    expected = cpu.run(feed)
    assert expected["y"].tolist() == [-1.5, 3]
    assert cpu.judge(feed, expected, {"y": expected["y"] * 1.5}).match.verdict == "different"
