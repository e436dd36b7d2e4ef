"""Applications that call cached_session(): `application.py SCENARIO KEYWORDS_AS_JSON`. Each prints one JSON line."""

import base64
import errno
import gc
import itertools
import json
import logging
import os
import random
import shutil
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, os.environ.get("MXR_TEST_SCRIPT_FOLDER", str(Path(__file__).parents[2])))
import importlib
import pickle
import signal
from contextlib import suppress

import mxr_cache_example as script

LOG = []
os.environ["APPLICATION_PID"] = str(os.getpid())  # for the stand-in's fault kill_application


def module(name):
    return importlib.import_module(f"mxr_cache.{name}")


def around_sessions(wrap):
    """Have wrap(make) called wherever a session is made: in this process, or for a compile."""
    sessions, compiler, nested = module("sessions"), module("cache.compiler"), threading.local()

    def wrapped(function):
        def call(*arguments):
            if getattr(nested, "inside", False):
                return function(*arguments)
            nested.inside = True
            try:
                return wrap(lambda: function(*arguments))
            finally:
                nested.inside = False

        return call

    sessions.start_session, compiler.run_job = wrapped(sessions.start_session), wrapped(compiler.run_job)


class Collect(logging.Handler):
    def emit(self, record):
        LOG.append(f"{record.levelname} {record.getMessage()}")
        if os.environ.get("STANDIN_LOG"):  # so that the order of log lines and compiles shows
            with suppress(OSError), open(os.environ["STANDIN_LOG"], "a", errors="replace") as events:
                events.write(f"said {record.getMessage()}\n")


def infer(session, batch=1):
    first = session.get_inputs()[0]
    shape = [dim if isinstance(dim, int) else batch for dim in first.shape]
    return session.run(None, {first.name: np.ones(shape, np.float32)})[0].tolist()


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
        "threads": session.get_session_options().intra_op_num_threads,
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


def dropped(keywords):
    """Whether a session goes with its last reference, and not only when the collector happens to run."""
    gc.disable()
    session = script.cached_session(**keywords)
    y, alive = infer(session), weakref.ref(session)
    del session
    return {"y": y, "freed": alive() is None}


def variants(keywords):
    """Open the model with one change of keywords after another."""
    return {"y": [infer(script.cached_session(**keywords | change)) for change in keywords.pop("changes")]}


def linger(keywords):
    """Keep a session until a line arrives, and then run a shape that it has not seen."""
    batches = keywords.pop("then", [3])
    session = script.cached_session(**keywords)
    first = infer(session)
    print("ready", flush=True)
    sys.stdin.readline()
    return {"y": [first, *(infer(session, batch) for batch in batches)]}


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
    newer = Path(keywords.pop("newer"))

    def swap(make):
        Path(keywords["model"]).write_bytes(newer.read_bytes())
        return make()

    around_sessions(swap)
    return once(keywords)


def published(keywords):
    """Another process publishes its entry just after we have found it unfinished."""
    loading, calls = module("cache.loading"), itertools.count()
    read_manifest = loading.read_manifest
    loading.read_manifest = lambda entry: read_manifest(entry) if next(calls) else None
    return once(keywords)


def putenv(keywords):
    os.putenv("ORT_MIGRAPHX_CACHE_DIR", ".")
    return versions(keywords)


def native_variable(keywords):
    """As a DLL sets one on Windows: neither os.environ nor the C runtime sees it."""
    import ctypes

    ctypes.windll.kernel32.SetEnvironmentVariableW("ORT_MIGRAPHX_CACHE_DIR", ".")
    return versions(keywords)


def meddled(keywords):
    """Around the first session's creation, copy a file over the model, or point a link at a folder."""
    target, (before, after) = Path(keywords.pop("target")), keywords.pop("contents")
    calls = itertools.count()

    def put(source):
        if source and target.is_symlink():
            target.unlink()
            target.symlink_to(source)
        elif source:
            shutil.copyfile(source, target)
            shutil.copystat(source, target)

    def meddle(make):
        if next(calls):
            return make()
        put(before)
        session = make()
        put(after)
        return session

    around_sessions(meddle)
    return once(keywords)


def gated(keywords):
    """Its first session takes until the file `go` exists."""
    process = os.getpid()

    def wait(make):
        session = make()
        Path("compiling").touch()
        while os.getpid() == process and not Path("go").exists():
            time.sleep(0.02)
        return session

    around_sessions(wait)
    return once(keywords)


def forked(keywords):
    """Fork while a thread is creating a session. The child opens another model."""
    other = keywords.pop("other")
    thread = threading.Thread(target=gated, args=(dict(keywords),))
    thread.start()
    while not Path("compiling").exists():
        time.sleep(0.02)
    child = os.fork()
    if not child:
        signal.alarm(30)
        Path("child.json").write_text(json.dumps(once(keywords | {"model": other})["y"]))
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    Path("go").touch()
    thread.join()
    return {"status": status}


def without_locks(keywords):
    """As on some network volumes."""
    import fcntl
    import socket

    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    host = keywords.pop("host")
    fcntl.flock, socket.gethostname = flock, lambda: host
    signal.alarm(30)
    return once(keywords)


def small_volume(keywords):
    """The cache is alone on a volume of so many bytes."""
    size, cache = keywords.pop("size"), Path(keywords["cache_dir"])

    def usage(_):
        used = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
        return shutil._ntuple_diskusage(size, used, size - used)

    shutil.disk_usage = usage
    return versions(keywords)


def run_in_way(session, way, x):
    value, binding = script.ort.OrtValue.ortvalue_from_numpy(x), session.io_binding()
    if way == "run":
        return session.run(None, {"x": x})[0]
    if way == "ort_values":
        return session.run_with_ort_values(None, {"x": value})[0].numpy()
    if way == "async":
        done = Future()
        session.run_async(None, {"x": x}, lambda outputs, _, error: done.set_result(outputs or error), None)
        return done.result()[0]
    if way == "bind_cpu":
        binding.bind_cpu_input("x", x)
    elif way == "bind_pointer":
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    else:
        binding = script.ort.IOBinding(session) if way == "own_binding" else binding
        binding.bind_ortvalue_input("x", value)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def shared(keywords):
    """Four threads run batches 1 to 4 on one session."""
    way, width, gate = keywords.pop("way"), keywords.pop("width", 32), threading.Barrier(4)
    session = script.cached_session(**keywords)

    def work(batch):
        gate.wait()
        return [run_in_way(session, way, np.ones((batch, width), np.float32)).tolist() for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        return {"y": list(pool.map(work, range(1, 5)))}


def each_branch(keywords):
    session, x = script.cached_session(**keywords), np.ones((1, 4), np.float32)
    y = [session.run(None, {"x": x, "which": np.array([which])})[0].item(0) for which in (True, False)]
    return {"y": y, "imported": "onnx" in sys.modules}


def masks(keywords):
    """The data decides the shape of a partition's input."""
    counts = keywords.pop("counts")
    session = script.cached_session(**keywords)

    def work(count):
        return session.run(None, {"x": np.ones((8, 32), np.float32), "mask": np.arange(8) < count})[0].tolist()

    with ThreadPoolExecutor(len(counts)) as pool:
        return {"y": list(pool.map(work, counts))}


def tries(keywords):
    """Where NotCached comes from, if it does."""
    batches, y = keywords.pop("batches"), []
    try:
        session = script.cached_session(**keywords)
    except script.NotCached:
        return {"y": "NotCached"}
    for batch in batches:
        try:
            y.append(infer(session, batch))
        except script.NotCached:
            y.append("NotCached")
    return {"y": y}


def audited(keywords):
    """Which processes it starts, and which programs it reads."""
    children, read = [], []

    def audit(event, arguments):
        if event == "subprocess.Popen":
            children.append(str(arguments[1]))
        elif event == "open" and isinstance(arguments[0], str) and arguments[0].endswith(".mxr"):
            read.append(Path(arguments[0]).name)

    sys.addaudithook(audit)
    return once(keywords) | {"children": children, "read": sorted(set(read))}


def with_worker(keywords):
    """Fill the cache, and start a worker, which inherits whatever the plugin has set."""
    request = json.dumps(keywords)
    once(keywords)
    return {"worker": json.loads(subprocess.check_output([sys.executable, __file__, "once", request]).splitlines()[-1])}


def serve(keywords):
    """The other end of remote.Remote."""

    def reply(call):
        try:
            outcome = None, call()
        except Exception as error:
            outcome = type(error).__name__, str(error)
        print("\nreply", base64.b64encode(pickle.dumps(outcome)).decode(), flush=True)

    sessions = []
    reply(lambda: sessions.append(script.cached_session(**keywords)))
    for line in sys.stdin:
        reply(lambda line=line: sessions[0].run(None, pickle.loads(base64.b64decode(line))))
    return {}


def asynchronous(keywords):
    """Twenty calls of run_async() with one dict and one array, which change in between."""
    session, feed, results = script.cached_session(**keywords), {"x": np.ones((1, 32), "f")}, []
    before = most = threading.active_count()
    for number in range(20):
        feed["x"][:] = number
        results.append(Future())
        session.run_async(None, feed, lambda outputs, done, error: done.set_result(error or outputs[0]), results[-1])
        most = max(most, threading.active_count())
    return {"y": [result.result().tolist() for result in results], "threads": most - before}


def forked_in_run(keywords):
    """Fork while a thread is in run(), or after it. The child runs too, and its exit code tells how that ended."""
    during, session = keywords.pop("during"), script.cached_session(**keywords)
    thread = threading.Thread(target=infer, args=(session,))
    thread.start()
    while not Path("compiling").exists():
        time.sleep(0.02)
    if not during:
        Path("go").touch()
        thread.join()
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            infer(session)
        except script.UserError:
            os._exit(3)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    Path("go").touch()
    thread.join()
    return {"status": status}


def registered(keywords):
    """The application has registered the plugin itself, under a name of its own."""
    script.ort.register_execution_provider_library("Mine", keywords.pop("ep_library"))
    return once(keywords)


def wrapped(keywords):
    """As a tracing library does it."""
    original = script.ort.InferenceSession
    script.ort.InferenceSession = lambda *arguments, **named: original(*arguments, **named)
    return once(keywords)


def looks(keywords):
    """How many programs a change to a stored shape looks at."""
    session, looked, stat = script.cached_session(**keywords), set(), os.stat
    infer(session, 1)

    def spy(path, **named):
        looked.update([Path(path).name] if str(path).endswith(".mxr") else [])
        return stat(path, **named)

    os.stat = spy
    return {"y": infer(session, 2), "looked": len(looked)}


class Frame(np.ndarray):
    """A class that a child process could not import."""


def rebound(keywords):
    """One binding for shape after shape, and so for session after session."""
    session, y = script.cached_session(**keywords), []
    binding = session.io_binding()
    for batch in (1, 2, 1):
        binding.bind_cpu_input("x", frame := np.ones((batch, 32), np.float32).view(Frame))
        frame[:] = 0  # binding has copied it to the device
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        y.append(binding.copy_outputs_to_cpu()[0].tolist())
    return {"y": y}


if __name__ == "__main__":
    logging.getLogger("mxr_cache_example").addHandler(Collect())
    logging.getLogger("mxr_cache_example").setLevel(logging.INFO)
    request = json.loads(sys.argv[2])
    sys.frozen = request.pop("frozen", False)  # then it starts no child, which also makes a long loop quicker
    seen = globals()[sys.argv[1]](request)
    outcomes = [line.split()[1].rstrip(":") for line in LOG if line.startswith("INFO")]
    print("\n" + json.dumps(seen | {"log": LOG, "outcomes": outcomes}))
