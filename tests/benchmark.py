"""Speed and memory, as ratios from one run: `python tests/benchmark.py [ROUNDS [PART...]]`.

The parts are cpu, plugin and background. The last two are on the plugin that MXR_TEST_EP_LIBRARY names, or else the
stand-in. Every start is a new process, the contenders take turns, and each figure is a median.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import onnxruntime as ort
import psutil
from support.harness import CPU, ROOT, SUPPORT, Backend, finish, spawn, standin

sys.path.insert(0, str(ROOT))
from support import models
from support.hub import fetch

from mxr_cache.check.resnet import build_resnet50
from mxr_cache.provider.environment import processor_name


def measure(*arguments, backend=CPU, empty=None):
    """A function that makes one of measurements.py, after removing the folder `empty`."""

    def call():
        if empty:
            shutil.rmtree(empty, ignore_errors=True)
        result = finish(spawn(backend, SUPPORT / "measurements.py", *arguments))
        assert result.code == 0, result.err
        return json.loads(result.out)

    return call


def medians(rounds, *contenders):
    samples = [[contender() for contender in contenders] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def show(what, top, bottom, target, unit="s"):
    print(f"{what:<66}{top / bottom:6.2f}x   {top:.4g} / {bottom:.4g} {unit:<3} target: {target}", flush=True)


def cpu(folder, resnet, rounds):
    start = measure("start", "cached", resnet, cache := folder / "cache")
    start()
    (saved,) = cache.glob("*/optimized.onnx")
    plain, unchecked, cached = medians(
        5 * rounds, measure("plain_start", resnet), measure("plain_start", saved, "yes"), start
    )
    show("ResNet-50 on the CPU: no cache / a warm start", plain, cached, "none")
    show("ResNet-50 on the CPU: a warm start / an unchecked load", cached, unchecked, 1.25)
    hits, misses = measure("among_entries", folder / "many", 1000, 100)()
    show("A hit among 1,000 entries / among 100", *hits, 1.1)
    show("A miss among 1,000 entries / among 100", *misses, 2)
    large, small = (models.tables(folder / str(count) / "m.onnx", count, 25_000, filled=True) for count in (10, 1))
    for what, target, unit in (("time", 10, "s"), ("heap", 1, "MB")):
        figures = medians(rounds, *(measure("hit", what, model, cache) for model in (large, small)))
        show(f"A hit's {what}: 1 GB / 0.1 GB of external data", *figures, target, unit)
    figures = measure("opening_with_no_gpu", models.dense(folder / "tiny.onnx"))()
    show("With no AMD GPU: opening a session after enable() / before", *figures, 1.05)


def amd_backend(folder):
    real = os.environ.get("MXR_TEST_EP_LIBRARY")
    print(f"On {real or 'the stand-in'}")
    return Backend("amd", Path(real).absolute()) if real else standin(folder / "plugin")


def plugin(folder, resnet, rounds):
    amd = amd_backend(folder)

    def start(how, cold):
        return measure("start", how, resnet, folder / how, amd.library, backend=amd, empty=cold and folder / how)

    def once(name, model):
        return measure(name, model, folder / name, amd.library, backend=amd)()

    cold = medians(rounds // 3 + 1, start("cached", cold=True), start("unchecked", cold=True))
    warm = medians(2 * rounds, start("cached", cold=False), start("unchecked", cold=False))
    show("ResNet-50: a warm start / an unchecked load", *warm, 1.1)
    show("ResNet-50: what a cold start adds / 2.6 s and one load", cold[0] - cold[1], 2.6 + warm[1], 1)
    show(
        "conv with open dimensions: a run() / a plain session's",
        *once("small_runs", models.conv(folder / "c.onnx")),
        1.2,
    )
    minilm = shutil.copy(fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "minilm.onnx")
    show("MiniLM: three sizes in turn / three pinned sessions", *once("sizes_in_turn", minilm), 1.05)
    show(
        "MiniLM: memory after 60 shapes / after the 4 that stay resident",
        *once("memory_over_shapes", minilm),
        1.15,
        "MB",
    )


def background(folder, resnet, rounds):
    amd, cache = amd_backend(folder).with_env(STANDIN_COMPILE_SECONDS=30), folder / "background"
    at_once = measure("start", "at once", resnet, cache, amd.library, backend=amd, empty=cache)
    first = medians(2 * rounds, at_once, measure("plain_start", resnet))
    show("ResNet-50, empty cache, wait=False: the first answer / the CPU's", *first, 1.3)
    during, after = measure("across_the_change", resnet, cache, amd.library, backend=amd, empty=cache)()
    show("A run during the compile / a plain CPU run", *during, 1.3)
    show("A run after the change / one of a warm cached_session()", *after, 1.02)


if __name__ == "__main__":
    rounds, parts = int(sys.argv[1]) if sys.argv[1:] else 7, sys.argv[2:] or ["cpu", "plugin", "background"]
    print(f"{processor_name()}, {psutil.cpu_count()} cores, onnxruntime {ort.__version__}, {rounds} rounds")
    with tempfile.TemporaryDirectory() as scratch:
        build_resnet50(model := Path(scratch, "resnet.onnx"))
        for part in parts:
            globals()[part](Path(scratch), model, rounds)
