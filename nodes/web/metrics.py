"""The Prometheus metrics of a run."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge

from flowprofile.nodes.runtime.runner import Counts

from .live import CameraView, LiveSocket

# The type, the name, the help, and the field of `status` or of `Counts`.
CAMERA_METRICS = (
    (Counter, "frames", "Frames analysed.", "frames"),
    (Counter, "dropped_frames", "Frames lost by falling behind.", "dropped"),
    (Counter, "reconnects", "Successful reconnects to the source.", "reconnects"),
    (Gauge, "lag_seconds", "How far behind decoding is.", "lag_s"),
    (Gauge, "frames_per_second", "Frames analysed in the last second.", "fps"),
    (Gauge, "camera_online", "1 while frames are coming in.", "online"),
    (Gauge, "warnings", "Warnings of the nodes, such as a full disk.", "warning_count"),
)
NODE_METRICS = (
    (Counter, "node_busy_seconds", "Time spent in the node.", "busy_s"),
    (Counter, "node_messages", "Messages that the node has taken.", "received"),
    (Counter, "node_dropped_messages", "Messages dropped from the node's queue.", "dropped"),
    (Gauge, "node_waiting_messages", "Messages in the node's queue.", "waiting"),
)


class MetricsCollector:
    """A custom collector. It reads the values when scraped, and costs nothing in between."""

    def __init__(
        self,
        views: Mapping[str, CameraView],
        live: LiveSocket,
        get_counts: Callable[[], dict[str, Counts]],
    ) -> None:
        self._views, self._live, self._get_counts = views, live, get_counts
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        views = dict(self._views)
        cameras = {
            name: _extend_status(status.header)
            for name, view in views.items()
            if (status := view.latest_messages.get("status"))
        }
        nodes = {name: counts._asdict() for name, counts in self._get_counts().items()}
        for label, rows, table in (
            ("camera", cameras, CAMERA_METRICS),
            ("node", nodes, NODE_METRICS),
        ):
            for family_type, name, help_text, field in table:
                family = family_type(f"flowprofile_{name}", help_text, labels=[label])
                for key, row in rows.items():
                    family.add_metric([key], row[field])
                yield family
        image_count = sum(view.encoded_image_count for view in views.values())
        yield Counter("flowprofile_web_pictures", "Images encoded for viewers.", image_count)
        yield Gauge("flowprofile_web_viewers", "Open dashboards.", self._live.viewer_count)


def _extend_status(status: dict) -> dict:
    online, warnings = status["state"] == "online", status["warnings"]
    return status | {"online": int(online), "warning_count": len(warnings)}
