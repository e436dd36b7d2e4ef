"""--check-cache: finding out what kind of cache it is, and running it beside a fresh compile."""

import os
from dataclasses import replace
from pathlib import Path

from mxr_cache.check.measure import Job, Start
from mxr_cache.check.plan import Audit, Plan, run_start
from mxr_cache.check.staleness import NO_ENTRY, judge_existing
from mxr_cache.check.verdicts import ON_THE_CPU, Reference, Row, Trial
from mxr_cache.graph.model import read_model
from mxr_cache.provider.advice import advise
from mxr_cache.provider.modes import MODES
from mxr_cache.provider.setup import MIGRAPHX_EP, Setup
from mxr_cache.store.manage import is_entry
from mxr_cache.system.errors import UserError, log
from mxr_cache.system.failure import Failure
from mxr_cache.system.files import backdate, copy_files, list_files
from mxr_cache.system.temporary import TemporaryFolder


def locate_cache(path: Path, model: Path) -> Path:
    """The folder of .mxr files or the compiled model that `path` is, or that lies alone below it."""
    if not path.is_dir():
        return path
    os.scandir(path).close()  # an unreadable folder must not pass for an empty one
    if any(path.glob("*.mxr")) and not is_entry(path):
        return path
    below = [file for depth in ("", "*/", "*/*/") for file in path.glob(f"{depth}*")]
    models = {file for file in below if file.name == "optimized.onnx" or file.name.endswith("ctx.onnx")}
    folders = {file.parent for file in below if file.suffix == ".mxr"} - {file.parent for file in models}
    ours = {file.parent for file in below if is_entry(file.parent)}
    found = sorted(place for place in models | folders if ours.isdisjoint((place, place.parent)))
    if len(found) > 1:
        raise UserError(f"{path} holds several caches. Pass --check-cache one of: {', '.join(map(str, found))}.")
    if found:
        log.warning("The cache in %s is %s.", path, found[0])
        return found[0]
    if ours:
        raise UserError(
            f"{path} belongs to cached_session(), which checks its entries at each start. To test that, pass --mode "
            "safe in place of --check-cache."
        )
    others = [file.name for file in path.glob("*.onnx") if file.name != model.name]
    if others:
        raise UserError(
            f"{path} holds no .mxr. If one of {', '.join(others)} is the cache, pass --check-cache that file."
        )
    return path


def read_cache(path: Path, model: Path) -> tuple[str | None, str]:
    """The mode that makes a cache like this one, or None for a file too damaged to tell; and who compiled it."""
    import filecmp

    if path.is_dir():
        return "cache_dir", ""
    if not path.exists():
        raise UserError(f"The cache {path} does not exist. Check --check-cache.")
    if not path.is_file() or path.suffix.lower() in (".mxr", ".bin", ".data"):
        raise UserError(f"--check-cache needs a folder of .mxr files or a compiled ONNX file, and {path} is neither.")
    path.open("rb").close()  # what we may not read is not damaged
    if model.is_file() and filecmp.cmp(path, model, shallow=False):
        raise UserError(f"{path} is the model itself. Give --check-cache the compiled file, and --model the original.")
    try:
        compiled = read_model(path)
    except UserError as error:
        if isinstance(error.__cause__, PermissionError):
            raise
        return "optimized_model" if path.suffix.lower() == ".ort" else None, ""
    for program in filter(os.path.isfile, (path.parent / name for name in compiled.programs)):
        program.open("rb").close()
    return "epcontext" if "EPContext" in compiled.operators else "optimized_model", compiled.compiled_by


def require_loadable(audit: Audit, maker: str, setup: Setup) -> None:
    """A healthy cache on the wrong provider must not pass for a damaged one."""
    cache, by_amd = audit.path, maker == MIGRAPHX_EP.ep_name
    if maker and setup.traits.name != ("amdgpu" if by_amd else "plugin"):
        raise UserError(f"{cache} was compiled by {maker}. Pass that plugin's library with --ep-library.")
    if audit.mode not in setup.traits.recipes:
        why = setup.provider.fallback_reason or "choose the one that made it with --provider or --ep-library"
        raise UserError(
            f"The provider '{setup.traits.name}' cannot load {cache}, a cache of the kind {audit.mode}: {why}."
        )
    if bypass := setup.cache_bypass():
        raise UserError(f"The option {bypass} turns the cache off. Leave it out with --check-cache.")


def audit_file(audit: Audit, plan: Plan, reference: Reference) -> Row:
    """Open a context model or an optimized model where it is. Opening one never writes to it."""
    mode, before = MODES[audit.mode]._replace(program="*"), audit.path.stat()
    setup = plan.job.setup if mode.context else replace(plan.job.setup, optimization="disable")
    job = replace(plan.job, setup=setup, model=audit.path, folder=plan.work / "existing", probed=plan.model.inputs)
    warm = run_start(plan, "existing: loading", job, mode.pinned)
    files = [{audit.path.name: (stat.st_size, stat.st_mtime_ns)} for stat in (before, audit.path.stat())]
    return judge_existing(mode, Trial(None, warm, *files), reference)


def audit_folder(folder: Path, plan: Plan, reference: Reference, fresh_pinned: bool) -> Row:
    """Only a compile tells which files are this model's, and each way of opening it gives other names."""
    if reference.fresh.placed.all_on_cpu:
        return Row("existing", "inconclusive", ON_THE_CPU, loaded=False)
    unclaimed = {path.name for path in folder.glob("*.mxr")}
    rows: list[Row] = []
    pinnings = [fresh_pinned, not fresh_pinned] if plan.job.dims else [fresh_pinned]
    ways = [(from_bytes, pinned) for from_bytes in (False, True) for pinned in pinnings]
    for from_bytes, pinned in ways:
        if not unclaimed or (from_bytes and (rows or plan.model.data)):  # each way costs a compile
            break
        job = replace(plan.job, mode="cache_dir", from_bytes=from_bytes)
        compiled: Start | Failure = reference.fresh
        if (from_bytes, pinned) != ways[0]:
            what = f"existing: compiling with {'pinned' if pinned else 'open'} dimensions"
            what += ", from bytes" if from_bytes else ""
            with TemporaryFolder(plan.work) as names:
                compiled = run_start(plan, what, replace(job, folder=names, runs=0), pinned)
        if isinstance(compiled, Failure):
            rows.append(Row("existing", "inconclusive", f"could not be checked: {advise(compiled.text)}"))
        elif unclaimed & compiled.files.keys():
            programs = [folder / name for name in unclaimed & compiled.files.keys()]
            rows.append(audit_copies(programs, plan, reference, job, pinned))
            unclaimed -= compiled.files.keys()
    if unclaimed:
        log.warning(
            "%d other file(s) were not checked: they are for another --dim, model or way of opening it.", len(unclaimed)
        )
    for context in folder.glob("*ctx.onnx"):
        log.warning("%s was not checked, and may be stale: pass it to --check-cache.", context)
    cure = "Give the file name, --dim and --optimization that your application uses, or run it once to fill the cache"
    missing = Row("existing", "inconclusive", f"{NO_ENTRY}. {cure}.", loaded=False)
    return max(rows, key=lambda row: ("ok", "inconclusive", "failed").index(row.status), default=missing)


def audit_copies(programs: list[Path], plan: Plan, reference: Reference, job: Job, pinned: bool) -> Row:
    """Copies, since the provider rewrites a file that it cannot load."""
    with TemporaryFolder(plan.work) as copies:
        copy_files([program.name for program in programs], programs[0].parent, copies)
        before = backdate(copies)
        warm = run_start(plan, "existing: loading", replace(job, folder=copies, probed=plan.model.inputs), pinned)
        after = warm.files if isinstance(warm, Start) else list_files(copies)
        return judge_existing(MODES["cache_dir"], Trial(None, warm, before, after), reference)
