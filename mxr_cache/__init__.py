"""cached_session(), a cache of compiled models that an application can ship on, and main(), the checker.

Both stand on the recipes in mxr_cache_example.py, which must lie beside this folder under that name.
"""

from mxr_cache.cache.opening import cached_session
from mxr_cache.errors import NotCached, UserError
from mxr_cache.recipes import with_dml_export, with_optimized_model
from mxr_cache_example import __version__, demo, open_session, with_cache_dir, with_env_var, with_epcontext

__all__ = [
    "NotCached", "UserError", "__version__", "cached_session", "demo", "main", "open_session",
    "with_cache_dir", "with_dml_export", "with_env_var", "with_epcontext", "with_optimized_model",
]  # fmt: skip


def main(argv: list[str] | None = None) -> int:
    """Run the checker with these flags, or else the command line's. Returns its exit code."""
    from mxr_cache.check.cli import run_command  # an application that only caches need not import the checker

    return run_command(argv)
