"""A tiny model that shows whether a GPU works, before a long compile."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.provider.environment import Options
from mxr_cache.provider.sessions import open_in, placement
from mxr_cache.provider.setup import Provider, Setup, make_setup
from mxr_cache.system.errors import Symptom, UserError, symptoms

TRIAL_SECONDS = 60  # a Radeon user's log shows such a trial taking 1.2 s
# MIGraphX takes these two operators from libraries of kernels, which do not cover every GPU.
TRIAL_MODEL = """
<ir_version: 8, opset_import: ["": 17]>
trial (float[1, 1, 3, 3] trial_x) => (float[1, 1, 2, 2] y)
<float[1, 1, 2, 2] kernel = {1, 2, 3, 4}, float[2, 2] weights = {1, 2, 3, 4}> {
    features = Conv(trial_x, kernel)
    y = MatMul(features, weights)
}
"""


def trial_of(gpu: Provider, options: Options) -> Callable[[], None]:
    """A wrong GPU opens a session happily, and fails at the first run. So run a tiny model before a long compile."""
    import onnx.parser

    routing = {key: value for key, value in options.items() if key == "device_id"}
    setup = make_setup(gpu, routing)
    shared = {name: value for name, value in setup.variables.items() if not name.startswith("ORT_")}
    return partial(
        run_trial, replace(setup, variables=shared), onnx.parser.parse_model(TRIAL_MODEL).SerializeToString()
    )


def run_trial(setup: Setup, model: bytes) -> None:
    try:
        session = open_in(None, None, setup, model, {})
        (answer,) = session.run(None, {"trial_x": np.arange(1, 10, dtype=np.float32).reshape(1, 1, 3, 3)})
    except Exception as error:  # the provider's errors have no common base
        if symptoms(error) != [Symptom.MIGRAPHX_FAILED]:
            raise
        raise UserError("MIGraphX could not compile a tiny Conv and MatMul, so it may lack kernels for it") from error
    if not np.allclose(answer.ravel(), [178, 262, 298, 442], rtol=0.05) or placement(session, setup.traits).all_on_cpu:
        raise UserError("a tiny model did not run there, or gave a wrong answer")


def open_idle_session(gpu: Provider) -> Session:
    """amdgpu-ep serves tensors on the device only once it has a session. This one is never run or compiled."""
    import onnx.parser

    model = onnx.parser.parse_model(TRIAL_MODEL.replace("float[1, 1, 3, 3]", "float[N, 1, 3, 3]"))
    return open_in(None, None, make_setup(gpu, {}), model.SerializeToString(), {})
