"""Faults on demand: STANDIN_FAULT=action:event, or action:event:folder to strike only in that working directory.

The events are register, "device N" (a session begins), trial (the compile of the script's tiny model), compile, save
(half way through the write), load, run, "run on adapter N", bind and "cpu session".
"""

import atexit
import errno
import faulthandler
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from standin_migraphx import fail


def crash():
    os.write(2, b"stand-in: last words\n")
    if os.name == "nt":
        os._exit(0xC0000005 - 2**32)
    faulthandler._sigsegv()


def hang():
    """With a process of its own, as the GPU compiler has. STANDIN_PIDS names a file for both process ids."""
    helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(120)"])
    if pids := os.environ.get("STANDIN_PIDS"):
        Path(pids + ".new").write_text(f"{os.getpid()} {helper.pid}")
        os.replace(pids + ".new", pids)
    time.sleep(120)


def kill(*processes):
    for process in processes:
        os.kill(process, getattr(signal, "SIGKILL", signal.SIGTERM))


def gate():
    """It says that it has got here, and goes on once the file `go` exists. STANDIN_GATE names their folder."""
    folder = Path(os.environ.get("STANDIN_GATE", "."))
    (folder / "compiling").touch()
    while not (folder / "go").exists():
        time.sleep(0.02)


def noise():
    for stream in (1, 2):
        os.write(stream, b'{"not": json \xff\xfe \x1b[31m\n' * 5000)


def throw(error):
    raise error


ACTIONS = {
    "crash": crash,
    "crash_at_exit": lambda: atexit.register(crash) and None,
    "kill": lambda: kill(os.getpid()),
    "kill_application": lambda: kill(int(os.environ["APPLICATION_PID"]), os.getpid()),
    "gate": gate,
    "terminate": lambda: os._exit(1) if os.name == "nt" else os.kill(os.getpid(), signal.SIGTERM),
    "raise": lambda: fail("stand-in: refused"),
    "gpu_full": lambda: fail("Gpu allocation failed: out of memory"),
    "hang": hang,
    "slow": lambda: time.sleep(1),
    "noise": noise,
    "error": lambda: throw(RuntimeError("stand-in: refused")),
    "no_memory": lambda: throw(RuntimeError("std::bad_alloc")),
    "no_space": lambda: throw(OSError(errno.ENOSPC, "No space left on device")),
    # These return a relative error for the outputs.
    "last_bits": lambda: 2e-7,
    "jitter": lambda: random.uniform(1e-6, 2e-5),
    "half_noise": lambda: 1e-3,
    "honest_error": lambda: 4e-3,
    "wrong": lambda: 0.5,
    "exchange": lambda: "exchange",  # the outputs come back in the opposite order
    "ignore_mask": lambda: "ignore_mask",  # as if every mask were full
    # These return what becomes of each output.
    "nan": lambda: lambda output: output * float("nan"),
    "zeros": lambda: lambda output: output * 0,
    "plus_one": lambda: lambda output: output + 1,
}


def fault(event):
    action, _, when = os.environ.get("STANDIN_FAULT", "").partition(":")
    return ACTIONS[action]() if when in (event, f"{event}:{Path.cwd().name}") else None
