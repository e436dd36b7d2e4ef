"""A model's usage record: its runs on the GPU and on the CPU, for each set of shapes. Losing it costs only counts."""

import json
import os
import re
import shutil
import threading
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, NamedTuple

from mxr_cache.graph.feeds import ShapeKey, shape_key
from mxr_cache.store.entry import keep_as_private, last_use
from mxr_cache.system.errors import log, printable
from mxr_cache.system.files import is_link

FOLDER = ".mxr-usage"
FILE_NAME = re.compile(r"[0-9a-f]{16}\.(json|job|[0-9a-f]{8}\.new)")
MOST_SHAPES = 200  # in a record: half are the most used, and half the latest. The others count as the shapes ()
MOST_RECORDS = 500
LONGEST_REASON = 700
STEADY_RUNS, STEADY_SHARE = 100, 0.8  # shapes with so many runs, and such a share of all, are steady
BEGUN, STORED = "begun", "stored"  # the state of a model's last background compile, unless it is the text of an error
Runs = Counter[tuple[ShapeKey, str]]  # by the inputs' shapes, and why the CPU answered, or "" for the GPU


class Count(NamedTuple):
    gpu: int = 0
    cpu: int = 0
    reason: str = ""  # the last one for the CPU, until the GPU answers again

    def plus(self, other: "Count") -> "Count":
        reason = other.reason or ("" if other.gpu else self.reason)
        return Count(self.gpu + other.gpu, self.cpu + other.cpu, reason)


@dataclass
class Record:
    model: str  # its path
    checksum: str
    dimensions: dict[str, list[str]] = field(default_factory=dict)  # for each input, the name of each open axis
    counts: dict[ShapeKey, Count] = field(default_factory=dict)  # the latest comes last

    def add(self, runs: Runs) -> None:
        for (shapes, reason), number in list(runs.items()):
            count = Count(0, number, reason[:LONGEST_REASON]) if reason else Count(number)
            key = tuple(sorted(shapes))
            self.counts[key] = self.counts.pop(key, Count()).plus(count)
        earlier = [shapes for shapes in self.counts if shapes][: -MOST_SHAPES // 2]
        earlier.sort(key=lambda shapes: -sum(self.counts[shapes][:2]))
        for shapes in earlier[MOST_SHAPES // 2 :]:
            self.counts[()] = self.counts.get((), Count()).plus(self.counts.pop(shapes))


def all_files(cache_dir: Path) -> list[Path]:
    """The records, the states of their jobs, and drafts."""
    with suppress(OSError):
        if not is_link(cache_dir / FOLDER):
            return [file for file in (cache_dir / FOLDER).iterdir() if FILE_NAME.fullmatch(file.name)]
    return []


def record_files(cache_dir: Path) -> list[Path]:
    return [file for file in all_files(cache_dir) if file.suffix == ".json"]


def record_file(cache_dir: Path, version: str, checksum: str) -> Path:
    return cache_dir / FOLDER / f"{version}{checksum[-8:]}.json"


def read_job_state(record: Path) -> str:
    """A builder leaves it beside the record, since the application may have ended. Empty if there is none."""
    with suppress(OSError):
        return record.with_suffix(".job").read_text("utf-8", "replace")
    return ""


def write_job_state(record: Path, state: str, originals: list[Path]) -> None:
    with suppress(OSError):
        replace_file(record.with_suffix(".job"), state[:LONGEST_REASON], originals)


def replace_file(file: Path, text: str, originals: list[Path]) -> None:
    """All at once, and as private as the model's files."""
    draft = file.with_suffix(f".{os.urandom(4).hex()}.new")
    try:
        if not file.exists():
            make_room(file.parent)
        draft.touch()
        keep_as_private(draft, originals)
        draft.write_text(text, "utf-8", "replace")
        draft.replace(file)
    finally:
        with suppress(OSError):
            draft.unlink()


def make_room(folder: Path) -> None:
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        shutil.copymode(folder.parent, folder)  # whoever may store here must be able to count
    for file in sorted(all_files(folder.parent), key=last_use, reverse=True)[MOST_RECORDS - 1 :]:
        file.unlink(missing_ok=True)


def read_record(file: Path) -> Record | None:
    """None if it is damaged, or cannot be read."""
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
        stored = json.loads(file.read_bytes())
        counts = {
            shape_key({name: list(map(int, shape)) for name, shape in shapes.items()}): Count(
                int(gpu), int(cpu), str(why)
            )
            for shapes, gpu, cpu, why in stored["counts"]
        }
        dimensions = {name: list(map(str, axes)) for name, axes in stored["dimensions"].items()}
        return Record(str(stored["model"]), str(stored["checksum"]), dimensions, counts)
    return None


class Usage:
    """One process's counts for one model. run() only adds to `unsaved`."""

    alive: ClassVar["weakref.WeakValueDictionary[int, Usage]"] = weakref.WeakValueDictionary()
    of_this_start: ClassVar[dict[Path, Record]] = {}  # what this process has saved, by file
    saving = threading.RLock()

    def __init__(self, cache_dir: Path, version: str, blank: Record, originals: list[Path]) -> None:
        self.file = record_file(cache_dir, version, blank.checksum)
        self.blank, self.originals = blank, originals
        self.unsaved: Runs = Counter()
        self.steady_shapes: ShapeKey | None = None  # as of the last reading of the record
        self.may_warn = True
        Usage.alive[id(self)] = self
        Usage.of_this_start.setdefault(self.file, replace(blank, counts={}))

    def stored(self) -> Record:
        record = read_record(self.file)
        if not record and os.path.exists(self.file):
            self.report("it is damaged, or another user's")
        runs = Counter({shapes: count.gpu + count.cpu for shapes, count in record.counts.items()} if record else {})
        enough = max(STEADY_RUNS, STEADY_SHARE * runs.total())
        self.steady_shapes = next((shapes for shapes, number in runs.items() if number >= enough), None)
        return Record(self.blank.model, self.blank.checksum, self.blank.dimensions, record.counts if record else {})

    def save(self) -> None:
        with Usage.saving:
            if self.unsaved:
                runs, self.unsaved, record = self.unsaved, Counter(), self.stored()
                Usage.of_this_start[self.file].add(runs)
                record.add(runs)
                self.write(record)

    def write(self, record: Record) -> None:
        counts = [[dict(shapes), *count] for shapes, count in record.counts.items()]
        try:
            replace_file(self.file, json.dumps(vars(record) | {"counts": counts}), self.originals)
        except OSError as error:
            self.report(str(error))

    def report(self, why: str) -> None:
        if self.may_warn:
            self.may_warn = False
            log.info("%s", printable(f"Counts of runs are lost, since {self.file} cannot be used: {why}"))


def save_all() -> None:
    for reference in Usage.alive.valuerefs():
        if usage := reference():
            usage.save()


def forget_parents_runs() -> None:
    """A forked process would otherwise count its parent's runs a second time."""
    Usage.saving = threading.RLock()
    for usage in Usage.alive.values():
        usage.unsaved.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget_parents_runs)
