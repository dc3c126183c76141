"""A trained run that a student learns from."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foveal.base.errors import UsageError, some
from foveal.base.text import as_typed
from foveal.datasets.check import CheckedSet
from foveal.engine.folder import RunFolder
from foveal.engine.weights import SCAFFOLD
from foveal.nn.encoders import Encoder
from foveal.recipe.spec import TaskSpec
from foveal.recipe.trained import trained_predictor


class Teacher:
    def __init__(self, run: Path, spec: TaskSpec, device: torch.device) -> None:
        self.folder = RunFolder(run)
        self._spec = spec
        self._device = device
        stored = self.folder.read_description()
        if stored.get("task") != spec.name:
            raise UsageError(f"--teacher {run} is a {stored.get('task')} run. A teacher is a {spec.name} run.")
        self.description = spec.predictor.load().described(stored, self.folder.description)
        self.classes = list(map(as_typed, self.description.classes))

    def require_suited(self, data: CheckedSet) -> None:
        run = self.folder.path
        if unknown := [name for name in data.classes if name not in self.classes]:
            raise UsageError(f"--teacher {run} does not know the classes {some(unknown)}. Train it on this data first.")
        if bool(self.description.labels.multi_label) != data.data.multi_label:
            theirs, ours = ("one label", "several") if data.data.multi_label else ("several labels", "one")
            raise UsageError(
                f"--teacher {run} gives an image {theirs}, and this data {ours}. Train it on this data first."
            )
        if not self.description.contrast.resembles(data.contrast):
            raise UsageError(f"--teacher {run} learnt from other bands or ranges. Train it on this data first.")

    def numbers_of(self, classes: Sequence[str]) -> list[int]:
        """The teacher's own number for each of the student's classes."""
        return list(map(self.classes.index, classes))

    @functools.cached_property
    def predictor(self) -> Any:
        return trained_predictor(self._spec, self.folder.path, self._device)

    def lend_heads(self, student: nn.Module, but: Sequence[nn.Module]) -> None:
        """Copy the layers that follow the backbone and its laterals into `student`, where it has the same."""
        own = student.state_dict()
        kept = tuple(f"{name}." for name, layer in student.named_modules() if layer in but)
        lent = {
            name: tensor
            for name, tensor in self.predictor.network.module.state_dict().items()
            if name in own and own[name].shape == tensor.shape
            if not (name.startswith((*kept, "encoder.")) or "backbone" in name or "lateral" in name)
        }
        student.load_state_dict(lent, strict=False)
        scaffold = student.get_parameter(f"{SCAFFOLD}.weight")
        if scaffold.shape[0] == scaffold.shape[1]:  # those layers expect the teacher's very features
            nn.init.eye_(scaffold)

    def quantised(self, calibration: Sequence[Tensor]) -> Any:
        """A predictor that is quicker and close enough to learn from. `calibration` is a few images [C, H, W]."""
        predictor = trained_predictor(self._spec, self.folder.path, self._device)
        encoder = next(each for each in predictor.network.module.modules() if isinstance(each, Encoder))
        encoder.quantise(torch.stack(list(calibration)).to(self._device))
        return predictor
