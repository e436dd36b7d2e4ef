"""The version of the package and the script."""

__version__ = "3.0.0"
