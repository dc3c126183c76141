"""The settings of `outline`, and of adapting its models."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from foveal.base.errors import UsageError, nearest
from foveal.base.settings import Settings, setting
from foveal.datasets import BandOptions
from foveal.recipe.config import LabelledConfig

RECURRENT = "recurrent"
STAGES = ("teacher", "joint", "self-critical")
TEMPERATURE = 1.0
"""By default, the self-critical stage samples from the model as it is."""
SMALLEST_AREA = 100
"""Objects of fewer pixels are neither trained on nor scored."""


@dataclass(frozen=True, kw_only=True)
class OutlineConfig(LabelledConfig):
    model: str | None = setting(None, "recurrent, or the default model's backbone: DINOv2 or a timm model.")
    flip: bool = setting(True, "Mirror training crops at random.")
    turn: bool = setting(True, "With --flip, also turn training crops sideways and upside down.")
    looseness: float = setting(0.012, "How far off a training box's sides are.", at_least=0, at_most=0.05)
    max_objects: int | None = setting(None, "Train on only a fixed sample of N objects.", at_least=1)
    replay: int = setting(192, "Training crops to keep in the run, for foveal adapt.", at_least=0, at_most=10000)

    preset: Literal["small", "published"] | None = setting(None, "recurrent: its size; small on a CPU.")
    encoder: str | None = setting(None, "recurrent: the timm model in place of the preset's ResNet.")
    stages: tuple[str, ...] = setting(STAGES, "recurrent: the stages to run.")
    vertex_temperature: float | None = setting(None, "recurrent: for sampling cells when self-critical.", above=0)
    offset_temperature: float | None = setting(None, "recurrent: for sampling shifts when self-critical.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for stage in self.stages or ("",):
            if stage not in STAGES:
                raise UsageError(f"--stages takes some of {','.join(STAGES)}, not {stage!r}.{nearest(stage, STAGES)}")

    @property
    def band_options(self) -> BandOptions:
        """People draw outlines on what they are shown, and so does the network."""
        return replace(super().band_options, as_shown=True)


@dataclass(frozen=True, kw_only=True)
class AdaptConfig(Settings):
    """How to learn online."""

    out: Path | str = setting(None, "The new run's folder.", may_change=True)
    init: Path | str | None = setting(None, "The run to start from.")
    objects: int | None = setting(None, "Stop after N objects.", at_least=1)
    round: int = setting(10, "Objects to take in at a time.", at_least=1)
    steps_per_object: float = setting(1.25, "Optimiser steps for each new object.", above=0, at_most=1000)
    views: int = setting(4, "Mirrored and turned copies of each object.", at_least=1, at_most=64)
    batch_size: int | None = setting(None, "Crops in a step.", at_least=2)
    lr: float | None = setting(None, "The learning rate.", above=0)
    replay_share: float = setting(0.125, "The share of a batch from the run's own crops.", at_least=0, at_most=0.9)
    reward: bool = setting(False, "recurrent: learn by the IoU reward alone, for which masks are enough.")
    turn: bool = setting(True, "Mirror crops, and turn them sideways and upside down.")
    seed: int = setting(0, "Every random draw derives from it.", at_least=0, at_most=2**63 - 1)
    device: str = setting("auto", "auto, cpu, cuda, cuda:N or mps.", may_change=True)
    threads: int | None = setting(None, "CPU threads.", at_least=1, may_change=True)
