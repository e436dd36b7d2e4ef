"""No program answers a caller before it was compared with the CPU."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from applications.helpers import encoder
from caller import agrees_with_cpu, program_entries, write_model
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import models
from support.harness import contents, posix, programs
from support.models import expected

from mxr_cache import NotCached, UserError

DISAGREES = "disagrees with the CPU"
EXCHANGED = "come back under each other's names"


@pytest.mark.parametrize("event", ["compile", "load", "run"])
def test_a_program_that_answers_wrongly_is_refused_at_every_start(start, standin, cache, tmp_path, batch, event):
    model = models.conv(tmp_path / "model.onnx", batch=batch)
    for _ in range(2):
        with pytest.raises(UserError, match=f"{DISAGREES}.*'y'"):
            start(standin.with_env(STANDIN_FAULT=f"wrong:{event}"), model)
    assert not programs(tmp_path)


@pytest.mark.parametrize("event", ["compile", "load"])
def test_a_child_finds_a_wrong_program_too(start, amd, model, cache, event):
    with pytest.raises(UserError, match=DISAGREES):
        start(amd.with_env(STANDIN_FAULT=f"wrong:{event}"), model, children=True)
    assert not programs(cache)


def test_every_shape_is_compared(start, standin, open_model, cache, monkeypatch):
    seen = start(standin, open_model)
    monkeypatch.setenv("STANDIN_FAULT", "wrong:compile")
    with pytest.raises(UserError, match=DISAGREES):
        seen.infer(2)
    assert seen.infer(1) == expected(0) and len(programs(cache)) == 1


def test_a_warm_up_on_zeros_hides_no_wrong_program(start, standin, open_model):
    seen = start(standin.with_env(STANDIN_FAULT="wrong:compile"), open_model, batches=[])
    with pytest.raises(UserError, match=DISAGREES):
        seen.run(x=np.zeros((2, 32), np.float32))


def test_a_gpu_that_ignores_the_mask_is_found_with_pinned_shapes_too(start, standin):
    model, dims = encoder(Path("m.onnx")), {"batch_size": 1, "sequence_length": 8}
    assert start(standin, model, "healthy", batches=[], dims=dims).outcomes == ["miss"]
    with pytest.raises(UserError, match=DISAGREES):
        start(standin.with_env(STANDIN_FAULT="ignore_mask:load"), model, batches=[], dims=dims)


def test_an_input_that_overrides_an_initializer_is_never_ignored(start, amd, tmp_path, batch):
    seen = start(amd, models.with_default(tmp_path / "model.onnx", batch), batches=[])
    x = np.ones((1, 4), np.float32)
    assert seen.run(x=x) == [[2] * 4]
    with pytest.raises(UserError, match="export 'k' as a plain input"):
        seen.run(x=x, k=np.full(4, 5, np.float32))
    binding = ort.IOBinding(seen.session)
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_input("k", ort.OrtValue.ortvalue_from_numpy(np.full(4, 5, np.float32)))
    binding.bind_output("y")
    seen.session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [[5] * 4] and seen.run(x=x) == [[2] * 4]


def test_an_input_that_the_model_lacks_costs_no_compile(start, amd, tmp_path, batch):
    seen = start(amd, models.dense(tmp_path / "model.onnx", batch=batch))
    with pytest.raises(InvalidArgument, match="Invalid input name: z"):
        seen.run(x=np.ones((1, 32), np.float32), z=np.ones(1, np.float32))
    assert amd.events("compile") == 1


@pytest.mark.parametrize(
    ("ending", "fault"),
    [
        pytest.param(
            "s = Constant<value_float=0.2>() z = Constant<value=int8 {0}>() q = QuantizeLinear(t, s, z) "
            "y = DequantizeLinear(q, s, z)",
            "wrong",
            id="quantized, and too large by half",
        ),
        pytest.param("h = Cast<to=10>(t) y = Cast<to=1>(h)", "nan", id="fp16, and NaN"),
        pytest.param("c = ArgMax<axis=1>(t) y = Cast<to=1>(c)", "plus_one", id="the next class"),
        pytest.param("y = Relu(t)", "zeros", id="zeros"),
    ],
)
def test_an_honest_cause_of_difference_excuses_no_garbage(start, standin, cache, ending, fault):
    signature = "(float[8, 32] x, float[32, 16] w) => (float[8, ?] y)"
    model = write_model(Path("m.onnx"), signature, f"t = MatMul(x, w) {ending}")
    with pytest.raises(UserError, match=DISAGREES):
        start(standin.with_env(STANDIN_FAULT=f"{fault}:run"), model)
    assert not programs(cache)
    assert not start(standin, model).said("WARNING") and len(programs(cache)) == 1


def test_honest_fp16_rounding_is_stored(start, amd, tmp_path):
    model, half = models.conv(tmp_path / "model.onnx", batch=1), amd.with_env(ORT_MIGRAPHX_FP16_ENABLE="1")
    seen = [start(half, model) for _ in range(2)]
    assert [one.outcomes for one in seen] == [["miss"], ["hit"]] and not seen[0].said("WARNING")


def test_fp16_may_give_zero_for_a_confident_softmaxs_tiny_value(start, amd, cache):
    nodes = "b = Constant<value=float[2] {0, 21}>() t = Tanh(x) s = Add(t, b) y = Softmax(s)"
    model = write_model(Path("m.onnx"), "(float[1, 2] x) => (float[1, 2] y)", nodes)
    assert start(amd.with_env(ORT_MIGRAPHX_FP16_ENABLE="1"), model).y == [[[0, 1]]] and len(programs(cache)) == 1


@pytest.mark.parametrize("batch", [2, "N"])
@pytest.mark.parametrize("options", [{}, {"disable_caching": "1"}], ids=["cached", "uncached"])
def test_exchanged_outputs_are_named_even_after_a_warm_up_on_zeros(start, standin, cache, tmp_path, batch, options):
    model, faulty = models.two_outputs(tmp_path / "m.onnx", (batch, 4)), standin.with_env(STANDIN_FAULT="exchange:run")
    with pytest.raises(UserError, match=f"'n2' and 'n1' {EXCHANGED}"):
        start(faulty, model, batches=[], options=options).run(**dict.fromkeys("xz", np.zeros((2, 4), np.float32)))
    assert not programs(cache)


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param("m = Cast<to=1>(mask) a = Mul(x, m) b = Identity(x)", id="only a mask tells them apart"),
        pytest.param("n = Abs(x) l = Log(x) s = ReduceSum(l) a = Add(s, n) b = Mul(s, n)", id="most inputs give NaN"),
    ],
)
def test_an_exchange_that_plain_inputs_hide_is_found(start, standin, nodes):
    model = write_model(Path("m.onnx"), "(float[2, 8] x, int64[2, 8] mask) => (float[2, 8] a, float[2, 8] b)", nodes)
    assert start(standin, model, "healthy", batches=[]).outcomes == ["miss"]
    with pytest.raises(UserError, match=EXCHANGED):
        start(standin.with_env(STANDIN_FAULT="exchange:run"), model, batches=[])


def test_a_random_output_excuses_no_other(start, standin):
    nodes = "r = RandomUniformLike(x) a = Add(x, r) b = Tanh(x)"
    model = write_model(Path("m.onnx"), "(float[2, 8] x) => (float[2, 8] a, float[2, 8] b)", nodes)
    split = standin.with_env(STANDIN_UNSUPPORTED="RandomUniformLike")
    assert start(split, model, "healthy").said("Not fully checked: a random operator feeds the outputs ['a']")
    with pytest.raises(UserError, match="disagrees with the CPU"):
        start(split.with_env(STANDIN_FAULT="exchange:run"), model)


def test_a_shape_at_which_two_outputs_are_alike_proves_nothing_for_another(start, standin):
    nodes = "axis = Constant<value_int=0>() a = Relu(x) b = CumSum(a, axis)"
    model = write_model(Path("m.onnx"), "(float[N, 8] x) => (float[N, 8] a, float[N, 8] b)", nodes)
    seen = start(standin.with_env(STANDIN_FAULT="exchange:run"), model)
    assert seen.said("Not fully checked: no input that was tried tells the outputs ['a', 'b']")
    with pytest.raises(UserError, match=EXCHANGED):
        seen.infer(2)


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs_with_several_outputs_are_right_or_refused(start, amd, cache, tmp_path, seed):
    """Half of them on the stand-in exchange their outputs; AMD's code chooses for itself."""
    is_standin = "PYTHONPATH" in amd.env
    plugin = amd.with_env(STANDIN_FAULT="exchange:run") if seed % 2 and is_standin else amd
    model, rng = models.random_graph(tmp_path / "m.onnx", seed, "N" if seed % 4 > 1 else 2), np.random.default_rng(seed)
    feed = {name: rng.standard_normal((2, 4), np.float32) for name in "xz"}
    try:
        assert agrees_with_cpu(start(plugin, model, batches=[]).session, model, feed)
    except UserError as error:
        assert "'n" in str(error) and not programs(cache) and (plugin != amd or not is_standin)


@pytest.mark.parametrize("fault", ["error", "crash"])
def test_a_model_that_the_cpu_cannot_run_is_stored_with_a_warning(start, standin, model, fault):
    no_cpu = standin.with_env(STANDIN_FAULT=f"{fault}:cpu session")
    assert start(no_cpu, model, children=fault == "crash").said("WARNING Not fully checked: the CPU cannot run")
    assert start(no_cpu, model, children=True).outcomes == ["hit"] and standin.events("compile") == 1


def test_a_model_that_generated_inputs_do_not_suit_is_compared_on_the_callers(start, standin, cache):
    nodes = "t = Gather(x, row) y = Relu(t)"
    model = write_model(Path("m.onnx"), "(float[1, 2] x, int64[3] row) => (float[3, 2] y)", nodes)
    feed = {"x": np.ones((1, 2), np.float32), "row": np.zeros(3, np.int64)}
    with pytest.raises(UserError, match=DISAGREES):
        start(standin.with_env(STANDIN_FAULT="wrong:compile"), model, batches=[]).run(**feed)
    seen = start(standin, model, batches=[])
    assert seen.run(**feed) == [[1, 1]] * 3 and not seen.said("WARNING") and len(programs(cache)) == 1


@pytest.mark.parametrize("batch", [pytest.param(1, marks=pytest.mark.windows), "N"])
def test_after_an_update_of_migraphx_the_entry_is_replaced(start, amd, cache, tmp_path, batch):
    model, updated = models.dense(tmp_path / "model.onnx", batch=batch), amd.with_env(STANDIN_MXR_VERSION="2")
    start(amd, model)
    assert amd.events("compile") == 1
    seen = start(updated, model)
    assert seen.y == [expected(0)] and seen.said("as it does after an update") and not seen.said("checksum")
    compiles = amd.events("compile")
    assert start(updated, model).outcomes == ["hit"] and amd.events("compile") == compiles
    assert len(program_entries(cache)) == 1


@pytest.mark.parametrize(("only_if_cached", "error"), [(False, UserError), (True, NotCached)])
def test_what_an_updated_migraphx_compiles_unasked_never_answers(start, amd, tmp_path, batch, only_if_cached, error):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    start(amd, model)
    assert amd.events("compile") == 1
    updated = amd.with_env(STANDIN_MXR_VERSION="2", STANDIN_FAULT="wrong:compile")
    for _ in range(2):
        with pytest.raises(error, match="not cached" if only_if_cached else DISAGREES):
            start(updated, model, only_if_cached=only_if_cached)


def test_a_plugin_that_compiles_unasked_at_the_first_run_never_answers_either(start, standin, model):
    late = standin.with_env(STANDIN_FIRST_RUN="1")
    start(late, model)
    with pytest.raises(UserError, match=DISAGREES):
        start(late.with_env(STANDIN_MXR_VERSION="2", STANDIN_FAULT="wrong:compile"), model)


def test_a_provider_that_refuses_a_program_rewrites_no_published_entry(start, amd, cache, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    start(amd, model)
    (program,) = programs(cache)
    witness = Path("witness")
    witness.hardlink_to(program)  # it shows a rewrite in place, even once the entry is gone
    before = witness.read_bytes()
    assert start(amd.with_env(STANDIN_MXR_VERSION="2"), model).y == [expected(0)]
    assert witness.read_bytes() == before and amd.events("compile") > 1


@posix
def test_after_an_update_a_read_only_cache_is_compiled_around_and_checked(start, read_only, amd, model, cache):
    start(amd, model)
    assert amd.events("compile") == 1
    before, updated = contents(cache), amd.with_env(STANDIN_MXR_VERSION="2")
    with read_only(cache):
        seen = start(updated, model)
        assert seen.y == [expected(0)] and seen.said("Not cached")
        with pytest.raises(UserError, match=DISAGREES):
            start(updated.with_env(STANDIN_FAULT="wrong:compile"), model)
    assert contents(cache) == before


def test_a_provider_that_never_loads_what_it_saved_is_no_hit(start, standin, model, cache):
    start(standin, model)
    seen = start(standin.with_env(STANDIN_FAULT="error:load"), model)
    assert seen.y == [expected(0)] and "hit" not in seen.outcomes and seen.said("does not load the program")
