"""Finding or building an entry."""

import logging
import os
import re
import shutil
import sys
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnxruntime import InferenceSession as Session

from mxr_cache.advice import advise
from mxr_cache.cache.entries import (
    ENTRY_LOCK,
    LONGEST_PROGRAM_NAME,
    MANIFEST,
    RECORD,
    Manifest,
    Record,
    entries,
    our_files,
    read_manifest,
    sealed,
    verify,
    write_sealed,
)
from mxr_cache.cache.guard import Guard, guarded
from mxr_cache.cache.keys import cache_keys, model_part
from mxr_cache.cache.locks import compile_lock, in_use
from mxr_cache.cache.request import Request
from mxr_cache.cache.shapes import REFUSED, ShapeStore
from mxr_cache.cache.sweep import SPARE_BYTES, discard, make_room, prune, require_room
from mxr_cache.environment import program_variables
from mxr_cache.errors import KEYWORDS, NotCached, Symptom, UserError, symptoms
from mxr_cache.files import (
    Files,
    Watch,
    can_write,
    copy_files,
    digest,
    fingerprint,
    list_files,
    matching,
    meanwhile,
    short_path,
)
from mxr_cache.model import Model, check_dims, check_model_file, read_source_model
from mxr_cache.providers import AMDGPU_EP, CPU, DATA_FOLDER, Setup, Traits
from mxr_cache.recipes import MODES, OPTIMIZED_WEIGHTS
from mxr_cache.sessions import cache_variables_hidden, placement, shapes_can_vary, start_session

PADDING_SETTING = re.compile("dynamic_batch|compile_batches|static_pad", re.IGNORECASE)  # makes shapes at run time


class Opened(NamedTuple):
    session: Session
    hit: bool
    why_uncached: str | None = None


class Uncacheable(Exception):
    """No entry can serve this model and setup safely."""


def open_in(entry: Path | None, mode: str | None, setup: Setup, model: Path, dims: dict[str, int]) -> Session:
    """Start a session whose only cache is the entry, if there is one."""
    with cache_variables_hidden(setup.traits):
        return start_session(setup, model, dims, mode, provider_path(entry, setup.traits) if entry else "")


def provider_path(folder: Path, traits: Traits) -> str:
    """A name for the folder that reaches the provider intact. Only MIGraphX on Windows is particular."""
    if sys.platform != "win32" or not traits.cache_option:
        return str(folder)
    name = short_path(folder)
    if not name.isascii():  # 8.3 names can be turned off
        name = os.path.relpath(folder)
    if not name.isascii():
        raise Uncacheable(f"the provider cannot open {folder}; choose a cache folder with an ASCII path")
    return name


def require_allocator(session: Session) -> None:
    """Releases before 2610 serve only the GPU that they list first, which a reboot can change. Find out by binding."""
    for spec in session.get_inputs():
        try:
            session.io_binding().bind_cpu_input(spec.name, np.zeros(1, np.float32))
        except Exception as error:
            if Symptom.NO_ALLOCATOR in symptoms(error):
                raise


class Attempt:
    """One try at opening a model from the cache. It holds only if the watched files hold still."""

    def __init__(self, request: Request, setup: Setup, watch: Watch, guess: bool = False) -> None:
        """With `guess`, look for the version of the model that was used last, and hash the model during the load."""
        self.request, self.setup, self.watch = request, setup, watch
        self.model = Path(os.path.realpath(request.model.parent), request.model.name)  # a link may be flipped later
        watch.add(self.model)
        check_model_file(self.model)
        if not setup.traits.safe:
            raise Uncacheable(f"the provider {setup.traits.name} has no cache")
        if bypass := setup.cache_bypass():
            raise Uncacheable(f"the option {bypass} turns the cache off")
        self.owner = f"mxr-{fingerprint(os.path.normcase(os.path.normpath(request.model)))[:8]}"
        last = self.last_used() if guess else None
        version = last.key.get("model", "") if last else model_part(self.model, watch)
        self.keys = cache_keys(setup, version, request.dims, watch)
        self.rejected: dict[Path, str] = {}  # entries for these keys that would not open, and why

    def last_used(self) -> Manifest | None:
        return next(filter(None, map(read_manifest, entries(self.request.cache_dir, self.owner))), None)

    def data_digests(self, names: Iterable[str]) -> dict[str, str]:
        files = {name: self.model.parent / name for name in names}
        if files and self.setup.data_folder:
            raise Uncacheable(f"{DATA_FOLDER} is set; keep the weights beside the model")
        return {name: self.watch.digest(file) for name, file in files.items() if os.path.isfile(file)}

    def read_model(self) -> Model:
        model = read_source_model(self.model, self.setup.data_folder)
        check_dims(model, self.request.dims, KEYWORDS)
        if why := self.setup.mixes_branches(model):
            raise Uncacheable(why)
        return model

    def find(self) -> Opened | None:
        """A session from the first intact entry for this model and setup."""
        found = [e for key in self.keys for e in entries(self.request.cache_dir, f"mxr-*-{fingerprint(key)[:16]}")]
        for entry in sorted(found, key=lambda entry: not can_write(entry / MANIFEST)):  # our own before another user's
            try:
                manifest = read_manifest(entry)
                if not manifest:
                    raise ValueError("its manifest is missing or fails its checksum")
                if manifest.key in self.keys and self.data_digests(manifest.data) == manifest.data:
                    return self.load(entry, manifest, built=False)
            except (UserError, Uncacheable):
                raise
            except Exception as error:
                self.watch.require_still()
                self.rejected[entry] = f"{entry.name} is damaged, half written or will not load: {error}"
        return None

    def why_missing(self) -> str:
        if self.rejected:
            return next(iter(self.rejected.values()))
        last = self.last_used()
        if last is None:
            return "no entry for this model yet"
        changed = [part for part, value in self.keys[0].items() if value != last.key.get(part)]
        return f"changed: {', '.join(changed) or 'external data'}"

    def build(self) -> Opened:
        cache_dir, model = self.request.cache_dir, self.read_model()
        manifest = Manifest(self.keys[0], self.data_digests(model.data), {}, open=False)
        make_room(cache_dir, {self.owner: manifest.version}, model.size)
        require_room(cache_dir, 0)
        with compile_lock(cache_dir / f"{self.owner}.lock", self.request):
            self.watch.require_still()
            opened = self.find()  # whoever held the lock may have built it
            if opened:
                return opened
            entry = cache_dir / f"{self.owner}-{fingerprint(manifest.key)[:16]}-{os.urandom(4).hex()}"
            try:
                require_room(entry, model.size, LONGEST_PROGRAM_NAME if self.setup.traits.cache_option else 0)
                self.request.log(logging.INFO, f"miss: {self.why_missing()}")
                manifest = self.compile(model, entry, manifest)
                opened = self.load(entry, manifest, built=True)
            except BaseException:
                discard(entry)
                raise
            for other in filter(read_manifest, self.rejected):  # only now: the fault may have been the GPU's
                discard(other)
        with suppress(OSError):
            prune(self.request, {self.owner: manifest.version})
        return opened

    def compile(self, model: Model, entry: Path, manifest: Manifest) -> Manifest:
        traits = self.setup.traits
        assert traits.safe
        placed = placement(open_in(entry, traits.safe, self.setup, self.model, self.request.dims), traits)
        programs = matching(list_files(entry), MODES[traits.safe].program)
        pads = any(map(PADDING_SETTING.search, self.setup.options | program_variables()))
        is_open = bool(traits.cache_option and (len(programs) < placed.partitions or pads))
        if not programs and not is_open:
            raise Uncacheable("the provider wrote no program")
        if is_open:  # a compile at run time reads external weights again, and by then the user's may be new ones
            copies = [self.model.name, *model.data] if model.data else []
            write_sealed(entry / RECORD, Record(copies=[f"source/{name}" for name in copies]))
            copy_files(copies, self.model.parent, entry / "source")
        self.watch.require_still()
        files = {name: digest(entry / name) for name in list_files(entry) if name != RECORD}
        manifest = replace(manifest, files=files, open=is_open)
        write_sealed(entry / MANIFEST, manifest)
        return manifest

    def load(self, entry: Path, manifest: Manifest, built: bool) -> Opened:
        """Check an entry and open it. It is safe from discard() for as long as the session lives."""
        self.check_branches(entry)
        with ExitStack() as stack:
            stack.enter_context(in_use(entry))
            before = self.fixed_files(entry, manifest)
            weights = manifest.files.keys() & {OPTIMIZED_WEIGHTS}  # damage in any other file could crash the loader
            verify(entry, manifest, {*before, *manifest.files} - weights)
            store, writable = None, can_write(entry / MANIFEST)
            if manifest.open and not writable and not self.request.only_if_cached:
                with suppress(OSError):
                    return self.load(self.copy_of(entry), manifest, built)
            if manifest.open:
                store = self.shape_store(entry, manifest)
                writable = store.writable
            with meanwhile(self.require_version, manifest), meanwhile(verify, entry, manifest, weights):
                session = self.start(entry, manifest, writable)
            self.watch.require_still()
            refused = self.fixed_files(entry, manifest) != before
            if refused:
                self.accept_recompile(entry, manifest)
            if store:
                session = self.guard(session, store)
            weakref.finalize(session, stack.pop_all().close)
        with suppress(OSError):
            os.utime(entry)  # for the sweep
        if built or refused:
            return Opened(session, hit=False)
        blind = not writable and bool(self.setup.traits.read_only)
        self.request.log(logging.INFO, describe_hit(entry, store, blind))
        return Opened(session, hit=True)

    def require_version(self, manifest: Manifest) -> None:
        if manifest.key.get("model") != model_part(self.model, self.watch):
            raise ValueError("it is for another version of the model")

    def check_branches(self, entry: Path) -> None:
        """Release 1.0 stored models whose branches share a program. A record shows that we have looked."""
        if self.setup.switched_on("cpu_control_flow") and not (entry / RECORD).exists():
            self.read_model()
            with suppress(OSError):
                write_sealed(entry / RECORD, Record())

    def start(self, entry: Path, manifest: Manifest, writable: bool) -> Session:
        setup, model, mode = self.setup, self.model, self.setup.traits.safe
        if not writable:  # where the provider cannot save, it would compile and then raise
            setup = replace(setup, options=setup.options | setup.traits.read_only)
        if manifest.open and manifest.data:
            model = entry / "source" / self.model.name
        if "model_ctx.onnx" in manifest.files:  # release 1.0 stored one for migraphx-backend too
            mode = "epcontext"
        session = open_in(entry, mode, setup, model, self.request.dims)
        if setup.provider.doubtful and setup.traits == AMDGPU_EP:
            require_allocator(session)
        return session

    def fixed_files(self, entry: Path, manifest: Manifest) -> Files:
        """Those that the manifest lists, and any other that the provider might load at once."""
        files = list_files(entry)
        others = () if manifest.open else matching(files, "*.mxr")
        return {name: facts for name, facts in files.items() if name in manifest.files or name in others}

    def accept_recompile(self, entry: Path, manifest: Manifest) -> None:
        """The provider has replaced a program in place. Its new one is of this model, so list that."""
        self.request.log(logging.INFO, f"miss: {REFUSED}")
        with suppress(OSError), compile_lock(entry / ENTRY_LOCK, self.request):
            files = {name: digest(entry / name) for name in self.fixed_files(entry, manifest)}
            alone = read_manifest(entry) == manifest  # or two processes may have written the program at once
            (entry / MANIFEST).write_text(sealed(replace(manifest, files=files)) if alone else "", "ascii")

    def copy_of(self, entry: Path) -> Path:
        """Another user's entry cannot take our new shapes, but a copy of it can, if the cache is writable."""
        owner_and_key = entry.name.rpartition("-")[0]
        files, copy = our_files(entry), entry.with_name(f"{owner_and_key}-{os.urandom(4).hex()}")
        require_room(entry.parent, sum(size for size, _ in files.values()))
        copy_files([*(files.keys() - {MANIFEST, ENTRY_LOCK}), MANIFEST], entry, copy)  # half a copy is a dead entry
        return copy

    def shape_store(self, entry: Path, manifest: Manifest) -> ShapeStore:
        size = sum((self.model.parent / name).stat().st_size for name in (self.model.name, *manifest.data))
        try:
            if shutil.disk_usage(entry).free < size + SPARE_BYTES:
                make_room(entry.parent, {self.owner: manifest.version}, size)
            require_room(entry, size, LONGEST_PROGRAM_NAME)
            store = ShapeStore(entry, manifest, self.request, size, writable=True)
        except OSError as error:
            self.request.log(logging.WARNING, f"New input shapes will not be cached: {error}")
            store = ShapeStore(entry, manifest, self.request, size, writable=False)
        if self.request.only_if_cached and not store.record.programs:
            raise NotCached(f"{self.request.model} has no program stored for any input shape yet.")
        return store

    def guard(self, session: Session, store: ShapeStore) -> Session:
        store.whole_graph = not placement(session, self.setup.traits).on_cpu
        if self.setup.traits.confuses_shapes and shapes_can_vary(session, self.setup.traits):
            raise Uncacheable("with open dimensions, this provider's cache confuses shapes. Pin them all with `dims`.")
        return guarded(session, Guard(self.request, store, self.open_spare))

    def open_spare(self) -> Session:
        session = open_in(None, None, self.setup, self.model, self.request.dims)
        self.watch.require_still()
        return session


def describe_hit(entry: Path, store: ShapeStore | None, blind: bool) -> str:
    if store and not store.record.programs:
        return "miss: no input shape is stored yet, so the first run compiles"
    shapes = f", with {len(store.record.programs)} program(s) for the shapes run so far" if store else ""
    caveat = " (read-only: if an updated MIGraphX refused its program, that compile would not show)" if blind else ""
    return f"hit: {entry}{shapes}{caveat}"


def open_cached(request: Request, setup: Setup, build: bool = True) -> Opened:
    """Load or build the entry, and start again if the model changes meanwhile."""
    for _ in range(3):
        watch = Watch()
        try:
            # The CPU loads about as fast as we hash. MIGraphX must not guess: it could compile into the wrong entry.
            opened = Attempt(request, setup, watch, guess=True).find() if setup.traits == CPU else None
            if opened:
                return opened
            attempt = Attempt(request, setup, watch)
            opened = attempt.find()
            if opened or (build and not request.only_if_cached):
                return opened or attempt.build()
            raise NotCached(f"{request.model} is not cached: {attempt.why_missing()}.")
        except Exception:
            if not watch.moved():
                raise
    raise Uncacheable("the model changed while it was being opened, three times over")


def open_somehow(request: Request, setup: Setup) -> Opened:
    """From the cache, or else without it."""
    try:
        return open_cached(request, setup)
    except UserError:
        raise
    except Exception as error:  # the provider's errors have no common base
        why = advise(error)
    check_dims(read_source_model(request.model, setup.data_folder), request.dims, KEYWORDS)
    if request.only_if_cached:
        raise NotCached(f"{request.model} is not cached: {why}")
    request.log(logging.WARNING, f"Not cached: {why}")
    reopen = partial(open_in, None, None, setup, request.model, request.dims)
    try:
        session = reopen()
    except Exception as error:
        raise UserError(f"{request.model} cannot be opened, even with no cache: {advise(error)}") from error
    if setup.traits.cache_option and shapes_can_vary(session, setup.traits):
        session = guarded(session, Guard(request, None, reopen))
    return Opened(session, hit=False, why_uncached=why)
