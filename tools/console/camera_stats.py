"""Running totals of one camera's results, for the status display and the final report."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from flowprofile.nodes.core.message import Message

from .formatting import format_timestamp, get_status_notes, pluralize, replace_control_characters


@dataclass
class CameraStats:
    status: dict[str, Any] = field(default_factory=lambda: {"state": "connecting"})
    frame_count: int = 0
    time_s: float = 0
    summary_count: int = 0
    still_summary_count: int = 0
    peak_energy: float = 0
    peak_frame_index: int = 0
    period_s: float | None = None
    cycle_count: float = 0
    label: str | None = None
    label_counts: Counter[str] = field(default_factory=Counter)

    def add_message(self, message: Message) -> None:
        header = message.header
        self.time_s = max(self.time_s, header["time_s"])
        self.frame_count = max(self.frame_count, header["last"] + 1)
        if message.kind == "status":
            self.status = header
        elif message.kind == "mkr":
            self.period_s, self.cycle_count = header["period_s"], header["cycles"]
        elif message.kind == "label":
            self.label = header["label"] and replace_control_characters(header["label"])
            self.label_counts.update([self.label] if self.label else [])
        elif message.kind == "fpi":
            self.summary_count += 1
            self.still_summary_count += header["still"]
            profile = message.arrays["profile"]
            if profile[peak_index := profile.argmax()] > self.peak_energy:
                self.peak_energy = float(profile[peak_index])
                self.peak_frame_index = int(message.arrays["indices"][peak_index])

    def format_status(self) -> str:
        """The camera's current state in one line."""
        status = self.status
        parts = [status["state"]]
        if status["state"] == "online":
            parts += [f"{status['fps'] or 0:.0f} fps"]
            parts += [pluralize(self.summary_count, "summary")] if self.summary_count else []
            parts += [f"{status['dropped']} dropped"] if status["dropped"] else []
            parts += [f"period {self.period_s:.2f} s"] if self.period_s else []
            parts += [self.label] if self.label else []
        return ", ".join(parts + get_status_notes(status))

    def format_report(self) -> str:
        """The totals of the whole run in one line."""
        status = self.status
        frames = pluralize(self.frame_count, "frame")
        dropped = f" ({status['dropped']} dropped)" if status.get("dropped") else ""
        still = f" ({self.still_summary_count} still)" if self.still_summary_count else ""
        parts = [
            f"{frames}{dropped} over {format_timestamp(self.time_s)}",
            pluralize(self.summary_count, "summary") + still,
            f"most motion at frame {self.peak_frame_index}" if self.peak_energy else "no motion",
        ]
        if self.cycle_count >= 1 or self.period_s:
            period = f" of {self.period_s:.2f} s" if self.period_s else ""
            parts.append(f"{self.cycle_count:.1f} cycles{period}")
        if total := self.label_counts.total():
            top_labels = self.label_counts.most_common(3)
            fractions = (f"{label} {count / total:.0%}" for label, count in top_labels)
            parts.append(f"labels: {', '.join(fractions)}")
        for sink, drop_count in status.get("dropped_messages", {}).items():
            parts.append(f"{pluralize(drop_count, 'message')} dropped for {sink}")
        return ", ".join(parts)
