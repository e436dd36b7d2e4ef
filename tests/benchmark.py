"""Speed and memory on the CPU provider, as ratios from one run: `python tests/benchmark.py [ROUNDS]`.

Every sample is a new process, the contenders take turns, and each figure is a median. Files are in the page cache.
"""

import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from support.harness import CPU, ROOT, SCRIPT, finish, spawn, standin

sys.path.insert(0, str(ROOT))
from support import models

import mxr_cache_example as script

START = """
import sys, time, numpy as np, onnxruntime as ort
model, settings = sys.argv[1], ort.SessionOptions()
feed = {{"data": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}}
{prepare}
began = time.perf_counter()
({create}).run(None, feed)
print(time.perf_counter() - began)
"""
IMPORT = f"sys.path.insert(0, {str(ROOT)!r}); import mxr_cache_example as script"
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


GUARD = f"""
import sys, timeit, numpy as np; {IMPORT}
session = script.cached_session(sys.argv[1], sys.argv[2], ep_library=sys.argv[3])
feed, unguarded = {{"x": np.ones((1, 32), np.float32)}}, super(script.GuardedSession, session).run
session.run(None, feed)
def seconds(run): return timeit.timeit(lambda: run(None, feed), number=200) / 200
rounds = [[seconds(session.run), seconds(unguarded)] for _ in range(51)]
print((np.median(rounds, axis=0) * 1e6).tolist())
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


def main(folder, rounds):
    print(f"{script.processor()}, {psutil.cpu_count()} cores, onnxruntime {script.ort.__version__}, {rounds} rounds")
    script.build_resnet50(resnet := folder / "resnet.onnx")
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

    amd, open_model = standin(folder / "plugin"), models.dense(folder / "open.onnx", batch="N")
    guarded, unguarded = json.loads(run("-c", GUARD, open_model, cache, amd.library, backend=amd))
    show("a known shape on the stand-in: guarded / not", guarded, unguarded, "at most 20 us more", "us")

    large, small = (models.tables(folder / str(count) / "m.onnx", count, 25_000, filled=True) for count in (10, 1))
    for what, target, unit, scale in (("time", "at most 10", "s", 1), ("heap", "about 1", "MB", 1e6)):
        figures = medians(rounds, *(reported(HIT, model, cache, what) for model in (large, small)))
        show(f"{what} of a hit: 1 GB / 0.1 GB of external data", *(figure / scale for figure in figures), target, unit)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 31)
