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
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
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
ONE_AT_A_TIME = threading.RLock()  # all threads share that variable and the working directory
NO_CONTEXT = "EPContext needs one partition, no scalar input and a name to pin each open dimension by. Use cache_dir."
WITHOUT_IT = "Export the model without that node, or use the CPU provider."
# The config entries that change a program. SessionOptions cannot list its entries, so each is asked for by name.
PRECISION = ["fp16_enable", "bf16_enable", "fp8_enable", "int8_enable", "int8_calibration_table_name"]
TUNING = ["exhaustive_tune", "compute_mode", "mlss_use_specific_ops", "model_arch", "disable_caching"]

# --- 1. Open a session ------------------------------------------------------------------------------------------------


def new_settings(dims: dict[str, int]) -> Settings:
    """Each session needs its own. Pin every open dimension, or the compile moves to run(), once for each shape."""
    settings = ort.SessionOptions()
    for name, size in dims.items():
        settings.add_free_dimension_override_by_name(name, size)
    return settings


def open_session(model: str, settings: Settings, device: Device, options: Options, folder: object = None) -> Session:
    """Without enable_fallback=0, onnxruntime answers a provider's error by moving to the CPU."""
    if device:  # None if `settings` has the provider already
        settings.add_provider_for_devices([device], options)
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")  # for operators_on_gpu()
    with ONE_AT_A_TIME:
        session = ort.InferenceSession(model, settings, enable_fallback=0)
    if unfit := re.search(r"NonZero|NonMaxSuppression|Random\w+|Multinomial", " ".join(operators_on_gpu(session))):
        raise ValueError(f"MIGraphX cannot compute {unfit[0]}: it freezes sizes and random numbers. {WITHOUT_IT}")
    session.cache_folder = folder or os.environ.get(CACHE_VARIABLE) or options.get("cache_dir")  # for was_loaded()
    return session


# --- 2. Turn the cache on, in one of three ways -----------------------------------------------------------------------


def with_cache_dir(model: str, settings: Settings, device: Device, options: Options, folder: str | Path) -> Session:
    """The provider's option. It keeps one .mxr file in the folder for each input shape."""
    path = subfolder(folder, model, settings, device, options)
    value = str(path)
    if Path(device.ep_metadata["library_path"]).match("*amdgpu-ep*"):  # it ends an unquoted path at its first space
        value = '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    with cache_variable(""):
        return open_session(model, settings, device, options | {"cache_dir": value}, path)


def with_env_var(model: str, settings: Settings, device: Device, options: Options, folder: str | Path) -> Session:
    """The same cache, for code whose options you cannot change. No quoting gets a space in the path through."""
    path = subfolder(folder, model, settings, device, options)
    with cache_variable(str(path)):
        return open_session(model, settings, device, options, path)


def with_epcontext(
    model: str, settings: Settings, device: Device, options: Options, folder: str | Path, embed: bool = False
) -> Session:
    """Compile once into a context model, which has fixed shapes, and open that from then on."""
    with cache_variable(""), contextlib.ExitStack() as undo:
        model = os.path.abspath(model)
        path = subfolder(folder, model, settings, device, options, input_shapes(model, settings), embed)
        try:
            return open_session(str(path / "model_ctx.onnx"), settings, device, options, path)
        except Exception:  # it is missing, damaged or from before an update. `settings` has the provider by now
            settings.add_session_config_entry("ep.context_enable", "1")
            settings.add_session_config_entry("ep.context_file_path", "model_ctx.onnx")
            settings.add_session_config_entry("ep.context_embed_mode", "1" if embed else "0")
        (draft := path / f"draft-{os.urandom(4).hex()}").mkdir()  # a context's path cannot hold a space: work inside
        undo.callback(shutil.rmtree, draft, ignore_errors=True)
        with contextlib.chdir(draft), cache_variable("."):  # without a cache folder, some releases write no .mxr
            session = open_session(model, settings, None, {}, draft)
        if (draft / "model_ctx.onnx").exists() and len(list(draft.glob("*.mxr"))) != 1:
            raise ValueError(NO_CONTEXT)
        for file in [*draft.glob("*.mxr"), *draft.glob("*.onnx")]:  # only whole files reach the folder
            with contextlib.suppress(PermissionError):  # on Windows, another worker is reading its own copy there
                file.replace(path / file.name)
        return session


def subfolder(folder: str | Path, model: str, settings: Settings, gpu: Device, options: Options, *more: object) -> Path:
    """The provider does not notice new weights, operators or precision. So give each version a folder of its own."""
    entries = {name: value for name, value in os.environ.copy().items() if name.startswith("ORT_MIGRAPHX_") and value}
    entries.pop(CACHE_VARIABLE, None)
    for prefix in ("ep.migraphx.", f"ep.{gpu.ep_name.lower()}."):
        for name in [prefix + form + entry for entry in PRECISION + TUNING for form in ("", "migraphx_")]:
            with contextlib.suppress(RuntimeError):  # it is not set
                entries[name] = settings.get_session_config_entry(name)
    with ONE_AT_A_TIME:
        if not more and (shapes := input_shapes(model, settings)) != input_shapes(model, ort.SessionOptions()):
            more = (shapes,)  # a pinned size can be folded into the program, like a weight
        digest = hashlib.sha256(repr([sorted(entries.items()), sorted(options.items()), more]).encode())
        for source in model_files(model):
            with open(source, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        path = Path(folder, digest.hexdigest()[:16])
        path.mkdir(parents=True, exist_ok=True)  # the provider does not, and fails after the whole compile
    return path


def model_files(model: str) -> list[Path]:
    """With its external data. Protobuf stores each such file as "location", a length in base 128, and a name."""
    content = Path(model).read_bytes()
    if loop := re.search(rb'"\x04(Loop|Scan)', content):  # a node's operator
        operator = loop[1].decode()
        raise ValueError(f"A {operator} cannot be cached: MIGraphX saves it wrongly. Unroll it, or use the CPU.")
    files = [Path(model)]
    for match in re.finditer(rb"\n\x08location\x12([\x80-\xff]*[\x00-\x7f])", content):
        length = sum(byte % 128 * 128**place for place, byte in enumerate(match[1]))
        files.append(Path(model).parent / os.fsdecode(content[match.end() : match.end() + length]))
    return [file for file in dict.fromkeys(files) if os.path.isfile(file)]  # a tensor, too, can be named "location"


def input_shapes(model: str, settings: Settings) -> list[object]:
    """SessionOptions cannot list its pinned sizes, so see what they make of the inputs. It is quick unoptimized."""
    level, settings.graph_optimization_level = settings.graph_optimization_level, ort.GraphOptimizationLevel(0)
    inputs = ort.InferenceSession(model, settings, ["CPUExecutionProvider"]).get_inputs()
    settings.graph_optimization_level = level
    return [spec.shape for spec in inputs]


@contextlib.contextmanager
def cache_variable(value: str) -> Iterator[None]:
    """The variable overrules every other way to name a folder, unless it is empty. Set it, and then put it back."""
    with ONE_AT_A_TIME:
        os.putenv(CACHE_VARIABLE, value)  # the plugin sees this, and os.environ stays as other threads know it
        try:
            yield
        finally:
            os.putenv(CACHE_VARIABLE, os.environ.get(CACHE_VARIABLE, ""))


# --- 3. Prove a load: a fast start is no proof, since the GPU compiler has a cache of its own -------------------------


def operators_on_gpu(session: Session) -> set[str]:
    parts = session.get_provider_graph_assignment_info()  # get_providers() lists even a provider that took no node
    return {node.op_type for part in parts if part.ep_name != "CPUExecutionProvider" for node in part.get_nodes()}


def backdate(folder: str | Path) -> dict[Path, int]:
    """A compile rewrites its .mxr and a load does not. Age the files, so that a rewrite shows."""
    for file in Path(folder).rglob("*.mxr"):
        earlier = file.stat().st_mtime - 60
        os.utime(file, (earlier, earlier))
    return {file.resolve(): file.stat().st_mtime_ns for file in Path(folder).rglob("*.mxr")}


def was_loaded(session: Session, folder: str | Path, before: dict[Path, int]) -> bool:
    """Ask after a run(). Untouched files show a load, once the other reasons for them are ruled out."""
    on_gpu = operators_on_gpu(session)
    if not on_gpu or ("EPContext" in on_gpu and len(on_gpu) > 1):
        return False  # the CPU ran it all, or nodes beside a context were compiled
    own_folder = getattr(session, "cache_folder", os.environ.get(CACHE_VARIABLE) or folder)
    if not own_folder and "EPContext" not in on_gpu:
        return False  # this session was given no folder
    after = {file.resolve(): file.stat().st_mtime_ns for file in Path(own_folder or folder).glob("*.mxr")}
    return bool(after) and after.items() <= before.items()


# --- 4. Compare outputs: two compiles may pick other kernels, so the last digits can differ ---------------------------

# The relative error that is allowed, by the bits of the floating-point type.
KERNEL_NOISE = {16: 5e-3, 32: 1e-4, 64: 1e-9}  # between two compiles
DEVICE_NOISE = {16: 5e-2, 32: 1e-2, 64: 1e-2}  # between the GPU and the CPU
QUANTIZED_NOISE = {16: 0.15, 32: 0.15, 64: 0.15}  # the same, where a last digit can tip a value to the next step
VERDICTS = ["identical", "close", "inconclusive", "different"]  # from best to worst


def compare(fresh: list[Array], other: list[Array], noise: dict[int, float]) -> str:
    """The worst verdict of any output."""
    verdicts = [compare_output(a, b, noise) for a, b in zip(fresh, other, strict=True) if a.size or b.size]
    return max(verdicts, key=VERDICTS.index, default="inconclusive")


@np.errstate(all="ignore")  # a NaN or an infinity on one side fails the last test
def compare_output(fresh: Array, other: Array, noise: dict[int, float]) -> str:
    if (fresh.shape, fresh.dtype) != (other.shape, other.dtype):
        return "different"
    if fresh.dtype.kind != "f":  # whole numbers and text must be equal
        return "identical" if np.array_equal(fresh, other) else "different"
    differs = (fresh != other) & ~(np.isnan(fresh) & np.isnan(other))
    if not differs.any():
        return "identical" if np.isfinite(fresh).any() else "inconclusive"  # any program might give all NaN
    is_large, is_kept = abs(other) > 1e-4, abs(fresh) > abs(other) / 2
    for other_axes in (tuple(np.delete(range(fresh.ndim), axis)) for axis in range(fresh.ndim)):
        if np.any((is_large.sum(other_axes) >= 4) & ~(is_large & is_kept).any(other_axes)):
            return "different"  # `fresh` has lost a whole row or column, such as a detector's scores beside its boxes
    fractions = np.unique(fresh[fresh % 1 > 0])  # a model that computes in fp16 often returns float32
    is_half = len(fractions) >= 16 and np.all(fractions == fractions.astype(np.float16))
    allowed = noise[16 if is_half else 8 * fresh.itemsize]
    # A value near zero may be as far off as a typical one. But huge values, such as pixels, must not excuse it.
    values, sizes = fresh[differs].astype(float), abs(fresh[np.isfinite(fresh) & (fresh != 0)]).astype(float)
    small = np.quantile(sizes, 0.25) if sizes.size else 0
    typical = np.clip(np.sqrt(np.mean(values**2)), small, max(10 * small, 4))
    errors = abs(other[differs] - values) / np.maximum(abs(values), typical)
    return "close" if np.sqrt(np.mean(errors**2)) <= allowed and errors.max() <= 8 * allowed else "different"


# --- 5. Find AMD's plugin, register it and pick the GPU ---------------------------------------------------------------

LIBRARIES = ["amdgpu-ep", "migraphx-ep", "migraphx-backend"]  # the first forwards to a back end, such as the others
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
    """The library that is given or that MXR_EP_LIBRARY names, or the one in that folder, or else Windows ML's."""
    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 24):
        raise RuntimeError(f"onnxruntime {ort.__version__} is too old. Install 1.24 or newer.")
    given = given or os.environ.get("MXR_EP_LIBRARY", "").strip().strip('"')  # cmd.exe keeps quotes and spaces
    names = [name for stem in LIBRARIES for name in (f"{stem}.dll", f"lib{stem}.so")]
    for place in [Path(given).expanduser()] if given else find_packages():
        for file in [place, *(place / folder / name for name in names for folder in (".", "ExecutionProvider"))]:
            if file.name.lower() in names and file.is_file():
                return file.absolute()
    cure = "Give --ep-library the path of amdgpu-ep. The checker needs no GPU, and on Windows has --install-ep."
    raise FileNotFoundError(f"AMD's plugin is not {f'in {given}' if given else 'installed'}. {cure} {GET_CHECKER}")


def list_gpus(library: Path, may_register: bool = True) -> list[Device]:
    """A process can register a library only once."""
    plugins = [gpu for gpu in ort.get_ep_devices() if "library_path" in gpu.ep_metadata]
    if gpus := [gpu for gpu in plugins if Path(gpu.ep_metadata["library_path"]).resolve() == library.resolve()]:
        return gpus
    if not may_register:
        raise RuntimeError("AMD's plugin lists no GPU. Check the driver.")
    name = "AMDGPUExecutionProvider" if library.match("*amdgpu-ep*") else "MIGraphXExecutionProvider"
    ort.register_execution_provider_library(name, str(library.absolute()))
    return list_gpus(library, may_register=False)


def rank(gpu: Device) -> tuple[bool, int]:
    """Cards first, then by adapter. Only a card is Discrete: not an integrated GPU, nor a virtual display's copy."""
    return gpu.device.metadata.get("Discrete") != "1", int(gpu.device.metadata.get("DxgiAdapterNumber", 0))


def pick_gpu(library: Path, adapter: int | None = None) -> tuple[Device, Options]:
    """The GPU on that adapter, or else the best one. The order of the plugin's list means nothing."""
    gpus = list_gpus(library)
    gpu = min((gpu for gpu in gpus if adapter in (None, rank(gpu)[1])), key=rank)
    if library.match("*amdgpu-ep*"):  # without the profile, it sends some GPUs to DirectML, which writes no .mxr
        return gpu, {"profile": "migraphx", "device_id": str(rank(gpu)[1])}
    return gpu, {"device_id": str(gpus.index(gpu))}  # a back end lists them in HIP's order


# --- 6. Put it together: each start is a new process, as a restart of an application would be -------------------------

MODES: dict[str, Any] = {"cache_dir": with_cache_dir, "env_var": with_env_var, "epcontext": with_epcontext}
GET_CHECKER = "For the checker, run this file in a clone, after `pip install -r requirements.txt`."
UPDATE = "Update AMD's package and the driver, or see Troubleshooting in the README."
CRASH_CAUSE = f"It crashed. In AMD's plugin, a known cause is a CPU node after the GPU's part. {WITHOUT_IT}"
HUB = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
RESNET_URL = f"{HUB}/onnxmodelzoo/resnet50-v2-7/resolve/main/resnet50-v2-7.onnx"
RESNET_SHA256 = "79102261eb6e5fd7af5d27f41316293e388c5cb691e5d25bfb035c4f64fefe31"


class Gpu(NamedTuple):
    rank: tuple[bool, int]
    name: str
    library: Path
    variables: Options  # without which the library does not list it


def describe_gpus(library: Path, variables: Options) -> list[Gpu]:
    os.environ.update(variables)
    names = [(rank(gpu), gpu.device.metadata.get("Description", "AMD")) for gpu in list_gpus(library)]
    return [Gpu(place, f"{name}, adapter {place[1]}", library, variables) for place, name in names]


def start_on_cpu(model: str) -> tuple[dict[str, int], dict[str, Array], list[Array]]:
    """Returns a size of 1 for each open dimension, random inputs of that size, and the CPU's outputs for them."""
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"], enable_fallback=0)
    dims = {dim: 1 for spec in session.get_inputs() for dim in spec.shape if isinstance(dim, str)}
    random, inputs = np.random.default_rng(0), {}
    for spec in session.get_inputs():
        if not (kind := re.fullmatch(r"tensor\((float|float16|double|bool|u?int(8|16|32|64))\)", spec.type)):
            raise RuntimeError(f"this script cannot make an input of {spec.type}")
        shape = [dim if isinstance(dim, int) else 1 for dim in spec.shape]
        inputs[spec.name] = random.uniform(1, 2, shape).astype("float32" if kind[1] == "float" else kind[1])
    return dims, inputs, [np.atleast_1d(output) for output in session.run(None, inputs)]


def start_on_gpu(gpu: Gpu, model: str, dims: dict[str, int], inputs: dict[str, Array], mode: str) -> tuple[Any, ...]:
    """Returns the outputs, the seconds and whether it loaded. The folder is named after the mode, with no space."""
    os.environ.update(gpu.variables)
    arguments = model, new_settings(dims), *pick_gpu(gpu.library, gpu.rank[1])
    before, began = backdate(mode), time.perf_counter()
    session = open_session(*arguments) if mode == "fresh" else MODES[mode](*arguments, mode)
    outputs = [np.atleast_1d(output) for output in session.run(None, inputs)]  # MIGraphX has no scalars
    return outputs, time.perf_counter() - began, was_loaded(session, mode, before)


def prepare_process(work: str) -> None:
    def exit_with_parent() -> None:  # if the script is killed, its worker would otherwise wait for ever
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    os.chdir(work)
    os.environ.pop(CACHE_VARIABLE, None)  # with a leftover one, the fresh compile would be a load
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C does not wait for the compile
    ort.set_default_logger_severity(4)  # errors come back as exceptions, and the log would repeat them unescaped
    threading.Thread(target=exit_with_parent, daemon=True).start()


def in_new_process(work: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Call the function in the folder `work`, and show the time passing. An error or a crash becomes a RuntimeError."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process, (work,)) as pool:
        result, began = pool.submit(function, *arguments), time.monotonic()
        while sys.stderr.isatty() and not wait([result], timeout=1).done:
            print(f"{time.monotonic() - began:.0f} s", end="\r", file=sys.stderr, flush=True)
        if error := result.exception():
            text = "It crashed" if isinstance(error, BrokenExecutor) else str(error)
            raise RuntimeError(" ".join(text.split()).rstrip(".") + ".")
        return result.result()


def say(text: str, result: bool = False) -> None:
    """Results go to stdout. Names in a model are anybody's text, so escape whatever could steer a terminal."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    print(text, file=sys.stdout if result else sys.stderr, flush=True)


def find_gpus(library: Path, work: str) -> list[Gpu]:
    """Best first. amdgpu-ep can mix up two GPUs, or fail on them, so then take the back end that lies beside it."""
    backend = library.with_name(library.name.replace("amdgpu-ep", "migraphx-backend"))
    second_alone = {"HIP_VISIBLE_DEVICES": os.environ.get("HIP_VISIBLE_DEVICES", "1")}  # or the back end can omit it
    gpus: dict[tuple[object, Path], Gpu] = {}
    for way in [(backend, second_alone), (backend, {}), (library, {})]:
        try:
            if len(gpus) < 2:
                gpus |= {(gpu.rank, gpu.library): gpu for gpu in in_new_process(work, describe_gpus, *way)}
        except RuntimeError as error:
            if not gpus and way == (library, {}):
                raise RuntimeError(f"{library} cannot be used: {error} {UPDATE}") from None
    return [gpus[place] for place in sorted(gpus)]


def try_mode(step: int, mode: str, fresh: list[Array], work: str, *job: object) -> bool:
    """Returns False if its line says NO, different or inconclusive."""
    try:
        say(f"[{step}/8] The cold start of {mode}, which compiles...")
        _, cold_seconds, _ = in_new_process(work, start_on_gpu, *job, mode)
        say(f"[{step + 1}/8] The warm start of {mode}...")
        outputs, warm_seconds, loaded = in_new_process(work, start_on_gpu, *job, mode)
    except RuntimeError as error:
        if shutil.disk_usage(work).free < 2**20:  # the provider's error does not tell
            raise OSError(f"The disk that holds {work} is full. Free some space, or set TMPDIR to another.") from None
        is_ruled_out = bool(re.search("needs one partition|dynamic input shapes", str(error)))
        outcome = f"skipped: {NO_CONTEXT}" if is_ruled_out else f"loaded from disk: NO   {error}"
        say(f"{mode:<10} {outcome}", result=True)
        return is_ruled_out
    verdict = compare(fresh, outputs, KERNEL_NOISE)
    line = f"{mode:<10} loaded from disk: {'yes' if loaded else 'NO':<4} outputs vs fresh: {verdict:<12}"
    say(f"{line} cold {cold_seconds:.2f} s, warm {warm_seconds:.2f} s", result=True)
    return bool(loaded) and verdict in ("identical", "close")


def run_example(model: str, library: Path, work: str) -> bool:
    """Returns whether all holds. Raises an error where nothing can be checked."""
    is_quantized = b"QuantizeLinear" in model_files(model)[0].read_bytes()
    say("This makes four compiles. On a real GPU, each takes from some seconds to a quarter of an hour or more.")
    say(f"[1/8] Running {model} on the CPU, with each open dimension at 1, and looking for GPUs...")
    try:
        dims, inputs, on_cpu = in_new_process(work, start_on_cpu, model)
    except RuntimeError as error:
        cure = "If it is no whole ONNX model, download or export it again. The checker takes --dim and --inputs."
        raise RuntimeError(f"{model} cannot be checked: {error} {cure}") from None
    for gpu in (gpus := find_gpus(library, work)):
        say(f"[2/8] A fresh compile on {gpu.name}, with {gpu.library}...")
        try:
            fresh, seconds, _ = in_new_process(work, start_on_gpu, gpu, model, dims, inputs, "fresh")
            break
        except RuntimeError as error:
            if WITHOUT_IT in str(error):  # no other GPU would do better
                raise
            say(f"That failed: {error}")
            cure = f"{CRASH_CAUSE} With no such node: {UPDATE}" if "crashed" in str(error) else UPDATE
    else:
        raise RuntimeError(f"No GPU ran the model: {'; '.join(dict.fromkeys(gpu.name for gpu in gpus))}. {cure}")
    verdict = compare(fresh, on_cpu, QUANTIZED_NOISE if is_quantized else DEVICE_NOISE)
    say(f"GPU: {'. Not used: '.join(dict.fromkeys(one.name for one in [gpu, *gpus]))}", result=True)
    say(f"Fresh compile: {seconds:.2f} s, outputs vs CPU: {verdict}", result=True)
    works = [try_mode(3 + 2 * n, mode, fresh, work, gpu, model, dims, inputs) for n, mode in enumerate(MODES)]
    return all(works) and verdict in ("identical", "close")


def obtain_model(model: Path) -> str:
    """A missing resnet50.onnx is downloaded. It gets its name only when it is whole, and never replaces a file."""
    if model.name == "resnet50.onnx" and not os.path.lexists(model):
        import requests  # here, so that the recipes do not need it

        say(f"Downloading {model} (102 MB) from the ONNX Model Zoo...")
        part = model.with_name(f"{model.name}.{os.urandom(4).hex()}.part")
        try:
            response = requests.get(RESNET_URL, timeout=30)
            response.raise_for_status()
            if hashlib.sha256(response.content).hexdigest() != RESNET_SHA256:
                raise OSError("what arrived has the wrong SHA-256")
            part.write_bytes(response.content)
            if not os.path.lexists(model):
                part.rename(model)
        except OSError as error:
            raise OSError(f"The download failed: {error}. Save {RESNET_URL} as {model}, or give any --model.") from None
        finally:
            part.unlink(missing_ok=True)
    if not model.is_file():
        raise FileNotFoundError(f"There is no file {model}. Give --model the path of an .onnx file.")
    return str(model.absolute())


def main(argv: list[str]) -> int:
    """The checker, in the package mxr_cache, takes every other flag. It also takes over if nothing can be checked."""
    checker = None
    with contextlib.suppress(ImportError):  # this file is alone, or the package lacks its requirements
        checker = importlib.util.find_spec("onnx") and importlib.import_module("mxr_cache.cli.main").run
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False, add_help=not checker)
    parser.add_argument("--model", type=os.path.expanduser, default="resnet50.onnx")
    parser.add_argument("--ep-library", help="amdgpu-ep; default: MXR_EP_LIBRARY, or else the Windows ML package")
    flags, other_flags = parser.parse_known_args(argv)
    try:
        if other_flags:
            raise FileNotFoundError(f"{other_flags[0]} is a flag of the checker. {GET_CHECKER}")
        library, model = find_plugin(flags.ep_library), obtain_model(Path(flags.model))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
            if run_example(model, library, work):
                return 0
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        not_begun = isinstance(error, FileNotFoundError)  # the checker would then say the same again
        if not (checker and not_begun):
            say(str(error) if checker else f"error: {error}")
        return checker(argv, download=not_begun) if checker else 2
    say(f"Not all holds. Add --provider amdgpu to find out why. {'' if checker else GET_CHECKER}", result=True)
    return 1


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
