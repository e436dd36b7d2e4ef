"""What a compiled program cannot compute: it has fixed sizes, and no source of chance. The graph shows which nodes."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mxr_cache.graph.dataflow import is_random, reads, subgraphs, walk

NodeId = tuple[str, str]  # a node's name, which may be empty, and its operator
# For each operator, the inputs whose values decide the size of its outputs.
SIZED_BY = {
    re.compile("NonZero|Unique|NonMaxSuppression|Range|ConstantOfShape|StringSplit|StringNormalizer"): slice(None),
    re.compile("ImageDecoder|Tokenizer|(Hann|Hamming|Blackman)Window|MelWeightMatrix|BeamSearch|GreedySearch"): slice(
        None
    ),
    re.compile("Compress|Reshape|Expand|Tile|Slice|TopK|Upsample|Split|SplitToSequence|Squeeze|Unsqueeze"): slice(
        1, None
    ),
    re.compile("Reduce.*|Resize|AffineGrid|CenterCropPad|Col2Im|DFT"): slice(1, None),
    re.compile("Pad|STFT"): slice(1, None, 2),
    re.compile("OneHot|SequenceAt|SequenceErase"): slice(1, 2),
    re.compile("MaxUnpool|SequenceInsert"): slice(2, 3),
    re.compile("Loop"): slice(2),
}
COUNTERS = {"Loop": 2}  # how many of a body's first inputs carry no data


class Unfit(NamedTuple):
    """The nodes of a model that MIGraphX must not get."""

    reasons: dict[NodeId, str]
    known: frozenset[NodeId] = frozenset()  # all the model's nodes

    def refusal(self, on_provider: Set[NodeId], on_cpu: Set[NodeId]) -> str | None:
        """onnxruntime fuses nodes. If the provider has one that the model lacks, it may hold any that went missing."""
        suspects = on_provider if on_provider <= self.known else on_provider | (self.reasons.keys() - on_cpu)
        return next((reason for node, reason in self.reasons.items() if node in suspects), None)


def chance_reason(operator: str) -> str:
    return (
        f"MIGraphX cannot compute {operator}: it draws the numbers once, and repeats them at every run. "
        "Export the model with the random numbers as an input, or use the CPU provider."
    )


def size_reason(operator: str) -> str:
    return (
        f"MIGraphX cannot compute this model: the inputs' values decide the size of what {operator} gives, and a "
        f"compiled program has fixed sizes. Export the model up to {operator} and do the rest in Python, or use the "
        "CPU provider."
    )


@dataclass
class Tracer:
    """Follows the inputs' values through a graph, and the sizes that they decide."""

    varying: set[str]  # tensors whose values follow from the inputs' values, or from chance
    fixed_sizes: Mapping[str, list[int]] | None = None  # what shape inference found, if it has been run
    sized_by: dict[str, str] = field(default_factory=dict)  # tensors of varying size, and the operator at fault

    def trace(self, nodes: Sequence[Any]) -> Iterator[tuple[NodeId, str]]:
        """Each unfit node, and why."""
        for node in nodes:
            inputs, operator = reads(node), str(node.op_type)
            is_varying = not self.varying.isdisjoint(inputs)
            for body in subgraphs(node) if is_varying else ():
                self.varying.update(value.name for value in body.input[COUNTERS.get(operator, 0) :])
            inner = [unfit for body in subgraphs(node) for unfit in self.trace(body.node)]
            inputs.update(value.name for body in subgraphs(node) for value in body.output)
            inherited = next((self.sized_by[name] for name in sorted(inputs) if name in self.sized_by), None)
            cause = inherited or (operator if self.decides_size(node) else None)
            is_chance = is_random(node) or (operator == "Dropout" and self.may_train(node))
            if cause or is_chance or inner:
                yield from inner
                reason = chance_reason(operator) if is_chance else size_reason(cause) if cause else inner[0][1]
                yield (str(node.name), operator), reason
            if cause or is_chance or inner or (is_varying and operator not in ("Shape", "Size")):
                self.varying.update(filter(None, node.output))
            if cause:
                self.sized_by |= {name: cause for name in node.output if name not in (self.fixed_sizes or ())}

    def decides_size(self, node: Any) -> bool:
        if node.op_type == "If":
            return node.input[0] in self.varying and self.branches_differ(node)
        deciding = [
            name
            for pattern, part in SIZED_BY.items()
            if pattern.fullmatch(str(node.op_type))
            for name in node.input[part]
        ]
        if node.op_type == "Loop":  # its body can end it too
            deciding += [body.output[0].name for body in subgraphs(node)]
        return not self.varying.isdisjoint(deciding)

    def branches_differ(self, node: Any) -> bool:
        """Where inference cannot tell, MIGraphX can: it refuses an If whose branches give other sizes."""
        if self.fixed_sizes is None:
            return True
        sizes = [[self.fixed_sizes.get(value.name) for value in body.output] for body in subgraphs(node)]
        return any(None not in pair and pair[0] != pair[1] for pair in zip(*sizes, strict=False))

    def may_train(self, dropout: Any) -> bool:
        """Only then does it drop values at random. A constant `training_mode` is False in any export for inference."""
        return not self.varying.isdisjoint(dropout.input[2:])


def may_be_unfit(proto: Any, inputs: Set[str]) -> bool:
    """A quick look, with no shape inference. A function may hide anything."""
    return bool(proto.functions) or any(Tracer(set(inputs)).trace(proto.graph.node))


def find_unfit(proto: Any, shapes: Mapping[str, Sequence[int]]) -> Unfit:
    """For inputs of these shapes. It changes `proto`."""
    import onnx.inliner

    known = frozenset((str(node.name), str(node.op_type)) for node in walk(proto.graph.node))
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto, convert_version=True)
    tracer = Tracer(set(shapes), infer_sizes(proto, shapes))
    return Unfit(dict(tracer.trace(proto.graph.node)), known)


def infer_sizes(proto: Any, shapes: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    """The tensors whose shapes follow from the inputs' shapes. What the model declares may be one traced run's."""
    import onnx.shape_inference

    for graph in graphs_of(proto):
        del graph.value_info[:]
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in proto.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            dim.dim_value = size
    try:
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    tensors = [(v.name, v.type.tensor_type) for graph in graphs_of(proto) for v in (*graph.value_info, *graph.output)]
    return {
        name: [dim.dim_value for dim in tensor.shape.dim]
        for name, tensor in tensors
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    }


def graphs_of(proto: Any) -> list[Any]:
    return [proto.graph, *(graph for node in walk(proto.graph.node) for graph in subgraphs(node))]
