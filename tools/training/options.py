"""The flags that `train`, `adopt` and `reproduce` share, and their defaults."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowprofile.stream.errors import InputError

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
DEFAULT_BACKBONE_SIZE = 168  # pixels
OTHER_BACKBONE_SIZE = 224  # pixels

Clips = Annotated[
    Path,
    Argument(
        metavar="DIR|LABELS.csv",
        help="One subdirectory of clips per class, or a table of path, label and optional group.",
    ),
]
Model = Annotated[Path, Option("-o", "--out", metavar="MODEL.onnx", help="The file to write.")]
Backbone = Annotated[str, Option(metavar="NAME", help="A pretrained timm model, or local-dir:DIR.")]
Size = Annotated[
    int | None,
    Option(
        min=16,
        max=1024,
        metavar="PIXELS",
        help="Side of the backbone's input.  "
        f"[default: {OTHER_BACKBONE_SIZE}, or {DEFAULT_BACKBONE_SIZE} for DINOv2-S]",
    ),
]
Folds = Annotated[
    int | None,
    Option(min=2, metavar="N", help="[default: 5, or one per group if there are up to 10]"),
]


def get_default_size(backbone: str) -> int:
    return DEFAULT_BACKBONE_SIZE if DEFAULT_BACKBONE in backbone else OTHER_BACKBONE_SIZE


def check_output_path(path: Path, suffix: str) -> None:
    """Fail before the work if `path` is unwritable, or could replace a file of another type."""
    from flowprofile.nodes.core.filesystem import check_writable_directory

    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"-o takes the name of a {suffix} file, not {path}")
    check_writable_directory(path.parent)
