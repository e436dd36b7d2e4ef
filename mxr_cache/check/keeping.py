"""Keeping a mode's files in --out-dir, without touching anything of the user's."""

import json
import os
from contextlib import suppress
from pathlib import Path

from mxr_cache.system.files import list_files, rename

LEDGER = "written-by-mxr-cache-example.json"


def is_untouched(folder: Path) -> bool:
    """Whether an earlier run wrote this folder, and it is exactly as that left it."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        ledger = {name: tuple(facts) for name, facts in json.loads((folder / LEDGER).read_bytes()).items()}
        files = {name: facts for name, facts in list_files(folder).items() if name != LEDGER}
        return ledger == files and not folder.is_symlink()
    return False


def keep(folder: Path, out_dir: Path, needed: list[Path | None]) -> Path:
    """Move a mode's folder into --out-dir. It replaces an earlier run's, if that is untouched and not needed."""
    (folder / LEDGER).write_text(json.dumps(list_files(folder)), "ascii")
    target, number = out_dir / folder.name, 1
    while True:
        with suppress(OSError):
            if is_untouched(target) and not any(p and p.resolve().is_relative_to(target.resolve()) for p in needed):
                rename(target, folder.with_name(os.urandom(8).hex()))  # into this run's folder, which is removed
        try:
            if not os.path.lexists(target):
                return rename(folder, target)
        except OSError:
            if not os.path.lexists(target):  # otherwise another run took the name first
                raise
        number += 1
        target = out_dir / f"{folder.name}-{number}"
