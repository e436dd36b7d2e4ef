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

from mxr_cache.graph.model import NodeArg, Signature, external_data_names
from mxr_cache.store.key import Key
from mxr_cache.system.files import digest, fingerprint, list_files, matching

FORMAT = 3
READABLE_FORMATS = (2, FORMAT)  # a manifest of format 2 has further fields, which no longer mean anything
MANIFEST = "manifest.json"
PROGRAM_FILE = re.compile(r"[0-9a-f]+(-[0-9a-f]+){3,}\.mxr|optimized\.(onnx|data)|model_ctx(\.onnx|_\w+\.bin)")
COPIES = "model"  # the folder that holds a copy of the model


class Damaged(Exception):
    """An entry is not as it was stored."""


class Unreadable(Exception):
    """A manifest is another user's or a later release's, or the disk failed. Its entry may be sound, and so stays."""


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
    scalars: list[str] = field(default_factory=list)  # the outputs to which MIGraphX gives a dimension of 1
    cut_axes: dict[str, list[int]] = field(default_factory=dict)  # in a proof of padding: where each output is cut
    failure: str = ""  # why a compile has failed, or padding is refused
    stored_at: float = field(default_factory=time.time)
    files: dict[str, list[Any]] = field(default_factory=dict)  # name -> size, checksum

    def write(self, folder: Path) -> None:
        fields = vars(self) | {"key": vars(self.key)}
        content = {"format": FORMAT, "checksum": fingerprint(fields), **fields}
        (folder / MANIFEST).write_text(json.dumps(content), "ascii")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Raises Damaged or Unreadable."""
        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            if (version := stored.pop("format")) > FORMAT:
                raise Unreadable("a later release has stored it")
            if stored.pop("checksum") != fingerprint(stored) or version not in READABLE_FORMATS:
                raise ValueError("it fails its checksum")
            key, signature, route = stored.pop("key"), stored.pop("signature"), stored.pop("route")
            return cls(
                key=Key(**key),
                signature=signature and Signature(*([NodeArg(*arg) for arg in side] for side in signature)),
                route=route and Route(*route),
                **{name: value for name, value in stored.items() if name in cls.__annotations__},
            )
        except (FileNotFoundError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise Damaged(f"its manifest cannot be read: {error}") from error
        except OSError as error:
            raise Unreadable(str(error)) from error


@dataclass(frozen=True)
class Entry:
    folder: Path
    manifest: Manifest

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.manifest.files.values())

    def verify(self, names: Iterable[str], copy_to: Path | None = None) -> None:
        """Raises Damaged, or OSError if a file cannot be read or its copy written."""
        for name in names:
            size, checksum = self.manifest.files[name]
            file = self.folder / name
            if not file.is_file() or file.stat().st_size != size:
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
        names = [*filter(PROGRAM_FILE.fullmatch, list_files(folder)), *copied_files(folder)]
    except Unreadable:
        return 0
    return remove_files(folder, [*names, MANIFEST])


def copied_files(folder: Path) -> list[str]:
    """Of a model's copy that has no sound manifest. The entry's name holds the start of the model's checksum."""
    copies = matching(list_files(folder), f"{COPIES}/*")
    if (folder / MANIFEST).exists():
        return copies
    for model in (folder / name for name in copies):
        with suppress(OSError):
            if f"-{fingerprint([model.name, digest(model)])[:6]}" in folder.name:
                return [f"{COPIES}/{name}" for name in (*external_data_names(model), model.name)]
    return []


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
