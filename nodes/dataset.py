"""A PyTorch dataset over a running pipeline's summaries."""

from collections.abc import Iterator
from typing import Any

from flowprofile.stream.classify.preprocessing import FitMode, Preprocessing
from flowprofile.stream.errors import InputError
from flowprofile.stream.learn.pytorch import Transform, convert_to_tensor, torch

from .config.settings import DEFAULT_PUBLISH_ADDRESS
from .transport.sockets import KeyPath
from .transport.subscriber import Subscriber

METADATA_FIELDS = ("camera", "segment", "first", "last", "time_s", "wall_s")


class LiveSummaryDataset(torch.utils.data.IterableDataset):
    """Yields (image, metadata) for each window with motion, until every camera has ended.

    The image is a (3, H, W) uint8 tensor. `metadata` holds the header's camera, segment, first,
    last, time_s and wall_s. Each iteration opens a new subscription.

    Args:
        camera: yield only this camera's summaries.
        size, fit: resize each image to `size` by `size`. Without `size`, a tensor shares its memory
            with the message.
        transform: is applied to each image.
        latest, timeout_s, key: as for `Subscriber`.
    """

    def __init__(
        self,
        address: str = DEFAULT_PUBLISH_ADDRESS,
        *,
        camera: str | None = None,
        size: int | None = None,
        fit: FitMode = "whole",
        transform: Transform | None = None,
        latest: bool = False,
        timeout_s: float | None = None,
        key: KeyPath = None,
    ) -> None:
        self._address = address
        self._topic = "fpi/" if camera is None else f"fpi/{camera}/"
        self._options: dict[str, Any] = {"latest": latest, "timeout_s": timeout_s, "key": key}
        self._preprocessing = (
            Preprocessing.create_validated(size, size, fit=fit) if size is not None else None
        )
        self._transform = transform

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        if (worker := torch.utils.data.get_worker_info()) and worker.num_workers > 1:
            raise InputError(
                "each DataLoader worker would get every summary: use num_workers=0 or 1"
            )
        with Subscriber(self._address, self._topic, **self._options) as messages:
            for message in messages:
                if not message.header["still"]:
                    image = message.arrays["image"]
                    tensor = convert_to_tensor(
                        self._preprocessing.resize(image) if self._preprocessing else image
                    )
                    metadata = {name: message.header[name] for name in METADATA_FIELDS}
                    yield self._transform(tensor) if self._transform else tensor, metadata
