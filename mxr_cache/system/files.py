"""Paths, checksums, and how to know that a file is still the same."""

import ctypes
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from pathlib import Path

import xxhash

from mxr_cache.system.errors import ModelChanged

Files = dict[str, tuple[int, int]]  # name -> size, modification time


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links are not followed: the provider names its programs after the file name that it is given."""
    return Path(os.path.expanduser(path)).absolute()


def path_from_variable(name: str) -> Path | None:
    value = os.environ.get(name, "").strip().strip('"')  # cmd.exe keeps quotes and trailing spaces
    return absolute(value) if value else None


def is_link(path: Path) -> bool:
    """Also for a junction on Windows, which os.path.islink() does not count."""
    with suppress(OSError, ValueError):
        return bool(os.readlink(path))
    return False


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
                    status = path.lstat()
                    found[path.relative_to(folder).as_posix()] = (status.st_size, status.st_mtime_ns)
    return dict(sorted(found.items()))


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatch(name, pattern)]


def backdate(folder: Path) -> Files:
    """A compile rewrites its .mxr and a load does not. Age the files, so that a rewrite shows on any clock."""
    for file in folder.rglob("*.mxr"):
        earlier = file.stat().st_mtime - 60
        os.utime(file, (earlier, earlier))
    return list_files(folder)


def rename(old: Path, new: Path) -> Path:
    """Windows refuses while a virus scanner has the file open, so try for a few seconds."""
    for pause in (0.01, 0.1, 0.5, 1, 3):
        with suppress(PermissionError):
            return old.replace(new)
        time.sleep(pause)
    return old.replace(new)


def copy_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def describe_size(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


def fingerprint(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest(path: Path, copy: Path | None = None) -> str:
    """A checksum of the file's bytes, in up to four parts at once. Stored keys depend on how it is split.

    With `copy`, the bytes are also written there, so the checksum holds for the copy whatever becomes of the file.
    """
    block, size = 2**19, path.stat().st_size
    part = block * max(16, math.ceil(size / block / 4))
    if copy:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(b"")

    def digest_part(start: int) -> str:
        state, buffer = xxhash.xxh3_128(), memoryview(bytearray(min(block, size)))
        with open(path, "rb") as file, ExitStack() as stack:
            file.seek(start)
            if target := copy and stack.enter_context(open(copy, "r+b")):
                target.seek(start)
            for _ in range(math.ceil(min(part, size - start) / block)):
                data = buffer[: file.readinto(buffer)]
                state.update(data)
                if target:
                    target.write(data)
        return state.hexdigest()

    starts = range(0, size, part)
    if size > part:
        with suppress(RuntimeError), ThreadPoolExecutor(4) as pool:  # pools refuse work once the main thread has ended
            return fingerprint(list(pool.map(digest_part, starts)))
    return fingerprint(list(map(digest_part, starts)))


def digest_of_start(path: Path) -> str:
    with open(path, "rb") as file:
        return xxhash.xxh3_64_hexdigest(file.read(2**14))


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
    """The checksums of some files, and whether the files still have them."""

    def __init__(self) -> None:
        self.stamps: dict[Path, tuple[int, ...]] = {}
        self.digests: dict[Path, str] = {}

    def add(self, path: Path) -> str:
        self.stamps[path] = stamp(path)
        self.digests[path] = digest(path)
        return self.digests[path]

    def unchanged(self) -> bool:
        """A sync client or a virus scanner may touch a file. Only then is it read again."""
        for path, earlier in list(self.stamps.items()):
            if (now := stamp(path)) != earlier:
                if not now or digest(path) != self.digests[path]:
                    return False
                self.stamps[path] = now
        return True

    def require_unchanged(self) -> None:
        if not self.unchanged():
            raise ModelChanged
