"""Choosing the library and the GPU."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

import onnxruntime as ort

from mxr_cache.provider.advice import advise, change_runtime, store_python, try_directml, update_runtime
from mxr_cache.provider.discovery import find_plugins, libraries_of
from mxr_cache.provider.environment import processor
from mxr_cache.provider.gpus import Lister, default_device, list_all_gpus
from mxr_cache.provider.setup import BUILT_IN, CPU, DIRECTML, DeviceRequest, Gpu, Provider
from mxr_cache.system.errors import Passing, UserError


class Search:
    """Goes through the libraries and their GPUs in the order of preference, and notes what it passes over."""

    def __init__(self, wanted: DeviceRequest) -> None:
        self.wanted = wanted
        self.plugins, self.absences = find_plugins(wanted)  # absences alone let `auto` go on to the CPU
        self.failures: list[str] = []
        self.listings: dict[object, list[Provider]] = {}  # each library's GPUs
        self.unusable: dict[int, str] = {}  # why, by adapter
        self.may_pass = False  # some failure need not happen again

    def choose(self, lister: Lister, prove: Callable[[Provider], None]) -> Provider:
        """In order: the given library, Windows ML's package, AMD's wheel, the built-in provider, the CPU."""
        for plugin in self.plugins:
            for gpu in self.candidates(plugin, lister):
                try:
                    prove(replace(gpu, doubtful=gpu.doubtful or bool(self.failures)))
                    gpu = replace(gpu, is_stopgap=self.may_pass and gpu.substitute_for is not None)
                    return replace(gpu, passed_over=tuple(self.failures), gpus=self.all_listed_gpus(gpu))
                except UserError as error:
                    self.may_pass |= isinstance(error, Passing)
                    why = advise(error, "Update the GPU driver.", self.wanted.argument_names)
                    self.unusable[gpu.adapter] = why
                    self.failures.append(f"{gpu.library}, adapter {gpu.adapter} ({gpu.gpu and gpu.gpu.name}): {why}")
        listed = [gpu for listing in self.listings.values() for gpu in listing]
        if listed and all(gpu.too_old for gpu in listed):  # Windows ML installs the package for some of these too
            old = f"MIGraphX needs RDNA 3 or newer, and {listed[0].gpu and listed[0].gpu.name} is older"
            return find_built_in(self.wanted, f"{old}. {try_directml(self.wanted.argument_names)}")
        store = [*filter(None, [store_python()])] if self.wanted.provider in ("auto", "amdgpu") else []
        if self.failures:
            given = f"The plugin that {self.wanted.argument_names.ep_library} names"
            what = given if self.wanted.library else "AMD's plugin is installed but"
            why = " ".join(dict.fromkeys(self.failures + store))
            raise (Passing if self.may_pass else UserError)(
                f"{what} cannot be used. {why} (onnxruntime {ort.__version__})"
            )
        absences = "; ".join(dict.fromkeys(self.absences + [cure.rstrip(".") for cure in store]))
        return find_built_in(self.wanted, f"no AMD plugin found: {absences}" if absences else None)

    def candidates(self, plugin: Provider, lister: Lister) -> Iterator[Provider]:
        """The wanted GPU on each of the plugin's libraries. Only the default and device 0 give way to the others."""
        others: list[Provider] = []
        try:
            libraries = libraries_of(plugin, self.wanted.argument_names)
        except UserError as error:
            self.failures.append(str(error))
            return
        for library in libraries:
            gpus = self.offered_by(library, lister)
            if len(gpus) > 1 and library != libraries[-1]:
                gpus = self.numbered_as_in_hip(gpus, libraries[-1], lister)
            yield from (gpu for gpu in gpus if gpu.index == self.first_device(gpu))
            others += [gpu for gpu in gpus if gpu.index != self.first_device(gpu)]
        if self.wanted.device is None:
            others.sort(key=lambda gpu: not gpu.is_card)
        if self.wanted.device in (None, 0) and plugin.traits.name == "amdgpu":
            yield from (replace(gpu, substitute_for=self.first_device(gpu)) for gpu in others)

    def first_device(self, gpu: Provider) -> int | None:
        """The device to try first, as this GPU's library numbers them."""
        return gpu.default_device if self.wanted.device is None else self.wanted.device

    def gpus_of(self, library: Provider, lister: Lister) -> list[Provider]:
        name = library.library or (library.wheel, library.traits.ep_name)
        if name not in self.listings:
            gpus = list_all_gpus(library, lister)
            self.listings[name] = [replace(gpu, default_device=default_device(gpus)) for gpu in gpus]
        return self.listings[name]

    def offered_by(self, library: Provider, lister: Lister) -> list[Provider]:
        """Its GPUs, if the wanted one is among them. Otherwise note why not."""
        name, device, argument_names = library.library or library.wheel, self.wanted.device, self.wanted.argument_names
        try:
            gpus = self.gpus_of(library, lister)
        except UserError as error:
            self.may_pass |= isinstance(error, Passing)
            otherwise = f"{update_runtime()}. If that does not help, update the GPU driver."
            self.failures.append(f"{name}: {advise(error, otherwise, argument_names)}")
            return []
        if (device or 0) < len(gpus):
            return gpus
        if gpus:
            known = "; ".join(f"{argument_names.device} {gpu.index} is {gpu.gpu and gpu.gpu.name}" for gpu in gpus)
            self.failures.append(
                f"{name} has no device {device}, only {len(gpus)}: {argument_names.device} counts from 0. {known}."
            )
        elif library.wheel:
            self.absences.append(f"{name} lists no AMD GPU, or is an empty placeholder")
        else:
            self.failures.append(f"{name} lists no device. Check that the GPU and its driver are installed.")
        return []

    def numbered_as_in_hip(self, gpus: list[Provider], backend: Provider, lister: Lister) -> list[Provider]:
        """amdgpu-ep takes an adapter's number for HIP's. Where they differ, it runs on another GPU than it names."""
        try:
            in_hip = {gpu.adapter: gpu.hip_device for gpu in self.gpus_of(backend, lister)}
        except UserError:
            return gpus
        if not in_hip or any(gpu.gpu and gpu.gpu.adapter is None for gpu in gpus):
            return gpus
        for gpu in gpus:
            if gpu.adapter not in in_hip:
                self.unusable[gpu.adapter] = "HIP does not list it: MIGraphX needs RDNA 3 or newer, and AMD's driver."
            if gpu.index == self.first_device(gpu) and in_hip.get(gpu.adapter) != gpu.adapter:
                why = self.unusable.get(gpu.adapter, "HIP numbers the GPUs otherwise, so it would run on another.")
                self.failures.append(f"{gpu.library}, adapter {gpu.adapter}: {why}")
        return [gpu for gpu in gpus if in_hip.get(gpu.adapter) == gpu.adapter]

    def all_listed_gpus(self, chosen: Provider) -> tuple[Gpu, ...]:
        """Every GPU that a library has listed."""
        seen: dict[int, Gpu] = {}
        for found in (found for listing in self.listings.values() for found in listing):
            if not found.gpu:
                continue
            place = found.index if found.gpu.adapter is None else found.adapter
            used = (found.adapter, found.index) == (chosen.adapter, chosen.index)
            reason = None if used else self.unusable.get(found.adapter)
            earlier = seen.get(place, found.gpu)
            device = None if reason else found.index
            seen[place] = Gpu(found.gpu.name, found.gpu.adapter, found.gpu.arch or earlier.arch, device, used, reason)
            seen |= {m.adapter or 0: m._replace(reason="It is a mirror of another GPU.") for m in found.mirrors}
        return tuple(seen[place] for place in sorted(seen))


def find_built_in(wanted: DeviceRequest, no_plugin: str | None) -> Provider:
    argument_names, device = wanted.argument_names, wanted.device or 0
    traits = {"auto": BUILT_IN, "migraphx": BUILT_IN, "directml": DIRECTML}.get(wanted.provider)
    if traits and traits.ep_name in ort.get_available_providers():
        gpu = Gpu(f"GPU {device}", None, device=device, used=True)  # these providers list nothing
        return Provider(traits, index=device, device=gpu.name, gpus=(gpu,))
    if wanted.provider not in ("auto", "cpu"):
        build = f"onnxruntime-{wanted.provider}"
        why = no_plugin or f"this onnxruntime lacks it. To install {build} in its place, {change_runtime('', build)}"
        if wanted.provider == "migraphx" and sys.platform == "win32":
            why = f"Windows has MIGraphX only as AMD's plugin, so pass {argument_names.provider} amdgpu"
        hint = f"{argument_names.ep_library} takes a plugin's path"
        raise UserError(f"The provider '{wanted.provider}' is not available: {why}. {hint}.")
    if wanted.device:
        raise UserError(
            f"There is no device {wanted.device}: the CPU provider has one. {argument_names.device} counts from 0."
        )
    return Provider(CPU, device=processor(), fallback_reason=no_plugin)
