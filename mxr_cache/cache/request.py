"""The arguments of cached_session(), checked."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from mxr_cache.errors import UserError, log, printable
from mxr_cache.files import Scratch, absolute

HARMLESS_SETTINGS = (
    "intra_op_num_threads", "inter_op_num_threads", "execution_mode", "enable_cpu_mem_arena", "enable_mem_pattern",
    "enable_mem_reuse", "log_severity_level", "log_verbosity_level", "logid", "enable_profiling", "profile_file_prefix",
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    """The arguments of cached_session(), once checked."""

    model: Path
    cache_dir: Path
    dims: dict[str, int]
    max_bytes: int | None = None
    only_if_cached: bool = False
    timeout: float | None = None
    resident: int | None = None
    scratch: Scratch | None = None  # the temporary folder that has taken the place of the caller's

    def log(self, level: int, text: str) -> None:
        if level > logging.INFO or not self.scratch:  # a hit or a miss there is no news
            log.log(level, "%s", printable(f"{text} [{self.model}]"))

    def in_scratch(self) -> "Request":
        """Where the caller's cache cannot be written, a child still needs a folder to compile into."""
        scratch = Scratch()
        return replace(self, cache_dir=scratch.path, scratch=scratch)


def path_argument(keyword: str, value: Any) -> Path:
    with suppress(TypeError):
        if isinstance(os.fspath(value), str) and "\0" not in os.fspath(value):
            return absolute(value)
    raise UserError(f"`{keyword}` must be a path, as a str or a Path, not {type(value).__name__}.")


def count_argument(keyword: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise UserError(f"`{keyword}` cannot be {value!r}. Give a whole number, {least} or more.")
    return int(value)


def seconds_argument(keyword: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating) or not value > 0:
        raise UserError(f"`{keyword}` cannot be {value!r}. Give a number of seconds above 0, or None.")
    return float(value)


def word_argument(keyword: str, value: object, words: Iterable[str]) -> str:
    if str(value).strip().lower() not in words:
        raise UserError(f"`{keyword}` must be one of {', '.join(words)}, not {value!r}.")
    return str(value).strip().lower()


def mapping_argument(keyword: str, value: Any) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        mapping = dict(value or {})
        if all(isinstance(name, str) for name in mapping):
            return mapping
    raise UserError(f"`{keyword}` must be a dict with names as its keys, not {value!r}.")


def settings_argument(value: object) -> dict[str, Any]:
    settings = mapping_argument("settings", value)
    for name, setting in settings.items():
        if name not in HARMLESS_SETTINGS:
            raise UserError(f"`settings` cannot hold '{name}'. It takes only {', '.join(HARMLESS_SETTINGS)}.")
        try:
            setattr(ort.SessionOptions(), name, setting)
        except TypeError:
            raise UserError(f"`settings` cannot set {name} to {setting!r}: that is the wrong type.") from None
    return settings
