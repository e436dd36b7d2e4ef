"""Checking a compiled program against the CPU provider, by the script's rule."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import mxr_cache_example as example
from mxr_cache.advice import describe_exchange
from mxr_cache.cache.samples import Feed, Inputs, declared_inputs, floats_mapped, further_feeds, generated_feed
from mxr_cache.children import CALLERS_MISTAKES
from mxr_cache.compare import Tolerance, compare_arrays, exchanged_outputs
from mxr_cache.errors import WrongAnswers, one_line
from mxr_cache.model import Model
from mxr_cache.providers import Setup
from mxr_cache.sessions import name_outputs, open_in
from mxr_cache_example import DEVICE_NOISE, KERNEL_NOISE, Array, Arrays, computed_in_half

LOSSY_SWITCHES = ("int8_enable", "fp8_enable", "bf16_enable")
QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear"}  # a last bit can tip these, and the error then grows
ROUNDERS = {"Cast", "Round", "Floor", "Ceil"}
CHOOSERS = {"ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
NUDGE = {False: 1e-3, True: 1e-2}  # a relative change of the inputs that stands for rounding; by whether in fp16
BEYOND_NUMPY = re.compile("bfloat16|float8|float4|int4|int2")


class Sample(NamedTuple):
    """What the CPU makes of one feed."""

    feed: Feed
    outputs: Arrays


class Vetted(NamedTuple):
    doubt: str | None = None  # what the comparison left open
    decisive: bool = False  # it told all outputs apart, so that their order is right for every shape


def is_beyond_numpy(session: Session) -> bool:
    return any(BEYOND_NUMPY.search(spec.type) for spec in (*session.get_inputs(), *session.get_outputs()))


class Examiner:
    """The CPU provider's session of a model. Creating it raises if the CPU cannot run the model."""

    def __init__(self, model: Model, setup: Setup, dims: Mapping[str, int]) -> None:
        quiet = replace(setup.on_cpu(), optimization="disable", settings={"log_severity_level": 4})
        self.model, self.setup, self.cpu = model, setup, open_in(None, None, quiet, model.path, dims)
        self.excused: set[str] = set()
        self.unseen: set[frozenset[str]] | None = None  # outputs, and pairs of them, of which no sample has told

    def sample(self, feed: Feed) -> Sample | None:
        with suppress(Exception):  # generated values need not suit the model
            return Sample(feed, name_outputs(self.cpu, self.cpu.run(None, feed)))
        return None

    def examine(self, sample: Sample, actual: Arrays) -> None:
        """Raises WrongAnswers."""
        expected = sample.outputs
        if expected.keys() != actual.keys():
            raise WrongAnswers(f"The provider and the CPU disagree on the outputs {sorted(expected.keys() ^ actual)}.")
        half = self.model.half or bool(self.setup.switched_on("fp16_enable"))
        half = half or any(computed_in_half(array) for array in actual.values() if array.dtype.kind == "f")
        different = [name for name in expected if differs(expected[name], actual[name], half)]
        leeway = self.leeway(sample, half) if different or self.model.random_outputs else {}
        wrong = [name for name in different if not distance(expected[name], actual[name]) <= leeway[name]]
        strays = [a for a in wrong if any(distance(expected[b], actual[a]) <= leeway[b] for b in wrong)]
        steady = [name for name in expected if not self.is_random(name)]
        exchanged = exchanged_outputs({n: expected[n] for n in steady}, {n: actual[n] for n in steady}, half)
        if exchanged or len(strays) > 1:
            raise WrongAnswers(describe_exchange(exchanged or strays))
        if wrong := [name for name in wrong if not self.has_excuse(name, expected[name], actual[name], half)]:
            why = compare_arrays(wrong[0], expected[wrong[0]], actual[wrong[0]], Tolerance(noise=DEVICE_NOISE)).why
            raise WrongAnswers(
                f"The compiled program disagrees with the CPU on the outputs {wrong}: {why}. Use the CPU provider, or "
                "try another GPU driver or `optimization`."
            )
        self.excused.update(different)
        unseen = blind_spots(expected, half)
        for a, b in itertools.permutations(expected, 2):
            if self.is_random(a) and distance(expected[a], expected[b]) <= 2 * leeway[a]:
                unseen.add(frozenset([a, b]))
        self.unseen = unseen if self.unseen is None else self.unseen & unseen

    def is_random(self, name: str) -> bool:
        return not self.model.random_outputs.isdisjoint((name, name.partition("[")[0]))

    def leeway(self, sample: Sample, half: bool) -> dict[str, float]:
        """A few times as far as the CPU's own outputs move, by chance or when the inputs move by a rounding error."""
        rng = np.random.default_rng(0)
        feeds = [floats_mapped(sample.feed, lambda a: a * rng.normal(1, NUDGE[half], a.shape)) for _ in range(4)]
        nudged = [other.outputs for other in map(self.sample, feeds) if other]
        return {
            name: 4 * max((distance(array, other.get(name, array)) for other in nudged), default=0)
            for name, array in sample.outputs.items()
        }

    def has_excuse(self, name: str, expected: Array, actual: Array, half: bool) -> bool:
        operators = self.model.operators
        if self.is_random(name):
            return True
        if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            return False
        if self.setup.switched_on(*LOSSY_SWITCHES) or QUANTIZERS & operators:
            return True
        if expected.dtype.kind not in "iub":
            return half and expected.dtype.kind == "f" and not np.isfinite(actual).all()  # fp16 overflows
        slack = int(bool(ROUNDERS & operators) and expected.dtype.kind != "b" and len(np.unique(expected)) > 8)
        ties = expected.size // 50 + (expected.size > 8) if (ROUNDERS | CHOOSERS) & operators else 0
        if "TopK" in operators and np.sum(~np.isin(actual, expected)) <= ties and expected.size > 8:
            return True  # near ties come in another order
        return bool(np.sum(abs(expected.astype(float) - actual) > slack) <= ties)

    def verdict(self) -> Vetted:
        if self.unseen is None:
            return Vetted("the CPU cannot run the model on the inputs that were tried")
        if self.unseen:
            return Vetted(f"no input that was tried tells the outputs {sorted(set().union(*self.unseen))} from others")
        doubt = f"the outputs {sorted(self.excused)} differ from the CPU's, as rounding or chance can make them"
        return Vetted(doubt if self.excused else None, decisive=True)


def blind_spots(outputs: Arrays, half: bool) -> set[frozenset[str]]:
    """The outputs that hold no finite number, and the pairs that could be exchanged unseen."""
    floats = {name: array for name, array in outputs.items() if array.dtype.kind == "f"}
    empty = {frozenset([name]) for name, array in floats.items() if array.size and not np.isfinite(array).any()}
    pairs = itertools.combinations(outputs, 2)
    return empty | {frozenset([a, b]) for a, b in pairs if not differs(outputs[a], outputs[b], half, KERNEL_NOISE)}


def differs(expected: Array, actual: Array, half: bool, noise: dict[int, float] = DEVICE_NOISE) -> bool:
    if expected.dtype.kind == actual.dtype.kind == "f" and expected.shape == actual.shape:
        actual = np.where(np.isfinite(expected), actual, expected)  # kernels differ in what they make of NaN
    return example.compare(expected, actual, noise, half) == "different"


def distance(expected: Array, actual: Array) -> float:
    """Euclidean for floats; for others, how many differ."""
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return math.inf
    if expected.dtype.kind not in "fc":
        return float(np.sum(expected != actual))
    finite = np.isfinite(expected)
    gaps = expected[finite].astype(np.result_type(expected, float)) - actual[finite]
    return float(np.linalg.norm(gaps)) if np.isfinite(gaps).all() else math.inf


def vet(
    session: Session,
    model: Model,
    setup: Setup,
    dims: Mapping[str, int],
    inputs: Inputs | None,
    stage: Callable[[str], None] = lambda _: None,
) -> Vetted:
    """Run the session on a run's inputs, if there are any, and on generated ones. Raises WrongAnswers.

    `stage` is told whose turn it is, so that a crash can be laid at the right door.
    """
    if is_beyond_numpy(session):
        return Vetted("numpy cannot hold the model's inputs or outputs")

    def on_provider(feed: Feed) -> Arrays:
        stage("run")
        return name_outputs(session, session.run(None, feed))

    def examiner_or_error() -> Examiner | Exception:
        stage("cpu")
        try:
            return Examiner(model, setup, dims)
        except Exception as error:  # the provider's errors have no common base
            return error

    own = generated_feed(model, inputs or declared_inputs(session)) | (inputs.feed if inputs else {})
    try:
        first = on_provider(own) if inputs else None
    except CALLERS_MISTAKES:
        raise
    except Exception:
        blame_the_feed(examiner_or_error(), own, stage)
        raise
    if isinstance(examiner := examiner_or_error(), Exception):
        with suppress(Exception):  # only a crash would tell us anything
            first = first or on_provider(own)
        return Vetted(f"the CPU cannot run the model: {one_line(examiner)}")
    if first and (sample := examiner.sample(own)):
        examiner.examine(sample, first)
    for feed in further_feeds(model, inputs or declared_inputs(session)):
        if model.data_shaped and examiner.verdict().decisive:  # other values may cost other compiles
            break
        if sample := examiner.sample(feed):
            actual = on_provider(feed)
            stage("cpu")
            examiner.examine(sample, actual)
        if examiner.verdict().decisive:
            break
    return examiner.verdict()


def blame_the_feed(examiner: Examiner | Exception, feed: Feed, stage: Callable[[str], None]) -> None:
    """The provider has failed on it. If the CPU does too, that is the caller's mistake, and the CPU says it better."""
    try:
        if isinstance(examiner, Examiner):
            examiner.cpu.run(None, feed)
    except Exception as error:
        raise InvalidArgument(str(error)) from None
    finally:
        stage("run")
