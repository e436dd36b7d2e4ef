"""`pad`: a few sizes serve every input length, once it is shown that the padding leaves the answers alone."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.cache.entry import CutAxes
from mxr_cache.cache.inputs import shapes_of
from mxr_cache.errors import Unsuitable
from mxr_cache.inputs import Shapes, is_mask
from mxr_cache.model import NodeArg, Signature
from mxr_cache.provider.reference import CpuReference, Feed
from mxr_cache.provider.sessions import name_outputs

VARIATIONS = 8  # one input may give the same class, or the same maximum, with and without padding


class Padded(NamedTuple):
    feed: Feed
    lengths: dict[str, int]  # before the padding, for each dimension that now has one of its sizes


@dataclass(frozen=True)
class Padding:
    sizes: Mapping[str, list[int]]  # for each dimension, in ascending order
    signature: Signature

    def places(self, dim: str) -> list[tuple[NodeArg, int]]:
        return [(arg, axis) for arg in self.signature.inputs for axis, name in enumerate(arg.shape) if name == dim]

    def length(self, dim: str, shapes: Shapes) -> int | None:
        """None unless the inputs agree on it. They then run as they are, and onnxruntime names any mistake."""
        places = [(arg, axis) for arg, axis in self.places(dim) if arg.name in shapes]
        found = {shapes[a.name][axis] if len(shapes[a.name]) == len(a.shape) else None for a, axis in places}
        return found.pop() if len(found) == 1 else None

    def apply(self, feed: Feed) -> Padded:
        lengths = {}
        if all(isinstance(value, np.ndarray | np.generic | list | int | float) for value in feed.values()):
            shapes = shapes_of(feed)
            for dim, sizes in self.sizes.items():
                if (length := self.length(dim, shapes)) and length <= sizes[-1]:
                    size = min(size for size in sizes if size >= length)
                    with suppress(ValueError, TypeError, OverflowError):  # onnxruntime says what is wrong with a list
                        feed, lengths[dim] = self.resized(feed, dim, size), length
        return Padded(feed, lengths)

    def resized(self, feed: Feed, dim: str, length: int) -> Feed:
        """Cut to that length, or filled up with zeros."""
        feed = dict(feed)
        for arg, axis in self.places(dim):
            if arg.name in feed:
                old = as_array(feed[arg.name], arg)
                new = np.zeros((*old.shape[:axis], length, *old.shape[axis + 1 :]), old.dtype)
                shared = (*[slice(None)] * axis, slice(min(length, old.shape[axis])))
                new[shared] = old[shared]
                feed[arg.name] = new
        return feed

    def padded_dims(self, shapes: Shapes) -> dict[str, int]:
        """The dimensions along which a shorter input may be padded to these shapes, and their sizes."""
        lengths = {dim: self.length(dim, shapes) for dim in self.sizes}
        return {dim: size for dim, size in lengths.items() if size in self.sizes[dim] and size and size > 1}


def as_array(value: Any, arg: NodeArg) -> Any:
    """onnxruntime gives a list the input's type, and refuses an array of another."""
    element = arg.type.removeprefix("tensor(").removesuffix(")")
    dtype = {"float": "float32", "string": "str"}.get(element, element)
    return value if isinstance(value, np.ndarray) else np.asarray(value, dtype)


def cut_back(names: Iterable[str], outputs: Sequence[Any], lengths: Mapping[str, int], axes: CutAxes) -> list[Any]:
    cut = []
    for name, output in zip(names, outputs, strict=True):
        for dim, length in lengths.items():
            for axis in axes.get(dim, {}).get(name, ()):
                output = np.ascontiguousarray(output[(*[slice(None)] * axis, slice(length))])
        cut.append(output)
    return cut


def prove_padding(padding: Padding, shapes: Shapes, session: Session, cpu: CpuReference, feeds: list[Feed]) -> CutAxes:
    """Compare padded runs of the session with the CPU's unpadded ones. Their shapes also show which axes to cut."""
    names, proven = [arg.name for arg in session.get_outputs()], CutAxes()
    for dim, size in padding.padded_dims(shapes).items():
        if cpu.model.random_outputs:
            raise Unsuitable(
                f"A random operator feeds the outputs, so padding '{dim}' cannot be checked. Leave it out."
            )
        for length, short in shorter_feeds(padding, dim, size, feeds):
            if masks_a_whole_row(short) or (expected := cpu.run(short)) is None:
                continue
            outputs = session.run(None, padding.resized(short, dim, size))
            if dim not in proven:
                pairs = ((name, expected.get(name), output) for name, output in zip(names, outputs, strict=True))
                proven[dim] = {name: axes_of(a, b, length, size) for name, a, b in pairs}
            actual = name_outputs(session, cut_back(names, outputs, {dim: length}, proven))
            if (judgement := cpu.judge(short, expected, actual)).match.verdict == "different":
                raise Unsuitable(
                    f"Padding '{dim}' from {length} to {size} changes the model's answers: {judgement.match.why}. "
                    f"Leave '{dim}' out of `pad`, or export the model with a mask."
                )
        if dim not in proven:
            raise Unsuitable(f"The CPU cannot run the model with a shorter '{dim}' than {size}. Leave it out of `pad`.")
    return proven


def shorter_feeds(padding: Padding, dim: str, size: int, feeds: list[Feed]) -> Iterator[tuple[int, Feed]]:
    """The feeds at several lengths, and then variations of them at one so short that the padding weighs the most."""
    shortest = 1 + max((smaller for smaller in padding.sizes[dim] if smaller < size), default=0)
    for length in sorted({size - 1, size // 2, min(shortest, size - 1)}, reverse=True):
        yield from ((length, padding.resized(feed, dim, length)) for feed in feeds)
    rng, length = np.random.default_rng(0), min(2, size - 1)
    for feed in feeds[-1:] * VARIATIONS:
        varied = dict(feed)
        for arg, axis in padding.places(dim):
            if arg.name in feed and not is_mask(arg.name):
                varied[arg.name] = rng.permuted(as_array(feed[arg.name], arg), axis=axis)
        yield length, padding.resized(varied, dim, length)


def masks_a_whole_row(feed: Feed) -> bool:
    """As when an input that is padded on the left is cut short. The answers then mean nothing, padded or not."""
    return any(np.ndim(value) and not np.any(value, axis=-1).all() for name, value in feed.items() if is_mask(name))


def axes_of(unpadded: Any, padded: Any, length: int, size: int) -> list[int]:
    sizes = zip(getattr(unpadded, "shape", ()), getattr(padded, "shape", ()), strict=False)
    return [axis for axis, pair in enumerate(sizes) if pair == (length, size)]
