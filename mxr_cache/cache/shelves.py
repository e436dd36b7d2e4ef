"""Where a session with open dimensions gets each shape's program: from an entry, or from no cache at all."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.cache.compiler import Compiled, CompileJob, compile_safely, uninterrupted
from mxr_cache.cache.entries import CHECKED, FACTS, MANIFEST, Manifest, Record, new_entry, read_facts, write_sealed
from mxr_cache.cache.request import Request
from mxr_cache.cache.samples import Inputs
from mxr_cache.cache.shapes import Lease, ShapeStore, shape_name
from mxr_cache.cache.source import Source
from mxr_cache.cache.sweep import prune
from mxr_cache.cache.vetting import is_beyond_numpy, vet
from mxr_cache.children import NoChild
from mxr_cache.errors import NotCached, WrongAnswers
from mxr_cache.files import Watch, fingerprint, keep_as_private, matching
from mxr_cache.model import read_model
from mxr_cache.providers import Setup
from mxr_cache.sessions import needs_check, open_in

EVERY_SHAPE = "*"


class Loader(NamedTuple):
    session: Session
    weights: Watch  # the external data, which it reads again if it compiles


@dataclass(eq=False)
class NoShelf:
    """The last resort: each shape is compiled in this process, by the run itself."""

    request: Request
    setup: Setup
    source: Source
    checked: bool = False  # a comparison with the CPU has been decisive

    def can_open(self) -> bool:
        return self.source.is_in(self.source.originals)

    def open(self) -> Loader:
        with self.source.held(None) as (model, weights):
            return Loader(open_in(None, None, self.setup, model, self.request.dims), weights)

    def check(self, session: Session, inputs: Inputs | None) -> None:
        if not self.checked and needs_check(session, self.setup.traits):
            with self.source.held(None) as (path, _):
                vetted = vet(session, read_model(path, self.setup.data_folder), self.setup, self.request.dims, inputs)
            if vetted.doubt:
                self.request.log(logging.WARNING, f"Not fully checked: {vetted.doubt}")
            self.checked = vetted.decisive


@dataclass(eq=False)
class Shelf:
    """An entry. A child compiles into it, and this process loads from it."""

    store: ShapeStore
    setup: Setup
    checked: set[str] = field(default_factory=set)  # the fingerprints of the shapes that need no more comparison
    refused: dict[str, str] = field(default_factory=dict)  # shapes whose programs answered wrongly, and how
    feedable: bool = True  # numpy can hold the inputs and outputs, so that a child can make the run

    @classmethod
    def in_scratch(cls, request: Request, setup: Setup, source: Source) -> "Shelf":
        request, manifest = request.in_scratch(), Manifest({}, {}, {}, open=True)
        (entry := new_entry(request.cache_dir, "mxr-00000000", {})).mkdir()
        write_sealed(entry / MANIFEST, manifest)
        return cls(ShapeStore(entry, manifest, request, source, writable=True), setup)

    @property
    def job_setup(self) -> Setup:
        return self.setup if self.store.writable else self.setup.read_only()

    def suit(self, session: Session) -> "Shelf":
        """Learn from a session of the model what its shapes will need."""
        self.feedable = not is_beyond_numpy(session)
        if not (self.feedable and needs_check(session, self.setup.traits)):
            self.checked.add(EVERY_SHAPE)
        with suppress(OSError):
            self.checked.update((self.store.entry / CHECKED).read_text("ascii", "replace").split())
        return self

    def is_checked(self, shape: str) -> bool:
        return EVERY_SHAPE in self.checked or fingerprint(shape) in self.checked

    def note_check(self, shape: str, compiled: Compiled) -> None:
        mark = EVERY_SHAPE if compiled.vetted and compiled.vetted.decisive else fingerprint(shape)
        if mark not in self.checked:
            self.checked.add(mark)
            with suppress(OSError), open(self.store.entry / CHECKED, "a", encoding="ascii") as file:
                file.write(f"{mark}\n")

    def can_open(self) -> bool:
        source = self.store.source
        return source.is_in(source.originals) or source.is_in(source.copies_in(self.store.entry))

    def has(self, shape: str) -> bool:
        return self.store.lease_by(self.store.catalog, shape, pin=False) is not None

    def open(self) -> Loader:
        store = self.store
        with store.source.held(store.entry, copy_first=bool(store.source.data)) as (model, weights):
            return Loader(open_in(store.entry, "cache_dir", self.job_setup, model, store.request.dims), weights)

    def provide(self, shape: str, inputs: Inputs) -> Lease:
        """The shape's programs, compiled first if need be. Raises OSError where this entry cannot serve it."""
        store = self.store
        lease = store.lease(shape) or store.lease(shape_name(inputs.shapes))  # release 1.1 knew of no padding
        if lease and self.is_checked(shape):
            return lease
        if lease:
            lease.release()
        elif store.request.only_if_cached:
            raise NotCached(f"{store.request.model} has no intact program for the inputs {shape}.")
        if not self.feedable:
            raise NoChild("numpy cannot hold the model's inputs or outputs")
        with store.repairing() as record:
            if shape in self.refused:  # or a server would compile it again for each request
                raise WrongAnswers(self.refused[shape])
            if not (self.is_checked(shape) and shape in record.shapes):  # whoever held the lock may have stored it
                try:
                    self.compile(record, shape, inputs)
                except WrongAnswers as error:
                    self.refused[shape] = str(error)
                    raise
            return self.lease_all(record, record.shapes.get(shape))

    def lease_all(self, record: Record, own: list[str] | None) -> Lease:
        lease = Lease(self.store.entry, own or ())
        if not self.store.vouch(lease, record, record.programs):
            lease.release()
            raise OSError(f"a program in {self.store.entry} is damaged")
        return lease

    def compile(self, record: Record, shape: str, inputs: Inputs) -> None:
        store, source = self.store, self.store.source
        if not store.writable:
            return self.rehearse(record, shape, inputs)
        may_copy = FACTS in store.manifest.files  # an entry of an earlier release gains programs, and no more
        record.copies = source.copy_names if may_copy or source.data else []
        with uninterrupted(self.setup):
            with store.writing(record, shape) as written, source.copied(store.entry, may_copy) as model:
                keep_as_private(store.entry, source.originals.values())
                job = CompileJob(self.setup, model, store.request.dims, store.entry, inputs, described=source.described)
                compiled = compile_safely(store.request, job, source.size)
            source.described = compiled.described
            at_creation = len(matching(store.manifest.files, "*.mxr"))
            known = written and len(written) + at_creation >= compiled.placed.partitions and not compiled.data_shaped
            if written or shape not in record.shapes:
                record.shapes[shape] = written if known else None
                store.save(record)
            self.note_check(shape, compiled)

    def rehearse(self, record: Record, shape: str, inputs: Inputs) -> None:
        """A read-only entry of an earlier release may hold this shape without a record of it, or of any check."""
        store = self.store
        if shape not in record.shapes and (read_facts(store.entry) or not store.catalog.unowned):
            raise OSError(f"{store.entry} cannot take a new shape")
        if not self.is_checked(shape):
            with store.source.held(store.entry) as (model, _):
                job = CompileJob(self.job_setup, model, store.request.dims, store.entry, inputs)
                self.note_check(shape, compile_safely(store.request, job, 0))

    @contextmanager
    def compiling_here(self, shape: str | None) -> Iterator[None]:
        """Where no child can: a run in the block loads or compiles."""
        if self.store.request.only_if_cached:
            raise NotCached(
                f"{self.store.request.model} may have no program for these inputs: their shapes are hidden."
            )
        with self.store.repairing() as record:
            with self.store.writing(record, shape):
                yield
            if shape is not None:
                record.shapes.setdefault(shape, None)
                self.store.save(record)
        self.prune()

    def take_in_strays(self, weights: Watch) -> Lease | None:
        """A program that was compiled while its weights changed is removed instead."""
        with suppress(OSError):
            strays = self.store.take_in_strays()
            if not (strays and weights.moved()):
                return strays
            strays.release()
            for name in strays.names:
                (self.store.entry / name).unlink()
        return None

    def prune(self) -> None:
        if self.store.writable:
            with suppress(OSError):
                prune(self.store.request, {})
