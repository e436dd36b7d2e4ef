"""The inputs on which a compiled program is compared with the CPU."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.inputs import random_values
from mxr_cache.model import Input, Model
from mxr_cache_example import Array

Feed = dict[str, Any]


class Inputs(NamedTuple):
    """Of one run. The feed lacks the values that cannot be read, such as those behind a device pointer."""

    shapes: Mapping[str, tuple[int, ...]]
    feed: Feed


def declared_inputs(session: Session) -> Inputs:
    """Where there is no run to go by. An open dimension gets 2, since at 1 a sum is like its term."""
    specs = [spec for spec in session.get_inputs() if not spec.type.startswith("optional")]
    return Inputs({spec.name: tuple(dim if isinstance(dim, int) else 2 for dim in spec.shape) for spec in specs}, {})


def generated_feed(model: Model, inputs: Inputs, plain: bool = True) -> Feed:
    """Seeded values in the shapes of these inputs. One that we cannot make stays as it is."""
    rng, feed = np.random.default_rng(int(plain)), dict(inputs.feed)
    for spec in model.inputs:
        if spec.dtype and spec.name in inputs.shapes:
            values = np.asarray(random_values(spec, list(inputs.shapes[spec.name]), rng), spec.dtype)
            feed[spec.name] = values if plain else np.asarray(less_plain(spec, values, rng), spec.dtype)
    return feed


def less_plain(spec: Input, values: Array, rng: np.random.Generator) -> Any:
    """Masks that mask something, floats that suit a logarithm, and whole numbers unlike their products."""
    if "mask" in spec.name.lower() and values.ndim and values.dtype.kind != "U":
        return values * (np.arange(values.shape[-1]) < values.shape[-1] / 2)
    if values.dtype.kind == "f":
        return rng.uniform(0.05, 0.95, values.shape)
    return rng.integers(1, 4, values.shape) if np.all(values == 1) and not spec.rows else values


def floats_mapped(feed: Feed, change: Callable[[Array], Array]) -> Feed:
    floats = {name: a for name, a in feed.items() if isinstance(a, np.ndarray) and a.dtype.kind == "f"}
    return feed | {name: np.asarray(change(array), array.dtype) for name, array in floats.items()}


def further_feeds(model: Model, inputs: Inputs) -> Iterator[Feed]:
    """To be taken until the comparison is decisive."""
    floats = {spec.name for spec in model.inputs if spec.dtype.startswith("f")}
    kept = {name: value for name, value in inputs.feed.items() if model.data_shaped and name not in floats}
    plain = generated_feed(model, inputs) | kept  # other sizes and indices would cost other compiles
    yield plain
    yield generated_feed(model, inputs, plain=False) | kept
    yield floats_mapped(plain, lambda array: -8 * array)
