"""An entry: a folder that never changes, with a manifest that says what it is for and what it holds."""

import json
import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mxr_cache.cache.key import Key
from mxr_cache.files import digest, fingerprint, list_files, matching
from mxr_cache.model import NodeArg, Signature

FORMAT = 2
MANIFEST = "manifest.json"
PROGRAM_FILE = re.compile(r"[0-9a-f]+(-[0-9a-f]+){3,}\.mxr|optimized\.(onnx|data)|model_ctx(\.onnx|_\w+\.bin)")
COPIES = "model"  # the folder that holds a copy of the model
CutAxes = dict[str, dict[str, list[int]]]  # for each padded dimension: the axes of each output that have it


class Damaged(Exception):
    """An entry is not as it was stored."""


class Route(NamedTuple):
    """The way to the GPU that worked, so that a later start need not search."""

    wanted: int  # the device that was tried first
    library: str
    number: int  # the device that served
    adapter: int
    position: int
    hip_device: int
    visible: int | None
    default_device: int | None = None  # the GPU that came first on this machine; older entries do not say


class OutputFixes(NamedTuple):
    """What the build has learnt must be done to a run's outputs."""

    cut_axes: CutAxes  # only for the dimensions along which padding was shown to be harmless
    scalars: list[str]  # MIGraphX gives these the shape [1]


NO_FIXES = OutputFixes({}, [])


class Seed(NamedTuple):
    """A file of another entry, for a build. The provider loads it in place of compiling, if it is the one it needs."""

    path: Path
    checksum: str | None


@dataclass(frozen=True)
class Manifest:
    key: Key
    model_path: str  # empty for a model that came as bytes
    signature: Signature | None = None  # as the model declares it
    route: Route | None = None
    data_shaped: bool = False  # the inputs' values can make the provider compile for other sizes
    fixes: OutputFixes = NO_FIXES
    failure: str = ""  # only in the note of a compile that has failed
    pad: dict[str, list[int]] = field(default_factory=dict)  # which that compile was asked for
    stored_at: float = field(default_factory=time.time)
    files: dict[str, list[Any]] = field(default_factory=dict)  # name -> size, checksum

    def write(self, folder: Path) -> None:
        fields = vars(self) | {"key": vars(self.key)}
        content = {"format": FORMAT, "checksum": fingerprint(fields), **fields}
        (folder / MANIFEST).write_text(json.dumps(content), "ascii")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Raises Damaged, or PermissionError for another user's entry."""
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if (fields.pop("format"), fields.pop("checksum")) != (FORMAT, fingerprint(fields)):
                raise ValueError("it fails its checksum")
            signature, route = fields.pop("signature"), fields.pop("route")
            return cls(
                key=Key(**fields.pop("key")),
                signature=signature and Signature(*([NodeArg(*arg) for arg in side] for side in signature)),
                fixes=OutputFixes(*fields.pop("fixes")),
                route=route and Route(*route),
                **fields,
            )
        except PermissionError:
            raise
        except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise Damaged(f"its manifest cannot be read: {error}") from error


@dataclass(frozen=True)
class Entry:
    folder: Path
    manifest: Manifest

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.manifest.files.values())

    def verify(self, names: Iterable[str], copy_to: Path | None = None) -> None:
        """Raises Damaged, or OSError if the copies cannot be written."""
        for name in names:
            size, checksum = self.manifest.files[name]
            file = self.folder / name
            if not os.path.isfile(file) or file.stat().st_size != size:
                raise Damaged(f"{name} is missing or has another size")
            if digest(file, copy_to and copy_to / name) != checksum:
                raise Damaged(f"{name} fails its checksum")

    def mark_used(self) -> None:
        with suppress(OSError):
            os.utime(self.folder, ns=(time.time_ns(),) * 2)


def last_use(folder: Path) -> float:
    with suppress(OSError):
        if (date := folder.stat().st_mtime) < time.time() + 86400:  # a wrong clock must not keep it for ever
            return date
    return 0


def remove_entry(folder: Path) -> int:
    """Remove our files from it, the manifest last. Returns the bytes that were freed."""
    try:
        names = list(Manifest.read(folder).files)
    except Damaged:
        files = list_files(folder)  # with the manifest gone, we have been here before, and what is left is the user's
        copies = matching(files, f"{COPIES}/*") if MANIFEST in files else []
        names = [*filter(PROGRAM_FILE.fullmatch, files), *copies]
    except PermissionError:
        return 0
    return remove_files(folder, [*names, MANIFEST])


def remove_files(folder: Path, names: Iterable[str]) -> int:
    """And the folders that are then empty. It follows no link, and stops at a file that Windows says is in use."""
    inside = os.path.realpath(folder)
    names = [name for name in names if Path(os.path.realpath((folder / name).parent)).is_relative_to(inside)]
    freed = 0
    with suppress(OSError):
        for file in (folder / name for name in names):
            with suppress(FileNotFoundError):
                size = file.lstat().st_size
                file.unlink()
                freed += size
    for parent in sorted({parent for name in names for parent in Path(name).parents}, reverse=True):
        with suppress(OSError):  # it holds something of the user's
            (folder / parent).rmdir()
    return freed


def keep_as_private(folder: Path, originals: Iterable[Path]) -> None:
    """Let nobody read an entry who may not read the originals, or enter their folders. Windows has no such modes."""
    if os.name == "nt":
        return
    with suppress(OSError):  # another user's entry is theirs to protect
        entry, files = folder.stat(), [Path(os.path.realpath(path)) for path in originals]
        needed = [(file, stat.S_IROTH) for file in files]
        needed += [(parent, stat.S_IXOTH) for parent in {parent for file in files for parent in file.parents}]
        allowed = 0o7777 if files else 0o7700
        for path, by_others in needed:
            status = path.stat()
            if not status.st_mode & by_others:
                by_group = status.st_mode & by_others << 3 and status.st_gid == entry.st_gid
                allowed &= 0o7770 if by_group else 0o7700
        if stat.S_IMODE(entry.st_mode) & ~allowed:
            for path in (folder, *folder.rglob("*")):
                if not path.is_symlink():
                    path.chmod(stat.S_IMODE(path.stat().st_mode) & allowed)
