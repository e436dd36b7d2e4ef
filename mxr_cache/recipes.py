"""The caching modes: the script's three, and those of the CPU provider and DirectML."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort
from onnxruntime import SessionOptions as Settings
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.model import check_model_file, parse_model
from mxr_cache_example import Device, Options, open_session

OPTIMIZED_WEIGHTS = "optimized.data"


def with_optimized_model(model: str, settings: Settings, device: Device, options: Options, folder: str) -> Session:
    """The CPU provider's cache: save the optimized graph, and reopen it with the optimizer off."""
    saved = os.path.join(folder, "optimized.onnx")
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


def with_dml_export(model: str, settings: Settings, device: Device, options: Options, folder: str) -> Session:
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
Recipe = Callable[[Any, Settings, Device, Options, str], Session]  # such as with_cache_dir()
