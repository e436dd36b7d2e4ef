"""Our PyInstaller hook, which lets a frozen application compile in a child process."""

from pathlib import Path


def hook_dirs() -> list[str]:
    """PyInstaller finds this through the package's entry point."""
    return [str(Path(__file__).parent)]
