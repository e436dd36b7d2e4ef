"""Making a new entry."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mxr_cache.cache.compiler import CompileJob, compile_safely, uninterrupted
from mxr_cache.cache.entries import (
    FACTS,
    LONGEST_PROGRAM_NAME,
    MANIFEST,
    RECORD,
    RECORDED,
    Facts,
    Manifest,
    Record,
    new_entry,
    read_manifest,
    write_sealed,
)
from mxr_cache.cache.loading import Opened, find, load
from mxr_cache.cache.locks import compile_lock
from mxr_cache.cache.lookup import Lookup
from mxr_cache.cache.source import Source
from mxr_cache.cache.sweep import discard, make_room, prune, require_room
from mxr_cache.environment import processor
from mxr_cache.errors import Uncacheable
from mxr_cache.files import digest, keep_as_private, list_files, matching
from mxr_cache.model import Model
from mxr_cache.providers import Provider
from mxr_cache.recipes import MODES


def build(lookup: Lookup) -> Opened:
    request, cache_dir, model = lookup.request, lookup.request.cache_dir, lookup.read_model()
    manifest = Manifest(lookup.keys[0], lookup.data_digests(model.data), {}, open=False)
    make_room(cache_dir, {lookup.owner: manifest.version}, model.size)
    cache_dir.mkdir(parents=True, exist_ok=True)
    require_room(cache_dir, 0)
    with compile_lock(cache_dir / f"{lookup.owner}.lock", request):
        lookup.watch.require_same()
        if opened := find(lookup):  # whoever held the lock may have built it
            return opened
        entry = new_entry(cache_dir, lookup.owner, manifest.key)
        with uninterrupted(lookup.setup):
            try:
                manifest = fill(lookup, model, entry, manifest)
            except BaseException:
                discard(entry)
                raise
        for other in filter(read_manifest, lookup.rejected):  # only now: the fault may have been the GPU's
            discard(other)
        opened = load(lookup, entry, manifest, built=True)
    with suppress(OSError):
        prune(request, {lookup.owner: manifest.version})
    return opened


def fill(lookup: Lookup, model: Model, entry: Path, manifest: Manifest) -> Manifest:
    """Compile into the entry, and publish it by writing its manifest."""
    request, setup, source = lookup.request, lookup.setup, Source(lookup.model, manifest.data, lookup.watch)
    assert setup.traits.safe
    entry.mkdir()
    keep_as_private(entry, source.originals.values())
    require_room(entry, source.size, LONGEST_PROGRAM_NAME if setup.traits.cache_option else 0)
    request.log(logging.INFO, f"miss: {lookup.why_missing()}")
    job = CompileJob(setup, lookup.model, request.dims, entry, described=model)
    if setup.traits.cache_option:
        write_sealed(entry / RECORD, Record(copies=source.copy_names))
        with source.copied(entry) as copy:
            compiled = compile_safely(request, replace(job, model=copy), source.size)
        lookup.watch.require_same()
    else:
        compiled = compile_safely(request, job, source.size)
        lookup.watch.require_still()
    if not (compiled.open or matching(list_files(entry), MODES[setup.traits.safe].program)):
        raise Uncacheable("the provider wrote no program")
    if compiled.open:
        (entry / RECORDED).touch()
        if source.data and not source.is_in(source.copies_in(entry)):
            raise OSError(f"No space left in {entry} for a copy of the model")
    elif setup.traits.cache_option:
        source.remove_copies(entry)
        (entry / RECORD).unlink()
    write_sealed(entry / FACTS, facts_of(setup.provider))
    unlisted = [RECORD, RECORDED, *(() if source.data else source.copy_names)]  # such a copy is checked when it is used
    files = {name: digest(entry / name) for name in list_files(entry) if name not in unlisted}
    manifest = replace(manifest, files=files, open=compiled.open)
    write_sealed(entry / MANIFEST, manifest)
    return manifest


def facts_of(provider: Provider) -> Facts:
    wish = 0 if provider.substitute else provider.index
    return Facts(
        processor(), provider.device, wish, provider.index, provider.adapter, provider.hip_device, provider.visible
    )
