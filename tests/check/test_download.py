"""Getting resnet50.onnx, from a server on loopback."""

import hashlib
import os
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from check.pretend import captured, check
from support import models
from support.harness import CPU, SCRIPT, finish, posix, spawn
from support.server import BODY

from mxr_cache.check import resnet
from mxr_cache.check.resnet import build_resnet50
from mxr_cache.cli import main as cli
from mxr_cache.graph.compare import Tolerance, compare
from mxr_cache.provider.discovery import find_plugins
from mxr_cache.provider.environment import processor, processor_name
from mxr_cache.provider.setup import DeviceRequest


def download(server, folder, answer):
    server.plan = [answer]
    resnet.download(server.url, folder / "resnet50.onnx", len(BODY), hashlib.sha256(BODY).hexdigest())


def build_small_model(path):
    models.dense(path)


@pytest.fixture
def zoo(server, monkeypatch):
    """It refuses every request. A small model is generated in place of ResNet-50."""
    server.plan = [403] * 5
    monkeypatch.setattr(resnet, "RESNET_URL", server.url)
    monkeypatch.setattr(resnet, "build_resnet50", build_small_model)
    return server


def test_the_file_gets_its_name_only_when_it_is_whole(server, tmp_path):
    download(server, tmp_path, 200)
    assert os.listdir(tmp_path) == ["resnet50.onnx"] and (tmp_path / "resnet50.onnx").read_bytes() == BODY
    assert [existed for _, existed in server.seen] == [False]


@pytest.mark.parametrize(
    ("answer", "why"), [(403, "403"), (503, "503"), ("cut", "IncompleteRead"), ("wrong", "SHA-256"), ("long", "SHA")]
)
def test_a_failure_is_not_tried_again_and_leaves_nothing(server, tmp_path, answer, why):
    with pytest.raises(OSError, match=why):
        download(server, tmp_path, answer)
    assert len(server.seen) == 1 and not os.listdir(tmp_path)


def test_a_file_that_appeared_meanwhile_is_kept(server, tmp_path):
    (tmp_path / "resnet50.onnx").write_text("mine")
    download(server, tmp_path, 200)
    assert (tmp_path / "resnet50.onnx").read_text() == "mine"


def test_a_terminal_sees_the_progress(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    download(server, tmp_path, 200)
    assert "3 of 3 MB" in capsys.readouterr().err


@pytest.mark.slow
def test_with_no_plugin_and_no_download_the_readmes_command_makes_one_attempt_and_goes_on(server, tmp_path):
    server.plan = [403] * 5
    if find_plugins(DeviceRequest())[0]:
        pytest.skip("this machine has AMD's plugin")
    result = finish(spawn(CPU.with_env(HF_ENDPOINT=server.url), SCRIPT))
    assert server.seen == [("/onnxmodelzoo/resnet50-v2-7/resolve/main/resnet50-v2-7.onnx", False)]
    assert result.code == 0 and result.err.count("The download failed") == 1 and "error" not in result.err
    assert "ResNet-50, generated" in result.out and not os.listdir(tmp_path)


def test_a_generated_model_is_reported_and_kept_only_in_out_dir(zoo, tmp_path):
    report = check(CPU, "resnet50.onnx").json
    (note,) = report["notes"]
    assert report["model"]["generated"] is True and "403" in note and "keep it with --out-dir" in note
    assert not os.listdir(tmp_path)
    assert (
        check(CPU, "resnet50.onnx", "--out-dir=out").code == 0 and onnx.load("out/resnet50-generated.onnx").graph.node
    )


@posix
def test_a_first_run_with_no_gpu_says_each_thing_once(zoo):
    if find_plugins(DeviceRequest())[0]:
        pytest.skip("this machine has AMD's plugin")
    result = captured(CPU, lambda: cli.run([]))
    said = result.out + result.err
    once = ["The download failed", "no AMD plugin found", "libamdgpu-ep.so", "cache_dir", "env_var", "epcontext"]
    assert result.code == 0 and [words for words in once if said.count(words) != 1] == []
    assert "Windows" not in said and processor() not in said and processor_name() in said


@pytest.mark.parametrize("allowed", [True, False])
def test_the_caller_can_forbid_the_download(zoo, allowed):
    result = captured(CPU, lambda: cli.run(CPU.flags, download=allowed))
    assert (result.code, len(zoo.seen), "download" in result.err) == (0, allowed, allowed)


def test_no_other_name_is_downloaded(zoo):
    assert check(CPU, "resnet18.onnx").code == 2 and not zoo.seen


@pytest.mark.slow
def test_the_generated_model_is_a_resnet50_whose_outputs_depend_on_the_input(tmp_path):
    build_resnet50(path := tmp_path / "generated.onnx")
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert sum(node.op_type == "Conv" for node in model.graph.node) == 53
    assert sum(np.prod(tensor.dims) for tensor in model.graph.initializer) == 25_557_032 + 53_120  # and running stats
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    (logits,) = ort.InferenceSession(path).run(None, {"data": images})
    assert logits.shape == (2, 1000) and np.isfinite(logits).all()
    assert compare({"y": logits[0]}, {"y": logits[1]}, Tolerance()).verdict == "different"
