"""A cache of compiled models that an application can ship on, the caching recipes, and the checker."""

import importlib
from typing import TYPE_CHECKING

from mxr_cache.enabling.switch import enable
from mxr_cache.system.errors import NotCached, UserError
from mxr_cache.version import __version__

if TYPE_CHECKING:  # PyInstaller, too, finds these modules here
    from mxr_cache.cli.main import main
    from mxr_cache.provider.modes import open_session
    from mxr_cache.provider.recipes import (
        with_cache_dir,
        with_dml_export,
        with_env_var,
        with_epcontext,
        with_optimized_model,
    )
    from mxr_cache.session.opening import cached_session

__all__ = [
    "NotCached", "UserError", "__version__", "cached_session", "enable", "main", "open_session",
    "with_cache_dir", "with_dml_export", "with_env_var", "with_epcontext", "with_optimized_model",
]  # fmt: skip
_HOMES = {"cached_session": "session.opening", "main": "cli.main", "open_session": "provider.modes"}


def __getattr__(name: str) -> object:
    """Each is imported at its first use, so that enable() costs next to nothing on a PC with no AMD GPU."""
    if name not in __all__:
        raise AttributeError(f"module 'mxr_cache' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mxr_cache.{_HOMES.get(name, 'provider.recipes')}"), name)
