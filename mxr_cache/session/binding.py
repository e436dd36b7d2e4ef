"""An I/O binding for a session that is several underneath."""

import ctypes
import math
from operator import methodcaller
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.graph.feeds import Feed, OnDevice
from mxr_cache.graph.model import DTYPES
from mxr_cache.provider.setup import CPU


def is_on_device(value: object) -> bool:
    return isinstance(value, ort.OrtValue) and value.is_tensor() and value.device_name() != "cpu"


def on_host(feed: Feed) -> Feed:
    """For the CPU's session, which cannot reach a tensor on the device."""
    copies = {
        name: ort.OrtValue.ortvalue_from_numpy(value.numpy()) for name, value in feed.items() if is_on_device(value)
    }
    return {**feed, **copies} if copies else feed


class Binding(ort.IOBinding):  # type: ignore[misc]
    """A real binding belongs to one session. This one notes its calls, and makes them on the session that runs.

    A GPU copies an array when it is bound, and the CPU reads it at each run. `copies` says which this one does.
    """

    def __init__(self, copies: bool) -> None:
        self._copies = copies
        self._owner: Session | None = None
        self._real: Any = None
        self._calls: dict[tuple[str, str], methodcaller] = {}  # by "input" or "output", and name
        self._unmade: set[tuple[str, str]] = set()  # on the real binding
        self._values: Feed = {}
        self._outputs: Feed = {}  # by name, in the order of binding: the OrtValue to fill, or None

    def __getattr__(self, name: str) -> Any:
        """The outputs of the last run, and whatever else only a real binding has."""
        return getattr(self.__dict__.get("_real"), name)

    def _run_on(self, session: Session, run_options: Any) -> None:
        if session is not self._owner:
            self._owner, self._real, self._unmade = session, session.io_binding(), set(self._calls)
        values = {"input": self._values, "output": self._outputs}
        is_cpu = session.get_providers() == [CPU.ep_name]
        for (side, name), call in self._calls.items():
            if is_cpu and is_on_device(values[side].get(name)) and side == "input":
                self._real.bind_cpu_input(name, self._values[name].numpy())
            elif is_cpu and is_on_device(values[side].get(name)):
                self._real.bind_output(name)
            elif (side, name) in self._unmade or (side == "input" and not self._copies):
                call(self._real)
        self._unmade = set()
        session.run_with_iobinding(self._real, run_options)
        for index, value in enumerate(self._outputs.values()):
            if is_cpu and is_on_device(value):
                value.update_inplace(self._real.get_outputs()[index].numpy())

    def _note(self, side: str, name: str, method: str, *arguments: Any, **keywords: Any) -> None:
        self._calls[side, name] = methodcaller(method, name, *arguments, **keywords)
        self._unmade.add((side, name))

    def _clear(self, side: str) -> None:
        self._calls = {key: call for key, call in self._calls.items() if key[0] != side}
        if self._real:
            getattr(self._real, f"clear_binding_{side}s")()

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._values[name] = np.array(arr_on_cpu) if self._copies else arr_on_cpu
        self._note("input", name, "bind_cpu_input", self._values[name])

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        if (
            self._copies
            and ortvalue.is_tensor()
            and ortvalue.device_name() == "cpu"
            and ortvalue.element_type() in DTYPES
        ):
            return self.bind_cpu_input(name, ortvalue.numpy())
        self._values[name] = ortvalue
        self._note("input", name, "bind_ortvalue_input", ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        dtype = DTYPES.get(element_type) if isinstance(element_type, int) else element_type
        sizes = tuple(map(int, shape))
        if device_type == "cpu" and dtype is not None and buffer_ptr:
            memory = (ctypes.c_char * (math.prod(sizes) * np.dtype(dtype).itemsize)).from_address(buffer_ptr)
            return self.bind_cpu_input(name, np.frombuffer(memoryview(memory), dtype).reshape(sizes))
        self._values[name] = OnDevice(sizes)
        self._note("input", name, "bind_input", device_type, device_id, element_type, shape, buffer_ptr)

    def bind_output(self, name: str, *arguments: Any, **keywords: Any) -> None:
        self._outputs[name] = None
        self._note("output", name, "bind_output", *arguments, **keywords)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = ortvalue
        self._note("output", name, "bind_ortvalue_output", ortvalue)

    def clear_binding_inputs(self) -> None:
        self._clear("input")
        self._values = {}

    def clear_binding_outputs(self) -> None:
        self._clear("output")
        self._outputs = {}

    def get_outputs(self) -> list[Any]:
        pairs = zip(self._outputs.values(), self._real.get_outputs(), strict=False)
        return [bound if is_on_device(bound) else result for bound, result in pairs]

    def synchronize_inputs(self) -> None:
        if self._real:
            self._real.synchronize_inputs()

    def copy_outputs_to_cpu(self) -> Any:
        return self._real.copy_outputs_to_cpu()
