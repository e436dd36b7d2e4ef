"""A stand-in for AMD's plugin, the built-in MIGraphX provider and DirectML. It computes on the CPU provider.

A "library" is a text file that begins with MARK; its name says whether it is amdgpu-ep or the back end alone. A
"program" is the model with its weights inside. test_amd_behaviour.py holds the caching behaviour to the real plugin's.

    STANDIN_LOG          a file that gains a line at each compile and load
    STANDIN_ARCH         the GPU architecture; default gfx1100
    STANDIN_MXR_VERSION  MIGraphX refuses a program of another version; default 1
    STANDIN_UNSUPPORTED  operators that stay on the CPU, with commas between them
    STANDIN_BUILT_IN     the name of a built-in provider to offer
    STANDIN_FIRST_RUN    fixed shapes too compile, or load, at the first run, as in AMD's later source
    STANDIN_COMPILE_BURN the seconds for which each compile keeps a core busy
    STANDIN_FAULT        see standin_faults.py

standin_migraphx.py has the ways of real MIGraphX. standin_machine.py has the switches for the GPUs and the release,
and standin_windows.py those for Windows.
"""

import ctypes
import hashlib
import importlib.util
import itertools
import os
import re
import tempfile
import threading
import time
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import standin_machine as machine
import standin_migraphx as migraphx
import standin_windows
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail, Fail, InvalidArgument
from standin_faults import fault
from standin_machine import getenv
from standin_migraphx import FAILED_CALL

MARK = "AMD stand-in"
CPU = "CPUExecutionProvider"
RealSession, RealSettings = ort.InferenceSession, ort.SessionOptions
open_real = RealSession.__init__  # from before any enable(), which must not see how the stand-in computes
SHARED = {"device_id", "cache_dir", "disable_caching", "force_recompile", "exhaustive_tune", "cpu_control_flow"}
CONTEXT = {"ep.context_enable", "ep.context_file_path", "ep.context_embed_mode"}
BACKEND = SHARED | CONTEXT | {"fp16_enable", "dump_subgraphs"}
VARIABLES = {
    "ORT_MIGRAPHX_CPU_CONTROL_FLOW": "cpu_control_flow",
    "ORT_MIGRAPHX_CACHE_DIR": "cache_dir",
    "ORT_MIGRAPHX_COMPILE_BATCHES": "compile_batches",
    "ORT_MIGRAPHX_FP16_ENABLE": "fp16_enable",
    "ORT_MIGRAPHX_FORCE_RECOMPILE": "force_recompile",
    "ORT_MIGRAPHX_DISABLE_COMPILED_MODEL_CACHING": "disable_caching",
}


@cache
def schema():
    file = Path(importlib.util.find_spec("onnx").origin).with_name("onnx_ml_pb2.py")  # `import onnx` is slow
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", file))
    module.__spec__.loader.exec_module(module)
    return module


def event(name):
    if log := os.environ.get("STANDIN_LOG"):
        with open(log, "a") as file:
            file.write(name + "\n")
    return fault(name)


def arch():
    return os.environ.get("STANDIN_ARCH", "gfx1100")


def magic():
    return b"MXR" + os.environ.get("STANDIN_MXR_VERSION", "1").encode()


def short_hash(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def through_code_page(text):
    """On Windows, a UTF-8 string is taken for ANSI."""
    return text.encode().decode("mbcs", "replace") if os.name == "nt" else text


def stream_path(text, what):
    """What `stream >> path` makes of the text."""
    if quoted := re.fullmatch(r'"((?:[^"\\]|\\.)*)"', text, re.DOTALL):
        return re.sub(r"\\(.)", r"\1", quoted[1], flags=re.DOTALL)
    if re.search(r'[ \t\n\v\f\r]|^"', text):
        raise Fail(f"Failed to parse {what}: {text}")
    return text


def refuse_unknown(options, known):
    for key in options.keys() - known:
        raise Fail(f'Unknown provider option: "{key}".')


def plugin_options(device, given, config):
    options = dict(given)
    if device.umbrella:
        refuse_unknown(options, SHARED | {"profile"})
        if "cache_dir" in options:
            options["cache_dir"] = stream_path(options["cache_dir"], 'provider option "cache_dir"')
    else:
        refuse_unknown(options, BACKEND)
    prefix = "ep.migraphx." if device.umbrella else f"ep.{device.ep_name.lower()}."
    entries = {key.removeprefix(prefix): value for key, value in config.items() if key.startswith("ep.")}
    refuse_unknown(entries, BACKEND)
    options = entries | options
    for key in {"cache_dir", "ep.context_file_path"} & options.keys():
        options[key] = through_code_page(options[key])
    if "ep.context_file_path" in options:
        options["ep.context_file_path"] = stream_path(options["ep.context_file_path"], "provider option")
    for variable, key in VARIABLES.items():
        if value := getenv(variable).strip(" \"'"):
            options[key] = stream_path(value, "environment variable")
    return options


def built_in_options(given):
    refuse_unknown(given, {"device_id", "migraphx_model_cache_dir", "migraphx_fp16_enable"})
    folder = getenv("ORT_MIGRAPHX_MODEL_CACHE_PATH") or given.get("migraphx_model_cache_dir", "")
    return {"cache_dir": folder, "fp16_enable": given.get("migraphx_fp16_enable", "0")}


def inline_external_data(message, folder):
    if message.DESCRIPTOR.name != "TensorProto":
        for field, value in message.ListFields():
            if field.message_type:
                for item in [value] if hasattr(value, "ListFields") else value:
                    inline_external_data(item, folder)
    elif message.data_location == message.EXTERNAL:
        facts = {entry.key: entry.value for entry in message.external_data}
        with open(folder / facts["location"], "rb") as file:
            file.seek(int(facts.get("offset", 0)))
            message.raw_data = file.read(int(facts.get("length", -1)))
        message.ClearField("external_data")
        message.ClearField("data_location")


def cpu_settings(dims=()):
    settings = RealSettings()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = 1
    for name, size in dict(dims).items():
        settings.add_free_dimension_override_by_name(name, size)
    return settings


class Program:
    """Its file has a version and a length but no checksum, so a flipped bit can go unnoticed."""

    def __init__(self, blob, drift=False):
        if blob[:4] != magic() or int.from_bytes(blob[5:13], "little") != len(blob) - 13:
            raise ValueError("not a whole program")
        self.blob, self.half, self.drift = blob, blob[4] == 1, drift
        self.model = schema().ModelProto.FromString(blob[13:])
        self.session, self.was_loaded = None, False

    @classmethod
    def compile(cls, proto, folder, shapes, half):
        is_trial = proto.graph.name == "trial"  # the script's tiny model is counted apart
        drift, model = event("trial" if is_trial else "compile"), schema().ModelProto()
        model.CopyFrom(proto)
        end = time.thread_time() + (0 if is_trial else float(os.environ.get("STANDIN_COMPILE_BURN", 0)))
        while time.thread_time() < end:
            pass
        try:
            inline_external_data(model, folder)
        except OSError:
            raise EPFail(FAILED_CALL) from None
        for value in model.graph.input:
            for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
                dim.dim_value = size
        del model.graph.value_info[:]
        migraphx.parse(model)
        body = model.SerializeToString()
        return cls(magic() + bytes([half]) + len(body).to_bytes(8, "little") + body, drift)

    @classmethod
    def load(cls, path):
        program = cls(Path(path).read_bytes())
        program.drift, program.was_loaded = event("load"), True
        return program

    def save(self, path):
        try:
            with open(path, "wb", buffering=0) as file:  # in place, and not atomic
                file.write(self.blob[: len(self.blob) // 2])
                fault("save")
                file.write(self.blob[len(self.blob) // 2 :])
        except OSError as error:
            migraphx.fail(error.strerror)

    def run(self, names, feed, cpu_nodes, drift):
        """`cpu_nodes` are no part of a real program, so they come from the session's own model."""
        if self.was_loaded:
            migraphx.run_loaded(self.model)
        if not self.session or migraphx.draws_once(self.model):
            for node in self.model.graph.node:
                if tuple(node.output) in cpu_nodes:
                    node.CopyFrom(cpu_nodes[tuple(node.output)])
            self.session = object.__new__(RealSession)
            open_real(self.session, self.model.SerializeToString(), cpu_settings(), [CPU], enable_fallback=0)
        drift = fault("run") or self.drift or drift
        if drift == "ignore_mask":
            feed, drift = {name: np.ones_like(x) if "mask" in name else x for name, x in feed.items()}, None
        outputs = self.session.run(names, feed)
        for index, name in enumerate(names or [value.name for value in self.model.graph.output]):
            if getattr(outputs[index], "shape", None) == () and not any(name in made for made in cpu_nodes):
                outputs[index] = outputs[index].reshape(1)  # MIGraphX has no scalars
        if drift == "exchange":
            return outputs[::-1]
        if callable(drift):
            return list(map(drift, outputs))
        for index, output in enumerate(outputs):
            if getattr(output, "dtype", None) == np.float32:
                output = output.astype(np.float16).astype(np.float32) if self.half else output
                outputs[index] = output * np.float32(1 + drift) if drift else output
        return outputs


class Settings(RealSettings):
    def __init__(self):
        super().__init__()
        self.config, self.dims, self.device, self.options = {}, {}, None, {}

    def add_session_config_entry(self, key, value):
        self.config[key] = value
        super().add_session_config_entry(key, value)

    def add_free_dimension_override_by_name(self, name, size):
        self.dims[name] = size
        super().add_free_dimension_override_by_name(name, size)

    def add_provider_for_devices(self, devices, options):
        if not isinstance(devices[0], SimpleNamespace):
            return super().add_provider_for_devices(devices, options)
        if len(devices) > 1:
            raise Fail("only supports selection for a single device")
        self.device, self.options = devices[0], options


class Session(RealSession):
    """Hands over to GpuSession when one of our providers is asked for."""

    def __new__(cls, model, sess_options=None, providers=None, provider_options=None, **keywords):
        name, options = (
            (providers[0] if isinstance(providers[0], tuple) else (providers[0], {})) if providers else (0, 0)
        )
        if getattr(sess_options, "device", None):
            name, options = sess_options.device.ep_name, sess_options.options
        elif name != os.environ.get("STANDIN_BUILT_IN"):
            fault("cpu session")
            return RealSession(model, sess_options, providers, provider_options, **keywords)
        try:
            return GpuSession(model, sess_options, name, options)
        except (Fail, EPFail):
            if keywords.get("enable_fallback", 1):
                return RealSession(model, providers=[CPU])
            raise


class GpuSession(RealSession):
    def __init__(self, model, settings, ep_name, given):
        self.source = model if isinstance(model, bytes) else str(model)
        self.path = path = Path() if isinstance(model, bytes) else Path(model)
        self.ep_name, self.entry, self.busy = ep_name, settings.device, threading.Lock()
        self.spoiled = False
        self.loaded = None, None  # the provider holds one program: its shapes, and itself
        if int(given.get("device_id", 0)) >= machine.hip_devices():
            raise Fail(f"Invalid device ID: {given['device_id']}")
        event(f"device {given.get('device_id', 0)}")
        self.gpu = machine.hip_order()[int(given.get("device_id", 0))]
        event(f"computing on adapter {self.gpu[0]}")
        if self.entry:
            event(f"{'umbrella' if self.entry.umbrella else 'backend'} on adapter {self.entry.adapter}")
        directml = ep_name == "DmlExecutionProvider"
        if settings.device:
            self.options = plugin_options(settings.device, given, settings.config)
            auto = self.options.get("profile", "auto") == "auto" and not re.match("gfx11[^7]|gfx12", arch())
            directml = settings.device.umbrella and (auto or self.options.get("profile") == "directx")
        else:
            self.options = {} if directml else built_in_options(given)
        if os.name == "nt":
            str(path).encode("mbcs")  # the provider converts it, and throws if it cannot
        try:
            self.proto = schema().ModelProto.FromString(model if isinstance(model, bytes) else path.read_bytes())
        except Exception:
            raise Fail("INVALID_PROTOBUF : Protobuf parsing failed") from None
        self.folder = "" if directml else self.options.get("cache_dir", "")
        if contexts := [node for node in self.proto.graph.node if node.op_type == "EPContext"]:
            self.open_context(contexts)
        else:
            self.open_model(settings)
        if directml and settings.config.get("ep.dml.enable_graph_serialization") == "true" and self.static:
            for index in range(0 if settings.config.get("ep.dml.disable_graph_fusion") == "1" else self.partitions):
                Path(path.stem).mkdir(exist_ok=True)
                Path(path.stem, f"Partition_{index}.bin").write_bytes(b"stand-in")

    def on(self, key):
        return self.options.get(key, "0").lower() in ("1", "true", "on", "enable", "enabled")

    def open_model(self, settings):
        shell = cpu_settings(settings.dims)
        shell.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        shell.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for key in settings.config.keys() & {"session.model_external_initializers_file_folder_path"}:
            shell.add_session_config_entry(key, settings.config[key])
        open_real(self, self.source, shell, providers=[CPU])
        unsupported = os.environ.get("STANDIN_UNSUPPORTED", "").split(",")
        runs = itertools.groupby(self.proto.graph.node, lambda node: node.op_type in unsupported)
        self.parts = [(CPU if on_cpu else self.ep_name, list(nodes)) for on_cpu, nodes in runs]
        self.partitions = sum(name != CPU for name, _ in self.parts)
        if self.entry and machine.is_old() and len(self.parts) > 1:
            for node in (nodes[0] for name, nodes in self.parts if name != CPU and len(nodes) == 1):
                raise Fail(f"Failed to find kernel for {node.op_type}(13). Kernel not found")
        if self.folder and self.on("cpu_control_flow"):
            share_programs_between_branches(self.proto)
        shapes = {value.name: value.shape for value in self.get_inputs()}
        for noted in self.proto.graph.value_info if self.parts[0][0] == CPU else ():  # it believes a stale one
            if noted.name == "scaled" and all(dim.dim_value for dim in noted.type.tensor_type.shape.dim):
                shapes["x"] = [dim.dim_value for dim in noted.type.tensor_type.shape.dim]
        self.static = all(shape and all(isinstance(dim, int) for dim in shape) for shape in shapes.values())
        self.static &= "Compress" not in unsupported  # what follows it has a shape that depends on the data
        names = [(list(node.input), list(node.output)) for node in self.proto.graph.node]
        self.graph_id = (self.path.name, shapes, names)  # neither weights, operators nor precision
        generate = self.on("ep.context_enable") and self.partitions
        if generate:
            context = Path(settings.config["ep.context_file_path"])
            if context.exists():
                raise Fail(f"Failed to generate EP context model since the file '{context}' exists already.")
            if not self.static and not machine.is_old():
                raise Fail("ep.context_enable is set but the graph has dynamic input shapes at compile time")
            self.folder = self.folder or os.path.dirname(self.options["ep.context_file_path"])
        if self.static and self.partitions and (generate or not os.environ.get("STANDIN_FIRST_RUN")):
            self.program_for(shapes)
        if generate:
            self.write_context(context, shapes)

    def file_names(self, shapes):
        lists = [list(shape) for _, shape in sorted(shapes.items())]
        if not self.entry and not self.static:  # the built-in provider: 0 for the first shape, then one dimension
            lists = [shape[:1] for shape in lists] if self.loaded[1] else 0
        graphs = [short_hash(self.graph_id, index) for index in range(self.partitions)]
        return [f"21000-{graph}-{short_hash(arch())[:8]}-{short_hash(lists)}.mxr" for graph in graphs]

    def program_for(self, shapes):
        shapes = {name: list(shape) for name, shape in shapes.items()}
        if shapes != self.loaded[0]:
            files = [self.folder and Path(self.folder, name) for name in self.file_names(shapes)]
            try:
                self.loaded = shapes, [self.load_or_compile(file, shapes) for file in files][-1]
            except Exception:
                self.spoiled = True  # the real plugin may now hold one shape's program under another's name
                raise
        return self.loaded[1]

    def load_or_compile(self, file, shapes):
        if self.on("dump_subgraphs"):
            Path("subgraph.onnx").write_bytes(self.proto.SerializeToString())
        if file and not self.on("force_recompile"):
            try:
                return Program.load(file)
            except Exception:
                pass
        lacks_kernels = machine.arch_of(self.gpu, arch()) == os.environ.get("STANDIN_NO_CONV")
        if lacks_kernels and {"Conv", "MatMul"} & {node.op_type for node in self.proto.graph.node}:
            raise EPFail(FAILED_CALL)
        program = Program.compile(self.proto, self.path.parent, shapes, self.on("fp16_enable"))
        if file and (not self.on("disable_caching") or self.on("ep.context_enable")):
            program.save(file)
        return program

    def write_context(self, path, shapes):
        model, embed = schema().ModelProto(ir_version=8), self.on("ep.context_embed_mode")
        if embed and not self.static:
            raise EPFail("failed to read MXR file for embedding: ./never written.mxr")
        model.opset_import.add(domain="com.microsoft", version=1)
        model.graph.input.extend(value for value in self.proto.graph.input if value.name in shapes)
        model.graph.output.extend(self.proto.graph.output)
        for name in self.file_names(shapes):
            name = name if self.static else "never written.mxr"
            node = model.graph.node.add(op_type="EPContext", domain="com.microsoft")
            node.attribute.add(name="embed_mode", i=int(embed))
            node.attribute.add(name="hardware_architecture", s=arch().encode())
            node.attribute.add(
                name="ep_cache_context", s=Path(self.folder, name).read_bytes() if embed else name.encode()
            )
            node.attribute.add(name="source", s=b"MIGraphXExecutionProvider")
        path.write_bytes(model.SerializeToString())

    def open_context(self, nodes):
        if len(nodes) > 1:
            raise Fail("EP set nodes that cannot be fused together")
        embed, built_for, payload, _ = (attribute.s or attribute.i for attribute in nodes[0].attribute)
        if built_for.decode() != arch():
            raise Fail(f"EP context binary was compiled for GPU architecture '{built_for.decode()}'")
        if embed:
            file = Path(tempfile.gettempdir(), "migraphx_ep_context_temp.mxr")
            file.write_bytes(payload)
        else:
            file = Path(self.folder or self.path.parent, payload.decode())
        if not file.exists():
            raise Fail(f"the MXR cache file does not exist: {file}")
        try:
            program = Program.load(file)
        except Exception:
            raise Fail(f"loading MXR file failed: {file}") from None
        finally:
            if embed:
                file.unlink()
        open_real(self, program.blob[13:], cpu_settings(), providers=[CPU])
        self.parts, self.partitions, self.program_for = [(self.ep_name, nodes)], 1, lambda _: program

    def compute(self, names, feed):
        if not self.partitions:
            return RealSession.run(self, names, feed)
        machine.check_memory(self.entry)
        drift = self.entry and fault(f"run on adapter {self.entry.adapter}")
        drift = drift or (getattr(self, "spoiled", False) and 0.5)
        feed = self.validated(names, feed)
        if not self.busy.acquire(blocking=False):
            raise Fail("stand-in: two threads ran at once, which can crash the real plugin")
        try:
            cpu_nodes = {tuple(node.output): node for name, nodes in self.parts if name == CPU for node in nodes}
            shapes = {name: [sum(map(len, x))] if isinstance(x, list) else np.shape(x) for name, x in feed.items()}
            if buckets := self.options.get("compile_batches"):
                return self.compute_padded(names, feed["x"], sorted(map(int, buckets.split(","))))
            if any(node.op_type == "Compress" for node in cpu_nodes.values()):
                shapes["compressed"] = [int(feed["mask"].sum())]
            program = self.program_for(shapes)
            if not self.entry and not self.static:  # the built-in provider runs whichever program it has loaded
                fixed = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in program.model.graph.input}
                feed = {name: np.resize(array, fixed[name]) for name, array in feed.items()}
            return program.run(names, feed, cpu_nodes, drift)
        finally:
            self.busy.release()

    def validated(self, names, feed):
        """What onnxruntime does before a provider sees the run."""
        self._validate_input(list(feed))
        known = {spec.name for spec in (*self.get_inputs(), *self.get_overridable_initializers())}
        if feed.keys() - known or set(names or ()) - {spec.name for spec in self.get_outputs()}:
            raise InvalidArgument("Invalid input name, or invalid output name")
        for spec in self.get_inputs():
            if not spec.type.startswith("tensor"):
                continue
            if isinstance(feed[spec.name], list):
                element = spec.type[len("tensor(") : -1]
                feed = feed | {spec.name: np.asarray(feed[spec.name], "float32" if element == "float" else element)}
            array = np.asarray(feed[spec.name])
            if spec.type == "tensor(float)" and array.dtype.kind != "f":
                raise InvalidArgument("Unexpected input data type")
            fits = (dim == size or not isinstance(dim, int) for dim, size in zip(spec.shape, array.shape, strict=True))
            if spec.shape and not (len(spec.shape) == array.ndim and all(fits)):
                raise InvalidArgument(f"Got invalid dimensions for input: {spec.name}")
        constants = {spec.name for spec in self.get_overridable_initializers()}  # MIGraphX has compiled them in
        return {name: value for name, value in feed.items() if name not in constants}

    def compute_padded(self, names, x, buckets):
        padded = np.resize(x, (next((size for size in buckets if size >= len(x)), len(x)), *x.shape[1:]))
        return [y[: len(x)] for y in self.program_for({"x": padded.shape}).run(names, {"x": padded}, {}, None)]

    def run(self, names, feed, run_options=None):
        return self.compute(names, feed)

    def run_with_ort_values(self, names, feed, run_options=None):
        outputs = self.compute(names, {name: value.numpy() for name, value in feed.items()})
        return list(map(ort.OrtValue.ortvalue_from_numpy, outputs))

    def get_providers(self):
        return [self.ep_name, CPU]

    def get_provider_graph_assignment_info(self):
        return [SimpleNamespace(ep_name=name, get_nodes=nodes.copy) for name, nodes in self.parts]

    def get_input_memory_infos(self):
        return [SimpleNamespace(name="Hip", device_id=0, device_vendor_id=0x1002)]

    def io_binding(self):
        return Binding(self)

    def run_with_iobinding(self, binding, run_options=None):
        drift = fault("bind") or (machine.release() == "2608" and 0.5)
        outputs = self.compute(None, binding.arrays)
        binding.results = [output * np.float32(1 + drift) if drift else output for output in outputs]


class Binding(ort.IOBinding):
    """Keeps the arrays in Python, where GpuSession can reach them."""

    def __init__(self, session):
        super().__init__(session)
        self.entry, self.arrays, self.results = getattr(session, "entry", None), {}, None

    def bind_cpu_input(self, name, array):
        machine.check_memory(self.entry)
        super().bind_cpu_input(name, array)
        self.arrays[name] = np.array(array)  # as on its way to the device

    def bind_ortvalue_input(self, name, value):
        super().bind_ortvalue_input(name, value)
        self.arrays[name] = value.numpy()

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        size = int(np.prod(shape)) * np.dtype(element_type).itemsize
        self.arrays[name] = np.frombuffer(ctypes.string_at(buffer_ptr, size), element_type).reshape(shape)

    def copy_outputs_to_cpu(self):
        return self.results or super().copy_outputs_to_cpu()


def share_programs_between_branches(model):
    for node in (node for node in model.graph.node if node.op_type == "If"):
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        if len({tuple(name for inner in graph.node for name in inner.output) for graph in branches.values()}) == 1:
            branches["else_branch"].CopyFrom(branches["then_branch"])


def install(put=setattr):
    """With monkeypatch.setattr as `put`, for one test."""
    machine.hip_order.cache_clear()
    real_register, real_devices = ort.register_execution_provider_library, ort.get_ep_devices
    real_available, registered = ort.get_available_providers, {}
    # A real library that an earlier test has registered stays in the process.
    hidden = {entry.ep_name for entry in real_devices()} & {"AMDGPUExecutionProvider", "MIGraphXExecutionProvider"}

    def devices():
        others = [entry for entry in real_devices() if entry.ep_name not in hidden]
        return [*others, *itertools.chain(*registered.values())]

    def register(name, path):
        with open(path, "rb") as file:
            if not file.read(64).startswith(MARK.encode()):
                return real_register(name, path)
        if name in registered:
            raise Fail(f"library is already registered under {name}")
        fault("register")
        standin_windows.on_register(path)
        registered[name] = machine.entries(name, path, arch())

    def on_host(make, leading):
        def wrapper(*arguments):
            if arguments[leading:] == ("gpu", 0, 0x1002):
                arguments = arguments[:leading]
            return make(*arguments)

        return staticmethod(wrapper)

    def available():
        return [*filter(None, [os.environ.get("STANDIN_BUILT_IN")]), *real_available()]

    put(ort, "register_execution_provider_library", register)
    put(ort, "get_ep_devices", devices)
    put(ort, "get_available_providers", available)
    put(ort, "SessionOptions", Settings)
    put(ort, "InferenceSession", Session)
    put(ort, "IOBinding", Binding)
    put(ort, "__version__", os.environ.get("STANDIN_ONNXRUNTIME", ort.__version__))
    put(ort.OrtValue, "ortvalue_from_numpy", on_host(ort.OrtValue.ortvalue_from_numpy, 1))
    put(ort.OrtValue, "ortvalue_from_shape_and_type", on_host(ort.OrtValue.ortvalue_from_shape_and_type, 2))
