"""Locks between processes."""

import contextlib
import errno
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from mxr_cache.cache.request import Request


@contextmanager
def locked(path: Path, waiting: Callable[[], None] | None) -> Iterator[bool]:
    """A lock between processes, which the system frees after a kill. Yields whether it is held.

    `waiting` is called before a long wait; with None, there is no wait.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(path, mode=0o666, fallback_to_soft=False)  # a soft lock would outlive a kill
    try:
        lock.acquire(timeout=1 if waiting else 0)
    except Timeout:
        if waiting:
            waiting()
            lock.acquire()
    except OSError as error:  # on a volume with no locks, the worst is that two processes compile
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()


def compile_lock(path: Path, request: Request) -> contextlib.AbstractContextManager[bool]:
    notice = f"Waiting for another process or thread, which is compiling and holds {path}"
    return locked(path, partial(request.log, logging.WARNING, notice))


def flock(file: IO[bytes], exclusive: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)


@contextmanager
def in_use(path: Path) -> Iterator[None]:
    """Keeps remove_unless_in_use() away: by a shared lock, and on Windows by merely having the file open."""
    with open(path, "rb") as file:
        with suppress(OSError):
            flock(file, exclusive=False)
        yield


def remove_unless_in_use(path: Path) -> None:
    """Raises OSError if it is in use."""
    with ExitStack() as stack, suppress(FileNotFoundError):
        if sys.platform != "win32":
            flock(stack.enter_context(open(path, "r+b")), exclusive=True)
        path.unlink()
