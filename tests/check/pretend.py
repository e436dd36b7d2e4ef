"""Pretend processes: what a new process would do, in the test's own and in milliseconds.

Each has its own environment and its own stand-in, with no library registered. A child that is about to crash or hang
is made again as a real one. AMD's real plugin cannot be unregistered, so it always gets real processes.
"""

import contextlib
import importlib
import io
import logging
import os
import pickle
import sys
import tempfile
import traceback
from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from support import harness
from support.harness import Result

import mxr_cache
from mxr_cache.check import measure
from mxr_cache.provider import discovery
from mxr_cache.system.errors import log
from mxr_cache.system.process import Children, call_here, can_start_children

STANDIN = harness.SUPPORT / "standin"
FATAL_FAULTS = ("crash", "crash_at_exit", "kill", "hang", "noise")
ORIGINALS = {}  # what the stand-in replaces in onnxruntime
CHILDREN = []  # the call that each child has made
call_in_real_child = Children.call_in_child


class NeedsProcess(BaseException):
    """No handler of the product may catch it."""


def need_process():
    raise NeedsProcess


def is_real(backend):
    return backend.name == "amd" and "PYTHONPATH" not in backend.env


def standin_module(name):
    with mock.patch.object(sys, "path", [str(STANDIN), *sys.path]):
        return importlib.import_module(name)


def install_standin(patch):
    def put(owner, name, value):
        ORIGINALS.setdefault((owner, name), vars(owner)[name])
        patch.setattr(owner, name, value)

    for (owner, name), original in ORIGINALS.items():  # a child does not see what its parent has registered
        patch.setattr(owner, name, original)
    machine = standin_module("standin_machine")
    patch.setattr(machine, "hip_order", cache(machine.hip_order.__wrapped__))
    patch.setattr(machine, "crash", need_process)
    for name in FATAL_FAULTS:
        patch.setitem(standin_module("standin_faults").ACTIONS, name, need_process)
    standin_module("amd_standin").install(put)


@contextlib.contextmanager
def process(environment):
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        contextlib.chdir("."),
        pytest.MonkeyPatch.context() as patch,
    ):
        harness.forget_shared_models()
        folders = list(filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))
        patch.setattr(sys, "path", [*folders, *sys.path])
        patch.setattr(tempfile, "tempdir", None)
        patch.setattr(log, "handlers", [logging.NullHandler()])
        patch.setattr(log, "propagate", False)
        patch.setattr(discovery, "HALF_REGISTERED", {})
        patch.setattr(discovery, "REGISTERED_BY_US", set())
        patch.setattr(measure, "keep_until_exit", id)
        patch.setattr(Children, "call_in_child", call_in_child)
        if str(STANDIN) in folders:
            install_standin(patch)
        try:
            yield patch
        finally:
            for wheel in discovery.AMD_WHEELS:
                sys.modules.pop(wheel, None)


def call_in_child(children, function, what):
    if can_start_children():
        CHILDREN.append(function)
        with contextlib.suppress(NeedsProcess), process(children.environment), contextlib.redirect_stdout(None):
            return pickle.loads(pickle.dumps(call_here(pickle.loads(pickle.dumps(function)))))
    return call_in_real_child(children, function, what)


def captured(backend, function):
    with (
        process(harness.environment(backend.env)),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        return Result(function(), out.getvalue(), err.getvalue())


def text(backend, model, *flags):
    """Runs the checker."""
    if is_real(backend):
        return harness.text(backend, model, *flags)
    return captured(backend, lambda: mxr_cache.main(list(map(str, ["--model", model, *backend.flags, *flags]))))


def check(backend, model, *flags):
    return text(backend, model, "--json", *flags)


def python(backend, code, *arguments):
    """As `python -c`."""

    def run():
        try:
            exec(code, {})
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    if is_real(backend):
        return harness.finish(harness.spawn(backend, "-c", code, *arguments))
    with mock.patch.object(sys, "argv", ["-c", *arguments]):
        return captured(backend, run)


class Seen(NamedTuple):
    y: list  # for an input of ones
    outcomes: list[str]  # "hit" or "miss", as logged
    log: str
    children: int
    restored: bool  # the environment is as it was


def app(backend, model, cache_dir, frozen=False, **keywords):
    """An application that calls cached_session(), and runs once."""
    with process(harness.environment(backend.env)) as patch, contextlib.ExitStack() as undo:
        patch.setattr(sys, "frozen", frozen, raising=False)
        undo.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        log.addHandler(logging.StreamHandler(said := io.StringIO()))
        CHILDREN.clear()
        before = dict(os.environ)
        session = mxr_cache.cached_session(model, cache_dir, **backend.keywords | keywords)
        (first,) = session.get_inputs()
        y = session.run(None, {first.name: np.ones(first.shape, np.float32)})[0].tolist()
        words = [line.partition(":")[0] for line in said.getvalue().splitlines()]
        outcomes = [word for word in words if word in ("hit", "miss")]
        return Seen(y, outcomes, said.getvalue(), len(CHILDREN), before == dict(os.environ))
