# /// script
# requires-python = ">=3.11,<3.15"
# dependencies = [
#     "numpy>=1.26", "onnxruntime>=1.24", "requests>=2.31",  # this file needs only these three
#     "filelock>=3.30", "ml_dtypes!=0.7.0", "onnx>=1.17", "platformdirs>=4", "xxhash>=3.4",  # mxr_cache adds these
#     "windowsml>=2.5.96; sys_platform == 'win32'",
# ]
# ///
"""Turn on MIGraphX's cache of compiled programs on an AMD GPU, and prove that it works.

It starts the model twice in each caching mode. Did the second start load from disk, and are its outputs those of a
fresh compile? Exit codes: 0 all holds; 1 something does not; 2 nothing could be checked; 130 interrupted.
"""

import argparse
import contextlib
import ctypes
import hashlib
import importlib.util
import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from onnxruntime import InferenceSession as Session
from onnxruntime import SessionOptions as Settings

Array = np.ndarray[Any, Any]
Device = Any  # one of ort.get_ep_devices()
Options = dict[str, str]
CACHE_VARIABLE = "ORT_MIGRAPHX_CACHE_DIR"

# --- 1. Open a session ------------------------------------------------------------------------------------------------


def new_settings(dims: dict[str, int]) -> Settings:
    """Each session needs its own. Pin every open dimension, or the compile moves to run(), once for each shape."""
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")  # for was_loaded()
    for name, size in dims.items():
        settings.add_free_dimension_override_by_name(name, size)
    return settings


def open_session(model: str, settings: Settings, device: Device, options: Options) -> Session:
    """Without enable_fallback=0, onnxruntime answers a provider's error by moving to the CPU."""
    settings.add_provider_for_devices([device], options)
    session = ort.InferenceSession(model, settings, enable_fallback=0)
    session.has_cache = bool(os.environ.get(CACHE_VARIABLE) or options.get("cache_dir"))  # for was_loaded()
    return session


# --- 2. Turn the cache on, in one of three ways -----------------------------------------------------------------------


def with_cache_dir(model: str, settings: Settings, device: Device, options: Options, folder: str | Path) -> Session:
    """The provider's option. It keeps one .mxr file in the folder for each input shape."""
    path = str(subfolder_for(model, options, folder))
    if is_umbrella(device.ep_metadata["library_path"]):  # it ends a path at its first space, unless that is in quotes
        path = '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'
    with cache_variable(""):
        return open_session(model, settings, device, options | {"cache_dir": path})


def with_env_var(model: str, settings: Settings, device: Device, options: Options, folder: str | Path) -> Session:
    """The same cache, for code whose options you cannot change. No quoting gets a space in the path through."""
    with cache_variable(str(subfolder_for(model, options, folder))):
        return open_session(model, settings, device, options)


def with_epcontext(
    model: str, settings: Settings, device: Device, options: Options, folder: str | Path, embed: bool = False
) -> Session:
    """Compile once into a context model, and open that from then on. It has fixed shapes: use a folder for each."""
    model = os.path.abspath(model)
    context = subfolder_for(model, options, folder) / "model_ctx.onnx"
    with cache_variable(""):
        if context.exists():
            return open_session(str(context), settings, device, options)
        settings.add_session_config_entry("ep.context_enable", "1")
        settings.add_session_config_entry("ep.context_file_path", context.name)
        settings.add_session_config_entry("ep.context_embed_mode", "1" if embed else "0")
        # That path cannot hold a space, so work from inside. Without cache_dir, some releases write no .mxr.
        with contextlib.chdir(context.parent):
            return open_session(model, settings, device, options | {"cache_dir": "."})


def subfolder_for(model: str, options: Options, folder: str | Path) -> Path:
    """The provider does not notice new weights, operators or precision. So give each version a folder of its own."""
    digest = hashlib.sha256()
    for path in [Path(model), *external_data(model)]:
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    variables = {name: value for name, value in os.environ.items() if name.startswith("ORT_MIGRAPHX_") and value}
    variables.pop(CACHE_VARIABLE, None)
    digest.update(json.dumps([options, variables], sort_keys=True).encode())
    subfolder = Path(folder, digest.hexdigest()[:16])
    subfolder.mkdir(parents=True, exist_ok=True)  # the provider does not, and fails after the whole compile
    return subfolder


def external_data(model: str) -> list[Path]:
    """The files that hold a model's weights. Protobuf stores each as "location", a length in base 128, and a name."""
    content = Path(model).read_bytes()
    names = set()
    for match in re.finditer(rb"\n\x08location\x12([\x80-\xff]*[\x00-\x7f])", content):
        length = sum(byte % 128 * 128**place for place, byte in enumerate(match[1]))
        names.add(os.fsdecode(content[match.end() : match.end() + length]))
    files = [Path(model).parent / name for name in sorted(names)]
    return [file for file in files if os.path.isfile(file)]  # a tensor, too, can be named "location"


@contextlib.contextmanager
def cache_variable(value: str) -> Iterator[None]:
    """The variable overrules every other way to name a folder, unless it is empty. Set it, and then put it back."""
    previous = os.environ.get(CACHE_VARIABLE)
    os.environ[CACHE_VARIABLE] = value
    try:
        yield
    finally:
        if previous is None:
            del os.environ[CACHE_VARIABLE]
        else:
            os.environ[CACHE_VARIABLE] = previous


# --- 3. Prove a load: a fast start is no proof, since the GPU compiler has a cache of its own -------------------------


def backdate(folder: str | Path) -> dict[Path, int]:
    """A compile rewrites its .mxr and a load does not. Age the files, so that a rewrite shows."""
    for file in Path(folder).rglob("*.mxr"):
        earlier = file.stat().st_mtime - 60
        os.utime(file, (earlier, earlier))
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*.mxr")}


def was_loaded(session: Session, folder: str | Path, before: dict[Path, int]) -> bool:
    """Ask after a run(). Untouched files show a load, once the other reasons for them are ruled out."""
    if Path(os.environ.get(CACHE_VARIABLE) or folder).resolve() != Path(folder).resolve():
        return False  # another folder may have served
    if not all(any(subfolder.rglob("*.mxr")) for subfolder in Path(folder).glob("*/")):
        return False  # a recipe saved nothing, as with disable_caching
    parts = session.get_provider_graph_assignment_info()  # get_providers() lists even a provider that took no node
    on_gpu = {node.op_type for part in parts if part.ep_name != "CPUExecutionProvider" for node in part.get_nodes()}
    if not on_gpu or ("EPContext" in on_gpu and len(on_gpu) > 1):
        return False  # the CPU ran it all, or nodes beside a context were compiled
    if "EPContext" not in on_gpu and not getattr(session, "has_cache", True):
        return False  # this session was given no folder
    after = {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*.mxr")}
    return bool(before) and after == before


# --- 4. Compare outputs: two compiles may pick other kernels, so the last digits can differ ---------------------------

# The relative error that is allowed, by the bits of the floating-point type.
KERNEL_NOISE = {16: 5e-3, 32: 1e-4, 64: 1e-9}  # between two compiles
DEVICE_NOISE = {16: 5e-2, 32: 1e-2, 64: 1e-2}  # between the GPU and the CPU
VERDICTS = ["identical", "close", "inconclusive", "different"]  # from best to worst


def compare(fresh: list[Array], other: list[Array], noise: dict[int, float]) -> str:
    """The worst verdict of any output."""
    verdicts = [compare_output(a, b, noise) for a, b in zip(fresh, other, strict=True) if a.size or b.size]
    return max(verdicts, key=VERDICTS.index, default="inconclusive")


def compare_output(fresh: Array, other: Array, noise: dict[int, float]) -> str:
    if (fresh.shape, fresh.dtype) != (other.shape, other.dtype):
        return "different"
    if fresh.dtype.kind != "f":  # whole numbers and text must be equal
        return "identical" if np.array_equal(fresh, other) else "different"
    differs = (fresh != other) & ~(np.isnan(fresh) & np.isnan(other))
    if not differs.any():
        return "identical" if np.isfinite(fresh).any() else "inconclusive"  # any program might give all NaN
    with np.errstate(all="ignore"):  # a NaN or an infinity on one side fails the test below
        allowed = noise[precision_of(fresh)]
        values = fresh[differs].astype(float)
        # A value near zero may be as far off as a typical one. But huge values, such as pixels, must not excuse it.
        sizes = abs(fresh[np.isfinite(fresh) & (fresh != 0)])
        typical = min(max(np.sqrt(np.mean(values**2)), np.quantile(sizes, 0.25) if sizes.size else 0), 4)
        errors = abs(other[differs] - values) / np.maximum(abs(values), typical)
        return "close" if np.sqrt(np.mean(errors**2)) <= allowed and errors.max() <= 8 * allowed else "different"


def precision_of(output: Array) -> int:
    """A model that computes in fp16 often returns float32. Then it has many fractions, and all fit float16."""
    fractions = np.unique(output[output % 1 > 0])
    return 16 if len(fractions) >= 16 and np.all(fractions == fractions.astype(np.float16)) else 8 * output.itemsize


# --- 5. Find AMD's plugin, register it and pick the GPU ---------------------------------------------------------------

LIBRARIES = [
    name for stem in ("amdgpu-ep", "migraphx-ep", "migraphx-backend") for name in (f"{stem}.dll", f"lib{stem}.so")
]
PACKAGE_FAMILIES = [
    "MicrosoftCorporationII.WinML.AMD.GPU.EP.1.8_8wekyb3d8bbwe",
    "MicrosoftCorporationII.WinML.AMD.GPU.EP.2.0_8wekyb3d8bbwe",
    "Microsoft.WinML.AMD.GPU.EP.2_8wekyb3d8bbwe",
    "Microsoft.WinML.AMD.GPU.EP.Framework.2_8wekyb3d8bbwe",
]


def find_packages() -> list[Path]:
    """AMD's Windows ML packages, newest first. Their folder cannot be listed, so ask Windows."""
    found: dict[tuple[int, ...], Path] = {}
    if sys.platform == "win32" and hasattr(ctypes.windll.kernel32, "GetPackagePathByFullName"):
        kernel32, text = ctypes.windll.kernel32, ctypes.create_unicode_buffer(32768)
        for family in PACKAGE_FAMILIES:
            names, count = (ctypes.c_wchar_p * 64)(), ctypes.pointer(ctypes.c_uint32(64))
            room = ctypes.pointer(ctypes.c_uint32(len(text)))
            kernel32.GetPackagesByPackageFamily(family, count, names, room, text)
            for name in filter(None, list(names)):  # <name>_1.8.65.0_x64__<publisher>
                room[0] = len(text)
                if kernel32.GetPackagePathByFullName(name, room, text) == 0:
                    found[tuple(map(int, name.split("_")[1].split(".")))] = Path(text.value)
    return [found[version] for version in sorted(found, reverse=True)]


def find_plugin(given: str | Path | None) -> Path:
    """The given library, or the one in the given folder, or the one in the newest Windows ML package."""
    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 24):
        raise RuntimeError(f"onnxruntime {ort.__version__} is too old. Install 1.24 or newer.")
    for place in [Path(given)] if given else find_packages():
        inside = [folder / name for name in LIBRARIES for folder in (place, place / "ExecutionProvider")]
        for file in [place, *inside]:
            if file.name.lower() in LIBRARIES and file.is_file():
                return file.absolute()
    raise FileNotFoundError(
        f"AMD's plugin is not in {given or 'Windows ML'}. Give --ep-library the path of amdgpu-ep, or on Windows run "
        "with --install-ep in a clone. To watch the modes with no GPU: python -m uv run tests/on_standin.py"
    )


def is_umbrella(library: str | Path) -> bool:
    """amdgpu-ep forwards to a back end. The other libraries are the MIGraphX back end alone."""
    return "amdgpu-ep" in Path(library).name.lower()


def listed_gpus(library: Path) -> list[Device]:
    listed = [gpu for gpu in ort.get_ep_devices() if "library_path" in gpu.ep_metadata]
    return [gpu for gpu in listed if Path(gpu.ep_metadata["library_path"]).resolve() == library.resolve()]


def adapter_number(gpu: Device) -> int:
    return int(gpu.device.metadata.get("DxgiAdapterNumber", 0))


def pick_gpu(library: Path) -> tuple[Device, Options]:
    """Take the lowest adapter, not the first: a virtual display can list a copy of the GPU, which fails."""
    if not listed_gpus(library):  # a process can register it only once
        name = "AMDGPUExecutionProvider" if is_umbrella(library) else "MIGraphXExecutionProvider"
        ort.register_execution_provider_library(name, str(library.absolute()))
    gpus = listed_gpus(library)
    if not gpus:
        raise RuntimeError("AMD's plugin lists no GPU. Check the driver.")
    gpu = min(gpus, key=adapter_number)
    if is_umbrella(library):  # without the profile, it sends some GPUs to DirectML, which writes no .mxr
        return gpu, {"profile": "migraphx", "device_id": str(adapter_number(gpu))}
    return gpu, {"device_id": str(gpus.index(gpu))}  # a back end lists them in HIP's order


# --- 6. Get the model -------------------------------------------------------------------------------------------------

HUB = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
RESNET_URL = f"{HUB}/onnxmodelzoo/resnet50-v2-7/resolve/main/resnet50-v2-7.onnx"
RESNET_SHA256 = "79102261eb6e5fd7af5d27f41316293e388c5cb691e5d25bfb035c4f64fefe31"


def download_resnet(target: Path) -> None:
    """The file gets its name only when it is whole, and never replaces another."""
    import requests  # here, so that the recipes do not need it

    say(f"Downloading {target} from the ONNX Model Zoo...")
    part = target.with_name(f"{target.name}.{os.urandom(4).hex()}.part")
    digest = hashlib.sha256()
    try:
        with open(part, "xb") as file, requests.get(RESNET_URL, stream=True, timeout=30) as response:
            response.raise_for_status()
            for chunk in response.iter_content(2**20):
                digest.update(chunk)
                file.write(chunk)
                if sys.stderr.isatty():
                    print(f"{file.tell() / 1e6:.0f} of 102 MB", end="\r", file=sys.stderr, flush=True)
        if digest.hexdigest() != RESNET_SHA256:
            raise OSError("what arrived has the wrong SHA-256")
        if not os.path.lexists(target):
            part.rename(target)
    except OSError as error:
        raise OSError(f"The download failed: {error}. Save {RESNET_URL} as {target}, or give any --model.") from error
    finally:
        part.unlink(missing_ok=True)


# --- 7. Make each start in a new process, as a restart of an application would ----------------------------------------

MODES: dict[str, Callable[..., Session]] = {
    "cache_dir": with_cache_dir,
    "env_var": with_env_var,
    "epcontext": with_epcontext,
}


class Job(NamedTuple):
    model: str
    dims: dict[str, int]
    inputs: dict[str, Array]


class Start(NamedTuple):
    outputs: list[Array]
    seconds: float
    loaded: bool
    gpus: list[str]  # the one that was used comes first


def start_on_cpu(model: str) -> tuple[Job, list[Array]]:
    """Make random inputs, with a size of 1 for each open dimension, and get the CPU's outputs for them."""
    try:
        session = ort.InferenceSession(model, providers=["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:  # onnxruntime's errors have no narrower base class
        raise RuntimeError(f"it is no ONNX model that opens here. Download or export it again. {error}") from error
    dims = {dim: 1 for spec in session.get_inputs() for dim in spec.shape if isinstance(dim, str)}
    random = np.random.default_rng(0)
    inputs = {}
    for spec in session.get_inputs():
        kind = re.fullmatch(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)", spec.type)
        if not kind:
            raise RuntimeError(f"this script cannot make an input of {spec.type}. The checker takes --inputs.")
        shape = [dim if isinstance(dim, int) else 1 for dim in spec.shape]
        inputs[spec.name] = random.uniform(1, 2, shape).astype("float32" if kind[1] == "float" else kind[1])
    try:
        return Job(model, dims, inputs), [np.atleast_1d(output) for output in session.run(None, inputs)]
    except Exception as error:
        raise RuntimeError(f"{error} (Each open dimension was 1. The checker takes --dim and --inputs.)") from error


def start_on_gpu(library: Path, job: Job, mode: str) -> Start:
    """The mode is "fresh" or one of MODES. It also names the folder: a relative path has no space in it."""
    gpu, options = pick_gpu(library)
    before = backdate(mode)
    began = time.perf_counter()
    if mode == "fresh":
        session = open_session(job.model, new_settings(job.dims), gpu, options)
    else:
        session = MODES[mode](job.model, new_settings(job.dims), gpu, options, mode)
    outputs = [np.atleast_1d(output) for output in session.run(None, job.inputs)]  # MIGraphX has no scalars
    seconds = time.perf_counter() - began
    gpus = sorted(listed_gpus(library), key=adapter_number)
    names = [f"{gpu.device.metadata.get('Description', 'AMD')}, adapter {adapter_number(gpu)}" for gpu in gpus]
    return Start(outputs, seconds, was_loaded(session, mode, before), names)


def prepare_process(work: str) -> None:
    os.chdir(work)
    os.environ.pop(CACHE_VARIABLE, None)  # with a leftover one, the fresh compile would be a load
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C does not wait for the compile
    ort.set_default_logger_severity(4)  # errors come back as exceptions, and the log would repeat them unescaped
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    """If the script is killed, its worker would otherwise wait for ever."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def in_new_process(step: str, work: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Call the function in the folder `work`. An error or a crash becomes a RuntimeError that names the step."""
    say(f"{step}...")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process, (work,)) as pool:
        result = pool.submit(function, *arguments)
        if error := result.exception():
            raise RuntimeError(f"{step} failed: {' '.join(str(error).split())}")
        return result.result()


# --- 8. Put it together -----------------------------------------------------------------------------------------------


def say(text: str, result: bool = False) -> None:
    """Results go to stdout. Names in a model are anybody's text, so escape whatever could steer a terminal."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    print(text, file=sys.stdout if result else sys.stderr, flush=True)


def shell_command(words: list[str]) -> str:
    """For PowerShell on Windows, which doubles a quote, curly ones too. For a POSIX shell elsewhere."""
    if sys.platform != "win32":
        return shlex.join(words)
    return "& " + " ".join("'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'" for word in words)


def compile_fresh(library: Path, job: Job, work: str) -> tuple[Path, Start]:
    """From 1.31, onnxruntime refuses amdgpu-ep on a PC with two adapters. The back end beside it works alone."""
    try:
        return library, in_new_process(f"Compiling with {library}", work, start_on_gpu, library, job, "fresh")
    except RuntimeError as error:
        backend = library.with_name(library.name.lower().replace("amdgpu-ep", "migraphx-backend"))
        if not is_umbrella(library) or not backend.exists():
            raise RuntimeError(f"{error} (Update AMD's package and the driver, or see Troubleshooting.)") from error
        say(f"{error} (Trying its back end alone.)")
        return compile_fresh(backend, job, work)


def try_mode(mode: str, library: Path, job: Job, fresh: Start, work: str) -> bool:
    try:
        cold = in_new_process(f"The cold start of {mode}", work, start_on_gpu, library, job, mode)
        warm = in_new_process(f"The warm start of {mode}", work, start_on_gpu, library, job, mode)
    except RuntimeError as error:
        if shutil.disk_usage(work).free < 2**20:  # the provider's error does not tell
            say(f"error: The disk that holds {work} is full. Free some space, or set TMPDIR to another disk.")
            sys.exit(2)
        say(f"{mode:<10} loaded from disk: NO   {error}", result=True)
        return False
    verdict = compare(fresh.outputs, warm.outputs, KERNEL_NOISE)
    line = f"{mode:<10} loaded from disk: {'yes' if warm.loaded else 'NO':<4} outputs vs fresh: {verdict:<12}"
    say(f"{line} cold {cold.seconds:.2f} s, warm {warm.seconds:.2f} s", result=True)
    return warm.loaded and verdict in ("identical", "close")


def run_example(model: Path, library: Path, work: str) -> bool:
    """Returns whether all holds. Raises OSError or RuntimeError where nothing can be checked."""
    if not model.is_file():
        raise FileNotFoundError(f"There is no file {model}. Give --model the path of an .onnx file.")
    job, cpu_outputs = in_new_process(f"Running {model} on the CPU", work, start_on_cpu, str(model.absolute()))
    library, fresh = compile_fresh(library, job, work)
    verdict = compare(fresh.outputs, cpu_outputs, DEVICE_NOISE)
    say(f"GPU: {'. Not used: '.join(fresh.gpus)}. To pick another, the checker has --device.", result=True)
    say(f"Fresh compile: {fresh.seconds:.2f} s, outputs vs CPU: {verdict}", result=True)
    if verdict == "different":
        say("They are wrong or exchanged, unless the model is quantized or random. The checker can tell.", result=True)
    working = [try_mode(mode, library, job, fresh, work) for mode in MODES]
    return all(working) and verdict in ("identical", "close")


def main(argv: list[str]) -> int:
    package = importlib.util.find_spec("mxr_cache")
    has_checker = bool(package and package.origin)  # a mere folder of that name has no origin
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False, add_help=not has_checker)
    parser.add_argument("--model", type=os.path.expanduser, default="resnet50.onnx")
    parser.add_argument("--ep-library", type=os.path.expanduser)
    flags, other_flags = parser.parse_known_args(argv)
    if other_flags and has_checker:
        return run_checker(argv, download=True)
    if other_flags:
        say(f"error: {other_flags[0]} is for the checker. Run it in a clone, as the README shows.")
        return 2
    model = Path(flags.model)
    tried_download = False
    try:
        library = find_plugin(flags.ep_library)
        if model.name == "resnet50.onnx" and not os.path.lexists(model):
            tried_download = True
            download_resnet(model)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
            if run_example(model, library, work):
                return 0
    except (OSError, RuntimeError) as error:
        say(str(error) if has_checker else f"error: {error}")
        return run_checker(argv, download=not tried_download) if has_checker else 2
    say("Not all holds. With the project's folder mxr_cache beside this file, the checker says why:", result=True)
    say(shell_command([sys.executable, sys.argv[0], *argv, "--provider", "amdgpu"]), result=True)
    return 1


def run_checker(argv: list[str], download: bool) -> int:
    """The package mxr_cache takes every other flag, and also runs with no AMD GPU."""
    from mxr_cache.cli import run

    return run(argv, download=download)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
