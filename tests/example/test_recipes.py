"""The script's recipes and its proof of a load, as a reader copies them."""

import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import plugin  # noqa: F401 (a fixture)
from support import harness, models
from support.harness import programs

import mxr_cache_example as script

each_recipe = pytest.mark.parametrize("recipe", script.MODES.values(), ids=list(script.MODES))


@pytest.fixture
def start(plugin):  # noqa: F811
    """One start of an application. Returns its answer for an input of ones, and whether it loaded."""

    def start(recipe, model, folder="mxr", options=None, library=plugin.library, **keywords):
        gpu, usual = script.pick_gpu(library)
        before = script.backdate(folder)
        session = recipe(str(model), script.new_settings({}), gpu, usual | (options or {}), folder, **keywords)
        (answer,) = session.run(None, {"x": np.ones((1, 32), np.float32)})
        return answer.tolist(), script.was_loaded(session, folder, before)

    return start


@each_recipe
@pytest.mark.parametrize("external", [False, True], ids=["one file", "external data"])
def test_a_retrained_model_gives_its_own_answers_and_then_loads(start, standin, recipe, external):
    for seed in (0, 1):
        model = models.dense(Path("models", "model.onnx"), seed, external=external)
        assert [start(recipe, model) for _ in range(2)] == [(models.expected(seed), loaded) for loaded in (False, True)]
    assert standin.events("compile") == standin.events("load") == 2


@each_recipe
def test_two_models_can_share_a_folder(start, recipe):
    both = [models.dense(Path(str(seed), "model.onnx"), seed) for seed in (0, 1)]
    seen = [start(recipe, model) for model in both * 2]
    assert seen == [(models.expected(seed), loaded) for loaded in (False, True) for seed in (0, 1)]


@each_recipe
def test_another_option_or_variable_gets_its_own_program(start, recipe, model, monkeypatch):
    start(recipe, model)
    assert not start(recipe, model, options={"exhaustive_tune": "1"})[1]
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    assert not start(recipe, model)[1]
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "")
    assert start(recipe, model)[1]


@each_recipe
def test_a_leftover_variable_neither_overrules_the_folder_nor_is_lost(start, standin, recipe, model, monkeypatch):
    start(recipe, model)
    Path("theirs").mkdir()
    monkeypatch.setenv(script.CACHE_VARIABLE, "theirs")
    start(recipe, model)
    assert os.environ[script.CACHE_VARIABLE] == "theirs" and not os.listdir("theirs") and standin.events("load") == 1


@each_recipe
def test_a_recipe_that_fails_leaves_the_variable_and_the_working_directory(start, recipe, model, monkeypatch):
    monkeypatch.setenv("STANDIN_FAULT", "error:compile")
    before = dict(os.environ), os.getcwd()
    with pytest.raises(RuntimeError, match="refused"):
        start(recipe, model)
    assert (dict(os.environ), os.getcwd()) == before


def test_the_variables_recipe_does_not_overrule_a_later_one(start, model):
    start(script.with_env_var, model, "a")
    start(script.with_cache_dir, model, "b")
    assert len(programs(Path("a"))) == len(programs(Path("b"))) == 1 and script.CACHE_VARIABLE not in os.environ


@pytest.mark.parametrize("recipe", [script.with_cache_dir, script.with_epcontext])
@pytest.mark.parametrize("stem", ["amdgpu-ep", "migraphx-backend"])
def test_a_folder_may_have_a_space(start, recipe, stem, model, tmp_path):
    library = harness.standin(tmp_path / "package", stem).library
    assert [start(recipe, model, tmp_path / "my cache", library=library)[1] for _ in range(2)] == [False, True]


@pytest.mark.parametrize("embed", [True, False])
def test_only_an_embedded_context_needs_no_file_beside_it(start, standin, model, embed):
    start(script.with_epcontext, model, embed=embed)
    (program,) = programs(Path("mxr"))
    program.unlink()
    assert start(script.with_epcontext, model, embed=embed)[0] == models.expected(0)
    assert standin.events("compile") == (1 if embed else 2)


@each_recipe
def test_a_name_that_only_looks_like_external_data_is_passed_over(start, recipe, model):
    proto = onnx.load(model)
    proto.metadata_props.add(key="location", value="Paris")
    onnx.save(proto, model)
    assert [start(recipe, model) for _ in range(2)] == [(models.expected(0), loaded) for loaded in (False, True)]


def test_a_session_with_no_cache_was_not_loaded_from_a_folder_that_has_its_program(start, model):
    def uncached(model, settings, gpu, options, folder):
        return script.open_session(model, settings, gpu, options)

    assert [start(recipe, model)[1] for recipe in (script.with_cache_dir, uncached)] == [False, False]


def test_external_data_is_found_once_for_each_name_however_long():
    names = ["b.bin", "a/" + "é" * 100, "b.bin"]
    stored = {index: models.external_tensor(f"w{index}", [1], name) for index, name in enumerate(names)}
    model = models.save(Path("models", "model.onnx"), [], [], [], stored)
    for name in names:
        (model.parent / name).parent.mkdir(exist_ok=True)
        (model.parent / name).touch()
    assert script.model_files(str(model)) == [model, Path("models", "b.bin"), Path("models", names[1])]


def test_another_setups_program_is_no_load_where_caching_is_off(start, model):
    start(script.with_cache_dir, model)
    assert [start(script.with_cache_dir, model, options={"disable_caching": "1"})[1] for _ in range(2)] == [False] * 2


def test_a_damaged_program_that_is_compiled_again_is_no_load(start, model):
    start(script.with_cache_dir, model)
    (program,) = programs(Path("mxr"))
    program.write_bytes(b"")
    assert [start(script.with_cache_dir, model)[1] for _ in range(2)] == [False, True]


@each_recipe
def test_a_compile_that_failed_once_does_not_hide_later_loads(start, recipe, model):
    with mock.patch.dict(os.environ, STANDIN_FAULT="error:compile"), pytest.raises(RuntimeError):
        start(recipe, model)
    assert [start(recipe, models.dense(model, 1))[1] for _ in range(2)] == [False, True]


def test_a_context_that_is_compiled_again_is_no_load_even_if_it_cannot_be_stored(start, model, monkeypatch):
    start(script.with_epcontext, model)
    monkeypatch.setenv("STANDIN_MXR_VERSION", "2")
    monkeypatch.setattr(Path, "replace", mock.Mock(side_effect=PermissionError))
    assert start(script.with_epcontext, model) == (models.expected(0), False)


def is_load(provider, *operators):
    """The verdict for a session whose nodes went to this provider, beside a program that stays untouched."""
    Path("mxr").mkdir(exist_ok=True)
    Path("mxr", "left over.mxr").touch()
    part = SimpleNamespace(ep_name=provider, get_nodes=lambda: [SimpleNamespace(op_type=op) for op in operators])
    session = SimpleNamespace(get_provider_graph_assignment_info=lambda: [part])
    return script.was_loaded(session, "mxr", script.backdate("mxr"))


def test_untouched_files_are_no_load_if_the_cpu_took_the_model():
    assert is_load("a GPU", "Conv") and not is_load("CPUExecutionProvider", "Conv")


def test_untouched_files_are_no_load_if_the_variable_names_another_folder(monkeypatch):
    for variable, loaded in (("mxr", True), (".", False)):
        monkeypatch.setenv(script.CACHE_VARIABLE, variable)
        assert is_load("a GPU", "Conv") == loaded


def test_a_context_model_is_no_load_if_other_nodes_were_compiled():
    assert is_load("a GPU", "EPContext") and not is_load("a GPU", "EPContext", "Conv")


def read_as_cpp_does(text):
    """std::quoted, and then the provider's check that nothing is left over."""
    characters, path = iter(text.removeprefix('"')), ""
    while (c := next(characters)) != '"':
        path += next(characters) if c == "\\" else c
    assert text.startswith('"') and not list(characters)
    return path


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.text(st.sampled_from('ab \t"\\/:é模')))
def test_a_path_reaches_amdgpu_ep_whole(name):
    gpu = SimpleNamespace(ep_metadata={"library_path": "amdgpu-ep.dll"})
    with mock.patch.multiple(
        script, subfolder=lambda *_: name, open_session=lambda *given: SimpleNamespace(**given[3])
    ):
        assert read_as_cpp_does(script.with_cache_dir("model", None, gpu, {}, "mxr").cache_dir) == name
