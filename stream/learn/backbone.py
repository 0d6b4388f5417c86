"""A pretrained network from timm, used as a feature extractor."""

from typing import Any

import numpy as np

from flowprofile.stream.classify.preprocessing import FitMode, Image, Preprocessing
from flowprofile.stream.compute import DeviceName
from flowprofile.stream.errors import InputError, require_extra
from flowprofile.stream.process import disable_model_hub_telemetry

from .pytorch import torch

require_extra("training", "train", "timm", load=False)

INFERENCE_BATCH_SIZE = 8
COLOR_FEATURE_COUNT = 9  # the 3×3 covariance of red, green and blue


class Backbone(torch.nn.Module):
    """A pretrained network without its classification layer.

    Args:
        name: a timm model, "hf-hub:OWNER/MODEL" or "local-dir:FOLDER".
        size, fit: as in `Preprocessing`. The normalization is the model's own.
        grayscale: run the network on gray images, and append color features to its output.

    Attributes:
        color_feature_count: the number of such appended features.
    """

    def __init__(
        self,
        name: str,
        *,
        size: int,
        fit: FitMode,
        grayscale: bool = False,
        device: DeviceName = "auto",
    ) -> None:
        super().__init__()
        self.color_feature_count = COLOR_FEATURE_COUNT if grayscale else 0
        self.network = _load_network(name, size)
        config = self.network.pretrained_cfg
        self.preprocessing = Preprocessing.create_validated(
            size, size, fit=fit, mean=config["mean"], std=config["std"]
        )
        self.eval()  # also for fine-tuning: small batches would corrupt its running statistics
        try:
            blank_images = np.zeros((1, size, size, 3), np.uint8)
            self._feature_count = self(self.create_batch(blank_images)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"{name} cannot take images of size {size}: {error}") from None
        if device != "cpu" and torch.cuda.is_available():
            self.cuda()

    def forward(self, batch: Any) -> Any:
        """Map a normalized (n, 3, size, size) tensor to (n, features)."""
        if not self.color_feature_count:
            return self._compute_pooled_features(batch)
        gray_batch, color_features = split_color(batch, self.preprocessing)
        return torch.cat([self._compute_pooled_features(gray_batch), color_features], 1)

    def create_batch(self, images: Image) -> Any:
        """Convert (n, size, size, 3) uint8 to the input of `forward`, on the network's device."""
        planes = torch.from_numpy(self.preprocessing.normalize(images))
        return planes.to(next(self.parameters()).device)

    def extract_features(self, images: Image) -> np.ndarray:
        """Return (n, features) float32 for (n, size, size, 3) uint8. It is thread-safe."""
        result = np.empty((len(images), self._feature_count), np.float32)
        with torch.inference_mode():
            for start in range(0, len(images), INFERENCE_BATCH_SIZE):
                rows = slice(start, start + INFERENCE_BATCH_SIZE)
                result[rows] = self(self.create_batch(images[rows])).cpu().numpy()
        return result

    def _compute_pooled_features(self, batch: Any) -> Any:
        output = self.network.forward_features(batch)
        if output.ndim == 3 and (prefix_count := getattr(self.network, "num_prefix_tokens", 0)):
            # A vision transformer: its class token, and the mean of its patch tokens.
            return torch.cat([output[:, 0], output[:, prefix_count:].mean(1)], 1)
        return self.network.forward_head(output, pre_logits=True)


def split_color(batch: Any, preprocessing: Preprocessing) -> tuple[Any, Any]:
    """Split a normalized (n, 3, H, W) tensor into its gray version and (n, 9) color features.

    Color mostly identifies clothes and scenes, so a head that relies on it fails in new scenes.
    The features are the RGB covariance divided by its trace. They describe the hue of the salient
    content, whatever its contrast or size.
    """
    mean = batch.new_tensor(preprocessing.mean)[:, None, None]
    std = batch.new_tensor(preprocessing.std)[:, None, None]
    images = batch * std + mean
    gray_batch = (images.mean(1, keepdim=True) - mean) / std
    centered = (images - images.mean((2, 3), keepdim=True)).flatten(2)
    scatter = (centered @ centered.mT).flatten(1)
    return gray_batch, scatter / (centered.square().sum((1, 2))[:, None] + 1e-6)


def _load_network(name: str, size: int) -> Any:
    disable_model_hub_telemetry()
    require_extra("training", "train", "timm")
    import timm

    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}: try one such as resnet18.a1_in1k")
    try:
        try:
            return timm.create_model(name, pretrained=True, num_classes=0, img_size=size)
        except TypeError:  # a convolutional network accepts any size, and has no `img_size`
            return timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:
        raise InputError(
            f"cannot load {name} ({' '.join(str(error).split())[:200]}); without a network, "
            "copy its directory from the model hub and pass --backbone local-dir:FOLDER"
        ) from None
