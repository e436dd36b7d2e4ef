"""What cannot be cached safely runs without the cache, and what runs on the CPU says so."""

from dataclasses import replace

import numpy as np
import pytest
from caller import program_entries
from support import models
from support.harness import CPU
from support.models import expected

DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def each_branch(seen):
    return [seen.run(x=np.ones((1, 4), np.float32), which=np.array([which]))[0][0] for which in (True, False)]


@pytest.mark.parametrize("option", ["force_recompile", "disable_caching"])
def test_an_option_that_turns_the_cache_off_is_obeyed(start, amd, model, cache, option):
    seen = start(amd, model, options={option: "1"})
    assert seen.y == [expected(0)] and seen.said(f"Not cached: the option {option}") and not program_entries(cache)


@pytest.mark.parametrize("switch", ["option", "variable"])
def test_branches_that_would_share_a_program_are_not_cached(start, amd_2610, cache, tmp_path, switch):
    options = {"cpu_control_flow": "1"} if switch == "option" else {}
    plugin = amd_2610 if options else amd_2610.with_env(ORT_MIGRAPHX_CPU_CONTROL_FLOW="1")
    seen = start(plugin, models.branches(tmp_path / "twins.onnx", "out", "out"), batches=[], options=options)
    assert each_branch(seen) == [-2, 2] and seen.said("share one .mxr") and not program_entries(cache)


def test_branches_with_names_of_their_own_are_cached(start, amd_2610, tmp_path):
    model = models.branches(tmp_path / "apart.onnx", "a", "b")
    for outcome in ("miss", "hit"):
        seen = start(amd_2610, model, batches=[], options={"cpu_control_flow": "1"})
        assert each_branch(seen) == [-2, 2] and seen.outcomes_so_far() == [outcome]


@pytest.mark.parametrize("also_beside", [True, False])
def test_weights_in_the_folder_that_an_option_names_are_never_stale(start, tmp_path, also_beside):
    model = models.dense(tmp_path / "model.onnx", external=True)
    if not also_beside:
        model.with_name("weights.bin").unlink()
    for seed in (0, 1):
        folder = models.dense(tmp_path / "elsewhere" / "model.onnx", seed, external=True).parent
        seen = start(CPU, model, options={DATA_FOLDER: str(folder)})
        assert seen.y == [expected(seed)] and seen.said(f"Keep it there, and leave out {DATA_FOLDER}")


def test_weights_in_the_folder_that_an_option_names_are_not_cached_on_amd(start, amd, cache, tmp_path):
    model = models.dense(tmp_path / "model.onnx", external=True)
    assert start(amd, model, options={DATA_FOLDER: str(tmp_path)}).y == [expected(0)] and not program_entries(cache)


def test_weights_that_are_moved_beside_the_model_are_cached_from_then_on(start, amd, tmp_path):
    model = models.dense(tmp_path / "own" / "model.onnx", batch="N", external=True)
    weights = model.with_name("weights.bin").rename(tmp_path / "weights.bin")
    start(amd, model, batches=[], options={DATA_FOLDER: str(tmp_path)})  # which stores a copy of the model alone
    weights.rename(model.with_name("weights.bin"))
    assert [start(amd, model).outcomes for _ in range(2)] == [["miss"], ["hit"]]


def test_a_provider_that_takes_no_node_is_announced(start, standin, model, cache):
    seen = start(standin.with_env(STANDIN_UNSUPPORTED="MatMul,Relu"), model)
    assert seen.y == [expected(0)] and seen.said("WARNING Running on the CPU: the provider took no node")
    assert not program_entries(cache)


def test_finding_no_gpu_is_announced(start, model):
    seen = start(replace(CPU, provider="auto"), model)
    if seen.session.get_providers() != ["CPUExecutionProvider"]:
        pytest.skip("this machine has a GPU")
    assert seen.said("WARNING Running on the CPU: no AMD")


def test_qnn_with_open_dimensions_says_that_it_is_on_the_cpu(start, qnn, open_model, cache):
    seen = start(qnn, open_model)
    assert seen.y == [expected(0)] and seen.said("Running on the CPU") and not program_entries(cache)
