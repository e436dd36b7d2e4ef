"""What the benchmark measures, each in a process of its own: `measurements.py NAME ARGUMENT...` prints JSON."""

import importlib
import io
import json
import subprocess
import sys
import timeit
import tracemalloc
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))
import mxr_cache_example as example  # noqa: E402

IMAGE = {"data": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
CPU = ["CPUExecutionProvider"]


def seconds(call):
    return timeit.timeit(call, number=1)


def in_turns(*calls, number, rounds=11):
    """The median seconds of each call, after one round to warm up."""
    samples = [[timeit.timeit(call, number=number) / number for call in calls] for _ in range(rounds + 1)]
    return np.median(samples[1:], axis=0).tolist()


def tokens(length):
    return {name: np.ones((1, length), np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")}


def package():
    """Imported at its first use, so that a start can count that."""
    return importlib.import_module("mxr_cache")


def cached(model, cache, library, **keywords):
    where = {"ep_library": library} if library else {"provider": "cpu"}
    return package().cached_session(model, cache, **where, **keywords)


def unchecked(model, cache, library, dims=None):
    """The provider's bare cache, with no key and no checksum."""
    Path(cache).mkdir(exist_ok=True)
    gpu, options = example.pick_gpu(Path(library))
    return example.open_session(model, example.new_settings(dims or {}), gpu, options | {"cache_dir": cache})


def plain_start(model, optimized=""):
    settings = ort.SessionOptions()
    if optimized:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    kept = []  # so that freeing the session is not timed, as in start()
    return seconds(lambda: kept.append(ort.InferenceSession(model, settings, CPU)) or kept[0].run(None, IMAGE))


def enabled(model, cache, library):
    package().enable(cache, ep_library=library)
    return ort.InferenceSession(model, providers=CPU)


def start(how, model, cache, library="", imported=""):
    if imported:
        package().cached_session  # noqa: B018
    kept, opener = [], {"cached": cached, "unchecked": unchecked, "enabled": enabled}[how]
    return seconds(lambda: kept.append(opener(model, cache, library)) or kept[0].run(None, IMAGE))


def sizes_in_turn(model, cache, library):
    lengths, session = (16, 32, 64), cached(model, cache, library)
    pinned = {n: unchecked(model, f"{cache}-bare", library, {"batch_size": 1, "sequence_length": n}) for n in lengths}
    return in_turns(
        lambda: [session.run(None, tokens(n)) for n in lengths],
        lambda: [pinned[n].run(None, tokens(n)) for n in lengths],
        number=20,
    )


def memory_over_shapes(model, cache, library):
    session = cached(model, cache, library, max_bytes=10**9, resident=4)
    sizes = [session.run(None, tokens(n)) and psutil.Process().memory_info().rss / 1e6 for n in range(61, 1, -1)]
    return [sizes[-1], sizes[3]]


def small_runs(model, cache, library):
    feed = {"x": np.ones((1, 8, 8, 8), np.float32)}
    sessions = cached(model, cache, library), unchecked(model, f"{cache}-bare", library)
    return in_turns(*(partial(session.run, None, feed) for session in sessions), number=2000, rounds=31)


def among_entries(folder, *counts):
    """A hit, a miss, stats and list, in caches of so many entries. Each miss is a model that no cache has."""
    from support.models import dense

    seeds = iter(range(10**6))

    def store(count):
        seed = next(seeds)
        model = dense(Path(folder, f"{seed}.onnx"), seed)
        return model, seconds(lambda: cached(model, Path(folder, count), "", max_bytes=10**10))

    last = {count: [store(count) for _ in range(int(count))][-1][0] for count in counts}
    hits = in_turns(*(partial(cached, last[count], Path(folder, count), "") for count in counts), number=20, rounds=31)
    for count in counts:
        for file in Path(folder, count).glob("mxr-*/manifest.json"):
            model = Path(json.loads(file.read_bytes())["model_path"])
            session = cached(model, Path(folder, count), "", wait=False)
            session.run(None, {"x": np.ones((1, 32), np.float32)})
    with redirect_stdout(io.StringIO()):
        commands = [
            in_turns(*(partial(package().main, [name, "--cache-dir", f"{folder}/{n}"]) for n in counts), number=1)
            for name in ("stats", "list")
        ]
    return [hits, np.median([[store(count)[1] for count in counts] for _ in range(15)], axis=0).tolist(), *commands]


def hit(what, model, cache):
    package().cached_session  # noqa: B018
    if what == "heap":
        tracemalloc.start()
    taken = seconds(lambda: cached(model, cache, ""))
    return tracemalloc.get_traced_memory()[1] / 1e6 or taken


def query(model):
    """As a library does that opens a session for each call."""
    session = ort.InferenceSession(model, providers=CPU)
    session.run(None, tokens(32))
    return session


def session_for_each_query(model, cache, library):
    (plain,) = in_turns(partial(query, model), number=1)
    enabled(model, cache, library)
    query(model).wait()
    assert query(model).get_providers() != CPU
    return [in_turns(partial(query, model), number=5)[0], plain]


def second_opening(model, cache, library):
    kept, first = [], partial(enabled, model, cache, library)
    taken = seconds(lambda: kept.append(first()))
    kept[0].wait()
    return [seconds(partial(ort.InferenceSession, model, providers=CPU)), taken]


def memory_over_sessions(model, cache, library):
    enabled(model, cache, library)
    sizes = [query(model) and psutil.Process().memory_info().rss / 1e6 for _ in range(200)]
    assert not query(model).wait(0) and query(model).wait()
    return [sizes[-1], sizes[4]]


def compile_beside(model, cache, library, is_busy=""):
    """The seconds until the program is there."""
    session = enabled(model, cache, library)

    def work():
        while not session.run(None, IMAGE) or not session.wait(0 if is_busy else None):
            pass

    return seconds(work)


def import_with_no_gpu():
    code = "import time; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    statements = "import mxr_cache; mxr_cache.enable()", "import onnxruntime"
    commands = [[sys.executable, "-c", code.format(statement)] for statement in statements]
    samples = [[float(subprocess.check_output(command, cwd=ROOT)) for command in commands] for _ in range(21)]
    return np.median(samples, axis=0).tolist()


def opening_with_no_gpu(model):
    def opening():
        return in_turns(partial(ort.InferenceSession, model, providers=CPU), number=50)[0]

    before = opening()
    package().enable()
    return [opening(), before]


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
