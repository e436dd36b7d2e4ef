"""The entries on disk. mxr_cache/README.md describes their files."""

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
from mxr_cache_example import rename

MANIFEST, RECORD, ENTRY_LOCK = "manifest", "manifest.shapes", "manifest.lock"
FACTS, CHECKED, RECORDED, USED = "manifest.facts", "manifest.checked", "manifest.recorded", "manifest.used"
ENTRY_NAME = re.compile(r"mxr-[0-9a-f]{8}-[0-9a-f]{16}-[0-9a-f]{8}")
PROGRAM_NAME = re.compile(r"[0-9a-f]+(-[0-9a-f]+){3,}\.mxr")
LONGEST_PROGRAM_NAME = 112
BOOKKEEPING = re.compile(r"manifest(\.shapes|\.facts|\.checked|\.recorded)?(\.new|\.lock|\.[0-9a-f]{16,})?")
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

    def forget(self, program: str) -> None:
        self.programs.pop(program, None)
        self.shapes = {shape: names for shape, names in self.shapes.items() if names and program not in names}


@dataclass(frozen=True)
class Facts:
    """What the key holds only as a fingerprint, and the way to the GPU, so that a hit need not search."""

    processor: str
    gpu: str | None
    wish: int  # the device that was asked for
    index: int  # and the one that served
    adapter: int
    hip_device: int
    visible: int | None


def read_sealed(path: Path, form: Callable[..., T]) -> T | None:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        checksum, fields = json.loads(path.read_bytes())
        if checksum == fingerprint(fields):
            return form(**fields)
    return None


def read_manifest(entry: Path) -> Manifest | None:
    return read_sealed(entry / MANIFEST, Manifest)


def read_facts(entry: Path) -> Facts | None:
    """Entries of releases 1.0 and 1.1 have none."""
    return read_sealed(entry / FACTS, Facts)


def read_record(entry: Path) -> Record:
    """A record that is damaged or lost vouches for no program. Release 1.0 kept none, and left none of these signs."""
    if record := read_sealed(entry / RECORD, Record):
        return record
    return Record(compiling=any((entry / sign).exists() for sign in (RECORD, RECORDED, FACTS, ENTRY_LOCK)))


def mark_used(entry: Path, program: str) -> None:
    """By the date of an empty folder: a program's own date must stay, since it is the proof of a load."""
    with suppress(OSError):
        if (entry / program).exists():
            (entry / USED).mkdir(exist_ok=True)
            (entry / USED / program).mkdir(exist_ok=True)
            os.utime(entry / USED / program, ns=(time.time_ns(),) * 2)


def last_use(*paths: Path) -> int:
    dates, tomorrow = [0], time.time_ns() + 86400 * 10**9
    for path in paths:
        with suppress(OSError):  # another process may be removing it
            dates.append(path.stat().st_mtime_ns)
    return max(date for date in dates if date < tomorrow)  # a wrong clock must not keep it for ever


def sealed(content: Manifest | Record | Facts) -> str:
    return json.dumps([fingerprint(asdict(content)), asdict(content)])


def write_sealed(path: Path, content: Manifest | Record | Facts) -> None:
    new = path.with_name(f"{path.name}.new")
    new.write_text(sealed(content), "ascii")
    rename(new, path)


def entries(cache_dir: Path, prefix: str = "mxr") -> list[Path]:
    """Our entries whose names begin so, the most recently used first."""
    named = [entry for entry in cache_dir.glob(f"{prefix}-*") if ENTRY_NAME.fullmatch(entry.name)]
    return sorted((entry for entry in named if not os.path.islink(entry)), key=last_use, reverse=True)


def new_entry(cache_dir: Path, owner: str, key: Key) -> Path:
    return cache_dir / f"{owner}-{fingerprint(key)[:16]}-{os.urandom(4).hex()}"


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
