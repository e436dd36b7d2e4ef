"""Looking for the stored programs of one model and setup."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mxr_cache.building.choosing import GpuChoice, remembered_gpu, route_to
from mxr_cache.building.proof import Proof
from mxr_cache.building.request import HARMLESS_SETTINGS, Request
from mxr_cache.graph.inputs import Shapes, describe_shapes
from mxr_cache.graph.model import Signature
from mxr_cache.graph.padding import Dimension, given_dimensions
from mxr_cache.provider.environment import PRECOMPILE
from mxr_cache.provider.gpus import all_drivers
from mxr_cache.provider.plugin_padding import PluginPadding, plugin_may_pad, plugin_padding
from mxr_cache.provider.sessions import require_utf8
from mxr_cache.provider.setup import DATA_FOLDER, Provider, Setup
from mxr_cache.session.program import Program, Refused, load
from mxr_cache.store.entry import Damaged, Entry, Manifest, keep_as_private
from mxr_cache.store.folder import WORK, Store, version_tag
from mxr_cache.store.key import FAILURE, PADDING_PROOF, PROGRAM, Key, describe_setup
from mxr_cache.store.migrate import has_old_programs, old_entries
from mxr_cache.store.source import Source
from mxr_cache.system.errors import UserError, one_line
from mxr_cache.system.files import absolute, is_link
from mxr_cache.system.lazy import cached_property
from mxr_cache.system.temporary import TemporaryFolder, sweep

FAILURE_SECONDS = 7 * 86400  # for which wait=False does not repeat a compile that has failed


class Lookup:
    def __init__(self, request: Request, choice: GpuChoice | None, provider: Provider | None = None) -> None:
        """Either `choice` finds the provider, or it is given."""
        for path in (request.model, request.cache_dir):
            if isinstance(path, Path):
                require_utf8(path)  # now, while the message can name the caller's path and not a copy's
        sweep()
        sweep(request.cache_dir / WORK)
        self.request, self.choice, self.store = request, choice, Store(request.cache_dir)
        data_folder = request.options.get(DATA_FOLDER)
        self.source = Source(request.model, self.store, absolute(data_folder) if data_folder else None)
        self.keep_entries_private()
        self.provider = provider  # None until a search that takes child processes has been made
        if choice:
            self.provider = remembered_gpu(choice.search, self.store.of_model(self.source.checksum))
            if not choice.search.plugins or isinstance(choice.outcome, Provider):
                self.provider = choice.provider()
        self.spare: tuple[Store, TemporaryFolder] | None = None  # where the cache cannot be written
        self.why_uncached: str | None = None  # if even that will not do, or has been needed
        self.compiles = 0
        self.proofs: dict[str, Proof] = {}  # by dimension

    def keep_entries_private(self) -> None:
        """The model may have been made private since they were stored, and each holds its weights."""
        source, store = self.source, self.store
        names = [name.folder for name in store.names(f"-{version_tag(source.checksum, source.data)}-")]
        names += [old.folder for old in old_entries(store) if old.content == (source.checksum, source.data)]
        for folder in (store.folder / name for name in names):
            if not is_link(folder):
                keep_as_private(folder, source.files.values())

    def find_provider(self) -> Provider:
        if not self.provider:
            assert self.choice
            self.provider = self.choice.provider()
        return self.provider

    @property
    def declared(self) -> Signature:
        return (self.source.known and self.source.known.signature) or self.source.model.signature

    @cached_property
    def signature(self) -> Signature:
        return self.declared.pinned(self.request.dims)

    @cached_property
    def padding(self) -> list[Dimension]:
        """Padding would only slow down a provider that takes any shape."""
        return given_dimensions(self.request.pad, self.signature) if self.has_shapes else []

    def proof_key(self, dimension: Dimension) -> Key:
        subject = {"padded": list(map(list, dimension.places)), "dimensions": self.request.dims}
        return Key(self.source.checksum, self.source.data, subject, kind=PADDING_PROOF)

    def stored_proof(self, dimension: Dimension) -> Proof | None:
        for entry in () if dimension.name in self.proofs else self.store.find(self.proof_key(dimension)):
            entry.mark_used()
            self.proofs[dimension.name] = Proof(entry.manifest.cut_axes, entry.manifest.failure)
        return self.proofs.get(dimension.name)

    @property
    def has_shapes(self) -> bool:
        """Whether each set of input shapes has a program of its own."""
        if self.provider:
            return self.provider.traits.is_migraphx
        return bool(self.choice and self.choice.search.plugins[0].traits.is_migraphx)

    @cached_property
    def setup(self) -> Setup:
        """Only once find_provider() has been called."""
        provider, request = self.provider, self.request
        assert provider
        if provider.fallback_reason:
            request.warn(f"Running on the CPU: {provider.fallback_reason}")
        for failure in provider.passed_over:
            request.warn(f"Passed over {failure} Using {provider.library}")
        if (failed := provider.substitute_for) is not None:
            request.warn(f"Running on device {provider.index}, {provider.device}: device {failed} failed")
        for name in request.options.keys() & HARMLESS_SETTINGS:
            request.warn(f"{name} is no provider option: move it from `options` to `settings`")
        setup = request.setup(provider)
        # Without this, AMD's branch add_migx_precompile runs an empty program where it finds none for fixed shapes.
        if provider.traits.name == "amdgpu" and not plugin_may_pad(setup):
            return replace(setup, variables=setup.variables | {PRECOMPILE: "1"})
        return setup

    @cached_property
    def plugin_padding(self) -> PluginPadding | None:
        return plugin_padding(self.setup)

    @cached_property
    def any_shapes(self) -> Key:
        return Key(self.source.checksum, self.source.data, describe_setup(self.setup, self.request.dims))

    def compiled_shapes(self, shapes: Shapes) -> Shapes:
        """Those of the program that serves these inputs."""
        padding = self.plugin_padding
        return padding.apply(shapes, [arg.name for arg in self.signature.inputs]) if padding else shapes

    def key(self, shapes: Shapes) -> Key:
        compiled = self.compiled_shapes(shapes) if self.has_shapes else {}
        return replace(self.any_shapes, shapes={name: list(shape) for name, shape in sorted(compiled.items())})

    def manifest(self, key: Key) -> Manifest:
        return Manifest(key, self.source.path, self.declared, route_to(self.setup.provider))

    def entries(self, key: Key) -> Iterator[tuple[Store, Entry]]:
        for store in [self.store, *(self.spare[:1] if self.spare else ())]:
            for entry in store.find(key):
                yield store, entry

    def load_stored(self, shapes: Shapes) -> Program | None:
        """From the first entry that is sound."""
        for store, entry in self.entries(self.key(shapes)):
            if program := self.load(store, entry):
                inputs = f", for the inputs {describe_shapes(shapes)}" if entry.manifest.key.shapes else ""
                self.request.log(logging.INFO, f"hit: {entry.folder}{inputs}")
                return program
        return None

    def load(self, store: Store, entry: Entry) -> Program | None:
        try:
            program = load(self.request, self.setup, self.source, store, entry)
        except Damaged as error:
            store.reject(entry.folder, f"it is damaged: {error}")
        except Refused:
            store.reject(entry.folder, "MIGraphX refused its program, as it does after an update")
        except UserError:
            raise
        except Exception as error:  # the fault may be the GPU's, so the entry stays until another has been built
            store.reject(entry.folder, f"it will not load: {one_line(error)}", remove=False)
        else:
            entry.mark_used()
            return program
        return None

    def has_any_program(self) -> bool:
        stored = (entry.manifest.key for entry in self.store.of_model(self.source.checksum))
        if any(key.kind == PROGRAM and replace(key, shapes={}) == self.any_shapes for key in stored):
            return True
        return has_old_programs(self.store, self.any_shapes, self.setup)

    def failure_key(self, shapes: Shapes) -> Key:
        key = self.key(shapes)
        return replace(key, setup=key.setup | {"drivers": all_drivers()}, kind=FAILURE)

    def failures(self) -> list[Entry]:
        """For any shapes."""
        wanted, entries = self.failure_key({}), self.store.of_model(self.source.checksum)
        return [entry for entry in entries if replace(entry.manifest.key, shapes={}) == wanted]

    def recent_failure(self, shapes: Shapes) -> str | None:
        """One holds for its own shapes, and two for the whole model."""
        recent = [e.manifest for e in self.failures() if 0 <= time.time() - e.manifest.stored_at < FAILURE_SECONDS]
        own = [manifest for manifest in recent if manifest.key.shapes == self.key(shapes).shapes]
        return (own or recent)[0].failure if own or len({str(m.key.shapes) for m in recent}) > 1 else None
