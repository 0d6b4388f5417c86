"""`flowprofile recap`: summarize a history or a long video."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from flowprofile.stream.errors import InputError
from flowprofile.tools.console import options

if TYPE_CHECKING:
    from flowprofile.tools.recap.report import CameraReport, RecapQuery

OUTPUT_SUFFIXES = (".html", ".png", ".jpg", ".csv")
DEFAULT_OUT = Path("flowprofile-recap.html")


def recap(
    source: Annotated[
        str, Argument(metavar="DIR|VIDEO", help="The directory of run --store, or a recording.")
    ],
    out: Annotated[
        list[Path] | None,
        Option(
            "--out",
            "-o",
            metavar="FILE",
            help="A page (.html), a contact sheet (.png, .jpg) or the events (.csv). "
            f"Repeat it for several.  [default: {DEFAULT_OUT}]",
        ),
    ] = None,
    since: Annotated[
        str | None,
        Option(metavar="TIME", help="Local: '2030-01-02 06:00', 06:00, yesterday, or 8h for ago."),
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="As for --since.")] = None,
    camera: Annotated[str | None, Option(metavar="NAME", help="Only this camera.")] = None,
    zone: Annotated[str | None, Option(metavar="NAME", help="Only this zone's events.")] = None,
    moments: Annotated[int, Option(min=0, max=100, help="Images for each camera.")] = 12,
    width: options.Width = None,
    max_fps: Annotated[
        float | None, Option(help="Analyse at most this many frames a second of a video.")
    ] = None,
    device: options.Device = None,
) -> None:
    """Sum up a history or a long video: the timeline, the strongest moments, cycles and stops."""
    from flowprofile.nodes.core.filesystem import check_writable_directory, write_atomic
    from flowprofile.tools.recap.formatting import format_lines
    from flowprofile.tools.recap.sources import analyze_video, is_history, open_history

    paths = out or [DEFAULT_OUT]
    for path in paths:
        if path.suffix.lower() not in OUTPUT_SUFFIXES or path.is_dir():
            raise InputError(f"--out is a file ending in {', '.join(OUTPUT_SUFFIXES)}, not {path}")
        check_writable_directory(path.parent)
    analysis_options = {"width": width, "max_fps": max_fps, "device": device}
    if is_history(source):
        if any(value is not None for value in analysis_options.values()):
            raise InputError("--width, --max-fps and --device are for a video, not a history")
        query_context = open_history(source, since=since, until=until, camera=camera, zone=zone)
    elif any(value is not None for value in (since, until, camera, zone)):
        raise InputError("--since, --until, --camera and --zone are for a history, not a video")
    else:
        query_context = analyze_video(source, options.create_settings(**analysis_options))
    with query_context as query:
        reports = query.build_reports(moments)
        try:
            for path in paths:
                contents = _render_output(path.suffix.lower(), query, reports)
                try:
                    write_atomic(path, contents, replace=True)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(path)) from error
        finally:  # the totals need no disk space
            print(*format_lines(query, reports), sep="\n")
    print(*(f"Saved {path}" for path in paths), sep="\n")


def _render_output(suffix: str, query: RecapQuery, reports: list[CameraReport]) -> bytes:
    """Return the contents of an output file. Only a contact sheet imports matplotlib."""
    if suffix == ".csv":
        from flowprofile.nodes.history.export import generate_csv_chunks

        origin_s = query.since_s if query.is_video else None
        return b"".join(generate_csv_chunks(query.history, query.filter, origin_s=origin_s))
    if suffix == ".html":
        from flowprofile.tools.recap.page import render_page

        return render_page(query, reports).encode(errors="replace")
    from flowprofile.tools.recap.sheet import render_sheet

    return render_sheet(query, reports, suffix[1:])
