"""The inputs of a caller's run: their shapes, and a copy that a child process can check a program on."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from mxr_cache.graph.inputs import Shapes
from mxr_cache.graph.model import Signature

Feed = dict[str, Any]  # the inputs of a run, by name
ShapeKey = tuple[tuple[str, tuple[int, ...]], ...]  # shapes, in a form that a dict can have as its key


class OnDevice(NamedTuple):
    """Stands for an input that we cannot read, such as one behind a device pointer."""

    shape: tuple[int, ...]


class Inputs(NamedTuple):
    shapes: Shapes
    feed: Feed  # it lacks the values that cannot be read

    @classmethod
    def copy_of(cls, values: Mapping[str, Any]) -> "Inputs":
        feed = {}
        for name, value in values.items():
            with suppress(RuntimeError):  # not every device lets numpy read its tensors
                if not isinstance(value, OnDevice):
                    feed[name] = plain_copy(value)
        return cls(shapes_of(values), feed)


def shapes_of(feed: Mapping[str, Any]) -> Shapes:
    return {name: shape_of(value) for name, value in feed.items()}


def shape_key(shapes: Mapping[str, Sequence[int]]) -> ShapeKey:
    return tuple(sorted((name, tuple(shape)) for name, shape in shapes.items()))


def fixed_shapes(signature: Signature, depends_on_shapes: bool) -> Shapes | None:
    """If one program serves every run. onnxruntime shows a scalar and an unknown rank alike."""
    inputs = [arg for arg in signature.inputs if not arg.type.startswith("optional")]
    if depends_on_shapes and not all(arg.shape and all(isinstance(dim, int) for dim in arg.shape) for arg in inputs):
        return None
    # An open dimension is checked at 2, since at 1 a sum is like its term.
    return {arg.name: tuple(dim if isinstance(dim, int) else 2 for dim in arg.shape) for arg in inputs}


def shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, (np.ndarray, OnDevice)):
        return value.shape
    if isinstance(value, ort.OrtValue):
        return tuple(value.shape()) if value.is_tensor() else ()
    if not isinstance(value, list | tuple):
        return ()
    if value and isinstance(value[0], np.ndarray):  # a sequence, whose arrays need not be alike
        parts = [shape_of(item) for item in value]
        return (len(parts), *parts[0]) if len(set(parts)) == 1 else (len(parts), *itertools.chain(*parts))
    return (len(value), *shape_of(value[0])) if value else (0,)


def require_fit(signature: Signature, feed: Feed) -> None:
    """Raise what onnxruntime would, rather than look for a program for inputs that the model cannot take."""
    missing = [arg.name for arg in signature.inputs if arg.name not in feed and not arg.type.startswith("optional")]
    if missing:
        raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feed)}).")
    for arg in signature.inputs:
        shape = shape_of(feed.get(arg.name))
        if arg.type.startswith("tensor") and arg.shape:
            sizes = zip(arg.shape, shape, strict=False)
            if len(shape) != len(arg.shape) or any(isinstance(dim, int) and dim != size for dim, size in sizes):
                fault = "Invalid rank" if len(shape) != len(arg.shape) else "Got invalid dimensions"
                raise InvalidArgument(f"{fault} for input: {arg.name} Got: {list(shape)} Expected: {arg.shape}")


def plain_copy(value: Any) -> Any:
    """With no class of the application's, which a child could not import."""
    if isinstance(value, ort.OrtValue):
        if not value.is_tensor():
            raise RuntimeError("only a tensor can be read")
        return np.array(value.numpy())
    if isinstance(value, list | tuple):
        return list(map(plain_copy, value))
    return np.array(value) if isinstance(value, np.ndarray) else value
