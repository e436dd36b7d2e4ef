"""What a released script stored still opens, with no compile, and the released script can share the folder."""

from dataclasses import replace

import pytest
from support import models
from support.harness import CPU, RELEASES, app, contents, entries, flip_a_weight, make_read_only, posix, released
from support.models import expected

EACH_RELEASE = pytest.mark.parametrize("commit", RELEASES)


def programs(cache):
    return {path: facts for path, facts in contents(cache).items() if not path.name.startswith("manifest")}


@pytest.mark.parametrize("external", [False, pytest.param(True, marks=pytest.mark.windows)])
@pytest.mark.parametrize("writer", ["released", "today"])
@EACH_RELEASE
@pytest.mark.sampled
def test_pinned_dimensions(backend, cache, tmp_path, external, writer, commit):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=external)
    old = released(backend, commit)
    first, second = (old, backend) if writer == "released" else (backend, old)
    assert app(first, model, cache, dims={"N": 1})["outcomes"] == ["miss"]
    before = programs(cache)
    seen = app(second, model, cache, dims={"N": 1})
    assert (seen["outcomes"], seen["y"]) == (["hit"], [expected(0)]), seen["log"]
    assert programs(cache) == before


@pytest.mark.parametrize("external", [False, True])
@EACH_RELEASE
@pytest.mark.quick
def test_open_dimensions_in_a_folder_that_both_use(amd, cache, tmp_path, external, commit):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=external)
    app(released(amd, commit), model, cache, batches=[1, 2])
    app(amd, model, cache, batches=[3])
    app(released(amd, commit), model, cache, batches=[4])
    before = programs(cache)
    assert sum(path.suffix == ".mxr" for path in before) == 4
    for script in (amd, released(amd, commit)):
        seen = app(script, model, cache, batches=[4, 2, 3, 1])
        assert seen["outcomes"][0] == "hit" and seen["y"] == [expected(0, n) for n in (4, 2, 3, 1)]
    assert programs(cache) == before and len(entries(cache)) == 1


def test_a_model_that_is_hashed_in_parts(cache, tmp_path):
    model = models.tables(tmp_path / "model.onnx", count=1, rows=9000, filled=True)
    assert [app(script, model, cache, batches=[])["outcomes"] for script in (released(CPU), CPU)] == [["miss"], ["hit"]]


def test_released_programs_for_open_dimensions_are_checksummed_from_then_on(amd, cache, tmp_path):
    model = models.dense(tmp_path / "model.onnx", batch="N")
    app(released(amd), model, cache, batches=[1, 2])
    before = programs(cache)
    assert app(amd, model, cache)["y"] == [expected(0)] and programs(cache) == before
    for program in cache.glob("*/*.mxr"):
        flip_a_weight(program, models.weights(0))
    assert app(amd, model, cache, batches=[2, 1])["y"] == [expected(0, 2), expected(0)]


@posix
@EACH_RELEASE
def test_released_programs_in_a_read_only_install(amd, cache, tmp_path, commit):
    model = models.dense(tmp_path / "model.onnx", batch="N")
    app(released(amd, commit), model, cache, batches=[1, 2])
    assert app(amd, model, cache, make_read_only(cache), batches=[2, 1])["y"] == [expected(0, 2), expected(0)]
    assert amd.events("compile") == 2


def test_the_back_end_that_passed_for_another_vendors_plugin(amd, model, cache):
    library = amd.library.with_name(amd.library.name.replace("amdgpu-ep", "migraphx-backend"))
    if not library.exists():
        library.write_bytes(amd.library.read_bytes())
    backend = replace(amd, library=library)
    if app(released(backend, as_other_vendor=True), model, cache)["outcomes"] != ["miss"] or not entries(cache):
        pytest.skip("the released script stored nothing with this library")
    seen = app(backend, model, cache)
    assert (seen["outcomes"], seen["y"]) == (["hit"], [expected(0)])


@pytest.mark.parametrize("gpus", ["1m,0", "0,1m", "0,1"])
def test_an_entry_from_a_machine_with_two_entries(standin, model, cache, gpus):
    machine = standin.with_env(STANDIN_GPUS=gpus, STANDIN_ONNXRUNTIME="1.30.1")
    app(released(machine), model, cache, batches=[])
    assert app(machine, model, cache)["outcomes"] == ["hit"] and machine.events("trial") == 0


@pytest.mark.parametrize("names", [("out", "out"), ("a", "b")])
def test_w6_only_released_programs_that_branches_share_are_given_up(amd_2610, cache, tmp_path, names):
    model, backend = (
        models.branches(tmp_path / "model.onnx", *names),
        amd_2610.with_env(ORT_MIGRAPHX_CPU_CONTROL_FLOW="1"),
    )
    app(released(backend), model, cache, scenario="each_branch")
    seen = app(backend, model, cache, scenario="each_branch")
    assert seen["y"] == [-2, 2] and seen["outcomes"] == ([] if names[0] == names[1] else ["hit"])
