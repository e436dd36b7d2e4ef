"""Variations of a model's inputs, which show what its outputs respond to."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mxr_cache.graph.compare import Array, Arrays
from mxr_cache.graph.inputs import random_values
from mxr_cache.graph.model import Input


class Probe(NamedTuple):
    """A way to vary the inputs, to see what the outputs respond to."""

    low: float  # each float is multiplied by a random factor between these two
    high: float
    parity: int | None = None  # a mask is on at only the even places, or the odd ones


PROBES = (
    Probe(0.95, 1.05),  # a nudge
    Probe(0, 2),  # a shake
    Probe(-2, 0, parity=0),  # other signs
    Probe(0, 0.02, parity=1),  # small values
    Probe(-1, -1),  # the opposite, which wakes what a Relu has silenced
    Probe(-2, 2),
    Probe(-2, 2),
)


def probes(feed: Arrays, specs: Iterable[Input]) -> Iterator[Arrays]:
    """Other inputs of the same shapes."""
    given = {spec: feed[spec.name] for spec in specs if spec.name in feed}
    for seed, probe in enumerate(PROBES, 1):
        rng = np.random.default_rng(seed)
        yield {spec.name: np.asarray(vary(spec, array, probe, rng), array.dtype) for spec, array in given.items()}


def is_mask(spec: Input, array: Array) -> bool:
    kind = array.dtype.kind
    if kind not in "biuf" or spec.rows or not np.isin(array, (0, 1)).all():
        return False
    return kind == "b" or "mask" in spec.name.lower() or (kind != "f" and array.ndim > 1)


def vary(spec: Input, array: Array, probe: Probe, rng: np.random.Generator) -> Any:
    if is_mask(spec, array):
        return array if probe.parity is None else np.arange(array.size).reshape(array.shape) % 2 == probe.parity
    if array.dtype.kind in "fc":
        return array * (probe.low + (probe.high - probe.low) * rng.random(array.shape, np.float32))
    if spec.rows or (array.itemsize == 1 and array.ndim):  # indices, or pixels
        return random_values(spec, array.shape, rng)
    if array.size > 8:  # fewer whole numbers may be sizes, which must stay
        return rng.permutation(array.ravel()).reshape(array.shape)
    return array
