"""The checker's way from flags to provider, model and inputs, then to a plan, findings and a report."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from mxr_cache.building.choosing import list_in_child, try_in_child
from mxr_cache.check.audit import locate_cache, read_cache, require_loadable
from mxr_cache.check.measure import Job
from mxr_cache.check.modes import choose_modes
from mxr_cache.check.plan import Audit, Findings, Plan
from mxr_cache.check.report import as_json, as_text, header_lines
from mxr_cache.check.resnet import obtain_model
from mxr_cache.check.run import run_plan
from mxr_cache.graph.compare import Tolerance
from mxr_cache.graph.inputs import make_inputs
from mxr_cache.graph.model import Model, check_model_file, read_source_model
from mxr_cache.provider.advice import advise, get_migraphx, store_python
from mxr_cache.provider.discovery import ready_package
from mxr_cache.provider.environment import CACHE_VARIABLE, child_environment, variables
from mxr_cache.provider.search import Search
from mxr_cache.provider.setup import CPU, DeviceRequest, Setup, make_setup
from mxr_cache.provider.trial import TRIAL_SECONDS
from mxr_cache.system.errors import UserError, log, say
from mxr_cache.system.files import Watch, short_path
from mxr_cache.system.process import Children, NoChild
from mxr_cache.system.temporary import TemporaryFolder, sweep

RETRY_INSTALL = (
    "Try again: it can fail twice and then work. It needs Windows 11 24H2, and the driver that Microsoft lists."
)


class Notes(logging.Handler):
    """Shows each warning once, and keeps it for the report."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.lines:
            self.lines.append(record.getMessage())
            say(record.getMessage())


def install_package(children: Children) -> None:
    if sys.platform != "win32":
        raise UserError(f"--install-ep works on Windows only. {get_migraphx()}.")
    say("Asking Windows ML to install AMD's package...")
    if failure := children.call(partial(ready_package, download=True), "installing"):
        cure = store_python() or RETRY_INSTALL
        raise UserError(f"Windows ML could not install AMD's package: {failure.text}. {cure}")


def choose_setup(flags: argparse.Namespace, children: Children, found: Findings) -> tuple[Setup, Audit | None]:
    wanted, options = DeviceRequest(flags.provider, flags.ep_library, flags.device), dict(flags.option)
    cache, mode, maker = None, None, ""
    if flags.check_cache:
        found.step = "reading the cache"
        cache = locate_cache(flags.check_cache, flags.model)
        mode, maker = read_cache(cache, flags.model)
    if mode == "optimized_model" and (wanted.provider, wanted.library) == ("auto", None):
        wanted = wanted._replace(provider="cpu")
    wanted = wanted.with_default_library()
    found.step = "finding the provider"
    if flags.install_ep:
        install_package(children)
    brief = replace(children, timeout=flags.timeout or TRIAL_SECONDS)
    provider = Search(wanted).choose(partial(list_in_child, brief), partial(try_in_child, brief, options))
    found.setup = setup = make_setup(provider, options, flags.optimization)
    if not cache:
        return setup, None
    audit = Audit(cache, mode or ("epcontext" if "epcontext" in setup.traits.recipes else "optimized_model"))
    require_loadable(audit, maker, setup)
    return setup, audit


def note_traps(setup: Setup, model: Model) -> None:
    traits = setup.traits
    if traits == CPU and any(not key.startswith("session.") for key in setup.options):
        log.warning("The CPU provider ignores provider options.")
    for name in variables(CACHE_VARIABLE):
        other = traits.cache_variable not in (None, name) and name.endswith(("_DIR", "_PATH"))
        cure = f" This provider's cache variable is {traits.cache_variable}." if other else ""
        log.warning("%s is set. No start sees it, and your cache is not touched.%s", name, cure)
    if traits.cache_variable and os.environ.get("ORT_MIGRAPHX_CACHE_PATH"):
        log.warning("ORT_MIGRAPHX_CACHE_PATH is for int8 tables. Programs go to %s.", traits.cache_variable)
    is_open = any(spec.dims is None or not all(isinstance(d, int) for d in spec.dims) for spec in model.inputs)
    if traits.confuses_shapes and is_open:
        log.warning("With open dimensions, this provider's cache can return another shape's outputs. Pin them all.")
    if why := setup.mixes_branches(model):
        log.warning("A cache can give wrong answers: %s", why)


def make_plan(flags: argparse.Namespace, children: Children, scratch: Path, work: Path, found: Findings) -> Plan:
    """Check all that the user gave us, before any compile."""
    setup, audit = choose_setup(flags, children, found)
    found.step = "reading the model"
    path = found.model = (
        flags.model if audit else obtain_model(flags.model, children, scratch, flags.out_dir, flags.download)
    )
    found.generated = path != flags.model
    check_model_file(path)
    (watch := Watch()).add(path)
    model = read_source_model(path, setup.data_folder)
    for name in model.data:
        watch.add((setup.data_folder or path.parent) / name)
    note_traps(setup, model)
    found.step = "making the inputs"
    feed, dims = make_inputs(model, dict(flags.dim), flags.inputs)
    found.shapes = {name: list(array.shape) for name, array in feed.items()}
    job = Job(setup, path, dims, feed, flags.benchmark)
    tolerance = Tolerance(flags.rtol, flags.atol, model.half or setup.uses_half)
    modes = choose_modes(flags.mode, setup.traits, bool(audit))
    return Plan(job, model, modes, audit, tolerance, children, work, flags.out_dir, watch)


@contextmanager
def as_if_new(environment: dict[str, str], why: NoChild) -> Iterator[None]:
    """This process, with a child's environment. That and the working directory are then put back."""
    from unittest.mock import patch

    log.warning("%s, so every start shares this process: a crash ends it, and nothing times out.", why)
    with patch.dict(os.environ, environment, clear=True), chdir("."):
        yield


def check(flags: argparse.Namespace, found: Findings) -> None:
    """Fill in the findings, or raise if nothing could be checked."""
    sweep()
    with ExitStack() as stack:
        work = scratch = stack.enter_context(TemporaryFolder())
        if flags.out_dir:
            if flags.check_cache and flags.out_dir.resolve().is_relative_to(flags.check_cache.resolve()):
                raise UserError("--out-dir lies in the cache that is being checked. Choose another folder.")
            try:
                flags.out_dir.mkdir(parents=True, exist_ok=True)
                work = stack.enter_context(TemporaryFolder(flags.out_dir, 0o777))
            except OSError as error:
                raise UserError(f"--out-dir cannot be written: {error}. Choose another folder.") from error
        # AMD's plugin loads every embedded program through one fixed name in the temporary folder.
        environment = child_environment() | dict.fromkeys(("TMPDIR", "TMP", "TEMP"), short_path(scratch))
        children = Children(environment, flags.timeout, show_time=True, without_child=partial(as_if_new, environment))
        plan = make_plan(flags, children, scratch, work, found)
        found.early_notes = len(found.notes)
        run_plan(plan, found)


def exit_code(flags: argparse.Namespace, found: Findings) -> int:
    """Run the check. Whatever stops it becomes the findings' error."""
    try:
        check(flags, found)
    except KeyboardInterrupt:
        found.error, found.rows = "Interrupted.", []
        return 130
    except UserError as error:
        found.error = str(error)
    except ImportError as error:
        found.error = f"{error}. Install what requirements.txt lists."
    except Exception as error:
        found.error = advise(f"{type(error).__name__}: {error}")
    statuses = {row.status for row in found.rows} - {"skipped"}
    if found.error:
        found.rows = []
    elif statuses:
        in_doubt = found.vs_cpu and found.vs_cpu.verdict in ("different", "inconclusive")
        return 0 if statuses == {"ok"} and not in_doubt else 1
    else:
        found.step = "choosing the modes"
        found.error = f"No mode could run. {found.rows[0].mode}: {found.rows[0].reason}"
    return 2


def run_checker(flags: argparse.Namespace) -> int:
    with ExitStack() as undo:
        notes = Notes()
        log.addHandler(notes)
        undo.callback(log.removeHandler, notes)
        found = Findings(notes.lines)
        code = exit_code(flags, found)
    try:
        if flags.json or found.rows:
            print(as_json(found) if flags.json else as_text(found), flush=True)
    except OSError as error:
        code, found.step, found.error = 2, "printing the report", advise(error)
    if found.error:
        for line in [*header_lines(found), f"error: {found.error}"]:
            say(line)
    return code
