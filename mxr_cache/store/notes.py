"""Entries that are only a manifest: the proof of a padding, and the note of a compile that has failed."""

import time
from contextlib import suppress
from dataclasses import replace

from mxr_cache.provider.machine import all_drivers
from mxr_cache.store.entry import Entry, Manifest, remove_entry
from mxr_cache.store.folder import Store
from mxr_cache.store.key import FAILURE, Key
from mxr_cache.store.source import Source

FAILURE_SECONDS = 7 * 86400  # for which a builder does not repeat a compile that has failed


def store_note(source: Source, manifest: Manifest) -> None:
    """It replaces any other of its key. In a cache that cannot be written, it is lost."""
    with suppress(OSError), source.store.temporary() as work:
        for earlier in source.store.find(manifest.key):
            remove_entry(earlier.folder)
        (work / "entry").mkdir()
        source.store.publish(work / "entry", manifest, source.files.values())


def failure_key(program: Key) -> Key:
    return replace(program, setup=program.setup | {"drivers": all_drivers()}, kind=FAILURE)


def failures(store: Store, program: Key) -> list[Entry]:
    """Of this model, setup and driver, for any shapes."""
    wanted = replace(failure_key(program), shapes={})
    return [entry for entry in store.of_model(program.model) if replace(entry.manifest.key, shapes={}) == wanted]


def is_recent(note: Manifest) -> bool:
    return 0 <= time.time() - note.stored_at < FAILURE_SECONDS


def recent_failure(store: Store, program: Key) -> str | None:
    """One holds for its own shapes, and two for the whole model."""
    recent = [entry.manifest for entry in failures(store, program) if is_recent(entry.manifest)]
    own = [note for note in recent if note.key.shapes == program.shapes]
    return (own or recent)[0].failure if own or len({str(note.key.shapes) for note in recent}) > 1 else None
