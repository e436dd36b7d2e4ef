"""An application that holds one cached_session() and makes the runs that the test sends it."""

import base64
import pickle
import subprocess
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from support.harness import answer, start_app


class Raised(NamedTuple):
    kind: str
    text: str


class Remote:
    """`opened` is None, or what cached_session() raised. Answers are judged by the model as it is at the start."""

    def __init__(self, backend, model, cache, **keywords):
        quiet = ort.SessionOptions()
        quiet.log_severity_level = 4
        quiet.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.cpu = ort.InferenceSession(inlined(model), quiet, providers=["CPUExecutionProvider"])
        self.process = start_app(backend, model, cache, {"stdin": subprocess.PIPE}, "serve", **keywords)
        self.opened = self.receive()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            self.process.kill()
        else:
            self.seen = answer(self.process)

    def receive(self):
        for line in self.process.stdout:
            if line.startswith(b"reply "):
                kind, value = pickle.loads(base64.b64decode(line[6:]))
                return Raised(kind, value) if kind else value
        raise AssertionError(f"the application died: {self.process.stderr.read().decode(errors='replace')}")

    def feed(self, *sizes):
        """Seeded values. Each input's open dimensions get its size, or the last one that is given."""
        rng, feed = np.random.default_rng(sizes), {}
        for index, spec in enumerate(self.cpu.get_inputs()):
            shape = [dim if isinstance(dim, int) else sizes[min(index, len(sizes) - 1)] for dim in spec.shape]
            feed[spec.name] = rng.standard_normal(shape, np.float32)
        return feed

    def send(self, feed):
        self.process.stdin.write(base64.b64encode(pickle.dumps(feed)) + b"\n")
        self.process.stdin.flush()

    def judge(self, feed, outputs):
        if isinstance(outputs, Raised):
            return outputs
        pairs = zip(outputs, self.cpu.run(None, feed), strict=True)
        return "right" if all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-4) for a, b in pairs) else "wrong"

    def run_on(self, feed):
        """Returns "right", "wrong", or what the run raised."""
        self.send(feed)
        return self.judge(feed, self.receive())

    def run(self, *sizes):
        return self.run_on(self.feed(*sizes))

    def runs(self, batches):
        return [self.run(batch) for batch in batches]

    def first_error(self, *sizes):
        """From opening, as with fixed shapes, or else from a run."""
        return self.opened or self.run(*sizes)


def inlined(model):
    import onnx

    return onnx.load(model).SerializeToString()
