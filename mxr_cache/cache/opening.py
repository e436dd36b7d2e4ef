"""The way in."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from onnxruntime import InferenceSession as Session

from mxr_cache.cache.attempt import Opened, open_cached, open_somehow
from mxr_cache.cache.entries import entries, read_manifest
from mxr_cache.cache.keys import provider_parts
from mxr_cache.cache.request import (
    HARMLESS_SETTINGS,
    Request,
    count_argument,
    mapping_argument,
    path_argument,
    settings_argument,
    word_argument,
)
from mxr_cache.children import Children, can_start_children
from mxr_cache.environment import child_environment
from mxr_cache.errors import KEYWORDS, UserError
from mxr_cache.files import temporary_folder
from mxr_cache.gpus import list_gpus
from mxr_cache.providers import AMDGPU_EP, LEVELS, PROVIDERS, Provider, Setup, Wish, make_setup
from mxr_cache.search import Search
from mxr_cache.sessions import placement
from mxr_cache.trial import TRIAL_SECONDS, list_in_child, prove_in_child, trial_of
from mxr_cache_example import Options

SetupMaker = Callable[[Provider], Setup]


def open_stored(request: Request, search: Search, setup_for: SetupMaker) -> tuple[Setup, Opened] | None:
    """An entry shows which library and GPU worked, so a hit needs no trial. Only the newest package counts."""
    if not search.plugins or search.plugins[0].traits.name != "amdgpu":
        return None
    stored = {manifest.key.get("provider") for manifest in map(read_manifest, entries(request.cache_dir)) if manifest}

    def list_if_stored(plugin: Provider) -> list[Provider]:
        """Register no library in vain: with two of AMD's in a process, device tensors fail."""
        with suppress(OSError):
            if not plugin.wheel and stored.isdisjoint(provider_parts(plugin)):
                return []
        return list_gpus(plugin)

    for gpu in search.candidates(search.plugins[0], list_if_stored):
        with suppress(Exception):  # whatever is wrong comes up again on the way to a compile
            setup = setup_for(gpu)
            return setup, open_cached(request, setup, build=False)
    return None


def choose_provider(search: Search, options: Options, compiles: bool) -> Provider:
    """The command's choice, with no more child processes than it needs."""
    alone = not can_start_children()

    def lister(plugin: Provider) -> list[Provider]:
        if alone or search.wish.device == 0 or plugin.traits.name != "amdgpu":
            return list_gpus(plugin)
        with temporary_folder() as scratch:  # amdgpu-ep is likely to fail here, so keep it out of this process
            return list_in_child(Children(scratch, child_environment(), TRIAL_SECONDS), plugin)

    def prove(gpu: Provider) -> None:
        if not (gpu.doubtful and compiles):
            return
        with temporary_folder() as scratch:
            if not alone:
                return prove_in_child(Children(scratch, child_environment(), TRIAL_SECONDS), options, gpu)
            if gpu.traits == AMDGPU_EP and gpu.adapter:
                raise UserError("amdgpu-ep can abort the process on this adapter, and no child process can try it")
            try:
                trial_of(gpu, options, scratch)()
            except Exception as error:
                raise UserError(str(error)) from error

    return search.choose(lister, prove)


def report_surprises(request: Request, setup: Setup, session: Session) -> None:
    """Warn of all that runs elsewhere, or otherwise, than the caller would think."""
    provider, placed = setup.provider, placement(session, setup.traits)
    for failure in provider.passed_over:
        request.log(logging.WARNING, f"Passed over {failure} Using {provider.library}")
    if provider.substitute:
        request.log(logging.WARNING, f"Running on device {provider.index}, {provider.device}: device 0 failed")
    for name in setup.options.keys() & HARMLESS_SETTINGS:
        request.log(logging.WARNING, f"{name} is no provider option: move it from `options` to `settings`")
    if placed.all_on_cpu:
        cure = "Some need every dimension given in `dims`"
        request.log(logging.WARNING, f"Running on the CPU: the provider took no node. {cure}. {placed}")
    elif placed.on_cpu:
        request.log(logging.WARNING, f"Running partly on the CPU: {placed}")


def cached_session(
    model: str | os.PathLike[str],
    cache_dir: str | os.PathLike[str],
    *,
    provider: str = "auto",
    ep_library: str | os.PathLike[str] | None = None,
    device: int = 0,
    options: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
    optimization: str = "all",
    settings: Mapping[str, object] | None = None,
    max_bytes: int | None = None,
    only_if_cached: bool = False,
) -> Session:
    """Open `model`, compiling it only if `cache_dir` has no intact program for exactly this model and setup.

    `settings` holds attributes of SessionOptions that cannot shape the program, such as threads. `max_bytes` bounds
    all our entries in the folder. `only_if_cached` raises NotCached rather than compile, here or from run(). The
    other keywords mean what the flags mean; a dimension that is not in `dims` stays open.

    If the cache cannot be used, the session is an uncached one. The logger "mxr_cache_example" reports hits and
    misses as INFO, and an uncached session or a move to the CPU as WARNING. Raises UserError for a bad model or
    argument, or an installed plugin that cannot work.
    """
    request = Request(
        path_argument("model", model),
        path_argument("cache_dir", cache_dir),
        {name: count_argument(f"dims[{name!r}]", size) for name, size in mapping_argument("dims", dims).items()},
        None if max_bytes is None else count_argument("max_bytes", max_bytes),
        bool(only_if_cached),
    )
    library = None if ep_library is None else path_argument("ep_library", ep_library)
    wish = Wish(word_argument("provider", provider, PROVIDERS), library, count_argument("device", device), KEYWORDS)
    given = {key: str(value) for key, value in mapping_argument("options", options).items()}
    level, attributes = word_argument("optimization", optimization, LEVELS), settings_argument(settings)

    def setup_for(chosen: Provider) -> Setup:
        return replace(make_setup(chosen, given, level), settings=attributes)

    search = Search(wish)
    found = open_stored(request, search, setup_for)
    if not found:
        setup = setup_for(choose_provider(search, given, compiles=not only_if_cached))
        if setup.provider.fallback_reason:
            request.log(logging.WARNING, f"Running on the CPU: {setup.provider.fallback_reason}")
        found = setup, open_somehow(request, setup)
    setup, opened = found
    report_surprises(request, setup, opened.session)
    return opened.session
