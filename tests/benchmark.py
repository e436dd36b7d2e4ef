"""Speed and memory, as ratios from one run: `python tests/benchmark.py [ROUNDS]`.

The first part is on the CPU provider. The second is on the plugin that MXR_TEST_EP_LIBRARY names, or else the stand-in.
Every sample is a new process, the contenders take turns, and each figure is a median. Files are in the page cache.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime as ort
import psutil
from support.harness import CPU, ROOT, SCRIPT, Backend, finish, spawn, standin

sys.path.insert(0, str(ROOT))
from support import models
from support.hub import fetch

from mxr_cache.check.resnet import build_resnet50
from mxr_cache.environment import processor

START = """
import sys, time, numpy as np, onnxruntime as ort
model, settings = sys.argv[1], ort.SessionOptions()
feed = {{"data": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}}
{prepare}
began = time.perf_counter()
({create}).run(None, feed)
print(time.perf_counter() - began)
"""
IMPORT = f"sys.path.insert(0, {str(ROOT)!r}); import mxr_cache as script"
CREATE = "ort.InferenceSession(model, settings, providers=['CPUExecutionProvider'])"
PLAIN = START.format(prepare="", create=CREATE)
SAVE = START.format(
    prepare="settings.optimized_model_filepath = sys.argv[2]\n"
    "settings.add_session_config_entry('session.optimized_model_external_initializers_file_name', 'weights')",
    create=CREATE,
)
LOAD = START.format(
    prepare="settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL", create=CREATE
)
CACHED = START.format(prepare=IMPORT, create="script.cached_session(model, sys.argv[2], provider='cpu')")
HIT = f"""
import sys, time, tracemalloc, onnxruntime; {IMPORT}
if sys.argv[3] == "heap": tracemalloc.start()
began = time.perf_counter()
script.cached_session(sys.argv[1], sys.argv[2], provider="cpu")
print(tracemalloc.get_traced_memory()[1] or time.perf_counter() - began)
"""
PLUGIN = f"""
import json, sys, time, timeit, numpy as np, psutil; {IMPORT}
import mxr_cache_example as example
from pathlib import Path
model, cache, library, what = sys.argv[1:]
def feed(length):
    return {{name: np.ones((1, length), np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")}}
def pins(length):
    return {{"batch_size": 1, "sequence_length": length}}
def cached(**keywords):
    return script.cached_session(model, cache, ep_library=library, **keywords)
def plain(length):
    return example.with_cache_dir(model, example.new_settings(pins(length)), *example.pick_gpu(Path(library)), cache)
def megabytes():
    return psutil.Process().memory_info().rss / 1e6
began = time.perf_counter()
if what in ("cached", "plain"):
    (cached(dims=pins(16)) if what == "cached" else plain(16)).run(None, feed(16))
    print(time.perf_counter() - began)
if what == "turns":
    lengths, session = (16, 32, 64), cached()
    contenders = [dict.fromkeys(lengths, session), {{length: plain(length) for length in lengths}}]
    def seconds(sessions):
        return timeit.timeit(lambda: [sessions[length].run(None, feed(length)) for length in lengths], number=20)
    print(np.median([[seconds(sessions) for sessions in contenders] for _ in range(12)][1:], axis=0).tolist())
if what == "memory":
    session = cached(max_bytes=10**9)
    sizes = [session.run(None, feed(length)) and megabytes() for length in range(61, 1, -1)]
    print([sizes[-1], sizes[3]])
"""


def run(*arguments, backend=CPU):
    result = finish(spawn(backend, *arguments))
    assert result.code == 0, result.err
    return result.out


def reported(code, *arguments):
    return lambda: json.loads(run("-c", code, *arguments))


def wall(*commands):
    def measure():
        began = time.perf_counter()
        for command in commands:
            run(*command)
        return time.perf_counter() - began

    return measure


def medians(rounds, *contenders):
    samples = [[contender() for contender in contenders] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def show(what, top, bottom, target, unit="s"):
    print(f"{what:<58}{top / bottom:6.2f}x   {top:.3f} / {bottom:.3f} {unit:<3} target: {target}", flush=True)


def parent_memory(model):
    """The most resident memory, in MB, that the script's own process has while a child runs."""
    process, most = spawn(CPU, SCRIPT, "--model", model, *CPU.flags), 0
    parent = psutil.Process(process.pid)
    while process.poll() is None:
        most = max(most, parent.memory_info().rss if parent.children() else 0)
        time.sleep(0.02)
    assert finish(process).code == 0
    return most / 1e6


def on_the_cpu(folder, rounds):
    print(f"{processor()}, {psutil.cpu_count()} cores, onnxruntime {ort.__version__}, {rounds} rounds")
    build_resnet50(resnet := folder / "resnet.onnx")
    run("-c", CACHED, resnet, cache := folder / "cache")
    (saved,) = cache.glob("*/optimized.onnx")
    plain, unchecked, cached = medians(
        5 * rounds, reported(PLAIN, resnet), reported(LOAD, saved), reported(CACHED, resnet, cache)
    )
    show("no cache / warm cached_session()", plain, cached, "at least 4")
    show("warm cached_session() / unchecked load", cached, unchecked, "at most 1.25")

    def bare():
        (out := folder / "bare").mkdir()
        seconds = wall(("-c", PLAIN, resnet), ("-c", SAVE, resnet, out / "m.onnx"), ("-c", LOAD, out / "m.onnx"))()
        shutil.rmtree(out)
        return seconds

    show(
        "a whole run / bare processes, same starts",
        *medians(rounds, wall((SCRIPT, "--model", resnet, *CPU.flags)), bare),
        "at most 1.6",
    )
    tiny = models.dense(folder / "tiny.onnx")
    show("the parent's memory: ResNet-50 / a 2 kB model", parent_memory(resnet), parent_memory(tiny), "about 1", "MB")

    large, small = (models.tables(folder / str(count) / "m.onnx", count, 25_000, filled=True) for count in (10, 1))
    for what, target, unit, scale in (("time", "at most 10", "s", 1), ("heap", "about 1", "MB", 1e6)):
        figures = medians(rounds, *(reported(HIT, model, cache, what) for model in (large, small)))
        show(f"{what} of a hit: 1 GB / 0.1 GB of external data", *(figure / scale for figure in figures), target, unit)


def on_the_plugin(folder, rounds):
    real = os.environ.get("MXR_TEST_EP_LIBRARY")
    amd = Backend("amd", Path(real).absolute()) if real else standin(folder / "plugin")
    print(f"MiniLM on {real or 'the stand-in'}")
    model = shutil.copy(fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "minilm.onnx")

    def start(what, cold=False):
        def measure():
            if cold:
                shutil.rmtree(folder / what, ignore_errors=True)
            return json.loads(run("-c", PLUGIN, model, folder / what, amd.library, what, backend=amd))

        return measure

    cold = medians(rounds // 3 + 1, start("cached", cold=True), start("plain", cold=True))
    show("cold cached_session() / plain compile", *cold, "none")
    show("warm cached_session() / unchecked load", *medians(rounds, start("cached"), start("plain")), "at most 1.25")
    show("three stored sizes in turn / three pinned sessions", *start("turns")(), "at most 1.1")
    show("memory after 60 shapes / after 4", *start("memory")(), "at most 1.2", "MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (on_the_cpu, on_the_plugin):
            part(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 31)
