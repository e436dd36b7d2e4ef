"""What the key covers, and what it leaves out."""

import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from caller import program_entries
from support import models
from support.harness import CPU, posix
from support.models import FLOAT, expected, node, tensor

from mxr_cache import NotCached
from mxr_cache.provider import environment, identity, machine
from mxr_cache.system.files import digest

TABLE = "ORT_MIGRAPHX_INT8_CALIBRATION_TABLE_NAME"


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_with_the_old_size_and_date_are_a_miss(start, backend, tmp_path, external):
    model = models.dense(tmp_path / "model.onnx", external=external)
    start(backend, model)
    changed = model.with_name("weights.bin") if external else model
    before = changed.stat()
    models.dense(model, seed=1, external=external)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    seen = start(backend, model)
    assert changed.stat().st_size == before.st_size and (seen.outcomes, seen.y) == (["miss"], [expected(1)])


def test_models_that_differ_only_in_their_external_data_share_no_entry(start, backend, tmp_path):
    pair = [models.dense(tmp_path / str(seed) / "model.onnx", seed, external=True) for seed in (0, 1)]
    assert [start(backend, model).y for model in pair * 2] == [[expected(0)], [expected(1)]] * 2


@pytest.mark.version
@pytest.mark.parametrize("place", ["constant", "subgraph", "function"])
def test_external_data_anywhere_in_the_model_counts(start, tmp_path, place):
    stored, y = models.external_tensor("w", [32, 16], "sub/w.bin"), tensor("y", FLOAT, [1, 16])
    constant, product = node("Constant", [], ["w"], value=stored), node("MatMul", ["x", "w"], ["y"])
    inner = onnx.helper.make_graph(
        [node("MatMul", ["x", "w"], ["z"])], "inner", [], [tensor("z", FLOAT, None)], [stored]
    )
    nodes = {
        "constant": [constant, product],
        "subgraph": [node("If", ["yes"], ["y"], then_branch=inner, else_branch=inner)],
        "function": [node("Weights", [], ["w"], domain="local"), product],
    }[place]
    model = models.save(tmp_path / "model.onnx", nodes, [tensor("x", FLOAT, [1, 32])], [y], {"yes": True})
    if place == "function":
        proto = onnx.load(model, load_external_data=False)
        proto.functions.append(onnx.helper.make_function("local", "Weights", [], ["w"], [constant], proto.opset_import))
        proto.opset_import.add(domain="local", version=1)
        model.write_bytes(proto.SerializeToString())
    (tmp_path / "sub").mkdir()
    for seed, outcome in ((0, "miss"), (1, "miss"), (1, "hit")):
        models.weights(seed).tofile(tmp_path / "sub" / "w.bin")
        seen = start(CPU, model)
        assert (seen.y, seen.outcomes) == ([(np.ones((1, 32)) @ models.weights(seed)).tolist()], [outcome])


def test_each_keyword_that_shapes_the_program_has_its_own_entry(start, backend, open_model):
    options = backend.options | {"session.intra_op.allow_spinning": "0"}
    changes = [{}, {"dims": {"N": 2}}, {"optimization": "basic"}, {"options": options}]
    seen = [start(backend, open_model, **{"dims": {"N": 1}} | change) for change in changes * 2]
    assert [one.outcomes for one in seen] == [["miss"]] * 4 + [["hit"]] * 4
    assert seen[1].y == seen[5].y == [expected(0, batch=2)]


def test_settings_reach_the_session_and_stay_out_of_the_key(start, model):
    seen = [start(CPU, model, settings={"intra_op_num_threads": count}) for count in (1, 2)]
    assert [one.session.get_session_options().intra_op_num_threads for one in seen] == [1, 2]
    assert [one.outcomes for one in seen] == [["miss"], ["hit"]]


@pytest.mark.parametrize(
    ("name", "value", "outcome"),
    [
        ("ORT_MIGRAPHX_FP16_ENABLE", "1", "miss"),
        ("MIGRAPHX_DISABLE_MLIR", "1", "miss"),
        ("STANDIN_ARCH", "gfx1201", "miss"),
        ("MIGRAPHX_TRACE_COMPILE", "1", "hit"),
        # The plugin sets these itself, and a worker of the application inherits them.
        ("MIGRAPHX_MLIR_USE_SPECIFIC_OPS", "dot,convolution,fused,attention", "hit"),
        ("MIGRAPHX_ENABLE_INT4_GEMV", "1", "hit"),
        ("MIGRAPHX_SHARE_LITERALS", "1", "hit"),
        ("MIGRAPHX_MLIR_USE_SPECIFIC_OPS", "dot", "miss"),
    ],
)
def test_a_variable_counts_if_it_changes_the_program(start, standin, model, name, value, outcome):
    start(standin, model)
    assert start(standin.with_env(**{name: value}), model).outcomes == [outcome]


@pytest.mark.parametrize(
    ("name", "update"),
    [("libamdgpu-ep.so", "2"), ("libmigraphx-backend.so", "2"), ("libmigraphx_gpu.so", "of another size")],
)
def test_the_plugin_and_the_libraries_beside_it_count(start, standin, model, name, update):
    file = standin.library if "amdgpu-ep" in name else standin.library.with_name(name)
    for version in ("1", update):
        file.write_text(f"AMD stand-in {version}")
        assert [start(standin, model).outcomes for _ in range(2)] == [["miss"], ["hit"]]


@pytest.mark.parametrize(
    "variables",
    [{TABLE: "tables/table"}, {TABLE: "table", "ORT_MIGRAPHX_CACHE_PATH": "tables"}],
    ids=["from the working directory", "from the folder for tables"],
)
def test_a_calibration_table_counts_and_reaches_the_provider_by_its_whole_path(
    start, standin, model, meddle, tmp_path, variables
):
    table, given = tmp_path / "tables" / "table", []
    table.parent.mkdir()
    meddle(before=lambda: given.append(sys.modules["standin_machine"].getenv(TABLE)), number=1)
    for content, outcome in (("1", "miss"), ("1", "hit"), ("2", "miss")):
        table.write_text(content)
        assert start(standin.with_env(**variables), model).outcomes == [outcome]
    assert (given, os.environ[TABLE]) == ([str(table)], variables[TABLE])


def test_the_version_of_onnxruntime_counts(start, model, monkeypatch):
    start(CPU, model)
    monkeypatch.setattr(ort, "__version__", "9.0.0")
    assert start(CPU, model).outcomes == ["miss"]


@pytest.mark.parametrize("provider", ["standin", "built_in"])
def test_the_compiler_in_its_own_folder_counts_even_at_the_same_size(start, model, request, monkeypatch, provider):
    (compiler := Path("rocm/lib/migraphx/lib/libmigraphx_gpu.so.2014000")).parent.mkdir(parents=True)
    monkeypatch.setattr(identity, "loaded_migraphx", lambda: [Path("rocm/lib").absolute()])
    for build, outcome in (("1", "miss"), ("1", "hit"), ("2", "miss")):
        compiler.write_text(build)
        assert start(request.getfixturevalue(provider), model).outcomes == [outcome]


def test_two_architectures_can_share_a_cache_on_the_built_in_provider(start, built_in, model, monkeypatch):
    (properties := Path("nodes/1/properties")).parent.mkdir(parents=True)
    monkeypatch.setattr(machine, "KERNEL_GPUS", Path("nodes").absolute())
    for outcome in ("miss", "hit"):
        for arch, version in (("gfx1100", 110000), ("gfx1201", 120001)):
            properties.write_text(f"simd_count 192\ngfx_target_version {version}\n")
            assert start(built_in.with_env(STANDIN_ARCH=arch), model).outcomes == [outcome]


def test_a_cache_from_a_pc_with_another_processor_says_so(start, tmp_path, monkeypatch):
    here, there = (models.dense(tmp_path / folder / "model.onnx") for folder in ("here", "there"))
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(environment, "cpu_info", lambda field: "Another")
        start(CPU, there)
    with pytest.raises(NotCached, match=r"it was .*Another"):
        start(CPU, here, only_if_cached=True)


def test_numpys_names_for_the_processors_features_do_not_count(start, backend, model, monkeypatch):
    start(backend, model)
    monkeypatch.setattr(np, "show_config", lambda *_, **__: {"SIMD Extensions": {"found": ["RENAMED"]}})
    assert start(backend, model).outcomes == ["hit"]


def test_a_variable_that_only_native_code_sees_cannot_defeat_the_key(start, amd, model, cache):
    os.putenv("ORT_MIGRAPHX_CACHE_DIR", ".")
    try:
        assert [start(amd, models.dense(model, seed)).y for seed in (0, 1)] == [[expected(0)], [expected(1)]]
    finally:
        os.unsetenv("ORT_MIGRAPHX_CACHE_DIR")
    assert len(program_entries(cache)) == 2 and not list(Path().glob("*.mxr"))


def test_a_later_shape_is_compiled_with_the_variables_of_the_call(start, standin, open_model, monkeypatch):
    seen, x = start(standin, open_model), np.full((2, 32), 1 / 3, np.float32)
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    y = np.float32(seen.run(x=x))
    assert (y != y.astype(np.float16)).any() and os.environ["ORT_MIGRAPHX_FP16_ENABLE"] == "1"


@posix
def test_dot_dot_after_a_link_means_what_it_means_to_the_system(start, tmp_path):
    models.dense(tmp_path / "model.onnx", seed=0)
    (models.dense(tmp_path / "far" / "model.onnx", seed=1).parent / "sub").mkdir()
    (tmp_path / "link").symlink_to("far/sub")
    assert start(CPU, "link/../model.onnx").y == [expected(1)]


def test_checksums_stream_and_cover_every_part_of_a_file(tmp_path):
    size, file, digests = 100 * 2**20 + 1, tmp_path / "big", set()
    for position in (0, size // 4 + 7, size // 2, size - 2**20, size - 1):
        with open(file, "wb") as out:
            out.truncate(size)
            out.seek(position)
            out.write(b"\1")
        tracemalloc.start()
        digests.add(digest(file))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < size / 20
    assert len(digests) == 5
