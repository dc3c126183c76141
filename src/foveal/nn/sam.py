"""SAM 2, which reads an image once and then gives the mask of any box in it. It needs the `sam` extra."""

import importlib.util
import logging
import threading
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from foveal.nn.backbones import Normalise
from foveal.nn.pretrained import REVISIONS

REPOSITORY = "facebook/sam2.1-hiera-tiny"
SIDE = 1024
"""Every image is stretched to a square of this side, as in SAM's training."""
INSTALL_LINE = 'pip install ".[sam]"'
_LOADING = threading.Lock()
"""transformers fails to import on two threads at once."""


def is_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


def _is_news(record: logging.LogRecord) -> bool:
    """The weights are those of SAM for video, and transformers warns that only their part for images is loaded."""
    return "sam2_video" not in record.getMessage()


class SamNetwork(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.normalise = Normalise(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)

    @classmethod
    def pretrained(cls) -> Self:
        """The published weights on the CPU, from the hub or its cache."""
        with _LOADING:
            from transformers import Sam2Model

            log = logging.getLogger("transformers.configuration_utils")
            log.addFilter(_is_news)
            try:
                return cls(Sam2Model.from_pretrained(REPOSITORY, revision=REVISIONS[REPOSITORY])).eval()
            finally:
                log.removeFilter(_is_news)

    @property
    def device(self) -> torch.device:
        return self.normalise.mean.device

    @torch.no_grad()
    def embed(self, image: Image.Image) -> Any:
        """What `logits` needs of an image. This is nearly all of SAM's work."""
        resized = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=2)
        pixels = torch.from_numpy(np.array(resized)).to(self.device)
        return self.model.get_image_embeddings(self.normalise(pixels.permute(2, 0, 1)[None]))

    @torch.no_grad()
    def logits(self, embedding: Any, box: np.ndarray) -> np.ndarray:
        """The logits [S, S] over the whole image of the object in a box [2, 2], whose corners run from 0 to 1."""
        corners = torch.tensor(box * SIDE, dtype=torch.float32, device=self.device).view(1, 1, 4)
        result = self.model(image_embeddings=embedding, input_boxes=corners, multimask_output=False)
        return result.pred_masks[0, 0, 0].float().cpu().numpy()
