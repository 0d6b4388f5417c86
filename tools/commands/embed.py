"""`flowprofile embed`: the MKR of one video, or the MML of several."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def embed(
    videos: Annotated[
        list[str], Argument(metavar="VIDEO...", help="Files or directories of frames.")
    ],
    output_directory: Annotated[
        Path, Option("--out", "-o", metavar="DIR", help="Directory for the results.")
    ],
    xi_t: Annotated[
        float | None,
        Option("--xi-t", "--xi", help="Weight of time, from 0 to 1.  [default: automatic]"),
    ] = None,
    max_fps: Annotated[float | None, Option(help="Drop frames above this rate.")] = None,
) -> None:
    """Embed a video as a helix, or align several. Saves a CSV file, a JSON file and a plot."""
    from flowprofile.nodes.core.filesystem import check_writable_directory, write_atomic
    from flowprofile.stream.mkr.joint import check_clip_count
    from flowprofile.stream.mkr.solver import check_xi
    from flowprofile.tools.embeddings.report import create_joint_report, create_single_report
    from flowprofile.tools.embeddings.video import DecodedVideo, check_recording

    check_xi(xi_t)
    if len(videos) > 1:
        check_clip_count(len(videos))
    check_writable_directory(output_directory)
    sources = [check_recording(video, max_fps) for video in videos]
    decoded_videos = [DecodedVideo(source, max_fps) for source in sources]
    if len(decoded_videos) == 1:
        report = create_single_report(decoded_videos[0], xi_t)
    else:
        report = create_joint_report(decoded_videos, xi_t)
    for name, content in report.files.items():
        write_atomic(output_directory / name, content, replace=True)
    print(*report.lines, *(f"Saved {output_directory / name}" for name in report.files), sep="\n")
