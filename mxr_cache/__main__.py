"""`python -m mxr_cache` runs a command, or the checker."""

import sys

from mxr_cache import main

sys.exit(main())
