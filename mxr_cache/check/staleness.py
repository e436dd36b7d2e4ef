"""The verdict on an existing cache, and whether a stale one would have shown."""

from dataclasses import replace
from functools import reduce

import numpy as np

from mxr_cache.check.measure import Start
from mxr_cache.check.verdicts import Reference, Row, Trial, judge
from mxr_cache.graph.compare import KERNEL_NOISE, Array, Match, Tolerance, precision
from mxr_cache.provider.advice import advise
from mxr_cache.provider.modes import Mode
from mxr_cache.system.errors import Symptom, symptoms
from mxr_cache.system.failure import Failure
from mxr_cache.system.files import matching

NO_ENTRY = "has no entry for this model and shape"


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
        steps = np.diff(np.sort(values, axis=0), axis=0)  # between the runs, for each value
        moved = values[:, (steps > noise * abs(values).max(axis=0)).all(axis=0)]
    return bool((moved != np.round(moved)).any()) or len(np.unique(moved)) >= 64


def is_stuck(runs: list[Array]) -> bool:
    """Empty, one class number, or all 0 and 1, whatever the inputs: a change behind it stays hidden."""
    first = runs[0]
    if first.dtype.kind == "f":
        return all(run.shape == first.shape and np.allclose(run, first > 0.5, 0, 1e-6) for run in runs)
    return all(run.shape == first.shape and len(np.union1d(run, first)) <= 1 for run in runs)


def unseen_values(fresh: list[Array], cached: list[Array]) -> Array:
    """Where in an output a change could hide, as in a detector's scores that stay near 0 beside its boxes.

    A value must move with the inputs, and the cached program must follow it far better than it moves. So each is judged
    at its own scale, however small that is beside the others.
    """
    pairs = [(a.real, b.real) for a, b in zip(fresh, cached, strict=True) if a.shape == b.shape == fresh[0].shape]
    wide = np.result_type(fresh[0].real, np.float32)
    with np.errstate(all="ignore"):
        low, high = (reduce(extreme, (a for a, _ in pairs)) for extreme in (np.fmin, np.fmax))
        gap = reduce(np.fmax, (abs(np.subtract(a, b, dtype=wide)) for a, b in pairs), np.zeros(low.shape, wide))
        return np.asarray(~(gap < np.subtract(high, low, dtype=wide) / 10))


def blind_spot(reference: Reference, warm: Start) -> str | None:
    """Why a stale program might have matched too, if it might."""
    fresh = reference.fresh
    both = [(a, b) if a and b else None for a, b in zip(fresh.probed, warm.probed, strict=True)]
    telling, plain = False, "such plain outputs would match a stale program too"
    for name, output in fresh.outputs.items():
        pairs = [pair for pair in [(fresh.outputs, warm.outputs), *both] if pair and name in pair[0].keys() & pair[1]]
        runs, cached = ([pair[side][name] for pair in pairs] for side in (0, 1))
        nudged_and_shaken = [pair[0][name] for pair in both[:2] if pair and name in pair[0]]
        tells = is_telling([output, *nudged_and_shaken], reference.tolerance)
        if not tells and is_stuck(runs):
            return plain
        should_move = output.dtype.kind == "f" and name not in reference.model.constant_outputs
        if (tells or should_move) and (unseen := unseen_values(runs, cached)).any():
            first = list(map(int, np.unravel_index(unseen.argmax(), unseen.shape)))
            return f"{plain}: {unseen.sum()} values of '{name}', from {first} on, are too small or too stuck to tell"
        telling |= tells
    return None if telling else plain


def judge_existing(mode: Mode, trial: Trial, reference: Reference) -> Row:
    """The verdict of judge(), in the words that suit a cache which the user already has."""
    row, warm = judge("existing", mode, trial, reference), trial.warm
    undecided = replace(row, status="inconclusive")
    if isinstance(warm, Failure):
        if Symptom.WRONG_INPUTS in symptoms(warm.text):
            return replace(undecided, reason=f"{NO_ENTRY}: it takes other inputs. Check --dim, or compile it again.")
        if warm.passing or Symptom.OTHER_GPU in symptoms(warm.text):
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
    if row.status == "ok" and (blind := blind_spot(reference, warm)):
        names = ", ".join(reference.model.dim_names)
        larger = f" Or audit a larger size that the cache holds, with --dim ({names})." if names else ""
        why = f"loads, but {blind}. Give real data that moves them with --inputs.{larger}"
        return replace(undecided, reason=why, match=Match("inconclusive", 0.0))
    return row
