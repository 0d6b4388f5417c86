"""The message loop of `watch`: filters, saves and prints."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from flowprofile.nodes import Message, Settings
from flowprofile.nodes.sinks.recorder import RecorderNode
from flowprofile.stream.errors import FlowprofileError

from .console.formatting import format_json_line, format_plain_line, pluralize
from .console.line_writer import FLUSH_TIMEOUT_S, LineWriter, write_lines

MAX_PENDING_COUNT = 200  # messages that may wait for their camera's first status


class Watcher:
    """Saves and prints the messages of `topics`.

    With no topics, JSON lines show every kind; plain lines omit `flow`, `frame` and `activity`.
    """

    def __init__(self, settings: Settings, *, topics: Sequence[str], jsonl: bool) -> None:
        self._topics = tuple(topics) or ("",)
        self._hidden_kinds = () if topics or jsonl else ("flow", "frame", "activity")
        self._jsonl = jsonl
        self._format_line = format_json_line if jsonl else format_plain_line
        self._saves_images = settings.out is not None
        self._last_statuses: dict[str, list[object]] = {}
        self._recorder = RecorderNode()
        self._recorder.configure(settings)
        self._recorder.open()

    @property
    def subscriptions(self) -> list[str]:
        """The topics, and their cameras' status, which states whether they are live."""
        statuses = {f"status/{topic.partition('/')[2]}" for topic in self._topics if topic}
        return sorted({*self._topics, *statuses})

    def handle_messages(self, messages: Iterable[Message]) -> None:
        """Run until `messages` ends or the reader closes standard output."""
        if self._saves_images:
            self._save_and_print(messages)
            return
        for message in filter(self._should_print, messages):
            if not write_lines([self._format_line(message, None)]):
                return

    def _save_and_print(self, messages: Iterable[Message]) -> None:
        """A paused reader of the lines blocks files, but no live image is lost."""
        writer = LineWriter()
        try:
            for message in filter(self._should_print, _set_live_flags(messages)):
                line = self._format_line(message, self._recorder.save_summary(message))
                writer.add_line(message, partial(bytes, line))
                writer.wait_for_capacity(message.camera)
                if writer.pipe_closed:
                    return
            writer.flush()
        finally:
            writer.close(FLUSH_TIMEOUT_S)
            writer.log_drops()
        if self._recorder.lost_image_count:
            raise FlowprofileError(
                f"{pluralize(self._recorder.lost_image_count, 'image')} could not be saved"
            )

    def _should_print(self, message: Message) -> bool:
        if not message.topic.startswith(self._topics) or message.kind in self._hidden_kinds:
            return False
        if message.kind != "status" or self._jsonl:
            return True
        previous = self._last_statuses.get(message.camera)
        self._last_statuses[message.camera] = [
            *map(message.header.get, ("state", "reason", "warnings"))
        ]
        return self._last_statuses[message.camera] != previous


def _set_live_flags(messages: Iterable[Message]) -> Iterator[Message]:
    """The messages, in order, with `live` set from their camera's status.

    A summary can come before the first status, and waits for it. Without one it is treated as a
    file's, whose images are never skipped or deleted.
    """
    live: dict[str, bool] = {}
    pending: list[Message] = []
    for message in messages:
        pending.append(message)
        if message.kind == "status":
            live[message.camera] = bool(message.header.get("live"))
        while pending and (pending[0].camera in live or len(pending) > MAX_PENDING_COUNT):
            pending[0].live = live.setdefault(pending[0].camera, False)
            yield pending.pop(0)
    yield from pending
