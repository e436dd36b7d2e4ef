"""Runs before a frozen application's own code. Started as our child, the application makes the call and ends."""

import sys

sys.mxr_cache_serves_children = True  # type: ignore[attr-defined]
if sys.argv[1:] == ["--mxr-cache-child"]:
    from mxr_cache.system.process import serve

    serve()
    sys.exit(0)
