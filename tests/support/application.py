"""Applications that call cached_session(): `application.py SCENARIO KEYWORDS_AS_JSON`. Each prints one JSON line.

They are for what needs a process of its own: a kill, a fork, a signal, a race, a first import, or an old release.
"""

import importlib
import itertools
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

sys.path.insert(0, os.environ.get("MXR_TEST_SCRIPT_FOLDER", str(Path(__file__).parents[2])))
# The first releases offered cached_session() from the script.
package = importlib.import_module("mxr_cache_example" if "MXR_TEST_SCRIPT_FOLDER" in os.environ else "mxr_cache")
if not hasattr(package, "cached_session"):
    package = importlib.import_module("mxr_cache")

LOG = []
os.environ["APPLICATION_PID"] = str(os.getpid())  # for the stand-in's fault kill_application


class Collect(logging.Handler):
    def emit(self, record):
        LOG.append(f"{record.levelname} {record.getMessage()}")


def infer(session, batch=1):
    """The first output, for inputs of ones."""
    feed = {}
    for spec in session.get_inputs():
        shape = [dim if isinstance(dim, int) else batch for dim in spec.shape]
        feed[spec.name] = np.ones(shape, bool if spec.type == "tensor(bool)" else np.float32)
    return session.run(None, feed)[0].tolist()


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.02)


def once(keywords):
    batches, before = keywords.pop("batches", [1]), (os.getcwd(), dict(os.environ))
    session = package.cached_session(**keywords)
    restored = before == (os.getcwd(), dict(os.environ))
    return {
        "y": [infer(session, batch) for batch in batches],
        "restored": restored,
        "is_session": isinstance(session, ort.capi.onnxruntime_inference_collection.InferenceSession),
        "imported": sorted({"onnx", "requests", "google.protobuf"} & sys.modules.keys()),
        "providers": session.get_providers(),
    }


def versions(keywords):
    """Put one version after another in the model's place, and open each."""
    results = []
    for version in keywords.pop("versions"):
        Path(keywords["model"]).write_bytes(Path(version).read_bytes())
        results.append(infer(package.cached_session(**keywords)))
    return {"y": results}


def variants(keywords):
    """Open the model with one change of keywords after another. Returns the last answer of each."""
    return {"y": [once(keywords | change)["y"][-1] for change in keywords.pop("changes")]}


def linger(keywords):
    """Keep a session until a line arrives, and then run a shape that it has not seen."""
    batches = keywords.pop("then", [3])
    session = package.cached_session(**keywords)
    first = infer(session)
    print("ready", flush=True)
    sys.stdin.readline()
    return {"y": [first, *(infer(session, batch) for batch in batches)]}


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


def native_variable(keywords):
    """As a DLL sets one on Windows: neither os.environ nor the C runtime sees it."""
    import ctypes

    ctypes.windll.kernel32.SetEnvironmentVariableW("ORT_MIGRAPHX_CACHE_DIR", ".")
    return versions(keywords)


def registered(keywords):
    """The application has registered the plugin itself, under a name of its own. It opens the model twice."""
    ort.register_execution_provider_library("Mine", keywords.pop("ep_library"))
    return [once(dict(keywords)) for _ in range(2)][-1]


def after_main_thread(keywords):
    """A thread opens the model once the main one has ended."""

    def work():
        threading.main_thread().join()
        report(once(keywords))

    threading.Thread(target=work).start()
    sys.exit()


def killed_at_each_step(keywords):
    """Fork after fork is killed, each one change to the cache later, in its own copy of the cache. Returns those."""
    import shutil

    import onnx  # noqa: F401 (once for all forks)

    original, caches = Path(keywords["cache_dir"]), []
    original.mkdir(exist_ok=True)
    for step in itertools.count():
        caches.append(str(shutil.copytree(original, f"{original} {step}")))
        if not (fork := os.fork()):
            die_before_change(step, caches[-1])
            once(keywords | {"cache_dir": caches[-1]})
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        if status != -signal.SIGKILL:
            return {"caches": caches, "status": status}


def die_before_change(number, folder):
    changes = itertools.count()

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.utime"):
            is_ours = str(arguments[0]).startswith(folder) or not os.path.isabs(str(arguments[0]))  # as in rmtree()
            if is_ours and next(changes) == number:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def exit_code_of_fork(work):
    """0, or 3 after a UserError."""
    if not (fork := os.fork()):
        signal.alarm(60)
        try:
            work()
        except package.UserError:
            os._exit(3)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])


def forked_in_opening(keywords):
    """Fork while a thread is creating a session. The fork opens another model."""
    other, process, original = keywords.pop("other"), os.getpid(), ort.InferenceSession

    def gated(*arguments, **named):
        if os.getpid() == process:
            Path("compiling").touch()
            wait_for_file("go")
        return original(*arguments, **named)

    ort.InferenceSession = gated
    thread = threading.Thread(target=once, args=(dict(keywords),))
    thread.start()
    wait_for_file("compiling")
    status = exit_code_of_fork(lambda: Path("fork.json").write_text(json.dumps(once(keywords | {"model": other}))))
    Path("go").touch()
    thread.join()
    return {"status": status}


def forked_in_run(keywords):
    """Fork while a thread is in run(), and again after it. Each fork runs too."""
    session = package.cached_session(**keywords)
    infer(session)
    os.environ["STANDIN_FAULT"] = "gate:run"
    thread = threading.Thread(target=infer, args=(session,))
    thread.start()
    wait_for_file("compiling")
    during = exit_code_of_fork(lambda: infer(session))
    Path("go").touch()
    thread.join()
    return {"during": during, "after": exit_code_of_fork(lambda: infer(session, 2)), "y": infer(session, 2)}


def report(seen):
    outcomes = [line.split()[1].rstrip(":") for line in LOG if line.startswith("INFO")]
    print("\n" + json.dumps(seen | {"log": LOG, "outcomes": outcomes}))


if __name__ == "__main__":
    logging.getLogger("mxr_cache_example").addHandler(Collect())
    logging.getLogger("mxr_cache_example").setLevel(logging.INFO)
    request = json.loads(sys.argv[2])
    sys.frozen = request.pop("frozen", False)  # then it starts no child, which also makes a long loop quicker
    report(globals()[sys.argv[1]](request))
