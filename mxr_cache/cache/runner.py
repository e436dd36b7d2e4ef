"""Getting each run of a session with open dimensions to a session that has its program."""

import logging
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.advice import advise
from mxr_cache.cache.padding import Shapes, padding_of
from mxr_cache.cache.pool import Pool, Seat
from mxr_cache.cache.samples import Feed, Inputs, declared_inputs
from mxr_cache.cache.shapes import Lease, shape_name
from mxr_cache.cache.shelves import Loader, NoShelf, Shelf
from mxr_cache.children import NoChild
from mxr_cache.environment import process_lock
from mxr_cache.errors import (
    KEYWORDS,
    ModelChanged,
    NotCached,
    Symptom,
    Uncacheable,
    UserError,
    WrongAnswers,
    public_errors,
    symptoms,
)
from mxr_cache.files import T
from mxr_cache.sessions import placement

Call = Callable[[Session], T]


class Runner:
    def __init__(self, shelf: Shelf | NoShelf, last_resort: NoShelf, loader: Loader) -> None:
        self.shelf, self.last_resort = shelf, last_resort
        self.request, self.setup, self.source = last_resort.request, last_resort.setup, last_resort.source
        self.scratch: Shelf | None = None  # for what the entry cannot take
        self.pool = Pool(self.request.resident, Seat(None, loader, shelf))
        self.newest = loader.session  # it answers questions about the model
        self.input_names = [spec.name for spec in loader.session.get_inputs()]
        whole_graph = not placement(loader.session, self.setup.traits).on_cpu
        self.padding = padding_of(self.setup) if whole_graph else None
        self.foreseeable = whole_graph and not self.padding  # a loaded shape never needs another program
        self.process, self.warnings = os.getpid(), set[str]()
        self.running: list[None] = []  # an item for each run that is under way

    def run(self, shapes: Shapes | None, feed: Callable[[], Feed], call: Call[T]) -> T:
        """Make the call on a session that suits these shapes. None means that they are hidden from us."""
        if self.process != os.getpid():
            self.after_fork()
        self.running.append(None)
        try:
            if shapes is None:
                return self.run_blind(call)
            padded = self.padding.apply(shapes, self.input_names) if self.padding else shapes
            key = frozenset(padded.items())
            if seat := self.pool.claim(key):
                with suppress(Retry), self.seated(seat):
                    return self.run_loaded(seat, call)
            return self.run_unloaded(key, shape_name(padded), Inputs(shapes, feed()), call)
        except (ModelChanged, WrongAnswers):
            with public_errors():
                raise
        finally:
            self.running.pop()

    def after_fork(self) -> None:
        if self.running:  # its thread is gone, and its locks are held for ever
            raise UserError("This process was forked during a run. Open the model anew here, or start it by spawn.")
        self.process = os.getpid()

    @contextmanager
    def seated(self, seat: Seat) -> Iterator[None]:
        """After any failure the plugin may hold one shape's program under another's name, so that session goes."""
        try:
            yield
        except BaseException:
            self.pool.drop(seat)
            raise
        self.pool.release(seat)

    def run_loaded(self, seat: Seat, call: Call[T]) -> T:
        assert seat.loader
        if self.foreseeable:
            return call(seat.loader.session)
        try:
            result = call(seat.loader.session)
        except Exception as error:
            if Symptom.MIGRAPHX_FAILED in symptoms(error):  # it may have compiled, and failed to save
                raise Retry from error
            raise
        try:
            self.settle(seat)
        except ModelChanged as error:
            raise Retry from error
        return result

    def settle(self, seat: Seat) -> None:
        """After a run that may have compiled, or read the external data."""
        assert seat.loader
        weights, shelf = seat.loader.weights, seat.shelf
        if isinstance(shelf, Shelf) and not self.foreseeable and (strays := shelf.take_in_strays(weights)):
            self.warn_in_process("The data decides a partition's shape")
            seat.hold(strays)
            shelf.prune()
        weights.require_still()

    def shelves(self, shape: str) -> Iterator[Shelf]:
        if isinstance(self.shelf, NoShelf):
            return
        if not (self.scratch and shape in self.scratch.store.catalog.record.shapes):
            yield self.shelf
        with suppress(OSError), process_lock():
            self.scratch = self.scratch or Shelf.in_scratch(self.request, self.setup, self.source).suit(self.newest)
        if self.scratch:
            yield self.scratch

    def run_unloaded(self, key: Hashable, shape: str, inputs: Inputs, call: Call[T]) -> T:
        for shelf in self.shelves(shape):
            try:
                return self.run_from(shelf, key, shape, inputs, call)
            except (OSError, Uncacheable) as error:
                if self.request.only_if_cached:
                    raise NotCached(f"The cache cannot serve {self.request.model}: {advise(error)}") from error
                if shelf is self.shelf:
                    self.warn(f"Not cached: {advise(error, words=KEYWORDS)}")
                else:
                    self.warn_in_process("No folder can take a program")
        with self.loaded(self.last_resort, key, Lease()) as (seat, session):
            try:
                result = call(session)
            except Exception as error:
                if Symptom.MIGRAPHX_FAILED in symptoms(error):
                    raise UserError(f"{self.request.model} cannot run {shape}: {advise(error)}") from error
                raise
            self.settle(seat)
            self.last_resort.check(session, inputs)
            return result

    def run_from(self, shelf: Shelf, key: Hashable, shape: str, inputs: Inputs, call: Call[T]) -> T:
        stored = shelf.store.added
        try:
            lease = shelf.provide(shape, inputs)
        except (ModelChanged, NoChild) as why:
            if not shelf.is_checked(shape):
                raise
            self.warn_in_process("The model has changed on disk" if isinstance(why, ModelChanged) else str(why))
            return self.run_here(shelf, key, shape, call)
        with self.loaded(shelf, key, lease) as (seat, session):
            try:
                result = call(session)
            except Exception as error:
                if Symptom.MIGRAPHX_FAILED in symptoms(error) and not (self.foreseeable and shelf.has(shape)):
                    raise OSError(str(error)) from error  # its program has gone, and it could not save another
                raise
            shelf.store.confirm(lease)
            self.settle(seat)
        if shelf.store.added != stored:
            shelf.prune()
        return result

    def run_blind(self, call: Call[T]) -> T:
        inputs = declared_inputs(self.newest)
        if isinstance(self.shelf, NoShelf):
            return self.run_unloaded(object(), "these inputs", inputs, call)
        self.warn_in_process("A binding that is not from io_binding() hides its shapes")
        try:
            if not self.shelf.is_checked(shape := shape_name(inputs.shapes)):
                self.shelf.provide(shape, inputs).release()
            return self.run_here(self.shelf, object(), None, call)
        except OSError as error:
            raise UserError(f"The cache cannot serve these inputs: {advise(error)} Mend it, or use run().") from error

    def run_here(self, shelf: Shelf, key: Hashable, shape: str | None, call: Call[T]) -> T:
        with self.loaded(shelf, key, Lease(), reuse=True) as (seat, session), shelf.compiling_here(shape):
            result = call(session)
            assert seat.loader
            seat.loader.weights.require_still()
            return result

    @contextmanager
    def loaded(
        self, shelf: Shelf | NoShelf, key: Hashable, lease: Lease, reuse: bool = False
    ) -> Iterator[tuple[Seat, Session]]:
        """A seat whose session is of this shelf. Once the model is gone from disk, only the live sessions have it."""
        try:
            seat = self.pool.assign(key, lease.size or self.source.size, reuse or not shelf.can_open())
        except BaseException:
            lease.release()
            raise
        with self.seated(seat):
            seat.hold(lease)
            if not seat.loader or seat.shelf is not shelf or seat.loader.weights.moved():
                seat.loader = None  # before the next one takes its memory
                seat.loader, seat.shelf = self.open(shelf), shelf
                self.newest = seat.loader.session
            yield seat, seat.loader.session

    def open(self, shelf: Shelf | NoShelf) -> Loader:
        for _ in range(2):
            with suppress(ModelChanged):  # it may only have been touched
                return shelf.open()
        return shelf.open()

    def warn_in_process(self, why: str) -> None:
        self.warn(f"{why}, so a new shape compiles in this process, unchecked: a crash ends it, and nothing times out")

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.add(text)
            self.request.log(logging.WARNING, text)


class Retry(Exception):
    """A loaded session has failed in a way that a new one need not."""
