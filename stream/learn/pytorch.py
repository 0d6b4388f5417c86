"""Imports PyTorch, or raises `MissingExtraError`, and converts images to tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flowprofile.stream.classify.preprocessing import Image
from flowprofile.stream.errors import require_extra

require_extra("learning from summaries", "train", "torch")
import torch as torch  # noqa: E402

Transform = Callable[[Any], Any]


def convert_to_tensor(images: Image) -> Any:
    """View (..., H, W, 3) uint8 as a (..., 3, H, W) tensor. Copies only a read-only array."""
    return torch.from_numpy(np.require(images, requirements="W")).movedim(-1, -3)
