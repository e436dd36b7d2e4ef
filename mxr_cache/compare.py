"""Comparing outputs by the script's rule, or by --rtol and --atol, and saying how they differ."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

import mxr_cache_example as example
from mxr_cache_example import DEVICE_NOISE, KERNEL_NOISE, VERDICTS, Array, Arrays, computed_in_half, find_exchanged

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


def compare_arrays(name: str, expected: Array, actual: Array, tolerance: Tolerance) -> Match:
    verdict = example.compare(expected, actual, tolerance.noise, tolerance.half)
    if verdict == "identical":
        return Match(verdict, 0.0)
    if verdict == "inconclusive":
        return Match(verdict, None, f"'{name}' is all NaN or infinity. Give real data with --inputs")
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        what = f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        return Match(verdict, None, f"'{name}' is {what}")
    if expected.dtype.kind in "OUS":
        return Match(verdict, None, f"'{name}' has other text")
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return Match(verdict, None, f"'{name}' has NaN or infinity in other places")
    a, b = expected[finite], actual[finite]
    largest = min(max(float(gap.max()) for _, gap in differences(a, b)), sys.float_info.max)
    if tolerance.rtol is not None or tolerance.atol is not None:
        verdict = "close" if is_within_bounds(a, b, tolerance) else "different"
    return Match(verdict, largest, f"'{name}' is off by up to {largest:.3g}")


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
    with np.errstate(all="ignore"):  # a difference may overflow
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


def exchanged_outputs(cpu: Arrays, gpu: Arrays, half: bool) -> list[str]:
    """The finer rule finds outputs that are nearly alike, and the coarser those that the GPU has rounded."""
    if cpu.keys() != gpu.keys():
        return []
    return find_exchanged(cpu, gpu, DEVICE_NOISE, half) or find_exchanged(cpu, gpu, KERNEL_NOISE, half)


def computed_all_in_half(outputs: Arrays) -> bool:
    return all(computed_in_half(array) for array in outputs.values() if array.dtype.kind == "f")
