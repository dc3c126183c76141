"""The cache of a frozen backbone's features: the backbone sees each view of a sample once, and training reads on."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset

from foveal.base.reading import ArrayCache
from foveal.engine.context import Context
from foveal.engine.hardware import Hardware
from foveal.nn.encoders import Encoder

K = TypeVar("K", bound=Hashable)
_LEAST_IMAGE_SHARE = 0.125


class FeatureCache:
    """It holds only while the encoder's backbone stays frozen. `calibration` is a few typical images [3, H, W]."""

    def __init__(self, encoder: Encoder, hardware: Hardware, calibration: Sequence[Tensor], megabytes: int = 0) -> None:
        self._device = hardware.device
        self._features = encoder.frozen(hardware.precision, self._batch(calibration))
        self._looked_up = ArrayCache[Tensor](megabytes)

    def precompute(
        self, context: Context, views: Dataset[Tensor], batch_size: int, seconds: float | None
    ) -> list[Tensor]:
        """The features of as many of the first `views` as `seconds` allow. A resumed run reads them from its folder."""
        return context.precompute("features", views, self._features, batch_size, seconds)

    @torch.no_grad()
    def look_up(self, keys: Sequence[K], image_of: Callable[[K], Tensor]) -> list[Tensor]:
        """The features of views that are not known beforehand. The first `megabytes` of them are kept."""
        found = {key: features for key in keys if (features := self._looked_up.get(key)) is not None}
        if missing := [key for key in dict.fromkeys(keys) if key not in found]:
            computed = self._features(self._batch([image_of(key) for key in missing])).cpu()
            for key, features in zip(missing, computed, strict=True):
                found[key] = features
                self._looked_up.put(key, features)
        return [found[key] for key in keys]

    def _batch(self, images: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(images)).to(self._device)


def megabytes_for_images(cache_mb: int, token_bytes: int) -> int:
    """What the tokens leave of the cache. Images are slow to decode and small beside them, so they always get some."""
    return max(cache_mb - (token_bytes >> 20), int(_LEAST_IMAGE_SHARE * cache_mb))
