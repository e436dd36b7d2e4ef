"""Large values must not excuse small ones, such as a detector's boxes its scores. So look at each part of an output."""

from collections.abc import Callable

import numpy as np

from mxr_cache.graph.compare import Array

PART_DISTANCE = 0.5  # a part is lost if it is off by this much of its own size
NORM_CHANGE = 0.2  # rounding scatters values, but does not scale them
SMALLEST_PART = 4  # values that are not zero
NEGLIGIBLE = {False: 1e-5, True: 1e-4}  # by whether it is fp16: kernels such as Sigmoid are no more exact near 0
MARGIN = 4  # the GPU may be this many times as far from the CPU as the CPU gets from itself
BAND_BITS = 3  # a band holds the values within a factor of 8
CERTAINTY = 6  # standard errors


def lost_part(expected: Array, actual: Array, half: bool, variants: Callable[[], list[Array]]) -> str | None:
    """Where the output is wrong, if some part is. `variants` gives the CPU's nudged outputs, which take a while."""
    if expected.dtype.kind == "c":
        return None
    numbers = np.isfinite(expected)

    def gap_to(other: Array) -> Array:
        return np.where(numbers & np.isfinite(other), other.astype(np.float64) - expected, 0)

    values, gap = np.where(numbers, expected, 0).astype(np.float64), gap_to(actual)
    for axis in (axis for axis, size in enumerate(values.shape) if size > 1):
        distances = sum_by_slice(gap**2, axis)
        lost = distances > PART_DISTANCE**2 * sum_by_slice(values**2, axis)
        lost &= distances > NEGLIGIBLE[half] ** 2 * values.size / values.shape[axis]
        lost &= sum_by_slice(values != 0, axis) >= SMALLEST_PART
        for other in variants() if lost.any() else ():
            lost &= distances > MARGIN**2 * sum_by_slice(gap_to(other) ** 2, axis)
        if lost.any():
            return f"at index {lost.argmax()} of its axis {axis}"
    bands = np.frexp(values)[1] // BAND_BITS
    for band in np.unique(bands[abs(gap) > np.maximum(NORM_CHANGE * abs(values), NEGLIGIBLE[half])]):
        inside = (bands == band) & (values != 0)
        if is_scaled(values[inside], gap[inside]):
            distance = np.linalg.norm(gap[inside])
            if all(distance > MARGIN * np.linalg.norm(gap_to(other)[inside]) for other in variants()):
                return f"in its values near {np.median(abs(values[inside])):.1g}"
    return None


def sum_by_slice(array: Array, axis: int) -> Array:
    return np.asarray(array.sum(tuple(other for other in range(array.ndim) if other != axis)))


def is_scaled(values: Array, gap: Array) -> bool:
    """Rounding scatters small values widely, but does not shrink or grow them all alike."""
    if values.size < SMALLEST_PART:
        return False
    slope = gap @ values / (values @ values)
    standard_error = np.std(gap - slope * values) / np.linalg.norm(values)
    return bool(abs(slope) > max(NORM_CHANGE, CERTAINTY * standard_error))
