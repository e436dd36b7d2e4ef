"""What a released script stored still opens, with no compile, and the released script can share the folder."""

import models
import pytest
from harness import CPU, app, contents, entries, released
from models import expected


def programs(cache):
    return {path: facts for path, facts in contents(cache).items() if not path.name.startswith("manifest")}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("writer", ["released", "today"])
def test_pinned_dimensions(backend, cache, tmp_path, external, writer):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=external)
    first, second = (released(backend), backend) if writer == "released" else (backend, released(backend))
    assert app(first, model, cache, dims={"N": 1})["outcomes"] == ["miss"]
    before = programs(cache)
    seen = app(second, model, cache, dims={"N": 1})
    assert (seen["outcomes"], seen["y"]) == (["hit"], [expected(0)]), seen["log"]
    assert programs(cache) == before


@pytest.mark.parametrize("external", [False, True])
def test_open_dimensions_in_a_folder_that_both_use(amd, cache, tmp_path, external):
    model = models.dense(tmp_path / "model.onnx", batch="N", external=external)
    app(released(amd), model, cache, batches=[1, 2])
    app(amd, model, cache, batches=[3])
    app(released(amd), model, cache, batches=[4])
    before = programs(cache)
    assert sum(path.suffix == ".mxr" for path in before) == 4
    for script in (amd, released(amd)):
        seen = app(script, model, cache, batches=[4, 2, 3, 1])
        assert seen["outcomes"][0] == "hit" and seen["y"] == [expected(0, n) for n in (4, 2, 3, 1)]
    assert programs(cache) == before and len(entries(cache)) == 1


def test_a_model_that_is_hashed_in_parts(cache, tmp_path):
    model = models.tables(tmp_path / "model.onnx", count=1, rows=9000, filled=True)
    assert [app(script, model, cache, batches=[])["outcomes"] for script in (released(CPU), CPU)] == [["miss"], ["hit"]]
