"""Threads, I/O binding, OrtValues and run_async() all reach the program for their shapes."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from support import models
from support.harness import programs
from support.models import expected
from support.plain import binding_works

WAYS = ["run", "ort_values", "async", "bind_cpu", "bind_value", "bind_pointer"]
BINDING_WORKS = {}  # by library


@pytest.fixture
def needs_binding(amd, tmp_path):
    if "PYTHONPATH" not in amd.env:
        if amd.library not in BINDING_WORKS:
            BINDING_WORKS[amd.library] = binding_works(amd, models.dense(tmp_path / "trial.onnx", batch="N"))
        if not BINDING_WORKS[amd.library]:
            pytest.skip("this release's I/O binding is broken even with no cache")


def ones(batch):
    return np.ones((batch, 32), np.float32)


def run_in_way(session, way, x):
    value = ort.OrtValue.ortvalue_from_numpy(x)
    if way == "run":
        return session.run(None, {"x": x})[0]
    if way == "ort_values":
        return session.run_with_ort_values(None, {"x": value})[0].numpy()
    if way == "async":
        done = Future()
        session.run_async(None, {"x": x}, lambda outputs, _, error: done.set_result(outputs or error), None)
        return done.result()[0]
    binding = ort.IOBinding(session) if way == "own_binding" else session.io_binding()
    if way == "bind_cpu":
        binding.bind_cpu_input("x", x)
    elif way == "bind_pointer":
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    else:
        binding.bind_ortvalue_input("x", value)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


def threads_are_right(session, way, batches):
    gate = threading.Barrier(len(batches))

    def work(batch):
        gate.wait()
        return [run_in_way(session, way, ones(batch)).tolist() for _ in range(10)]

    with ThreadPoolExecutor(len(batches)) as pool:
        return list(pool.map(work, batches)) == [[expected(0, batch)] * 10 for batch in batches]


@pytest.mark.version
@pytest.mark.parametrize("way", WAYS)
def test_threads_share_a_session_and_each_shape_is_compiled_once(start, amd, open_model, cache, request, way):
    if "bind" in way:
        request.getfixturevalue("needs_binding")
    seen = start(amd, open_model, batches=[])
    assert threads_are_right(seen.session, way, [1, 2, 3, 4] * 2)
    assert len(programs(cache)) == len(seen.said("compiling for")) == amd.events("compile") == 4


@pytest.mark.parametrize("way", [*WAYS, "own_binding"])
def test_threads_take_turns_on_a_program_for_fixed_shapes(start, amd, model, request, way):
    if "bind" in way:
        request.getfixturevalue("needs_binding")
    seen = start(amd, model, batches=[])
    assert threads_are_right(seen.session, way, [1] * 4) and not seen.said("WARNING") and amd.events("compile") == 1


def test_threads_may_run_more_shapes_than_stay_loaded(start, amd, open_model):
    assert threads_are_right(start(amd, open_model, batches=[], resident=2).session, "run", [1, 2, 3, 4])
    assert amd.events("compile") == 4


def test_threads_share_an_uncached_session_too(start, amd, open_model):
    session = start(amd, open_model, batches=[], options={"disable_caching": "1"}).session
    assert threads_are_right(session, "run", [1, 2, 3, 4] * 2)


@pytest.mark.version
def test_a_binding_that_hides_its_shapes_runs_on_the_cpu_and_says_so(start, amd, open_model):
    seen = start(amd, open_model, batches=[])
    assert [run_in_way(seen.session, "own_binding", ones(n)).tolist() for n in (1, 2)] == [expected(0), expected(0, 2)]
    assert len(seen.said("Use session.io_binding()")) == 1 and amd.events("compile") == 0


def test_one_binding_follows_its_shapes_and_copies_what_is_bound(start, amd, open_model, needs_binding):
    session = start(amd, open_model, batches=[]).session
    binding = session.io_binding()
    for batch in (1, 2, 1):
        binding.bind_cpu_input("x", x := ones(batch))
        x[:] = 0
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == expected(0, batch)


def test_an_array_of_the_applications_own_class_reaches_the_child(start, standin, open_model, cache):
    class Frame(np.ndarray):
        """No child could import it."""

    seen = start(standin, open_model, batches=[], children=True)
    assert seen.run(x=ones(2).view(Frame)) == expected(0, 2) and not seen.said("WARNING")


def test_run_async_copies_its_inputs_and_uses_a_few_threads(start, amd, open_model):
    session, feed, results = start(amd, open_model, batches=[]).session, {"x": ones(1)}, []
    threads = set()

    def finished(outputs, result, error):
        threads.add(threading.get_ident())
        result.set_result(error or outputs[0].tolist())

    for number in range(20):
        feed["x"][:] = number
        results.append(Future())
        session.run_async(None, feed, finished, results[-1])
    assert [result.result() for result in results] == [(np.array(expected(0)) * n).tolist() for n in range(20)]
    assert len(threads) <= 4


def test_run_async_gives_an_error_to_its_callback(start, standin, open_model):
    session, done = start(standin.with_env(STANDIN_FAULT="wrong:compile"), open_model, batches=[]).session, Future()
    session.run_async(None, {"x": ones(1)}, lambda outputs, _, error: done.set_result((outputs, error)), None)
    assert done.result()[0] == [] and "disagrees with the CPU" in done.result()[1]


def test_after_set_providers_it_is_a_plain_session(start, amd, tmp_path, batch):
    seen = start(amd, models.dense(tmp_path / "model.onnx", batch=batch))
    seen.session.set_providers(["CPUExecutionProvider"])
    assert seen.session.get_providers() == ["CPUExecutionProvider"]
    assert seen.infer(2) == expected(0, 1 if batch == 1 else 2) and amd.events("compile") == 1
