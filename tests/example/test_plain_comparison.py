"""The script's rule for comparing outputs."""

import numpy as np
import pytest
from outputs import PAIRS

from mxr_cache_example import DEVICE_NOISE, KERNEL_NOISE, QUANTIZED_NOISE, compare

pytestmark = [pytest.mark.filterwarnings("error")]


@pytest.mark.parametrize("name", PAIRS)
def test_other_kernels_are_close_and_other_answers_are_not(name):
    fresh, other, verdict = PAIRS[name]
    assert compare([fresh], [other], KERNEL_NOISE) == verdict


def test_the_worst_output_decides_each_by_its_own_magnitude():
    big, tiny, empty = np.float32([1e6]), np.float32([1e-9]), np.float32([])
    assert compare([big, tiny], [big, 2 * tiny], KERNEL_NOISE) == "different"
    assert compare([big, empty], [big, empty], KERNEL_NOISE) == "identical"
    assert compare([big, empty], [big, tiny], KERNEL_NOISE) == "different"


def test_an_fp16_program_is_close_to_the_cpu_but_does_not_pass_for_an_fp32_one():
    exact = np.random.default_rng(0).standard_normal(100, np.float32)
    rounded = exact.astype(np.float16).astype(np.float32)
    assert compare([rounded], [exact * np.float32(1.02)], DEVICE_NOISE) == "close"
    assert compare([exact], [exact * np.float32(1.02)], DEVICE_NOISE) == "different"
    assert compare([exact], [rounded], KERNEL_NOISE) == "different"


@pytest.mark.parametrize("noise", [DEVICE_NOISE, QUANTIZED_NOISE], ids=["plain", "quantized"])
@pytest.mark.parametrize("lost", [slice(4, None), 7], ids=["every class", "one class"])
def test_a_detectors_boxes_do_not_excuse_scores_that_the_gpu_has_lost(noise, lost):
    rng = np.random.default_rng(0)
    boxes, scores = rng.uniform(0, 640, (1, 4, 8400)), np.exp(rng.normal(-9, 1, (1, 80, 8400)))
    scores[0, 3, :5] = 0.9
    cpu = np.concatenate([boxes, scores], 1, dtype=np.float32)
    gpu = cpu * rng.normal(1, 1e-6, cpu.shape).astype(np.float32)
    for honest in (gpu, gpu.astype(np.float16).astype(np.float32)):
        assert compare([honest], [cpu], noise) == "close"
    gpu[:, lost] = 0
    assert compare([gpu], [cpu], noise) == "different"
