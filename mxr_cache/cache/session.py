"""The InferenceSession for open dimensions: every way of running it goes to the runner."""

import copy
import ctypes
import itertools
import math
import os
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.cache.padding import Shapes
from mxr_cache.cache.runner import Runner
from mxr_cache.cache.samples import Feed
from mxr_cache.errors import log
from mxr_cache.files import T
from mxr_cache.model import DTYPES
from mxr_cache_example import Array

ASYNC_THREADS = 4


def shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    if isinstance(value, ort.OrtValue):
        return tuple(value.shape()) if value.is_tensor() else ()
    if isinstance(value, list | tuple) and any(isinstance(item, np.ndarray) for item in value):
        parts = [shape_of(item) for item in value]  # a sequence, whose arrays need not be alike
        return (len(parts), *parts[0]) if len(set(parts)) == 1 else (len(parts), *itertools.chain(*parts))
    return np.asarray(value, object).shape


def readable(values: Mapping[str, Any]) -> Feed:
    """The values that a child process can be given. It makes up the others."""
    feed = {}
    for name, value in values.items():
        with suppress(Exception):  # not every device lets numpy read its tensors
            feed[name] = plain(value.numpy() if isinstance(value, ort.OrtValue) else value)
    return feed


def plain(value: Any) -> Any:
    """With no class of the application's, which a child could not import."""
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return np.asarray(value) if isinstance(value, np.ndarray) else value


class Binding(ort.IOBinding):  # type: ignore[misc]
    """An I/O binding belongs to one session. This one notes its calls, to make them again on another."""

    def __init__(self, session: Session) -> None:
        self._owner, self._real = session, session.io_binding()
        self._inputs: dict[str, methodcaller] = {}
        self._outputs: dict[str, methodcaller] = {}
        self._shapes: Shapes = {}
        self._values: dict[str, Any] = {}
        places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=False)
        self._on_device = {spec.name for spec, memory in places if memory.name.lower() != "cpu"}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_real"), name)

    def _on(self, session: Session) -> Any:
        if session is not self._owner:
            real = session.io_binding()
            for call in (*self._inputs.values(), *self._outputs.values()):
                call(real)
            self._owner, self._real = session, real
        return self._real

    def _bind_input(self, name: str, shape: tuple[int, ...], on_host: Array | None, call: methodcaller) -> None:
        call(self._real)
        if on_host is not None and name in self._on_device:  # binding has copied it, so the caller may now change it
            on_host = np.array(on_host)
            call = methodcaller("bind_cpu_input", name, on_host)
        self._inputs[name], self._shapes[name] = call, shape
        self._values.pop(name, None)
        if on_host is not None:
            self._values[name] = on_host

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._bind_input(name, shape_of(arr_on_cpu), arr_on_cpu, methodcaller("bind_cpu_input", name, arr_on_cpu))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        is_on_host = ortvalue.is_tensor() and ortvalue.device_name() == "cpu"
        on_host = readable({name: ortvalue}).get(name) if is_on_host else None
        self._bind_input(name, shape_of(ortvalue), on_host, methodcaller("bind_ortvalue_input", name, ortvalue))
        self._values.setdefault(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        call = methodcaller("bind_input", name, device_type, device_id, element_type, shape, buffer_ptr)
        dtype = DTYPES.get(element_type) if isinstance(element_type, int) else element_type
        sizes, on_host = tuple(map(int, shape)), None
        if device_type == "cpu" and dtype is not None and buffer_ptr:
            memory = (ctypes.c_char * (math.prod(sizes) * np.dtype(dtype).itemsize)).from_address(buffer_ptr)
            on_host = np.frombuffer(memoryview(memory), dtype).reshape(sizes)
        self._bind_input(name, sizes, on_host, call)

    def bind_output(self, name: str, *arguments: Any, **keywords: Any) -> None:
        self._real.bind_output(name, *arguments, **keywords)
        self._outputs[name] = methodcaller("bind_output", name, *arguments, **keywords)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._real.bind_ortvalue_output(name, ortvalue)
        self._outputs[name] = methodcaller("bind_ortvalue_output", name, ortvalue)

    def clear_binding_inputs(self) -> None:
        self._real.clear_binding_inputs()
        self._inputs, self._shapes, self._values = {}, {}, {}

    def clear_binding_outputs(self) -> None:
        self._real.clear_binding_outputs()
        self._outputs = {}

    def copy_outputs_to_cpu(self) -> Any:
        return self._real.copy_outputs_to_cpu()


class PooledSession(Session):  # type: ignore[misc]
    """It has no native session of its own: the runner's newest answers all but the runs."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._replaced: Session | None = None  # by set_providers()
        self._lent: Any = None
        self._workers: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork keeps no threads
        weakref.finalize(self, runner.pool.close)

    def __getattribute__(self, name: str) -> Any:
        if name in OWN or name.startswith("__") or name in object.__getattribute__(self, "__dict__"):
            return object.__getattribute__(self, name)
        return getattr(self._replaced or self._runner.newest, name)

    @property
    def _sess(self) -> Any:
        """IOBinding(session) takes this, and counts on us to keep it alive."""
        self._lent = self._lent or self._runner.newest
        return (self._replaced or self._lent)._sess

    def _run(self, shapes: Shapes | None, values: Mapping[str, Any], call: Callable[[Session], T]) -> T:
        return call(self._replaced) if self._replaced else self._runner.run(shapes, partial(readable, values), call)

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        shapes = {name: shape_of(value) for name, value in input_feed.items()}
        return self._run(shapes, input_feed, methodcaller("run", output_names, input_feed, run_options))

    def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        shapes = {name: shape_of(value) for name, value in input_dict_ort_values.items()}
        call = methodcaller("run_with_ort_values", output_names, input_dict_ort_values, run_options)
        return self._run(shapes, input_dict_ort_values, call)

    def run_with_ortvaluevector(self, run_options: Any, feed_names: Any, feeds: Any, *others: Any) -> Any:
        values = {name: ort.OrtValue(feeds[index]) for index, name in enumerate(feed_names)}
        call = methodcaller("run_with_ortvaluevector", run_options, feed_names, feeds, *others)
        return self._run({name: shape_of(value) for name, value in values.items()}, values, call)

    def io_binding(self) -> Binding:
        return Binding(self._replaced or self._runner.newest)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        def call(session: Session) -> None:
            session.run_with_iobinding(iobinding._on(session), run_options)

        def call_foreign(session: Session) -> None:
            borrowed = copy.copy(iobinding)  # native code takes any session's binding; only Python would object
            borrowed._session = session._sess
            session.run_with_iobinding(borrowed, run_options)
            vars(iobinding).update(vars(borrowed), _session=getattr(iobinding, "_session", None))

        if isinstance(iobinding, Binding):
            return self._run(dict(iobinding._shapes), iobinding._values, call)
        return self._run(None, {}, call_foreign)

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> None:
        """The run may come much later, so it gets the inputs as they are now."""
        names = copy.copy(output_names)
        feed = {name: x if isinstance(x, ort.OrtValue) else copy.deepcopy(x) for name, x in input_feed.items()}

        def work() -> None:
            try:
                outputs, error = self.run(names, feed, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure)
            try:
                callback(outputs, user_data, error)
            except Exception:
                log.exception("The callback of run_async() failed")

        self._workers.setdefault(os.getpid(), ThreadPoolExecutor(ASYNC_THREADS)).submit(work)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """From then on it is a plain session on those providers, with no cache."""
        session = self._replaced or self._runner.last_resort.open().session
        session.set_providers(providers, provider_options)
        self._replaced = session


OWN = frozenset(vars(PooledSession))
