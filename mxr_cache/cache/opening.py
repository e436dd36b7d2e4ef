"""The way in."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.cache.choosing import choose_provider, open_stored
from mxr_cache.cache.fallback import open_somehow
from mxr_cache.cache.request import (
    HARMLESS_SETTINGS,
    Request,
    count_argument,
    mapping_argument,
    path_argument,
    seconds_argument,
    settings_argument,
    word_argument,
)
from mxr_cache.errors import KEYWORDS, public_errors
from mxr_cache.providers import LEVELS, PROVIDERS, Provider, Setup, Wish, make_setup
from mxr_cache.search import Search
from mxr_cache.sessions import placement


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


@public_errors()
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
    timeout: float | None = None,
    resident: int | None = None,
) -> Session:
    """Open `model`, compiling it only if `cache_dir` has no intact program for exactly this model and setup.

    `settings` holds attributes of SessionOptions that cannot shape the program, such as threads. `max_bytes` bounds
    all our entries in the folder. `only_if_cached` raises NotCached rather than compile, here or from run().
    `timeout` is the seconds that one compile may take. `resident` is how many input shapes stay loaded. The other
    keywords mean what the flags mean; a dimension that is not in `dims` stays open.

    If the cache cannot be used, the session is an uncached one. The logger "mxr_cache_example" reports hits and
    misses as INFO, and an uncached session or a move to the CPU as WARNING. Raises UserError for a bad model or
    argument, for an installed plugin that cannot work, and for a compile that crashes, fails or answers wrongly.
    With open dimensions the compiles, and so those errors, come in run().
    """
    request = Request(
        path_argument("model", model),
        path_argument("cache_dir", cache_dir),
        {name: count_argument(f"dims[{name!r}]", size) for name, size in mapping_argument("dims", dims).items()},
        None if max_bytes is None else count_argument("max_bytes", max_bytes),
        bool(only_if_cached),
        None if timeout is None else seconds_argument("timeout", timeout),
        None if resident is None else count_argument("resident", resident, least=1),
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
