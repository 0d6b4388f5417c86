"""The main loop of `run`: signals, reloads, the status display and the final report."""

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, redirect_stdout

from typer import Exit

from flowprofile.nodes import Pipeline, Settings
from flowprofile.stream.errors import FlowprofileError

from .console.formatting import pluralize
from .console.line_writer import FLUSH_TIMEOUT_S
from .console.output_nodes import OutputNode, PathRecorderNode
from .console.process import SignalHandler

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.05


def supervise_pipeline(
    settings: Settings,
    *,
    load_settings: Callable[[], Settings],
    signals: SignalHandler,
    jsonl: bool,
) -> None:
    """Run until the sources end, a stop signal arrives or standard output is closed."""
    recorder = PathRecorderNode() if settings.out else None
    output = OutputNode(recorder, jsonl=jsonl)
    writer = output.writer
    pipeline = Pipeline(settings, nodes=[recorder, output] if recorder else [output])
    signals.on_stop = pipeline.stop
    if signals.exit_code is not None:
        raise Exit(signals.exit_code)
    try:
        # Ray prints its warnings, which must not mix with the JSON lines.
        with _open_display(output, jsonl=jsonl), redirect_stdout(sys.stderr), pipeline:
            if pipeline.address:
                log.info("Publishing on %s", pipeline.address)
            if pipeline.web_url:
                log.info("Dashboard on %s", pipeline.web_url)
                if not any(camera.live for camera in settings.sources):
                    log.info("It closes when the files end. Add --realtime to watch them play.")
            while not pipeline.wait(POLL_INTERVAL_S):
                if writer.pipe_closed:
                    pipeline.stop()
                elif signals.reload_requested:
                    signals.reload_requested = False
                    _reload_settings(pipeline, load_settings)
    finally:
        with closing(writer):
            writer.flush(FLUSH_TIMEOUT_S)
            if not writer.pipe_closed:
                _log_report(output, recorder, pipeline.settings, jsonl=jsonl)
            while signals.exit_code is None and not writer.flush(POLL_INTERVAL_S):
                pass
        writer.log_drops()
    if recorder and recorder.lost_image_count:
        raise FlowprofileError(
            f"{pluralize(recorder.lost_image_count, 'image')} could not be saved"
        )
    raise Exit(signals.exit_code or 0)


def _open_display(output: OutputNode, *, jsonl: bool) -> AbstractContextManager[None]:
    if not sys.stderr.isatty() or (jsonl and sys.stdout.isatty()):
        return nullcontext()
    from .console.status_display import show_status_display

    return show_status_display(output.camera_stats)


def _reload_settings(pipeline: Pipeline, load_settings: Callable[[], Settings]) -> None:
    try:
        pipeline.reload(load_settings())
    except FlowprofileError as error:
        log.error("Keeping the old settings: %s", error)
    else:
        log.info("Reloaded the settings: %s", pluralize(len(pipeline.settings.cameras), "camera"))


def _log_report(
    output: OutputNode, recorder: PathRecorderNode | None, settings: Settings, *, jsonl: bool
) -> None:
    camera_stats = {
        name: stats for name, stats in dict(output.camera_stats).items() if stats.summary_count
    }
    if not camera_stats:
        return
    for name in sorted(camera_stats):
        log.info("%s: %s", name, camera_stats[name].format_report())
    if recorder:
        log.info("Saved %s in %s", pluralize(recorder.saved_count, "image"), settings.out)
    elif not (jsonl or settings.store or settings.web or settings.mqtt or settings.publish):
        log.info("Nothing was saved. Add --out DIR for the images, or --jsonl for the numbers.")
