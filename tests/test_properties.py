"""Seeded property tests, and edge cases, for the comparison, the version ordering and the path quoting."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import mxr_cache_example as script

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
NUMBERS = st.sampled_from(["f2", "f4", "f8", "c8", "i1", "i8", "u1", "u8", "?"])
ARRAYS = npst.arrays(NUMBERS, npst.array_shapes(min_dims=0, max_dims=3, max_side=4))


def compare(a, b, **tolerance):
    return script.compare({"y": np.asarray(a)}, {"y": np.asarray(b)}, script.Tolerance(**tolerance))


@seeded
@given(ARRAYS)
def test_an_array_equals_itself_unless_that_proves_nothing(array):
    assert compare(array, array.copy()).verdict == ("identical" if np.isfinite(array).any() else "inconclusive")


@seeded
@given(st.data(), ARRAYS)
def test_identical_means_equal_and_the_difference_is_valid_json(data, a):
    b = data.draw(npst.arrays(a.dtype, a.shape))
    match = compare(a, b)
    json.dumps(match.max_abs_diff, allow_nan=False)
    assert match.verdict != "identical" or np.array_equal(a, b, equal_nan=True)
    assert a.dtype.kind in "fc" or (match.verdict == "identical") == np.array_equal(a, b)
    assert a.dtype.kind in "fc" or match.verdict != "close"


@seeded
@given(st.integers(-30, 30), st.integers(0, 1000))
def test_the_verdict_does_not_depend_on_the_scale(exponent, seed):
    a, b = (np.random.default_rng(seed).standard_normal((2, 50)) * 10.0**exponent).astype("f4")
    assert compare(a, b).verdict == "different"
    assert compare(a, a * np.float32(1.01)).verdict == "different"
    assert compare(a, np.nextafter(a, b)).verdict == "close"


@pytest.mark.parametrize(
    ("a", "b", "verdict", "difference"),
    [
        ([1.0, np.nan], [1.0, -np.nan], "identical", 0),
        ([1.0, np.nan], [np.nan, 1.0], "different", None),
        ([1.0, 2.0], [np.nan, np.nan], "different", None),
        ([1.0, np.inf], [1.0, -np.inf], "different", None),
        ([0.0], [-0.0], "close", 0),
        ([0.0, 0.0], [0.0, 1e-30], "different", 1e-30),
        ([-1e30, -1e30, 1.0, 2.0], [-1e30, -1e30, 1.0, 2.5], "different", 0.5),
        ([2**62], [2**62 + 1], "different", 1),
        (np.int8([-128]), np.int8([127]), "different", 255),
        (np.float16([1]), np.float16([1 + 2**-10]), "close", 2**-10),
        (np.float32([1]), np.float32([1 + 2**-10]), "different", 2**-10),
        (np.float32([1]), np.float64([1]), "different", None),
        ([1.0], [[1.0]], "different", None),
        (np.array(["a"], object), np.array(["a"], object), "identical", 0),
        (np.array(["a"], object), np.array(["b"], object), "different", None),
        ([], [], "inconclusive", None),
    ],
)
def test_cases(a, b, verdict, difference):
    assert compare(a, b)[:2] == (verdict, difference)


def test_rtol_does_not_loosen_integers():
    assert compare([30000], [30001], rtol=0.01).verdict == "different"
    assert compare([30000], [30001], atol=1).verdict == "close"


def test_every_output_counts_each_by_its_own_magnitude():
    fresh = {"big": np.float32([1e6]), "tiny": np.float32([1e-9])}
    assert script.compare(fresh, fresh | {"tiny": np.float32([2e-9])}, script.Tolerance()).verdict == "different"
    assert script.compare(fresh, {"big": fresh["big"]}, script.Tolerance()).verdict == "different"


@seeded
@given(st.lists(st.tuples(*[st.integers(0, 200)] * 4), unique=True))
def test_packages_come_newest_first(versions):
    names = {version: ".".join(map(str, version)) for version in versions}
    answer = json.dumps([{"Version": name, "InstallLocation": f"at {name}"} for name in names.values()])
    assert script.parse_packages(answer) == [Path(f"at {names[v]}") for v in sorted(versions, reverse=True)]


def read_as_cpp_does(text):
    """std::quoted, and then the provider's check that nothing is left over."""
    if not text.startswith('"'):
        assert not any(c in " \t\n\v\f\r" for c in text)
        return text
    characters, path = iter(text[1:]), ""
    while (c := next(characters)) != '"':
        path += next(characters) if c == "\\" else c
    assert not list(characters)
    return path


@seeded
@given(st.text(st.sampled_from('ab \t"\\/:é模'), min_size=1))
def test_a_quoted_path_arrives_whole(path):
    assert read_as_cpp_does(script.quote(path)) == path
