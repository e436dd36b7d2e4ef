# /// script
# requires-python = ">=3.11,<3.15"
# dependencies = [
#     "filelock>=3.30", "ml_dtypes!=0.7.0", "numpy>=1.26", "onnx>=1.17", "onnxruntime>=1.24",
#     "requests>=2.31", "windowsml>=2.5.96; sys_platform == 'win32'", "xxhash>=3.4",
# ]
# ///
"""Cache MIGraphX's compiled programs on an AMD GPU, and check that the cache really works.

    python mxr_cache_example.py --model resnet50.onnx    # try each caching mode
    session = cached_session("model.onnx", "cache")      # in an application

Section 1 is the whole example, and runs by itself. The rest builds cached_session() and the
command on it, each section using only those above it.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

__version__ = "1.1.0"


def explain_failed_import(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """For the command only: one line of advice in place of a traceback."""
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

# ==================================================================================================
# 1. The lesson: find AMD's plugin, turn its cache on in three ways, and check that each one works
# ==================================================================================================

Array = np.ndarray[Any, Any]
Device = Any  # one of ort.get_ep_devices(), or the name of a provider built into onnxruntime
Options = dict[str, str]
CACHE_DIR_VARIABLE = "ORT_MIGRAPHX_CACHE_DIR"
PACKAGE_FAMILIES = (
    "MicrosoftCorporationII.WinML.AMD.GPU.EP.1.8_8wekyb3d8bbwe",
    "MicrosoftCorporationII.WinML.AMD.GPU.EP.2.0_8wekyb3d8bbwe",
    "Microsoft.WinML.AMD.GPU.EP.2_8wekyb3d8bbwe",
    "Microsoft.WinML.AMD.GPU.EP.Framework.2_8wekyb3d8bbwe",
)


def find_packages() -> list[Path]:
    """AMD's Windows ML packages, newest first. Their folder cannot be listed, so ask Windows."""
    found: dict[tuple[int, ...], Path] = {}
    if sys.platform == "win32":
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


def register(library: Path, name: str = "AMDGPUExecutionProvider") -> list[Device]:
    """Load the plugin, once in a process. Returns its entries, in an order that means nothing."""

    def is_ours(entry: Device) -> bool:
        source = entry.ep_metadata.get("library_path")
        return bool(source) and Path(source).resolve() == library.resolve()

    if not any(map(is_ours, ort.get_ep_devices())):
        ort.register_execution_provider_library(name, str(library.absolute()))
    return list(filter(is_ours, ort.get_ep_devices()))


def adapter_number(entry: Device) -> int:
    """Take the lowest, not the first: a virtual display lists a mirror of the GPU, which fails."""
    return int(entry.device.metadata.get("DxgiAdapterNumber", 0))


def new_settings(dims: dict[str, int]) -> Settings:
    """Each session needs its own. Unpinned dimensions move the compile to run(), for each shape."""
    settings = ort.SessionOptions()
    # Record which provider takes each node, for was_loaded().
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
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

    So use one folder for each model and shape, and pin every dimension.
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


def backdate(folder: str | Path) -> dict[Path, int]:
    """A compile rewrites its .mxr and a load does not. Age the files, so that a rewrite shows."""
    for file in Path(folder).rglob("*.mxr"):
        earlier = file.stat().st_mtime - 60
        os.utime(file, (earlier, earlier))
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*.mxr")}


def was_loaded(session: Session, folder: str | Path, before: dict[Path, int]) -> bool:
    """Ask after a run(). Files also stay untouched if the CPU ran it, or another folder served."""
    if not os.path.samefile(os.environ.get(CACHE_DIR_VARIABLE) or folder, folder):
        return False
    after = {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*.mxr")}
    providers = {part.ep_name for part in session.get_provider_graph_assignment_info()}
    return bool(before and after == before and providers - {"CPUExecutionProvider"})


def compare_with_fresh(fresh: list[Array], cached: list[Array]) -> str:
    """Two compiles may pick other kernels, so the last digits can differ."""
    for a, b in zip(fresh, cached, strict=True):
        rtol = 1e-2 if a.dtype == np.float16 else 1e-4 if a.dtype.kind == "f" else 0
        finite = np.nan_to_num(a, posinf=0, neginf=0) * 1.0  # as floats, even if they were flags
        atol = rtol * np.median(abs(finite))  # values near zero may be as far off as typical ones
        if a.shape != b.shape or not np.allclose(a, b, rtol, atol, equal_nan=True):
            return "DIFFERENT"
        if np.isnan(a).all():
            return "unknown (all NaN, or empty)"
    return "identical" if all(map(np.array_equal, fresh, cached)) else "close"


def sample_inputs(model: str, **sizes: int) -> tuple[dict[str, Array], dict[str, int]]:
    """Something to run on, and a size for each dimension that the model leaves open."""
    feed = {}
    for spec in ort.InferenceSession(model, providers=["CPUExecutionProvider"]).get_inputs():
        sizes = {dim: 1 for dim in spec.shape if isinstance(dim, str)} | sizes
        shape = [dim if isinstance(dim, int) else sizes.get(dim, 1) for dim in spec.shape]
        dtype = "float32" if spec.type == "tensor(float)" else spec.type[len("tensor(") : -1]
        feed[spec.name] = np.asarray(np.random.default_rng(0).uniform(1, 2, shape), dtype)
    return feed, sizes


def demo(model: str | Path, library: str | Path | None = None) -> None:
    """The whole example, on adapter 0. If that fails, the command finds what works."""
    if library is None and not find_packages():
        raise FileNotFoundError("No AMD package: run the command with --install-ep first.")
    library = Path(library or find_packages()[0] / "ExecutionProvider" / "amdgpu-ep.dll")
    gpu = min(register(library), key=adapter_number, default=None)
    if gpu is None:
        raise RuntimeError(f"{library} lists no GPU. Check the driver.")
    # Left to itself, amdgpu-ep sends some GPUs to DirectML, which writes no .mxr.
    options = {"profile": "migraphx"} if "amdgpu-ep" in library.name.lower() else {}
    model = os.path.abspath(model)
    feed, dims = sample_inputs(model)
    environment = dict(os.environ)
    # From inside a new folder, short names work in every mode, whatever its own path is like.
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        try:
            os.environ.pop(CACHE_DIR_VARIABLE, None)  # it would overrule every mode
            fresh = open_session(model, new_settings(dims), gpu, options).run(None, feed)
            for start in (with_cache_dir, with_env_var, with_epcontext):
                folder = start.__name__.removeprefix("with_")
                start(model, new_settings(dims), gpu, options, folder).run(None, feed)  # compiles
                before = backdate(folder)
                session = start(model, new_settings(dims), gpu, options, folder)  # should load
                outputs = compare_with_fresh(fresh, session.run(None, feed))
                loaded = "yes" if was_loaded(session, folder, before) else "NO"
                print(f"{folder:<10} loaded from disk: {loaded:<4} outputs vs fresh: {outputs}")
                os.environ.pop(CACHE_DIR_VARIABLE, None)
        finally:
            os.environ.pop(CACHE_DIR_VARIABLE, None)
            os.environ.update(environment)


# ==================================================================================================
# 2. Errors and files: what to tell the user, and how to know that a file is still the same
# ==================================================================================================

import argparse
import atexit
import errno
import importlib.util
import itertools
import logging
import marshal
import math
import pickle
import platform
import shutil
import signal
import subprocess
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatch
from functools import cache, partial
from typing import IO, NamedTuple, NoReturn, TypeVar, cast

import xxhash

__all__ = [
    "NotCached", "UserError", "__version__", "cached_session", "demo", "main", "open_session",
    "with_cache_dir", "with_dml_export", "with_env_var", "with_epcontext", "with_optimized_model",
]  # fmt: skip

log = logging.getLogger("mxr_cache_example")
T = TypeVar("T")
Files = dict[str, tuple[int, int]]  # name -> size, modification time


class UserError(Exception):
    """Something that the user can mend. The text names the cause and the cure."""


class NotCached(UserError):
    """only_if_cached was set, and going on would take a compile."""


OUT_OF_MEMORY = "MemoryError|bad.alloc|[Oo]ut of memory|Failed to allocate"
UPDATE_PACKAGE = "Update AMD's package to 1.8.65 or newer, through Windows Update"
ADVICE = {  # a pattern in the provider's error -> the cure
    "allocator that is already registered": "From 1.31, onnxruntime refuses this amdgpu-ep: use onnxruntime 1.30.",
    "library is already registered": "This process has another library under that name: use that one.",
    "requested API version": "This package needs a newer onnxruntime: update onnxruntime.",
    "Failed to find allocator": f"This release can use only the first GPU that it lists. {UPDATE_PACKAGE}.",
    "Failed to find kernel": f"Older releases fail on a partition of one node. {UPDATE_PACKAGE}.",
    "HIP failure 101|Invalid device ID": (
        "HIP has no GPU of this number, which amdgpu-ep takes from the adapter. Check --device and the GPU driver."
    ),
    "HIP failure 100|invalid device function": "HIP cannot use the GPU: update its driver.",
    r"Error 5\b": "Windows denies this process AMD's package. Pass --install-ep, with a Python not from the Store.",
    "Unknown provider option": "Check the option's name; on amdgpu-ep, fp16 is ep.migraphx.fp16_enable=1.",
    "CreateEpFactories|invalid ELF|file too short|Error 193|Bad EXE": "It is not a plugin library for this system.",
    "Failed to load library|Error loading": "Check that it is a plugin, and that the libraries it needs can be found.",
    r"[Oo]pset \d+ is|IR version": "Update onnxruntime, or export the model with an older opset.",
    "NOT_IMPLEMENTED|not a registered function": "onnxruntime lacks this operator: export the model without it.",
    "No space left|not enough space|File too large": "The disk is full: free some space, or choose another folder.",
    "Permission denied": "Get permission for that file, or choose another.",
    "Failed to call function": "MIGraphX could not compile, save or run it: check its output and the free disk space.",
    OUT_OF_MEMORY: "Memory ran out: free some, or use a smaller --dim.",
    "No mapping for the Unicode": "The provider cannot open this path: move the model to one in ASCII.",
    "MXR cache file does not exist": "Put the .mxr file beside the context model.",
    r"initializer name is not unique|optimized\.onnx failed.*In Node": (
        "Update to onnxruntime 1.31: older ones cannot save a subgraph's weights."
    ),
    "dynamic input shapes|cannot be fused together": "EPContext cannot hold this model: use the mode cache_dir.",
    "Non-zero status code": "If the model needs particular sizes or values, give them with --inputs or --dim.",
}


def advise(error: object, otherwise: str = "") -> str:
    """A provider's error on one line, and the cure if we know one."""
    text = " ".join(str(error).split()).rstrip(". ")
    cure = next((cure for symptom, cure in ADVICE.items() if re.search(symptom, text)), otherwise)
    return f"{text}. {cure}".strip()


def printable(text: str) -> str:
    """Names in a model are anybody's text: escape whatever could steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show_status(text: str) -> None:
    """One line that is overwritten in place, on a terminal only."""
    if sys.stderr and sys.stderr.isatty():
        print(f"\r{text[:78]:78}\r", end="", file=sys.stderr, flush=True)


def keep_until_exit(value: object) -> None:
    atexit.register(lambda: value)  # atexit holds the function, and the function holds the value


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links are not followed: the provider names its programs after the file name that it is given."""
    return Path(os.path.expanduser(path)).absolute()


def short_path(path: Path, encoding: str = "ascii") -> str:
    """On Windows the provider passes paths through the ANSI code page. Where they would not survive, use 8.3 names."""
    if sys.platform == "win32" and str(path).encode(encoding, "replace").decode(encoding) != str(path):
        if path.name.isascii() and path.parent != path:
            return os.path.join(short_path(path.parent, encoding), path.name)
        short = ctypes.create_unicode_buffer(32768)
        if ctypes.windll.kernel32.GetShortPathNameW(str(path), short, len(short)):
            return short.value
    return str(path)


def list_files(folder: Path) -> Files:
    found = {}
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in (*names, *folders)):
            with suppress(OSError):  # another process may be removing it
                if path.is_symlink() or not path.is_dir():
                    facts = path.lstat()
                    found[path.relative_to(folder).as_posix()] = (facts.st_size, facts.st_mtime_ns)
    return dict(sorted(found.items()))


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatch(name, pattern)]


def fingerprint(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest(path: Path) -> str:
    """A checksum of the file's bytes, in up to four parts at once. Stored keys depend on how it is split."""
    block, size = 2**19, path.stat().st_size
    part = block * max(16, math.ceil(size / block / 4))

    def digest_part(start: int) -> str:
        state, buffer = xxhash.xxh3_128(), memoryview(bytearray(block))
        with open(path, "rb") as file:
            file.seek(start)
            for _ in range(part // block):
                state.update(buffer[: file.readinto(buffer)])
        return state.hexdigest()

    starts = range(0, size, part)
    if size > part:
        with suppress(RuntimeError), ThreadPoolExecutor(4) as pool:  # pools refuse work once the main thread has ended
            return fingerprint(list(pool.map(digest_part, starts)))
    return fingerprint(list(map(digest_part, starts)))


@contextmanager
def meanwhile(check: Callable[..., None], *arguments: object) -> Iterator[None]:
    """Run a check on another thread during the block. If it fails, the block's end raises its error."""
    with ThreadPoolExecutor(1) as pool:
        finish: Callable[[], None] = partial(check, *arguments)
        with suppress(RuntimeError):  # as in digest(); the check then runs after the block
            finish = pool.submit(finish).result
        try:
            yield
            finish()
        finally:
            del finish  # it holds the error, which holds this frame: that cycle would keep the caller's session alive


def links_to(path: Path) -> Iterator[Path]:
    """Every symbolic link on the way to an existing file."""
    for step in filter(os.path.islink, (path, *path.parents)):
        yield step
        yield from links_to(step.parent / os.readlink(step))


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced, even if its old bytes and date are then put back."""
    try:
        file = path.stat()
        links = [link.lstat().st_ctime_ns for link in links_to(path)]
        changed = file.st_ctime_ns
        if sys.platform == "win32":  # there, st_ctime is the time of creation
            import msvcrt

            times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO
            with open(path, "rb") as opened:
                handle = ctypes.c_void_p(msvcrt.get_osfhandle(opened.fileno()))
                ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times))
            changed = times[3]  # its ChangeTime
    except OSError:
        return ()
    return file.st_ino, file.st_size, file.st_mtime_ns, changed, *links


class Watch:
    """Files that must hold still from the moment that we first look at them."""

    def __init__(self, *paths: Path) -> None:
        self.stamps = {path: stamp(path) for path in paths}
        self.digests: dict[Path, str] = {}

    def add(self, path: Path) -> None:
        if path not in self.stamps:
            self.stamps[path] = stamp(path)

    def digest(self, path: Path) -> str:
        if path not in self.digests:
            self.add(path)
            self.digests[path] = digest(path)
        return self.digests[path]

    def moved(self) -> bool:
        return any(stamp(path) != earlier for path, earlier in self.stamps.items())

    def require_still(self) -> None:
        if self.moved():
            raise UserError("The model changed while it was in use. Start again, now that it is written.")


@contextmanager
def temporary_folder(parent: Path | None = None, mode: int = 0o700) -> Iterator[Path]:
    folder = (parent or absolute(tempfile.gettempdir())) / f"mxr-run-{os.urandom(4).hex()}"
    folder.mkdir(mode)
    try:
        yield folder
    finally:
        for pause in (0, 0.2, 0.5, 2):  # on Windows, a process that has just ended can hold its files a moment longer
            if folder.exists():
                time.sleep(pause)
                shutil.rmtree(folder, ignore_errors=True)


# ==================================================================================================
# 3. Child processes: make a call where it may crash, hang or print what it likes
# ==================================================================================================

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
KILLED_FOR_MEMORY = (-9, 0xC0000017)
OWN_CODE = sys._getframe().f_code
NO_WINDOW = getattr(subprocess, "CREATE_NO_WINDOW", 0)


@dataclass(frozen=True)
class Failure:
    text: str
    died: bool = False  # as opposed to raising an error
    exhausted: bool = False  # time, memory or disk space ran out


@dataclass(frozen=True)
class Children:
    scratch: Path  # a private folder, for the messages
    environment: Options
    timeout: float | None = None

    def call(self, function: Callable[[], T], what: str) -> T | Failure:
        answer = self.scratch / "result"
        answer.unlink(missing_ok=True)
        save_message(self.scratch / "call", function)
        status, printed = self.supervise(what)
        ending = f"it passed --timeout {self.timeout:g} s" if status is None else describe_exit(status)
        result = Failure(ending, died=True, exhausted=status is None or status in KILLED_FOR_MEMORY)
        if answer.exists():
            result = load_message(answer)
            answer.unlink()
        if isinstance(result, Failure):
            return replace(result, text=with_last_lines(result.text, printed))
        if status != 0:
            log.warning("%s: the results were saved, and then %s.", what, ending)
        return cast(T, result)

    def require(self, function: Callable[[], T], what: str, message: str = "{}") -> T:
        result = self.call(function, what)
        if isinstance(result, Failure):
            raise UserError(message.format(f"{result.text}."))
        return result

    def supervise(self, what: str) -> tuple[int | None, str]:
        """Returns the child's exit status, or None after a time-out, and the end of what it printed."""
        program = self.scratch / "child.pyc"  # compiling this file again would take longer than a warm start
        header = importlib.util.MAGIC_NUMBER + bytes(12)  # a .pyc file's flags, date and size, which may be empty
        program.write_bytes(header + marshal.dumps(OWN_CODE))
        command = [sys.executable, str(program), "--child", str(self.scratch), __name__]
        # AMD's plugin loads every embedded program through one fixed name in the temporary folder.
        environment = self.environment | dict.fromkeys(("TMPDIR", "TMP", "TEMP"), short_path(self.scratch))
        environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, sys.path)))  # an application may add to it
        with tempfile.TemporaryFile(dir=self.scratch) as printed:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=printed, stderr=printed, env=environment,
                start_new_session=True, creationflags=NO_WINDOW,
            )  # fmt: skip
            with process, ended_with_helpers(process):
                began, waiter = time.monotonic(), threading.Thread(target=process.wait, daemon=True)
                waiter.start()
                while waiter.is_alive() and time.monotonic() - began < (self.timeout or math.inf):
                    waiter.join(0.2)
                    show_status(f"{what}: {time.monotonic() - began:.0f} s")
                status = process.returncode
            printed.seek(max(0, printed.seek(0, os.SEEK_END) - 8192))
            return status, printed.read().decode(errors="replace")


@contextmanager
def ended_with_helpers(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Afterwards, end a child and all that it has started: the GPU compiler runs in processes of its own."""
    if sys.platform == "win32":  # a job ends when its handle closes, so also when we are killed
        kernel32 = ctypes.windll.kernel32
        job = kernel32.CreateJobObjectW(None, None)
        child = kernel32.OpenProcess(0x101, False, process.pid)  # PROCESS_SET_QUOTA | PROCESS_TERMINATE
        limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, 0x2000)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION: KILL_ON_JOB_CLOSE
        kernel32.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))  # 9 stands for that structure
        kernel32.AssignProcessToJobObject(job, child)
        kernel32.CloseHandle(child)
    try:
        yield
    finally:
        if sys.platform == "win32":
            kernel32.CloseHandle(job)
        else:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        show_status("")


def child_main(scratch: Path, parent_module: str) -> int:
    if sys.platform != "win32":  # if the parent is killed, our stdin closes, and SIGIO ends us even in native code
        import fcntl

        fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        with suppress(BlockingIOError):
            os.read(0, 1)
            return 1  # it has gone already
    try:
        result = load_message(scratch / "call", parent_module)()
    except UserError as error:
        result = Failure(str(error))
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        exhausted = re.search(f"{OUT_OF_MEMORY}|No space left", text)
        result = Failure(text, exhausted=bool(exhausted))
    save_message(scratch / "result", result)
    return 0


def load_message(path: Path, writers_module: str = "__main__") -> Any:
    """Read what our own parent or child wrote into our private folder. Users' files never come this way."""

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:  # the writer may know this file by another name
            return globals()[name] if module == writers_module else super().find_class(module, name)

    with open(path, "rb") as file:
        return Reader(file).load()


def save_message(path: Path, value: object) -> None:
    with open(path.with_suffix(".new"), "wb") as file:
        pickle.dump(value, file, protocol=5)
    path.with_suffix(".new").replace(path)


def describe_exit(status: int) -> str:
    if status >= 0xC0000000:
        return f"it crashed with {WINDOWS_STATUS.get(status, 'a fault')} (Windows status 0x{status:08X})"
    if status >= 0:
        return f"it exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hint = ", which often means out of memory" if status in KILLED_FOR_MEMORY else ""
    return f"it was ended by {name} ({signal.strsignal(-status)}){hint}"


def with_last_lines(error: str, printed: str) -> str:
    """The error, and what the child printed last unless the error says it already."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[0-9;]*m|\0", "", printed).splitlines() if line.strip()]
    news = [line[-300:] for line in lines[-3:] if line[-40:] not in error]
    error = error[-800:].rstrip(".")
    return f"{error}. Its last lines: {' | '.join(news)}" if news else error


# ==================================================================================================
# 4. Reading a model: its inputs and its external data, through onnx
# ==================================================================================================

PROTOBUF_LIMIT = 2 * 2**30
PASS_INDICES_ON = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# The numpy type of each ONNX element type that has one, by its number.
DTYPES = dict(enumerate(("f4", "u1", "i1", "u2", "i2", "i4", "i8", "U", "?", "f2", "f8", "u4", "u8", "c8", "c16"), 1))
FLOAT16 = 10


class Input(NamedTuple):
    name: str
    dtype: str  # empty if numpy has none
    dims: tuple[int | str | None, ...] | None  # a size, a name or neither; None if even the rank is unknown
    rows: int = 0  # of the table that it indexes
    required: bool = True


@dataclass(frozen=True)
class Model:
    path: Path
    inputs: tuple[Input, ...]
    beyond_numpy: tuple[str, ...]  # why the command cannot feed or compare it
    operators: frozenset[str]
    data: tuple[str, ...]  # its external-data files
    size: int  # bytes, with those
    half: bool  # it computes in fp16, whatever it returns
    twin_branches: bool  # two subgraphs give a tensor the same name
    compiled_by: str  # in a context model: the provider, and the files that hold its programs
    programs: tuple[str, ...]

    @property
    def dim_names(self) -> list[str]:
        return list(dict.fromkeys(dim for spec in self.inputs for dim in spec.dims or () if isinstance(dim, str)))


def check_model_file(path: Path, role: str = "The model") -> bytes:
    """Name the usual things that are found in a model's place. Returns the file's first bytes."""
    try:
        with open(path, "rb") as file:
            head = file.read(64)
    except OSError as error:
        raise UserError(f"{role} {path} cannot be read: {error.strerror}. Check the path.") from error
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise UserError(f"{role} {path} is empty. Download or export it again.")
    if text.startswith(b"version https://git-lfs"):
        raise UserError(f"{role} {path} is a Git LFS pointer. Run `git lfs pull` to get the file itself.")
    if text.startswith((b"<!doctype html", b"<html")):
        raise UserError(f"{role} {path} is an HTML page. Download the raw file instead.")
    return head


def parse_model(path: Path) -> Any:
    import onnx  # slow, so a cache hit never comes here
    from google.protobuf.message import DecodeError

    if check_model_file(path)[4:8] == b"ORTM":
        raise UserError(f"The model {path} is in ORT format. Give the ONNX file that it was converted from.")
    proto = onnx.ModelProto()
    if path.stat().st_size < PROTOBUF_LIMIT:
        with suppress(DecodeError):
            proto = onnx.load(path, "protobuf", load_external_data=False)
    if not (proto.graph.output and proto.opset_import):
        raise UserError(f"The model {path} is cut short, or is not an ONNX file. Download or export it again.")
    if any(isinstance(value.name, bytes) for value in (*proto.graph.input, *proto.graph.output)):
        raise UserError(f"The model {path} has an input or output whose name is not UTF-8. Export it again.")
    return proto


def walk(nodes: Iterable[Any]) -> Iterator[Any]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        yield from walk(inner for a in node.attribute for graph in (a.g, *a.graphs) for inner in graph.node)


def read_model(path: Path, data_folder: Path | None = None) -> Model:
    proto = parse_model(path)
    nodes = list(walk(node for body in (proto.graph, *proto.functions) for node in body.node))
    attributes = [a for node in nodes for a in node.attribute] + [a for f in proto.functions for a in f.attribute_proto]
    subgraphs = [graph for a in attributes for graph in (a.g, *a.graphs)]
    tensors = all_tensors([proto.graph, *subgraphs], attributes)
    data = external_data(path, data_folder or path.parent, tensors)
    types = {tensor.data_type for tensor in tensors} | {a.i for a in attributes if a.name == "to"}
    branch_names = Counter(name for graph in subgraphs for node in graph.node for name in node.output if name)
    inputs = read_inputs(proto)
    contexts = [{a.name: a for a in node.attribute} for node in nodes if node.op_type == "EPContext"]
    apart = [c for c in contexts if {"embed_mode", "ep_cache_context"} <= c.keys() and not c["embed_mode"].i]
    return Model(
        path=path,
        inputs=inputs,
        beyond_numpy=tuple(beyond_numpy(proto.graph, inputs)),
        operators=frozenset(str(node.op_type) for node in nodes),
        data=data,
        size=path.stat().st_size + sum(((data_folder or path.parent) / name).stat().st_size for name in data),
        half=FLOAT16 in types,
        twin_branches=max(branch_names.values(), default=0) > 1,
        compiled_by=next((c["source"].s.decode(errors="replace") for c in contexts if "source" in c), ""),
        programs=tuple(c["ep_cache_context"].s.decode(errors="replace") for c in apart),
    )


def read_source_model(path: Path, data_folder: Path | None = None) -> Model:
    model = None if path.suffix.lower() == ".mxr" else read_model(path, data_folder)
    if model is None or "EPContext" in model.operators:
        raise UserError(
            f"{path} is already compiled. Give the original ONNX file as the model; --check-cache audits a context "
            "model, or a folder of .mxr files, against it."
        )
    return model


def all_tensors(graphs: list[Any], attributes: list[Any]) -> list[Any]:
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += [tensor for a in attributes for tensor in (a.sparse_tensor, *a.sparse_tensors)]
    dense = [tensor for graph in graphs for tensor in graph.initializer]
    dense += [tensor for a in attributes for tensor in (a.t, *a.tensors)]
    return dense + [part for tensor in sparse for part in (tensor.values, tensor.indices)]


def external_data(model: Path, folder: Path, tensors: list[Any]) -> tuple[str, ...]:
    """The names of the files in the folder that hold weights. Each must be there, and whole."""
    ends: dict[str, int] = {}
    for tensor in tensors:
        if tensor.data_location == tensor.EXTERNAL:
            facts = {entry.key: entry.value for entry in tensor.external_data}
            name = facts.get("location", "")
            if isinstance(name, bytes) or "\0" in name:
                raise UserError(f"The external data's name {name!r} is not a UTF-8 file name. Export the model again.")
            end = sum(int(facts[key]) for key in ("offset", "length") if str(facts.get(key)).isdecimal())
            ends[name] = max(end, ends.get(name, 0))
    homes = (folder.resolve(), model.resolve().parent)  # download caches link a model and its data alike
    for name, end in ends.items():
        file = folder / name
        target = Path(os.path.realpath(file))
        if Path(name).anchor or ".." in Path(name).parts or not any(map(target.is_relative_to, homes)):
            raise UserError(f"The external data {name} lies outside the model's folder. Save it beside the model.")
        if not os.path.lexists(file):
            raise UserError(f"The model's external data {file} is missing. Copy it there.")
        check_model_file(file, "The model's external data")
        if file.stat().st_size < end:
            raise UserError(f"The model's external data {file} is cut short. Download or export it again.")
    return tuple(sorted(ends))


def read_inputs(proto: Any) -> tuple[Input, ...]:
    graph, inputs = proto.graph, []
    weights = {t.name: t.dims for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    rows = table_sizes(graph, weights)
    for value in graph.input:
        if value.name in weights and proto.ir_version < 4:  # old files list all their weights as inputs
            continue
        optional = value.type.HasField("optional_type")
        tensor = (value.type.optional_type.elem_type if optional else value.type).tensor_type
        dims = tuple(map(read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
        required = not optional and value.name not in weights
        inputs.append(Input(value.name, DTYPES.get(tensor.elem_type, ""), dims, rows.get(value.name, 0), required))
    return tuple(inputs)


def read_dim(dim: Any) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return dim.dim_param if dim.dim_param and isinstance(dim.dim_param, str) else None


def table_sizes(graph: Any, weights: dict[str, Any]) -> dict[str, int]:
    """Follow each index back from its table, so that the input which it comes from can get valid values."""
    rows: dict[str, int] = {}
    for node in reversed(graph.node):
        if node.op_type == "Gather" and len(node.input) == 2 and weights.get(node.input[0]):
            shape, axis = weights[node.input[0]], next((a.i for a in node.attribute if a.name == "axis"), 0)
            index, count = node.input[1], shape[axis % len(shape)]
        elif node.op_type in PASS_INDICES_ON and node.input and rows.keys() & node.output[:1]:
            index, count = node.input[0], rows[node.output[0]]
        else:
            continue
        rows[index] = min(count, rows.get(index, count))
    return rows


def beyond_numpy(graph: Any, inputs: tuple[Input, ...]) -> Iterator[str]:
    unfit = {spec.name for spec in inputs if spec.required and not spec.dtype}
    unfit |= {value.name for value in graph.output if value.type.tensor_type.elem_type not in (0, *DTYPES)}
    for value in (*graph.input, *graph.output):
        form = (value.type.WhichOneof("value") or "tensor").removesuffix("_type")
        if value.name in unfit and form == "tensor":
            yield f"'{value.name}' is not a tensor that numpy can hold. Export it as float32."
        elif value.name in unfit:
            yield f"The input '{value.name}' is a {form}, and only tensors can be fed here. Export it as tensors."


def check_dims(model: Model, dims: Mapping[str, int]) -> None:
    """onnxruntime would pin a name that the model lacks, to no effect."""
    for name in dims:
        if name not in model.dim_names:
            names = ", ".join(model.dim_names) or "none"
            raise UserError(f"The model has no dimension '{name}' for --dim to pin. Its symbolic ones: {names}.")


# ==================================================================================================
# 5. Providers: how they differ, how to find one that works, and how to start a session on it
# ==================================================================================================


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


@dataclass(frozen=True)
class Traits:
    """All that differs from one provider to the next."""

    name: str
    ep_name: str
    recipes: Mapping[str, Recipe] = field(compare=False)  # by mode; a partial() is unequal to its copy in a child
    safe: str | None  # the mode that cached_session() builds on
    cache_option: str | None = None  # only MIGraphX has these two
    cache_variable: str | None = None
    defaults: Options = field(default_factory=dict)
    read_only: Options = field(default_factory=dict)  # options that load from a folder but never write to it
    confuses_shapes: bool = False  # with open dimensions, its cache returns another shape's outputs


MIGRAPHX_EP = Traits(
    name="amdgpu",
    ep_name="MIGraphXExecutionProvider",
    recipes={
        "cache_dir": with_cache_dir,
        "env_var": with_env_var,
        "epcontext": with_epcontext,
        "epcontext_embedded": partial(with_epcontext, embed=True),
    },
    safe="cache_dir",
    cache_option="cache_dir",
    cache_variable=CACHE_DIR_VARIABLE,
    read_only={"disable_caching": "1"},
)
AMDGPU_EP = replace(MIGRAPHX_EP, ep_name="AMDGPUExecutionProvider", defaults={"profile": "migraphx"})
BUILT_IN = Traits(
    name="migraphx",
    ep_name="MIGraphXExecutionProvider",
    recipes={
        "cache_dir": partial(with_cache_dir, option="migraphx_model_cache_dir"),
        "env_var": partial(with_env_var, name="ORT_MIGRAPHX_MODEL_CACHE_PATH"),
    },
    safe="cache_dir",
    cache_option="migraphx_model_cache_dir",
    cache_variable="ORT_MIGRAPHX_MODEL_CACHE_PATH",
    confuses_shapes=True,
)
OTHER_PLUGIN = Traits(
    name="plugin",
    ep_name="",
    recipes={
        "epcontext": partial(with_epcontext, amd=False),
        "epcontext_embedded": partial(with_epcontext, embed=True, amd=False),
    },
    safe="epcontext",
)
DIRECTML = Traits("directml", "DmlExecutionProvider", {"dml_export": with_dml_export}, safe=None)
CPU = Traits("cpu", "CPUExecutionProvider", {"optimized_model": with_optimized_model}, safe="optimized_model")
AMD_LIBRARIES = {"amdgpu-ep": AMDGPU_EP, "migraphx-ep": MIGRAPHX_EP, "migraphx-backend": MIGRAPHX_EP}
AMD_WHEELS = {"onnxruntime_ep_amdgpu": AMDGPU_EP, "onnxruntime_ep_migraphx": MIGRAPHX_EP}
PROVIDERS = ("auto", "amdgpu", "migraphx", "directml", "cpu")
LEVELS = {"disable": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
TRY_DIRECTML = "For DirectML, install onnxruntime-directml in place of onnxruntime, and pass --provider directml"
TRIAL_SECONDS = 60  # a Radeon user's log shows such a trial taking 1.2 s

# Settings of every provider generation that say where, or whether, programs are stored.
CACHE_OPTION = re.compile(r"(^|[._])cache_dir$|migraphx_(save|load)_(compiled|model)|ep\.context_|optimized_model")
CACHE_VARIABLE = re.compile(r"ORT_MIGRAPHX_(CACHE_DIR|MODEL_CACHE|FORCE_RECOMPILE|DUMP_EP|(SAVE|LOAD|DISABLE)_COMPILE)")
PROGRAM_VARIABLE = re.compile(r"(ORT_)?MIGRAPHX_|HSA_OVERRIDE_GFX_VERSION|(HIP|ROCR)_VISIBLE_DEVICES")
FILE_SETTING = re.compile(r"table_name$|backend_path$", re.IGNORECASE)  # these name a file that shapes the program
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
ON = ("1", "true", "on", "enable", "enabled")
PROCESS_LOCKS: dict[int, threading.RLock] = {}
HALF_REGISTERED: dict[Path, str] = {}  # onnxruntime refused these libraries, and why, but goes on listing their GPUs


class Wish(NamedTuple):
    """What the user asked to run on."""

    provider: str = "auto"
    library: Path | None = None
    device: int = 0


@dataclass(frozen=True)
class Provider:
    traits: Traits
    library: Path | None = None
    wheel: str | None = None  # the module that holds the library
    index: int = 0  # which of its real GPUs
    device: str | None = None  # that GPU's description
    position: int = 0  # where the library lists it
    adapter: int = 0
    doubtful: bool = False  # only a trial shows whether it works
    mirrors: tuple[int, ...] = ()  # the adapters that were left out
    substitute: bool = False  # it stands in for device 0, which failed
    passed_over: tuple[str, ...] = ()
    fallback_reason: str | None = None


@dataclass(frozen=True)
class Setup:
    """What every start of one model shares."""

    provider: Provider
    options: Options
    optimization: str = "all"
    settings: Mapping[str, object] = field(default_factory=dict)  # attributes of SessionOptions

    @property
    def traits(self) -> Traits:
        return self.provider.traits

    @property
    def data_folder(self) -> Path | None:
        return absolute(self.options[DATA_FOLDER]) if self.options.get(DATA_FOLDER) else None

    def switched_on(self, *endings: str) -> str | None:
        """The option or variable, if any, that has one of these names and is on."""
        on = [key for key, value in (self.options | program_variables()).items() if value.lower() in ON]
        return next((key for key in on if key.lower().endswith(endings)), None)

    def cache_bypass(self) -> str | None:
        return self.switched_on("force_recompile", "disable_caching")

    def mixes_branches(self, model: Model) -> str | None:
        """A program is named after its tensors, so branches that are compiled apart can share one."""
        switch = self.switched_on("cpu_control_flow")
        if not (switch and self.traits.cache_option and model.twin_branches):
            return None
        return f"with {switch}, subgraphs that name their tensors alike share one .mxr. Turn it off, or rename them."


def process_lock() -> threading.RLock:
    """Guards the environment and the registered libraries. A forked child needs its own: ours may be held."""
    return PROCESS_LOCKS.setdefault(os.getpid(), threading.RLock())


def variables(pattern: re.Pattern[str]) -> Options:
    return {name: value for name, value in sorted(os.environ.copy().items()) if pattern.match(name) and value}


def program_variables() -> Options:
    found = variables(PROGRAM_VARIABLE)
    return with_absolute_files({name: value for name, value in found.items() if not CACHE_VARIABLE.match(name)})


def with_absolute_files(settings: Options) -> Options:
    """The provider would look for a relative name in the cache folder, and ignore its absence."""
    files = {key: absolute(value) for key, value in settings.items() if FILE_SETTING.search(key)}
    return settings | {key: str(path) for key, path in files.items() if os.path.isfile(path)}


def child_environment() -> Options:
    return {name: value for name, value in os.environ.items() if not CACHE_VARIABLE.match(name)} | program_variables()


def processor() -> str:
    """The processor's name and instruction sets."""
    name = os.environ.get("PROCESSOR_IDENTIFIER", "CPU")
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    simd = cast(Any, np.show_config("dicts")).get("SIMD Extensions", {})
    return f"{name} ({' '.join(simd.get('found') or simd.get('baseline', []))})"


# --- Finding the library ---


def ask_powershell() -> list[Path]:
    """AMD's packages of any family, newest first. It takes half a second or more."""
    shell = os.path.expandvars(r"%SystemRoot%\System32\WindowsPowerShell\v1.0\powershell.exe")
    query = (
        "[Console]::OutputEncoding = [Text.Encoding]::UTF8; "
        "Get-AppxPackage -Name '*WinML.AMD.GPU.EP*' | Select-Object Version, InstallLocation | ConvertTo-Json"
    )
    answer = subprocess.run(
        [shell, "-NoProfile", "-NonInteractive", "-Command", query],
        env={k: v for k, v in os.environ.items() if k.upper() != "PSMODULEPATH"},  # PowerShell 7's would break it
        creationflags=NO_WINDOW,  # so that the user's console keeps its encoding
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
        check=True,
    )
    found = json.loads(answer.stdout.decode("utf-8-sig", "replace").strip() or "[]")
    packages = found if isinstance(found, list) else [found]  # PowerShell unwraps a list of one
    packages.sort(key=lambda package: [int(part) for part in package["Version"].split(".")], reverse=True)
    return [Path(package["InstallLocation"]) for package in packages if package["InstallLocation"]]


def ready_package(download: bool) -> None:
    """Have Windows ML's catalog make this process depend on AMD's package, which lets it load the libraries."""
    import windowsml

    catalog = windowsml.EpCatalog()
    keep_until_exit(catalog)  # closing it has crashed processes
    offered = {provider.name: provider for provider in catalog.find_all_providers()}
    amd = offered.get(AMDGPU_EP.ep_name) or offered.get(MIGRAPHX_EP.ep_name)
    if amd is None:
        raise UserError(
            f"its catalog offers no AMD GPU provider here; it leaves out some GPUs, such as the 780M. {TRY_DIRECTML}"
        )
    if download or amd.ready_state != windowsml.EpReadyState.NotPresent:  # an absent one would be downloaded
        amd.ensure_ready()


def plugin_at(path: Path) -> Provider:
    """The plugin in a library file, or AMD's in a folder."""
    if path.is_dir():
        names = [name for stem in AMD_LIBRARIES for name in (f"{stem}.dll", f"lib{stem}.so")]
        files = [folder / name for name in names for folder in (path, path / "ExecutionProvider")]
        library = next(filter(os.path.isfile, files), None)
        if library is None:
            raise UserError(f"{path} holds neither amdgpu-ep nor migraphx-ep. Give --ep-library the library file.")
        return plugin_at(library)
    if not path.is_file():
        raise UserError(f"The plugin library {path} does not exist. Check --ep-library.")
    stem = path.name.lower().removeprefix("lib").removeprefix("onnxruntime_providers_").partition(".")[0]
    for name, traits in AMD_LIBRARIES.items():
        if stem.startswith(name):
            return Provider(traits, path)
    # Some plugins load their own context models only when they are registered under their usual name.
    return Provider(replace(OTHER_PLUGIN, ep_name=f"{stem.upper()}ExecutionProvider"), path)


def find_plugins(wish: Wish) -> tuple[list[Provider], list[str]]:
    """The plugins to try, in order, and why there are no more."""
    if not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
        raise UserError(f"onnxruntime {ort.__version__} is too old. Install 1.24 or newer.")
    if wish.library:
        plugin = plugin_at(wish.library)
        if wish.provider not in ("auto", plugin.traits.name):
            raise UserError(f"{plugin.library} is not the provider '{wish.provider}'. Drop --provider or --ep-library.")
        return [plugin], []
    if wish.provider not in ("auto", "amdgpu"):
        return [], []
    packages: list[Path] = []
    absent = "AMD's plugin wheel is not installed"
    if sys.platform == "win32":
        absent = f"no Windows ML AMD GPU package is installed (--install-ep installs it). {TRY_DIRECTML}"
        with suppress(AttributeError):  # a kernel32 that knows no packages
            packages = find_packages()
        try:
            packages = packages or ask_powershell()
        except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError, AttributeError) as error:
            absent = f"PowerShell did not list the packages ({type(error).__name__}); use --ep-library"
    plugins = [Provider(AMDGPU_EP, package) for package in packages]
    plugins += [Provider(traits, wheel=name) for name, traits in AMD_WHEELS.items() if importlib.util.find_spec(name)]
    return plugins, [] if plugins else [absent]


def libraries_of(plugin: Provider) -> list[Provider]:
    """amdgpu-ep only chooses a back end. Where it fails, its MIGraphX back end often works by itself."""
    if plugin.wheel or not plugin.library:
        return [plugin]
    first = plugin_at(plugin.library)
    assert first.library
    backend = first.library.with_name(first.library.name.lower().replace("amdgpu-ep", "migraphx-backend"))
    if first.traits == AMDGPU_EP and os.path.isfile(backend):
        return [first, replace(first, traits=MIGRAPHX_EP, library=backend)]
    return [first]


def load_plugin(plugin: Provider) -> list[Device]:
    """The lesson's register(), for the machines on which that is not enough."""
    name, library = plugin.traits.ep_name, plugin.library
    if plugin.wheel:
        with suppress(ImportError):
            importlib.import_module("migraphx")  # loads the ROCm libraries that the Linux wheels need
        module = importlib.import_module(plugin.wheel)
        if not hasattr(module, "get_library_path"):  # PyPI's projects of these names are empty placeholders
            return []
        library = Path(module.get_library_path())
    assert library
    if "_1.8.60." in str(library) and int(ort.__version__.split(".")[1]) < 27:  # it would crash the process
        raise UserError(f"Package 1.8.60 needs onnxruntime 1.27, and this is {ort.__version__}. Update either")
    with process_lock():
        if library in HALF_REGISTERED:
            raise UserError(HALF_REGISTERED[library])
        try:
            return register(library, name)
        except Exception as error:
            if "allocator that is already registered" in str(error):
                HALF_REGISTERED[library] = str(error)
            name_is_taken = any(entry.ep_name == name for entry in ort.get_ep_devices())
            if "library is already registered" in str(error) and not name_is_taken:
                return []  # a library that adds no device stays registered all the same
            if not re.search(r"Error 5\b", str(error)):  # Windows denies a package to a process with no claim on it
                raise
        with suppress(Exception):  # the denial, if it stands, says more than the catalog's own error
            ready_package(download=False)
        return register(library, name)


# --- Choosing the GPU ---


def real_gpus(entries: list[Device], traits: Traits) -> list[Device]:
    """AMD's entries in an order that survives a reboot, less the mirrors that virtual displays make of a GPU."""
    if traits.name != "amdgpu":
        return entries
    kept: list[Device] = []
    for entry in sorted(entries, key=lambda e: (e.device.metadata.get("Discrete") != "1", adapter_number(e))):
        facts = entry.device.metadata
        alike = [other.device.metadata for other in kept if other.device.device_id == entry.device.device_id]
        # Two like cards are both Discrete, and no machine has two like integrated GPUs.
        mirror = alike and "DxgiAdapterNumber" in facts and facts.get("Discrete") != "1"
        if not mirror and facts not in alike:
            kept.append(entry)
    return sorted(kept, key=lambda entry: (adapter_number(entry), entries.index(entry)))


def device_label(entry: Device) -> str:
    """Stored keys hold this label, so its form must not change."""
    hardware, facts = entry.device, entry.ep_metadata
    name = f"{hardware.metadata.get('Description', hardware.type.name)} {facts.get('arch', '')}".strip()
    return (
        f"{name} [{hardware.vendor_id:04x}:{hardware.device_id:04x}], {entry.ep_vendor} plugin {facts.get('version')}"
    )


def list_gpus(plugin: Provider) -> list[Provider]:
    """Register a plugin, and describe each of its GPUs."""
    try:
        entries = load_plugin(plugin)
    except Exception as error:  # the provider's errors have no common base
        raise UserError(str(error)) from error
    real, gpus = real_gpus(entries, plugin.traits), []
    for index, entry in enumerate(real):
        gpu = replace(
            plugin,
            library=plugin.library or Path(entry.ep_metadata["library_path"]),
            index=index,
            device=device_label(entry),
            position=entries.index(entry),
            adapter=adapter_number(entry),
            doubtful=plugin.traits.name == "amdgpu" and (len(entries) > 1 or adapter_number(entry) > 0),
            mirrors=tuple(adapter_number(other) for other in entries if other not in real),
        )
        gpus.append(gpu)
    return gpus


Lister = Callable[[Provider], list[Provider]]  # list_gpus(), here or in a child


class Search:
    """Goes through the libraries and their GPUs in the order of preference, and notes what it passes over."""

    def __init__(self, wish: Wish) -> None:
        self.wish = wish
        self.plugins, self.absences = find_plugins(wish)  # absences alone let `auto` go on to the CPU
        self.failures: list[str] = []

    def choose(self, lister: Lister, prove: Callable[[Provider], None]) -> Provider:
        """In order: the given library, Windows ML's package, AMD's wheel, the built-in provider, the CPU."""
        self.failures, failed_trial = [], False
        for plugin in self.plugins:
            for gpu in self.candidates(plugin, lister):
                try:
                    prove(replace(gpu, doubtful=gpu.doubtful or failed_trial))
                    return replace(gpu, passed_over=tuple(self.failures))
                except UserError as error:
                    failed_trial, why = True, advise(error, "Update the GPU driver.")
                    self.failures.append(f"{gpu.library}, adapter {gpu.adapter}: {why}")
        if self.failures:
            what = "The plugin" if self.wish.library else "AMD's plugin is installed but"
            raise UserError(f"{what} cannot be used with onnxruntime {ort.__version__}. {' '.join(self.failures)}")
        absences = "; ".join(dict.fromkeys(self.absences))
        return find_built_in(self.wish, f"no AMD plugin found: {absences}" if absences else None)

    def candidates(self, plugin: Provider, lister: Lister) -> Iterator[Provider]:
        """The wished GPU on each of the plugin's libraries. Only device 0 may then give way to the others."""
        device, others = self.wish.device, []
        try:
            libraries = libraries_of(plugin)
        except UserError as error:
            self.failures.append(str(error))
            return
        for library in libraries:
            name = library.library or library.wheel
            try:
                gpus = lister(library)
            except UserError as error:
                self.failures.append(f"{name}: {advise(error, 'Update onnxruntime and the GPU driver.')}")
                continue
            if device < len(gpus):
                yield gpus[device]
                others += gpus[1:]
            elif gpus:
                self.failures.append(f"{name} has no device {device}, only {len(gpus)}: --device counts from 0.")
            elif library.wheel:
                self.absences.append(f"{name} lists no AMD GPU, or is an empty placeholder")
            else:
                self.failures.append(f"{name} lists no device. Check that the GPU and its driver are installed.")
        if device == 0 and plugin.traits.name == "amdgpu":
            yield from (replace(gpu, substitute=True) for gpu in others)


def find_built_in(wish: Wish, no_plugin: str | None) -> Provider:
    traits = {"auto": BUILT_IN, "migraphx": BUILT_IN, "directml": DIRECTML}.get(wish.provider)
    if traits and traits.ep_name in ort.get_available_providers():
        return Provider(traits, index=wish.device, device=f"GPU {wish.device}")
    if wish.provider not in ("auto", "cpu"):
        why = no_plugin or f"this onnxruntime lacks it; install onnxruntime-{wish.provider} in its place"
        if wish.provider == "migraphx" and sys.platform == "win32":
            why = "Windows has MIGraphX only as AMD's plugin, so pass --provider amdgpu"
        raise UserError(f"The provider '{wish.provider}' is not available: {why}. --ep-library takes a plugin's path.")
    if wish.device:
        raise UserError(f"There is no device {wish.device}: the CPU provider has one. --device counts from 0.")
    return Provider(CPU, device=processor(), fallback_reason=no_plugin)


def trial_of(gpu: Provider, options: Options, scratch: Path) -> Callable[[], None]:
    """A wrong GPU opens a session happily, and fails at the first run. So run a tiny model before a long compile."""
    import onnx.parser

    # Two nodes, since older releases fail on one.
    graph = "trial (float[4] x) => (float[4] y) { twice = Add(x, x)  y = Mul(twice, x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), scratch / "trial.onnx")
    routing = {key: value for key, value in options.items() if key == "device_id"}
    return partial(run_trial, make_setup(gpu, routing), scratch / "trial.onnx")


def run_trial(setup: Setup, model: Path) -> None:
    with cache_variables_hidden(setup.traits):
        session = start_session(setup, model, {})
    (answer,) = session.run(None, {"x": np.arange(1, 5, dtype=np.float32)})
    if not np.allclose(answer, [2, 8, 18, 32], rtol=0.05) or placement(session, setup.traits).all_on_cpu:
        raise UserError("a tiny model did not run there, or gave a wrong answer")


def list_in_child(children: Children, plugin: Provider) -> list[Provider]:
    return children.require(partial(list_gpus, plugin), "loading the plugin")


def prove_in_child(children: Children, options: Options, gpu: Provider) -> None:
    if gpu.traits.name == "amdgpu":
        children.require(trial_of(gpu, options, children.scratch), "trying the GPU")


# --- Starting a session ---


def make_setup(provider: Provider, options: Options, optimization: str = "all") -> Setup:
    own = provider.traits.cache_option
    for key in options:
        if CACHE_OPTION.search(key):
            other = f"This provider's cache option is '{own}', not '{key}'. " if own not in (None, key) else ""
            raise UserError(
                f"{other}Leave out the option '{key}': the cache's place is set for you. The command's --out-dir keeps "
                "the compiled files, and its --check-cache audits a cache of your own."
            )
    return Setup(provider, provider.traits.defaults | with_absolute_files(options), optimization)


def choose_device(provider: Provider) -> tuple[Device, Options]:
    """AMD's plugin puts tensors on the entry's GPU, but runs on the one that device_id names. Keep them in step."""
    device, number = provider.traits.ep_name, provider.index
    if provider.library:
        entries = load_plugin(provider)
        device = real_gpus(entries, provider.traits)[provider.index]
        if provider.traits == MIGRAPHX_EP:  # it lists in HIP's order
            number = entries.index(device)
        elif provider.traits != AMDGPU_EP:
            number = 0
        elif "DxgiAdapterNumber" in cast(Any, device).device.metadata:
            number = provider.adapter
    return device, {"device_id": str(number)} if number else {}


def start_session(
    setup: Setup, model: Path | bytes, dims: Mapping[str, int], mode: str | None = None, folder: str = "."
) -> Session:
    """Prepare the arguments of a mode's function, and call it. No mode means no cache."""
    settings = new_settings(dict(dims))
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
        if key.startswith(("ep.", "session.")):
            settings.add_session_config_entry(key, value)
        else:
            options[key] = value
    source: Any = model if isinstance(model, bytes) else short_path(model, "mbcs")
    if mode is None:
        return open_session(source, settings, device, options)
    return setup.traits.recipes[mode](source, settings, device, options, folder)


@contextmanager
def cache_variables_hidden(traits: Traits) -> Iterator[None]:
    """MIGraphX reads its variables while a session is created, and they win over the options."""
    if not traits.cache_variable:
        yield
        return
    with process_lock():
        original = variables(PROGRAM_VARIABLE)
        try:
            os.environ.update(program_variables())
            for name in variables(CACHE_VARIABLE):
                del os.environ[name]
            # Native code can set these without os.environ knowing. Windows' C runtime unsets only what it has seen.
            for name in (traits.cache_variable, "ORT_MIGRAPHX_FORCE_RECOMPILE"):
                os.putenv(name, "0")
                os.unsetenv(name)
            yield
        finally:
            os.environ.update(original)


class Placement(NamedTuple):
    on_provider: tuple[str, ...]  # the operator of each node
    on_cpu: tuple[str, ...]
    partitions: int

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
        operators = [node.op_type for node in part.get_nodes()]
        if part.ep_name == CPU.ep_name and traits != CPU:
            left += operators
        else:
            taken += operators
            partitions += 1
    return Placement(tuple(taken), tuple(left), partitions)


def shapes_can_vary(session: Session, traits: Traits) -> bool:
    """By an open dimension, or by what a node on the CPU makes of the data."""
    dims = [dim for spec in session.get_inputs() for dim in spec.shape]
    return not all(isinstance(dim, int) for dim in dims) or bool(placement(session, traits).on_cpu)


# ==================================================================================================
# 6. cached_session(): a cache that an application can ship on
# ==================================================================================================
# The provider's own key leaves out the weights, the operators and the precision, so each key of ours gets a folder:
#     <cache_dir>/mxr-<model path>-<key>-<random>/
# Such an entry exists once its manifest does, which is written last. Programs that the provider adds later, for new
# input shapes, are listed in a record beside it. Every release must go on reading what earlier ones stored here.

FORMAT = 1
KEEP_SETUPS, KEEP_SUPERSEDED = 64, 2  # entries per model path: of the model as it is now, and of earlier versions
MANY_SHAPES = 8
SPARE_BYTES = 2**16  # of disk space, for the manifest and the record
MANIFEST, RECORD, ENTRY_LOCK = "manifest", "manifest.shapes", "manifest.lock"
ENTRY_NAME = re.compile(r"mxr-[0-9a-f]{8}-[0-9a-f]{16}-[0-9a-f]{8}")
PROGRAM_NAME = re.compile(r"[0-9a-f]+(-[0-9a-f]+){3,}\.mxr")
LONGEST_PROGRAM_NAME = 112
BOOKKEEPING = re.compile(r"manifest(\.shapes)?(\.new|\.lock|\.[0-9a-f]{16,})?")
UNFINISHED = re.compile(r"optimized\.(onnx|data)|model_ctx(\.onnx|_\w+\.bin)")  # what a killed compile can leave
PADDING_SETTING = re.compile("dynamic_batch|compile_batches|static_pad", re.IGNORECASE)  # makes shapes at run time
SET_BY_PLUGIN = {"MIGRAPHX_MLIR_USE_SPECIFIC_OPS": "dot,convolution,fused,attention"}  # on Windows; children inherit it
HARMLESS_SETTINGS = (
    "intra_op_num_threads", "inter_op_num_threads", "execution_mode", "enable_cpu_mem_arena", "enable_mem_pattern",
    "enable_mem_reuse", "log_severity_level", "log_verbosity_level", "logid", "enable_profiling", "profile_file_prefix",
)  # fmt: skip
REFUSED = "the provider refused the stored program, as it does after an update of MIGraphX, and compiled again"
KEYWORDS = {"--ep-library": "ep_library", "--provider": "provider", "--device": "device", "--dim": "dims"}
Key = dict[str, str]
SetupMaker = Callable[[Provider], Setup]
Shapes = dict[str, tuple[int, ...]]  # of one run's inputs


@dataclass(frozen=True)
class Request:
    """The arguments of cached_session(), once checked."""

    model: Path
    cache_dir: Path
    dims: dict[str, int]
    max_bytes: int | None = None
    only_if_cached: bool = False

    def log(self, level: int, text: str) -> None:
        log.log(level, "%s", printable(f"{in_keywords(text)} [{self.model}]"))


class Opened(NamedTuple):
    session: Session
    hit: bool
    why_uncached: str | None = None


class Uncacheable(Exception):
    """No entry can serve this model and setup safely."""


def in_keywords(text: str) -> str:
    """Shared messages name flags. A caller of cached_session() needs the keyword."""
    return re.sub(rf"(?<= )({'|'.join(KEYWORDS)})(?=[ .:,])", lambda flag: f"`{KEYWORDS[flag[0]]}`", text)


# --- Keys and entries ---


@cache
def library_digest(path: Path, version: tuple[int, ...]) -> str:
    return digest(path)


def libraries_beside(library: Path | None) -> list[Path]:
    return sorted({library, *library.parent.glob("*.dll"), *library.parent.glob("*.so*")}) if library else []


def provider_parts(provider: Provider) -> list[str]:
    """The key's part for a provider, and the one from when migraphx-backend passed for another vendor's plugin."""
    own = [path for path in libraries_beside(provider.library) if path == provider.library or "-backend." in path.name]
    digests = [library_digest(path, stamp(path)) for path in own]
    names = [provider.traits.name]
    if provider.library and "migraphx-backend" in provider.library.name:
        names.append(OTHER_PLUGIN.name)
    return [fingerprint([name, digests]) for name in names]


def model_part(model: Path, watch: Watch) -> str:
    return fingerprint([model.name, watch.digest(model)])


def cache_keys(setup: Setup, model: str, dims: Mapping[str, int], watch: Watch) -> list[Key]:
    """All that changes the program, except external data: the manifest lists that, so a hit need not parse.

    `model` is a model_part(). The first key is the one to store under. The others are how release 1.0 may have
    spelled the same setup.
    """
    provider, environment = setup.provider, program_variables()
    named = [Path(value) for name, value in (setup.options | environment).items() if FILE_SETTING.search(name)]
    machine = [provider.device, processor(), sys.platform]
    spellings: dict[str, list[object]] = {
        "format": [FORMAT],
        "dimensions": [sorted((name, str(size)) for name, size in dims.items())],
        "options": [[sorted(setup.options.items()), [watch.digest(file) for file in named if os.path.isfile(file)]]],
        "optimization level": [setup.optimization],
        "environment": [environment],
        "provider's libraries": [
            [(p.name, p.stat().st_size) for p in libraries_beside(provider.library) if p.is_file()]
        ],
        "device": [[provider.index, *machine]],
        "onnxruntime": [[ort.__version__, ort.get_build_info()]],
    }
    if provider.substitute:  # or a call for device 0 would find what was stored for another device
        spellings["device"] = [[provider.index, *machine, "in place of device 0"]]
    elif provider.library and provider.position != provider.index:
        spellings["device"].append([provider.position, *machine])
    if sys.platform == "win32" and provider.traits.name == "amdgpu":
        own = dict(environment.items() - SET_BY_PLUGIN.items())
        spellings["environment"] = [own, SET_BY_PLUGIN | own]
    parts = {name: list(map(fingerprint, values)) for name, values in spellings.items()}
    parts |= {"provider": provider_parts(provider), "model": [model]}
    return [dict(zip(parts, choice, strict=True)) for choice in itertools.product(*parts.values())]


@dataclass(frozen=True)
class Manifest:
    key: Key
    data: dict[str, str]  # the model's external-data files -> digest
    files: dict[str, str]  # the entry's files -> digest
    open: bool  # the provider adds a program for each new input shape

    @property
    def version(self) -> object:
        return self.key.get("model"), self.data


@dataclass
class Record:
    programs: dict[str, str] = field(default_factory=dict)  # those that the manifest does not list -> digest
    shapes: dict[str, list[str] | None] = field(default_factory=dict)  # -> its programs; None if any might be
    compiling: bool = False  # still set after a kill, when an unlisted program may be half written
    copies: list[str] = field(default_factory=list)  # of the model's own files


def read_sealed(path: Path, form: Callable[..., T]) -> T | None:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        checksum, fields = json.loads(path.read_bytes())
        if checksum == fingerprint(fields):
            return form(**fields)
    return None


def read_manifest(entry: Path) -> Manifest | None:
    return read_sealed(entry / MANIFEST, Manifest)


def sealed(content: Manifest | Record) -> str:
    return json.dumps([fingerprint(asdict(content)), asdict(content)])


def write_sealed(path: Path, content: Manifest | Record) -> None:
    new = path.with_name(f"{path.name}.new")
    new.write_text(sealed(content), "ascii")
    for pause in (0.01, 0.1, 1):
        with suppress(PermissionError):  # Windows refuses while another process reads the old one
            return os.replace(new, path)
        time.sleep(pause)
    os.replace(new, path)


def entries(cache_dir: Path, prefix: str = "mxr") -> list[Path]:
    """Our entries whose names begin so, the most recently used first."""
    used, tomorrow = {}, time.time_ns() + 86400 * 10**9
    for entry in cache_dir.glob(f"{prefix}-*"):
        with suppress(OSError):  # another process may be removing it
            if ENTRY_NAME.fullmatch(entry.name) and not entry.is_symlink():
                date = entry.stat().st_mtime_ns
                used[entry] = date if date < tomorrow else 0  # a wrong clock must not keep it for ever
    return sorted(used, key=used.__getitem__, reverse=True)


def owner_of(entry: Path) -> str:
    """The part of an entry's name that stands for the model's path."""
    return entry.name[:12]


def our_files(entry: Path) -> Files:
    """The files that we recorded or that have the provider's own names. Anything else is the user's."""
    manifest, record = read_manifest(entry), read_sealed(entry / RECORD, Record) or Record()
    recorded = {*(manifest.files if manifest else ()), *record.programs, *record.copies}
    forms = [BOOKKEEPING, PROGRAM_NAME] if manifest else [BOOKKEEPING, PROGRAM_NAME, UNFINISHED]
    files = list_files(entry)
    return {name: files[name] for name in files if name in recorded or any(form.fullmatch(name) for form in forms)}


def verify(entry: Path, manifest: Manifest, names: Iterable[str]) -> None:
    if not (entry / MANIFEST).exists():
        raise ValueError("it has just been pruned")
    for name in names:
        if digest(entry / name) != manifest.files.get(name):
            raise ValueError(f"{name} fails its checksum")


def copy_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def can_write(file: Path) -> bool:
    """os.access() would ignore Windows permissions."""
    with suppress(OSError), open(file, "r+b"):
        return True
    return False


# --- Locks ---


@contextmanager
def locked(path: Path, waiting: Callable[[], None] | None) -> Iterator[bool]:
    """A lock between processes, which the system frees after a kill. Yields whether it is held.

    `waiting` is called before a long wait; with None, there is no wait.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(path, mode=0o666, fallback_to_soft=False)  # a soft lock would outlive a kill
    try:
        lock.acquire(timeout=1 if waiting else 0)
    except Timeout:
        if waiting:
            waiting()
            lock.acquire()
    except OSError as error:  # on a volume with no locks, the worst is that two processes compile
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()


def compile_lock(path: Path, request: Request) -> contextlib.AbstractContextManager[bool]:
    notice = f"Waiting for another process or thread, which is compiling and holds {path}"
    return locked(path, partial(request.log, logging.WARNING, notice))


def flock(file: IO[bytes], exclusive: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)


@contextmanager
def in_use(entry: Path) -> Iterator[None]:
    """Keeps discard() away: by a shared lock on the manifest, and on Windows by merely having it open."""
    with open(entry / MANIFEST, "rb") as manifest:
        with suppress(OSError):
            flock(manifest, exclusive=False)
        yield


# --- The sweep ---


def discard(entry: Path) -> bool:
    """Remove our files from an entry, unless a session is using it. Returns whether they went."""
    names = sorted(our_files(entry), key=lambda name: name == RECORD)  # the record names the rest, so it goes last
    try:
        with ExitStack() as stack:
            if sys.platform != "win32" and MANIFEST in names:
                flock(stack.enter_context(open(entry / MANIFEST, "r+b")), exclusive=True)
            for name in (MANIFEST, *names):  # Windows refuses the first while a session has it open
                (entry / name).unlink(missing_ok=True)
    except OSError:
        return False
    for folder in sorted({Path(), *(parent for name in names for parent in Path(name).parents)}, reverse=True):
        with suppress(OSError):  # it holds something of the user's
            (entry / folder).rmdir()
    return True


def sweep(cache_dir: Path, versions: Mapping[str, object]) -> tuple[list[Path], list[Path]]:
    """Remove dead entries. Returns the superseded ones and the live ones, each the least recently used first.

    `versions` has the current version of some models, by owner. Of any other, it is the one that was used last.
    """
    superseded: list[Path] = []
    live: list[Path] = []
    current = dict(versions)
    for entry in entries(cache_dir):
        manifest = read_manifest(entry)
        if manifest is None:
            with suppress(OSError), locked(cache_dir / f"{owner_of(entry)}.lock", None) as held:
                if held and not read_manifest(entry):  # so nobody is building it
                    discard(entry)
        elif current.setdefault(owner_of(entry), manifest.version) == manifest.version:
            live.insert(0, entry)
        else:
            superseded.insert(0, entry)
    return superseded, live


def make_room(cache_dir: Path, versions: Mapping[str, object], size: int) -> None:
    """Live entries stay, since the disk may be full of something else."""
    for entry in sweep(cache_dir, versions)[0]:
        if shutil.disk_usage(cache_dir).free < 2 * size + SPARE_BYTES:  # a program can be larger than its model
            discard(entry)


def require_room(folder: Path, size: int, name_length: int = 25) -> None:
    """Raise OSError now, rather than after a compile."""
    folder.mkdir(parents=True, exist_ok=True)
    trial = folder / f"manifest.{os.urandom(8).hex()}".ljust(name_length, "0")
    try:
        trial.touch(exist_ok=False)
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ENOENT):
            raise OSError(
                f"{folder} leaves no room for a program's name in the path limit; use a shorter one"
            ) from None
        raise
    trial.unlink()
    if shutil.disk_usage(folder).free < size + SPARE_BYTES:
        raise OSError(f"No space left in {folder}")


def prune(request: Request, versions: Mapping[str, object]) -> None:
    """Apply the bounds, once something has been stored. Those by count apply to the models in `versions`."""
    superseded, live = sweep(request.cache_dir, versions)
    for entry in [entry for entry in superseded if owner_of(entry) in versions][:-KEEP_SUPERSEDED]:
        discard(entry)
    if request.max_bytes is None:
        for entry in [entry for entry in live if owner_of(entry) in versions][:-KEEP_SETUPS]:
            request.log(logging.WARNING, f"Over {KEEP_SETUPS} setups share this cache, so {entry.name} goes")
            discard(entry)
        return
    sizes = {entry: sum(size for size, _ in our_files(entry).values()) for entry in superseded + live}
    excess = sum(sizes.values()) - request.max_bytes
    for entry, size in sizes.items():
        if excess > 0 and discard(entry):
            excess -= size
    if excess > 0:
        request.log(logging.WARNING, f"The cache is {excess} bytes over max_bytes, since what is left is in use")


# --- New shapes ---


class Hashed(NamedTuple):
    stamp: tuple[int, ...]  # of the file, when its digest was taken
    digest: str


class ShapeStore:
    """The programs that the provider loads and writes during run(), in an entry with open dimensions.

    Their names tell nothing, so a shape's programs are the files that appear while it runs under the entry's lock.
    """

    def __init__(self, entry: Path, manifest: Manifest, request: Request, size: int, writable: bool) -> None:
        self.entry, self.manifest, self.request, self.size, self.writable = entry, manifest, request, size, writable
        self.record = self.read_record()
        self.hashed: dict[str, Hashed] = {}  # by program
        self.whole_graph = False  # with nodes on the CPU, the data can decide which program a run loads
        self.warned, self.last_change = False, 0
        if not (entry / RECORD).exists():  # release 1.0 kept no record
            with self.lock():
                self.repair()
                self.save()

    def lock(self) -> contextlib.AbstractContextManager[object]:
        if not self.writable:
            return contextlib.nullcontext()
        self.entry.mkdir(parents=True, exist_ok=True)  # someone may have cleared the cache
        return compile_lock(self.entry / ENTRY_LOCK, self.request)

    def read_record(self) -> Record:
        """A damaged record vouches for no program."""
        return read_sealed(self.entry / RECORD, Record) or Record(compiling=(self.entry / RECORD).exists())

    def save(self) -> None:
        if self.writable:
            write_sealed(self.entry / RECORD, self.record)

    def added_files(self) -> list[str]:
        return [file.name for file in self.entry.glob("*.mxr") if file.name not in self.manifest.files]

    def all_programs(self) -> set[str]:
        """Those in the record, and those on disk that have the provider's kind of name."""
        return {*self.record.programs, *filter(PROGRAM_NAME.fullmatch, self.added_files())}

    def stamps(self) -> dict[str, tuple[int, ...]]:
        return {name: stamp(self.entry / name) for name in self.added_files()}

    def digest(self, name: str) -> str | None:
        now = stamp(self.entry / name)
        if not now:
            return None
        if name not in self.hashed or self.hashed[name].stamp != now:
            self.hashed[name] = Hashed(now, digest(self.entry / name))
        return self.hashed[name].digest

    def checked_programs(self, shape: str) -> list[str] | None:
        """The programs that this shape may load, if it is stored and they are all intact."""
        if shape not in self.record.shapes:
            return None
        names = self.record.shapes[shape] or sorted(self.all_programs())
        return names if all(self.digest(name) == self.record.programs.get(name, "") for name in names) else None

    def repair(self) -> None:
        """Check every program, since a new shape may load any. Take in those that release 1.0 wrote."""
        self.record = record = self.read_record()
        for name in sorted(self.all_programs()):
            found = self.digest(name)
            if found and name not in record.programs and not record.compiling:
                record.programs[name] = found
            elif found != record.programs.get(name, ""):
                self.request.log(logging.WARNING, f"{self.entry / name} is missing, damaged or half written")
                (self.entry / name).unlink(missing_ok=True)
                record.programs.pop(name, None)
                record.shapes = {shape: names for shape, names in record.shapes.items() if names and name not in names}
        record.compiling = False

    def run(self, shapes: Shapes | None, call: Callable[[], T]) -> T:
        """Make a call on input shapes other than the last ones. Raises OSError where the cache cannot serve it."""
        shape = "" if shapes is None else ", ".join(f"{name} {list(shapes[name])}" for name in sorted(shapes))
        names = self.checked_programs(shape)
        if names is None:
            self.record = self.read_record()  # another process may have stored it
            names = self.checked_programs(shape)
        if names is None:
            return self.run_new(shape, call)
        result = call()
        for name in names:
            if stamp(self.entry / name) != self.hashed[name].stamp:
                self.accept_recompile(name)
        return result

    def run_new(self, shape: str, call: Callable[[], T]) -> T:
        if self.request.only_if_cached:
            raise NotCached(f"{self.request.model} has no intact program for the inputs {shape}.")
        with self.lock():
            self.repair()
            is_new = shape not in self.record.shapes  # whoever held the lock may have stored it
            if is_new and shape:
                self.announce(shape)
            sweeps = self.writable and (self.entry / MANIFEST).exists()  # a cleared entry would sweep itself away
            if is_new and sweeps:
                make_room(self.request.cache_dir, {}, self.size)
                require_room(self.entry, self.size)
            before, self.record.compiling = self.stamps(), True
            self.save()
            try:
                result = call()
            finally:
                written = [name for name, now in self.stamps().items() if now != before.get(name)]
                self.record.programs |= {name: self.digest(name) or "" for name in written}
                self.record.compiling = False
                self.save()
            if is_new and shape and self.writable:
                self.record.shapes[shape] = written if written and self.whole_graph else None
                self.save()
        if written and sweeps:
            prune(self.request, {})
        return result

    def take_in_strays(self) -> None:
        """Where the data decides a partition's shape, any run may have compiled. Checksum that at once."""
        with suppress(OSError):
            changed, self.last_change = self.last_change, os.stat(self.entry).st_mtime_ns
            if changed == self.last_change or not self.writable:
                return
            record = self.read_record()
            strays = set(filter(PROGRAM_NAME.fullmatch, self.added_files())) - record.programs.keys()
            if strays and not record.compiling:
                self.request.log(logging.INFO, "miss: compiled for a shape that depends on the data")
                with self.lock():
                    self.repair()
                    self.save()

    def announce(self, shape: str) -> None:
        own = {name for names in self.record.shapes.values() for name in names or ()}
        unless = ", unless a stored program fits" if self.record.programs.keys() - own else ""
        self.request.log(logging.INFO, f"miss: compiling for the inputs {shape}{unless}")
        if len(self.record.programs) >= MANY_SHAPES and not self.warned:
            self.warned = True
            advice = "Each input shape costs a compile and a file: pad the inputs to a few sizes"
            self.request.log(logging.WARNING, f"{len(self.record.programs)} programs are stored already. {advice}")

    def accept_recompile(self, name: str) -> None:
        self.request.log(logging.INFO, f"miss: {REFUSED}")
        with self.lock():
            self.record = self.read_record()
            alone = self.record.programs.get(name) == self.hashed[name].digest  # or two may have written it at once
            trusted = self.digest(name) if alone else None
            self.record.programs[name] = trusted or "written twice"  # no digest equals that, so repair() removes it
            self.save()


class Guard:
    """One run at a time, since the provider holds one program; and no new shape unchecked."""

    def __init__(self, request: Request, store: ShapeStore | None, open_spare: Callable[[], Session]) -> None:
        self.request, self.store, self.open_spare = request, store, open_spare
        self.lock = threading.Lock()
        self.loaded: Shapes | None = None  # the shapes of the program in the provider's memory
        self.spare: Session | None = None  # an uncached session, for what the cache cannot serve
        self.spared: list[Shapes | None] = []
        self.retired = False

    def run(self, method: Any, shapes: Shapes | None, *arguments: Any) -> Any:
        with self.lock:
            if self.store is None:
                return method(*arguments)
            if shapes is not None and shapes == self.loaded:
                result = method(*arguments)
            else:
                result = self.run_other(self.store, method, shapes, arguments)
            if not self.store.whole_graph:
                self.store.take_in_strays()
            return result

    def run_other(self, store: ShapeStore, method: Any, shapes: Shapes | None, arguments: tuple[Any, ...]) -> Any:
        if not self.retired and shapes not in self.spared:
            self.loaded = None
            try:
                result = store.run(shapes, partial(method, *arguments))
            except Exception as error:
                self.give_up(shapes, error)
            else:
                self.loaded = shapes
                return result
        if method.__name__ == "run_with_iobinding":  # a binding belongs to one session
            raise UserError(f"The cache cannot serve these inputs. Mend {store.entry}, or use run().")
        self.spare = self.spare or self.open_spare()
        return getattr(self.spare, method.__name__)(*arguments)

    def give_up(self, shapes: Shapes | None, error: Exception) -> None:
        # After a failed save, the provider would run its new program on the previous shape.
        self.retired = "Failed to call function" in str(error)
        if not (self.retired or isinstance(error, OSError)):
            raise error
        if self.request.only_if_cached:
            raise NotCached(f"The cache cannot serve {self.request.model}: {advise(error)}") from error
        self.request.log(logging.WARNING, f"Not cached: {advise(error)}")
        self.spared.append(shapes)


def shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    if isinstance(value, ort.OrtValue):
        return tuple(value.shape()) if value.is_tensor() else ()
    return np.asarray(value, object).shape


class ShapedBinding(ort.IOBinding):  # type: ignore[misc]
    """An I/O binding that remembers its inputs' shapes, which onnxruntime's does not tell."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.shapes: Shapes = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, arr_on_cpu)
        self.shapes = self.shapes | {name: shape_of(arr_on_cpu)}

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)
        self.shapes = self.shapes | {name: shape_of(ortvalue)}

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        self.shapes = self.shapes | {name: tuple(map(int, shape))}

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.shapes = {}


class GuardedSession(Session):  # type: ignore[misc]
    """Every way of running a session, through its guard."""

    _guard: Guard

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        shapes = {name: shape_of(value) for name, value in input_feed.items()}
        return self._guard.run(super().run, shapes, output_names, input_feed, run_options)

    def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        shapes = {name: shape_of(value) for name, value in input_dict_ort_values.items()}
        return self._guard.run(super().run_with_ort_values, shapes, output_names, input_dict_ort_values, run_options)

    def io_binding(self) -> ShapedBinding:
        return ShapedBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> Any:
        return self._guard.run(super().run_with_iobinding, getattr(iobinding, "shapes", None), iobinding, run_options)

    def run_with_ortvaluevector(self, *arguments: Any) -> Any:
        return self._guard.run(super().run_with_ortvaluevector, None, *arguments)

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> None:
        def work() -> None:
            try:
                outputs, error = self.run(output_names, input_feed, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure)
            callback(outputs, user_data, error)

        threading.Thread(target=work).start()


def guarded(session: Session, guard: Guard) -> Session:
    """The modes' functions make a plain session, so it changes its class afterwards."""
    session.__class__ = type("InferenceSession", (GuardedSession, type(session)), {})
    session._guard = guard
    return session


# --- Finding or building the entry ---


def open_in(entry: Path | None, mode: str | None, setup: Setup, model: Path, dims: dict[str, int]) -> Session:
    """Start a session whose only cache is the entry, if there is one."""
    with cache_variables_hidden(setup.traits):
        return start_session(setup, model, dims, mode, provider_path(entry, setup.traits) if entry else "")


def provider_path(folder: Path, traits: Traits) -> str:
    """A name for the folder that reaches the provider intact. Only MIGraphX on Windows is particular."""
    if sys.platform != "win32" or not traits.cache_option:
        return str(folder)
    name = short_path(folder)
    if not name.isascii():  # 8.3 names can be turned off
        name = os.path.relpath(folder)
    if not name.isascii():
        raise Uncacheable(f"the provider cannot open {folder}; choose a cache folder with an ASCII path")
    return name


def require_allocator(session: Session) -> None:
    """Releases before 2610 serve only the GPU that they list first, which a reboot can change. Find out by binding."""
    for spec in session.get_inputs():
        try:
            session.io_binding().bind_cpu_input(spec.name, np.zeros(1, np.float32))
        except Exception as error:
            if "Failed to find allocator" in str(error):
                raise


class Attempt:
    """One try at opening a model from the cache. It holds only if the watched files hold still."""

    def __init__(self, request: Request, setup: Setup, watch: Watch, guess: bool = False) -> None:
        """With `guess`, look for the version of the model that was used last, and hash the model during the load."""
        self.request, self.setup, self.watch = request, setup, watch
        self.model = Path(os.path.realpath(request.model.parent), request.model.name)  # a link may be flipped later
        watch.add(self.model)
        check_model_file(self.model)
        if not setup.traits.safe:
            raise Uncacheable(f"the provider {setup.traits.name} has no cache")
        if bypass := setup.cache_bypass():
            raise Uncacheable(f"the option {bypass} turns the cache off")
        self.owner = f"mxr-{fingerprint(os.path.normcase(os.path.normpath(request.model)))[:8]}"
        last = self.last_used() if guess else None
        version = last.key.get("model", "") if last else model_part(self.model, watch)
        self.keys = cache_keys(setup, version, request.dims, watch)
        self.rejected: dict[Path, str] = {}  # entries for these keys that would not open, and why

    def last_used(self) -> Manifest | None:
        return next(filter(None, map(read_manifest, entries(self.request.cache_dir, self.owner))), None)

    def data_digests(self, names: Iterable[str]) -> dict[str, str]:
        files = {name: self.model.parent / name for name in names}
        if files and self.setup.data_folder:
            raise Uncacheable(f"{DATA_FOLDER} is set; keep the weights beside the model")
        return {name: self.watch.digest(file) for name, file in files.items() if os.path.isfile(file)}

    def read_model(self) -> Model:
        model = read_source_model(self.model, self.setup.data_folder)
        check_dims(model, self.request.dims)
        if why := self.setup.mixes_branches(model):
            raise Uncacheable(why)
        return model

    def find(self) -> Opened | None:
        """A session from the first intact entry for this model and setup."""
        found = [e for key in self.keys for e in entries(self.request.cache_dir, f"mxr-*-{fingerprint(key)[:16]}")]
        for entry in sorted(found, key=lambda entry: not can_write(entry / MANIFEST)):  # our own before another user's
            try:
                manifest = read_manifest(entry)
                if not manifest:
                    raise ValueError("its manifest is missing or fails its checksum")
                if manifest.key in self.keys and self.data_digests(manifest.data) == manifest.data:
                    return self.load(entry, manifest, built=False)
            except (UserError, Uncacheable):
                raise
            except Exception as error:
                self.watch.require_still()
                self.rejected[entry] = f"{entry.name} is damaged, half written or will not load: {error}"
        return None

    def why_missing(self) -> str:
        if self.rejected:
            return next(iter(self.rejected.values()))
        last = self.last_used()
        if last is None:
            return "no entry for this model yet"
        changed = [part for part, value in self.keys[0].items() if value != last.key.get(part)]
        return f"changed: {', '.join(changed) or 'external data'}"

    def build(self) -> Opened:
        cache_dir, model = self.request.cache_dir, self.read_model()
        manifest = Manifest(self.keys[0], self.data_digests(model.data), {}, open=False)
        make_room(cache_dir, {self.owner: manifest.version}, model.size)
        require_room(cache_dir, 0)
        with compile_lock(cache_dir / f"{self.owner}.lock", self.request):
            self.watch.require_still()
            opened = self.find()  # whoever held the lock may have built it
            if opened:
                return opened
            entry = cache_dir / f"{self.owner}-{fingerprint(manifest.key)[:16]}-{os.urandom(4).hex()}"
            try:
                require_room(entry, model.size, LONGEST_PROGRAM_NAME if self.setup.traits.cache_option else 0)
                self.request.log(logging.INFO, f"miss: {self.why_missing()}")
                manifest = self.compile(model, entry, manifest)
                opened = self.load(entry, manifest, built=True)
            except BaseException:
                discard(entry)
                raise
            for other in filter(read_manifest, self.rejected):  # only now: the fault may have been the GPU's
                discard(other)
        with suppress(OSError):
            prune(self.request, {self.owner: manifest.version})
        return opened

    def compile(self, model: Model, entry: Path, manifest: Manifest) -> Manifest:
        traits = self.setup.traits
        assert traits.safe
        placed = placement(open_in(entry, traits.safe, self.setup, self.model, self.request.dims), traits)
        programs = matching(list_files(entry), MODES[traits.safe].program)
        pads = any(map(PADDING_SETTING.search, self.setup.options | program_variables()))
        is_open = bool(traits.cache_option and (len(programs) < placed.partitions or pads))
        if not programs and not is_open:
            raise Uncacheable("the provider wrote no program")
        if is_open:  # a compile at run time reads external weights again, and by then the user's may be new ones
            copies = [self.model.name, *model.data] if model.data else []
            write_sealed(entry / RECORD, Record(copies=[f"source/{name}" for name in copies]))
            copy_files(copies, self.model.parent, entry / "source")
        self.watch.require_still()
        files = {name: digest(entry / name) for name in list_files(entry) if name != RECORD}
        manifest = replace(manifest, files=files, open=is_open)
        write_sealed(entry / MANIFEST, manifest)
        return manifest

    def load(self, entry: Path, manifest: Manifest, built: bool) -> Opened:
        """Check an entry and open it. It is safe from discard() for as long as the session lives."""
        self.check_branches(entry)
        with ExitStack() as stack:
            stack.enter_context(in_use(entry))
            before = self.fixed_files(entry, manifest)
            weights = manifest.files.keys() & {OPTIMIZED_WEIGHTS}  # damage in any other file could crash the loader
            verify(entry, manifest, {*before, *manifest.files} - weights)
            store, writable = None, can_write(entry / MANIFEST)
            if manifest.open and not writable and not self.request.only_if_cached:
                with suppress(OSError):
                    return self.load(self.copy_of(entry), manifest, built)
            if manifest.open:
                store = self.shape_store(entry, manifest)
                writable = store.writable
            with meanwhile(self.require_version, manifest), meanwhile(verify, entry, manifest, weights):
                session = self.start(entry, manifest, writable)
            self.watch.require_still()
            refused = self.fixed_files(entry, manifest) != before
            if refused:
                self.accept_recompile(entry, manifest)
            if store:
                session = self.guard(session, store)
            weakref.finalize(session, stack.pop_all().close)
        with suppress(OSError):
            os.utime(entry)  # for the sweep
        if built or refused:
            return Opened(session, hit=False)
        blind = not writable and bool(self.setup.traits.read_only)
        self.request.log(logging.INFO, describe_hit(entry, store, blind))
        return Opened(session, hit=True)

    def require_version(self, manifest: Manifest) -> None:
        if manifest.key.get("model") != model_part(self.model, self.watch):
            raise ValueError("it is for another version of the model")

    def check_branches(self, entry: Path) -> None:
        """Release 1.0 stored models whose branches share a program. A record shows that we have looked."""
        if self.setup.switched_on("cpu_control_flow") and not (entry / RECORD).exists():
            self.read_model()
            with suppress(OSError):
                write_sealed(entry / RECORD, Record())

    def start(self, entry: Path, manifest: Manifest, writable: bool) -> Session:
        setup, model, mode = self.setup, self.model, self.setup.traits.safe
        if not writable:  # where the provider cannot save, it would compile and then raise
            setup = replace(setup, options=setup.options | setup.traits.read_only)
        if manifest.open and manifest.data:
            model = entry / "source" / self.model.name
        if "model_ctx.onnx" in manifest.files:  # release 1.0 stored one for migraphx-backend too
            mode = "epcontext"
        session = open_in(entry, mode, setup, model, self.request.dims)
        if setup.provider.doubtful and setup.traits == AMDGPU_EP:
            require_allocator(session)
        return session

    def fixed_files(self, entry: Path, manifest: Manifest) -> Files:
        """Those that the manifest lists, and any other that the provider might load at once."""
        files = list_files(entry)
        others = () if manifest.open else matching(files, "*.mxr")
        return {name: facts for name, facts in files.items() if name in manifest.files or name in others}

    def accept_recompile(self, entry: Path, manifest: Manifest) -> None:
        """The provider has replaced a program in place. Its new one is of this model, so list that."""
        self.request.log(logging.INFO, f"miss: {REFUSED}")
        with suppress(OSError), compile_lock(entry / ENTRY_LOCK, self.request):
            files = {name: digest(entry / name) for name in self.fixed_files(entry, manifest)}
            alone = read_manifest(entry) == manifest  # or two processes may have written the program at once
            (entry / MANIFEST).write_text(sealed(replace(manifest, files=files)) if alone else "", "ascii")

    def copy_of(self, entry: Path) -> Path:
        """Another user's entry cannot take our new shapes, but a copy of it can, if the cache is writable."""
        owner_and_key = entry.name.rpartition("-")[0]
        files, copy = our_files(entry), entry.with_name(f"{owner_and_key}-{os.urandom(4).hex()}")
        require_room(entry.parent, sum(size for size, _ in files.values()))
        copy_files([*(files.keys() - {MANIFEST, ENTRY_LOCK}), MANIFEST], entry, copy)  # half a copy is a dead entry
        return copy

    def shape_store(self, entry: Path, manifest: Manifest) -> ShapeStore:
        size = sum((self.model.parent / name).stat().st_size for name in (self.model.name, *manifest.data))
        try:
            if shutil.disk_usage(entry).free < size + SPARE_BYTES:
                make_room(entry.parent, {self.owner: manifest.version}, size)
            require_room(entry, size, LONGEST_PROGRAM_NAME)
            store = ShapeStore(entry, manifest, self.request, size, writable=True)
        except OSError as error:
            self.request.log(logging.WARNING, f"New input shapes will not be cached: {error}")
            store = ShapeStore(entry, manifest, self.request, size, writable=False)
        if self.request.only_if_cached and not store.record.programs:
            raise NotCached(f"{self.request.model} has no program stored for any input shape yet.")
        return store

    def guard(self, session: Session, store: ShapeStore) -> Session:
        store.whole_graph = not placement(session, self.setup.traits).on_cpu
        if self.setup.traits.confuses_shapes and shapes_can_vary(session, self.setup.traits):
            raise Uncacheable("with open dimensions, this provider's cache confuses shapes. Pin them all with --dim.")
        return guarded(session, Guard(self.request, store, self.open_spare))

    def open_spare(self) -> Session:
        session = open_in(None, None, self.setup, self.model, self.request.dims)
        self.watch.require_still()
        return session


def describe_hit(entry: Path, store: ShapeStore | None, blind: bool) -> str:
    if store and not store.record.programs:
        return "miss: no input shape is stored yet, so the first run compiles"
    shapes = f", with {len(store.record.programs)} program(s) for the shapes run so far" if store else ""
    caveat = " (read-only: if an updated MIGraphX refused its program, that compile would not show)" if blind else ""
    return f"hit: {entry}{shapes}{caveat}"


def open_cached(request: Request, setup: Setup, build: bool = True) -> Opened:
    """Load or build the entry, and start again if the model changes meanwhile."""
    for _ in range(3):
        watch = Watch()
        try:
            # The CPU loads about as fast as we hash. MIGraphX must not guess: it could compile into the wrong entry.
            opened = Attempt(request, setup, watch, guess=True).find() if setup.traits == CPU else None
            if opened:
                return opened
            attempt = Attempt(request, setup, watch)
            opened = attempt.find()
            if opened or (build and not request.only_if_cached):
                return opened or attempt.build()
            raise NotCached(f"{request.model} is not cached: {attempt.why_missing()}.")
        except Exception:
            if not watch.moved():
                raise
    raise Uncacheable("the model changed while it was being opened, three times over")


def open_somehow(request: Request, setup: Setup) -> Opened:
    """From the cache, or else without it."""
    try:
        return open_cached(request, setup)
    except UserError:
        raise
    except Exception as error:  # the provider's errors have no common base
        why = advise(error)
    check_dims(read_source_model(request.model, setup.data_folder), request.dims)
    if request.only_if_cached:
        raise NotCached(f"{request.model} is not cached: {why}")
    request.log(logging.WARNING, f"Not cached: {why}")
    reopen = partial(open_in, None, None, setup, request.model, request.dims)
    try:
        session = reopen()
    except Exception as error:
        raise UserError(f"{request.model} cannot be opened, even with no cache: {advise(error)}") from error
    if setup.traits.cache_option and shapes_can_vary(session, setup.traits):
        session = guarded(session, Guard(request, None, reopen))
    return Opened(session, hit=False, why_uncached=why)


# --- The way in ---


def open_stored(request: Request, search: Search, setup_for: SetupMaker) -> tuple[Setup, Opened] | None:
    """An entry shows which library and GPU worked, so a hit needs no trial. Only the newest package counts."""
    if not search.plugins or search.plugins[0].traits.name != "amdgpu":
        return None
    stored = {manifest.key.get("provider") for manifest in map(read_manifest, entries(request.cache_dir)) if manifest}

    def list_if_stored(plugin: Provider) -> list[Provider]:
        """Register no library in vain: with two of AMD's in a process, device tensors fail."""
        with suppress(OSError):
            if not plugin.wheel and stored.isdisjoint(provider_parts(plugin)):
                return []
        return list_gpus(plugin)

    for gpu in search.candidates(search.plugins[0], list_if_stored):
        with suppress(Exception):  # whatever is wrong comes up again on the way to a compile
            setup = setup_for(gpu)
            return setup, open_cached(request, setup, build=False)
    return None


def can_start_children() -> bool:
    """In a frozen or embedded application, sys.executable would launch the application again."""
    is_python = Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False)
    return is_python and __file__.endswith(".py") and os.path.isfile(__file__)


def choose_provider(search: Search, options: Options, compiles: bool) -> Provider:
    """The command's choice, with no more child processes than it needs."""
    alone = not can_start_children()

    def lister(plugin: Provider) -> list[Provider]:
        if alone or search.wish.device == 0 or plugin.traits.name != "amdgpu":
            return list_gpus(plugin)
        with temporary_folder() as scratch:  # amdgpu-ep is likely to fail here, so keep it out of this process
            return list_in_child(Children(scratch, child_environment(), TRIAL_SECONDS), plugin)

    def prove(gpu: Provider) -> None:
        if not (gpu.doubtful and compiles):
            return
        with temporary_folder() as scratch:
            if not alone:
                return prove_in_child(Children(scratch, child_environment(), TRIAL_SECONDS), options, gpu)
            if gpu.traits == AMDGPU_EP and gpu.adapter:
                raise UserError("amdgpu-ep can abort the process on this adapter, and no child process can try it")
            try:
                trial_of(gpu, options, scratch)()
            except Exception as error:
                raise UserError(str(error)) from error

    return search.choose(lister, prove)


def path_argument(keyword: str, value: Any) -> Path:
    with suppress(TypeError):
        if isinstance(os.fspath(value), str) and "\0" not in os.fspath(value):
            return absolute(value)
    raise UserError(f"`{keyword}` must be a path, as a str or a Path, not {type(value).__name__}.")


def count_argument(keyword: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise UserError(f"`{keyword}` cannot be {value!r}. Give a whole number, 0 or more.")
    return int(value)


def word_argument(keyword: str, value: object, words: Iterable[str]) -> str:
    if str(value).strip().lower() not in words:
        raise UserError(f"`{keyword}` must be one of {', '.join(words)}, not {value!r}.")
    return str(value).strip().lower()


def mapping_argument(keyword: str, value: Any) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        mapping = dict(value or {})
        if all(isinstance(name, str) for name in mapping):
            return mapping
    raise UserError(f"`{keyword}` must be a dict with names as its keys, not {value!r}.")


def settings_argument(value: object) -> dict[str, Any]:
    settings = mapping_argument("settings", value)
    for name, setting in settings.items():
        if name not in HARMLESS_SETTINGS:
            raise UserError(f"`settings` cannot hold '{name}'. It takes only {', '.join(HARMLESS_SETTINGS)}.")
        try:
            setattr(ort.SessionOptions(), name, setting)
        except TypeError:
            raise UserError(f"`settings` cannot set {name} to {setting!r}: that is the wrong type.") from None
    return settings


def report_surprises(request: Request, setup: Setup, session: Session) -> None:
    """Warn of all that runs elsewhere, or otherwise, than the caller would think."""
    provider, placed = setup.provider, placement(session, setup.traits)
    for failure in provider.passed_over:
        request.log(logging.WARNING, f"Passed over {failure} Using {provider.library}")
    if provider.substitute:
        request.log(logging.WARNING, f"Running on device {provider.index}, {provider.device}: device 0 failed")
    for name in setup.options.keys() & HARMLESS_SETTINGS:
        request.log(logging.WARNING, f"{name} is no provider option: move it from `options` to `settings`")
    if placed.all_on_cpu:
        cure = "Some need every dimension given in `dims`"
        request.log(logging.WARNING, f"Running on the CPU: the provider took no node. {cure}. {placed}")
    elif placed.on_cpu:
        request.log(logging.WARNING, f"Running partly on the CPU: {placed}")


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
    settings: Mapping[str, object] | None = None,
    max_bytes: int | None = None,
    only_if_cached: bool = False,
) -> Session:
    """Open `model`, compiling it only if `cache_dir` has no intact program for exactly this model and setup.

    `settings` holds attributes of SessionOptions that cannot shape the program, such as threads. `max_bytes` bounds
    all our entries in the folder. `only_if_cached` raises NotCached rather than compile, here or from run(). The
    other keywords mean what the flags mean; a dimension that is not in `dims` stays open.

    If the cache cannot be used, the session is an uncached one. The logger "mxr_cache_example" reports hits and
    misses as INFO, and an uncached session or a move to the CPU as WARNING. Raises UserError for a bad model or
    argument, or an installed plugin that cannot work.
    """
    request = Request(
        path_argument("model", model),
        path_argument("cache_dir", cache_dir),
        {name: count_argument(f"dims[{name!r}]", size) for name, size in mapping_argument("dims", dims).items()},
        None if max_bytes is None else count_argument("max_bytes", max_bytes),
        bool(only_if_cached),
    )
    library = None if ep_library is None else path_argument("ep_library", ep_library)
    wish = Wish(word_argument("provider", provider, PROVIDERS), library, count_argument("device", device))
    given = {key: str(value) for key, value in mapping_argument("options", options).items()}
    level, attributes = word_argument("optimization", optimization, LEVELS), settings_argument(settings)

    def setup_for(chosen: Provider) -> Setup:
        return replace(make_setup(chosen, given, level), settings=attributes)

    try:
        search = Search(wish)
        found = open_stored(request, search, setup_for)
        if not found:
            setup = setup_for(choose_provider(search, given, compiles=not only_if_cached))
            if setup.provider.fallback_reason:
                request.log(logging.WARNING, f"Running on the CPU: {setup.provider.fallback_reason}")
            found = setup, open_somehow(request, setup)
    except UserError as error:
        error.args = (in_keywords(str(error)),)
        raise
    setup, opened = found
    report_surprises(request, setup, opened.session)
    return opened.session


# ==================================================================================================
# 7. What to run: ResNet-50, and inputs that are generated or given
# ==================================================================================================

RESNET_NAME, RESNET_BYTES = "resnet50.onnx", 102_442_452
RESNET_URL = "{hub}/onnxmodelzoo/resnet50-v2-7/resolve/main/resnet50-v2-7.onnx"
RESNET_SHA256 = "79102261eb6e5fd7af5d27f41316293e388c5cb691e5d25bfb035c4f64fefe31"
INPUT_LIMIT = 4 * 2**30  # bytes, of all inputs together
TOO_LARGE = f"The inputs exceed the limit of {INPUT_LIMIT // 2**30} GiB. Use a smaller --dim or --inputs."
ANY_SIZE = ("?", "-1", "None")  # exporters' words for it: two dimensions of such a name need not be alike
Arrays = dict[str, Array]


def download(url: str, target: Path, size: int, sha256: str, pauses: tuple[float, ...] = (1, 4)) -> None:
    """Fetch a file, with one more try after each pause. Raises OSError, and then leaves nothing behind."""
    import hashlib

    import requests

    part = target.with_name(f"{target.name}.{os.urandom(4).hex()}.part")
    for pause in (*pauses, None):
        try:
            with open(part, "xb") as file, requests.get(url, stream=True, timeout=(10, 30)) as response:
                response.raise_for_status()
                checksum = hashlib.sha256()
                for chunk in response.iter_content(2**20):
                    checksum.update(chunk)
                    file.write(chunk)
                    done = file.tell()
                    if done > size:
                        break
                    show_status(f"[{'#' * (40 * done // size):40}] {done / 1e6:.0f} of {size / 1e6:.0f} MB")
            if checksum.hexdigest() != sha256:
                raise OSError("what arrived has the wrong SHA-256")
            if not os.path.lexists(target):
                part.rename(target)
            return
        except requests.RequestException as error:
            status = 500 if error.response is None else error.response.status_code
            if pause is None or (status < 500 and status not in (408, 429)):
                raise
            time.sleep(pause)
        finally:
            show_status("")
            part.unlink(missing_ok=True)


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


def make_inputs(model: Model, dims: dict[str, int], file: Path | None) -> tuple[Arrays, dict[str, int]]:
    """The arrays to run on, and the size of each symbolic dimension that can be pinned."""
    dims = {name if name in model.dim_names else name.strip(): size for name, size in dims.items()}
    check_dims(model, dims)
    if model.beyond_numpy:
        raise UserError(model.beyond_numpy[0])
    feed = load_inputs(model, file) if file else {}
    for spec in model.inputs:
        if spec.name in feed:
            fit_shape(spec, feed[spec.name].shape, dims)
    shapes = {spec: shape_for(spec, dims) for spec in model.inputs if spec.required and spec.name not in feed}
    if sum(math.prod(shape) * (np.dtype(spec.dtype).itemsize or 16) for spec, shape in shapes.items()) > INPUT_LIMIT:
        raise UserError(TOO_LARGE)
    rng = np.random.default_rng(0)
    try:
        feed |= {spec.name: np.asarray(random_values(spec, shape, rng), spec.dtype) for spec, shape in shapes.items()}
    except ValueError as error:
        raise UserError(f"numpy cannot make inputs of these shapes: {error}. Check --dim.") from error
    return feed, sizes_to_pin(model, feed)


def sizes_to_pin(model: Model, feed: Arrays) -> dict[str, int]:
    """A name that has one size here and another there cannot be pinned."""
    sizes: dict[str, set[int]] = {name: set() for name in model.dim_names}
    for spec in model.inputs:
        for dim, size in zip(spec.dims or (), np.shape(feed.get(spec.name, 0)), strict=False):
            if isinstance(dim, str):
                sizes[dim].add(size)
    return {name: min(found) for name, found in sizes.items() if len(found) == 1}


def shape_for(spec: Input, dims: dict[str, int]) -> list[int]:
    if spec.dims is None:
        raise UserError(f"The model gives no shape for its input '{spec.name}'. Pass one with --inputs.")
    return [dim if isinstance(dim, int) else dims.get(dim or "", 1) for dim in spec.dims]


def fit_shape(spec: Input, shape: tuple[int, ...], dims: dict[str, int]) -> None:
    """Let the shape set the sizes that are still free, and refuse it if it contradicts the others."""
    if spec.dims is None:
        return
    fits = len(shape) == len(spec.dims)
    for dim, size in zip(spec.dims, shape, strict=False):
        if isinstance(dim, str) and (dim in dims or dim not in ANY_SIZE):
            fits &= dims.setdefault(dim, size) == size
        elif isinstance(dim, int):
            fits &= dim == size
    if not fits:
        taken = f"{list(spec.dims)} with {dims}" if dims else list(spec.dims)
        raise UserError(
            f"'{spec.name}' has the shape {list(shape)}, but the model takes {taken}. Change --inputs or --dim."
        )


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


def read_arrays(file: Path) -> Arrays:
    try:
        with open(file, "rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                loaded = {"arr_0": loaded}  # the name that numpy.savez() gives a nameless array
            elif sum(member.file_size for member in loaded.zip.infolist()) > INPUT_LIMIT:
                raise MemoryError
            return {name: np.asarray(loaded[name]) for name in loaded}
    except MemoryError:
        raise UserError(TOO_LARGE) from None
    except Exception as error:  # a broken header raises whatever Python's own parser does
        if "Object arrays" in str(error):
            raise UserError(f"{file} holds pickled objects. Save numbers or text.") from error
        why = "it is in another format" if "pickle" in str(error) else error
        raise UserError(
            f"{file} cannot be read as an .npz or .npy file: {why}. Write it with numpy.savez()."
        ) from error


def load_inputs(model: Model, file: Path) -> Arrays:
    """Read an .npz or .npy file, which may hold only some of the inputs."""
    arrays = read_arrays(file)
    specs = {spec.name: spec for spec in model.inputs if spec.dtype}
    required = [name for name, spec in specs.items() if spec.required]
    if list(arrays) == ["arr_0"] and "arr_0" not in specs and len(required) == 1:
        arrays = {required[0]: arrays["arr_0"]}
    if not arrays or arrays.keys() - specs.keys():
        raise UserError(f"{file} holds {list(arrays)}, but the model's inputs are {list(specs)}. Save an .npz by name.")
    missing = [name for name in required if name not in arrays]
    if missing:
        log.warning("%s lacks %s, so those are generated.", file.name, missing)
    return {name: convert(specs[name], array) for name, array in arrays.items()}


def convert(spec: Input, array: Array) -> Array:
    target = np.dtype(spec.dtype)
    fits = array.dtype.kind in {"U": "US", "c": "biufc"}.get(target.kind, "biuf")
    if fits and array.dtype.kind == "S":
        try:
            array = np.char.decode(array, "utf-8")
        except UnicodeDecodeError:
            raise UserError(f"The text of '{spec.name}' is not UTF-8. Save it as str.") from None
    array = np.asarray(array, array.dtype.newbyteorder("="))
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


class Probe(NamedTuple):
    """A way to vary the inputs, to see what the outputs respond to."""

    low: float  # each float is multiplied by a random factor between these two
    high: float
    parity: int | None = None  # a mask is on at only the even places, or the odd ones


PROBES = (
    Probe(0.95, 1.05),  # a nudge
    Probe(0, 2),  # a shake
    Probe(-2, 0, parity=0),  # other signs
    Probe(0, 0.02, parity=1),  # small values
)


def probes(feed: Arrays, specs: Iterable[Input]) -> Iterator[Arrays]:
    """Other inputs of the same shapes."""
    given = {spec: feed[spec.name] for spec in specs if spec.name in feed}
    for seed, probe in enumerate(PROBES, 1):
        rng = np.random.default_rng(seed)
        yield {spec.name: np.asarray(vary(spec, array, probe, rng), array.dtype) for spec, array in given.items()}


def is_mask(spec: Input, array: Array) -> bool:
    kind = array.dtype.kind
    if kind not in "biuf" or spec.rows or not np.isin(array, (0, 1)).all():
        return False
    return kind == "b" or "mask" in spec.name.lower() or (kind != "f" and array.ndim > 1)


def vary(spec: Input, array: Array, probe: Probe, rng: np.random.Generator) -> Any:
    if is_mask(spec, array):
        return array if probe.parity is None else np.arange(array.size).reshape(array.shape) % 2 == probe.parity
    if array.dtype.kind in "fc":
        return array * (probe.low + (probe.high - probe.low) * rng.random(array.shape, np.float32))
    if spec.rows or (array.itemsize == 1 and array.ndim):  # indices, or pixels
        return random_values(spec, list(array.shape), rng)
    if array.size > 8:  # fewer whole numbers may be sizes, which must stay
        return rng.permutation(array.ravel()).reshape(array.shape)
    return array


# ==================================================================================================
# 8. Measuring a start: each is a new process, as a restart of the user's application would be
# ==================================================================================================


@dataclass(frozen=True)
class Job:
    setup: Setup
    model: Path
    dims: dict[str, int]  # those to pin
    inputs: Path
    runs: int = 0  # steady inferences to time
    mode: str | None = None
    folder: Path = Path()  # the working directory
    from_bytes: bool = False  # as an application that reads the model itself
    probed: tuple[Input, ...] = ()  # the inputs to vary, in an audit

    @property
    def placement_file(self) -> Path:
        """Written once the session exists. After a crash, it tells how far the start got."""
        return self.inputs.with_name("placed")


class Latency(NamedTuple):
    numpy_s: float
    device_s: float | None = None
    device: str | None = None
    unbound: str | None = None  # why there are no figures for the device


@dataclass(frozen=True)
class Start:
    create_s: float
    first_run_s: float
    placed: Placement
    outputs: Arrays
    again: Arrays  # from a second run of the same program
    latency: Latency | None = None
    bound: Arrays | None = None  # from a run with I/O binding
    hit: bool | None = None  # as cached_session() saw it
    why_uncached: str | None = None
    created: Files = field(default_factory=dict)  # what its folder held once the session existed
    files: Files = field(default_factory=dict)  # and after the first runs, before any probe
    probed: tuple[Arrays | None, ...] = ()  # None where the model refused a probe


def measure(job: Job) -> Start:
    """One start. It runs inside its folder, so that the only path that the provider has to parse is "."."""
    feed, opened = load_message(job.inputs), None
    choose_device(job.setup.provider)  # registering is not timed
    os.chdir(job.folder)
    began = time.perf_counter()
    if job.mode == "safe":
        opened = open_somehow(Request(job.model, absolute("."), job.dims), job.setup)
        session = opened.session
    else:
        session = start_session(job.setup, job.model.read_bytes() if job.from_bytes else job.model, job.dims, job.mode)
    create_s = time.perf_counter() - began
    keep_until_exit(session)  # so that a crash in its destructor comes after the results
    placed, created = placement(session, job.setup.traits), list_files(job.folder)
    save_message(job.placement_file, placed)
    began = time.perf_counter()
    values = session.run(None, feed)
    first_run_s = time.perf_counter() - began
    outputs, again = name_outputs(session, values), name_outputs(session, session.run(None, feed))
    if again.keys() == outputs.keys() and all(same_bits(outputs[name], again[name]) for name in outputs):
        again = outputs  # one copy to send
    start = Start(create_s, first_run_s, placed, outputs, again, created=created, files=list_files(job.folder))
    if opened:
        start = replace(start, hit=opened.hit, why_uncached=opened.why_uncached)
    if job.probed:
        start = replace(start, probed=tuple(try_run(session, probe) for probe in probes(feed, job.probed)))
    if job.runs:
        latency, bound = time_runs(session, feed, values, job.runs)
        start = replace(start, latency=latency, bound=bound)
    return start


def try_run(session: Session, feed: Arrays) -> Arrays | None:
    with suppress(Exception):
        return name_outputs(session, session.run(None, feed))
    return None


def same_bits(a: Array, b: Array) -> bool:
    if a.dtype.kind in "OUS":  # text
        return a.dtype.kind == b.dtype.kind and np.array_equal(a, b)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return xxhash.xxh3_128_digest(a.ravel().view("u1").data) == xxhash.xxh3_128_digest(b.ravel().view("u1").data)


def name_outputs(session: Session, values: list[Any]) -> Arrays:
    """One array for each output, or for each item of a sequence or map."""

    def flatten(name: str, value: Any) -> Iterator[tuple[str, Array]]:
        if isinstance(value, list | dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from flatten(f"{name}[{key!r}]", item)
        elif value is not None:
            yield name, np.asarray(value)

    return dict(item for o, value in zip(session.get_outputs(), values, strict=True) for item in flatten(o.name, value))


def time_runs(session: Session, feed: Arrays, values: list[Any], runs: int) -> tuple[Latency, Arrays | None]:
    """Median latency with numpy arrays, then with tensors that stay on the device, and the outputs of the latter."""

    def median(run: Callable[[], object]) -> float:
        import timeit

        return float(np.median(timeit.repeat(run, number=1, repeat=runs + 1)[1:]))

    numpy_s = median(lambda: session.run(None, feed))
    if not all(isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in (*feed.values(), *values)):
        return Latency(numpy_s, unbound="it takes numeric tensors only."), None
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
        return Latency(numpy_s, device_s, place[0]), name_outputs(session, binding.copy_outputs_to_cpu())
    except Exception as error:
        return Latency(numpy_s, unbound=advise(error)), None


# ==================================================================================================
# 9. Verdicts: pure functions of what was measured
# ==================================================================================================

# By the bytes of a floating-point number. With PyTorch on an NVIDIA GPU, not MIGraphX, other kernels were up to 1.1e-6
# apart in fp32 and 1.5e-3 in fp16, and a slight retraining 1.2e-3 and 1.6e-2.
KERNEL_NOISE = {2: 5e-3, 4: 1e-4, 8: 1e-9}
DEVICE_NOISE = {2: 5e-2, 4: 1e-2, 8: 1e-2}  # a user reports a healthy Radeon 4.4e-3 from the CPU in fp32
DEFAULT_RTOL = {2: 1e-2, 4: 1e-4, 8: 1e-9}  # beside a given --atol
WORST_LAST = ("identical", "close", "inconclusive", "different")
RANDOM_OPERATOR = re.compile("Random|Bernoulli|Multinomial")
# In the provider's errors:
WRONG_INPUTS = re.compile("invalid dimensions|Invalid rank|Invalid input name|Required inputs|Unexpected input data")
OTHER_GPU = "compiled for GPU architecture"
ON_THE_CPU = "ran on the CPU: the provider took no node. Check that it supports the model's operators."
NO_ENTRY = "has no entry for this model and shape"


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    half: bool = False  # the computation is in fp16, whatever it returns
    noise: Mapping[int, float] = KERNEL_NOISE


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

    @property
    def starts(self) -> list[Start]:
        return [start for start in (self.cold, self.warm) if isinstance(start, Start)]


class Timing(NamedTuple):
    """What the report needs of a start, without its arrays."""

    create_s: float
    first_run_s: float
    latency: Latency | None
    binding: Match | None  # the outputs with I/O binding, against those with numpy arrays


@dataclass(frozen=True)
class Row:
    mode: str
    status: str
    reason: str | None = None
    loaded: bool | None = None
    evidence: str | None = None
    match: Match | None = None
    cold: Timing | None = None
    warm: Timing | None = None
    files: Files = field(default_factory=dict)
    kept: Path | None = None


class Reference(NamedTuple):
    """What every mode is judged against."""

    fresh: Start
    model: Model
    setup: Setup
    tolerance: Tolerance


def computed_in_half(values: Array) -> bool:
    """Many fractions that all fit float16 are no accident."""
    sample = values.ravel()[:: values.size // 10_000 + 1].real
    with np.errstate(over="ignore", invalid="ignore"):
        fractions = sample[np.isfinite(sample) & (sample != np.round(sample))]
        return len(np.unique(fractions)) >= 16 and bool(np.all(fractions == fractions.astype(np.float16)))


def precision(tolerance: Tolerance, *arrays: Array) -> int:
    """The bytes of the floating-point type that these were computed in."""
    return 2 if tolerance.half or all(map(computed_in_half, arrays)) else arrays[0].real.itemsize


def compare_arrays(name: str, expected: Array, actual: Array, tolerance: Tolerance) -> Match:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        what = f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        return Match("different", None, f"'{name}' is {what}")
    a, b = expected.ravel(), actual.ravel()
    if a.dtype.kind in "OUS":
        return Match("identical", 0.0) if same_bits(a, b) else Match("different", None, f"'{name}' has other text")
    finite = np.isfinite(a) & np.isfinite(b)
    if not finite.all():
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return Match("different", None, f"'{name}' has NaN or infinity in other places")
        if not finite.any():
            return Match("inconclusive", None, f"'{name}' is all NaN or infinity. Give real data with --inputs")
        a, b = a[finite], b[finite]
    if same_bits(a, b):
        return Match("identical", 0.0)
    largest = min(max(float(gap.max()) for _, gap in differences(a, b)), sys.float_info.max)
    if a.dtype.kind in "fc" and tolerance.rtol is None and tolerance.atol is None:
        close = is_within_noise(a, b, tolerance)
    else:
        close = is_within_bounds(a, b, tolerance)
    return Match("close" if close else "different", largest, f"'{name}' is off by up to {largest:.3g}")


def differences(expected: Array, actual: Array) -> Iterator[tuple[Array, Array]]:
    """The size of each expected value, and its distance from the actual one. In blocks, since both are widened."""
    blocks = expected.size // 2**20 + 1
    for a, b in zip(np.array_split(expected, blocks), np.array_split(actual, blocks), strict=True):
        wide = a.astype(np.result_type(a, np.float64))
        if a.dtype.kind in "fc":
            yield abs(wide), abs(wide - b)
        else:  # unsigned subtraction is exact for any two integers, where float64 is not
            yield abs(wide), np.maximum(a, b).astype("u8") - np.minimum(a, b).astype("u8")


def is_within_bounds(expected: Array, actual: Array, tolerance: Tolerance) -> bool:
    """The rule of --rtol and --atol. Whole numbers get only --atol."""
    rtol, atol = tolerance.rtol, tolerance.atol
    if expected.dtype.kind not in "fc":
        rtol = 0
    if rtol is None:
        rtol = DEFAULT_RTOL[expected.real.itemsize]
    if atol is None:
        atol = rtol * magnitudes(expected, actual)[0]
    return all(np.all(gap <= rtol * size + atol) for size, gap in differences(expected, actual))


def is_within_noise(expected: Array, actual: Array, tolerance: Tolerance) -> bool:
    """The default rule: what other kernels do is allowed on average, and 8 times that at worst."""
    noise = tolerance.noise[precision(tolerance, expected, actual)]
    scale = magnitudes(expected, actual)[1]
    squares, count = 0.0, 0
    for size, gap in differences(expected, actual):
        errors = gap[gap > 0] / np.maximum(size[gap > 0], scale)
        if not np.all(errors <= 8 * noise):
            return False
        squares += np.sum(errors**2)
        count += errors.size
    return bool(squares <= noise**2 * count)


def magnitudes(expected: Array, actual: Array) -> tuple[float, float]:
    """A small but ordinary value of an output, and the size that the error of its values near zero follows."""
    step = expected.size // 2**22 + 1
    sizes = abs(expected[::step].astype(np.result_type(expected, np.float64)))
    typical = float(np.quantile(sizes[sizes != 0], 0.25)) if sizes.any() else 0.0
    moved = sizes[expected[::step] != actual[::step]]
    root_mean_square = float(np.sqrt(np.mean(moved**2))) if moved.size else 0.0
    # Bounded, so that a mask's huge values, or boxes in pixels beside scores, cannot excuse the rest.
    return typical, min(max(root_mean_square, typical), max(10 * typical, 4))


def worst(matches: list[Match]) -> Match:
    gaps = [match.max_abs_diff for match in matches if match.max_abs_diff is not None]
    match = max(matches, key=lambda match: (WORST_LAST.index(match.verdict), match.max_abs_diff or 0))
    return match if match.max_abs_diff is None else match._replace(max_abs_diff=max(gaps))


def compare(expected: Arrays, actual: Arrays, tolerance: Tolerance) -> Match:
    if expected.keys() != actual.keys():
        return Match("different", None, f"only one side has the output '{min(expected.keys() ^ actual.keys())}'")
    with np.errstate(all="ignore"):  # a difference may overflow
        matches = [compare_arrays(name, array, actual[name], tolerance) for name, array in expected.items()]
    if not any(array.size for array in expected.values()):
        matches.append(Match("inconclusive", None, "every output is empty. Give real data with --inputs"))
    outputs = list(zip(expected.values(), matches, strict=False))
    integers = {match.verdict for array, match in outputs if array.dtype.kind in "iub"}
    others = {match.verdict for array, match in outputs if array.dtype.kind not in "iub"}
    if "different" in integers and "close" in others and "different" not in others:
        why = f"{worst(matches).why}, but the floats are close, and other kernels can tip a tie. Allow it with --atol"
        return Match("inconclusive", worst(matches).max_abs_diff, why)
    return worst(matches)


def judge_outputs(reference: Reference, starts: list[Start]) -> Match:
    fresh, tolerance = reference.fresh, reference.tolerance
    matches = [compare(fresh.outputs, start.outputs, tolerance) for start in starts]
    for expected, actual in zip(fresh.probed, starts[-1].probed, strict=False):
        match = compare(expected, actual, tolerance) if expected and actual else matches[0]
        if match.verdict != "inconclusive":  # a probe may well give NaN
            matches.append(match)
    match = worst(matches)
    unsteady = any(compare(s.outputs, s.again, tolerance).verdict == "different" for s in (fresh, *starts))
    random = sorted(filter(RANDOM_OPERATOR.match, reference.model.operators))
    if random and (unsteady or match.verdict == "different"):
        why = f"the model draws random numbers ({random[0]}). If an input scales them, set it to 0 with --inputs"
        return Match("inconclusive", match.max_abs_diff, why)
    if unsteady:
        return Match("inconclusive", match.max_abs_diff, "one program gives other outputs at each run. Widen --rtol")
    return match


def judge_against_cpu(reference: Reference, cpu: Start) -> Match:
    tolerance = Tolerance(half=reference.tolerance.half, noise=DEVICE_NOISE)
    if all(computed_in_half(array) for array in reference.fresh.outputs.values() if array.dtype.kind == "f"):
        tolerance = tolerance._replace(half=True)
    return judge_outputs(reference._replace(fresh=cpu, tolerance=tolerance), [reference.fresh])


def timing_of(start: Start | Failure | None, tolerance: Tolerance) -> Timing | None:
    if not isinstance(start, Start):
        return None
    binding = compare(start.outputs, start.bound, tolerance) if start.bound else None
    return Timing(start.create_s, start.first_run_s, start.latency, binding)


def binding_is_wrong(start: Start, tolerance: Tolerance) -> bool:
    return bool(start.bound and compare(start.outputs, start.bound, tolerance).verdict == "different")


def judge_load(mode: Mode, trial: Trial, on_cpu: bool) -> tuple[bool | None, str]:
    """Did the warm start load the program? Returns the evidence, or what happened instead and what to do."""
    cold, warm, programs = trial.cold, trial.warm, matching(trial.before, mode.program)
    if isinstance(cold, Failure):
        return None, f"the cold start failed: {advise(cold.text)}"
    if any(start.placed.all_on_cpu for start in trial.starts):
        return False, ON_THE_CPU
    if cold and cold.why_uncached:
        return False, f"nothing written. Not cached: {cold.why_uncached}"
    if not programs:
        return False, "nothing written. Check for an option that turns caching or MIGraphX off."
    if not isinstance(warm, Start):
        assert warm
        return None if warm.died else False, f"would not load: {advise(warm.text)}"
    written = [name for name in trial.before | trial.after if trial.before.get(name) != trial.after.get(name)]
    rewritten = matching(written, mode.program) + matching(written, "*.mxr")  # options may dump other files
    if rewritten:
        return False, f"recompiled: the warm start wrote {rewritten[0]}. Check for force_recompile."
    if warm.hit is False:
        return False, f"recompiled: cached_session() missed. {warm.why_uncached or ''}"
    if mode.context and set(warm.placed.on_provider) != {"EPContext"}:
        return False, "recompiled: the provider was given ordinary nodes, not only EPContext ones. Use another mode."
    if not on_cpu and not all(start.placed.on_provider for start in trial.starts):
        return None, "onnxruntime lists no node on the provider, so nothing shows a load. Update onnxruntime."
    wrote = "the cold start wrote" if cold else "the cache holds"
    used = "ran only EPContext nodes there, and left" if mode.context else "had the same settings, and left"
    took = f"the provider took {len((cold or warm).placed.on_provider)} node(s)"
    return True, f"{took}; {wrote} {', '.join(programs)}; the warm start {used} every program's size and mtime alone"


def judge(name: str, mode: Mode, trial: Trial, reference: Reference) -> Row:
    starts, tolerance = trial.starts, reference.tolerance
    finished = isinstance(trial.warm or trial.cold, Start)
    match = judge_outputs(reference, starts) if finished else None
    exported = matching(trial.before, mode.program) if mode.export and finished else []
    loaded: bool | None
    if exported:
        loaded, evidence = False, f"an export, which nothing loads back: wrote {', '.join(exported)}"
    else:
        loaded, evidence = judge_load(mode, trial, reference.setup.traits == CPU)
    cold, warm = timing_of(trial.cold, tolerance), timing_of(trial.warm, tolerance)
    row = Row(name, "failed", None, loaded, evidence, match, cold, warm, trial.before)
    if not (match and (loaded or exported)):
        return replace(row, reason=evidence, evidence=None)
    status, reason = judge_answers(match, starts, reference)
    return replace(row, status=status, reason=reason)


def judge_answers(match: Match, starts: list[Start], reference: Reference) -> tuple[str, str | None]:
    """The status of a mode whose program was loaded, and the reason if that is not ok."""
    tolerance = reference.tolerance
    if match.verdict == "inconclusive":
        return "inconclusive", f"a comparison proves nothing: {match.why}."
    if match.verdict == "different":
        return "failed", f"outputs differ: {match.why}. Do not use this cache."
    repeats = all(compare(start.outputs, start.again, Tolerance()).verdict == "identical" for start in starts)
    if repeats and compare(starts[0].outputs, starts[-1].outputs, Tolerance()).verdict != "identical":
        return "failed", "the warm start does not reproduce its cold start bit for bit. Use another mode."
    if binding_is_wrong(starts[-1], tolerance) and not binding_is_wrong(reference.fresh, tolerance):
        return "failed", "outputs differ with I/O binding, though a fresh compile's do not. Use numpy arrays."
    if reference.setup.mixes_branches(reference.model):
        return "inconclusive", "these inputs match, but another branch may not: see the note."
    return "ok", None


def is_telling(runs: list[Array], tolerance: Tolerance) -> bool:
    """Would other weights show in this output? Only if a nudge and a shake of the inputs both move it by degrees.

    A constant does not move, and a class number or a saturated softmax moves only in jumps.
    """
    size = min(run.size for run in runs)
    if len(runs) < 3 or not size or runs[0].dtype.kind in "OUS":
        return False
    with np.errstate(all="ignore"):
        values = np.array([run.ravel()[:size][:: size // 2**20 + 1].real for run in runs], np.float64)
        values = values[:, np.isfinite(values).all(axis=0)]
        noise = KERNEL_NOISE[precision(tolerance, *runs)] if runs[0].dtype.kind in "fc" else 0
        ordinary = abs(values[values > -9000])  # masks use -10000 or less
        steps = np.diff(np.sort(values, axis=0), axis=0)  # between the runs, for each value
        moved = values[:, (steps > noise * ordinary.max(initial=0)).all(axis=0)]
    return bool((moved != np.round(moved)).any()) or len(np.unique(moved)) >= 64


def is_stuck(runs: list[Array]) -> bool:
    """Empty, one class number, or all 0 and 1, whatever the inputs: a change behind it stays hidden."""
    first = runs[0]
    if first.dtype.kind == "f":
        return all(run.shape == first.shape and np.allclose(run, first > 0.5, 0, 1e-6) for run in runs)
    return all(run.shape == first.shape and len(np.union1d(run, first)) <= 1 for run in runs)


def could_show_staleness(fresh: Start, warm: Start, tolerance: Tolerance) -> bool:
    both = [probe if other else None for probe, other in zip(fresh.probed, warm.probed, strict=True)]
    telling = stuck = False
    for name, output in fresh.outputs.items():
        if is_telling([output, *(probe[name] for probe in both[:2] if probe and name in probe)], tolerance):
            telling = True
        elif is_stuck([output, *(probe[name] for probe in both if probe and name in probe)]):
            stuck = True
    return telling and not stuck


def judge_existing(mode: Mode, trial: Trial, reference: Reference) -> Row:
    """The verdict of judge(), in the words that suit a cache which the user already has."""
    row, warm = judge("existing", mode, trial, reference), trial.warm
    undecided = replace(row, status="inconclusive")
    if isinstance(warm, Failure):
        if WRONG_INPUTS.search(warm.text):
            return replace(undecided, reason=f"{NO_ENTRY}: it takes other inputs. Check --dim, or compile it again.")
        if warm.exhausted or OTHER_GPU in warm.text:
            return replace(undecided, reason=f"could not be checked here: {advise(warm.text)}", loaded=None)
        return replace(row, reason=f"is damaged, or not for this device: {advise(warm.text)} Delete it and recompile.")
    assert warm
    rewritten = [name for name in trial.before if trial.before[name] != trial.after.get(name)]
    if rewritten:
        return replace(row, reason=f"is damaged: the provider would not load {', '.join(rewritten)}. Delete that.")
    if row.match and row.match.verdict == "different":
        names = ", ".join(matching(trial.before, mode.program))
        why = f"loads but is stale, or its bytes have changed: {row.match.why}. Delete {names}; use cached_session()."
        doubt = "If it was made with options, such as fp16, first try with the same --option."
        return replace(row, reason=f"{why} {doubt}")
    if matching(trial.after.keys() - trial.before, "*.mxr"):
        return replace(row, reason=f"{NO_ENTRY} for one of its partitions. Run your application once to fill it.")
    if row.status == "ok" and not could_show_staleness(reference.fresh, warm, reference.tolerance):
        names = ", ".join(reference.model.dim_names)
        larger = f", or larger sizes with --dim ({names})" if names else ""
        why = f"loads, but such plain outputs would match a stale program too. Give real data with --inputs{larger}."
        return replace(undecided, reason=why, match=Match("inconclusive", 0.0))
    return row


def modes_of(traits: Traits) -> list[str]:
    return [*traits.recipes, "safe"] if traits.safe else [*traits.recipes]


def mode_of(name: str, traits: Traits) -> Mode:
    return MODES[traits.safe if name == "safe" and traits.safe else name]


def ruled_out(name: str, job: Job, model: Model, fresh: Start | None) -> str | None:
    """Why a mode cannot work here, if it cannot. More is known once the fresh compile has run."""
    traits, inputs = job.setup.traits, [spec for spec in model.inputs if spec.required]
    if name not in modes_of(traits):
        lack = f"the provider '{traits.name}' lacks this mode. It has: {', '.join(modes_of(traits))}."
        if job.setup.provider.fallback_reason:
            install = "pass --install-ep" if sys.platform == "win32" else "install AMD's plugin wheel"
            return f"{lack} With an AMD GPU, {install}, or name the plugin with --ep-library."
        return lack
    mode = mode_of(name, traits)
    if not mode.context:
        return None
    instead = "Use cache_dir." if traits.cache_option else "Export the model with named or fixed dimensions."
    for spec in inputs:
        if spec.dims is None or any(not isinstance(dim, int) and dim not in job.dims for dim in spec.dims):
            return f"EPContext needs fixed shapes, and '{spec.name}' has a dimension with no name to pin. {instead}"
        if traits.cache_option and spec.dims == ():
            return f"AMD's EPContext cannot take the scalar input '{spec.name}'. {instead}"
    if mode.embedded and model.size >= PROTOBUF_LIMIT:
        return "the model is over 2 GB, which is the most that one ONNX file holds. Use epcontext."
    if traits.cache_option and fresh and fresh.placed.partitions > 1:
        return f"the model is in {fresh.placed.partitions} partitions, and AMD's EPContext loads only one. {instead}"
    return None


def shapes_depend_on_data(cold: Start | Failure) -> bool:
    """Of an EPContext start on AMD's plugin. Newer releases refuse; older ones name a program that they never wrote."""
    if isinstance(cold, Failure):
        return "dynamic input shapes" in cold.text or "read MXR file for embedding" in cold.text
    return bool(cold.placed.on_provider and cold.placed.on_cpu and not matching(cold.created, "*.mxr"))


# ==================================================================================================
# 10. Running the modes and the audit
# ==================================================================================================

LEDGER = "written-by-mxr-cache-example.json"


class Audit(NamedTuple):
    path: Path  # --check-cache
    mode: str  # the mode that makes that kind of cache


@dataclass(frozen=True)
class Plan:
    job: Job
    model: Model
    modes: list[str]
    audit: Audit | None
    tolerance: Tolerance
    children: Children
    work: Path  # where the starts write
    out_dir: Path | None


@dataclass
class Findings:
    """All that is known so far, so that a run which fails can still report it."""

    notes: list[str]
    step: str = "reading the flags"
    setup: Setup | None = None
    model: Path | None = None
    generated: bool = False
    shapes: dict[str, list[int]] = field(default_factory=dict)
    placed: Placement | None = None
    fresh: Timing | None = None
    vs_cpu: Match | None = None
    rows: list[Row] = field(default_factory=list)
    error: str | None = None


def run_start(plan: Plan, what: str, job: Job, pinned: bool) -> Start | Failure:
    say(f"{what}...")
    job.folder.mkdir(exist_ok=True)
    job.placement_file.unlink(missing_ok=True)
    result = plan.children.call(partial(measure, job if pinned else replace(job, dims={})), what)
    if isinstance(result, Start):
        if result.latency and result.latency.unbound:
            log.warning("I/O binding was not timed: %s", result.latency.unbound)
        return result
    placed = last_placement(job)
    text = f"{'in run()' if placed else 'while creating the session'}, {result.text}"
    crashed_on_amd = result.died and not result.exhausted and job.setup.traits.name == "amdgpu"
    if crashed_on_amd and placed and placed.on_cpu:
        operators = ", ".join(sorted(set(placed.on_cpu)))
        text += f". AMD's plugin can crash where the GPU feeds a node on the CPU: replace {operators}"
    if shutil.disk_usage(job.folder).free < 2**20:  # MIGraphX does not say so
        return replace(result, text=f"{text} (No space left)", exhausted=True)
    return replace(result, text=text)


def last_placement(job: Job) -> Placement | None:
    """Of the last start, if it got as far as having a session."""
    return cast(Placement, load_message(job.placement_file)) if job.placement_file.exists() else None


def run_mode(name: str, plan: Plan, reference: Reference) -> Row:
    traits, folder = plan.job.setup.traits, plan.work / name
    mode, job = mode_of(name, traits), replace(plan.job, mode=name, folder=folder)
    cold = run_start(plan, f"{name}: cold start, compiling", job if mode.export else replace(job, runs=0), mode.pinned)
    if mode.context and traits.cache_option and shapes_depend_on_data(cold):
        return Row(name, "skipped", "a partition has an input whose shape depends on the data. Use cache_dir.")
    if mode.embedded:  # a copy is left beside the model; without it, a load proves the embedding
        for leftover in folder.glob("*.mxr"):
            leftover.unlink()
    backdate(folder)
    before, warm = list_files(folder), None
    if isinstance(cold, Start) and matching(before, mode.program) and not mode.export:
        warm = run_start(plan, f"{name}: warm start", job, mode.pinned)
    row = judge(name, mode, Trial(cold, warm, before, list_files(folder)), reference)
    try:
        if plan.out_dir and before:
            row = replace(row, kept=keep(folder, plan.out_dir, [plan.model.path, plan.audit and plan.audit.path]))
    except OSError as error:
        log.warning("The files of %s could not be kept: %s", name, error)
    shutil.rmtree(folder, ignore_errors=True)
    return row


def is_untouched(folder: Path) -> bool:
    """Whether an earlier run wrote this folder, and it is exactly as that left it."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        ledger = {name: tuple(facts) for name, facts in json.loads((folder / LEDGER).read_bytes()).items()}
        files = {name: facts for name, facts in list_files(folder).items() if name != LEDGER}
        return ledger == files and not folder.is_symlink()
    return False


def keep(folder: Path, out_dir: Path, needed: list[Path | None]) -> Path:
    """Move a mode's folder into --out-dir. It replaces an earlier run's, if that is untouched and not needed."""
    (folder / LEDGER).write_text(json.dumps(list_files(folder)), "ascii")
    target, number = out_dir / folder.name, 1
    while True:
        with suppress(OSError):
            if is_untouched(target) and not any(p and p.resolve().is_relative_to(target.resolve()) for p in needed):
                target.rename(folder.with_name(os.urandom(8).hex()))  # into this run's folder, which is removed
        try:
            if not os.path.lexists(target):
                return folder.rename(target)
        except OSError:
            if not os.path.lexists(target):  # otherwise another run took the name first
                raise
        number += 1
        target = out_dir / f"{folder.name}-{number}"


def locate_cache(path: Path, model: Path) -> Path:
    """The folder of .mxr files or the compiled model that `path` is, or that lies alone below it."""
    if not path.is_dir():
        return path
    os.scandir(path).close()  # an unreadable folder must not pass for an empty one
    if any(path.glob("*.mxr")) and not ENTRY_NAME.fullmatch(path.name):
        return path
    below = [file for depth in ("", "*/", "*/*/") for file in path.glob(f"{depth}*")]
    models = {file for file in below if file.name == "optimized.onnx" or file.name.endswith("ctx.onnx")}
    folders = {file.parent for file in below if file.suffix == ".mxr"} - {file.parent for file in models}
    ours = {file.parent for file in below if ENTRY_NAME.fullmatch(file.parent.name)}
    found = sorted(place for place in models | folders if ours.isdisjoint((place, place.parent)))
    if len(found) > 1:
        raise UserError(f"{path} holds several caches. Pass --check-cache one of: {', '.join(map(str, found))}.")
    if found:
        log.warning("The cache in %s is %s.", path, found[0])
        return found[0]
    if ours:
        raise UserError(
            f"{path} belongs to cached_session(), which checks its entries at each start. To test that, pass --mode "
            "safe in place of --check-cache."
        )
    others = [file.name for file in path.glob("*.onnx") if file.name != model.name]
    if others:
        raise UserError(
            f"{path} holds no .mxr. If one of {', '.join(others)} is the cache, pass --check-cache that file."
        )
    return path


def read_cache(path: Path, model: Path) -> tuple[str | None, str]:
    """The mode that makes a cache like this one, or None for a file too damaged to tell; and who compiled it."""
    import filecmp

    if path.is_dir():
        return "cache_dir", ""
    if not path.exists():
        raise UserError(f"The cache {path} does not exist. Check --check-cache.")
    if not path.is_file() or path.suffix.lower() in (".mxr", ".bin", ".data"):
        raise UserError(f"--check-cache needs a folder of .mxr files or a compiled ONNX file, and {path} is neither.")
    path.open("rb").close()  # what we may not read is not damaged
    if model.is_file() and filecmp.cmp(path, model, shallow=False):
        raise UserError(f"{path} is the model itself. Give --check-cache the compiled file, and --model the original.")
    try:
        compiled = read_model(path)
    except UserError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        return "optimized_model" if path.suffix.lower() == ".ort" else None, ""
    for program in filter(os.path.isfile, (path.parent / name for name in compiled.programs)):
        program.open("rb").close()
    return "epcontext" if "EPContext" in compiled.operators else "optimized_model", compiled.compiled_by


def audit_file(audit: Audit, plan: Plan, reference: Reference) -> Row:
    """Open a context model or an optimized model where it is. Opening one never writes to it."""
    mode, before = MODES[audit.mode]._replace(program="*"), audit.path.stat()
    setup = plan.job.setup if mode.context else replace(plan.job.setup, optimization="disable")
    job = replace(plan.job, setup=setup, model=audit.path, folder=plan.work / "existing", probed=plan.model.inputs)
    warm = run_start(plan, "existing: loading", job, mode.pinned)
    files = [{audit.path.name: (stat.st_size, stat.st_mtime_ns)} for stat in (before, audit.path.stat())]
    return judge_existing(mode, Trial(None, warm, *files), reference)


def audit_folder(folder: Path, plan: Plan, reference: Reference, fresh_pinned: bool) -> Row:
    """Only a compile tells which files are this model's, and each way of opening it gives other names."""
    if reference.fresh.placed.all_on_cpu:
        return Row("existing", "inconclusive", ON_THE_CPU, loaded=False)
    unclaimed = {path.name for path in folder.glob("*.mxr")}
    rows: list[Row] = []
    pinnings = [fresh_pinned, not fresh_pinned] if plan.job.dims else [fresh_pinned]
    ways = [(from_bytes, pinned) for from_bytes in (False, True) for pinned in pinnings]
    for from_bytes, pinned in ways:
        if not unclaimed or (from_bytes and (rows or plan.model.data)):  # each way costs a compile
            break
        job = replace(plan.job, mode="cache_dir", from_bytes=from_bytes)
        compiled: Start | Failure = reference.fresh
        if (from_bytes, pinned) != ways[0]:
            what = f"existing: compiling with {'pinned' if pinned else 'open'} dimensions"
            what += ", from bytes" if from_bytes else ""
            with temporary_folder(plan.work) as names:
                compiled = run_start(plan, what, replace(job, folder=names, runs=0), pinned)
        if isinstance(compiled, Failure):
            rows.append(Row("existing", "inconclusive", f"could not be checked: {advise(compiled.text)}"))
        elif unclaimed & compiled.files.keys():
            programs = [folder / name for name in unclaimed & compiled.files.keys()]
            rows.append(audit_copies(programs, plan, reference, job, pinned))
            unclaimed -= compiled.files.keys()
    if unclaimed:
        log.warning(
            "%d other file(s) were not checked: they are for another --dim, model or way of opening it.", len(unclaimed)
        )
    for context in folder.glob("*ctx.onnx"):
        log.warning("%s was not checked, and may be stale: pass it to --check-cache.", context)
    cure = "Give the file name, --dim and --optimization that your application uses, or run it once to fill the cache"
    missing = Row("existing", "inconclusive", f"{NO_ENTRY}. {cure}.", loaded=False)
    return max(rows, key=lambda row: ("ok", "inconclusive", "failed").index(row.status), default=missing)


def audit_copies(programs: list[Path], plan: Plan, reference: Reference, job: Job, pinned: bool) -> Row:
    """Copies, since the provider rewrites a file that it cannot load."""
    with temporary_folder(plan.work) as copies:
        copy_files([program.name for program in programs], programs[0].parent, copies)
        backdate(copies)
        before = list_files(copies)
        warm = run_start(plan, "existing: loading", replace(job, folder=copies, probed=plan.model.inputs), pinned)
        after = warm.files if isinstance(warm, Start) else list_files(copies)
        return judge_existing(MODES["cache_dir"], Trial(None, warm, before, after), reference)


def compile_fresh(plan: Plan, found: Findings, pinned: bool) -> Reference:
    job, audit = replace(plan.job, folder=plan.work / "fresh"), plan.audit
    if audit:
        job = replace(job, probed=plan.model.inputs)
    if audit and audit.mode == "cache_dir":  # into an empty folder, to learn the files' names
        job = replace(job, mode="cache_dir")
    what = "fresh compile, which can take minutes" if job.setup.traits.cache_option else "fresh compile"
    fresh = run_start(plan, what, job, pinned)
    found.placed = last_placement(job)
    if isinstance(fresh, Failure):
        found.step += ", in run()" if found.placed else ", creating the session"
        message = f"The fresh compile failed, so nothing can be checked: {advise(fresh.text)}"
        if plan.job.dims and not fresh.died and (found.placed or "ShapeInferenceError" in fresh.text):
            sizes = " ".join(f"--dim {name}={size}" for name, size in plan.job.dims.items())
            shapes = describe_shapes(found.shapes)
            message += f" The inputs were {shapes}, as with {sizes}: set sizes that suit the model."
        raise UserError(message)
    found.fresh = timing_of(fresh, plan.tolerance)
    if binding_is_wrong(fresh, plan.tolerance):
        cure = f" Package 1.8.60 has this fault. {UPDATE_PACKAGE}." if job.setup.traits.name == "amdgpu" else ""
        log.warning("I/O binding gives wrong outputs, cached or not: use numpy arrays.%s", cure)
    return Reference(fresh, plan.model, job.setup, plan.tolerance)


def describe_shapes(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items())


def compare_with_cpu(plan: Plan, reference: Reference) -> Match | None:
    """A fresh compile can itself be wrong, and then every mode agrees with it."""
    shared = {key: value for key, value in plan.job.setup.options.items() if key == DATA_FOLDER}
    job = replace(plan.job, setup=Setup(Provider(CPU), shared), folder=plan.work / "cpu", runs=0)
    cpu = run_start(plan, "comparing with the CPU", job, pinned=False)
    if isinstance(cpu, Failure):
        log.warning("The CPU cannot run this model, so nothing checks the fresh compile itself: %s", cpu.text)
        return None
    match = judge_against_cpu(reference, cpu)
    if match.verdict == "different":
        log.warning("The fresh compile disagrees with the CPU: %s. Do not trust this GPU's answers yet.", match.why)
    return match


def run_plan(plan: Plan, found: Findings) -> None:
    """One fresh compile, then the audit and each mode."""
    traits, audit = plan.job.setup.traits, plan.audit
    reasons = {name: ruled_out(name, plan.job, plan.model, None) for name in plan.modes}
    possible = [name for name in plan.modes if not reasons[name]] + ([audit.mode] if audit else [])
    if not possible:
        found.rows = [Row(name, "skipped", reason) for name, reason in reasons.items()]
        return
    found.step, pinned = "the fresh compile", any(mode_of(name, traits).pinned for name in possible)
    reference = compile_fresh(plan, found, pinned)
    if traits != CPU:
        found.step = "the comparison with the CPU"
        found.vs_cpu = compare_with_cpu(plan, reference)
    found.step = "the audit"
    if audit and audit.mode == "cache_dir":
        found.rows.append(audit_folder(audit.path, plan, reference, pinned))
    elif audit:
        found.rows.append(audit_file(audit, plan, reference))
    for name in plan.modes:
        found.step, reason = f"the mode {name}", ruled_out(name, plan.job, plan.model, reference.fresh)
        try:
            found.rows.append(Row(name, "skipped", reason) if reason else run_mode(name, plan, reference))
        except OSError as error:
            found.rows.append(Row(name, "failed", advise(error)))


# ==================================================================================================
# 11. The report: the findings as JSON, or as text. Printing decides nothing
# ==================================================================================================


def timing_json(timing: Timing | None) -> dict[str, Any] | None:
    if timing is None:
        return None
    times: dict[str, Any] = {"create_s": timing.create_s, "first_run_s": timing.first_run_s}
    if timing.latency:
        times["benchmark"] = {
            "numpy_s": timing.latency.numpy_s,
            "device_s": timing.latency.device_s,
            "device": timing.latency.device,
            "outputs": timing.binding and timing.binding.verdict,
        }
    return times


def row_json(row: Row) -> dict[str, Any]:
    return {
        "mode": row.mode,
        "status": row.status,
        "reason": row.reason,
        "loaded_from_disk": row.loaded,
        "evidence": row.evidence,
        "outputs": row.match and row.match.verdict,
        "max_abs_diff": row.match and row.match.max_abs_diff,
        "cold": timing_json(row.cold),
        "warm": timing_json(row.warm),
        "files": [{"name": name, "bytes": size} for name, (size, _) in row.files.items()],
        "folder": row.kept and str(row.kept),
    }


def as_json(found: Findings) -> str:
    versions = {"script": __version__, "python": platform.python_version(), "platform": platform.platform()}
    report: dict[str, Any] = {"schema": 1, "versions": versions | {"onnxruntime": ort.__version__}}
    setup, placed, notes = found.setup, found.placed, found.notes
    if found.error:
        report |= {"error": found.error, "step": found.step}
    if setup:
        notes = [f"Passed over {what}" for what in passed_over(setup.provider)] + notes
        report["provider"] = {
            "name": setup.traits.name,
            "library": setup.provider.library and str(setup.provider.library),
            "onnxruntime": ort.__version__,
            "fallback_reason": setup.provider.fallback_reason,
            "device": setup.provider.device,
            "options": setup.options,
            "variables": program_variables(),
            "optimization": setup.optimization,
        }
    if found.model:
        report["model"] = {
            "path": found.model.name if found.generated else str(found.model),
            "generated": found.generated,
            "inputs": found.shapes,
            "nodes_on_provider": placed and len(placed.on_provider),
            "nodes_left_on_cpu": placed and len(placed.on_cpu),
            "operators_left_on_cpu": placed and sorted(set(placed.on_cpu)),
        }
    report["fresh"] = timing_json(found.fresh)
    if found.fresh:
        vs_cpu = found.vs_cpu
        report["fresh"]["vs_cpu"] = vs_cpu and {"outputs": vs_cpu.verdict, "max_abs_diff": vs_cpu.max_abs_diff}
    report |= {"modes": list(map(row_json, found.rows)), "notes": notes}
    return json.dumps(report, indent=2, allow_nan=False)


def passed_over(provider: Provider) -> list[str]:
    return [*provider.passed_over, *(f"adapter {number}: a mirror of another GPU." for number in provider.mirrors)]


def describe_match(match: Match) -> str:
    return match.verdict if match.max_abs_diff is None else f"{match.verdict} ({match.max_abs_diff:.2g})"


def header_lines(found: Findings) -> list[str]:
    fields: list[tuple[str, object]] = []
    if found.setup:
        provider = found.setup.provider
        settings = {"optimization": found.setup.optimization} | found.setup.options | program_variables()
        why = f" ({provider.fallback_reason})" if provider.fallback_reason else ""
        fields += [("Provider", provider.traits.name + why), ("Library", provider.library), ("Device", provider.device)]
        fields += [("Passed over", what) for what in passed_over(provider)]
        fields += [("Settings", ", ".join(f"{key}={value}" for key, value in settings.items()))]
    versions = f"onnxruntime {ort.__version__}, Python {platform.python_version()}, this script {__version__}"
    fields += [
        ("Versions", f"{versions}, {platform.system()} {platform.release()}"),
        ("Model", "ResNet-50, generated with seeded weights" if found.generated else found.model),
        ("Inputs", describe_shapes(found.shapes)),
        ("Graph", found.placed and (found.placed.on_provider or found.placed.on_cpu) and found.placed),
        ("Fresh vs CPU", found.vs_cpu and describe_match(found.vs_cpu)),
        ("Stopped at", found.error and found.step),
    ]
    return [f"{label:<14}{value}" for label, value in fields if value]


def describe_size(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


def table_lines(found: Findings) -> list[str]:
    def total(timing: Timing | None) -> float:
        return timing.create_s + timing.first_run_s if timing else 0

    def line(*cells: object) -> str:
        return "{:<19}{:<13}{:>8}{:>8}{:>9}  {:<10}{:<22}{:>9}".format(*(cell or "-" for cell in cells)).rstrip()

    lines = [
        line(" ", " ", " ", " ", "speed-up", "loaded", "outputs vs fresh", " "),
        line("mode", "status", "cold s", "warm s", "vs fresh", "from disk", "(largest difference)", "size"),
        "-" * 100,
        line("fresh compile", None, found.fresh and f"{total(found.fresh):.2f}", None, None, None, None, None),
    ]
    for row in found.rows:
        cold, warm = (timing and f"{total(timing):.2f}" for timing in (row.cold, row.warm))
        speed = row.loaded and f"{total(found.fresh) / total(row.warm):.1f}x"
        loaded = row.status != "skipped" and {True: "yes", False: "no", None: "unknown"}[row.loaded]
        outputs, size = row.match and describe_match(row.match), sum(size for size, _ in row.files.values())
        lines.append(line(row.mode, row.status, cold, warm, speed, loaded, outputs, size and describe_size(size)))
    return lines


def latency_lines(found: Findings) -> list[str]:
    lines = []
    for name, timing in [("fresh compile", found.fresh), *((row.mode, row.warm or row.cold) for row in found.rows)]:
        if timing and timing.latency:
            line = f"{name:<19}median {timing.latency.numpy_s * 1e3:.3f} ms with numpy"
            if timing.latency.device_s and timing.binding:
                line += f", {timing.latency.device_s * 1e3:.3f} ms bound on the {timing.latency.device}"
                line += f" (outputs {timing.binding.verdict})"
            lines.append(line)
    return lines


def remark_lines(found: Findings) -> list[str]:
    """What happened and what to do. Modes that share a remark share its line."""
    remarks: dict[str, list[str]] = {}
    for row in found.rows:
        remark = row.reason or (None if row.loaded else row.evidence)
        if (row.mode, row.status) == ("existing", "ok") and row.match:
            remark = "loads and matches a fresh compile, so keep it for this shape."
            if row.match.verdict == "close":
                remark += " Only within the tolerance, so a slight retraining would pass too."
        if remark:
            remarks.setdefault(remark, []).append(row.mode)
    lines = [f"{', '.join(modes)}: {remark}" for remark, modes in remarks.items()]
    lines += [f"{row.mode}: kept in {row.kept}" for row in found.rows if row.kept]
    return lines + [f"Note: {note}" for note in found.notes]


def as_text(found: Findings) -> str:
    blocks = (header_lines(found), table_lines(found), latency_lines(found), remark_lines(found))
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


# ==================================================================================================
# 12. The command line: flags -> provider, model and inputs -> plan -> findings -> report
# ==================================================================================================


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message}. See --help.")
        raise UserError(message)


class Notes(logging.Handler):
    """Shows each warning once, and keeps it for the report."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.lines:
            self.lines.append(record.getMessage())
            say(record.getMessage())


def number(kind: Callable[[str], float], least: float, text: str) -> float:
    with suppress(ValueError):
        if least <= kind(text) < math.inf:
            return kind(text)
    wanted = "a whole number" if kind is int else "a number"
    raise argparse.ArgumentTypeError(f"'{text}' must be {wanted}, {least:g} or more")


def word(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def option_flag(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"'{text}' must have the form KEY=VALUE")
    return key, str(absolute(value)) if key == DATA_FOLDER and value else value  # each start has its own folder


def dim_flag(text: str) -> tuple[str, float]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"'{text}' must have the form NAME=VALUE")
    return name, number(int, 0, size)


def parse_flags(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        description="Run an ONNX model in each caching mode. Did it load from disk, and are its outputs right?",
        epilog="Exit codes: 0 all ok; 1 a mode failed or is inconclusive; 2 nothing could be checked; 130 interrupted.",
        allow_abbrev=False,
    )
    add, count, amount = parser.add_argument, partial(number, int, 1), partial(number, float, 0)
    many, modes = partial(add, action="append", default=[]), [*MODES, "safe", "all"]
    add("--model", metavar="PATH", type=absolute, default=RESNET_NAME, help="default %(default)s, fetched if missing")
    add("--provider", metavar="NAME", type=word, choices=PROVIDERS, default="auto", help="%(choices)s; default auto")
    add("--ep-library", metavar="PATH", type=absolute, help="a plugin library, or the folder that holds AMD's")
    add("--install-ep", action="store_true", help="have Windows ML install AMD's package")
    add("--device", metavar="N", type=partial(number, int, 0), default=0, help="which GPU, less mirrors; default 0")
    many("--option", metavar="KEY=VALUE", type=option_flag, help="a provider option; repeatable")
    many("--mode", metavar="NAME", type=word, choices=modes, help="%(choices)s; repeatable; default: the first three")
    many("--dim", metavar="NAME=SIZE", type=dim_flag, help="a symbolic dimension's size; repeatable; default 1")
    add("--inputs", metavar="FILE.npz", type=absolute, help="your own inputs, in place of seeded random ones")
    add("--optimization", metavar="LEVEL", type=word, choices=LEVELS, default="all", help="%(choices)s; default all")
    add("--rtol", metavar="X", type=amount, help="relative tolerance for 'close'; default: by the precision")
    add("--atol", metavar="X", type=amount, help="absolute tolerance for 'close'; default: by the output's magnitude")
    add("--check-cache", metavar="PATH", type=absolute, help="audit a MIGraphX cache folder or a compiled model file")
    add("--benchmark", metavar="N", type=count, default=0, help="also time N steady inferences")
    add("--out-dir", metavar="DIR", type=absolute, help="keep the compiled files here")
    add("--timeout", metavar="SECONDS", type=partial(number, float, 0.001), help="for each process; default none")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    add("--version", action="version", version=f"mxr-cache-example {__version__}")
    return parser.parse_args(argv)


def install_package(children: Children) -> None:
    if sys.platform != "win32":
        raise UserError("--install-ep works on Windows only. Here, install AMD's plugin wheel or use --ep-library.")
    say("Asking Windows ML to install AMD's package...")
    needs = "It needs Windows 11 24H2, the driver that Microsoft lists, and a Python not from its Store."
    message = f"Windows ML could not install AMD's package: {{}} {needs}"
    children.require(partial(ready_package, download=True), "installing", message)


def choose_setup(flags: argparse.Namespace, children: Children, found: Findings) -> tuple[Setup, Audit | None]:
    wish, options = Wish(flags.provider, flags.ep_library, flags.device), dict(flags.option)
    cache, mode, maker = None, None, ""
    if flags.check_cache:
        found.step = "reading the cache"
        cache = locate_cache(flags.check_cache, flags.model)
        mode, maker = read_cache(cache, flags.model)
    if mode == "optimized_model" and (wish.provider, wish.library) == ("auto", None):
        wish = wish._replace(provider="cpu")
    found.step = "finding the provider"
    if flags.install_ep:
        install_package(children)
    brief = replace(children, timeout=flags.timeout or TRIAL_SECONDS)
    provider = Search(wish).choose(partial(list_in_child, brief), partial(prove_in_child, brief, options))
    found.setup = setup = make_setup(provider, options, flags.optimization)
    if not cache:
        return setup, None
    audit = Audit(cache, mode or ("epcontext" if "epcontext" in setup.traits.recipes else "optimized_model"))
    require_loadable(audit, maker, setup)
    return setup, audit


def require_loadable(audit: Audit, maker: str, setup: Setup) -> None:
    """A healthy cache on the wrong provider must not pass for a damaged one."""
    cache, by_amd = audit.path, maker == MIGRAPHX_EP.ep_name
    if maker and setup.traits.name != ("amdgpu" if by_amd else "plugin"):
        raise UserError(f"{cache} was compiled by {maker}. Pass that plugin's library with --ep-library.")
    if audit.mode not in setup.traits.recipes:
        why = setup.provider.fallback_reason or "choose the one that made it with --provider or --ep-library"
        raise UserError(
            f"The provider '{setup.traits.name}' cannot load {cache}, a cache of the kind {audit.mode}: {why}."
        )
    if bypass := setup.cache_bypass():
        raise UserError(f"The option {bypass} turns the cache off. Leave it out with --check-cache.")


def choose_modes(asked: list[str], traits: Traits, audit: bool) -> list[str]:
    names = [mode for name in asked for mode in (modes_of(traits) if name == "all" else [name])]
    if not names and not audit:
        names = list(DEFAULT_MODES)
        if not traits.recipes.keys() & DEFAULT_MODES:
            names += traits.recipes
    return list(dict.fromkeys(names))


def note_traps(setup: Setup, model: Model) -> None:
    traits = setup.traits
    if traits == CPU and any(not key.startswith("session.") for key in setup.options):
        log.warning("The CPU provider ignores provider options.")
    for name in variables(CACHE_VARIABLE):
        other = traits.cache_variable not in (None, name) and name.endswith(("_DIR", "_PATH"))
        cure = f" This provider's cache variable is {traits.cache_variable}." if other else ""
        log.warning("%s is set. No start sees it, and your cache is not touched.%s", name, cure)
    if traits.cache_variable and os.environ.get("ORT_MIGRAPHX_CACHE_PATH"):
        log.warning("ORT_MIGRAPHX_CACHE_PATH is for int8 tables. Programs go to %s.", traits.cache_variable)
    is_open = any(spec.dims is None or not all(isinstance(d, int) for d in spec.dims) for spec in model.inputs)
    if traits.confuses_shapes and is_open:
        log.warning("With open dimensions, this provider's cache can return another shape's outputs. Pin them all.")
    if why := setup.mixes_branches(model):
        log.warning("A cache can give wrong answers: %s", why)


def obtain_model(path: Path, children: Children, out_dir: Path | None) -> Path:
    """The user's file. For a missing resnet50.onnx, the Model Zoo's, or failing that a generated one."""
    if path.name != RESNET_NAME or os.path.lexists(path) or not path.parent.is_dir():
        return path
    say(f"Downloading {RESNET_NAME} from the ONNX Model Zoo...")
    url = RESNET_URL.format(hub=os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/"))
    try:
        download(url, path, RESNET_BYTES, RESNET_SHA256)
    except OSError as error:
        path = children.scratch / "resnet50-generated.onnx"
        children.require(partial(build_resnet50, path), "generating", "ResNet-50 could not be generated: {}")
        snippets = "For the README's snippets, keep it with --out-dir, or use any ONNX model of your own."
        if out_dir and not os.path.lexists(out_dir / path.name):
            snippets = f"For the README's snippets, it is kept as {shutil.copy(path, out_dir)}."
        log.warning("The download failed (%s), so a generated ResNet-50 takes its place. %s", error, snippets)
    return path


def make_plan(flags: argparse.Namespace, children: Children, work: Path, found: Findings, watch: Watch) -> Plan:
    """Check all that the user gave us, before any compile."""
    setup, audit = choose_setup(flags, children, found)
    found.step = "reading the model"
    path = found.model = flags.model if audit else obtain_model(flags.model, children, flags.out_dir)
    found.generated = path != flags.model
    watch.add(path)
    model = read_source_model(path, setup.data_folder)
    for name in model.data:
        watch.add((setup.data_folder or path.parent) / name)
    note_traps(setup, model)
    found.step = "making the inputs"
    feed, dims = make_inputs(model, dict(flags.dim), flags.inputs)
    found.shapes = {name: list(array.shape) for name, array in feed.items()}
    job = Job(setup, path, dims, children.scratch / "inputs", flags.benchmark)
    save_message(job.inputs, feed)
    tolerance = Tolerance(flags.rtol, flags.atol, model.half or bool(setup.switched_on("fp16_enable", "bf16_enable")))
    modes = choose_modes(flags.mode, setup.traits, bool(audit))
    return Plan(job, model, modes, audit, tolerance, children, work, flags.out_dir)


def check(flags: argparse.Namespace, found: Findings) -> None:
    """Fill in the findings, or raise if nothing could be checked."""
    with ExitStack() as stack:
        work = scratch = stack.enter_context(temporary_folder())
        if flags.out_dir:
            if flags.check_cache and flags.out_dir.resolve().is_relative_to(flags.check_cache.resolve()):
                raise UserError("--out-dir lies in the cache that is being checked. Choose another folder.")
            try:
                flags.out_dir.mkdir(parents=True, exist_ok=True)
                work = stack.enter_context(temporary_folder(flags.out_dir, 0o777))
            except OSError as error:
                raise UserError(f"--out-dir cannot be written: {error}. Choose another folder.") from error
        watch = Watch()
        stack.callback(watch.require_still)  # or each start may have seen another model, and no verdict holds
        children = Children(scratch, child_environment(), flags.timeout)
        run_plan(make_plan(flags, children, work, found, watch), found)


def exit_code(flags: argparse.Namespace, found: Findings) -> int:
    """Run the check. Whatever stops it becomes the findings' error."""
    try:
        check(flags, found)
    except KeyboardInterrupt:
        found.error, found.rows = "Interrupted.", []
        return 130
    except UserError as error:
        found.error = str(error)
    except ImportError as error:
        found.error = f"{error}. Install what the first lines of this file list."
    except Exception as error:
        found.error = advise(f"{type(error).__name__}: {error}")
    statuses = {row.status for row in found.rows} - {"skipped"}
    if found.error:
        found.rows = []
    elif statuses:
        return 0 if statuses == {"ok"} else 1
    else:
        found.step = "choosing the modes"
        found.error = f"No mode could run. {found.rows[0].mode}: {found.rows[0].reason}"
    return 2


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if len(argv) == 3 and argv[0] == "--child":
        return child_main(Path(argv[1]), argv[2])
    try:
        flags = parse_flags(argv)
    except UserError:
        return 2
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with ExitStack() as undo:
        for ending in signal.Signals:  # after these, clean up as after Ctrl-C
            if ending.name in ("SIGTERM", "SIGHUP", "SIGBREAK") and signal.getsignal(ending) == signal.SIG_DFL:
                with suppress(ValueError):  # only the main thread may
                    undo.callback(signal.signal, ending, signal.signal(ending, signal.default_int_handler))
        notes = Notes()
        log.addHandler(notes)
        undo.callback(log.removeHandler, notes)
        found = Findings(notes.lines)
        code = exit_code(flags, found)
    try:
        if flags.json or found.rows:
            print(as_json(found) if flags.json else as_text(found), flush=True)
    except OSError as error:
        code, found.step, found.error = 2, "printing the report", advise(error)
    if found.error:
        for line in [*header_lines(found), f"error: {found.error}"]:
            say(line)
    return code


if __name__ == "__main__":
    sys.exit(main())
