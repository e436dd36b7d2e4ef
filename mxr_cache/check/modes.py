"""Which modes to run, and which cannot work for a model."""

from mxr_cache.check.measure import Job, Start
from mxr_cache.graph.model import PROTOBUF_LIMIT, Model
from mxr_cache.provider.advice import get_migraphx
from mxr_cache.provider.modes import DEFAULT_MODES, MODES, Mode
from mxr_cache.provider.setup import Traits
from mxr_cache.system.errors import Symptom, symptoms
from mxr_cache.system.failure import Failure
from mxr_cache.system.files import matching


def modes_of(traits: Traits) -> list[str]:
    return [*traits.recipes, "safe"] if traits.cache_mode else [*traits.recipes]


def mode_of(name: str, traits: Traits) -> Mode:
    return MODES[traits.cache_mode if name == "safe" and traits.cache_mode else name]


def choose_modes(asked: list[str], traits: Traits, audit: bool) -> list[str]:
    names = [mode for name in asked for mode in (modes_of(traits) if name == "all" else [name])]
    if not names and not audit:
        names = list(DEFAULT_MODES)
        if not traits.recipes.keys() & DEFAULT_MODES:
            names += traits.recipes
    return list(dict.fromkeys(names))


def ruled_out(name: str, job: Job, model: Model, fresh: Start | None) -> str | None:
    """Why a mode cannot work here, if it cannot. More is known once the fresh compile has run."""
    traits, inputs = job.setup.traits, [spec for spec in model.inputs if spec.required]
    if name not in modes_of(traits):
        lack = f"the provider '{traits.name}' lacks this mode. It has: {', '.join(modes_of(traits))}."
        return f"{lack} {get_migraphx()}." if job.setup.provider.fallback_reason else lack
    if traits.is_migraphx and name != "safe" and (loops := sorted(model.operators & {"Loop", "Scan"})):
        why = f"MIGraphX saves a {loops[0]} wrongly: it is right when fresh, and wrong once loaded"
        return f"{why}. Unroll it, or use the CPU."
    mode = mode_of(name, traits)
    if not mode.context:
        return None
    instead = "Use cache_dir." if traits.is_migraphx else "Export the model with named or fixed dimensions."
    for spec in inputs:
        if spec.dims is None or any(not isinstance(dim, int) and dim not in job.dims for dim in spec.dims):
            return f"EPContext needs fixed shapes, and '{spec.name}' has a dimension with no name to pin. {instead}"
        if traits.is_migraphx and spec.dims == ():
            return f"AMD's EPContext cannot take the scalar input '{spec.name}'. {instead}"
    if mode.embedded and model.size >= PROTOBUF_LIMIT:
        return "the model is over 2 GB, which is the most that one ONNX file holds. Use epcontext."
    if traits.is_migraphx and fresh and fresh.placed.partitions > 1:
        return f"the model is in {fresh.placed.partitions} partitions, and AMD's EPContext loads only one. {instead}"
    return None


def shapes_depend_on_data(cold: Start | Failure) -> bool:
    """Of an EPContext start on AMD's plugin. Newer releases refuse; older ones name a program that they never wrote."""
    if isinstance(cold, Failure):
        return Symptom.OPEN_SHAPES in symptoms(cold.text)
    return bool(cold.placed.on_provider and cold.placed.on_cpu and not matching(cold.created, "*.mxr"))
