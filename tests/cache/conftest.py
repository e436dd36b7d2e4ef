"""Fixtures for calling cached_session() in the test's own process."""

import ctypes
import itertools
import logging
import os
import tempfile
from contextlib import contextmanager

import onnxruntime as ort
import pytest
from caller import Caller
from support import harness, models


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The system's temporary folder, for this test and its children alone."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def open_model(tmp_path):
    return models.dense(tmp_path / "model.onnx", batch="N")


@pytest.fixture(params=[1, "N"], ids=["fixed", "open"])
def batch(request):
    return request.param


@pytest.fixture
def start(cache, caplog, monkeypatch):
    """Like a new start of an application: the back end's variables replace those of the last start."""
    caplog.set_level(logging.INFO, "mxr_cache_example")

    def start(backend, model, cache_dir=cache, batches=(1,), children=False, **keywords):
        patches.undo()
        harness.bring_here(backend, patches, children)
        return Caller(caplog, model, cache_dir, batches, backend.keywords | keywords)

    with pytest.MonkeyPatch.context() as patches:
        yield start


@pytest.fixture
def meddle(monkeypatch):
    """Call `before` and `after` around the creation of one of the sessions that are opened from now on."""
    from mxr_cache.provider import modes

    def meddle(before=lambda: None, after=lambda: None, number=0):
        sessions, inner = itertools.count(), modes.ort

        class Runtime:
            def __getattr__(self, name):
                return getattr(ort, name)

            def InferenceSession(self, *arguments, **keywords):
                if next(sessions) != number:
                    return inner.InferenceSession(*arguments, **keywords)
                before()
                session = inner.InferenceSession(*arguments, **keywords)
                after()
                return session

        monkeypatch.setattr(modes, "ort", Runtime())

    return meddle


@pytest.fixture
def read_only():
    """A context in which this thread cannot write in the folder, even as root."""

    @contextmanager
    def read_only(folder):
        modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
        harness.make_read_only(folder)
        with permissions_obeyed():
            yield
        for path, mode in modes.items():
            path.chmod(mode)

    return read_only


@contextmanager
def permissions_obeyed():
    """Root may write anywhere, unless CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH leave its effective set."""
    if os.geteuid():
        yield
        return
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    effective, sets[0] = sets[0], sets[0] & ~0b110
    libc.capset(header, sets)
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)
