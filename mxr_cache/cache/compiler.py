"""Compiling in a child process that can be thrown away, so that the application's own process only loads."""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mxr_cache.advice import advise, crash_beside_cpu
from mxr_cache.cache.padding import pads
from mxr_cache.cache.request import Request
from mxr_cache.cache.samples import Inputs, generated_feed
from mxr_cache.cache.sweep import require_room
from mxr_cache.cache.vetting import Vetted, vet
from mxr_cache.children import (
    Failure,
    NoChild,
    can_start_children,
    keep_until_exit,
    load_message,
    outcome_of,
    save_message,
    unseen_children,
)
from mxr_cache.environment import child_environment
from mxr_cache.errors import KEYWORDS, Symptom, Uncacheable, UserError, one_line, symptoms
from mxr_cache.files import list_files, matching
from mxr_cache.inputs import describe_shapes
from mxr_cache.model import Model, read_model
from mxr_cache.providers import CPU, Setup
from mxr_cache.recipes import MODES
from mxr_cache.sessions import Placement, has_open_inputs, open_in, placement


@dataclass(frozen=True)
class CompileJob:
    setup: Setup
    model: Path
    dims: dict[str, int]
    entry: Path  # the provider's cache, in which it loads what it finds
    inputs: Inputs | None = None  # a run's. Without them, only a program of fixed shapes is compiled and checked
    mode: str | None = None  # if not the provider's usual one
    described: Model | None = None  # if it has been parsed before
    check: bool = True
    progress: Path | None = None


class Progress(NamedTuple):
    """How far the child got."""

    stage: str = "create"  # then "run" on the provider, and "cpu", in turns
    placed: Placement | None = None


class Compiled(NamedTuple):
    placed: Placement
    open: bool  # the provider adds programs in run()
    data_shaped: bool  # and the inputs' values can decide which
    described: Model | None = None
    vetted: Vetted | None = None


def compile_and_check(job: CompileJob) -> Compiled:
    """The child's side."""
    setup, traits = job.setup, job.setup.traits
    mode = job.mode or traits.safe
    assert mode
    session = open_in(job.entry, mode, setup, job.model, job.dims)
    if job.progress:  # then this is a child, where a crash in the destructor should come after the results
        keep_until_exit(session)
    placed = placement(session, traits)
    if traits == CPU or placed.all_on_cpu:
        return Compiled(placed, open=False, data_shaped=False)

    def stage(name: str) -> None:
        if job.progress:
            save_message(job.progress, Progress(name, placed))

    model = replace(job.described, path=job.model) if job.described else read_model(job.model)
    programs = matching(list_files(job.entry), MODES[mode].program)
    data_shaped = model.data_shaped and bool(placed.on_cpu)
    varies = len(programs) < placed.partitions or has_open_inputs(session) or data_shaped or pads(setup)
    compiled = Compiled(placed, bool(traits.cache_option and varies and mode == traits.safe), data_shaped, model)
    if job.check and (job.inputs or not compiled.open):
        return compiled._replace(vetted=vet(session, model, setup, job.dims, job.inputs, stage))
    if job.inputs:
        stage("run")
        session.run(None, generated_feed(model, job.inputs) | job.inputs.feed)
    return compiled


def run_job(request: Request, job: CompileJob) -> tuple[Compiled | Failure, Progress]:
    if job.setup.traits != CPU or request.timeout:  # the CPU provider is done sooner than a child has started
        try:
            with unseen_children(child_environment(job.setup.variables), request.timeout, KEYWORDS) as children:
                progress = children.scratch / "progress"
                result = children.call_in_child(partial(compile_and_check, replace(job, progress=progress)), "compile")
                return result, load_message(progress) if progress.exists() else Progress()
        except NoChild as why:
            untimed = ", and `timeout` is not enforced" if request.timeout else ""
            request.log(logging.WARNING, f"{why}, so it compiles in this process: a crash ends it{untimed}")
    return outcome_of(partial(compile_and_check, job)), Progress("run" if job.inputs else "create")


def compile_safely(request: Request, job: CompileJob, size: int) -> Compiled:
    """Raises UserError if the provider is at fault, and OSError or Uncacheable if the cache may be."""
    # The child must not write profiles into the application's folder.
    settings = {name: value for name, value in job.setup.settings.items() if "profil" not in name}
    job, before = replace(job, setup=replace(job.setup, settings=settings)), list_files(job.entry)
    result, progress = run_job(request, job)
    if isinstance(result, Failure) and result.died and progress.stage == "cpu":
        why = f"the CPU cannot run the model: {result.text}"
        result, progress = run_job(request, replace(job, check=False))  # which finds the program, and loads it
        result = result._replace(vetted=Vetted(why)) if isinstance(result, Compiled) else result
    if isinstance(result, Failure):
        raise error_for(result, progress, request, job, size, wrote=list_files(job.entry) != before)
    if result.vetted and result.vetted.doubt:
        request.log(logging.WARNING, f"Not fully checked: {result.vetted.doubt}")
    return result


def error_for(
    failure: Failure, progress: Progress, request: Request, job: CompileJob, size: int, wrote: bool
) -> Exception:
    """MIGraphX has one error for a model that it refuses and for a file that it cannot write. Tell them apart."""
    text, found = advise(failure.text, words=KEYWORDS), set(symptoms(failure.text))
    if isinstance(failure.error, UserError | Uncacheable) or (failure.error and job.inputs and progress.stage == "run"):
        return failure.error  # the latter is what run() says of bad inputs
    inputs = f" for the inputs {describe_shapes(job.inputs.shapes)}" if job.inputs and job.inputs.shapes else ""
    what = f"{request.model} cannot be compiled{inputs}"
    if failure.died:
        if progress.stage == "run" and progress.placed and progress.placed.on_cpu and not failure.exhausted:
            return UserError(f"{what}: {one_line(failure.text)}. {crash_beside_cpu(progress.placed.on_cpu)}.")
        cure = "Allow it longer" if failure.timed_out else "Update the GPU driver and AMD's package"
        return UserError(f"{what}: {advise(failure.text, f'{cure}, or use the CPU provider.', KEYWORDS)}")
    if not job.setup.traits.cache_option:
        return Uncacheable(text)
    if not job.entry.is_dir():
        return OSError(f"{job.entry} was deleted during the compile")
    if found & {Symptom.DISK_FULL, Symptom.NO_PERMISSION} or (wrote and Symptom.MIGRAPHX_FAILED in found):
        return OSError(failure.text)
    try:
        require_room(job.entry, size)
    except OSError as error:
        return error
    return UserError(f"{what}, and would fail even with no cache: {text}")


@contextmanager
def uninterrupted(setup: Setup) -> Iterator[None]:
    """Ctrl-C ends a child at once. A compile in this process finishes first, so let it be stored, and raise then."""
    inline = setup.traits == CPU or not can_start_children()
    if not inline or signal.getsignal(signal.SIGINT) != signal.default_int_handler:
        yield
        return
    pressed: list[object] = []
    with ExitStack() as undo:
        with suppress(ValueError):  # only the main thread may, and only that one is interrupted
            earlier = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
            undo.callback(lambda: signal.raise_signal(signal.SIGINT) if pressed else None)
            undo.callback(signal.signal, signal.SIGINT, earlier)
        yield
