"""Where a run's first weights come from: a pretrained backbone, an earlier run, or both."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from foveal.engine.context import Context
from foveal.engine.folder import RunFolder
from foveal.errors import UsageError
from foveal.nn.backbones import Backbone, backbone_named
from foveal.tasks.image_config import ImageConfig

C = TypeVar("C", bound=ImageConfig)


@dataclass(frozen=True)
class Origin:
    context: Context
    earlier: dict[str, Any]
    """The `model.json` beside the weights that `--init` names, if it is of this task."""

    @classmethod
    def of(cls, context: Context, task: str) -> Self:
        if context.config.init is None or context.resuming:
            return cls(context, {})
        init = Path(context.config.init)
        if not init.exists():
            raise UsageError(f"--init {init} does not exist. Name a run folder, a .safetensors or a .pth file.")
        folder = RunFolder(init if init.is_dir() else init.parent)
        description = folder.read_description() if folder.description.exists() else {}
        return cls(context, description if description.get("task") == task else {})

    @property
    def classes(self) -> list[str] | None:
        return self.earlier.get("classes")

    def inherited(self, config: C) -> C:
        """`config` with the earlier run's architecture, unless it names another backbone."""
        architecture = self.earlier.get("architecture")
        if not architecture or (config.model and self.backbone(config).name != architecture["backbone"]):
            return config
        return config.filled(model=architecture["backbone"], size=architecture["size"], blocks=architecture["blocks"])

    def backbone(self, config: ImageConfig) -> Backbone:
        return backbone_named(config.model or "")

    def has_same_backbone(self, config: ImageConfig) -> bool:
        earlier = self.earlier.get("architecture", {})
        return earlier.get("backbone") == self.backbone(config).name and earlier["blocks"] == config.blocks

    def weights(self, config: ImageConfig) -> Path | None:
        """The pretrained weights to load, fetched if need be. None if there are none, or others replace them."""
        if config.weights and not config.pretrained:
            raise UsageError("--weights and --no-pretrained contradict each other. Give one.")
        if not config.pretrained or self.context.resuming or self.has_same_backbone(config):
            return None
        with self.context.off_the_clock():
            return self.backbone(config).weights(config.weights)

    @staticmethod
    def normalisation(backbone: str) -> dict[str, Any]:
        facts = backbone_named(backbone)
        return {"mean": facts.mean, "std": facts.std}
