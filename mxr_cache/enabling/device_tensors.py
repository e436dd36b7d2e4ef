"""A library may make tensors on the GPU while the CPU still answers, before this process has needed the plugin."""

import functools
from collections.abc import Callable
from typing import Any

import onnxruntime as ort

from mxr_cache.provider.setup import Provider
from mxr_cache.provider.trial import open_idle_session
from mxr_cache.system.errors import log, one_line, printable

DEVICE_ARGUMENT = {"ortvalue_from_numpy": 1, "ortvalue_from_shape_and_type": 2}  # the position of device_type


class DeviceTensors:
    def __init__(self) -> None:
        self.find_gpu: Callable[[], Provider] | None = None  # from the first session that is taken over
        self.session: object = None

    def install(self) -> None:
        for name, position in DEVICE_ARGUMENT.items():
            setattr(ort.OrtValue, name, staticmethod(self.connecting(getattr(ort.OrtValue, name), position)))
        ort.get_ep_devices = self.connecting(ort.get_ep_devices, None)

    def connecting(self, function: Callable[..., Any], position: int | None) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if position is None or [*arguments[position:], keywords.get("device_type", "cpu")][0] != "cpu":
                self.connect()
            return function(*arguments, **keywords)

        return call

    def connect(self) -> None:
        """This waits for the search for the GPU, but for no compile."""
        try:
            if self.find_gpu and not self.session and (gpu := self.find_gpu()).traits.name == "amdgpu":
                self.session = open_idle_session(gpu)
        except Exception as error:  # the provider's errors have no common base
            log.info("%s", printable(f"The GPU cannot hold tensors: {one_line(error)}"))
