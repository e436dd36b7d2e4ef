"""The arguments of cached_session(), checked."""

import logging
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from mxr_cache.graph.model import ModelFile, describe_model
from mxr_cache.provider.environment import Options, child_environment, program_variables
from mxr_cache.provider.setup import LEVELS, PROVIDERS, DeviceRequest, Provider, Setup, make_setup
from mxr_cache.system.errors import KEYWORDS, ArgumentNames, UserError, log, printable
from mxr_cache.system.files import absolute, path_from_variable
from mxr_cache.system.process import Children, NoChild

DEFAULT_MAX_BYTES = 10 * 10**9  # in the default folder
HARMLESS_SETTINGS = (
    "intra_op_num_threads", "inter_op_num_threads", "execution_mode", "enable_cpu_mem_arena", "enable_mem_pattern",
    "enable_mem_reuse", "log_severity_level", "log_verbosity_level", "logid", "enable_profiling", "profile_file_prefix",
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    model: ModelFile
    cache_dir: Path
    wanted: DeviceRequest = field(default_factory=DeviceRequest)
    options: Options = field(default_factory=dict)
    dims: dict[str, int] = field(default_factory=dict)
    optimization: str = "all"
    settings: dict[str, Any] = field(default_factory=dict)
    max_bytes: int | None = None
    only_if_cached: bool = False
    timeout: float | None = None
    resident: int | None = None
    wait: bool = True
    pad: dict[str, list[int]] = field(default_factory=dict)
    pads_automatically: bool = False  # the batch and the sequence, where `pad` does not name them
    falls_back: bool = False  # the CPU answers whatever the GPU does not
    variables: Options = field(default_factory=program_variables)  # as they were at the call
    must_store: bool = False  # an error, where a session would else go on uncached
    show_time: bool = False  # of a compile, on the terminal

    @property
    def argument_names(self) -> ArgumentNames:
        return self.wanted.argument_names

    def setup(self, provider: Provider) -> Setup:
        setup = make_setup(provider, self.options, self.optimization)
        return replace(setup, settings=self.settings, variables=self.variables)

    def children(self, without_child: Callable[[NoChild], AbstractContextManager[object]] = nullcontext) -> Children:
        environment = child_environment(self.variables)
        return Children(environment, self.timeout, self.argument_names.timeout, self.show_time, without_child)

    def log(self, level: int, text: str) -> None:
        log.log(level, "%s", printable(f"{text} [{describe_model(self.model)}]"))

    def warn(self, text: str) -> None:
        self.log(logging.WARNING, text)


def check_request(
    model: Any,
    cache_dir: Any = None,
    *,
    provider: Any = "auto",
    ep_library: Any = None,
    device: Any = None,
    options: Any = None,
    dims: Any = None,
    optimization: Any = "all",
    settings: Any = None,
    max_bytes: Any = None,
    only_if_cached: Any = False,
    timeout: Any = None,
    resident: Any = None,
    wait: Any = True,
    pad: Any = None,
) -> Request:
    """Raises UserError, and names the keyword."""
    if cache_dir is None and max_bytes is None:
        max_bytes = DEFAULT_MAX_BYTES
    library = None if ep_library is None else path_argument("ep_library", ep_library)
    provider = word_argument("provider", provider, PROVIDERS)
    device = None if device is None else count_argument("device", device)
    request = Request(
        model=bytes(model) if isinstance(model, bytes | bytearray | memoryview) else path_argument("model", model),
        cache_dir=default_folder() if cache_dir is None else path_argument("cache_dir", cache_dir),
        wanted=DeviceRequest(provider, library, device, KEYWORDS).with_default_library(),
        options={key: str(value) for key, value in mapping_argument("options", options).items()},
        dims={name: count_argument(f"dims[{name!r}]", size) for name, size in mapping_argument("dims", dims).items()},
        optimization=word_argument("optimization", optimization, LEVELS),
        settings=settings_argument(settings),
        max_bytes=None if max_bytes is None else count_argument("max_bytes", max_bytes),
        only_if_cached=bool(only_if_cached),
        timeout=None if timeout is None else seconds_argument("timeout", timeout),
        resident=None if resident is None else count_argument("resident", resident, least=1),
        wait=bool(wait),
        pad={name: sizes_argument(f"pad[{name!r}]", sizes) for name, sizes in pad_argument(pad).items()},
        pads_automatically=isinstance(pad, str),
        falls_back=not wait,
    )
    for name in request.pad.keys() & request.dims.keys():
        raise UserError(f"The dimension '{name}' is in both `dims` and `pad`. Pin it or pad it.")
    return request


def default_folder() -> Path:
    if named := path_from_variable("MXR_CACHE_DIR"):
        return named
    import platformdirs

    folder = platformdirs.user_cache_path() / "mxr-cache"
    if sys.platform != "win32" and os.path.exists(folder) and folder.stat().st_uid != os.geteuid():
        raise UserError(f"The default cache folder {folder} belongs to another user. Set MXR_CACHE_DIR to your own.")
    return folder


def path_argument(keyword: str, value: Any) -> Path:
    with suppress(TypeError):
        if isinstance(os.fspath(value), str) and "\0" not in os.fspath(value):
            return absolute(value)
    raise UserError(f"`{keyword}` must be a path, as a str or a Path, not {type(value).__name__}.")


def count_argument(keyword: str, value: Any, least: int = 0) -> int:
    is_whole = isinstance(value, int | np.integer) or (isinstance(value, float | np.floating) and value % 1 == 0)
    if isinstance(value, bool) or not is_whole or value < least:
        raise UserError(f"`{keyword}` cannot be {value!r}. Give a whole number, {least} or more.")
    return int(value)


def sizes_argument(keyword: str, value: Any) -> list[int]:
    sizes = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    if not sizes:
        raise UserError(f"`{keyword}` is empty. Give the sizes to pad to, such as [16, 64, 256].")
    return sorted({count_argument(keyword, size, least=1) for size in sizes})


def seconds_argument(keyword: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating) or not value > 0:
        raise UserError(f"`{keyword}` cannot be {value!r}. Give a number of seconds above 0, or None.")
    return float(value)


def word_argument(keyword: str, value: object, choices: Iterable[str]) -> str:
    if str(value).strip().lower() not in choices:
        raise UserError(f"`{keyword}` must be one of {', '.join(choices)}, not {value!r}.")
    return str(value).strip().lower()


def mapping_argument(keyword: str, value: Any) -> dict[str, Any]:
    with suppress(TypeError, ValueError):
        mapping = dict(value or {})
        if all(isinstance(name, str) for name in mapping):
            return mapping
    raise UserError(f"`{keyword}` must be a dict with names as its keys, not {value!r}.")


def pad_argument(value: object) -> dict[str, Any]:
    if isinstance(value, str) and value.strip().lower() != "auto":
        raise UserError(f'`pad` cannot be {value!r}. Give "auto", or a dict such as {{"sequence_length": [16, 64]}}.')
    return {} if isinstance(value, str) else mapping_argument("pad", value)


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
