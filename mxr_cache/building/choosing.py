"""Choosing the library and the GPU for an application, with no more child processes than that needs."""

import copy
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from mxr_cache.provider.discovery import libraries_of, library_of
from mxr_cache.provider.environment import Options, child_environment
from mxr_cache.provider.gpus import default_device, list_all_gpus, list_gpus
from mxr_cache.provider.identity import plugin_checksums
from mxr_cache.provider.machine import may_have_several_radeons
from mxr_cache.provider.search import Search
from mxr_cache.provider.setup import AMDGPU_EP, MIGRAPHX_EP, Provider
from mxr_cache.provider.trial import TRIAL_SECONDS, trial_of
from mxr_cache.store.entry import Entry, Route
from mxr_cache.system.errors import KEYWORDS, Passing, UserError
from mxr_cache.system.process import Children, NoChild, T


def application_children() -> Children:
    return Children(child_environment(), TRIAL_SECONDS, "its limit of")


def require(children: Children, call: Callable[[], T], what: str, why_not_here: str | None) -> T:
    """With a reason why not, the call is never made in this process."""

    def refuse(_: NoChild) -> NoReturn:
        raise UserError(f"{why_not_here}, and no child process can try it.")

    return (replace(children, without_child=refuse) if why_not_here else children).require(call, what)


def list_in_child(children: Children, plugin: Provider) -> list[Provider]:
    """A library of AMD's that this process has loaded stays loaded, and decides which GPUs it sees."""
    why_not_here = None if plugin.visible is None else "HIP has chosen its GPUs"
    return require(children, partial(list_gpus, plugin), "loading the plugin", why_not_here)


def try_in_child(children: Children, options: Options, gpu: Provider) -> None:
    if gpu.traits.name == "amdgpu":
        is_risky = gpu.traits == AMDGPU_EP and gpu.adapter
        why_not_here = "amdgpu-ep can abort the process on this adapter" if is_risky else None
        require(children, trial_of(gpu, options), "trying the GPU", why_not_here)


class GpuChoice:
    """The search for a provider, which is made once however many sessions ask for it."""

    def __init__(self, search: Search, options: Options) -> None:
        self.search, self.options = search, options
        self.outcome: Provider | UserError | None = None
        self.locks: dict[int, threading.Lock] = {}  # by process, since a fork may inherit a held lock

    def provider(self) -> Provider:
        """With a plugin, this takes a child process or more. Raises UserError."""
        with self.locks.setdefault(os.getpid(), threading.Lock()):
            try:
                self.outcome = self.outcome or copy.deepcopy(self.search).choose(self.list_gpus, self.try_gpu)
            except Passing:
                raise
            except UserError as error:
                self.outcome = error
        if isinstance(self.outcome, UserError):
            raise UserError(self.outcome)
        return self.outcome

    def list_gpus(self, plugin: Provider) -> list[Provider]:
        return list_in_child(application_children(), plugin) if plugin.traits.name == "amdgpu" else list_gpus(plugin)

    def try_gpu(self, gpu: Provider) -> None:
        if gpu.doubtful:
            try_in_child(application_children(), self.options, gpu)

    def known_provider(self, entries: Iterable[Entry]) -> Provider | None:
        """None where only a search with child processes can tell."""
        if not self.search.plugins or isinstance(self.outcome, Provider):
            return self.provider()
        return remembered_gpu(self.search, entries)


def route_to(gpu: Provider) -> Route | None:
    """None also where the next start should try the GPU again that was passed over."""
    if gpu.traits.name != "amdgpu" or not gpu.library or gpu.is_stopgap:
        return None
    wanted = gpu.index if gpu.substitute_for is None else gpu.substitute_for
    place = gpu.index, gpu.adapter, gpu.position, gpu.hip_device, gpu.visible
    return Route(wanted, gpu.library.name, *place, gpu.default_device)


def may_serve(route: Route, device: int | None) -> bool:
    """Only the default and device 0 accept a substitute. Release 2.0 stored one after a passing fault too."""
    if route.number != route.wanted and route.default_device is None:
        return device is None  # follow() then takes it only if it is the default itself
    if device is None:
        return route.default_device in (None, route.wanted)
    return route.wanted == device and device in (0, route.number)


def remembered_gpu(search: Search, entries: Iterable[Entry]) -> Provider | None:
    """An entry shows which library and GPU worked, so a hit needs no search. Only the newest package counts."""
    if not search.plugins or search.plugins[0].traits.name != "amdgpu":
        return None
    plugin, device, tried = search.plugins[0], search.wanted.device, set()
    routes = [(entry.manifest.route, entry.manifest.key.setup) for entry in entries if entry.manifest.route]
    if device is None:  # an older entry of adapter 0 is the likeliest to register a library in vain
        routes.sort(key=lambda pair: (pair[0].default_device is None, pair[0].wanted == 0))
    for route, stored in routes:
        if not may_serve(route, device) or (route, str(stored["plugin"])) in tried:
            continue
        tried.add((route, str(stored["plugin"])))
        with suppress(UserError, ImportError, OSError):  # whatever is wrong comes up again in the search
            for library in libraries_of(replace(plugin, library=library_of(plugin), wheel=None), KEYWORDS):
                is_same = library.library and library.library.name == route.library
                if is_same and plugin_checksums(library) == stored["plugin"]:
                    gpu = follow(route, library, device)
                    if gpu and str(gpu.device) in stored["device"]:
                        return gpu
    return None


def follow(route: Route, library: Provider, device: int | None) -> Provider | None:
    """Register no library in vain: with two of AMD's in one process, device tensors fail."""
    may_be_dropped = route.visible is None and route.hip_device  # by a reboot, as any GPU but HIP's first may be
    is_unranked = device is None and route.default_device is None  # so only a list of every GPU can rank it
    may_hide_a_card = is_unranked and (route.number or route.visible is not None or may_have_several_radeons())
    if library.traits == MIGRAPHX_EP and (may_be_dropped or may_hide_a_card):
        gpus = list_all_gpus(library, partial(list_in_child, application_children()))
    else:
        gpus = list_gpus(replace(library, visible=route.visible))
    if is_unranked and default_device(gpus) != route.number:
        return None
    substitute_for = None if route.number == route.wanted else route.wanted
    if device is None and substitute_for is None:  # a card may have been added since
        gpus = [gpu for gpu in gpus if gpu.is_card] or gpus
    for gpu in gpus:
        is_same = gpu.adapter == route.adapter if gpu.gpu and gpu.gpu.adapter is not None else gpu.index == route.number
        if is_same:
            if gpu.traits == AMDGPU_EP and gpu.position not in (0, route.position):
                # Releases before 2610 serve only the GPU that they list first.
                try_in_child(application_children(), {}, gpu)
            return replace(gpu, index=route.number, default_device=route.default_device, substitute_for=substitute_for)
    return None
