"""The checker's text: the script's line for each mode, its progress, and a first run with no GPU."""

import re
from dataclasses import replace

import pytest
from check.pretend import check, text
from onnx import TensorProto, helper
from support import models
from support.harness import CPU
from support.models import FLOAT, node, tensor

from mxr_cache.check.plan import Findings
from mxr_cache.check.report import as_text
from mxr_cache.check.verdicts import Row
from mxr_cache.graph.compare import Match

TIMES = r"cold \d+\.\d\d s, warm \d+\.\d\d s"


def results(result):
    return result.out.replace("\r\n", "\n").split("\n\n")[1].splitlines()


def steps(result):
    return re.findall(r"^\[(\d+/\d+)\] ", result.err, re.MULTILINE)


def test_each_mode_gets_the_scripts_line(standin, model):
    flags = ["--mode=epcontext", "--mode=cache_dir", "--mode=dml_export", "--option=force_recompile=1"]
    fresh, loaded, recompiled, skipped = results(text(standin, model, *flags))
    assert re.fullmatch(r"Fresh compile: \d+\.\d\d s, outputs vs CPU: identical", fresh)
    assert re.fullmatch(
        rf"epcontext  loaded from disk: yes  outputs vs fresh: identical    {TIMES}, [\d.]+x vs fresh, [\d.]+ kB",
        loaded,
    )
    assert re.match(rf"cache_dir  loaded from disk: NO   outputs vs fresh: identical    {TIMES}", recompiled)
    assert skipped.startswith("dml_export skipped: the provider 'amdgpu' lacks this mode")


def test_a_start_that_failed_has_its_error_on_the_line_and_only_there(standin, model):
    result = text(standin.with_env(STANDIN_FAULT="error:load"), model, "--mode=epcontext")
    assert results(result)[1].startswith("epcontext  loaded from disk: NO   would not load: ")
    assert result.code == 1 and result.out.count("would not load") == 1


@pytest.mark.parametrize(("status", "shown"), [("ok", "close"), ("failed", "failed"), ("inconclusive", "inconclusive")])
def test_only_a_mode_that_is_ok_reads_as_a_plain_yes(status, shown):
    row = Row("cache_dir", status, loaded=True, match=Match("close", 1e-6))
    assert f"cache_dir  loaded from disk: yes  outputs vs fresh: {shown} " in as_text(Findings([], rows=[row]))


def repeating(path, operator):
    """Negates x: twice in a Loop, or row by row in a Scan."""
    nodes, inputs, outputs = [node("Neg", ["v"], ["w"])], [tensor("v", FLOAT, None)], [tensor("w", FLOAT, None)]
    if operator == "Scan":
        repeat = node("Scan", ["x"], ["y"], body=helper.make_graph(nodes, "body", inputs, outputs), num_scan_inputs=1)
    else:
        go = tensor("go", TensorProto.BOOL, [])
        body = helper.make_graph(nodes, "body", [tensor("i", TensorProto.INT64, []), go, *inputs], [go, *outputs])
        repeat = node("Loop", ["trips", "", "x"], ["y"], body=body)
    nodes = [node("Constant", [], ["trips"], value_int=2), repeat]
    return models.save(path, nodes, [tensor("x", FLOAT, [2, 4])], [tensor("y", FLOAT, [2, 4])])


@pytest.mark.parametrize("operator", ["Loop", "Scan"])
def test_a_loop_rules_out_the_plain_modes_on_migraphx_alone(standin, built_in, tmp_path, operator):
    model = repeating(tmp_path / "model.onnx", operator)
    for backend in (standin, built_in):
        rows = check(backend, model, "--mode=all").rows
        assert rows.pop("safe")["status"] != "skipped" and {row["status"] for row in rows.values()} == {"skipped"}
        assert all(operator in row["reason"] and "Unroll it" in row["reason"] for row in rows.values())
    assert check(CPU, model).statuses["optimized_model"] == "ok"


def test_a_fresh_compile_that_the_cpu_cannot_confirm_is_exit_1(standin, model, monkeypatch):
    assert check(standin, model, "--mode=cache_dir").code == 0
    monkeypatch.setattr("mxr_cache.check.run.compare_with_cpu", lambda *_: Match("inconclusive", 0.0, "a near tie"))
    result = text(standin, model, "--mode=cache_dir")
    assert result.code == 1 and "outputs vs CPU: inconclusive" in result.out and "a near tie" in result.out


def test_it_warns_of_long_compiles_and_counts_its_steps(standin, model):
    result = text(standin, model)
    assert "from seconds to many minutes" in result.err.splitlines()[0]
    assert steps(result) == [f"{number}/8" for number in range(1, 9)]
    on_cpu = text(CPU, model)
    assert steps(on_cpu) == ["1/3", "2/3", "3/3"] and "minutes" not in on_cpu.err


def test_the_count_leaves_out_a_mode_that_the_fresh_compile_rules_out(standin, tmp_path):
    model = models.dense(tmp_path / "model.onnx", ops=["Neg", "Abs", "Relu"])
    assert steps(text(standin.with_env(STANDIN_UNSUPPORTED="Neg"), model))[-1] == "6/6"


def test_with_no_gpu_it_says_plainly_what_was_not_run(standin, model):
    result = text(replace(standin, library=None), model)
    if not result.out.startswith("Provider      cpu"):
        pytest.skip("this machine has an AMD provider")
    assert "Not run: cache_dir, env_var, epcontext." in result.out and "skipped" not in result.out
    assert "The CPU's own cache is checked instead" in result.out and "tests/on_standin.py" in result.out
    assert "Not run" not in text(standin, model).out + text(CPU, model).out
