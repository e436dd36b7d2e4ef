"""Windows' package store, for Windows Python under Wine.

STANDIN_PACKAGES  a folder of packages, each under its full name, that kernel32 is to know
STANDIN_DENIED    the libraries load only once the catalog has set STANDIN_DEPENDENCY
"""

import ctypes
import os
from pathlib import Path

from onnxruntime.capi.onnxruntime_pybind11_state import Fail


def installed():
    return {folder.name: folder for folder in Path(os.environ["STANDIN_PACKAGES"]).glob("*_*")}


def packages_by_family(family, count, names, length, buffer):
    found = [name for name in installed() if f"{name.split('_')[0]}_{name.split('_')[-1]}" == family]
    offset = 0
    for index, name in enumerate(found):  # the names lie in the caller's buffer, as they do on Windows
        data = f"{name}\0".encode("utf-16-le")
        ctypes.memmove(buffer + offset, data, len(data))
        names[index], offset = buffer + offset, offset + len(data)
    count[0], length[0] = len(found), offset // 2
    return 0


def path_by_full_name(name, length, buffer):
    path = str(installed()[name])
    if length[0] <= len(path):
        return 122
    ctypes.memmove(buffer, f"{path}\0".encode("utf-16-le"), 2 * len(path) + 2)
    length[0] = len(path) + 1
    return 0


def on_register(path):
    if os.environ.get("STANDIN_DENIED") and not os.environ.get("STANDIN_DEPENDENCY"):
        raise Fail(f'Error loading "{path}" which depends on something missing. (Error 5: "Access is denied.")')
    if os.name == "nt":
        name, value = "MIGRAPHX_MLIR_USE_SPECIFIC_OPS", "dot,convolution,fused,attention"
        ctypes.windll.kernel32.SetEnvironmentVariableW(name, value)
        ctypes.windll.kernel32.SetDllDirectoryW(str(Path(path).parent))


def install():
    """Callbacks with the real signatures, so that the caller's ctypes arguments are converted as on Windows."""
    if os.name == "nt" and "STANDIN_PACKAGES" in os.environ:
        text, number, address = ctypes.c_wchar_p, ctypes.POINTER(ctypes.c_uint32), ctypes.c_void_p
        by_family = ctypes.WINFUNCTYPE(ctypes.c_long, text, number, ctypes.POINTER(address), number, address)
        by_name = ctypes.WINFUNCTYPE(ctypes.c_long, text, number, address)
        install.callbacks = by_family(packages_by_family), by_name(path_by_full_name)
        untyped = [ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_long)) for callback in install.callbacks]
        ctypes.windll.kernel32.GetPackagesByPackageFamily, ctypes.windll.kernel32.GetPackagePathByFullName = untyped
