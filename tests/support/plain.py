"""Plain onnxruntime calls, without our script, as another program would make them."""

import json
import os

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
BIND = """
x, binding = np.ones((1, 32), "f"), session.io_binding()
binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x, *place))
binding.bind_output("y")
session.run_with_iobinding(binding)
print(np.allclose(binding.copy_outputs_to_cpu()[0], session.run(None, {"x": x})[0]))
"""
HERE = {"cache_dir": "."}
CONTEXT = {"ep.context_enable": "1", "ep.context_file_path": "ctx.onnx"}


def is_umbrella(amd):
    return "amdgpu-ep" in amd.library.name


def attempt(amd, model, options=None, config=None, dims=None, batches=(1,), then=""):
    options = ({"profile": "migraphx"} if is_umbrella(amd) else {}) | (options or {})
    request = [str(amd.library), str(model), options, config or {}, dims or {}, batches]
    return finish(spawn(amd, "-c", START + then, json.dumps(request)))


def start(*arguments, **keywords):
    result = attempt(*arguments, **keywords)
    assert result.code == 0, result.err
    return json.loads(result.out.splitlines()[-1])


def binding_works(amd, model, place=("cpu", 0)):
    """On release 2608, I/O binding returns garbage, cached or not; on onnxruntime 1.32, only for device tensors."""
    result = attempt(amd.with_env(STANDIN_LOG=os.devnull), model, then=f"place = {place}" + BIND)
    assert result.code == 0, result.err
    return result.out.split()[-1] == "True"


def fill(backend, model, folder, config=None, dims=None, batches=(1,), opened="by path"):
    """Plain onnxruntime calls make the cache."""
    amd = backend.name == "amd"
    options = HERE | ({"profile": "migraphx"} if is_umbrella(backend) else {}) if amd else backend.options
    code = START if amd else START.replace("MyName", "QNNExecutionProvider")
    request = [str(backend.library), str(model), options, config or {}, dims or {}, batches]
    result = finish(spawn(backend, "-c", code, json.dumps(request), opened, cwd=folder))
    assert result.code == 0, result.err
