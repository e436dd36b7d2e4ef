"""The verdict on a mode: pure functions of what was measured."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from mxr_cache.check.measure import Latency, Start
from mxr_cache.graph.compare import Match, Tolerance, compare, worst
from mxr_cache.graph.dataflow import RANDOM_OPERATOR
from mxr_cache.graph.model import Model
from mxr_cache.provider.advice import advise
from mxr_cache.provider.modes import Mode
from mxr_cache.provider.setup import CPU, Setup
from mxr_cache.system.failure import Failure
from mxr_cache.system.files import Files, matching

ON_THE_CPU = "ran on the CPU: the provider took no node. Check that it supports the model's operators."


@dataclass(frozen=True)
class Trial:
    """A cold start, a warm start, and the files in between. A start that was never made is None."""

    cold: Start | Failure | None
    warm: Start | Failure | None
    before: Files  # what the warm start found
    after: Files

    @property
    def starts(self) -> list[Start]:
        return [start for start in (self.cold, self.warm) if isinstance(start, Start)]


class Timing(NamedTuple):
    """What the report needs of a start, without its arrays."""

    create_s: float
    first_run_s: float
    latency: Latency | None
    binding: Match | None  # the outputs with I/O binding, against those with numpy arrays


@dataclass(frozen=True)
class Row:
    mode: str
    status: str
    reason: str | None = None
    loaded: bool | None = None
    evidence: str | None = None
    match: Match | None = None
    cold: Timing | None = None
    warm: Timing | None = None
    files: Files = field(default_factory=dict)
    kept: Path | None = None


class Reference(NamedTuple):
    """What every mode is judged against."""

    fresh: Start
    model: Model
    setup: Setup
    tolerance: Tolerance


def judge_outputs(reference: Reference, starts: list[Start]) -> Match:
    fresh, tolerance = reference.fresh, reference.tolerance
    matches = [compare(fresh.outputs, start.outputs, tolerance) for start in starts]
    for expected, actual in zip(fresh.probed, starts[-1].probed, strict=False):
        match = compare(expected, actual, tolerance) if expected and actual else matches[0]
        if match.verdict != "inconclusive":  # a probe may well give NaN
            matches.append(match)
    match = worst(matches)
    unsteady = any(compare(s.outputs, s.again, tolerance).verdict == "different" for s in (fresh, *starts))
    random = sorted(filter(RANDOM_OPERATOR.match, reference.model.operators))
    if random and (unsteady or match.verdict == "different"):
        why = f"the model draws random numbers ({random[0]}). If an input scales them, set it to 0 with --inputs"
        return Match("inconclusive", match.max_abs_diff, why)
    if unsteady:
        return Match("inconclusive", match.max_abs_diff, "one program gives other outputs at each run. Widen --rtol")
    return match


def timing_of(start: Start | Failure | None, tolerance: Tolerance) -> Timing | None:
    if not isinstance(start, Start):
        return None
    binding = compare(start.outputs, start.bound, tolerance) if start.bound else None
    return Timing(start.create_s, start.first_run_s, start.latency, binding)


def binding_is_wrong(start: Start, tolerance: Tolerance) -> bool:
    return bool(start.bound and compare(start.outputs, start.bound, tolerance).verdict == "different")


def judge_load(mode: Mode, trial: Trial, on_cpu: bool) -> tuple[bool | None, str]:
    """Did the warm start load the program? Returns the evidence, or what happened instead and what to do."""
    cold, warm, programs = trial.cold, trial.warm, matching(trial.before, mode.program)
    if isinstance(cold, Failure):
        return None, f"the cold start failed: {advise(cold.text)}"
    if any(start.placed.all_on_cpu for start in trial.starts):
        return False, ON_THE_CPU
    if cold and cold.why_uncached:
        return False, f"nothing written. Not cached: {cold.why_uncached}"
    if not programs:
        return False, "nothing written. Check for an option that turns caching or MIGraphX off."
    if not isinstance(warm, Start):
        assert warm
        return None if warm.died else False, f"would not load: {advise(warm.text)}"
    written = [name for name in trial.before | trial.after if trial.before.get(name) != trial.after.get(name)]
    rewritten = matching(written, mode.program) + matching(written, "*.mxr")  # options may dump other files
    if rewritten:
        return False, f"recompiled: the warm start wrote {rewritten[0]}. Check for force_recompile."
    if warm.hit is False:
        return False, f"recompiled: cached_session() missed. {warm.why_uncached or ''}"
    if mode.context and set(warm.placed.on_provider) != {"EPContext"}:
        return False, "recompiled: the provider was given ordinary nodes, not only EPContext ones. Use another mode."
    if not on_cpu and not all(start.placed.on_provider for start in trial.starts):
        return None, "onnxruntime lists no node on the provider, so nothing shows a load. Update onnxruntime."
    wrote = "the cold start wrote" if cold else "the cache holds"
    used = "ran only EPContext nodes there, and left" if mode.context else "had the same settings, and left"
    took = f"the provider took {len((cold or warm).placed.on_provider)} node(s)"
    return True, f"{took}; {wrote} {', '.join(programs)}; the warm start {used} every program's size and mtime alone"


def judge(name: str, mode: Mode, trial: Trial, reference: Reference) -> Row:
    starts, tolerance = trial.starts, reference.tolerance
    finished = isinstance(trial.warm or trial.cold, Start)
    match = judge_outputs(reference, starts) if finished else None
    exported = matching(trial.before, mode.program) if mode.export and finished else []
    loaded: bool | None
    if exported:
        loaded, evidence = False, f"an export, which nothing loads back: wrote {', '.join(exported)}"
    else:
        loaded, evidence = judge_load(mode, trial, reference.setup.traits == CPU)
    cold, warm = timing_of(trial.cold, tolerance), timing_of(trial.warm, tolerance)
    row = Row(name, "failed", None, loaded, evidence, match, cold, warm, trial.before)
    if not (match and (loaded or exported)):
        return replace(row, reason=evidence, evidence=None)
    status, reason = judge_answers(match, starts, reference)
    return replace(row, status=status, reason=reason)


def judge_answers(match: Match, starts: list[Start], reference: Reference) -> tuple[str, str | None]:
    """The status of a mode whose program was loaded, and the reason if that is not ok."""
    tolerance = reference.tolerance
    if match.verdict == "inconclusive":
        return "inconclusive", f"a comparison proves nothing: {match.why}."
    if match.verdict == "different":
        return "failed", f"outputs differ: {match.why}. Do not use this cache."
    repeats = all(compare(start.outputs, start.again, Tolerance()).verdict == "identical" for start in starts)
    if repeats and compare(starts[0].outputs, starts[-1].outputs, Tolerance()).verdict != "identical":
        return "failed", "the warm start does not reproduce its cold start bit for bit. Use another mode."
    if binding_is_wrong(starts[-1], tolerance) and not binding_is_wrong(reference.fresh, tolerance):
        return "failed", "outputs differ with I/O binding, though a fresh compile's do not. Use numpy arrays."
    if reference.setup.mixes_branches(reference.model):
        return "inconclusive", "these inputs match, but another branch may not: see the note."
    return "ok", None
