"""One call of cached_session() and what came of it, and a look at what is on disk."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from support.harness import entries

from mxr_cache import cached_session

NO_CHILD = "A frozen or embedded application has no Python to start"


class Caller:
    """It opens the model, and runs it on ones in each batch size. `y` has the first output of each run."""

    def __init__(self, caplog, model, cache, batches, keywords):
        self.records, self.first_record = caplog.records, len(caplog.records)
        self.session = cached_session(model, cache, **keywords)
        self.y = [self.infer(batch) for batch in batches]
        self.outcomes = self.outcomes_so_far()

    def infer(self, batch=1):
        shapes = {
            x.name: [dim if isinstance(dim, int) else batch for dim in x.shape] for x in self.session.get_inputs()
        }
        return self.run(**{name: np.ones(shape, np.float32) for name, shape in shapes.items()})

    def run(self, **feed):
        return self.session.run(None, feed)[0].tolist()

    @property
    def log(self):
        """From the call on, but for the warning that every compile in the test's process gets."""
        lines = (f"{record.levelname} {record.getMessage()}" for record in self.records[self.first_record :])
        return [line for line in lines if NO_CHILD not in line]

    def said(self, words):
        return [line for line in self.log if words in line]

    def outcomes_so_far(self):
        return [line.split()[1].rstrip(":") for line in self.said("INFO ")]


def write_model(path, signature, nodes):
    """From ONNX's text format."""
    header = '<ir_version: 8, opset_import: ["": 17]>'
    onnx.save(onnx.parser.parse_model(f"{header} graph {signature} {{ {nodes} }}"), path)
    return path


def agrees_with_cpu(session, model, feed):
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    cpu = InferenceSession(str(model), settings, providers=["CPUExecutionProvider"])
    pairs = zip(session.run(None, feed), cpu.run(None, feed), strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-4) for a, b in pairs)


def model_copies(cache):
    return [entry for entry in entries(cache) if (entry / "model").is_dir()]


def program_entries(cache):
    return [entry for entry in entries(cache) if (entry / "manifest.json").exists() and not (entry / "model").is_dir()]


def temporary_folders(*parents):
    return [path for parent in parents for path in parent.rglob("mxr-tmp-*") if path.is_dir()]
