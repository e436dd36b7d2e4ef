"""The GPUs that a plugin lists."""

from dataclasses import replace
from pathlib import Path

from mxr_cache.discovery import load_plugin
from mxr_cache.errors import UserError
from mxr_cache.providers import Provider, Traits
from mxr_cache_example import Device, adapter_number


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
