"""The with_* recipes for applications: each caching mode, in a subfolder that is named after what it is for."""

import hashlib
import os
import re
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime import SessionOptions as Settings
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.graph.limits import Unfit, find_unfit, may_be_unfit
from mxr_cache.graph.model import external_data_names, parse_model
from mxr_cache.provider.environment import (
    CACHE_DIR_VARIABLE,
    FILE_SETTING,
    Options,
    process_lock,
    variables,
    variables_set,
    with_absolute_files,
)
from mxr_cache.provider.modes import (
    CONTEXT_MODEL,
    OPTIMIZED_MODEL,
    Device,
    ask_for_context,
    library_name,
    open_dml_export,
    open_optimized_model,
    open_session,
)
from mxr_cache.provider.sessions import OWN_SESSION, placement
from mxr_cache.provider.setup import BUILT_IN, CPU, MIGRAPHX_EP
from mxr_cache.system.files import rename
from mxr_cache.system.temporary import TemporaryFolder, sweep

Folder = str | os.PathLike[str]
# The config entries that change a program. SessionOptions cannot list its entries, so each is asked for by name.
PRECISION = ["fp16_enable", "bf16_enable", "fp8_enable", "int8_enable", "int8_calibration_table_name"]
TUNING = ["exhaustive_tune", "compute_mode", "mlss_use_specific_ops", "model_arch", "disable_caching"]
LEFTOVERS = dict.fromkeys(str(traits.cache_variable) for traits in (MIGRAPHX_EP, BUILT_IN))  # they overrule a folder
LOOP_OPERATOR = re.compile(rb'"\x04(Loop|Scan)')  # as a node's op_type stands in the file


def with_cache_dir(model: Folder, settings: Settings, device: Device, options: Options, folder: Folder) -> Session:
    """The provider keeps one .mxr file for each input shape."""
    return open_on_migraphx("cache_dir", model, settings, device, options, folder)


def with_env_var(model: Folder, settings: Settings, device: Device, options: Options, folder: Folder) -> Session:
    """The same cache, through the provider's variable, which is then put back. The path must have no space."""
    return open_on_migraphx("env_var", model, settings, device, options, folder)


def with_epcontext(
    model: Folder, settings: Settings, device: Device, options: Options, folder: Folder, embed: bool = False
) -> Session:
    """Compile once into a context model, which has fixed shapes, and open that from then on."""
    with variables_set(LEFTOVERS):
        model = os.path.abspath(model)
        proto = parse_model(Path(model))
        shapes = input_shapes(proto, settings)
        path = subfolder(folder, model, settings, device, options, shapes, embed)
        unfit = unfit_nodes(proto, shapes) if is_migraphx(device) else Unfit({})
        del proto  # it holds the weights, and a compile needs the memory
        try:
            session = open_session(str(path / CONTEXT_MODEL), settings, device, options)
            require_fit(session, unfit)
            return note_folder(session, path)
        except Exception:  # it is missing, damaged or from before an update. `settings` has the provider by now
            sweep(path)
        with TemporaryFolder(path, 0o777) as draft:
            if is_migraphx(device):  # its paths cannot hold a space, and with no cache folder it may write no .mxr
                with chdir(draft), variables_set({CACHE_DIR_VARIABLE: "."}):
                    session = reopen(model, ask_for_context(settings, CONTEXT_MODEL, embed), device, options)
                require_fit(session, unfit)
                if (draft / CONTEXT_MODEL).exists() and len(list(draft.glob("*.mxr"))) != 1:
                    raise ValueError("EPContext needs one partition and fixed shapes. Use with_cache_dir().")
            else:
                session = reopen(model, ask_for_context(settings, str(draft / CONTEXT_MODEL), embed), device, options)
            publish(draft, path)
        return note_folder(session, None)


def with_optimized_model(
    model: Folder, settings: Settings, device: Device, options: Options, folder: Folder
) -> Session:
    """The CPU provider's cache: the optimized graph, which suits only this processor."""
    with process_lock():
        shapes = input_shapes(parse_model(Path(model)), settings)
        path = subfolder(folder, model, settings, device, options, shapes).absolute()
        if (path / OPTIMIZED_MODEL).exists():
            return open_optimized_model(os.fspath(model), settings, device, options, str(path))
        sweep(path)
        with TemporaryFolder(path, 0o777) as draft:
            session = open_optimized_model(os.fspath(model), settings, device, options, str(draft))
            publish(draft, path)
        return session


def with_dml_export(model: Folder, settings: Settings, device: Device, options: Options, folder: Folder) -> Session:
    """DirectML writes its graph under the working directory, whatever `folder` says. Nothing loads it back."""
    return open_dml_export(os.fspath(model), settings, device, options, os.fspath(folder))


def open_on_migraphx(
    mode: str, model: Folder, settings: Settings, device: Device, options: Options, folder: Folder
) -> Session:
    traits = BUILT_IN if isinstance(device, str) else MIGRAPHX_EP
    with variables_set(LEFTOVERS):
        proto = parse_model(Path(model))
        shapes = input_shapes(proto, settings)
        if traits.confuses_shapes and not all(isinstance(dim, int) for shape in shapes for dim in shape):
            raise ValueError(
                "With an open dimension, this provider's cache returns another shape's outputs. "
                "Pin each in `settings`, or use cached_session()."
            )
        # A pinned size can be folded into the program, like a weight, and the provider's file name then misses it.
        pinned = [] if shapes == input_shapes(proto, ort.SessionOptions()) else [shapes]
        path = subfolder(folder, model, settings, device, options, *pinned)
        unfit = unfit_nodes(proto, shapes)
        del proto  # it holds the weights, and a compile needs the memory
        session = traits.recipes[mode](os.fspath(model), settings, device, options, str(path))
        require_fit(session, unfit)
        return note_folder(session, path)


def unfit_nodes(proto: Any, shapes: list[list[object]]) -> Unfit:
    """Those that MIGraphX must not get. An open dimension counts as 1."""
    sizes = [[dim if isinstance(dim, int) else 1 for dim in shape] for shape in shapes]
    inputs = {value.name: size for value, size in zip(fed_inputs(proto), sizes, strict=True)}
    return find_unfit(proto, inputs) if may_be_unfit(proto, inputs.keys()) else Unfit({})


def require_fit(session: Session, unfit: Unfit) -> None:
    placed = placement(session, MIGRAPHX_EP)
    if refusal := unfit.refusal(set(placed.provider_nodes), set(placed.cpu_nodes)):
        raise ValueError(refusal)


def is_migraphx(device: Device) -> bool:
    return bool(re.search("amdgpu|migraphx", device.lower() if isinstance(device, str) else library_name(device)))


def subfolder(
    folder: Folder, model: Folder, settings: Settings, device: Device, options: Options, *more: object
) -> Path:
    """The provider's file names cover neither the weights nor the precision, so the folder's name must."""
    if is_migraphx(device) and (loop := LOOP_OPERATOR.search(Path(model).read_bytes())):
        raise ValueError(
            f"A {loop[1].decode()} cannot be cached: MIGraphX saves it wrongly. Unroll it, or use the CPU."
        )
    entries = variables(re.compile(f"(?!{CACHE_DIR_VARIABLE}$)ORT_MIGRAPHX_")) | program_entries(settings, device)
    digest = hashlib.sha256(repr([sorted(entries.items()), sorted(options.items()), more]).encode())
    named = with_absolute_files(entries | options)
    tables = [named[key] for key in sorted(named) if FILE_SETTING.search(key) and os.path.isfile(named[key])]
    for source in [model, *(Path(model).parent / name for name in external_data_names(Path(model))), *tables]:
        with open(source, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    path = Path(folder, digest.hexdigest()[:16])
    path.mkdir(parents=True, exist_ok=True)
    return path


def program_entries(settings: Settings, device: Device) -> Options:
    entries = {}
    for prefix in ("ep.migraphx.", f"ep.{str(getattr(device, 'ep_name', device)).lower()}."):
        for name in [prefix + form + entry for entry in PRECISION + TUNING for form in ("", "migraphx_")]:
            with suppress(RuntimeError):  # it is not set
                entries[name] = settings.get_session_config_entry(name)
    return entries


def input_shapes(proto: Any, settings: Settings) -> list[list[object]]:
    """SessionOptions cannot list its pinned sizes, so see what they make of a model that has only these inputs."""
    from onnx import helper

    inputs = fed_inputs(proto)
    if not inputs:
        return []
    opsets = [helper.make_opsetid("", 17)]
    empty = helper.make_model(helper.make_graph([], "inputs", inputs, inputs), opset_imports=opsets, ir_version=10)
    token = OWN_SESSION.set(True)
    try:
        return [spec.shape for spec in open_session(empty.SerializeToString(), settings, CPU.ep_name, {}).get_inputs()]
    finally:
        OWN_SESSION.reset(token)


def fed_inputs(proto: Any) -> list[Any]:
    weights = {tensor.name for tensor in proto.graph.initializer}
    return [value for value in proto.graph.input if value.name not in weights]


def reopen(model: str, settings: Settings, device: Device, options: Options) -> Session:
    """open_session(), for settings that it has had before. A plugin can be added to them only once."""
    if isinstance(device, str):
        return open_session(model, settings, device, options)
    return ort.InferenceSession(model, settings, enable_fallback=0)


def publish(draft: Path, folder: Path) -> None:
    """The model last, so that it appears whole or not at all."""
    for file in sorted(draft.iterdir(), key=lambda file: file.suffix == ".onnx"):
        with suppress(PermissionError):  # on Windows, another worker is reading its own copy there
            rename(file, folder / file.name)


def note_folder(session: Session, folder: Path | None) -> Session:
    session.cache_folder = folder  # for the tutorial's was_loaded()
    return session
