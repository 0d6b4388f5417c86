"""The public interface to a running graph of nodes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Self

from flowprofile.stream.errors import InputError
from flowprofile.stream.frame import Frame
from flowprofile.stream.pooling.recipe import check_pooling
from flowprofile.stream.video.source import SourceError

from .capture.sequencer import PushSource, get_source_options
from .config.schema import error_context
from .config.settings import Settings, check_reloadable
from .core.message import Message
from .core.process import limit_library_threads, limit_malloc_arenas, trim_heap_periodically
from .graph import Graph
from .node import Node
from .runtime.executor import Executor
from .runtime.runner import Counts
from .runtime.subscription import LocalSubscription


class Pipeline:
    """Analyzes the sources in `settings`, and the frames passed to `push`.

    It runs inside a `with` block. Leaving the block finishes the files and the pushed frames, and
    ends the live and looping sources. After an exception or `stop`, queued frames are discarded.

    Args:
        nodes: additional nodes. List each after those whose messages it needs.

    Attributes:
        on_graph_built: called with the graph before any thread starts, to restore saved state.
    """

    def __init__(self, settings: Settings | None = None, *, nodes: Sequence[Node] = ()) -> None:
        self.settings = settings or Settings()
        self.on_graph_built: Callable[[Graph], None] | None = None
        self._extra_nodes = list(nodes)
        self._push_sources: dict[str, PushSource] = {}
        self._process_settings = ExitStack()
        self._executor = Executor()
        self._built_graph: Graph | None = None

    @property
    def address(self) -> str | None:
        """The address that it publishes on, with a wildcard port resolved."""
        return self._graph.address

    @property
    def web_url(self) -> str | None:
        """The URL of the dashboard, with a wildcard port resolved."""
        return self._graph.web.url if self._graph.web else None

    @property
    def _graph(self) -> Graph:
        if self._built_graph is None:
            raise InputError("the pipeline is not running: use it inside a `with` block")
        return self._built_graph

    def __enter__(self) -> Self:
        if self._built_graph:
            raise InputError("a pipeline runs once: make a new one")
        for camera in self.settings.sources:
            camera.create_source().validate()
        limit_malloc_arenas()
        self._built_graph = graph = self._build_graph()
        try:
            if self.on_graph_built:
                self.on_graph_built(graph)
            self._process_settings.enter_context(limit_library_threads())
            self._process_settings.enter_context(trim_heap_periodically())
            for name in self.settings.cameras:
                graph.status.add_camera(name, live=self.settings.get_camera(name).live)
            self._executor.start(graph.topology)
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, exception_type: object, *exception_details: object) -> None:
        try:
            if exception_type is None:
                sources = self.settings.sources
                self._executor.drain(
                    [camera.name for camera in sources if not (camera.live or camera.loop)]
                )
        finally:
            self._close()
        if exception_type is None:
            self._raise_failure(include_sources=True)

    def push(self, frame: Frame, camera: str | None = None) -> None:
        """Add a frame. Blocks on backpressure unless `realtime`. Use one thread for each camera."""
        if not isinstance(frame, Frame):
            raise InputError(f"push takes a Frame, not {type(frame).__name__}: use Frame(pixels)")
        self._raise_failure()
        if not self._executor.accepts_input:
            raise InputError("the pipeline is not running: push inside its `with` block")
        name = camera or frame.camera or "camera"
        self._executor.suspend_backpressure()
        (self._push_sources.get(name) or self._add_push_source(name)).push_frame(frame)

    def subscribe(self, topic: str | Iterable[str] = "") -> Iterator[Message]:
        """Iterate over messages like a `Subscriber`, without a socket. Call before the `with`."""
        if self._built_graph and not all(camera.live for camera in self.settings.sources):
            raise InputError("subscribe before the `with` block, or a file's start is missed")
        self.add_subscription(subscription := LocalSubscription(topic))
        return iter(subscription)

    def add_subscription(self, subscription: LocalSubscription) -> None:
        """Deliver messages to `subscription`, which may be of a subclass, until the shutdown."""
        self._executor.add_subscription(subscription)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block until every source has ended or `stop` is called. False after `timeout_s`.

        Raises:
            FlowprofileError: a node has failed, or all sources have ended and one of them failed.
        """
        names = [name for name, table in self.settings.cameras.items() if "source" in table]
        running = self._graph.status.running
        have_ended = self._executor.wait_until(
            lambda: not any(name in running for name in names),
            math.inf if timeout_s is None else timeout_s,
        )
        is_flushing = self._executor.flush_reason is not None  # read first: `error` is set earlier
        self._raise_failure(include_sources=have_ended)
        return have_ended or is_flushing

    def stop(self) -> None:
        """Discard the queued frames and close the nodes. A signal handler may call this."""
        self._executor.send_flush()

    def reload(self, settings: Settings) -> None:
        """Apply `settings`. Unchanged cameras lose no frame; invalid settings change nothing."""
        graph = self._graph
        check_reloadable(self.settings, settings)
        self._check_pooling_limits(settings)
        previous_options = {
            camera.name: get_source_options(camera) for camera in self.settings.sources
        }
        reopened = [
            camera
            for camera in settings.sources
            if get_source_options(camera) != previous_options.get(camera.name)
        ]
        for camera in reopened:
            camera.create_source().validate()
        source, processors = graph.topology.source, graph.topology.processors
        if settings.may_have_live_camera and not self.settings.may_have_live_camera:
            # The first live camera starts only after the other nodes have warmed up.
            for runner in reversed(processors):
                runner.configure(settings)
            warming_up = [runner for runner in processors if runner.node.has_warm_up]
            if not self._executor.wait_for_barrier(warming_up):
                return
        self.settings = settings
        for camera in reopened:
            graph.status.add_camera(camera.name, live=camera.live)
        for name, push_source in list(self._push_sources.items()):
            push_source.settings = settings.get_camera(name)
        for runner in (*reversed(processors), source):
            runner.configure(settings)
        self._executor.wait_for_barrier([source])
        for name in previous_options.keys() - {camera.name for camera in settings.sources}:
            graph.status.finish_camera(name, "ended", "removed")

    def counts(self) -> dict[str, Counts]:
        """Return the message counts and the busy time of each node, by name."""
        return self._graph.get_counts()

    def _build_graph(self) -> Graph:
        on_error = self._executor.handle_error
        if not self.settings.cluster:
            return Graph(self.settings, self._extra_nodes, on_error)
        from .workers.coordinator import CoordinatorGraph

        return CoordinatorGraph(self.settings, self._extra_nodes, on_error, Pipeline)

    def _close(self) -> None:
        with self._process_settings:
            self._executor.close()

    def _add_push_source(self, name: str) -> PushSource:
        if self.settings.cluster:
            raise InputError("a cluster takes no pushed frames, as frames never cross its network")
        settings, graph = self.settings.get_camera(name), self._graph
        if settings.source is not None:
            raise InputError(f"camera {name!r} has a source, so it takes no pushed frames")
        graph.status.add_camera(name, live=settings.live)
        self._push_sources[name] = PushSource(settings, lambda *messages: graph.bus.send(messages))
        return self._push_sources[name]

    def _check_pooling_limits(self, settings: Settings) -> None:
        """Reject `settings` that exceed a pooling limit at a running camera's size and rate."""
        status = self._graph.status
        for name in list(status.running):
            camera = settings.get_camera(name)
            if self.settings.get_camera(name).source != camera.source:
                continue
            (height, width), fps = status.get_frame_size_and_rate(name)
            scale = min(1, camera.width / width)
            with error_context(f"camera {name!r}"):
                check_pooling(
                    camera.window,
                    camera.stride,
                    method=camera.method,
                    r=camera.r,
                    size=(max(1, round(height * scale)), round(width * scale)),
                    fps=fps and min(fps, camera.max_fps or fps),
                )

    def _raise_failure(self, *, include_sources: bool = False) -> None:
        if self._executor.error:
            raise self._executor.error
        if include_sources and self._graph.status.failure:
            raise SourceError(self._graph.status.failure)
