"""The entries on disk."""

import json
import os
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mxr_cache.cache.keys import Key
from mxr_cache.files import Files, T, digest, fingerprint, list_files

MANIFEST, RECORD, ENTRY_LOCK = "manifest", "manifest.shapes", "manifest.lock"
ENTRY_NAME = re.compile(r"mxr-[0-9a-f]{8}-[0-9a-f]{16}-[0-9a-f]{8}")
PROGRAM_NAME = re.compile(r"[0-9a-f]+(-[0-9a-f]+){3,}\.mxr")
LONGEST_PROGRAM_NAME = 112
BOOKKEEPING = re.compile(r"manifest(\.shapes)?(\.new|\.lock|\.[0-9a-f]{16,})?")
UNFINISHED = re.compile(r"optimized\.(onnx|data)|model_ctx(\.onnx|_\w+\.bin)")  # what a killed compile can leave


@dataclass(frozen=True)
class Manifest:
    key: Key
    data: dict[str, str]  # the model's external-data files -> digest
    files: dict[str, str]  # the entry's files -> digest
    open: bool  # the provider adds a program for each new input shape

    @property
    def version(self) -> object:
        return self.key.get("model"), self.data


@dataclass
class Record:
    programs: dict[str, str] = field(default_factory=dict)  # those that the manifest does not list -> digest
    shapes: dict[str, list[str] | None] = field(default_factory=dict)  # -> its programs; None if any might be
    compiling: bool = False  # still set after a kill, when an unlisted program may be half written
    copies: list[str] = field(default_factory=list)  # of the model's own files


def read_sealed(path: Path, form: Callable[..., T]) -> T | None:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        checksum, fields = json.loads(path.read_bytes())
        if checksum == fingerprint(fields):
            return form(**fields)
    return None


def read_manifest(entry: Path) -> Manifest | None:
    return read_sealed(entry / MANIFEST, Manifest)


def sealed(content: Manifest | Record) -> str:
    return json.dumps([fingerprint(asdict(content)), asdict(content)])


def write_sealed(path: Path, content: Manifest | Record) -> None:
    new = path.with_name(f"{path.name}.new")
    new.write_text(sealed(content), "ascii")
    for pause in (0.01, 0.1, 1):
        with suppress(PermissionError):  # Windows refuses while another process reads the old one
            return os.replace(new, path)
        time.sleep(pause)
    os.replace(new, path)


def entries(cache_dir: Path, prefix: str = "mxr") -> list[Path]:
    """Our entries whose names begin so, the most recently used first."""
    used, tomorrow = {}, time.time_ns() + 86400 * 10**9
    for entry in cache_dir.glob(f"{prefix}-*"):
        with suppress(OSError):  # another process may be removing it
            if ENTRY_NAME.fullmatch(entry.name) and not entry.is_symlink():
                date = entry.stat().st_mtime_ns
                used[entry] = date if date < tomorrow else 0  # a wrong clock must not keep it for ever
    return sorted(used, key=used.__getitem__, reverse=True)


def owner_of(entry: Path) -> str:
    """The part of an entry's name that stands for the model's path."""
    return entry.name[:12]


def our_files(entry: Path) -> Files:
    """The files that we recorded or that have the provider's own names. Anything else is the user's."""
    manifest, record = read_manifest(entry), read_sealed(entry / RECORD, Record) or Record()
    recorded = {*(manifest.files if manifest else ()), *record.programs, *record.copies}
    forms = [BOOKKEEPING, PROGRAM_NAME] if manifest else [BOOKKEEPING, PROGRAM_NAME, UNFINISHED]
    files = list_files(entry)
    return {name: files[name] for name in files if name in recorded or any(form.fullmatch(name) for form in forms)}


def verify(entry: Path, manifest: Manifest, names: Iterable[str]) -> None:
    if not (entry / MANIFEST).exists():
        raise ValueError("it has just been pruned")
    for name in names:
        if digest(entry / name) != manifest.files.get(name):
            raise ValueError(f"{name} fails its checksum")
