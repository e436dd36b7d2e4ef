"""The commands list, clear and warm."""

import argparse
import itertools
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from mxr_cache.building.request import DEFAULT_MAX_BYTES, Request, default_folder
from mxr_cache.check.checker import Notes, install_package
from mxr_cache.graph.compare import Arrays
from mxr_cache.graph.feeds import shapes_of
from mxr_cache.graph.inputs import describe_shapes, make_inputs
from mxr_cache.graph.model import Model, read_source_model
from mxr_cache.provider.environment import child_environment
from mxr_cache.provider.setup import DeviceRequest
from mxr_cache.session.opening import as_session, open_model
from mxr_cache.store.key import PROGRAM
from mxr_cache.store.manage import open_store, remove_entries, rows
from mxr_cache.system.errors import log, printable, say
from mxr_cache.system.files import describe_size
from mxr_cache.system.process import Children


class Report(NamedTuple):
    data: dict[str, Any]  # for --json
    lines: list[str]


def list_entries(flags: argparse.Namespace) -> Report:
    store = open_store(flags.cache_dir or default_folder())
    everything = rows(store)
    programs, total = [row for row in everything if row.kind == PROGRAM], sum(row.size for row in everything)
    entries, table = [], [("model", "input shapes", "provider", "size", "last use")]
    for row in programs:
        used = datetime.fromtimestamp(max(row.last_use, 86400)).astimezone()  # Windows has no dates before 1970
        date = used.isoformat(timespec="seconds")
        entries.append(dict(model=row.model, shapes=row.shapes, provider=row.provider, bytes=row.size, last_used=date))
        shapes = describe_shapes(row.shapes) or "any"
        table.append(
            (printable(row.model), printable(shapes), row.provider, describe_size(row.size), f"{used:%Y-%m-%d %H:%M}")
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table] if programs else []
    copies = total - sum(row.size for row in programs)
    others = f", with {describe_size(copies)} for copies of models and notes of failed compiles" if copies else ""
    lines.append(f"Total: {len(programs)} in {store.folder}, {describe_size(total)}{others}")
    return Report({"entries": entries, "bytes": total}, lines)


def clear(flags: argparse.Namespace) -> Report:
    store = open_store(flags.cache_dir or default_folder())
    freed = remove_entries(store, flags.model)
    return Report({"freed_bytes": freed}, [f"Freed {describe_size(freed)} in {store.folder}"])


def warm(flags: argparse.Namespace) -> Report:
    request = Request(
        flags.model,
        flags.cache_dir or default_folder(),
        DeviceRequest(flags.provider, flags.ep_library, flags.device).with_default_library(),
        dict(flags.option),
        optimization=flags.optimization,
        max_bytes=None if flags.cache_dir else DEFAULT_MAX_BYTES,
        timeout=flags.timeout,
        resident=1,
        show_time=True,
        must_store=True,
    )
    model = read_source_model(flags.model)
    feeds = list(feeds_to_warm(model, flags))  # first, so that a bad flag costs no compile
    if flags.install_ep:
        install_package(Children(child_environment(), flags.timeout, show_time=True))
    notes = Notes()
    log.addHandler(notes)
    try:
        done = list(compile_each(request, feeds))
    finally:
        log.removeHandler(notes)
    compiled = sum(item["compiled"] for item in done)
    summary = f"Compiled {compiled}, and found {len(done) - compiled} stored, in {request.cache_dir}"
    return Report({"entries": done, "notes": notes.lines}, [summary])


def feeds_to_warm(model: Model, flags: argparse.Namespace) -> Iterator[Arrays]:
    """One for each combination of the sizes, and one for each file."""
    sizes: dict[str, list[int]] = {}
    for name, more in flags.dim:
        sizes[name] = list(dict.fromkeys([*sizes.get(name, ()), *more]))
    if sizes or not flags.inputs:
        for combination in itertools.product(*sizes.values()):
            yield make_inputs(model, dict(zip(sizes, combination, strict=True)), None)[0]
    for file in flags.inputs:
        yield make_inputs(model, {}, file)[0]


def compile_each(request: Request, feeds: list[Arrays]) -> Iterator[dict[str, Any]]:
    model, counted = None, 0
    for number, feed in enumerate(feeds, 1):
        say(f"[{number}/{len(feeds)}] {describe_shapes(shapes_of(feed))}...")
        model = model or open_model(request)  # with fixed shapes, this is what compiles
        if model.scheduler.depends_on_shapes and (model.scheduler.fixed is None or not model.latest):
            as_session(model, request).run(None, feed)
            model.usage.unsaved.clear()  # that was no use
        compiles = model.scheduler.connect().catalog.compiles
        yield {"shapes": shapes_of(feed), "compiled": compiles > counted}
        counted = compiles
