"""The programs of an entry with open dimensions."""

import contextlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mxr_cache.cache.entries import (
    ENTRY_LOCK,
    MANIFEST,
    PROGRAM_NAME,
    RECORD,
    Manifest,
    Record,
    read_sealed,
    write_sealed,
)
from mxr_cache.cache.locks import compile_lock
from mxr_cache.cache.request import Request
from mxr_cache.cache.sweep import make_room, prune, require_room
from mxr_cache.errors import NotCached
from mxr_cache.files import T, digest, stamp

MANY_SHAPES = 8
REFUSED = "the provider refused the stored program, as it does after an update of MIGraphX, and compiled again"
Shapes = dict[str, tuple[int, ...]]  # of one run's inputs


class Hashed(NamedTuple):
    stamp: tuple[int, ...]  # of the file, when its digest was taken
    digest: str


class ShapeStore:
    """The programs that the provider loads and writes during run(), in an entry with open dimensions.

    Their names tell nothing, so a shape's programs are the files that appear while it runs under the entry's lock.
    """

    def __init__(self, entry: Path, manifest: Manifest, request: Request, size: int, writable: bool) -> None:
        self.entry, self.manifest, self.request, self.size, self.writable = entry, manifest, request, size, writable
        self.record = self.read_record()
        self.hashed: dict[str, Hashed] = {}  # by program
        self.whole_graph = False  # with nodes on the CPU, the data can decide which program a run loads
        self.warned, self.last_change = False, 0
        if not (entry / RECORD).exists():  # release 1.0 kept no record
            with self.lock():
                self.repair()
                self.save()

    def lock(self) -> contextlib.AbstractContextManager[object]:
        if not self.writable:
            return contextlib.nullcontext()
        self.entry.mkdir(parents=True, exist_ok=True)  # someone may have cleared the cache
        return compile_lock(self.entry / ENTRY_LOCK, self.request)

    def read_record(self) -> Record:
        """A damaged record vouches for no program."""
        return read_sealed(self.entry / RECORD, Record) or Record(compiling=(self.entry / RECORD).exists())

    def save(self) -> None:
        if self.writable:
            write_sealed(self.entry / RECORD, self.record)

    def added_files(self) -> list[str]:
        return [file.name for file in self.entry.glob("*.mxr") if file.name not in self.manifest.files]

    def all_programs(self) -> set[str]:
        """Those in the record, and those on disk that have the provider's kind of name."""
        return {*self.record.programs, *filter(PROGRAM_NAME.fullmatch, self.added_files())}

    def stamps(self) -> dict[str, tuple[int, ...]]:
        return {name: stamp(self.entry / name) for name in self.added_files()}

    def digest(self, name: str) -> str | None:
        now = stamp(self.entry / name)
        if not now:
            return None
        if name not in self.hashed or self.hashed[name].stamp != now:
            self.hashed[name] = Hashed(now, digest(self.entry / name))
        return self.hashed[name].digest

    def checked_programs(self, shape: str) -> list[str] | None:
        """The programs that this shape may load, if it is stored and they are all intact."""
        if shape not in self.record.shapes:
            return None
        names = self.record.shapes[shape] or sorted(self.all_programs())
        return names if all(self.digest(name) == self.record.programs.get(name, "") for name in names) else None

    def repair(self) -> None:
        """Check every program, since a new shape may load any. Take in those that release 1.0 wrote."""
        self.record = record = self.read_record()
        for name in sorted(self.all_programs()):
            found = self.digest(name)
            if found and name not in record.programs and not record.compiling:
                record.programs[name] = found
            elif found != record.programs.get(name, ""):
                self.request.log(logging.WARNING, f"{self.entry / name} is missing, damaged or half written")
                (self.entry / name).unlink(missing_ok=True)
                record.programs.pop(name, None)
                record.shapes = {shape: names for shape, names in record.shapes.items() if names and name not in names}
        record.compiling = False

    def run(self, shapes: Shapes | None, call: Callable[[], T]) -> T:
        """Make a call on input shapes other than the last ones. Raises OSError where the cache cannot serve it."""
        shape = "" if shapes is None else ", ".join(f"{name} {list(shapes[name])}" for name in sorted(shapes))
        names = self.checked_programs(shape)
        if names is None:
            self.record = self.read_record()  # another process may have stored it
            names = self.checked_programs(shape)
        if names is None:
            return self.run_new(shape, call)
        result = call()
        for name in names:
            if stamp(self.entry / name) != self.hashed[name].stamp:
                self.accept_recompile(name)
        return result

    def run_new(self, shape: str, call: Callable[[], T]) -> T:
        if self.request.only_if_cached:
            raise NotCached(f"{self.request.model} has no intact program for the inputs {shape}.")
        with self.lock():
            self.repair()
            is_new = shape not in self.record.shapes  # whoever held the lock may have stored it
            if is_new and shape:
                self.announce(shape)
            sweeps = self.writable and (self.entry / MANIFEST).exists()  # a cleared entry would sweep itself away
            if is_new and sweeps:
                make_room(self.request.cache_dir, {}, self.size)
                require_room(self.entry, self.size)
            before, self.record.compiling = self.stamps(), True
            self.save()
            try:
                result = call()
            finally:
                written = [name for name, now in self.stamps().items() if now != before.get(name)]
                self.record.programs |= {name: self.digest(name) or "" for name in written}
                self.record.compiling = False
                self.save()
            if is_new and shape and self.writable:
                self.record.shapes[shape] = written if written and self.whole_graph else None
                self.save()
        if written and sweeps:
            prune(self.request, {})
        return result

    def take_in_strays(self) -> None:
        """Where the data decides a partition's shape, any run may have compiled. Checksum that at once."""
        with suppress(OSError):
            changed, self.last_change = self.last_change, os.stat(self.entry).st_mtime_ns
            if changed == self.last_change or not self.writable:
                return
            record = self.read_record()
            strays = set(filter(PROGRAM_NAME.fullmatch, self.added_files())) - record.programs.keys()
            if strays and not record.compiling:
                self.request.log(logging.INFO, "miss: compiled for a shape that depends on the data")
                with self.lock():
                    self.repair()
                    self.save()

    def announce(self, shape: str) -> None:
        own = {name for names in self.record.shapes.values() for name in names or ()}
        unless = ", unless a stored program fits" if self.record.programs.keys() - own else ""
        self.request.log(logging.INFO, f"miss: compiling for the inputs {shape}{unless}")
        if len(self.record.programs) >= MANY_SHAPES and not self.warned:
            self.warned = True
            advice = "Each input shape costs a compile and a file: pad the inputs to a few sizes"
            self.request.log(logging.WARNING, f"{len(self.record.programs)} programs are stored already. {advice}")

    def accept_recompile(self, name: str) -> None:
        self.request.log(logging.INFO, f"miss: {REFUSED}")
        with self.lock():
            self.record = self.read_record()
            alone = self.record.programs.get(name) == self.hashed[name].digest  # or two may have written it at once
            trusted = self.digest(name) if alone else None
            self.record.programs[name] = trusted or "written twice"  # no digest equals that, so repair() removes it
            self.save()
