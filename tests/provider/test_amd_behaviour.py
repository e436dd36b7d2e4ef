"""What we believe about AMD's plugin, in plain onnxruntime calls. Run on the real plugin, it checks the stand-in."""

import json
import math
import os
import shutil
from pathlib import Path

import onnx.parser
import pytest
from check.another_program import attempt, start
from support import models
from support.harness import finish, programs, spawn
from support.plain import CONTEXT, HERE, START, is_umbrella


def test_the_cache_is_off_by_default(amd, model, tmp_path):
    assert start(amd, model) == [models.expected(0)]
    assert not programs(tmp_path)


def test_a_load_leaves_the_file_alone_and_force_recompile_rewrites_it(amd, model, tmp_path):
    start(amd, model, HERE, batches=[])
    written = programs(tmp_path)
    assert len(written) == 1
    start(amd, model, HERE)
    assert programs(tmp_path) == written
    start(amd, model, HERE | {"force_recompile": "1"})
    assert programs(tmp_path) != written


def test_the_name_leaves_out_weights_operators_and_folder(amd, model, tmp_path):
    start(amd, model, HERE)
    other = models.dense(tmp_path / "other" / model.name, seed=1, ops=["Abs"])
    assert start(amd, other, HERE | {"disable_caching": "1"}) == [models.expected(0)]
    assert start(amd, other.rename(other.with_name("new.onnx")), HERE) != [models.expected(0)]


def test_the_name_leaves_out_the_precision(amd, model, tmp_path):
    start(amd.with_env(ORT_MIGRAPHX_FP16_ENABLE="1"), model, HERE)
    written = programs(tmp_path)
    start(amd, model, HERE)
    assert written and programs(tmp_path) == written


def test_the_variable_wins_unless_it_is_empty(amd, model, cache, tmp_path):
    cache.mkdir()
    start(amd.with_env(ORT_MIGRAPHX_CACHE_DIR="cache"), model, HERE)
    assert [path.parent for path in programs(tmp_path)] == [cache]
    start(amd.with_env(ORT_MIGRAPHX_CACHE_DIR=""), model, HERE)
    assert len(programs(tmp_path)) == 2


def test_the_folder_is_not_created(amd, model):
    assert "Failed to call function" in attempt(amd, model, {"cache_dir": "missing"}).err


def test_only_the_cache_dir_option_can_hold_a_space(each_amd, model, tmp_path):
    (tmp_path / "a b").mkdir()
    in_variable = attempt(each_amd.with_env(ORT_MIGRAPHX_CACHE_DIR='"a b"'), model)
    assert "Failed to parse environment variable" in in_variable.err
    in_context = attempt(each_amd, model, config=CONTEXT | {"ep.context_file_path": "a b/ctx.onnx"})
    assert "Failed to parse provider option" in in_context.err
    bare, quoted = (attempt(each_amd, model, {"cache_dir": path}) for path in ("a b", '"a b"'))
    assert (bare.code, quoted.code) == ((1, 0) if is_umbrella(each_amd) else (0, 1))
    assert programs(tmp_path / "a b")


def test_unknown_options_raise(each_amd, model):
    for option in ("migraphx_model_cache_dir", "fp16_enable" if is_umbrella(each_amd) else "profile"):
        assert "Unknown provider option" in attempt(each_amd, model, {option: "1"}).err
    assert "Unknown provider option" in attempt(each_amd, model, config={"ep.dml.enable_graph_serialization": "1"}).err


def test_open_dimensions_compile_at_the_first_run_under_other_names_than_pinned_ones(amd, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N")
    start(amd, model, HERE, batches=[])
    assert not programs(tmp_path)
    start(amd, model, HERE, batches=[1, 2, 1])
    assert len(programs(tmp_path)) == 2
    start(amd, model, HERE, dims={"N": 1}, batches=[])
    assert len(programs(tmp_path)) == 3


def test_a_compile_at_run_time_reads_external_data_again(amd, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=True)
    models.dense(tmp_path / "new" / "model.onnx", seed=1, batch="N", external=True)
    code = START.replace("print(", "import shutil; shutil.copy('new/weights.bin', '.'); print(")
    assert start(amd, model, code=code) == [models.expected(1)]


def test_a_truncated_program_is_rewritten_in_place(amd, model, tmp_path):
    start(amd, model, HERE)
    (program,) = programs(tmp_path)
    program.write_bytes(program.read_bytes()[:100])
    inode = program.stat().st_ino
    assert start(amd, model, HERE) == [models.expected(0)]
    assert program.stat().st_size > 100 and program.stat().st_ino == inode


def test_epcontext_needs_static_shapes(amd_2610, tmp_path):
    for model in (models.dense(tmp_path / "open.onnx", batch="N"), models.scaled(tmp_path / "scalar.onnx")):
        assert "the graph has dynamic input shapes" in attempt(amd_2610, model, HERE, CONTEXT).err


def test_a_bare_context_name_gives_a_model_that_cannot_load(amd, model):
    start(amd, model, config=CONTEXT)
    assert "the MXR cache file does not exist" in attempt(amd, "ctx.onnx").err


def test_a_context_model_never_recompiles(amd, model, cache, tmp_path):
    start(amd, model, HERE, CONTEXT)
    assert start(amd, "ctx.onnx") == [models.expected(0)]
    assert "exists already" in attempt(amd, model, HERE, CONTEXT).err
    cache.mkdir()
    assert "the MXR cache file does not exist" in attempt(amd.with_env(ORT_MIGRAPHX_CACHE_DIR="cache"), "ctx.onnx").err
    next(iter(programs(tmp_path))).write_bytes(b"")
    assert "loading MXR file failed" in attempt(amd, "ctx.onnx").err


@pytest.mark.parametrize("embed", ["0", "1"])
def test_generating_again_reuses_the_leftover_program(amd, model, tmp_path, embed):
    start(amd, model, HERE, CONTEXT | {"ep.context_embed_mode": embed})
    (tmp_path / "ctx.onnx").unlink()
    shutil.copy(models.dense(tmp_path / "new" / model.name, seed=1), model)
    start(amd, model, HERE, CONTEXT | {"ep.context_embed_mode": embed})
    assert start(amd, "ctx.onnx") == [models.expected(0)]


def test_a_context_model_in_two_partitions_does_not_load(amd, tmp_path):
    split = amd.with_env(STANDIN_UNSUPPORTED="Det")  # MIGraphX has no Det
    steps = zip(["Relu", "Exp", "Det", "Neg", "Exp"], "xabcd", "abcdy", strict=True)  # old releases need two in each
    nodes = [models.node(op, [before], [after]) for op, before, after in steps]
    ends = [models.tensor("x", models.FLOAT, [1, 2, 2])], [models.tensor("y", models.FLOAT, [1])]
    start(split, models.save(tmp_path / "split.onnx", nodes, *ends), HERE, CONTEXT, batches=[])
    assert len(programs(tmp_path)) == 2
    assert "cannot be fused together" in attempt(split, "ctx.onnx", batches=[]).err


RUN_ON_OWN_INPUTS = (
    START.partition('print("')[0] + "print(json.dumps([session.run(None, {})[0].tolist() for _ in batches]))"
)


@pytest.fixture
def migraphx(amd):
    """Runs a graph twice in a new start, with a cache. Returns the outputs, or the result if it fails."""
    if amd.is_real and os.environ.get("MXR_TEST_EP_HAS_SWITCHES"):
        pytest.skip("needs MIGraphX itself under the plugin")

    def run(graph, feed):
        if graph:
            onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> graph {graph}'), "m.onnx")
        options = HERE | ({"profile": "migraphx"} if is_umbrella(amd) else {})
        request = json.dumps([str(amd.library), "m.onnx", options, {}, {}, [1, 1]])
        result = finish(spawn(amd, "-c", RUN_ON_OWN_INPUTS.replace("None, {}", f"None, {feed}"), request))
        return result if result.code else json.loads(result.out.splitlines()[-1])

    return run


def test_a_size_that_values_decide_is_filled_with_zeros(migraphx):
    graph = "(float[4] x) => (int64[1, ?] y) { t = Relu(x) y = NonZero(t) }"
    assert migraphx(graph, "{'x': np.float32([0, 5, 0, 6])}") == [[[1, 3, 0, 0]]] * 2


def test_random_numbers_are_the_same_at_every_run_and_start(migraphx):
    graph = "(float[4] x) => (float[4] y) { r = RandomNormalLike(x) y = Add(x, r) }"
    first, second = (migraphx(graph, "{'x': np.zeros(4, 'f')}") for _ in range(2))
    assert first == second == first[::-1] and any(first[0])


def test_a_loop_is_right_when_fresh_and_not_once_loaded(migraphx):
    models.doubling_loop(Path("m.onnx"))
    fresh, loaded = (migraphx(None, "{'x': np.array([5])}") for _ in range(2))
    assert fresh == [[40]] * 2 != loaded


def test_softplus_overflows(migraphx):
    graph = "(float[1] x) => (float[1] y) { t = Relu(x) y = Softplus(t) }"
    assert migraphx(graph, "{'x': np.float32([100])}") == [[math.inf]] * 2


def test_a_scalar_output_gets_a_dimension(migraphx):
    graph = "(float[2, 4] x) => (float y) { t = Relu(x) y = ReduceSum<keepdims=0>(t) }"
    assert migraphx(graph, "{'x': np.ones((2, 4), 'f')}") == [[8]] * 2


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("t = Relu(x) y = CumSum(t, n)", "PARSE_PREFIX_SCAN"),
        ("t = Relu(x) y = Reshape(t, n)", "dynamic shape"),
        (
            "c = Cast<to=9>(n) y = If<then_branch = a () => (float[4] p) { p = Relu(x) }, "
            "else_branch = b () => (float[8] q) { q = Concat<axis=0>(x, x) }>(c)",
            "must have same output shapes",
        ),
    ],
)
def test_every_error_has_one_text_and_its_cause_on_stderr(migraphx, nodes, cause):
    result = migraphx(f"(float[4] x, int64[1] n) => (float[?] y) {{ {nodes} }}", "{'x': np.ones(4, 'f'), 'n': [4]}")
    *printed, raised = result.err.splitlines()
    assert "Failed to call function" in raised and cause not in raised and cause in "".join(printed)
