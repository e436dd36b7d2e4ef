"""Plain onnxruntime calls, without our script, as another program would make them."""

import json

from support.harness import finish, spawn

START = """
import json, sys, numpy as np, onnxruntime as ort
library, model, options, config, dims, batches = json.loads(sys.argv[1])
ort.register_execution_provider_library("MyName", library)
settings = ort.SessionOptions()
for item in config.items(): settings.add_session_config_entry(*item)
for item in dims.items(): settings.add_free_dimension_override_by_name(*item)
settings.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == "MyName"][:1], options)
model = open(model, "rb").read() if "bytes" in sys.argv[2:] else model
session = ort.InferenceSession(model, settings, enable_fallback=0)
print("\\n" + json.dumps([session.run(None, {"x": np.ones((n, 32), "f")})[0].tolist() for n in batches]))
"""
HERE = {"cache_dir": "."}
CONTEXT = {"ep.context_enable": "1", "ep.context_file_path": "ctx.onnx"}


def is_umbrella(amd):
    return "amdgpu-ep" in amd.library.name


def attempt(amd, model, options=None, config=None, dims=None, batches=(1,)):
    options = ({"profile": "migraphx"} if is_umbrella(amd) else {}) | (options or {})
    request = [str(amd.library), str(model), options, config or {}, dims or {}, batches]
    return finish(spawn(amd, "-c", START, json.dumps(request)))


def start(*arguments, **keywords):
    result = attempt(*arguments, **keywords)
    assert result.code == 0, result.err
    return json.loads(result.out.splitlines()[-1])


def fill(backend, model, folder, config=None, dims=None, batches=(1,), opened="by path"):
    """Plain onnxruntime calls make the cache."""
    amd = backend.name == "amd"
    options = HERE | ({"profile": "migraphx"} if is_umbrella(backend) else {}) if amd else backend.options
    code = START if amd else START.replace("MyName", "QNNExecutionProvider")
    request = [str(backend.library), str(model), options, config or {}, dims or {}, batches]
    result = finish(spawn(backend, "-c", code, json.dumps(request), opened, cwd=folder))
    assert result.code == 0, result.err
