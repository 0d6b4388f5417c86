"""`flowprofile soak`."""

from typing import Annotated

from typer import Exit, Option

from flowprofile.stream.errors import require_extra


def soak(
    cameras: Annotated[int, Option(min=1, max=256, help="Each is 360p at 25 fps.")] = 8,
    minutes: Annotated[float, Option(min=0.05, help="Duration of the run.")] = 20,
    reconnects: Annotated[int, Option(min=0, help="Total outages, evenly spaced.")] = 200,
) -> None:
    """Check a long run on failing cameras for leaks and latency.

    Starts mediamtx on loopback, and monitors a `flowprofile run` that reads from it.
    """
    require_extra("soak", "bench", "psutil", load=False)
    from flowprofile.tools.validation.soak import evaluate_thresholds, run_soak

    results = evaluate_thresholds(run_soak(cameras, 60 * minutes, reconnects), reconnects)
    for text, passed in results:
        print(f"{'ok  ' if passed else 'FAIL'} {text}")
    raise Exit(not all(passed for _, passed in results))
