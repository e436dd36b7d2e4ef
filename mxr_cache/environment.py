"""What a compile takes from its surroundings: the variables that MIGraphX reads, and the processor."""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np

from mxr_cache.files import absolute
from mxr_cache_example import Options

CACHE_VARIABLE = re.compile(r"ORT_MIGRAPHX_(CACHE_DIR|MODEL_CACHE|FORCE_RECOMPILE|DUMP_EP|(SAVE|LOAD|DISABLE)_COMPILE)")
PROGRAM_VARIABLE = re.compile(r"(ORT_)?MIGRAPHX_|HSA_OVERRIDE_GFX_VERSION|(HIP|ROCR)_VISIBLE_DEVICES")
FILE_SETTING = re.compile(r"table_name$|backend_path$", re.IGNORECASE)  # these name a file that shapes the program
VISIBLE_GPUS = "HIP_VISIBLE_DEVICES"
PROCESS_LOCKS: dict[int, threading.RLock] = {}


def process_lock() -> threading.RLock:
    """Guards the environment and the registered libraries. A forked child needs its own: ours may be held."""
    return PROCESS_LOCKS.setdefault(os.getpid(), threading.RLock())


def variables(pattern: re.Pattern[str]) -> Options:
    return {name: value for name, value in sorted(os.environ.copy().items()) if pattern.match(name) and value}


def program_variables() -> Options:
    with process_lock():  # another thread may have changed them for a moment
        found = variables(PROGRAM_VARIABLE)
    return with_absolute_files({name: value for name, value in found.items() if not CACHE_VARIABLE.match(name)})


def with_absolute_files(settings: Options) -> Options:
    """The provider would look for a relative name in the cache folder, and ignore its absence."""
    files = {key: absolute(value) for key, value in settings.items() if FILE_SETTING.search(key)}
    return settings | {key: str(path) for key, path in files.items() if os.path.isfile(path)}


def child_environment(own: Options | None = None) -> Options:
    """Ours, with no cache variable, and with these variables for MIGraphX in place of those that are set now."""
    others = {name: value for name, value in os.environ.copy().items() if not PROGRAM_VARIABLE.match(name)}
    return others | (program_variables() if own is None else own)


@contextmanager
def variables_set(values: Mapping[str, str | None]) -> Iterator[None]:
    """For the whole process, since AMD's plugin reads them there. None unsets one."""

    def apply(changes: Mapping[str, str | None]) -> None:
        for name, value in changes.items():
            os.environ[name] = "0" if value is None else value
            if value is None:  # Windows' C runtime unsets only what it has seen, and not what a DLL has set
                del os.environ[name]

    with process_lock():
        original = {name: os.environ.get(name) for name in values}
        try:
            apply(values)
            yield
        finally:
            apply(original)


def processor() -> str:
    """The processor's name and instruction sets."""
    name = os.environ.get("PROCESSOR_IDENTIFIER", "CPU")
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    simd = cast(Any, np.show_config("dicts")).get("SIMD Extensions", {})
    return f"{name} ({' '.join(simd.get('found') or simd.get('baseline', []))})"
