"""Getting resnet50.onnx, from a server on loopback."""

import hashlib
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnx
import pytest
from support.harness import CPU, check

import mxr_cache_example as script

BODY = bytes(range(256)) * 10_000


@pytest.fixture
def server(monkeypatch):
    """Answers by `server.plan`, one item for each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            step = server.plan.pop(0)
            server.seen.append((self.path, os.path.exists("resnet50.onnx")))
            body = {"cut": BODY[: 2**20 + 5], "wrong": BODY[::-1], "long": BODY * 2}.get(step, BODY)
            self.send_response(step if isinstance(step, int) else 200)
            self.send_header("Content-Length", str(max(len(body), len(BODY))))
            self.end_headers()
            with suppress(ConnectionError):  # the client hangs up on an error status
                self.wfile.write(body)

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def download(server, folder, *plan):
    server.plan = list(plan)
    script.download(server.url, folder / "resnet50.onnx", len(BODY), hashlib.sha256(BODY).hexdigest(), pauses=(0, 0))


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
    monkeypatch.setattr(script.sys.stderr, "isatty", lambda: True)
    download(server, tmp_path, 200)
    assert f"[{'#' * 40}] 3 of 3 MB" in capsys.readouterr().err


@pytest.mark.slow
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
    script.build_resnet50(path := tmp_path / "generated.onnx")
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert sum(node.op_type == "Conv" for node in model.graph.node) == 53
    assert sum(np.prod(tensor.dims) for tensor in model.graph.initializer) == 25_557_032 + 53_120  # and running stats
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    (logits,) = script.ort.InferenceSession(path).run(None, {"data": images})
    assert logits.shape == (2, 1000) and np.isfinite(logits).all()
    assert script.compare({"y": logits[0]}, {"y": logits[1]}, script.Tolerance()).verdict == "different"
