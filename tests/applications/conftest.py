"""Fixtures for the tests of what applications use."""

import threading
import weakref
from pathlib import Path

import pytest
from applications.helpers import Log
from support import harness, models

from mxr_cache import cached_session


@pytest.fixture
def log():
    handler = Log()
    yield handler
    handler.logger.removeHandler(handler)
    handler.logger.setLevel("NOTSET")


@pytest.fixture
def open_model(tmp_path):
    return models.dense(tmp_path / "open.onnx", batch="N")


@pytest.fixture
def at_once(here, cache):
    """Opens a session with wait=False. No compile outlasts the test, since the next would go to the same builder."""
    sessions = weakref.WeakSet()

    def open_session(backend, model, **keywords):
        session = cached_session(model, cache, wait=False, **here(backend, children=True) | keywords)
        sessions.add(session)
        return session

    yield open_session
    Path("go").touch()
    for session in sessions:
        session.wait()


@pytest.fixture
def waiting(here, cache):
    """Opens a session with wait=True, which compiles in this process."""
    return lambda backend, model, **keywords: cached_session(model, cache, **here(backend) | keywords)


class Gate:
    """Holds every compile until it is opened."""

    def reached(self):
        return harness.wait_for(Path("compiling").exists)

    def open(self):
        assert not Path("go").exists(), "something has waited for the compile"
        Path("go").touch()


@pytest.fixture
def gate(request, monkeypatch, tmp_path):
    if "amd" in request.fixturenames:
        request.getfixturevalue("amd").require_switches()
    monkeypatch.setenv("STANDIN_FAULT", "gate:compile")
    rescue = threading.Timer(180, (tmp_path / "go").touch)  # so that a test fails where it would hang
    rescue.start()
    yield Gate()
    (tmp_path / "go").touch()  # or a builder would outlive the tests
    rescue.cancel()
