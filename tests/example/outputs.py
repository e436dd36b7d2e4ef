"""Pairs of outputs, each with the verdict that it deserves."""

import numpy as np
from support.harness import ROOT

GPU_OUTPUTS = ROOT.parent / "shared" / "data" / "resnet50_gpu_outputs.npz"


def noisy(values, distance):
    """Other kernels: an error of this relative L2 size, which does not shrink with the value."""
    noise = np.random.default_rng(1).standard_t(6, values.shape)
    return values + noise * (distance * np.linalg.norm(values) / np.linalg.norm(noise))


def made_up():
    """The distances are those that a real GPU's other kernels, and a slight retraining, gave."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-7.4, 1.24, (1, 1000))
    hidden = rng.standard_normal((128, 384)) * np.where(np.arange(384) % 2, 1, 1e-3)
    for name, values in (("logits", logits), ("hidden states", hidden)):
        for types, kernels, retrained in (("f", 1.1e-6, 1.2e-3), ("e", 1.5e-3, 1.6e-2), ("ef", 1.5e-3, 1.6e-2)):
            one_wrong = noisy(values, kernels)
            one_wrong[0, 100] += 0.5
            others = [
                ("same", values, "identical"),
                ("other kernels", noisy(values, kernels), "close"),
                ("retrained", noisy(values, retrained), "different"),
                ("one wrong value", one_wrong, "different"),
            ]
            for what, other, verdict in others:
                pair = (array.astype(types[0]).astype(types[-1]) for array in (values, other))
                yield f"{name}, {types}, {what}", *pair, verdict


def odd():
    boxes, scores = np.linspace(1, 640, 400), np.linspace(0, 0.01, 800)
    detections, changed = np.float16([*boxes, *scores]), np.float16([*boxes * 1.0005, *scores[1:], 0.6])
    masked = np.float32([*np.linspace(1, 2, 50), *[-10_000] * 50])
    cases = [
        ("NaN in the same place", [1.0, np.nan], [1.0, np.nan], "identical"),
        ("NaN in another place", [1.0, 2.0], [1.0, np.nan], "different"),
        ("NaN on one side", [np.nan], [1.0], "different"),
        ("all NaN", [np.nan], [np.nan], "inconclusive"),
        ("empty", [], [], "inconclusive"),
        ("another shape", [1.0], [1.0, 1.0], "different"),
        ("another type", np.float32([1]), np.float64([1]), "different"),
        ("a scalar", np.float32(1), np.float32(1.0000002), "close"),
        ("zero and not zero", [0.0], [1e-30], "different"),
        ("a trace beside ordinary values", np.float32([0, 1, 2, 3]), np.float32([1e-9, 1, 2, 3]), "close"),
        ("whole numbers", [30000], [30001], "different"),
        ("whole numbers as floats", np.arange(1000, 1100, dtype="f"), np.arange(1001, 1101, dtype="f"), "different"),
        ("truth values", [True], [True], "identical"),
        ("text", np.array(["a"], object), np.array(["b"], object), "different"),
        ("beside infinity", [-np.inf, -np.inf, 1], [-np.inf, -np.inf, 2], "different"),
        ("beside a mask", masked, masked + np.float32(0.01), "different"),
        ("a score beside boxes", detections, changed, "different"),
    ]
    for name, fresh, other, verdict in cases:
        yield name, np.asarray(fresh), np.asarray(other), verdict


def recorded():
    """ResNet-50's logits from a real GPU, where that file is at hand. In fp16, the slightest retraining is lost."""
    if not GPU_OUTPUTS.exists():
        return
    with np.load(GPU_OUTPUTS) as file:
        for precision, dtype in (("fp32", "f"), ("fp16", "e"), ("fp16", "f")):
            fresh = file[f"{precision}_tuned"].astype(dtype)
            for name in (name for name in file if name.startswith(precision)):
                other = file[name].astype(dtype)
                honest = "retrained" not in name or name == "fp16_retrained_1x1e-06"
                verdict = "identical" if np.array_equal(fresh, other) else "close" if honest else "different"
                yield f"{name} as {dtype}", fresh, other, verdict


PAIRS = {name: case for name, *case in (*made_up(), *odd(), *recorded())}
