"""Models that are touched, replaced or relinked while cached_session() is at work."""

import shutil
from pathlib import Path

import pytest
from caller import model_copies, program_entries
from support import models
from support.harness import answer, posix, start_app, wait_for
from support.models import expected, scale

from mxr_cache import UserError


def value(seen):
    return seen.y[0][0][0]


def copy_with_date(source, target):
    """As shutil.copy2(), whose Windows call Wine lacks."""
    shutil.copyfile(source, target)
    shutil.copystat(source, target)
    return target


def test_a_touch_during_the_compile_costs_nothing(start, meddle, amd, tmp_path, batch):
    model = models.dense(tmp_path / "model.onnx", batch=batch)
    meddle(before=lambda: model.write_bytes(model.read_bytes()), number=1)
    seen = start(amd, model)
    assert seen.y == [expected(0)] and not seen.said("WARNING") and amd.events("compile") == 1


@pytest.mark.parametrize("external", [False, True])
def test_a_model_that_is_replaced_during_its_compile_is_opened_again(start, meddle, backend, tmp_path, external):
    model = models.dense(tmp_path / "model.onnx", external=external)
    meddle(before=lambda: models.dense(model, seed=1, external=external))
    assert start(backend, model).y == [expected(1)]
    assert start(backend, models.dense(model, external=external)).y == [expected(0)]


@pytest.mark.parametrize("number", [0, pytest.param(1, marks=pytest.mark.windows), 2, 3])
def test_a_model_that_is_swapped_and_put_back_keeps_its_own_answers(start, meddle, amd, tmp_path, number):
    """Around each session of a first start: the CPU's, the compile's, the check's and the caller's."""
    split = amd.with_env(STANDIN_UNSUPPORTED="Scaler")
    two, three = (scale(tmp_path / f"{k}.onnx", k, cpu_node=True) for k in (2, 3))
    model, swaps = copy_with_date(two, "m.onnx"), []
    meddle(lambda: swaps.append(copy_with_date(three, model)), lambda: copy_with_date(two, model), number)
    assert value(start(split, model)) == 4 and swaps
    seen = start(split, model)
    assert (seen.outcomes, value(seen)) == (["hit"], 4)


@posix
@pytest.mark.parametrize("link", ["folder", "file", "link to a link"])
@pytest.mark.parametrize("warm", [False, True], ids=["miss", "hit"])
def test_a_link_that_is_flipped_and_flipped_back_changes_no_answer(start, meddle, backend, tmp_path, link, warm):
    def point_at(k):
        target.unlink(missing_ok=True)
        file = scale(tmp_path / str(k) / "m.onnx", k, cpu_node=backend.name == "amd")
        target.symlink_to(file if link == "file" else file.parent)

    target, model = Path("m.onnx" if link == "file" else "current"), "current/m.onnx" if link == "folder" else "m.onnx"
    split, right = backend.with_env(STANDIN_UNSUPPORTED="Scaler"), 4 if backend.name == "amd" else 2
    point_at(2)
    if link == "link to a link":
        Path(model).symlink_to("current/m.onnx")
    if warm:
        start(split, model)
    meddle(lambda: point_at(3), lambda: point_at(2))
    assert value(start(split, model)) == right
    seen = start(split, model)
    assert (seen.outcomes, value(seen)) == (["hit"], right)


def test_a_hit_never_mixes_new_nodes_on_the_cpu_with_an_old_program(start, meddle, amd, tmp_path):
    split, model = amd.with_env(STANDIN_UNSUPPORTED="Scaler"), scale(tmp_path / "m.onnx", 2, cpu_node=True)
    assert value(start(split, model)) == 4
    meddle(before=lambda: scale(model, 3, cpu_node=True))
    assert value(start(split, model)) == 9


def test_workers_that_wait_for_a_replaced_models_compile_all_get_the_new_one(standin, cache, tmp_path):
    model, gated = scale(tmp_path / "m.onnx", 2), standin.with_env(STANDIN_FAULT="gate:compile")
    workers = [start_app(gated, model, cache, frozen=True) for _ in range(3)]
    assert wait_for(Path("compiling").exists)
    scale(tmp_path / "new.onnx", 3).replace(model)
    Path("go").touch()
    assert [answer(worker)["y"] for worker in workers] == [[[[3] * 4]]] * 3 and standin.events("compile") == 2


def test_a_model_that_never_stops_changing_is_an_error(start, meddle, standin, model):
    for number in range(40):
        meddle(before=lambda seed=number + 1: models.dense(model, seed), number=number // 2)
    with pytest.raises(UserError, match="changed"):
        start(standin, model)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("change", ["retrained", "deleted"])
def test_a_live_session_keeps_its_weights_for_new_shapes(start, amd, tmp_path, external, change):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=external)
    seen = start(amd, model, resident=1)
    if change == "deleted":
        model.unlink()
    else:
        models.dense(model, seed=1, batch="N", external=external)
    assert [seen.infer(3), seen.infer(1)] == [expected(0, 3), expected(0)] and not seen.said("WARNING")
    assert start(amd, models.dense(model, 1, "N", external=external), batches=[3]).y == [expected(1, 3)]
    later = start(amd, models.dense(model, 0, "N", external=external), batches=[3])
    assert (later.y, later.outcomes) == ([expected(0, 3)], ["hit"])


@pytest.mark.parametrize("number", range(4))
def test_retraining_while_a_new_shape_is_built_poisons_nothing(start, meddle, amd, tmp_path, number):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=number % 2 == 0)
    seen = start(amd, model)
    meddle(before=lambda: models.dense(model, seed=1, batch="N", external=number % 2 == 0), number=number)
    assert seen.infer(2) == expected(0, 2)
    assert start(amd, models.dense(model, batch="N", external=number % 2 == 0), batches=[2]).y == [expected(0, 2)]


def test_one_copy_of_the_model_serves_every_setup_and_shape(start, amd, open_model, cache):
    for optimization in ("all", "basic"):
        start(amd, open_model, batches=[1, 2], optimization=optimization)
    assert (len(model_copies(cache)), len(program_entries(cache))) == (1, 4)


@posix
@pytest.mark.parametrize("external", [False, True])
def test_with_the_copy_gone_too_a_new_shape_is_an_error_and_loaded_ones_go_on(start, amd, cache, tmp_path, external):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=external)
    seen = start(amd, model)
    shutil.rmtree(cache)
    models.dense(model, seed=1, batch="N", external=external)
    with pytest.raises(UserError, match="Open a new session"):
        seen.infer(2)
    assert seen.infer(1) == expected(0)
