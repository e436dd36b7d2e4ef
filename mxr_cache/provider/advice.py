"""The cure for each symptom, as a command that has its effect in the way that this Python was started."""

import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable

import onnxruntime as ort

from mxr_cache.system.errors import FLAGS, ArgumentNames, Symptom, one_line, symptoms

UPDATE_PACKAGE = (
    "Update AMD's package to 1.8.65: on Windows, run the command once with --install-ep and no --ep-library"
)
DISCONTINUED = ("onnxruntime-directml", "onnxruntime-rocm")  # these builds have no newer release to update to


def advise(error: object, otherwise: str = "", argument_names: ArgumentNames = FLAGS) -> str:
    """A provider's error on one line, and the cure if we know one."""
    known = cures(argument_names)
    cure = next((known[symptom] for symptom in symptoms(error) if symptom in known), otherwise)
    return f"{one_line(error)}. {cure}".strip()


def cures(argument_names: ArgumentNames) -> dict[Symptom, str]:
    no_context = "EPContext cannot hold this model: use the mode cache_dir."
    return {
        Symptom.UMBRELLA_REFUSED: (
            f"From 1.31, onnxruntime refuses this amdgpu-ep. Where migraphx-backend does not serve in its place, "
            f"use onnxruntime 1.30: {change_runtime('<1.31')}."
        ),
        Symptom.NAME_TAKEN: "This process has another library under that name: use that one.",
        Symptom.RUNTIME_TOO_OLD: f"This package needs a newer one. {update_runtime()}.",
        Symptom.NO_ALLOCATOR: f"This release can use only the first GPU that it lists. {UPDATE_PACKAGE}.",
        Symptom.ONE_NODE_PARTITION: f"Older releases fail on a partition of one node. {UPDATE_PACKAGE}.",
        Symptom.NO_SUCH_GPU: (
            "HIP has no GPU of this number, which amdgpu-ep takes from the adapter. "
            f"Check {argument_names.device} and the GPU driver."
        ),
        Symptom.GPU_UNUSABLE: "HIP cannot use the GPU: update its driver.",
        Symptom.DENIED: "Windows denies this process AMD's package. Run the command once with --install-ep.",
        Symptom.UNKNOWN_OPTION: "Check the option's name.",
        Symptom.PART_WILL_NOT_LOAD: (
            "AMD's plugin cannot load a library that it needs. Keep all the package's files in one folder, and update "
            "the GPU driver. On Windows, --install-ep gets the package again."
        ),
        Symptom.NOT_A_PLUGIN: "It is not a plugin library for this system.",
        Symptom.WILL_NOT_LOAD: "Check that it is a plugin, and that the libraries it needs can be found.",
        Symptom.MODEL_TOO_NEW: f"{update_runtime()}. Or export the model with an older opset.",
        Symptom.NO_OPERATOR: "onnxruntime lacks this operator: export the model without it.",
        Symptom.DISK_FULL: "The disk is full: free some space, or choose another folder.",
        Symptom.NO_PERMISSION: "Get permission for that file, or choose another.",
        Symptom.MIGRAPHX_FAILED: (
            "MIGraphX could not compile, save or run it, and prints the cause on stderr. If that names an operator, "
            "export the model without it, or use the CPU provider."
        ),
        Symptom.GPU_AWAY: "The GPU is busy or out of reach: try again.",
        Symptom.OUT_OF_MEMORY: f"Memory ran out: free some, or use smaller sizes in {argument_names.dim}.",
        Symptom.PATH_NOT_ANSI: "The provider cannot open this path: move the model to one in ASCII.",
        Symptom.PROGRAM_MISSING: "Put the .mxr file beside the context model.",
        Symptom.SUBGRAPH_WEIGHTS: (
            f"Update to onnxruntime 1.31, as older ones cannot save a subgraph's weights: {change_runtime('>=1.31')}."
        ),
        Symptom.OPEN_SHAPES: no_context,
        Symptom.SEVERAL_PARTITIONS: no_context,
        Symptom.NODE_FAILED: (
            "If the model needs particular sizes or values, "
            f"give them with {argument_names.inputs} or {argument_names.dim}."
        ),
    }


def crash_beside_cpu(operators: Iterable[str]) -> str:
    return f"AMD's plugin can crash where the GPU feeds a node on the CPU: replace {', '.join(sorted(set(operators)))}"


def loop_cure(operators: Iterable[str]) -> str | None:
    for operator in sorted({"Loop", "Scan"}.intersection(operators)):
        return f"MIGraphX saves a {operator} wrongly. Export the model with it unrolled, or use the CPU provider."
    return None


def describe_exchange(names: list[str]) -> str:
    return (
        f"The outputs {' and '.join(map(repr, names))} come back under each other's names, cached or not: AMD's plugin "
        "can mix up their order. Export the model with one output, such as their Concat, or use the CPU provider."
    )


def update_runtime() -> str:
    return f"Update onnxruntime: {change_runtime(f'>{ort.__version__}')}"


def get_migraphx() -> str:
    """PyPI's projects that are named like AMD's plugin wheels are empty placeholders, so never advise those."""
    if sys.platform == "win32":
        return "With an AMD GPU, pass --install-ep, or give --ep-library the path of amdgpu-ep.dll"
    built_in = change_runtime("", "onnxruntime-migraphx")
    return f"With an AMD GPU and ROCm, give --ep-library the path of libamdgpu-ep.so, or {built_in}"


def try_directml(argument_names: ArgumentNames) -> str:
    return f"For DirectML, {change_runtime('', 'onnxruntime-directml')}, with {argument_names.provider} directml"


def change_runtime(versions: str, build: str | None = None) -> str:
    """What to run to get these versions of onnxruntime. Its builds overwrite one another, so keep to the one in use."""
    installed = getattr(ort, "package_name", None) or "onnxruntime"
    build = build or ("onnxruntime" if installed in DISCONTINUED else installed)
    if getattr(sys, "frozen", False):
        return f"build the application with {build}{versions}"
    if started_by_uv():  # it makes the environment anew, so pip has no effect
        return f'start it with `{uv()} run --with "{build}{versions}"`'
    python = shell_word(sys.executable)
    if importlib.util.find_spec("pip"):
        pip = f"& {python} -m pip" if sys.platform == "win32" and python != sys.executable else f"{python} -m pip"
        remove, add = f"{pip} uninstall -y", f"{pip} install"
    else:
        remove, add = f"{uv()} pip uninstall --python {python}", f"{uv()} pip install --python {python}"
    first = "" if build == installed else f"{remove} {installed}; "
    return f'run `{first}{add} "{build}{versions}"`'


def store_python() -> str | None:
    """Windows ML does not serve the Microsoft Store's Python, and an environment that is made from it is no better."""
    if "WindowsApps" not in sys.base_prefix:
        return None
    cure = "Run `winget install Python.Python.3.13`, and start it with `py -3.13`"
    if started_by_uv():
        cure = f"Start it with `{uv()} run --managed-python`"
    return f"This Python is the Microsoft Store's, which Windows ML does not support. {cure}."


def started_by_uv() -> bool:
    return "UV" in os.environ


def uv() -> str:
    return "uv" if shutil.which("uv") else "python -m uv"


def shell_word(text: str) -> str:
    """Quoted for PowerShell on Windows, and for a POSIX shell elsewhere."""
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w:.\\-]+", text) else "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"
