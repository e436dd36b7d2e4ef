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
from mxr_cache.graph.model import Model, check_dims, read_source_model
from mxr_cache.graph.padding import automatic_dimensions
from mxr_cache.provider.environment import child_environment
from mxr_cache.provider.setup import DeviceRequest, Provider
from mxr_cache.session.opening import as_session, open_model
from mxr_cache.session.shared import SharedModel
from mxr_cache.store.key import PROGRAM
from mxr_cache.store.manage import Row, open_store, remove_entries, rows
from mxr_cache.system.errors import log, printable, say
from mxr_cache.system.files import describe_size
from mxr_cache.system.process import Children


class Report(NamedTuple):
    data: dict[str, Any]  # for --json
    lines: list[str]


def list_entries(flags: argparse.Namespace) -> Report:
    store = open_store(flags.cache_dir or default_folder())
    everything = rows(store)
    entries = []
    table: list[tuple[str, ...]] = [("model", "input shapes", "provider", "size", "last use", "differs in")]
    for row, how in zip(everything, differences(everything), strict=True):
        used = datetime.fromtimestamp(max(row.last_use, 86400)).astimezone()  # Windows has no dates before 1970
        date, content = used.isoformat(timespec="seconds"), f"({row.kind})"
        if row.kind == PROGRAM:
            entries.append(
                dict(model=row.model, shapes=row.shapes, provider=row.provider, bytes=row.size, last_used=date)
            )
            content = describe_shapes(row.shapes) or "any"
        cells = row.model, content, row.provider, describe_size(row.size), f"{used:%Y-%m-%d %H:%M}", how
        table.append(tuple(map(printable, cells)))
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in zip(*columns, strict=True)]
    total = sum(row.size for row in everything)
    lines.append(f"Total: {len(everything)} in {store.folder}, {describe_size(total)}")
    return Report({"entries": entries, "bytes": total}, lines)


def differences(everything: list[Row]) -> Iterator[str]:
    """For each row, the facts that are not the same in all rows of its model and kind."""
    common: dict[tuple[str, str], set[str]] = {}
    for row in everything:
        common.setdefault((row.model, row.kind), set(row.facts)).intersection_update(row.facts)
    for row in everything:
        yield ", ".join(fact for fact in row.facts if fact not in common[row.model, row.kind])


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
        pad={name: sorted(sizes) for name, sizes in sizes_by_name(flags.pad).items()},
        show_time=True,
        must_store=True,
    )
    model = read_source_model(flags.model)
    check_dims(model.signature.dim_names, request.pad, "--pad")
    feeds = list(feeds_to_warm(model, flags))  # first, so that a bad flag costs no compile
    install_if_asked(flags)
    notes = Notes()
    log.addHandler(notes)
    try:
        done, provider = compile_each(request, feeds)
    finally:
        log.removeHandler(notes)
    compiled = sum(item["compiled"] for item in done)
    target = provider.traits.name + (f", since {provider.fallback_reason}" if provider.fallback_reason else "")
    lines = [
        f"Compiled {compiled}, and found {len(done) - compiled} stored, in {request.cache_dir}",
        f"Provider: {target}",
    ]
    return Report({"entries": done, "provider": provider.traits.name, "notes": notes.lines}, lines)


def install_if_asked(flags: argparse.Namespace) -> None:
    if flags.install_ep:
        install_package(Children(child_environment(), flags.timeout, show_time=True))


def sizes_by_name(named_sizes: list[tuple[str, list[int]]]) -> dict[str, list[int]]:
    sizes: dict[str, list[int]] = {}
    for name, more in named_sizes:
        sizes[name] = list(dict.fromkeys([*sizes.get(name, ()), *more]))
    return sizes


def feeds_to_warm(model: Model, flags: argparse.Namespace) -> Iterator[Arrays]:
    """One for each combination of the sizes, and one for each file."""
    sizes = sizes_by_name(flags.dim + flags.pad)
    if sizes or not flags.inputs:
        for combination in itertools.product(*sizes.values()):
            yield make_inputs(model, dict(zip(sizes, combination, strict=True)), None)[0]
    for file in flags.inputs:
        yield make_inputs(model, {}, file)[0]


def compile_each(request: Request, feeds: list[Arrays]) -> tuple[list[dict[str, Any]], Provider]:
    model, counted, done = None, 0, []
    for number, feed in enumerate(feeds, 1):
        say(f"[{number}/{len(feeds)}] {describe_shapes(shapes_of(feed))}...")
        model = model or open_model(request)  # with fixed shapes, this is what compiles
        if model.scheduler.depends_on_shapes and (model.scheduler.fixed is None or not model.latest):
            prove_padding(model, feed)
            as_session(model, request).run(None, feed)
            model.usage.unsaved.clear()  # a warm-up is not a run for `stats` to count
        catalog = model.scheduler.connect().catalog
        done.append({"shapes": shapes_of(feed), "compiled": catalog.compiles > counted})
        counted = catalog.compiles
    return done, catalog.setup.provider


def prove_padding(model: SharedModel, feed: Arrays) -> None:
    """Up to the sizes of this feed. The automatic padding too, so that the programs serve a plain enable()."""
    planner, shapes = model.scheduler.planner, shapes_of(feed)
    automatic = automatic_dimensions(model.signature) if model.request.pad else []
    for dimension in model.scheduler.dimensions + automatic:
        if dimension.suits(feed) and dimension.size_for(shapes):
            planner.prove(feed, [dimension])
            if planner.proved([dimension]):
                planner.holds_at(feed, dimension, dimension.length(shapes) or 1)
