"""The package's with_* recipes never give another model's answers."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from check.pretend import process
from support import harness, models
from support.models import expected

import mxr_cache
from mxr_cache.provider.discovery import load_plugin, plugin_at

RECIPES = {
    "cache_dir": mxr_cache.with_cache_dir,
    "env_var": mxr_cache.with_env_var,
    "epcontext": mxr_cache.with_epcontext,
    "embedded": partial(mxr_cache.with_epcontext, embed=True),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def answer(session):
    return session.run(None, {"x": np.ones((1, 32), np.float32)})[0].tolist()


@pytest.fixture
def start(standin):
    """Follows a recipe on the stand-in, and returns the model's answer."""
    with process(harness.environment(standin.env)):
        (gpu,) = load_plugin(plugin_at(standin.library))
        yield lambda recipe, model, folder="mxr", **options: answer(
            recipe(model, ort.SessionOptions(), gpu, options, folder)
        )


@each_recipe
@pytest.mark.parametrize("external", [False, True], ids=["one file", "external data"])
def test_a_retrained_model_gives_its_own_answers_and_then_loads(start, standin, recipe, external):
    for seed in (0, 1, 1, 0):
        assert start(recipe, models.dense(Path("models", "model.onnx"), seed, external=external)) == expected(seed)
    assert (standin.events("compile"), standin.events("load")) == (2, 2)


@each_recipe
def test_two_models_can_share_a_folder(start, recipe):
    both = [models.dense(Path(f"{seed}.onnx"), seed) for seed in (0, 1)]
    assert [start(recipe, model) for model in both * 2] == [expected(0), expected(1)] * 2


def test_two_models_can_share_a_folder_on_the_cpu():
    both = [models.dense(Path(f"{seed}.onnx"), seed) for seed in (0, 1)]
    sessions = [
        mxr_cache.with_optimized_model(m, ort.SessionOptions(), "CPUExecutionProvider", {}, "a") for m in both * 2
    ]
    assert list(map(answer, sessions)) == [expected(0), expected(1)] * 2 and len(os.listdir("a")) == 2


@each_recipe
def test_another_option_or_variable_gets_its_own_program(start, standin, recipe, model):
    start(recipe, model)
    start(recipe, model, exhaustive_tune="1")
    os.environ["ORT_MIGRAPHX_FP16_ENABLE"] = "1"
    start(recipe, model)
    assert standin.events("compile") == 3


def test_the_variables_recipe_does_not_overrule_a_later_one(start, model):
    start(mxr_cache.with_env_var, model, "a")
    assert "ORT_MIGRAPHX_CACHE_DIR" not in os.environ
    start(mxr_cache.with_cache_dir, model, "b")
    assert [len(harness.programs(Path(folder))) for folder in "ab"] == [1, 1]


@each_recipe
def test_a_leftover_variable_neither_overrules_the_folder_nor_is_lost_even_by_a_failure(start, recipe, model, tmp_path):
    os.mkdir("theirs")
    os.environ["ORT_MIGRAPHX_CACHE_DIR"] = "theirs"
    start(recipe, model)
    with pytest.raises(Exception, match="Unknown provider option"):
        start(recipe, model, nonsense="1")
    assert os.listdir("mxr") and not os.listdir("theirs")
    assert (os.environ["ORT_MIGRAPHX_CACHE_DIR"], Path.cwd()) == ("theirs", tmp_path)


@pytest.mark.parametrize("name", ["cache_dir", "epcontext", "embedded"])
def test_a_folder_may_have_a_space(start, standin, name, model, tmp_path):
    assert [start(RECIPES[name], model.name, "my cache") for _ in range(2)] == [expected(0)] * 2
    assert standin.events("compile") == 1 and Path.cwd() == tmp_path


@pytest.mark.parametrize("name", ["cache_dir", "env_var"])
def test_the_built_in_provider_gets_its_own_names(built_in, name, model):
    with process(harness.environment(built_in.env)):
        for seed in (0, 1, 1):
            session = RECIPES[name](
                models.dense(model, seed), ort.SessionOptions(), "MIGraphXExecutionProvider", {}, "a"
            )
            assert answer(session) == expected(seed)
    assert (built_in.events("compile"), built_in.events("load")) == (2, 1)


def test_directml_exports_under_the_working_directory(standin, model):
    with process(harness.environment(standin.with_env(STANDIN_BUILT_IN="DmlExecutionProvider").env)):
        session = mxr_cache.with_dml_export(model, ort.SessionOptions(), "DmlExecutionProvider", {}, "unused")
        assert answer(session) == expected(0) and Path("model", "Partition_0.bin").exists()


def test_the_built_in_provider_refuses_the_open_dimensions_that_its_cache_confuses(built_in):
    model = models.dense(Path("model.onnx"), batch="N")
    with process(harness.environment(built_in.env)):
        with pytest.raises(ValueError, match="Pin each"):
            mxr_cache.with_cache_dir(model, ort.SessionOptions(), "MIGraphXExecutionProvider", {}, "a")
        (pinned := ort.SessionOptions()).add_free_dimension_override_by_name("N", 1)
        assert answer(mxr_cache.with_cache_dir(model, pinned, "MIGraphXExecutionProvider", {}, "a")) == expected(0)


def test_another_vendors_context_is_loaded_and_after_damage_compiled_again(qnn, model):
    code = (
        "import mxr_cache, sys, onnxruntime as ort; from pathlib import Path\n"
        "from mxr_cache.provider.discovery import load_plugin, plugin_at\n"
        "device = load_plugin(plugin_at(Path(sys.argv[1])))[0]\n"
        f"mxr_cache.with_epcontext('model.onnx', ort.SessionOptions(), device, {qnn.options!r}, 'mxr')"
    )

    def files_after_a_start():
        result = harness.finish(harness.spawn(qnn.with_env(PYTHONPATH=harness.SCRIPT.parent), "-c", code, qnn.library))
        assert result.code == 0, result.err
        return harness.contents(Path("mxr"))

    stored = files_after_a_start()
    assert len(stored) == 2 and files_after_a_start() == stored
    (context,) = Path("mxr").glob("*/model_ctx.onnx")
    context.write_bytes(b"")
    assert files_after_a_start().keys() == stored.keys() and context.stat().st_size


@each_recipe
@pytest.mark.parametrize("option", ["fp16_enable", "migraphx_fp16_enable"])
def test_fp16_as_an_option_gets_its_own_program_on_amdgpu_ep(start, standin, recipe, option):
    nodes = [models.node("Mul", ["x", "w"], ["t"]), models.node("Relu", ["t"], ["y"])]
    ends = ([models.tensor(name, models.FLOAT, [1, 32])] for name in "xy")
    model = models.save(Path("model.onnx"), nodes, *ends, {"w": np.float32([1.0001])})
    answers = [start(recipe, model, **options)[0][0] for options in ({option: "1"}, {}, {option: "1"})]
    assert answers == [1, np.float32(1.0001), 1] and standin.events("compile") == 2
