"""What the benchmark measures, each in a process of its own: `measurements.py NAME ARGUMENT...` prints JSON."""

import json
import sys
import timeit
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))
import mxr_cache
import mxr_cache_example as example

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


def cached(model, cache, library, **keywords):
    where = {"ep_library": library} if library else {"provider": "cpu"}
    return mxr_cache.cached_session(model, cache, **where, **keywords)


def unchecked(model, cache, library, dims=None):
    """The provider's bare cache, with no key and no checksum."""
    Path(cache).mkdir(exist_ok=True)
    gpu, options = example.pick_gpu(Path(library))
    return example.open_session(model, example.new_settings(dims or {}), gpu, options | {"cache_dir": cache})


def plain_start(model, optimized=""):
    settings = ort.SessionOptions()
    if optimized:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return seconds(lambda: ort.InferenceSession(model, settings, CPU).run(None, IMAGE))


def start(how, model, cache, library=""):
    kept, opener = [], {"cached": cached, "unchecked": unchecked, "at once": partial(cached, wait=False)}[how]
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
    session = cached(model, cache, library, max_bytes=10**9)
    sizes = [session.run(None, tokens(n)) and psutil.Process().memory_info().rss / 1e6 for n in range(61, 1, -1)]
    return [sizes[-1], sizes[3]]


def small_runs(model, cache, library):
    feed = {"x": np.ones((1, 8, 8, 8), np.float32)}
    sessions = cached(model, cache, library), unchecked(model, f"{cache}-bare", library)
    return in_turns(*(partial(session.run, None, feed) for session in sessions), number=2000, rounds=31)


def among_entries(folder, *counts):
    """A hit, then a miss, in caches of so many entries. Each miss is a model that no cache has."""
    from support.models import dense

    seeds = iter(range(10**6))

    def store(count):
        seed = next(seeds)
        model = dense(Path(folder, f"{seed}.onnx"), seed)
        return model, seconds(lambda: cached(model, Path(folder, count), "", max_bytes=10**10))

    last = {count: [store(count) for _ in range(int(count))][-1][0] for count in counts}
    hits = in_turns(*(partial(cached, last[count], Path(folder, count), "") for count in counts), number=20, rounds=31)
    return [hits, np.median([[store(count)[1] for count in counts] for _ in range(15)], axis=0).tolist()]


def hit(what, model, cache):
    if what == "heap":
        tracemalloc.start()
    taken = seconds(lambda: cached(model, cache, ""))
    return tracemalloc.get_traced_memory()[1] / 1e6 or taken


def across_the_change(model, cache, library):
    """A run before any compile, during it and after it, and one of a warm session that waits."""
    plain = ort.InferenceSession(model, providers=CPU)
    (before,) = in_turns(partial(plain.run, None, IMAGE), number=5)
    session, during = cached(model, cache, library, wait=False), []
    while len(during) < 2 or not session.wait(0):
        during.append(seconds(partial(session.run, None, IMAGE)))
    runs = (partial(other.run, None, IMAGE) for other in (session, cached(model, cache, library)))
    after = in_turns(*runs, number=3, rounds=21)
    assert session.get_providers() != CPU
    return [[float(np.mean(during)), before], after]


def opening_with_no_gpu(model):
    def opening():
        return in_turns(partial(ort.InferenceSession, model, providers=CPU), number=50)[0]

    before = opening()
    mxr_cache.enable()
    return [opening(), before]


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
