"""What an application and its builder say to each other."""

import io
import os
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from mxr_cache.building.proof import Proof
from mxr_cache.building.request import Request
from mxr_cache.graph.feeds import Inputs
from mxr_cache.graph.padding import Dimension
from mxr_cache.provider.search import Search
from mxr_cache.provider.setup import Provider
from mxr_cache.store.source import Source
from mxr_cache.system.errors import UserError


@dataclass(frozen=True)
class Job:
    request: Request
    source: Source
    search: Search
    provider: Provider | None  # if the application knows it
    inputs: Inputs  # the caller's, unpadded
    dimensions: list[Dimension]  # along which they may be padded
    proofs: dict[Dimension, Proof]
    has_open_shapes: bool
    spare_folder: Path | None  # the application's, where the cache cannot be written


@dataclass
class Outcome:
    provider: Provider | UserError | None = None  # what the search for the GPU ended in
    proofs: dict[Dimension, Proof] = field(default_factory=dict)
    error: UserError | None = None
    is_stored: bool = False
    is_for_any_shapes: bool = False  # the error


def bundle() -> Path | None:
    """PyInstaller's folder. A one-file application and its builder each unpack their own, so paths in it must move."""
    folder = getattr(sys, "_MEIPASS", None)
    return Path(os.path.realpath(folder)) if folder else None


class Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        if (
            isinstance(value, Path)
            and (folder := bundle())
            and Path(os.path.realpath(value.parent)).is_relative_to(folder)
        ):
            return os.path.relpath(Path(os.path.realpath(value.parent), value.name), folder)
        return None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Path:
        return (bundle() or Path()) / name


def encode(message: object) -> bytes:
    content = io.BytesIO()
    Pickler(content, protocol=5).dump(message)
    return content.getvalue()


def messages(pipe: IO[bytes]) -> Iterator[Any]:
    """Until the other side has closed the pipe, or has died in the middle of one."""
    while True:
        try:
            yield Unpickler(pipe).load()
        except (EOFError, OSError, pickle.UnpicklingError):
            return
