"""The one way to make an entry: compile, load the saved program as the application will, compare, publish."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mxr_cache.building.request import Request
from mxr_cache.building.verify import ON_THE_CPU, Verified, Verifier
from mxr_cache.graph.inputs import describe_shapes
from mxr_cache.graph.model import ModelFile, describe_model, size_of
from mxr_cache.provider.advice import advise, crash_beside_cpu, loop_cure
from mxr_cache.provider.modes import MODES
from mxr_cache.provider.sessions import Placement, open_in, placement, provider_path
from mxr_cache.provider.setup import CPU
from mxr_cache.store.entry import Entry, Manifest, Seed
from mxr_cache.store.folder import SPARE_BYTES, Store, require_room
from mxr_cache.store.source import Source
from mxr_cache.system.errors import (
    CompileFailed,
    NotCached,
    Passing,
    Symptom,
    Uncacheable,
    UserError,
    one_line,
    symptoms,
)
from mxr_cache.system.failure import Failure
from mxr_cache.system.files import backdate, digest, list_files, matching
from mxr_cache.system.process import NoChild, call_here, can_start_children, report_progress


@dataclass(frozen=True)
class Job:
    verifier: Verifier
    folder: Path  # the provider's cache
    may_compile: bool


class Built(NamedTuple):
    verified: Verified
    placed: Placement
    compiled: bool  # as opposed to loading a seed


def compile_and_check(job: Job) -> Built:
    """The child's side. It opens sessions on the folder until one writes nothing, and so has loaded what is saved."""
    verifier, setup = job.verifier, job.verifier.setup
    assert setup.traits.cache_mode
    if setup.traits.is_migraphx:
        verifier.first_feed()  # before a long compile, see that there are inputs to check it on
    for attempt in range(3):
        report_progress(None)
        before = backdate(job.folder)
        session = open_in(job.folder, setup.traits.cache_mode, setup, verifier.file, verifier.dims)
        placed = placement(session, setup.traits)
        if placed.all_on_cpu:
            raise Uncacheable("the provider took no node")
        verifier.require_fit(placed)
        verified = Verified()
        if setup.traits != CPU:  # which is itself the reference
            verified = verifier.verify(session, is_final=lambda: list_files(job.folder) == before)  # noqa: B023
        if not matching(list_files(job.folder), MODES[setup.traits.cache_mode].program):
            raise Uncacheable("the provider wrote no program")
        if list_files(job.folder) == before:
            return Built(verified, placed, compiled=attempt > 0)
        if not job.may_compile:
            raise NotCached("What is stored for this model has no program for these inputs that the provider accepts.")
        del session  # before the next one takes as much memory again
    raise Uncacheable("the provider does not load the program that it saved")


def build_entry(
    request: Request, store: Store, source: Source, manifest: Manifest, verifier: Verifier, seeds: Mapping[str, Seed]
) -> tuple[Entry, Built]:
    """Raises UserError if the provider is at fault, OSError if the folder may be, and Uncacheable."""
    with uninterrupted(request, verifier), store.temporary() as work:
        folder = work / "entry"
        folder.mkdir()
        require_room(folder, 2 * source.size)
        provider_path(folder, verifier.setup.traits)
        planted = plant(seeds, folder)
        if request.only_if_cached and not planted:
            raise NotCached("What is stored for this model is damaged. Open it once without only_if_cached.")
        # The child must not write profiles into the application's folder.
        settings = {name: value for name, value in verifier.setup.settings.items() if "profil" not in name}
        verifier = replace(verifier, file=source.copy_into(work), setup=replace(verifier.setup, settings=settings))
        job = Job(verifier, folder, may_compile=not request.only_if_cached)
        built = run_job(request, job)
        if len(planted) > built.placed.partitions:
            drop_unread(folder)
        if built.verified.doubt:
            request.warn(f"Not fully checked: {built.verified.doubt}")
        manifest = replace(manifest, scalars=list(built.verified.scalars))
        return store.publish(folder, manifest, source.files.values()), built


def plant(seeds: Mapping[str, Seed], folder: Path) -> list[Path]:
    """Copy those that are intact. Programs stand by themselves, but the other providers' files only as a set."""
    planted = []
    for name, seed in seeds.items():
        if os.path.isfile(seed.path) and seed.checksum in (digest(seed.path, folder / name), None):
            planted.append(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
    if len(planted) < len(seeds) and len(matching(seeds, "*.mxr")) < len(seeds):
        while planted:
            planted.pop().unlink()
    return planted


def drop_unread(folder: Path) -> None:
    """A program's name does not say which shape it is for, but its access time shows that the provider has read it.

    Some volumes keep no access times. Then none shows as read, and all stay.
    """
    programs = list(folder.glob("*.mxr"))
    unread = [file for file in programs if file.stat().st_atime_ns == file.stat().st_mtime_ns]
    if len(unread) < len(programs):
        for file in unread:
            file.unlink()


def run_job(request: Request, job: Job) -> Built:
    result = call_somewhere(request, job)
    if isinstance(result, Failure) and result.died and result.progress == ON_THE_CPU and not result.passing:
        # The program that was saved by now is loaded, and not compiled again.
        result = call_somewhere(request, replace(job, verifier=replace(job.verifier, cpu_fault=result.text)))
    if isinstance(result, Failure):
        raise error_for(result, request, job)
    return result


def runs_here(request: Request, verifier: Verifier) -> bool:
    """The CPU provider is done sooner than a child has started."""
    return verifier.setup.traits == CPU and not request.timeout


def call_somewhere(request: Request, job: Job) -> Built | Failure:
    def warn(why: NoChild) -> nullcontext[None]:
        untimed = ", and `timeout` is not enforced" if request.timeout else ""
        request.warn(f"{why}, so it compiles in this process: a crash ends it{untimed}")
        return nullcontext()

    call = partial(compile_and_check, job)
    return call_here(call) if runs_here(request, job.verifier) else request.children(warn).call(call, "Compiling")


def can_save_more(folder: Path, model: ModelFile) -> bool:
    """MIGraphX has one error for a model that it refuses and for a file that it cannot write. This tells them apart."""
    with suppress(OSError):
        for name in [*list_files(folder), "trial"]:
            with open(folder / name, "ab") as file:
                file.write(bytes(SPARE_BYTES))
        return bool(size_of(model))  # which raises if the cache was deleted, and the provider made its folder anew
    return False


def error_for(failure: Failure, request: Request, job: Job) -> Exception:
    verifier, inputs, names = job.verifier, job.verifier.inputs, request.argument_names
    text, found = advise(failure.text, argument_names=names), set(symptoms(failure.text))
    running = failure.progress if isinstance(failure.progress, Placement) else None
    if isinstance(failure.error, UserError | Uncacheable) or (failure.error and inputs.feed and failure.progress):
        return failure.error  # the latter is what run() says of bad inputs
    what = f"The model {describe_model(request.model)} cannot be compiled"
    what += f" for the inputs {describe_shapes(inputs.shapes)}" if inputs.shapes else ""
    if failure.died and failure.passing:
        cure = "Allow it longer, or use the CPU provider." if failure.timed_out else "Try again."
        return Passing(f"{what}: {advise(failure.text, cure, names)}")
    if failure.died and running and running.on_cpu:
        return CompileFailed(f"{what}: {one_line(failure.text)}. {crash_beside_cpu(running.on_cpu)}.")
    if found & {Symptom.DISK_FULL, Symptom.NO_PERMISSION} or not can_save_more(job.folder, verifier.file):
        return OSError(f"the program could not be saved: {failure.text}")
    if not (failure.died or verifier.setup.traits.is_migraphx):
        return Uncacheable(text)
    if failure.passing:
        return Passing(f"{what}: {text}")
    # With fixed shapes, MIGraphX can fail on an unfit node before anything shows which nodes it took.
    if cause := loop_cure(running.on_provider) if running else next(iter(verifier.unfit.reasons.values()), None):
        return CompileFailed(f"{what}: {one_line(failure.text)}. {cause}")
    cure = "Update the GPU driver and AMD's package, or use the CPU provider." if failure.died else ""
    return CompileFailed(f"{what}: {advise(failure.text, cure, names)}")


@contextmanager
def uninterrupted(request: Request, verifier: Verifier) -> Iterator[None]:
    """Ctrl-C ends a child at once. A compile in this process finishes first, so let it be stored, and raise then."""
    pressed: list[object] = []
    with ExitStack() as undo:
        is_here = runs_here(request, verifier) or not can_start_children()
        if is_here and signal.getsignal(signal.SIGINT) == signal.default_int_handler:
            with suppress(ValueError):  # only the main thread may, and only that one is interrupted
                earlier = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
                undo.callback(lambda: signal.raise_signal(signal.SIGINT) if pressed else None)
                undo.callback(signal.signal, signal.SIGINT, earlier)
        yield
