"""A cache of compiled models that an application can ship on, the caching recipes, and the checker."""

from mxr_cache.enabling.interception import enable
from mxr_cache.provider.modes import open_session
from mxr_cache.provider.recipes import (
    with_cache_dir,
    with_dml_export,
    with_env_var,
    with_epcontext,
    with_optimized_model,
)
from mxr_cache.session.opening import cached_session
from mxr_cache.system.errors import NotCached, UserError
from mxr_cache.version import __version__

__all__ = [
    "NotCached", "UserError", "__version__", "cached_session", "enable", "main", "open_session",
    "with_cache_dir", "with_dml_export", "with_env_var", "with_epcontext", "with_optimized_model",
]  # fmt: skip


def main(argv: list[str] | None = None) -> int:
    """Run the checker or a command with these arguments, or else the command line's. Returns the exit code."""
    from mxr_cache.cli.main import run  # an application that only caches need not import the checker

    return run(argv)
