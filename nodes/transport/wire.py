"""Message serialization: a JSON header, then the raw bytes of each array. See docs/wire.md.

Three framings share that encoding:

- `encode_message`: the public format, validated, with the topic as the first ZeroMQ part.
- `encode_with_frame`: the same plus the frame and the motion, for a node in another process.
- `pack_message`: a single part with compressed images, from a worker to its coordinator.

None of them uses pickle.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from flowprofile.nodes.core.errors import WireError
from flowprofile.nodes.core.message import Message, make_read_only
from flowprofile.stream.frame import Frame
from flowprofile.stream.motion import Motion

MAX_MESSAGE_BYTES = 256 << 20
MAX_HEADER_BYTES = 1 << 20
DECODE_ERRORS = (ValueError, TypeError, LookupError, RecursionError, msgspec.MsgspecError)
_MOTION_FIELDS = ("energy", "moving", "box", "restart", "discontinuity")

Part = bytes | memoryview  # one part of a multipart ZeroMQ message
_TopicLevel = Annotated[str, Meta(pattern=r"\A[^/]+\Z")]
_Dtype = Literal[
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64",
]  # fmt: skip


class _ArraySchema(msgspec.Struct):
    name: str
    dtype: _Dtype
    shape: Annotated[list[Annotated[int, Meta(ge=0, le=MAX_MESSAGE_BYTES)]], Meta(max_length=8)]


class _HeaderSchema(msgspec.Struct):
    """The fields that every kind of message has."""

    v: Literal[1]
    kind: _TopicLevel
    camera: _TopicLevel
    segment: str
    last: int
    time_s: float
    wall_s: float
    arrays: list[_ArraySchema]


def _convert_numpy_value(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a header cannot hold a {type(value).__name__}")


encode_json = msgspec.json.Encoder(enc_hook=_convert_numpy_value).encode
_validate_header = msgspec.json.Decoder(_HeaderSchema).decode
_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_msgpack = msgspec.msgpack.Decoder(tuple[bool, memoryview, list[memoryview]]).decode


def encode_message(message: Message) -> list[Part]:
    """Return [topic, header, *arrays]. A C-contiguous, little-endian array is not copied.

    Raises:
        WireError: the header or a dtype is not allowed, or the message is over a size limit.
    """
    try:
        header = encode_json(message.header)
        _validate_header(header)
    except (TypeError, ValueError, msgspec.MsgspecError) as error:
        raise WireError(f"a {message.kind!r} message cannot be sent: {error}") from None
    parts: list[Part] = [message.topic.encode(), header]
    parts += map(_encode_array, message.arrays.values())
    _check_size(parts)
    return parts


def decode_message(parts: Sequence[Part]) -> Message:
    """Invert `encode_message`. The arrays are writable copies. Invalid input raises `WireError`."""
    if len(parts) < 2:
        raise WireError("a message has no header")
    _check_size(parts)
    try:
        _validate_header(parts[1])
        message = _decode_body(parts[1], parts[2:], _decode_array)
    except DECODE_ERRORS as error:
        raise WireError(f"a message is malformed: {error}") from None
    if len(message.arrays) != len(parts) - 2:
        raise WireError("a message has two arrays of one name")
    if message.topic.encode() != parts[0]:
        raise WireError("a message's topic and header disagree")
    return message


def encode_with_frame(message: Message, shared_indices: Mapping[int, int]) -> list[Part]:
    """Encode `message` with `live`, `frame` and `motion`, as the header field `_link` and arrays.

    Args:
        shared_indices: by `id(frame.rgb)`, the index of a message that the peer still holds. Such
            pixels are sent as that index.
    """
    link: dict[str, Any] = {"live": message.live}
    arrays = dict(message.arrays)
    if frame := message.frame:
        link["frame"] = {"time_s": frame.time_s, "restart": frame.restart, "damaged": frame.damaged}
        link["known"] = shared_indices.get(id(frame.rgb))
        if link["known"] is None:
            arrays["_rgb"] = frame.rgb
    if motion := message.motion:
        link["motion"] = {name: getattr(motion, name) for name in _MOTION_FIELDS}
        if motion.coarse is not None:
            arrays["_coarse"] = motion.coarse
    return encode_message(Message(message.header | {"_link": link}, arrays))


def decode_with_frame(parts: Sequence[Part], shared_messages: Sequence[Message]) -> Message:
    """Invert `encode_with_frame`, whose indices refer to `shared_messages`. Arrays are read-only.

    Invalid input raises one of `DECODE_ERRORS`.
    """
    decoded = decode_message(parts)
    header = decoded.header
    arrays = {name: make_read_only(array) for name, array in decoded.arrays.items()}
    link = header.pop("_link")
    frame = motion = None
    if "frame" in link:
        if (shared_index := link["known"]) is None:
            frame = Frame(arrays.pop("_rgb"), adopt=True)
        else:
            frame = shared_messages[shared_index].frame
        assert frame
        frame = frame.replace(
            time_s=link["frame"]["time_s"],
            restart=link["frame"]["restart"],
            damaged=link["frame"]["damaged"],
            index=header["last"],
            camera=header["camera"],
            segment=header["segment"],
            wall_s=header["wall_s"],
        )
    if fields := link.get("motion"):
        fields["box"] = fields["box"] and tuple(fields["box"])
        motion = Motion(**fields, field=arrays.get("field"), coarse=arrays.pop("_coarse", None))
    return Message(header, arrays, live=link["live"], frame=frame, motion=motion)


def pack_message(message: Message) -> bytes:
    """Return the MessagePack of (live, header, arrays), with images losslessly compressed.

    It is a single part, because each part has a fixed cost under CURVE and in Python.
    """
    from flowprofile.stream.imaging.delta_codec import compress_image  # loads Numba

    encoded_arrays = [
        compress_image(array) if _is_image(spec) else _encode_array(array)
        for spec, array in zip(message.header["arrays"], message.arrays.values(), strict=True)
    ]
    return _encode_msgpack((message.live, encode_json(message.header), encoded_arrays))


def unpack_message(part: Part) -> Message:
    """Invert `pack_message`. The arrays are read-only.

    The header is not validated: only a run's own workers have the key to its coordinator.
    """
    live, header, encoded_arrays = _decode_msgpack(part)
    return _decode_body(header, encoded_arrays, _unpack_array, live=live)


def _decode_body(
    encoded_header: Part,
    encoded_arrays: Sequence[Part],
    decode_array: Callable[[dict[str, Any], Part], np.ndarray],
    *,
    live: bool = False,
) -> Message:
    header = msgspec.json.decode(encoded_header)
    pairs = zip(header["arrays"], encoded_arrays, strict=True)
    arrays = {spec["name"]: decode_array(spec, part) for spec, part in pairs}
    return Message(header, arrays, live=live)


def _encode_array(array: np.ndarray) -> memoryview:
    little_endian = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return little_endian.reshape(-1).view(np.uint8).data


def _decode_array(spec: dict[str, Any], part: Part) -> np.ndarray:
    """Copy `part` into an array. `spec` is its {name, dtype, shape} from the header."""
    dtype = np.dtype(spec["dtype"]).newbyteorder("<")
    if math.prod(spec["shape"]) * dtype.itemsize != len(part):
        raise ValueError(f"{len(part)} bytes are not {spec['dtype']} of shape {spec['shape']}")
    return np.frombuffer(part, dtype).reshape(spec["shape"]).copy()


def _unpack_array(spec: dict[str, Any], part: Part) -> np.ndarray:
    from flowprofile.stream.imaging.delta_codec import decompress_image  # loads Numba

    return make_read_only(
        decompress_image(part, spec["shape"]) if _is_image(spec) else _decode_array(spec, part)
    )


def _is_image(spec: dict[str, Any]) -> bool:
    return spec["dtype"] == "uint8" and len(spec["shape"]) == 3


def _check_size(parts: Sequence[Part]) -> None:
    if len(parts[1]) > MAX_HEADER_BYTES:
        raise WireError(f"a header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
    if sum(map(len, parts)) > MAX_MESSAGE_BYTES:
        raise WireError(f"a message is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
