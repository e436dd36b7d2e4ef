"""A runner with the CPU beside it, which answers whatever the GPU does not."""

import logging
from collections.abc import Callable
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.provider.setup import CPU
from mxr_cache.session.lookup import Lookup
from mxr_cache.session.program import Program
from mxr_cache.session.runner import Run, Runner
from mxr_cache.system.errors import ModelChanged, NotCached, one_line
from mxr_cache.system.process import CALLERS_MISTAKES


class FallbackRunner(Runner):
    def __init__(self, lookup: Lookup, open_on_cpu: Callable[[], Session] | None = None) -> None:
        super().__init__(lookup)
        self.open_own = open_on_cpu
        self.given_up = False  # on new programs. Those that are resident go on
        self.answering: list[str] | None = None  # the providers of the last run

    def open_on_cpu(self) -> Session:
        return self.open_own() if self.open_own else super().open_on_cpu()

    def start(self) -> None:
        super().start()
        self.keep_cpu_for_open_shapes()

    def keep_cpu_for_open_shapes(self) -> None:
        """By the time that a new shape comes, the model's file and the cache's copy may both be gone."""
        if self.fixed_shapes is None:
            self.on_cpu()

    def providers(self) -> list[str]:
        return self.answering or (super().providers() if self.latest or self.request.wait else [CPU.ep_name])

    def answer(self, run: Run) -> Any:
        if self.given_up and run.slot not in self.resident:
            return self.answer_on_cpu(run)
        try:
            return super().answer(run)
        except Exception as error:  # the provider's errors have no common base
            return self.answer_after(error, run)

    def answer_on_cpu(self, run: Run) -> Any:
        session = self.latest = self.on_cpu()
        result = run.call(session, run.feed)
        self.note_provider(session)
        return result

    def answer_with(self, program: Program, run: Run) -> Any:
        result = super().answer_with(program, run)
        self.note_provider(program.session)
        return result

    def answer_after(self, error: Exception, run: Run) -> Any:
        """If the fault is the caller's, the CPU raises onnxruntime's own error for it."""
        try:
            result = self.answer_on_cpu(run)
        except ModelChanged:
            raise error from None
        if not isinstance(error, (NotCached, *CALLERS_MISTAKES)):
            self.resident.pop(run.slot, None)
            self.give_up(error)
        return result

    def give_up(self, why: object) -> None:
        if not self.given_up:
            self.given_up = True
            self.request.warn(f"The CPU answers in place of the GPU: {one_line(why)}")

    def note_provider(self, session: Session) -> None:
        if (providers := session.get_providers()) != self.answering:
            self.answering = providers
            self.request.log(logging.INFO, f"running on {providers[0]}")
