"""Getting the program for a run of one model: one that is loaded or stored, or else a compile."""

import os
import threading
from functools import partial
from pathlib import Path

from mxr_cache.building.catalog import Catalog, warn_of_setup
from mxr_cache.building.obtain import Supplier, not_cached
from mxr_cache.building.request import Request
from mxr_cache.building.uncached import open_uncached
from mxr_cache.graph.feeds import Feed, Inputs, ShapeKey, shape_key, shapes_of
from mxr_cache.graph.inputs import Shapes
from mxr_cache.graph.model import Signature
from mxr_cache.graph.padding import Dimension, best_program, wished_shapes
from mxr_cache.provider.sessions import placement
from mxr_cache.provider.setup import CPU, Provider
from mxr_cache.session import reasons
from mxr_cache.session.program import Program, load
from mxr_cache.session.resident import Resident
from mxr_cache.store.folder import Store
from mxr_cache.store.source import Source
from mxr_cache.system.errors import Uncacheable


class Programs:
    def __init__(self, request: Request, source: Source, provider: Provider, resident: Resident) -> None:
        warn_of_setup(request, provider)
        self.request, self.resident = request, resident
        self.catalog = Catalog(request, source, provider)
        self.supplier = Supplier(request, self.catalog, partial(load, request, self.catalog.setup, source))
        self.loading: dict[tuple[int, ShapeKey], threading.Lock] = {}  # by process: a fork may inherit a held lock
        self.signature: Signature | None = None  # as the first program has it
        self.stored: list[Shapes] | None = None

    def refresh(self, spare_folder: Path | None) -> None:
        """After a builder's job."""
        if spare_folder and len(self.catalog.stores) == 1:
            self.catalog.stores.append(Store(spare_folder))
        self.catalog.refresh()
        self.stored = None

    def key(self, shapes: Shapes) -> ShapeKey:
        return shape_key(self.catalog.compiled_shapes(shapes))

    def has(self, shapes: Shapes) -> bool:
        return self.key(shapes) in self.resident.programs or any(self.catalog.entries(self.catalog.key(shapes)))

    def best_for(self, feed: Feed, dimensions: list[Dimension], most: int) -> Shapes | None:
        """The shapes to pad to, for the best program that is loaded or stored. The exact ones come first."""
        if self.has(shapes := shapes_of(feed)):
            return shapes
        if not dimensions:
            return None
        if self.has(wished := wished_shapes(feed, dimensions)):  # which the plugin itself may pad further
            return wished
        stored = self.stored = self.catalog.stored_shapes() if self.stored is None else self.stored
        return best_program([*map(dict, list(self.resident.programs)), *stored], shapes, dimensions, most)

    def load(self, shapes: Shapes, inputs: Inputs | None = None) -> Program | None:
        """With inputs to check it on, it is compiled if need be."""
        key = self.key(shapes)
        with self.loading.setdefault((os.getpid(), key), threading.Lock()):
            if not (program := self.resident.programs.get(key)):
                program = self.compile(inputs) if inputs else self.supplier.stored(shapes)
                if program:
                    self.describe(program)
                    self.resident.admit(key, program)
                self.stored = None
            return program

    def compile(self, inputs: Inputs) -> Program:
        try:
            return self.supplier.obtain(inputs)
        except Uncacheable as error:
            why = error
        session, verified = open_uncached(self.request, self.catalog, inputs, why)
        takes_turns = self.catalog.setup.traits.is_migraphx
        return Program(session, self.catalog.source.size, verified.scalars, takes_turns=takes_turns)

    def describe(self, program: Program) -> None:
        provider = self.catalog.setup.provider
        if provider.traits == CPU:
            program.why_on_cpu = f"{provider.fallback_reason}." if provider.fallback_reason else reasons.CPU_CHOSEN
        elif (placed := placement(program.session, provider.traits)).all_on_cpu:
            program.why_on_cpu = reasons.NO_NODE
            if not self.signature:
                cure = "Some need every dimension given in `dims`"
                self.request.warn(f"Running on the CPU: the provider took no node. {cure}. {placed}")
        elif placed.on_cpu and not self.signature:
            self.request.warn(f"Running partly on the CPU: {placed}")
        self.signature = self.signature or Signature.of(program.session)

    def require_any(self) -> None:
        """With only_if_cached."""
        if self.request.only_if_cached and not self.catalog.has_any_program():
            source = self.catalog.source
            why = source.store.explain_miss(self.catalog.any_shapes, source.path)
            raise not_cached(self.request, f"no program is stored for any input shape ({why})")
