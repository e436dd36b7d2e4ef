"""Starting a session on a provider, and seeing where its nodes went."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.graph.compare import Array, Arrays
from mxr_cache.graph.limits import NodeId
from mxr_cache.graph.model import ModelFile
from mxr_cache.provider.discovery import load_plugin
from mxr_cache.provider.environment import PROGRAM_VARIABLE, Options, variables, variables_set
from mxr_cache.provider.gpus import entry_of
from mxr_cache.provider.modes import Device, open_session
from mxr_cache.provider.setup import AMDGPU_EP, CPU, DIRECTML, LEVELS, MIGRAPHX_EP, Provider, Setup, Traits
from mxr_cache.system.errors import UserError
from mxr_cache.system.files import short_path
from mxr_cache.system.forks import kept_in_forks

CONFIG_ENTRY = ("ep.", "session.", "optimization.", "mlas.")  # how the keys of session config entries begin
OWN_SESSION = ContextVar("own_session", default=False)  # tells enable() to leave a session alone


def choose_device(provider: Provider) -> tuple[Device, Options]:
    """AMD's plugin puts tensors on the entry's GPU, but runs on the one that device_id names. Keep them in step."""
    device, number = provider.traits.ep_name, provider.index
    if provider.library:
        entries = load_plugin(provider)
        device = entry_of(provider, entries)
        if provider.traits == MIGRAPHX_EP:  # it lists in HIP's order
            number = entries.index(device)
        elif provider.traits != AMDGPU_EP:
            number = 0
        elif "DxgiAdapterNumber" in cast(Any, device).device.metadata:
            number = provider.adapter
    return device, {"device_id": str(number)} if number else {}


def start_session(
    setup: Setup, model: ModelFile, dims: Mapping[str, int], mode: str | None = None, folder: str = "."
) -> Session:
    """Prepare the arguments of a mode's function, and call it. No mode means no cache."""
    settings = ort.SessionOptions()
    for name, size in dims.items():
        settings.add_free_dimension_override_by_name(name, size)
    settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{LEVELS[setup.optimization]}")
    for name, value in setup.settings.items():
        setattr(settings, name, value)
    if setup.traits == DIRECTML:
        settings.enable_mem_pattern = False  # DirectML does not support it
    device, options = choose_device(setup.provider)
    for key, value in setup.options.items():
        if setup.traits == MIGRAPHX_EP:  # options that were meant for amdgpu-ep hold when its back end stands in
            key = key.removeprefix("ep.migraphx.")
            if (key, value.lower()) == ("profile", "migraphx"):
                continue
        if key.startswith(CONFIG_ENTRY):
            settings.add_session_config_entry(key, value)
        else:
            options[key] = value
    source = model if isinstance(model, bytes) else provider_model(model)
    token = OWN_SESSION.set(True)
    try:
        if mode is None:
            return open_session(source, settings, device, options)
        return setup.traits.recipes[mode](source, settings, device, options, folder)
    finally:
        OWN_SESSION.reset(token)


def provider_model(path: Path) -> str:
    require_utf8(path)
    return short_path(path, "mbcs")


def require_utf8(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise UserError(f"The path {path} is not UTF-8, so onnxruntime cannot open it. Rename it.") from None


def open_in(folder: Path | None, mode: str | None, setup: Setup, model: ModelFile, dims: Mapping[str, int]) -> Session:
    """Start a session whose only cache is the folder, if there is one."""
    with own_variables(setup):
        path = provider_path(folder, setup.traits) if folder else ""
        return kept_in_forks(start_session(setup, model, dims, mode, path))


def own_variables(setup: Setup) -> AbstractContextManager[None]:
    """MIGraphX reads its variables while a session is created, and they win over the options."""
    if not setup.traits.cache_variable:
        return nullcontext()
    hidden = [*variables(PROGRAM_VARIABLE), setup.traits.cache_variable, "ORT_MIGRAPHX_FORCE_RECOMPILE"]
    return variables_set(dict.fromkeys(hidden) | setup.variables)


def provider_path(folder: Path, traits: Traits) -> str:
    """A name for the folder that reaches the provider intact. Only MIGraphX on Windows is particular."""
    if sys.platform != "win32" or not traits.is_migraphx:
        return provider_model(folder)
    name = short_path(folder)
    if not name.isascii():  # 8.3 names can be turned off
        with suppress(ValueError):  # it is on another drive
            name = os.path.relpath(folder)
    if not name.isascii():
        raise OSError(f"the provider cannot open {folder}, since its path is not ASCII")
    return name


class Placement(NamedTuple):
    provider_nodes: tuple[NodeId, ...]
    cpu_nodes: tuple[NodeId, ...]
    partitions: int

    @property
    def on_provider(self) -> list[str]:
        """The operator of each node."""
        return [operator for _, operator in self.provider_nodes]

    @property
    def on_cpu(self) -> list[str]:
        return [operator for _, operator in self.cpu_nodes]

    @property
    def all_on_cpu(self) -> bool:
        """An empty record says nothing: older onnxruntime leaves out the nodes of some plugins, such as WebGPU."""
        return bool(self.on_cpu and not self.on_provider)

    def __str__(self) -> str:
        taken, total = len(self.on_provider), len(self.on_provider) + len(self.on_cpu)
        share = f"{taken} of {total} nodes ({100 * taken // max(total, 1)}%) on the provider"
        return f"{share}; left on the CPU: {', '.join(sorted(set(self.on_cpu)))}" if self.on_cpu else share


def placement(session: Session, traits: Traits) -> Placement:
    """Where the nodes went. get_providers() is no help: it lists a provider that took none."""
    taken, left, partitions = [], [], 0
    for part in session.get_provider_graph_assignment_info():
        nodes = [(node.name, node.op_type) for node in part.get_nodes()]
        if part.ep_name == CPU.ep_name and traits != CPU:
            left += nodes
        else:
            taken += nodes
            partitions += 1
    return Placement(tuple(taken), tuple(left), partitions)


def name_outputs(session: Session, values: list[Any]) -> Arrays:
    """One array for each output, or for each item of a sequence or map."""

    def flatten(name: str, value: Any) -> Iterator[tuple[str, Array]]:
        if isinstance(value, list | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from flatten(f"{name}[{key!r}]", item)
        elif value is not None:
            yield name, np.asarray(value)

    return dict(item for o, value in zip(session.get_outputs(), values, strict=True) for item in flatten(o.name, value))
