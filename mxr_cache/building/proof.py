"""Proving that padding leaves a model's answers alone: the CPU padded against the CPU unpadded, within rounding."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.graph.compare import Array, Arrays, Tolerance, compare_arrays
from mxr_cache.graph.dataflow import PASSES_VALUES_ON, jumps, scores_behind, walk
from mxr_cache.graph.feeds import Feed, shapes_of
from mxr_cache.graph.inputs import generate_inputs, is_mask, partial_mask
from mxr_cache.graph.model import Model, ModelFile, parse_model
from mxr_cache.graph.padding import BATCH, GIVEN, CutAxes, Dimension, cut_back
from mxr_cache.graph.parts import MARGIN
from mxr_cache.provider.reference import CpuReference, open_changed, plain_cpu, run_if_possible
from mxr_cache.provider.running import run_to_arrays
from mxr_cache.provider.setup import Setup
from mxr_cache.system.errors import one_line
from mxr_cache.system.lazy import cached_property

ROUNDING = {2: 2e-3, 4: 1e-5, 8: 1e-12}  # the relative error that is allowed, by the bytes of a floating-point number
WIDEST_ROUNDING = {2: 2e-3, 4: 5e-4, 8: 1e-12}  # where the CPU's own outputs are seen to move that far
SUMMING_ERROR = 1e-6  # of a long sum in another order. To see that, the inputs and weights are moved by so much
SHORT = 3  # the length of a short run. A single token would show nothing of how positions are scaled
ARITHMETIC = PASSES_VALUES_ON | {"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Concat", "Gather"}

Trial = tuple[int, int, Feed]  # a length, the size that it is padded to, and inputs of that length


class Proof(NamedTuple):
    cut_axes: CutAxes
    refusal: str = ""
    is_final: bool = True  # else other inputs of the caller's may show more
    largest: int = 0  # the size up to which a short run is proved. A model may compute in another way above some size


class Probe(NamedTuple):
    """The model on the CPU, with the scores behind its class numbers as further outputs."""

    session: Session
    outputs: set[str]  # the model's own
    scores: Mapping[str, str]
    divisors: set[str]


@dataclass
class Evidence:
    cut_axes: CutAxes = field(default_factory=CutAxes)
    values: dict[tuple[str, int], set[bytes]] = field(default_factory=lambda: defaultdict(set))  # by output and length


@dataclass(frozen=True)
class Prover:
    model: Model
    file: ModelFile
    setup: Setup
    dims: Mapping[str, int]
    feed: Feed  # the caller's, unpadded

    @cached_property
    def probe(self) -> Probe | str:
        """Or why there is none."""
        proto = parse_model(self.file)
        outputs, scores = {value.name for value in proto.graph.output}, scores_behind(proto.graph)
        for name in set(scores.values()) - outputs:  # a class number would hide a change until it tips
            proto.graph.output.add(name=name)
        try:
            session = open_changed(proto, self.model, self.file, plain_cpu(self.setup), self.dims)
        except Exception as error:  # onnxruntime's errors have no common base
            return f"cannot be checked, since the CPU cannot run the model: {one_line(error)}"
        return Probe(session, outputs, scores, divisors_in(proto.graph))

    def prove(self, dimension: Dimension) -> Proof:
        if self.model.random_outputs:
            return refused(dimension, "cannot be checked, since a random operator feeds the outputs")
        if isinstance(probe := self.probe, str):
            return refused(dimension, probe, False)
        evidence = Evidence()
        if why := self.objection(probe, dimension, self.trials(dimension, probe.divisors), evidence):
            return refused(dimension, why)
        moved = {name for (name, _), values in evidence.values.items() if len(values) > 1}
        moved |= {name for name, _ in evidence.values} & self.model.constant_outputs
        for name in sorted(probe.outputs - moved):
            if probe.scores.get(name) not in moved:
                why = f"the CPU gave no numbers for '{name}' that move with the inputs, padded and unpadded"
                return refused(dimension, f"cannot be checked, since {why}", False)
        if dimension.kind == BATCH and any(evidence.cut_axes.get(name) != [0] for name in probe.outputs):
            return refused(dimension, "is not automatic, since it does not lead every output")
        proof = Proof({name: axes for name, axes in evidence.cut_axes.items() if name in probe.outputs})
        size = dimension.sizes[-1] if dimension.kind == GIVEN else dimension.size_for(shapes_of(self.feed)) or 1
        extended = self.extend(dimension, proof, size)
        return extended if extended.is_final else proof  # the model may take only a smaller size

    def extend(self, dimension: Dimension, proof: Proof, size: int) -> Proof:
        """To a larger size, by the shortest run that the model takes: a program serves those too."""
        if isinstance(probe := self.probe, str):
            return refused(dimension, probe, False)
        own, evidence = dimension.length(shapes_of(self.feed)) or 1, Evidence(dict(proof.cut_axes))
        lengths = {min(length, size - 1) for length in (own, *(SHORT << power for power in range(own.bit_length())))}
        for length in sorted(lengths - {0}, key=lambda length: (length < SHORT, length)):
            trials = [(length, size, feed) for feed in self.feeds_of_length(dimension, own, length, probe.divisors)[:2]]
            if why := self.objection(probe, dimension, trials, evidence):
                return refused(dimension, why)
            if evidence.values:
                return proof._replace(largest=size)
        return refused(dimension, f"cannot be checked, since the CPU cannot run the model padded to {size}", False)

    def objection(self, probe: Probe, dimension: Dimension, trials: Iterable[Trial], evidence: Evidence) -> str | None:
        """What speaks against the padding. What speaks for it is added to the evidence."""
        for length, size, feed in trials:
            expected = run_if_possible(lambda: probe.session, feed)
            padded = expected and run_if_possible(lambda: probe.session, dimension.resized(feed, size))
            if not (expected and padded):
                continue
            for name in expected.keys() | padded.keys():
                if name not in expected or name not in padded or (name.endswith("]") and name not in probe.outputs):
                    return f"cannot be undone in the sequence or map '{name}'"
                evidence.cut_axes.setdefault(name, axes_of(expected[name], padded[name], length, size))
                (actual,) = cut_back([name], [padded[name]], length, evidence.cut_axes)
                if not is_informative(expected[name], actual, name in probe.outputs):
                    continue
                if change := self.change_in(name, feed, expected[name], actual):
                    return f"from {length} to {size} changes the model's answers: {change}"
                evidence.values[name, length].add(actual.tobytes())
        return None

    def change_in(self, name: str, feed: Feed, expected: Array, actual: Array) -> str | None:
        match = compare_arrays(name, expected, actual, Tolerance(half=self.model.half, noise=ROUNDING))
        return (
            match.why if match.verdict == "different" and not self.is_rounding(name, feed, expected, actual) else None
        )

    def is_rounding(self, name: str, feed: Feed, expected: Array, actual: Array) -> bool:
        """Some models magnify the last bit, and the CPU sums in another order at another size. Measure by how much."""
        widest = Tolerance(half=self.model.half, noise=WIDEST_ROUNDING)
        if self.model.quantized_outputs or compare_arrays(name, expected, actual, widest).verdict == "different":
            return False
        variants = CpuReference(self.model, self.file, self.setup, self.dims).variants(feed, SUMMING_ERROR)
        distance = np.nanmax(abs(actual - expected))
        return any(distance <= MARGIN * np.nanmax(abs(run[name] - expected)) for run in variants if name in run)

    def trials(self, dimension: Dimension, divisors: set[str]) -> Iterator[Trial]:
        """The caller's own run, and short inputs, in which the padding weighs the most. Large ones get few kinds."""
        shapes = shapes_of(self.feed)
        own, size = dimension.length(shapes) or 1, dimension.size_for(shapes) or 1
        thorough, brief = [(1, 4), (2, max(4, min(size, 16)))], [(3, 4), (min(own, size - 1), size)]
        if dimension.kind == GIVEN:
            thorough, brief = [(own, size), *thorough], [*brief, (size // 2, size), (own, dimension.sizes[-1])]
        for pair in dict.fromkeys(thorough + brief):
            if 0 < pair[0] < pair[1]:
                feeds = self.feeds_of_length(dimension, own, pair[0], divisors)
                yield from ((*pair, feed) for feed in (feeds if pair in thorough else feeds[:2]))

    def largest_size(self, dimension: Dimension, axes: CutAxes, wished: int) -> int:
        """Up to the wished one, at which the caller's run still gives its answers: a model may take only so many."""
        session = CpuReference(self.model, self.file, self.setup, self.dims).session
        length, expected = dimension.length(shapes_of(self.feed)) or 1, run_to_arrays(session, self.feed)

        def is_too_large(size: int) -> bool:
            padded = run_if_possible(lambda: session, dimension.resized(self.feed, size))
            actual = padded and dict(zip(padded, cut_back(padded, list(padded.values()), length, axes), strict=True))
            return not actual or any(self.change_in(name, self.feed, expected[name], actual[name]) for name in expected)

        if not is_too_large(wished):
            return wished
        return length + bisect.bisect_left(range(length + 1, wished), True, key=is_too_large)

    def feeds_of_length(self, dimension: Dimension, own_length: int, length: int, divisors: set[str]) -> list[Feed]:
        own, padded = dimension.resized(self.feed, length), {place.input for place in dimension.places}
        # Whole numbers beside the padded inputs are a rate, a length or the like, which must stay valid.
        kept = {name: value for name, value in own.items() if name not in padded and value.dtype.kind in "iu"}
        kept = {name: np.where(value == own_length, length, value).astype(value.dtype) for name, value in kept.items()}
        own |= kept
        usual, varied = (own | generate_inputs(self.model, shapes_of(own), varied) | kept for varied in (False, True))
        masks = [name for name in own if is_mask(name) and name in padded]
        floats: Arrays = {name: value for name, value in usual.items() if value.dtype.kind == "f" and name not in masks}
        changes: list[Arrays] = [
            {name: np.flip(varied[name]).copy() for name in masks},  # as when a tokenizer pads on the left
            {name: np.asarray(-abs(value)) for name, value in floats.items()},
            {name: np.asarray(-abs(value) / 1000) for name, value in floats.items()},
            {name: np.asarray(abs(value) / 1000) for name, value in floats.items()},
            {name: np.asarray(value * 30) for name, value in floats.items()},
        ]
        switches = {name: value for name, value in own.items() if name not in padded and value.dtype.kind in "biu"}
        lengths = {name for name in kept if own_length > 1 and np.any(self.feed[name] == own_length)}
        changes += other_settings(switches, lengths, divisors)
        unnamed = [name for name in own if name in padded and name not in masks and may_be_mask(self.feed[name])]
        for name in unnamed:
            partial = partial_mask(np.ones_like(own[name]))
            changes += [{name: partial}, {name: np.flip(partial).copy()}]
        feeds = [usual, varied, *(usual | change for change in changes if change)]
        return list(filter(dimension.suits, feeds if masks_a_whole_row(own) else [own, *feeds]))


def refused(dimension: Dimension, why: str, is_final: bool = True) -> Proof:
    cure = f"Leave '{dimension.name}' out of `pad`, or export the model with a mask"
    return Proof({}, f"Padding '{dimension.name}' {why}. {cure}.", is_final)


def is_informative(expected: Any, actual: Any, is_output: bool) -> bool:
    """A tensor from inside the model may hold the padding in any place. An output must come back in its own shape."""
    if expected.shape != actual.shape:
        return is_output
    return bool(expected.size and (expected.dtype.kind != "f" or np.isfinite(expected).any()))


def other_settings(switches: Arrays, lengths: set[str], divisors: set[str]) -> list[Arrays]:
    """Of unpadded flags and whole numbers, alone and together. A length of 0, or past the end, would mean nothing."""

    def settings(name: str) -> list[Array]:
        value = switches[name]
        if name in lengths or is_mask(name):
            return [np.ones_like(value)] * 3
        if name in divisors and value.dtype != bool:
            return [np.asarray(abs(value) + 1, value.dtype)] * 3
        return [
            np.zeros_like(value),
            np.ones_like(value),
            np.asarray(~value if value.dtype == bool else value + 1, value.dtype),
        ]

    each = {name: settings(name) for name in switches}
    alone = [{name: value} for name in each for value in each[name]]
    together = [dict(zip(each, values, strict=True)) for values in zip(*each.values(), strict=True)]
    return alone + together if len(each) > 1 else alone


def divisors_in(graph: Any) -> set[str]:
    """The tensors from which a divisor is computed. onnxruntime 1.24 crashes where a whole number is divided by 0."""
    found: set[str] = set()
    for node in reversed(list(walk(graph.node))):
        if node.op_type in ("Div", "Mod"):
            found.add(node.input[1])
        makes_floats = node.op_type == "Cast" and not jumps(node)
        if found.intersection(node.output) and node.op_type in ARITHMETIC and not makes_floats:
            found.update(node.input)
    return found


def may_be_mask(value: Array) -> bool:
    """By its values, for an input such as `input_1` whose name says nothing."""
    return bool(value.dtype.kind in "biu" and value.any() and ((value == 0) | (value == 1)).all())


def masks_a_whole_row(feed: Feed) -> bool:
    """As when an input that is padded on the left is cut short. The answers then mean nothing, padded or not."""
    return any(np.ndim(value) and not np.any(value, axis=-1).all() for name, value in feed.items() if is_mask(name))


def axes_of(unpadded: Any, padded: Any, length: int, size: int) -> list[int]:
    return [axis for axis, pair in enumerate(zip(unpadded.shape, padded.shape, strict=False)) if pair == (length, size)]
