"""Public entry point: cached_session()."""

import os
from collections.abc import Callable, Iterable, Mapping

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.building.choosing import GpuChoice
from mxr_cache.building.request import Request, check_request
from mxr_cache.graph.model import Signature, check_dims
from mxr_cache.provider.advice import advise
from mxr_cache.provider.setup import Provider
from mxr_cache.session.background import BackgroundRunner
from mxr_cache.session.fallback import FallbackRunner
from mxr_cache.session.handle import CachedSession
from mxr_cache.session.lookup import Lookup
from mxr_cache.session.runner import Runner
from mxr_cache.system.errors import KEYWORDS, ModelChanged, UserError, as_public


def cached_session(
    model: str | os.PathLike[str] | bytes,
    cache_dir: str | os.PathLike[str] | None = None,
    *,
    provider: str = "auto",
    ep_library: str | os.PathLike[str] | None = None,
    device: int | None = None,
    options: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
    optimization: str = "all",
    settings: Mapping[str, object] | None = None,
    max_bytes: int | None = None,
    only_if_cached: bool = False,
    timeout: float | None = None,
    resident: int | None = None,
    wait: bool = True,
    pad: Mapping[str, Iterable[int]] | None = None,
) -> Session:
    """Open `model`, a path or bytes, and compile it only if the cache has no sound program for this model and setup.

    `cache_dir` defaults to MXR_CACHE_DIR, or else to a folder in the user's cache. `settings` holds attributes of
    SessionOptions that cannot shape the program, such as threads. `max_bytes` bounds all our entries in the folder.
    `only_if_cached` raises NotCached rather than compile. `timeout` is the seconds that one compile may take.
    `resident` is how many input shapes stay loaded. With wait=False the CPU answers until the GPU is ready. `pad` has
    the sizes to pad each named dimension to. The other keywords mean what the checker's flags mean; a dimension that
    is not in `dims` stays open.

    The logger "mxr_cache_example" reports hits and misses as INFO, and an uncached session or a move to the CPU as
    WARNING. Raises UserError for a bad model or argument, for an installed plugin that cannot work, and for a compile
    that crashes, fails or answers wrongly. With open dimensions the compiles, and so those errors, come in run().
    """
    request = check_request(**locals())
    try:
        return as_session(open_runner(request, GpuChoice(request.wanted, request.options)))
    except UserError as error:
        raise as_public(error) from None


def open_runner(request: Request, choice: GpuChoice | None, provider: Provider | None = None) -> Runner:
    """If the model changes while it is opened, start again."""

    def attempt() -> Runner:
        lookup = Lookup(request, choice, provider)
        if request.dims:
            check_dims(lookup.declared.dim_names, request.dims, KEYWORDS.dim)
        runner = make_runner(lookup)
        check_dims(lookup.signature.dim_names, request.pad, "`pad`")
        runner.start()
        lookup.source.watch.require_unchanged()
        return runner

    for _ in range(2):
        try:
            return attempt()
        except ModelChanged:
            continue
    return attempt()


def make_runner(lookup: Lookup, open_on_cpu: Callable[[], Session] | None = None) -> Runner:
    """With `open_on_cpu`, the session that it opens answers whatever the cache refuses."""
    if lookup.request.wait:
        return FallbackRunner(lookup, open_on_cpu) if open_on_cpu else Runner(lookup)
    runner = BackgroundRunner(lookup, open_on_cpu)
    if not (lookup.source.known or lookup.request.dims):  # the CPU is needed anyway, and importing onnx is slow
        try:
            lookup.signature = Signature.of(runner.on_cpu())
        except UserError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            lookup.source.model  # noqa: B018 (parsing names what is wrong with a model)
            why = advise(error, "Use wait=True.", KEYWORDS)
            raise UserError(f"With wait=False the CPU answers first, and it cannot open the model: {why}") from error
    return runner


def as_session(runner: Runner) -> Session:
    """A provider that takes any shape, and never compiles unasked, needs nothing of ours around its session."""
    if runner.request.wait and not runner.lookup.has_shapes:
        return runner.resident[()].session
    return CachedSession(runner)
