"""The session protocol between a `Subscriber` and the publisher. See docs/wire.md.

A SUB socket can only send subscriptions, so requests are subscriptions. They start with bytes that
UTF-8 never uses, and so match no topic.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated

import msgspec

from flowprofile.nodes.core.errors import WireError

from .wire import Part

OPEN_MARKER = b"\xff"
ACK_MARKER = b"\xfe"
MAX_REQUEST_BYTES = 4096
PUBLISHER_FIELD = "publisher"
SEQUENCE_FIELD = "sequence"


class OpenRequest(msgspec.Struct, frozen=True):
    """Stays subscribed, so ZeroMQ repeats it on each reconnect. It is the topic of each batch."""

    id: str
    since_s: float  # the Unix time when the subscriber was created
    prefixes: tuple[str, ...]


class Ack(msgspec.Struct, array_like=True):
    """Acknowledges all batches up to `number`. With `closed`, it ends the session."""

    session_id: str
    number: int
    closed: bool = False


class BatchHeader(msgspec.Struct):
    session_id: str  # chosen by the publisher, so it changes when that restarts
    number: int  # from 1
    lost_count: int  # critical messages that the session has lost so far
    part_counts: list[Annotated[int, msgspec.Meta(ge=0, le=1 << 20)]]  # one for each message
    remaining_count: int | None = None  # once the publisher closes: critical messages to follow


def encode_request(request: OpenRequest | Ack) -> bytes:
    return (ACK_MARKER if isinstance(request, Ack) else OPEN_MARKER) + msgspec.json.encode(request)


def decode_request(subscription: bytes) -> OpenRequest | Ack | None:
    """None if `subscription` is not a well-formed request."""
    try:
        if subscription.startswith(ACK_MARKER):
            return msgspec.json.decode(subscription[1:], type=Ack)
        return msgspec.json.decode(subscription[1:], type=OpenRequest)
    except ValueError, RecursionError, msgspec.MsgspecError:
        return None


def encode_batch(
    topic: bytes, header: BatchHeader, messages: Sequence[Sequence[Part]]
) -> list[Part]:
    return [topic, msgspec.json.encode(header), *(part for parts in messages for part in parts)]


def decode_batch(parts: Sequence[Part]) -> tuple[BatchHeader, list[list[Part]]]:
    """The header, and the parts of each message."""
    try:
        header = msgspec.json.decode(parts[1], type=BatchHeader)
    except (IndexError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise WireError(f"a batch header is malformed: {error}") from None
    remaining = iter(parts[2:])
    return header, [[*islice(remaining, part_count)] for part_count in header.part_counts]
