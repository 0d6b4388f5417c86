"""`flowprofile reproduce`."""

import signal
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from flowprofile.stream.errors import InputError
from flowprofile.tools.console import options
from flowprofile.tools.console.process import exit_on_sigterm
from flowprofile.tools.training import options as training_options

# Convolutional, like the paper's network, and fast enough for nine images per clip.
DEFAULT_BACKBONE = "resnet18.a1_in1k"


def reproduce(
    clips: training_options.Clips,
    splits: Annotated[
        Path | None,
        Option(metavar="DIR", help="UCF101's trainlistNN.txt and testlistNN.txt, as the folds."),
    ] = None,
    out: Annotated[
        Path | None, Option("-o", "--out", metavar="FIGURE.png", help="Plot the results too.")
    ] = None,
    backbone: training_options.Backbone = DEFAULT_BACKBONE,
    size: training_options.Size = None,
    folds: training_options.Folds = None,
    width: options.Width = None,
    flow: options.Flow = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
) -> None:
    """Compare pooling methods, and r from 1 to 5, as the paper on flow profile images does."""
    from flowprofile.nodes.core.filesystem import write_atomic
    from flowprofile.stream.compute.cpu import count_usable_cores
    from flowprofile.stream.learn.cross_validation import make_folds
    from flowprofile.stream.offline import SummaryOptions
    from flowprofile.tools.training.readers import read_clip_set, read_ucf101_splits

    if splits and folds:
        raise InputError("--splits defines the folds: drop --folds")
    settings = options.create_settings(width=width, flow=flow, device=device)
    if out:
        training_options.check_output_path(out := out.expanduser(), ".png")
    exit_on_sigterm(128 + signal.SIGTERM)  # unwinds the stack, so that the directory is deleted
    with tempfile.TemporaryDirectory(prefix="flowprofile-") as directory:
        if splits:
            clip_set, test_folds = read_ucf101_splits(clips.expanduser(), splits.expanduser())
        else:
            clip_set, test_folds = read_clip_set(clips.expanduser(), Path(directory)), []
            clip_set.check_splittable(folds)
        clip_set.check_readable()
        # PyTorch takes seconds to import, so the input is validated first.
        from flowprofile.stream.learn.backbone import Backbone
        from flowprofile.tools.training.comparison import (
            VARIANTS_BY_METHOD,
            VARIANTS_BY_R,
            VariantComparison,
            extract_variant_features,
        )

        size = size or training_options.get_default_size(backbone)
        features = extract_variant_features(
            clip_set.paths,
            SummaryOptions(settings.method, settings.r, settings.width, settings.flow),
            Backbone(backbone, size=size, fit="whole", device=settings.device),
            device=settings.device,
            cores=jobs or count_usable_cores(),
        )
    test_folds = test_folds or make_folds(clip_set.labels, clip_set.groups, folds)
    comparison = VariantComparison(features, clip_set, test_folds)
    print(comparison)
    if out:
        from flowprofile.tools.plots.accuracy import render_accuracies

        figure = render_accuracies(
            comparison.estimate_accuracies(VARIANTS_BY_METHOD),
            comparison.estimate_accuracies(VARIANTS_BY_R),
        )
        write_atomic(out, figure, replace=True)
