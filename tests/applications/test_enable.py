"""enable(): which sessions it takes over, and what carries over to them."""

import copy
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from applications.helpers import (
    CPU,
    InferenceSession,
    Log,
    answerer,
    assert_same,
    compile_in_process,
    encoder,
    in_own_process,
    last_answerer,
    ones,
    plain_session,
    programs,
    run_process,
    sentence,
)
from support import harness, models

import mxr_cache
from mxr_cache import UserError


def enable(backend, cache, **keywords):
    """With compiles that are waited for. Returns the log."""
    compile_in_process()
    mxr_cache.enable(cache, **{"wait": True} | backend.keywords | keywords)
    return Log()


def is_untouched(session):
    return not hasattr(session, "wait")


def settings_with(**attributes):
    settings = ort.SessionOptions()
    for name, value in attributes.items():
        setattr(settings, name, value)
    return settings


def settings_after(method, *arguments):
    settings = ort.SessionOptions()
    getattr(settings, method)(*arguments)
    return settings


@pytest.mark.version
@in_own_process
def test_a_session_that_asks_for_the_cpu_for_migraphx_or_for_nothing_runs_on_the_gpu(amd, model, cache):
    earlier, log = plain_session(model), enable(amd, cache)
    for arguments in [
        {},
        {"providers": []},
        {"providers": [CPU]},
        {"providers": (CPU,), "provider_options": [{}]},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": ["AzureExecutionProvider", CPU]},
        {"providers": [("MIGraphXExecutionProvider", {"device_id": 0}), CPU]},
        {"providers": ["AMDGPUExecutionProvider"]},
        {"providers": [("CUDAExecutionProvider", {"device_id": 0}), CPU]},
        {"providers": ["MIGraphXExecutionProvider", "ROCMExecutionProvider", CPU]},
        {"sess_options": ort.SessionOptions(), "enable_fallback": 1},
    ]:
        assert answerer(InferenceSession(path_or_bytes=model, **arguments)) == "gpu", arguments
    assert answerer(InferenceSession(model.name)) == answerer(InferenceSession(model.read_bytes())) == "gpu"
    assert answerer(earlier) == "cpu" and amd.events("compile") == 2 and not log.warnings


@pytest.mark.version
@in_own_process
def test_a_session_that_asks_for_another_accelerator_is_left_alone_and_the_log_says_so(standin, model, cache):
    os.environ["STANDIN_BUILT_IN"] = "DmlExecutionProvider"
    log = enable(standin, cache)
    policy = settings_after("set_provider_selection_policy", ort.OrtExecutionProviderDevicePolicy.PREFER_NPU)
    assert is_untouched(InferenceSession(model, policy))
    assert is_untouched(InferenceSession(model, providers=[CPU, ("DmlExecutionProvider", {})]))
    assert log.saying("chooses a provider") and log.saying("asks for DmlExecutionProvider")
    assert not log.warnings and not harness.entries(cache)


@pytest.mark.version
@in_own_process
def test_what_the_library_set_carries_over_unless_enable_says_otherwise(amd, open_model, cache):
    log, level = enable(amd, cache, settings={"logid": "ours"}), ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    wanted = {"intra_op_num_threads": 1, "enable_mem_pattern": False, "graph_optimization_level": level}
    settings = settings_with(logid="theirs", **wanted)
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.add_free_dimension_override_by_name("N", 3)
    session = InferenceSession(open_model, settings)
    assert session.get_inputs()[0].shape == [3, 32] and answerer(session, 3) == "gpu" and not log.warnings
    assert log.saying("x [3, 32]") and amd.events("compile") == 1
    if "PYTHONPATH" not in amd.env:  # the stand-in's session has options of its own
        used = session.get_session_options()
        assert {name: getattr(used, name) for name in wanted} == wanted and used.logid == "ours"
    same = {"options": {"session.intra_op.allow_spinning": "0"}, "dims": {"N": 3}, "optimization": "basic"}
    mxr_cache.cached_session(open_model, cache, only_if_cached=True, **amd.keywords | same)
    enable(amd, cache, optimization="extended")
    InferenceSession(open_model, settings)
    assert log.saying("changed: the optimization level (it was basic)")


@pytest.mark.version
@in_own_process
def test_what_cannot_carry_over_leaves_the_session_alone_with_one_warning(standin, model, cache):
    older = ort.SessionOptions()
    log, weights = enable(standin, cache), ort.OrtValue.ortvalue_from_numpy(models.weights(1))
    cases = {
        "older than enable()": {"sess_options": older},
        "optimized_model_filepath": {"sess_options": settings_with(optimized_model_filepath="saved.onnx")},
        "use_deterministic_compute": {"sess_options": settings_with(use_deterministic_compute=True)},
        "execution_order": {"sess_options": settings_with(execution_order=ort.ExecutionOrder.PRIORITY_BASED)},
        "add_initializer": {"sess_options": settings_after("add_initializer", "w", weights)},
        "denotation": {"sess_options": settings_after("add_free_dimension_override_by_denotation", "DATA_BATCH", 1)},
        "own.key": {"sess_options": settings_after("add_session_config_entry", "own.key", "1")},
        "disabled_optimizers": {"disabled_optimizers": ["ConstantFolding"]},
        "migraphx_fp16_enable": {"providers": [("MIGraphXExecutionProvider", {"migraphx_fp16_enable": 1}), CPU]},
    }
    for words, arguments in cases.items():
        log.records.clear()
        session = InferenceSession(model, **arguments)
        assert is_untouched(session) and answerer(session, seed=int(words == "add_initializer")) == "cpu"
        (warning,) = log.warnings
        assert words in warning and str(model) in warning, warning
    assert Path("saved.onnx").exists() and not harness.entries(cache)


@pytest.mark.version
def test_every_attribute_of_session_options_is_either_carried_over_or_noticed():
    from onnxruntime.capi.onnxruntime_pybind11_state import SessionOptions

    from mxr_cache.enabling.carry_over import HARMLESS_SETTINGS, NOT_CARRIED_OVER

    attributes = {name for name, value in vars(SessionOptions).items() if isinstance(value, property)}
    assert attributes - {*HARMLESS_SETTINGS, *NOT_CARRIED_OVER} == {"graph_optimization_level"}


@pytest.mark.windows
@in_own_process
def test_models_chooses_by_path_and_a_later_call_adds_and_wins(standin, tmp_path):
    det, rec, other = (models.dense(tmp_path / name) for name in ("ocr/det.onnx", "ocr/rec.onnx", "other/x.onnx"))
    enable(standin, "first", models=["ocr/*.onnx"])
    assert is_untouched(InferenceSession(other)) and is_untouched(InferenceSession(det.read_bytes()))
    enable(standin, "second", models=["rec.*", other])
    os.chdir(det.parent)
    assert [answerer(InferenceSession(path)) for path in (det.name, rec, other)] == ["gpu"] * 3
    assert [len(programs(tmp_path / name)) for name in ("first", "second")] == [1, 2]
    enable(harness.CPU, "third", models=["det.onnx"])
    assert is_untouched(InferenceSession(det)) and answerer(InferenceSession(rec)) == "gpu"


@in_own_process
def test_pad_and_dims_apply_to_the_models_that_have_those_dimensions(amd, model, open_model, cache, tmp_path):
    text = encoder(tmp_path / "encoder.onnx")
    plain, log = plain_session(text), enable(amd, cache, pad={"sequence_length": [8]}, dims={"N": 2})
    session = InferenceSession(text)
    for length in (3, 5):
        assert_same(session.run(None, sentence(length)), plain.run(None, sentence(length)))
    assert last_answerer(session) == answerer(InferenceSession(model)) == "gpu"
    for wait in (True, False):
        enable(amd, cache, dims={"N": 2}, wait=wait)
        pinned = InferenceSession(open_model)
        answerers = [pinned.wait() and answerer(pinned, batch) for batch in (3, 3, 2, 2)]
        assert answerers == ["cpu", "cpu", "gpu", "gpu"]  # the library knows nothing of `dims`
    assert amd.events("compile") == 3 and not log.warnings, log.warnings


class Doubling(InferenceSession):
    """It is pickled as insightface's subclass is."""

    def __init__(self, path):
        super().__init__(path, providers=[CPU])
        self.path = path

    def run(self, names, feed):
        return super().run(names, {"x": feed["x"] * 2})

    def __getstate__(self):
        return {"path": self.path}

    def __setstate__(self, state):
        self.__init__(state["path"])


class WithOwnHelper(InferenceSession):
    def _run(self, x):
        return self.run(None, {"x": x})[0]


@in_own_process
def test_a_librarys_subclass_keeps_its_behaviour(amd, model, cache):
    from applications.test_enable import Doubling  # under a name that pickle can import

    log = enable(amd, cache)
    first = Doubling(model)
    for session in (first, type(first)(model), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert isinstance(session, Doubling) and session.path == model
        assert session.run(None, ones())[0].tolist() == np.multiply(models.expected(0), 2).tolist()
        assert last_answerer(session) == "gpu"
    assert answerer(type(InferenceSession(model))(model)) == "gpu" and not log.warnings
    assert WithOwnHelper(model)._run(ones()["x"]).tolist() == models.expected(0)


@pytest.mark.parametrize("open_dimension", [False, True])
@in_own_process
def test_where_the_cache_refuses_a_model_the_library_gets_its_own_session(standin, cache, tmp_path, open_dimension):
    os.environ["STANDIN_FAULT"] = "wrong:run"
    model, log = models.dense(tmp_path / "model.onnx", batch="N" if open_dimension else 1), enable(standin, cache)
    session = InferenceSession(model, settings_with(logid="theirs"))
    assert [answerer(session) for _ in range(3)] == ["cpu"] * 3 and session.get_session_options().logid == "theirs"
    (warning,) = log.warnings
    assert "disagrees with the CPU" in warning and standin.events("compile") == 1


def failure_of(call):
    with pytest.raises(Exception) as raised:
        call()
    return raised.type, str(raised.value), isinstance(raised.value.__context__, UserError)


@pytest.mark.version
@pytest.mark.parametrize("wait", [True, False])
@in_own_process
def test_a_librarys_own_mistakes_raise_onnxruntimes_own_errors(amd, model, open_model, cache, wait):
    Path("junk.onnx").write_bytes(b"junk")
    unknown = models.unary(Path("unknown.onnx"), "Nonsense")
    openings = [["missing.onnx"], ["junk.onnx"], [b"junk"], [b""], [unknown], [None], [5], [], [model, [CPU]]]
    feeds = [{}, {"z": 1} | ones(), {"x": np.ones((1, 5), "f")}, {"x": np.ones(32, "f")}, {"x": np.ones((1, 32), "b")}]
    runs = [[None, feed] for feed in feeds] + [[["z"], ones()]]

    def failures():
        found = [failure_of(lambda given=given: InferenceSession(*given)) for given in openings]
        for session in map(InferenceSession, (model, open_model)):
            answerer(session)
            found += [failure_of(lambda given=given, own=session: own.run(*given)) for given in runs]
            found.append(answerer(session))
        return found

    expected = ["gpu" if item == "cpu" else item for item in failures()]
    log = enable(amd, cache)
    for path in (model, open_model):
        answerer(InferenceSession(path))
    enable(amd, cache, wait=wait)
    for found, wanted in zip(failures(), expected, strict=True):
        assert found == wanted, (found, wanted)
    assert not log.warnings, log.warnings


@in_own_process
def test_with_no_amd_gpu_it_changes_nothing(model, cache):
    before, log = (InferenceSession.__init__, vars(ort.SessionOptions).copy()), Log()
    for keywords in ({}, {"wait": True}, {"provider": "amdgpu"}, {"provider": "migraphx"}, {"device": 1}):
        mxr_cache.enable(cache, **keywords)
    if os.environ.get("MXR_TEST_EP_LIBRARY") and not is_untouched(InferenceSession(model)):
        return  # this machine has one
    assert (InferenceSession.__init__, vars(ort.SessionOptions).copy()) == before
    assert answerer(InferenceSession(model)) == "cpu" and not log.warnings and not cache.exists()


@pytest.mark.parametrize("wait", [True, False])
@in_own_process
def test_with_a_plugin_but_no_gpu_the_cpu_answers_and_later_sessions_are_untouched(standin, model, cache, wait):
    os.environ["STANDIN_GPUS"] = ""
    log = enable(standin, cache, wait=wait)
    sys.frozen = False
    first = InferenceSession(model)
    assert (wait or first.wait()) and answerer(first) == "cpu" and is_untouched(InferenceSession(model))
    assert len(log.warnings) == 1 and not programs(cache)


def test_importing_the_package_changes_nothing():
    program = (
        "import os, onnxruntime as o\n"
        "def state(): return [dict(os.environ), *(dict(vars(x)) for x in (o, o.InferenceSession, o.SessionOptions))]\n"
        "before = state(); import mxr_cache; assert state() == before and not os.listdir()"
    )
    result = harness.finish(harness.spawn(harness.CPU.with_env(PYTHONPATH=harness.ROOT), "-c", program))
    assert result == harness.Result(0, "", "")


def refuse_each(cases):
    before = InferenceSession.__init__
    for keywords, words in cases:
        with pytest.raises(UserError, match=words):
            mxr_cache.enable(**keywords)
    assert InferenceSession.__init__ is before


def test_a_bad_argument_is_refused_on_every_pc():
    cases = [
        ({"models": 5}, "`models` cannot be 5"),
        ({"models": [""]}, "list of patterns"),
        ({"cache_dir": ["*.onnx"]}, "`cache_dir` must be a path"),
        ({"pad": {"N": []}}, "is empty"),
        ({"options": {"cache_dir": "x"}}, "cache_dir"),
        ({"ep_library": "missing.dll"}, "does not exist"),
        ({"model": "x.onnx"}, "no keyword `model`.*models"),
        ({"padding": {}}, "no keyword `padding`.* pad"),
    ]
    run_process(harness.CPU, refuse_each, cases)


@in_own_process
def test_a_session_keeps_the_options_that_it_was_opened_with(standin, cache, tmp_path):
    enable(standin, cache)
    model, settings = models.with_default(tmp_path / "model.onnx"), ort.SessionOptions()
    session = ort.InferenceSession(model, settings)
    settings.optimized_model_filepath = str(tmp_path / "for the next session.onnx")
    session.run(None, {"x": np.ones((1, 4), np.float32), "k": np.ones(4, np.float32)})
    assert last_answerer(session) == "cpu" and not os.path.exists(settings.optimized_model_filepath)


def on_the_gpu(array):
    return ort.OrtValue.ortvalue_from_numpy(array, "gpu", 0, 0x1002)


@in_own_process
def test_tensors_on_the_device_work_before_any_program_and_with_each(amd, open_model, cache):
    mxr_cache.enable(cache, **amd.keywords)
    session = InferenceSession(open_model)
    for batch, expected in ((1, "cpu"), (1, "gpu"), (2, "cpu")):
        x, y = on_the_gpu(ones(batch)["x"]), on_the_gpu(np.zeros((batch, 16), np.float32))
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
        session.run_with_iobinding(binding)
        assert binding.copy_outputs_to_cpu()[0].tolist() == models.expected(0, batch)
        assert not amd.is_real or y.numpy().tolist() == binding.get_outputs()[0].numpy().tolist() == models.expected(
            0, batch
        )
        assert last_answerer(session) == expected
        assert session.run_with_ort_values(None, {"x": x})[0].numpy().tolist() == models.expected(0, batch)
        assert session.wait()


@in_own_process
def test_the_gpu_is_listed_once_a_session_is_taken_over(amd, open_model, cache):
    mxr_cache.enable(cache, **amd.keywords)
    session = InferenceSession(open_model)
    assert any(entry.device.vendor_id == 0x1002 for entry in ort.get_ep_devices()) and session.wait(0)


@in_own_process
def test_a_binding_that_is_never_run_gets_no_warning(amd, open_model, cache):
    log, session = enable(amd, cache), InferenceSession(open_model)
    binding = ort.IOBinding(session)
    assert answerer(session) == "gpu" and not log.warnings
    binding.bind_cpu_input("x", ones()["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert "IOBinding(session)" in log.warnings[0]


def test_with_no_amd_gpu_it_says_why_and_imports_nothing_heavy():
    program = (
        "import logging, sys, mxr_cache; logging.basicConfig(level='INFO'); mxr_cache.enable()\n"
        "print({'numpy', 'onnxruntime', 'subprocess'} & sys.modules.keys())"
    )
    result = harness.finish(harness.spawn(harness.CPU.with_env(PYTHONPATH=harness.ROOT), "-c", program))
    if os.environ.get("MXR_TEST_EP_LIBRARY") and not result.err:
        pytest.skip("this machine has an AMD GPU")
    assert result.out.strip() == "set()" and "enable() does nothing: no AMD plugin" in result.err
