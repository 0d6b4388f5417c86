"""`flowprofile demo`: run the pipeline on a synthetic clip with known ground truth.

`tools/synthetic/demo_scene.py` draws the clip, and `tools/demo.py` the figure of the results.
"""

import itertools
import logging
import shutil
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

from flowprofile.stream.errors import InputError
from flowprofile.tools.console import options
from flowprofile.tools.console.process import SignalHandler

if TYPE_CHECKING:
    from flowprofile.nodes import Message

log = logging.getLogger(__name__)

RECEIVE_TIMEOUT_S = 0.5  # how often the subscriber checks for a failed pipeline
MAX_PLAYBACK_LAG_S = 0.2  # bounds the burst of frames that is pushed after a stall


def demo(
    out: Annotated[
        Path, Option("-o", "--out", metavar="DIR", help="Directory for the clip and the figure.")
    ] = Path(),
    device: options.Device = None,
    web: options.Web = None,
    web_token_env: options.WebTokenEnv = None,
    web_token_file: options.WebTokenFile = None,
) -> None:
    """Generate a clip, run the pipeline on it, and save a figure of the results.

    With --web, play the clip on the dashboard until Ctrl-C instead.
    """
    if web and web != "off":
        _play_on_dashboard(  # never returns
            device=device, web=web, web_token_env=web_token_env, web_token_file=web_token_file
        )
    if web_token_env or web_token_file:
        flag = "--web-token-env" if web_token_env else "--web-token-file"
        raise InputError(f"{flag} does nothing without --web")

    from flowprofile.nodes.core.filesystem import check_writable_directory, write_atomic
    from flowprofile.tools.demo import render_demo_figure, select_results
    from flowprofile.tools.synthetic.demo_scene import (
        BALL_FRAMES,
        FRAME_COUNT,
        PERIOD_FRAMES,
        DemoScene,
    )
    from flowprofile.tools.synthetic.writer import FPS

    clip_path, figure_path = out / "flowprofile-demo.mp4", out / "flowprofile-demo.png"
    check_writable_directory(out)
    log.info("Drawing %s: a wheel turns, and a ball bounces past.", clip_path)
    scene = DemoScene()
    write_atomic(clip_path, scene.encode(), replace=True)

    log.info("Running the pipeline on it, with a subscriber.")
    results = select_results(_collect_messages(clip_path, device))

    write_atomic(figure_path, render_demo_figure(scene, results), replace=True)
    log.info(
        "Most motion: frame %d. The ball flies from %d to %d.",
        results.top_frame_index,
        BALL_FRAMES[0],
        BALL_FRAMES[-1],
    )
    log.info(
        "Rhythm: %s. The wheel takes %.2f s, and turned %d times.",
        results.rhythm_text,
        PERIOD_FRAMES / FPS,
        FRAME_COUNT // PERIOD_FRAMES,
    )
    # After `make demo`, the command is not on PATH.
    executable = "flowprofile" if shutil.which("flowprofile") else sys.argv[0]
    log.info("Saved %s. Next, try: %s run %s --out summaries", figure_path, executable, clip_path)


def _collect_messages(clip_path: Path, device: str | None) -> list[Message]:
    """Run the pipeline on the clip, and return what a ZeroMQ subscriber receives."""
    from flowprofile.nodes import Pipeline, Subscriber

    settings = options.create_settings(
        cameras={"demo": clip_path.absolute()}, publish="tcp://127.0.0.1:*", device=device
    )
    messages = []
    with Pipeline(settings) as pipeline:
        assert pipeline.address  # has the port that was bound for "*"
        with Subscriber(pipeline.address, timeout_s=RECEIVE_TIMEOUT_S) as subscriber:
            while True:
                try:
                    messages.append(next(subscriber))
                except TimeoutError:
                    pipeline.wait(timeout_s=0)  # raises the error of a failed node
                except StopIteration:  # the camera has ended
                    break
    return messages


def _play_on_dashboard(**flags: str | None) -> NoReturn:
    """Push the scene's frames in real time until SIGINT or SIGTERM, and then exit.

    A looping file would instead start a new segment, and so reset the rhythm, on each repeat.

    Args:
        flags: `Settings` fields. One that is None takes its default.
    """
    from flowprofile.nodes import Pipeline
    from flowprofile.stream import Frame
    from flowprofile.tools.synthetic.demo_scene import CAMERA_SETTINGS, DemoScene
    from flowprofile.tools.synthetic.writer import FPS

    signals = SignalHandler(reloads=False)
    settings = options.create_settings(cameras={"demo": CAMERA_SETTINGS}, realtime=True, **flags)
    pipeline = Pipeline(settings)
    signals.on_stop = pipeline.stop
    scene = DemoScene()
    with pipeline:
        log.info("Dashboard on %s", pipeline.web_url)
        log.info("A wheel turns, and a ball bounces past now and then. Ctrl-C stops it.")
        next_frame_time_s = time.monotonic()
        for index in itertools.count():
            if signals.exit_code is not None:
                break
            frame = Frame(scene.draw(index), index / FPS, adopt=True)  # `adopt` avoids a copy
            pipeline.push(frame, camera="demo")
            now_s = time.monotonic()
            next_frame_time_s = max(next_frame_time_s + 1 / FPS, now_s - MAX_PLAYBACK_LAG_S)
            time.sleep(max(0, next_frame_time_s - now_s))
    raise Exit(signals.exit_code or 0)
