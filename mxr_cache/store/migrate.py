"""What earlier releases stored. Their programs seed a build, which loads them in place of compiling.

An entry of release 2.0 is like today's, but on MIGraphX its key lacks two parts, and its check was weaker.

An entry of 1.0 to 1.2 is a folder `mxr-<model path>-<key>-<random>`. Its `manifest` holds the key's parts as checksums,
and lists the files that never change. With open dimensions the provider added programs later: from 1.1,
`manifest.shapes` lists those, and says which shape has which. Both files are JSON of the form [checksum, fields].
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import onnxruntime as ort

from mxr_cache.graph.inputs import describe_shapes
from mxr_cache.provider.environment import FILE_SETTING, PRECOMPILE, processor_name
from mxr_cache.provider.identity import ARCHITECTURES, COMPILER, checksum, libraries_beside, plugin_checksums
from mxr_cache.provider.setup import CPU, Setup
from mxr_cache.store.entry import PROGRAM_FILE, Entry, Seed, remove_entry, remove_files
from mxr_cache.store.folder import Store, version_tag
from mxr_cache.store.key import Key
from mxr_cache.system.files import fingerprint, is_link, list_files, matching
from mxr_cache.system.lazy import cached_property

ENTRY_NAME = re.compile(r"mxr-[0-9a-f]{8}-[0-9a-f]{16}-[0-9a-f]{8}")
BOOKKEEPING = re.compile(r"manifest(\.shapes|\.facts|\.checked|\.recorded)?(\.new|\.lock|\.[0-9a-f]{16,})?")
# On Windows the plugin sets this, and children inherited it.
SET_BY_PLUGIN = {"MIGRAPHX_MLIR_USE_SPECIFIC_OPS": "dot,convolution,fused,attention"}


class OldEntry:
    def __init__(self, cache_dir: Path, name: str) -> None:
        self.folder, self.path = name, cache_dir / name

    def read(self, name: str) -> dict[str, Any]:
        """Empty if the file is missing or damaged."""
        with suppress(OSError, ValueError, TypeError, RecursionError):
            seal, fields = json.loads((self.path / name).read_bytes())
            if seal == fingerprint(fields):
                return dict(fields)
        return {}

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return {"key": {}, "data": {}, "files": {}, "open": False} | self.read("manifest")

    @cached_property
    def record(self) -> dict[str, Any]:
        return {"programs": {}, "shapes": {}, "copies": []} | self.read("manifest.shapes")

    def our_files(self) -> dict[str, int]:
        """Their sizes. Anything else in the folder is the user's."""
        listed, files = {*self.manifest["files"], *self.record["copies"]}, list_files(self.path)
        ours = (name for name in files if name in listed or PROGRAM_FILE.fullmatch(name) or BOOKKEEPING.fullmatch(name))
        return {name: files[name][0] for name in ours}

    @cached_property
    def size(self) -> int:
        return sum(self.our_files().values())

    @property
    def content(self) -> tuple[str, dict[str, str]]:
        """The checksums of the model and of its external data, as in a Key."""
        return self.manifest["key"].get("model", ""), self.manifest["data"]

    @property
    def version(self) -> str:
        return version_tag(*self.content)

    def is_for(self, model_path: str) -> bool:
        return self.folder.startswith(f"mxr-{fingerprint(os.path.normcase(model_path))[:8]}-")

    def remove(self) -> int:
        """Returns the bytes that were freed."""
        marks = [f"manifest.used/{mark.name}/-" for mark in self.path.glob("manifest.used/*.mxr")]  # empty folders
        names = sorted(self.our_files(), key=lambda name: name.startswith("manifest"))
        return remove_files(self.path, [*names, *marks, "manifest.used/-"])

    def programs(self) -> dict[str, str | None]:
        """Those that were added for input shapes, and their checksums. Release 1.0 recorded none."""
        if not self.manifest["open"]:
            return {}
        if any(os.path.exists(self.path / f"manifest.{sign}") for sign in ("shapes", "recorded", "facts", "lock")):
            return dict(self.record["programs"])
        return dict.fromkeys(set(matching(self.our_files(), "*.mxr")) - self.manifest["files"].keys())

    def seeds(self, shapes: Mapping[str, list[int]]) -> dict[str, Seed]:
        """The files that these input shapes may need."""
        files = {name: seal for name, seal in self.manifest["files"].items() if PROGRAM_FILE.fullmatch(name)}
        programs, owners = self.programs(), self.record["shapes"]
        unowned = programs.keys() - {name for names in owners.values() for name in names or ()}
        shape = describe_shapes(dict(sorted(shapes.items())))
        if self.manifest["open"] and shape not in owners and not unowned:
            return {}
        if owners.get(shape) and all(len(names or ()) <= 1 for names in owners.values()):  # no shape needs another's
            programs = {name: seal for name, seal in programs.items() if name in {*owners[shape], *unowned}}
        seeds = {name: Seed(self.path / name, seal) for name, seal in (files | programs).items()}
        return {name: seed for name, seed in seeds.items() if os.path.exists(seed.path)}

    def has_programs(self) -> bool:
        return bool(self.programs()) or not self.manifest["open"]

    def retire(self, successor: Entry, partitions: int) -> None:
        """Remove what the new entry has taken over, unless another shape may need it too."""
        taken = list(successor.manifest.files)
        if not self.manifest["open"]:
            self.remove()
        elif partitions == len(taken) == 1:
            remove_files(self.path, taken)
            if not matching(self.our_files(), "*.mxr"):
                self.remove()


def old_entries(store: Store) -> list[OldEntry]:
    names = [name for name in store.listing if name[12:13] == "-" and ENTRY_NAME.fullmatch(name)]
    return [OldEntry(store.folder, name) for name in names if not is_link(store.folder / name)]


def predecessors(store: Store, key: Key, setup: Setup) -> Iterator[OldEntry]:
    """The old entries of this model and setup."""
    for entry in old_entries(store):
        if entry.content == (key.model, key.data):
            spellings = old_key(setup, key.setup["dimensions"], entry.read("manifest.facts").get("processor", ""))
            if all(entry.manifest["key"].get(part) in map(fingerprint, values) for part, values in spellings.items()):
                yield entry


class Seeds(NamedTuple):
    files: dict[str, Seed]
    retire: Callable[[Entry, int], object]  # to be called with their successor, and its number of partitions


def entries_of_2_0(store: Store, key: Key) -> list[Entry]:
    """Of this model and setup, for any shapes. Where the key has not changed, they need no migration."""
    setup = {part: value for part, value in key.setup.items() if part not in (COMPILER, ARCHITECTURES)}
    wanted, entries = replace(key, setup=setup, shapes={}), store.of_model(key.model) if setup != key.setup else ()
    return [entry for entry in entries if replace(entry.manifest.key, shapes={}) == wanted]


def has_old_programs(store: Store, key: Key, setup: Setup) -> bool:
    return bool(entries_of_2_0(store, key)) or any(old.has_programs() for old in predecessors(store, key, setup))


def old_seeds(store: Store, key: Key, setup: Setup) -> Seeds | None:
    for entry in entries_of_2_0(store, key):
        if entry.manifest.key.shapes == key.shapes:
            files = {name: Seed(entry.folder / name, seal) for name, (_, seal) in entry.manifest.files.items()}
            return Seeds(files, lambda *_, folder=entry.folder: remove_entry(folder))
    for old in predecessors(store, key, setup):
        files = old.seeds(key.shapes)
        if setup.traits.is_migraphx:  # release 1.0 stored a context model too for migraphx-backend
            files = {name: files[name] for name in matching(files, "*.mxr")}
        if files:
            return Seeds(files, old.retire)
    return None


def old_key(setup: Setup, dims: Mapping[str, int], recorded_processor: str) -> dict[str, list[object]]:
    """Each part of the key, in every way that a release has spelled it."""
    provider, variables = setup.provider, setup.variables
    named = [Path(value) for name, value in (setup.options | variables).items() if FILE_SETTING.search(name)]
    names = [provider.traits.name]
    if provider.library and "migraphx-backend" in provider.library.name:
        names.append("plugin")
    simd = cast(Any, np.show_config("dicts")).get("SIMD Extensions", {})
    processors = [f"{processor_name()} ({' '.join(simd.get('found') or simd.get('baseline', []))})"]
    if setup.traits != CPU and recorded_processor:  # a GPU's program does not depend on it
        processors.append(recorded_processor)
    machines = [[cpu if setup.traits == CPU else provider.device, cpu, sys.platform] for cpu in processors]
    numbers = {provider.index, provider.position, provider.listed} if provider.library else {provider.index}
    devices: list[object] = [[number, *machine] for number in numbers for machine in machines]
    if provider.substitute_for == 0:
        devices += [[provider.index, *machine, "in place of device 0"] for machine in machines]
    users = dict(variables.items() - {(PRECOMPILE, "1")})  # that one may be of our setting
    not_the_plugins = dict(users.items() - SET_BY_PLUGIN.items())
    libraries = [(path.name, path.stat().st_size) for path in libraries_beside(provider.library) if path.is_file()]
    return {
        "format": [1],
        "dimensions": [sorted((name, str(size)) for name, size in dims.items())],
        "options": [[sorted(setup.options.items()), [checksum(file) for file in named if os.path.isfile(file)]]],
        "optimization level": [setup.optimization],
        "environment": [variables, users, not_the_plugins, SET_BY_PLUGIN | not_the_plugins],
        "provider": [[name, list(plugin_checksums(provider).values())] for name in names],
        "provider's libraries": [libraries],
        "device": devices,
        "onnxruntime": [[ort.__version__, ort.get_build_info()]],
    }
