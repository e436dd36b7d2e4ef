"""Public entry point: cached_session()."""

import os
from collections.abc import Iterable, Mapping

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.building.choosing import GpuChoice
from mxr_cache.building.request import Request, check_request
from mxr_cache.graph.model import check_dims
from mxr_cache.provider.search import Search
from mxr_cache.session.handle import CachedSession
from mxr_cache.session.shared import CpuOpener, SharedModel
from mxr_cache.session.sharing import shared_models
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
    pad: Mapping[str, Iterable[int]] | str | None = None,
) -> Session:
    """Open `model`, a path or bytes, and compile it only if the cache has no sound program for this model and setup.

    `cache_dir` defaults to MXR_CACHE_DIR, or else to a folder in the user's cache. `settings` holds attributes of
    SessionOptions that cannot shape the program, such as threads. `max_bytes` bounds all our entries in the folder.
    `only_if_cached` raises NotCached rather than compile. `timeout` is the seconds that one compile may take.
    `resident` is how many input shapes stay loaded. With wait=False the CPU answers until the GPU is ready. `pad` has
    the sizes to pad each named dimension to, or is "auto". The other keywords mean what the checker's flags mean; a
    dimension that is not in `dims` stays open.

    The logger "mxr_cache_example" reports hits and misses as INFO, and an uncached session or a move to the CPU as
    WARNING. Raises UserError for a bad model or argument, for an installed plugin that cannot work, and for a compile
    that crashes, fails or answers wrongly. With open dimensions the compiles, and so those errors, come in run().
    """
    request = check_request(**locals())
    try:
        return as_session(shared_models(os.getpid()).get(request, lambda: open_model(request)), request)
    except UserError as error:
        raise as_public(error) from None


def open_model(request: Request, choice: GpuChoice | None = None, tries: int = 3) -> SharedModel:
    """If the model changes while it is opened, start again."""
    choice, cpu = choice or GpuChoice(Search(request.wanted), request.options), CpuOpener.of(request)
    try:
        model = SharedModel(request, choice, cpu)
        check_dims(model.declared.dim_names, request.dims, KEYWORDS.dim)
        check_dims(model.signature.dim_names, request.pad, "`pad`")
        model.start(cpu)
        return model
    except ModelChanged:
        if tries == 1:
            raise
    return open_model(request, choice, tries - 1)


def as_session(model: SharedModel, request: Request) -> Session:
    """A provider that takes any shape, and never compiles unasked, needs nothing of ours around its session."""
    if request.wait and not model.scheduler.depends_on_shapes:
        return model.latest
    return CachedSession(model, CpuOpener.of(request), request.settings)
