"""The GPUs that a plugin lists."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mxr_cache.provider.discovery import load_plugin
from mxr_cache.provider.environment import VISIBLE_GPUS
from mxr_cache.provider.machine import MOST_GPUS
from mxr_cache.provider.modes import Device
from mxr_cache.provider.setup import MIGRAPHX_EP, Gpu, Provider, Traits
from mxr_cache.system.errors import UserError

Lister = Callable[[Provider], list[Provider]]  # list_gpus(), here or in a child
# PCI device numbers of Radeons from before RDNA 3, which MIGraphX cannot use on Windows.
OLD_CARDS = (range(0x6600, 0x6A00), range(0x7300, 0x7440))
OLD_INTEGRATED = {0x13C0, 0x1506, 0x15D8, 0x15DD, 0x15E7, 0x1636, 0x1638, 0x163F, 0x164C, 0x164D, 0x164E, 0x1681}


def adapter_number(entry: Device) -> int:
    return int(entry.device.metadata.get("DxgiAdapterNumber", 0))


def is_card(entry: Device) -> bool:
    return bool(entry.device.metadata.get("Discrete") == "1")


def is_too_old(entry: Device) -> bool:
    number, on_windows = entry.device.device_id, "DxgiAdapterNumber" in entry.device.metadata
    return on_windows and (number in OLD_INTEGRATED or any(number in cards for cards in OLD_CARDS))


def real_gpus(entries: list[Device], traits: Traits) -> list[Device]:
    """AMD's entries in an order that survives a reboot, less the mirrors that virtual displays make of a GPU."""
    if traits.name != "amdgpu":
        return entries
    kept: list[Device] = []
    for entry in sorted(entries, key=lambda e: (not is_card(e), adapter_number(e))):
        facts = entry.device.metadata
        alike = [other.device.metadata for other in kept if other.device.device_id == entry.device.device_id]
        # Two like cards are both Discrete, and no machine has two like integrated GPUs.
        mirror = alike and "DxgiAdapterNumber" in facts and not is_card(entry)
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


def describe(entry: Device) -> Gpu:
    facts = entry.device.metadata
    adapter = adapter_number(entry) if "DxgiAdapterNumber" in facts else None
    return Gpu(facts.get("Description", entry.device.type.name), adapter, entry.ep_metadata.get("arch"))


def list_gpus(plugin: Provider) -> list[Provider]:
    """Register a plugin, and describe each of its GPUs."""
    try:
        entries = load_plugin(plugin)
    except Exception as error:  # the provider's errors have no common base
        raise UserError(str(error)) from error
    real, gpus, is_amd = real_gpus(entries, plugin.traits), [], plugin.traits.name == "amdgpu"
    for index, entry in enumerate(real):
        gpu = replace(
            plugin,
            library=plugin.library or Path(entry.ep_metadata["library_path"]),
            index=index,
            device=device_label(entry),
            gpu=describe(entry),
            listed=index,
            position=entries.index(entry),
            doubtful=is_amd and (len(entries) > 1 or adapter_number(entry) > 0 or is_too_old(entry)),
            too_old=is_amd and is_too_old(entry),
            is_card=is_amd and is_card(entry),
            mirrors=tuple(describe(other) for other in entries if other not in real),
        )
        gpus.append(gpu)
    return gpus


def list_all_gpus(plugin: Provider, lister: Lister) -> list[Provider]:
    """On Windows the back end walks Windows' list and HIP's side by side, and drops what is then left of HIP's.

    It does list such a GPU if HIP shows it no other, so ask for the next ones singly, each in a process of its own.
    """
    gpus = lister(plugin)
    if plugin.traits != MIGRAPHX_EP or not gpus or os.environ.get(VISIBLE_GPUS):
        return gpus
    for number in range(len(gpus), MOST_GPUS):
        try:
            (found,) = lister(replace(plugin, visible=number))
        except (UserError, ValueError):  # HIP has no more
            break
        if found.adapter in [gpu.adapter for gpu in gpus]:
            break
        gpus.append(found)
    gpus.sort(key=lambda gpu: gpu.adapter)
    return [replace(gpu, index=index, doubtful=gpu.doubtful or len(gpus) > 1) for index, gpu in enumerate(gpus)]


def default_device(gpus: list[Provider]) -> int:
    return next((gpu.index for gpu in gpus if gpu.is_card), 0)


def entry_of(provider: Provider, entries: list[Device]) -> Device:
    """The chosen GPU among the entries of this process, which may see other GPUs than the one that chose it."""
    real = real_gpus(entries, provider.traits)
    if provider.gpu and provider.gpu.adapter is not None and provider.traits.name == "amdgpu":
        real = [entry for entry in real if adapter_number(entry) == provider.adapter]
    else:
        real = real[provider.listed :]
    if not real:
        raise UserError(
            f"This process has loaded AMD's plugin already, and it does not list adapter {provider.adapter}. Use that "
            "GPU from a process of its own, and let cached_session() register the plugin."
        )
    return real[0]
