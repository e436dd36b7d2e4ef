"""Applications that call cached_session(): `application.py SCENARIO KEYWORDS_AS_JSON`. Each prints one JSON line."""

import gc
import itertools
import json
import logging
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, os.environ.get("MXR_TEST_SCRIPT_FOLDER", str(Path(__file__).parent.parent)))
import mxr_cache_example as script

LOG = []


class Collect(logging.Handler):
    def emit(self, record):
        LOG.append(f"{record.levelname} {record.getMessage()}")


def infer(session, batch=1):
    shape = [dim if isinstance(dim, int) else batch for dim in session.get_inputs()[0].shape]
    return session.run(None, {"x": np.ones(shape, np.float32)})[0].tolist()


def once(keywords):
    batches, before = keywords.pop("batches", [1]), (os.getcwd(), dict(os.environ))
    session = script.cached_session(**keywords)
    restored = before == (os.getcwd(), dict(os.environ))
    return {
        "y": [infer(session, batch) for batch in batches],
        "restored": restored,
        "is_session": isinstance(session, script.ort.capi.onnxruntime_inference_collection.InferenceSession),
        "imported": sorted({"onnx", "requests", "google.protobuf"} & sys.modules.keys()),
        "providers": session.get_providers(),
    }


def threads(keywords):
    """Eight threads at once, on two models."""
    models, before, gate = keywords.pop("models"), dict(os.environ), threading.Barrier(8)

    def work(index):
        gate.wait()
        return infer(script.cached_session(**keywords | {"model": models[index % 2]}))

    with ThreadPoolExecutor(8) as pool:
        return {"y": list(pool.map(work, range(8))), "restored": before == dict(os.environ)}


def versions(keywords):
    """Put one version after another in the model's place, and open each."""
    results = []
    for version in keywords.pop("versions"):
        Path(keywords["model"]).write_bytes(Path(version).read_bytes())
        results.append(infer(script.cached_session(**keywords)))
    return {"y": results}


def variants(keywords):
    """Open the model with one change of keywords after another."""
    return {"y": [infer(script.cached_session(**keywords | change)) for change in keywords.pop("changes")]}


def linger(keywords):
    """Keep a session until a line arrives, and then run a shape that it has not seen."""
    session = script.cached_session(**keywords)
    first = infer(session)
    print("ready", flush=True)
    sys.stdin.readline()
    return {"y": [first, infer(session, 3)]}


def damage(keywords):
    """Flip, cut or delete one file of the cache before each start."""
    rng, rounds, cache = random.Random(7), keywords.pop("rounds"), Path(keywords["cache_dir"])
    results = [infer(script.cached_session(**keywords))]
    for _ in range(rounds):
        gc.collect()
        victim = rng.choice(sorted(cache.glob("mxr-*/*"), key=lambda path: path.name))
        data, stat, how = bytearray(victim.read_bytes()), victim.stat(), rng.choice(["flip", "flip", "cut", "delete"])
        if how == "delete" or not data:
            victim.unlink()
        else:
            at = rng.randrange(len(data))
            data[at] ^= 1 << rng.randrange(8)
            victim.write_bytes(data[:at] if how == "cut" else data)
            os.utime(victim, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        results.append(infer(script.cached_session(**keywords)))
    return {"y": results}


def killed(keywords):
    """Die without any clean-up just before the nth operation on a file in the cache."""
    countdown = [keywords.pop("nth")]

    def audit(event, arguments):
        if (event == "open" or event.startswith("os.")) and str(arguments[:1]).count("mxr-"):
            countdown[0] -= 1
            if not countdown[0]:
                os._exit(9)

    sys.addaudithook(audit)
    return once(keywords)


def swapped(keywords):
    """The model is replaced between the moment that it is hashed and the moment that the provider reads it."""
    newer, start_session = Path(keywords.pop("newer")), script.start_session

    def swap(*arguments):
        Path(keywords["model"]).write_bytes(newer.read_bytes())
        return start_session(*arguments)

    script.start_session = swap
    return once(keywords)


def published(keywords):
    """Another process publishes its entry just after we have found it unfinished."""
    read_manifest, calls = script.read_manifest, itertools.count()
    script.read_manifest = lambda entry: read_manifest(entry) if next(calls) else None
    return once(keywords)


def putenv(keywords):
    os.putenv("ORT_MIGRAPHX_CACHE_DIR", ".")
    return versions(keywords)


if __name__ == "__main__":
    script.log.addHandler(Collect())
    script.log.setLevel(logging.INFO)
    seen = globals()[sys.argv[1]](json.loads(sys.argv[2]))
    outcomes = [line.split()[1].rstrip(":") for line in LOG if line.startswith("INFO")]
    print("\n" + json.dumps(seen | {"log": LOG, "outcomes": outcomes}))
