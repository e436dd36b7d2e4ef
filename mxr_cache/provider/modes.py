"""The caching modes. Each function opens a session whose cache is exactly the folder that it is given."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort
from onnxruntime import SessionOptions as Settings
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.graph.model import check_model_file, parse_model
from mxr_cache.provider.environment import CACHE_DIR_VARIABLE, Options, process_lock, variables_set

Device = Any  # one of ort.get_ep_devices(), or the name of a provider built into onnxruntime
CONTEXT_MODEL, OPTIMIZED_MODEL, OPTIMIZED_WEIGHTS = "model_ctx.onnx", "optimized.onnx", "optimized.data"
PRECISION_OPTION = re.compile(
    "(fp16|bf16|fp8|int8)_enable|int8_calibration_table_name|int8_use_native_calibration_table"
)
RECORD_PLACEMENT = "session.record_ep_graph_assignment_info"


def open_session(model: str | bytes, settings: Settings, device: Device, options: Options) -> Session:
    """Without enable_fallback=0, onnxruntime answers a provider's error by moving to the CPU."""
    record_placement(settings)
    # Another thread may have set the cache variable, and this session would then load that thread's program.
    with contextlib.nullcontext() if device == "CPUExecutionProvider" else process_lock():
        if isinstance(device, str):
            return ort.InferenceSession(model, settings, [(device, options)], enable_fallback=0)
        settings.add_provider_for_devices([device], route_options(settings, device, options))
        return ort.InferenceSession(model, settings, enable_fallback=0)


def route_options(settings: Settings, device: Device, options: Options) -> Options:
    """The options that this library takes. amdgpu-ep passes a precision to its back end only as a config entry."""
    library, taken = library_name(device), {}
    for key, value in options.items():
        name = key.removeprefix("migraphx_")  # the built-in provider's prefix, which older plugins do not know
        if "amdgpu-ep" in library and PRECISION_OPTION.fullmatch(name):
            settings.add_session_config_entry(f"ep.migraphx.{name}", value)
        elif re.search("amdgpu|migraphx", library) and (PRECISION_OPTION.fullmatch(name) or name == "exhaustive_tune"):
            taken[name] = value
        else:
            taken[key] = value
    return taken


def record_placement(settings: Settings) -> None:
    """So that the session can tell where its nodes went. onnxruntime warns of an entry that is set twice."""
    with contextlib.suppress(RuntimeError):  # it is not set
        if settings.get_session_config_entry(RECORD_PLACEMENT) == "1":
            return
    settings.add_session_config_entry(RECORD_PLACEMENT, "1")


def library_name(device: Device) -> str:
    return "" if isinstance(device, str) else Path(device.ep_metadata.get("library_path", "")).name.lower()


def open_cache_dir(
    model: str, settings: Settings, device: Device, options: Options, folder: str, option: str = "cache_dir"
) -> Session:
    Path(folder).mkdir(parents=True, exist_ok=True)  # or the whole compile ends in an error
    if "amdgpu-ep" in library_name(device):  # it ends a bare path at its first space
        folder = '"' + folder.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return open_session(model, settings, device, options | {option: folder})


def open_env_var(
    model: str, settings: Settings, device: Device, options: Options, folder: str, name: str = CACHE_DIR_VARIABLE
) -> Session:
    Path(folder).mkdir(parents=True, exist_ok=True)
    with variables_set({name: folder}):
        return open_session(model, settings, device, options)


def open_epcontext(
    model: str, settings: Settings, device: Device, options: Options, folder: str, embed: bool = False, amd: bool = True
) -> Session:
    """Compile once into a context model; from then on open that, and ignore `model`."""
    context = os.path.join(folder, CONTEXT_MODEL)
    if os.path.exists(context):
        return open_session(context, settings, device, options)
    Path(folder).mkdir(parents=True, exist_ok=True)
    if amd and re.search(r"[^!-~]", context):  # no quoting gets a space or a non-ASCII letter through
        model = os.path.abspath(model)
        with contextlib.chdir(folder):
            return open_epcontext(model, settings, device, options, ".", embed)
    ask_for_context(settings, context, embed)
    if amd:  # without cache_dir, some releases write no .mxr and leave a model that cannot load
        return open_cache_dir(model, settings, device, options, folder)
    return open_session(model, settings, device, options)


def ask_for_context(settings: Settings, path: str, embed: bool) -> Settings:
    settings.add_session_config_entry("ep.context_enable", "1")
    settings.add_session_config_entry("ep.context_file_path", path)
    settings.add_session_config_entry("ep.context_embed_mode", str(int(embed)))
    return settings


def open_optimized_model(model: str, settings: Settings, device: Device, options: Options, folder: str) -> Session:
    """The CPU provider's cache: save the optimized graph, and reopen it with the optimizer off."""
    saved = os.path.join(folder, OPTIMIZED_MODEL)
    if os.path.exists(saved):
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return open_session(saved, settings, device, options)
    Path(folder).mkdir(parents=True, exist_ok=True)
    settings.optimized_model_filepath = saved
    settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", OPTIMIZED_WEIGHTS)
    settings.log_severity_level = 3  # it would warn that the file suits this processor only
    session = open_session(model, settings, device, options)
    drop_folded_inputs(Path(saved), session)
    return session


def drop_folded_inputs(saved: Path, session: Session) -> None:
    """IR version 3 lists weights as inputs. onnxruntime saves those that it folded away as required inputs."""
    if check_model_file(saved).startswith(b"\x08\x03"):  # the first field is the IR version
        proto = parse_model(saved)
        needed = {item.name for item in (*session.get_inputs(), *proto.graph.initializer)}
        kept = [value for value in proto.graph.input if value.name in needed]
        proto.graph.ClearField("input")
        proto.graph.input.extend(kept)
        saved.write_bytes(proto.SerializeToString())


def open_dml_export(model: str, settings: Settings, device: Device, options: Options, folder: str) -> Session:
    """DirectML writes its graph under the working directory. It is an export: nothing loads it back."""
    settings.add_session_config_entry("ep.dml.enable_graph_serialization", "true")
    return open_session(model, settings, device, options)


class Mode(NamedTuple):
    program: str  # the file that holds the compiled program
    pinned: bool = False  # symbolic dimensions need a size before the session exists
    context: bool = False  # a warm start opens a context model
    embedded: bool = False  # which holds the program itself
    export: bool = False  # there is no warm start


MODES = {
    "cache_dir": Mode("*.mxr"),
    "env_var": Mode("*.mxr"),
    "epcontext": Mode("*model_ctx.onnx", pinned=True, context=True),
    "epcontext_embedded": Mode("*model_ctx.onnx", pinned=True, context=True, embedded=True),
    "optimized_model": Mode("*optimized.onnx"),
    "dml_export": Mode("*Partition_*.bin", pinned=True, export=True),
}
DEFAULT_MODES = ("cache_dir", "env_var", "epcontext")
Recipe = Callable[[Any, Settings, Device, Options, str], Session]  # such as open_cache_dir()
