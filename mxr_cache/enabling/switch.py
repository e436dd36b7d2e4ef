"""enable(): every new InferenceSession of the process runs on the AMD GPU, through the cache."""

import os
from collections.abc import Iterable
from typing import Any

from mxr_cache.provider.machine import why_no_amd_gpu
from mxr_cache.system.errors import log

FROM_COMMAND_LINE: dict[str, Any] = {}  # the flags of `run`, which win over the program's own calls


def enable(
    cache_dir: str | os.PathLike[str] | None = None,
    *,
    models: Iterable[str] | None = None,
    wait: bool = False,
    **keywords: Any,
) -> None:
    """From now on, run each new InferenceSession that asks for the CPU, for MIGraphX or for nothing on the AMD GPU.

    It takes the keywords of cached_session(), and `pad` defaults to "auto". `models` has patterns for the model's path,
    as in Path.match(). A later call adds to the earlier ones, and wins where both match. With no AMD GPU, or with
    MXR_CACHE_DISABLE=1, it changes nothing.
    """
    if why := switch_on(cache_dir, models, wait, keywords):
        log.info("enable() does nothing: %s", why)


def switch_on(cache_dir: Any, models: Any, wait: bool, keywords: dict[str, Any]) -> str | None:
    """Returns why not, if it does nothing."""
    if why := why_disabled():
        return why
    keywords = keywords | FROM_COMMAND_LINE
    cache_dir, wait = keywords.pop("cache_dir", cache_dir), keywords.pop("wait", wait)
    has_arguments = cache_dir is not None or models is not None or keywords  # those are checked on every PC
    if not has_arguments and (why := why_no_amd_gpu()):
        return why
    from mxr_cache.enabling.interception import add_rule

    return add_rule(cache_dir, models, wait, keywords)


def why_disabled() -> str | None:
    value = os.environ.get("MXR_CACHE_DISABLE", "").strip().strip("\"'").lower()
    return None if value in ("", "0", "false", "no", "off") else "MXR_CACHE_DISABLE is set. Unset it to use the GPU"
