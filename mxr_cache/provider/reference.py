"""The one comparison with the CPU, for the cache and the checker.

Outputs that are not plainly close get a wider bound, which is measured: it follows from how far the CPU's own outputs
move when the inputs and the weights move by a rounding error. Nothing switches the comparison off.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.graph.compare import (
    DEVICE_NOISE,
    KERNEL_NOISE,
    Array,
    Arrays,
    Match,
    Tolerance,
    compare_arrays,
    computed_in_half,
    worst,
)
from mxr_cache.graph.feeds import Feed
from mxr_cache.graph.inputs import Random
from mxr_cache.graph.model import Model, ModelFile, parse_model
from mxr_cache.graph.parts import MARGIN, NORM_CHANGE, lost_part
from mxr_cache.provider.advice import describe_exchange
from mxr_cache.provider.running import run_to_arrays
from mxr_cache.provider.sessions import open_in
from mxr_cache.provider.setup import DATA_FOLDER, Setup

LOSSY_SWITCHES = ("int8_enable", "fp8_enable", "bf16_enable")
# How far the inputs and weights are moved, relative to their size, by whether the GPU computes in fp16.
ROUNDING_ERROR = {False: 2**-23, True: 2**-11}
NEAR_TIE = {False: 1e-4, True: 5e-3}  # for outputs that jump: enough to tip whatever an honest GPU may tip
QUANTIZED_TIE = 1e-2
QUANTIZED_DISTANCE = 0.25  # relative; int8 MiniLM on the CPU is up to 0.15 from itself with optimizations off
HALF_FLOOR = 1e-6  # fp16 has next to no digits below this
SMALLEST_WEIGHT = 16  # values; a smaller constant may be an exponent or a scale for Resize, which must stay


class Judgement(NamedTuple):
    match: Match
    exchanged: list[str]  # the outputs that came back under each other's names
    unproven: set[frozenset[str]]  # outputs that showed nothing, and pairs that could have been exchanged unseen

    def describe(self) -> str:
        return describe_exchange(self.exchanged) if self.exchanged else f"{self.match.why}."


class CpuReference:
    """The CPU provider's session of a model. Creating it raises if the CPU cannot open the model."""

    def __init__(self, model: Model, file: ModelFile, setup: Setup, dims: Mapping[str, int]) -> None:
        self.model, self.file, self.setup, self.dims = model, file, setup, dims
        self.quiet = plain_cpu(setup)
        self.session = open_in(None, None, self.quiet, file, dims)

    def run(self, feed: Feed) -> Arrays | None:
        return run_if_possible(lambda: self.session, feed)

    def judge(self, feed: Feed, expected: Arrays, actual: Arrays) -> Judgement:
        """`expected` is what run() gave for the feed."""
        if expected.keys() != actual.keys():
            why = f"only one side has the output '{min(expected.keys() ^ actual.keys())}'"
            return Judgement(Match("different", None, why), [], set())
        floats = [array for array in actual.values() if array.dtype.kind == "f"]
        half = self.model.half or self.setup.uses_half or any(map(computed_in_half, floats))
        variants = cache(lambda nudge: list(self.variants(feed, nudge)))

        def judge_as(name: str, array: Array) -> Match:
            return self.judge_output(name, expected[name], array, half, variants)

        matches = {name: judge_as(name, actual[name]) for name in expected}
        steady = [name for name in expected if not is_among(name, self.model.random_outputs)]
        wrong = [name for name in expected if matches[name].verdict == "different"]
        exchanged = [a for a in wrong if any(judge_as(b, actual[a]).verdict != "different" for b in wrong)]
        exchanged = exchanged if len(exchanged) > 1 else exchanged_though_alike(steady, expected, actual, half)
        unproven = {
            frozenset([a, b]) for a, b in itertools.combinations(steady, 2) if alike(expected[a], expected[b], half)
        }
        unproven |= {frozenset([a]) for a in steady if matches[a].verdict == "inconclusive" or is_blank(expected[a])}
        match = worst([*matches.values(), Match("identical", 0.0)])
        return Judgement(match._replace(verdict="different") if exchanged else match, exchanged, unproven)

    @np.errstate(all="ignore")  # a difference may overflow
    def judge_output(
        self, name: str, expected: Array, actual: Array, half: bool, variants: Callable[[float], list[Arrays]]
    ) -> Match:
        if (expected.shape, actual.size) == ((), 1):  # MIGraphX has no scalars
            actual = actual.reshape(())
        same_form = (expected.shape, expected.dtype) == (actual.shape, actual.dtype)
        is_float = expected.dtype.kind in "fc"
        if same_form and is_float:
            numbers = np.isfinite(expected)
            if not np.isfinite(actual[numbers]).all():
                return Match("different", None, f"'{name}' has NaN or infinity where the CPU has numbers")
            actual = np.where(numbers, actual, expected)  # kernels differ in what they make of NaN
        match = compare_arrays(name, expected, actual, Tolerance(half=half, noise=DEVICE_NOISE))
        quantized = is_among(name, self.model.quantized_outputs) or bool(self.setup.switched_on(*LOSSY_SWITCHES))
        jumps = is_among(name, self.model.jumping_outputs) or not is_float
        labels, tie = holds_labels(expected, jumps, quantized), QUANTIZED_TIE if quantized else NEAR_TIE[half]
        if match.verdict in ("identical", "inconclusive"):
            return match
        if is_among(name, self.model.random_outputs) and (same_form or self.model.may_be_unfit):
            return match._replace(verdict="inconclusive", why=f"a random operator feeds '{name}'")
        if same_form and not labels:
            if where := lost_part(expected, actual, half, lambda: values_of(name, variants(tie), expected)):
                return match._replace(verdict="different", why=f"{match.why}, and wrong {where}")
            if match.verdict == "close" or rounding_explains(actual, [expected], half, quantized):
                return match._replace(verdict="close")  # with no need to open the model nine more times
        nudged_runs = variants(tie if quantized or jumps else ROUNDING_ERROR[half])
        if not same_form:
            if expected.dtype == actual.dtype and any(
                run.get(name, expected).shape != expected.shape for run in nudged_runs
            ):
                return match._replace(verdict="inconclusive", why=f"rounding decides the size of '{name}'")
            return match
        moved = values_of(name, nudged_runs, expected)
        honest = ties_explain(actual, moved) if labels else rounding_explains(actual, moved, half, quantized)
        return match._replace(verdict="close" if honest else "different")

    def variants(self, feed: Feed, nudge: float) -> Iterator[Arrays]:
        """The CPU's outputs with other kernels, and with inputs and weights that have moved either way by the nudge."""
        optimized = replace(self.quiet, optimization="all")
        runs = [(lambda: open_in(None, None, optimized, self.file, self.dims), feed)]
        for seed, size in itertools.product(range(4), (nudge, -nudge)):
            rng = np.random.default_rng(seed)
            moved = {name: nudged(value, size, rng) for name, value in feed.items()}
            runs.append((lambda size=size, rng=rng: self.with_nudged_weights(size, rng), moved))  # type: ignore[misc]
        yield from filter(None, itertools.starmap(run_if_possible, runs))

    def with_nudged_weights(self, size: float, rng: Random) -> Session:
        """Integer inputs, such as tokens, cannot be nudged. External data stays as it is."""
        from onnx import numpy_helper

        proto = parse_model(self.file)
        for tensor in proto.graph.initializer:
            is_float = tensor.data_type in (tensor.FLOAT, tensor.FLOAT16, tensor.DOUBLE)
            if is_float and tensor.data_location != tensor.EXTERNAL and np.prod(tensor.dims) >= SMALLEST_WEIGHT:
                tensor.CopyFrom(numpy_helper.from_array(nudged(numpy_helper.to_array(tensor), size, rng), tensor.name))
        return open_changed(proto, self.model, self.file, self.quiet, self.dims)


def plain_cpu(setup: Setup) -> Setup:
    return replace(setup.on_cpu(), optimization="disable", settings={"log_severity_level": 4})


def open_changed(proto: Any, model: Model, file: ModelFile, setup: Setup, dims: Mapping[str, int]) -> Session:
    """`proto` was read from the file, beside which its external data still lies."""
    if model.data and isinstance(file, Path):
        setup = replace(setup, options={DATA_FOLDER: str(file.parent)} | setup.options)
    return open_in(None, None, setup, proto.SerializeToString(), dims)


def values_of(name: str, runs: list[Arrays], expected: Array) -> list[Array]:
    """The CPU's plain output, and then what it became in these runs."""
    return [expected, *(run[name] for run in runs if name in run and run[name].shape == expected.shape)]


def run_if_possible(open_session: Callable[[], Session], feed: Feed) -> Arrays | None:
    try:
        return run_to_arrays(open_session(), feed)
    except Exception:  # made-up values need not suit the model, and onnxruntime's errors have no common base
        return None


def nudged(value: Any, size: float, rng: Random) -> Any:
    if not (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        return value
    return np.asarray(value + value * (size * rng.standard_normal(value.shape, np.float32)), value.dtype)


def is_among(name: str, outputs: frozenset[str]) -> bool:
    """The items of a sequence or map are named like y[0]."""
    return not outputs.isdisjoint((name, name.partition("[")[0]))


def is_blank(array: Array) -> bool:
    """A program that computes nothing would give it too."""
    return not array.size or (array.dtype.kind == "f" and not array[np.isfinite(array)].any())


def holds_labels(array: Array, jumps: bool, quantized: bool) -> bool:
    """Class numbers, indices, flags or text: values of which the next one is not nearly as good."""
    if array.dtype.kind == "f":
        return jumps and bool(np.all(array == np.round(array)))
    return array.dtype.kind != "c" and not (quantized and array.dtype in (np.int8, np.uint8))


def ties_explain(actual: Array, variants: list[Array]) -> bool:
    """Another label is honest where the CPU, when nudged, gives it too. Among many near ties, it may miss a few."""
    unexplained = np.sum(np.all([actual != variant for variant in variants], axis=0))
    tipped = max(np.sum(variant != variants[0]) for variant in variants)
    return bool(unexplained <= min(tipped, actual.size / 4))


def rounding_explains(actual: Array, variants: list[Array], half: bool, quantized: bool) -> bool:
    """`variants` begins with the CPU's plain output."""
    numbers, wide = np.isfinite(variants[0]), np.result_type(actual, np.float64)
    expected, *others, actual = (array[numbers].astype(wide) for array in (*variants, actual))
    others = [expected, *(np.where(np.isfinite(other), other, expected) for other in others)]
    actual = np.where(abs(actual - expected) <= HALF_FLOOR * half, expected, actual)
    norm, size = np.linalg.norm, np.linalg.norm(expected)
    if abs(norm(actual) - size) > max(NORM_CHANGE * size, *(2 * abs(norm(other) - size) for other in others)):
        return False
    if quantized and norm(actual - expected) <= QUANTIZED_DISTANCE * size:
        return True
    # Value by value, so that large ones, such as a detector's boxes, cannot excuse the small ones beside them.
    unexplained = abs(actual - expected) > MARGIN * np.max([abs(other - expected) for other in others], axis=0)
    rest = compare_arrays(
        "", expected, np.where(unexplained, actual, expected), Tolerance(half=half, noise=DEVICE_NOISE)
    )
    farthest = max(norm(other - expected) for other in others)
    return rest.verdict != "different" or bool(
        unexplained.mean() <= 0.05 and norm(actual - expected) <= MARGIN * farthest
    )


def alike(a: Array, b: Array, half: bool) -> bool:
    return compare_arrays("", a, b, Tolerance(half=half, noise=KERNEL_NOISE)).verdict != "different"


def exchanged_though_alike(names: list[str], expected: Arrays, actual: Arrays, half: bool) -> list[str]:
    """Two outputs may be near enough to pass for each other. The finer bound between two compiles tells them apart."""
    off = [name for name in names if not alike(expected[name], actual[name], half)]
    exchanged = [a for a in off if any(alike(expected[b], actual[a], half) for b in off)]
    return exchanged if len(exchanged) > 1 else []
