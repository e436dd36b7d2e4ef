"""A tiny model that shows whether a GPU works, before a long compile."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from mxr_cache.children import Children
from mxr_cache.errors import UserError
from mxr_cache.gpus import list_gpus
from mxr_cache.providers import Provider, Setup, make_setup
from mxr_cache.sessions import cache_variables_hidden, placement, start_session
from mxr_cache_example import Options

TRIAL_SECONDS = 60  # a Radeon user's log shows such a trial taking 1.2 s


def trial_of(gpu: Provider, options: Options, scratch: Path) -> Callable[[], None]:
    """A wrong GPU opens a session happily, and fails at the first run. So run a tiny model before a long compile."""
    import onnx.parser

    # Two nodes, since older releases fail on one.
    graph = "trial (float[4] x) => (float[4] y) { twice = Add(x, x)  y = Mul(twice, x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), scratch / "trial.onnx")
    routing = {key: value for key, value in options.items() if key == "device_id"}
    return partial(run_trial, make_setup(gpu, routing), scratch / "trial.onnx")


def run_trial(setup: Setup, model: Path) -> None:
    with cache_variables_hidden(setup.traits):
        session = start_session(setup, model, {})
    (answer,) = session.run(None, {"x": np.arange(1, 5, dtype=np.float32)})
    if not np.allclose(answer, [2, 8, 18, 32], rtol=0.05) or placement(session, setup.traits).all_on_cpu:
        raise UserError("a tiny model did not run there, or gave a wrong answer")


def list_in_child(children: Children, plugin: Provider) -> list[Provider]:
    return children.require(partial(list_gpus, plugin), "loading the plugin")


def prove_in_child(children: Children, options: Options, gpu: Provider) -> None:
    if gpu.traits.name == "amdgpu":
        children.require(trial_of(gpu, options, children.scratch), "trying the GPU")
