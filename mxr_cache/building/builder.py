"""The builder: a process that does the jobs from its pipe, whether the application lives or not, and then ends."""

import logging
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from mxr_cache.building.catalog import Catalog
from mxr_cache.building.choosing import GpuChoice
from mxr_cache.building.jobs import Job, Outcome, encode, messages
from mxr_cache.building.obtain import Supplier, building_alone
from mxr_cache.building.planning import Planner
from mxr_cache.building.request import Request
from mxr_cache.provider.setup import CPU
from mxr_cache.store import usage
from mxr_cache.store.entry import Entry
from mxr_cache.store.folder import BUILDERS_TURN, Store
from mxr_cache.store.key import Key
from mxr_cache.store.notes import failure_key, recent_failure, store_note
from mxr_cache.system.errors import CompileFailed, Uncacheable, UserError, log, one_line
from mxr_cache.system.process import MESSAGES_BEGIN

LONGEST_COMPILE = 2 * 3600  # seconds, where no `timeout` is given


class Forwarder(logging.Handler):
    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        self.send((record.levelno, record.getMessage()))


def serve() -> None:
    """Jobs arrive on stdin. Log lines, and an Outcome for each job, go to stdout."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    answers, builder = open(os.dup(1), "wb"), Builder()  # noqa: SIM115 (closing it raises once the application is gone)
    os.dup2(2, 1)

    def send(content: bytes) -> None:
        with suppress(OSError):
            answers.write(content)
            answers.flush()

    send(MESSAGES_BEGIN)
    log.addHandler(Forwarder(lambda line: send(encode(line))))
    log.setLevel(logging.DEBUG)
    threading.Thread(target=builder.receive, daemon=True).start()
    while job := builder.jobs.get():
        send(encode(builder.do_and_record(job)))
        job.source.store.sweep()  # a spare folder outlives its application, if that ends during the compile


class Builder:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.has_listener = True
        self.choices: dict[str, GpuChoice] = {}

    def receive(self) -> None:
        """The pipe closes when the application has had all its outcomes, or has ended."""
        try:
            with open(os.dup(0), "rb") as pipe:
                for job in messages(pipe):
                    self.jobs.put(job)
        finally:
            self.has_listener = False
            self.jobs.put(None)

    def do_and_record(self, job: Job) -> Outcome:
        """For `stats`: a lock shows the job while it lasts, and a file says how it ended."""
        source = job.source
        record = usage.record_file(source.store.folder, source.version, source.checksum)
        model_files = list(source.files.values())
        with ExitStack() as held:
            with suppress(OSError):
                lock = source.store.lock(f"{source.version}-{os.urandom(5).hex()}")
                lock.acquire(0)
                held.callback(lock.release)
            if usage.read_job_state(record) in ("", usage.STORED):  # an error stays until the outcome is known
                usage.write_job_state(record, usage.BEGUN, model_files)
            outcome = self.do(job)
            if outcome.error:
                usage.write_job_state(record, one_line(outcome.error), model_files)
            else:
                usage.write_job_state(record, usage.STORED if outcome.is_stored else "", model_files)
        return outcome

    def do(self, job: Job) -> Outcome:
        request = replace(job.request, timeout=job.request.timeout or LONGEST_COMPILE)
        choice = self.choices.setdefault(
            repr([request.wanted, request.options]), GpuChoice(job.search, request.options)
        )
        planner, outcome = Planner(request, job.source), Outcome(is_for_any_shapes=True)
        outcome.proofs = planner.proofs = job.proofs
        try:
            provider = job.provider or choice.provider()
            if provider.traits == CPU and job.search.plugins:
                raise UserError(provider.fallback_reason)
            outcome.is_for_any_shapes = False
            if self.has_listener or not job.spare_folder:
                outcome.is_stored = self.build(job, request, Catalog(request, job.source, provider), planner)
        except Uncacheable as why:
            outcome.error = UserError(f"It could only compile in this process: {why}. Use wait=True to allow that.")
            outcome.is_for_any_shapes = True
        except Exception as error:  # the provider's errors have no common base
            outcome.error = error if isinstance(error, UserError) else UserError(one_line(error))
        outcome.provider = choice.outcome
        return outcome

    def build(self, job: Job, request: Request, catalog: Catalog, planner: Planner) -> bool:
        """Returns whether the program is stored."""
        source, inputs = job.source, job.inputs
        catalog.stores += [Store(job.spare_folder)] if job.spare_folder else []
        source.store.rejected.clear()  # what the application could not load is no reason for a compile
        catalog.refresh()
        request = replace(request, must_store=not job.spare_folder)
        if not str(request.cache_dir).isascii():  # on Windows, the provider may reach it only by a relative path
            with suppress(OSError):
                os.chdir(request.cache_dir)
        if job.has_open_shapes:
            source.keep_copy(request.max_bytes)
        if job.dimensions:
            planner.prove(inputs.feed, job.dimensions)
            if planner.still_open(job.dimensions) != job.dimensions and not catalog.has_old_program(inputs.shapes):
                return False  # with no padding, the application decides anew whether these shapes deserve a compile
            inputs = planner.inputs_to_compile(catalog, inputs.feed, job.dimensions)
        key, supplier = catalog.key(inputs.shapes), Supplier(request, catalog, verified, self.taking_turns)
        if supplier.stored(inputs.shapes, announce=False):
            return True
        if failure := recent_failure(source.store, key):
            raise UserError(f"{failure} That was at an earlier start. `warm` and wait=True try again.")
        try:
            supplier.obtain(inputs)
        except CompileFailed as error:
            store_note(source, replace(catalog.manifest(failure_key(key)), failure=str(error)))
            raise
        return True

    @contextmanager
    def taking_turns(self, request: Request, store: Store, key: Key) -> Iterator[None]:
        """MIGraphX picks kernels by timing them, so a compile beside another could store a slow program."""
        with building_alone(request, store, key, is_wanted=lambda: self.has_listener):
            turn = store.lock(BUILDERS_TURN)
            turn.acquire(-1)  # without end: each holder has a time-out
            try:
                if failure := recent_failure(store, key):  # of the builder that this one has waited for
                    raise UserError(failure)
                yield
            finally:
                turn.release()


def verified(store: Store, entry: Entry) -> Entry:
    entry.verify(entry.manifest.files)
    return entry
