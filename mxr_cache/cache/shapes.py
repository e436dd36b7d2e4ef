"""The programs of an entry with open dimensions: which shape has which, and whether they are intact."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mxr_cache.cache.entries import (
    ENTRY_LOCK,
    MANIFEST,
    PROGRAM_NAME,
    RECORD,
    RECORDED,
    Manifest,
    Record,
    last_use,
    mark_used,
    read_record,
    write_sealed,
)
from mxr_cache.cache.locks import compile_lock, in_use
from mxr_cache.cache.request import Request
from mxr_cache.cache.source import Source
from mxr_cache.cache.sweep import make_room, require_room
from mxr_cache.files import Checksums, Files, keep_as_private, list_files, matching
from mxr_cache.inputs import describe_shapes

MANY_SHAPES = 8
REFUSED = "the provider refused the stored program, as it does after an update of MIGraphX, and compiled again"


def shape_name(shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Records hold these names, so their form must not change."""
    return describe_shapes(dict(sorted(shapes.items())))


class Lease:
    """The programs that a shape may load, found intact. Its own are safe from the sweep until release()."""

    def __init__(self, entry: Path = Path(), names: Iterable[str] = ()) -> None:
        self.entry, self.names, self.pins = entry, list(names), ExitStack()
        self.found: dict[str, tuple[str, int]] = {}  # the digest and date of each, and of others that it may load
        self.size = 0
        for name in self.names:
            with suppress(FileNotFoundError):  # which its checksum will show
                self.pins.enter_context(in_use(entry / name))
                self.size += (entry / name).stat().st_size

    def release(self) -> None:
        self.pins.close()
        for name in self.names:
            mark_used(self.entry, name)


class Catalog(NamedTuple):
    """A record, with what follows from it."""

    record: Record
    unowned: list[str]  # the programs that no shape is known to have written

    @classmethod
    def of(cls, record: Record) -> "Catalog":
        owned = {name for names in record.shapes.values() for name in names or ()}
        return cls(record, sorted(record.programs.keys() - owned))


class ShapeStore:
    """A program's name tells nothing, so a shape's programs are the files that appear while it holds the lock."""

    def __init__(self, entry: Path, manifest: Manifest, request: Request, source: Source, writable: bool) -> None:
        self.entry, self.manifest, self.request, self.source, self.writable = entry, manifest, request, source, writable
        self.catalog = Catalog.of(read_record(entry))  # replaced whole, since threads read it with no lock
        self.checksums = Checksums()
        self.added = self.last_change = 0
        self.warned = False
        if not (entry / RECORDED).exists():  # of an earlier release
            if not (entry / RECORD).exists():
                self.save(self.repaired(self.catalog.record))  # before the lock's file would pass for a sign
            with suppress(OSError):
                (entry / RECORDED).touch()

    def lock(self) -> AbstractContextManager[object]:
        if not (self.entry / MANIFEST).exists():
            raise OSError(f"{self.entry} was deleted")
        return compile_lock(self.entry / ENTRY_LOCK, self.request) if self.writable else nullcontext()

    def save(self, record: Record) -> None:
        self.catalog = Catalog.of(copy.deepcopy(record))
        if self.writable:
            write_sealed(self.entry / RECORD, record)

    def current(self) -> Record:
        """Another process may have added to it. In a read-only entry, ours has more."""
        if self.writable or (self.entry / RECORD).exists():
            return read_record(self.entry)
        return copy.deepcopy(self.catalog.record)

    def on_disk(self) -> Files:
        """The files that have the provider's kind of name, less those that the manifest vouches for."""
        files = list_files(self.entry).items()
        return {name: fact for name, fact in files if PROGRAM_NAME.fullmatch(name) and name not in self.manifest.files}

    def repaired(self, record: Record) -> Record:
        """Check every program, since a new shape may load any. Take in those that were written without us."""
        record = copy.deepcopy(record)
        for name in sorted({*record.programs, *self.on_disk()}):
            found = self.checksums.of(self.entry / name)
            if found and name not in record.programs and not record.compiling:
                record.programs[name] = found
            elif found != record.programs.get(name, ""):
                self.request.log(logging.WARNING, f"{self.entry / name} is missing, damaged or half written")
                (self.entry / name).unlink(missing_ok=True)
                record.forget(name)
        record.compiling = False
        return record

    def lease(self, shape: str) -> Lease | None:
        """If the shape is stored, and all that it may load is intact."""
        lease = self.lease_by(self.catalog, shape)
        if not lease:
            self.catalog = Catalog.of(self.current())
            lease = self.lease_by(self.catalog, shape)
        return lease

    def lease_by(self, catalog: Catalog, shape: str, pin: bool = True) -> Lease | None:
        record = catalog.record
        if shape not in record.shapes:
            return None
        own = record.shapes[shape]
        lease = Lease(self.entry, own if own and pin else ())
        suspects = [*own, *catalog.unowned] if own else [*record.programs, *self.on_disk()]
        if self.vouch(lease, record, suspects):
            return lease
        lease.pins.close()
        return None

    def vouch(self, lease: Lease, record: Record, names: Iterable[str]) -> bool:
        """Note these programs in the lease, if they are intact, and so are those that every session loads."""
        expected = {name: record.programs.get(name, "") for name in names}
        expected |= {name: self.manifest.files[name] for name in matching(self.manifest.files, "*.mxr")}
        for name, checksum in expected.items():
            lease.found[name] = checksum, last_use(self.entry / name)
            if self.checksums.of(self.entry / name) != checksum:
                return False
        return True

    def confirm(self, lease: Lease) -> None:
        """After a load. Raises OSError if a program was damaged meanwhile; a rewrite by the provider is taken in."""
        for name, (checksum, date) in lease.found.items():
            found = self.checksums.of(self.entry / name)
            if found in (checksum, None):
                continue
            if last_use(self.entry / name) == date or name in self.manifest.files:
                raise OSError(f"{self.entry / name} changed while it was being loaded")
            self.request.log(logging.INFO, f"miss: {REFUSED}")
            with self.lock():
                record = self.current()
                alone = record.programs.get(name) == checksum  # or two may have written it at once
                record.programs[name] = found if alone and found else "written twice"  # which repaired() removes
                self.save(record)

    @contextmanager
    def repairing(self) -> Iterator[Record]:
        with self.lock():
            record = self.repaired(self.current())
            self.save(record)
            yield record

    @contextmanager
    def writing(self, record: Record, shape: str | None) -> Iterator[list[str]]:
        """Within repairing(), let the provider compile. The list gets what it wrote. A failure removes that again."""
        if self.writable:
            make_room(self.request.cache_dir, {}, self.source.size)
            require_room(self.entry, self.source.size)
        if shape is not None and shape not in record.shapes:
            unless = ", unless a stored program fits" if self.catalog.unowned else ""
            self.request.log(logging.INFO, f"miss: compiling for the inputs {shape}{unless}")
            self.warn_of_many(len(record.programs))
        before = self.on_disk()
        written: list[str] = []
        self.save(replace(record, compiling=True))
        try:
            yield written
        except BaseException:
            with suppress(OSError):
                for name, _ in self.on_disk().items() - before.items():
                    (self.entry / name).unlink()
                    record.forget(name)
                self.save(record)
            raise
        keep_as_private(self.entry, self.source.originals.values())
        written += sorted(name for name, _ in self.on_disk().items() - before.items())
        record.programs |= {name: self.checksums.of(self.entry / name) or "" for name in written}
        self.added += len(written)
        self.save(record)

    def take_in_strays(self) -> Lease | None:
        """Where the data decides a partition's shape, any run may have compiled. Checksum that at once."""
        change = last_use(self.entry)
        if change == self.last_change or not self.writable:
            return None
        record = self.current()
        if record.compiling:  # whoever is will take in all that is new
            return None
        strays = self.on_disk().keys() - record.programs.keys()
        self.last_change = change
        if not strays:
            return None
        self.request.log(logging.INFO, "miss: compiled for a shape that depends on the data")
        keep_as_private(self.entry, self.source.originals.values())
        with self.repairing():
            self.warn_of_many(len(record.programs))
            self.added += len(strays)
            return Lease(self.entry, strays)

    def warn_of_many(self, stored: int) -> None:
        if max(stored, self.added) >= MANY_SHAPES and not self.warned:
            self.warned = True
            advice = "Each input shape costs a compile and a file: pad the inputs to a few sizes"
            self.request.log(logging.WARNING, f"{max(stored, self.added)} programs are compiled already. {advice}")
