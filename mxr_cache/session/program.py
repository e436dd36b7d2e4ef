"""A session on one entry. It answers only with the programs that the entry's build has checked."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.building.obtain import Refused
from mxr_cache.building.request import Request
from mxr_cache.graph.feeds import Feed
from mxr_cache.graph.model import ModelFile
from mxr_cache.provider.modes import MODES, OPTIMIZED_WEIGHTS
from mxr_cache.provider.plugin_padding import plugin_may_pad
from mxr_cache.provider.sessions import open_in, provider_path
from mxr_cache.provider.setup import Setup
from mxr_cache.store.entry import Entry
from mxr_cache.store.folder import Store
from mxr_cache.store.source import Source
from mxr_cache.system.errors import UserError
from mxr_cache.system.failure import CALLERS_MISTAKES, T
from mxr_cache.system.files import Files, backdate, list_files, matching
from mxr_cache.system.temporary import TemporaryFolder

Call = Callable[[Session, Feed], T]  # one of the ways to run a session


@dataclass
class ScratchCopy:
    """The folder that MIGraphX gets as its cache. It holds copies, since MIGraphX rewrites a file that it refuses."""

    folder: Path
    temporary: TemporaryFolder | None
    files: Files  # as they were given
    needed_later: bool  # after the first run too

    def look_for_compile(self) -> None:
        """Raises Refused."""
        now = list_files(self.folder)
        if any(now[name] != self.files.get(name) for name in matching(now, "*.mxr")):
            raise Refused


@dataclass(eq=False)
class Program:
    session: Session
    size: int
    scalars: Sequence[str] = ()  # the outputs to which MIGraphX gives a dimension
    refuse: Callable[[], None] = lambda: None  # sets its entry aside
    scratch: ScratchCopy | None = None
    takes_turns: bool = True  # threads can crash MIGraphX
    last_use: int = 0
    why_on_cpu: str = ""  # where its provider is the CPU, or took no node
    lock: threading.Lock = field(default_factory=threading.Lock)
    running_in: int = field(default_factory=os.getpid)
    spoiled: bool = False  # after a failed compile, the plugin can run one shape's program on another

    def run(self, call: Call[T], feed: Feed) -> T:
        """Raises Refused."""
        if not self.takes_turns:
            return call(self.session, feed)
        if not self.lock.acquire(blocking=False):
            if self.running_in != os.getpid():
                raise UserError("This process was forked while the session was running. Open a new session in it.")
            self.lock.acquire()
        try:
            self.running_in = os.getpid()
            return self.run_watched(call, feed, self.scratch) if self.scratch else call(self.session, feed)
        finally:
            self.lock.release()

    def run_watched(self, call: Call[T], feed: Feed, scratch: ScratchCopy) -> T:
        if self.spoiled:  # this thread was waiting for its turn meanwhile
            raise Refused
        self.spoiled = True
        try:
            result = call(self.session, feed)
        except CALLERS_MISTAKES:  # onnxruntime finds those before the plugin runs, or between two partitions
            self.spoiled = False
            raise
        finally:
            try:
                scratch.look_for_compile()
            except Refused:
                self.spoiled = True
                self.refuse()
                raise
        self.spoiled = False
        if not scratch.needed_later:  # the program is in memory now. With its folder gone, a compile would be an error
            self.scratch = None
            if scratch.temporary:
                scratch.temporary.close()
        return result


def load(request: Request, setup: Setup, source: Source, store: Store, entry: Entry) -> Program:
    """Raises Damaged, Refused, or the provider's error."""
    program = partial(Program, size=entry.size, scalars=entry.manifest.scalars)
    if not setup.traits.is_migraphx:
        return program(open_in_place(request, setup, entry), takes_turns=False)

    def open_from_copy(model: ModelFile) -> Program:
        scratch = copy_to_scratch(setup, store, entry)
        try:
            session = open_in(scratch.folder, setup.traits.cache_mode, setup, model, request.dims)
        finally:
            scratch.look_for_compile()
        return program(session, refuse=partial(store.refuse, entry.folder), scratch=scratch)

    return source.use(open_from_copy)


def copy_to_scratch(setup: Setup, store: Store, entry: Entry) -> ScratchCopy:
    names, scratch = entry.manifest.files, partial(ScratchCopy, needed_later=plugin_may_pad(setup))
    for make_folder in (TemporaryFolder, store.temporary):
        with suppress(OSError):
            temporary = make_folder()
            provider_path(temporary.path, setup.traits)
            entry.verify(names, copy_to=temporary.path)
            return scratch(temporary.path, temporary, backdate(temporary.path))
    # No disk has room for a copy. What is stored must load all the same, and a compile still shows.
    before = {name: status for name, status in list_files(entry.folder).items() if name in names}
    entry.verify(names)
    return scratch(entry.folder, None, before)


def open_in_place(request: Request, setup: Setup, entry: Entry) -> Session:
    """These providers only read. The CPU loads while its weights are verified; any other damage could crash it."""
    assert setup.traits.cache_mode
    names = entry.manifest.files.keys()
    entry.verify(names - {OPTIMIZED_WEIGHTS})
    saved = entry.folder / matching(names, MODES[setup.traits.cache_mode].program)[0]
    verify_weights: Callable[[], None] = partial(entry.verify, names & {OPTIMIZED_WEIGHTS})
    with ThreadPoolExecutor(1) as pool:
        with suppress(RuntimeError):  # pools refuse work once the main thread has ended
            verify_weights = pool.submit(verify_weights).result
        try:
            return open_in(entry.folder, setup.traits.cache_mode, setup, saved, request.dims)
        finally:
            verify_weights()
