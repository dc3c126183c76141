"""The settings of the tasks that run a backbone over images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foveal.base.errors import UsageError
from foveal.base.settings import Settings, setting
from foveal.datasets import BandOptions, LabelOptions
from foveal.engine.config import ScheduleName, TrainConfig

ALL_LAYERS = 1000
STUDENTS = ("mobilenetv4_conv_small.e2400_r224_in1k", "resnet18", "resnet50")
"""The backbones that a student may get, smallest first. The first is the default."""
MOST_PROPOSALS = 200
CHECK_SHARE = 0.25
"""The largest share of a budget in minutes that checking the data may take."""


@dataclass(frozen=True, kw_only=True)
class BandSettings(Settings):
    bands: tuple[int, ...] = setting(
        (), "The bands to use, from 1; the first three are shown [all].", at_least=1, reads_labels=True
    )
    window: tuple[float, ...] = setting((), "LOW,HIGH: the values of black and white [fitted].", reads_labels=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window and (len(self.window) != 2 or self.window[0] >= self.window[1]):
            raise UsageError("--window is a low value and a higher one, as in --window=-150,250.")

    @property
    def band_options(self) -> BandOptions:
        return BandOptions(self.bands, self.window)


@dataclass(frozen=True, kw_only=True)
class ImageConfig(BandSettings, TrainConfig):
    model: str | None = setting(None, "The backbone: facebook/dinov2-small or -base, or any timm model.")
    pretrained: bool = setting(True, "Start from pretrained weights.")
    weights: Path | str | None = setting(None, "A folder or file with the backbone's pretrained weights.")
    blocks: int | None = setting(None, "Use only the first N of DINOv2's blocks.", at_least=1)
    size: int | None = setting(None, "The image size that the model works at, in pixels.", at_least=8, at_most=4096)
    tune_layers: int | None = setting(None, "Fine-tune the last N layers; 0 is the head alone.", at_least=0)
    layer_decay: float | None = setting(None, "Each layer's rate over the next one's.", above=0, at_most=1)
    flip: bool | None = setting(None, "Mirror training images at random; by default unless classes differ by side.")
    max_images: int | None = setting(None, "Use only a fixed sample of N images.", at_least=2)
    split_pages: bool = setting(
        False, "Take each page of a stack as an image with the stack's labels.", reads_labels=True
    )
    cache_mb: int = setting(2048, "Memory for decoded images and frozen features.", at_least=0, may_change=True)

    @property
    def starts_trained(self) -> bool:
        """Whether the backbone starts from weights that have learnt something."""
        return self.pretrained or self.init is not None

    @property
    def label_options(self) -> LabelOptions:
        return LabelOptions()


@dataclass(frozen=True, kw_only=True)
class TaughtConfig(ImageConfig):
    """The settings of the tasks that can learn from a teacher."""

    teacher: Path | str | None = setting(None, "A run of the same task to distil from.")
    unlabelled: Path | str | None = setting(
        None, "A video, or a folder of images and videos, for the teacher to label."
    )
    max_unlabelled: int | None = setting(None, "Use only a fixed sample of N unlabelled images.", at_least=1)
    hint_weight: float | None = setting(None, "The weight of matching the teacher's features; 0 is off.", at_least=0)
    freeze: Literal["none", "stem", "norms"] | None = setting(None, "Do not tune the stem, or it and the batch norms.")
    backbone_share: float | None = setting(None, "The backbone's learning rate, as a share of --lr.", above=0)
    max_size: int | None = setting(None, "The largest --size that may be chosen.", at_least=8)
    latency: float | None = setting(None, "Choose --model and --max-size for this many ms an image, exported.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("unlabelled", "hint_weight", "latency"):
            if getattr(self, name) and not self.teacher:
                raise UsageError(f"{self.declared()[name].flag} needs a --teacher. Or run foveal distill.")

    @property
    def is_sized(self) -> bool:
        """Whether the user has said how large images are to be."""
        return bool(self.size)


@dataclass(frozen=True, kw_only=True)
class MaskSettings(Settings):
    mask_values: tuple[int, ...] = setting((), "The pixel values of class 0, 1, ... in masks.", reads_labels=True)
    ignore: int | None = setting(None, "The pixel value that means unlabelled.", reads_labels=True)


@dataclass(frozen=True, kw_only=True)
class LabelledConfig(MaskSettings, ImageConfig):
    """The settings of the tasks that learn from masks or polygons."""

    views: int | None = setting(None, "Augmented copies to cache frozen features of; 0 caches none.", at_least=0)

    @property
    def label_options(self) -> LabelOptions:
        return LabelOptions(self.mask_values, self.ignore)


@dataclass(frozen=True, kw_only=True)
class DenseConfig(LabelledConfig, TaughtConfig):
    """The settings of the tasks that take images of any size."""

    class_weights: Literal["none", "sqrt", "balanced"] = setting("sqrt", "Weigh rare classes more.")
    scale: float | None = setting(
        None, "Resize all images by this factor; 0 resizes each to --size.", at_least=0, at_most=16
    )
    crop_size: int | None = setting(None, "The side of a training crop, in multiples of 32.", at_least=32)
    zoom: float = setting(1.4, "Training images are scaled by up to this, either way.", at_least=1, at_most=4)
    colour: float = setting(0.2, "The strength of colour augmentation.", at_least=0, at_most=1)
    noise: float | None = setting(None, "The mean deviation of the noise on cached tokens, in their own.", at_least=0)
    mosaic: float = setting(0.0, "The chance that a training crop is two, joined at a seam.", at_least=0, at_most=1)

    @property
    def is_sized(self) -> bool:
        return bool(self.size or self.scale)

    @property
    def turns_views(self) -> bool:
        """Whether the backbone is also shown the images on their sides and upside down."""
        return False


@dataclass(frozen=True, kw_only=True)
class SegmentConfig(DenseConfig):
    thin: bool | None = setting(None, "Draw at full resolution; by default where classes are a few pixels wide.")
    turn: bool | None = setting(
        None, "Turn crops sideways and upside down; by default for thin classes that run any way."
    )


@dataclass(frozen=True, kw_only=True)
class InstancesConfig(DenseConfig):
    mosaic: float = setting(0.5, "The chance that a training crop is two, joined at a seam.", at_least=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class BoxConfig(InstancesConfig):
    """The settings of the tasks that find boxes."""

    # The plan chooses these two, which other tasks leave at fixed defaults.
    schedule: ScheduleName | None = setting(None, "How the rate falls after the warm-up.")  # type: ignore[assignment]
    ema: float | None = setting(  # type: ignore[assignment]
        None, "Decay of an average of the weights; 0 keeps none.", at_least=0, at_most=1
    )
    visible: float | None = setting(None, "The least share of an object that a crop must show.", above=0, at_most=1)
    width: int | None = setting(None, "The channels of the heads.", at_least=24, at_most=768)
    proposals: int | None = setting(None, "Boxes to refine for every 100 tokens.", at_least=1, at_most=MOST_PROPOSALS)
    looks: int | None = setting(None, "How often each of those boxes is refined.", at_least=1, at_most=2)
