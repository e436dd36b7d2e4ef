# /// script
# requires-python = ">=3.11,<3.15"
# dependencies = [
#     "numpy>=1.26", "onnxruntime>=1.24", "requests>=2.31",  # this file needs only these three
#     "filelock>=3.30", "ml_dtypes!=0.7.0", "onnx>=1.17", "xxhash>=3.4",  # mxr_cache adds these
#     "windowsml>=2.5.96; sys_platform == 'win32'",
# ]
# ///
"""Turn on MIGraphX's cache of compiled programs on an AMD GPU, and prove that it works.

    python mxr_cache_example.py --model resnet50.onnx [--ep-library PATH]

It gets the model, finds AMD's plugin, and compiles once with no cache. Then it starts twice in
each caching mode: did the second start load from disk, and does it give the same outputs?
Exit codes: 0 every mode works; 1 one does not; 2 nothing could be checked; 130 interrupted.
"""

import argparse
import contextlib
import ctypes
import hashlib
import importlib.util
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

__version__ = "1.2.0"


def explain_failed_import(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Skip to step 1: this only turns a missing package into one line of advice."""
    if KeyboardInterrupt in (kind, type(error.__cause__)):
        sys.exit(130)
    if not isinstance(error, ImportError):
        return sys.__excepthook__(kind, error, trace)
    advice = f"{' '.join(str(error).split())}. Install what the first lines of this file list"
    if "DLL load failed" in advice:
        advice += ", and the Visual C++ runtime: winget install Microsoft.VCRedist.2015+.x64"
    if "--json" in sys.argv:
        versions = dict(script=__version__, python=sys.version.split()[0], platform=sys.platform)
        print(json.dumps({"schema": 1, "versions": versions, "error": advice, "modes": []}))
    print(f"error: {advice}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    sys.excepthook = explain_failed_import

import numpy as np
import onnxruntime as ort
from onnxruntime import InferenceSession as Session
from onnxruntime import SessionOptions as Settings

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]  # inputs or outputs, by name
Device = Any  # one of ort.get_ep_devices(), or the name of a provider built into onnxruntime
Options = dict[str, str]

# --- 1. Get the model -----------------------------------------------------------------------------

HUB = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
RESNET_NAME = "resnet50.onnx"
RESNET_URL = f"{HUB}/onnxmodelzoo/resnet50-v2-7/resolve/main/resnet50-v2-7.onnx"
RESNET_BYTES = 102_442_452
RESNET_SHA256 = "79102261eb6e5fd7af5d27f41316293e388c5cb691e5d25bfb035c4f64fefe31"


def download(url: str, target: Path, size: int, sha256: str) -> None:
    """Raises OSError, and then leaves nothing behind."""
    import requests

    part, checksum = target.with_name(f"{target.name}.{os.urandom(4).hex()}.part"), hashlib.sha256()
    try:
        with open(part, "xb") as file, requests.get(url, stream=True, timeout=(10, 30)) as response:
            response.raise_for_status()
            for chunk in response.iter_content(2**20):
                checksum.update(chunk)
                file.write(chunk)
                done = file.tell()
                if done > size:
                    break
                bar = "#" * (40 * done // size)
                show_status(f"[{bar:40}] {done / 1e6:.0f} of {size / 1e6:.0f} MB")
        if checksum.hexdigest() != sha256:
            raise OSError("what arrived has the wrong SHA-256")
        if not os.path.lexists(target):
            rename(part, target)
    finally:
        show_status("")
        part.unlink(missing_ok=True)


def rename(old: Path, new: Path) -> Path:
    """Windows refuses while a virus scanner has the file open, so try for a few seconds."""
    for pause in (0.01, 0.1, 0.5, 1, 3):
        with contextlib.suppress(PermissionError):
            return old.replace(new)
        time.sleep(pause)
    return old.replace(new)


def show_status(text: str) -> None:
    """One line that is overwritten in place, on a terminal only."""
    if hasattr(sys.stderr, "isatty") and sys.stderr.isatty():
        print(f"\r{text[:78]:78}\r", end="", file=sys.stderr, flush=True)


# --- 2. Find AMD's plugin, register it and pick the GPU -------------------------------------------

LIBRARIES = ("amdgpu-ep", "migraphx-ep", "migraphx-backend")  # amdgpu-ep forwards to a back end
PACKAGE_FAMILIES = (
    "MicrosoftCorporationII.WinML.AMD.GPU.EP.1.8_8wekyb3d8bbwe",
    "MicrosoftCorporationII.WinML.AMD.GPU.EP.2.0_8wekyb3d8bbwe",
    "Microsoft.WinML.AMD.GPU.EP.2_8wekyb3d8bbwe",
    "Microsoft.WinML.AMD.GPU.EP.Framework.2_8wekyb3d8bbwe",
)
NO_PLUGIN = (
    "Install AMD's Windows ML package (with mxr_cache beside this file, --install-ep does), "
    "or give --ep-library the path of amdgpu-ep"
)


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


def find_libraries(folder: Path) -> list[Path]:
    """AMD's libraries in a folder or a package, the preferred one first."""
    names = [name for stem in LIBRARIES for name in (f"{stem}.dll", f"lib{stem}.so")]
    files = [place / name for name in names for place in (folder, folder / "ExecutionProvider")]
    return [file for file in files if file.is_file()]


def find_plugin(given: str | Path | None) -> Path:
    """The given library, or the one in the given folder, or the one in the newest package."""
    if tuple(map(int, ort.__version__.split(".")[:2])) < (1, 24):
        raise RuntimeError(f"onnxruntime {ort.__version__} is too old. Install 1.24 or newer")
    for place in [Path(given)] if given else find_packages():
        for file in [place, *find_libraries(place)]:
            if file.is_file():
                return file.absolute()
    raise FileNotFoundError(f"AMD's plugin is not in {given or 'Windows ML'}. {NO_PLUGIN}")


def backend_of(library: Path) -> Path:
    """Beside amdgpu-ep lies its MIGraphX back end, which also works by itself."""
    return library.with_name(library.name.lower().replace("amdgpu-ep", "migraphx-backend"))


def register(library: Path, name: str = "AMDGPUExecutionProvider") -> list[Device]:
    """Load the plugin, once in a process. Returns an entry for each adapter that it lists."""

    def is_ours(entry: Device) -> bool:
        source = entry.ep_metadata.get("library_path")
        return bool(source) and Path(source).resolve() == library.resolve()

    if not any(map(is_ours, ort.get_ep_devices())):
        ort.register_execution_provider_library(name, str(library.absolute()))
    return list(filter(is_ours, ort.get_ep_devices()))


def adapter_number(entry: Device) -> int:
    return int(entry.device.metadata.get("DxgiAdapterNumber", 0))


def pick_gpu(library: Path) -> tuple[Device, Options]:
    """Take the lowest adapter, not the first: a virtual display mirrors the GPU, and that fails."""
    umbrella = "amdgpu-ep" in library.name.lower()
    entries = register(library) if umbrella else register(library, "MIGraphXExecutionProvider")
    if not entries:
        raise RuntimeError("it lists no GPU. Check the driver")
    gpu = min(entries, key=adapter_number)
    if umbrella:  # without the profile, it sends some GPUs to DirectML, which writes no .mxr
        return gpu, {"profile": "migraphx", "device_id": str(adapter_number(gpu))}
    return gpu, {"device_id": str(entries.index(gpu))}  # a back end lists them in HIP's order


# --- 3. Open a session, with the cache on in one of three ways ------------------------------------

CACHE_DIR_VARIABLE = "ORT_MIGRAPHX_CACHE_DIR"


def new_settings(dims: dict[str, int]) -> Settings:
    """Each session needs its own. Unpinned dimensions move the compile to run(), for each shape."""
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")  # for step 4
    for name, size in dims.items():
        settings.add_free_dimension_override_by_name(name, size)
    return settings


def open_session(model: str, settings: Settings, device: Device, options: Options) -> Session:
    """Without enable_fallback=0, onnxruntime answers a provider's error by moving to the CPU."""
    if isinstance(device, str):
        return ort.InferenceSession(model, settings, [(device, options)], enable_fallback=0)
    settings.add_provider_for_devices([device], options)
    return ort.InferenceSession(model, settings, enable_fallback=0)


def with_cache_dir(
    model: str, settings: Settings, device: Device, options: Options, folder: str | Path,
    option: str = "cache_dir",
) -> Session:  # fmt: skip
    """The provider keeps one .mxr file in the folder for each model and input shape."""
    folder = str(folder)
    if not folder.startswith('"'):  # a name that is quoted already goes through as it is
        Path(folder).mkdir(parents=True, exist_ok=True)  # or the whole compile ends in an error
        library = "" if isinstance(device, str) else device.ep_metadata.get("library_path", "")
        if "amdgpu-ep" in Path(library).name.lower():  # it ends a bare path at its first space
            folder = '"' + folder.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return open_session(model, settings, device, options | {option: folder})


def with_env_var(
    model: str, settings: Settings, device: Device, options: Options, folder: str | Path,
    name: str = CACHE_DIR_VARIABLE,
) -> Session:  # fmt: skip
    """The same cache, for code that you cannot change. No quoting gets a space through."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    os.environ[name] = str(folder)  # until it is unset, it overrules both other modes
    return open_session(model, settings, device, options)


def with_epcontext(
    model: str, settings: Settings, device: Device, options: Options, folder: str | Path,
    embed: bool = False, amd: bool = True,
) -> Session:  # fmt: skip
    """Compile once into a context model; from then on open that, and ignore `model`.

    So use one folder for each model and shape, and pin every dimension. `amd` is the vendor.
    """
    context = os.path.join(folder, "model_ctx.onnx")
    if os.path.exists(context):
        return open_session(context, settings, device, options)
    Path(folder).mkdir(parents=True, exist_ok=True)
    if amd and re.search(r"[^!-~]", context):  # a space or non-ASCII letter: work from inside
        model = os.path.abspath(model)
        with contextlib.chdir(folder):
            return with_epcontext(model, settings, device, options, ".", embed)
    settings.add_session_config_entry("ep.context_enable", "1")
    settings.add_session_config_entry("ep.context_file_path", context)
    settings.add_session_config_entry("ep.context_embed_mode", str(int(embed)))
    if amd:  # without cache_dir, some releases write no .mxr and leave a model that cannot load
        return with_cache_dir(model, settings, device, options, folder)
    return open_session(model, settings, device, options)


MODES: Any = {"cache_dir": with_cache_dir, "env_var": with_env_var, "epcontext": with_epcontext}

# --- 4. Prove a load: a fast start is no proof, since the GPU compiler has a cache of its own -----


def backdate(folder: str | Path) -> dict[Path, int]:
    """A compile rewrites its .mxr and a load does not. Age the files, so that a rewrite shows."""
    for file in Path(folder).rglob("*.mxr"):
        earlier = file.stat().st_mtime - 60
        os.utime(file, (earlier, earlier))
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*.mxr")}


def was_loaded(session: Session, folder: str | Path, before: dict[Path, int]) -> bool:
    """Ask after a run(). Files also stay untouched if the CPU ran it, or another folder served."""
    if Path(os.environ.get(CACHE_DIR_VARIABLE) or folder).resolve() != Path(folder).resolve():
        return False
    parts = session.get_provider_graph_assignment_info()  # get_providers() lists even an idle one
    on_gpu = [part for part in parts if part.ep_name != "CPUExecutionProvider"]
    operators = {node.op_type for part in on_gpu for node in part.get_nodes()}
    if "EPContext" in operators and len(operators) > 1:  # the others were compiled
        return False
    after = {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*.mxr")}
    return bool(operators and before and after == before)


# --- 5. Compare outputs: two compiles may pick other kernels, so the last digits can differ -------

# The relative error that is allowed, by the bytes of a floating-point number.
KERNEL_NOISE = {2: 5e-3, 4: 1e-4, 8: 1e-9}  # between two compiles
DEVICE_NOISE = {2: 5e-2, 4: 1e-2, 8: 1e-2}  # between the GPU and the CPU
VERDICTS = ("identical", "close", "inconclusive", "different")  # from best to worst


def computed_in_half(values: Array) -> bool:
    """With its fp16 switch the plugin still returns float32, but every fraction fits float16."""
    sample = values.ravel()[:: values.size // 10_000 + 1].real
    fractions = sample[(abs(sample) < 2048) & (sample != np.round(sample))]
    return len(np.unique(fractions)) >= 16 and bool(np.all(fractions == np.float16(fractions)))


def is_close(a: Array, b: Array, noise: float) -> bool:
    """Where two finite arrays differ, they do by `noise` on average, and 8 times that at most."""
    if np.array_equal(a, b):
        return True
    wide = np.result_type(a, np.float32)
    sizes, gaps = abs(a[a != b].astype(wide)), abs(a[a != b].astype(wide) - b[a != b])
    # A value near zero may be as far off as an ordinary one. Huge ones must not excuse the rest.
    typical = float(np.quantile(abs(a[a != 0].astype(wide)), 0.25)) if a.any() else 0
    average = np.sqrt(np.mean(np.square(sizes, dtype=float)))
    errors = gaps / np.maximum(sizes, np.clip(average, typical, max(10 * typical, 4)))
    return bool(np.sqrt(np.mean(errors**2)) <= noise and errors.max() <= 8 * noise)


def compare(a: Array, b: Array, noise: dict[int, float] = KERNEL_NOISE, half: bool = False) -> str:
    """One of VERDICTS. `half` says that the model computes in fp16, whatever it returns."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return "different"
    if a.dtype.kind not in "fc" or not a.size:  # whole numbers and text must be equal
        return "identical" if np.array_equal(a, b) else "different"
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return "different"
    if not finite.all():
        a, b = a[finite], b[finite]
    if not a.size:  # all NaN, as any program might give
        return "inconclusive"
    bits = f"u{a.real.itemsize}"
    if np.array_equal(a.ravel().view(bits), b.ravel().view(bits)):
        return "identical"
    precision = 2 if half or (computed_in_half(a) and computed_in_half(b)) else a.real.itemsize
    with np.errstate(all="ignore"):  # a difference may overflow
        return "close" if is_close(a, b, noise[precision]) else "different"


def compare_all(expected: Arrays, actual: Arrays, noise: dict[int, float], half: bool) -> str:
    if not any(array.size for array in expected.values()):
        return "inconclusive"
    verdicts = [compare(expected[name], actual[name], noise, half) for name in expected]
    return max(verdicts, key=VERDICTS.index)


def find_exchanged(cpu: Arrays, gpu: Arrays, noise: dict[int, float], half: bool) -> list[str]:
    """AMD's plugin can return a model's outputs under each other's names."""

    def alike(ours: str, theirs: str) -> bool:
        return compare(cpu[theirs], gpu[ours], noise, half) != "different"

    wrong = [name for name in cpu if not alike(name, name)]
    return [name for name in wrong if any(alike(name, other) for other in wrong)]


# --- 6. Make each start in a new process, as a restart of an application would --------------------


class Start(NamedTuple):
    outputs: Arrays
    seconds: float  # until they came
    loaded: bool
    gpus: list[str]  # the one that was used comes first


def start_on_cpu(model: str) -> tuple[Arrays, dict[str, int], Arrays]:
    """Random inputs, a size of 1 for each dimension that the model leaves open, and the outputs."""
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    dims = {dim: 1 for spec in session.get_inputs() for dim in spec.shape if isinstance(dim, str)}
    feed, random = {}, np.random.default_rng(0)
    for spec in session.get_inputs():
        shape = [dim if isinstance(dim, int) else 1 for dim in spec.shape]
        if not re.fullmatch(r"tensor\((float(16)?|double|bool|u?int\d\d?)\)", spec.type):
            raise RuntimeError(f"this script cannot make an input of {spec.type}")
        dtype = "float32" if spec.type == "tensor(float)" else spec.type[len("tensor(") : -1]
        feed[spec.name] = np.asarray(random.uniform(1, 2, shape), dtype)
    return feed, dims, run(session, feed)


def start_on_gpu(library: Path, model: str, feed: Arrays, dims: dict[str, int], mode: str) -> Start:
    """An empty mode means no cache."""
    os.environ.pop(CACHE_DIR_VARIABLE, None)  # a leftover one would overrule every mode
    gpu, options = pick_gpu(library)
    folder = mode or "none"  # a short relative name works in every mode, whatever the path above it
    before, began = backdate(folder), time.perf_counter()
    if mode:
        session = MODES[mode](model, new_settings(dims), gpu, options, folder)
    else:
        session = open_session(model, new_settings(dims), gpu, options)
    outputs = run(session, feed)
    seconds = time.perf_counter() - began
    listed = sorted(register(library), key=adapter_number)
    gpus = [f"{e.device.metadata.get('Description')}, adapter {adapter_number(e)}" for e in listed]
    return Start(outputs, seconds, was_loaded(session, folder, before), gpus)


def run(session: Session, feed: Arrays) -> Arrays:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(np.asarray, session.run(names, feed)), strict=True))


def in_new_process(what: str, work: str, start: Any, *arguments: object) -> Any:
    """Call one of the starts above in the folder `work`. A crash too becomes a RuntimeError."""
    print(f"{what}...", file=sys.stderr, flush=True)
    Path(work, "call").write_bytes(pickle.dumps((start.__name__, arguments)))
    Path(work, "answer").unlink(missing_ok=True)
    if getattr(sys, "frozen", False):  # a PyInstaller build has no Python to start
        from unittest.mock import patch

        with patch.dict(os.environ):  # which puts it back afterwards
            child_main(work)
    else:
        code = "import runpy, sys; sys.tracebacklimit = 0; "
        code += "runpy.run_path(sys.argv[1])['child_main'](sys.argv[2])"
        child = subprocess.run([sys.executable, "-Pc", code, __file__, work], capture_output=True)
    if not Path(work, "answer").exists():
        ending = "failed" if child.returncode == 1 else f"crashed with status {child.returncode}"
        # Leave out onnxruntime's warnings and its colour codes.
        printed = re.sub(r".*\[W:.*|\x1b.*?m", "", child.stderr.decode(errors="replace"))
        raise RuntimeError(f"{what} {ending}: {' '.join(printed.split())[-500:]!a}")
    return pickle.loads(Path(work, "answer").read_bytes())


def child_main(work: str) -> None:
    """The other end of in_new_process(). It sends a plain tuple: the parent lacks our classes."""
    name, arguments = pickle.loads(Path(work, "call").read_bytes())
    with contextlib.chdir(work):
        Path("part").write_bytes(pickle.dumps(tuple(globals()[name](*arguments))))
        rename(Path("part"), Path("answer"))


# --- 7. Put it together ---------------------------------------------------------------------------


def try_modes(model: str, library: Path, work: str) -> bool:
    """Print a line for each mode. Returns whether they all work."""
    feed, dims, on_cpu = in_new_process(f"Running {model} on the CPU", work, start_on_cpu, model)

    def start(what: str, mode: str = "") -> Start:
        return Start(*in_new_process(what, work, start_on_gpu, library, model, feed, dims, mode))

    backend = backend_of(library)
    try:
        fresh = start(f"Compiling with {library}")
    except RuntimeError as error:  # as from onnxruntime 1.31, on a PC with two adapters
        if backend.name == library.name.lower() or not backend.exists():
            raise
        print(f"{error}. Its back end often works by itself.", file=sys.stderr)
        library = backend
        fresh = start(f"Compiling with {library}")
    print(f"GPU: {'. Not used: '.join(fresh.gpus)}. To pick another, the checker has --device.")
    half = any(computed_in_half(a) for a in fresh.outputs.values() if a.dtype.kind == "f")
    verdict = compare_all(on_cpu, fresh.outputs, DEVICE_NOISE, half)
    doubt = ". Do not trust this GPU's answers yet" if verdict == "different" else ""
    print(f"Fresh compile: {fresh.seconds:.2f} s, outputs vs CPU: {verdict}{doubt}")
    if exchanged := find_exchanged(on_cpu, fresh.outputs, DEVICE_NOISE, half):
        print(f"These outputs came back under each other's names, cached or not: {exchanged!a}")
    working = 0
    for mode in MODES:
        try:
            cold, warm = (start(f"The {which} start of {mode}", mode) for which in ("cold", "warm"))
        except RuntimeError as error:
            print(f"{mode:<10} loaded from disk: NO   {error}")
            continue
        verdict = compare_all(fresh.outputs, warm.outputs, KERNEL_NOISE, half=False)
        line = f"{mode:<10} loaded from disk: {'yes' if warm.loaded else 'NO':<4} outputs vs fresh:"
        print(f"{line} {verdict:<12} cold {cold.seconds:.2f} s, warm {warm.seconds:.2f} s")
        working += warm.loaded and verdict in ("identical", "close")
    return working == len(MODES)


def demo(model: str | Path, library: str | Path | None = None) -> None:
    """The example, from Python. Raises OSError or RuntimeError where nothing can be checked."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        try_modes(str(Path(model).absolute()), find_plugin(library), work)


def run_example(model: Path, given: str | None) -> tuple[int, str]:
    """The example, as a command. Returns the exit code, and what went wrong."""
    try:
        if model.name == RESNET_NAME and not os.path.lexists(model):
            print(f"Downloading {RESNET_NAME} from the ONNX Model Zoo...", file=sys.stderr)
            download(RESNET_URL, model, RESNET_BYTES, RESNET_SHA256)
    except OSError as error:
        return 2, f"The download failed: {error}. Save {RESNET_URL} as {model}, or use any model"
    try:
        library = find_plugin(given)
        if not any(name in library.name.lower() for name in LIBRARIES):
            return 2, f"{library} is not AMD's plugin. {NO_PLUGIN}"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
            if try_modes(str(model.absolute()), library, work):
                return 0, ""
        return 1, "Not every mode is shown to work. After a NO, look for ORT_MIGRAPHX_* variables"
    except (OSError, RuntimeError) as error:
        return 2, str(error)


# --- 8. For anything rarer, hand over to the package mxr_cache, if it is there --------------------

__all__ = [  # noqa: F822 (those that this file lacks come from the package)
    "NotCached", "UserError", "__version__", "cached_session", "demo", "main", "open_session",
    "with_cache_dir", "with_dml_export", "with_env_var", "with_epcontext", "with_optimized_model",
]  # fmt: skip
GET_PACKAGE = "copy the project's folder mxr_cache beside this file, or `pip install .` in a clone"


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not importlib.util.find_spec("mxr_cache"):
        raise ImportError(f"{name} is in the package mxr_cache: {GET_PACKAGE}.")
    import mxr_cache

    return getattr(mxr_cache, name)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore
    has_checker = bool(importlib.util.find_spec("mxr_cache"))
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False, add_help=not has_checker)
    parser.add_argument("--model", type=os.path.expanduser, default=RESNET_NAME)
    parser.add_argument("--ep-library", type=os.path.expanduser)
    flags, others = parser.parse_known_args()
    if others and has_checker:
        sys.exit(__getattr__("main")())
    code, problem = 2, f"{others!a} is for the checker: {GET_PACKAGE}"
    if not others:
        code, problem = run_example(Path(flags.model), flags.ep_library)
    if code and has_checker:
        print(f"{problem}\nThe checker in mxr_cache takes over.", file=sys.stderr)
        code = __getattr__("main")()
    elif code:
        print(f"error: {problem}", file=sys.stderr)
    sys.exit(code)
