"""Keeping a cache folder within its bounds. A loaded program is in memory, so its entry may go."""

import os
from collections.abc import Callable
from typing import TypeVar

from mxr_cache.store.entry import MANIFEST, last_use, remove_entry
from mxr_cache.store.folder import EntryName, Store, is_unreadable, path_tag
from mxr_cache.store.migrate import OldEntry, old_entries
from mxr_cache.system.files import fingerprint

EARLIER_VERSIONS = 2  # that stay, for each model path
SETUPS = 64  # that stay for each model path, unless max_bytes is given
NO_SETUP = fingerprint({})[:6]  # in the name of a copy of the model
Stored = TypeVar("Stored", bound=EntryName | OldEntry)


def evict(store: Store, model_path: str, version: str, max_bytes: int | None, earlier: int = EARLIER_VERSIONS) -> None:
    """`version` is the version_tag() of the model that is at the path now."""
    store.refresh()
    own = store.names(f"mxr-{path_tag(model_path)}-") if model_path else []
    versions: list[EntryName | OldEntry] = [*own, *(old for old in old_entries(store) if old.is_for(model_path))]
    doomed = least_used(store, [one for one in versions if one.version != version], lambda one: one.version, earlier)
    if max_bytes is None:
        programs = [name for name in own if name.version == version and name.setup != NO_SETUP]
        doomed += least_used(store, programs, lambda name: name.setup, SETUPS)
    for one in doomed:  # two paths may have the same tag
        if isinstance(one, OldEntry) or any(entry.manifest.model_path == model_path for entry in store.entries([one])):
            remove(store, one)
    if max_bytes is not None:
        shrink(store, max_bytes)


def least_used(store: Store, entries: list[Stored], group: Callable[[Stored], str], keep: int) -> list[Stored]:
    """The entries of all but the `keep` most recently used groups."""
    if len(set(map(group, entries))) <= keep:
        return []
    newest_first = sorted(entries, key=lambda entry: -last_use(store.folder / entry.folder))
    kept = list(dict.fromkeys(map(group, newest_first)))[:keep]
    return [entry for entry in entries if group(entry) not in kept]


def total_bytes(store: Store) -> int:
    return sum(name.size for name in store.names()) + sum(old.size for old in old_entries(store))


def shrink(store: Store, max_bytes: int) -> None:
    """The least recently used go first."""
    if total_bytes(store) <= max_bytes:
        return
    entries: list[EntryName | OldEntry] = [
        *(name for name in store.names() if os.path.exists(store.folder / name.folder / MANIFEST)),
        *old_entries(store),
    ]
    excess = sum(entry.size for entry in entries) - max_bytes
    for entry in sorted(entries, key=lambda entry: last_use(store.folder / entry.folder)):
        if excess <= 0:
            break
        if remove(store, entry) or (isinstance(entry, EntryName) and is_unreadable(store.folder / entry.folder)):
            excess -= entry.size  # what is not ours to remove must not push our own entries out


def remove(store: Store, entry: EntryName | OldEntry) -> bool:
    """Returns whether it is gone."""
    if isinstance(entry, OldEntry):
        return bool(entry.remove())
    if store.may_remove(entry):
        remove_entry(store.folder / entry.folder)
    return not os.path.exists(store.folder / entry.folder / MANIFEST)
