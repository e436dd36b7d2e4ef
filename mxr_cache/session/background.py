"""wait=False: the CPU answers at once, a child compiles and checks, and the GPU takes over between two runs."""

import atexit
import importlib
import os
import queue
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.building.obtain import obtain_program, remember_failure
from mxr_cache.building.verify import NeedsInputs
from mxr_cache.graph.feeds import Inputs, shapes_of
from mxr_cache.graph.inputs import Shapes
from mxr_cache.provider.setup import CPU
from mxr_cache.session.fallback import FallbackRunner
from mxr_cache.session.lookup import Lookup
from mxr_cache.session.program import Program, Refused
from mxr_cache.session.runner import Run, Slot
from mxr_cache.system.errors import CompileFailed, NotCached, UserError
from mxr_cache.system.forks import NO_FORK
from mxr_cache.system.process import EXITING

FORGET_AFTER = 4096  # runs. Then every count is halved, so that the resident shapes can follow a change in the inputs
Jobs = queue.SimpleQueue[Callable[[], None] | None]


@cache
def worker(process: int) -> Jobs:
    """The one thread of this process that compiles, and so has one child at a time."""
    jobs: Jobs = queue.SimpleQueue()

    def work() -> None:
        while (job := jobs.get()) and not EXITING.is_set():
            job()
            del job  # and with it the session

    def stop() -> None:
        """Python must not shut down under a thread that is inside onnxruntime."""
        EXITING.set()
        jobs.put(None)
        thread.join()

    if hasattr(os, "register_at_fork"):  # a fork in the middle of the thread's import of onnx could never import it
        os.register_at_fork(before=partial(importlib.import_module, "onnx"))
    thread = threading.Thread(target=work, name="mxr_cache", daemon=True)
    thread.start()
    weakref.finalize(thread, int)  # registers the removal of temporary folders now, so that it comes after stop()
    atexit.register(stop)
    return jobs


class BackgroundRunner(FallbackRunner):
    def __init__(self, lookup: Lookup, open_on_cpu: Callable[[], Session] | None = None) -> None:
        super().__init__(lookup, open_on_cpu)
        self.pending: dict[Slot, int] = {}  # each with the process whose worker has it: a fork has none of those
        self.changed = threading.Condition()
        self.unstored: set[Slot] = set()  # with only_if_cached
        self.runs = 0

    def start(self) -> None:
        shapes = self.fixed_shapes
        if self.request.only_if_cached:
            self.lookup.find_provider()
            self.require_any_program()
        if shapes is not None and not self.load_at_once((), shapes):
            self.latest = self.on_cpu()
            self.submit((), Inputs(shapes, {}))
        self.keep_cpu_for_open_shapes()

    def answer(self, run: Run) -> Any:
        self.count_use(run.slot)
        program = self.resident.get(run.slot)
        if program and not run.slot and not self.given_up:
            self.cpu = None  # a run may have opened it again, as the program came or to name a caller's mistake
        if not program and self.uses[run.slot] == 1 and self.has_free_place():
            program = self.load_at_once(run.slot, shapes_of(run.padded))
        try:
            if program and self.is_proved(run):
                return self.answer_with(program, run)
        except Refused:
            pass
        except Exception as error:  # the provider's errors have no common base
            return self.answer_after(error, run)
        result = self.answer_on_cpu(run)  # first, so that no child is started for inputs that are wrong
        if self.deserves_program(run):
            self.submit(run.slot, Inputs.copy_of(run.padded), run._replace(feed=Inputs.copy_of(run.feed).feed))
        return result

    def count_use(self, slot: Slot) -> None:
        super().count_use(slot)
        self.runs += 1
        if self.runs % FORGET_AFTER == 0:
            self.uses = Counter({slot: count // 2 for slot, count in list(self.uses.items()) if count > 1})

    def worth(self, resident: tuple[Slot, Program]) -> int:
        return self.uses[resident[0]]

    def has_free_place(self) -> bool:
        return len({*self.resident, *self.queued()}) < self.limit

    def deserves_program(self, run: Run) -> bool:
        """A shape takes the place of another only once it is used twice as often, so that nothing thrashes."""
        uses, is_foreseen = self.uses[run.slot], bool(run.lengths) or not run.slot
        if self.given_up or run.slot in self.unstored or run.slot in self.queued() or (uses < 2 and not is_foreseen):
            return False
        least = min(map(self.worth, list(self.resident.items())), default=0)
        return self.has_free_place() or (not self.queued() and uses > 2 * least)

    def queued(self) -> list[Slot]:
        """Those that this process's worker will get to."""
        return [slot for slot, process in list(self.pending.items()) if process == os.getpid() and not EXITING.is_set()]

    def load_at_once(self, slot: Slot, shapes: Shapes) -> Program | None:
        """A stored program, if an entry has shown the way to the GPU."""
        try:
            program = self.lookup.load_stored(shapes) if self.lookup.provider and slot not in self.queued() else None
        except UserError as error:
            self.give_up(error)
            return None
        if program:
            self.take_over(slot, program)
        return program

    def take_over(self, slot: Slot, program: Program) -> None:
        self.admit(slot, program)
        if self.fixed_shapes is not None:
            self.cpu = None

    def submit(self, slot: Slot, inputs: Inputs, run: Run | None = None) -> None:
        with self.changed:
            if self.given_up or slot in self.queued() or (slot in self.resident and (not run or self.is_proved(run))):
                return
            self.pending[slot] = os.getpid()
        with NO_FORK:  # which also lets only one thread start the worker
            worker(os.getpid()).put(partial(self.prepare, slot, inputs, run))

    def prepare(self, slot: Slot, inputs: Inputs, run: Run | None) -> None:
        """On the worker's thread."""
        try:
            with suppress(NeedsInputs):  # the first run brings some
                if not self.given_up:
                    if run:
                        self.prove_padding(run)
                    program = self.checked_program(inputs)
                    self.take_over(self.slot_of(inputs.shapes), program)  # the plugin's own padding is known by now
        except NotCached:
            self.unstored.add(slot)
        except Exception as error:  # the provider's errors have no common base
            self.give_up(error)
        finally:
            with self.changed:
                self.pending.pop(slot, None)
                self.changed.notify_all()

    def checked_program(self, inputs: Inputs) -> Program:
        lookup = self.lookup
        provider = lookup.find_provider()
        if provider.traits == CPU and lookup.choice and lookup.choice.search.plugins:
            raise UserError(provider.fallback_reason)
        program = self.obtain(inputs)
        if program.loan and inputs.feed.keys() == inputs.shapes.keys():
            try:  # MIGraphX may load only now, and no caller should wait for that
                program.run(lambda session, feed: session.run(None, feed), inputs.feed)
            except Refused:
                return self.obtain(inputs)
        return program

    def obtain(self, inputs: Inputs) -> Program:
        lookup = self.lookup
        lookup.store.refresh()
        if program := lookup.load_stored(inputs.shapes):
            return program
        if failure := lookup.recent_failure(inputs.shapes):
            raise UserError(f"{failure} That was at an earlier start. `warm` and wait=True try again.")
        if self.fixed_shapes is None:
            self.keep_copy_of_model()
        try:
            return obtain_program(lookup, inputs)
        except CompileFailed as error:
            remember_failure(lookup, inputs.shapes, error)
            raise

    def wait(self, timeout: float | None) -> bool:
        with self.changed:
            return self.changed.wait_for(lambda: not self.queued(), timeout and min(timeout, threading.TIMEOUT_MAX))
