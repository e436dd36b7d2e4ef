"""Measuring a start. Each is a new process, as a restart of the user's application would be."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.building.choosing import GpuChoice
from mxr_cache.building.request import Request
from mxr_cache.check.probes import probes
from mxr_cache.graph.compare import Arrays, same_bits
from mxr_cache.graph.model import Input, Model
from mxr_cache.provider.advice import advise
from mxr_cache.provider.reference import CpuReference, Judgement, run_if_possible
from mxr_cache.provider.search import Search
from mxr_cache.provider.sessions import Placement, choose_device, name_outputs, placement, start_session
from mxr_cache.provider.setup import DeviceRequest, Setup
from mxr_cache.session.opening import as_session, open_model
from mxr_cache.system.files import Files, absolute, list_files
from mxr_cache.system.process import can_start_children, keep_until_exit, report_progress


@dataclass(frozen=True)
class Job:
    setup: Setup
    model: Path
    dims: dict[str, int]  # those to pin
    feed: Arrays
    runs: int = 0  # steady inferences to time
    mode: str | None = None
    folder: Path = Path()  # the working directory
    from_bytes: bool = False  # as an application that reads the model itself
    probed: tuple[Input, ...] = ()  # the inputs to vary, in an audit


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
    feed, shared = job.feed, None
    choose_device(job.setup.provider)  # registering is not timed
    os.chdir(job.folder)
    began = time.perf_counter()
    if job.mode == "safe":
        request = Request(job.model, absolute("."), options=job.setup.options, dims=job.dims)
        choice = GpuChoice(Search(DeviceRequest("cpu")), {})
        choice.outcome = job.setup.provider  # the checker has chosen already
        shared = open_model(replace(request, optimization=job.setup.optimization), choice)
        session = as_session(shared, shared.request)
    else:
        session = start_session(job.setup, job.model.read_bytes() if job.from_bytes else job.model, job.dims, job.mode)
    create_s = time.perf_counter() - began
    if can_start_children():  # then this is a child, where a crash in the destructor should come after the results
        keep_until_exit(session)
    created = list_files(job.folder)
    if not shared:  # with open dimensions, cached_session() has no session before its first run
        report_progress(placement(session, job.setup.traits))  # after a crash, this tells how far the start got
    began = time.perf_counter()
    values = session.run(None, feed)
    first_run_s = time.perf_counter() - began
    outputs, again = name_outputs(session, values), name_outputs(session, session.run(None, feed))
    if again.keys() == outputs.keys() and all(same_bits(outputs[name], again[name]) for name in outputs):
        again = outputs  # one copy to send
    placed = placement(session, job.setup.traits)
    start = Start(create_s, first_run_s, placed, outputs, again, created=created, files=list_files(job.folder))
    if shared:
        catalog = shared.scheduler.connect().catalog
        shared.usage.unsaved.clear()  # a check is no use
        start = replace(start, hit=not catalog.compiles, why_uncached=catalog.why_uncached)
    if job.probed:
        start = replace(
            start, probed=tuple(run_if_possible(lambda: session, probe) for probe in probes(feed, job.probed))
        )
    if job.runs:
        latency, bound = time_runs(session, feed, values, job.runs)
        start = replace(start, latency=latency, bound=bound)
    return start


def judge_on_cpu(job: Job, model: Model, actual: Arrays) -> Judgement:
    cpu = CpuReference(model, job.model, job.setup, {})
    return cpu.judge(job.feed, name_outputs(cpu.session, cpu.session.run(None, job.feed)), actual)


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
