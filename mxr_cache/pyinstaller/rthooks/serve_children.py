"""Runs before a frozen application's own code. Started as our child or builder, it serves as that and ends."""

import sys

sys.mxr_cache_serves_children = True  # type: ignore[attr-defined]
if sys.argv[1:2] == ["--mxr-cache-child"]:
    from mxr_cache.building import builder
    from mxr_cache.system import process

    (builder if sys.argv[2:] == [builder.__name__] else process).serve()
    sys.exit(0)
