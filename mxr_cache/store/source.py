"""The model as it was when the session was opened, for the loads and compiles that come later."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import xxhash

from mxr_cache.graph.model import (
    LOCATION,
    Model,
    ModelFile,
    Signature,
    check_model_file,
    external_data_names,
    read_source_model,
    size_of,
)
from mxr_cache.store.entry import COPIES, Manifest, keep_as_private
from mxr_cache.store.evict import total_bytes
from mxr_cache.store.folder import Store, has_room, version_tag
from mxr_cache.store.key import MODEL_COPY, PROGRAM, Key
from mxr_cache.store.migrate import old_entries
from mxr_cache.system.errors import ModelChanged
from mxr_cache.system.files import Watch, copy_files, fingerprint, is_link, stamp
from mxr_cache.system.lazy import cached_property
from mxr_cache.system.process import T

GONE = "The model has changed since this session was opened, and the cache has no copy of it. Open a new session."


class Source:
    def __init__(self, model: ModelFile, store: Store, data_folder: Path | None = None) -> None:
        check_model_file(model)
        self.file, self.store, self.data_folder = model, store, data_folder
        self.path = os.path.normpath(model) if isinstance(model, Path) else ""
        self.watch = Watch()
        self.files: dict[str, Path] = {}  # by name: the model, then its external data
        self.copy: tuple[Path, Watch] | None = None
        if isinstance(model, Path):
            # A link to its folder may be flipped later. One to the file stays, since programs are named after it.
            self.file = self.files[model.name] = Path(os.path.realpath(model.parent), model.name)
            self.checksum = fingerprint([model.name, self.watch.add(self.file)])
        else:
            self.checksum = xxhash.xxh3_128_hexdigest(model)
        manifests = (entry.manifest for entry in store.of_model(self.checksum))
        self.known = next((m for m in manifests if m.key.kind == PROGRAM), None)  # only that is sure to list all data
        self.data: dict[str, str] = {}
        if isinstance(self.file, Path):
            for name in self.known.key.data if self.known else external_data_names(self.file):
                if os.path.isfile(file := self.file.parent / name):
                    self.files[name], self.data[name] = file, self.watch.add(file)
        elif not self.known and LOCATION.search(self.file):
            read_source_model(self.file)  # which refuses external data: onnxruntime would take the working directory's
        self.size = sum(map(size_of, self.files.values())) or size_of(model)

    @cached_property
    def model(self) -> Model:
        """Parsed, which a hit never needs."""
        return self.use(partial(read_source_model, data_folder=self.data_folder))

    @property
    def signature(self) -> Signature:
        """As the model declares it."""
        return (self.known and self.known.signature) or self.model.signature

    @property
    def version(self) -> str:
        return version_tag(self.checksum, self.data)

    @property
    def copy_key(self) -> Key:
        return Key(self.checksum, self.data, kind=MODEL_COPY)

    def use(self, read: Callable[[ModelFile], T]) -> T:
        """Call `read` on the model, and again if anything touched the files meanwhile. Raises ModelChanged."""
        for _ in range(3):
            file, watch = self.locate()
            before = dict(watch.stamps)
            try:
                result = read(file)
            except Exception:
                if before == {path: stamp(path) for path in before}:
                    raise
            else:
                if before == {path: stamp(path) for path in before}:
                    return result
        raise ModelChanged

    def locate(self) -> tuple[ModelFile, Watch]:
        """The original or the stored copy. A session reads external data again later, so for that prefer the copy."""
        if not self.data and self.watch.unchanged():
            return self.file, self.watch
        if not (self.copy and self.copy[1].unchanged()):
            self.copy = self.find_copy()
        if self.copy:
            return self.copy
        if self.watch.unchanged():
            return self.file, self.watch
        raise ModelChanged(GONE)

    def find_copy(self) -> tuple[Path, Watch] | None:
        for entry in self.store.find(self.copy_key):
            watch, copies = Watch(), [entry.folder / COPIES / name for name in self.files]
            with suppress(OSError):
                if list(map(watch.add, copies)) == [self.watch.digests[file] for file in self.files.values()]:
                    return copies[0], watch
            self.store.reject(entry.folder, "it is damaged")
        return None

    def copy_into(self, folder: Path) -> ModelFile:
        """A private copy, which nothing can change during a long compile."""

        def copy(file: ModelFile) -> ModelFile:
            if not isinstance(file, Path):
                return file
            copy_files(self.files, file.parent, folder / COPIES)
            return folder / COPIES / file.name

        return self.use(copy)

    def keep_entries_private(self) -> None:
        """The model may have been made private since they were stored, and each holds its weights."""
        names = [name.folder for name in self.store.names(f"-{self.version}-")]
        names += [old.folder for old in old_entries(self.store) if old.content == (self.checksum, self.data)]
        for folder in (self.store.folder / name for name in names):
            if not is_link(folder):
                keep_as_private(folder, self.files.values())

    def keep_copy(self, max_bytes: int | None) -> None:
        """So that new shapes can be compiled after the model has changed. A copy must push out no program."""
        for entry in self.store.find(self.copy_key):
            return entry.mark_used()
        may_add = max_bytes is None or total_bytes(self.store) + self.size <= max_bytes
        with suppress(OSError):
            if self.files and may_add and has_room(self.store.work_folder(), 3 * self.size):
                lock = self.store.lock(self.checksum)
                if not lock.acquire():  # another process is storing it
                    return
                try:
                    self.store_copy()
                finally:
                    lock.release()

    def store_copy(self) -> None:
        self.store.refresh()
        if not any(self.store.find(self.copy_key)):
            with self.store.temporary() as work:
                manifest = Manifest(self.copy_key, self.path, self.model.signature)
                self.copy_into(work / "entry")
                self.store.publish(work / "entry", manifest, self.files.values())
