"""The main job: every mode on every provider, when all goes well."""

import json
import os
import re
from dataclasses import replace

import pytest
from check.pretend import check, text
from support import harness, models
from support.harness import CPU, ODD, contents, finish, start_script

FIRST_THREE = ["cache_dir", "env_var", "epcontext"]


def assert_loaded(result, modes):
    assert result.statuses == dict.fromkeys(modes, "ok"), result.out
    assert result.code == 0
    for row in result.rows.values():
        assert row["loaded_from_disk"] is True and row["reason"] is None
        assert row["outputs"] in ("identical", "close")
        assert any(file["name"] in row["evidence"] and file["bytes"] for file in row["files"])
        assert min(*row["cold"].values(), *row["warm"].values()) > 0


@pytest.mark.windows
@pytest.mark.version
def test_all_modes_on_amd_where_every_path_is_odd(each_amd, tmp_path):
    home = tmp_path / ODD
    model = models.dense(home / f"{ODD}.onnx", batch="N")
    (home / "temp").mkdir()
    backend = each_amd.with_env(**dict.fromkeys(["TMPDIR", "TEMP", "TMP"], home / "temp"))
    result = check(backend, model, "--mode", "all", "--dim", "N=2", "--out-dir", home / "out")
    assert_loaded(result, [*FIRST_THREE, "epcontext_embedded", "safe"])
    assert result.json["provider"]["name"] == "amdgpu"
    assert result.json["model"]["inputs"] == {"x": [2, 32]}
    assert [file["name"] for file in result.rows["epcontext_embedded"]["files"]] == ["model_ctx.onnx"]
    assert {path.name for path in (home / "out").iterdir()} == result.rows.keys()
    assert not list((home / "temp").iterdir())
    names = {mode: result.rows[mode]["files"][0]["name"] for mode in FIRST_THREE}
    assert names["cache_dir"] == names["env_var"] != names["epcontext"]  # open, open and pinned dimensions


def test_three_modes_cost_four_compiles_and_each_is_announced(standin, model):
    result = harness.check(standin, model)  # in real processes
    assert_loaded(result, FIRST_THREE)
    assert (standin.events("compile"), standin.events("load")) == (4, 3)
    assert len(re.findall(r"\] .*compil", result.err)) == 4
    assert "STAND-IN" in result.json["provider"]["device"]


@pytest.mark.version
def test_another_vendors_plugin_loads_its_context_models(qnn, tmp_path):
    model = models.dense(tmp_path / ODD / "model.onnx", batch="N")
    result = check(qnn, model, "--mode", "all", "--out-dir", tmp_path / ODD / "out")
    assert_loaded(result, ["epcontext", "epcontext_embedded", "safe"])
    assert result.json["provider"]["name"] == "plugin"
    assert [len(result.rows[mode]["files"]) for mode in ("epcontext", "epcontext_embedded")] == [2, 1]


@pytest.mark.windows
@pytest.mark.version
def test_cpu_in_odd_paths(tmp_path):
    model = models.dense(tmp_path / ODD / f"{ODD}.onnx")
    result = check(CPU, model, "--mode", "all", "--out-dir", tmp_path / ODD / "out")
    assert_loaded(result, ["optimized_model", "safe"])


def test_the_built_in_provider_takes_its_own_names(built_in, model):
    result = check(built_in, model, "--mode", "all")
    assert_loaded(result, ["cache_dir", "env_var", "safe"])
    assert result.json["provider"]["name"] == "migraphx"


def test_auto_says_why_it_is_on_the_cpu(standin, model):
    no_gpu = replace(standin, library=None).with_env(STANDIN_GPUS="")
    result = check(no_gpu, model)
    if result.json["provider"]["name"] != "cpu":
        pytest.skip("this machine has an AMD provider")
    assert result.statuses == dict.fromkeys(FIRST_THREE, "skipped") | {"optimized_model": "ok"}
    assert result.json["provider"]["fallback_reason"].startswith("no AMD plugin found: ")
    assert "lacks this mode" in result.rows["cache_dir"]["reason"]
    assert result.code == 0


def test_the_json_has_the_promised_keys(model):
    report = check(CPU, model).json
    assert report["schema"] == 1
    assert report["provider"].keys() >= {"name", "library", "onnxruntime", "fallback_reason"}
    assert report["model"].items() >= {"path": str(model), "generated": False, "inputs": {"x": [1, 32]}}.items()
    assert report["fresh"].keys() == {"create_s", "first_run_s", "vs_cpu"} and report["fresh"]["vs_cpu"] is None
    assert report["versions"].keys() >= {"script", "python", "platform"} and "error" not in report
    keys = {"mode", "status", "reason", "loaded_from_disk", "evidence", "outputs", "max_abs_diff", "cold", "warm"}
    assert all(row.keys() >= keys | {"files"} for row in report["modes"])


def test_the_header_describes_the_run_and_a_failure_gets_its_reason(standin, model):
    result = text(standin, model, "--mode=epcontext_embedded", "--mode=cache_dir", "--option=force_recompile=1")
    header, _, remarks = result.out.replace("\r\n", "\n").split("\n\n")
    assert "2 of 2 nodes (100%)" in header and "x [1, 32]" in header and "STAND-IN" in header
    assert [line.split(":")[0] for line in remarks.splitlines()] == ["cache_dir"]


def test_the_users_cache_variables_do_not_leak(amd, model, cache):
    cache.mkdir()
    (cache / "theirs.mxr").write_text("theirs")
    before = contents(cache)
    result = check(amd.with_env(ORT_MIGRAPHX_CACHE_DIR="cache", ORT_MIGRAPHX_FORCE_RECOMPILE="1"), model)
    assert_loaded(result, FIRST_THREE)
    assert contents(cache) == before
    assert [note.split()[0] for note in result.json["notes"]] == [
        "ORT_MIGRAPHX_CACHE_DIR",
        "ORT_MIGRAPHX_FORCE_RECOMPILE",
    ]


def test_a_variable_that_changes_the_program_applies_to_every_start(standin, model, tmp_path):
    half = standin.with_env(ORT_MIGRAPHX_FP16_ENABLE="1")
    result = text(half, model, "--mode", "cache_dir", "--out-dir", "out")
    assert "ORT_MIGRAPHX_FP16_ENABLE=1" in result.out and "identical" in result.out
    assert next(tmp_path.glob("out/cache_dir/*.mxr")).read_bytes()[4] == 1  # the stand-in's mark of fp16


def test_the_umbrella_stays_on_migraphx_unless_told(standin, model):
    old_gpu = standin.with_env(STANDIN_ARCH="gfx1030")
    assert check(old_gpu, model, "--mode", "cache_dir").row["status"] == "ok"
    assert "nothing written" in check(old_gpu, model, "--mode", "cache_dir", "--option", "profile=auto").row["reason"]


@pytest.mark.parametrize(("level", "nodes"), [("disable", 3), ("basic", 2)])
@pytest.mark.version
def test_the_optimization_level_applies_to_every_start(tmp_path, level, nodes):
    model = models.dense(tmp_path / "model.onnx", ops=["Identity", "Relu"])
    result = check(CPU, model, "--mode", "all", "--optimization", level)
    assert result.json["model"]["nodes_on_provider"] == nodes
    assert all(f"took {nodes} node" in row["evidence"] for row in result.rows.values())


@pytest.mark.version
def test_directml_exports_and_loads_nothing(standin, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N")
    directml = replace(standin, library=None, provider="directml").with_env(STANDIN_BUILT_IN="DmlExecutionProvider")
    result = check(directml, model)
    row = result.rows["dml_export"]
    assert (result.code, row["status"], row["loaded_from_disk"], row["outputs"]) == (0, "ok", False, "identical")
    assert [file["name"] for file in row["files"]] == ["model/Partition_0.bin"] and row["warm"] is None
    assert "an export, which nothing loads back: wrote model/Partition_0.bin" in text(directml, model).out
    unfused = check(directml, model, "--mode", "dml_export", "--option", "ep.dml.disable_graph_fusion=1")
    assert unfused.code == 1 and "nothing written" in unfused.row["reason"]


@pytest.mark.windows
def test_a_second_run_into_out_dir_is_cold_and_removes_only_our_files(standin, model, tmp_path):
    out, flags = tmp_path / "out", ["--mode", "cache_dir", "--out-dir", "out"]
    check(standin, model, *flags)
    (out / "notes.txt").write_text("mine")
    models.dense(model, seed=1)
    assert check(standin, model, *flags).row["outputs"] == "identical"
    assert standin.events("compile") == 4
    assert sorted(os.listdir(out)) == ["cache_dir", "notes.txt"]
    (out / "cache_dir" / "mine.mxr").write_text("mine")
    before = contents(out)
    assert check(standin, model, *flags).row["folder"] == str(out / "cache_dir-2")
    assert contents(out).items() > before.items()


@pytest.mark.parametrize("ledger", [None, "[]", json.dumps({"../model.onnx": [1, 1]})])
def test_a_folder_of_the_users_with_a_modes_name_is_left_alone(model, tmp_path, ledger):
    theirs = tmp_path / "optimized_model"
    theirs.mkdir()
    (theirs / "optimized.onnx").write_text("mine")
    if ledger:
        (theirs / "written-by-mxr-cache-example.json").write_text(ledger)
    before = contents(tmp_path)
    assert check(CPU, model, "--out-dir", ".").code == 0
    assert contents(tmp_path).items() > before.items()


def test_two_runs_at_once_do_not_mix_their_programs(amd, tmp_path):
    flags = ["--json", "--mode", "epcontext_embedded", "--out-dir", "out"]
    runs = [start_script(amd, models.dense(tmp_path / str(seed) / "model.onnx", seed), *flags) for seed in (0, 1)]
    for run in runs:
        assert_loaded(finish(run), ["epcontext_embedded"])
    assert set(os.listdir("out")) <= {"epcontext_embedded", "epcontext_embedded-2"}
