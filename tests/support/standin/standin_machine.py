"""The stand-in's GPUs, and the faults of each release of AMD's plugin.

STANDIN_GPUS         the DXGI adapter numbers in the order listed; "1m,0" has a mirror first. Default "0".
                     After a number, m is a mirror of the first real GPU, and i an integrated GPU.
STANDIN_HIP_REVERSED HIP numbers the real GPUs in the other order than Windows. It obeys HIP_VISIBLE_DEVICES
STANDIN_NO_CONV      the architecture for which MIGraphX has no Conv or MatMul; an integrated GPU is a gfx1036
STANDIN_RELEASE      2608, 2609 or 2610.2 (the default)
STANDIN_ONNXRUNTIME  the version that onnxruntime claims, and behaves as towards the plugin
"""

import ctypes
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from standin_faults import crash


def getenv(name):
    """The provider reads the process's environment, of which os.environ is only a copy."""
    if os.name == "nt":
        value = ctypes.create_string_buffer(32768)
        ctypes.windll.kernel32.GetEnvironmentVariableA(name.encode(), value, len(value))
        return value.value.decode("mbcs")
    runtime = ctypes.CDLL(None)
    runtime.getenv.restype = ctypes.c_char_p
    return (runtime.getenv(name.encode()) or b"").decode()


def release():
    return os.environ.get("STANDIN_RELEASE", "2610.2")


def is_old():
    return release() in ("2608", "2609")


def adapters():
    return [word for word in os.environ.get("STANDIN_GPUS", "0").split(",") if word]


def real_adapters():
    return sorted(word for word in adapters() if "m" not in word)


@cache
def hip_order():
    """HIP reads its variable once in a process."""
    order = real_adapters()[:: -1 if os.environ.get("STANDIN_HIP_REVERSED") else 1]
    visible = getenv("HIP_VISIBLE_DEVICES")
    return [order[int(n)] for n in visible.split(",") if int(n) < len(order)] if visible else order


def hip_devices():
    return len(hip_order())


def arch_of(word, card):
    return "gfx1036" if "i" in word else card


def listed_by_backend():
    """It walks Windows' list and HIP's side by side, and never goes back."""
    listed = []
    for word in adapters():
        if [word] == hip_order()[len(listed) : len(listed) + 1]:
            listed.append(word)
    return listed


def entries(name, path, arch):
    umbrella, minor = "amdgpu-ep" in Path(path).name, int(ort.__version__.split(".")[1])
    hip_order()
    if release() == "2608" and minor < 27:
        crash()
    if umbrella and minor >= 31 and (release() == "2608" or len(adapters()) > 1):
        raise Fail("CreateSharedAllocatorImpl OrtEpFactory returned an allocator that is already registered.")
    return [
        SimpleNamespace(
            ep_name=name,
            ep_vendor="stand-in",
            ep_metadata={"library_path": path, "version": "0"} | ({} if umbrella else {"arch": arch_of(word, arch)}),
            umbrella=umbrella,
            adapter=int(word[0]),
            position=position,
            device=hardware(word, arch),
        )
        for position, word in enumerate(adapters() if umbrella else listed_by_backend())
    ]


def hardware(word, arch):
    integrated = "i" in (real_adapters()[0] if "m" in word else word)
    metadata = {
        "Description": f"STAND-IN for {'an integrated' if integrated else 'a'} {arch}, computing on the CPU",
        "DxgiAdapterNumber": word[0],
        "LUID": f"{word[0]}001",
    }
    if word.isdigit():
        metadata["Discrete"] = "1"
    kind = ort.OrtHardwareDeviceType.GPU
    return SimpleNamespace(type=kind, vendor_id=0x1002, device_id=0x1586 if integrated else 0x744C, metadata=metadata)


def check_memory(entry):
    """amdgpu-ep puts tensors on the HIP device that is numbered like the entry's adapter."""
    if not (entry and entry.umbrella):
        return
    if is_old() and entry.position:
        raise Fail(f"allocator != nullptr was false. Failed to find allocator for device DeviceId:{entry.adapter}]")
    if entry.adapter >= hip_devices():
        error = "HIP failure 101: invalid device ordinal; GPU=0; expr=hipSetDevice(device_id);"
        if is_old():
            os.write(2, f"{error}\n".encode())
            crash()
        raise Fail(error)
