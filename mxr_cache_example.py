# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=3.15", "numpy>=1.26", "onnx>=1.17", "onnxruntime>=1.24", "requests>=2.31",
#     "windowsml; sys_platform == 'win32'", "xxhash>=3.4",
# ]
# ///
"""Cache MIGraphX's compiled programs on an AMD GPU, and check that the cache really works.

    python mxr_cache_example.py --model resnet50.onnx    # try each caching mode
    session = cached_session("model.onnx", "cache")      # in an application: fast, and never stale

Section 1 is the code to copy, 2 finds the provider, and 3 is cached_session(). Sections 4 to 9 are the check:
flags -> provider, model, inputs -> one process per start -> what it measured -> verdict -> report.
"""

from __future__ import annotations

import argparse
import atexit
import importlib.util
import json
import logging
import math
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias, TypeVar, cast


class Lazy:
    """A module that is imported when it is first used."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self.name), attribute)


if TYPE_CHECKING:
    import numpy as np
    import onnxruntime as ort
    from onnxruntime import InferenceSession as Session
    from onnxruntime import SessionOptions as Settings
else:
    np, ort = Lazy("numpy"), Lazy("onnxruntime")

__version__ = "1.0.0"

# ======================================================================================================================
# 1. Turning the cache on
# ======================================================================================================================
# Each with_*() compiles into `folder` the first time, and loads from it after that. The folder must exist.
# "." is the one name that every mode can take: AMD's plugin trips over spaces and non-ASCII letters.

Device = Any  # one of ort.get_ep_devices(), or the name of a provider that is built into onnxruntime
Options = dict[str, str]  # for amdgpu-ep, start from {"profile": "migraphx"}


def open_session(model: str, settings: Settings, device: Device, options: Options) -> Session:
    """Without enable_fallback=0, onnxruntime answers a provider's error by moving to the CPU."""
    if isinstance(device, str):
        return ort.InferenceSession(model, settings, providers=[(device, options)], enable_fallback=0)
    settings.add_provider_for_devices([device], options)
    return ort.InferenceSession(model, settings, enable_fallback=0)


def with_cache_dir(
    model: str, settings: Settings, device: Device, options: Options, folder: str, option: str = "cache_dir"
) -> Session:
    """The provider keeps one .mxr file per model and input shape in the folder."""
    return open_session(model, settings, device, options | {option: folder})


def with_env_var(
    model: str, settings: Settings, device: Device, options: Options, folder: str, name: str = "ORT_MIGRAPHX_CACHE_DIR"
) -> Session:
    """The same cache, for a program that you cannot change. The variable wins over the option."""
    os.environ[name] = folder
    return open_session(model, settings, device, options)


def with_epcontext(
    model: str, settings: Settings, device: Device, options: Options, folder: str, embed: bool = False, amd: bool = True
) -> Session:
    """Compile once into a context model, and open that in place of the model. Needs fixed input shapes."""
    context = os.path.join(folder, "model_ctx.onnx")
    if amd:  # without this, some releases write no .mxr and leave a model that cannot load
        options = options | {"cache_dir": folder}
    if os.path.exists(context):
        return open_session(context, settings, device, options)
    settings.add_session_config_entry("ep.context_enable", "1")
    settings.add_session_config_entry("ep.context_file_path", context)
    settings.add_session_config_entry("ep.context_embed_mode", "1" if embed else "0")
    return open_session(model, settings, device, options)


def with_optimized_model(model: str, settings: Settings, device: Device, options: Options, folder: str) -> Session:
    """The CPU provider's cache: save the optimized graph, and reopen it with the optimizer off."""
    saved = os.path.join(folder, "optimized.onnx")
    if os.path.exists(saved):
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return open_session(saved, settings, device, options)
    settings.optimized_model_filepath = saved
    settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.data")
    settings.log_severity_level = 3  # it would warn that the file suits this processor only
    session = open_session(model, settings, device, options)
    drop_folded_inputs(Path(saved), session)  # only very old models need this
    return session


def with_dml_export(model: str, settings: Settings, device: Device, options: Options, folder: str) -> Session:
    """DirectML writes its graph under the working directory. It is an export: nothing loads it back."""
    settings.add_session_config_entry("ep.dml.enable_graph_serialization", "true")
    return open_session(model, settings, device, options)


# ======================================================================================================================
# 2. Providers: how they differ, and how to find one
# ======================================================================================================================

log = logging.getLogger("mxr_cache_example")


class UserError(Exception):
    """Something that the user can mend. The text names the cause and the cure."""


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
Recipe = Callable[[str, "Settings", Device, Options, str], "Session"]


@dataclass(frozen=True)
class Kind:
    name: str
    ep_name: str
    recipes: Mapping[str, Recipe]
    safe: str | None  # the mode that cached_session() builds on
    cache_option: str | None = None
    cache_variable: str | None = None
    defaults: Options = field(default_factory=dict)
    read_only: Options = field(default_factory=dict)  # options that load from a folder but never write to it
    spell: Callable[[str], str] = str  # writes a path as the provider's options want it


def quote(path: str) -> str:
    """amdgpu-ep reads a path with C++'s std::quoted, so a bare one would end at its first space."""
    return '"' + re.sub(r'(["\\])', r"\\\1", path) + '"' if re.search(r'\s|^"', path) else path


AMD_RECIPES: dict[str, Recipe] = {
    "cache_dir": with_cache_dir,
    "env_var": with_env_var,
    "epcontext": with_epcontext,
    "epcontext_embedded": partial(with_epcontext, embed=True),
}
BUILT_IN_RECIPES: dict[str, Recipe] = {
    "cache_dir": partial(with_cache_dir, option="migraphx_model_cache_dir"),
    "env_var": partial(with_env_var, name="ORT_MIGRAPHX_MODEL_CACHE_PATH"),
}
OTHER_RECIPES: dict[str, Recipe] = {
    "epcontext": partial(with_epcontext, amd=False),
    "epcontext_embedded": partial(with_epcontext, embed=True, amd=False),
}
# fmt: off
MIGRAPHX_EP = Kind("amdgpu", "MIGraphXExecutionProvider", AMD_RECIPES, "cache_dir",
                   "cache_dir", "ORT_MIGRAPHX_CACHE_DIR", read_only={"disable_caching": "1"})
# Left to its default profile, this umbrella sends some GPUs to DirectML, which writes no .mxr.
AMDGPU_EP = replace(MIGRAPHX_EP, ep_name="AMDGPUExecutionProvider", defaults={"profile": "migraphx"}, spell=quote)
BUILT_IN = Kind("migraphx", "MIGraphXExecutionProvider", BUILT_IN_RECIPES, "cache_dir",
                "migraphx_model_cache_dir", "ORT_MIGRAPHX_MODEL_CACHE_PATH")
DIRECTML = Kind("directml", "DmlExecutionProvider", {"dml_export": with_dml_export}, None)
CPU = Kind("cpu", "CPUExecutionProvider", {"optimized_model": with_optimized_model}, "optimized_model")
# fmt: on
AMD_LIBRARIES = {"amdgpu-ep": AMDGPU_EP, "migraphx-ep": MIGRAPHX_EP}
AMD_WHEELS = {"onnxruntime_ep_amdgpu": AMDGPU_EP, "onnxruntime_ep_migraphx": MIGRAPHX_EP}
PROVIDERS = ("auto", "amdgpu", "migraphx", "directml", "cpu")
LEVELS = {"disable": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}

# Settings of every provider generation that say where, or whether, programs are stored.
CACHE_OPTION = re.compile(r"(^|[._])cache_dir$|migraphx_(save|load)_(compiled|model)|ep\.context_|optimized_model")
CACHE_VARIABLE = re.compile(r"ORT_MIGRAPHX_(CACHE_DIR|MODEL_CACHE|FORCE_RECOMPILE|DUMP_EP|(SAVE|LOAD|DISABLE)_COMPILE)")
PROGRAM_VARIABLE = re.compile(r"(ORT_)?MIGRAPHX_|HSA_OVERRIDE_GFX_VERSION|(HIP|ROCR)_VISIBLE_DEVICES")
FILE_SETTING = re.compile(r"table_name$|backend_path$", re.IGNORECASE)  # these name a file that shapes the program
PROCESS_LOCK = threading.RLock()  # the environment and the registered libraries belong to the whole process


@dataclass(frozen=True)
class Provider:
    kind: Kind
    library: Path | None = None
    wheel: str | None = None  # the module that holds the library
    index: int = 0
    device: str | None = None  # its description, once probe() has found it
    fallback_reason: str | None = None


@dataclass(frozen=True)
class Setup:
    """What every start of one model shares."""

    provider: Provider
    options: Options
    optimization: str


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links are not followed: the provider names its programs after the file name that it is given."""
    return Path(os.path.expanduser(path)).absolute()


def narrow(path: Path, encoding: str = "ascii") -> str:
    """On Windows the provider passes paths through the ANSI code page. Where they would not survive, use 8.3 names."""
    if sys.platform == "win32" and str(path).encode(encoding, "replace").decode(encoding) != str(path):
        import ctypes

        short = ctypes.create_unicode_buffer(32768)
        if path.name.isascii() and path.parent != path:
            return os.path.join(narrow(path.parent, encoding), path.name)
        if ctypes.windll.kernel32.GetShortPathNameW(str(path), short, len(short)):
            return short.value
    return str(path)


def variables(pattern: re.Pattern[str]) -> Options:
    return {name: value for name in sorted(os.environ) if pattern.match(name) and (value := os.environ.get(name))}


def program_variables() -> Options:
    return anchored({k: v for k, v in variables(PROGRAM_VARIABLE).items() if not CACHE_VARIABLE.match(k)})


def anchored(settings: Options) -> Options:
    """With absolute file names: the provider would look for a relative one in the cache, and ignore its absence."""
    return {k: str(absolute(v)) if FILE_SETTING.search(k) and os.path.isfile(v) else v for k, v in settings.items()}


def processor() -> str:
    """The processor's name and instruction sets."""
    name = os.environ.get("PROCESSOR_IDENTIFIER", "CPU")
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    simd = cast(Any, np.show_config("dicts")).get("SIMD Extensions", {})
    return f"{name} ({' '.join(simd.get('found') or simd.get('baseline', []))})"


def windows_packages() -> list[Path]:
    """The folders of the installed AMD GPU packages, newest first. WindowsApps cannot be listed: ask PowerShell."""
    shell = shutil.which("powershell") or os.path.expandvars(r"%SystemRoot%\System32\WindowsPowerShell\v1.0\powershell")
    query = (
        "[Console]::OutputEncoding = [Text.Encoding]::UTF8; "
        "Get-AppxPackage -Name '*WinML.AMD.GPU.EP*' | Select-Object Version, InstallLocation | ConvertTo-Json"
    )
    answer = subprocess.run(
        [shell, "-NoProfile", "-NonInteractive", "-Command", query],
        env={k: v for k, v in os.environ.items() if k.upper() != "PSMODULEPATH"},  # PowerShell 7's would break it
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # so that the user's console keeps its encoding
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
        check=True,
    )
    return parse_packages(answer.stdout.decode("utf-8-sig", "replace"))


def parse_packages(text: str) -> list[Path]:
    found = json.loads(text.strip() or "[]")
    packages = found if isinstance(found, list) else [found]  # PowerShell unwraps a list of one
    packages.sort(key=lambda package: [int(part) for part in package["Version"].split(".")], reverse=True)
    return [Path(package["InstallLocation"]) for package in packages if package["InstallLocation"]]


def install_package() -> None:
    """Have Windows ML download AMD's package."""
    import windowsml

    catalog = windowsml.EpCatalog()
    atexit.register(id, catalog)  # keeps it open: closing it has crashed processes
    offered = {provider.name: provider for provider in catalog.find_all_providers()}
    amd = offered.get(AMDGPU_EP.ep_name) or offered.get(MIGRAPHX_EP.ep_name)
    if amd is None:
        raise UserError(f"its catalog offers no AMD GPU provider, only {sorted(offered)}")
    amd.ensure_ready()


def plugin_at(path: Path) -> Provider:
    """The plugin in a library file, or AMD's in a folder."""
    if path.is_dir():
        names = [name for stem in AMD_LIBRARIES for name in (f"{stem}.dll", f"lib{stem}.so")]
        files = [folder / name for name in names for folder in (path, path / "ExecutionProvider")]
        library = next(filter(Path.is_file, files), None)
        if library is None:
            raise UserError(f"{path} holds neither amdgpu-ep nor migraphx-ep. Give --ep-library the library file.")
        return plugin_at(library)
    if not path.is_file():
        raise UserError(f"The plugin library {path} does not exist. Check --ep-library.")
    stem = path.name.lower().removeprefix("lib").removeprefix("onnxruntime_providers_").partition(".")[0]
    # Some plugins load their own context models only when they are registered under their usual name.
    other = Kind("plugin", f"{stem.upper()}ExecutionProvider", OTHER_RECIPES, "epcontext")
    return Provider(next((kind for name, kind in AMD_LIBRARIES.items() if stem.startswith(name)), other), path)


def register(provider: Provider) -> tuple[Path, list[Device]]:
    """Load a plugin, unless this process has it already. Returns its library and its devices."""
    name, library = provider.kind.ep_name, provider.library
    if provider.wheel:
        with suppress(ImportError):
            importlib.import_module("migraphx")  # loads the ROCm libraries that the Linux wheels need
        library = Path(importlib.import_module(provider.wheel).get_library_path())
    assert library

    def devices() -> list[Device]:
        owners = [(device, device.ep_metadata.get("library_path")) for device in ort.get_ep_devices()]
        return [d for d, path in owners if (Path(path).resolve() == library.resolve() if path else d.ep_name == name)]

    with PROCESS_LOCK:
        try:
            if not devices():
                ort.register_execution_provider_library(name, str(library))
        except Exception as error:  # a library that adds no device is registered all the same
            if "already registered" not in str(error) or any(d.ep_name == name for d in ort.get_ep_devices()):
                raise
        return library, devices()


def probe(provider: Provider) -> Provider:
    """Register a plugin and describe its device. `device` stays None if it has none."""
    try:
        if provider.wheel and not hasattr(importlib.import_module(provider.wheel), "get_library_path"):
            return provider  # PyPI's projects of these names are empty placeholders
        library, devices = register(provider)
    except Exception as error:
        raise UserError(str(error)) from error
    if not devices:
        return replace(provider, library=library)
    if provider.index >= len(devices):
        raise UserError(f"There is no device {provider.index}: it lists {len(devices)}. --device counts from 0.")
    chosen = devices[provider.index]
    hardware, facts = chosen.device, chosen.ep_metadata
    label = f"{hardware.metadata.get('Description', hardware.type.name)} {facts.get('arch', '')}".strip()
    label += f" [{hardware.vendor_id:04x}:{hardware.device_id:04x}], {chosen.ep_vendor} plugin {facts.get('version')}"
    return replace(provider, library=library, device=label)


def find_amd_plugin(index: int, probe: Callable[[Provider], Provider]) -> Provider | str:
    """The first of AMD's plugins that has a GPU, or the reason why there is none."""
    places: list[Path | str] = []
    absent, broken = [], []
    if sys.platform == "win32":
        try:
            places += windows_packages()
            absent += [] if places else ["no Windows ML AMD GPU package is installed (--install-ep installs it)"]
        except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError, AttributeError) as error:
            absent.append(f"PowerShell did not list the packages ({type(error).__name__}); use --ep-library")
    places += [wheel for wheel in AMD_WHEELS if importlib.util.find_spec(wheel)]
    for place in places:
        try:
            plugin = plugin_at(place) if isinstance(place, Path) else Provider(AMD_WHEELS[place], wheel=place)
            plugin = probe(replace(plugin, index=index))
        except UserError as error:
            broken.append(f"{place}: {error}")
            continue
        if plugin.device:
            for failure in broken:
                log.warning("Passed over %s", failure)
            return plugin
        absent.append(f"{place} lists no AMD GPU" if plugin.library else f"{place} is an empty placeholder")
    if broken:
        raise UserError(
            f"AMD's plugin is installed but cannot be used. {' '.join(broken)} Update onnxruntime (this is "
            f"{ort.__version__}; package 1.8.60 needs 1.27) and the GPU driver, or pass --provider cpu."
        )
    return "no AMD plugin found: " + "; ".join(absent or ["AMD's plugin wheel is not installed"])


def find_provider(
    name: str, ep_library: str | os.PathLike[str] | None, index: int, probe: Callable[[Provider], Provider] = probe
) -> Provider:
    """In order: the given library, Windows ML's package, AMD's wheel, the built-in provider, the CPU."""
    if name not in PROVIDERS or index < 0:
        raise UserError(f"The provider must be one of {', '.join(PROVIDERS)}, and the device 0 or more.")
    if not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
        raise UserError(f"onnxruntime {ort.__version__} is too old. Install 1.24 or newer.")
    if ep_library is not None:
        plugin = replace(plugin_at(absolute(ep_library)), index=index)
        if name not in ("auto", plugin.kind.name):
            raise UserError(f"{plugin.library} is not the provider '{name}'. Leave out --provider or --ep-library.")
        try:
            plugin = probe(plugin)
        except UserError as error:
            raise UserError(f"The plugin {plugin.library} cannot be used. {advise(str(error))}") from error
        if not plugin.device:
            raise UserError(f"{plugin.library} lists no device. Check that the GPU and its driver are installed.")
        return plugin
    amd = find_amd_plugin(index, probe) if name in ("auto", "amdgpu") else None
    if isinstance(amd, Provider):
        return amd
    built_in = {"auto": BUILT_IN, "migraphx": BUILT_IN, "directml": DIRECTML}.get(name)
    if built_in and built_in.ep_name in ort.get_available_providers():
        return Provider(built_in, index=index, device=f"GPU {index}")
    if name not in ("auto", "cpu"):
        why = amd or f"this onnxruntime lacks it; install onnxruntime-{name} in its place"
        raise UserError(f"The provider '{name}' is not available: {why}. --ep-library takes a plugin's path.")
    if index:
        raise UserError(f"There is no device {index}: the CPU provider has one. --device counts from 0.")
    return Provider(CPU, device=processor(), fallback_reason=amd)


def make_setup(provider: Provider, options: Mapping[str, object], optimization: str) -> Setup:
    if optimization not in LEVELS:
        raise UserError(f"The optimization level must be one of {', '.join(LEVELS)}.")
    own = provider.kind.cache_option
    for key in options:
        if CACHE_OPTION.search(key):
            other = f"This provider's cache option is '{own}', not '{key}'. " if own not in (None, key) else ""
            raise UserError(
                f"{other}Leave out the option '{key}': the cache's place is set for you. --out-dir keeps the "
                "compiled files, and --check-cache audits a cache of your own."
            )
    return Setup(provider, provider.kind.defaults | anchored({k: str(v) for k, v in options.items()}), optimization)


def cache_bypass(options: Options) -> str | None:
    """The option, if any, that tells the provider not to use its cache."""
    on = (key for key, value in options.items() if value.lower() in ("1", "true", "on", "enable", "enabled"))
    return next((key for key in on if key.endswith(("force_recompile", "disable_caching"))), None)


def gpu_number(devices: list[Device], index: int) -> int:
    """Which GPU a device is. One GPU can be listed twice."""
    gpus = [(device.device.device_id, *sorted(device.device.metadata.items())) for device in devices]
    return list(dict.fromkeys(gpus)).index(gpus[index])


def start_session(setup: Setup, model: Path, dims: Mapping[str, int], mode: str | None, folder: str = ".") -> Session:
    """Prepare the arguments of a function from section 1, and call it. No mode means no cache."""
    provider, settings, options = setup.provider, ort.SessionOptions(), {}
    settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{LEVELS[setup.optimization]}")
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if provider.kind == DIRECTML:
        settings.enable_mem_pattern = False  # DirectML does not support it
    for name, size in dims.items():
        settings.add_free_dimension_override_by_name(name, size)
    device, number = provider.kind.ep_name, provider.index
    if provider.library:
        devices = register(provider)[1]
        device, number = devices[number], gpu_number(devices, number)
    if number and provider.kind.name != "plugin":
        options["device_id"] = str(number)  # AMD's plugin goes by this option, whichever device it is handed
    for key, value in setup.options.items():
        if key.startswith(("ep.", "session.")):
            settings.add_session_config_entry(key, value)
        else:
            options[key] = value
    if mode is None:
        return open_session(narrow(model, "mbcs"), settings, device, options)
    return provider.kind.recipes[mode](narrow(model, "mbcs"), settings, device, options, provider.kind.spell(folder))


class Placement(NamedTuple):
    on_provider: tuple[str, ...]  # the operator of each node
    on_cpu: tuple[str, ...]
    partitions: int

    @property
    def all_on_cpu(self) -> bool:
        """An empty record says nothing: older onnxruntime leaves out the nodes of some plugins, such as WebGPU."""
        return bool(self.on_cpu and not self.on_provider)


def placement(session: Session, kind: Kind) -> Placement:
    """Where the nodes went. get_providers() is no help: it lists a provider that took none."""
    taken: list[list[str]] = []
    left: list[list[str]] = []
    for part in session.get_provider_graph_assignment_info():
        side = left if part.ep_name == CPU.ep_name != kind.ep_name else taken
        side.append([node.op_type for node in part.get_nodes()])
    return Placement(tuple(op for ops in taken for op in ops), tuple(op for ops in left for op in ops), len(taken))


ADVICE = {
    "Unknown provider option": "Check the option's name; on amdgpu-ep, fp16 is ep.migraphx.fp16_enable=1.",
    "CreateEpFactories|invalid ELF|file too short|Error 193|Bad EXE": "It is not a plugin library for this system.",
    "Failed to load library|Error loading": "Check that it is a plugin, and that the libraries it needs can be found.",
    "[Oo]pset \\d+ is|IR version": "Update onnxruntime, or export the model with an older opset.",
    "No space left|not enough space|File too large": "The disk is full: free some space, or choose another folder.",
    "Failed to call function": "MIGraphX could not compile, save or run it: check its output and the free disk space.",
    "MemoryError|bad.alloc|[Oo]ut of memory|Failed to allocate": "Memory ran out: free some, or use a smaller --dim.",
    "No mapping for the Unicode": "The provider cannot open this path: move the model to one in ASCII.",
    "MXR cache file does not exist": "Put the .mxr file beside the context model.",
    "initializer name is not unique": "Update onnxruntime: 1.24 cannot save the weights of a subgraph apart.",
    "dynamic input shapes|cannot be fused together": "EPContext cannot hold this model: use the mode cache_dir.",
    "Non-zero status code": "If the model needs particular sizes or values, give them with --inputs or --dim.",
}


def advise(error: str) -> str:
    """A provider's error on one line, and the cure if we know one."""
    cure = next((cure for symptom, cure in ADVICE.items() if re.search(symptom, error)), "")
    return f"{' '.join(error.split()).rstrip('.')}. {cure}".strip()


# ======================================================================================================================
# 3. cached_session(): a cache that is never stale
# ======================================================================================================================
# The provider's own key leaves out the weights, the operators and the precision, so each key of ours gets a folder:
#     <cache_dir>/mxr-<model path>-<key>-<random>/
# Such an entry exists once its manifest does. The manifest is written last, and what it lists never changes.

FORMAT = 1
KEEP_CURRENT, KEEP_SUPERSEDED = 8, 2  # entries per model path: of the model as it is now, and of earlier versions
ENTRY_FILES = ("manifest*", "*.mxr", "model_ctx*", "optimized.*", "source/*")
PADDING_SETTING = re.compile("dynamic_batch|compile_batches|static_pad", re.IGNORECASE)  # makes shapes at run time
Files = dict[str, tuple[int, int]]  # name -> size, modification time


@dataclass(frozen=True)
class Manifest:
    key: dict[str, str]
    data: dict[str, str]  # the model's external-data files -> digest
    files: dict[str, str]  # the entry's files -> digest
    open: bool  # the provider adds a program for each new input shape, and those are not listed


def cached_session(
    model: str | os.PathLike[str],
    cache_dir: str | os.PathLike[str],
    *,
    provider: str = "auto",
    ep_library: str | os.PathLike[str] | None = None,
    device: int = 0,
    options: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
    optimization: str = "all",
) -> Session:
    """Open `model`, compiling it only if `cache_dir` has no intact program for exactly this model and setup.

    The keywords mean what the flags mean; a dimension that is not in `dims` stays open. If the cache cannot be
    used, the session is an uncached one. The logger "mxr_cache_example" reports hits and misses as INFO, and an
    uncached session or a move to the CPU as WARNING. Raises UserError for a bad model or argument.
    """
    path, sizes = absolute(model), dict(dims or {})
    setup = make_setup(find_provider(provider, ep_library, device), options or {}, optimization)
    kind = setup.provider.kind
    if setup.provider.fallback_reason:
        log.warning("Running on the CPU: %s", setup.provider.fallback_reason)
    try:
        session = load_or_build(setup, path, sizes, absolute(cache_dir))
    except UserError:
        raise
    except Exception as error:  # the provider's errors have no common base
        log.warning("Not cached: %s", advise(str(error)))
        try:
            session = open_in(None, setup, path, sizes)
        except Exception as fault:
            raise UserError(f"{path} cannot be opened, even with no cache: {advise(str(fault))}") from fault
    if kind != CPU and placement(session, kind).all_on_cpu:
        log.warning("Running on the CPU: the provider took no node. Some need every dimension given in `dims`.")
    return session


def load_or_build(setup: Setup, path: Path, dims: dict[str, int], cache_dir: Path) -> Session:
    check_model_file(path)
    if not setup.provider.kind.safe:
        raise ValueError(f"the provider {setup.provider.kind.name} has no cache")
    if bypass := cache_bypass(setup.options):
        raise ValueError(f"the option {bypass} turns the cache off")
    key, owner = cache_key(setup, path, dims), f"mxr-{fingerprint(os.path.normcase(os.path.normpath(path)))[:8]}"
    if session := load_hit(setup, path, dims, cache_dir, key)[0]:
        return session

    from filelock import FileLock

    model = read_source_model(path)
    check_dims(model, dims)
    require_room(cache_dir, model.size)
    with FileLock(cache_dir / f"{owner}.lock", mode=0o666):  # the system frees it if this process is killed
        session, rejected = load_hit(setup, path, dims, cache_dir, key)  # whoever held the lock may have built it
        if session:
            return session
        log.info("miss: %s", next(iter(rejected.values()), None) or what_changed(key, entries(cache_dir, owner)))
        for entry in entries(cache_dir, owner):
            if not read_manifest(entry):  # what a killed process left
                discard(entry)
        entry = cache_dir / f"{owner}-{fingerprint(key)[:16]}-{os.urandom(4).hex()}"
        entry.mkdir()
        try:
            manifest = build_entry(setup, model, dims, entry, key)
            session = load_entry(setup, path, dims, entry, manifest)
        except BaseException:
            discard(entry)
            raise
        for entry in rejected.keys() & entries(cache_dir, owner):  # only now: the fault may have been the GPU's
            discard(entry)
        prune(entries(cache_dir, owner), manifest)
        return session


def cache_key(setup: Setup, model: Path, dims: Mapping[str, int]) -> dict[str, str]:
    """All that changes the program, except external data: the manifest lists that, so a hit need not parse."""
    provider, library = setup.provider, setup.provider.library
    named = [v for k, v in (setup.options | program_variables()).items() if FILE_SETTING.search(k)]
    beside = sorted({library, *library.parent.glob("*.dll"), *library.parent.glob("*.so*")}) if library else []
    parts = {
        "format": FORMAT,
        "model": [model.name, digest(model)],
        "dimensions": sorted((name, str(size)) for name, size in dims.items()),
        "options": [sorted(setup.options.items()), [digest(Path(name)) for name in named if os.path.isfile(name)]],
        "optimization level": setup.optimization,
        "environment": program_variables(),
        "provider": [provider.kind.name, [digest(p) for p in beside if p == library or "-backend." in p.name]],
        "provider's libraries": [(p.name, p.stat().st_size) for p in beside if p.is_file()],
        "device": [provider.index, provider.device, processor(), sys.platform],
        "onnxruntime": [ort.__version__, ort.get_build_info()],
    }
    return {name: fingerprint(part) for name, part in parts.items()}


def load_hit(
    setup: Setup, model: Path, dims: dict[str, int], cache_dir: Path, key: dict[str, str]
) -> tuple[Session | None, dict[Path, str]]:
    """A session from the first intact entry for this key, and the entries that were turned down on the way."""
    rejected = {}
    data_digest = cache(lambda name: (model.parent / name).is_file() and digest(model.parent / name))
    for entry in entries(cache_dir, f"mxr-*-{fingerprint(key)[:16]}"):
        try:
            if not (manifest := read_manifest(entry)):
                raise ValueError("its manifest is missing or fails its checksum")
            if manifest.key != key or any(data_digest(name) != known for name, known in manifest.data.items()):
                continue
            session = load_entry(setup, model, dims, entry, manifest)
        except Exception as error:
            rejected[entry] = f"{entry.name} is damaged, half written or will not load: {error}"
            continue
        with suppress(OSError):
            os.utime(entry)  # for prune()
        added = len(matching(list_files(entry).keys() - manifest.files, "*.mxr"))
        log.info("hit: %s%s", entry, f", with {added} unchecksummed program(s) for shapes run so far" * manifest.open)
        return session, rejected
    return None, rejected


def load_entry(setup: Setup, model: Path, dims: dict[str, int], entry: Path, manifest: Manifest) -> Session:
    """Check an entry and open it. It is safe from discard() for as long as the session lives."""
    with ExitStack() as stack:
        hold = stack.enter_context(open(entry / "manifest", "rb"))
        with suppress(OSError):
            flock(hold, exclusive=False)
        if "manifest" not in (before := list_files(entry)):
            raise ValueError("it has just been pruned")
        for name in manifest.files.keys() | (set() if manifest.open else set(matching(before, "*.mxr"))):
            if digest(entry / name) != manifest.files.get(name):
                raise ValueError(f"{name} fails its checksum")
        if manifest.open:
            model = entry / "source" / model.name if manifest.data else model
            try:
                require_room(entry, model.stat().st_size)
            except OSError as error:  # or a new shape would compile, fail to save, and raise
                log.warning("New input shapes will not be cached: %s", error)
                setup = replace(setup, options=setup.options | setup.provider.kind.read_only)
        session = open_in(entry, setup, model, dims)
        if manifest.open and fingerprint([model.name, digest(model)]) != manifest.key["model"]:
            raise ValueError("the model changed while it was being opened")
        if not manifest.open and list_files(entry) != before:
            raise ValueError("the provider would not load it, and compiled again")
        weakref.finalize(session, stack.pop_all().close)
        return session


def build_entry(setup: Setup, model: Model, dims: dict[str, int], entry: Path, key: dict[str, str]) -> Manifest:
    kind, home = setup.provider.kind, model.path.parent
    assert kind.safe
    data = {name: digest(home / name) for name in model.data}
    placed = placement(open_in(entry, setup, model.path, dims), kind)
    programs = matching(list_files(entry), MODES[kind.safe].program)
    pads = any(map(PADDING_SETTING.search, setup.options | program_variables()))
    is_open = bool(kind.cache_option and (len(programs) < placed.partitions or pads))
    if not programs and not is_open:
        raise ValueError("the provider wrote no program")
    if is_open and data:  # a compile at run time reads the weights again, and by then the user's may be new ones
        for name in (model.path.name, *data):
            (entry / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(home / name, entry / "source" / name)
    if cache_key(setup, model.path, dims) != key or data != {name: digest(home / name) for name in data}:
        raise ValueError("the model changed while it was being compiled")
    manifest = Manifest(key, data, {name: digest(entry / name) for name in list_files(entry)}, is_open)
    (entry / "manifest.new").write_text(json.dumps([fingerprint(asdict(manifest)), asdict(manifest)]), "ascii")
    (entry / "manifest.new").replace(entry / "manifest")
    return manifest


def open_in(entry: Path | None, setup: Setup, model: Path, dims: dict[str, int]) -> Session:
    """Start a session whose only cache is the entry, if there is one."""
    kind = setup.provider.kind
    mode, folder = (kind.safe, provider_path(entry, kind)) if entry else (None, "")
    if not kind.cache_variable:
        return start_session(setup, model, dims, mode, folder)
    with PROCESS_LOCK:  # MIGraphX reads its variables while a session is created, and they win over the options
        original = variables(PROGRAM_VARIABLE)
        try:
            os.environ.update(program_variables())
            for name in variables(CACHE_VARIABLE):
                del os.environ[name]
            os.unsetenv(kind.cache_variable)  # native code can set it without os.environ knowing
            return start_session(setup, model, dims, mode, folder)
        finally:
            os.environ.update(original)


def provider_path(folder: Path, kind: Kind) -> str:
    """A name for the folder that reaches the provider intact. Only MIGraphX on Windows is particular."""
    if sys.platform != "win32" or not kind.cache_option:
        return str(folder)
    name = narrow(folder) if narrow(folder).isascii() else os.path.relpath(folder)  # 8.3 names can be turned off
    if not name.isascii():
        raise ValueError(f"the provider cannot open {folder}; choose a cache folder with an ASCII path")
    return name


def read_manifest(entry: Path) -> Manifest | None:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        checksum, fields = json.loads((entry / "manifest").read_bytes())
        if checksum == fingerprint(fields):
            return Manifest(**fields)
    return None


def entries(cache_dir: Path, prefix: str) -> list[Path]:
    """Our entries whose names begin so, the most recently used first."""
    used = {}
    for entry in cache_dir.glob(f"{prefix}-*"):
        with suppress(OSError):  # another process may be removing it
            if re.fullmatch(r"mxr-[0-9a-f]{8}-[0-9a-f]{16}-[0-9a-f]{8}", entry.name) and not entry.is_symlink():
                used[entry] = entry.stat().st_mtime_ns
    return sorted(used, key=used.__getitem__, reverse=True)


def what_changed(key: dict[str, str], earlier: list[Path]) -> str:
    last = next(filter(None, map(read_manifest, earlier)), None)
    if last is None:
        return "no entry for this model yet"
    return "changed: " + (", ".join(part for part in key if key[part] != last.key.get(part)) or "external data")


def prune(recent_first: list[Path], current: Manifest) -> None:
    same, superseded = [], []
    for entry in recent_first:
        manifest = read_manifest(entry)
        if manifest and (manifest.key.get("model"), manifest.data) == (current.key["model"], current.data):
            same.append(entry)
        else:
            superseded.append(entry)
    if same[KEEP_CURRENT:]:
        log.warning("Over %d setups of one model share this cache, so the least recently used goes.", KEEP_CURRENT)
    for entry in same[KEEP_CURRENT:] + superseded[KEEP_SUPERSEDED:]:
        discard(entry)


def discard(entry: Path) -> None:
    """Remove an entry, unless a session is using it. Files that someone else put there stay."""
    manifest = read_manifest(entry)
    with suppress(OSError), ExitStack() as stack:
        if sys.platform != "win32" and (entry / "manifest").exists():
            flock(stack.enter_context(open(entry / "manifest", "r+b")), exclusive=True)
        (entry / "manifest").unlink(missing_ok=True)  # Windows refuses this while a session has it open
        for name in list_files(entry):
            if (manifest and name in manifest.files) or any(fnmatch(name, ours) for ours in ENTRY_FILES):
                (entry / name).unlink()
        for folder, _, _ in os.walk(entry, topdown=False):
            os.rmdir(folder)


def flock(file: IO[bytes], exclusive: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)


def require_room(folder: Path, size: int) -> None:
    """Raise OSError now, rather than after a compile. os.access() would ignore Windows permissions."""
    folder.mkdir(parents=True, exist_ok=True)
    trial = folder / f"manifest.{os.urandom(8).hex()}"
    trial.touch(exist_ok=False)
    trial.unlink()
    if shutil.disk_usage(folder).free < size + 2**16:
        raise OSError(f"No space left in {folder}")


def list_files(folder: Path) -> Files:
    found = {}
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in (*names, *folders)):
            with suppress(OSError):  # another process may be removing it
                if path.is_symlink() or not path.is_dir():
                    found[path.relative_to(folder).as_posix()] = (path.lstat().st_size, path.lstat().st_mtime_ns)
    return dict(sorted(found.items()))


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatch(name, pattern)]


def fingerprint(value: object) -> str:
    import xxhash

    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest(path: Path) -> str:
    """A checksum of the file's bytes. A large file is streamed in four parts at once."""
    import xxhash

    block, size = 2**19, path.stat().st_size
    part = block * max(16, math.ceil(size / block / 4))

    def digest_part(start: int, buffer: memoryview) -> str:
        state = xxhash.xxh3_128()
        with open(path, "rb") as file:
            file.seek(start)
            for _ in range(part // block):
                state.update(buffer[: file.readinto(buffer)])
        return state.hexdigest()

    starts = range(0, size, part)
    buffers = [memoryview(bytearray(block)) for _ in starts]
    if size > part:
        with suppress(RuntimeError), ThreadPoolExecutor(4) as pool:  # pools refuse work once the main thread has ended
            return fingerprint(list(pool.map(digest_part, starts, buffers)))
    return fingerprint(list(map(digest_part, starts, buffers)))


# ======================================================================================================================
# 4. The model and its inputs
# ======================================================================================================================

Array: TypeAlias = "np.ndarray[Any, Any]"
RESNET_NAME, RESNET_BYTES = "resnet50.onnx", 102_442_452
RESNET_URL = "{hub}/onnxmodelzoo/resnet50-v2-7/resolve/main/resnet50-v2-7.onnx"
RESNET_SHA256 = "79102261eb6e5fd7af5d27f41316293e388c5cb691e5d25bfb035c4f64fefe31"
INPUT_LIMIT = 4 * 2**30  # bytes, of all inputs together
PROTOBUF_LIMIT = 2 * 2**30
PASS_INDICES_ON = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# The numpy type of each ONNX element type that has one, by its number.
DTYPES = dict(enumerate(("f4", "u1", "i1", "u2", "i2", "i4", "i8", "U", "?", "f2", "f8", "u4", "u8", "c8", "c16"), 1))


class Input(NamedTuple):
    name: str
    dtype: str
    dims: tuple[int | str | None, ...] | None  # a size, a name or neither; None if even the rank is unknown
    rows: int  # of the table that it indexes, or 0


@dataclass(frozen=True)
class Model:
    path: Path
    inputs: tuple[Input, ...]
    beyond_numpy: tuple[str, ...]  # the inputs and outputs that numpy cannot hold
    operators: frozenset[str]
    data: tuple[str, ...]  # its external-data files
    size: int  # bytes, with those


def download(url: str, target: Path, size: int, sha256: str, pauses: tuple[float, ...] = (1, 4)) -> None:
    """Fetch a file, with one more try after each pause. Raises OSError, and then leaves nothing behind."""
    import hashlib

    import requests

    part = target.with_name(f"{target.name}.{os.urandom(4).hex()}.part")
    try:
        with open(part, "xb") as file, requests.get(url, stream=True, timeout=(10, 30)) as response:
            response.raise_for_status()
            checksum = hashlib.sha256()
            for chunk in response.iter_content(2**20):
                checksum.update(chunk)
                file.write(chunk)
                if file.tell() > size:
                    break
                show_status(f"[{'#' * (40 * file.tell() // size):40}] {file.tell() / 1e6:.0f} of {size / 1e6:.0f} MB")
        if checksum.hexdigest() != sha256:
            raise OSError("what arrived has the wrong SHA-256")
        if not os.path.lexists(target):
            part.rename(target)
        return
    except requests.RequestException as error:
        status = 500 if error.response is None else error.response.status_code
        if not pauses or (status < 500 and status not in (408, 429)):
            raise
    finally:
        show_status("")
        part.unlink(missing_ok=True)
    time.sleep(pauses[0])
    download(url, target, size, sha256, pauses[1:])


def build_resnet50(path: Path) -> None:
    """ResNet-50 v1.5 with a symbolic batch and seeded weights."""
    from onnx import TensorProto, helper, numpy_helper, save

    rng = np.random.default_rng(50)
    nodes: list[Any] = []
    weights: list[Any] = []

    def node(op: str, *inputs: str | Array, **attributes: Any) -> str:
        name = f"{op}_{len(nodes)}"
        names = [x if isinstance(x, str) else f"{name}_{i}" for i, x in enumerate(inputs)]
        arrays = [(x, n) for x, n in zip(inputs, names, strict=True) if not isinstance(x, str)]
        weights.extend(numpy_helper.from_array(x.astype(np.float32), n) for x, n in arrays)
        nodes.append(helper.make_node(op, names, [name], **attributes))
        return name

    def conv(x: str, before: int, after: int, k: int, stride: int = 1, gain: float = 1) -> str:
        kernel = rng.standard_normal((after, before, k, k), np.float32) * math.sqrt(2 / (before * k * k))
        x = node("Conv", x, kernel, strides=[stride] * 2, pads=[k // 2] * 4)
        bias, mean = rng.normal(0, 0.1, (2, after))
        return node("BatchNormalization", x, np.full(after, gain), bias, mean, np.ones(after))

    x = node("MaxPool", node("Relu", conv("data", 3, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else conv(x, channels, 4 * width, 1, stride)
            x = node("Relu", conv(node("Relu", conv(x, channels, width, 1)), width, width, 3, stride))
            x = node("Relu", node("Add", conv(x, width, 4 * width, 1, gain=0.2), shortcut))  # 0.2 keeps sums small
            channels = 4 * width
    x = node("Flatten", node("GlobalAveragePool", x))
    x = node("Gemm", x, rng.normal(0, 0.02, (1000, channels)), np.zeros(1000), transB=1)
    data = helper.make_tensor_value_info("data", TensorProto.FLOAT, ["N", 3, 224, 224])
    logits = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["N", 1000])
    graph = helper.make_graph(nodes, "resnet50", [data], [logits], weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def check_model_file(path: Path, role: str = "The model") -> None:
    """Name the usual things that are found in a model's place."""
    try:
        with open(path, "rb") as file:
            head = file.read(64).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    except OSError as error:
        raise UserError(f"{role} {path} cannot be read: {error.strerror}. Check the path.") from error
    if not path.stat().st_size:
        raise UserError(f"{role} {path} is empty. Download or export it again.")
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{role} {path} is a Git LFS pointer. Run `git lfs pull` to get the file itself.")
    if head.startswith((b"<!doctype html", b"<html")):
        raise UserError(f"{role} {path} is an HTML page. Download the raw file instead.")


@cache
def onnx_schema() -> Any:
    """onnx's protobuf classes alone. `import onnx` can take longer than three warm starts."""
    package = importlib.util.find_spec("onnx")
    if not package or not package.origin:
        raise ModuleNotFoundError(name="onnx")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", Path(package.origin).with_name("onnx_ml_pb2.py"))
    assert spec and spec.loader
    schema = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(schema)
    return schema


def parse_without_weights(message: Any, file: IO[bytes], end: int) -> None:
    """Fill a protobuf message from the file, field by field, and step over the bytes of the graph's weights."""

    def varint() -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := file.read(1)[0]) & 127) << shift
            if byte < 128:
                break
        return value

    while (begin := file.tell()) < end:
        number, wire_type = divmod(varint(), 8)
        amount = varint() if wire_type in (0, 2) else {1: 8, 5: 4}[wire_type]
        after = file.tell() + (amount if wire_type else 0)
        if after > end:
            raise IndexError
        name = getattr(message.DESCRIPTOR.fields_by_number.get(number), "name", None)
        if name in ("graph", "initializer"):
            parse_without_weights(message.graph if name == "graph" else message.initializer.add(), file, after)
        elif name not in ("raw_data", "float_data"):
            file.seek(begin)
            message.MergeFromString(file.read(after - begin))
        file.seek(after)


def walk(nodes: Iterable[Any]) -> Iterator[Any]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        yield from walk(inner for a in node.attribute for graph in (a.g, *a.graphs) for inner in graph.node)


def read_model(path: Path) -> Model:
    from google.protobuf.message import DecodeError

    check_model_file(path)
    proto = onnx_schema().ModelProto()
    try:
        with open(path, "rb") as file:
            parse_without_weights(proto, file, min(path.stat().st_size, PROTOBUF_LIMIT))
    except (DecodeError, LookupError):
        proto.Clear()
    if any(isinstance(value.name, bytes) for value in (*proto.graph.input, *proto.graph.output)):
        raise UserError(f"The model {path} has an input or output whose name is not UTF-8. Export it again.")
    if not (proto.graph.output and proto.opset_import):
        raise UserError(f"The model {path} is cut short, or is not an ONNX file. Download or export it again.")
    nodes = list(walk(node for body in (proto.graph, *proto.functions) for node in body.node))
    attributes = [a for node in nodes for a in node.attribute] + [a for f in proto.functions for a in f.attribute_proto]
    graphs = [proto.graph, *(graph for a in attributes for graph in (a.g, *a.graphs))]
    sparse = [s for g in graphs for s in g.sparse_initializer]
    sparse += [s for a in attributes for s in (a.sparse_tensor, *a.sparse_tensors)]
    tensors = [t for g in graphs for t in g.initializer] + [t for a in attributes for t in (a.t, *a.tensors)]
    data = external_data(path, tensors + [t for s in sparse for t in (s.values, s.indices)])
    size = sum((path.parent / name).stat().st_size for name in (path.name, *data))
    inputs = read_inputs(proto.graph)
    beyond = [spec.name for spec in inputs if not spec.dtype]
    beyond += [value.name for value in proto.graph.output if value.type.tensor_type.elem_type not in (0, *DTYPES)]
    return Model(path, inputs, tuple(beyond), frozenset(node.op_type for node in nodes), data, size)


def read_source_model(path: Path) -> Model:
    model = None if path.suffix.lower() == ".mxr" else read_model(path)
    if model is None or "EPContext" in model.operators:
        raise UserError(
            f"{path} is already compiled. Give the original ONNX file as the model; --check-cache audits a context "
            "model, or a folder of .mxr files, against it."
        )
    return model


def external_data(model: Path, tensors: list[Any]) -> tuple[str, ...]:
    ends: dict[str, int] = {}
    for tensor in tensors:
        if tensor.data_location == tensor.EXTERNAL:
            facts = {entry.key: entry.value for entry in tensor.external_data}
            end = sum(int(facts[key]) for key in ("offset", "length") if facts.get(key, "").isdecimal())
            ends[facts.get("location", "")] = max(end, ends.get(facts.get("location", ""), 0))
    homes = (model.parent.resolve(), model.resolve().parent)  # download caches link a model and its data alike
    for name, end in ends.items():
        file = model.parent / name
        if Path(name).anchor or ".." in Path(name).parts or not any(map(file.resolve().is_relative_to, homes)):
            raise UserError(f"The external data {name} lies outside the model's folder. Save it beside the model.")
        if not file.exists():
            raise UserError(f"The model's external data {file} is missing. Copy it there.")
        check_model_file(file, "The model's external data")
        if file.stat().st_size < end:
            raise UserError(f"The model's external data {file} is cut short. Download or export it again.")
    return tuple(sorted(ends))


def read_inputs(graph: Any) -> tuple[Input, ...]:
    weights = {t.name: t.dims for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    rows: dict[str, int] = {}
    for node in reversed(graph.node):  # follow each index back from its table to the input that it comes from
        if node.op_type == "Gather" and len(node.input) == 2 and weights.get(node.input[0]):
            shape, axis = weights[node.input[0]], next((a.i for a in node.attribute if a.name == "axis"), 0)
            index, count = node.input[1], shape[axis % len(shape)]
        elif node.op_type in PASS_INDICES_ON and node.input and rows.keys() & node.output[:1]:
            index, count = node.input[0], rows[node.output[0]]
        else:
            continue
        rows[index] = min(count, rows.get(index, count))
    inputs = []
    for value in graph.input:
        tensor = value.type.tensor_type
        if value.name not in weights and not value.type.HasField("optional_type"):  # old files list their weights
            known = tuple(map(read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
            inputs.append(Input(value.name, DTYPES.get(tensor.elem_type, ""), known, rows.get(value.name, 0)))
    return tuple(inputs)


def read_dim(dim: Any) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return None if dim.dim_param in ("", "?", "-1", "None") else str(dim.dim_param)  # exporters' words for "any"


def drop_folded_inputs(saved: Path, session: Session) -> None:
    """IR version 3 lists weights as inputs. onnxruntime saves those that it folded away as required inputs."""
    proto = onnx_schema().ModelProto.FromString(saved.read_bytes())
    if proto.ir_version < 4:
        needed = {item.name for item in (*session.get_inputs(), *proto.graph.initializer)}
        kept = [value for value in proto.graph.input if value.name in needed]
        proto.graph.ClearField("input")
        proto.graph.input.extend(kept)
        saved.write_bytes(proto.SerializeToString())


def check_dims(model: Model, dims: Mapping[str, int]) -> list[str]:
    """Returns the names of the model's symbolic dimensions."""
    names = list(dict.fromkeys(dim for spec in model.inputs for dim in spec.dims or () if isinstance(dim, str)))
    for name, size in dims.items():
        if name not in names:
            raise UserError(f"The model has no dimension '{name}'. Its symbolic ones: {', '.join(names) or 'none'}.")
        if not isinstance(size, int | np.integer) or size < 1:
            raise UserError(f"The dimension '{name}' cannot be {size!r}. Give a whole number, 1 or more.")
    return names


def check_size(sizes: Iterable[int]) -> None:
    if sum(sizes) > INPUT_LIMIT:
        raise UserError(f"The inputs exceed the limit of {INPUT_LIMIT // 2**30} GiB. Use a smaller --dim or --inputs.")


def make_inputs(model: Model, dims: dict[str, int], npz: Path | None) -> tuple[dict[str, Array], dict[str, int]]:
    """The arrays to run on, and the size of each symbolic dimension."""
    names = check_dims(model, dims)
    if model.beyond_numpy:
        raise UserError(f"'{model.beyond_numpy[0]}' is not a tensor that numpy can hold. Export it as float32.")
    for spec in model.inputs:
        if spec.dims is None and not npz:
            raise UserError(f"The model gives no shape for its input '{spec.name}'. Pass one with --inputs.")
    if npz:
        return load_inputs(model, dict(dims), npz)
    sizes = {name: dims.get(name, 1) for name in names}
    shapes = [[d if isinstance(d, int) else sizes.get(d or "", 1) for d in spec.dims or ()] for spec in model.inputs]
    pairs = list(zip(model.inputs, shapes, strict=True))
    check_size(math.prod(shape) * (np.dtype(spec.dtype).itemsize or 16) for spec, shape in pairs)
    rng = np.random.default_rng(0)
    try:
        return {spec.name: np.asarray(random_values(spec, shape, rng), spec.dtype) for spec, shape in pairs}, sizes
    except ValueError as error:
        raise UserError(f"numpy cannot make inputs of these shapes: {error}. Check --dim.") from error


def random_values(spec: Input, shape: list[int], rng: np.random.Generator) -> Any:
    dtype: Any = np.dtype(spec.dtype)
    if "mask" in spec.name.lower() and dtype.kind != "U":
        return np.ones(shape, dtype)
    if dtype.kind in "fc":
        return rng.standard_normal(shape, np.float32)
    if dtype.kind in "iu" and spec.rows:
        return rng.integers(0, min(spec.rows, np.iinfo(dtype).max), shape, dtype)
    if dtype.kind == "U" or (dtype.itemsize == 1 and shape):  # text, flags, pixels and quantized values
        return rng.integers(0, 2 if dtype.kind == "b" else 128, shape, np.uint8)
    return np.ones(shape, dtype)  # valid as a count, a size, a divisor and nearly any index


def load_inputs(model: Model, sizes: dict[str, int], npz: Path) -> tuple[dict[str, Array], dict[str, int]]:
    """Read an .npz file. Every header is checked before any array is allocated."""
    import zipfile
    import zlib

    from numpy.lib import format as npy

    try:
        with zipfile.ZipFile(npz) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            wanted = [spec.name for spec in model.inputs]
            if members.keys() != set(wanted):
                raise UserError(f"{npz} holds {list(members)}, but the model's inputs are {wanted}. Use those names.")
            needed = []
            for spec in model.inputs:
                with archive.open(members[spec.name]) as file:
                    old = npy.read_magic(file) == (1, 0)
                    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
                if dtype.hasobject:
                    raise UserError(f"'{spec.name}' in {npz} holds pickled objects. Save it as numbers or text.")
                needed.append(math.prod(map(abs, shape)) * max(dtype.itemsize, np.dtype(spec.dtype).itemsize))
                check_size(needed)
                fit_shape(spec, shape, sizes)
            arrays = (npy.read_array(archive.open(members[name]), allow_pickle=False) for name in wanted)
            return {spec.name: convert(spec, array) for spec, array in zip(model.inputs, arrays, strict=True)}, sizes
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{npz} cannot be read as an .npz file: {error}. Write it with numpy.savez().") from error


def fit_shape(spec: Input, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    """Let the shape set the sizes that are still free, and refuse it if it contradicts the others."""
    if spec.dims is not None:
        fitted = [sizes.setdefault(dim, n) if isinstance(dim, str) else n if dim is None else dim
                  for dim, n in zip(spec.dims, shape, strict=False)]  # fmt: skip
        if len(shape) != len(spec.dims) or fitted != list(shape):
            raise UserError(
                f"The input '{spec.name}' has the shape {list(shape)}, but the model takes {list(spec.dims)}"
                f"{f' with {sizes}' if sizes else ''}. Change --inputs or --dim."
            )


def convert(spec: Input, array: Array) -> Array:
    target = np.dtype(spec.dtype)
    fits = array.dtype.kind in {"U": "US", "c": "biufc"}.get(target.kind, "biuf")
    if fits and array.dtype.kind == "S":
        array = np.char.decode(array, "utf-8")
    with np.errstate(all="ignore"):
        converted = np.asarray(array, target if fits else None, order="C")
        if target.kind in "fc":  # rounding is fine, but overflow is not
            fits = fits and np.array_equal(np.isfinite(converted), np.isfinite(array))
        elif target.kind != "U":
            fits = fits and np.array_equal(converted, array)
    if not fits:
        raise UserError(f"The {array.dtype} values of '{spec.name}' do not fit {target.name}. Convert them first.")
    if converted.dtype.name != array.dtype.name:
        log.warning("The input '%s' was converted from %s to %s.", spec.name, array.dtype.name, target.name)
    return converted


# ======================================================================================================================
# 5. Starts: each is a new process, as a restart of the user's application would be
# ======================================================================================================================

T = TypeVar("T")
Outputs = dict[str, Array]
WINDOWS_STATUS = {
    0xC0000005: "an access violation",
    0xC0000017: "no memory left",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
    0xC06D007E: "a missing DLL",
    0xE06D7363: "an uncaught C++ exception",
}


@dataclass(frozen=True)
class Job:
    setup: Setup
    model: Path
    dims: dict[str, int]  # those to pin
    inputs: Path
    runs: int = 0  # steady inferences to time
    mode: str | None = None
    folder: Path = Path()  # the working directory


class Latency(NamedTuple):
    numpy_s: float
    device_s: float | None = None
    device: str | None = None
    outputs: Outputs | None = None  # as read back from the device
    unbound: str | None = None  # why there are no figures for the device


@dataclass(frozen=True)
class Start:
    create_s: float
    first_run_s: float
    placed: Placement
    outputs: Outputs
    again: Outputs  # from a second run of the same program
    latency: Latency | None = None
    said: tuple[str, ...] = ()  # what cached_session() logged


class Failure(NamedTuple):
    text: str
    died: bool = False  # as opposed to raising an error


class Notes(logging.Handler):
    """Shows what is logged, and keeps it for the report."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.lines:
            self.lines.append(record.getMessage())
            say(record.getMessage())


def measure(job: Job) -> Start:
    """One start. It runs inside its folder, so that the only path that the provider has to parse is "."."""
    provider, notes = job.setup.provider, Notes(logging.INFO)
    log.addHandler(notes)
    log.setLevel(logging.INFO)
    feed = load_message(job.inputs)
    if provider.library:
        register(provider)
    os.chdir(job.folder)
    began = time.perf_counter()
    if job.mode == "safe":
        name, options = "auto" if provider.library else provider.kind.name, job.setup.options
        session = cached_session(job.model, ".", provider=name, ep_library=provider.library, device=provider.index,
                                 options=options, dims=job.dims, optimization=job.setup.optimization)  # fmt: skip
    else:
        session = start_session(job.setup, job.model, job.dims, job.mode)
    atexit.register(id, session)  # keeps it alive, so that a crash in its destructor comes after the results
    created = time.perf_counter()
    values = session.run(None, feed)
    ran = time.perf_counter()
    outputs, again = name_outputs(session, values), name_outputs(session, session.run(None, feed))
    latency = time_runs(session, feed, values, job.runs) if job.runs else None
    placed = placement(session, provider.kind)
    return Start(created - began, ran - created, placed, outputs, again, latency, tuple(notes.lines))


def name_outputs(session: Session, values: list[Any]) -> Outputs:
    """One array for each output, or for each item of a sequence or map."""

    def flatten(name: str, value: Any) -> Iterator[tuple[str, Array]]:
        if isinstance(value, list | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from flatten(f"{name}[{key!r}]", item)
        elif value is not None:
            yield name, np.array(value)

    return dict(item for o, value in zip(session.get_outputs(), values, strict=True) for item in flatten(o.name, value))


def time_runs(session: Session, feed: dict[str, Array], values: list[Any], runs: int) -> Latency:
    """Median latency with numpy arrays, then with tensors that stay on the device."""

    def median(run: Callable[[], object]) -> float:
        import timeit

        return float(np.median(timeit.repeat(run, number=1, repeat=runs + 1)[1:]))

    numpy_s = median(lambda: session.run(None, feed))
    if not all(isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in (*feed.values(), *values)):
        return Latency(numpy_s, unbound="it takes numeric tensors only.")
    memories = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
    gpu = next((memory for memory in memories if memory.name.lower() != "cpu"), None)
    place = ("gpu", gpu.device_id, gpu.device_vendor_id) if gpu else ("cpu", 0, -1)
    try:
        binding = session.io_binding()
        inputs = {name: ort.OrtValue.ortvalue_from_numpy(array, *place) for name, array in feed.items()}
        for name, tensor in inputs.items():
            binding.bind_ortvalue_input(name, tensor)
        for output, like in zip(session.get_outputs(), values, strict=True):
            tensor = ort.OrtValue.ortvalue_from_shape_and_type(like.shape, like.dtype.type, *place)
            binding.bind_ortvalue_output(output.name, tensor)
        device_s = median(lambda: (session.run_with_iobinding(binding), binding.synchronize_outputs()))
        return Latency(numpy_s, device_s, place[0], name_outputs(session, binding.copy_outputs_to_cpu()))
    except Exception as error:
        return Latency(numpy_s, unbound=advise(str(error)))


def load_message(path: Path) -> Any:
    """Read what our own parent or child wrote into our private folder. Users' files never come this way."""

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:  # one side may know this file as __main__
            return globals()[name] if module in ("__main__", Path(__file__).stem) else super().find_class(module, name)

    with open(path, "rb") as file:
        return Reader(file).load()


def save_message(path: Path, value: object) -> None:
    with open(path.with_suffix(".new"), "wb") as file:
        pickle.dump(value, file, protocol=5)
    path.with_suffix(".new").replace(path)


def child_main(scratch: Path) -> int:
    if sys.platform == "win32":  # join a job that ends with this process; stop() uses the process group elsewhere
        from ctypes import c_uint32, c_void_p, sizeof, windll

        limits = (c_uint32 * 36)(0, 0, 0, 0, 0x2000)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION: KILL_ON_JOB_CLOSE
        job = c_void_p(windll.kernel32.CreateJobObjectW(None, None))
        windll.kernel32.SetInformationJobObject(job, 9, limits, sizeof(limits))
        windll.kernel32.AssignProcessToJobObject(job, c_void_p(-1))
    importlib.import_module("onnxruntime")
    if sys.stdin.read():  # wait for the word to go; without it, the parent has gone
        try:
            result = load_message(scratch / "call")()
        except Exception as error:
            result = Failure(str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")
        save_message(scratch / "result", result)
    return 0


class Children:
    """Makes each call in a new process, where a provider may crash, hang or print what it likes.

    The next process is launched ahead of its call, since Python's own start can take longer than a warm one.
    """

    def __init__(self, scratch: Path, timeout: float | None) -> None:
        self.scratch, self.timeout = scratch, timeout
        self.waiting = [self.launch()]

    def launch(self) -> subprocess.Popen[bytes]:
        env = {k: v for k, v in os.environ.items() if not CACHE_VARIABLE.match(k)} | program_variables()
        # AMD's plugin loads every embedded program through one fixed name in the temporary folder.
        env |= dict.fromkeys(("TMPDIR", "TMP", "TEMP"), narrow(self.scratch))
        command, pipe = [sys.executable, os.path.abspath(__file__), "--child", str(self.scratch)], subprocess.PIPE
        return subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=env, start_new_session=True
        )

    def close(self) -> None:
        while self.waiting:
            stop(self.waiting.pop())

    def call(self, function: Callable[[], T], what: str, launch_next: bool = True) -> T | Failure:
        save_message(self.scratch / "call", function)
        (answer := self.scratch / "result").unlink(missing_ok=True)
        while len(self.waiting) < 1 + launch_next:
            self.waiting.append(self.launch())
        status, printed = supervise(self.waiting.pop(0), self.timeout, what)
        result = load_message(answer) if answer.exists() else Failure("", died=True)
        ending = f"it passed --timeout {self.timeout:g} s" if status is None else describe_exit(status)
        if not isinstance(result, Failure):
            if status != 0:
                log.warning("%s: the results were saved, and then %s.", what, ending)
            return cast(T, result)
        lines = [line for line in re.sub(r"\x1b\[[0-9;]*m|\0", "", printed).splitlines() if line.strip()]
        last = " | ".join(line[-200:] for line in lines[-3:] if line.strip()[-40:] not in result.text)
        text = (result.text[-600:] or ending).rstrip(".") + (f". Its last lines: {last}" if last else "")
        return Failure(text, result.died)

    def must(self, function: Callable[[], T], what: str, message: str = "{}") -> T:
        result = self.call(function, what)
        if isinstance(result, Failure):
            raise UserError(message.format(f"{result.text}."))
        return result


def supervise(process: subprocess.Popen[bytes], timeout: float | None, what: str) -> tuple[int | None, str]:
    """Let a child go. Returns its exit status, or None after a time-out, and the end of what it printed."""
    tail, began = bytearray(), time.monotonic()

    def talk() -> None:
        assert process.stdin and process.stdout
        with suppress(OSError), process.stdin:
            process.stdin.write(b"go")
        with process.stdout:
            while chunk := process.stdout.read(65536):
                tail[:] = (tail + chunk)[-8192:]
        process.wait()

    talker = threading.Thread(target=talk, daemon=True)
    try:
        talker.start()
        while process.poll() is None and time.monotonic() - began < (timeout or math.inf):
            talker.join(0.2)
            show_status(f"{what}: {time.monotonic() - began:.0f} s")
        status = process.poll()
    finally:
        stop(process)
        show_status("")
    talker.join(2)
    return status, tail.decode(errors="replace")


def stop(process: subprocess.Popen[bytes]) -> None:
    """End a child and all that it has started: the GPU compiler runs in processes of its own."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def describe_exit(status: int) -> str:
    if status >= 0xC0000000:
        return f"it crashed with {WINDOWS_STATUS.get(status, 'a fault')} (Windows status 0x{status:08X})"
    if status < 0:
        name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
        hint = ", which often means out of memory" if name == "SIGKILL" else ""
        return f"it was ended by {name} ({signal.strsignal(-status)}){hint}"
    return f"it exited with status {status}"


@contextmanager
def temporary_folder(parent: Path, mode: int = 0o700) -> Iterator[Path]:
    folder = parent / f"mxr-run-{os.urandom(4).hex()}"
    folder.mkdir(mode)
    try:
        yield folder
    finally:
        for pause in (0, 0.2, 0.5, 2):  # on Windows, a process that has just ended can hold its files a moment longer
            if folder.exists():
                time.sleep(pause)
                shutil.rmtree(folder, ignore_errors=True)


# ======================================================================================================================
# 6. Verdicts: pure functions of what was measured
# ======================================================================================================================

RTOL = {2: 1e-2, 4: 1e-4, 8: 1e-9}  # by the bytes of a floating-point number; other types have none
WORST_LAST = ("identical", "close", "inconclusive", "different")
RANDOM_OPERATOR = re.compile("Random|Bernoulli|Multinomial")
WRONG_INPUTS = re.compile("invalid dimensions|Invalid rank|Invalid input name|Required inputs|Unexpected input data")
OUT_OF_MEANS = re.compile("passed --timeout|SIGKILL|no memory left|Memory ran out|disk is full")
ON_THE_CPU = "ran on the CPU: the provider took no node. Check that it supports the model's operators."
NO_ENTRY = "has no entry for this model and shape"


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None


class Audit(NamedTuple):
    path: Path  # --check-cache
    mode: str  # the mode that makes that kind of cache


@dataclass(frozen=True)
class Plan:
    job: Job
    model: Model
    generated: bool
    shapes: dict[str, list[int]]
    modes: list[str]
    audit: Audit | None
    tolerance: Tolerance
    children: Children
    work: Path  # where the starts write
    out_dir: Path | None


class Match(NamedTuple):
    verdict: str
    max_abs_diff: float | None = None
    why: str = ""


@dataclass(frozen=True)
class Trial:
    """A cold start, a warm start, and the files in between. A start that was never made is None."""

    cold: Start | Failure | None
    warm: Start | Failure | None
    before: Files  # what the warm start found
    after: Files


@dataclass(frozen=True)
class Row:
    mode: str
    status: str
    reason: str | None = None
    loaded: bool | None = None
    evidence: str | None = None
    match: Match | None = None
    trial: Trial = field(default_factory=lambda: Trial(None, None, {}, {}))
    kept: Path | None = None


def compare_arrays(name: str, expected: Array, actual: Array, tolerance: Tolerance) -> Match:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        what = f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        return Match("different", None, f"'{name}' is {what}")
    a, b, kind = expected.ravel(), actual.ravel(), expected.dtype.kind
    if kind in "OUS":
        return Match("identical", 0.0) if np.array_equal(a, b) else Match("different", None, f"'{name}' has other text")
    rtol = 0.0
    if kind in "fc":
        rtol = RTOL[a.real.itemsize] if tolerance.rtol is None else tolerance.rtol
        finite = np.isfinite(a) & np.isfinite(b)
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return Match("different", None, f"'{name}' has NaN or infinity in other places")
        if a.size and not finite.any():
            return Match("inconclusive", None, f"'{name}' is all NaN or infinity. Give real data with --inputs")
        a, b = a[finite], b[finite]
    if a.tobytes() == b.tobytes():
        return Match("identical", 0.0)
    with np.errstate(over="ignore"):
        wide = a.astype(np.result_type(a, np.float64))
        # Unsigned subtraction is exact for any two integers, where float64 is not.
        gap = abs(wide - b) if kind in "fc" else np.maximum(a, b).astype("u8") - np.minimum(a, b).astype("u8")
        # The lower quartile, so that a few huge values, such as a mask's, cannot excuse the rest.
        typical = np.quantile(abs(wide[wide != 0]), 0.25) if wide.any() else 0.0
        close = np.all(gap <= rtol * abs(wide) + (rtol * typical if tolerance.atol is None else tolerance.atol))
    largest = min(float(gap.max()), sys.float_info.max)
    return Match("close" if close else "different", largest, f"'{name}' is off by up to {largest:.3g}")


def worst(matches: list[Match]) -> Match:
    gaps = [match.max_abs_diff for match in matches if match.max_abs_diff is not None]
    match = max(matches, key=lambda match: (WORST_LAST.index(match.verdict), match.max_abs_diff or 0))
    return match if match.max_abs_diff is None else match._replace(max_abs_diff=max(gaps))


def compare(expected: Outputs, actual: Outputs, tolerance: Tolerance) -> Match:
    if expected.keys() != actual.keys():
        return Match("different", None, f"only one side has the output '{min(expected.keys() ^ actual.keys())}'")
    matches = [compare_arrays(name, array, actual[name], tolerance) for name, array in expected.items()]
    if not any(array.size for array in expected.values()):
        matches.append(Match("inconclusive", None, "every output is empty. Give real data with --inputs"))
    return worst(matches)


def judge_outputs(fresh: Start, starts: list[Start], model: Model, tolerance: Tolerance) -> Match:
    match = worst([compare(fresh.outputs, start.outputs, tolerance) for start in starts])
    unsteady = any(compare(s.outputs, s.again, tolerance).verdict == "different" for s in (fresh, *starts))
    if unsteady or (match.verdict == "different" and any(map(RANDOM_OPERATOR.match, model.operators))):
        why = "one program gives other outputs at each run. Remove random operators, or widen --rtol"
        return Match("inconclusive", match.max_abs_diff, why)
    return match


def judge_binding(start: Start, tolerance: Tolerance) -> Match | None:
    """The outputs with I/O binding, against those with numpy arrays."""
    return compare(start.outputs, start.latency.outputs, tolerance) if start.latency and start.latency.outputs else None


def judge_load(mode: Mode, trial: Trial, on_cpu: bool) -> tuple[bool | None, str]:
    """Did the warm start load the program? Returns the evidence, or what happened instead and what to do."""
    cold, warm, programs = trial.cold, trial.warm, matching(trial.before, mode.program)
    if isinstance(cold, Failure):
        return None, f"the cold start failed: {advise(cold.text)}"
    placements = [start.placed for start in (cold, warm) if isinstance(start, Start)]
    if any(placed.all_on_cpu for placed in placements):
        return False, ON_THE_CPU
    if not programs:
        said = cold and " ".join(line for line in cold.said if line.startswith("Not cached"))
        return False, f"nothing written. {said or 'Check for an option that turns caching or MIGraphX off.'}"
    if not isinstance(warm, Start):
        assert warm
        return None if warm.died else False, f"would not load: {advise(warm.text)}"
    written = [name for name in trial.before | trial.after if trial.before.get(name) != trial.after.get(name)]
    if rewritten := matching(written, mode.program) + matching(written, "*.mxr"):  # options may dump other files
        return False, f"recompiled: the warm start wrote {rewritten[0]}. Check for force_recompile."
    if mode.context and set(warm.placed.on_provider) != {"EPContext"}:
        return False, "recompiled: the provider was given ordinary nodes, not only EPContext ones. Use another mode."
    if not on_cpu and not all(placed.on_provider for placed in placements):
        return None, "onnxruntime lists no node on the provider, so nothing shows a load. Update onnxruntime."
    wrote = "the cold start wrote" if cold else "the cache holds"
    used = "ran only EPContext nodes there, and left" if mode.context else "had the same settings, and left"
    took = f"the provider took {len((cold or warm).placed.on_provider)} node(s)"
    return True, f"{took}; {wrote} {', '.join(programs)}; the warm start {used} every program's size and mtime alone"


def judge(name: str, mode: Mode, trial: Trial, fresh: Start, plan: Plan) -> Row:
    if mode.context and isinstance(trial.cold, Failure) and "dynamic input shapes" in trial.cold.text:
        return Row(name, "skipped", "a partition has an input whose shape depends on the data. Use cache_dir.")
    starts = [start for start in (trial.cold, trial.warm) if isinstance(start, Start)]
    finished = isinstance(trial.warm or trial.cold, Start)
    match = judge_outputs(fresh, starts, plan.model, plan.tolerance) if finished else None
    loaded: bool | None = False
    if exported := mode.export and finished and matching(trial.before, mode.program):
        evidence = f"an export, which nothing loads back: wrote {', '.join(exported)}"
    else:
        loaded, evidence = judge_load(mode, trial, plan.job.setup.provider.kind == CPU)
    if loaded and name == "safe" and not any(line.startswith("hit:") for line in starts[-1].said):
        loaded, evidence = False, f"recompiled: cached_session() missed. {' '.join(starts[-1].said)}"
    if not (match and (loaded or exported)):
        return Row(name, "failed", evidence, loaded, None, match, trial)
    row = Row(name, "failed", None, loaded, evidence, match, trial)
    if match.verdict == "inconclusive":
        return replace(row, status="inconclusive", reason=f"a comparison proves nothing: {match.why}.")
    if match.verdict == "different":
        return replace(row, reason=f"outputs differ: {match.why}. Do not use this cache; for fp16, widen --rtol.")
    repeats = all(compare(start.outputs, start.again, Tolerance()).verdict == "identical" for start in starts)
    if repeats and compare(starts[0].outputs, starts[-1].outputs, Tolerance()).verdict != "identical":
        return replace(row, reason="the warm start does not reproduce its cold start bit for bit. Use another mode.")
    if (bound := judge_binding(starts[-1], plan.tolerance)) and bound.verdict == "different":
        return replace(row, reason=f"outputs differ with I/O binding: {bound.why}. Use numpy arrays.")
    return replace(row, status="ok")


def is_telling(output: Array) -> bool:
    """Would other weights show in it? Not in no detections, all zeros or a single class number."""
    return len(np.unique(output)) > 1 or (output.size == 1 and output.dtype.kind == "f" and bool(output.any()))


def judge_existing(mode: Mode, trial: Trial, fresh: Start, plan: Plan) -> Row:
    """The verdict of judge(), in the words that suit a cache which the user already has."""
    row, warm = judge("existing", mode, trial, fresh, plan), trial.warm
    if isinstance(warm, Failure) and WRONG_INPUTS.search(warm.text):
        return replace(row, reason=f"{NO_ENTRY}: it takes other inputs. Check --dim, or compile it again.")
    if isinstance(warm, Failure) and OUT_OF_MEANS.search(advise(warm.text)):
        return replace(row, status="inconclusive", reason=f"could not be checked: {advise(warm.text)}", loaded=None)
    if isinstance(warm, Failure):
        return replace(row, reason=f"is damaged, or not for this device: {advise(warm.text)} Delete it and recompile.")
    if rewritten := [name for name in trial.before if trial.before[name] != trial.after.get(name)]:
        return replace(row, reason=f"is damaged: the provider would not load {', '.join(rewritten)}. Delete that.")
    if row.match and row.match.verdict == "different":
        names = ", ".join(matching(trial.before, mode.program))
        why = f"loads but is stale, or its bytes have changed: {row.match.why}. Delete {names}; use cached_session()."
        return replace(row, reason=why)
    if matching(trial.after.keys() - trial.before, "*.mxr"):
        return replace(row, reason=f"{NO_ENTRY} for one of its partitions. Run your application once to fill it.")
    if row.status == "ok" and not any(map(is_telling, fresh.outputs.values())):
        why = "loads, but outputs as plain as these would match a stale program too. Give real data with --inputs."
        return replace(row, status="inconclusive", reason=why, match=Match("inconclusive", 0.0))
    return row


def ruled_out(name: str, plan: Plan, fresh: Start | None) -> str | None:
    """Why a mode cannot work here, if it cannot. More is known once the fresh compile has run."""
    kind, inputs = plan.job.setup.provider.kind, plan.model.inputs
    if name not in modes_of(kind):
        return f"the provider '{kind.name}' lacks this mode. It has: {', '.join(modes_of(kind))}."
    if not (mode := mode_of(name, kind)).context:
        return None
    instead = "Use cache_dir." if kind.cache_option else "Export the model with named or fixed dimensions."
    if unnamed := [spec.name for spec in inputs if spec.dims is None or None in spec.dims]:
        return f"EPContext needs fixed shapes, and '{unnamed[0]}' has a dimension with no name to pin. {instead}"
    if kind.cache_option and (scalars := [spec.name for spec in inputs if spec.dims == ()]):
        return f"AMD's EPContext cannot take the scalar input '{scalars[0]}'. {instead}"
    if mode.embedded and plan.model.size >= PROTOBUF_LIMIT:
        return "the model is over 2 GB, which is the most that one ONNX file holds. Use epcontext."
    if kind.cache_option and fresh and fresh.placed.partitions > 1:
        return f"the model is in {fresh.placed.partitions} partitions, and AMD's EPContext loads only one. {instead}"
    return None


def modes_of(kind: Kind) -> list[str]:
    return [*kind.recipes, "safe"] if kind.safe else [*kind.recipes]


def mode_of(name: str, kind: Kind) -> Mode:
    return MODES[kind.safe if name == "safe" and kind.safe else name]


# ======================================================================================================================
# 7. Running the modes
# ======================================================================================================================

LEDGER = "written-by-mxr-cache-example.json"


def start(plan: Plan, what: str, job: Job, pinned: bool, compiles: bool) -> Start | Failure:
    say(f"{what}...")
    job.folder.mkdir(exist_ok=True)
    # Launching the next process alongside a load, which is short, would show in its time.
    result = plan.children.call(partial(measure, job if pinned else replace(job, dims={})), what, launch_next=compiles)
    if isinstance(result, Failure) and shutil.disk_usage(job.folder).free < 2**20:  # MIGraphX does not say so
        return result._replace(text=f"{result.text} (No space left)")
    if isinstance(result, Start) and result.latency and result.latency.unbound:
        log.warning("I/O binding was not timed: %s", result.latency.unbound)
    return result


def backdate(folder: Path) -> Files:
    """Age the files by a minute, so that a rewrite shows even where the clock of the file system is coarse."""
    for name, (_, mtime) in list_files(folder).items():
        os.utime(folder / name, ns=(mtime - 60 * 10**9,) * 2)
    return list_files(folder)


def run_mode(name: str, plan: Plan, fresh: Start) -> Row:
    mode, folder = mode_of(name, plan.job.setup.provider.kind), plan.work / name
    job = replace(plan.job, mode=name, folder=folder)
    cold_job = job if mode.export else replace(job, runs=0)
    cold = start(plan, f"{name}: cold start, compiling", cold_job, mode.pinned, compiles=True)
    if mode.embedded:  # a copy is left beside the model; without it, a load proves the embedding
        for leftover in folder.glob("*.mxr"):
            leftover.unlink()
    before, warm = backdate(folder), None
    if isinstance(cold, Start) and matching(before, mode.program) and not mode.export:
        warm = start(plan, f"{name}: warm start", job, mode.pinned, compiles=False)
    row = judge(name, mode, Trial(cold, warm, before, list_files(folder)), fresh, plan)
    try:
        if plan.out_dir and before:
            row = replace(row, kept=keep(folder, plan.out_dir, [plan.model.path, plan.audit and plan.audit.path]))
    except OSError as error:
        log.warning("The files of %s could not be kept: %s", name, error)
    shutil.rmtree(folder, ignore_errors=True)
    return row


def keep(folder: Path, out_dir: Path, in_use: list[Path | None]) -> Path:
    """Move a mode's folder into --out-dir. It replaces an earlier run's only if that is exactly as we left it."""
    (folder / LEDGER).write_text(json.dumps(list_files(folder)), "ascii")
    target, number = out_dir / folder.name, 1
    while True:
        with suppress(OSError, ValueError, AttributeError, TypeError):
            ledger = {name: tuple(facts) for name, facts in json.loads((target / LEDGER).read_bytes()).items()}
            untouched = ledger == {name: facts for name, facts in list_files(target).items() if name != LEDGER}
            needed = any(path and path.resolve().is_relative_to(target.resolve()) for path in in_use)
            if untouched and not needed and not target.is_symlink():
                target.rename(folder.with_name(os.urandom(8).hex()))  # into this run's folder, which is removed
        try:
            if not os.path.lexists(target):
                return folder.rename(target)
        except OSError:
            if not os.path.lexists(target):  # otherwise another run took the name first
                raise
        number += 1
        target = out_dir / f"{folder.name}-{number}"


def audit_file(audit: Audit, plan: Plan, fresh: Start) -> Row:
    """Open a context model or an optimized model where it is. Opening one never writes to it."""
    mode, before = MODES[audit.mode]._replace(program="*"), audit.path.stat()
    setup = plan.job.setup if mode.context else replace(plan.job.setup, optimization="disable")
    job = replace(plan.job, setup=setup, model=audit.path, folder=plan.work / "existing")
    warm = start(plan, "existing: loading", job, mode.pinned, compiles=False)
    files = [{audit.path.name: (stat.st_size, stat.st_mtime_ns)} for stat in (before, audit.path.stat())]
    return judge_existing(mode, Trial(None, warm, *files), fresh, plan)


def audit_folder(folder: Path, plan: Plan, fresh: Start, fresh_pinned: bool) -> Row:
    """Only a compile tells which files are this model's, and pinned dimensions give other names than open ones."""
    if fresh.placed.all_on_cpu:
        return Row("existing", "failed", ON_THE_CPU, loaded=False)
    present = {path.name for path in folder.glob("*.mxr")}
    names = {fresh_pinned: present & list_files(plan.work / "fresh").keys()}
    rows = []
    if plan.job.dims and present - names[fresh_pinned]:
        what = f"existing: compiling with {'open' if fresh_pinned else 'pinned'} dimensions"
        job = replace(plan.job, mode="cache_dir", folder=plan.work / "names", runs=0)
        if isinstance(failure := start(plan, what, job, not fresh_pinned, compiles=True), Failure):
            rows.append(Row("existing", "inconclusive", f"could not be checked: {advise(failure.text)}"))
        names[not fresh_pinned] = present & list_files(job.folder).keys()
    rows += [
        try_copies([folder / name for name in found], plan, fresh, pinned) for pinned, found in names.items() if found
    ]
    if others := [*present.difference(*names.values()), *folder.glob("*.onnx")]:
        log.warning("%d other file(s) were not checked: repeat this for each --dim and context model.", len(others))
    cure = "Give the file name, --dim and --optimization that your application uses, or run it once to fill the cache"
    if entries(folder, "mxr"):
        cure = "This folder belongs to cached_session(), which checks its entries at each start"
    missing = Row("existing", "failed", f"{NO_ENTRY}. {cure}.", loaded=False)
    return max(rows, key=lambda row: ("ok", "inconclusive", "failed").index(row.status), default=missing)


def try_copies(programs: list[Path], plan: Plan, fresh: Start, pinned: bool) -> Row:
    """Copies, since the provider rewrites a file that it cannot load."""
    with temporary_folder(plan.work) as copies:
        for program in programs:
            shutil.copyfile(program, copies / program.name)
        before, job = backdate(copies), replace(plan.job, mode="cache_dir", folder=copies)
        warm = start(plan, "existing: loading", job, pinned, compiles=False)
        return judge_existing(MODES["cache_dir"], Trial(None, warm, before, list_files(copies)), fresh, plan)


def run_plan(plan: Plan) -> tuple[Start | None, list[Row]]:
    """One fresh compile, then the audit and each mode."""
    kind, audit = plan.job.setup.provider.kind, plan.audit
    possible = [name for name in plan.modes if not ruled_out(name, plan, None)] + ([audit.mode] if audit else [])
    if not possible:
        return None, [Row(name, "skipped", ruled_out(name, plan, None)) for name in plan.modes]
    pinned = any(mode_of(name, kind).pinned for name in possible)
    of_folder = audit and audit.mode == "cache_dir"  # then compile into an empty folder, to learn the files' names
    job = replace(plan.job, mode="cache_dir" if of_folder else None, folder=plan.work / "fresh")
    what = "fresh compile" + (", which can take minutes" if kind.cache_option else "")
    if isinstance(fresh := start(plan, what, job, pinned, compiles=True), Failure):
        raise UserError(f"The fresh compile failed, so nothing can be checked: {advise(fresh.text)}")
    rows = []
    if audit:
        rows.append(audit_folder(audit.path, plan, fresh, pinned) if of_folder else audit_file(audit, plan, fresh))
    for name in plan.modes:
        try:
            reason = ruled_out(name, plan, fresh)
            rows.append(Row(name, "skipped", reason) if reason else run_mode(name, plan, fresh))
        except OSError as error:
            rows.append(Row(name, "failed", advise(str(error))))
    return fresh, rows


# ======================================================================================================================
# 8. The report
# ======================================================================================================================


def printable(text: str) -> str:
    """Names in a model are anybody's text: escape whatever could steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show_status(text: str) -> None:
    """One line that is overwritten in place, on a terminal only."""
    if sys.stderr.isatty():
        print(f"\r{text[:78]:78}\r", end="", file=sys.stderr, flush=True)


def times_json(start: Start | Failure | None, tolerance: Tolerance) -> dict[str, Any] | None:
    if not isinstance(start, Start):
        return None
    times: dict[str, Any] = {"create_s": start.create_s, "first_run_s": start.first_run_s}
    if start.latency:
        (numpy_s, device_s, device, *_), bound = start.latency, judge_binding(start, tolerance)
        times["benchmark"] = dict(numpy_s=numpy_s, device_s=device_s, device=device, outputs=bound and bound.verdict)
    return times


def as_json(plan: Plan, fresh: Start | None, rows: list[Row], notes: list[str]) -> str:
    setup, provider = plan.job.setup, plan.job.setup.provider
    report = {
        "schema": 1,
        "provider": {
            "name": provider.kind.name,
            "library": provider.library and str(provider.library),
            "onnxruntime": ort.__version__,
            "fallback_reason": provider.fallback_reason,
            "device": provider.device,
            "options": setup.options,
            "variables": program_variables(),
            "optimization": setup.optimization,
        },
        "model": {
            "path": plan.model.path.name if plan.generated else str(plan.model.path),
            "generated": plan.generated,
            "inputs": plan.shapes,
            "nodes_on_provider": fresh and len(fresh.placed.on_provider),
            "nodes_left_on_cpu": fresh and len(fresh.placed.on_cpu),
            "operators_left_on_cpu": fresh and sorted(set(fresh.placed.on_cpu)),
        },
        "fresh": times_json(fresh, plan.tolerance),
        "modes": [
            {
                "mode": row.mode,
                "status": row.status,
                "reason": row.reason,
                "loaded_from_disk": row.loaded,
                "evidence": row.evidence,
                "outputs": row.match and row.match.verdict,
                "max_abs_diff": row.match and row.match.max_abs_diff,
                "cold": times_json(row.trial.cold, plan.tolerance),
                "warm": times_json(row.trial.warm, plan.tolerance),
                "files": [{"name": name, "bytes": size} for name, (size, _) in row.trial.before.items()],
                "folder": row.kept and str(row.kept),
            }
            for row in rows
        ],
        "notes": notes,
    }
    return json.dumps(report, indent=2, allow_nan=False)


def header_lines(plan: Plan, fresh: Start | None) -> list[str]:
    setup, provider, graph = plan.job.setup, plan.job.setup.provider, None
    if fresh and (fresh.placed.on_provider or fresh.placed.on_cpu):
        taken, left = len(fresh.placed.on_provider), fresh.placed.on_cpu
        graph = f"{taken} of {taken + len(left)} nodes ({100 * taken // (taken + len(left))}%) on the provider"
        graph += f"; left on the CPU: {', '.join(sorted(set(left)))}" if left else ""
    settings = {"optimization": setup.optimization} | setup.options | program_variables()
    fields = {
        "Provider": provider.kind.name + (f" ({provider.fallback_reason})" if provider.fallback_reason else ""),
        "Library": provider.library,
        "Device": provider.device,
        "Versions": f"onnxruntime {ort.__version__}, Python {sys.version.split()[0]}, this script {__version__}",
        "Settings": ", ".join(f"{key}={value}" for key, value in settings.items()),
        "Model": "ResNet-50, generated with seeded weights" if plan.generated else plan.model.path,
        "Inputs": ", ".join(f"{name} {shape}" for name, shape in plan.shapes.items()),
        "Graph": graph,
    }
    return [f"{label:<10}{value}" for label, value in fields.items() if value]


def table_lines(fresh: Start | None, rows: list[Row]) -> list[str]:
    def total(start: Start | Failure | None) -> float:
        return start.create_s + start.first_run_s if isinstance(start, Start) else 0

    def line(*cells: object) -> str:
        return "{:<19}{:<13}{:>8}{:>8}{:>9}  {:<10}{:<22}{:>9}".format(*(cell or "-" for cell in cells)).rstrip()

    lines = [
        line(*"    ", "speed-up", "loaded", "outputs vs fresh", " "),
        line("mode", "status", "cold s", "warm s", "vs fresh", "from disk", "(largest difference)", "size"),
        "-" * 100,
        line("fresh compile", None, fresh and f"{total(fresh):.2f}", *[None] * 5),
    ]
    for row in rows:
        cold, warm = total(row.trial.cold), total(row.trial.warm)
        speed = row.loaded and f"{total(fresh) / warm:.1f}x"
        loaded = {True: "yes", False: "no", None: None if row.status == "skipped" else "unknown"}[row.loaded]
        gap = f" ({row.match.max_abs_diff:.2g})" if row.match and row.match.max_abs_diff is not None else ""
        size = sum(size for size, _ in row.trial.before.values())
        unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
        lines.append(line(row.mode, row.status, cold and f"{cold:.2f}", warm and f"{warm:.2f}", speed, loaded,
                          row.match and row.match.verdict + gap, size and f"{size / scale:.1f} {unit}"))  # fmt: skip
    return lines


def latency_lines(fresh: Start | None, rows: list[Row], tolerance: Tolerance) -> list[str]:
    lines = []
    for name, start in [("fresh compile", fresh), *((row.mode, row.trial.warm or row.trial.cold) for row in rows)]:
        if isinstance(start, Start) and (latency := start.latency):
            bound = f", {latency.device_s * 1e3:.3f} ms bound on the {latency.device}" if latency.device_s else ""
            outputs = f" (outputs {match.verdict})" if (match := judge_binding(start, tolerance)) else ""
            lines.append(f"{name:<19}median {latency.numpy_s * 1e3:.3f} ms with numpy{bound}{outputs}")
    return lines


def as_text(plan: Plan, fresh: Start | None, rows: list[Row], notes: list[str]) -> str:
    remarks = [f"{row.mode}: {row.reason}" for row in rows if row.reason]
    remarks += [f"{row.mode}: {row.evidence}" for row in rows if row.evidence and not row.loaded]
    if (rows[0].mode, rows[0].status) == ("existing", "ok") and rows[0].match:
        close = rows[0].match.verdict == "close"
        caveat = " Only within the tolerance, so a slight retraining would pass too." if close else ""
        remarks.insert(0, f"existing: loads and matches a fresh compile, so keep it for this shape.{caveat}")
    remarks += [f"{row.mode}: kept in {row.kept}" for row in rows if row.kept] + [f"Note: {note}" for note in notes]
    blocks = (header_lines(plan, fresh), table_lines(fresh, rows), latency_lines(fresh, rows, plan.tolerance), remarks)
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


# ======================================================================================================================
# 9. The command line
# ======================================================================================================================


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def number(kind: Callable[[str], float], least: float, text: str) -> float:
    with suppress(ValueError):
        if least <= kind(text) < math.inf:
            return kind(text)
    raise argparse.ArgumentTypeError(f"'{text}' must be a {'whole ' * (kind is int)}number, {least:g} or more")


def pair(read_value: Callable[[str], T], split: Callable[[str, str], tuple[str, str, str]], text: str) -> tuple[str, T]:
    name, equals, value = split(text, "=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"'{text}' must have the form NAME=VALUE")
    return name, read_value(value)


def parse_flags(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        description="Run an ONNX model in each caching mode. Did it load from disk, and are its outputs right?",
        epilog="Exit codes: 0 all ok; 1 a mode failed or is inconclusive; 2 nothing could be checked; 130 interrupted.",
        allow_abbrev=False,
    )
    add, count, amount = parser.add_argument, partial(number, int, 1), partial(number, float, 0)
    many, modes = partial(add, action="append", default=[]), [*MODES, "safe", "all"]
    add("--model", metavar="PATH", type=absolute, default=RESNET_NAME, help="default %(default)s, fetched if missing")
    add("--provider", metavar="NAME", choices=PROVIDERS, default="auto", help=f"{', '.join(PROVIDERS)}; default auto")
    add("--ep-library", metavar="PATH", help="a plugin library, or the folder that holds AMD's")
    add("--install-ep", action="store_true", help="have Windows ML install AMD's package")
    add("--device", metavar="N", type=partial(number, int, 0), default=0, help="which of the provider's; default 0")
    many("--option", metavar="KEY=VALUE", type=partial(pair, str, str.partition), help="a provider option; repeatable")
    many("--mode", metavar="NAME", choices=modes, help=f"{', '.join(modes)}; repeatable; default: the first three")
    many("--dim", metavar="NAME=SIZE", type=partial(pair, count, str.rpartition), help="repeatable; default size 1")
    add("--inputs", metavar="FILE.npz", type=absolute, help="your own inputs, in place of seeded random ones")
    add("--optimization", metavar="LEVEL", choices=LEVELS, default="all", help=f"{', '.join(LEVELS)}; default all")
    add("--rtol", metavar="X", type=amount, help="relative tolerance for 'close'; default: by the output's type")
    add("--atol", metavar="X", type=amount, help="absolute tolerance for 'close'; default: by the output's magnitude")
    add("--check-cache", metavar="PATH", type=absolute, help="audit a MIGraphX cache folder or a compiled model file")
    add("--benchmark", metavar="N", type=count, default=0, help="also time N steady inferences")
    add("--out-dir", metavar="DIR", type=absolute, help="keep the compiled files here")
    add("--timeout", metavar="SECONDS", type=partial(number, float, 0.001), help="for each process; default none")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add("--version", action="version", version=f"mxr-cache-example {__version__}")
    return parser.parse_args(argv)


def cache_kind(path: Path, model: Path) -> str | None:
    """The mode that makes a cache like this one. None for a file too damaged to tell."""
    import filecmp

    if path.is_dir():
        os.scandir(path).close()  # an unreadable folder must not pass for an empty one
        return "cache_dir"
    if not path.is_file() or path.suffix.lower() == ".mxr":
        raise UserError(f"--check-cache needs a folder of .mxr files or a compiled ONNX file, and {path} is neither.")
    if model.is_file() and filecmp.cmp(path, model, shallow=False):
        raise UserError(f"{path} is the model itself. Give --check-cache the compiled file, and --model the original.")
    with suppress(UserError):
        return "epcontext" if "EPContext" in read_model(path).operators else "optimized_model"
    return None


def choose_modes(asked: list[str], kind: Kind, audit: bool) -> list[str]:
    names = [mode for name in asked for mode in (modes_of(kind) if name == "all" else [name])]
    if not names and not audit:
        names = [*DEFAULT_MODES, *([] if kind.recipes.keys() & DEFAULT_MODES else kind.recipes)]
    return list(dict.fromkeys(names))


def note_settings(setup: Setup) -> None:
    kind = setup.provider.kind
    if kind == CPU and any(not key.startswith("session.") for key in setup.options):
        log.warning("The CPU provider ignores provider options.")
    for name in variables(CACHE_VARIABLE):
        other = kind.cache_variable not in (None, name) and name.endswith(("_DIR", "_PATH"))
        cure = f" This provider's cache variable is {kind.cache_variable}." if other else ""
        log.warning("%s is set. No start sees it, and your cache is not touched.%s", name, cure)
    if kind.cache_variable and os.environ.get("ORT_MIGRAPHX_CACHE_PATH"):
        log.warning("ORT_MIGRAPHX_CACHE_PATH is for int8 tables. Programs go to %s.", kind.cache_variable)


def choose_setup(flags: argparse.Namespace, children: Children) -> tuple[Setup, Audit | None]:
    if flags.install_ep:
        if sys.platform != "win32":
            raise UserError("--install-ep works on Windows only. Here, install AMD's plugin wheel or use --ep-library.")
        say("Asking Windows ML to install AMD's package...")
        needs = "It needs Windows 11 24H2, the driver that Microsoft lists, and a Python not from its Store."
        children.must(install_package, "installing", f"Windows ML could not install AMD's package: {{}} {needs}")
    mode = flags.check_cache and cache_kind(flags.check_cache, flags.model)
    name = "cpu" if (mode, flags.provider, flags.ep_library) == ("optimized_model", "auto", None) else flags.provider
    provider = find_provider(
        name, flags.ep_library, flags.device, lambda p: children.must(partial(probe, p), "loading")
    )
    setup, kind = make_setup(provider, dict(flags.option), flags.optimization), provider.kind
    if not flags.check_cache:
        return setup, None
    audit = Audit(flags.check_cache, mode or ("epcontext" if "epcontext" in kind.recipes else "optimized_model"))
    if audit.mode not in kind.recipes:
        why = provider.fallback_reason or "choose the one that made it with --provider or --ep-library"
        raise UserError(
            f"The provider '{kind.name}' cannot load {audit.path}, a cache of the kind {audit.mode}: {why}."
        )
    if bypass := cache_bypass(setup.options):
        raise UserError(f"The option {bypass} turns the cache off. Leave it out with --check-cache.")
    return setup, audit


def obtain_model(path: Path, children: Children) -> Path:
    """The user's file. For a missing resnet50.onnx, the Model Zoo's, or failing that a generated one."""
    if path.name != RESNET_NAME or os.path.lexists(path) or not path.parent.is_dir():
        return path
    say(f"Downloading {RESNET_NAME} from the ONNX Model Zoo...")
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    try:
        download(RESNET_URL.format(hub=hub), path, RESNET_BYTES, RESNET_SHA256)
    except OSError as error:
        log.warning("The download failed (%s), so a generated ResNet-50 takes its place.", error)
        path = children.scratch / "resnet50-generated.onnx"
        children.must(partial(build_resnet50, path), "generating", "ResNet-50 could not be generated: {}")
    return path


def make_plan(flags: argparse.Namespace, children: Children, work: Path) -> Plan:
    """Check all that the user gave us, before any compile."""
    setup, audit = choose_setup(flags, children)
    note_settings(setup)
    model = read_source_model(flags.model if audit else obtain_model(flags.model, children))
    feed, dims = make_inputs(model, dict(flags.dim), flags.inputs)
    save_message(children.scratch / "inputs", feed)
    job = Job(setup, model.path, dims, children.scratch / "inputs", flags.benchmark)
    shapes = {name: list(array.shape) for name, array in feed.items()}
    modes, tolerance = choose_modes(flags.mode, setup.provider.kind, bool(audit)), Tolerance(flags.rtol, flags.atol)
    return Plan(job, model, model.path != flags.model, shapes, modes, audit, tolerance, children, work, flags.out_dir)


def run(flags: argparse.Namespace, notes: list[str]) -> int:
    with ExitStack() as stack:
        work = scratch = stack.enter_context(temporary_folder(absolute(tempfile.gettempdir())))
        if flags.out_dir:
            if flags.check_cache and flags.out_dir.resolve().is_relative_to(flags.check_cache.resolve()):
                raise UserError("--out-dir lies in the cache that is being checked. Choose another folder.")
            try:
                flags.out_dir.mkdir(parents=True, exist_ok=True)
                work = stack.enter_context(temporary_folder(flags.out_dir, 0o777))
            except OSError as error:
                raise UserError(f"--out-dir cannot be written: {error}. Choose another folder.") from error
        plan = make_plan(flags, stack.enter_context(closing(Children(scratch, flags.timeout))), work)
        fresh, rows = run_plan(plan)
    print((as_json if flags.json else as_text)(plan, fresh, rows, notes), flush=True)
    statuses = {row.status for row in rows} - {"skipped"}
    if not statuses:
        raise UserError(f"No mode could run. {rows[0].mode}: {rows[0].reason}")
    return 0 if statuses == {"ok"} else 1


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if len(argv) == 2 and argv[0] == "--child":
        return child_main(Path(argv[1]))
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    for ending in signal.Signals:  # after these, clean up as after Ctrl-C
        if ending.name in ("SIGTERM", "SIGHUP", "SIGBREAK") and signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    notes = Notes(logging.WARNING)
    log.addHandler(notes)
    try:
        return run(parse_flags(argv), notes.lines)
    except KeyboardInterrupt:
        say("Interrupted.")
        return 130
    except ModuleNotFoundError as error:
        say(f"error: the package {error.name} is missing. Install what the first lines of this file list.")
    except (OSError, MemoryError) as error:
        say(f"error: {advise(f'{type(error).__name__}: {error}')}")
    except UserError as error:
        say(f"error: {error}")
    finally:
        log.removeHandler(notes)
    return 2


if __name__ == "__main__":
    sys.exit(main())
