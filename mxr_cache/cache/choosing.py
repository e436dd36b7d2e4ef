"""Choosing the library and the GPU for an application, with no more child processes than that needs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mxr_cache.cache.entries import Facts, entries, read_facts, read_manifest
from mxr_cache.cache.fallback import open_cached
from mxr_cache.cache.keys import model_part, provider_parts
from mxr_cache.cache.loading import Opened
from mxr_cache.cache.lookup import real_model
from mxr_cache.cache.request import Request
from mxr_cache.children import Failure, NoChild, outcome_of, unseen_children
from mxr_cache.discovery import libraries_of, library_of
from mxr_cache.environment import child_environment
from mxr_cache.errors import KEYWORDS, UserError
from mxr_cache.files import T, Watch
from mxr_cache.gpus import list_all_gpus, list_gpus
from mxr_cache.providers import AMDGPU_EP, MIGRAPHX_EP, Provider, Setup
from mxr_cache.search import Search
from mxr_cache.trial import TRIAL_SECONDS, trial_of
from mxr_cache_example import Options

SetupMaker = Callable[[Provider], Setup]


def apart(call: Callable[[], T], not_here: str | None) -> T:
    """Make a call in a child, or failing that in this process, unless there is a reason why not."""
    try:
        with unseen_children(child_environment(), TRIAL_SECONDS, KEYWORDS._replace(timeout="its limit of")) as children:
            result = children.call_in_child(call, "")
    except NoChild:
        result = Failure(f"{not_here}, and no child process can try it") if not_here else outcome_of(call)
    if isinstance(result, Failure):
        raise UserError(f"{result.text}.")
    return result


def list_apart(plugin: Provider) -> list[Provider]:
    """A library of AMD's that this process has loaded stays loaded, and decides which GPUs it sees."""
    if plugin.traits.name != "amdgpu":
        return list_gpus(plugin)
    return apart(partial(list_gpus, plugin), None if plugin.visible is None else "HIP has chosen its GPUs")


def prove_apart(options: Options, gpu: Provider) -> None:
    if gpu.doubtful and gpu.traits.name == "amdgpu":
        is_risky = gpu.traits == AMDGPU_EP and gpu.adapter
        apart(trial_of(gpu, options), "amdgpu-ep can abort the process on this adapter" if is_risky else None)


def choose_provider(search: Search, options: Options, compiles: bool) -> Provider:
    return search.choose(list_apart, partial(prove_apart, options) if compiles else lambda _: None)


def open_stored(request: Request, search: Search, setup_for: SetupMaker) -> tuple[Setup, Opened] | None:
    """An entry shows which library and GPU worked, so a hit needs no trial. Only the newest package counts."""
    if not search.plugins or search.plugins[0].traits.name != "amdgpu":
        return None
    stored = [(entry, manifest) for entry in entries(request.cache_dir) if (manifest := read_manifest(entry))]
    watch, plugin = Watch(), search.plugins[0]
    with suppress(Exception):  # whatever is wrong comes up again on the way to a compile
        libraries = libraries_of(replace(plugin, library=library_of(plugin)), KEYWORDS) if stored else []
        for library in libraries:
            parts, version = provider_parts(library), model_part(real_model(request.model), watch)
            ours = [e for e, m in stored if m.key.get("provider") in parts and m.key.get("model") == version]
            with suppress(UserError):
                for gpu in stored_gpus(library, search.wish.device, list(map(read_facts, ours))):
                    with suppress(Exception):
                        setup = setup_for(gpu)
                        return setup, open_cached(request, setup, watch, may_build=False)
    return None


def stored_gpus(library: Provider, device: int, facts: list[Facts | None]) -> list[Provider]:
    """Those that the entries may be for. Register no library in vain: with two of AMD's, device tensors fail."""
    route = next((fact for fact in facts if fact and fact.wish == device), None)
    if not route and None not in facts:
        return []
    if route and library.traits == MIGRAPHX_EP and (route.visible is not None or route.hip_device == 0):
        listed = list_gpus(replace(library, visible=route.visible))  # HIP's first GPU is never dropped
        same = [gpu for gpu in listed if gpu.adapter == route.adapter][:1]
        return [replace(gpu, index=route.index, substitute=route.index != device) for gpu in same]
    # A reboot can make the back end drop any other, and then only a new process could be shown it.
    in_doubt = library.traits == MIGRAPHX_EP and (route or device)
    gpus = list_all_gpus(library, list_apart) if in_doubt else list_gpus(library)
    return gpus[device : device + 1] + [replace(gpu, substitute=True) for gpu in gpus[1:] if device == 0]
