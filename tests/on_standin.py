"""Run the script on the stand-in for AMD's plugin, with the same flags. No GPU is needed, and none is measured."""

import subprocess
import sys
import tempfile
from pathlib import Path

from support.harness import SCRIPT, environment, standin

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        backend = standin(Path(folder))
        command = [sys.executable, SCRIPT, "--ep-library", backend.library, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=environment(backend.env)).returncode)
