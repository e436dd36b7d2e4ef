"""What flows where in an ONNX graph: which tensors an operator reaches, and which follow from the inputs' values."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

RANDOM_OPERATOR = re.compile("Random|Bernoulli|Multinomial")
QUANTIZING_OPERATOR = re.compile("(Dynamic)?Quantize|QLinear|QAttention|QGemm|MatMulNBits")
JUMPING_OPERATOR = re.compile("Arg(Max|Min)|TopK|Greater|Less|Equal|Round|Floor|Ceil|Sign|Hardmax|NonMaxSuppression")
INTEGER_TYPES = {2, 3, 4, 5, 6, 7, 9, 12, 13}  # ONNX's numbers for them, and for bool
PASSES_VALUES_ON = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


def walk(nodes: Iterable[Any]) -> Iterator[Any]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        yield from walk(inner for graph in subgraphs(node) for inner in graph.node)


def subgraphs(node: Any) -> list[Any]:
    return [graph for attribute in node.attribute for graph in (attribute.g, *attribute.graphs) if graph.output]


def reads(node: Any) -> set[str]:
    return {name for inner in walk([node]) for name in inner.input if name}


def is_random(node: Any) -> bool:
    return bool(RANDOM_OPERATOR.match(str(node.op_type)))


def quantizes(node: Any) -> bool:
    return bool(QUANTIZING_OPERATOR.match(str(node.op_type)))


def jumps(node: Any) -> bool:
    """Whether the last bit of an input can tip its output to another value."""
    truncates = node.op_type == "Cast" and any(a.name == "to" and a.i in INTEGER_TYPES for a in node.attribute)
    return truncates or bool(JUMPING_OPERATOR.match(str(node.op_type)))


def downstream(model: Any, is_source: Callable[[Any], bool]) -> set[str]:
    """The tensors that such nodes feed, also from within a subgraph or a function."""
    functions = {function.name for function in model.functions if any(map(is_source, walk(function.node)))}
    reached: set[str] = set()
    for node in model.graph.node:
        if reads(node) & reached or any(is_source(inner) or inner.op_type in functions for inner in walk([node])):
            reached.update(node.output)
    return reached


def varying_tensors(model: Any, inputs: set[str]) -> set[str]:
    """Those whose values follow from the inputs' values, or from chance."""
    varying = inputs | downstream(model, is_random)
    for node in model.graph.node:
        if varying & reads(node) and node.op_type not in ("Shape", "Size"):
            varying.update(node.output)
    return varying


def scores_behind(graph: Any) -> dict[str, str]:
    """For each output that is a class number, an index or a flag: the tensor that it was decided from."""
    found = {}
    for output in graph.output:
        name = output.name
        for node in reversed(graph.node):
            if name in node.output and (jumps(node) or node.op_type in PASSES_VALUES_ON):
                name = node.input[0]
                if jumps(node):
                    found[output.name] = name
    return found
