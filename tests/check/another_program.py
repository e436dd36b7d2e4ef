"""The plain onnxruntime calls of support/plain.py, in pretend processes."""

import contextlib
import json

from check.pretend import python
from support.plain import HERE, START, is_umbrella


def attempt(backend, model, options=None, config=None, dims=None, batches=(1,), code=START, opened="by path"):
    options = ({"profile": "migraphx"} if is_umbrella(backend) else {}) | (options or {})
    return python(
        backend,
        code,
        json.dumps([str(backend.library), str(model), options, config or {}, dims or {}, batches]),
        opened,
    )


def start(*arguments, **keywords):
    """The outputs for each batch of ones."""
    result = attempt(*arguments, **keywords)
    assert result.code == 0, result.err
    return json.loads(result.out.splitlines()[-1])


def fill(backend, model, folder, config=None, **keywords):
    """Makes a cache in the folder."""
    with contextlib.chdir(folder):
        if backend.name == "amd":
            start(backend, model, HERE, config, **keywords)
        else:
            start(backend, model, backend.options, config, code=QNN_START, **keywords)


# It loads its context models only under its usual name, and this process may have registered it before.
QNN_START = START.replace("MyName", "QNNExecutionProvider").replace(
    "ort.register_", 'if all(d.ep_name != "QNNExecutionProvider" for d in ort.get_ep_devices()): ort.register_'
)
