"""Getting the entry for some inputs: from the cache, or else by a build."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Generic

from mxr_cache.building.catalog import Catalog
from mxr_cache.building.compiling import build_entry
from mxr_cache.building.request import Request
from mxr_cache.building.verify import Verifier
from mxr_cache.graph.feeds import Inputs
from mxr_cache.graph.inputs import Shapes, describe_shapes
from mxr_cache.graph.model import describe_model
from mxr_cache.provider.advice import advise
from mxr_cache.provider.setup import CPU, DATA_FOLDER
from mxr_cache.store.entry import Damaged, Entry, remove_entry
from mxr_cache.store.evict import evict
from mxr_cache.store.folder import Store, has_room, key_tag
from mxr_cache.store.key import Key
from mxr_cache.store.migrate import old_seeds
from mxr_cache.store.notes import failures
from mxr_cache.system.errors import CompileFailed, NotCached, Passing, Uncacheable, UserError, one_line
from mxr_cache.system.process import T

WRITABLE_FOLDER = "Choose a --cache-dir or `cache_dir` that can be written."


class Refused(UserError):
    """MIGraphX has compiled in place of loading a stored program. Its answer is unchecked, and must not be used."""

    def __init__(self) -> None:
        super().__init__("MIGraphX refused the stored program, as it does after an update. Open a new session.")


@contextmanager
def building_alone(
    request: Request, store: Store, key: Key, is_wanted: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    lock, began = store.lock(key_tag(key)), time.monotonic()
    if not lock.acquire(min(1, request.timeout or 1)):
        level = logging.WARNING if request.wait else logging.INFO
        request.log(level, f"Waiting for another process or thread, which is compiling and holds {lock.path}")
        while not lock.acquire(0.1):
            if not is_wanted() or time.monotonic() - began > (request.timeout or math.inf):
                raise Passing(
                    f"Another process or thread is compiling this model, and the wait passed `timeout` "
                    f"{request.timeout:g} s. Allow it longer, or end that process if it is stuck."
                )
    try:
        store.refresh()
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Supplier(Generic[T]):
    request: Request
    catalog: Catalog
    load: Callable[[Store, Entry], T]  # raises Damaged, Refused or the provider's error
    taking_turns: Callable[[Request, Store, Key], AbstractContextManager[None]] = building_alone

    def stored(self, shapes: Shapes, announce: bool = True) -> T | None:
        """From the first entry that is sound."""
        for store, entry in self.catalog.entries(self.catalog.key(shapes)):
            if loaded := self.load_or_reject(store, entry):
                inputs = f", for the inputs {describe_shapes(shapes)}" if entry.manifest.key.shapes else ""
                self.request.log(logging.INFO if announce else logging.DEBUG, f"hit: {entry.folder}{inputs}")
                return loaded
        return None

    def load_or_reject(self, store: Store, entry: Entry) -> T | None:
        try:
            loaded = self.load(store, entry)
        except Damaged as error:
            store.reject(entry.folder, f"it is damaged: {error}")
        except Refused:
            store.refuse(entry.folder)
        except UserError:
            raise
        except Exception as error:  # the fault may be the GPU's, so the entry stays until another has been built
            store.reject(entry.folder, f"it will not load: {one_line(error)}", remove=False)
        else:
            entry.mark_used()
            store.remove_replaced(entry.manifest.key)
            return loaded
        return None

    def obtain(self, inputs: Inputs) -> T:
        """Raises UserError, Uncacheable, or onnxruntime's own error for inputs that do not suit the model."""
        try:
            if bypass := self.catalog.setup.cache_bypass():
                raise Uncacheable(f"the option {bypass} turns the cache off")
            self.catalog.refresh()  # another process may have stored it by now
            return self.stored(inputs.shapes, self.request.wait) or self.build_somewhere(inputs)
        except Uncacheable as why:
            if self.request.only_if_cached:
                raise not_cached(self.request, str(why)) from None
            raise

    def build_somewhere(self, inputs: Inputs) -> T:
        """In the cache, or where that is full or read-only, in a temporary one."""
        request, catalog, source = self.request, self.catalog, self.catalog.source
        require_cacheable(catalog)
        has_seeds = catalog.has_old_program(inputs.shapes)
        if request.only_if_cached and not has_seeds:
            raise not_cached(request, source.store.explain_miss(catalog.key(inputs.shapes), source.path))
        try:
            return self.build_in(source.store, inputs)
        except OSError as error:
            if request.must_store:
                raise Passing(f"The program cannot be stored: {advise(error, WRITABLE_FOLDER)}") from None
            if catalog.setup.traits == CPU and not has_seeds:  # a temporary entry would save it nothing
                raise Uncacheable(str(error)) from None
            if not catalog.why_uncached:
                request.warn(f"Not cached: {advise(error, argument_names=request.argument_names)}")
            catalog.why_uncached = str(error)
        try:
            return self.build_in(catalog.spare_store(), inputs)
        except OSError as error:
            raise Uncacheable(f"no temporary folder can take it either: {error}") from None

    def build_in(self, store: Store, inputs: Inputs) -> T:
        request, source, key = self.request, self.catalog.source, self.catalog.key(inputs.shapes)
        with self.taking_turns(request, store, key):
            if loaded := self.stored(inputs.shapes, request.wait):  # whoever held the lock may have built it
                return loaded
            if not has_room(store.folder, 3 * source.size):
                evict(store, source.path, source.version, request.max_bytes, earlier=0)
            entry = build_from_seeds(request, self.catalog, store, inputs)
            if not (loaded := self.load_or_reject(store, entry)):
                if entry.folder in store.refused:  # or each start would add one, and compile once for each
                    remove_entry(entry.folder)
                raise Uncacheable(f"a new entry cannot be used, since {store.rejected[entry.folder]}")
            for failure in failures(store, key):
                remove_entry(failure.folder)
            evict(store, source.path, source.version, request.max_bytes)
        return loaded


def not_cached(request: Request, why: str) -> NotCached:
    return NotCached(f"The model {describe_model(request.model)} is not cached: {why}.")


def require_cacheable(catalog: Catalog) -> None:
    setup, source = catalog.setup, catalog.source
    model = source.model  # which names whatever is wrong with it
    if not setup.traits.cache_mode:
        raise Uncacheable(f"the provider {setup.traits.name} has no cache")
    if model.data and (setup.data_folder or not source.data.keys() >= set(model.data)):
        raise Uncacheable(f"its external data was not beside it. Keep it there, and leave out {DATA_FOLDER}")
    if why := setup.mixes_branches(model):
        raise Uncacheable(why)


def build_from_seeds(request: Request, catalog: Catalog, store: Store, inputs: Inputs) -> Entry:
    """An earlier release may have stored the program."""
    source, key = catalog.source, catalog.key(inputs.shapes)
    verifier = source.use(lambda file: Verifier.of(catalog.setup, source.model, file, request.dims, inputs))
    if seeds := old_seeds(source.store, key, catalog.setup):
        old_folder = next(iter(seeds.files.values())).path.parent
        request.log(logging.INFO, f"hit: {old_folder}, which is checked and stored anew")
        try:
            entry, built = build_entry(request, store, source, catalog.manifest(key), verifier, seeds.files)
        except (CompileFailed, Uncacheable) as error:
            if request.only_if_cached:
                raise not_cached(request, f"its stored program is unfit: {error}") from None
        else:
            catalog.compiles += built.compiled
            if store is source.store and not built.compiled:
                seeds.retire(entry, built.placed.partitions)
            return entry
    shapes = f"; compiling for the inputs {describe_shapes(key.shapes)}" if key.shapes else ""
    request.log(logging.INFO, f"miss: {source.store.explain_miss(key, source.path)}{shapes}")
    catalog.compiles += 1
    return build_entry(request, store, source, catalog.manifest(key), verifier, {})[0]
