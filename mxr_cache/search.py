"""Choosing the library and the GPU."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

import onnxruntime as ort

from mxr_cache.advice import advise, change_runtime, update_runtime
from mxr_cache.discovery import find_plugins, libraries_of
from mxr_cache.environment import processor
from mxr_cache.errors import UserError
from mxr_cache.providers import BUILT_IN, CPU, DIRECTML, Provider, Wish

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
                    failed_trial, why = True, advise(error, "Update the GPU driver.", self.wish.words)
                    self.failures.append(f"{gpu.library}, adapter {gpu.adapter}: {why}")
        if self.failures:
            what = "The plugin" if self.wish.library else "AMD's plugin is installed but"
            raise UserError(f"{what} cannot be used with onnxruntime {ort.__version__}. {' '.join(self.failures)}")
        absences = "; ".join(dict.fromkeys(self.absences))
        return find_built_in(self.wish, f"no AMD plugin found: {absences}" if absences else None)

    def candidates(self, plugin: Provider, lister: Lister) -> Iterator[Provider]:
        """The wished GPU on each of the plugin's libraries. Only device 0 may then give way to the others."""
        device, words, others = self.wish.device, self.wish.words, []
        try:
            libraries = libraries_of(plugin, words)
        except UserError as error:
            self.failures.append(str(error))
            return
        for library in libraries:
            name = library.library or library.wheel
            try:
                gpus = lister(library)
            except UserError as error:
                otherwise = f"{update_runtime()}. If that does not help, update the GPU driver."
                self.failures.append(f"{name}: {advise(error, otherwise, words)}")
                continue
            if device < len(gpus):
                yield gpus[device]
                others += gpus[1:]
            elif gpus:
                self.failures.append(f"{name} has no device {device}, only {len(gpus)}: {words.device} counts from 0.")
            elif library.wheel:
                self.absences.append(f"{name} lists no AMD GPU, or is an empty placeholder")
            else:
                self.failures.append(f"{name} lists no device. Check that the GPU and its driver are installed.")
        if device == 0 and plugin.traits.name == "amdgpu":
            yield from (replace(gpu, substitute=True) for gpu in others)


def find_built_in(wish: Wish, no_plugin: str | None) -> Provider:
    words = wish.words
    traits = {"auto": BUILT_IN, "migraphx": BUILT_IN, "directml": DIRECTML}.get(wish.provider)
    if traits and traits.ep_name in ort.get_available_providers():
        return Provider(traits, index=wish.device, device=f"GPU {wish.device}")
    if wish.provider not in ("auto", "cpu"):
        build = f"onnxruntime-{wish.provider}"
        why = no_plugin or f"this onnxruntime lacks it. To install {build} in its place, {change_runtime('', build)}"
        if wish.provider == "migraphx" and sys.platform == "win32":
            why = f"Windows has MIGraphX only as AMD's plugin, so pass {words.provider} amdgpu"
        hint = f"{words.ep_library} takes a plugin's path"
        raise UserError(f"The provider '{wish.provider}' is not available: {why}. {hint}.")
    if wish.device:
        raise UserError(f"There is no device {wish.device}: the CPU provider has one. {words.device} counts from 0.")
    return Provider(CPU, device=processor(), fallback_reason=no_plugin)
