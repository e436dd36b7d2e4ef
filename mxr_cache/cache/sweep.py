"""Removing what is dead, superseded or over a bound."""

import errno
import logging
import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from mxr_cache.cache.entries import MANIFEST, RECORD, entries, our_files, owner_of, read_manifest
from mxr_cache.cache.locks import flock, locked
from mxr_cache.cache.request import Request

KEEP_SETUPS, KEEP_SUPERSEDED = 64, 2  # entries per model path: of the model as it is now, and of earlier versions
SPARE_BYTES = 2**16  # of disk space, for the manifest and the record


def discard(entry: Path) -> bool:
    """Remove our files from an entry, unless a session is using it. Returns whether they went."""
    names = sorted(our_files(entry), key=lambda name: name == RECORD)  # the record names the rest, so it goes last
    try:
        with ExitStack() as stack:
            if sys.platform != "win32" and MANIFEST in names:
                flock(stack.enter_context(open(entry / MANIFEST, "r+b")), exclusive=True)
            for name in (MANIFEST, *names):  # Windows refuses the first while a session has it open
                (entry / name).unlink(missing_ok=True)
    except OSError:
        return False
    for folder in sorted({Path(), *(parent for name in names for parent in Path(name).parents)}, reverse=True):
        with suppress(OSError):  # it holds something of the user's
            (entry / folder).rmdir()
    return True


def sweep(cache_dir: Path, versions: Mapping[str, object]) -> tuple[list[Path], list[Path]]:
    """Remove dead entries. Returns the superseded ones and the live ones, each the least recently used first.

    `versions` has the current version of some models, by owner. Of any other, it is the one that was used last.
    """
    superseded: list[Path] = []
    live: list[Path] = []
    current = dict(versions)
    for entry in entries(cache_dir):
        manifest = read_manifest(entry)
        if manifest is None:
            with suppress(OSError), locked(cache_dir / f"{owner_of(entry)}.lock", None) as held:
                if held and not read_manifest(entry):  # so nobody is building it
                    discard(entry)
        elif current.setdefault(owner_of(entry), manifest.version) == manifest.version:
            live.insert(0, entry)
        else:
            superseded.insert(0, entry)
    return superseded, live


def make_room(cache_dir: Path, versions: Mapping[str, object], size: int) -> None:
    """Live entries stay, since the disk may be full of something else."""
    for entry in sweep(cache_dir, versions)[0]:
        if shutil.disk_usage(cache_dir).free < 2 * size + SPARE_BYTES:  # a program can be larger than its model
            discard(entry)


def require_room(folder: Path, size: int, name_length: int = 25) -> None:
    """Raise OSError now, rather than after a compile."""
    folder.mkdir(parents=True, exist_ok=True)
    trial = folder / f"manifest.{os.urandom(8).hex()}".ljust(name_length, "0")
    try:
        trial.touch(exist_ok=False)
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ENOENT):
            raise OSError(
                f"{folder} leaves no room for a program's name in the path limit; use a shorter one"
            ) from None
        raise
    trial.unlink()
    if shutil.disk_usage(folder).free < size + SPARE_BYTES:
        raise OSError(f"No space left in {folder}")


def prune(request: Request, versions: Mapping[str, object]) -> None:
    """Apply the bounds, once something has been stored. Those by count apply to the models in `versions`."""
    superseded, live = sweep(request.cache_dir, versions)
    for entry in [entry for entry in superseded if owner_of(entry) in versions][:-KEEP_SUPERSEDED]:
        discard(entry)
    if request.max_bytes is None:
        for entry in [entry for entry in live if owner_of(entry) in versions][:-KEEP_SETUPS]:
            request.log(logging.WARNING, f"Over {KEEP_SETUPS} setups share this cache, so {entry.name} goes")
            discard(entry)
        return
    sizes = {entry: sum(size for size, _ in our_files(entry).values()) for entry in superseded + live}
    excess = sum(sizes.values()) - request.max_bytes
    for entry, size in sizes.items():
        if excess > 0 and discard(entry):
            excess -= size
    if excess > 0:
        request.log(logging.WARNING, f"The cache is {excess} bytes over max_bytes, since what is left is in use")
