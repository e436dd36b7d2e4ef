"""The default model: the Model Zoo's ResNet-50, or failing that a generated one."""

import math
import os
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mxr_cache.children import Children
from mxr_cache.errors import UserError, log, say
from mxr_cache_example import RESNET_BYTES, RESNET_NAME, RESNET_SHA256, RESNET_URL, Array, download


def obtain_model(path: Path, children: Children, out_dir: Path | None) -> Path:
    """The user's file. For a missing resnet50.onnx, the Model Zoo's, or failing that a generated one."""
    if path.name != RESNET_NAME or os.path.lexists(path) or not path.parent.is_dir():
        return path
    say(f"Downloading {RESNET_NAME} from the ONNX Model Zoo...")
    try:
        download_patiently(RESNET_URL, path, RESNET_BYTES, RESNET_SHA256)
    except OSError as error:
        path = children.scratch / "resnet50-generated.onnx"
        if failure := children.call(partial(build_resnet50, path), "generating"):
            raise UserError(f"ResNet-50 could not be generated: {failure.text}.") from error
        snippets = "For the README's snippets, keep it with --out-dir, or use any ONNX model of your own."
        if out_dir and not os.path.lexists(out_dir / path.name):
            snippets = f"For the README's snippets, it is kept as {shutil.copy(path, out_dir)}."
        log.warning("The download failed (%s), so a generated ResNet-50 takes its place. %s", error, snippets)
    return path


def build_resnet50(path: Path) -> None:
    """ResNet-50 v1.5 with a symbolic batch and seeded weights."""
    from onnx import TensorProto, helper, numpy_helper, save

    rng = np.random.default_rng(50)
    nodes: list[Any] = []
    weights: list[Any] = []

    def node(op: str, *inputs: str | Array, **attributes: Any) -> str:
        name = f"{op}_{len(nodes)}"
        names = [x if isinstance(x, str) else f"{name}_{i}" for i, x in enumerate(inputs)]
        arrays = [(x, n) for x, n in zip(inputs, names, strict=True) if not isinstance(x, str)]
        weights.extend(numpy_helper.from_array(x.astype(np.float32), n) for x, n in arrays)
        nodes.append(helper.make_node(op, names, [name], **attributes))
        return name

    def conv(x: str, before: int, after: int, k: int, stride: int = 1, gain: float = 1) -> str:
        kernel = rng.standard_normal((after, before, k, k), np.float32) * math.sqrt(2 / (before * k * k))
        x = node("Conv", x, kernel, strides=[stride] * 2, pads=[k // 2] * 4)
        bias, mean = rng.normal(0, 0.1, (2, after))
        return node("BatchNormalization", x, np.full(after, gain), bias, mean, np.ones(after))

    x = node("MaxPool", node("Relu", conv("data", 3, 64, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else conv(x, channels, 4 * width, 1, stride)
            x = node("Relu", conv(node("Relu", conv(x, channels, width, 1)), width, width, 3, stride))
            x = node("Relu", node("Add", conv(x, width, 4 * width, 1, gain=0.2), shortcut))  # 0.2 keeps sums small
            channels = 4 * width
    x = node("Flatten", node("GlobalAveragePool", x))
    x = node("Gemm", x, rng.normal(0, 0.02, (1000, channels)), np.zeros(1000), transB=1)
    data = helper.make_tensor_value_info("data", TensorProto.FLOAT, ["N", 3, 224, 224])
    logits = helper.make_tensor_value_info(x, TensorProto.FLOAT, ["N", 1000])
    graph = helper.make_graph(nodes, "resnet50", [data], [logits], weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def download_patiently(url: str, target: Path, size: int, sha256: str, pauses: tuple[float, ...] = (1, 4)) -> None:
    """The script's download(), with one more try after each pause where the fault may pass."""
    import requests

    for pause in (*pauses, None):
        try:
            return download(url, target, size, sha256)
        except requests.RequestException as error:
            status = 500 if error.response is None else error.response.status_code
            if pause is None or (status < 500 and status not in (408, 429)):
                raise
            time.sleep(pause)
