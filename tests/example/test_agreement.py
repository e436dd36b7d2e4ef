"""The script and the checker word each verdict alike, and agree on every model that both can run."""

import re
from functools import partial
from pathlib import Path

import pytest
from check import pretend
from in_process import plugin  # noqa: F401 (a fixture)
from support import models

import mxr_cache_example as script

MODELS = {f"graph {seed}": partial(models.random_graph, seed=seed, batch=["N", 2, None][seed % 3]) for seed in range(9)}
MODELS |= {
    "conv": models.conv,
    "a scalar input": models.scaled,
    "quantized": models.quantized,
    "all NaN": partial(models.dense, ops=["Abs", "Exp", "Neg", "Sqrt"]),
    "two partitions": partial(models.dense, ops=["Relu", "Sigmoid", "Abs", "Neg"]),
    "no node": partial(models.unary, op="Sigmoid"),
}
FAULTS = ["", "last_bits:run", "wrong:load", "honest_error:run", "wrong:compile", "nan:load"]


def verdicts(text):
    text = text.replace("vs CPU: identical", "vs CPU: close")  # only the script lets the CPU optimize
    return re.findall(r"^\w+ +skipped:|^\w+ +loaded from disk: \w+|outputs vs \w+: \w+", text, re.MULTILINE)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_both_print_the_same_verdicts_and_exit_alike(plugin, capsys, monkeypatch, make, fault):  # noqa: F811
    model, env = make(Path("model.onnx")), {"STANDIN_FAULT": fault, "STANDIN_UNSUPPORTED": "Sigmoid"}
    checked = pretend.text(plugin.with_env(**env), model)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    capsys.readouterr()
    code = script.main(["--model", str(model), "--ep-library", str(plugin.library)])
    assert (code, verdicts(capsys.readouterr().out)) == (checked.code, verdicts(checked.out))
    assert len(verdicts(checked.out)) >= 4
