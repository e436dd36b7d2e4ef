"""The verdict on an existing cache, and whether a stale one would have shown."""

from dataclasses import replace

import numpy as np

from mxr_cache.advice import advise
from mxr_cache.check.measure import Start
from mxr_cache.check.verdicts import Reference, Row, Trial, judge
from mxr_cache.children import Failure
from mxr_cache.compare import Match, Tolerance
from mxr_cache.errors import Symptom, symptoms
from mxr_cache.files import matching
from mxr_cache.recipes import Mode
from mxr_cache_example import KERNEL_NOISE, Array, computed_in_half

NO_ENTRY = "has no entry for this model and shape"


def precision(tolerance: Tolerance, *arrays: Array) -> int:
    """The bytes of the floating-point type that these were computed in."""
    return 2 if tolerance.half or all(map(computed_in_half, arrays)) else arrays[0].real.itemsize


def is_telling(runs: list[Array], tolerance: Tolerance) -> bool:
    """Would other weights show in this output? Only if a nudge and a shake of the inputs both move it by degrees.

    A constant does not move, and a class number or a saturated softmax moves only in jumps.
    """
    size = min(run.size for run in runs)
    if len(runs) < 3 or not size or runs[0].dtype.kind in "OUS":
        return False
    with np.errstate(all="ignore"):
        values = np.array([run.ravel()[:size][:: size // 2**20 + 1].real for run in runs], np.float64)
        values = values[:, np.isfinite(values).all(axis=0)]
        noise = KERNEL_NOISE[precision(tolerance, *runs)] if runs[0].dtype.kind in "fc" else 0
        ordinary = abs(values[values > -9000])  # masks use -10000 or less
        steps = np.diff(np.sort(values, axis=0), axis=0)  # between the runs, for each value
        moved = values[:, (steps > noise * ordinary.max(initial=0)).all(axis=0)]
    return bool((moved != np.round(moved)).any()) or len(np.unique(moved)) >= 64


def is_stuck(runs: list[Array]) -> bool:
    """Empty, one class number, or all 0 and 1, whatever the inputs: a change behind it stays hidden."""
    first = runs[0]
    if first.dtype.kind == "f":
        return all(run.shape == first.shape and np.allclose(run, first > 0.5, 0, 1e-6) for run in runs)
    return all(run.shape == first.shape and len(np.union1d(run, first)) <= 1 for run in runs)


def could_show_staleness(fresh: Start, warm: Start, tolerance: Tolerance) -> bool:
    both = [probe if other else None for probe, other in zip(fresh.probed, warm.probed, strict=True)]
    telling = stuck = False
    for name, output in fresh.outputs.items():
        if is_telling([output, *(probe[name] for probe in both[:2] if probe and name in probe)], tolerance):
            telling = True
        elif is_stuck([output, *(probe[name] for probe in both if probe and name in probe)]):
            stuck = True
    return telling and not stuck


def judge_existing(mode: Mode, trial: Trial, reference: Reference) -> Row:
    """The verdict of judge(), in the words that suit a cache which the user already has."""
    row, warm = judge("existing", mode, trial, reference), trial.warm
    undecided = replace(row, status="inconclusive")
    if isinstance(warm, Failure):
        if Symptom.WRONG_INPUTS in symptoms(warm.text):
            return replace(undecided, reason=f"{NO_ENTRY}: it takes other inputs. Check --dim, or compile it again.")
        if warm.exhausted or Symptom.OTHER_GPU in symptoms(warm.text):
            return replace(undecided, reason=f"could not be checked here: {advise(warm.text)}", loaded=None)
        return replace(row, reason=f"is damaged, or not for this device: {advise(warm.text)} Delete it and recompile.")
    assert warm
    rewritten = [name for name in trial.before if trial.before[name] != trial.after.get(name)]
    if rewritten:
        return replace(row, reason=f"is damaged: the provider would not load {', '.join(rewritten)}. Delete that.")
    if row.match and row.match.verdict == "different":
        names = ", ".join(matching(trial.before, mode.program))
        why = f"loads but is stale, or its bytes have changed: {row.match.why}. Delete {names}; use cached_session()."
        doubt = "If it was made with options, such as fp16, first try with the same --option."
        return replace(row, reason=f"{why} {doubt}")
    if matching(trial.after.keys() - trial.before, "*.mxr"):
        return replace(row, reason=f"{NO_ENTRY} for one of its partitions. Run your application once to fill it.")
    if row.status == "ok" and not could_show_staleness(reference.fresh, warm, reference.tolerance):
        names = ", ".join(reference.model.dim_names)
        larger = f", or larger sizes with --dim ({names})" if names else ""
        why = f"loads, but such plain outputs would match a stale program too. Give real data with --inputs{larger}."
        return replace(undecided, reason=why, match=Match("inconclusive", 0.0))
    return row
