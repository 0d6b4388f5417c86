"""`flowprofile summarize`."""

import logging
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowprofile.stream.errors import FlowprofileError, InputError
from flowprofile.tools.console import options
from flowprofile.tools.console.process import exit_on_sigterm

log = logging.getLogger(__name__)


def summarize(
    sources: Annotated[
        list[str],
        Argument(
            metavar="VIDEO|DIRECTORY...", help="Videos, frame directories, or trees of either."
        ),
    ],
    out: Annotated[
        Path, Option("-o", "--out", metavar="OUT", help="A directory, or a .png for one image.")
    ],
    method: options.Method = None,
    r: options.R = None,
    width: options.Width = None,
    window: Annotated[
        str | None,
        Option(
            metavar="SPAN", help="Slide a window of frames, or of seconds as 2.5s, as run does."
        ),
    ] = None,
    stride: options.Stride = None,
    flow: options.Flow = None,
    compare: Annotated[
        bool, Option("--compare", help="Draw all methods side by side, with the energy profile.")
    ] = False,
    device: options.Device = None,
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
) -> None:
    """Make one summary image of each clip, or one of each window."""
    from flowprofile.stream.compute.cpu import count_usable_cores
    from flowprofile.stream.offline import SummaryOptions
    from flowprofile.tools.summaries.batch import summarize_all

    is_sliding = window is not None or stride is not None
    if compare and (is_sliding or method):
        raise InputError(
            "--compare shows every method on a whole clip: drop --method, --window and --stride"
        )
    if cluster and jobs:
        raise InputError("--cluster takes all the cores that the cluster has free: drop --jobs")
    settings = options.create_settings(
        method=method, r=r, width=width, flow=flow, device=device, window=window, stride=stride
    )
    summary_options = SummaryOptions(
        method=settings.method,
        r=settings.r,
        width=settings.width,
        flow=settings.flow,
        window=str(settings.window) if is_sliding else None,
        stride=str(settings.stride) if is_sliding else None,
        compare=compare,
    )
    exit_on_sigterm(128 + signal.SIGTERM)  # unwinds the stack, so that the jobs are cancelled
    cores = jobs or count_usable_cores()
    failures = summarize_all(
        sources,
        out.expanduser(),
        summary_options,
        device=settings.device,
        cores=cores,
        cluster=cluster,
    )
    if len(failures) == 1:
        raise FlowprofileError(failures[0].reason)
    if failures:
        for failure in failures:
            log.error("%s", failure.reason)
        raise FlowprofileError(f"these {len(failures)} inputs gave no summary")
