"""The command run: enable(), then a program as `python` would run it, then a line for each of its models."""

import argparse
import atexit
import importlib.util
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from mxr_cache.building.request import default_folder
from mxr_cache.cli.stats import summarize
from mxr_cache.enabling.switch import FROM_COMMAND_LINE, switch_on
from mxr_cache.store.folder import Store
from mxr_cache.store.manage import open_store
from mxr_cache.store.usage import Usage, save_all
from mxr_cache.system.errors import UserError, printable


def prepare(flags: argparse.Namespace) -> ModuleType:
    """Turn the cache on, and return the program's main module, which has not run yet. Raises UserError."""
    if not (words := flags.program[1:] if flags.program[:1] == ["--"] else flags.program):
        raise UserError("Name the program to run, as in `run app.py` or `run -m app`.")
    if flags.cache_dir:
        open_store(flags.cache_dir)  # which refuses a folder that is not ours
    FROM_COMMAND_LINE.update(given_keywords(flags))
    why_off = switch_on(None, None, False, {})
    sys.argv[:] = ["-m", *words[1:]]  # as a package's __init__ sees it
    main = find_module(words[0]) if flags.m else find_script(words[0])
    sys.argv[0] = str(main.__file__) if flags.m else words[0]
    atexit.register(report, os.getpid(), flags, why_off)  # it runs after the program's threads and exit handlers
    return main


def given_keywords(flags: argparse.Namespace) -> dict[str, Any]:
    """The arguments for enable(), from only those flags that the user has given."""
    names = "cache_dir", "provider", "ep_library", "device", "optimization", "timeout"
    keywords = {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}
    if flags.option:
        keywords["options"] = dict(flags.option)
    if flags.wait:
        keywords["wait"] = True
    return keywords


def search_first(folder: str) -> None:
    """In place of the folder that Python has put there for us."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def find_module(name: str) -> ModuleType:
    search_first(os.getcwd())
    try:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except (ImportError, ValueError) as error:
        if isinstance(error, ModuleNotFoundError) and not f"{name}.".startswith(f"{error.name}."):
            raise  # the package is there, and lacks something
        raise UserError(f"The module '{name}' cannot be found: {error}. Check its name, or install it.") from None
    if not (spec and spec.has_location) and not (spec and spec.origin == "frozen"):
        raise UserError(f"There is no module '{name}' to run. Check its name, or install it. For a file, leave out -m.")
    return main_module(spec)


def find_script(name: str) -> ModuleType:
    path = os.path.abspath(name)
    if spec := PathFinder.find_spec("__main__", [path]):  # a folder, or a zip file
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        return main_module(spec)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise UserError(f"There is no script {path} to read. Give a Python file, or -m and the name of a module.")
    search_first(os.path.dirname(os.path.realpath(path)))
    main = ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    return main


def main_module(spec: ModuleSpec) -> ModuleType:
    main = importlib.util.module_from_spec(spec)
    vars(main).update(__name__="__main__", __file__=spec.origin)
    return main


def code_of(main: ModuleType) -> CodeType:
    loader: Any = main.__loader__
    if main.__spec__:
        return loader.get_code(main.__spec__.name)  # type: ignore[no-any-return]
    return compile(loader.get_data(main.__file__), str(main.__file__), "exec", dont_inherit=True)


def execute(main: ModuleType) -> None:
    """Unlike runpy, this leaves the module in place for the program's threads and exit handlers."""
    sys.modules["__main__"] = main
    vars(main)["__builtins__"] = sys.modules["builtins"]
    try:
        exec(code_of(main), vars(main))
    except BaseException as error:  # Python ends as it would have, and shows the program's own frames
        frames, show = error.__traceback__, sys.excepthook
        while frames and frames.tb_frame.f_globals is not vars(main):
            frames = frames.tb_next
        sys.excepthook = lambda kind, value, _: show(kind, value.with_traceback(frames), frames)
        raise


def report(process: int, flags: argparse.Namespace, why_off: str | None) -> None:
    if process != os.getpid():  # a fork
        return
    save_all()
    records = dict(reversed(Usage.of_this_start.items()))
    summaries = summarize(records, Store(flags.cache_dir or default_folder())) if records else []
    lines = [f"{summary.headline} {summary.reason or ''}".rstrip() for summary in reversed(summaries)]
    otherwise = f"The cache was off: {why_off}." if why_off else "The program opened no model in its own process."
    with suppress(OSError, ValueError, AttributeError):  # the program may have closed either stream
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        for line in (lines or [otherwise]) if sys.__stderr__ else ():
            print(printable(f"mxr_cache: {line}"), file=sys.__stderr__, flush=True)
