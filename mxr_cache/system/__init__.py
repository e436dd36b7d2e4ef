"""Errors, files, locks, temporary folders and child processes. It knows no model and no provider."""
