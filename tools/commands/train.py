"""`flowprofile train`."""

import logging
import math
import signal
import tempfile
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from flowprofile.stream.errors import MissingExtraError, require_extra
from flowprofile.stream.timing import Duration, parse_duration
from flowprofile.tools.console import options
from flowprofile.tools.console.process import exit_on_sigterm
from flowprofile.tools.training import options as training_options

log = logging.getLogger(__name__)

DEFAULT_WINDOW = "1s"
APPEARANCE_METHODS = ("mean", "max")  # their summaries show the scene, not only its motion


def train(
    clips: training_options.Clips,
    out: training_options.Model,
    backbone: training_options.Backbone = training_options.DEFAULT_BACKBONE,
    size: training_options.Size = None,
    fit: Annotated[
        Literal["motion", "whole"] | None,
        Option(
            help="Crop a square around the motion, or keep the whole image, and so the motion's "
            "position.  [default: motion, but whole for mean and max]"
        ),
    ] = None,
    gray: Annotated[
        bool | None,
        Option(
            "--grey/--colour",
            help="Give the backbone grey images. Colour still counts where it clearly separates "
            "the classes.  [default: grey, but colour for mean and max]",
            show_default=False,
        ),
    ] = None,
    fine_tune: Annotated[
        int, Option(min=0, max=1000, metavar="EPOCHS", help="Train the backbone too.")
    ] = 0,
    folds: training_options.Folds = None,
    window: Annotated[
        str, Option(metavar="SPAN", help="Seconds in a summary, as 2.5s, or frames.")
    ] = DEFAULT_WINDOW,
    stride: Annotated[
        str | None,
        Option(metavar="SPAN", help="Between summaries.  [default: a quarter of the window]"),
    ] = None,
    method: options.Method = None,
    r: options.R = None,
    width: options.Width = None,
    flow: options.Flow = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
) -> None:
    """Train a classifier on labelled clips, and write a model for run --classifier."""
    from flowprofile.nodes.core.filesystem import write_atomic
    from flowprofile.stream.classify.onnx_model import import_onnx_runtime
    from flowprofile.stream.compute.cpu import count_usable_cores
    from flowprofile.stream.offline import SummaryOptions
    from flowprofile.tools.training.readers import read_clip_set

    require_extra("training", "train", "charset_normalizer")
    try:
        import_onnx_runtime()
    except MissingExtraError:  # it names the extra `classify`, which is not enough for training
        raise MissingExtraError("training", "train") from None

    default_stride = _get_default_stride(window)
    settings = options.create_settings(
        window=window,
        stride=stride or default_stride,
        method=method,
        r=r,
        width=width,
        flow=flow,
        device=device,
    )
    summary_options = SummaryOptions(
        settings.method,
        settings.r,
        settings.width,
        settings.flow,
        str(settings.window),
        str(settings.stride),
    )
    shows_appearance = settings.method in APPEARANCE_METHODS
    training_options.check_output_path(out := out.expanduser(), ".onnx")
    exit_on_sigterm(128 + signal.SIGTERM)  # unwinds the stack, so that the directory is deleted
    with tempfile.TemporaryDirectory(prefix="flowprofile-") as directory:
        clip_set = read_clip_set(clips.expanduser(), Path(directory))
        clip_set.check_splittable(folds)
        clip_set.check_readable()
        log.info("%d clips in %d classes", len(clip_set.paths), len(clip_set.classes))
        # PyTorch takes seconds to import, so the input is validated first.
        from flowprofile.stream.learn.backbone import Backbone
        from flowprofile.tools.training.trainer import Trainer

        network = Backbone(
            backbone,
            size=size or training_options.get_default_size(backbone),
            fit=fit or ("whole" if shows_appearance else "motion"),
            grayscale=not shows_appearance if gray is None else gray,
            device=settings.device,
        )
        cores = jobs or count_usable_cores()
        trainer = Trainer(
            network, summary_options, fine_tune, Path(directory), settings.device, cores
        )
        model, report = trainer.train_model(clip_set, folds)
    write_atomic(out, model, replace=True)
    print(report)
    log.info("Saved %s. Use it with: flowprofile run SOURCE --classifier %s", out, out)


def _get_default_stride(window: str) -> str:
    """Return a quarter of `window` or, in frames, the next larger part that divides it."""
    length, is_seconds = parse_duration(window, "window")
    stride = length / 4 if is_seconds else length // math.gcd(int(length), 4)
    return str(Duration(stride, is_seconds))
