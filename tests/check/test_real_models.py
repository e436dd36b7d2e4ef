"""Real models: ResNet-50 and MiniLM from Hugging Face, and the Model Zoo graphs in the onnx wheel."""

from pathlib import Path

import onnx
import pytest
from check.pretend import check
from support import models
from support.harness import CPU
from support.hub import fetch

pytestmark = pytest.mark.slow
LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
ZOO = ["inception_v1", "shufflenet", "squeezenet"]  # the small ones; all have IR version 3


def test_a_trained_resnet50_loads_on_amd_and_its_cache_passes_an_audit(amd, tmp_path):
    model = models.real_resnet50(tmp_path / "trained.onnx", fetch("microsoft/resnet-50", "model.safetensors"))
    result = check(amd, model, "--mode=cache_dir", "--out-dir=out")
    assert (result.code, result.row["loaded_from_disk"]) == (0, True), result.out
    assert result.json["fresh"]["vs_cpu"]["outputs"] in ("identical", "close")
    assert check(amd, model, "--check-cache=out").row["status"] == "ok"


def test_minilm_runs_on_generated_tokens_and_its_cache_passes_an_audit():
    model = fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    result = check(CPU, model, "--dim=sequence_length=128", "--out-dir=out")
    assert result.code == 0 and result.json["model"]["inputs"]["input_ids"] == [1, 128]
    assert check(CPU, model, "--check-cache=out").row["status"] == "ok"


@pytest.mark.parametrize("name", ZOO)
def test_a_graph_of_the_model_zoo_loads_from_disk(name):
    model = LIGHT / f"light_{name}.onnx"
    row = check(CPU, model, "--mode", "optimized_model").row
    assert (row["status"], row["loaded_from_disk"], row["outputs"]) == ("ok", True, "identical")


OTHERS = sorted(path for path in LIGHT.parent.rglob("*.onnx") if path.parent != LIGHT)


@pytest.mark.parametrize("model", OTHERS, ids=lambda path: path.parent.name)
def test_each_other_model_in_the_onnx_wheel_ends_in_a_verdict_or_one_line(model):
    result = check(CPU, model, "--mode", "optimized_model")
    if result.code == 2:
        assert result.err.splitlines()[-1] == f"error: {result.json['error']}"
    else:
        assert result.row["status"] in ("ok", "inconclusive"), result.row
