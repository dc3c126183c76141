"""Where a run's first weights come from: a pretrained backbone, an earlier run, or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from foveal.base.errors import UsageError, some
from foveal.datasets.splits import History
from foveal.engine.checkpoints import read_history
from foveal.engine.context import Context
from foveal.engine.folder import RunFolder
from foveal.nn.backbones import Backbone, backbone_named
from foveal.predict.predictor import Description
from foveal.recipe.config import ImageConfig
from foveal.recipe.spec import TaskSpec

C = TypeVar("C", bound=ImageConfig)


@dataclass(frozen=True)
class WarmStart:
    context: Context
    earlier: Description[Any] | None
    """The `model.json` beside the weights that `--init` names, if it is of this task."""

    @classmethod
    def of(cls, context: Context, spec: TaskSpec) -> Self:
        if context.config.init is None or context.resuming:
            return cls(context, None)
        init = Path(context.config.init)
        if not init.exists():
            raise UsageError(f"--init {init} does not exist. Name a run folder, a .safetensors or a .pth file.")
        folder = _folder_of(init)
        stored = folder.read_description() if folder.description.exists() else {}
        if stored.get("task") != spec.name:
            return cls(context, None)
        return cls(context, spec.predictor.load().described(stored, folder.description))

    @property
    def folder(self) -> RunFolder:
        """The earlier run's folder."""
        return _folder_of(Path(self.context.config.init or ""))

    @property
    def classes(self) -> list[str] | None:
        return self.earlier.classes if self.earlier else None

    def note_changed_classes(self, classes: Sequence[str]) -> None:
        """Name the classes that the earlier run had and this one has not, and the other way round."""
        earlier = self.classes or classes
        init = self.context.config.init
        if dropped := [name for name in earlier if name not in classes]:
            listed = self.context.runtime.reporter.some(dropped, 100)
            self.context.warn(f"The data lacks classes of {init}, so the new model will too: {listed}.")
        if new := [name for name in classes if name not in earlier]:
            self.context.note(f"Classes that {init} has not learnt: {some(new, 100)}.")

    def by_class_name(
        self, stored: dict[str, Tensor], model: nn.Module, layers: Sequence[nn.Module], classes: Sequence[str]
    ) -> dict[str, Tensor]:
        """`stored` with the rows of `layers` in the order of `classes`. A new class keeps the row that it has."""
        rows = {name: row for row, name in enumerate(self.classes or ())}
        renumbered = dict(stored)
        for prefix, layer in model.named_modules():
            for key, own in layer.named_parameters(prefix) if layer in layers else ():
                if key in stored and stored[key].shape == (len(rows), *own.shape[1:]):
                    kept = [stored[key][rows[name]] if name in rows else own[at] for at, name in enumerate(classes)]
                    renumbered[key] = torch.stack(kept).detach()
        return renumbered

    def history(self) -> History:
        """What the weights have seen: in this run if it goes on, or else in the run that it starts from."""
        context = self.context
        if context.resuming:
            history = read_history(RunFolder(Path(context.config.out)), context.warn, is_resumed=True)
        elif self.earlier:
            history = read_history(self.folder, context.warn)
        else:
            history = History()
        return context.agreed(history)

    def inherited(self, config: C) -> C:
        """`config` with the earlier run's architecture, unless it names another backbone."""
        earlier = self.earlier.architecture if self.earlier else None
        if not earlier or (config.model and backbone_named(config.model).name != earlier.backbone):
            return config
        return config.filled(model=earlier.backbone, size=earlier.size, blocks=earlier.blocks)

    def has_backbone(self, backbone: Backbone, blocks: int | None) -> bool:
        earlier = self.earlier.architecture if self.earlier else None
        return earlier is not None and (earlier.backbone, earlier.blocks) == (backbone.name, blocks)

    def pretrained_weights(self, backbone: Backbone, config: ImageConfig) -> Path | None:
        """The file to load, fetched if need be. It is None if none is wanted, or if other weights replace it."""
        if config.weights and not config.pretrained:
            raise UsageError("--weights and --no-pretrained contradict each other. Give one.")
        if not config.pretrained or self.context.resuming or self.has_backbone(backbone, config.blocks):
            return None
        with self.context.off_the_clock():
            return backbone.weights(config.weights)


def _folder_of(init: Path) -> RunFolder:
    return RunFolder(init if init.is_dir() else init.parent)
