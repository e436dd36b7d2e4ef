"""Speed and memory, as ratios from one run: `python tests/benchmark.py [ROUNDS [PART...]]`.

The parts are cpu, plugin, enable and commands. All but cpu are on the plugin that MXR_TEST_EP_LIBRARY names, or else
the stand-in. Every start is a new process, the contenders take turns, and each figure is a median.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import onnxruntime as ort
import psutil
from support.harness import CPU, ROOT, SUPPORT, Backend, finish, spawn, standin, wait_for

sys.path.insert(0, str(ROOT))
from support import models
from support.hub import fetch

from mxr_cache.check.resnet import build_resnet50
from mxr_cache.provider.environment import processor_name

FIND_PACKAGE = f"import sys; sys.path.insert(0, {str(ROOT)!r})"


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


def show(what, top, bottom, unit="s"):
    print(f"{what:<76}{top / bottom:7.3f}x   {top:.4g} / {bottom:.4g} {unit}", flush=True)


def cpu(folder, resnet, rounds):
    start = measure("start", "cached", resnet, cache := folder / "cache", "", "imported")
    start()
    (saved,) = cache.glob("*/optimized.onnx")
    plain, unchecked, cached = medians(
        3 * rounds, measure("plain_start", resnet), measure("plain_start", saved, "yes"), start
    )
    show("ResNet-50 on the CPU: no cache / a warm start", plain, cached)
    show("ResNet-50 on the CPU: a warm start / an unchecked load", cached, unchecked)
    hits, misses, stats, listing = measure("among_entries", folder / "many", 1000, 100)()
    show("A hit among 1,000 entries / among 100", *hits)
    show("A miss among 1,000 entries / among 100", *misses)
    show("stats among 1,000 entries and 500 usage records / among 100 of each", *stats)
    show("list among 1,000 entries / among 100", *listing)
    large, small = (models.tables(folder / str(count) / "m.onnx", count, 25_000, filled=True) for count in (10, 1))
    for what, unit in (("time", "s"), ("heap", "MB")):
        figures = medians(rounds, *(measure("hit", what, model, cache) for model in (large, small)))
        show(f"A hit's {what}: 1 GB / 0.1 GB of external data", *figures, unit)
    figures = measure("opening_with_no_gpu", models.dense(folder / "tiny.onnx"))()
    show("With no AMD GPU: opening a session after enable() / before", *figures)
    show("With no AMD GPU: import mxr_cache and enable() / import onnxruntime", *measure("import_with_no_gpu")())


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
    show("ResNet-50: a warm start, with our import / an unchecked load", *warm)
    show("ResNet-50: what a cold start adds to the compile / an unchecked load", cold[0] - cold[1], warm[1])
    show("conv with open dimensions: a run() / a plain session's", *once("small_runs", models.conv(folder / "c.onnx")))
    show("MiniLM: three sizes in turn / three pinned sessions", *once("sizes_in_turn", minilm(folder)))
    show("MiniLM, resident=4: memory after 60 shapes / after 4", *once("memory_over_shapes", minilm(folder)), "MB")


def minilm(folder):
    return shutil.copy(fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "minilm.onnx")


def enable(folder, resnet, rounds):
    amd, cache = amd_backend(folder), folder / "enabled"
    slow = amd.with_env(STANDIN_COMPILE_BURN=30)

    def on_empty_cache(name, model, *more, backend=amd):
        return measure(name, model, cache, amd.library, *more, backend=backend, empty=cache)()

    def first_answer():
        taken = measure("start", "enabled", resnet, cache, amd.library, backend=amd, empty=cache)()
        wait_for(
            lambda: any(cache.glob("mxr-*/*.mxr")) and not list(cache.glob(".mxr-work/*"))
        )  # the builder would slow the next one
        return taken

    first = medians(2 * rounds, first_answer, measure("plain_start", resnet))
    show("ResNet-50, empty cache: the first answer, with our import / a CPU session's", *first)
    figures = on_empty_cache("session_for_each_query", minilm(folder))
    show("MiniLM, warm, a new session for each query: with enable() / without", *figures)
    large = models.tables(folder / "large" / "m.onnx", 10, 25_000, filled=True)
    on_empty_cache("second_opening", large)
    figures = measure("second_opening", large, cache, amd.library, backend=amd)()
    show("1 GB of weights, warm: a second opening / the first", *figures)
    figures = on_empty_cache("memory_over_sessions", minilm(folder), backend=slow)
    show("MiniLM: memory after 200 sessions during the compile / after 5", *figures, "MB")
    figures = [on_empty_cache("compile_beside", resnet, is_busy, backend=slow) for is_busy in ("yes", "")]
    show("A compile beside an application that keeps every core busy / beside an idle one", *figures)


def commands(folder, resnet, rounds):
    amd = amd_backend(folder)
    amd = amd.with_env(MXR_EP_LIBRARY=amd.library, MXR_CACHE_DIR=folder / "run")
    tool = "import numpy, onnxruntime; onnxruntime.InferenceSession({!r}).run(None, {{{!r}: numpy.ones({}, 'f')}})"
    small = models.dense(folder / "small.onnx"), "x", (1, 32)

    def timed(*arguments):
        return lambda: timeit.timeit(lambda: finish(spawn(amd, *arguments, cwd=ROOT)).code and sys.exit(1), number=1)

    for model, name, shape in (small, (resnet, "data", (1, 3, 224, 224))):
        (plain := folder / "plain.py").write_text(code := tool.format(str(model), name, shape))
        (edited := folder / "edited.py").write_text(f"{FIND_PACKAGE}; import mxr_cache; mxr_cache.enable(); {code}")
        timed("-m", "mxr_cache", "run", "--wait", plain)()
        figures = medians(3 * rounds, timed("-m", "mxr_cache", "run", plain), timed(edited))
        show(f"A tool that runs {model.name} once, warm: under `run` / with enable() in it", *figures)


if __name__ == "__main__":
    rounds, parts = int(sys.argv[1]) if sys.argv[1:] else 7, sys.argv[2:] or ["cpu", "plugin", "enable", "commands"]
    print(f"{processor_name()}, {psutil.cpu_count()} cores, onnxruntime {ort.__version__}, {rounds} rounds")
    with tempfile.TemporaryDirectory() as scratch:
        build_resnet50(model := Path(scratch, "resnet.onnx"))
        for part in parts:
            globals()[part](Path(scratch), model, rounds)
