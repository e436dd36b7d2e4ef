"""Opening a model on a chosen provider: from the cache, or else through a scratch folder, or else without."""

import logging

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.advice import advise
from mxr_cache.cache.building import build
from mxr_cache.cache.loading import Opened, find
from mxr_cache.cache.lookup import Lookup, real_model
from mxr_cache.cache.request import Request
from mxr_cache.cache.runner import Runner
from mxr_cache.cache.session import PooledSession
from mxr_cache.cache.shelves import Loader, NoShelf
from mxr_cache.cache.source import Source
from mxr_cache.errors import KEYWORDS, ModelChanged, NotCached, Uncacheable, UserError
from mxr_cache.files import Watch
from mxr_cache.model import Model, check_dims, read_source_model
from mxr_cache.providers import CPU, Setup
from mxr_cache.sessions import open_in, shapes_can_vary


def open_cached(request: Request, setup: Setup, watch: Watch | None = None, may_build: bool = True) -> Opened:
    """Load or build the entry, and start again if the model changes meanwhile."""
    for earlier in (watch, None, None):
        watch = earlier or Watch()
        try:
            # The CPU loads about as fast as we hash. MIGraphX must not guess: it could compile into the wrong entry.
            if setup.traits == CPU and (opened := find(Lookup(request, setup, watch, guess=True))):
                return opened
            lookup = Lookup(request, setup, watch)
            if opened := find(lookup):
                return opened
            if may_build and not request.only_if_cached:
                return build(lookup)
            raise NotCached(f"{request.model} is not cached: {lookup.why_missing()}.")
        except Exception as error:
            if not (watch.moved() or isinstance(error, ModelChanged)):
                raise
    raise Uncacheable("the model changed while it was being opened, three times over")


def open_somehow(request: Request, setup: Setup) -> Opened:
    try:
        return open_cached(request, setup)
    except UserError:
        raise
    except Exception as error:  # the provider's errors have no common base
        why, is_the_folder = advise(error, words=KEYWORDS), isinstance(error, OSError)
    model = read_source_model(real_model(request.model), setup.data_folder)
    check_dims(model, request.dims, KEYWORDS)
    if request.only_if_cached:
        raise NotCached(f"{request.model} is not cached: {why}")
    if is_the_folder and setup.traits != CPU:
        request.log(logging.WARNING, f"Not cached: {why}")
        try:
            return Opened(open_cached(request.in_scratch(), setup).session, hit=False, why_uncached=why)
        except UserError:
            raise
        except Exception as error:
            why = advise(error, words=KEYWORDS)
    untimed = ", and `timeout` is not enforced" if request.timeout else ""
    here = f" It compiles in this process{untimed}." if setup.traits != CPU or untimed else ""
    request.log(logging.WARNING, f"Not cached: {why}{here}")
    return Opened(open_uncached(request, setup, model), hit=False, why_uncached=why)


def open_uncached(request: Request, setup: Setup, model: Model) -> Session:
    watch = Watch()
    shelf = NoShelf(request, setup, Source(model.path, model.data, watch, setup.data_folder))
    weights = Watch(*shelf.source.data.values())
    try:
        session = open_in(None, None, setup, model.path, request.dims)
    except Exception as error:
        why = advise(error, words=KEYWORDS)
        raise UserError(f"{request.model} cannot be opened, even with no cache: {why}") from error
    watch.require_same()
    if setup.traits.cache_option and shapes_can_vary(session, setup.traits):
        return PooledSession(Runner(shelf, shelf, Loader(session, weights)))
    shelf.check(session, None)
    return session
