"""Reading a model: its inputs, its outputs and its external data."""

import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mxr_cache.graph.dataflow import PASSES_VALUES_ON, downstream, is_random, jumps, quantizes, varying_tensors, walk
from mxr_cache.graph.limits import may_be_unfit
from mxr_cache.system.errors import UserError

PROTOBUF_LIMIT = 2 * 2**30
# The numpy type of each ONNX element type that has one, by its number.
DTYPES = dict(enumerate(("f4", "u1", "i1", "u2", "i2", "i4", "i8", "U", "?", "f2", "f8", "u4", "u8", "c8", "c16"), 1))
HALF_TYPES = {10, 16}  # float16 and bfloat16
# How a tensor's entry {key: "location", value: NAME} begins in the file, up to and with the length of NAME.
LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?)([\x00-\x7f])")
SCAN_BYTES, LONGEST_LOCATION = 2**19, 2**14 + 16  # a block that fits the processor's cache, and its overlap
ModelFile = Path | bytes  # a model's path, or its content


class NodeArg(NamedTuple):
    """An input or output as get_inputs() describes it. onnxruntime's own would keep its session in memory."""

    name: str
    type: str
    shape: list[int | str | None]


class Signature(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]

    @classmethod
    def of(cls, session: Any) -> "Signature":
        sides = session.get_inputs(), session.get_outputs()
        return cls(*([NodeArg(arg.name, arg.type, arg.shape) for arg in side] for side in sides))

    def pinned(self, dims: Mapping[Any, int]) -> "Signature":
        def pin(arg: NodeArg) -> NodeArg:
            return arg._replace(shape=[dims.get(dim, dim) for dim in arg.shape])

        return Signature(list(map(pin, self.inputs)), list(map(pin, self.outputs)))

    @property
    def dim_names(self) -> list[str]:
        return list(dict.fromkeys(dim for arg in self.inputs for dim in arg.shape if isinstance(dim, str)))


class Input(NamedTuple):
    name: str
    dtype: str  # empty if numpy has none
    dims: tuple[int | str | None, ...] | None  # a size, a name or neither; None if even the rank is unknown
    rows: int = 0  # of the table that it indexes
    required: bool = True


@dataclass(frozen=True)
class Model:
    signature: Signature
    inputs: tuple[Input, ...]
    beyond_numpy: tuple[str, ...]  # why the command cannot feed or compare it
    operators: frozenset[str]
    data: tuple[str, ...]  # its external-data files
    size: int  # bytes, with those
    half: bool  # it computes in fp16, whatever it returns
    twin_branches: bool  # two subgraphs give a tensor the same name
    may_be_unfit: bool  # it may draw random numbers, or have a size that the inputs' values decide
    random_outputs: frozenset[str]
    quantized_outputs: frozenset[str]
    jumping_outputs: frozenset[str]  # fed by an operator such as ArgMax or Round
    constant_outputs: frozenset[str]  # no input's values reach them, as with anchors
    compiled_by: str  # in a context model: the provider, and the files that hold its programs
    programs: tuple[str, ...]

    @property
    def dim_names(self) -> list[str]:
        return list(dict.fromkeys(dim for spec in self.inputs for dim in spec.dims or () if isinstance(dim, str)))


def describe_model(model: ModelFile) -> str:
    return str(model) if isinstance(model, Path) else f"given as {len(model)} bytes"


def check_model_file(model: ModelFile, role: str = "The model") -> bytes:
    """Name the usual things that are found in a model's place. Returns the first bytes."""
    path = describe_model(model)
    try:
        with open(model, "rb") if isinstance(model, Path) else io.BytesIO(model) as file:
            head = file.read(64)
    except OSError as error:
        raise UserError(f"{role} {path} cannot be read: {error.strerror}. Check the path.") from error
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise UserError(f"{role} {path} is empty. Download or export it again.")
    if text.startswith(b"version https://git-lfs"):
        raise UserError(f"{role} {path} is a Git LFS pointer. Run `git lfs pull` to get the file itself.")
    if text.startswith((b"<!doctype html", b"<html")):
        raise UserError(f"{role} {path} is an HTML page. Download the raw file instead.")
    return head


def external_data_names(model: Path) -> list[str]:
    """The files beside the model that it names as external data. Quicker than importing onnx to parse it."""
    names = []
    with open(model, "rb") as file:
        for start in range(0, model.stat().st_size, SCAN_BYTES):
            file.seek(start)
            content = file.read(SCAN_BYTES + LONGEST_LOCATION)
            for found in LOCATION.finditer(content, 0, SCAN_BYTES + 16):
                low, high = found[1], found[2][0]
                length = low[0] - 128 + 128 * high if low else high  # a protobuf varint
                names.append(content[found.end() : found.end() + length].decode(errors="replace"))
    inside = (name for name in names if not Path(name).anchor and ".." not in Path(name).parts)
    return [name for name in dict.fromkeys(inside) if os.path.isfile(model.parent / name)]


def parse_model(model: ModelFile) -> Any:
    import onnx  # slow, so a cache hit never comes here
    from google.protobuf.message import DecodeError

    path = describe_model(model)
    if check_model_file(model)[4:8] == b"ORTM":
        raise UserError(f"The model {path} is in ORT format. Give the ONNX file that it was converted from.")
    proto = onnx.ModelProto()
    if size_of(model) < PROTOBUF_LIMIT:
        with suppress(DecodeError):
            proto = onnx.ModelProto.FromString(model.read_bytes() if isinstance(model, Path) else model)
    if not (proto.graph.output and proto.opset_import):
        raise UserError(f"The model {path} is cut short, or is not an ONNX file. Download or export it again.")
    if any(isinstance(value.name, bytes) for value in (*proto.graph.input, *proto.graph.output)):
        raise UserError(f"The model {path} has an input or output whose name is not UTF-8. Export it again.")
    return proto


def size_of(model: ModelFile) -> int:
    return model.stat().st_size if isinstance(model, Path) else len(model)


def read_model(model: ModelFile, data_folder: Path | None = None) -> Model:
    proto = parse_model(model)
    nodes = list(walk(node for body in (proto.graph, *proto.functions) for node in body.node))
    attributes = [a for node in nodes for a in node.attribute] + [a for f in proto.functions for a in f.attribute_proto]
    subgraphs = [graph for a in attributes for graph in (a.g, *a.graphs)]
    tensors = all_tensors([proto.graph, *subgraphs], attributes)
    data = external_data(model, data_folder, tensors)
    types = {tensor.data_type for tensor in tensors} | {a.i for a in attributes if a.name == "to"}
    types |= {value.type.tensor_type.elem_type for value in proto.graph.input}
    branch_names = Counter(name for graph in subgraphs for node in graph.node for name in node.output if name)
    inputs, outputs = read_inputs(proto), frozenset(value.name for value in proto.graph.output)
    varying = varying_tensors(proto, {spec.name for spec in inputs})
    signature = read_signature(proto.graph)
    is_doubtful = may_be_unfit(proto, {arg.name for arg in signature.inputs})
    contexts = [{a.name: a for a in node.attribute} for node in nodes if node.op_type == "EPContext"]
    apart = [c for c in contexts if {"embed_mode", "ep_cache_context"} <= c.keys() and not c["embed_mode"].i]
    return Model(
        signature=signature,
        inputs=inputs,
        beyond_numpy=tuple(beyond_numpy(proto.graph, inputs)),
        operators=frozenset(str(node.op_type) for node in nodes),
        data=tuple(data),
        size=sum(map(size_of, [model, *data.values()])),
        half=bool(HALF_TYPES & types),
        twin_branches=max(branch_names.values(), default=0) > 1,
        may_be_unfit=is_doubtful,
        random_outputs=outputs & downstream(proto, is_random),
        quantized_outputs=outputs & downstream(proto, quantizes),
        jumping_outputs=outputs & downstream(proto, jumps),
        constant_outputs=frozenset() if is_doubtful else outputs - varying,
        compiled_by=next((c["source"].s.decode(errors="replace") for c in contexts if "source" in c), ""),
        programs=tuple(c["ep_cache_context"].s.decode(errors="replace") for c in apart),
    )


def read_source_model(file: ModelFile, data_folder: Path | None = None) -> Model:
    is_program = isinstance(file, Path) and file.suffix.lower() == ".mxr"
    model = None if is_program else read_model(file, data_folder)
    if model is None or "EPContext" in model.operators:
        raise UserError(
            f"The model {describe_model(file)} is already compiled. Give the original ONNX file as the model; "
            "--check-cache audits a context model, or a folder of .mxr files, against it."
        )
    return model


def all_tensors(graphs: list[Any], attributes: list[Any]) -> list[Any]:
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += [tensor for a in attributes for tensor in (a.sparse_tensor, *a.sparse_tensors)]
    dense = [tensor for graph in graphs for tensor in graph.initializer]
    dense += [tensor for a in attributes for tensor in (a.t, *a.tensors)]
    return dense + [part for tensor in sparse for part in (tensor.values, tensor.indices)]


def external_data(model: ModelFile, data_folder: Path | None, tensors: list[Any]) -> dict[str, Path]:
    """The files that hold weights, by name. Each must be there, and whole."""
    ends: dict[str, int] = {}
    for tensor in tensors:
        if tensor.data_location == tensor.EXTERNAL:
            facts = {entry.key: entry.value for entry in tensor.external_data}
            name = facts.get("location", "")
            if isinstance(name, bytes) or "\0" in name:
                raise UserError(f"The external data's name {name!r} is not a UTF-8 file name. Export the model again.")
            end = sum(int(facts[key]) for key in ("offset", "length") if str(facts.get(key)).isdecimal())
            ends[name] = max(end, ends.get(name, 0))
    if not ends:
        return {}
    if not isinstance(model, Path):
        raise UserError(f"The model's bytes name external data ({min(ends)}). Give the model's path instead.")
    folder = data_folder or model.parent
    homes = (folder.resolve(), model.resolve().parent)  # download caches link a model and its data alike
    for name, end in ends.items():
        file = folder / name
        target = Path(os.path.realpath(file))
        if Path(name).anchor or ".." in Path(name).parts or not any(map(target.is_relative_to, homes)):
            raise UserError(f"The external data {name} lies outside the model's folder. Save it beside the model.")
        if not os.path.lexists(file):
            raise UserError(f"The model's external data {file} is missing. Copy it there.")
        check_model_file(file, "The model's external data")
        if file.stat().st_size < end:
            raise UserError(f"The model's external data {file} is cut short. Download or export it again.")
    return {name: folder / name for name in sorted(ends)}


def read_signature(graph: Any) -> Signature:
    def describe(value: Any) -> NodeArg:
        return NodeArg(value.name, type_name(value.type), list(map(read_dim, value.type.tensor_type.shape.dim)))

    weights = {tensor.name for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))}
    inputs = [value for value in graph.input if value.name not in weights]
    return Signature(list(map(describe, inputs)), list(map(describe, graph.output)))


def type_name(kind: Any) -> str:
    """In onnxruntime's spelling, such as seq(tensor(float))."""
    from onnx import TensorProto

    form = kind.WhichOneof("value") or "tensor_type"
    inner = getattr(kind, form)
    if form.endswith("tensor_type"):
        return f"{form.removesuffix('_type')}({TensorProto.DataType.Name(inner.elem_type).lower()})"
    if form == "map_type":
        return f"map({TensorProto.DataType.Name(inner.key_type).lower()},{type_name(inner.value_type)})"
    return f"{'seq' if form == 'sequence_type' else 'optional'}({type_name(inner.elem_type)})"


def read_inputs(proto: Any) -> tuple[Input, ...]:
    graph, inputs = proto.graph, []
    weights = {t.name: t.dims for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    rows = table_sizes(graph, weights)
    for value in graph.input:
        if value.name in weights and proto.ir_version < 4:  # old files list all their weights as inputs
            continue
        optional = value.type.HasField("optional_type")
        tensor = (value.type.optional_type.elem_type if optional else value.type).tensor_type
        dims = tuple(map(read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None
        required = not optional and value.name not in weights
        inputs.append(Input(value.name, DTYPES.get(tensor.elem_type, ""), dims, rows.get(value.name, 0), required))
    return tuple(inputs)


def read_dim(dim: Any) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return dim.dim_param if dim.dim_param and isinstance(dim.dim_param, str) else None


def table_sizes(graph: Any, weights: dict[str, Any]) -> dict[str, int]:
    """Follow each index back from its table, so that the input which it comes from can get valid values."""
    rows: dict[str, int] = {}
    for node in reversed(graph.node):
        if node.op_type == "Gather" and len(node.input) == 2 and weights.get(node.input[0]):
            shape, axis = weights[node.input[0]], next((a.i for a in node.attribute if a.name == "axis"), 0)
            index, count = node.input[1], shape[axis % len(shape)]
        elif node.op_type in PASSES_VALUES_ON and node.input and rows.keys() & node.output[:1]:
            index, count = node.input[0], rows[node.output[0]]
        else:
            continue
        rows[index] = min(count, rows.get(index, count))
    return rows


def beyond_numpy(graph: Any, inputs: tuple[Input, ...]) -> Iterator[str]:
    unfit = {spec.name for spec in inputs if spec.required and not spec.dtype}
    unfit |= {value.name for value in graph.output if value.type.tensor_type.elem_type not in (0, *DTYPES)}
    for value in (*graph.input, *graph.output):
        form = (value.type.WhichOneof("value") or "tensor").removesuffix("_type")
        if value.name in unfit and form == "tensor":
            yield f"'{value.name}' is not a tensor that numpy can hold. Export it as float32."
        elif value.name in unfit:
            yield f"The input '{value.name}' is a {form}, and only tensors can be fed here. Export it as tensors."


def check_dims(known: list[str], names: Iterable[str], argument: str) -> None:
    """onnxruntime would pin a name that the model lacks, to no effect."""
    for name in names:
        if name not in known:
            symbolic = ", ".join(known) or "none"
            raise UserError(
                f"The model has no dimension '{name}' for {argument} to set. Its symbolic ones: {symbolic}."
            )
