"""Loads and runs ONNX image models with ONNX Runtime, without its logging or telemetry."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flowprofile.stream.errors import InputError, require_extra
from flowprofile.stream.paths import path_exists
from flowprofile.stream.process import disable_onnx_runtime_telemetry

from .preprocessing import Image, Preprocessing

MAX_MODEL_BYTES = 2**31 - 1  # the limit of one ONNX file
CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"
INPUT_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}


class OnnxModel:
    """Runs an image classifier of any layout, input dtype and batch size.

    Args:
        session: an `InferenceSession` with one input, of RGB images. Its first output has one
            value per class.
        name: the model's name in error messages.

    Attributes:
        size: the input's (height, width), or None if the model accepts any.
    """

    def __init__(self, session: Any, name: str) -> None:
        inputs = session.get_inputs()
        shape = [
            length if isinstance(length, int) and length > 0 else None for length in inputs[0].shape
        ]
        if len(inputs) != 1 or len(shape) != 4 or inputs[0].type not in INPUT_DTYPES:
            signature = ", ".join(f"{tensor.type} {tensor.shape}" for tensor in inputs)
            raise InputError(f"{name} takes {signature}, not one batch of images")
        self._is_channels_first = shape[1] == 3 or (shape[1] is None and shape[3] != 3)
        if not self._is_channels_first and shape[3] != 3:
            raise InputError(f"{name} takes {inputs[0].shape}, not images with 3 channels")
        height, width = shape[2:] if self._is_channels_first else shape[1:3]
        self.size = (height, width) if height and width else None
        self._fixed_batch_size = shape[0]
        self._session, self._input, self._name = session, inputs[0], name
        self._output_name = session.get_outputs()[0].name

    def __call__(self, images: Image, preprocessing: Preprocessing) -> NDArray[np.float64]:
        """Return (n, outputs) float64 for (n, height, width, 3) uint8 `images`.

        A model with uint8 input receives the pixels without normalization.
        """
        dtype = INPUT_DTYPES[self._input.type]
        if dtype is np.uint8:
            planes: np.ndarray = images.transpose(0, 3, 1, 2)
        else:
            planes = preprocessing.normalize(images)
        inputs = planes if self._is_channels_first else planes.transpose(0, 2, 3, 1)
        batch_size = self._fixed_batch_size or len(inputs)
        batch_count = -(-len(inputs) // batch_size)
        padded = np.resize(inputs, (batch_count * batch_size, *inputs.shape[1:])).astype(dtype)
        try:
            outputs = [self._run_batch(batch) for batch in np.split(padded, batch_count)]
        except Exception as error:
            message = _format_runtime_error(error)
            raise InputError(f"{self._name} cannot classify images: {message}") from None
        return np.concatenate(outputs, dtype=np.float64)[: len(inputs)]

    def _run_batch(self, batch: np.ndarray) -> np.ndarray:
        (output,) = self._session.run([self._output_name], {self._input.name: batch})
        return output.reshape(len(batch), -1)


def import_onnx_runtime() -> Any:
    """Return the `onnxruntime` module, with telemetry disabled."""
    disable_onnx_runtime_telemetry()
    require_extra("a classifier", "classify", "onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def check_model_file(path: Path) -> os.stat_result:
    """Return the `stat` of `path`. Raises `InputError` if it is no file, or too large."""
    if not (path_exists(path) and path.is_file()):
        raise InputError(f"{path}: no such model file")
    if (stat := path.stat()).st_size > MAX_MODEL_BYTES:
        raise InputError(f"{path} is over ONNX's limit of 2 GB")
    return stat


def open_session(
    model: Path | bytes, *, threads: int = 1, gpu: bool = False, optimize: bool = True
) -> Any:
    """Return an `InferenceSession`.

    Args:
        gpu: use CUDA, if ONNX Runtime's GPU build is installed.
        optimize: False loads faster, for reading only the metadata.
    """
    runtime = import_onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # fatal only: errors are raised as exceptions anyway
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    use_cuda = gpu and CUDA_PROVIDER in runtime.get_available_providers()
    providers = [CUDA_PROVIDER, CPU_PROVIDER] if use_cuda else [CPU_PROVIDER]
    try:
        return runtime.InferenceSession(model, options, providers)
    except Exception as error:  # ONNX Runtime's exceptions have no other common base
        name = model if isinstance(model, Path) else "the model"
        message = _format_runtime_error(error)
        raise InputError(f"{name} is not a usable ONNX model: {message}") from None


def _format_runtime_error(error: Exception) -> str:
    """Return ONNX Runtime's error message on one line, without its status codes."""
    text = " ".join(str(error).split())
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .* failed:)?", "", text)
