"""With this folder on PYTHONPATH, every Python process gets the stand-in, the script's children included."""

import amd_standin

amd_standin.install()
