"""The model as it was when it was opened, for the sessions and compiles that come later."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mxr_cache.errors import ModelChanged
from mxr_cache.files import Checksums, Watch, remove_empty_folders
from mxr_cache.model import Model

COPIES = "source"  # the folder in an entry


class Source:
    def __init__(self, model: Path, data: Iterable[str], watch: Watch, data_folder: Path | None = None) -> None:
        self.model = model
        self.data = {name: (data_folder or model.parent) / name for name in data}
        self.originals = {model.name: model} | self.data
        self.digests = {name: watch.digest(path) for name, path in self.originals.items()}
        self.size = sum(path.stat().st_size for path in self.originals.values())
        self.checksums = Checksums(watch)
        self.described: Model | None = None  # by the first compile, which spares the later ones the parsing

    @property
    def copy_names(self) -> list[str]:
        return [f"{COPIES}/{name}" for name in self.originals]

    def copies_in(self, entry: Path) -> dict[str, Path]:
        return {name: entry / COPIES / name for name in self.originals}

    def is_in(self, files: dict[str, Path]) -> bool:
        return all(self.checksums.of(path) == self.digests[name] for name, path in files.items())

    @contextmanager
    def held(self, entry: Path | None, copy_first: bool = True) -> Iterator[tuple[Path, Watch]]:
        """The model's path: the entry's copy's or the original's, if intact. Nothing may touch it during the block.

        With it comes a watch on the external data, which a session reads again when it compiles in run().
        """
        places = [self.copies_in(entry), self.originals] if entry else [self.originals]
        for files in places if copy_first else reversed(places):
            watch = Watch(*files.values())
            if self.is_in(files):
                yield files[self.model.name], Watch(*(files[name] for name in self.data))
                return watch.require_still()
        raise ModelChanged

    @contextmanager
    def copied(self, entry: Path, may_copy: bool = True) -> Iterator[Path]:
        """As held(), for a compile: from a copy where there is room, so that a touch of the original costs nothing."""
        if self.data or (may_copy and shutil.disk_usage(entry).free > 3 * self.size):
            with suppress(OSError):
                self.copy_to(entry)
        with self.held(entry) as (path, _):
            yield path

    def copy_to(self, entry: Path) -> None:
        for name, copy in self.copies_in(entry).items():
            if not self.is_in({name: copy}):
                copy.unlink(missing_ok=True)  # a session may have it mapped
                for folder in reversed(Path(COPIES, name).parents[:-1]):  # never the entry itself, once it is deleted
                    (entry / folder).mkdir(exist_ok=True)
                shutil.copyfile(self.originals[name], copy)

    def remove_copies(self, entry: Path) -> None:
        for name in self.copy_names:
            with suppress(OSError):
                (entry / name).unlink()
        remove_empty_folders(entry, self.copy_names)
