"""Seeded property tests, and edge cases, for the comparison of outputs."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from support.harness import ROOT

from mxr_cache.graph.compare import Tolerance
from mxr_cache.graph.compare import compare as compare_outputs

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
NUMBERS = st.sampled_from(["f2", "f4", "f8", "c8", "i1", "i8", "u1", "u8", "?"])
ARRAYS = npst.arrays(NUMBERS, npst.array_shapes(min_dims=0, max_dims=3, max_side=4))


def compare(a, b, **tolerance):
    return compare_outputs({"y": np.asarray(a)}, {"y": np.asarray(b)}, Tolerance(**tolerance))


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
def test_the_verdict_and_the_difference_at_the_edges(a, b, verdict, difference):
    assert compare(a, b)[:2] == (verdict, difference)


def test_rtol_does_not_loosen_integers():
    assert compare([30000], [30001], rtol=0.01).verdict == "different"
    assert compare([30000], [30001], atol=1).verdict == "close"


def test_every_output_counts_each_by_its_own_magnitude():
    fresh = {"big": np.float32([1e6]), "tiny": np.float32([1e-9])}
    assert compare_outputs(fresh, fresh | {"tiny": np.float32([2e-9])}, Tolerance()).verdict == "different"
    assert compare_outputs(fresh, {"big": fresh["big"]}, Tolerance()).verdict == "different"


def noisy(values, distance, seed=1):
    """Other kernels: an error of this relative L2 size, which does not shrink with the value."""
    noise = np.random.default_rng(seed).standard_t(6, values.shape)
    return values + noise * (distance * np.linalg.norm(values) / np.linalg.norm(noise))


def hidden_states():
    values = np.random.default_rng(0).standard_normal((128, 384))
    return np.where(np.arange(384) % 2, values, values * 1e-3) * np.where(np.arange(384) == 7, 15, 1)


def logits():
    return np.random.default_rng(0).normal(-7.4, 1.24, (1, 1000))


@pytest.mark.parametrize("values", [logits(), hidden_states()], ids=["logits", "hidden states"])
@pytest.mark.parametrize(
    ("types", "kernels", "retrained"), [("f", 1.1e-6, 1.2e-3), ("e", 1.5e-3, 1.6e-2), ("ef", 1.5e-3, 1.6e-2)]
)
def test_other_kernels_are_close_and_a_retraining_or_one_wrong_value_is_not(values, types, kernels, retrained):
    def computed(array):
        return array.astype(types[0]).astype(types[-1])

    assert compare(computed(values), computed(noisy(values, kernels))).verdict == "close"
    assert compare(computed(values), computed(noisy(values, retrained))).verdict == "different"
    one_wrong = noisy(values, kernels)
    one_wrong[0, 100] += 0.5
    assert compare(computed(values), computed(one_wrong)).verdict == "different"


def test_fp16_that_ends_in_a_float32_operator_is_known_from_the_setup():
    fresh, other = np.float32(hidden_states()), np.float32(noisy(hidden_states(), 1.5e-3))
    assert [compare(fresh, other, half=half).verdict for half in (True, False)] == ["close", "different"]


def test_a_mask_that_differs_by_rounding_excuses_nothing():
    fresh = np.float32([*np.linspace(1, 2, 50), *[-10_000] * 50])
    assert compare(fresh, fresh + np.float32(0.01)).verdict == "different"


def test_boxes_in_pixels_do_not_excuse_the_scores_beside_them():
    rng = np.random.default_rng(0)
    boxes, scores = rng.uniform(0, 640, (4, 8400)), rng.uniform(0, 0.01, (8, 8400))
    other_boxes, other_scores = boxes * (1 + 5e-4), scores.copy()
    other_scores[3, :5] = 0.6
    fresh = np.float16(np.vstack([boxes, scores]))
    assert compare(fresh, np.float16(np.vstack([other_boxes, scores]))).verdict == "close"
    assert compare(fresh, np.float16(np.vstack([other_boxes, other_scores]))).verdict == "different"


def test_a_class_number_that_other_kernels_may_have_tipped_is_neither_right_nor_wrong():
    fresh = {"logits": np.float32([1, 1]), "label": np.array([0])}
    for second, verdict in ((1.0000002, "inconclusive"), (1, "different"), (2, "different")):
        other = {"logits": np.float32([1, second]), "label": np.array([1])}
        assert compare_outputs(fresh, other, Tolerance()).verdict == verdict


def test_a_given_tolerance_holds_for_each_value_by_itself():
    fresh, other = np.float32([100, 100, 100, 100]), np.float32([100, 100, 100, 101])
    assert [compare(fresh, other, rtol=rtol).verdict for rtol in (0.0051, 0.0049)] == ["close", "different"]
    assert [compare(fresh, other, atol=atol).verdict for atol in (1, 0.98)] == ["close", "different"]


def test_a_difference_in_any_block_of_a_large_output_counts():
    fresh = np.ones(3_000_000, "f")
    for place in (0, 1_500_000, -1):
        other = fresh.copy()
        other[place] = 2
        assert compare(fresh, other)[:2] == ("different", 1)


GPU_OUTPUTS = ROOT.parent / "shared" / "data" / "resnet50_gpu_outputs.npz"


@pytest.mark.skipif(not GPU_OUTPUTS.exists(), reason="needs the logits that were recorded on a GPU")
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "f"), ("fp16", "e"), ("fp16", "f")])
def test_the_logits_of_a_real_gpu(precision, dtype):
    with np.load(GPU_OUTPUTS) as file:
        runs = {name[5:]: file[name].astype(dtype) for name in file if name.startswith(precision)}
    tuned = runs.pop("tuned")
    different = {name for name, run in runs.items() if compare(tuned, run).verdict == "different"}
    lost_in_rounding = {"retrained_1x1e-06"} if precision == "fp16" else set()
    assert different == {name for name in runs if name.startswith("retrained")} - lost_in_rounding
