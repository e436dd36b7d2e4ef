"""Inputs to run a model on: generated from a seed, or read from the user's file."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from mxr_cache.graph.compare import Array, Arrays
from mxr_cache.graph.model import Input, Model, check_dims
from mxr_cache.system.errors import FLAGS, UserError, log

Shapes = dict[str, tuple[int, ...]]  # of one run's inputs
Random: TypeAlias = "np.random.Generator"  # in quotes, since importing numpy.random would slow every start
INPUT_LIMIT = 4 * 2**30  # bytes, of all inputs together
TOO_LARGE = f"The inputs exceed the limit of {INPUT_LIMIT // 2**30} GiB. Use a smaller --dim or --inputs."
ANY_SIZE = ("?", "-1", "None")  # exporters' words for it: two dimensions of such a name need not be alike


def make_inputs(model: Model, dims: dict[str, int], file: Path | None) -> tuple[Arrays, dict[str, int]]:
    """The arrays to run on, and the size of each symbolic dimension that can be pinned."""
    dims = {name if name in model.dim_names else name.strip(): size for name, size in dims.items()}
    check_dims(model.dim_names, dims, FLAGS.dim)
    if model.beyond_numpy:
        raise UserError(model.beyond_numpy[0])
    feed = load_inputs(model, file) if file else {}
    for spec in model.inputs:
        if spec.name in feed:
            fit_shape(spec, feed[spec.name].shape, dims)
    missing = [spec for spec in model.inputs if spec.required and spec.name not in feed]
    shapes = {spec.name: shape_for(spec, dims) for spec in missing}
    if sum(math.prod(shapes[spec.name]) * (np.dtype(spec.dtype).itemsize or 16) for spec in missing) > INPUT_LIMIT:
        raise UserError(TOO_LARGE)
    try:
        feed |= generate_inputs(model, shapes)
    except ValueError as error:
        raise UserError(f"numpy cannot make inputs of these shapes: {error}. Check --dim.") from error
    return feed, sizes_to_pin(model, feed)


def sizes_to_pin(model: Model, feed: Arrays) -> dict[str, int]:
    """A name that has one size here and another there cannot be pinned."""
    sizes: dict[str, set[int]] = {name: set() for name in model.dim_names}
    for spec in model.inputs:
        for dim, size in zip(spec.dims or (), np.shape(feed.get(spec.name, 0)), strict=False):
            if isinstance(dim, str):
                sizes[dim].add(size)
    return {name: min(found) for name, found in sizes.items() if len(found) == 1}


def shape_for(spec: Input, dims: dict[str, int]) -> tuple[int, ...]:
    if spec.dims is None:
        raise UserError(f"The model gives no shape for its input '{spec.name}'. Pass one with --inputs.")
    return tuple(dim if isinstance(dim, int) else dims.get(dim or "", 1) for dim in spec.dims)


def fit_shape(spec: Input, shape: tuple[int, ...], dims: dict[str, int]) -> None:
    """Let the shape set the sizes that are still free, and refuse it if it contradicts the others."""
    if spec.dims is None:
        return
    fits = len(shape) == len(spec.dims)
    for dim, size in zip(spec.dims, shape, strict=False):
        if isinstance(dim, str) and (dim in dims or dim not in ANY_SIZE):
            fits &= dims.setdefault(dim, size) == size
        elif isinstance(dim, int):
            fits &= dim == size
    if not fits:
        taken = f"{list(spec.dims)} with {dims}" if dims else list(spec.dims)
        raise UserError(
            f"'{spec.name}' has the shape {list(shape)}, but the model takes {taken}. Change --inputs or --dim."
        )


def generate_inputs(model: Model, shapes: Shapes, varied: bool = False) -> Arrays:
    """Seeded values in these shapes, for each input that numpy can hold."""
    rng, feed = np.random.default_rng(int(varied)), {}
    for spec in model.inputs:
        if spec.dtype and spec.name in shapes:
            values = np.asarray(random_values(spec, shapes[spec.name], rng), spec.dtype)
            feed[spec.name] = np.asarray(varied_values(spec, values, rng), spec.dtype) if varied else values
    return feed


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def partial_mask(full: Array) -> Array:
    return np.asarray(full * (np.arange(full.shape[-1]) < full.shape[-1] / 2), full.dtype)


def varied_values(spec: Input, values: Array, rng: Random) -> Any:
    """Masks that mask something, floats that suit a logarithm, and whole numbers unlike their products."""
    if is_mask(spec.name) and values.ndim and values.dtype.kind != "U":
        return partial_mask(values)
    if values.dtype.kind == "f":
        return rng.uniform(0.05, 0.95, values.shape)
    return rng.integers(1, 4, values.shape) if np.all(values == 1) and not spec.rows else values


def random_values(spec: Input, shape: tuple[int, ...], rng: Random) -> Any:
    dtype: Any = np.dtype(spec.dtype)
    if is_mask(spec.name) and dtype.kind != "U":
        return np.ones(shape, dtype)
    if dtype.kind in "fc":
        return rng.standard_normal(shape, np.float32)
    if dtype.kind in "iu" and spec.rows:
        return rng.integers(0, min(spec.rows, np.iinfo(dtype).max), shape, dtype)
    if dtype.kind == "U" or (dtype.itemsize == 1 and shape):  # text, flags, pixels and quantized values
        return rng.integers(0, 2 if dtype.kind == "b" else 128, shape, np.uint8)
    return np.ones(shape, dtype)  # valid as a count, a size, a divisor and nearly any index


def read_arrays(file: Path) -> Arrays:
    try:
        with open(file, "rb") as stream:
            if os.fstat(stream.fileno()).st_size > INPUT_LIMIT + 2**20:  # with room for the headers
                raise MemoryError
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                loaded = {"arr_0": loaded}  # the name that numpy.savez() gives a nameless array
            elif sum(member.file_size for member in loaded.zip.infolist()) > INPUT_LIMIT:
                raise MemoryError
            return {name: np.asarray(loaded[name]) for name in loaded}
    except MemoryError:
        raise UserError(TOO_LARGE) from None
    except Exception as error:  # a broken header raises whatever Python's own parser does
        if "Object arrays" in str(error):
            raise UserError(f"{file} holds pickled objects. Save numbers or text.") from error
        why = "it is in another format" if "pickle" in str(error) else error
        raise UserError(
            f"{file} cannot be read as an .npz or .npy file: {why}. Write it with numpy.savez()."
        ) from error


def load_inputs(model: Model, file: Path) -> Arrays:
    """Read an .npz or .npy file, which may hold only some of the inputs."""
    arrays = read_arrays(file)
    specs = {spec.name: spec for spec in model.inputs if spec.dtype}
    required = [name for name, spec in specs.items() if spec.required]
    if list(arrays) == ["arr_0"] and "arr_0" not in specs and len(required) == 1:
        arrays = {required[0]: arrays["arr_0"]}
    if not arrays or arrays.keys() - specs.keys():
        raise UserError(f"{file} holds {list(arrays)}, but the model's inputs are {list(specs)}. Save an .npz by name.")
    missing = [name for name in required if name not in arrays]
    if missing:
        log.warning("%s lacks %s, so those are generated.", file.name, missing)
    return {name: convert(specs[name], array) for name, array in arrays.items()}


def convert(spec: Input, array: Array) -> Array:
    target = np.dtype(spec.dtype)
    fits = array.dtype.kind in {"U": "US", "c": "biufc"}.get(target.kind, "biuf")
    if fits and array.dtype.kind == "S":
        try:
            array = np.char.decode(array, "utf-8")
        except UnicodeDecodeError:
            raise UserError(f"The text of '{spec.name}' is not UTF-8. Save it as str.") from None
    array = np.asarray(array, array.dtype.newbyteorder("="))
    with np.errstate(all="ignore"):
        converted = np.asarray(array, target if fits else None, order="C")
        if target.kind in "fc":  # rounding is fine, but overflow is not
            fits = fits and np.array_equal(np.isfinite(converted), np.isfinite(array))
        elif target.kind != "U":
            fits = fits and np.array_equal(converted, array)
    if not fits:
        raise UserError(f"The {array.dtype} values of '{spec.name}' do not fit {target.name}. Convert them first.")
    if converted.dtype.name != array.dtype.name:
        log.warning("The input '%s' was converted from %s to %s.", spec.name, array.dtype.name, target.name)
    return converted


def describe_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
