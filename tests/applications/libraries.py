"""Small imitations of how four real libraries open and use their sessions. None knows of the cache."""

import numpy as np
import onnxruntime as ort
from applications.helpers import CPU, image, sentence
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession  # the stand-in replaces ort's name
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument


class Magika:
    def __init__(self, path):
        ort.disable_telemetry_events()
        self.session = ort.InferenceSession(path, providers=[CPU])

    def answers(self):
        for files in (1, 3, 1, 3):
            yield self.session.run(["y"], {"x": [list(range(start, start + 32)) for start in range(files)]})[0]


class RapidOcr:
    def __init__(self, path):
        settings = ort.SessionOptions()
        settings.log_severity_level, settings.enable_cpu_mem_arena = 4, False
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        providers = [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]
        self.session = InferenceSession(str(path), sess_options=settings, providers=providers)
        assert isinstance(self.session, InferenceSession) and CPU in self.session.get_providers()
        assert self.session.get_modelmeta().custom_metadata_map["character"] == "a\nb"

    def answers(self):
        for sides in [(4, 6), (6, 4)] * 2:
            names = [output.name for output in self.session.get_outputs()]
            yield self.session.run(names, {self.session.get_inputs()[0].name: image(*sides)["x"]})[0]


class FastEmbed:
    def __init__(self, path):
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        settings.enable_mem_pattern = False
        self.session = ort.InferenceSession(str(path), providers=[CPU], sess_options=settings)
        assert CPU in self.session.get_provider_options()

    def answers(self):
        for length in (3, 7, 2, 8, 5):
            feed, options = sentence(length), ort.RunOptions()
            assert {arg.name for arg in self.session.get_inputs()} == feed.keys()
            try:
                self.session.run(["another model's output"], feed, options)
            except InvalidArgument:
                yield self.session.run(None, feed, options)[0]


class Piper:
    def __init__(self, path):
        self.session = ort.InferenceSession(path.read_bytes(), sess_options=ort.SessionOptions(), providers=[CPU])

    def answers(self):
        for phonemes in (2, 2, 2):
            yield self.session.run(None, {"x": np.ones((phonemes, 32), np.float32)})[0]
