"""Bad input: exit 2 before any compile, one line that names the cause, and nothing lost."""

import io
import os
import zipfile
from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest
from check.pretend import check
from onnx import TensorProto, helper
from support import harness, models
from support.harness import CPU, contents, obey_permissions, posix
from support.models import FLOAT, node, tensor

from mxr_cache import UserError
from mxr_cache.graph.inputs import convert, read_arrays
from mxr_cache.graph.model import Input


@pytest.fixture
def refused(standin, tmp_path):
    """Runs the checker, which must stop before any compile, with one line of error, and lose nothing."""

    def run(message, model, *flags, backend=standin, parsed=True, **popen):
        before = contents(tmp_path)
        result = (harness.check if popen else check)(backend, model, *flags, **popen)
        assert (result.code, standin.events("compile")) == (2, 0), result.err
        (error,) = (line for line in result.err.splitlines() if line.startswith("error: "))
        assert error == result.err.splitlines()[-1] and message in error
        assert (message in result.json["error"] and result.json["modes"] == []) if parsed else result.out == ""
        before.pop(standin.library.with_name("events.log"), None)
        assert contents(tmp_path).items() >= before.items()

    return run


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"", "is empty"),
        (slice(0, 1000), "cut short"),
        (slice(0, -6), "cut short"),  # just before its last field, so that it still parses
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML page"),
        (b"PK\3\4 weights of another framework", "not an ONNX file"),
        (b"\x14\0\0\0ORTM" + bytes(100), "in ORT format"),
        pytest.param(b" " * 10**7, "not an ONNX file", id="spaces"),
    ],
)
def test_a_file_that_is_no_model(refused, model, tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(model.read_bytes()[content] if isinstance(content, slice) else content)
    refused(message, "bad.onnx", backend=CPU)


def test_a_compiled_file_as_the_model(refused, model, tmp_path):
    nodes = [node("EPContext", ["x"], ["y"], domain="com.microsoft")]
    refused(
        "already compiled",
        models.save(tmp_path / "c.onnx", nodes, [tensor("x", FLOAT, [1])], [tensor("y", FLOAT, [1])]),
    )
    refused("already compiled", model.rename("program.mxr"))


@pytest.mark.parametrize(
    ("location", "message"),
    [("gone.bin", "missing"), ("short.bin", "cut short"), ("../w.bin", "outside"), ("{tmp}/w.bin", "outside")],
)
def test_bad_external_data(refused, tmp_path, location, message):
    weights = {"w": models.external_tensor("w", [4], location.format(tmp=tmp_path))}
    ends = [tensor("x", FLOAT, [4])], [tensor("y", FLOAT, [4])]
    model = models.save(tmp_path / "in" / "model.onnx", [node("Add", ["x", "w"], ["y"])], *ends, weights)
    (tmp_path / "w.bin").write_bytes(bytes(16))
    model.with_name("short.bin").write_bytes(bytes(8))
    refused(message, model, backend=CPU)


@pytest.mark.parametrize("too_new", [{"opset": 99}, {"ir_version": 99}])
def test_a_model_newer_than_onnxruntime(refused, tmp_path, too_new):
    ends = [tensor("x", FLOAT, [4])], [tensor("y", FLOAT, [4])]
    refused("Update onnxruntime", models.save(tmp_path / "new.onnx", [node("Relu", ["x"], ["y"])], *ends, **too_new))


def test_inputs_that_cannot_be_generated(refused, tmp_path):
    refused("numpy can hold", models.unary(tmp_path / "a.onnx", "Identity", kind=TensorProto.BFLOAT16), backend=CPU)
    ends = [tensor("x", FLOAT, [1])], [tensor("y", TensorProto.BFLOAT16, [1])]
    refused(
        "'y' is not a tensor", models.save(tmp_path / "c.onnx", [node("Cast", ["x"], ["y"], to=16)], *ends), backend=CPU
    )
    refused("numpy cannot make", models.unary(tmp_path / "d.onnx", "Relu", [1] * 70), backend=CPU)
    latin = models.unary(tmp_path / "e.onnx", "Relu", name="caf_")
    latin.write_bytes(latin.read_bytes().replace(b"caf_", b"caf\xe9"))
    refused("not UTF-8", latin, backend=CPU)
    refused("gives no shape", models.unary(tmp_path / "b.onnx", "Relu", shape=None), backend=CPU)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dim M=2", "Its symbolic ones: N"),
        ("--dim N=99999999999999999999", "limit of 4 GiB"),
        ("--device 1", "no device 1"),
        ("--provider cpu", "is not the provider 'cpu'"),
        ("--ep-library nowhere", "does not exist"),
        ("--ep-library .", "holds neither"),
        ("--ep-library model.onnx", "not a plugin library"),
        ("--out-dir model.onnx/out", "--out-dir cannot be written"),
        ("--option cache_dir=mine", "--check-cache audits"),
        ("--option ep.migraphx.cache_dir=mine", "Leave out"),
        ("--option ep.context_enable=1", "Leave out"),
        ("--option migraphx_model_cache_dir=x", "cache option is 'cache_dir'"),
        ("--option migraphx_load_compiled_path=x", "cache option is 'cache_dir'"),
        ("--option fp61_enable=1", "Check the option's name"),
        ("--inputs model.onnx", "cannot be read as an .npz"),
        ("--check-cache nowhere", "does not exist"),
        ("--check-cache model.onnx", "the model itself"),
        ("--check-cache . --out-dir out", "lies in the cache"),
        ("--check-cache . --option force_recompile=1", "turns the cache off"),
    ],
)
def test_bad_flags(refused, tmp_path, flags, message):
    refused(message, models.dense(tmp_path / "model.onnx", batch="N"), *flags.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dim N=-1", "0 or more"),
        ("--dim N", "NAME=SIZE"),
        ("--dim N = 4", "no spaces around the ="),
        ("--dim N= 4", "no spaces around the ="),
        ("--dim N =4", "no spaces around the ="),
        ("--dim N=1,4", "must have one size"),
        ("--option fp16", "KEY=VALUE"),
        ("--device -1", "0 or more"),
        ("--rtol nan", "must be a number"),
        ("--timeout 0", "must be a number"),
        ("--benchmark 1.5", "whole number"),
        ("--mode fast", "invalid choice"),
    ],
)
def test_flags_that_cannot_be_parsed(refused, model, flags, message):
    refused(message, model, *flags.split(), parsed=False)


def test_a_provider_that_is_not_there(refused, standin, built_in, model):
    refused("lists no device", model, backend=standin.with_env(STANDIN_GPUS=""))
    refused("no device 1", model, "--device=1", backend=CPU)
    refused("Invalid device ID", model, "--device=1", backend=built_in)
    refused("cannot load", model, "--check-cache=.", backend=CPU)
    if "MIGraphXExecutionProvider" not in ort.get_available_providers():
        refused("install onnxruntime-migraphx", model, backend=replace(CPU, provider="migraphx"))


def test_names_from_another_generation(refused, standin, built_in, model):
    refused("cache option is 'migraphx_model_cache_dir'", model, "--option=cache_dir=x", backend=built_in)
    for backend, leftover, own in (
        (standin, "ORT_MIGRAPHX_MODEL_CACHE_PATH", "ORT_MIGRAPHX_CACHE_DIR"),
        (standin, "ORT_MIGRAPHX_CACHE_PATH", "ORT_MIGRAPHX_CACHE_DIR"),
        (built_in, "ORT_MIGRAPHX_CACHE_DIR", "ORT_MIGRAPHX_MODEL_CACHE_PATH"),
    ):
        result = check(backend.with_env(**{leftover: "x"}), model, "--mode=env_var")
        assert result.code == 0 and result.json["notes"][0].startswith(leftover) and own in result.json["notes"][0]


@posix
def test_install_ep_is_for_windows_and_names_what_works_elsewhere(refused, model):
    refused("Windows only. With an AMD GPU and ROCm, give --ep-library", model, "--install-ep")


@posix
def test_a_shared_library_that_is_no_plugin(refused, model):
    refused("not a plugin library", model, "--ep-library", np._core._multiarray_umath.__file__)


@posix
def test_an_out_dir_that_we_may_not_write(refused, model, cache):
    cache.mkdir(0o555)
    refused("--out-dir cannot be written", model, "--out-dir", cache, preexec_fn=obey_permissions)


@posix
@pytest.mark.parametrize("name", [b"caf\xe9.onnx", b"caf\xe9/model.onnx"])
def test_a_model_whose_path_is_not_utf_8(refused, tmp_path, name):
    refused("is not UTF-8, so onnxruntime cannot open it", models.dense(tmp_path / os.fsdecode(name)))


@posix
def test_an_out_dir_whose_path_is_not_utf_8_works(standin, model, tmp_path):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    assert check(standin, model, "--out-dir", out).code == 0 and list(out.glob("cache_dir/*.mxr"))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        ({"data": np.ones((1, 32))}, [], "the model's inputs are ['x']"),
        ({"x": np.ones((1, 31))}, [], "takes ['N', 32]"),
        ({"x": np.ones(32)}, [], "takes ['N', 32]"),
        ({"x": np.ones((3, 32))}, ["--dim=N=2"], "with {'N': 2}"),
        ({"x": np.full((1, 32), 1e300)}, [], "do not fit float32"),
        ({"x": np.full((1, 32), "text")}, [], "do not fit float32"),
        ({"x": np.full((1, 32), Trap())}, [], "pickled objects"),
    ],
)
def test_bad_inputs(refused, tmp_path, arrays, flags, message):
    np.savez("in.npz", **arrays)
    refused(message, models.dense(tmp_path / "model.onnx", batch="N"), "--inputs=in.npz", *flags, backend=CPU)
    assert not os.path.exists("unpickled")


@pytest.mark.parametrize(("rows", "message"), [(10**12, "limit of 4 GiB"), (5, "cannot be read as an .npz")])
def test_a_header_that_promises_more_than_the_file_holds(refused, tmp_path, rows, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, 32)})
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    refused(message, models.dense(tmp_path / "model.onnx", batch="N"), "--inputs=in.npz", backend=CPU)


@pytest.mark.parametrize("values", [[1.5], [2**40], [np.nan]])
def test_values_that_an_integer_input_would_lose(values):
    with pytest.raises(UserError, match="do not fit int32"):
        convert(Input("ids", "i4", (1,), 0), np.array(values))


def test_nothing_to_run_is_exit_2(model):
    result = check(CPU, model, "--mode", "cache_dir")
    assert (result.code, result.row["status"], result.json["fresh"]) == (2, "skipped", None)
    assert result.err.splitlines()[-1].startswith("error: No mode could run") and "No mode" in result.json["error"]


@pytest.mark.parametrize(("name", "message"), [(b"caf\xe9.bin", "not a UTF-8"), (b"caf\0.bin", "not a UTF-8")])
def test_an_external_data_name_that_is_no_file_name(refused, tmp_path, name, message):
    model = models.dense(tmp_path / "model.onnx", external=True)
    model.write_bytes(model.read_bytes().replace(b"weights.bin", name.rjust(11, b"_")))
    refused(message, model, backend=CPU)


@posix
def test_external_data_in_a_link_loop(refused, tmp_path):
    model = models.dense(tmp_path / "model.onnx", external=True)
    os.remove("weights.bin")
    os.symlink("weights.bin", "weights.bin")
    refused("symbolic links", model, backend=CPU)


@pytest.mark.parametrize("header", [b"{'descr': '<f4', 'shape': ((1, 32", b"{'descr': 5}", b"{[]: 1}"])
def test_an_npz_with_a_broken_header(refused, model, header):
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header)
    refused("cannot be read as an .npz", model, "--inputs=in.npz", backend=CPU)


def test_a_sequence_input_is_named_as_one(refused, tmp_path):
    ends = [helper.make_tensor_sequence_value_info("x", FLOAT, [2])], [tensor("y", TensorProto.INT64, [])]
    refused("'x' is a sequence", models.save(tmp_path / "m.onnx", [node("SequenceLength", ["x"], ["y"])], *ends))


@posix
def test_a_npy_over_the_limit_is_refused_unread(tmp_path, monkeypatch):
    np.lib.format.open_memmap("huge.npy", "w+", np.float32, (2**30 + 2**20,))  # sparse
    monkeypatch.setattr(np, "load", None)
    with pytest.raises(UserError, match="exceed the limit of 4 GiB"):
        read_arrays(tmp_path / "huge.npy")
