"""pad="auto" pads the batch and a masked sequence, where that is proved harmless, and leaves all else alone."""

import numpy as np
import onnx
import pytest
from applications.helpers import (
    InferenceSession,
    Log,
    assert_same,
    encoder,
    image,
    image_filter,
    in_own_process,
    last_answerer,
    listed,
    plain_session,
    sentence,
)
from applications.test_pad import from_text, rows
from support import harness, models

import mxr_cache
from mxr_cache import UserError


@pytest.fixture
def compiled(amd, waiting, cache, capsys):
    """Runs the feeds, sees that the GPU gives the CPU's answers, and returns the first input's stored shapes."""

    def run(model, *feeds):
        session, plain = waiting(amd, model, pad="auto"), plain_session(model)
        for feed in feeds:
            assert_same(session.run(None, feed), plain.run(None, feed))
            assert last_answerer(session) == "gpu"
        return sorted(entry["shapes"][next(iter(feeds[0]))] for entry in listed(capsys, cache))

    return run


@pytest.fixture
def text_model(tmp_path):
    return encoder(tmp_path / "encoder.onnx")


def test_a_few_programs_serve_every_length_and_batch(compiled, text_model):
    feeds = [sentence(length, batch) for length, batch in [(5, 1), (32, 1), (33, 1), (100, 3), (1, 1), (7, 2), (9, 8)]]
    assert compiled(text_model, *feeds) == [[1, 32], [1, 128], [8, 128]]


def test_nameless_dimensions_are_padded_too(compiled, text_model):
    proto = onnx.load(text_model)
    for number, dim in enumerate(dim for value in proto.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.dim_param = f"unk__{number}"
    onnx.save(proto, text_model)
    assert compiled(text_model, sentence(5, 2), sentence(9, 3)) == [[8, 32]]


@pytest.mark.parametrize("mask", [[0, 1, 1, 1, 1], [1, 0, 1, 1, 1], [0] * 5, [1, 1, 2, 1, 1]], ids=str)
def test_a_mask_that_is_not_ones_and_then_zeros_keeps_its_own_length(compiled, text_model, mask):
    assert compiled(text_model, sentence(5), sentence(5) | {"attention_mask": np.int64([mask])}) == [[1, 5], [1, 32]]


def test_a_length_that_the_tokenizer_has_fixed_is_kept(compiled, text_model):
    assert compiled(text_model, sentence(40) | {"attention_mask": np.int64([[1] * 9 + [0] * 31])}) == [[1, 40]]


def test_a_large_batch_is_not_padded_to_many_times_its_length(compiled, text_model):
    assert compiled(text_model, sentence(130, 60)) == [[64, 256]]


def test_a_sequence_that_fails_the_proof_is_left_alone_and_its_batch_is_not(compiled, tmp_path, log):
    model = encoder(tmp_path / "model.onnx", masked=False)
    assert compiled(model, sentence(5, 3), sentence(6, 2)) == [[8, 5], [8, 6]]
    assert not log.warnings and log.saying("'sequence_length' is left unpadded")


@pytest.mark.parametrize(
    ("output", "nodes", "size"),
    [
        ("float[N, 4]", "m = ReduceMax(x) y = Sub(x, m)", 8),  # which the last row, repeated, leaves alone
        ("float[N, 4]", "m = ReduceMean(x) y = Sub(x, m)", 3),
        ("float[N, 4]", "t = Relu(x) y = Softmax<axis=0>(t)", 3),
        ("float[4, N]", "t = Relu(x) y = Transpose(t)", 3),
        ("float[1, 4]", "t = Relu(x) y = ReduceMax<axes=[0]>(t)", 3),
    ],
)
def test_the_batch_is_padded_only_where_it_leads_every_output_and_rows_do_not_mix(
    compiled, tmp_path, output, nodes, size
):
    model = from_text(f"(float[N, 4] x) => ({output} y)", nodes)(tmp_path / "model.onnx")
    assert compiled(model, rows(3)) == [[size, 4]]


def test_the_sides_of_an_image_are_never_padded(compiled, tmp_path):
    assert compiled(image_filter(tmp_path / "model.onnx"), image(3, 5)) == [[1, 2, 3, 5]]


def test_no_size_passes_what_the_model_can_take(compiled, tmp_path):
    """It has positions for 77 tokens."""
    positions = ", ".join(map(str, range(77)))
    model = from_text(
        f"(int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S] y) "
        f"<int64[77] positions = {{{positions}}}, int64[1] zero = {{0}}>",
        "length = Shape<start=1>(input_ids) p = Slice(positions, zero, length) t = Add(input_ids, p) "
        "k = Mul(t, attention_mask) y = Cast<to=1>(k)",
    )(tmp_path / "model.onnx")
    assert compiled(model, sentence(40), sentence(77), sentence(70)) == [[1, 77]]


SCALES_ABOVE_128 = from_text(
    "(int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S] y) "
    "<int64[1] limit = {128}, float low = {0.25}, float one = {1}>",
    "length = Shape<start=1>(input_ids) long = Greater(length, limit) k = Where(long, low, one) "
    "t = Cast<to=1>(input_ids) y = Mul(t, k)",
)


@pytest.mark.parametrize("lengths", [(300, 100, 20), (512, 100), (20, 300, 100)], ids=str)
def test_a_short_run_is_not_padded_to_a_size_at_which_the_model_computes_otherwise(compiled, tmp_path, lengths):
    compiled(SCALES_ABOVE_128(tmp_path / "model.onnx"), *map(sentence, lengths))


def test_a_program_that_was_stored_unpadded_serves_no_short_run_unproved(amd, waiting, compiled, tmp_path):
    model = SCALES_ABOVE_128(tmp_path / "model.onnx")
    compiled(model, sentence(20))
    waiting(amd, model).run(None, sentence(300))
    assert compiled(model, sentence(100)) == [[1, 32], [1, 100], [1, 300]]


def test_a_proof_for_small_sizes_does_not_excuse_a_large_one_in_pad(amd, waiting, tmp_path):
    model = SCALES_ABOVE_128(tmp_path / "model.onnx")
    waiting(amd, model, pad={"S": [32]}).run(None, sentence(20))
    with pytest.raises(UserError, match="to 512 changes the model's answers"):
        waiting(amd, model, pad={"S": [512]}).run(None, sentence(300))


def test_a_stored_program_for_the_exact_shapes_comes_first(amd, waiting, compiled, open_model):
    feed = {"x": np.ones((3, 32), np.float32)}
    waiting(amd, open_model).run(None, feed)
    assert compiled(open_model, feed) == [[3, 32]]


def test_shapes_that_nearly_every_run_has_get_an_exact_program(amd, at_once, open_model, cache, capsys):
    for runs in (120, 2):
        session = at_once(amd, open_model, pad="auto")
        for _ in range(runs):
            assert session.run(None, {"x": np.ones((2, 32), np.float32)})[0].tolist() == models.expected(0, 2)
            assert session.wait()
        assert last_answerer(session) == "gpu"
    assert sorted(entry["shapes"]["x"][0] for entry in listed(capsys, cache)) == [2, 8]


def test_after_warm_one_query_at_each_start_reaches_the_gpu(amd, at_once, waiting, text_model):
    waiting(amd, text_model).run(None, sentence(32))
    for expected in ("cpu", "gpu"):
        session = at_once(amd, text_model, pad="auto")
        session.run(None, sentence(5))
        assert last_answerer(session) == expected and session.wait()
    assert amd.events("compile") == 1


@pytest.mark.parametrize(
    ("keywords", "shape"), [({}, [8, 32]), ({"pad": {}}, [3, 5]), ({"pad": {"sequence_length": 6}}, [8, 6])]
)
@in_own_process
def test_it_is_the_default_of_enable_also_beside_the_dimensions_that_pad_names(amd, text_model, cache, keywords, shape):
    mxr_cache.enable(cache, wait=True, **amd.keywords, **keywords)
    log = Log()
    InferenceSession(text_model).run(None, sentence(5, 3))
    assert log.saying(f"input_ids {shape}") and not log.warnings


@in_own_process
def test_a_misspelt_name_gets_one_warning_that_names_it(standin, text_model, open_model, cache):
    mxr_cache.enable(cache, pad={"seqence_length": [8]}, **standin.keywords)
    log = Log()
    assert InferenceSession(text_model) and InferenceSession(open_model)
    (warning,) = log.warnings
    assert "'seqence_length'" in warning and "batch_size, sequence_length" in warning


def test_another_word_is_refused(waiting, text_model):
    with pytest.raises(UserError, match='Give "auto", or a dict'):
        waiting(harness.CPU, text_model, pad="automatic")
