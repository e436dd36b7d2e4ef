"""The InferenceSession that callers get: a thin handle on a shared model, to which every way of running it goes."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.graph.feeds import Feed
from mxr_cache.graph.model import NodeArg, Signature
from mxr_cache.provider.setup import CPU
from mxr_cache.session import reasons
from mxr_cache.session.binding import Binding
from mxr_cache.session.program import Call, Program
from mxr_cache.session.shared import CpuOpener, Run, SharedModel
from mxr_cache.system.errors import UserError, as_public, log
from mxr_cache.system.process import T

ASYNC_THREADS = 4


class CachedSession(Session):  # type: ignore[misc]
    """It has no native session of its own. The one that ran last answers whatever is not a run."""

    def __init__(self, model: SharedModel, cpu: CpuOpener, settings: Mapping[str, object]) -> None:
        self._model, self._cpu, self._settings = model, cpu, settings
        self._answering: list[str] | None = None  # the providers of the last run
        self._replaced: Session | None = None  # by set_providers()
        self._bound: Program | None = None  # what IOBinding(session) has got
        self._workers: dict[int, ThreadPoolExecutor] = {}  # by process, since a fork keeps no threads
        model.sessions.add(self)

    def __getattr__(self, name: str) -> Any:
        """The base class keeps what its getters return in attributes with such names."""
        if not name.startswith("_") or name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(f"'InferenceSession' object has no attribute {name!r}")
        return getattr(self._current(), name)

    def _current(self) -> Session:
        return self._replaced or self._model.latest or self._model.on_cpu(self._cpu)

    def _run(self, call: Call[T], feed: Feed, outputs: Sequence[str] | None = None) -> T:
        if self._replaced:
            return call(self._replaced, feed)
        try:
            result, session = self._model.run(Run(call, feed, outputs, self._cpu))
        except UserError as error:
            raise as_public(error) from None
        if self._model.request.falls_back and (providers := session.get_providers()) != self._answering:
            self._answering = providers
            self._model.request.log(logging.INFO, f"running on {providers[0]}")
        return result  # type: ignore[no-any-return]

    def _signature(self) -> Signature:
        programs = self._model.scheduler.programs
        return (programs and programs.signature) or self._model.signature

    def wait(self, timeout: float | None = None) -> bool:
        """With wait=False: True once no compile is left, or False after `timeout` seconds."""
        return self._model.wait(timeout)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._signature().inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._signature().outputs)

    def get_providers(self) -> Any:
        provider = self._model.scheduler.provider
        if self._answering and not self._replaced:
            return list(self._answering)
        if provider and not (self._replaced or self._model.latest):  # the first run will wait for its program
            return [provider.traits.ep_name, CPU.ep_name]
        return self._current().get_providers()

    def get_session_options(self) -> Any:
        """This session's own, though it may share a program that another has loaded."""
        settings = ort.SessionOptions()
        settings.graph_optimization_level = self._current().get_session_options().graph_optimization_level
        for name, value in self._settings.items():
            setattr(settings, name, value)
        return settings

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
        return self._replaced.io_binding() if self._replaced else Binding(copies=not self._model.request.falls_back)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, Binding):
            self._run(lambda session, _: iobinding._run_on(session, run_options), iobinding._values)
        elif self._replaced:
            self._replaced.run_with_iobinding(iobinding, run_options)
        else:
            program = self._program_for_hidden_inputs()
            if program.why_on_cpu == reasons.HIDDEN_BINDING:
                self._model.scheduler.warn_once("binding", program.why_on_cpu)
            program.run(lambda session, _: session.run_with_iobinding(iobinding, run_options), {})
            self._model.usage.unsaved[(), program.why_on_cpu] += 1

    @property
    def _sess(self) -> Any:
        """IOBinding(session) takes this, and counts on us to keep it alive."""
        return (self._replaced or self._program_for_hidden_inputs().session)._sess

    def _program_for_hidden_inputs(self) -> Program:
        """Such a binding belongs to one session. So it gets the program for fixed shapes, or the CPU."""
        scheduler = self._model.scheduler
        fixed = None if scheduler.fixed is None else scheduler.resident.programs.get(scheduler.key(scheduler.fixed))
        if not self._bound and fixed and not fixed.session.get_overridable_initializers():  # MIGraphX ignores those
            self._bound = fixed
        if not self._bound:
            self._bound = Program(
                self._model.on_cpu(self._cpu), 0, takes_turns=False, why_on_cpu=reasons.HIDDEN_BINDING
            )
        return self._bound

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """From then on it is a plain session on those providers, with no cache."""
        try:
            session = self._replaced or self._model.source.use(self._cpu.open)
        except UserError as error:
            raise as_public(error) from None
        session.set_providers(providers, provider_options)
        self._replaced = session
