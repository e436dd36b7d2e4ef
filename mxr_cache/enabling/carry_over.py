"""What a library has asked of its session, turned into a request to the cache."""

from dataclasses import replace
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions

from mxr_cache.building.request import HARMLESS_SETTINGS, Request
from mxr_cache.provider.sessions import CONFIG_ENTRY
from mxr_cache.provider.setup import AMDGPU_EP, LEVELS, MIGRAPHX_EP
from mxr_cache.system.errors import UserError

NOT_CARRIED_OVER = (
    "optimized_model_filepath",
    "execution_order",
    "use_deterministic_compute",
    "use_per_session_threads",
)
Calls = list[tuple[str, list[Any]]]  # on a SessionOptions, which cannot list what was added to it


class CannotCarryOver(UserError):
    """A library has asked for something that a cached session would drop."""


def asked_providers(providers: Any, provider_options: Any) -> dict[str, Any] | None:
    """The options by provider. None if onnxruntime is to say what is wrong with the arguments."""
    try:
        pairs: list[Any] = [(item, {}) if isinstance(item, str) else item for item in providers or ()]
        asked = {name: dict(options) for name, options in pairs}
        return asked | dict(zip(asked, provider_options, strict=True)) if provider_options else asked
    except (TypeError, ValueError):
        return None


def copy_of(settings: Any, calls: Calls) -> Any:
    """Of a SessionOptions that carry_over() has accepted. The library may change its own for the next session."""
    copy = SessionOptions()
    for name in (*HARMLESS_SETTINGS, "graph_optimization_level"):
        setattr(copy, name, getattr(settings, name))
    for method, arguments in calls:
        getattr(copy, method)(*arguments)
    return copy


def carry_over(
    request: Request, given: set[str], settings: Any, calls: Calls | None, asked: dict[str, Any], others: dict[str, Any]
) -> Request:
    """What the library has set. The keywords of enable() win, except over a dimension that it has pinned."""
    if calls is None:
        raise CannotCarryOver("its SessionOptions is older than enable(), so what it holds is unknown")
    options, dims, defaults = {}, {}, SessionOptions()
    dropped = [name for name in NOT_CARRIED_OVER if getattr(settings, name, None) != getattr(defaults, name, None)]
    dropped += [name for name, value in others.items() if value and name != "enable_fallback"]
    for method, arguments in calls:
        if method == "add_session_config_entry" and arguments[0].startswith(CONFIG_ENTRY):
            options[arguments[0]] = arguments[1]
        elif method == "add_session_config_entry":
            dropped.append(arguments[0])
        elif method == "add_free_dimension_override_by_name":
            dims[arguments[0]] = arguments[1]
        else:
            dropped.append(f"{method}()")
    for name in (MIGRAPHX_EP.ep_name, AMDGPU_EP.ep_name):
        harmless = {("device_id", str(request.wanted.device or 0)), ("profile", "migraphx")}
        dropped += [key for key, value in asked.get(name, {}).items() if (key, str(value)) not in harmless]
    levels = {getattr(ort.GraphOptimizationLevel, f"ORT_{name}"): level for level, name in LEVELS.items()}
    if settings.graph_optimization_level not in levels:
        dropped.append("graph_optimization_level")
    if dropped:
        raise CannotCarryOver(f"a cached session would drop {', '.join(dropped)}")
    return replace(
        request,
        options=options | request.options,
        dims=request.dims | dims,
        optimization=request.optimization if "optimization" in given else levels[settings.graph_optimization_level],
        settings={name: getattr(settings, name) for name in HARMLESS_SETTINGS} | request.settings,
    )
