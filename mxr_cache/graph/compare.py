"""Comparing outputs, by our rule or by --rtol and --atol, and saying how they differ."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]  # inputs or outputs, by name
# The relative error that is allowed, by the bytes of a floating-point number.
KERNEL_NOISE = {2: 5e-3, 4: 1e-4, 8: 1e-9}  # between two compiles
DEVICE_NOISE = {2: 5e-2, 4: 1e-2, 8: 1e-2}  # between the GPU and the CPU
VERDICTS = ("identical", "close", "inconclusive", "different")  # from best to worst
DEFAULT_RTOL = {2: 1e-2, 4: 1e-4, 8: 1e-9}  # beside a given --atol


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    half: bool = False  # the computation is in fp16, whatever it returns
    noise: dict[int, float] = KERNEL_NOISE


class Match(NamedTuple):
    verdict: str
    max_abs_diff: float | None = None
    why: str = ""


def same_bits(a: Array, b: Array) -> bool:
    if a.dtype.kind in "OUS":  # text
        return a.dtype.kind == b.dtype.kind and np.array_equal(a, b)
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return xxhash.xxh3_128_digest(a.ravel().view("u1").data) == xxhash.xxh3_128_digest(b.ravel().view("u1").data)


def computed_in_half(values: Array) -> bool:
    """With its fp16 switch the plugin still returns float32, but every fraction fits float16."""
    sample = values.ravel()[:: values.size // 10_000 + 1].real
    fractions = sample[(abs(sample) < 2048) & (sample != np.round(sample))]
    return len(np.unique(fractions)) >= 16 and bool(np.all(fractions == np.float16(fractions)))


def precision(tolerance: Tolerance, *arrays: Array) -> int:
    """The bytes of the floating-point type that these were computed in."""
    return 2 if tolerance.half or all(map(computed_in_half, arrays)) else arrays[0].real.itemsize


def is_close(expected: Array, actual: Array, noise: float) -> bool:
    """Where two finite arrays differ, they do by `noise` on average, and 8 times that at most."""
    differing = expected != actual
    if not differing.any():
        return True
    wide = expected.astype(np.result_type(expected, np.float32))
    sizes, gaps = abs(wide[differing]), abs(wide[differing] - actual[differing])
    # A value near zero may be as far off as an ordinary one. Huge ones must not excuse the rest.
    typical = float(np.quantile(abs(wide[wide != 0]), 0.25)) if wide.any() else 0
    average = np.sqrt(np.mean(np.square(sizes, dtype=float)))
    errors = gaps / np.maximum(sizes, np.clip(average, typical, max(10 * typical, 4)))
    return bool(np.sqrt(np.mean(errors**2)) <= noise and errors.max() <= 8 * noise)


@np.errstate(all="ignore")  # a difference may overflow
def compare_arrays(name: str, expected: Array, actual: Array, tolerance: Tolerance) -> Match:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        what = f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        return Match("different", None, f"'{name}' is {what}")
    if expected.dtype.kind in "OUS":
        same = same_bits(expected, actual)
        return Match("identical", 0.0) if same else Match("different", None, f"'{name}' has other text")
    if same_bits(expected, actual) and np.isfinite(expected).any():  # the usual case needs no masks
        return Match("identical", 0.0)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return Match("different", None, f"'{name}' has NaN or infinity in other places")
    if expected.size and not finite.any():  # as any program might give
        return Match("inconclusive", None, f"'{name}' is all NaN or infinity. Give real data with --inputs")
    a, b = (expected, actual) if finite.all() else (expected[finite], actual[finite])
    if same_bits(a, b):
        return Match("identical", 0.0)
    a, b = a.ravel(), b.ravel()
    largest = min(max(float(gap.max()) for _, gap in differences(a, b)), sys.float_info.max)
    if tolerance.rtol is not None or tolerance.atol is not None:
        close = is_within_bounds(a, b, tolerance)
    else:  # whole numbers must be equal
        close = a.dtype.kind in "fc" and is_close(a, b, tolerance.noise[precision(tolerance, a, b)])
    return Match("close" if close else "different", largest, f"'{name}' is off by up to {largest:.3g}")


def differences(expected: Array, actual: Array) -> Iterator[tuple[Array, Array]]:
    """The size of each expected value, and its distance from the actual one. In blocks, since both are widened."""
    blocks = expected.size // 2**20 + 1
    for a, b in zip(np.array_split(expected, blocks), np.array_split(actual, blocks), strict=True):
        wide = a.astype(np.result_type(a, np.float64))
        if a.dtype.kind in "fc":
            yield abs(wide), abs(wide - b)
        else:  # unsigned subtraction is exact for any two integers, where float64 is not
            yield abs(wide), np.maximum(a, b).astype("u8") - np.minimum(a, b).astype("u8")


def is_within_bounds(expected: Array, actual: Array, tolerance: Tolerance) -> bool:
    """The rule of --rtol and --atol. Whole numbers get only --atol."""
    rtol, atol = tolerance.rtol, tolerance.atol
    if expected.dtype.kind not in "fc":
        rtol = 0
    if rtol is None:
        rtol = DEFAULT_RTOL[expected.real.itemsize]
    if atol is None:
        atol = rtol * float(np.quantile(abs(expected[expected != 0]).astype(float), 0.25)) if expected.any() else 0
    return all(np.all(gap <= rtol * size + atol) for size, gap in differences(expected, actual))


def worst(matches: list[Match]) -> Match:
    gaps = [match.max_abs_diff for match in matches if match.max_abs_diff is not None]
    match = max(matches, key=lambda match: (VERDICTS.index(match.verdict), match.max_abs_diff or 0))
    return match if match.max_abs_diff is None else match._replace(max_abs_diff=max(gaps))


def compare(expected: Arrays, actual: Arrays, tolerance: Tolerance) -> Match:
    if expected.keys() != actual.keys():
        return Match("different", None, f"only one side has the output '{min(expected.keys() ^ actual.keys())}'")
    matches = [compare_arrays(name, array, actual[name], tolerance) for name, array in expected.items()]
    if not any(array.size for array in expected.values()):
        matches.append(Match("inconclusive", None, "every output is empty. Give real data with --inputs"))
    outputs = list(zip(expected.values(), matches, strict=False))
    integers = {match.verdict for array, match in outputs if array.dtype.kind in "iub"}
    others = {match.verdict for array, match in outputs if array.dtype.kind not in "iub"}
    if "different" in integers and "close" in others and "different" not in others:
        why = f"{worst(matches).why}, but the floats are close, and other kernels can tip a tie. Allow it with --atol"
        return Match("inconclusive", worst(matches).max_abs_diff, why)
    return worst(matches)
