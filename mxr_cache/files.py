"""Paths, checksums, and how to know that a file is still the same."""

import ctypes
import json
import math
import os
import shutil
import stat
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TypeVar

import xxhash

from mxr_cache.errors import ModelChanged

T = TypeVar("T")
Files = dict[str, tuple[int, int]]  # name -> size, modification time


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links are not followed: the provider names its programs after the file name that it is given."""
    return Path(os.path.expanduser(path)).absolute()


def short_path(path: Path, encoding: str = "ascii") -> str:
    """On Windows the provider passes paths through the ANSI code page. Where they would not survive, use 8.3 names."""
    if sys.platform == "win32" and str(path).encode(encoding, "replace").decode(encoding) != str(path):
        if path.name.isascii() and path.parent != path:
            return os.path.join(short_path(path.parent, encoding), path.name)
        short = ctypes.create_unicode_buffer(32768)
        if ctypes.windll.kernel32.GetShortPathNameW(str(path), short, len(short)):
            return short.value
    return str(path)


def list_files(folder: Path) -> Files:
    found = {}
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in (*names, *folders)):
            with suppress(OSError):  # another process may be removing it
                if path.is_symlink() or not path.is_dir():
                    facts = path.lstat()
                    found[path.relative_to(folder).as_posix()] = (facts.st_size, facts.st_mtime_ns)
    return dict(sorted(found.items()))


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatch(name, pattern)]


def fingerprint(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest(path: Path) -> str:
    """A checksum of the file's bytes, in up to four parts at once. Stored keys depend on how it is split."""
    block, size = 2**19, path.stat().st_size
    part = block * max(16, math.ceil(size / block / 4))

    def digest_part(start: int) -> str:
        state, buffer = xxhash.xxh3_128(), memoryview(bytearray(block))
        with open(path, "rb") as file:
            file.seek(start)
            for _ in range(part // block):
                state.update(buffer[: file.readinto(buffer)])
        return state.hexdigest()

    starts = range(0, size, part)
    if size > part:
        with suppress(RuntimeError), ThreadPoolExecutor(4) as pool:  # pools refuse work once the main thread has ended
            return fingerprint(list(pool.map(digest_part, starts)))
    return fingerprint(list(map(digest_part, starts)))


@contextmanager
def meanwhile(check: Callable[..., None], *arguments: object) -> Iterator[None]:
    """Run a check on another thread during the block. If it fails, the block's end raises its error."""
    with ThreadPoolExecutor(1) as pool:
        finish: Callable[[], None] = partial(check, *arguments)
        with suppress(RuntimeError):  # as in digest(); the check then runs after the block
            finish = pool.submit(finish).result
        try:
            yield
            finish()
        finally:
            del finish  # it holds the error, which holds this frame: that cycle would keep the caller's session alive


def links_to(path: Path) -> Iterator[Path]:
    """Every symbolic link on the way to an existing file."""
    for step in filter(os.path.islink, (path, *path.parents)):
        yield step
        yield from links_to(step.parent / os.readlink(step))


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced, even if its old bytes and date are then put back."""
    try:
        file = path.stat()
        links = [link.lstat().st_ctime_ns for link in links_to(path)]
        changed = file.st_ctime_ns
        if sys.platform == "win32":  # there, st_ctime is the time of creation
            import msvcrt

            times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO
            with open(path, "rb") as opened:
                handle = ctypes.c_void_p(msvcrt.get_osfhandle(opened.fileno()))
                ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times))
            changed = times[3]  # its ChangeTime
    except OSError:
        return ()
    return file.st_ino, file.st_size, file.st_mtime_ns, changed, *links


class Watch:
    """Files that must hold still from the moment that we first look at them."""

    def __init__(self, *paths: Path) -> None:
        self.stamps = {path: stamp(path) for path in paths}
        self.digests: dict[Path, str] = {}

    def add(self, path: Path) -> None:
        if path not in self.stamps:
            self.stamps[path] = stamp(path)

    def digest(self, path: Path) -> str:
        if path not in self.digests:
            self.add(path)
            self.digests[path] = digest(path)
        return self.digests[path]

    def moved(self) -> bool:
        return any(stamp(path) != earlier for path, earlier in self.stamps.items())

    def require_still(self) -> None:
        """Not even touched: whoever read the files meanwhile has read what we hashed."""
        if self.moved():
            raise ModelChanged

    def require_same(self) -> None:
        """A sync client or a virus scanner may have touched the files, but they hold what we hashed."""
        for path, earlier in self.stamps.items():
            if (now := stamp(path)) != earlier:
                if not now or digest(path) != self.digests.get(path):
                    raise ModelChanged
                self.stamps[path] = now


class Checksums:
    """The digests of files that may change. Each is taken again only if its file has."""

    def __init__(self, watch: Watch | None = None) -> None:
        self.known = {path: (watch.stamps[path], found) for path, found in watch.digests.items()} if watch else {}

    def of(self, path: Path) -> str | None:
        now, (then, found) = stamp(path), self.known.get(path, ((), ""))
        if not now:
            return None
        if now != then:
            found = digest(path)
            self.known[path] = now, found
        return found


@contextmanager
def temporary_folder(parent: Path | None = None, mode: int = 0o700) -> Iterator[Path]:
    folder = (parent or absolute(tempfile.gettempdir())) / f"mxr-run-{os.urandom(4).hex()}"
    folder.mkdir(mode)
    try:
        yield folder
    finally:
        for pause in (0, 0.2, 0.5, 2):  # on Windows, a process that has just ended can hold its files a moment longer
            if folder.exists():
                time.sleep(pause)
                shutil.rmtree(folder, ignore_errors=True)


def copy_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def can_write(file: Path) -> bool:
    """os.access() would ignore Windows permissions."""
    with suppress(OSError), open(file, "r+b"):
        return True
    return False


class Scratch:
    """A private temporary folder, which goes with the last reference to this."""

    def __init__(self) -> None:
        self.path = absolute(tempfile.mkdtemp(prefix="mxr-run-"))
        weakref.finalize(self, self.remove, self.path, os.getpid())

    @staticmethod
    def remove(path: Path, maker: int) -> None:
        if os.getpid() == maker:  # and not a fork of it
            shutil.rmtree(path, ignore_errors=True)


def keep_as_private(folder: Path, originals: Iterable[Path]) -> None:
    """Let nobody read the folder and its files who may not read all the originals. Windows has no such modes."""
    with suppress(OSError):  # another user's folder is theirs to protect
        group, allowed = folder.stat().st_gid, 0o7777
        for facts in map(os.stat, originals):
            if not facts.st_mode & stat.S_IROTH:
                allowed &= 0o7770 if facts.st_mode & stat.S_IRGRP and facts.st_gid == group else 0o7700
        for path in [folder, *folder.rglob("*")] if allowed != 0o7777 else ():
            if (mode := stat.S_IMODE(path.lstat().st_mode)) & ~allowed and not path.is_symlink():
                path.chmod(mode & allowed)


def remove_empty_folders(top: Path, names: Iterable[str]) -> None:
    """Those below `top` that held the files of these names."""
    for folder in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # it holds something of the user's
            (top / folder).rmdir()
