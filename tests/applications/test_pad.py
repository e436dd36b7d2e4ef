"""pad: a few sizes serve every input length, and padding that changes the answers is refused."""

import queue

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest
from applications.helpers import (
    assert_same,
    command,
    encoder,
    image,
    image_filter,
    last_answerer,
    listed,
    plain_session,
    programs,
    sentence,
)
from support import harness, models
from support.models import FLOAT, node, tensor

from mxr_cache import UserError
from mxr_cache.building.proof import Prover

PAD = {"sequence_length": [16, 4, 8]}


@pytest.fixture
def text_model(tmp_path):
    return encoder(tmp_path / "encoder.onnx")


def assert_as_on_the_cpu(session, model, feeds, names=None):
    plain = plain_session(model)
    for feed in feeds:
        assert_same(session.run(names, feed), plain.run(names, feed))
        assert last_answerer(session) == "gpu"


def along_n(path, nodes, outputs, weights=None):
    """A model of the input x [N, 4]."""
    ends = [tensor(name, FLOAT, shape) for name, shape in outputs.items()]
    return models.save(path, nodes, [tensor("x", FLOAT, ["N", 4])], ends, weights)


def rows(count):
    return {"x": np.random.default_rng(count).random((count, 4), np.float32) + 1}


@pytest.mark.version
def test_three_programs_serve_every_length_also_at_the_next_start(amd, waiting, text_model, cache, capsys, log):
    for _ in range(2):
        assert_as_on_the_cpu(waiting(amd, text_model, pad=PAD), text_model, map(sentence, range(1, 17)))
    assert sorted(entry["shapes"]["input_ids"][1] for entry in listed(capsys, cache)) == [4, 8, 16]
    assert amd.events("compile") == 3 and not log.warnings


def test_every_size_stays_loaded(amd, waiting, open_model):
    session, sizes = waiting(amd, open_model, pad={"N": range(1, 7)}), range(1, 7)
    feeds = [{"x": np.ones((size, 32), np.float32)} for size in sizes]
    assert_as_on_the_cpu(session, open_model, feeds)
    loads = amd.events("load")
    assert_as_on_the_cpu(session, open_model, feeds)
    assert amd.events("load") == loads


def test_a_larger_input_runs_at_its_own_size(amd, waiting, text_model, cache, capsys):
    assert_as_on_the_cpu(waiting(amd, text_model, pad=PAD), text_model, [sentence(17)])
    assert [entry["shapes"]["input_ids"] for entry in listed(capsys, cache)] == [[1, 17]]


def test_several_dimensions(amd, waiting, tmp_path):
    model = image_filter(tmp_path / "model.onnx")
    session = waiting(amd, model, pad={"height": [8], "width": [8, 12]})
    assert_as_on_the_cpu(session, model, [image(*sides) for sides in [(3, 5), (8, 2), (7, 7), (8, 8), (2, 9), (8, 12)]])
    assert amd.events("compile") == 2


def test_the_batch_and_the_sequence(amd, waiting, text_model):
    session = waiting(amd, text_model, pad={"batch_size": 4, "sequence_length": [4]})
    assert_as_on_the_cpu(session, text_model, [sentence(length, batch) for length in (1, 3, 4) for batch in (1, 3, 4)])
    assert amd.events("compile") == 1


def test_only_the_axes_that_follow_the_dimension_are_cut(amd, waiting, tmp_path):
    """Each output has an axis of 4, the padded size, and none says which axis is N."""
    nodes = [node("Transpose", ["x"], ["turned"]), node("MatMul", ["x", "turned"], ["pairs"])]
    nodes += [node("MatMul", ["turned", "pairs"], ["mixed"])]
    model = along_n(tmp_path / "model.onnx", nodes, {"pairs": [None, None], "mixed": [None, None]})
    session = waiting(amd, model, pad={"N": [4]})
    for names in (None, ["mixed"], ["mixed", "pairs"]):
        assert_as_on_the_cpu(session, model, map(rows, (3, 1, 4)), names)


def test_lists_are_padded_like_arrays_and_the_callers_inputs_stay_as_they_were(amd, waiting, text_model):
    session, arrays = waiting(amd, text_model, pad=PAD), sentence(5)
    lists = {name: array.tolist() for name, array in arrays.items()}
    assert_as_on_the_cpu(session, text_model, [lists, arrays])
    assert np.shape(lists["input_ids"]) == arrays["input_ids"].shape == (1, 5) and amd.events("compile") == 1


def test_run_async_is_padded_too(amd, waiting, text_model):
    session, results = waiting(amd, text_model, pad=PAD), queue.Queue()
    for length in (5, 6):
        session.run_async(None, sentence(length), lambda outputs, *_: results.put(outputs), None)
        assert_same(results.get(timeout=60), plain_session(text_model).run(None, sentence(length)))
    assert amd.events("compile") == 1


def test_ort_values_run_at_their_own_size(standin, waiting, text_model):
    feed = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in sentence(5).items()}
    (output,) = waiting(standin, text_model, pad=PAD).run_with_ort_values(None, feed)
    assert_same([output.numpy()], plain_session(text_model).run(None, sentence(5)))


def test_what_warm_stored_is_checked_for_padding_with_no_compile(amd, here, waiting, text_model, cache, capsys):
    here(amd)
    flags = "--model", text_model, "--cache-dir", cache, "--dim", "sequence_length=4,8,16", *amd.flags
    assert command(capsys, "warm", *flags).code == 0
    session = waiting(amd, text_model, pad=PAD, only_if_cached=True)
    assert_as_on_the_cpu(session, text_model, map(sentence, (3, 7, 11)))
    assert_as_on_the_cpu(waiting(amd, text_model, only_if_cached=True), text_model, [sentence(8)])
    assert amd.events("compile") == len(programs(cache)) == 3


def summary(operator, **attributes):
    nodes = [node("Neg", ["x"], ["t"]), node(operator, ["t"], ["y"], **attributes)]
    return lambda path: along_n(path, nodes, {"y": [None, None]})


def class_of_the_mean(path):
    """Most inputs get class 0, padded or not."""
    nodes = [
        node("ReduceMean", ["x"], ["mean"], axes=[0]),
        node("Add", ["mean", "bias"], ["scores"]),
        node("ArgMax", ["scores"], ["best"], axis=1),
        node("Cast", ["best"], ["y"], to=FLOAT),
    ]
    return along_n(path, nodes, {"y": [1, 1]}, {"bias": np.float32([1, 0, 0, 0])})


def quantized_edge(path):
    """Only the last step changes, by less than quantization may change the whole."""
    nodes = [
        node("Conv", ["x", "w", "bias"], ["a"], pads=[1, 1]),
        node("Conv", ["a", "w"], ["b"], pads=[1, 1]),
        node("QuantizeLinear", ["b", "scale"], ["c"]),
        node("DequantizeLinear", ["c", "scale"], ["y"]),
    ]
    stored = {"w": np.full((1, 1, 3), 0.3, np.float32), "bias": np.float32([2]), "scale": np.float32(0.02)}
    return models.save(path, nodes, *([tensor(name, FLOAT, [1, 1, "N"])] for name in "xy"), stored)


def from_text(signature, nodes):
    def make(path):
        onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {nodes} }}'), path)
        return path

    return make


ATTENTION = "s = Gemm<transB=1>(x, x) {} a = Softmax(m) y = MatMul(a, x)"
MASK_MEANS_IGNORE = from_text(
    "(float[N, 4] x, bool[1, N] mask) => (float[N, 4] y) <float one = {1}, float zero = {0}>",
    "low = Log(zero) " + ATTENTION.format("m = Where(mask, low, s)"),
)
LAST_TOKEN = from_text(
    "(float[N, 4] x, int64[N] mask) => (float[4] y) <int64 end = {-1}>",
    "last = Gather(mask, end) left = Cast<to=9>(last) count = ReduceSum<keepdims=0>(mask) counted = Add(count, end) "
    "place = Where(left, end, counted) y = Gather(x, place)",
)
UNNAMED_MASK = from_text(
    "(float[N, 4] x, int64[N] input_1) => (float[4] y) <int64 end = {-1}, int64 one = {1}>",
    "kept = Min(input_1, one) last = Gather(kept, end) left = Cast<to=9>(last) count = ReduceSum<keepdims=0>(kept) "
    "counted = Add(count, end) place = Where(left, end, counted) y = Gather(x, place)",
)
CENTERING = "m = ReduceMean<axes=[0]>(x) k = Mul(m, c) y = Sub(x, k)"
CENTERS_IF_SET = from_text("(float[N, 4] x, int64[1] flag) => (float[N, 4] y)", "c = Cast<to=1>(flag) " + CENTERING)
CENTERS_UNLESS_SET = from_text(
    "(float[N, 4] x, bool flag) => (float[N, 4] y)", "n = Not(flag) c = Cast<to=1>(n) " + CENTERING
)
MINUS_THE_MAXIMUM = from_text("(float[N, 4] x) => (float[N, 4] y)", "m = ReduceMax(x) y = Sub(x, m)")
A_SLIGHT_MEAN = from_text(
    "(float[N, 4] x) => (float[N, 4] y) <float k = {0.001}>", "m = ReduceMean(x) s = Mul(m, k) y = Add(x, s)"
)
A_STEADY_CLASS = from_text(
    "(float[N, 4] x) => (int64[1] y) <float[4] bias = {1000, 0, 0, 0}>",
    "m = ReduceMean<axes=[0], keepdims=0>(x) s = Add(m, bias) y = ArgMax(s)",
)


@pytest.mark.parametrize(
    ("make", "pad", "feed"),
    [
        pytest.param(lambda path: encoder(path, masked=False), PAD, sentence(7), id="no mask"),
        pytest.param(lambda path: encoder(path, masked=False), PAD, sentence(8), id="no mask, at a full size"),
        pytest.param(summary("ReduceMean", axes=[0]), {"N": [512]}, rows(511), id="a mean"),
        pytest.param(summary("ReduceMax", axes=[0]), {"N": [8]}, rows(5), id="a maximum"),
        pytest.param(summary("ReduceMax", axes=[0]), {"N": [16, 64]}, {"x": -rows(20)["x"]}, id="a long maximum"),
        pytest.param(class_of_the_mean, {"N": [16, 64]}, rows(20), id="a class"),
        pytest.param(quantized_edge, {"N": [16, 64]}, {"x": np.ones((1, 1, 20), np.float32)}, id="a quantized edge"),
        pytest.param(MASK_MEANS_IGNORE, {"N": [8]}, rows(5) | {"mask": np.zeros((1, 5), bool)}, id="an inverted mask"),
        pytest.param(LAST_TOKEN, {"N": [64]}, rows(40) | {"mask": np.int64([0] * 9 + [1] * 31)}, id="left padding"),
        pytest.param(LAST_TOKEN, {"N": [64]}, rows(40) | {"mask": np.ones(40, np.int64)}, id="left padding to come"),
        pytest.param(UNNAMED_MASK, {"N": [64]}, rows(40) | {"input_1": np.ones(40, np.int64)}, id="an unnamed mask"),
        pytest.param(CENTERS_IF_SET, {"N": [8]}, rows(5) | {"flag": np.int64([0])}, id="a number to come"),
        pytest.param(CENTERS_UNLESS_SET, {"N": [8]}, rows(5) | {"flag": np.array(True)}, id="a flag to come"),
        pytest.param(MINUS_THE_MAXIMUM, {"N": [8]}, rows(5), id="a quiet clip to come"),
        pytest.param(A_SLIGHT_MEAN, {"N": [8]}, rows(5), id="a thousandth"),
        pytest.param(A_STEADY_CLASS, {"N": [8]}, rows(5), id="a class that rarely tips"),
        pytest.param(summary("Softmax", axis=0), {"N": [8]}, rows(5), id="softmax"),
        pytest.param(lambda path: image_filter(path, layers=2), {"width": [64]}, image(4, 50), id="only the edge"),
    ],
)
def test_padding_that_changes_the_answers_is_refused(amd, waiting, tmp_path, cache, make, pad, feed):
    session = waiting(amd, make(tmp_path / "model.onnx"), pad=pad)
    with pytest.raises(UserError, match=f"changes the model's answers.*Leave '{next(iter(pad))}' out of `pad`"):
        session.run(None, feed)
    assert not programs(cache)


@pytest.mark.parametrize("nodes", ["t = Sub(x, x) y = Relu(t)", "t = Sub(x, x) y = Div(t, t)"], ids=["zeros", "NaN"])
def test_outputs_that_do_not_move_prove_nothing(amd, waiting, tmp_path, nodes):
    model = from_text("(float[N, 4] x) => (float[N, 4] y)", nodes)(tmp_path / "model.onnx")
    with pytest.raises(UserError, match="cannot be checked, since the CPU gave no numbers for 'y' that move"):
        waiting(amd, model, pad={"N": [8]}).run(None, rows(5))


def test_the_outputs_are_cut_back_also_where_the_provider_takes_no_node(standin, waiting, open_model):
    session = waiting(standin.with_env(STANDIN_UNSUPPORTED="MatMul,Relu"), open_model, pad={"N": [8]})
    assert session.run(None, {"x": np.ones((3, 32), np.float32)})[0].tolist() == models.expected(0, 3)


def test_one_proof_serves_every_size_and_every_start(amd, waiting, text_model, monkeypatch):
    waiting(amd, text_model, pad=PAD).run(None, sentence(3))
    monkeypatch.delattr(Prover, "prove")
    assert_as_on_the_cpu(waiting(amd, text_model, pad={"sequence_length": [5, 9]}), text_model, map(sentence, (4, 7)))


def test_padding_is_refused_where_chance_hides_what_it_does(amd, waiting, tmp_path):
    nodes = [node("RandomNormalLike", ["x"], ["noise"]), node("Add", ["x", "noise"], ["y"])]
    session = waiting(amd, along_n(tmp_path / "model.onnx", nodes, {"y": ["N", 4]}), pad={"N": [8]})
    with pytest.raises(UserError, match="Padding 'N' cannot be checked, since a random operator feeds"):
        session.run(None, rows(5))


def test_masked_attention_passes_when_the_first_input_is_padded_on_the_left(amd, waiting, tmp_path):
    nodes = [
        node("Gemm", ["x", "x"], ["scores"], transB=1),
        node("Sub", ["mask", "one"], ["hidden"]),
        node("Mul", ["hidden", "large"], ["penalty"]),
        node("Add", ["scores", "penalty"], ["masked"]),
        node("Softmax", ["masked"], ["shares"]),
        node("MatMul", ["shares", "x"], ["y"]),
    ]
    ends = [tensor("x", FLOAT, ["N", 4]), tensor("mask", FLOAT, [1, "N"])], [tensor("y", FLOAT, ["N", 4])]
    model = models.save(tmp_path / "model.onnx", nodes, *ends, {"one": np.float32(1), "large": np.float32(1e9)})
    feed = rows(10) | {"mask": np.float32([[0] * 2 + [1] * 8])}
    assert_as_on_the_cpu(waiting(amd, model, pad={"N": [16]}), model, [feed])


@pytest.mark.version
def test_a_length_and_a_divisor_beside_the_padded_input_do_not_fail_the_proof(amd, waiting, tmp_path):
    model = from_text(
        "(float[N, 4] x, int64[1] length, int64[1] step) => (float[1, 4] y) "
        "<int64 zero = {0}, int64 one = {1}, int64[1] second = {1}>",
        "shape = Shape(x) n = Gather(shape, zero) places = Range(zero, n, one) inside = Less(places, length) "
        "column = Unsqueeze(inside, second) low = Cast<to=1>(zero) e = Exp(x) part = Where(column, e, low) "
        "m = ReduceMax<axes=[0]>(part) twice = Add(step, step) q = Div(length, twice) k = Cast<to=1>(q) y = Add(m, k)",
    )(tmp_path / "model.onnx")
    feed = rows(5) | {"length": np.int64([5]), "step": np.int64([2])}
    assert_as_on_the_cpu(waiting(amd, model, pad={"N": [8]}), model, [feed])


def test_an_output_that_cannot_be_cut_back_is_refused(amd, waiting, tmp_path):
    nodes = [node("Relu", ["x"], ["t"]), node("Concat", ["t", "x"], ["y"], axis=0)]
    session = waiting(amd, along_n(tmp_path / "model.onnx", nodes, {"y": [None, 4]}), pad={"N": [8]})
    with pytest.raises(UserError, match="changes the model's answers"):
        session.run(None, rows(5))


def test_a_stored_program_does_not_excuse_the_padding_and_survives_its_refusal(amd, waiting, tmp_path):
    model = encoder(tmp_path / "model.onnx", masked=False)
    waiting(amd, model).run(None, sentence(8))
    with pytest.raises(UserError, match="changes the model's answers"):
        waiting(amd, model, pad=PAD).run(None, sentence(7))
    assert_as_on_the_cpu(waiting(amd, model, only_if_cached=True), model, [sentence(8)])
    assert amd.events("compile") == 1


def test_the_rounding_of_fp16_is_not_taken_for_a_change(amd, waiting, tmp_path):
    model = image_filter(tmp_path / "model.onnx")
    session = waiting(amd.with_env(ORT_MIGRAPHX_FP16_ENABLE=1), model, pad={"width": [8]})
    (output,), (exact,) = session.run(None, image(4, 5)), plain_session(model).run(None, image(4, 5))
    assert 0 < np.abs(output - exact).max() < 0.02


def test_the_cpu_provider_needs_no_padding(waiting, tmp_path):
    model = encoder(tmp_path / "model.onnx", masked=False)
    session = waiting(harness.CPU, model, pad=PAD)
    assert_same(session.run(None, sentence(5)), plain_session(model).run(None, sentence(5)))


@pytest.mark.parametrize(
    "feed",
    [
        {"input_ids": sentence(5)["input_ids"]},
        sentence(5) | {"attention_mask": np.ones((1, 6), np.int64)},
        sentence(5) | {"input_ids": np.ones((1, 5), np.float32)},
        sentence(5) | {"input_ids": np.ones(5, np.int64)},
        {"input_ids": [[1, 2], [3]], "attention_mask": [[1, 1], [1]]},
    ],
    ids=["missing", "unequal lengths", "type", "rank", "ragged"],
)
def test_padding_hides_no_mistake_of_the_caller(amd, at_once, text_model, feed):
    with pytest.raises(Exception) as expected:
        plain_session(text_model).run(None, feed)
    with pytest.raises(expected.type) as raised:
        at_once(amd, text_model, pad=PAD).run(None, feed)
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"pad": {"length": [8]}}, "no dimension 'length' for `pad`.*batch_size, sequence_length"),
        ({"pad": [16, 64]}, "`pad` must be a dict"),
        ({"pad": {"sequence_length": []}}, "is empty"),
        ({"pad": {"sequence_length": [0]}}, "1 or more"),
        ({"pad": {"sequence_length": [1.5]}}, "whole number"),
        ({"pad": {"sequence_length": "16,64"}}, "whole number"),
        ({"pad": PAD, "dims": {"sequence_length": 8}}, "Pin it or pad it"),
    ],
)
def test_a_bad_pad_is_refused_at_the_call(standin, waiting, at_once, text_model, keywords, words):
    for open_session in (waiting, at_once):
        with pytest.raises(UserError, match=words):
            open_session(standin, text_model, **keywords)
