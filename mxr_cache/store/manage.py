"""What `list` and `clear` do with a cache folder."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mxr_cache.provider.identity import checksum
from mxr_cache.store import migrate, usage
from mxr_cache.store.entry import MANIFEST, Damaged, Manifest, Unreadable, last_use, remove_entry
from mxr_cache.store.folder import ENTRY_NAME, WORK, Store
from mxr_cache.store.key import PADDING_PROOF, PROGRAM, Key
from mxr_cache.system.errors import UserError
from mxr_cache.system.files import fingerprint, is_link


class Row(NamedTuple):
    kind: str
    model: str
    shapes: dict[str, list[int]]
    provider: str
    size: int
    last_use: float
    facts: tuple[str, ...] = ()  # what tells it from other entries of its model


def is_entry(folder: Path) -> bool:
    return bool(ENTRY_NAME.fullmatch(folder.name) or migrate.ENTRY_NAME.fullmatch(folder.name))


def open_store(folder: Path) -> Store:
    """A folder that does not exist yet is an empty cache."""
    cure = "Give --cache-dir the folder that cached_session() or enable() uses"
    try:
        names = os.listdir(folder) if os.path.lexists(folder) else []
    except OSError as error:
        raise UserError(f"The cache folder {folder} cannot be read: {error.strerror}. {cure}.") from None
    if names and not {WORK, usage.FOLDER} & {*names} and not any(is_entry(folder / name) for name in names):
        raise UserError(f"{folder} is not a cache of ours: it holds other files, and no entry. {cure}.")
    return Store(folder)


def read_manifest(folder: Path) -> Manifest | None:
    """None for a damaged entry. Unlike a lookup, this removes nothing."""
    try:
        return None if is_link(folder) else Manifest.read(folder)
    except (Damaged, Unreadable):
        return None


def rows(store: Store) -> list[Row]:
    """The most recently used first."""
    found = []
    for folder in (store.folder / name.folder for name in store.names()):
        with suppress(OSError):  # it has just been evicted
            if manifest := read_manifest(folder):
                key, model = manifest.key, manifest.model_path or "(given as bytes)"
                size = sum(size for size, _ in manifest.files.values()) + (folder / MANIFEST).stat().st_size
                provider = key.setup.get("provider", "")
                kind = "padding refused" if key.kind == PADDING_PROOF and manifest.failure else key.kind
                found.append(Row(kind, model, key.shapes, provider, size, last_use(folder), tuple(facts_of(key))))
    for old in migrate.old_entries(store):
        if old.size:
            found.append(Row(PROGRAM, f"(of release 1.x: {old.folder})", {}, "unknown", old.size, last_use(old.path)))
    return sorted(found, key=lambda row: -row.last_use)


def facts_of(key: Key) -> Iterator[str]:
    """The key in short words. What the user has set is spelt out, and what is long becomes a checksum."""
    yield f"weights {fingerprint([key.model, key.data])[:6]}"
    if key.kind == PADDING_PROOF:
        yield from (f"{name} axis {axis} ({key.setup['as']})" for name, axis, _ in key.setup["padded"][:1])
    if key.kind != PROGRAM and key.shapes:
        yield from (f"{name} {shape}" for name, shape in key.shapes.items())
    for part, value in key.setup.items():
        if part in ("options", "variables", "dimensions"):
            yield from (f"{name}={setting}" for name, setting in value.items())
        elif part in ("provider", "padded", "as"):
            continue
        elif isinstance(value, str):
            yield f"{part} {value}" if len(value) <= 60 else f"{part} {value.split()[0]} ({fingerprint(value)[:6]})"
        elif value:
            yield f"{part} {fingerprint(value)[:6]}"


def is_for(manifest: Manifest, model: Path) -> bool:
    same_path = os.path.normcase(manifest.model_path) == os.path.normcase(os.path.normpath(model))
    return same_path or has_content(model, manifest.key.model, manifest.key.data)


def counts_for(record: usage.Record, model: Path) -> bool:
    return os.path.normcase(record.model) == os.path.normcase(os.path.normpath(model)) or has_content(
        model, record.checksum, {}
    )


def has_content(model: Path, stored: str, data: dict[str, str]) -> bool:
    with suppress(OSError):
        if fingerprint([model.name, checksum(model)]) == stored:
            return all(checksum(model.parent / name) == seal for name, seal in data.items())
    return False


def remove_entries(store: Store, model: Path | None) -> int:
    """Those that were made for this path or for the file that is there now, or else all. Returns the bytes freed.

    It is safe beside running applications: what they have loaded is in memory, and a build is no entry yet.
    """
    chosen = [store.folder / name.folder for name in store.names() if store.may_remove(name)]
    old, records = migrate.old_entries(store), usage.all_files(store.folder)
    if model:
        own = {file.stem for file in records if (record := usage.read_record(file)) and counts_for(record, model)}
        records = [file for file in records if file.stem in own]
        chosen = [folder for folder in chosen if (manifest := read_manifest(folder)) and is_for(manifest, model)]
        old = [entry for entry in old if entry.is_for(os.path.normpath(model)) or has_content(model, *entry.content)]
        if not (model.is_file() or chosen or old or records):
            raise UserError(f"There is no model {model}, and no entry was made for that path. `list` shows the paths.")
    freed = sum(map(remove_entry, chosen)) + sum(entry.remove() for entry in old)
    for file in records:
        with suppress(OSError):
            file.unlink()
    store.sweep()
    if left := [folder for folder in chosen if os.path.exists(folder / MANIFEST)]:
        raise UserError(
            f"{len(left)} of the entries could not be removed, such as {left[0]}. Check that you may write there, and "
            "on Windows close the applications that use them. Only a later release can remove its own."
        )
    return freed
