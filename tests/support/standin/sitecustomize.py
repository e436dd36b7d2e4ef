"""With this folder on PYTHONPATH, every Python process gets the stand-in, the script's children included."""

import amd_standin
import standin_windows

amd_standin.install()
standin_windows.install()
