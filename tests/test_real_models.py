"""Real models: ResNet-50 and MiniLM from Hugging Face, and the Model Zoo graphs in the onnx wheel."""

from pathlib import Path

import models
import onnx
import pytest
from harness import CPU, check

pytestmark = pytest.mark.slow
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


def fetch(repository, name):
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(repository, name)
    except Exception as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def test_resnet50_in_every_mode_on_amd(amd, tmp_path):
    model = models.real_resnet50(tmp_path / "trained.onnx", fetch("microsoft/resnet-50", "model.safetensors"))
    result = check(amd, model, "--mode", "all")
    assert list(result.statuses.values()) == ["ok"] * 5, result.out
    assert all(row["loaded_from_disk"] for row in result.rows.values())
    assert not amd.env or amd.events("compile") == 1 + 5


@pytest.mark.parametrize(("flags", "length"), [([], 1), (["--dim", "sequence_length=128"], 128)])
def test_minilm(flags, length):
    result = check(CPU, fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), *flags)
    assert result.code == 0 and result.json["model"]["inputs"]["input_ids"] == [1, length]


@pytest.mark.parametrize("name", ZOO)
def test_the_model_zoo(name):
    model = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light" / f"light_{name}.onnx"
    row = check(CPU, model, "--mode", "optimized_model").row
    assert (row["status"], row["loaded_from_disk"], row["outputs"]) == ("ok", True, "identical")
