"""What flows where in an ONNX graph: which tensors are random, and whether values can decide a shape."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

RANDOM_OPERATOR = re.compile("Random|Bernoulli|Multinomial")
# Operators whose outputs' shapes depend on the values of their inputs from this position on.
SHAPED_FROM = {
    re.compile("NonZero|Unique|NonMaxSuppression|Range|ConstantOfShape|Loop|If|String.*|Image.*|.*Sequence.*"): 0,
    re.compile("Compress|Reshape|Expand|Tile|Slice|TopK|Pad|Resize|Upsample|OneHot|Split|.*[Ss]queeze|Reduce.*"): 1,
    re.compile("AffineGrid|CenterCropPad|Col2Im|DFT|STFT|MaxUnpool"): 1,
}


def walk(nodes: Iterable[Any]) -> Iterator[Any]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        yield from walk(inner for a in node.attribute for graph in (a.g, *a.graphs) for inner in graph.node)


def reads(node: Any) -> set[str]:
    return {name for inner in walk([node]) for name in inner.input if name}


def downstream_of_random(nodes: Iterable[Any]) -> set[str]:
    random: set[str] = set()
    for node in nodes:
        if reads(node) & random or any(RANDOM_OPERATOR.match(str(inner.op_type)) for inner in walk([node])):
            random.update(node.output)
    return random


def varying_tensors(graph: Any, inputs: set[str]) -> set[str]:
    """Those whose values follow from the inputs' values, or from chance."""
    varying = inputs | downstream_of_random(graph.node)
    for node in graph.node:
        if varying & reads(node) and node.op_type not in ("Shape", "Size"):
            varying.update(node.output)
    return varying


def is_data_shaped(model: Any, varying: set[str]) -> bool:
    """A false yes costs only some checksums, so a function is not looked into."""
    functions = {function.name for function in model.functions}
    for node in model.graph.node:
        first = next((first for names, first in SHAPED_FROM.items() if names.fullmatch(str(node.op_type))), None)
        deciding = reads(node) if first == 0 or node.op_type in functions else node.input[first:] if first else ()
        if varying.intersection(deciding):
            return True
    return False
