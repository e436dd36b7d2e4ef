"""Running a session for a comparison. numpy lacks bfloat16 and the float8 types, so those come and go as float32."""

import ctypes
import re
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as Session

from mxr_cache.graph.compare import Array, Arrays
from mxr_cache.provider.sessions import name_outputs

NARROW_FLOAT = re.compile(r"tensor\((bfloat16|float8\w+)\)")


def run_to_arrays(session: Session, feed: dict[str, Any]) -> Arrays:
    types = {arg.name: arg.type for arg in (*session.get_inputs(), *session.get_outputs())}
    if not any(map(NARROW_FLOAT.match, types.values())):
        return name_outputs(session, session.run(None, feed))
    values = {name: to_ort_value(np.asarray(array), types.get(name, "")) for name, array in feed.items()}
    return name_outputs(session, list(map(to_array, session.run_with_ort_values(None, values))))


def narrow_dtype(element: str) -> Any:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, element.replace("float8", "float8_")))


def to_ort_value(array: Array, type_name: str) -> Any:
    from onnx import TensorProto

    if not (narrow := NARROW_FLOAT.match(type_name)):
        return ort.OrtValue.ortvalue_from_numpy(array)
    rounded = array.astype(narrow_dtype(narrow[1]))
    bits = rounded.view(f"u{rounded.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.DataType.Value(narrow[1].upper()))


def to_array(value: Any) -> Any:
    if not (narrow := NARROW_FLOAT.match(value.data_type())):
        return np.array(value.numpy())
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, narrow_dtype(narrow[1])).reshape(value.shape()).astype(np.float32)
