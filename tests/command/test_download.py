"""Getting resnet50.onnx, from a server on loopback."""

import hashlib
import os
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.harness import CPU, check
from support.server import BODY

from mxr_cache.check.resnet import build_resnet50, download_patiently
from mxr_cache.compare import Tolerance, compare


def download(server, folder, *plan):
    server.plan = list(plan)
    download_patiently(server.url, folder / "resnet50.onnx", len(BODY), hashlib.sha256(BODY).hexdigest(), pauses=(0, 0))


def test_passing_faults_are_retried_and_no_part_has_the_final_name(server, tmp_path):
    download(server, tmp_path, 503, "cut", 200)
    assert os.listdir(tmp_path) == ["resnet50.onnx"] and (tmp_path / "resnet50.onnx").read_bytes() == BODY
    assert [existed for _, existed in server.seen] == [False] * 3


@pytest.mark.parametrize(
    ("plan", "why"), [([403], "403"), (["wrong"], "SHA-256"), (["long"], "SHA"), ([500] * 3, "500")]
)
def test_a_failure_leaves_nothing(server, tmp_path, plan, why):
    with pytest.raises(OSError, match=why):
        download(server, tmp_path, *plan)
    assert len(server.seen) == len(plan) and not os.listdir(tmp_path)


def test_a_file_that_appeared_meanwhile_is_kept(server, tmp_path):
    (tmp_path / "resnet50.onnx").write_text("mine")
    download(server, tmp_path, 200)
    assert (tmp_path / "resnet50.onnx").read_text() == "mine"


def test_a_terminal_gets_a_progress_bar(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    download(server, tmp_path, 200)
    assert f"[{'#' * 40}] 3 of 3 MB" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.thorough
def test_after_a_failed_download_the_run_goes_on_with_a_generated_model(server, tmp_path):
    server.plan = [403]
    result = check(CPU.with_env(HF_ENDPOINT=server.url), "resnet50.onnx")
    assert server.seen == [("/onnxmodelzoo/resnet50-v2-7/resolve/main/resnet50-v2-7.onnx", False)]
    assert result.code == 0 and result.json["model"]["generated"] is True and "403" in result.json["notes"][0]
    assert not os.listdir(tmp_path) and "keep it with --out-dir" in result.json["notes"][0]
    server.plan = [403]
    assert check(CPU.with_env(HF_ENDPOINT=server.url), "resnet50.onnx", "--out-dir=out").code == 0
    assert onnx.load("out/resnet50-generated.onnx").graph.name == "resnet50"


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
