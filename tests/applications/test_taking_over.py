"""wait=False: the CPU answers at once, and the GPU takes over between two runs."""

import gc
import math
import queue
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from applications.helpers import CPU, InferenceSession, answerer, last_answerer, ones, programs
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import harness, models

from mxr_cache import NotCached, UserError


@pytest.fixture
def cpu_sessions(monkeypatch):
    """Call it for how many of the sessions that have answered on the CPU are alive."""
    seen, get_providers = weakref.WeakSet(), InferenceSession.get_providers

    def note(session):
        if get_providers(session) == [CPU]:
            seen.add(session)
        return get_providers(session)

    monkeypatch.setattr(InferenceSession, "get_providers", note)
    return lambda: (gc.collect(), len(seen))[1]


@pytest.mark.windows
@pytest.mark.version
def test_the_cpu_answers_until_the_program_is_stored_and_then_the_gpu(amd, at_once, gate, model, cache, log):
    session = at_once(amd, model)
    assert session.get_providers() == [CPU] and gate.reached()  # a fixed shape compiles before any run
    assert [answerer(session), answerer(session)] == ["cpu", "cpu"]
    assert session.wait(0) is False and session.wait(timeout=0.01) is False and not programs(cache)
    gate.open()
    assert session.wait() is True and len(programs(cache)) == 1
    assert last_answerer(session) == "cpu"
    assert [answerer(session), answerer(session)] == ["gpu", "gpu"]
    assert [line.split()[2] for line in log.saying("running on")] == [CPU, session.get_providers()[0]]
    assert amd.events("compile") == 1 and not log.warnings


def test_a_stored_fixed_shape_is_loaded_at_once(amd, at_once, waiting, model):
    waiting(amd, model)
    session = at_once(amd, model)
    assert session.wait(0) and last_answerer(session) == "gpu"
    assert answerer(session) == "gpu" and amd.events("compile") == 1


@pytest.mark.parametrize("first_run", ["", "1"], ids=["loads at opening", "loads at the first run"])
def test_the_builder_replaces_a_program_that_an_update_has_made_stale(
    standin, at_once, waiting, model, cache, first_run
):
    plugin = standin.with_env(STANDIN_FIRST_RUN=first_run)
    answerer(waiting(plugin, model))
    (stale,) = programs(cache)
    session = at_once(plugin.with_env(STANDIN_MXR_VERSION="2"), model)
    assert answerer(session) and session.wait() and answerer(session) == "gpu"
    assert len(programs(cache)) == 1 and not stale.exists()


def test_a_plugin_that_compiles_at_the_first_run_makes_no_run_wait(standin, at_once, gate, model):
    session = at_once(standin.with_env(STANDIN_FIRST_RUN=1), model)
    assert gate.reached() and answerer(session) == "cpu"
    gate.open()
    assert session.wait() and answerer(session) == "gpu" and standin.events("compile") == 1


def test_threads_get_right_answers_across_the_change(amd, at_once, gate, model):
    session, all_running = at_once(amd, model), threading.Barrier(5)
    settled = threading.Event()

    def work(factor):
        feed, expected = {"x": ones()["x"] * factor}, np.multiply(models.expected(0), factor)
        np.testing.assert_array_equal(session.run(None, feed)[0], expected)
        all_running.wait(60)
        while not settled.wait(0.002):
            np.testing.assert_array_equal(session.run(None, feed)[0], expected)
        for _ in range(20):
            np.testing.assert_array_equal(session.run(None, feed)[0], expected)

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(work, range(1, 5))
        try:
            all_running.wait(60)
            gate.open()
            session.wait()
        finally:
            settled.set()
        list(results)
    assert answerer(session) == "gpu"


@pytest.mark.version
def test_one_binding_and_run_async_work_across_the_change(standin, at_once, gate, model):
    session, x, results = at_once(standin, model), ones()["x"], queue.Queue()
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")

    def both_ways(factor):
        x[:] = factor  # as on the CPU, a bound array is read at each run
        expected = np.multiply(models.expected(0), factor).tolist()
        session.run_with_iobinding(binding)
        bound = last_answerer(session)
        assert binding.copy_outputs_to_cpu()[0].tolist() == expected
        session.run_async(None, {"x": x}, lambda *result: results.put(result), "mine")
        outputs, user_data, error = results.get(timeout=60)
        assert (outputs[0].tolist(), user_data, error) == (expected, "mine", "")
        return bound, last_answerer(session)

    assert both_ways(1) == ("cpu", "cpu")
    gate.open()
    assert session.wait() and both_ways(2) == both_ways(3) == ("gpu", "gpu")


def test_a_bound_output_is_filled_across_the_change(amd_binding, at_once, gate, model):
    session, y = at_once(amd_binding, model), np.zeros((1, 16), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", ones()["x"])
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert y.tolist() == models.expected(0)
    gate.open()
    session.wait()
    y[:] = 0
    session.run_with_iobinding(binding)
    assert y.tolist() == models.expected(0) and last_answerer(session) == "gpu"


@pytest.fixture
def amd_binding(amd):
    if (
        "PYTHONPATH" in amd.env
        or b"ORT_MIGRAPHX_COMPILE_BATCHES"
        not in amd.library.with_name(amd.library.name.replace("amdgpu-ep", "migraphx-backend")).read_bytes()
    ):
        pytest.skip("needs AMD's plugin, release 2609 or later: the stand-in fills no bound output")
    return amd


def test_with_fixed_shapes_the_cpus_session_is_freed(amd, at_once, gate, model, cpu_sessions):
    session = at_once(amd, model)
    assert answerer(session) == "cpu" and cpu_sessions() == 1
    gate.open()
    assert session.wait() and cpu_sessions() == 0


def test_a_callers_mistake_neither_ends_the_gpu_nor_keeps_the_cpu(amd, at_once, waiting, model, log, cpu_sessions):
    waiting(amd, model)
    session = at_once(amd, model)
    assert answerer(session) == "gpu"
    with pytest.raises(InvalidArgument, match="Unexpected input data type"):
        session.run(None, {"x": np.ones((1, 32), np.int8)})
    assert answerer(session) == "gpu" and not log.warnings
    assert cpu_sessions() == 0


def test_a_model_that_is_deleted_after_opening_goes_on_answering(amd, at_once, waiting, open_model, cache):
    answerer(waiting(amd, open_model))
    session = at_once(amd, open_model)
    open_model.unlink()
    shutil.rmtree(cache)
    assert answerer(session, 3) == "cpu"


def test_a_wrong_input_gets_onnxruntimes_error_also_once_the_model_is_deleted(amd, at_once, model):
    session = at_once(amd, model)
    assert session.wait(math.inf) and answerer(session) == "gpu"
    model.unlink()
    with pytest.raises(InvalidArgument, match="invalid dimensions"):
        answerer(session, 2)
    assert answerer(session) == "gpu"


def test_an_input_that_overrides_an_initializer_stays_on_the_cpu(amd, at_once, tmp_path):
    session, x = at_once(amd, models.with_default(tmp_path / "model.onnx")), {"x": np.ones((1, 4), np.float32)}
    for _ in range(3):
        assert session.wait() and session.run(None, x | {"k": np.full(4, 5, np.float32)})[0].tolist() == [[5] * 4]
    assert session.run(None, x)[0].tolist() == [[2] * 4] and session.get_providers()[0] != "CPUExecutionProvider"


def test_only_if_cached_starts_no_compile(amd, at_once, waiting, open_model):
    answerer(waiting(amd, open_model))
    session = at_once(amd, open_model, only_if_cached=True)
    assert [answerer(session, batch) for batch in (2, 2, 1)] == ["cpu", "cpu", "gpu"]
    assert session.wait() and answerer(session, 2) == "cpu" and amd.events("compile") == 1
    with pytest.raises(NotCached):
        at_once(amd, open_model, only_if_cached=True, optimization="basic")


def test_without_a_gpu_it_answers_and_the_next_start_hits(at_once, model, log):
    session = at_once(harness.CPU, model)
    assert answerer(session) == "cpu" and session.wait() and answerer(session) == "cpu"
    log.records.clear()
    assert answerer(at_once(harness.CPU, model)) == "cpu" and log.saying("hit: ") and not log.warnings


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "is empty"), (b"no model", "not an ONNX file"), ("Nonsense", "cannot open the model")]
)
def test_a_bad_model_is_refused_at_the_call(standin, at_once, tmp_path, content, words):
    model = models.unary(tmp_path / "bad.onnx", "Nonsense")
    if isinstance(content, bytes):
        model.write_bytes(content)
    with pytest.raises(UserError, match=words):
        at_once(standin, model)
