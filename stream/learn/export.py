"""Exports a backbone and its head as one ONNX file."""

import warnings

import numpy as np

from flowprofile.stream.classify.classifier import softmax
from flowprofile.stream.classify.metadata import ModelMetadata, serialize_model
from flowprofile.stream.classify.onnx_model import OnnxModel, open_session
from flowprofile.stream.classify.preprocessing import Image
from flowprofile.stream.errors import FlowprofileError, require_extra
from flowprofile.stream.process import silence_onnx_export_loggers

from .backbone import Backbone
from .fine_tuning import create_linear_layer
from .linear_head import LinearHead
from .pytorch import torch

# PyTorch would report a missing `onnxscript` only at the export, after the training.
require_extra("training", "train", "onnxscript", load=False)

SCORE_TOLERANCE = 0.01  # absolute difference of probabilities between ONNX Runtime and PyTorch


def export_onnx_model(
    backbone: Backbone, head: LinearHead, metadata: ModelMetadata, samples: Image
) -> bytes:
    """Return the content of the model file. Moves `backbone` to the CPU.

    Args:
        samples: (n, size, size, 3) uint8, which ONNX Runtime and PyTorch must score alike.
    """
    model = torch.nn.Sequential(backbone.cpu(), create_linear_layer(head)).eval()
    example_input = backbone.create_batch(np.resize(samples, (2, *samples.shape[1:])))
    silence_onnx_export_loggers()
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (example_input,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FlowprofileError("PyTorch cannot export this backbone: choose another") from error
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, which contain this machine's paths
    content = serialize_model(proto, metadata)
    exported_model = OnnxModel(open_session(content), "the exported model")
    onnx_scores = softmax(exported_model(samples, metadata.preparation))
    torch_scores = softmax(head(backbone.extract_features(samples)))
    if not np.allclose(onnx_scores, torch_scores, atol=SCORE_TOLERANCE):
        raise FlowprofileError(
            f"this backbone's ONNX scores differ from PyTorch's by more than {SCORE_TOLERANCE}: "
            "choose another"
        )
    return content
