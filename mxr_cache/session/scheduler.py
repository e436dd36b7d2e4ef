"""Deciding who answers a run: a program, with what padding; or else the CPU, and whether to ask for a compile."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from mxr_cache.building import client
from mxr_cache.building.choosing import GpuChoice
from mxr_cache.building.jobs import Job
from mxr_cache.building.planning import BETTER_THAN_THE_CPU, GOOD_ENOUGH, Planner
from mxr_cache.building.request import Request
from mxr_cache.building.verify import NeedsInputs
from mxr_cache.graph.feeds import Feed, Inputs, ShapeKey, fixed_shapes, require_fit, shape_key, shapes_of
from mxr_cache.graph.inputs import Shapes
from mxr_cache.graph.model import Signature
from mxr_cache.graph.padding import (
    GIVEN,
    CutAxes,
    Dimension,
    best_program,
    excess,
    is_foreseen,
    padded_dimensions,
    wished_shapes,
)
from mxr_cache.provider.environment import with_absolute_files
from mxr_cache.provider.setup import Provider
from mxr_cache.session import reasons
from mxr_cache.session.backlog import Backlog
from mxr_cache.session.program import Program
from mxr_cache.session.programs import Programs
from mxr_cache.session.resident import Resident
from mxr_cache.store.source import Source
from mxr_cache.store.usage import Usage
from mxr_cache.system.errors import NotCached, Passing, UserError, one_line
from mxr_cache.system.temporary import TemporaryFolder

MANY_SHAPES = 8
MOST_JOBS = 3  # for one program. More mean that this process cannot load what the builder stores


class Cut(NamedTuple):
    dimension: Dimension
    length: int
    size: int
    axes: CutAxes


class Plan(NamedTuple):
    key: ShapeKey  # of the program that answers, or that is missing
    cuts: tuple[Cut, ...] = ()
    why_on_cpu: str = ""
    job: tuple[ShapeKey, list[Dimension]] | None = None  # to ask for, once the inputs have proved to be valid


class Scheduler:
    def __init__(self, request: Request, source: Source, choice: GpuChoice, signature: Signature, usage: Usage) -> None:
        self.request, self.source, self.choice, self.signature, self.usage = request, source, choice, signature, usage
        self.provider = choice.known_provider(source.store.of_model(source.checksum))
        self.depends_on_shapes = (self.provider or choice.search.plugins[0]).traits.is_migraphx
        self.fixed = fixed_shapes(signature, self.depends_on_shapes)
        self.dimensions = [] if self.fixed else padded_dimensions(request.pad, request.pads_automatically, signature)
        given_sizes = math.prod(len(dimension.sizes) for dimension in self.dimensions if dimension.kind == GIVEN)
        self.resident = Resident(request.resident, given_sizes, source.size, by_uses=not request.wait)
        self.planner, self.backlog = Planner(request, source), Backlog()
        self.programs: Programs | None = None  # once the provider is known
        self.spare: TemporaryFolder | None = None  # for the builder, where the cache cannot be written
        self.asked: Counter[ShapeKey] = Counter()
        self.missed: set[ShapeKey] = set()
        self.warnings: set[str] = set()

    def connect(self) -> Programs:
        """Unless an entry or a builder has shown the way to the GPU, this searches for it."""
        self.provider = self.provider or self.choice.provider()
        self.programs = self.programs or Programs(self.request, self.source, self.provider, self.resident)
        return self.programs

    def start(self) -> Program | None:
        """What is done when the model is opened. Returns the program for fixed shapes, if it is there."""
        request, fixed = self.request, self.fixed
        if not request.wait:
            for shapes, count in self.usage.stored().counts.items():
                self.resident.uses[self.key(dict(shapes))] += count.gpu + count.cpu
        if not (request.wait or request.only_if_cached or self.provider):
            return None
        programs = self.connect()
        if fixed is not None and (program := programs.load(fixed)):
            return program
        if fixed is not None and request.wait:
            with suppress(NeedsInputs):  # the first run brings some
                return programs.load(fixed, Inputs(fixed, {}))
        programs.require_any()
        if request.wait:
            self.source.keep_copy(request.max_bytes)
        return None

    def key(self, shapes: Shapes) -> ShapeKey:
        if self.programs:
            return self.programs.key(shapes)
        return shape_key(shapes) if self.depends_on_shapes else ()

    def plan(self, feed: Feed, paddable: Sequence[Dimension]) -> tuple[Plan, Program | None]:
        """It loads the program. With wait=True it also compiles, and raises where that fails."""
        shapes, dimensions = shapes_of(feed), self.planner.still_open(paddable)
        if self.fixed and self.depends_on_shapes and shapes != self.fixed:
            require_fit(self.signature, feed)
        most = GOOD_ENOUGH if self.request.wait else BETTER_THAN_THE_CPU
        best = self.programs.best_for(feed, self.planner.proved(dimensions), most) if self.programs else None
        wished = self.key(wished_shapes(feed, dimensions))
        key = wished if best is None else self.key(best)
        now = self.resident.count_use(key)
        if reason := self.backlog.why_not_load(key):
            return Plan(key, why_on_cpu=reason), None
        if best is not None and not self.resident.has_place_for(key, self.backlog.awaited()):
            return Plan(key, why_on_cpu=reasons.CROWDED), None
        if best is not None and (program := self.connect().load(best)):
            self.asked.pop(key, None)
            program.last_use, job = now, self.better_program(feed, best, dimensions)
            return self.plan_on(best, shapes, dimensions)._replace(job=job), program
        self.note_miss(wished)
        if reason := self.backlog.why_not_compile(wished):
            return Plan(wished, why_on_cpu=reason), None
        if self.request.wait:
            inputs = self.inputs_to_compile(feed, dimensions)
            return self.plan_on(inputs.shapes, shapes, dimensions), self.connect().load(inputs.shapes, inputs)
        reason = self.why_no_job(wished, shapes, dimensions)
        return Plan(wished, (), reason or reasons.COMPILING, None if reason else (wished, dimensions)), None

    def plan_on(self, padded: Shapes, shapes: Shapes, dimensions: list[Dimension]) -> Plan:
        cuts = []
        for dimension in dimensions:
            length, size = dimension.length(shapes), dimension.length(padded)
            if length and size and length != size:
                cuts.append(Cut(dimension, length, size, self.planner.proofs[dimension].cut_axes))
        return Plan(self.key(padded), tuple(cuts))

    def inputs_to_compile(self, feed: Feed, dimensions: list[Dimension]) -> Inputs:
        """Raises onnxruntime's own error for wrong ones."""
        for name in feed.keys() - {arg.name for arg in self.signature.inputs}:
            if all(spec.name != name for spec in self.source.model.inputs):  # which lists those with a default too
                raise InvalidArgument(f"Invalid input name: {name}")
        require_fit(self.signature, feed)
        self.planner.prove(feed, dimensions)
        return self.planner.inputs_to_compile(self.connect().catalog, feed, dimensions)

    def better_program(
        self, feed: Feed, used: Shapes, dimensions: list[Dimension]
    ) -> tuple[ShapeKey, list[Dimension]] | None:
        """The job for one that is less oversized, or that is exact where nearly all runs have the same shapes."""
        shapes = shapes_of(feed)
        if self.request.wait or used == shapes:
            return None
        if self.usage.steady_shapes == shape_key(shapes):
            dimensions = [dimension for dimension in dimensions if dimension.kind == GIVEN]
        key = self.key(wished_shapes(feed, dimensions))
        is_wanted = excess(used, shapes, dimensions) > GOOD_ENOUGH and not self.backlog.why_not_compile(key)
        self.resident.uses[key] += 2 * is_wanted
        return (key, dimensions) if is_wanted and not self.why_no_job(key, shapes, dimensions) else None

    def why_no_job(self, key: ShapeKey, shapes: Shapes, dimensions: list[Dimension]) -> str | None:
        awaited = self.backlog.awaited()
        if key in awaited or best_program(map(dict, awaited), shapes, dimensions, GOOD_ENOUGH):
            return reasons.COMPILING
        is_sure = self.fixed == shapes or not key or is_foreseen(shapes, dimensions, self.signature)
        if (
            self.resident.uses[key] < 2
            and not is_sure
            and not (self.programs and self.programs.catalog.has_old_program(shapes))
        ):
            return reasons.NEW_SHAPES
        if not self.resident.has_place_for(key, awaited):
            return reasons.CROWDED
        return reasons.QUEUE_FULL if client.is_full() else None

    def note_miss(self, key: ShapeKey) -> None:
        most = max(MANY_SHAPES, self.request.resident or 0)
        if len(self.missed) <= most:
            self.missed.add(key)
            if len(self.missed) > most:
                cure = "Each needs a program of its own: let `pad` bring them to a few sizes"
                self.request.warn(f"The inputs have come in {len(self.missed)} shapes already. {cure}")

    def submit(self, key: ShapeKey, inputs: Inputs, dimensions: list[Dimension]) -> None:
        if self.asked[key] >= MOST_JOBS and self.programs and key not in self.backlog.awaited():
            del self.asked[key]
            why = self.source.store.explain_miss(self.programs.catalog.key(dict(key)), self.source.path)
            return self.note_failure(key, Passing(f"What was compiled cannot be loaded: {why}"))
        if not (self.spare or self.source.store.can_take(2 * self.source.size)):
            with suppress(OSError):
                self.spare = TemporaryFolder()
        request = replace(self.request, options=with_absolute_files(self.request.options))  # it has another directory
        job = Job(
            request,
            self.source,
            self.choice.search,
            self.provider,
            inputs,
            dimensions,
            dict(self.planner.proofs),
            self.fixed is None,
            self.spare.path if self.spare else None,
        )
        self.asked[key] += self.backlog.add(key, lambda: client.submit(job))

    def collect(self) -> list[ShapeKey]:
        """Take note of the jobs that are done, and return their keys."""
        done = []
        for key, outcome in self.backlog.finished():
            done.append(key)
            self.planner.proofs |= outcome.proofs
            self.choice.outcome = self.choice.outcome or outcome.provider
            if isinstance(outcome.provider, Provider):
                self.provider = self.provider or outcome.provider
            self.source.store.refresh()
            try:
                if outcome.error and not isinstance(outcome.error, NeedsInputs):
                    self.note_failure(key, outcome.error, outcome.is_for_any_shapes)
                elif self.provider:
                    self.connect().refresh(self.spare.path if self.spare else None)
            except UserError as error:
                self.note_failure(key, error, is_for_any_shapes=True)
        return done

    def note_failure(self, key: ShapeKey, error: Exception, is_for_any_shapes: bool = False) -> None:
        self.backlog.note_failure(key, error, is_for_any_shapes)
        if not isinstance(error, NotCached):
            self.warn_once("failure", f"The CPU answers in place of the GPU: {one_line(error)}")

    def warn_once(self, subject: str, text: str) -> None:
        if subject not in self.warnings:
            self.warnings.add(subject)
            self.request.warn(text)
