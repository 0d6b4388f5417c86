"""The three framings of a message, and the rejection of malformed input."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowprofile.nodes.core.errors import WireError
from flowprofile.nodes.core.message import Message
from flowprofile.nodes.transport import wire
from flowprofile.nodes.transport.rpc import RpcResponse, decode_rpc, encode_rpc
from flowprofile.stream import Frame, Motion
from support.pipelines import make_message

IMAGE = np.arange(60, dtype=np.uint8).reshape(4, 5, 3)


def encode_to_bytes(message):
    return [bytes(part) for part in wire.encode_message(message)]


def encode_with_header(**changes):
    topic, header, *arrays = encode_to_bytes(make_message(arrays={"image": IMAGE}))
    return [topic, json.dumps(json.loads(header) | changes).encode(), *arrays]


def make_array_spec(dtype="uint8", shape=(4, 5, 3), name="image"):
    return {"name": name, "dtype": dtype, "shape": shape}


def test_parts_are_topic_json_and_raw_bytes():
    message = make_message("fpi", "tür", 7, {"image": IMAGE}, top=np.array([3]), gain=np.float32(2))
    topic, header, image = encode_to_bytes(message)
    assert topic == "fpi/tür/".encode()
    assert json.loads(header) == {
        "v": 1,
        "kind": "fpi",
        "camera": "tür",
        "segment": "s",
        "last": 7,
        "time_s": 0.5,
        "wall_s": 1e9,
        "top": [3],
        "gain": 2,
        "arrays": [make_array_spec(shape=[4, 5, 3])],
    }
    assert image == bytes(range(60))


@pytest.mark.parametrize(
    "array",
    [
        IMAGE.T,  # ZeroMQ alone would send it in memory order
        IMAGE[::-1, ::2],
        np.arange(5, dtype=">f4"),
        np.zeros((0, 3), np.float32),
        np.array(3.5),
        np.array([True, False]),
    ],
)
def test_array_round_trips_in_any_memory_layout(array):
    actual = wire.decode_message(encode_to_bytes(make_message(arrays={"a": array}))).arrays["a"]
    assert (actual.shape, actual.dtype.name) == (array.shape, array.dtype.name)
    assert actual.tolist() == array.tolist()
    assert actual.flags.writeable


def test_reply_copies_writable_buffer():
    buffer = np.ones((360, 640, 3), np.uint8)
    reply = make_message(last=9).reply("mine", {"image": buffer}, score=1)
    buffer[:] = 0
    assert reply.arrays["image"].all()
    assert (reply.topic, reply.header["last"], reply.header["score"]) == ("mine/door/", 9, 1)


@pytest.mark.parametrize(
    "parts",
    [
        [b"fpi/door/"],
        [b"fpi/door/", b"\xff{"],
        [b"fpi/door/", b"[]"],
        [b"fpi/door/", b'{"x":' + b"[" * 100_000],
        [b"fpi/yard/", *encode_with_header()[1:]],
        encode_with_header()[:2],
        [*encode_with_header(), b"extra"],
        [*encode_with_header(arrays=[make_array_spec(), make_array_spec()]), bytes(60)],
        encode_with_header(v=2),
        encode_with_header(last="7"),
        [b"fpi/../x/", *encode_with_header(camera="../x")[1:]],
        encode_with_header(arrays=[make_array_spec(dtype="object")]),
        encode_with_header(arrays=[make_array_spec(shape=[-1])]),
        encode_with_header(arrays=[make_array_spec(shape=[2**20] * 3)]),
        [*encode_with_header(arrays=[make_array_spec(shape=[0] + [2**27] * 7)])[:2], b""],
        encode_with_header(padding="x" * wire.MAX_HEADER_BYTES),
    ],
)
def test_rejects_malformed_message(parts):
    with pytest.raises(WireError):
        wire.decode_message(parts)


def test_size_limit_counts_all_parts_in_both_directions(monkeypatch):
    message = make_message(arrays={"a": np.zeros(600, np.uint8), "b": np.zeros(600, np.uint8)})
    parts = encode_to_bytes(message)
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 1000)
    with pytest.raises(WireError, match="limit"):
        wire.encode_message(message)
    with pytest.raises(WireError, match="limit"):
        wire.decode_message(parts)


@pytest.mark.parametrize("fields", [{"arrays": {"a": np.array([None])}}, {"value": object()}])
def test_rejects_unencodable_message(fields):
    with pytest.raises(WireError):
        wire.encode_message(make_message(**fields))


def assert_rejected_or_intact(parts):
    with suppress(WireError):
        message = wire.decode_message(parts)
        assert [array.tobytes() for array in message.arrays.values()] == parts[2:]
        assert message.topic.encode() == parts[0]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda children: (
        st.lists(children, max_size=4) | st.dictionaries(st.text(), children, max_size=3)
    ),
    max_leaves=6,
)
SHAPES = st.lists(st.sampled_from([-1, 0, 1, 3, 5, 15, 60, 2**28, 2**70]), max_size=4)
ARRAY_SPECS = st.builds(
    make_array_spec, st.sampled_from(["uint8", "float32", "O", "V60", ""]), SHAPES
)
deterministic = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@deterministic
@given(
    st.dictionaries(st.sampled_from([*make_message().header, "x"]), JSON, max_size=2)
    | st.fixed_dictionaries({"arrays": st.lists(ARRAY_SPECS, max_size=2)})
)
def test_fuzzed_header_is_rejected_or_decoded_intact(changes):
    assert_rejected_or_intact(encode_with_header(**changes))


@deterministic
@given(st.integers(0, 2), st.integers(0, 200), st.integers(0, 5), st.binary(max_size=5))
def test_fuzzed_bytes_are_rejected_or_decoded_intact(part, start, length, patch):
    parts = encode_with_header()
    parts[part] = parts[part][:start] + patch + parts[part][start + length :]
    assert_rejected_or_intact(parts)


@pytest.mark.parametrize("flag", [False, True])
def test_rpc_preserves_segment_and_flags_of_frame_and_motion(flag):
    header = {"kind": "flow", "camera": "door", "segment": "a", "first": 3, "last": 3}
    header |= {"time_s": 0.1, "wall_s": 1.0}
    frame = Frame(np.zeros((8, 8), np.uint8), 0.1, damaged=flag)
    message = Message(header, frame=frame, motion=Motion(discontinuity=flag))
    parts = [bytes(part) for part in encode_rpc(RpcResponse(), [message])]
    _, (actual,) = decode_rpc(parts, RpcResponse)
    assert (actual.frame.damaged, actual.motion.discontinuity) == (flag, flag)
    assert actual.frame.segment == "a"


@pytest.mark.parametrize("live", [True, False])
def test_packed_message_is_published_with_identical_bytes(live):
    arrays = {
        "image": np.random.default_rng(0).integers(0, 256, (37, 51, 3), np.uint8),
        "profile": np.linspace(0, 1, 8, dtype=np.float32),
        "indices": np.arange(0),
        "field": np.arange(24, dtype=np.float32).reshape(2, 3, 4).T,
    }
    fields = {"top": (3, np.int64(4)), "score": np.float32(0.1), "period_s": float("nan")}
    expected = make_message("fpi", "tür", 7, arrays, live=live, **fields)
    actual = wire.unpack_message(wire.pack_message(expected))
    assert encode_to_bytes(actual) == encode_to_bytes(expected)
    assert actual.live == live
    assert not actual.arrays["image"].flags.writeable
