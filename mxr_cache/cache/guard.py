"""The session for open dimensions."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime import InferenceSession as Session

from mxr_cache.advice import advise
from mxr_cache.cache.request import Request
from mxr_cache.cache.shapes import Shapes, ShapeStore
from mxr_cache.errors import NotCached, UserError


class Guard:
    """One run at a time, since the provider holds one program; and no new shape unchecked."""

    def __init__(self, request: Request, store: ShapeStore | None, open_spare: Callable[[], Session]) -> None:
        self.request, self.store, self.open_spare = request, store, open_spare
        self.lock = threading.Lock()
        self.loaded: Shapes | None = None  # the shapes of the program in the provider's memory
        self.spare: Session | None = None  # an uncached session, for what the cache cannot serve
        self.spared: list[Shapes | None] = []
        self.retired = False

    def run(self, method: Any, shapes: Shapes | None, *arguments: Any) -> Any:
        with self.lock:
            if self.store is None:
                return method(*arguments)
            if shapes is not None and shapes == self.loaded:
                result = method(*arguments)
            else:
                result = self.run_other(self.store, method, shapes, arguments)
            if not self.store.whole_graph:
                self.store.take_in_strays()
            return result

    def run_other(self, store: ShapeStore, method: Any, shapes: Shapes | None, arguments: tuple[Any, ...]) -> Any:
        if not self.retired and shapes not in self.spared:
            self.loaded = None
            try:
                result = store.run(shapes, partial(method, *arguments))
            except Exception as error:
                self.give_up(shapes, error)
            else:
                self.loaded = shapes
                return result
        if method.__name__ == "run_with_iobinding":  # a binding belongs to one session
            raise UserError(f"The cache cannot serve these inputs. Mend {store.entry}, or use run().")
        self.spare = self.spare or self.open_spare()
        return getattr(self.spare, method.__name__)(*arguments)

    def give_up(self, shapes: Shapes | None, error: Exception) -> None:
        # After a failed save, the provider would run its new program on the previous shape.
        self.retired = "Failed to call function" in str(error)
        if not (self.retired or isinstance(error, OSError)):
            raise error
        if self.request.only_if_cached:
            raise NotCached(f"The cache cannot serve {self.request.model}: {advise(error)}") from error
        self.request.log(logging.WARNING, f"Not cached: {advise(error)}")
        self.spared.append(shapes)


def shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    if isinstance(value, ort.OrtValue):
        return tuple(value.shape()) if value.is_tensor() else ()
    return np.asarray(value, object).shape


class ShapedBinding(ort.IOBinding):  # type: ignore[misc]
    """An I/O binding that remembers its inputs' shapes, which onnxruntime's does not tell."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.shapes: Shapes = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        super().bind_cpu_input(name, arr_on_cpu)
        self.shapes = self.shapes | {name: shape_of(arr_on_cpu)}

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)
        self.shapes = self.shapes | {name: shape_of(ortvalue)}

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Any, buffer_ptr: int
    ) -> None:
        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        self.shapes = self.shapes | {name: tuple(map(int, shape))}

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.shapes = {}


class GuardedSession(Session):  # type: ignore[misc]
    """Every way of running a session, through its guard."""

    _guard: Guard

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        shapes = {name: shape_of(value) for name, value in input_feed.items()}
        return self._guard.run(super().run, shapes, output_names, input_feed, run_options)

    def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        shapes = {name: shape_of(value) for name, value in input_dict_ort_values.items()}
        return self._guard.run(super().run_with_ort_values, shapes, output_names, input_dict_ort_values, run_options)

    def io_binding(self) -> ShapedBinding:
        return ShapedBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> Any:
        return self._guard.run(super().run_with_iobinding, getattr(iobinding, "shapes", None), iobinding, run_options)

    def run_with_ortvaluevector(self, *arguments: Any) -> Any:
        return self._guard.run(super().run_with_ortvaluevector, None, *arguments)

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> None:
        def work() -> None:
            try:
                outputs, error = self.run(output_names, input_feed, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure)
            callback(outputs, user_data, error)

        threading.Thread(target=work).start()


def guarded(session: Session, guard: Guard) -> Session:
    """The modes' functions make a plain session, so it changes its class afterwards."""
    session.__class__ = type("InferenceSession", (GuardedSession, type(session)), {})
    session._guard = guard
    return session
