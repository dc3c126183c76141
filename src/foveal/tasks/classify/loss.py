"""Mixing a batch, and the losses against labels and against a teacher."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.base.errors import UsageError, some
from foveal.datasets.check import CheckedSet
from foveal.engine.folder import RunFolder
from foveal.engine.weights import read_weights
from foveal.predict.classify import ClassifyPredictor
from foveal.tasks.classify.model import Classifier


def mix(images: Tensor, targets: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """Blend each image [B, 3, H, W] and target [B, C] with the one before it, which suits any batch size."""
    if not mixup and not cutmix:
        return images, targets
    others = images.roll(1, 0)
    if cutmix and (not mixup or np.random.random() < 0.5):
        height, width = images.shape[-2:]
        side = (1 - np.random.beta(cutmix, cutmix)) ** 0.5
        rows, columns = round(height * side), round(width * side)
        top, left = np.random.randint(height - rows + 1), np.random.randint(width - columns + 1)
        box = (..., slice(top, top + rows), slice(left, left + columns))
        images, share = images.clone(), rows * columns / (height * width)
        images[box] = others[box]
    else:
        share = float(np.random.beta(mixup, mixup))
        images = images.lerp(others, share)
    return images, targets.lerp(targets.roll(1, 0), share)


def label_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy against targets [B, C] that are already scaled by their classes' weights."""
    targets = targets.lerp(targets.mean(1, keepdim=True), smoothing)
    return -(targets * logits.float().log_softmax(1)).sum(1).mean()


def teacher_loss(logits: Tensor, teacher_logits: Tensor, kind: str, temperature: float) -> Tensor:
    if kind == "hard":
        return F.cross_entropy(logits.float(), teacher_logits.argmax(1))
    student, teacher = ((each.float() / temperature).log_softmax(1) for each in (logits, teacher_logits))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * temperature**2


class Teacher:
    """A frozen classifier to distil from."""

    def __init__(self, run: Path, data: CheckedSet, device: torch.device) -> None:
        classes = data.classes
        folder = RunFolder(run)
        stored = folder.read_description()
        if stored["task"] != "classify":
            raise UsageError(f"--teacher {run} is a {stored['task']} run. A teacher is a classify run.")
        description = ClassifyPredictor.described(stored, folder.description)
        if unknown := [name for name in classes if name not in description.classes]:
            raise UsageError(f"--teacher {run} does not know the classes {some(unknown)}. Train it on this data first.")
        if not description.contrast.resembles(data.contrast):
            raise UsageError(f"--teacher {run} learnt from other bands or ranges. Train it on this data first.")
        self._columns = torch.tensor([description.classes.index(name) for name in classes], device=device)
        self._model = Classifier(description.architecture, len(description.classes))
        self._model.load_state_dict(read_weights(folder.best))
        self._model.to(device).eval()

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Logits in the student's class order, for the student's images [B, 3, H, W] from 0 to 1."""
        if images.shape[-1] != self._model.size:
            images = F.interpolate(images, self._model.size, mode="bicubic", antialias=True).clamp(0, 1)
        return self._model(images)[:, self._columns]
