"""Checking a stored entry, and opening a session from it."""

import logging
import os
import shutil
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.cache.compiler import CompileJob, compile_safely
from mxr_cache.cache.entries import (
    CHECKED,
    ENTRY_LOCK,
    FACTS,
    LONGEST_PROGRAM_NAME,
    MANIFEST,
    RECORD,
    Manifest,
    Record,
    our_files,
    read_manifest,
    sealed,
    verify,
    write_sealed,
)
from mxr_cache.cache.keys import model_part
from mxr_cache.cache.locks import compile_lock, in_use
from mxr_cache.cache.lookup import Lookup
from mxr_cache.cache.request import Request
from mxr_cache.cache.runner import Runner
from mxr_cache.cache.session import PooledSession
from mxr_cache.cache.shapes import REFUSED, ShapeStore
from mxr_cache.cache.shelves import Loader, NoShelf, Shelf
from mxr_cache.cache.source import Source
from mxr_cache.cache.sweep import SPARE_BYTES, make_room, require_room
from mxr_cache.errors import NotCached, Symptom, Uncacheable, UserError, symptoms
from mxr_cache.files import (
    Files,
    Watch,
    can_write,
    copy_files,
    digest,
    keep_as_private,
    list_files,
    matching,
    meanwhile,
)
from mxr_cache.providers import AMDGPU_EP, Setup
from mxr_cache.recipes import OPTIMIZED_WEIGHTS
from mxr_cache.sessions import has_open_inputs, needs_check, open_in, shapes_can_vary


class Opened(NamedTuple):
    session: Session
    hit: bool
    why_uncached: str | None = None


def find(lookup: Lookup) -> Opened | None:
    """A session from the first intact entry for this model and setup."""
    for entry in lookup.candidates():
        try:
            manifest = read_manifest(entry)
            if not manifest:
                raise ValueError("its manifest is missing or fails its checksum")
            if lookup.fits(manifest):
                return load(lookup, entry, manifest, built=False)
        except (UserError, Uncacheable):
            raise
        except Exception as error:
            lookup.watch.require_still()
            lookup.rejected[entry] = f"{entry.name} is damaged, half written or will not load: {error}"
    return None


def load(lookup: Lookup, entry: Path, manifest: Manifest, built: bool) -> Opened:
    """Check an entry and open it. It is safe from the sweep for as long as the session lives."""
    request, setup = lookup.request, lookup.setup
    check_branches(lookup, entry)
    with ExitStack() as stack:
        stack.enter_context(in_use(entry / MANIFEST))
        keep_as_private(entry, [lookup.model, *(lookup.model.parent / name for name in manifest.data)])
        before = fixed_files(entry, manifest)
        weights = manifest.files.keys() & {OPTIMIZED_WEIGHTS}  # damage in any other file could crash the loader
        verify(entry, manifest, {*before, *manifest.files} - weights)
        store, writable = None, can_write(entry / MANIFEST)
        if manifest.open and not writable and not request.only_if_cached:
            with suppress(OSError):
                return load(lookup, copy_of(entry), manifest, built)
        if manifest.open:
            store = shape_store(lookup, entry, manifest)
            writable = store.writable
        with meanwhile(require_version, lookup, manifest), meanwhile(verify, entry, manifest, weights):
            loader = start(lookup, entry, manifest, store, writable)
        lookup.watch.require_still()
        session, refused = loader.session, fixed_files(entry, manifest) != before
        if refused:
            manifest = accept_recompile(request, entry, manifest)
        if not store and needs_opening(session, manifest, setup):
            return load(lookup, entry, opened_up(entry, manifest), built)
        if store:
            session = pooled(store, setup, loader)
        elif FACTS not in manifest.files and needs_check(session, setup.traits):
            check_once(lookup, entry, manifest, writable)
        weakref.finalize(session, release, stack.pop_all(), request)
    with suppress(OSError):
        os.utime(entry)  # for the sweep
    if not (built or refused):
        request.log(logging.INFO, describe_hit(entry, store, blind=not writable and bool(setup.traits.read_only)))
    return Opened(session, hit=not (built or refused))


def release(hold: ExitStack, request: Request) -> None:
    """The request comes along since its scratch folder, if it has one, must last until now."""
    hold.close()


def require_version(lookup: Lookup, manifest: Manifest) -> None:
    if manifest.key.get("model") != model_part(lookup.model, lookup.watch):
        raise ValueError("it is for another version of the model")


def mode_of_entry(manifest: Manifest, setup: Setup) -> str | None:
    """Release 1.0 stored a context model for migraphx-backend too."""
    return "epcontext" if "model_ctx.onnx" in manifest.files else setup.traits.safe


def start(lookup: Lookup, entry: Path, manifest: Manifest, store: ShapeStore | None, writable: bool) -> Loader:
    setup = lookup.setup
    if store:
        loader = Shelf(store, setup).open()
    else:
        mode, own = mode_of_entry(manifest, setup), setup if writable else setup.read_only()
        loader = Loader(open_in(entry, mode, own, lookup.model, lookup.request.dims), Watch())
    if setup.provider.doubtful and setup.traits == AMDGPU_EP:
        require_allocator(loader.session)
    return loader


def require_allocator(session: Session) -> None:
    """Releases before 2610 serve only the GPU that they list first, which a reboot can change. Find out by binding."""
    for spec in session.get_inputs():
        try:
            session.io_binding().bind_cpu_input(spec.name, np.zeros(1, np.float32))
        except Exception as error:
            if Symptom.NO_ALLOCATOR in symptoms(error):
                raise


def fixed_files(entry: Path, manifest: Manifest) -> Files:
    """Those that the manifest lists, and any other that the provider might load at once."""
    files = list_files(entry)
    others = () if manifest.open else matching(files, "*.mxr")
    return {name: facts for name, facts in files.items() if name in manifest.files or name in others}


def accept_recompile(request: Request, entry: Path, manifest: Manifest) -> Manifest:
    """The provider has replaced a program in place. Its new one is of this model, so list that."""
    request.log(logging.INFO, f"miss: {REFUSED}")
    with suppress(OSError), compile_lock(entry / ENTRY_LOCK, request):
        alone = read_manifest(entry) == manifest  # or two processes may have written the program at once
        manifest = replace(manifest, files={name: digest(entry / name) for name in fixed_files(entry, manifest)})
        (entry / MANIFEST).write_text(sealed(manifest) if alone else "", "ascii")
    return manifest


def copy_of(entry: Path) -> Path:
    """Another user's entry cannot take our new shapes, but a copy of it can, if the cache is writable."""
    owner_and_key = entry.name.rpartition("-")[0]
    files, copy = our_files(entry), entry.with_name(f"{owner_and_key}-{os.urandom(4).hex()}")
    require_room(entry.parent, sum(size for size, _ in files.values()))
    copy_files([*(files.keys() - {MANIFEST, ENTRY_LOCK}), MANIFEST], entry, copy)  # half a copy is a dead entry
    return copy


def shape_store(lookup: Lookup, entry: Path, manifest: Manifest) -> ShapeStore:
    request, source = lookup.request, Source(lookup.model, manifest.data, lookup.watch)
    try:
        if shutil.disk_usage(entry).free < source.size + SPARE_BYTES:
            make_room(entry.parent, {lookup.owner: manifest.version}, source.size)
        require_room(entry, source.size, LONGEST_PROGRAM_NAME)
        store = ShapeStore(entry, manifest, request, source, writable=True)
    except OSError as error:
        request.log(logging.WARNING, f"New input shapes will not be cached: {error}")
        store = ShapeStore(entry, manifest, request, source, writable=False)
    if request.only_if_cached and not (store.catalog.record.programs or store.catalog.record.shapes):
        raise NotCached(f"{request.model} has no program stored for any input shape yet.")
    return store


def pooled(store: ShapeStore, setup: Setup, loader: Loader) -> Session:
    if setup.traits.confuses_shapes and shapes_can_vary(loader.session, setup.traits):
        raise Uncacheable("with open dimensions, this provider's cache confuses shapes. Pin them all with `dims`.")
    shelf = Shelf(store, setup).suit(loader.session)
    return PooledSession(Runner(shelf, NoShelf(store.request, setup, store.source), loader))


def describe_hit(entry: Path, store: ShapeStore | None, blind: bool) -> str:
    record = store and store.catalog.record
    if record and not (record.programs or record.shapes):
        return "miss: no input shape is stored yet, so the first run compiles"
    shapes = f", with {len(record.programs)} program(s) for the shapes run so far" if record else ""
    caveat = " (read-only: if an updated MIGraphX refused its program, that compile would not show)" if blind else ""
    return f"hit: {entry}{shapes}{caveat}"


# What earlier releases stored, and did not look at


def check_branches(lookup: Lookup, entry: Path) -> None:
    """Release 1.0 stored models whose branches share a program. A record, or facts, show that we have looked."""
    if lookup.setup.switched_on("cpu_control_flow") and not any((entry / name).exists() for name in (RECORD, FACTS)):
        lookup.read_model()
        with suppress(OSError):
            write_sealed(entry / RECORD, Record())


def check_once(lookup: Lookup, entry: Path, manifest: Manifest, writable: bool) -> None:
    """Releases 1.0 and 1.1 compared no program with the CPU. The child loads this one, and does."""
    if not (entry / CHECKED).exists():
        setup = lookup.setup if writable else lookup.setup.read_only()
        job = CompileJob(setup, lookup.model, lookup.request.dims, entry, mode=mode_of_entry(manifest, setup))
        compile_safely(lookup.request, job, 0)
        with suppress(OSError):
            (entry / CHECKED).touch()


def needs_opening(session: Session, manifest: Manifest, setup: Setup) -> bool:
    """They took a model for fixed if a stale value_info had made its partitions look so."""
    return mode_of_entry(manifest, setup) == "cache_dir" and has_open_inputs(session)


def opened_up(entry: Path, manifest: Manifest) -> Manifest:
    manifest = replace(manifest, open=True)
    with suppress(OSError):
        (entry / MANIFEST).write_text(sealed(manifest), "ascii")
    return manifest
