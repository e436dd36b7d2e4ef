"""An application may fork while one of its threads is in our code. A fork keeps no threads."""

import ctypes
import os
import sys
import threading
import weakref
from typing import TypeVar

T = TypeVar("T")
NO_FORK = threading.RLock()  # held while a child starts: a fork would keep the child's ends of the pipes open
SESSIONS: weakref.WeakSet[object] = weakref.WeakSet()


def kept_in_forks(session: T) -> T:
    """Freeing a session waits for its threads, and in a fork that can be for ever."""
    SESSIONS.add(session)
    return session


def is_worker() -> bool:
    """Whether multiprocessing has started this process. It then ends with no exit handlers."""
    return "multiprocessing" in sys.modules and bool(sys.modules["multiprocessing"].parent_process())


def keep_sessions() -> None:
    for session in SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # an ordinary reference would end at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release)
    os.register_at_fork(after_in_child=keep_sessions)
