"""What one try at opening a model is looking for."""

import os
from collections.abc import Iterable
from pathlib import Path

from mxr_cache.cache.entries import FACTS, MANIFEST, Facts, Manifest, entries, owner_of, read_facts, read_manifest
from mxr_cache.cache.keys import cache_keys, model_part
from mxr_cache.cache.request import Request
from mxr_cache.environment import processor
from mxr_cache.errors import KEYWORDS, Uncacheable
from mxr_cache.files import Watch, can_write, fingerprint
from mxr_cache.model import Model, check_dims, check_model_file, read_source_model
from mxr_cache.providers import CPU, DATA_FOLDER, Setup


class Lookup:
    """It holds only if the watched files hold still."""

    def __init__(self, request: Request, setup: Setup, watch: Watch, guess: bool = False) -> None:
        """With `guess`, look for the version of the model that was used last, and hash the model during the load."""
        self.request, self.setup, self.watch = request, setup, watch
        self.model = real_model(request.model)
        watch.add(self.model)
        check_model_file(self.model)
        if not setup.traits.safe:
            raise Uncacheable(f"the provider {setup.traits.name} has no cache")
        if bypass := setup.cache_bypass():
            raise Uncacheable(f"the option {bypass} turns the cache off")
        self.owner = f"mxr-{fingerprint(os.path.normcase(os.path.normpath(request.model)))[:8]}"
        last = next(filter(None, map(read_manifest, entries(request.cache_dir, self.owner))), None) if guess else None
        version = last.key.get("model", "") if last else model_part(self.model, watch)
        self.keys = cache_keys(setup, version, request.dims, watch)
        self.rejected: dict[Path, str] = {}  # entries for these keys that would not open, and why

    def candidates(self) -> list[Path]:
        found = [e for key in self.keys for e in entries(self.request.cache_dir, f"mxr-*-{fingerprint(key)[:16]}")]
        return sorted(found, key=lambda entry: not can_write(entry / MANIFEST))  # our own before another user's

    def fits(self, manifest: Manifest) -> bool:
        keys = self.keys[:1] if FACTS in manifest.files else self.keys  # the others are for earlier releases' entries
        return manifest.key in keys and self.data_digests(manifest.data) == manifest.data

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

    def why_missing(self) -> str:
        """Against the last entry of this path, or failing that of this model, as in a cache from another PC."""
        if self.rejected:
            return next(iter(self.rejected.values()))
        key = self.keys[0]
        stored = [(entry, manifest) for entry in entries(self.request.cache_dir) if (manifest := read_manifest(entry))]
        ours = [pair for pair in stored if owner_of(pair[0]) == self.owner]
        for entry, manifest in ours or [pair for pair in stored if pair[1].key.get("model") == key["model"]]:
            changed = [part for part, value in key.items() if value != manifest.key.get(part)]
            changed = [self.machine_change(read_facts(entry)) if part == "device" else part for part in changed]
            return f"changed: {', '.join(changed) or 'external data'}"
        return "no entry for this model yet"

    def machine_change(self, facts: Facts | None) -> str:
        if not facts:
            return "processor" if self.setup.traits == CPU else "device or processor"
        if facts.processor == processor():
            return "device"
        gpu = "device, " if facts.gpu != self.setup.provider.device and self.setup.traits != CPU else ""
        return f"{gpu}processor (it was {facts.processor})"


def real_model(path: Path) -> Path:
    """A link to its folder may be flipped later. One to the file stays, since programs are named after it."""
    return Path(os.path.realpath(path.parent), path.name)
