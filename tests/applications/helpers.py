"""What the tests of this folder share."""

import functools
import inspect
import json
import logging
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from support import harness, models
from support.models import FLOAT, node, tensor

CPU = "CPUExecutionProvider"
INT64 = models.TensorProto.INT64
RUN_FUNCTION = (
    "import pickle, runpy, sys; sys.path[:0] = sys.argv[3:]; "
    "function = runpy.run_path(sys.argv[1])[sys.argv[2]]; "
    "getattr(function, '__wrapped__', function)(*(call := pickle.load(sys.stdin.buffer))[0], **call[1])"
)


def start_process(backend, function, *arguments, **keywords):
    """A new Python that calls a function of a test file."""
    place = inspect.getfile(function), function.__name__, harness.ROOT, harness.SUPPORT.parent
    process = harness.spawn(backend, "-c", RUN_FUNCTION, *place, stdin=subprocess.PIPE)
    pickle.dump((arguments, keywords), process.stdin)
    process.stdin.flush()
    return process


def run_process(backend, function, *arguments, **keywords):
    result = harness.finish(start_process(backend, function, *arguments, **keywords))
    if skipped := re.search("^Skipped: (.*)", result.err, re.MULTILINE):
        pytest.skip(skipped[1])
    assert result.code == 0, result.err
    return result


def in_own_process(test):
    """For a test that calls enable(), which changes its process for good. A back end among its fixtures is set up."""

    @functools.wraps(test)
    def run(**fixtures):
        backend = next((value for value in fixtures.values() if isinstance(value, harness.Backend)), harness.CPU)
        run_process(backend, test, **fixtures)

    return run


def compile_in_process():
    """As in a frozen application. It saves the time that children take to start."""
    sys.frozen = True


class Log(logging.Handler):
    """What the package logs from now on."""

    def __init__(self):
        super().__init__()
        self.records, self.logger = [], logging.getLogger("mxr_cache_example")
        self.logger.setLevel(logging.INFO)
        self.logger.addHandler(self)

    def emit(self, record):
        self.records.append(record)

    def saying(self, words):
        return [record.getMessage() for record in self.records if words in record.getMessage()]

    @property
    def warnings(self):
        """But for the one that compiling in the test's own process brings."""
        texts = (record.getMessage() for record in self.records if record.levelno >= logging.WARNING)
        return [text for text in texts if "so it compiles in this process" not in text]


def ones(batch=1):
    """An input for models.dense()."""
    return {"x": np.ones((batch, 32), np.float32)}


def answerer(session, batch=1, seed=0):
    """Run a session on models.dense(), check the answer, and say which kind of provider gave it."""
    assert session.run(None, ones(batch))[0].tolist() == models.expected(seed, batch)
    return last_answerer(session)


def last_answerer(session):
    return "cpu" if session.get_providers()[0] == CPU else "gpu"


def plain_session(model):
    return InferenceSession(model, providers=[CPU])


def assert_same(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, wanted, rtol=1e-4, atol=1e-5, strict=True)


def command(capsys, *arguments):
    """Run a command in this process."""
    from mxr_cache import main

    capsys.readouterr()
    return harness.Result(main(list(map(str, arguments))), *capsys.readouterr())


def listed(capsys, cache):
    return command(capsys, "list", "--cache-dir", cache, "--json").json["entries"]


def error_of(result):
    """The one message of a command that was refused."""
    assert result.code == 2 and result.err.count("error: ") == 1, result
    assert not result.out or json.loads(result.out)["error"] in result.err
    return result.err.splitlines()[-1]


def programs(cache):
    return sorted(Path(cache).glob("mxr-*/*.mxr"))


def encoder(path, masked=True):
    """Like a text encoder: a row for each token, to which the sentence's sum is added."""
    nodes = [
        node("Gather", ["table", "input_ids"], ["rows"]),
        node("Cast", ["attention_mask"], ["flags"], to=FLOAT),
        node("Unsqueeze", ["flags", "last"], ["column"]),
        node("Mul" if masked else "Add", ["rows", "column"], ["kept"]),
        node("ReduceSum", ["kept", "along"], ["sum"]),
        node("Add", ["rows", "sum"], ["hidden"]),
    ]
    shape = ["batch_size", "sequence_length"]
    inputs = [tensor(name, INT64, shape) for name in ("input_ids", "attention_mask")]
    stored = {"table": models.weights(0), "last": np.array([2], np.int64), "along": np.array([1], np.int64)}
    return models.save(path, nodes, inputs, [tensor("hidden", FLOAT, [*shape, 16])], stored)


def sentence(length, batch=1):
    ids = np.random.default_rng(length).integers(1, 32, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def image_filter(path, sides=("height", "width"), layers=1):
    """With more than one layer, zeros beside the image change what comes out at its edge."""
    names = ["x", *(f"t{layer}" for layer in range(layers))]
    nodes = [node("Conv", [names[layer], "w"], [names[layer + 1]], pads=[1] * 4) for layer in range(layers)]
    ends = ([tensor(name, FLOAT, [1, 2, *sides])] for name in "xy")
    kernel = np.random.default_rng(0).standard_normal((2, 2, 3, 3), np.float32)
    return models.save(path, [*nodes, node("Tanh", names[-1:], ["y"])], *ends, {"w": kernel})


def image(height, width):
    return {"x": np.random.default_rng(0).standard_normal((1, 2, height, width), np.float32)}
