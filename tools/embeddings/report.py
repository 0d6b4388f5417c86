"""The lines that `flowprofile embed` prints, and the files that it saves."""

import csv
import io
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowprofile.stream.mkr.embedding import Embedding
from flowprofile.stream.mkr.joint import JointEmbedding
from flowprofile.stream.video.source import Source
from flowprofile.tools.plots.embedding import (
    PoseRow,
    render_embedding,
    render_joint_embedding,
    select_thumbnail_frames,
)

from .video import DecodedVideo

log = logging.getLogger(__name__)

CSV_COLUMNS = ("video", "frame", "time_s", "x", "y", "z", "phase")
MIN_MATCH = 0.8  # a video with a lower `JointEmbedding.matches` value gets a warning
MIN_MARGIN = 0.1  # likewise for `JointEmbedding.margins`


class EmbeddingReport(NamedTuple):
    lines: list[str]  # for stdout
    files: dict[str, bytes]  # content by file name


def create_single_report(video: DecodedVideo, xi_t: float | None) -> EmbeddingReport:
    """Embed `video`, with automatic ξt if `xi_t` is None."""
    result = Embedding(video.clip, xi_t)
    title = f"{video.source}: {_format_rhythm(video)}"
    indices = select_thumbnail_frames(result.embedding)
    images = dict(zip(indices, video.crop_frames(indices), strict=True))
    curve = {name: np.asarray(value).tolist() for name, value in result.l_curve._asdict().items()}
    files = _encode_files(
        f"{video.source.name}-embedding",
        rows=_build_csv_rows(video, result.embedding, result.phase),
        summary={**_build_summary(video), "xi_t": result.xi_t, "l_curve": curve},
        plot=render_embedding(result, video.times_s, images, title),
    )
    return EmbeddingReport([f"{title}, xi_t {result.xi_t:.2f}"], files)


def create_joint_report(videos: Sequence[DecodedVideo], xi_t: float | None) -> EmbeddingReport:
    """Embed `videos` jointly, and log a warning for each one whose alignment is unreliable."""
    result = JointEmbedding([video.clip for video in videos], xi_t)
    rows, summaries, pose_rows, lines = [], [], [], []
    for index, (video, poses) in enumerate(zip(videos, result.poses().tolist(), strict=True)):
        match, margin = float(result.matches[index]), float(result.margins[index])
        rows += _build_csv_rows(video, result.embeddings[index], result.phases[index])
        summaries.append(_build_summary(video) | {"match": match, "margin": margin, "poses": poses})
        pose_rows.append(PoseRow(video.source.name, match, video.crop_frames(poses)))
        lines.append(f"{video.source}: {_format_rhythm(video)}, match {match:.2f}")
        if match < MIN_MATCH:
            message = "%s has a match of %.2f, below %.1f: its poses may be misaligned."
            log.warning(message, video.source, match, MIN_MATCH)
        elif margin < MIN_MARGIN:
            message = "%s has a margin of %.2f, below %.1f: check its phase shift in the plot."
            log.warning(message, video.source, margin, MIN_MARGIN)
    lines.append(f"{len(videos)} videos: match {result.match:.2f}, xi_t {result.xi_t:.2f}")
    files = _encode_files(
        f"{videos[0].source.name}-joint-embedding",
        rows=rows,
        summary={"match": result.match, "xi_t": result.xi_t, "videos": summaries},
        plot=render_joint_embedding(result.embeddings, pose_rows, lines[-1]),
    )
    return EmbeddingReport(lines, files)


def _format_rhythm(video: DecodedVideo) -> str:
    clip = video.clip
    if clip.rhythm.reason:
        return f"{len(clip)} frames, no period ({clip.rhythm.reason})"
    period = (
        f"{clip.period_s:.3g} s" if clip.period_s else f"{clip.rhythm.period_frames:.1f} frames"
    )
    return f"{len(clip)} frames, {clip.rhythm.cycles:.1f} cycles of {period}"


def _build_summary(video: DecodedVideo) -> dict[str, Any]:
    rhythm = video.clip.rhythm
    return {
        "video": str(video.source),
        "frames": len(video.clip),
        "cycles": rhythm.cycles,
        "period_frames": rhythm.period_frames,
        "period_s": video.clip.period_s,
        "confidence": rhythm.confidence,
        "reason": rhythm.reason,
    }


def _build_csv_rows(
    video: DecodedVideo, points: np.ndarray, phase: np.ndarray | None
) -> list[list[Any]]:
    """Return one row of `CSV_COLUMNS` per frame, from (n, 3) `points` and the (n,) `phase`."""
    numbers = np.column_stack([video.times_s, points] + ([] if phase is None else [phase]))
    path, padding = _escape_csv_path(video.source), [None] * (phase is None)
    return [[path, index, *row, *padding] for index, row in enumerate(numbers.round(6).tolist())]


def _escape_csv_path(source: Source) -> str:
    """Prefix the path with ./ if a spreadsheet could parse it as a formula, number or date."""
    path = str(source)
    is_safe = path.startswith(("/", "./", "../")) or (
        source.kind != "directory" and path[0].isalnum()
    )
    return path if is_safe else f"./{path}"


def _encode_files(
    stem: str, *, rows: list[list[Any]], summary: object, plot: bytes
) -> dict[str, bytes]:
    table = io.StringIO()
    csv.writer(table).writerow(CSV_COLUMNS)
    csv.writer(table, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return {
        f"{stem}.csv": table.getvalue().encode(),
        f"{stem}.json": json.dumps(summary).encode() + b"\n",
        f"{stem}.png": plot,
    }
