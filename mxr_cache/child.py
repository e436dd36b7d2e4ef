"""The other end of Children.call(): `python -m mxr_cache.child FOLDER` makes the call that is saved in the folder."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from mxr_cache.children import load_message, outcome_of, save_message


def parent_lives() -> bool:
    """If the parent is killed, our stdin closes, and SIGIO ends us even in native code. Windows has a job for that."""
    if sys.platform != "win32":
        import fcntl

        fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        with suppress(BlockingIOError):
            return bool(os.read(0, 1))
    return True


if __name__ == "__main__" and parent_lives():
    scratch = Path(sys.argv[1])
    save_message(scratch / "result", outcome_of(lambda: load_message(scratch / "call")()))
