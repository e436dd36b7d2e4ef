"""Running a plan: one fresh compile, then the audit and each mode."""

import shutil
from dataclasses import replace
from functools import partial

from mxr_cache.check.audit import audit_file, audit_folder
from mxr_cache.check.keeping import keep
from mxr_cache.check.measure import Start, judge_on_cpu
from mxr_cache.check.modes import mode_of, ruled_out, shapes_depend_on_data
from mxr_cache.check.plan import Findings, Plan, run_start
from mxr_cache.check.verdicts import Reference, Row, Trial, binding_is_wrong, judge, timing_of
from mxr_cache.graph.compare import Match
from mxr_cache.graph.inputs import describe_shapes
from mxr_cache.graph.limits import Unfit, find_unfit
from mxr_cache.graph.model import parse_model
from mxr_cache.provider.advice import UPDATE_PACKAGE, advise
from mxr_cache.provider.setup import CPU
from mxr_cache.system.errors import Symptom, UserError, log, say, symptoms
from mxr_cache.system.failure import Failure
from mxr_cache.system.files import backdate, list_files, matching


def run_plan(plan: Plan, found: Findings) -> None:
    """One fresh compile, then the audit and each mode."""
    traits, audit = plan.job.setup.traits, plan.audit
    reasons = {name: ruled_out(name, plan.job, plan.model, None) for name in plan.modes}
    possible = [name for name in plan.modes if not reasons[name]] + ([audit.mode] if audit else [])
    if not possible:
        found.rows = [Row(name, "skipped", reason) for name, reason in reasons.items()]
        return
    found.step, pinned = "the fresh compile", any(mode_of(name, traits).pinned for name in possible)
    if traits != CPU:
        say("A compile on a real GPU takes from seconds to many minutes.")
    plan.progress.expect(1 + (traits != CPU) + bool(audit) + count_starts(plan, plan.modes, None))
    reference = compile_fresh(plan, found, pinned)
    if traits != CPU:
        found.step = "the comparison with the CPU"
        found.vs_cpu = compare_with_cpu(plan, reference)
    found.step = "the audit"
    if audit and audit.mode == "cache_dir":
        found.rows.append(audit_folder(audit.path, plan, reference, pinned))
    elif audit:
        found.rows.append(audit_file(audit, plan, reference))
    for place, name in enumerate(plan.modes):
        plan.progress.expect(count_starts(plan, plan.modes[place:], reference.fresh))
        found.step, reason = f"the mode {name}", ruled_out(name, plan.job, plan.model, reference.fresh)
        try:
            found.rows.append(Row(name, "skipped", reason) if reason else run_mode(name, plan, reference))
        except OSError as error:
            found.rows.append(Row(name, "failed", advise(error)))


def count_starts(plan: Plan, modes: list[str], fresh: Start | None) -> int:
    possible = (name for name in modes if not ruled_out(name, plan.job, plan.model, fresh))
    return sum(1 if mode_of(name, plan.job.setup.traits).export else 2 for name in possible)


def compile_fresh(plan: Plan, found: Findings, pinned: bool) -> Reference:
    job, audit = replace(plan.job, folder=plan.work / "fresh"), plan.audit
    if audit:
        job = replace(job, probed=plan.model.inputs)
    if audit and audit.mode == "cache_dir":  # into an empty folder, to learn the files' names
        job = replace(job, mode="cache_dir")
    unfit = Unfit({})
    if job.setup.traits.is_migraphx and plan.model.may_be_unfit:
        unfit = find_unfit(parse_model(job.model), found.shapes)
    fresh = run_start(plan, "fresh compile", job, pinned)
    found.placed = placed = fresh.progress if isinstance(fresh, Failure) else fresh.placed
    if placed and (refusal := unfit.refusal(set(placed.provider_nodes), set(placed.cpu_nodes))):
        raise UserError(refusal)  # every mode would agree with the fresh compile, and all would be wrong
    if isinstance(fresh, Failure):
        found.step += ", in run()" if found.placed else ", creating the session"
        message = f"The fresh compile failed, so nothing can be checked: {advise(fresh.text)}"
        if plan.job.dims and not fresh.died and (found.placed or Symptom.SHAPES_CLASH in symptoms(fresh.text)):
            sizes = " ".join(f"--dim {name}={size}" for name, size in plan.job.dims.items())
            shapes = describe_shapes(found.shapes)
            message += f" The inputs were {shapes}, as with {sizes}: set sizes that suit the model."
        raise UserError(message)
    found.fresh = timing_of(fresh, plan.tolerance)
    if binding_is_wrong(fresh, plan.tolerance):
        cure = f" Package 1.8.60 has this fault. {UPDATE_PACKAGE}." if job.setup.traits.name == "amdgpu" else ""
        log.warning("I/O binding gives wrong outputs, cached or not: use numpy arrays.%s", cure)
    return Reference(fresh, plan.model, job.setup, plan.tolerance)


def compare_with_cpu(plan: Plan, reference: Reference) -> Match | None:
    """A fresh compile can itself be wrong, and then every mode agrees with it."""
    plan.progress.announce("comparing with the CPU")
    judgement = plan.children.call(partial(judge_on_cpu, plan.job, plan.model, reference.fresh.outputs), "comparing")
    plan.watch.require_unchanged()
    if isinstance(judgement, Failure):
        log.warning("The CPU cannot run this model, so nothing checks the fresh compile itself: %s", judgement.text)
        return None
    if judgement.match.verdict == "different":
        log.warning(
            "The fresh compile disagrees with the CPU. %s Do not trust this GPU's answers.", judgement.describe()
        )
    return judgement.match


def run_mode(name: str, plan: Plan, reference: Reference) -> Row:
    traits, folder = plan.job.setup.traits, plan.work / name
    mode, job = mode_of(name, traits), replace(plan.job, mode=name, folder=folder)
    cold = run_start(plan, f"{name}: cold start, compiling", job if mode.export else replace(job, runs=0), mode.pinned)
    if mode.context and traits.is_migraphx and shapes_depend_on_data(cold):
        return Row(name, "skipped", "a partition has an input whose shape depends on the data. Use cache_dir.")
    if mode.embedded:  # a copy is left beside the model; without it, a load proves the embedding
        for leftover in folder.glob("*.mxr"):
            leftover.unlink()
    before, warm = backdate(folder), None
    if isinstance(cold, Start) and matching(before, mode.program) and not mode.export:
        warm = run_start(plan, f"{name}: warm start", job, mode.pinned)
    row = judge(name, mode, Trial(cold, warm, before, list_files(folder)), reference)
    try:
        if plan.out_dir and before:
            row = replace(row, kept=keep(folder, plan.out_dir, [plan.job.model, plan.audit and plan.audit.path]))
    except OSError as error:
        log.warning("The files of %s could not be kept: %s", name, error)
    shutil.rmtree(folder, ignore_errors=True)
    return row
