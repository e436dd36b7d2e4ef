"""What a compile takes from its surroundings: the variables that MIGraphX reads, and the processor."""

import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from mxr_cache.system.files import absolute

Options = dict[str, str]
CACHE_DIR_VARIABLE = "ORT_MIGRAPHX_CACHE_DIR"
CACHE_VARIABLE = re.compile(r"ORT_MIGRAPHX_(CACHE_DIR|MODEL_CACHE|FORCE_RECOMPILE|DUMP_EP|(SAVE|LOAD|DISABLE)_COMPILE)")
PROGRAM_VARIABLE = re.compile(r"(ORT_)?MIGRAPHX_|HSA_OVERRIDE_GFX_VERSION|(HIP|ROCR)_VISIBLE_DEVICES")
FILE_SETTING = re.compile(r"table_name$|backend_path$", re.IGNORECASE)  # these name a file that shapes the program
TABLE_FOLDERS = ("ORT_MIGRAPHX_CACHE_PATH", CACHE_DIR_VARIABLE)  # where the providers look for an int8 table
INSTRUCTION_SET = re.compile(
    "sse|ssse|avx|fma|f16c|amx|asimd|sve|sme|i8mm|bf16"
)  # those that onnxruntime has kernels for
WINDOWS_FEATURES = {"avx": 39, "avx2": 40, "avx512f": 41}  # their numbers for IsProcessorFeaturePresent()
VISIBLE_GPUS = "HIP_VISIBLE_DEVICES"
PRECOMPILE = "ORT_MIGRAPHX_PRECOMPILE_AT_LOAD"
OVERRIDES: ContextVar[dict[str, str | None]] = ContextVar("overrides")  # what variables_set() has set just now
PROCESS_LOCKS: dict[int, threading.RLock] = {}


def process_lock() -> threading.RLock:
    """Guards the environment and the registered libraries. A forked child needs its own: ours may be held."""
    return PROCESS_LOCKS.setdefault(os.getpid(), threading.RLock())


def variables(pattern: re.Pattern[str]) -> Options:
    return {name: value for name, value in sorted(os.environ.copy().items()) if pattern.match(name) and value}


def program_variables() -> Options:
    found = variables(PROGRAM_VARIABLE)
    return with_absolute_files({name: value for name, value in found.items() if not CACHE_VARIABLE.match(name)})


def with_absolute_files(settings: Options) -> Options:
    """The provider would look for a relative name in its cache folder, which is ours, and ignore its absence."""
    folders = [*filter(None, map(os.environ.get, TABLE_FOLDERS)), ""]
    found = dict(settings)
    for key in filter(FILE_SETTING.search, settings):
        places = (absolute(Path(folder, os.path.expanduser(settings[key]))) for folder in folders)
        found[key] = next((str(path) for path in places if os.path.isfile(path)), settings[key])
    return found


def child_environment(own: Options | None = None) -> Options:
    """Ours, with no cache variable, and with these variables for MIGraphX in place of those that are set now."""
    others = {name: value for name, value in os.environ.copy().items() if not PROGRAM_VARIABLE.match(name)}
    return others | (program_variables() if own is None else own)


@contextmanager
def variables_set(values: Mapping[str, str | None]) -> Iterator[None]:
    """For native code in the whole process, since AMD's plugin reads them there. None unsets one.

    os.environ stays as it is, because another thread may be reading it.
    """

    def apply(current: Mapping[str, str | None]) -> None:
        for name in values:
            value = current.get(name, os.environ.get(name))
            os.putenv(name, "0" if value is None else value)
            if value is None:  # Windows' C runtime unsets only what it has seen, and not what a DLL has set
                os.unsetenv(name)

    with process_lock():
        outer = OVERRIDES.get({})
        token = OVERRIDES.set({**outer, **values})
        try:
            apply(values)
            yield
        finally:
            OVERRIDES.reset(token)
            apply(outer)


def processor_name() -> str:
    return cpu_info("model name") or os.environ.get("PROCESSOR_IDENTIFIER", "CPU")


def processor() -> str:
    """The processor's name and instruction sets. A virtual machine can hide some of those."""
    if sys.platform == "win32":
        is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        features = [name for name, number in WINDOWS_FEATURES.items() if is_present(number)]
    else:
        features = sorted(filter(INSTRUCTION_SET.match, (cpu_info("flags") or cpu_info("Features")).split()))
    return f"{processor_name()} ({' '.join(features)})"


def cpu_info(field: str) -> str:
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")
    return ""
