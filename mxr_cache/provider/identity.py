"""All that a setup adds to a key: the plugin, the compiler, the GPU and the options."""

import ctypes
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort

from mxr_cache.provider.advice import advise
from mxr_cache.provider.discovery import load_plugin
from mxr_cache.provider.environment import FILE_SETTING, PRECOMPILE
from mxr_cache.provider.machine import architectures
from mxr_cache.provider.setup import Provider, Setup
from mxr_cache.system.errors import KEYWORDS, UserError
from mxr_cache.system.files import digest, digest_of_start, stamp

# The plugin sets these for its whole process, so a worker that the application starts inherits them.
SET_BY_PLUGIN = {
    "MIGRAPHX_MLIR_USE_SPECIFIC_OPS": "dot,convolution,fused,attention",
    "MIGRAPHX_ENABLE_INT4_GEMV": "1",
    "MIGRAPHX_SHARE_LITERALS": "1",
}
MIGRAPHX_INTERFACE = "libmigraphx_c.so.3"
LEAVES_PROGRAM_ALONE = re.compile(f"MIGRAPHX_(TRACE|TIME)_|{PRECOMPILE}")
COMPILER, ARCHITECTURES = "compiler", "GPU architectures"  # parts of a setup that only MIGraphX has


def describe_setup(setup: Setup, dims: Mapping[str, int]) -> dict[str, Any]:
    provider = setup.provider
    variables = {
        name: value
        for name, value in setup.variables.items()
        if value != SET_BY_PLUGIN.get(name) and not LEAVES_PROGRAM_ALONE.match(name)
    }
    named = [Path(value) for name, value in (setup.options | variables).items() if FILE_SETTING.search(name)]
    in_place_of = "" if provider.substitute_for is None else f", in place of device {provider.substitute_for}"
    return {
        "provider": provider.traits.name,
        "plugin": plugin_checksums(provider),
        "plugin's libraries": {path.name: path.stat().st_size for path in libraries_used(provider) if path.is_file()},
        "device": f"{provider.index}: {provider.device}{in_place_of}",
        "onnxruntime": f"{ort.__version__} on {sys.platform}, {ort.get_build_info()}",
        "options": setup.options,
        "variables": variables,
        "files that options name": {file.name: checksum(file) for file in named if os.path.isfile(file)},
        "dimensions": dict(dims),
        "optimization level": setup.optimization,
    } | (describe_compiler(provider) if provider.traits.is_migraphx else {})


def describe_compiler(provider: Provider) -> dict[str, Any]:
    """A library's first pages hold its build id or date. The built-in provider names no GPU, so ask the system."""
    libraries = [path for path in (*libraries_used(provider), *compiler_libraries(provider)) if path.is_file()]
    return {
        COMPILER: {path.name: f"{path.stat().st_size} bytes, {digest_of_start(path)}" for path in libraries},
        ARCHITECTURES: [] if provider.library else architectures(),
    }


def compiler_libraries(provider: Provider) -> list[Path]:
    """On Linux, the compiler lies in migraphx/lib beside the small library of its C interface."""
    if not provider.library and sys.platform == "linux":  # the built-in provider loads it only with its first session
        with suppress(OSError):
            ctypes.CDLL(MIGRAPHX_INTERFACE)
    folders = loaded_migraphx() or ([] if provider.library else [Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib")])
    return [
        path for folder in folders for place in (folder, folder / "migraphx/lib") for path in place.glob("libmigraphx*")
    ]


def loaded_migraphx() -> list[Path]:
    """The folder of the MIGraphX that this process has loaded, if it has."""
    with suppress(OSError):
        loaded = re.findall(rb"(/.*)/libmigraphx_c\.so", Path("/proc/self/maps").read_bytes())
        return [Path(os.fsdecode(folder)) for folder in loaded[:1]]
    return []


def plugin_checksums(provider: Provider) -> dict[str, str]:
    """Of its library and its back ends. The other libraries are too large to read at every start."""
    beside = libraries_beside(provider.library)
    return {path.name: checksum(path) for path in beside if path == provider.library or "-backend." in path.name}


def libraries_beside(library: Path | None) -> list[Path]:
    return sorted({library, *library.parent.glob("*.dll"), *library.parent.glob("*.so*")}) if library else []


def libraries_used(provider: Provider) -> list[Path]:
    """On Windows, MIGraphX lies beside the plugin. On Linux it may be ROCm's, so see which one was loaded."""
    found = libraries_beside(provider.library)
    if provider.traits.name == "amdgpu":
        try:
            load_plugin(provider)
        except Exception as error:  # onnxruntime's errors have no common base
            raise UserError(f"The plugin will not load: {advise(error, argument_names=KEYWORDS)}") from error
        found += [path for folder in loaded_migraphx() for path in sorted(folder.glob("libmigraphx*"))]
    return found


def checksum(path: Path) -> str:
    return checksum_at(path, stamp(path))


@cache
def checksum_at(path: Path, version: tuple[int, ...]) -> str:
    return digest(path)
