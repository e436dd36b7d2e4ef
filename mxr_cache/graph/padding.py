"""`pad`: a few sizes serve every input length. Inputs are filled up to the next size, and outputs cut back."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mxr_cache.graph.inputs import Shapes
from mxr_cache.graph.model import NodeArg, Signature
from mxr_cache.provider.reference import Feed

CutAxes = dict[str, list[int]]  # the axes of each output that follow a padded dimension


class Place(NamedTuple):
    input: str
    axis: int
    rank: int


@dataclass(frozen=True)
class Dimension:
    name: str
    places: tuple[Place, ...]
    sizes: tuple[int, ...]  # in ascending order

    def length(self, shapes: Shapes) -> int | None:
        """None unless the inputs agree on it. They then run as they are, and onnxruntime names any mistake."""
        given = [(shapes[name], axis, rank) for name, axis, rank in self.places if name in shapes]
        found = {shape[axis] if len(shape) == rank else None for shape, axis, rank in given}
        return found.pop() if len(found) == 1 else None

    def size_for(self, shapes: Shapes) -> int | None:
        """None if these inputs are not padded."""
        length = self.length(shapes)
        return next((size for size in self.sizes if length and size >= length), None)

    def resized_shapes(self, shapes: Shapes, size: int) -> Shapes:
        resized = dict(shapes)
        for name, axis, _ in self.places:
            if name in resized:
                resized[name] = (*resized[name][:axis], size, *resized[name][axis + 1 :])
        return resized

    def resized(self, feed: Feed, size: int) -> Feed:
        """Cut to that size, or filled up with zeros."""
        feed = dict(feed)
        for name, axis, _ in self.places:
            if name in feed:
                old = feed[name]
                new = np.zeros((*old.shape[:axis], size, *old.shape[axis + 1 :]), old.dtype)
                shared = (*[slice(None)] * axis, slice(min(size, old.shape[axis])))
                new[shared] = old[shared]
                feed[name] = new
        return feed


def given_dimensions(pad: Mapping[str, Iterable[int]], signature: Signature) -> list[Dimension]:
    """Those of `pad` that the model has."""

    def places(name: str) -> tuple[Place, ...]:
        axes = ((arg, axis) for arg in signature.inputs for axis, dim in enumerate(arg.shape) if dim == name)
        return tuple(Place(arg.name, axis, len(arg.shape)) for arg, axis in axes)

    return [Dimension(name, places(name), tuple(sizes)) for name, sizes in pad.items() if places(name)]


def as_arrays(feed: Feed, signature: Signature) -> Feed | None:
    """None if some input cannot be padded, such as an OrtValue. onnxruntime says what is wrong with a bad list."""
    specs = {arg.name: arg for arg in signature.inputs}
    with suppress(ValueError, TypeError, OverflowError, KeyError):
        return {name: as_array(value, specs[name]) for name, value in feed.items()}
    return None


def as_array(value: Any, arg: NodeArg) -> Any:
    """onnxruntime gives a list the input's type, and refuses an array of another."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, np.generic | list | int | float):
        raise TypeError
    element = arg.type.removeprefix("tensor(").removesuffix(")")
    return np.asarray(value, {"float": "float32", "string": "str"}.get(element, element))


def cut_back(names: Iterable[str], outputs: Sequence[Any], length: int, axes: CutAxes) -> list[Any]:
    cut = []
    for name, output in zip(names, outputs, strict=True):
        for axis in axes.get(name, ()):
            output = np.ascontiguousarray(output[(*[slice(None)] * axis, slice(length))])
        cut.append(output)
    return cut
