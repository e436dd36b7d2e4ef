"""One model and setup, as all its sessions in a process share it: the programs, the counts and the compiles."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.building import client
from mxr_cache.building.choosing import GpuChoice
from mxr_cache.building.obtain import Refused
from mxr_cache.building.request import Request
from mxr_cache.graph.feeds import Feed, Inputs, ShapeKey, shape_of
from mxr_cache.graph.model import ModelFile, Signature
from mxr_cache.graph.padding import Dimension, as_arrays, cut_back, wished_shapes
from mxr_cache.provider.advice import advise
from mxr_cache.provider.sessions import open_in, require_utf8
from mxr_cache.provider.setup import CPU, DATA_FOLDER, Provider
from mxr_cache.session import reasons
from mxr_cache.session.binding import on_host
from mxr_cache.session.program import Call, Program
from mxr_cache.session.resident import FORGET_AFTER
from mxr_cache.session.scheduler import Plan, Scheduler
from mxr_cache.store.folder import Store
from mxr_cache.store.source import Source
from mxr_cache.store.usage import Record, Usage
from mxr_cache.system.errors import KEYWORDS, ModelChanged, UserError
from mxr_cache.system.failure import CALLERS_MISTAKES
from mxr_cache.system.files import absolute
from mxr_cache.system.forks import is_worker

CANCELLED = "terminate flag"  # in the error of a run that RunOptions.terminate has ended


class CpuOpener(NamedTuple):
    """How a session opens the model on the CPU. Sessions with the same options share the result."""

    options: str
    open: Callable[[ModelFile], Session]

    @classmethod
    def of(cls, request: Request) -> "CpuOpener":
        options = {key: value for key, value in request.options.items() if key.startswith("session.")}
        setup = replace(request, options=options).setup(Provider(CPU))
        return cls(repr(request.settings), lambda file: open_in(None, None, setup, file, request.dims))


class Run(NamedTuple):
    call: Call[Any]
    feed: Feed
    outputs: Sequence[str] | None  # the names of the arrays that the call returns, or () for all. None: it returns none
    cpu: CpuOpener


class SharedModel:
    def __init__(self, request: Request, choice: GpuChoice, cpu: CpuOpener) -> None:
        for path in (request.model, request.cache_dir):
            if isinstance(path, Path):
                require_utf8(path)  # now, while the message can name the caller's path and not a copy's
        store, data_folder = Store(request.cache_dir), request.options.get(DATA_FOLDER)
        store.sweep()
        self.source = source = Source(request.model, store, absolute(data_folder) if data_folder else None)
        source.keep_entries_private()
        self.sessions: weakref.WeakSet[object] = weakref.WeakSet()
        self.cpu_sessions: dict[str, Session] = {}
        self.latest: Session | None = None  # it answered the last run, or will answer the first
        self.plans: dict[object, Plan] = {}  # by a run's shapes, and the dimensions along which it may be padded
        self.declared = source.signature if request.wait or source.known or request.dims else self.signature_on(cpu)
        known = self.declared.dim_names
        self.request = replace(request, dims={name: size for name, size in request.dims.items() if name in known})
        self.signature = self.declared.pinned(self.request.dims)
        axes = {arg.name: [dim if isinstance(dim, str) else "" for dim in arg.shape] for arg in self.signature.inputs}
        record = Record(source.path, source.checksum, axes)
        self.usage = Usage(request.cache_dir, source.version, record, list(source.files.values()))
        weakref.finalize(self, self.usage.save)
        self.scheduler = Scheduler(self.request, source, choice, self.signature, self.usage)

    def signature_on(self, cpu: CpuOpener) -> Signature:
        """The CPU is needed anyway, and importing onnx to parse the model is slow."""
        try:
            return Signature.of(self.on_cpu(cpu))
        except UserError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base
            self.source.model  # noqa: B018 (parsing names what is wrong with a model)
            why = advise(error, "Use wait=True.", KEYWORDS)
            raise UserError(f"With wait=False the CPU answers first, and it cannot open the model: {why}") from error

    def start(self, cpu: CpuOpener) -> None:
        scheduler, program = self.scheduler, None
        try:
            program = scheduler.start()
        except UserError as error:
            if self.request.wait or self.request.only_if_cached or isinstance(error, ModelChanged):
                raise
            scheduler.note_failure((), error, is_for_any_shapes=True)
        if program:
            self.take_over(program)
        elif self.request.falls_back:  # now, since the model's file may be gone by the time that a new shape comes
            session = self.on_cpu(cpu)
            self.latest = None if self.request.wait else session
            is_wanted = not (self.request.wait or scheduler.backlog.why_not_compile(()) or client.is_full())
            if scheduler.fixed is not None and is_wanted:
                scheduler.submit(scheduler.key(scheduler.fixed), Inputs(scheduler.fixed, {}), [])
        self.source.watch.require_unchanged()

    def on_cpu(self, cpu: CpuOpener) -> Session:
        return self.cpu_sessions.get(cpu.options) or self.cpu_sessions.setdefault(
            cpu.options, self.source.use(cpu.open)
        )

    def take_over(self, program: Program) -> None:
        self.latest = program.session
        if self.scheduler.fixed is not None:
            self.cpu_sessions.clear()

    def run(self, run: Run) -> tuple[Any, Session]:
        """Returns what the call does, and the session that has answered."""
        scheduler, feed = self.scheduler, run.feed
        paddable: tuple[Dimension, ...] = ()
        if scheduler.backlog.jobs and scheduler.collect():
            self.plans.clear()
        if scheduler.dimensions and run.outputs is not None and (arrays := as_arrays(feed, self.signature)):
            feed, paddable = arrays, tuple([dimension for dimension in scheduler.dimensions if dimension.suits(arrays)])
        shapes = tuple([(name, shape_of(value)) for name, value in feed.items()])
        try:
            plan, program, result = self.try_programs(run, feed, shapes, paddable)
        except Exception as error:  # the provider's errors have no common base
            if not self.request.falls_back:
                raise
            return self.answer_after(error, run, shapes, scheduler.key(wished_shapes(feed, paddable)))
        if program:
            answer = result, program.session
            self.usage.unsaved[shapes, program.why_on_cpu] += 1
        else:
            answer = self.answer_on_cpu(run, shapes, plan.why_on_cpu)
        if plan.job:  # only now, so that nothing is compiled for inputs that are wrong
            scheduler.submit(plan.job[0], Inputs.copy_of(feed), plan.job[1])
        return answer

    def try_programs(
        self, run: Run, feed: Feed, shapes: ShapeKey, paddable: tuple[Dimension, ...], tries: int = 3
    ) -> tuple[Plan, Program | None, Any]:
        """The plan for a run, and its program and result unless it is the CPU's turn."""
        resident, plan = self.scheduler.resident, self.plans.get((shapes, paddable))
        if plan and (program := resident.programs.get(plan.key)):
            program.last_use = resident.count_use(plan.key)
            if program.last_use % FORGET_AFTER == 0:
                self.plans.clear()
        else:
            plan, program = self.scheduler.plan(feed, paddable)
            if not program:
                return plan, None, None
            if len(self.plans) >= FORGET_AFTER:
                self.plans.clear()
            self.plans[shapes, paddable] = plan._replace(job=None)
        try:
            return plan, program, self.answer_with(program, plan, run, feed)
        except BaseException as error:
            is_callers = isinstance(error, CALLERS_MISTAKES) or CANCELLED in str(error)
            if program.spoiled or (self.request.falls_back and not is_callers):
                resident.drop(program)
            if not isinstance(error, Refused) or tries == 1:
                raise
        return self.try_programs(run, feed, shapes, paddable, tries - 1)  # the entry is gone, so this builds another

    def answer_with(self, program: Program, plan: Plan, run: Run, feed: Feed) -> Any:
        for cut in plan.cuts:
            feed = cut.dimension.resized(feed, cut.size)
        result = program.run(run.call, feed)
        if self.latest is not program.session:
            self.take_over(program)
        if run.outputs is None or not (plan.cuts or program.scalars):
            return result
        names = run.outputs or [arg.name for arg in self.signature.outputs]
        for cut in plan.cuts:
            result = cut_back(names, result, cut.length, cut.axes)
        return [
            array.reshape(()) if name in program.scalars else array for name, array in zip(names, result, strict=True)
        ]

    def answer_on_cpu(self, run: Run, shapes: ShapeKey, why: str) -> tuple[Any, Session]:
        session = self.latest = self.on_cpu(run.cpu)
        result = run.call(session, on_host(run.feed))
        self.usage.unsaved[shapes, why] += 1
        if why == reasons.NEW_SHAPES and is_worker():
            self.usage.save()
        return result, session

    def answer_after(self, error: Exception, run: Run, shapes: ShapeKey, key: ShapeKey) -> tuple[Any, Session]:
        """If the fault is the caller's, the CPU raises onnxruntime's own error. Its session may lack our `dims`."""
        is_mistake = isinstance(error, CALLERS_MISTAKES)
        try:
            answer = self.answer_on_cpu(run, shapes, reasons.NOT_PINNED_SIZE if is_mistake else reasons.of_error(error))
        except ModelChanged:
            raise error from None
        if not is_mistake:
            self.scheduler.note_failure(key, error)
        return answer

    def wait(self, timeout: float | None) -> bool:
        """With fixed shapes it also loads the program, so that the CPU's session is freed."""
        scheduler = self.scheduler
        is_done = scheduler.backlog.wait(timeout)
        if scheduler.collect():
            self.plans.clear()
            if scheduler.fixed is not None and scheduler.programs and not scheduler.backlog.why_not_compile(()):
                with suppress(UserError):  # the next run meets it again
                    if program := scheduler.programs.load(scheduler.fixed):
                        self.take_over(program)
        return is_done
