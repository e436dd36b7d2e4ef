"""Temporary folders, and the locks between processes that tell whether their owners are alive."""

import errno
import os
import re
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mxr_cache.system.files import absolute

FOLDER_NAME = re.compile(r"mxr-tmp-[0-9a-f]{10}")


class Lock:
    """A lock between processes and threads. The system frees it after a kill."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = FileLock(path, mode=0o666, thread_local=False, fallback_to_soft=False)  # a soft one outlives a kill

    @property
    def held(self) -> bool:
        return self.lock.is_locked

    def acquire(self, seconds: float = 0) -> bool:
        """Whether to go on. On a volume with no locks that is yes, though the lock is not `held`."""
        try:
            self.lock.acquire(timeout=seconds)
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                raise
        return True

    def release(self) -> None:
        with suppress(OSError):  # Windows refuses, and there filelock removes the file itself
            self.path.unlink()
        self.lock.release()


def is_held(path: Path) -> bool:
    """Whether a living process has this lock. If none has, its file goes."""
    with suppress(OSError):
        if os.path.exists(path):
            if not (lock := Lock(path)).acquire():
                return True
            lock.release()
    return False


class TemporaryFolder:
    """Removed by close(), with the last reference to it or at exit; and after a kill, by the next sweep()."""

    def __init__(self, parent: Path | None = None, mode: int = 0o700) -> None:
        self.path = (parent or system_folder()) / f"mxr-tmp-{os.urandom(5).hex()}"
        lock = Lock(self.path.with_suffix(".lock"))
        lock.acquire()  # first, so that no sweep finds the folder without an owner
        self.close = weakref.finalize(self, remove_folder, self.path, lock, os.getpid())
        self.path.mkdir(mode)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def system_folder() -> Path:
    return absolute(tempfile.gettempdir())


def remove_folder(folder: Path, lock: Lock, owner: int) -> None:
    if os.getpid() != owner:  # a fork of it
        return
    pauses = (0, 0.2, 0.5) if os.name == "nt" else (0,)  # there, an ended process can hold its files a moment longer
    for pause in pauses:
        if folder.exists():
            time.sleep(pause)
            shutil.rmtree(folder, ignore_errors=True)
    lock.release()


def sweep(parent: Path | None = None) -> None:
    """Remove the temporary folders whose owners are dead."""
    with suppress(OSError):
        parent = parent or system_folder()
        for name in filter(FOLDER_NAME.fullmatch, os.listdir(parent)):
            lock = Lock(parent / f"{name}.lock")
            with suppress(OSError):  # another user's
                if lock.acquire() and lock.held:
                    remove_folder(parent / name, lock, os.getpid())
