"""Child processes: make a call where it may crash, hang or print what it likes.

The call and its answer go through pipes, so a caller's inputs never reach the disk.
"""

import atexit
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
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from mxr_cache.system.errors import is_passing, log, printable, show_status
from mxr_cache.system.failure import Failure, describe_exit, is_crash, outcome_of
from mxr_cache.system.forks import NO_FORK

T = TypeVar("T")
MIGRAPHX_ERROR = re.compile(r"migraphx.*Error: ", re.IGNORECASE)
NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)
START_CHILD = "import sys; sys.path[:] = sys.argv[1:]; from {} import serve; serve()"
FROZEN_CHILD = "--mxr-cache-child"  # our PyInstaller hook calls a module's serve() when it sees this argument
LIFELINE = "MXR_CACHE_LIFELINE"  # the variable that tells a child which pipe closes when its parent dies
MESSAGES_BEGIN = b"mxr_cache: messages begin\n"  # Python may print something before our code runs
PROGRESS_LISTENER: ContextVar[Callable[[object], None]] = ContextVar("progress_listener")


class NoChild(Exception):
    """No child process can be started here."""


@dataclass(frozen=True)
class Children:
    """How to start child processes."""

    environment: dict[str, str]
    timeout: float | None = None
    timeout_name: str = "--timeout"
    show_time: bool = False  # on the terminal
    # Where no child can start, the call is made in this context. It may warn, or raise to forbid that.
    without_child: Callable[[NoChild], AbstractContextManager[object]] = nullcontext

    def call(self, function: Callable[[], T], what: str) -> T | Failure:
        """In a child, or failing that in this process."""
        try:
            return self.call_in_child(function, what)
        except NoChild as why:
            context = self.without_child(why)
        with context:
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
        try:
            lifeline = pipe_above_stderr()
            for end in lifeline:
                stack.callback(os.close, end)
            process = subprocess.Popen(
                require_child_command(__name__),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self.environment | {LIFELINE: str(lifeline[0])},
                pass_fds=() if sys.platform == "win32" else lifeline[:1],
                process_group=None if sys.platform == "win32" else 0,
                creationflags=NO_WINDOW,
            )
        except (OSError, RuntimeError) as error:  # the latter while Python shuts down
            raise NoChild(f"{sys.executable} cannot be started ({error})") from error
        return process

    def wait(self, process: subprocess.Popen[bytes], what: str) -> int | None:
        """The child's exit status, or None after a time-out."""
        began, show = time.monotonic(), show_status if self.show_time else lambda _: None
        try:
            while process.poll() is None and time.monotonic() - began < (self.timeout or math.inf):
                time.sleep(0.02)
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


def can_start_children() -> bool:
    """Not in a frozen or embedded application, where sys.executable would launch the application again."""
    if getattr(sys, "frozen", False):
        return getattr(sys, "mxr_cache_serves_children", False)
    return Path(sys.executable or "").name.lower().startswith("python") and __file__.endswith((".py", ".pyc"))


def require_child_command(module: str) -> list[str]:
    """The command that calls this module's serve(). Raises NoChild."""
    if not can_start_children():
        raise NoChild("A frozen or embedded application has no Python to start")
    if getattr(sys, "frozen", False):
        return [sys.executable, FROZEN_CHILD, module]
    return [sys.executable, "-P", "-c", START_CHILD.format(module), *import_path()]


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


def keep_until_exit(value: object) -> None:
    atexit.register(lambda: value)  # atexit holds the function, and the function holds the value
