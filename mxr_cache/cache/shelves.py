"""Where a session with open dimensions gets each shape's program: from an entry, or from no cache at all."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.cache.compiler import CompileJob, compile_safely, uninterrupted
from mxr_cache.cache.entries import CHECKED, MANIFEST, Manifest, Record, new_entry, read_facts, write_sealed
from mxr_cache.cache.request import Request
from mxr_cache.cache.shapes import Lease, ShapeStore, shape_name
from mxr_cache.cache.source import Source
from mxr_cache.cache.sweep import prune
from mxr_cache.cache.vetting import Inputs, vet
from mxr_cache.errors import NotCached
from mxr_cache.files import Watch, keep_as_private, matching
from mxr_cache.model import read_model
from mxr_cache.providers import Setup
from mxr_cache.sessions import needs_check, open_in


class Loader(NamedTuple):
    session: Session
    weights: Watch  # the external data, which it reads again if it compiles


@dataclass(eq=False)
class NoShelf:
    """The last resort: each shape is compiled in this process, by the run itself."""

    request: Request
    setup: Setup
    source: Source
    checked: bool = False  # a program of this model has been compared with the CPU

    def can_open(self) -> bool:
        return self.source.is_in(self.source.originals)

    def open(self) -> Loader:
        with self.source.held(None) as (model, weights):
            return Loader(open_in(None, None, self.setup, model, self.request.dims), weights)

    def check(self, session: Session, inputs: Inputs) -> None:
        if not self.checked and needs_check(session, self.setup.traits):
            with self.source.held(None) as (path, _):
                vet(session, read_model(path, self.setup.data_folder), self.setup, self.request.dims, inputs, str)
        self.checked = True


@dataclass(eq=False)
class Shelf:
    """An entry. A child compiles into it, and this process loads from it."""

    store: ShapeStore
    setup: Setup
    checked: bool  # a program of this entry has been compared with the CPU, or none needs to be

    @classmethod
    def in_scratch(cls, request: Request, setup: Setup, source: Source) -> "Shelf":
        request, manifest = request.in_scratch(), Manifest({}, {}, {}, open=True)
        (entry := new_entry(request.cache_dir, "mxr-00000000", {})).mkdir()
        write_sealed(entry / MANIFEST, manifest)
        return cls(ShapeStore(entry, manifest, request, source, writable=True), setup, checked=False)

    @property
    def job_setup(self) -> Setup:
        return self.setup if self.store.writable else self.setup.read_only()

    def can_open(self) -> bool:
        source = self.store.source
        return source.is_in(source.originals) or bool(source.data and source.is_in(source.copies_in(self.store.entry)))

    def has(self, shape: str) -> bool:
        return self.store.lease_by(self.store.catalog, shape, pin=False) is not None

    def open(self) -> Loader:
        store = self.store
        with store.source.held(store.entry if store.source.data else None) as (model, weights):
            return Loader(open_in(store.entry, "cache_dir", self.job_setup, model, store.request.dims), weights)

    def provide(self, shape: str, inputs: Inputs) -> Lease:
        """The shape's programs, compiled first if need be. Raises OSError where this entry cannot serve it."""
        store = self.store
        lease = store.lease(shape) or store.lease(shape_name(inputs.shapes))  # release 1.1 knew of no padding
        if lease and self.checked:
            return lease
        if lease:
            lease.release()
        elif store.request.only_if_cached:
            raise NotCached(f"{store.request.model} has no intact program for the inputs {shape}.")
        with store.repairing() as record:
            if not (self.checked and shape in record.shapes):  # whoever held the lock may have stored it
                self.compile(record, shape, inputs)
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
        record.copies = source.copy_names
        with uninterrupted(self.setup):
            with store.writing(record, shape) as written, source.copied(store.entry, bool(source.data)) as model:
                keep_as_private(store.entry, source.originals.values())
                job = CompileJob(self.setup, model, store.request.dims, store.entry, inputs, described=source.described)
                compiled = compile_safely(store.request, job, source.size)
            source.described = compiled.described
            at_creation = len(matching(store.manifest.files, "*.mxr"))
            known = written and len(written) + at_creation >= compiled.placed.partitions and not compiled.data_shaped
            if shape and (written or shape not in record.shapes):
                record.shapes[shape] = written if known else None
                store.save(record)
            (store.entry / CHECKED).touch()
            self.checked = True

    def rehearse(self, record: Record, shape: str, inputs: Inputs) -> None:
        """A read-only entry of an earlier release may hold this shape without a record of it, or of any check."""
        store = self.store
        if shape not in record.shapes and (read_facts(store.entry) or not store.catalog.unowned):
            raise OSError(f"{store.entry} cannot take a new shape")
        if not self.checked:
            with store.source.held(store.entry) as (model, _):
                compile_safely(
                    store.request, CompileJob(self.job_setup, model, store.request.dims, store.entry, inputs), 0
                )
            self.checked = True

    @contextmanager
    def compiling_here(self, shape: str) -> Iterator[None]:
        """Where no child can: a run in the block loads or compiles."""
        if self.store.request.only_if_cached:
            raise NotCached(
                f"{self.store.request.model} may have no program for these inputs: their shapes are hidden."
            )
        with self.store.repairing() as record, self.store.writing(record, shape):
            yield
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
