"""Removing what is dead, superseded or over a bound."""

import errno
import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mxr_cache.cache.entries import (
    ENTRY_LOCK,
    MANIFEST,
    RECORD,
    USED,
    Record,
    entries,
    last_use,
    our_files,
    owner_of,
    read_manifest,
    read_record,
    read_sealed,
    write_sealed,
)
from mxr_cache.cache.locks import locked, remove_unless_in_use
from mxr_cache.cache.request import Request
from mxr_cache.files import matching, remove_empty_folders

KEEP_SETUPS, KEEP_SUPERSEDED = 64, 2  # entries per model path: of the model as it is now, and of earlier versions
SPARE_BYTES = 2**16  # of disk space, for the manifest and the record


def discard(entry: Path) -> bool:
    """Remove our files from an entry, unless a session is using it. Returns whether they went."""
    copies = read_record(entry).copies  # a kill may have left their folders empty
    names = sorted(our_files(entry), key=lambda name: name == RECORD)  # the record names the rest, so it goes last
    try:
        remove_unless_in_use(entry / MANIFEST)
        for name in names:
            (entry / name).unlink(missing_ok=True)
    except OSError:
        return False
    marks = [f"{USED}/{mark.name}/any" for mark in (entry / USED).glob("*.mxr")] + [f"{USED}/any"]
    remove_empty_folders(entry.parent, [f"{entry.name}/{name}" for name in names + copies + marks])
    return True


def evict(entry: Path, program: str) -> bool:
    """Remove one shape's program, unless a session has it loaded or the entry is compiling. Returns whether it went."""
    with suppress(OSError):
        dates = entry.stat()
        with locked(entry / ENTRY_LOCK, None) as held:
            if not held:
                return False
            remove_unless_in_use(entry / program)
            if record := read_sealed(entry / RECORD, Record):
                record.forget(program)
                write_sealed(entry / RECORD, record)
        remove_empty_folders(entry, [f"{USED}/{program}/any"])
        os.utime(entry, ns=(dates.st_atime_ns, dates.st_mtime_ns))  # this was no use of it
    return not (entry / program).exists()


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
    trial = folder / f"manifest.{os.urandom(8).hex()}".ljust(name_length, "0")
    try:
        trial.touch(exist_ok=False)
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ENOENT) and folder.is_dir():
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
    if (excess := shrink(superseded, live, request.max_bytes)) > 0:
        request.log(logging.WARNING, f"The cache is {excess} bytes over max_bytes, since what is left is in use")


class Candidate(NamedTuple):
    """Something that can go. Superseded entries sort first, then the least recently used."""

    live: bool
    used: int
    whole: bool  # an entry comes after its own programs
    entry: Path
    program: str = ""


def shrink(superseded: list[Path], live: list[Path], max_bytes: int) -> int:
    """Returns by how many bytes the entries are still too large."""
    sizes = {entry: {name: size for name, (size, _) in our_files(entry).items()} for entry in superseded + live}
    excess = sum(sum(files.values()) for files in sizes.values()) - max_bytes
    candidates = []
    for entry in sizes if excess > 0 else ():
        manifest, is_live = read_manifest(entry), entry in live
        added = sizes[entry].keys() - manifest.files.keys() if manifest and manifest.open else ()
        used = {name: last_use(entry / name, entry / USED / name) for name in matching(added, "*.mxr")}
        candidates += [Candidate(is_live, date, False, entry, name) for name, date in used.items()]
        candidates.append(Candidate(is_live, max([last_use(entry), *used.values()]), True, entry))
    for candidate in sorted(candidates):
        if excess > 0 and candidate.whole and discard(candidate.entry):
            excess -= sum(sizes[candidate.entry].values())
        elif excess > 0 and not candidate.whole and evict(candidate.entry, candidate.program):
            excess -= sizes[candidate.entry].pop(candidate.program)
    return excess
