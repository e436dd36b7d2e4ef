"""Child processes: make a call where it may crash, hang or print what it likes."""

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
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import mxr_cache_example as example
from mxr_cache.errors import FLAGS, Symptom, Uncacheable, UserError, Words, log, symptoms
from mxr_cache.files import T, short_path, temporary_folder
from mxr_cache_example import Options, rename, show_status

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
CALLERS_MISTAKES = (InvalidArgument, ValueError, TypeError)
NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)


class NoChild(Exception):
    """No child process can be started here."""


@dataclass(frozen=True)
class Failure:
    text: str
    died: bool = False  # as opposed to raising an error
    exhausted: bool = False  # time, memory or disk space ran out
    timed_out: bool = False
    error: Exception | None = None  # the error itself, if it is ours or of a kind that blames the caller


@dataclass(frozen=True)
class Children:
    scratch: Path  # a private folder, for the messages
    environment: Options
    timeout: float | None = None
    words: Words = FLAGS
    quiet: bool = False  # show no elapsed time on the terminal

    def call(self, function: Callable[[], T], what: str) -> T | Failure:
        """In a child, or failing that in this process, whose environment and working directory are then put back."""
        try:
            return self.call_in_child(function, what)
        except NoChild as why:
            from unittest.mock import patch

            log.warning("%s, so every start shares this process: a crash ends it, and nothing times out.", why)
            with patch.dict(os.environ, self.environment, clear=True), contextlib.chdir("."):
                return outcome_of(function)

    def require(self, function: Callable[[], T], what: str) -> T:
        result = self.call(function, what)
        if isinstance(result, Failure):
            raise UserError(f"{result.text}.")
        return result

    def call_in_child(self, function: Callable[[], T], what: str) -> T | Failure:
        if not can_start_children():
            raise NoChild("A frozen or embedded application has no Python to start")
        answer = self.scratch / "result"
        answer.unlink(missing_ok=True)
        try:
            save_message(self.scratch / "call", function)
        except OSError as error:
            raise NoChild(f"The temporary folder cannot take a message to a child ({error})") from error
        status, printed = self.supervise(what)
        ending = f"it passed {self.words.timeout} {self.timeout:g} s" if status is None else describe_exit(status)
        result = Failure(ending, died=True, exhausted=status in (None, *KILLED_FOR_MEMORY), timed_out=status is None)
        if answer.exists():
            result = load_message(answer)
            answer.unlink()
        if isinstance(result, Failure):
            return replace(result, text=with_last_lines(result.text, printed))
        if status != 0:
            log.warning("%s: the results were saved, and then %s.", what, ending)
        return cast(T, result)

    def supervise(self, what: str) -> tuple[int | None, str]:
        """Returns the child's exit status, or None after a time-out, and the end of what it printed."""
        command = [sys.executable, "-P", "-m", "mxr_cache.child", str(self.scratch)]
        # AMD's plugin loads every embedded program through one fixed name in the temporary folder.
        environment = self.environment | dict.fromkeys(("TMPDIR", "TMP", "TEMP"), short_path(self.scratch))
        environment["PYTHONPATH"] = os.pathsep.join(import_path())
        with tempfile.TemporaryFile(dir=self.scratch) as printed:
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=printed, stderr=printed, env=environment,
                    start_new_session=True, creationflags=NO_WINDOW,
                )  # fmt: skip
            except (OSError, RuntimeError) as error:  # the latter while Python shuts down
                raise NoChild(f"{sys.executable} cannot be started ({error})") from error
            with process, ended_with_helpers(process):
                status = self.wait(process, what)
            printed.seek(max(0, printed.seek(0, os.SEEK_END) - 8192))
            return status, printed.read().decode(errors="replace")

    def wait(self, process: subprocess.Popen[bytes], what: str) -> int | None:
        began, show = time.monotonic(), (lambda _: None) if self.quiet else show_status
        try:
            while process.poll() is None and time.monotonic() - began < (self.timeout or math.inf):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.03)  # it polls, and a longer wait would poll more slowly
                show(f"{what}: {time.monotonic() - began:.0f} s")
        finally:
            show("")
        return process.returncode


@contextmanager
def unseen_children(environment: Options, timeout: float | None, words: Words) -> Iterator[Children]:
    """For an application, whose terminal is its own. Raises NoChild."""
    with ExitStack() as stack:
        try:
            scratch = stack.enter_context(temporary_folder())
        except OSError as error:
            raise NoChild(f"There is no temporary folder for a child ({error})") from error
        yield Children(scratch, environment, timeout, words, quiet=True)


def can_start_children() -> bool:
    """In a frozen or embedded application, sys.executable would launch the application again."""
    is_python = Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False)
    return is_python and __file__.endswith((".py", ".pyc"))


def import_path() -> list[str]:
    """This process's, to which an application may have added, and the folders that we ourselves came from."""
    folders = [os.path.abspath(folder) for folder in sys.path if folder]
    homes = (Path(__file__).parents[1], Path(example.__file__).parent)
    return [str(home) for home in homes if str(home) not in folders] + folders


def outcome_of(function: Callable[[], T]) -> T | Failure:
    try:
        return function()
    except (UserError, Uncacheable) as error:
        return Failure(str(error), error=error)
    except Exception as error:  # the provider's errors have no common base
        text = f"{type(error).__name__}: {error}"
        exhausted = bool({Symptom.OUT_OF_MEMORY, Symptom.DISK_FULL} & {*symptoms(text)})
        return Failure(text, exhausted=exhausted, error=error if type(error) in CALLERS_MISTAKES else None)


def load_message(path: Path) -> Any:
    """Read what our own parent or child wrote into our private folder. Users' files never come this way."""
    with open(path, "rb") as file:
        return pickle.load(file)


def save_message(path: Path, value: object) -> None:
    with open(path.with_suffix(".new"), "wb") as file:
        pickle.dump(value, file, protocol=5)
    rename(path.with_suffix(".new"), path)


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


def describe_exit(status: int) -> str:
    if status >= 0xC0000000:
        return f"it crashed with {WINDOWS_STATUS.get(status, 'a fault')} (Windows status 0x{status:08X})"
    if status >= 0:
        return f"it exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = ", which often means out of memory" if status in KILLED_FOR_MEMORY else ""
    return f"it was ended by {name} ({signal.strsignal(-status)}){hint}"


def with_last_lines(error: str, printed: str) -> str:
    """The error, and what the child printed last unless the error says it already."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[0-9;]*m|\0", "", printed).splitlines() if line.strip()]
    news = [line[-300:] for line in lines[-3:] if line[-40:] not in error]
    error = error[-800:].rstrip(".")
    return f"{error}. Its last lines: {' | '.join(news)}" if news else error


def keep_until_exit(value: object) -> None:
    atexit.register(lambda: value)  # atexit holds the function, and the function holds the value
