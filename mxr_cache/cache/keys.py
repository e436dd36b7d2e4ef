"""What an entry's key covers. Stored keys depend on every detail here."""

import itertools
import os
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import onnxruntime as ort

from mxr_cache.environment import FILE_SETTING, processor
from mxr_cache.files import Watch, digest, fingerprint, stamp
from mxr_cache.providers import OTHER_PLUGIN, Provider, Setup

FORMAT = 1
SET_BY_PLUGIN = {"MIGRAPHX_MLIR_USE_SPECIFIC_OPS": "dot,convolution,fused,attention"}  # on Windows; children inherit it
Key = dict[str, str]


@cache
def library_digest(path: Path, version: tuple[int, ...]) -> str:
    return digest(path)


def libraries_beside(library: Path | None) -> list[Path]:
    return sorted({library, *library.parent.glob("*.dll"), *library.parent.glob("*.so*")}) if library else []


def provider_parts(provider: Provider) -> list[str]:
    """The key's part for a provider, and the one from when migraphx-backend passed for another vendor's plugin."""
    own = [path for path in libraries_beside(provider.library) if path == provider.library or "-backend." in path.name]
    digests = [library_digest(path, stamp(path)) for path in own]
    names = [provider.traits.name]
    if provider.library and "migraphx-backend" in provider.library.name:
        names.append(OTHER_PLUGIN.name)
    return [fingerprint([name, digests]) for name in names]


def model_part(model: Path, watch: Watch) -> str:
    return fingerprint([model.name, watch.digest(model)])


def cache_keys(setup: Setup, model: str, dims: Mapping[str, int], watch: Watch) -> list[Key]:
    """All that changes the program, except external data: the manifest lists that, so a hit need not parse.

    `model` is a model_part(). The first key is the one to store under. The others are how earlier releases may have
    spelled the same setup.
    """
    provider, environment = setup.provider, setup.variables
    named = [Path(value) for name, value in (setup.options | environment).items() if FILE_SETTING.search(name)]
    machine = [provider.device, processor(), sys.platform]
    spellings: dict[str, list[object]] = {
        "format": [FORMAT],
        "dimensions": [sorted((name, str(size)) for name, size in dims.items())],
        "options": [[sorted(setup.options.items()), [watch.digest(file) for file in named if os.path.isfile(file)]]],
        "optimization level": [setup.optimization],
        "environment": [environment],
        "provider's libraries": [
            [(p.name, p.stat().st_size) for p in libraries_beside(provider.library) if p.is_file()]
        ],
        "device": [[provider.index, *machine]],
        "onnxruntime": [[ort.__version__, ort.get_build_info()]],
    }
    if provider.substitute:  # or a call for device 0 would find what was stored for another device
        spellings["device"] = [[provider.index, *machine, "in place of device 0"]]
    elif provider.library:
        spellings["device"] += [[n, *machine] for n in {provider.position, provider.listed} - {provider.index}]
    if sys.platform == "win32" and provider.traits.name == "amdgpu":
        own = dict(environment.items() - SET_BY_PLUGIN.items())
        spellings["environment"] = [own, SET_BY_PLUGIN | own]
    parts = {name: list(map(fingerprint, values)) for name, values in spellings.items()}
    parts |= {"provider": provider_parts(provider), "model": [model]}
    return [dict(zip(parts, choice, strict=True)) for choice in itertools.product(*parts.values())]
