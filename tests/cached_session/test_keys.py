"""cached_session(): what its key covers, and how it treats its caller."""

import json
import os
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from support import models
from support.harness import CPU, ODD, ROOT, app, contents, entries, finish, make_read_only, posix, spawn
from support.models import FLOAT, expected, node, tensor

import mxr_cache_example as script
from mxr_cache import sessions
from mxr_cache.cache import keys
from mxr_cache.files import digest
from mxr_cache.providers import AMDGPU_EP, Provider, Setup
from mxr_cache.sessions import open_in


@pytest.mark.windows
@pytest.mark.version
@pytest.mark.quick
def test_a_miss_and_then_a_hit(backend, tmp_path):
    model, cache = models.dense(tmp_path / ODD / "model.onnx"), tmp_path / ODD / "my cache"
    cold = app(backend, model, cache)
    before = contents(cache)
    warm = app(backend, model, cache)
    assert (cold["outcomes"], warm["outcomes"]) == (["miss"], ["hit"]), cold["log"] + warm["log"]
    assert cold["y"] == warm["y"] == [expected(0)]
    assert contents(cache) == before and warm["restored"] and warm["is_session"]
    assert not {"onnx", "requests"} & set(warm["imported"])
    suffix = {"cpu": "optimized.onnx", "qnn": "model_ctx.onnx", "amd": ".mxr"}[backend.name]
    assert any(path.name.endswith(suffix) for path in before)


@pytest.mark.windows
@pytest.mark.sampled
@pytest.mark.slow
def test_both_amd_libraries_and_the_built_in_provider_take_a_path_with_spaces(each_amd, built_in, model, tmp_path):
    for backend in (each_amd, built_in):
        assert [app(backend, model, tmp_path / ODD)["outcomes"] for _ in range(2)] == [["miss"], ["hit"]]


@pytest.mark.sampled
def test_a_return_to_an_earlier_version_is_a_hit_with_its_own_answers(backend, cache, tmp_path):
    seen = [app(backend, models.dense(tmp_path / "model.onnx", seed), cache) for seed in (0, 1, 0, 1)]
    assert [start["outcomes"] for start in seen] == [["miss"], ["miss"], ["hit"], ["hit"]]
    assert [start["y"] for start in seen] == [[expected(seed)] for seed in (0, 1, 0, 1)]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.quick
@pytest.mark.sampled
def test_new_weights_with_the_old_size_and_time(backend, cache, tmp_path, external):
    model = models.dense(tmp_path / "model.onnx", external=external)
    app(backend, model, cache)
    changed = model.with_name("weights.bin") if external else model
    stat = changed.stat()
    models.dense(model, seed=1, external=external)
    os.utime(changed, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    seen = app(backend, model, cache)
    assert changed.stat().st_size == stat.st_size and seen["y"] == [expected(1)]
    assert f"INFO miss: changed: {'external data' if external else 'model'} [{model}]" in seen["log"]


@pytest.mark.parametrize("place", ["constant", "subgraph", "function"])
@pytest.mark.version
@pytest.mark.sampled
def test_external_data_anywhere_in_the_model_counts(cache, tmp_path, place):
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
        seen = app(CPU, model, cache)
        assert (seen["y"], seen["outcomes"]) == ([(np.ones((1, 32)) @ models.weights(seed)).tolist()], [outcome])


@pytest.mark.sampled
def test_each_keyword_has_its_own_entry(backend, cache, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N")
    options = backend.options | {"session.intra_op.allow_spinning": "0"}
    changes = [{}, {"dims": {"N": 2}}, {"optimization": "basic"}, {"options": options}]
    seen = app(backend, model, cache, scenario="variants", dims={"N": 1}, changes=changes * 2)
    assert seen["outcomes"] == ["miss"] * 4 + ["hit"] * 4
    assert seen["y"][1] == seen["y"][5] == expected(0, batch=2)


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"ORT_MIGRAPHX_FP16_ENABLE": "1"}, "environment"),
        ({"MIGRAPHX_DISABLE_MLIR": "1"}, "environment"),
        ({"STANDIN_ARCH": "gfx1201"}, "device"),
        ("libamdgpu-ep.so", "provider"),
        ("libmigraphx-backend.so", "provider"),
        ("table.flatbuffers", "options"),
    ],
)
@pytest.mark.sampled
def test_the_surroundings_count(standin, model, cache, change, part):
    folder = standin.library.parent
    files = {"libamdgpu-ep.so": standin.library} | {
        n: folder / n for n in ("libmigraphx-backend.so", "table.flatbuffers")
    }
    for file in files.values():
        file.write_text("AMD stand-in 1")
    standin = standin.with_env(ORT_MIGRAPHX_INT8_CALIBRATION_TABLE_NAME=files["table.flatbuffers"])
    app(standin, model, cache)
    if isinstance(change, str):
        files[change].write_text("AMD stand-in 2")
    seen = app(standin.with_env(**change) if isinstance(change, dict) else standin, model, cache)
    assert seen["log"] == [f"INFO miss: changed: {part} [{model}]"]


@pytest.mark.parametrize(
    ("owner", "name", "value"), [(keys, "FORMAT", 2), (onnxruntime, "__version__", "9"), (keys, "processor", str)]
)
def test_versions_and_the_processor_count(model, cache, monkeypatch, owner, name, value):
    script.cached_session(model, cache, provider="cpu")
    monkeypatch.setattr(owner, name, value)
    script.cached_session(model, cache, provider="cpu")
    assert len(entries(cache)) == 2


@pytest.mark.sampled
def test_a_cache_moves_with_its_model(backend, tmp_path):
    app(backend, models.dense(tmp_path / "a" / "model.onnx", external=True), tmp_path / "a" / "cache")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    seen = app(backend, moved / "model.onnx", moved / "cache")
    assert (seen["outcomes"], seen["y"]) == (["hit"], [expected(0)])


@pytest.mark.windows
@pytest.mark.sampled
@pytest.mark.slow
def test_the_variable_cannot_defeat_the_key_even_with_threads(backend, cache, tmp_path):
    (tmp_path / "theirs").mkdir()
    pair = [str(models.dense(tmp_path / str(seed) / "model.onnx", seed)) for seed in (0, 1)]
    seen = app(backend.with_env(ORT_MIGRAPHX_CACHE_DIR="theirs"), "", cache, scenario="threads", models=pair)
    assert seen["y"] == [expected(0), expected(1)] * 4
    assert sorted(seen["outcomes"]) == ["hit"] * 6 + ["miss"] * 2
    assert seen["restored"] and not os.listdir(tmp_path / "theirs")


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.windows
@pytest.mark.sampled
@pytest.mark.thorough
@pytest.mark.slow
def test_open_dimensions_on_amd(amd, cache, tmp_path, external):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=external)
    assert app(amd, model, cache, batches=[1, 2])["y"] == [expected(0), expected(0, 2)]
    before = contents(cache)
    assert len([path for path in before if path.suffix == ".mxr"]) == 2
    assert app(amd, model, cache, batches=[2, 1])["outcomes"] == ["hit"] and contents(cache) == before
    models.dense(model, seed=1, batch="N", external=external)
    assert app(amd, model, cache, batches=[2, 3])["y"] == [expected(1, 2), expected(1, 3)]


@posix
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.sampled
def test_a_read_only_cache(backend, model, cache, warm):
    cache.mkdir()
    if warm:
        app(backend, model, cache)
    seen = app(backend, model, cache, make_read_only(cache))
    assert seen["y"] == [expected(0)] and len(seen["providers"]) == 1 + (backend != CPU)
    assert seen["log"][-1].startswith("INFO hit" if warm else "WARNING Not cached: [Errno 13]")


@posix
def test_a_new_shape_runs_on_a_read_only_cache(amd, cache, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N")
    app(amd, model, cache)
    seen = app(amd, model, cache, make_read_only(cache), batches=[1, 2])
    assert seen["y"] == [expected(0), expected(0, 2)] and seen["log"][0].startswith("WARNING New input shapes")


@posix
def test_a_disk_that_fills_up(backend, model, cache):
    import resource

    backend = backend.with_env(STANDIN_LOG=os.devnull)  # the limit holds for that file too
    seen = app(backend, model, cache, {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))})
    assert seen["y"] == [expected(0)] and seen["log"][-1].startswith("WARNING Not cached")
    assert not entries(cache)


def test_a_full_disk_is_seen_before_the_compile(model, cache, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10, 10, 0))
    assert script.cached_session(model, cache, provider="cpu").get_inputs()[0].name == "x"
    assert "No space left" in caplog.text and not os.listdir(cache)


def test_it_never_ends_on_the_cpu_unannounced(standin, model, cache):
    seen = app(standin.with_env(STANDIN_UNSUPPORTED="MatMul,Relu"), model, cache)
    assert seen["log"][-1].startswith("WARNING Running on the CPU: the provider took no node")
    seen = app(replace(CPU, provider="auto"), model, cache)
    assert seen["providers"] != ["CPUExecutionProvider"] or "WARNING Running on the CPU: no AMD" in seen["log"][0]


def test_qnn_with_open_dimensions_says_that_it_is_on_the_cpu(qnn, cache, tmp_path):
    seen = app(qnn, models.dense(tmp_path / "model.onnx", batch="N"), cache)
    assert seen["y"] == [expected(0)] and "Running on the CPU" in seen["log"][-1] and not entries(cache)


@posix
def test_dot_dot_after_a_link_means_what_it_means_to_the_system(cache, tmp_path):
    models.dense(tmp_path / "model.onnx", seed=0)
    (models.dense(tmp_path / "far" / "model.onnx", seed=1).parent / "sub").mkdir()
    (tmp_path / "link").symlink_to("far/sub")
    assert app(CPU, "link/../model.onnx", cache)["y"] == [expected(1)]


def test_a_relative_calibration_table_reaches_the_provider_as_an_absolute_one(model, tmp_path, monkeypatch):
    name = "ORT_MIGRAPHX_INT8_CALIBRATION_TABLE_NAME"
    (tmp_path / "table").touch()
    monkeypatch.setenv(name, "table")
    setup = Setup(Provider(AMDGPU_EP), {})
    monkeypatch.setattr(sessions, "start_session", lambda *_: os.environ[name])
    assert (open_in(None, None, setup, model, {}), os.environ[name]) == (str(tmp_path / "table"), "table")


def test_a_thread_that_outlives_the_main_one_is_cached_too(cache, tmp_path):
    model = models.tables(tmp_path / "model.onnx", count=1, rows=3000)
    code = f"""import sys, threading; sys.path.insert(0, {str(ROOT)!a}); from mxr_cache_example import cached_session
def serve():
    threading.main_thread().join()
    cached_session(*sys.argv[1:], provider="cpu")
threading.Thread(target=serve).start()"""
    assert "Not cached" not in finish(spawn(CPU, "-c", code, model, cache)).err and len(entries(cache)) == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": "nowhere.onnx"}, "cannot be read"),
        ({"dims": {"M": 1}}, "no dimension 'M'"),
        ({"options": {"cache_dir": "x"}}, "Leave out the option"),
        ({"optimization": "most"}, "must be one of"),
        ({"provider": "cuda"}, "must be one of"),
        ({"model": b"\x08\x08 a model's bytes"}, "`model` must be a path"),  # M1
        ({"cache_dir": None}, "`cache_dir` must be a path"),
        ({"dims": {"M": 1}}, "`dims`"),
        ({"dims": {"N": "2"}}, r"`dims\['N'\]` cannot be '2'"),
        ({"dims": "N=2"}, "`dims` must be a dict"),
        ({"ep_library": "nowhere.dll", "provider": "auto"}, "does not exist. Check `ep_library`"),
        ({"device": "1"}, "`device` cannot be"),
        ({"device": 1}, "`device` counts from 0"),
        ({"options": ["fp16"]}, "`options` must be a dict"),
        ({"timeout": 0}, "`timeout` cannot be 0"),
        ({"timeout": "60"}, "number of seconds"),
        ({"resident": 0}, "`resident` cannot be 0. Give a whole number, 1 or more"),
        ({"max_bytes": -1}, "`max_bytes` cannot be"),
        ({"settings": {"graph_optimization_level": 0}}, "`settings` cannot hold"),
        ({"settings": {"intra_op_num_threads": "two"}}, "wrong type"),
    ],
)
@pytest.mark.quick
def test_bad_arguments(model, cache, keywords, message):
    with pytest.raises(script.UserError, match=message):
        script.cached_session(**{"model": model, "cache_dir": cache, "provider": "cpu"} | keywords)
    assert not cache.exists()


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


def test_importing_has_no_side_effect(tmp_path):
    state = "(dict(os.environ), os.getcwd(), os.listdir(), logging.root.handlers[:], signal.getsignal(15))"
    code = f"""import json, logging, os, signal, sys, threading
before = {state}
sys.path.insert(0, {str(ROOT)!r}); import mxr_cache_example
print(json.dumps([before == {state}, threading.active_count(), list(sys.modules)]))"""
    same, threads, modules = json.loads(finish(spawn(CPU, "-c", code)).out)
    assert same and threads == 1 and not {"onnx", "requests", "filelock"} & set(modules)
