"""Measuring a start. Each is a new process, as a restart of the user's application would be."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.advice import advise
from mxr_cache.cache.fallback import open_somehow
from mxr_cache.cache.request import Request
from mxr_cache.children import can_start_children, keep_until_exit, load_message, save_message
from mxr_cache.compare import same_bits
from mxr_cache.files import Files, absolute, list_files
from mxr_cache.model import Input
from mxr_cache.probes import probes
from mxr_cache.providers import Setup
from mxr_cache.sessions import Placement, choose_device, name_outputs, placement, start_session
from mxr_cache_example import Arrays


@dataclass(frozen=True)
class Job:
    setup: Setup
    model: Path
    dims: dict[str, int]  # those to pin
    inputs: Path
    runs: int = 0  # steady inferences to time
    mode: str | None = None
    folder: Path = Path()  # the working directory
    from_bytes: bool = False  # as an application that reads the model itself
    probed: tuple[Input, ...] = ()  # the inputs to vary, in an audit

    @property
    def placement_file(self) -> Path:
        """Written once the session exists. After a crash, it tells how far the start got."""
        return self.inputs.with_name("placed")


class Latency(NamedTuple):
    numpy_s: float
    device_s: float | None = None
    device: str | None = None
    unbound: str | None = None  # why there are no figures for the device


@dataclass(frozen=True)
class Start:
    create_s: float
    first_run_s: float
    placed: Placement
    outputs: Arrays
    again: Arrays  # from a second run of the same program
    latency: Latency | None = None
    bound: Arrays | None = None  # from a run with I/O binding
    hit: bool | None = None  # as cached_session() saw it
    why_uncached: str | None = None
    created: Files = field(default_factory=dict)  # what its folder held once the session existed
    files: Files = field(default_factory=dict)  # and after the first runs, before any probe
    probed: tuple[Arrays | None, ...] = ()  # None where the model refused a probe


def measure(job: Job) -> Start:
    """One start. It runs inside its folder, so that the only path that the provider has to parse is "."."""
    feed, opened = load_message(job.inputs), None
    choose_device(job.setup.provider)  # registering is not timed
    os.chdir(job.folder)
    began = time.perf_counter()
    if job.mode == "safe":
        opened = open_somehow(Request(job.model, absolute("."), job.dims), job.setup)
        session = opened.session
    else:
        session = start_session(job.setup, job.model.read_bytes() if job.from_bytes else job.model, job.dims, job.mode)
    create_s = time.perf_counter() - began
    if can_start_children():  # then this is a child, where a crash in the destructor should come after the results
        keep_until_exit(session)
    placed, created = placement(session, job.setup.traits), list_files(job.folder)
    save_message(job.placement_file, placed)
    began = time.perf_counter()
    values = session.run(None, feed)
    first_run_s = time.perf_counter() - began
    outputs, again = name_outputs(session, values), name_outputs(session, session.run(None, feed))
    if again.keys() == outputs.keys() and all(same_bits(outputs[name], again[name]) for name in outputs):
        again = outputs  # one copy to send
    start = Start(create_s, first_run_s, placed, outputs, again, created=created, files=list_files(job.folder))
    if opened:
        start = replace(start, hit=opened.hit, why_uncached=opened.why_uncached)
    if job.probed:
        start = replace(start, probed=tuple(try_run(session, probe) for probe in probes(feed, job.probed)))
    if job.runs:
        latency, bound = time_runs(session, feed, values, job.runs)
        start = replace(start, latency=latency, bound=bound)
    return start


def try_run(session: Session, feed: Arrays) -> Arrays | None:
    with suppress(Exception):
        return name_outputs(session, session.run(None, feed))
    return None


def time_runs(session: Session, feed: Arrays, values: list[Any], runs: int) -> tuple[Latency, Arrays | None]:
    """Median latency with numpy arrays, then with tensors that stay on the device, and the outputs of the latter."""

    def median(run: Callable[[], object]) -> float:
        import timeit

        return float(np.median(timeit.repeat(run, number=1, repeat=runs + 1)[1:]))

    numpy_s = median(lambda: session.run(None, feed))
    if not all(isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in (*feed.values(), *values)):
        return Latency(numpy_s, unbound="it takes numeric tensors only."), None
    memories = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
    gpu = next((memory for memory in memories if memory.name.lower() != "cpu"), None)
    place = ("gpu", gpu.device_id, gpu.device_vendor_id) if gpu else ("cpu", 0, -1)
    try:
        binding = session.io_binding()
        inputs = {name: ort.OrtValue.ortvalue_from_numpy(array, *place) for name, array in feed.items()}
        for name, tensor in inputs.items():
            binding.bind_ortvalue_input(name, tensor)
        for output, like in zip(session.get_outputs(), values, strict=True):
            tensor = ort.OrtValue.ortvalue_from_shape_and_type(like.shape, like.dtype.type, *place)
            binding.bind_ortvalue_output(output.name, tensor)
        device_s = median(lambda: (session.run_with_iobinding(binding), binding.synchronize_outputs()))
        return Latency(numpy_s, device_s, place[0]), name_outputs(session, binding.copy_outputs_to_cpu())
    except Exception as error:
        return Latency(numpy_s, unbound=advise(error)), None
