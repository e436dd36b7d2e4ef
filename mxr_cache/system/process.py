"""Child processes: make a call where it may crash, hang or print what it likes.

The call and its answer go through pipes, so a caller's inputs never reach the disk.
"""

import atexit
import contextlib
import ctypes
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from mxr_cache.system.errors import Passing, Uncacheable, UserError, is_passing, log, printable, show_status
from mxr_cache.system.forks import NO_FORK

T = TypeVar("T")
WINDOWS_STATUS = {
    0xC0000005: "an access violation",
    0xC0000017: "no memory left",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
    0xC06D007E: "a missing DLL",
    0xE06D7363: "an uncaught C++ exception",
}
KILLED_FOR_MEMORY = (-9, 0xC0000017)
CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP")  # the others come from outside
ENDED_ON_WINDOWS = (0xC000013A, 0xC0000142, 0xFFFFFFFF)  # by Ctrl-C or a closed console, a shutdown, Stop-Process
MIGRAPHX_ERROR = re.compile(r"migraphx.*Error: ", re.IGNORECASE)
CALLERS_MISTAKES = (InvalidArgument, ValueError, TypeError)
NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)
LOW_PRIORITY = getattr(subprocess, "IDLE_PRIORITY_CLASS", 0)
START_CHILD = "import sys; sys.path[:] = sys.argv[1:]; from mxr_cache.system.process import serve; serve()"
FROZEN_CHILD = "--mxr-cache-child"  # our PyInstaller hook calls serve() when it sees this argument
LIFELINE = "MXR_CACHE_LIFELINE"  # the variable that tells a child which pipe closes when its parent dies
MESSAGES_BEGIN = b"mxr_cache: messages begin\n"  # Python may print something before our code runs
EXITING = threading.Event()  # once set, every wait for a child or a lock ends
PROGRESS_LISTENER: ContextVar[Callable[[object], None]] = ContextVar("progress_listener")


class NoChild(Exception):
    """No child process can be started here."""


@dataclass(frozen=True)
class Failure:
    text: str
    died: bool = False  # as opposed to raising an error
    passing: bool = False  # it need not happen again: something ran out, or the child was ended from outside
    timed_out: bool = False
    error: Exception | None = None  # the error itself, if it is ours or of a kind that blames the caller
    progress: Any = None  # what the call last gave to report_progress()

    def as_error(self) -> UserError:
        return (Passing if self.passing else UserError)(f"{self.text}.")


@dataclass(frozen=True)
class Children:
    """How to start child processes."""

    environment: dict[str, str]
    timeout: float | None = None
    timeout_name: str = "--timeout"
    low_priority: bool = False
    show_time: bool = False  # on the terminal

    def call(self, function: Callable[[], T], what: str) -> T | Failure:
        """In a child, or failing that in this process, whose environment and working directory are then put back."""
        try:
            return self.call_in_child(function, what)
        except NoChild as why:
            from unittest.mock import patch

            log.warning("%s, so every start shares this process: a crash ends it, and nothing times out.", why)
            with patch.dict(os.environ, self.environment, clear=True), contextlib.chdir("."):
                return call_here(function)

    def require(self, function: Callable[[], T], what: str) -> T:
        result = self.call(function, what)
        if isinstance(result, Failure):
            raise result.as_error()
        return result

    def call_in_child(self, function: Callable[[], T], what: str) -> T | Failure:
        """Raises NoChild."""
        with ExitStack() as stack:
            with NO_FORK:
                process = stack.enter_context(self.start(stack))
            with ended_with_helpers(process):
                pipes = Pipes(process, function)
                status = self.wait(process, what)
            pipes.drain()
        ending = f"it passed {self.timeout_name} {self.timeout:g} s" if status is None else describe_exit(status)
        died = Failure(ending, died=True, passing=not is_crash(status), timed_out=status is None)
        result = pipes.messages.get("result", died)
        if isinstance(result, Failure):
            text, progress = pipes.with_last_lines(result.text), pipes.messages.get("progress")
            return replace(result, text=text, progress=progress, passing=result.passing or is_passing(text))
        if status != 0:
            log.warning("%s: the results were saved, and then %s.", what, ending)
        return cast(T, result)

    def start(self, stack: ExitStack) -> subprocess.Popen[bytes]:
        if not (command := child_command()):
            raise NoChild("A frozen or embedded application has no Python to start")
        try:
            lifeline = pipe_above_stderr()
            for end in lifeline:
                stack.callback(os.close, end)
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self.environment | {LIFELINE: str(lifeline[0])},
                pass_fds=() if sys.platform == "win32" else lifeline[:1],
                process_group=None if sys.platform == "win32" else 0,
                creationflags=NO_WINDOW | (LOW_PRIORITY if self.low_priority else 0),
            )
        except (OSError, RuntimeError) as error:  # the latter while Python shuts down
            raise NoChild(f"{sys.executable} cannot be started ({error})") from error
        if self.low_priority and sys.platform != "win32":
            with suppress(OSError):
                os.setpriority(os.PRIO_PGRP, process.pid, 19)
        return process

    def wait(self, process: subprocess.Popen[bytes], what: str) -> int | None:
        """The child's exit status, or None after a time-out."""
        began, show = time.monotonic(), show_status if self.show_time else lambda _: None
        try:
            while process.poll() is None and time.monotonic() - began < (self.timeout or math.inf):
                if EXITING.wait(0.02):
                    raise SystemExit
                show(f"{what}: {time.monotonic() - began:.0f} s")
        finally:
            show("")
        return process.returncode


class Pipes:
    """The parent's ends of a child's three pipes. Each has a thread, so that none can fill up and block."""

    def __init__(self, process: subprocess.Popen[bytes], function: Callable[[], object]) -> None:
        arrays: list[pickle.PickleBuffer] = []  # these go from their own memory into the pipe, with no copy
        call = pickle.dumps(function, protocol=5, buffer_callback=arrays.append), arrays
        self.messages: dict[str, Any] = {}  # the last of each kind
        self.last_lines: deque[str] = deque(maxlen=3)
        self.cause = ""  # MIGraphX raises one text for every error, and only prints what went wrong
        self.threads = [
            threading.Thread(target=self.send, args=(process.stdin, call), daemon=True),
            threading.Thread(target=self.receive, args=(process.stdout,), daemon=True),
            threading.Thread(target=self.log_output, args=(process.stderr,), daemon=True),
        ]
        for thread in self.threads:
            thread.start()

    def send(self, pipe: IO[bytes], call: object) -> None:
        with suppress(OSError, ValueError), pipe:  # the child may be dead
            pickle.dump(call, pipe, protocol=5)

    def receive(self, pipe: IO[bytes]) -> None:
        with suppress(EOFError, ValueError, pickle.UnpicklingError):  # the child may die in the middle of a message
            if any(line.endswith(MESSAGES_BEGIN) for line in pipe):
                while True:
                    kind, value = pickle.load(pipe)
                    self.messages[kind] = value

    def log_output(self, pipe: IO[bytes]) -> None:
        with suppress(ValueError):
            for raw in pipe:
                # onnxruntime colours its log, and on Windows writes it as UTF-16.
                line = re.sub(r"\x1b\[[0-9;]*m", "", raw.replace(b"\0", b"").decode(errors="replace")).strip()
                if line:
                    log.debug("%s", printable(line))
                    self.last_lines.append(line[-300:])
                    if is_passing(line) or (MIGRAPHX_ERROR.match(line) and not is_passing(self.cause)):
                        self.cause = line[-300:]

    def drain(self) -> None:
        for thread in self.threads:
            thread.join()

    def with_last_lines(self, error: str) -> str:
        """The error, and what the child printed last unless the error says it already."""
        news = [line for line in dict.fromkeys([self.cause, *self.last_lines]) if line[-40:] not in error]
        error = error[-800:].rstrip(".")
        return f"{error}. Its last lines: {' | '.join(news)}" if news else error


def pipe_above_stderr() -> tuple[int, ...]:
    """A daemon may have closed its standard streams. A pipe with one of their numbers would be lost in the child."""
    with ExitStack() as spare:
        while min(ends := os.pipe()) < 3:
            for end in ends:
                spare.callback(os.close, end)
        return ends


def child_command() -> list[str] | None:
    """None in a frozen or embedded application, where sys.executable would launch the application again."""
    if getattr(sys, "frozen", False):
        return [sys.executable, FROZEN_CHILD] if getattr(sys, "mxr_cache_serves_children", False) else None
    if Path(sys.executable or "").name.lower().startswith("python") and __file__.endswith((".py", ".pyc")):
        return [sys.executable, "-P", "-c", START_CHILD, *import_path()]
    return None


def import_path() -> list[str]:
    """This process's, but with the standard library first: an application's own types.py must not hide Python's."""
    folders = [os.path.abspath(folder) for folder in sorted(sys.path, key=lambda folder: folder == "")]
    standard = [str(Path(os.__file__).parent), *(f for f in folders if Path(f).name in ("lib-dynload", "DLLs"))]
    home = str(Path(__file__).parents[2])
    return list(dict.fromkeys([*standard, *([] if home in folders else [home]), *folders]))


def call_here(function: Callable[[], T]) -> T | Failure:
    progress: list[object] = [None]
    token = PROGRESS_LISTENER.set(progress.append)
    try:
        result = outcome_of(function)
    finally:
        PROGRESS_LISTENER.reset(token)
    return replace(result, progress=progress[-1]) if isinstance(result, Failure) else result


def outcome_of(function: Callable[[], T]) -> T | Failure:
    try:
        return function()
    except (UserError, Uncacheable) as error:
        return Failure(str(error), error=error)
    except Exception as error:  # the provider's errors have no common base
        text, callers_mistake = f"{type(error).__name__}: {error}", type(error) in CALLERS_MISTAKES
        return Failure(text, passing=is_passing(text), error=error if callers_mistake else None)


def report_progress(value: object) -> None:
    """Say how far a call has got, in case it crashes."""
    PROGRESS_LISTENER.get(lambda _: None)(value)


def serve() -> None:
    """The child's side: make the call that arrives on stdin, and answer on stdout."""
    end_with_parent()
    with open(os.dup(1), "wb") as answers, open(0, "rb", closefd=False) as calls:
        os.dup2(2, 1)  # what anyone prints from now on goes to the parent's log

        def send(kind: str, value: object) -> None:
            pickle.dump((kind, value), answers, protocol=5)
            answers.flush()

        answers.write(MESSAGES_BEGIN)
        PROGRESS_LISTENER.set(lambda value: send("progress", value))
        call, arrays = pickle.load(calls)
        send("result", outcome_of(lambda: pickle.loads(call, buffers=arrays)()))


def end_with_parent() -> None:
    """If the parent is killed, the lifeline closes, and SIGIO ends us even in native code. Windows has a job."""
    if sys.platform != "win32":
        import fcntl

        lifeline = int(os.environ[LIFELINE])
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        with suppress(BlockingIOError):
            os.read(lifeline, 1)
            sys.exit(1)  # it has closed already


@contextmanager
def ended_with_helpers(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Afterwards, end a child and all that it has started: the GPU compiler runs in processes of its own."""
    if sys.platform == "win32":  # a job ends when its handle closes, so also when we are killed
        kernel32 = ctypes.windll.kernel32
        job = kernel32.CreateJobObjectW(None, None)
        child = kernel32.OpenProcess(0x101, False, process.pid)  # PROCESS_SET_QUOTA | PROCESS_TERMINATE
        limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, 0x2000)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION: KILL_ON_JOB_CLOSE
        kernel32.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))  # 9 stands for that structure
        kernel32.AssignProcessToJobObject(job, child)
        kernel32.CloseHandle(child)
    try:
        yield
    finally:
        if sys.platform == "win32":
            kernel32.CloseHandle(job)
        else:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()


def is_crash(status: int | None) -> bool:
    """None stands for a time-out. Windows' Task Manager ends a process with status 1, and abort() with 3."""
    if status is None or status in (*KILLED_FOR_MEMORY, *ENDED_ON_WINDOWS):
        return False
    if status < 0:
        return any(known == -status and known.name in CRASH_SIGNALS for known in signal.Signals)
    return status != 1


def describe_exit(status: int) -> str:
    if status >= 0xC0000000:
        return f"it crashed with {WINDOWS_STATUS.get(status, 'a fault')} (Windows status 0x{status:08X})"
    if status >= 0:
        return f"it exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = ", which often means out of memory" if status in KILLED_FOR_MEMORY else ""
    return f"it was ended by {name} ({signal.strsignal(-status)}){hint}"


def keep_until_exit(value: object) -> None:
    atexit.register(lambda: value)  # atexit holds the function, and the function holds the value
