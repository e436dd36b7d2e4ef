"""The shared models of this process. Libraries open a session for each call, and each finds the last one's state."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import xxhash

from mxr_cache.building.request import Request
from mxr_cache.provider.environment import FILE_SETTING, with_absolute_files
from mxr_cache.provider.setup import DATA_FOLDER
from mxr_cache.session.shared import SharedModel
from mxr_cache.store.usage import save_all
from mxr_cache.system.files import stamp

LINGER_SECONDS = 60  # for which a model that has been opened twice outlives its last session
SAVE_SECONDS = 5  # between two writes of a usage record


class SharedModels:
    def __init__(self) -> None:
        self.models: weakref.WeakValueDictionary[str, SharedModel] = weakref.WeakValueDictionary()
        self.locks: dict[str, threading.Lock] = {}  # one for each key that has been opened
        self.kept: dict[str, tuple[SharedModel, float]] = {}  # and until when
        with suppress(RuntimeError):  # Python is shutting down
            threading.Thread(target=look_after, args=(weakref.ref(self),), name="mxr_cache", daemon=True).start()

    def get(self, request: Request, open_model: Callable[[], SharedModel]) -> SharedModel:
        if request.settings.get("enable_profiling") or DATA_FOLDER in request.options:
            return open_model()  # a profile is one session's, and nothing watches the weights in that folder
        key = sharing_key(request)
        is_again = key in self.locks
        with self.locks.setdefault(key, threading.Lock()):
            model = self.models.get(key)
            if not (model and model.source.watch.unchanged()):
                model = open_model()
                if model.request.wait and not model.scheduler.depends_on_shapes:
                    return model  # its caller gets onnxruntime's own session, and may change that
                self.models[key] = model
            if is_again:
                self.kept[key] = model, time.monotonic() + LINGER_SECONDS
            return model

    def tidy(self) -> None:
        for key, (model, until) in list(self.kept.items()):
            if model.sessions:
                self.kept[key] = model, time.monotonic() + LINGER_SECONDS
            elif time.monotonic() > until:
                self.kept.pop(key, None)
        save_all()


def look_after(reference: "weakref.ref[SharedModels]") -> None:
    while True:
        time.sleep(SAVE_SECONDS)
        if not (models := reference()):
            return
        models.tidy()
        del models


@functools.cache
def shared_models(process: int) -> SharedModels:
    """A fork gets its own: it may inherit a held lock, and HIP may not work across one."""
    return SharedModels()


def sharing_key(request: Request) -> str:
    """All but the settings, which shape no program."""
    model = request.model
    name = (
        Path(os.path.realpath(model.parent), model.name) if isinstance(model, Path) else xxhash.xxh3_128_digest(model)
    )
    named = with_absolute_files(request.options | request.variables)
    tables = [stamp(Path(value)) for key, value in named.items() if FILE_SETTING.search(key)]
    return repr([name, tables, replace(request, model=b"", settings={})])
