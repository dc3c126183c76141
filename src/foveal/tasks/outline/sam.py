"""SAM as an outline model, which needs no training."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import torch
from PIL import Image

from foveal.base.contrast import PHOTOS, Contrast
from foveal.base.errors import Findings, UsageError
from foveal.base.images import opened
from foveal.datasets import BandOptions
from foveal.datasets.bands import contrast_as_shown
from foveal.engine.hardware import choose_device
from foveal.labels.labels import Labels, Objects
from foveal.labels.masks import Size
from foveal.nn import sam
from foveal.predict.crops import Frame
from foveal.predict.network import OutlineArchitecture
from foveal.predict.outline import NO_VERTICES, OutlinePredictor, Ring, ring_from_logits
from foveal.predict.predictor import Description

_CROP_SIDE = 96
"""The cells a side of a box's crop of the logits. With these, the most detailed polygon is as good as the mask."""


def ring_in(logits: np.ndarray, frame: Frame, size: Size, fixed: np.ndarray, detail: float) -> Ring:
    """The polygon in a frame, from logits [S, S] over a whole image of `size`. `fixed` [K, 2] are in its pixels."""
    centres = frame.to_image((np.arange(_CROP_SIDE)[:, None] + 0.5) / _CROP_SIDE) / size * len(logits) - 0.5
    x, y = np.meshgrid(*centres.T.astype(np.float32))
    crop = cv2.remap(logits, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return ring_from_logits(crop, frame.to_unit(fixed), frame.reach(size), detail)


class SamPredictor(OutlinePredictor):
    network: sam.SamNetwork

    @classmethod
    def pretrained(cls, device: str) -> Self:
        if not sam.is_installed():
            raise UsageError(
                f"SAM is not installed. Install it with {sam.INSTALL_LINE}, "
                "or name a run of foveal train outline before the images."
            )
        chosen = choose_device(device)
        try:
            with torch.random.fork_rng(devices=[]):  # the generator is the program's
                network = sam.SamNetwork.pretrained()
        except ImportError as error:
            raise UsageError(f"SAM cannot be imported ({error}). Install it again: {sam.INSTALL_LINE}") from error
        except OSError as error:
            raise UsageError(
                f"The weights of {sam.REPOSITORY} could not be downloaded ({str(error).splitlines()[0].rstrip('.')}).\n"
                "Connect to huggingface.co once, or name a run of foveal train outline before the images."
            ) from error
        architecture = OutlineArchitecture(sam.REPOSITORY, sam.SIDE)
        description = Description(task="outline", architecture=architecture, classes=[], contrast=PHOTOS)
        return cls.of(network.to(chosen), description)

    def contrast_for(self, paths: Sequence[Path]) -> Contrast:
        """SAM has no contrast of its own, so it sees the images as the annotator would show them."""
        return contrast_as_shown([functools.partial(opened, path) for path in paths], Findings(), BandOptions())

    def __call__(self, image: Image.Image, frames: Sequence[Frame], fixed: np.ndarray = NO_VERTICES) -> Labels:
        if self.options.beam > 1:
            raise UsageError("--beam is for the recurrent model, and not for SAM.")
        embedding = self.network.embed(image) if frames else None
        objects = []
        for frame in frames:
            logits = self.network.logits(embedding, frame.box / image.size)
            ring = ring_in(logits, frame, image.size, fixed, self.options.detail)
            objects.append(ring.as_object(frame, image.size, fixed))
        return Labels(image.size, objects=Objects.of(objects))
