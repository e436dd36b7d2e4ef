"""Which entries a cache holds for one model on one provider."""

from collections.abc import Iterator
from dataclasses import replace

from mxr_cache.building.choosing import route_to
from mxr_cache.building.request import HARMLESS_SETTINGS, Request
from mxr_cache.graph.inputs import Shapes
from mxr_cache.provider.environment import PRECOMPILE
from mxr_cache.provider.identity import describe_setup
from mxr_cache.provider.plugin_padding import plugin_may_pad, plugin_padding
from mxr_cache.provider.setup import Provider
from mxr_cache.store.entry import Entry, Manifest
from mxr_cache.store.folder import Store, key_tag
from mxr_cache.store.key import Key
from mxr_cache.store.migrate import entries_of_2_0, has_old_programs, old_seeds
from mxr_cache.store.source import Source
from mxr_cache.system.temporary import TemporaryFolder


class Catalog:
    def __init__(self, request: Request, source: Source, provider: Provider) -> None:
        self.source, self.setup = source, request.setup(provider)
        # Without this, AMD's branch add_migx_precompile runs an empty program where it finds none for fixed shapes.
        if provider.traits.name == "amdgpu" and not plugin_may_pad(self.setup):
            self.setup = replace(self.setup, variables=self.setup.variables | {PRECOMPILE: "1"})
        self.plugin_padding = plugin_padding(self.setup)
        self.any_shapes = Key(source.checksum, source.data, describe_setup(self.setup, request.dims))
        self.stores = [source.store]  # and a temporary one, where the cache cannot be written
        self.temporary: TemporaryFolder | None = None
        self.why_uncached: str | None = None  # if even that will not do, or has been needed
        self.compiles = 0

    def compiled_shapes(self, shapes: Shapes) -> Shapes:
        """Those of the program that serves these inputs."""
        if not self.setup.traits.is_migraphx:
            return {}
        if not self.plugin_padding:
            return shapes
        return self.plugin_padding.apply(shapes, [arg.name for arg in self.source.signature.inputs])

    def key(self, shapes: Shapes) -> Key:
        compiled = sorted(self.compiled_shapes(shapes).items())
        return replace(self.any_shapes, shapes={name: list(shape) for name, shape in compiled})

    def manifest(self, key: Key) -> Manifest:
        return Manifest(key, self.source.path, self.source.signature, route_to(self.setup.provider))

    def refresh(self) -> None:
        for store in self.stores:
            store.refresh()

    def spare_store(self) -> Store:
        if len(self.stores) == 1:
            self.temporary = TemporaryFolder()
            self.stores.append(Store(self.temporary.path))
        return self.stores[1]

    def entries(self, key: Key) -> Iterator[tuple[Store, Entry]]:
        return ((store, entry) for store in self.stores for entry in store.find(key))

    def stored_shapes(self) -> list[Shapes]:
        tag = key_tag(self.any_shapes)[:-4]  # which leaves out the shapes
        entries = [entry for store in self.stores for entry in store.entries(store.names(tag))]
        return [shapes_in(entry) for entry in entries if replace(entry.manifest.key, shapes={}) == self.any_shapes]

    def old_shapes(self) -> list[Shapes]:
        """Of the programs that need a check, but no compile. Only release 2.0 can list its own."""
        return list(map(shapes_in, entries_of_2_0(self.source.store, self.any_shapes)))

    def has_old_program(self, shapes: Shapes) -> bool:
        return bool(old_seeds(self.source.store, self.key(shapes), self.setup))

    def has_any_program(self) -> bool:
        return bool(self.stored_shapes()) or has_old_programs(self.source.store, self.any_shapes, self.setup)


def shapes_in(entry: Entry) -> Shapes:
    return {name: tuple(shape) for name, shape in entry.manifest.key.shapes.items()}


def warn_of_setup(request: Request, provider: Provider) -> None:
    if provider.fallback_reason:
        request.warn(f"Running on the CPU: {provider.fallback_reason}")
    for failure in provider.passed_over:
        request.warn(f"Passed over {failure} Using {provider.library}")
    if (failed := provider.substitute_for) is not None:
        request.warn(f"Running on device {provider.index}, {provider.device}: device {failed} failed")
    for name in request.options.keys() & HARMLESS_SETTINGS:
        request.warn(f"{name} is no provider option: move it from `options` to `settings`")
