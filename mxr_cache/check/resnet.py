"""The default model: the Model Zoo's ResNet-50, or failing that a generated one."""

import hashlib
import math
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mxr_cache.graph.compare import Array
from mxr_cache.system.errors import UserError, log, say, show_status
from mxr_cache.system.files import rename
from mxr_cache.system.process import Children

HUB = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
RESNET_NAME = "resnet50.onnx"
RESNET_URL = f"{HUB}/onnxmodelzoo/resnet50-v2-7/resolve/main/resnet50-v2-7.onnx"
RESNET_BYTES = 102_442_452
RESNET_SHA256 = "79102261eb6e5fd7af5d27f41316293e388c5cb691e5d25bfb035c4f64fefe31"


def obtain_model(path: Path, children: Children, scratch: Path, out_dir: Path | None, may_download: bool) -> Path:
    """The user's file. For a missing resnet50.onnx, the Model Zoo's, or failing that a generated one."""
    if path.name != RESNET_NAME or os.path.lexists(path) or not path.parent.is_dir():
        return path
    why = ""
    if may_download:
        say(f"Downloading {RESNET_NAME} from the ONNX Model Zoo...")
        try:
            download(RESNET_URL, path, RESNET_BYTES, RESNET_SHA256)
            return path
        except OSError as error:
            why = f"The download failed ({error}). "
    path = scratch / "resnet50-generated.onnx"
    if failure := children.call(partial(build_resnet50, path), "generating"):
        raise UserError(f"{why}ResNet-50 could not be generated: {failure.text}.")
    snippets = "For the README's snippets, keep it with --out-dir, or use any ONNX model of your own."
    if out_dir and not os.path.lexists(out_dir / path.name):
        snippets = f"For the README's snippets, it is kept as {shutil.copy(path, out_dir)}."
    log.warning("%sA generated ResNet-50 takes the place of %s. %s", why, RESNET_NAME, snippets)
    return path


def download(url: str, target: Path, size: int, sha256: str) -> None:
    """Raises OSError, and then leaves nothing behind."""
    import requests

    part, checksum = target.with_name(f"{target.name}.{os.urandom(4).hex()}.part"), hashlib.sha256()
    try:
        with open(part, "xb") as file, requests.get(url, stream=True, timeout=(10, 30)) as response:
            response.raise_for_status()
            for chunk in response.iter_content(2**20):
                checksum.update(chunk)
                file.write(chunk)
                if file.tell() > size:
                    break
                show_status(f"{file.tell() / 1e6:.0f} of {size / 1e6:.0f} MB")
        if checksum.hexdigest() != sha256:
            raise OSError("what arrived has the wrong SHA-256")
        if not os.path.lexists(target):
            rename(part, target)
    finally:
        show_status("")
        part.unlink(missing_ok=True)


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
