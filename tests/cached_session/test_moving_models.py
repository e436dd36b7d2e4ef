"""Models that change, or whose weights lie elsewhere, while cached_session() is at work."""

import shutil
from pathlib import Path

import pytest
from support import models
from support.harness import CPU, answer, app, entries, posix, said, start_app, wait_for
from support.models import expected, scale

DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def value(seen):
    return seen["y"][0][0][0]


@pytest.mark.windows
def test_w1_a_model_that_is_swapped_and_put_back_during_its_compile(amd, cache, tmp_path):
    two, three = str(scale(tmp_path / "two.onnx", 2)), str(scale(tmp_path / "three.onnx", 3))
    model = shutil.copyfile(two, "m.onnx")
    shutil.copystat(two, model)
    assert value(app(amd, model, cache, scenario="meddled", target=model, contents=[three, two])) == 2
    seen = app(amd, model, cache)
    assert (seen["outcomes"], value(seen)) == (["hit"], 2)


@posix
@pytest.mark.parametrize("link", ["folder", "file", "link to a link"])
@pytest.mark.sampled
def test_w2_a_link_that_is_flipped_and_flipped_back(backend, cache, tmp_path, link):
    places = [scale(tmp_path / str(k) / "m.onnx", k) for k in (3, 2)]
    target, model = "m.onnx" if link == "file" else "current", "current/m.onnx" if link == "folder" else "m.onnx"
    contents = [str(place if link == "file" else place.parent) for place in places]
    Path(target).symlink_to(contents[1])
    if link == "link to a link":
        Path(model).symlink_to("current/m.onnx")
    assert value(app(backend, model, cache, scenario="meddled", target=target, contents=contents)) == 2
    seen = app(backend, model, cache)
    assert (seen["outcomes"], value(seen)) == (["hit"], 2)


def test_w3_a_hit_never_mixes_new_cpu_nodes_with_an_old_program(amd, cache, tmp_path):
    split = amd.with_env(STANDIN_UNSUPPORTED="Scaler")
    model, newer = (str(scale(tmp_path / f"{k}.onnx", k, cpu_node=True)) for k in (2, 3))
    assert value(app(split, model, cache)) == 4
    assert value(app(split, model, cache, scenario="meddled", target=model, contents=[newer, None])) == 9


@pytest.mark.parametrize("also_beside", [True, False])
def test_w4_weights_in_the_folder_that_an_option_names(cache, tmp_path, also_beside):
    model = models.dense(tmp_path / "model.onnx", external=True)
    if not also_beside:
        model.with_name("weights.bin").unlink()
    for seed in (0, 1):
        folder = models.dense(tmp_path / "elsewhere" / "model.onnx", seed, external=True).parent
        seen = app(CPU, model, cache, options={DATA_FOLDER: str(folder)})
        assert seen["y"] == [expected(seed)] and said(seen, "keep the weights beside the model")


def test_w4_on_amd(amd, cache, tmp_path):
    model = models.dense(tmp_path / "model.onnx", external=True)
    seen = app(amd, model, cache, options={DATA_FOLDER: str(tmp_path)})
    assert seen["y"] == [expected(0)] and not entries(cache)


def test_c1_five_workers_and_a_model_that_is_replaced_once(amd, cache, tmp_path):
    model = scale(tmp_path / "m.onnx", 2)
    workers = [start_app(amd, model, cache, scenario="gated") for _ in range(5)]
    assert wait_for(Path("compiling").exists)
    scale(tmp_path / "new.onnx", 3).replace(model)
    Path("go").touch()
    assert [value(answer(worker)) for worker in workers] == [3] * 5 and len(entries(cache)) == 1
    assert amd.events("compile") == 2
