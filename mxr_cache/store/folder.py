"""A cache folder: find an entry, and publish one."""

import errno
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mxr_cache.store.entry import (
    MANIFEST,
    Damaged,
    Entry,
    Manifest,
    Unreadable,
    keep_as_private,
    last_use,
    remove_entry,
)
from mxr_cache.store.key import PROGRAM, Key
from mxr_cache.system.files import digest, fingerprint, is_link, list_files, rename
from mxr_cache.system.temporary import Lock, TemporaryFolder, is_held, sweep

WORK = ".mxr-work"  # holds the locks, and the folders in which entries are built
# The random ending has 6 digits. Release 2.0 knows only its own, of 4, and would take our entries for damaged ones.
ENTRY_NAME = re.compile(r"mxr-([0-9a-f]{4})-([0-9a-f]{8})-([0-9a-f]{6})([0-9a-f]{4})-([0-9a-f]+)-[0-9a-f]{4,6}")
BUILDERS_TURN = "builders"  # the lock that a builder holds while it compiles
LOCK_TAG = re.compile(rf"[0-9a-f]{{8}}-[0-9a-f]{{10}}|[0-9a-f]{{32}}|{BUILDERS_TURN}")
LONGEST_NAME = 122  # of a program, plus what an entry's name is longer than that of the folder in which it is built
SPARE_BYTES = 2**16  # of disk space, for a manifest
NEAREST_CANDIDATES = 64


class EntryName(NamedTuple):
    """An entry's name is an index of short checksums, so that one listing serves for a lookup and for eviction.

    Only the manifest says for certain what the entry is for.
    """

    folder: str
    path: str  # of the model
    version: str  # the model, then its external data
    setup: str
    shapes: str
    size: int

    @property
    def key(self) -> str:
        return f"{self.version}-{self.setup}{self.shapes}"


def path_tag(model_path: str) -> str:
    return fingerprint(os.path.normcase(model_path))[:4]


def version_tag(model: str, data: dict[str, str]) -> str:
    return model[:6] + fingerprint(data)[:2]


def key_tag(key: Key) -> str:
    return f"{version_tag(key.model, key.data)}-{fingerprint(key.setup)[:6]}{fingerprint([key.shapes, key.kind])[:4]}"


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rejected: dict[Path, str] = {}  # entries that this process found bad, and why
        self.refused: set[Path] = set()  # those that MIGraphX would not take. A builder must replace them too
        self.refresh()

    def refresh(self) -> None:
        try:
            self.listing = os.listdir(self.folder)
        except OSError:
            self.listing = []

    def names(self, part: str = "") -> list[EntryName]:
        """Of the entries whose names hold this part."""
        found = filter(None, map(ENTRY_NAME.fullmatch, [name for name in self.listing if part in name]))
        return [EntryName(m[0], m[1], m[2], m[3], m[4], 1000 * int(m[5], 16)) for m in found]

    def entries(self, names: Iterable[EntryName]) -> Iterator[Entry]:
        """Those whose manifests are sound. A manifest is believed only under its own key."""
        for name in names:
            folder = self.folder / name.folder
            if folder in self.rejected or folder in self.refused or is_link(folder) or not os.path.isdir(folder):
                continue
            try:
                manifest = Manifest.read(folder)
                if key_tag(manifest.key) != name.key:
                    raise Damaged("its manifest is another entry's")
            except Damaged as error:
                self.reject(folder, f"it is damaged: {error}")
            except Unreadable:
                continue
            else:
                yield Entry(folder, manifest)

    def of_model(self, model: str) -> Iterator[Entry]:
        return (entry for entry in self.entries(self.names(f"-{model[:6]}")) if entry.manifest.key.model == model)

    def find(self, key: Key) -> Iterator[Entry]:
        return (entry for entry in self.entries(self.names(key_tag(key))) if entry.manifest.key == key)

    def reject(self, folder: Path, why: str, remove: bool = True) -> None:
        self.rejected[folder] = why
        if remove:
            remove_entry(folder)

    def refuse(self, folder: Path) -> None:
        """A passing fault at loading looks just like a stale program, so the entry stays until it has a successor."""
        self.refused.add(folder)
        self.reject(folder, "MIGraphX refused its program, as it does after an update", remove=False)

    def remove_replaced(self, key: Key) -> None:
        """Once another entry of this key has loaded."""
        for folder in {*self.rejected, *self.refused}:
            if key_tag(key) in folder.name:
                remove_entry(folder)

    def explain_miss(self, key: Key, model_path: str) -> str:
        """By what differs from the nearest entry of this path or this model."""
        for folder, why in list(self.rejected.items()):
            if key_tag(key) in folder.name:
                return f"{folder.name} cannot be used, since {why}"
        for name in self.names(key_tag(key) if key.shapes else key_tag(key)[:-4]):  # with no shapes, any would do
            if why_not := why_unreadable(self.folder / name.folder):
                return f"{name.folder} is unreadable: {why_not}"
        related = {*self.names(f"mxr-{path_tag(model_path)}-"), *self.names(f"-{key.model[:6]}")}
        recent = sorted(related, key=lambda name: -last_use(self.folder / name.folder))[:NEAREST_CANDIDATES]
        others = [entry.manifest for entry in self.entries(recent) if entry.manifest.key.kind == PROGRAM]
        others = [other for other in others if other.key.model == key.model or other.model_path == model_path != ""]
        if not others:
            return "no entry for this model yet"
        changed = min((list(key.differences(other.key)) for other in others), key=len)
        return f"changed: {', '.join(changed) or 'nothing, but its entry has gone'}"

    def work_folder(self) -> Path:
        """Raises OSError if the cache cannot be written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (self.folder / WORK).mkdir()
            with suppress(OSError):
                shutil.copymode(self.folder, self.folder / WORK)  # whoever may store here must be able to build
        return self.folder / WORK

    def can_take(self, size: int) -> bool:
        with suppress(OSError), self.temporary() as folder:
            require_room(folder, size)
            return True
        return False

    def lock(self, tag: str) -> Lock:
        """Held while the entry with this key_tag() is built and first loaded."""
        return Lock(self.work_folder() / f"{tag}.lock")

    def held_locks(self) -> list[str]:
        """The tags of the entries that are being built. It removes the locks that a kill has left."""
        with suppress(OSError):
            if not is_link(self.folder / WORK):
                locks = [path for path in (self.folder / WORK).glob("*.lock") if LOCK_TAG.fullmatch(path.stem)]
                return [path.stem for path in locks if is_held(path)]
        return []

    def sweep(self) -> None:
        """Remove what killed processes have left, here and in the system's temporary folder."""
        sweep()
        if not is_link(self.folder / WORK):
            sweep(self.folder / WORK)
        self.held_locks()

    def may_remove(self, name: EntryName) -> bool:
        """Not a link, nor an entry whose builder still holds the lock, as it does until it has loaded the entry."""
        return not (is_held(self.folder / WORK / f"{name.key}.lock") or is_link(self.folder / name.folder))

    def temporary(self) -> TemporaryFolder:
        """On Windows, 0o700 would make an entry its builder's alone, also after the rename. It must inherit instead."""
        return TemporaryFolder(self.work_folder(), 0o777 if sys.platform == "win32" else 0o700)

    def publish(self, folder: Path, manifest: Manifest, originals: Iterable[Path]) -> Entry:
        """Make an entry of a folder that lies in a temporary() one, by one rename."""
        files = {name: [size, digest(folder / name)] for name, (size, _) in list_files(folder).items()}
        manifest = replace(manifest, files=files)
        manifest.write(folder)
        keep_as_private(folder, originals)
        kilobytes = math.ceil((Entry(folder, manifest).size + (folder / MANIFEST).stat().st_size) / 1000)
        name = f"mxr-{path_tag(manifest.model_path)}-{key_tag(manifest.key)}-{kilobytes:x}-{os.urandom(3).hex()}"
        entry = Entry(rename(folder, self.folder / name), manifest)
        entry.mark_used()
        self.refresh()
        return entry


def is_unreadable(folder: Path) -> bool:
    return why_unreadable(folder) is not None


def why_unreadable(folder: Path) -> str | None:
    try:
        Manifest.read(folder)
    except (Damaged, Unreadable) as error:
        return str(error) if isinstance(error, Unreadable) else None
    return None


def has_room(folder: Path, size: int) -> bool:
    return shutil.disk_usage(folder).free >= size + SPARE_BYTES


def require_room(folder: Path, size: int) -> None:
    """Raise OSError now, rather than after a compile."""
    trial = folder / ("x" * LONGEST_NAME)
    try:
        trial.touch()
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ENOENT) and folder.is_dir():
            raise OSError(
                f"{folder} leaves no room for a program's name in the path limit; use a shorter one"
            ) from None
        raise
    trial.unlink()
    if not has_room(folder, size):
        raise OSError(f"No space left in {folder}")
