"""The metadata in a model file: its labels, and how its training images were made."""

import functools
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from flowprofile.stream.errors import InputError
from flowprofile.stream.offline import SummaryOptions
from flowprofile.stream.pooling.recipe import check_pooling

from .onnx_model import check_model_file, open_session
from .preprocessing import Preprocessing

METADATA_KEY = "flowprofile"  # in the ONNX file's `metadata_props`
DEFAULT_SMOOTHING_S = 2.0


class ModelMetadata(msgspec.Struct, frozen=True):
    """Stored as JSON under `METADATA_KEY`, so the field names are part of the file format.

    Attributes:
        labels: in the order of the model's outputs.
        summaries: the settings that inference must share with training.
        preparation: converts a summary to the model's input.
        threshold: the label is "unknown" below this score.
        smooth_s: a label averages the logits of the windows that ended within this time.
        outputs: what the model's output contains.
        format: the version of this structure.
    """

    labels: Annotated[tuple[str, ...], Meta(min_length=2)]
    summaries: SummaryOptions
    preparation: Preprocessing
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.0
    smooth_s: Annotated[float, Meta(ge=0, le=3600)] = DEFAULT_SMOOTHING_S
    outputs: Literal["logits", "probabilities"] = "logits"
    format: Literal[1] = 1

    def __post_init__(self) -> None:
        options = self.summaries
        check_pooling(options.window or 0, options.stride or 0, method=options.method, r=options.r)


def read_model_metadata(path: str | os.PathLike[str]) -> ModelMetadata:
    """Read the metadata of a model from `train` or `adopt`. Cached until the file changes."""
    stat = check_model_file(Path(path))
    return _read_cached(Path(path), (stat.st_ino, stat.st_mtime_ns, stat.st_size))


@functools.lru_cache(maxsize=8)
def _read_cached(path: Path, file_version: object) -> ModelMetadata:
    return parse_session_metadata(open_session(path, optimize=False), str(path))


def parse_session_metadata(session: Any, name: str) -> ModelMetadata:
    """Return the metadata of an `InferenceSession`. Error messages call the model `name`."""
    if (text := session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)) is None:
        raise InputError(
            f"{name} has no metadata for its labels and summary settings: add it with "
            "flowprofile adopt MODEL --labels FILE --manifest FILE -o NEW.onnx"
        )
    try:
        return msgspec.json.decode(text, type=ModelMetadata)
    except msgspec.MsgspecError as error:
        raise InputError(f"{name} has metadata that this version cannot use: {error}") from None


def serialize_model(model: Any, metadata: ModelMetadata) -> bytes:
    """Set or replace the `metadata` of an `onnx.ModelProto`, and return the file's content."""
    entries = [
        (entry.key, entry.value) for entry in model.metadata_props if entry.key != METADATA_KEY
    ]
    entries.append((METADATA_KEY, msgspec.json.encode(metadata).decode()))
    del model.metadata_props[:]
    for key, value in entries:
        model.metadata_props.add(key=key, value=value)
    return model.SerializeToString()
