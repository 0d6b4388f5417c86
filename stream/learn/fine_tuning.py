"""Fine-tuning of the backbone's weights, after linear probing (LP-FT)."""

import copy
import math
from collections.abc import Callable

import numpy as np

from flowprofile.stream.classify.preprocessing import Image

from .backbone import Backbone
from .linear_head import LinearHead
from .pytorch import torch

BATCH_SIZE = 16
LEARNING_RATE = 2e-5
INITIAL_MARGIN = 5.0  # logits by which a typical window's class leads at the first step
MAX_SHIFT_FRACTION = 0.06  # of the image's side. There is no flip: direction may be the class.


def fine_tune_backbone(
    backbone: Backbone,
    head: LinearHead,
    get_windows: Callable[[int], Image],
    labels: np.ndarray,
    *,
    epochs: int,
    on_progress: Callable[[float], None],
) -> Backbone:
    """Return a copy of `backbone`, trained with AdamW on class-balanced batches.

    The learning rate has a linear warm-up and a linear decay.

    Args:
        head: already fitted, since the gradients of a random one would destroy the features.
        get_windows: returns (n, size, size, 3) uint8 for a clip's index.
        labels: (clips,) integers.
        on_progress: called with the completed fraction after each step.
    """
    classifier_layer = create_linear_layer(head.scale_logits(INITIAL_MARGIN))
    model = torch.nn.Sequential(copy.deepcopy(backbone), classifier_layer)
    model.to(device := next(backbone.parameters()).device)
    window_count = sum(len(get_windows(index)) for index in range(len(labels)))
    step_count = epochs * math.ceil(window_count / BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / step_count, 1 - step / step_count)
    )
    rng = np.random.default_rng(0)
    clip_weights = 1 / np.bincount(labels)[labels]
    for step in range(step_count):
        clip_indices = rng.choice(len(labels), BATCH_SIZE, p=clip_weights / clip_weights.sum())
        images = np.stack(
            [
                _shift_randomly(windows[rng.integers(len(windows))], rng)
                for windows in map(get_windows, clip_indices)
            ]
        )
        targets = torch.from_numpy(labels[clip_indices]).to(device)
        loss = torch.nn.functional.cross_entropy(model(backbone.create_batch(images)), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        on_progress((step + 1) / step_count)
    return model[0]


def create_linear_layer(head: LinearHead) -> torch.nn.Linear:
    layer = torch.nn.Linear(*head.weights.shape)
    layer.load_state_dict({"weight": torch.tensor(head.weights.T), "bias": torch.tensor(head.bias)})
    return layer


def _shift_randomly(image: Image, rng: np.random.Generator) -> Image:
    """Translate a (size, size, 3) image by up to `MAX_SHIFT_FRACTION`, replicating its border."""
    size = len(image)
    max_shift = round(MAX_SHIFT_FRACTION * size)
    top, left = rng.integers(2 * max_shift + 1, size=2)
    padded = np.pad(image, [(max_shift, max_shift), (max_shift, max_shift), (0, 0)], mode="edge")
    return padded[top : top + size, left : left + size]
