"""The InferenceSession that stands for several: every way of running it goes to the runner."""

import copy
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.graph.model import NodeArg
from mxr_cache.provider.reference import Feed
from mxr_cache.session.binding import Binding
from mxr_cache.session.program import Call, Program
from mxr_cache.session.runner import Runner
from mxr_cache.system.errors import UserError, as_public, log
from mxr_cache.system.process import T

ASYNC_THREADS = 4


class CachedSession(Session):  # type: ignore[misc]
    """It has no native session of its own. The one that ran last answers whatever is not a run."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._replaced: Session | None = None  # by set_providers()
        self._lent: Program | None = None  # to IOBinding(session)
        self._workers: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork keeps no threads

    def __getattr__(self, name: str) -> Any:
        """The base class keeps what its getters return in attributes with such names."""
        if not name.startswith("_") or name.startswith("__") or "_runner" not in vars(self):
            raise AttributeError(f"'InferenceSession' object has no attribute {name!r}")
        return getattr(self._current(), name)

    def _current(self) -> Session:
        return self._replaced or self._runner.latest or self._runner.on_cpu()

    def _run(self, call: Call[T], feed: Feed, outputs: Sequence[str] | None = None) -> T:
        try:
            return call(self._replaced, feed) if self._replaced else self._runner.run(call, feed, outputs)
        except UserError as error:
            raise as_public(error) from None

    def wait(self, timeout: float | None = None) -> bool:
        """With wait=False: True once no compile is left, or False after `timeout` seconds."""
        return self._runner.wait(timeout)

    def get_inputs(self) -> list[NodeArg]:
        return list((self._runner.loaded_signature or self._runner.lookup.signature).inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list((self._runner.loaded_signature or self._runner.lookup.signature).outputs)

    def get_providers(self) -> Any:
        return self._replaced.get_providers() if self._replaced else self._runner.providers()

    def get_provider_graph_assignment_info(self) -> Any:
        return self._current().get_provider_graph_assignment_info()

    def get_profiling_start_time_ns(self) -> Any:
        return self._current().get_profiling_start_time_ns()

    def end_profiling(self) -> Any:
        return self._current().end_profiling()

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        return self._run(
            lambda session, feed: session.run(output_names, feed, run_options), input_feed, output_names or ()
        )

    def run_with_ort_values(self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        return self._run(
            lambda session, feed: session.run_with_ort_values(output_names, feed, run_options), input_dict_ort_values
        )

    def run_with_ortvaluevector(self, run_options: Any, feed_names: Any, feeds: Any, *others: Any) -> Any:
        values = {name: ort.OrtValue(feeds[index]) for index, name in enumerate(feed_names)}
        return self._run(
            lambda session, _: session.run_with_ortvaluevector(run_options, feed_names, feeds, *others), values
        )

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> None:
        """The run may come much later, so it gets the inputs as they are now."""
        names = copy.copy(output_names)
        feed = {name: x if isinstance(x, ort.OrtValue) else copy.deepcopy(x) for name, x in input_feed.items()}

        def work() -> None:
            try:
                outputs, error = CachedSession.run(self, names, feed, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure)
            try:
                callback(outputs, user_data, error)
            except Exception:
                log.exception("The callback of run_async() failed")

        self._workers.setdefault(os.getpid(), ThreadPoolExecutor(ASYNC_THREADS)).submit(work)

    def io_binding(self) -> Any:
        return self._replaced.io_binding() if self._replaced else Binding(copies=type(self._runner) is Runner)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, Binding):
            self._run(
                lambda session, _: session.run_with_iobinding(iobinding._on(session), run_options), iobinding._values
            )
        elif self._replaced:
            self._replaced.run_with_iobinding(iobinding, run_options)
        else:
            self._lend().run(lambda session, _: session.run_with_iobinding(iobinding, run_options), {})

    @property
    def _sess(self) -> Any:
        """IOBinding(session) takes this, and counts on us to keep it alive."""
        return (self._replaced or self._lend().session)._sess

    def _lend(self) -> Program:
        """Such a binding hides its shapes, and belongs to one session. So it gets the fixed program, or the CPU."""
        fixed = self._runner.resident.get(())
        if not self._lent and fixed and not fixed.session.get_overridable_initializers():  # MIGraphX would ignore those
            self._lent = fixed
        if not self._lent:
            self._runner.request.warn("IOBinding(session) runs on the CPU. Use session.io_binding() for the GPU")
            self._lent = Program(self._runner.on_cpu(), 0, takes_turns=False)
        return self._lent

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """From then on it is a plain session on those providers, with no cache."""
        try:
            session = self._replaced or self._runner.open_on_cpu()
        except UserError as error:
            raise as_public(error) from None
        session.set_providers(providers, provider_options)
        self._replaced = session
