"""The compile happens in a child, and what it made is compared with the CPU."""

import re
import signal
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto
from support import models
from support.harness import RELEASES, answer, app, entries, finish, posix, programs, released, said, start_app, wait_for
from support.models import FLOAT, expected, node, tensor
from support.remote import Remote

import mxr_cache_example as script
from mxr_cache.cache.vetting import Examiner
from mxr_cache.model import read_model
from mxr_cache.providers import AMDGPU_EP, Provider, Setup

SHAPES = pytest.mark.parametrize("batch", [1, "N"])


@SHAPES
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        pytest.param("crash:compile", "SIGSEGV|access violation", marks=[pytest.mark.windows, pytest.mark.quick]),
        ("crash:save", "SIGSEGV|access violation"),
        ("raise:compile", "MIGraphX could not compile"),
    ],
)
@pytest.mark.sampled
def test_a_compiler_that_fails_is_an_error_and_leaves_nothing(standin, cache, tmp_path, batch, fault, words):
    model = models.conv(tmp_path / "model.onnx", batch=batch)
    with Remote(standin.with_env(STANDIN_FAULT=fault), model, cache) as user:
        error = user.first_error(1)
    assert error.kind == "UserError" and re.search(words, error.text), error
    assert not programs(cache) and standin.events("compile") == 1


def test_a_crash_costs_nothing_that_is_stored_or_loaded(standin, cache, tmp_path):
    app(standin, model := models.conv(tmp_path / "model.onnx"), cache)
    before = programs(cache)
    with Remote(standin.with_env(STANDIN_FAULT="crash:save"), model, cache) as user:
        assert (user.run(1), user.run(2).kind, user.run(1)) == ("right", "UserError", "right")
    assert programs(cache) == before and standin.events("load") == 2


@SHAPES
@pytest.mark.sampled
def test_timeout_ends_a_compile_that_hangs(standin, cache, tmp_path, batch):
    model = models.conv(tmp_path / "model.onnx", batch=batch)
    with Remote(standin.with_env(STANDIN_FAULT="hang:compile"), model, cache, timeout=5) as user:
        error = user.first_error(1)
    assert error.kind == "UserError" and "passed `timeout` 5 s" in error.text and not programs(cache)


def test_timeout_holds_on_the_cpu_too(model, cache):
    with pytest.raises(script.UserError, match="passed `timeout`"):
        script.cached_session(model, cache, provider="cpu", timeout=0.001)
    assert not entries(cache) and script.cached_session(model, cache, provider="cpu", timeout=600).get_inputs()


@SHAPES
def test_with_no_child_it_compiles_here_and_says_so(amd, cache, tmp_path, batch):
    with Remote(amd, models.conv(tmp_path / "model.onnx", batch=batch), cache, frozen=True, timeout=9) as user:
        assert user.run(1) == "right"
    assert said(user.seen, "compiles in this process: a crash ends it, and `timeout` is not enforced")
    assert len(programs(cache)) == 1


@SHAPES
def test_a_crash_beside_a_node_on_the_cpu_names_its_operator(standin, cache, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch, ops=["Relu", "Neg"])
    with Remote(standin.with_env(STANDIN_FAULT="crash:run", STANDIN_UNSUPPORTED="Neg"), model, cache) as user:
        error = user.first_error(1)
    assert error.kind == "UserError" and "replace Neg" in error.text


@posix
@SHAPES
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.sampled
def test_ctrl_c_ends_the_compile_or_keeps_its_program(standin, cache, tmp_path, batch, frozen):
    model, popen = models.conv(tmp_path / "model.onnx", batch=batch), {"preexec_fn": default_interrupt}
    process = start_app(standin.with_env(STANDIN_FAULT="gate:compile"), model, cache, popen, "audited", frozen=frozen)
    assert wait_for(Path("compiling").exists)
    process.send_signal(signal.SIGINT)
    if frozen:  # otherwise it must end although the compile never would
        Path("go").touch()
    assert "KeyboardInterrupt" in finish(process).err and len(programs(cache)) == frozen
    assert ("hit" in app(standin, model, cache)["outcomes"]) == frozen


def default_interrupt():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("batch", [pytest.param(2, marks=pytest.mark.quick), "N"])
@pytest.mark.parametrize("options", [{}, {"disable_caching": "1"}])
def test_exchanged_outputs_are_named_even_after_a_warm_up_on_zeros(standin, cache, tmp_path, batch, options):
    model = models.two_outputs(tmp_path / "model.onnx", (batch, 4))
    with Remote(standin.with_env(STANDIN_FAULT="exchange:run"), model, cache, options=options) as user:
        error = user.opened or user.run_on(dict.fromkeys("xz", np.zeros((2, 4), np.float32)))
    assert "'n2' and 'n1' come back under each other's names" in error.text and not programs(cache)


@pytest.mark.parametrize("batch", [2, "N"])
@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.sampled
def test_what_a_release_stored_unchecked_is_checked_once(standin, cache, tmp_path, batch, commit):
    model = models.two_outputs(tmp_path / "model.onnx", (batch, 4))
    with Remote(released(standin, commit), model, cache) as user:
        user.run(2)
    stored = programs(cache)
    with Remote(standin.with_env(STANDIN_FAULT="exchange:run"), model, cache) as user:
        assert "each other's names" in user.first_error(2).text
    for loads in (2, 1):
        before = standin.events("load")
        with Remote(standin, model, cache) as user:
            assert user.run(2) == "right" and standin.events("load") == before + loads
    assert programs(cache) == stored and standin.events("compile") == 1


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_with_several_outputs_are_right_or_refused(amd, cache, tmp_path, seed):
    """Half of them on the stand-in exchange their outputs; AMD's code chooses for itself."""
    faulty = amd.with_env(STANDIN_FAULT="exchange:run") if seed % 2 and "PYTHONPATH" in amd.env else amd
    with Remote(faulty, models.random_graph(tmp_path / "m.onnx", seed, "N" if seed % 4 > 1 else 2), cache) as user:
        outcome = user.first_error(2)
    assert outcome == "right" or (outcome.kind == "UserError" and "'n" in outcome.text and not programs(cache))
    assert outcome == "right" or faulty != amd or "PYTHONPATH" not in amd.env


@SHAPES
def test_a_program_that_answers_wrongly_is_not_stored(standin, cache, tmp_path, batch):
    model = models.conv(tmp_path / "model.onnx", batch=batch)
    with Remote(standin.with_env(STANDIN_FAULT="wrong:compile"), model, cache) as user:
        errors = [user.first_error(1) for _ in range(2)]
    assert all("disagrees with the CPU on the outputs ['y']" in error.text for error in errors)
    assert not programs(cache) and standin.events("compile") == 1


def test_honest_fp16_rounding_is_cached(amd, cache, tmp_path):
    model, half = models.conv(tmp_path / "model.onnx", batch=1), amd.with_env(ORT_MIGRAPHX_FP16_ENABLE="1")
    seen = [app(half, model, cache) for _ in range(2)]
    assert [one["outcomes"] for one in seen] == [["miss"], ["hit"]] and not said(seen[0], "WARNING")


def test_a_model_with_random_operators_is_cached(amd, cache, tmp_path):
    nodes = [node("RandomNormalLike", ["x"], ["noise"]), node("Add", ["x", "noise"], ["y"])]
    model = models.save(tmp_path / "m.onnx", nodes, [tensor("x", FLOAT, [4, 8])], [tensor("y", FLOAT, [4, 8])])
    assert [app(amd, model, cache)["outcomes"] for _ in range(2)] == [["miss"], ["hit"]]


@pytest.mark.parametrize("fault", ["error", "crash"])
def test_a_model_that_the_cpu_cannot_run_is_cached_with_a_warning(standin, model, cache, fault):
    seen = [app(standin.with_env(STANDIN_FAULT=f"{fault}:cpu session"), model, cache) for _ in range(2)]
    assert said(seen[0], "WARNING Not fully checked: the CPU cannot run") and seen[1]["outcomes"] == ["hit"]
    assert standin.events("compile") == 1


def examine(model, spoil, x):
    examiner = Examiner(read_model(model), Setup(Provider(AMDGPU_EP), {}), {})
    sample = examiner.sample({"x": np.float32(x)})
    examiner.examine(sample, {name: spoil(array) for name, array in sample.outputs.items()})
    return sorted(examiner.excused)


@pytest.mark.quick
def test_a_tie_that_rounding_can_tip_is_excused_and_a_clear_winner_is_not(tmp_path):
    ends = [tensor("x", FLOAT, [1, 2])], [tensor("y", TensorProto.INT64, [1, 1])]
    model = models.save(tmp_path / "m.onnx", [node("ArgMax", ["x"], ["y"], axis=1)], *ends)
    assert examine(model, lambda y: 1 - y, [[1, 1.000001]]) == ["y"]
    with pytest.raises(script.UserError, match="disagrees"):
        examine(model, lambda y: 1 - y, [[1, 2]])


@pytest.mark.quick
@pytest.mark.parametrize(("source", "verdict"), [("sizes", True), ("measured", False)])
def test_only_a_shape_that_comes_from_values_depends_on_the_data(tmp_path, source, verdict):
    nodes = [node("Shape", ["x"], ["measured"]), node("Reshape", ["x", source], ["y"])]
    inputs = [tensor("x", FLOAT, ["N", 2]), tensor("sizes", TensorProto.INT64, [2])]
    model = models.save(tmp_path / "m.onnx", nodes, inputs, [tensor("y", FLOAT, None)])
    assert read_model(model).data_shaped == verdict


@SHAPES
def test_a_touch_of_the_model_during_the_compile_costs_nothing(standin, cache, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    process = start_app(standin.with_env(STANDIN_FAULT="gate:compile"), model, cache)
    assert wait_for(Path("compiling").exists)
    model.write_bytes(model.read_bytes())
    Path("go").touch()
    seen = answer(process)
    assert seen["y"] == [expected(0)] and not said(seen, "WARNING") and standin.events("compile") == 1


@pytest.mark.parametrize(
    "graph",
    [
        pytest.param("m = Cast<to=1>(mask) a = Mul(x, m) b = Identity(x)", id="only a mask tells them apart"),
        pytest.param("n = Abs(x) l = Log(x) s = ReduceSum(l) a = Add(s, n) b = Mul(s, n)", id="most inputs give NaN"),
        pytest.param(
            "r = RandomUniformLike(x) a = Add(x, r) k = Constant<value_float=99.0>() b = Add(a, k)", id="random"
        ),
    ],
)
@pytest.mark.sampled
def test_an_exchange_that_plain_inputs_hide(standin, cache, graph):
    ends = "g (float[2, 8] x, int64[2, 8] mask) => (float[2, 8] a, float[2, 8] b)"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {ends} {{ {graph} }}'), "m.onnx")
    with Remote(standin, "m.onnx", "healthy") as user:
        assert user.opened is None
    with Remote(standin.with_env(STANDIN_FAULT="exchange:run"), "m.onnx", cache) as user:
        assert "each other's names" in user.opened.text


def test_a_shape_at_which_two_outputs_are_alike_vouches_for_no_other(standin, cache, tmp_path):
    nodes = [node("Relu", ["x"], ["a"]), node("CumSum", ["a", "axis"], ["b"])]
    ends = [tensor("x", FLOAT, ["N", 8])], [tensor(name, FLOAT, ["N", 8]) for name in "ab"]
    model = models.save(tmp_path / "m.onnx", nodes, *ends, {"axis": 0})
    app(released(standin, RELEASES[1]), model, cache, batches=[1, 2])
    with Remote(standin.with_env(STANDIN_FAULT="exchange:run"), model, cache) as user:
        assert user.run(1) == "right" and "each other's names" in user.run(2).text
    assert said(user.seen, "Not fully checked: no input that was tried tells the outputs ['a', 'b']")


@pytest.mark.quick
def test_pixels_may_round_the_other_way_but_no_further(tmp_path):
    model = models.unary(tmp_path / "m.onnx", "Cast", [64], to=TensorProto.UINT8)
    proto = onnx.load(model)
    proto.graph.output[0].type.tensor_type.elem_type = TensorProto.UINT8
    onnx.save(proto, model)
    assert examine(model, lambda y: y + 1, np.arange(64) + 0.5) == ["y"]
    with pytest.raises(script.UserError, match="disagrees"):
        examine(model, lambda y: y + 2, np.arange(64) + 0.5)


def test_a_timeout_that_passes_during_the_check_keeps_the_program(standin, model, cache):
    seen = app(standin.with_env(STANDIN_FAULT="hang:cpu session"), model, cache, timeout=5)
    assert said(seen, "Not fully checked") and len(programs(cache)) == standin.events("compile") == 1


def test_a_feed_that_the_cpu_refuses_too_is_the_callers_mistake(amd, cache, tmp_path):
    nodes = [node("Gather", ["w", "ids"], ["t"]), node("Relu", ["t"], ["y"])]
    ends = [tensor("ids", TensorProto.INT64, ["N"])], [tensor("y", FLOAT, ["N", 16])]
    with Remote(amd, models.save(tmp_path / "m.onnx", nodes, *ends, {"w": models.weights(0)}), cache) as user:
        outcome = user.send({"ids": np.array([99])}) or user.receive()
    assert not said(user.seen, "WARNING") and amd.events("compile") == 1 and outcome.kind == "InvalidArgument"
