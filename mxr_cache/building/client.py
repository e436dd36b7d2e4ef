"""The application's side of the builder: starting one, handing it jobs, and hearing how they went."""

import os
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from io import BufferedReader
from typing import IO, Any, cast

from mxr_cache.building.jobs import Job, Outcome, encode, messages
from mxr_cache.provider.environment import child_environment
from mxr_cache.store.folder import Store
from mxr_cache.system.errors import Passing, UserError, log
from mxr_cache.system.failure import describe_exit
from mxr_cache.system.forks import NO_FORK
from mxr_cache.system.process import MESSAGES_BEGIN, NO_WINDOW, NoChild, require_child_command

BUILDER = "mxr_cache.building.builder"
MOST_WAITING = 16  # jobs of one process: each may take minutes, and holds its inputs
OUT_OF_THE_JOB = getattr(subprocess, "CREATE_BREAKAWAY_FROM_JOB", 0)  # a launcher's job ends all that is in it


class Connection:
    """To one builder, which gets jobs until it has answered them all."""

    current: "Connection | None" = None  # guarded by NO_FORK

    def __init__(self) -> None:
        self.process = start_builder()
        self.to_builder = cast(IO[bytes], self.process.stdin)
        self.unanswered: deque[tuple[Store, Future[Outcome]]] = deque()
        self.sender: threading.Thread | None = None
        threading.Thread(target=self.listen, name="mxr_cache builder", daemon=True).start()

    def send(self, job: Job, outcome: "Future[Outcome]") -> None:
        """Inputs can fill the pipe, so a thread writes them. Python waits for that thread before it exits."""

        def write(content: memoryview, earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            with suppress(OSError, ValueError):  # the builder is dead
                while content:
                    content = content[self.to_builder.write(content) :]

        sender = threading.Thread(target=write, args=(memoryview(encode(job)), self.sender), daemon=False)
        sender.start()
        self.sender = sender
        self.unanswered.append((job.source.store, outcome))

    def listen(self) -> None:
        with BufferedReader(cast(Any, self.process.stdout)) as pipe:
            for message in messages(pipe) if any(line.endswith(MESSAGES_BEGIN) for line in pipe) else ():
                if isinstance(message, Outcome):
                    self.answer(message)
                else:
                    log.log(message[0], "%s", message[1])
        self.close()
        ending = describe_exit(self.process.wait())
        while self.unanswered:
            self.unanswered[0][0].sweep()
            self.answer(Outcome(error=Passing(f"The process that compiles did not finish: {ending}. Try again.")))

    def answer(self, outcome: Outcome) -> None:
        with NO_FORK:
            _, future = self.unanswered.popleft()
            if not self.unanswered:
                self.close()
        future.set_result(outcome)

    def close(self) -> None:
        with NO_FORK:
            if Connection.current is self:
                Connection.current = None
            self.to_builder.close()


def is_full() -> bool:
    connection = Connection.current
    return connection is not None and len(connection.unanswered) >= MOST_WAITING


def submit(job: Job) -> "Future[Outcome]":
    outcome: Future[Outcome] = Future()
    try:
        with NO_FORK:
            Connection.current = Connection.current or Connection()
            Connection.current.send(job, outcome)
    except (NoChild, OSError, RuntimeError) as why:  # the last while Python shuts down
        error = UserError(f"No process can be started to compile in: {why}. Use wait=True to compile in this one.")
        outcome.set_result(Outcome(error=error, is_for_any_shapes=True))
    return outcome


def start_builder() -> subprocess.Popen[bytes]:
    """It holds none of the application's pipes, terminal or working directory, and has a priority like any process."""

    def start(flags: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            require_child_command(BUILDER),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=os.environ.get("SYSTEMROOT", os.sep),
            env=child_environment() | {"PYINSTALLER_RESET_ENVIRONMENT": "1"},  # a one-file build unpacks its own folder
            start_new_session=True,
            creationflags=flags,
        )

    if sys.platform == "win32":
        with suppress(PermissionError):  # the job may forbid it
            return start(NO_WINDOW | OUT_OF_THE_JOB)
    return start(NO_WINDOW)


def leave_to_the_parent() -> None:
    """The builder ends only once nobody holds its pipe."""
    if connection := Connection.current:
        Connection.current = None
        connection.to_builder.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=leave_to_the_parent)
