"""The node that adds a classifier's label to the end message of each event."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from flowprofile.nodes.core.message import UNLABELLED, Message
from flowprofile.nodes.node import Node
from flowprofile.stream.classify.classifier import UNKNOWN_LABEL

LABEL_HISTORY_SIZE = 2048  # labels are retained because event starts are backdated

Votes = dict[str, tuple[float, int]]  # each label's score sum and count


class LabellingNode(Node):
    """Forwards events in order. A file's event end waits for its labels; a live one never does."""

    topics = (f"{UNLABELLED}/", "fpi/", "label/")
    tick_s = 0.1  # so that a stop does not wait for the model

    def __init__(self) -> None:
        self._queues: defaultdict[str, _EventQueue] = defaultdict(_EventQueue)  # by camera

    def handle(self, message: Message) -> None:
        queue = self._queues[message.camera]
        queue.add_message(message)
        self.send(*queue.pop_events(flush=message.live or self.stopping))

    def tick(self) -> None:
        if self.stopping:
            for queue in self._queues.values():
                self.send(*queue.pop_events(flush=True))

    def end(self, camera: str) -> None:
        if camera in self._queues:
            self.send(*self._queues.pop(camera).pop_events(flush=True))


class LabelVoter:
    """Selects the label of each of one camera's events by score-weighted vote, in constant memory.

    Args:
        history_size: the number of labels that are retained. An older one is added to the votes
            of the open events when it is evicted.
    """

    def __init__(self, history_size: int = LABEL_HISTORY_SIZE) -> None:
        self._history_size = history_size
        self._history: deque[tuple[float, str, float]] = deque()  # (time_s, label, score)
        self._open_events: dict[str, tuple[float, Votes]] = {}  # (start_s, evicted votes) by id

    def add_label(self, time_s: float, label: str | None, score: float) -> None:
        """Record a label. A cleared or "unknown" one has no vote."""
        if label is None or label == UNKNOWN_LABEL:
            return
        self._history.append((time_s, label, score))
        if len(self._history) > self._history_size:
            time_s, label, score = self._history.popleft()
            for start_s, votes in self._open_events.values():
                if time_s >= start_s:
                    _add_vote(votes, label, score)

    def open_event(self, event_id: str, start_s: float) -> None:
        """Start collecting votes for an event, unless it is already open."""
        self._open_events.setdefault(event_id, (start_s, {}))

    def close_event(self, event_id: str, end_s: float) -> tuple[str, float] | tuple[None, None]:
        """Close an event. Return the label with the largest score sum, and its mean score."""
        start_s, votes = self._open_events.pop(event_id)
        for time_s, label, score in reversed(self._history):
            if time_s < start_s:
                break
            if time_s <= end_s:
                _add_vote(votes, label, score)
        if not votes:
            return None, None
        label, (score_sum, count) = max(votes.items(), key=lambda item: item[1])
        return label, round(score_sum / count, 4)


class _EventQueue:
    """Holds one camera's event messages until the classifier has labelled up to their end."""

    def __init__(self) -> None:
        self._voter = LabelVoter()
        self._pending: deque[Message] = deque()
        self._last_window_s = self._last_moving_window_s = self._last_label_s = -math.inf

    def add_message(self, message: Message) -> None:
        header, time_s = message.header, message.header["time_s"]
        if message.kind == "fpi":
            self._last_window_s = time_s
            if not header["still"]:
                self._last_moving_window_s = time_s
        elif message.kind == "label":
            self._last_label_s = time_s
            self._voter.add_label(time_s, header["label"], header["score"])
        else:
            self._voter.open_event(header["id"], header["start_s"])
            self._pending.append(message)

    def pop_events(self, *, flush: bool) -> Iterator[Message]:
        """Yield the events that are ready or, with `flush`, all of them."""
        # A still window gets no label, so it is complete once all moving ones are labelled.
        is_caught_up = self._last_label_s >= self._last_moving_window_s
        watermark_s = self._last_window_s if is_caught_up else self._last_label_s
        while self._pending:
            header: dict[str, Any] = self._pending[0].header | {"kind": "event"}
            if (end_s := header["end_s"]) is not None:
                if end_s > watermark_s and not flush:
                    return
                header["label"], header["score"] = self._voter.close_event(header["id"], end_s)
            event = self._pending.popleft()
            yield Message(header, event.arrays, live=event.live)


def _add_vote(votes: Votes, label: str, score: float) -> None:
    score_sum, count = votes.get(label, (0.0, 0))
    votes[label] = score_sum + score, count + 1
