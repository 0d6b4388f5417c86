"""`flowprofile adopt`."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from flowprofile.tools.training import options as training_options

log = logging.getLogger(__name__)

RgbValues = tuple[float, float, float]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def adopt(
    model: Annotated[Path, Argument(metavar="THEIRS.onnx", help="A classifier of RGB images.")],
    labels: Annotated[
        Path, Option(metavar="FILE", help="One label per line, in the order of the outputs.")
    ],
    manifest: Annotated[
        Path,
        Option(metavar="FILE", help="The manifest.jsonl of the summaries that it was trained on."),
    ],
    out: training_options.Model,
    size: Annotated[
        int | None,
        Option(
            min=1, max=2048, metavar="PIXELS", help="For a model that takes images of any size."
        ),
    ] = None,
    fit: Annotated[
        Literal["whole", "centre", "motion"],
        Option(help="The crop that is resized: none, the centre, or a square around the motion."),
    ] = "whole",
    mean: Annotated[
        RgbValues, Option(metavar="R G B", help="Subtracted from pixel values of 0 to 1.")
    ] = IMAGENET_MEAN,
    std: Annotated[
        RgbValues, Option(metavar="R G B", help="The values are then divided by this.")
    ] = IMAGENET_STD,
    threshold: Annotated[
        float, Option(min=0, max=1, metavar="SCORE", help="Below this, the label is unknown.")
    ] = 0.5,
) -> None:
    """Prepare an ONNX classifier that was trained elsewhere for run --classifier."""
    from flowprofile.nodes.core.filesystem import write_atomic
    from flowprofile.tools.training.adoption import adopt_model

    training_options.check_output_path(out := out.expanduser(), ".onnx")
    content = adopt_model(
        model.expanduser(),
        labels.expanduser(),
        manifest.expanduser(),
        size=size,
        preprocessing_options={"fit": fit, "mean": mean, "std": std},
        threshold=threshold,
    )
    write_atomic(out, content, replace=True)
    log.info("Saved %s. Use it with: flowprofile run SOURCE --classifier %s", out, out)
