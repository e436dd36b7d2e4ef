"""`pad`: a few sizes serve every input length. Inputs are filled up to a program's size, and outputs cut back."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from mxr_cache.graph.feeds import Feed, shapes_of
from mxr_cache.graph.inputs import Shapes
from mxr_cache.graph.model import NodeArg, Signature

CutAxes = dict[str, list[int]]  # the axes of each output that follow a padded dimension
GIVEN, BATCH, SEQUENCE = "given", "batch", "sequence"  # named in `pad`, or one of the two kinds that "auto" takes
MASK = "attention_mask"
POWERS_OF_TWO = tuple(2**power for power in range(31))
# Few sizes, since each costs a compile. Large inputs get finer ones, as their padding costs much memory.
BATCH_SIZES = (1, 8, *POWERS_OF_TWO[5:])
SEQUENCE_SIZES = (32, 128, *POWERS_OF_TWO[9:])
LARGE_BATCH = 32
MADE_UP_NAME = re.compile(
    r"\?|-1|None|unk__\d+|.*DynamicDimension.*"
)  # exporters' names that say nothing of a dimension


class Place(NamedTuple):
    input: str
    axis: int
    rank: int


class Dimension(NamedTuple):
    name: str
    places: tuple[Place, ...]
    sizes: tuple[int, ...]  # in ascending order
    kind: str = GIVEN
    largest: float = math.inf  # no input is padded to a larger size

    def length(self, shapes: Shapes) -> int | None:
        """None unless the inputs agree on it. They then run as they are, and onnxruntime names any mistake."""
        given = [(shapes[name], axis, rank) for name, axis, rank in self.places if name in shapes]
        found = {shape[axis] if len(shape) == rank else None for shape, axis, rank in given}
        return found.pop() if len(found) == 1 else None

    def size_for(self, shapes: Shapes) -> int | None:
        """None if these inputs are not padded."""
        length, sizes = self.length(shapes), self.sizes
        if self.kind == SEQUENCE and length and math.prod(shapes.get(MASK, ())) > LARGE_BATCH * length:
            sizes = POWERS_OF_TWO
        return next((size for size in sizes if length and size >= length), None)

    def suits(self, feed: Feed) -> bool:
        """Zeros after a sequence are safe only where each row of the mask is ones and then zeros."""
        if self.kind != SEQUENCE:
            return True
        mask = feed.get(MASK)
        if mask is None or mask.ndim != 2 or not mask.size or mask.dtype.kind not in "iu":
            return False
        return bool((mask[..., 0] == 1).all() and (mask[..., 1:] <= mask[..., :-1]).all() and mask.min() >= 0)

    def resized_shapes(self, shapes: Shapes, size: int) -> Shapes:
        resized = dict(shapes)
        for name, axis, _ in self.places:
            if name in resized:
                resized[name] = (*resized[name][:axis], size, *resized[name][axis + 1 :])
        return resized

    def resized(self, feed: Feed, size: int) -> Feed:
        """Cut to that size, or filled up. A batch repeats its last row, which leaves a maximum or a minimum alone."""
        feed = dict(feed)
        for name, axis, _ in self.places:
            if name in feed:
                old = feed[name]
                new = np.zeros((*old.shape[:axis], size, *old.shape[axis + 1 :]), old.dtype)
                shared = (*[slice(None)] * axis, slice(min(size, old.shape[axis])))
                new[shared] = old[shared]
                if self.kind == BATCH:
                    new[len(old) :] = old[-1]
                feed[name] = new
        return feed


def given_dimensions(pad: Mapping[str, Iterable[int]], signature: Signature) -> list[Dimension]:
    """Those of `pad` that the model has."""

    def places(name: str) -> tuple[Place, ...]:
        axes = ((arg, axis) for arg in signature.inputs for axis, dim in enumerate(arg.shape) if dim == name)
        return tuple(Place(arg.name, axis, len(arg.shape)) for arg, axis in axes)

    return [Dimension(name, places(name), tuple(sizes)) for name, sizes in pad.items() if places(name)]


def automatic_dimensions(signature: Signature) -> list[Dimension]:
    """The batch, if it is open, and the sequence of an attention mask. Each still needs its proof."""
    tensors = [arg for arg in signature.inputs if arg.type.startswith("tensor") and arg.shape]
    found = []
    if tensors and (batch := places_like(tensors[0], 0, tensors)) and all(place.axis == 0 for place in batch):
        found.append(Dimension(str(tensors[0].shape[0] or BATCH), batch, BATCH_SIZES, BATCH))
    for mask in (arg for arg in tensors if arg.name == MASK and "int" in arg.type and len(arg.shape) == 2):
        if sequence := places_like(mask, 1, tensors):
            found.append(Dimension(str(mask.shape[1] or SEQUENCE), sequence, SEQUENCE_SIZES, SEQUENCE))
    return found


def places_like(example: NodeArg, axis: int, inputs: list[NodeArg]) -> tuple[Place, ...]:
    """Where the inputs have the dimension of this input and axis. A nameless one is taken to be on the same axis."""

    def is_nameless(dim: int | str | None) -> bool:
        return bool(MADE_UP_NAME.fullmatch(str(dim))) and not isinstance(dim, int)

    wanted = example.shape[axis]
    axes = [(arg, number, dim) for arg in inputs for number, dim in enumerate(arg.shape) if not isinstance(dim, int)]
    if is_nameless(wanted):
        return tuple(Place(arg.name, axis, len(arg.shape)) for arg, n, dim in axes if n == axis and is_nameless(dim))
    return tuple(Place(arg.name, number, len(arg.shape)) for arg, number, dim in axes if dim == wanted)


def padded_dimensions(pad: Mapping[str, Iterable[int]], automatic: bool, signature: Signature) -> list[Dimension]:
    dimensions = given_dimensions(pad, signature)
    taken = {place for dimension in dimensions for place in dimension.places}
    return dimensions + [d for d in automatic_dimensions(signature) if automatic and taken.isdisjoint(d.places)]


def wished_shapes(feed: Feed, dimensions: Iterable[Dimension]) -> Shapes:
    """Those of the program that is best compiled for these inputs."""
    shapes = wished = shapes_of(feed)
    for dimension in dimensions:
        is_fixed_by_tokenizer = dimension.kind == SEQUENCE and not feed[MASK][..., -1].any()
        if (size := dimension.size_for(shapes)) and size <= dimension.largest and not is_fixed_by_tokenizer:
            wished = dimension.resized_shapes(wished, size)
    return wished


def is_foreseen(shapes: Shapes, dimensions: Iterable[Dimension], signature: Signature) -> bool:
    """Whether more runs are sure to come for this run's program, since the padding leaves only a few shapes."""
    padded = [dimension for dimension in dimensions if dimension.size_for(shapes)]
    places = {(name, axis) for dimension in padded for name, axis, _ in dimension.places}
    open_axes = {
        (arg.name, n) for arg in signature.inputs for n, dim in enumerate(arg.shape) if not isinstance(dim, int)
    }
    return any(dimension.kind == GIVEN for dimension in padded) or bool(padded and places >= open_axes)


def excess(program: Shapes, shapes: Shapes, dimensions: Iterable[Dimension]) -> float:
    """How many times larger the program is than it need be for these inputs. Infinite if it cannot serve them."""
    padded, ratio = shapes, 1.0
    for dimension in dimensions:
        length, size, usual = dimension.length(shapes), dimension.length(program), dimension.size_for(shapes)
        if size and size != length and size > dimension.largest:
            return math.inf
        if length and size and usual and (size in (usual, length) or (dimension.kind != GIVEN and size > length)):
            padded, ratio = dimension.resized_shapes(padded, size), ratio * size / usual
    return ratio if padded == program else math.inf


def best_program(
    programs: Iterable[Shapes], shapes: Shapes, dimensions: Sequence[Dimension], most: int
) -> Shapes | None:
    """The smallest that serves these inputs, if it is at most so many times larger than it need be."""
    best = min(programs, key=lambda program: excess(program, shapes, dimensions), default=None)
    return best if best is not None and excess(best, shapes, dimensions) <= most else None


def as_arrays(feed: Feed, signature: Signature) -> Feed | None:
    """None if some input cannot be padded, such as an OrtValue. onnxruntime says what is wrong with a bad list."""
    if all(type(value) is np.ndarray for value in feed.values()):
        return feed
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
