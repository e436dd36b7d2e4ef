"""A server on loopback that stands for the Model Zoo."""

import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

BODY = bytes(range(256)) * 10_000


@contextmanager
def serving():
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

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
