"""Checking a compiled program against the CPU provider, by the script's rule."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

import mxr_cache_example as example
from mxr_cache.advice import describe_exchange
from mxr_cache.compare import Tolerance, compare_arrays, exchanged_outputs
from mxr_cache.errors import UserError, one_line
from mxr_cache.inputs import random_values, shape_for
from mxr_cache.model import Model
from mxr_cache.providers import Setup
from mxr_cache.sessions import name_outputs, open_in
from mxr_cache_example import DEVICE_NOISE, Array, Arrays, computed_in_half

LOSSY_SWITCHES = ("int8_enable", "fp8_enable", "bf16_enable")
QUANTIZERS = {"QuantizeLinear", "DynamicQuantizeLinear"}  # a last bit can tip these, and the error then grows
CHOOSERS = {"ArgMax", "ArgMin", "TopK"}
NUDGE = {False: 1e-3, True: 1e-2}  # a relative change of the inputs that stands for rounding; by whether in fp16
Feed = dict[str, Any]


class Inputs(NamedTuple):
    """Of one run. The feed lacks the values that cannot be read, such as those behind a device pointer."""

    shapes: dict[str, tuple[int, ...]]
    feed: Feed


def generated_feed(model: Model, dims: Mapping[str, int], inputs: Inputs, seed: int = 0) -> Feed:
    """Seeded values in the shapes of these inputs. An input that we cannot make is left as it is."""
    rng, feed = np.random.default_rng(seed), dict(inputs.feed)
    for spec in model.inputs:
        given = inputs.shapes.get(spec.name)
        if spec.dtype and (given is not None or (spec.required and spec.dims is not None)):
            shape = shape_for(spec, dict(dims)) if given is None else list(given)
            values = random_values(spec, shape, rng)
            if seed and values.dtype.kind in "iu" and not (spec.rows or "mask" in spec.name.lower()):
                values = rng.integers(1, 4, shape)  # with ones alone, a product is like its factors
            feed[spec.name] = np.asarray(values, spec.dtype)
    return feed


def floats_mapped(feed: Feed, change: Callable[[Array], Array]) -> Feed:
    floats = {name: a for name, a in feed.items() if isinstance(a, np.ndarray) and a.dtype.kind == "f"}
    return feed | {name: np.asarray(change(array), array.dtype) for name, array in floats.items()}


def further_feeds(model: Model, dims: Mapping[str, int], inputs: Inputs, outputs: int) -> list[Feed]:
    """A warm-up on zeros shows little, and two outputs may well be alike for one sign of the inputs."""
    if model.data_shaped and inputs.feed and outputs == 1:
        return []  # other values would cost other compiles
    feed = generated_feed(model, dims, inputs)
    if model.data_shaped and inputs.feed:
        return [feed | {name: a for name, a in inputs.feed.items() if np.asarray(a).dtype.kind != "f"}]
    if outputs == 1 or model.data_shaped:
        return [feed]
    return [feed, floats_mapped(feed, np.negative), floats_mapped(generated_feed(model, dims, inputs, 1), np.abs)]


class Sample(NamedTuple):
    """What the CPU makes of one feed."""

    feed: Feed
    outputs: Arrays


class Examiner:
    """The CPU provider's session of a model. Creating it raises if the CPU cannot run the model."""

    def __init__(self, model: Model, setup: Setup, dims: Mapping[str, int]) -> None:
        quiet = replace(setup.on_cpu(), optimization="disable", settings={"log_severity_level": 4})
        self.model, self.setup, self.cpu = model, setup, open_in(None, None, quiet, model.path, dims)

    def sample(self, feed: Feed) -> Sample | None:
        with suppress(Exception):  # generated values need not suit the model
            return Sample(feed, name_outputs(self.cpu, self.cpu.run(None, feed)))
        return None

    def examine(self, sample: Sample, actual: Arrays) -> list[str]:
        """Raises UserError. Returns the outputs that differ for an honest reason."""
        expected = sample.outputs
        if expected.keys() != actual.keys():
            raise UserError(f"The provider and the CPU disagree on the outputs {sorted(expected.keys() ^ actual)}.")
        half = self.model.half or bool(self.setup.switched_on("fp16_enable"))
        half = half or any(computed_in_half(array) for array in actual.values() if array.dtype.kind == "f")
        if exchanged := exchanged_outputs(expected, actual, half):
            raise UserError(describe_exchange(exchanged))
        steady = [name for name in expected if name.partition("[")[0] not in self.model.random_outputs]
        different = [name for name in steady if differs(expected[name], actual[name], half)]
        wrong = self.without_excuse(different, sample, actual, half) if different else []
        if wrong:
            why = compare_arrays(wrong[0], expected[wrong[0]], actual[wrong[0]], Tolerance(noise=DEVICE_NOISE)).why
            raise UserError(
                f"The compiled program disagrees with the CPU on the outputs {wrong}: {why}. Use the CPU provider, or "
                "try another GPU driver or `optimization`."
            )
        return different

    def without_excuse(self, names: list[str], sample: Sample, actual: Arrays, half: bool) -> list[str]:
        """An output is excused if the CPU's own moves about as far when the inputs move by a rounding error."""
        if self.setup.switched_on(*LOSSY_SWITCHES) or QUANTIZERS & self.model.operators:
            return [name for name in names if actual[name].shape != sample.outputs[name].shape]
        rng = np.random.default_rng(0)
        feeds = [floats_mapped(sample.feed, lambda a: a * rng.normal(1, NUDGE[half], a.shape)) for _ in range(4)]
        nudged = [other.outputs for other in map(self.sample, feeds) if other]
        wrong = []
        for name in names:
            expected, got = sample.outputs[name], actual[name]
            allowed = 4 * max((distance(expected, other.get(name, expected)) for other in nudged), default=0)
            if expected.dtype.kind in "iub" and CHOOSERS & self.model.operators:  # ties, which no nudge has reached
                allowed += expected.size // 100 + (expected.size > 8)
            overflows = half and got.dtype.kind == "f" and not np.isfinite(got).all()
            if not (distance(expected, got) <= allowed or overflows):
                wrong.append(name)
        return wrong


def differs(expected: Array, actual: Array, half: bool) -> bool:
    if expected.dtype.kind == "f" and expected.shape == actual.shape:  # kernels differ in what they make of NaN
        actual = np.where(np.isfinite(expected), actual, expected)
    return example.compare(expected, actual, DEVICE_NOISE, half) == "different"


def distance(expected: Array, actual: Array) -> float:
    """Euclidean for floats; for others, how many differ."""
    if expected.shape != actual.shape:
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
    inputs: Inputs,
    stage: Callable[[str], object],
) -> str | None:
    """Run the session and compare. Raises UserError. Returns what could not be checked, if anything.

    `stage` is told whose turn it is, so that a crash can be laid at the right door.
    """
    own = generated_feed(model, dims, inputs) | inputs.feed if inputs.shapes else None
    stage("run")
    first = own and name_outputs(session, session.run(None, own))
    stage("cpu")
    try:
        examiner = Examiner(model, setup, dims)
    except Exception as error:  # the provider's errors have no common base
        stage("run")
        with suppress(Exception):  # only a crash would tell us anything
            session.run(None, own or generated_feed(model, dims, inputs))
        return f"the CPU cannot run the model: {one_line(error)}"
    excused: set[str] = set()
    compared = False
    for feed in ([own] if own else []) + further_feeds(model, dims, inputs, len(session.get_outputs())):
        stage("cpu")
        if sample := examiner.sample(feed):
            stage("run")
            actual = first if first and feed is own else name_outputs(session, session.run(None, feed))
            stage("cpu")
            excused.update(examiner.examine(sample, actual))
            compared = True
    if not compared:
        return "the CPU cannot run the model on the inputs that were tried"
    return f"the outputs {sorted(excused)} differ from the CPU's, as far as rounding can explain" if excused else None
