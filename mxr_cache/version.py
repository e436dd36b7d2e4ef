"""The version of the package and the script."""

__version__ = "2.0.0"
