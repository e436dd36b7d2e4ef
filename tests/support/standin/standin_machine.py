"""The stand-in's GPUs, and the faults of each release of AMD's plugin.

STANDIN_GPUS         the DXGI adapter numbers in the order listed; "1m,0" has a mirror first. Default "0".
                     After a number, m is a mirror of the first real GPU, and i an integrated GPU.
STANDIN_RELEASE      2608, 2609 or 2610.2 (the default)
STANDIN_ONNXRUNTIME  the version that onnxruntime claims, and behaves as towards the plugin
"""

import os
from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from standin_faults import crash


def release():
    return os.environ.get("STANDIN_RELEASE", "2610.2")


def is_old():
    return release() in ("2608", "2609")


def adapters():
    return [word for word in os.environ.get("STANDIN_GPUS", "0").split(",") if word]


def real_adapters():
    return sorted(word for word in adapters() if "m" not in word)


def hip_devices():
    return len(real_adapters())


def entries(name, path, arch):
    umbrella, minor = "amdgpu-ep" in Path(path).name, int(ort.__version__.split(".")[1])
    if release() == "2608" and minor < 27:
        crash()
    if umbrella and minor >= 31 and (release() == "2608" or len(adapters()) > 1):
        raise Fail("CreateSharedAllocatorImpl OrtEpFactory returned an allocator that is already registered.")
    return [
        SimpleNamespace(
            ep_name=name,
            ep_vendor="stand-in",
            ep_metadata={"library_path": path, "version": "0"} | ({} if umbrella else {"arch": arch}),
            umbrella=umbrella,
            adapter=int(word[0]),
            position=position,
            device=hardware(word, arch),
        )
        for position, word in enumerate(adapters() if umbrella else real_adapters())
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
