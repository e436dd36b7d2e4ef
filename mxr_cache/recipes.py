"""The with_* recipes for applications: each caching mode, in a subfolder that is named after what it is for."""

import hashlib
import json
import os
import re
from functools import partial
from pathlib import Path

from onnxruntime import SessionOptions as Settings
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.model import external_data_names
from mxr_cache.provider.environment import CACHE_DIR_VARIABLE, Options, variables, variables_set
from mxr_cache.provider.modes import Device, Recipe, library_name, open_dml_export, open_epcontext, open_optimized_model
from mxr_cache.provider.setup import BUILT_IN, MIGRAPHX_EP, Traits

Folder = str | os.PathLike[str]


def subfolder(model: Folder, options: Options, folder: Folder) -> str:
    """The provider's file names cover neither the weights nor the options, so the folder's name must."""
    checksum, path = hashlib.sha256(), Path(model)
    for file in [path, *(path.parent / name for name in external_data_names(path))]:
        with open(file, "rb") as content:
            checksum.update(hashlib.file_digest(content, "sha256").digest())
    found = variables(re.compile(f"(?!{CACHE_DIR_VARIABLE}$)ORT_MIGRAPHX_"))
    checksum.update(json.dumps([options, found], sort_keys=True).encode())
    return os.path.join(folder, checksum.hexdigest()[:16])


def follow(
    recipe: Recipe, model: Folder, settings: Settings, device: Device, options: Options, folder: Folder
) -> Session:
    leftovers = [str(traits.cache_variable) for traits in (MIGRAPHX_EP, BUILT_IN)]  # they would overrule the folder
    with variables_set(dict.fromkeys(leftovers)):
        return recipe(os.fspath(model), settings, device, options, subfolder(model, options, folder))


def migraphx_traits(device: Device) -> Traits:
    return BUILT_IN if isinstance(device, str) else MIGRAPHX_EP


def with_cache_dir(model: Folder, settings: Settings, device: Device, options: Options, folder: Folder) -> Session:
    """The provider keeps one .mxr file for each input shape."""
    return follow(migraphx_traits(device).recipes["cache_dir"], model, settings, device, options, folder)


def with_env_var(model: Folder, settings: Settings, device: Device, options: Options, folder: Folder) -> Session:
    """The same cache, through the provider's variable, which is then put back. The path must have no space."""
    return follow(migraphx_traits(device).recipes["env_var"], model, settings, device, options, folder)


def with_epcontext(
    model: Folder, settings: Settings, device: Device, options: Options, folder: Folder, embed: bool = False
) -> Session:
    """Compile once into a context model, and then open that. Pin every dimension, and give each size a folder."""
    recipe = partial(open_epcontext, embed=embed, amd=bool(re.search("amdgpu|migraphx", library_name(device))))
    return follow(recipe, model, settings, device, options, folder)


def with_optimized_model(
    model: Folder, settings: Settings, device: Device, options: Options, folder: Folder
) -> Session:
    """The CPU provider's cache: the optimized graph, which suits only this processor."""
    return follow(open_optimized_model, model, settings, device, options, folder)


def with_dml_export(model: Folder, settings: Settings, device: Device, options: Options, folder: Folder) -> Session:
    """DirectML writes its graph under the working directory, whatever `folder` says. Nothing loads it back."""
    return open_dml_export(os.fspath(model), settings, device, options, os.fspath(folder))
