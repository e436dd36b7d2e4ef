"""How a call went wrong, and whether it would again."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from mxr_cache.system.errors import Passing, Uncacheable, UserError, is_passing

T = TypeVar("T")
CALLERS_MISTAKES = (InvalidArgument, ValueError, TypeError)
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


def outcome_of(function: Callable[[], T]) -> T | Failure:
    try:
        return function()
    except (UserError, Uncacheable) as error:
        return Failure(str(error), error=error)
    except Exception as error:  # the provider's errors have no common base
        text, callers_mistake = f"{type(error).__name__}: {error}", type(error) in CALLERS_MISTAKES
        return Failure(text, passing=is_passing(text), error=error if callers_mistake else None)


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
