"""The message that nodes exchange, and the kinds that stay inside a pipeline."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import Motion

VERSION = 1  # of the wire format
POSITION_FIELDS = ("camera", "segment", "last", "time_s", "wall_s")  # identify a frame

ALL_CAMERAS = "*"  # in a node's `dropped_messages`: drops that belong to no single camera

# A kind with this prefix is never published, and the topic "" does not match it.
PRIVATE_PREFIX = "_"
DECODED = "_decoded"  # a frame, from a source to the flow node
DROPPED = "_dropped"  # one camera's drop counts, from a remote node to its proxy
MEASURED = "_measured"  # a `flow` message with the cycle state, for the events node
PREVIEW = "_preview"  # a downscaled frame, from a cluster worker to the dashboard
STATE = "_state"  # a source's connection state and counters, for the status node
UNLABELLED = "_unlabelled"  # an event, for the labelling node
WARNING = "_warning"  # a `Node.warn` call, for the status node


class Message:
    """A header and named arrays. Nodes in one process share the object, so it is read-only.

    Attributes:
        header: the JSON header of docs/wire.md.
        live: whether its source is live. A slow consumer then drops it instead of blocking.
        frame, motion: inside a pipeline, the objects behind a `flow` message.
    """

    __slots__ = (
        "__weakref__",
        "arrays",
        "camera",
        "frame",
        "header",
        "kind",
        "live",
        "motion",
        "topic",
    )

    def __init__(
        self,
        header: Mapping[str, Any],
        arrays: dict[str, np.ndarray] | None = None,
        *,
        live: bool = False,
        frame: Frame | None = None,
        motion: Motion | None = None,
    ) -> None:
        self.arrays = arrays or {}
        descriptors = [
            {"name": name, "dtype": _get_dtype_name(array.dtype), "shape": list(array.shape)}
            for name, array in self.arrays.items()
        ]
        self.header = {"v": VERSION, **header, "arrays": descriptors}
        self.kind: str = header["kind"]
        self.camera: str = header["camera"]
        self.topic = f"{self.kind}/{self.camera}/"
        self.live = live
        self.frame = frame
        self.motion = motion

    @property
    def position(self) -> dict[str, Any]:
        """The header fields that identify the message's frame."""
        return {key: self.header[key] for key in POSITION_FIELDS}

    def reply(
        self, kind: str, arrays: Mapping[str, ArrayLike] | None = None, /, **fields: Any
    ) -> Message:
        """Create a message of `kind` for the same frame. Writeable arrays are copied."""
        header = {"kind": kind, **self.position, **fields}
        read_only_arrays = {name: _as_read_only(array) for name, array in (arrays or {}).items()}
        return Message(header, read_only_arrays, live=self.live)

    def without_frame(self) -> Message:
        """The message as a subscriber receives it, with no reference to `frame` or `motion`."""
        return self if self.frame is None else Message(self.header, self.arrays, live=self.live)

    @property
    def is_critical(self) -> bool:
        """Whether no later message supersedes it. A queue never drops such a message."""
        header = self.header
        if self.kind in ("label", "activity"):  # a reason marks the last of a sequence
            return header.get("reason") is not None
        if self.kind == "status" and header.get("reason") in ("shutdown", "error"):
            return True
        return self.kind in ("event", UNLABELLED, STATE, WARNING) or header.get("state") == "ended"

    @property
    def is_periodic_status(self) -> bool:
        """The next `status` supersedes it, so dropping it does not count as a loss."""
        return self.kind == "status" and not self.is_critical

    def __repr__(self) -> str:
        return f"<Message {self.topic} at frame {self.header.get('last')}>"


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Clear the writeable flag of `array` in place, so that `Message.reply` need not copy it."""
    array.flags.writeable = False
    return array


@cache
def _get_dtype_name(dtype: np.dtype) -> str:
    """Cached, because NumPy computes `dtype.name` in Python on each access."""
    return dtype.name


def _as_read_only(values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    return make_read_only(array.copy()) if array.flags.writeable else array
