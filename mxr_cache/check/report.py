"""The findings as JSON, or as text. Printing decides nothing."""

import json
import platform
from typing import Any

import onnxruntime as ort

from mxr_cache.check.plan import Findings
from mxr_cache.check.verdicts import Row, Timing
from mxr_cache.graph.compare import Match
from mxr_cache.graph.inputs import describe_shapes
from mxr_cache.provider.advice import get_migraphx
from mxr_cache.provider.environment import processor_name, program_variables
from mxr_cache.provider.machine import driver_version
from mxr_cache.provider.setup import CPU, MIGRAPHX_EP, Gpu, Provider
from mxr_cache.system.errors import printable
from mxr_cache.system.files import describe_size
from mxr_cache.version import __version__


def timing_json(timing: Timing | None) -> dict[str, Any] | None:
    if timing is None:
        return None
    times: dict[str, Any] = {"create_s": timing.create_s, "first_run_s": timing.first_run_s}
    if timing.latency:
        times["benchmark"] = {
            "numpy_s": timing.latency.numpy_s,
            "device_s": timing.latency.device_s,
            "device": timing.latency.device,
            "outputs": timing.binding and timing.binding.verdict,
        }
    return times


def row_json(row: Row) -> dict[str, Any]:
    return {
        "mode": row.mode,
        "status": row.status,
        "reason": row.reason,
        "loaded_from_disk": row.loaded,
        "evidence": row.evidence,
        "outputs": row.match and row.match.verdict,
        "max_abs_diff": row.match and row.match.max_abs_diff,
        "cold": timing_json(row.cold),
        "warm": timing_json(row.warm),
        "files": [{"name": name, "bytes": size} for name, (size, _) in row.files.items()],
        "folder": row.kept and str(row.kept),
    }


def as_json(found: Findings) -> str:
    versions = {"script": __version__, "python": platform.python_version(), "platform": platform.platform()}
    report: dict[str, Any] = {"schema": 1, "versions": versions | {"onnxruntime": ort.__version__}}
    setup, placed, notes = found.setup, found.placed, found.notes
    if found.error:
        report |= {"error": found.error, "step": found.step}
    if setup:
        notes = [f"Passed over {what}" for what in passed_over(setup.provider)] + notes
        report["provider"] = {
            "name": setup.traits.name,
            "library": setup.provider.library and str(setup.provider.library),
            "onnxruntime": ort.__version__,
            "fallback_reason": setup.provider.fallback_reason,
            "device": setup.provider.device,
            "gpus": [gpu._asdict() | {"driver": driver_version(gpu.name)} for gpu in setup.provider.gpus],
            "options": setup.options,
            "variables": program_variables(),
            "optimization": setup.optimization,
        }
    if found.model:
        report["model"] = {
            "path": found.model.name if found.generated else str(found.model),
            "generated": found.generated,
            "inputs": found.shapes,
            "nodes_on_provider": placed and len(placed.on_provider),
            "nodes_left_on_cpu": placed and len(placed.on_cpu),
            "operators_left_on_cpu": placed and sorted(set(placed.on_cpu)),
        }
    report["fresh"] = timing_json(found.fresh)
    if found.fresh:
        vs_cpu = found.vs_cpu
        report["fresh"]["vs_cpu"] = vs_cpu and {"outputs": vs_cpu.verdict, "max_abs_diff": vs_cpu.max_abs_diff}
    report |= {"modes": list(map(row_json, found.rows)), "notes": notes}
    return json.dumps(report, indent=2, allow_nan=False)


def passed_over(provider: Provider) -> list[str]:
    return [*provider.passed_over, *(f"adapter {gpu.adapter}: a mirror of another GPU." for gpu in provider.mirrors)]


def describe_gpu(gpu: Gpu) -> str:
    driver = driver_version(gpu.name)
    facts = [gpu.name, gpu.arch, gpu.adapter is not None and f"adapter {gpu.adapter}", driver and f"driver {driver}"]
    state = f"used (--device {gpu.device})" if gpu.used else f"not used; --device {gpu.device} picks it"
    return f"{', '.join(map(str, filter(None, facts)))}: {f'cannot be used. {gpu.reason}' if gpu.reason else state}"


def header_lines(found: Findings) -> list[str]:
    fields: list[tuple[str, object]] = []
    if found.setup:
        provider = found.setup.provider
        settings = {"optimization": found.setup.optimization} | found.setup.options | program_variables()
        why = f" ({provider.fallback_reason})" if provider.fallback_reason else ""
        device = processor_name() if provider.traits == CPU else provider.device
        fields += [("Provider", provider.traits.name + why), ("Library", provider.library), ("Device", device)]
        fields += [("GPU", describe_gpu(gpu)) for gpu in provider.gpus]
        fields += [("Passed over", what) for what in passed_over(provider)]
        fields += [("Settings", ", ".join(f"{key}={value}" for key, value in settings.items()))]
    versions = f"onnxruntime {ort.__version__}, Python {platform.python_version()}, this script {__version__}"
    fields += [
        ("Versions", f"{versions}, {platform.system()} {platform.release()}"),
        ("Model", "ResNet-50, generated with seeded weights" if found.generated else found.model),
        ("Inputs", describe_shapes(found.shapes)),
        ("Graph", found.placed and (found.placed.on_provider or found.placed.on_cpu) and found.placed),
        ("Stopped at", found.error and found.step),
    ]
    return [f"{label:<14}{value}" for label, value in fields if value]


def seconds(timing: Timing) -> float:
    return timing.create_s + timing.first_run_s


def describe_difference(match: Match) -> list[str]:
    return [f"largest difference {match.max_abs_diff:.2g}"] if match.max_abs_diff else []


def fresh_line(fresh: Timing, vs_cpu: Match | None) -> str:
    comparison = [f"outputs vs CPU: {vs_cpu.verdict}", *describe_difference(vs_cpu)] if vs_cpu else []
    return ", ".join([f"Fresh compile: {seconds(fresh):.2f} s", *comparison])


def mode_line(row: Row, fresh: Timing | None) -> str:
    """The script's line, with more figures at its end."""
    if row.status == "skipped":
        return f"{row.mode:<10} skipped: {row.reason}"
    line = f"{row.mode:<10} loaded from disk: {'yes' if row.loaded else 'NO':<4}"
    if not row.match:
        return f"{line} {row.reason}"
    verdict = row.match.verdict
    if row.loaded and row.status != "ok" and verdict in ("identical", "close"):  # it must not read as a plain yes
        verdict = row.status
    figures = [f"{name} {seconds(timing):.2f} s" for name, timing in (("cold", row.cold), ("warm", row.warm)) if timing]
    if row.loaded and fresh and row.warm:
        figures.append(f"{seconds(fresh) / seconds(row.warm):.1f}x vs fresh")
    figures += describe_difference(row.match)
    if size := sum(size for size, _ in row.files.values()):
        figures.append(describe_size(size))
    return f"{line} outputs vs fresh: {verdict:<12} {', '.join(figures)}"


def modes_lacking_a_gpu(found: Findings) -> list[str]:
    has_no_gpu = found.setup and found.setup.provider.fallback_reason
    return [row.mode for row in found.rows if has_no_gpu and row.mode in MIGRAPHX_EP.recipes]


def no_gpu_lines(found: Findings) -> list[str]:
    if not (modes := modes_lacking_a_gpu(found)):
        return []
    instead = " The CPU's own cache is checked instead." if found.fresh else ""
    return [
        f"Not run: {', '.join(modes)}. They need MIGraphX.{instead}",
        f"{get_migraphx()}.",
        "To watch the modes with no GPU, run `python -m uv run tests/on_standin.py` in a clone.",
    ]


def result_lines(found: Findings) -> list[str]:
    lines = [fresh_line(found.fresh, found.vs_cpu)] if found.fresh else []
    return lines + [mode_line(row, found.fresh) for row in found.rows if row.mode not in modes_lacking_a_gpu(found)]


def latency_lines(found: Findings) -> list[str]:
    lines = []
    for name, timing in [("fresh compile", found.fresh), *((row.mode, row.warm or row.cold) for row in found.rows)]:
        if timing and timing.latency:
            line = f"{name:<19}median {timing.latency.numpy_s * 1e3:.3f} ms with numpy"
            if timing.latency.device_s and timing.binding:
                line += f", {timing.latency.device_s * 1e3:.3f} ms bound on the {timing.latency.device}"
                line += f" (outputs {timing.binding.verdict})"
            lines.append(line)
    return lines


def remark_lines(found: Findings) -> list[str]:
    """What happened and what to do. Modes that share a remark share its line."""
    remarks: dict[str, list[str]] = {}
    if found.vs_cpu and found.vs_cpu.verdict == "inconclusive":
        remarks[f"the comparison with the CPU proves nothing: {found.vs_cpu.why}."] = ["Fresh compile"]
    for row in found.rows:
        remark = row.reason or (None if row.loaded else row.evidence)
        if (row.mode, row.status) == ("existing", "ok") and row.match:
            remark = "loads and matches a fresh compile, so keep it for this shape."
            if row.match.verdict == "close":
                remark += " Only within the tolerance, so a slight retraining would pass too."
        if remark and row.match:  # with no outputs, the reason is on the mode's own line
            remarks.setdefault(remark, []).append(row.mode)
    lines = [f"{', '.join(modes)}: {remark}" for remark, modes in remarks.items()]
    lines += [f"{row.mode}: kept in {row.kept}" for row in found.rows if row.kept]
    return lines + [f"Note: {note}" for note in found.notes[found.early_notes :]]


def as_text(found: Findings) -> str:
    blocks = [lines(found) for lines in (header_lines, no_gpu_lines, result_lines, latency_lines, remark_lines)]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)
