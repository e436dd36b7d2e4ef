"""The command stats: who answered each model's runs, why the CPU did, and what to do about it."""

import argparse
import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mxr_cache.building.request import default_folder
from mxr_cache.cli.commands import Report
from mxr_cache.enabling.switch import why_disabled
from mxr_cache.provider.machine import why_no_amd_gpu
from mxr_cache.session import reasons
from mxr_cache.store.entry import Manifest, last_use
from mxr_cache.store.folder import Store
from mxr_cache.store.key import PADDING_PROOF
from mxr_cache.store.manage import open_store
from mxr_cache.store.usage import BEGUN, STORED, Record, read_job_state, read_record, record_files
from mxr_cache.system.errors import UserError
from mxr_cache.system.files import describe_size

RECENT_SHAPES = 20  # the reason is taken from these, so that it fades once its cure works


class Summary(NamedTuple):
    model: str
    gpu_runs: int
    cpu_runs: int
    reason: str | None

    @property
    def headline(self) -> str:
        runs = f"{self.gpu_runs:,} {'run' if self.gpu_runs == 1 else 'runs'}"
        return f"{self.model}: {runs} on the GPU, {self.cpu_runs:,} on the CPU."


def stats(flags: argparse.Namespace) -> Report:
    store = open_store(flags.cache_dir or default_folder())
    records = read_records(store)
    locked_models = {tag[:6] for tag in store.held_locks() if "-" in tag}  # by the start of their checksums
    summaries = summarize(records, store, is_idle=not locked_models)
    lines = []
    for summary in summaries:
        lines += [summary.headline, *([f"  {summary.reason}"] if summary.reason else [])]
    if not summaries:
        lines.append("No runs are recorded. Call mxr_cache.enable(), or start your program with the command `run`.")
    if why := why_disabled() or (not summaries and why_no_amd_gpu()):
        lines.append(f"Here, enable() does nothing: {why}.")
    names = {record.checksum[:6]: name_of(record) for record in records.values()}
    compiling = sorted({names.get(model, "a model with no recorded run") for model in locked_models})
    lines.append(f"Cache: {store.folder}, {describe_size(sum(name.size for name in store.names()))}")
    lines.append(f"Compiling now: {', '.join(compiling) or 'nothing'}")
    models = [summary._asdict() for summary in summaries]
    return Report({"models": models, "cache_dir": str(store.folder), "compiling": compiling}, lines)


def read_records(store: Store) -> dict[Path, Record]:
    """The latest first. Another user's private record is passed over."""
    records = {}
    for file in sorted(record_files(store.folder), key=last_use, reverse=True):
        if record := read_record(file):
            records[file] = record
        elif os.access(file, os.R_OK):
            raise UserError(f"The usage record {file} is damaged. Delete that file: it holds only counts of runs.")
    return records


def name_of(record: Record) -> str:
    return record.model or f"(given as bytes, {record.checksum[:6]})"


def summarize(records: dict[Path, Record], store: Store, is_idle: bool = False) -> list[Summary]:
    """One for each model path. The counts are of all its versions. The reason is of the latest, which comes first."""
    versions, entries, summaries = defaultdict(list), defaultdict(list), []
    for file, record in records.items():
        versions[name_of(record)].append(file)
    for name in store.names():
        entries[name.version[:6]].append(name)
    for model, files in versions.items():
        counts, latest = [count for file in files for count in records[file].counts.values()], records[files[0]]
        reason = commonest_reason(latest)
        if reason == reasons.COMPILING:
            reason = reason_from_job_state(read_job_state(files[0]), is_idle)
        elif reason in (reasons.NEW_SHAPES, reasons.CROWDED):
            stored = [entry.manifest for entry in store.entries(entries[latest.checksum[:6]])]
            reason = f"{reason} {padding_advice(latest, stored)}".rstrip()
        summaries.append(Summary(model, sum(count.gpu for count in counts), sum(count.cpu for count in counts), reason))
    return summaries


def commonest_reason(record: Record) -> str | None:
    runs: Counter[str] = Counter()
    for count in list(record.counts.values())[-RECENT_SHAPES:]:
        if count.reason:
            runs[count.reason] += count.cpu
    caught_up = reasons.COMPILED if any(count.cpu for count in record.counts.values()) else None
    return max(runs, key=runs.__getitem__, default=caught_up)


def reason_from_job_state(state: str, is_idle: bool) -> str:
    if state not in ("", BEGUN, STORED):
        return reasons.FAILED.format(state)
    if not (state and is_idle):
        return reasons.COMPILING
    return reasons.COMPILED if state == STORED else reasons.UNFINISHED


def padding_advice(record: Record, stored: Iterable[Manifest]) -> str:
    """For the named dimensions that vary: a size for the shorter half of the inputs, and a size for all."""
    lengths = defaultdict(list)
    for shapes in record.counts:
        for name, shape in shapes:
            for dimension, length in zip(record.dimensions.get(name, ()), shape, strict=False):
                lengths[dimension].append(max(length, 1))
    refused: set[str] = set()
    for proof in stored:
        if proof.key.kind == PADDING_PROOF and proof.failure and proof.key.model == record.checksum:
            for name, axis, _ in proof.key.setup["padded"]:
                refused.update(record.dimensions.get(name, ())[axis : axis + 1])
    varying = [dimension for dimension, seen in lengths.items() if dimension and len(set(seen)) > 1]
    if unsafe := [dimension for dimension in varying if dimension in refused]:
        return f"Padding {', '.join(unsafe)} would change this model's answers, so give it inputs of a few sizes."
    pad = {name: sorted({rounded_up(pick(lengths[name])) for pick in (median, max)}) for name in varying}
    return f"Try pad={json.dumps(pad, ensure_ascii=False)}" if pad else ""


def median(lengths: list[int]) -> int:
    """Importing `statistics` would hide a file of that name from a program under `run`."""
    return sorted(lengths)[(len(lengths) - 1) // 2]


def rounded_up(length: int) -> int:
    """To a power of two."""
    return 1 << (length - 1).bit_length()
