"""`python -m mxr_cache` runs the checker."""

import sys

from mxr_cache import main

sys.exit(main())
