"""The compiles that one model is waiting for, and those that have failed."""

import concurrent.futures
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mxr_cache.building.jobs import Outcome
from mxr_cache.graph.feeds import ShapeKey
from mxr_cache.session import reasons
from mxr_cache.system.errors import NotCached, Passing
from mxr_cache.system.forks import NO_FORK

RETRY_SECONDS = 300  # after a fault that may pass
WHOLE_MODEL = 2  # failures


class Setback(NamedTuple):
    reason: str
    until: float
    weight: int  # as a reason to compile no other shapes either


class Backlog:
    def __init__(self) -> None:
        self.jobs: dict[ShapeKey, concurrent.futures.Future[Outcome]] = {}
        self.setbacks: dict[ShapeKey, Setback] = {}
        self.process = os.getpid()

    def awaited(self) -> set[ShapeKey]:
        if self.process != os.getpid():  # a fork hears nothing from its parent's builder
            self.jobs, self.process = {}, os.getpid()
        return set(self.jobs)

    def add(self, key: ShapeKey, submit: Callable[[], "concurrent.futures.Future[Outcome]"]) -> bool:
        """Returns whether the job is new."""
        with NO_FORK:  # which also keeps two threads from asking for the same
            if is_new := key not in self.awaited():
                self.jobs[key] = submit()
            return is_new

    def finished(self) -> Iterator[tuple[ShapeKey, Outcome]]:
        """Each stays awaited until the caller has dealt with it, so that no other thread asks for it again."""
        for key, job in list(self.jobs.items()):
            if job.done():
                yield key, job.result()
                self.jobs.pop(key, None)

    def wait(self, timeout: float | None) -> bool:
        jobs = list(self.jobs.values()) if self.awaited() else []
        return not concurrent.futures.wait(jobs, timeout and min(timeout, threading.TIMEOUT_MAX)).not_done

    def note_failure(self, key: ShapeKey, error: Exception, is_for_any_shapes: bool = False) -> None:
        until = time.monotonic() + RETRY_SECONDS if isinstance(error, Passing | NotCached) else math.inf
        weight = 0 if isinstance(error, NotCached) else WHOLE_MODEL if is_for_any_shapes else 1
        self.setbacks[key] = Setback(reasons.of_error(error), until, weight)

    def why_not_load(self, key: ShapeKey) -> str | None:
        setback = self.setbacks.get(key)
        return setback.reason if setback and time.monotonic() < setback.until else None

    def why_not_compile(self, key: ShapeKey) -> str | None:
        """One failure holds for its own shapes, and two for the whole model."""
        current = [setback for setback in list(self.setbacks.values()) if time.monotonic() < setback.until]
        weighty = [setback for setback in current if setback.weight]
        general = weighty[-1].reason if sum(setback.weight for setback in weighty) >= WHOLE_MODEL else None
        return self.why_not_load(key) or general
