"""SAM 2, which proposes polygons until foveal's own model does as well."""

import importlib.util
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from foveal.engine.hardware import Hardware
from foveal.nn.backbones import Normalise
from foveal.nn.pretrained import REVISIONS
from foveal.predict.crops import Frame
from foveal.predict.outline import ring_from_logits

NAME = "facebook/sam2.1-hiera-tiny"
_INPUT_SIDE = 1024
_CROP_SIDE = 48
_CACHED_EMBEDDINGS = 8


def is_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


class Sam:
    """A thread of its own fetches the weights and reads images. All that touches the device runs on `models`.

    `models` is given one image at a time, so a box waits for at most one image that is only being read ahead.
    """

    def __init__(
        self, read: Callable[[str], Image.Image], hardware: Hardware, models: Executor, warn: Callable[[str], None]
    ) -> None:
        self.has_failed = False
        self._read, self._hardware, self._models, self._warn = read, hardware, models, warn
        self._model: Any = None
        self._embeddings: OrderedDict[str, Future[Any]] = OrderedDict()
        """The embedding of each image, with the most urgent last."""
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name="sam", daemon=True).start()

    def look_ahead(self, names: list[str]) -> Future[Any]:
        """Embed these images before any others, in order. Returns the first one's embedding."""
        with self._changed:
            for name in reversed(names):
                future = self._embeddings.setdefault(name, Future())
                self._embeddings.move_to_end(name)
            while len(self._embeddings) > _CACHED_EMBEDDINGS:
                self._embeddings.popitem(last=False)[1].cancel()
            self._changed.notify()
            return future

    def _work(self) -> None:
        try:
            from transformers import Sam2Model

            model = Sam2Model.from_pretrained(NAME, revision=REVISIONS[NAME]).eval()
            self._model = self._models.submit(model.to, self._hardware.device).result()
        except (OSError, ImportError, RuntimeError, ValueError) as error:
            self.has_failed = True
            self._warn(f"SAM cannot be loaded, so draw the first objects by hand. {str(error).splitlines()[0]}")
        while True:
            with self._changed:
                waiting = self._changed.wait_for(lambda: [k for k, v in self._embeddings.items() if not v.done()])
                future = self._embeddings[name := waiting[-1]]
                future.set_running_or_notify_cancel()
            try:
                embedding = None if self.has_failed else self._models.submit(self._embed, self._read(name)).result()
                future.set_result(embedding)
            except Exception as error:  # it reaches whoever waits for this image
                future.set_exception(error)

    @torch.no_grad()
    def _embed(self, image: Image.Image) -> Any:
        resized = image.resize((_INPUT_SIDE, _INPUT_SIDE), Image.Resampling.BILINEAR, reducing_gap=2)
        pixels = torch.from_numpy(np.array(resized))
        normalised = Normalise(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)(pixels.permute(2, 0, 1)[None])
        with self._hardware.autocast():
            return self._model.get_image_embeddings(normalised.to(self._hardware.device))

    @torch.no_grad()
    def _logits(self, embedding: Any, corners: np.ndarray) -> np.ndarray:
        box = torch.tensor(corners, dtype=torch.float32, device=self._hardware.device).view(1, 1, 4)
        with self._hardware.autocast():
            result = self._model(image_embeddings=embedding, input_boxes=box, multimask_output=False)
        return result.pred_masks[0, 0, 0].float().cpu().numpy()

    def outline(
        self, name: str, size: tuple[int, int], frame: Frame, fixed: np.ndarray, detail: float
    ) -> np.ndarray | None:
        """Wait for the embedding, and return the polygon in the image's pixels, or None if SAM could not be loaded."""
        if (embedding := self.look_ahead([name]).result()) is None:
            return None
        logits = self._models.submit(self._logits, embedding, frame.box / size * _INPUT_SIDE).result()
        centres = frame.to_image((np.arange(_CROP_SIDE)[:, None] + 0.5) / _CROP_SIDE) / size * len(logits) - 0.5
        x, y = np.meshgrid(*centres.T.astype(np.float32))
        crop = cv2.remap(logits, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return ring_from_logits(crop, frame.to_unit(fixed), frame.reach(size), detail).in_image(frame, size, fixed)
