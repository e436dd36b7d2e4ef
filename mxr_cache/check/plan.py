"""What a run is to do, what it has found, and one start of it."""

import shutil
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mxr_cache.check.measure import Job, Start, measure
from mxr_cache.check.verdicts import Row, Timing
from mxr_cache.graph.compare import Match, Tolerance
from mxr_cache.graph.model import Model
from mxr_cache.provider.advice import crash_beside_cpu
from mxr_cache.provider.sessions import Placement
from mxr_cache.provider.setup import Setup
from mxr_cache.system.errors import log, say
from mxr_cache.system.failure import Failure
from mxr_cache.system.files import Watch
from mxr_cache.system.process import Children


class Audit(NamedTuple):
    path: Path  # --check-cache
    mode: str  # the mode that makes that kind of cache


@dataclass
class Progress:
    """Numbers the steps. Their total changes where a start rules others out, or an audit needs more."""

    done: int = 0
    total: int = 0

    def expect(self, more: int) -> None:
        self.total = self.done + more

    def announce(self, what: str) -> None:
        self.done += 1
        say(f"[{self.done}/{max(self.done, self.total)}] {what}...")


@dataclass(frozen=True)
class Plan:
    job: Job
    model: Model
    modes: list[str]
    audit: Audit | None
    tolerance: Tolerance
    children: Children
    work: Path  # where the starts write
    out_dir: Path | None
    watch: Watch  # the model's files
    progress: Progress = field(default_factory=Progress)


@dataclass
class Findings:
    """All that is known so far, so that a run which fails can still report it."""

    notes: list[str]
    early_notes: int = 0  # how many came before the first step; the text report does not repeat those
    step: str = "reading the flags"
    setup: Setup | None = None
    model: Path | None = None
    generated: bool = False
    shapes: dict[str, list[int]] = field(default_factory=dict)
    placed: Placement | None = None
    fresh: Timing | None = None
    vs_cpu: Match | None = None
    rows: list[Row] = field(default_factory=list)
    error: str | None = None


def run_start(plan: Plan, what: str, job: Job, pinned: bool) -> Start | Failure:
    plan.progress.announce(what)
    job.folder.mkdir(exist_ok=True)
    result = plan.children.call(partial(measure, job if pinned else replace(job, dims={})), what)
    plan.watch.require_unchanged()  # or each start may have seen another model, and no verdict holds
    if isinstance(result, Start):
        if result.latency and result.latency.unbound:
            log.warning("I/O binding was not timed: %s", result.latency.unbound)
        return result
    placed: Placement | None = result.progress
    text = f"{'in run()' if placed else 'while creating the session'}, {result.text}"
    crashed_on_amd = result.died and not result.passing and job.setup.traits.name == "amdgpu"
    if crashed_on_amd and placed and placed.on_cpu:
        text += f". {crash_beside_cpu(placed.on_cpu)}"
    if shutil.disk_usage(job.folder).free < 2**20:  # MIGraphX does not say so
        return replace(result, text=f"{text} (No space left)", passing=True)
    return replace(result, text=text)
