"""Reading a model: its inputs and its external data, through onnx."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mxr_cache.dataflow import downstream_of_random, is_data_shaped, varying_tensors, walk
from mxr_cache.errors import UserError, Words

PROTOBUF_LIMIT = 2 * 2**30
PASS_INDICES_ON = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# The numpy type of each ONNX element type that has one, by its number.
DTYPES = dict(enumerate(("f4", "u1", "i1", "u2", "i2", "i4", "i8", "U", "?", "f2", "f8", "u4", "u8", "c8", "c16"), 1))
FLOAT16 = 10


class Input(NamedTuple):
    name: str
    dtype: str  # empty if numpy has none
    dims: tuple[int | str | None, ...] | None  # a size, a name or neither; None if even the rank is unknown
    rows: int = 0  # of the table that it indexes
    required: bool = True


@dataclass(frozen=True)
class Model:
    path: Path
    inputs: tuple[Input, ...]
    beyond_numpy: tuple[str, ...]  # why the command cannot feed or compare it
    operators: frozenset[str]
    data: tuple[str, ...]  # its external-data files
    size: int  # bytes, with those
    half: bool  # it computes in fp16, whatever it returns
    twin_branches: bool  # two subgraphs give a tensor the same name
    data_shaped: bool  # the values of the inputs can decide a tensor's shape
    random_outputs: frozenset[str]
    constant_outputs: frozenset[str]  # no input's values reach them, as with anchors
    compiled_by: str  # in a context model: the provider, and the files that hold its programs
    programs: tuple[str, ...]

    @property
    def dim_names(self) -> list[str]:
        return list(dict.fromkeys(dim for spec in self.inputs for dim in spec.dims or () if isinstance(dim, str)))


def check_model_file(path: Path, role: str = "The model") -> bytes:
    """Name the usual things that are found in a model's place. Returns the file's first bytes."""
    try:
        with open(path, "rb") as file:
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


def parse_model(path: Path) -> Any:
    import onnx  # slow, so a cache hit never comes here
    from google.protobuf.message import DecodeError

    if check_model_file(path)[4:8] == b"ORTM":
        raise UserError(f"The model {path} is in ORT format. Give the ONNX file that it was converted from.")
    proto = onnx.ModelProto()
    if path.stat().st_size < PROTOBUF_LIMIT:
        with suppress(DecodeError):
            proto = onnx.load(path, "protobuf", load_external_data=False)
    if not (proto.graph.output and proto.opset_import):
        raise UserError(f"The model {path} is cut short, or is not an ONNX file. Download or export it again.")
    if any(isinstance(value.name, bytes) for value in (*proto.graph.input, *proto.graph.output)):
        raise UserError(f"The model {path} has an input or output whose name is not UTF-8. Export it again.")
    return proto


def read_model(path: Path, data_folder: Path | None = None) -> Model:
    proto = parse_model(path)
    nodes = list(walk(node for body in (proto.graph, *proto.functions) for node in body.node))
    attributes = [a for node in nodes for a in node.attribute] + [a for f in proto.functions for a in f.attribute_proto]
    subgraphs = [graph for a in attributes for graph in (a.g, *a.graphs)]
    tensors = all_tensors([proto.graph, *subgraphs], attributes)
    data = external_data(path, data_folder or path.parent, tensors)
    types = {tensor.data_type for tensor in tensors} | {a.i for a in attributes if a.name == "to"}
    branch_names = Counter(name for graph in subgraphs for node in graph.node for name in node.output if name)
    inputs, outputs = read_inputs(proto), frozenset(value.name for value in proto.graph.output)
    varying = varying_tensors(proto.graph, {spec.name for spec in inputs})
    data_shaped = is_data_shaped(proto, varying)
    contexts = [{a.name: a for a in node.attribute} for node in nodes if node.op_type == "EPContext"]
    apart = [c for c in contexts if {"embed_mode", "ep_cache_context"} <= c.keys() and not c["embed_mode"].i]
    return Model(
        path=path,
        inputs=inputs,
        beyond_numpy=tuple(beyond_numpy(proto.graph, inputs)),
        operators=frozenset(str(node.op_type) for node in nodes),
        data=data,
        size=path.stat().st_size + sum(((data_folder or path.parent) / name).stat().st_size for name in data),
        half=FLOAT16 in types,
        twin_branches=max(branch_names.values(), default=0) > 1,
        data_shaped=data_shaped,
        random_outputs=outputs & downstream_of_random(proto.graph.node),
        constant_outputs=frozenset() if data_shaped else outputs - varying,
        compiled_by=next((c["source"].s.decode(errors="replace") for c in contexts if "source" in c), ""),
        programs=tuple(c["ep_cache_context"].s.decode(errors="replace") for c in apart),
    )


def read_source_model(path: Path, data_folder: Path | None = None) -> Model:
    model = None if path.suffix.lower() == ".mxr" else read_model(path, data_folder)
    if model is None or "EPContext" in model.operators:
        raise UserError(
            f"{path} is already compiled. Give the original ONNX file as the model; --check-cache audits a context "
            "model, or a folder of .mxr files, against it."
        )
    return model


def all_tensors(graphs: list[Any], attributes: list[Any]) -> list[Any]:
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += [tensor for a in attributes for tensor in (a.sparse_tensor, *a.sparse_tensors)]
    dense = [tensor for graph in graphs for tensor in graph.initializer]
    dense += [tensor for a in attributes for tensor in (a.t, *a.tensors)]
    return dense + [part for tensor in sparse for part in (tensor.values, tensor.indices)]


def external_data(model: Path, folder: Path, tensors: list[Any]) -> tuple[str, ...]:
    """The names of the files in the folder that hold weights. Each must be there, and whole."""
    ends: dict[str, int] = {}
    for tensor in tensors:
        if tensor.data_location == tensor.EXTERNAL:
            facts = {entry.key: entry.value for entry in tensor.external_data}
            name = facts.get("location", "")
            if isinstance(name, bytes) or "\0" in name:
                raise UserError(f"The external data's name {name!r} is not a UTF-8 file name. Export the model again.")
            end = sum(int(facts[key]) for key in ("offset", "length") if str(facts.get(key)).isdecimal())
            ends[name] = max(end, ends.get(name, 0))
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
    return tuple(sorted(ends))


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
        elif node.op_type in PASS_INDICES_ON and node.input and rows.keys() & node.output[:1]:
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


def check_dims(model: Model, dims: Mapping[str, int], words: Words) -> None:
    """onnxruntime would pin a name that the model lacks, to no effect."""
    for name in dims:
        if name not in model.dim_names:
            names = ", ".join(model.dim_names) or "none"
            raise UserError(f"The model has no dimension '{name}' for {words.dim} to pin. Its symbolic ones: {names}.")
