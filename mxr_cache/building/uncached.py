"""A session that no entry can serve. It compiles in this process, and is compared with the CPU here too."""

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.building.catalog import Catalog
from mxr_cache.building.request import Request
from mxr_cache.building.verify import Verified, Verifier
from mxr_cache.graph.feeds import Inputs
from mxr_cache.graph.model import ModelFile, describe_model
from mxr_cache.provider.advice import advise
from mxr_cache.provider.sessions import open_in, placement
from mxr_cache.provider.setup import CPU
from mxr_cache.system.errors import Uncacheable, UserError
from mxr_cache.system.failure import CALLERS_MISTAKES


def open_uncached(request: Request, catalog: Catalog, inputs: Inputs, why: Uncacheable) -> tuple[Session, Verified]:
    if request.must_store:
        raise UserError(f"The program cannot be stored: {advise(why)}") from None
    untimed = ", and `timeout` is not enforced" if request.timeout else ""
    here = f" It compiles in this process{untimed}." if catalog.setup.traits != CPU or untimed else ""
    if catalog.why_uncached != str(why):
        request.warn(f"Not cached: {advise(why, argument_names=request.argument_names)}{here}")
    catalog.why_uncached = str(why)
    catalog.compiles += 1
    return catalog.source.use(lambda file: open_and_verify(request, catalog, file, inputs))


def open_and_verify(request: Request, catalog: Catalog, file: ModelFile, inputs: Inputs) -> tuple[Session, Verified]:
    setup, verified = catalog.setup, Verified()
    verifier = Verifier.of(setup, catalog.source.model, file, request.dims, inputs)
    try:
        session = open_in(None, None, setup, file, request.dims)
        if setup.traits != CPU and not (placed := placement(session, setup.traits)).all_on_cpu:
            verifier.require_fit(placed)
            verified = verifier.verify(session)
    except Exception as error:  # the provider's errors have no common base
        if isinstance(error, UserError) or (inputs.feed and isinstance(error, CALLERS_MISTAKES)):
            raise
        why = next(iter(verifier.unfit.reasons.values()), None) or advise(error, argument_names=request.argument_names)
        raise UserError(f"The model {describe_model(request.model)} fails, even with no cache: {why}") from error
    if verified.doubt:
        request.warn(f"Not fully checked: {verified.doubt}")
    return session, verified
