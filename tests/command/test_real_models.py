"""Real models: ResNet-50 and MiniLM from Hugging Face, and the Model Zoo graphs in the onnx wheel."""

from pathlib import Path

import onnx
import pytest
from support import models
from support.harness import CPU, check
from support.hub import fetch

pytestmark = pytest.mark.slow
LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
ZOO = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
]


@pytest.mark.thorough
def test_resnet50_in_every_mode_on_amd(amd, tmp_path):
    model = models.real_resnet50(tmp_path / "trained.onnx", fetch("microsoft/resnet-50", "model.safetensors"))
    result = check(amd, model, "--mode", "all")
    assert list(result.statuses.values()) == ["ok"] * 5, result.out
    assert all(row["loaded_from_disk"] for row in result.rows.values())
    assert amd.events("load") == 6  # the cold start of `safe` loads what its child has compiled


@pytest.mark.parametrize(("flags", "length"), [([], 1), (["--dim", "sequence_length=128"], 128)])
@pytest.mark.thorough
def test_minilm(flags, length):
    result = check(CPU, fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), *flags)
    assert result.code == 0 and result.json["model"]["inputs"]["input_ids"] == [1, length]


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.thorough
def test_the_model_zoo(name):
    model = LIGHT / f"light_{name}.onnx"
    row = check(CPU, model, "--mode", "optimized_model").row
    assert (row["status"], row["loaded_from_disk"], row["outputs"]) == ("ok", True, "identical")


OTHERS = sorted(
    set((Path(onnx.__file__).parent / "backend").rglob("*.onnx")) - {LIGHT / f"light_{n}.onnx" for n in ZOO}
)


@pytest.mark.parametrize("model", OTHERS, ids=lambda path: path.parent.name)
@pytest.mark.thorough
def test_each_other_model_in_the_onnx_wheel_ends_in_a_verdict_or_one_line(model):
    result = check(CPU, model, "--mode", "optimized_model")
    if result.code == 2:
        assert result.err.splitlines()[-1] == f"error: {result.json['error']}"
    else:
        assert result.row["status"] in ("ok", "inconclusive"), result.row


@pytest.mark.parametrize("name", ["ResNet-50", "MiniLM"])
@pytest.mark.sampled
def test_a_healthy_cache_of_a_real_model_is_ok(tmp_path, name):
    if name == "MiniLM":
        model = fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    else:
        model = models.real_resnet50(tmp_path / "trained.onnx", fetch("microsoft/resnet-50", "model.safetensors"))
    check(CPU, model, "--out-dir=out")
    assert check(CPU, model, "--check-cache=out").row["status"] == "ok"
