"""Which session answers a run: a few stay resident, each with the program for one set of input shapes."""

import itertools
import math
import os
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from mxr_cache.building.obtain import not_cached, obtain_program, obtain_proof
from mxr_cache.building.verify import NeedsInputs
from mxr_cache.graph.feeds import Inputs, require_fit, shapes_of
from mxr_cache.graph.inputs import Shapes
from mxr_cache.graph.model import Signature
from mxr_cache.graph.padding import Dimension, as_arrays, cut_back
from mxr_cache.provider.reference import Feed
from mxr_cache.provider.sessions import open_in, placement
from mxr_cache.provider.setup import CPU, Provider
from mxr_cache.session.lookup import Lookup
from mxr_cache.session.program import Call, Program, Refused
from mxr_cache.store.evict import total_bytes
from mxr_cache.system.lazy import cached_property
from mxr_cache.system.process import T

RESIDENT, RESIDENT_BYTES = 4, 10**9  # the default: up to so many programs, while they are no larger together
MANY_SHAPES = 8
Slot = tuple[tuple[str, tuple[int, ...]], ...]  # a program's shapes, in a form that a dict can have as its key


class Run(NamedTuple):
    call: Call[Any]
    feed: Feed  # as the caller gave it
    padded: Feed
    lengths: dict[Dimension, int]  # of the padded dimensions, before
    outputs: Sequence[str] | None
    slot: Slot


class Runner:
    """It waits for each compile."""

    def __init__(self, lookup: Lookup) -> None:
        self.lookup, self.request = lookup, lookup.request
        self.resident: dict[Slot, Program] = {}
        self.uses: Counter[Slot] = Counter()
        self.clock = itertools.count(1)
        self.opening: dict[tuple[int, Slot], threading.Lock] = {}  # by process, since a fork may inherit a held lock
        self.latest: Session | None = None  # it answered the last run, or will answer the first
        self.cpu: Session | None = None  # only where it is needed
        self.loaded_signature: Signature | None = None
        self.warned = False

    @cached_property
    def fixed_shapes(self) -> Shapes | None:
        """If one program serves every run. onnxruntime shows a scalar and an unknown rank alike."""
        inputs = [arg for arg in self.lookup.signature.inputs if not arg.type.startswith("optional")]
        if self.lookup.has_shapes and not all(a.shape and all(isinstance(d, int) for d in a.shape) for a in inputs):
            return None
        # An open dimension is checked at 2, since at 1 a sum is like its term.
        return {arg.name: tuple(dim if isinstance(dim, int) else 2 for dim in arg.shape) for arg in inputs}

    @property
    def limit(self) -> int:
        """How many programs stay resident."""
        size = max((program.size for program in list(self.resident.values())), default=self.lookup.source.size)
        padded = math.prod(len(dimension.sizes) for dimension in self.lookup.padding)
        return self.request.resident or max(min(RESIDENT, RESIDENT_BYTES // max(size, 1)), padded)

    def open_on_cpu(self) -> Session:
        options = {key: value for key, value in self.request.options.items() if key.startswith("session.")}
        setup = replace(self.request, options=options).setup(Provider(CPU))
        return self.lookup.source.use(lambda file: open_in(None, None, setup, file, self.request.dims))

    def on_cpu(self) -> Session:
        session = self.cpu = self.cpu or self.open_on_cpu()
        return session

    def providers(self) -> list[str]:
        return self.latest.get_providers() if self.latest else [self.lookup.setup.traits.ep_name, CPU.ep_name]

    def start(self) -> None:
        """What is done when the session is opened."""
        lookup, shapes = self.lookup, self.fixed_shapes
        lookup.find_provider()
        if shapes is not None and (program := lookup.load_stored(shapes)):
            return self.admit((), program)
        if shapes is not None:
            with suppress(NeedsInputs):
                return self.admit((), obtain_program(lookup, Inputs(shapes, {})))
        self.require_any_program()
        self.keep_copy_of_model()

    def require_any_program(self) -> None:
        if self.request.only_if_cached and not self.lookup.has_any_program():
            why = self.lookup.store.explain_miss(self.lookup.any_shapes, self.lookup.source.path)
            raise not_cached(self.request, f"no program is stored for any input shape ({why})")

    def keep_copy_of_model(self) -> None:
        """A copy must not push a program out of the cache."""
        source, bound = self.lookup.source, self.request.max_bytes
        source.keep_copy(may_add=bound is None or total_bytes(self.lookup.store) + source.size <= bound)

    def run(self, call: Call[T], feed: Feed, outputs: Sequence[str] | None = None) -> T:
        """With `outputs`, the call returns the arrays of these names, or of all if it is empty; so it can be padded."""
        padded, lengths = feed, {}
        if self.lookup.padding and outputs is not None and (arrays := as_arrays(feed, self.lookup.signature)):
            shapes, padded = shapes_of(arrays), arrays
            for dimension in self.lookup.padding:
                if size := dimension.size_for(shapes):
                    padded, lengths[dimension] = dimension.resized(padded, size), dimension.length(shapes) or 0
        answer: T = self.answer(Run(call, feed, padded, lengths, outputs, self.slot_of(shapes_of(padded))))
        return answer

    def slot_of(self, shapes: Shapes) -> Slot:
        """A further input, such as one that overrides an initializer, needs a program that was checked with it."""
        fixed = self.fixed_shapes
        if fixed is not None and (shapes.keys() <= fixed.keys() or not self.lookup.has_shapes):
            return ()
        return tuple(sorted((self.lookup.compiled_shapes(shapes) if self.lookup.provider else shapes).items()))

    def prove_padding(self, run: Run) -> None:
        for dimension in run.lengths:
            obtain_proof(self.lookup, dimension, as_arrays(run.feed, self.lookup.signature) or {})

    def is_proved(self, run: Run) -> bool:
        return all((proof := self.lookup.stored_proof(dimension)) and not proof.refusal for dimension in run.lengths)

    def answer(self, run: Run) -> Any:
        if not self.is_proved(run):
            require_fit(self.lookup.signature, run.padded)
            self.prove_padding(run)
        for _ in range(2):
            try:
                return self.answer_with(self.resident.get(run.slot) or self.open_program(run), run)
            except Refused:  # its entry is gone, so the next turn builds another
                continue
        return self.answer_with(self.open_program(run), run)

    def answer_with(self, program: Program, run: Run) -> Any:
        program.last_use, self.latest = next(self.clock), program.session
        try:
            result = program.run(run.call, run.padded)
        except BaseException:
            if program.spoiled and self.resident.get(run.slot) is program:
                self.resident.pop(run.slot, None)
            raise
        if run.outputs is None or not (run.lengths or program.scalars):
            return result
        names = run.outputs or [arg.name for arg in self.lookup.signature.outputs]
        for dimension, length in run.lengths.items():
            result = cut_back(names, result, length, self.lookup.proofs[dimension.name].cut_axes)
        return [
            array.reshape(()) if name in program.scalars else array for name, array in zip(names, result, strict=True)
        ]

    def open_program(self, run: Run) -> Program:
        with self.opening.setdefault((os.getpid(), run.slot), threading.Lock()):
            if not (program := self.resident.get(run.slot)):
                self.require_known_names(run.padded)
                require_fit(self.lookup.signature, run.padded)
                self.count_use(run.slot)
                program = obtain_program(self.lookup, Inputs.copy_of(run.padded))
                self.admit(run.slot, program)
            return program

    def require_known_names(self, feed: Feed) -> None:
        """The signature leaves out the initializers that a caller may override, so the model is asked too."""
        for name in feed.keys() - {arg.name for arg in self.lookup.signature.inputs}:
            if all(spec.name != name for spec in self.lookup.source.model.inputs):
                raise InvalidArgument(f"Invalid input name: {name}")

    def count_use(self, slot: Slot) -> None:
        self.uses[slot] += 1
        if len(self.uses) > max(MANY_SHAPES, self.request.resident or 0) and not self.warned:
            self.warned = True
            cure = "Each needs a program of its own: let `pad` bring them to a few sizes"
            self.request.warn(f"The inputs have come in {len(self.uses)} shapes already. {cure}")

    def admit(self, slot: Slot, program: Program) -> None:
        if not self.loaded_signature:
            self.loaded_signature = Signature.of(program.session)
            self.report_nodes_on_cpu(program.session)
        program.last_use, self.latest = next(self.clock), program.session
        self.resident[slot] = program
        others = sorted((pair for pair in list(self.resident.items()) if pair[0] != slot), key=self.worth, reverse=True)
        for other, _ in others[self.limit - 1 :]:
            self.resident.pop(other, None)

    def worth(self, resident: tuple[Slot, Program]) -> int:
        """The least worthy program makes way for a new one."""
        return resident[1].last_use

    def report_nodes_on_cpu(self, session: Session) -> None:
        placed = placement(session, self.lookup.setup.traits)
        if placed.all_on_cpu:
            cure = "Some need every dimension given in `dims`"
            self.request.warn(f"Running on the CPU: the provider took no node. {cure}. {placed}")
        elif placed.on_cpu:
            self.request.warn(f"Running partly on the CPU: {placed}")

    def wait(self, timeout: float | None) -> bool:
        return True
