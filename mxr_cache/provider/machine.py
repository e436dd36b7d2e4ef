"""What the operating system says of its GPUs. It imports no onnxruntime, so that a PC with no Radeon pays nothing."""

import importlib.util
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
MOST_GPUS = 16
KERNEL_GPUS = Path("/sys/class/kfd/kfd/topology/nodes")  # where Linux describes the GPUs that ROCm can use
LIBRARY_VARIABLE = "MXR_EP_LIBRARY"
WHEELS = ("onnxruntime_ep_amdgpu", "onnxruntime_ep_migraphx")
NO_RADEON = "Windows lists no AMD GPU"


def display_adapters() -> list[dict[str, object]]:
    """What Windows' registry says of each."""
    adapters: list[dict[str, object]] = []
    if sys.platform == "win32":
        import winreg

        for number in range(4 * MOST_GPUS):  # removed adapters leave gaps
            with (
                suppress(OSError),
                winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"{DISPLAY_ADAPTERS}\{number:04}") as key,
            ):
                adapters.append(dict(winreg.EnumValue(key, index)[:2] for index in range(winreg.QueryInfoKey(key)[1])))
    return adapters


def driver_version(name: str) -> str | None:
    return next(
        (str(found.get("DriverVersion")) for found in display_adapters() if found.get("DriverDesc") == name), None
    )


def all_drivers() -> list[str]:
    """On Linux the driver is part of the kernel, and has a version of its own only if AMD's installer built it."""
    if sys.platform == "win32":
        return sorted({str(adapter.get("DriverVersion")) for adapter in display_adapters()})
    with suppress(OSError):
        return [Path("/sys/module/amdgpu/version").read_text("ascii").strip()]
    return [os.uname().release]


def architectures() -> list[str]:
    """Of this Linux machine's AMD GPUs, in the kernel's spelling."""
    found = []
    for file in sorted(KERNEL_GPUS.glob("*/properties")):
        with suppress(OSError):  # a container may not read those of the GPUs that it was not given
            found += re.findall(r"gfx_target_version ([1-9]\d*)", file.read_text("ascii"))
    return found


def display_device_ids() -> set[str]:
    return {str(adapter.get("MatchingDeviceId")).upper() for adapter in display_adapters()}


def may_have_several_radeons() -> bool:
    return sum(device.startswith("PCI\\VEN_1002") for device in display_device_ids()) > 1


def may_have_radeon() -> bool:
    """A quick look, which spares a PC with only other vendors' GPUs the search for AMD's package."""
    vendors = {device[8:12] for device in display_device_ids() if device.startswith("PCI\\VEN_")}
    return not vendors or "1002" in vendors


def why_no_amd_gpu() -> str | None:
    """None if there may be one, or a provider for one."""
    if os.environ.get(LIBRARY_VARIABLE):
        return None
    if sys.platform == "win32":
        return None if may_have_radeon() else NO_RADEON
    if runtime := sys.modules.get("onnxruntime"):  # the application may have registered a plugin
        has_provider = any(re.search("MIGraphX|AMDGPU", name) for name in runtime.get_available_providers())
        has_provider |= any("library_path" in entry.ep_metadata for entry in getattr(runtime, "get_ep_devices", list)())
    else:
        spec = importlib.util.find_spec("onnxruntime")
        has_provider = not (spec and spec.origin) or any(Path(spec.origin).parent.glob("capi/*migraphx*"))
    if has_provider or any(map(importlib.util.find_spec, WHEELS)):
        return None
    return f"no AMD plugin is installed, and {LIBRARY_VARIABLE} names none"
