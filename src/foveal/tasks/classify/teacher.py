"""A frozen classifier to distil from."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.base.errors import UsageError, some
from foveal.engine.folder import RunFolder
from foveal.engine.weights import read_weights
from foveal.predict.architectures import Architecture
from foveal.tasks.classify.model import Classifier


class Teacher:
    def __init__(self, run: Path, classes: list[str], device: torch.device) -> None:
        folder = RunFolder(run)
        description = folder.read_description()
        if description["task"] != "classify":
            raise UsageError(f"--teacher {run} is a {description['task']} run. A teacher is a classify run.")
        if unknown := [name for name in classes if name not in description["classes"]]:
            raise UsageError(f"--teacher {run} does not know the classes {some(unknown)}. Train it on this data first.")
        self._columns = torch.tensor([description["classes"].index(name) for name in classes], device=device)
        self._model = Classifier(Architecture(**description["architecture"]), len(description["classes"]))
        self._model.load_state_dict(read_weights(folder.best))
        self._model.to(device).eval()

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Logits in the student's class order, for the student's images [B, 3, H, W] from 0 to 1."""
        if images.shape[-1] != self._model.size:
            images = F.interpolate(images, self._model.size, mode="bicubic", antialias=True).clamp(0, 1)
        return self._model(images)[:, self._columns]
