"""What an application meets in time: another precision, other sizes, an update, a kill, workers and threads.

Each test runs on the script's recipes and on the package's.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest
from in_process import plugin  # noqa: F401 (a fixture)
from support import harness, models

import mxr_cache
import mxr_cache_example as script

pytestmark = pytest.mark.parametrize("module", [script, mxr_cache], ids=["script", "package"])
each_recipe = pytest.mark.parametrize("recipe", ["with_cache_dir", "with_env_var", "with_epcontext"])
WORKER = """
import sys, numpy as np
sys.path.insert(0, sys.argv[1])
import {} as module, mxr_cache_example as script
gpu, options = script.pick_gpu(script.find_plugin(sys.argv[2]))
session = module.with_epcontext("model.onnx", script.new_settings({{}}), gpu, options, "mxr")
print(session.run(None, {{"x": np.ones((1, 32), "f")}})[0].tolist())
"""


@pytest.fixture
def start(plugin, module):  # noqa: F811
    """One start, with plain SessionOptions. Returns its answer, and whether it loaded."""

    def start(recipe, model, entries=None, batch=1, value=1.0, library=plugin.library, **keywords):
        settings = ort.SessionOptions()
        for entry in (entries or {}).items():
            settings.add_session_config_entry(*entry)
        settings.add_free_dimension_override_by_name("N", batch)
        before = script.backdate("mxr")
        session = getattr(module, recipe)(str(model), settings, *script.pick_gpu(library), "mxr", **keywords)
        (answer,) = session.run(None, {"x": np.full((batch, 32), value, np.float32)})
        return answer.tolist(), script.was_loaded(session, "mxr", before)

    return start


def write_model(signature, nodes):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    onnx.save(onnx.parser.parse_model(f"{header} graph {signature} {{ {nodes} }}"), "model.onnx")
    return Path("model.onnx")


def start_worker(backend, module):
    return harness.spawn(backend, "-c", WORKER.format(module.__name__), harness.SCRIPT.parent, backend.library)


@each_recipe
@pytest.mark.parametrize(
    ("stem", "entry"),
    [("amdgpu-ep", "ep.migraphx.fp16_enable"), ("migraphx-backend", "ep.migraphxexecutionprovider.fp16_enable")],
)
def test_turning_fp16_off_gives_fp32_answers(start, recipe, model, stem, entry):
    library = harness.standin(Path("package").absolute(), stem).library
    half, full, half_again = (
        start(recipe, model, on, value=1.0001, library=library) for on in ({entry: "1"}, {}, {entry: "1"})
    )
    assert half[0] != full[0] and not full[1] and half_again == (half[0], True)


def test_a_context_follows_the_pinned_sizes_and_embed(start, standin):
    model = models.dense(Path("model.onnx"), batch="N")
    for loaded in (False, True):
        for batch, embed in ((1, False), (3, False), (3, True)):
            assert start("with_epcontext", model, batch=batch, embed=embed) == (models.expected(0, batch), loaded)
    assert standin.events("compile") == 3


@pytest.mark.parametrize("embed", [False, True])
@pytest.mark.parametrize("change", ["an update", "another GPU", "*.onnx", "*.mxr"])
def test_a_context_that_will_not_load_is_compiled_again_once(start, standin, model, monkeypatch, change, embed):
    start("with_epcontext", model, embed=embed)
    for file in Path("mxr").glob(f"*/{change}"):
        file.write_bytes(file.read_bytes()[:99])
    monkeypatch.setenv("STANDIN_MXR_VERSION", "2" if change == "an update" else "1")
    monkeypatch.setenv("STANDIN_ARCH", "gfx1201" if change == "another GPU" else "gfx1100")
    assert [start("with_epcontext", model, embed=embed)[0] for _ in range(2)] == [models.expected(0)] * 2
    assert standin.events("compile") == (1 if embed and change == "*.mxr" else 2)


def test_a_context_whose_write_was_cut_off_does_not_appear(module, standin, model):
    assert harness.finish(start_worker(standin.with_env(STANDIN_FAULT="kill:save"), module)).code
    assert not [*Path("mxr").glob("*/*.mxr"), *Path("mxr").glob("*/*.onnx")]
    assert [harness.answer(start_worker(standin, module)) for _ in range(2)] == [models.expected(0)] * 2
    assert (standin.events("compile"), standin.events("load")) == (2, 1)


@pytest.mark.windows
def test_workers_that_start_together_all_get_a_session(module, amd, model):
    workers = [start_worker(amd.with_env(STANDIN_FAULT="slow:compile"), module) for _ in range(3)]
    assert list(map(harness.answer, workers)) == [models.expected(0)] * 3
    stored = harness.contents(Path("mxr"))
    assert harness.answer(start_worker(amd, module)) == models.expected(0)
    assert harness.contents(Path("mxr")) == stored and len(stored) == 2


@each_recipe
def test_a_thread_never_gets_the_program_of_one_that_is_opening_its_own(module, plugin, monkeypatch, recipe):  # noqa: F811
    """The second thread tries to open a session, cached or not, just as the first is about to open its own."""
    first, second = (str(models.dense(Path(str(seed), "model.onnx"), seed)) for seed in (0, 1))
    gpu, options = script.pick_gpu(plugin.library)
    module.with_env_var(first, ort.SessionOptions(), gpu, options, "mxr")
    real, others, pool = ort.InferenceSession, [], ThreadPoolExecutor(2)

    def let_others_in(*arguments, **keywords):
        if threading.current_thread() is threading.main_thread() and getattr(arguments[1], "device", None):
            others.append(pool.submit(module.open_session, second, ort.SessionOptions(), gpu, options))
            others.append(pool.submit(getattr(module, recipe), second, ort.SessionOptions(), gpu, options, "mxr"))
            threading.Event().wait(0.2)
        return real(*arguments, **keywords)

    monkeypatch.setattr(ort, "InferenceSession", let_others_in)
    sessions = [module.with_env_var(first, ort.SessionOptions(), gpu, options, "mxr"), *(o.result() for o in others)]
    answers = [session.run(None, {"x": np.ones((1, 32), np.float32)})[0].tolist() for session in sessions]
    assert answers == [models.expected(seed) for seed in (0, 1, 1)] and script.CACHE_VARIABLE not in os.environ


@each_recipe
def test_a_loop_is_refused_by_name(start, recipe, standin):
    with pytest.raises(ValueError, match=r"A Loop cannot be cached.*Unroll it, or use the CPU"):
        start(recipe, models.doubling_loop(Path("model.onnx")))
    assert not standin.events("compile")


def test_a_context_that_could_never_load_is_refused_and_not_stored(start, monkeypatch):
    monkeypatch.setenv("STANDIN_UNSUPPORTED", "Tanh")
    with pytest.raises(ValueError, match="needs one partition"):
        start("with_epcontext", models.dense(Path("model.onnx"), ops=["Relu", "Tanh", "Abs", "Neg"]))
    assert not harness.contents(Path("mxr"))


@each_recipe
def test_each_pinned_size_has_its_own_folder_as_it_can_be_folded_into_the_program(start, recipe):
    model = write_model("(float[N, 32] x) => (float[N, 32] y)", "s = Shape<end=1>(x) n = Cast<to=1>(s) y = Mul(x, n)")
    for loaded in (False, True):
        for batch in (1, 3):
            assert start(recipe, model, batch=batch) == ([[batch] * 32] * batch, loaded)
    assert len(os.listdir("mxr")) == 2


@pytest.mark.parametrize("recipe", ["with_cache_dir", "with_env_var"])
@pytest.mark.parametrize("batch", [1, "unpinned"])
def test_with_nothing_pinned_the_shapes_are_not_in_the_folders_name(start, plugin, recipe, batch):  # noqa: F811
    """So the folders that earlier releases filled are still found."""
    model = models.dense(Path("model.onnx"), batch=batch)
    start(recipe, model)
    named = repr([[], sorted(script.pick_gpu(plugin.library)[1].items()), ()]).encode()
    assert os.listdir("mxr") == [sha256(named + sha256(model.read_bytes()).digest()).hexdigest()[:16]]


UNFIT = {
    "NonZero": ("(float[1, 32] x) => (int64[2, ?] y)", "t = Abs(x) y = NonZero(t)"),
    "RandomNormalLike": ("(float[1, 32] x) => (float[1, 32] y)", "r = RandomNormalLike(x) y = Add(x, r)"),
}


@each_recipe
@pytest.mark.parametrize("operator", UNFIT)
def test_what_migraphx_cannot_compute_is_refused_at_every_start(start, recipe, operator):
    model = write_model(*UNFIT[operator])
    for _ in range(2):
        with pytest.raises(ValueError, match=f"MIGraphX cannot compute.*{operator}.*Export the model"):
            start(recipe, model)


@each_recipe
def test_such_a_node_is_fine_where_the_cpu_takes_it(start, recipe, monkeypatch):
    monkeypatch.setenv("STANDIN_UNSUPPORTED", "NonZero")
    assert start(recipe, write_model(*UNFIT["NonZero"]))[0] == [[0] * 32, list(range(32))]
