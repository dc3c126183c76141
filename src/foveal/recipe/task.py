"""What every image task does alike: it picks a backbone, checks the data, plans, and tunes with layer-wise rates."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from foveal.base.contrast import Contrast
from foveal.datasets import LabelOptions
from foveal.datasets.check import CheckedSet, Fitting, TimeLimit, check_labelled
from foveal.datasets.dataset import ImageCache, LabelledSet
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import History
from foveal.engine.context import Context
from foveal.engine.folder import RunFolder
from foveal.engine.hardware import Hardware
from foveal.nn import dinov2
from foveal.nn.backbones import Backbone, backbone_named
from foveal.nn.encoders import Encoder, TokenEncoder
from foveal.predict.predictor import Description
from foveal.recipe.config import CHECK_SHARE, ImageConfig
from foveal.recipe.features import FeatureCache
from foveal.recipe.plan import Facts, Recipe, plan, time_backbone
from foveal.recipe.scoring import ScoredTask
from foveal.recipe.warm_start import WarmStart
from foveal.report.verdict import Subject

C = TypeVar("C", bound=ImageConfig)
_TOKENS_OVERRUN = 1.3
"""Caching tokens may take this much longer than planned before it is cut short."""


class ImageTask(ScoredTask, Generic[C]):
    """A subclass states its `recipe`, sets up its data, and gives its loss. Its training samples are named tuples."""

    scratch_backbone: ClassVar[str]
    """The default backbone under --no-pretrained."""
    sample_noun: ClassVar[str] = "image"
    config: C

    def prepare(self, context: Context) -> C:
        self.context = context
        self.config = cast(C, context.config)
        self.start = WarmStart.of(context, self.spec)
        self.backbone = self.choose_backbone()
        self.backbone.check_blocks(self.config.blocks)

        self.checked = self.check()
        self.channels = len(self.checked.contrast.channels)
        self.backbone = dataclasses.replace(self.backbone, passes=self.channels // 3)
        self.weights = self.start.pretrained_weights(self.backbone, self.config)
        self.classes = self.checked.classes if self.spec.has_classes else []
        self.start.note_changed_classes(self.classes)

        facts = self.facts()
        self._val_total = facts.val
        if not context.settled:
            recipe = self.recipe_to_plan()
            timing = time_backbone(recipe, context) if self.config.minutes else None
            self.config = plan(self.config, recipe, facts, context.hardware, timing)
        self.set_up()
        self.description = self.description.model_copy(update={"contrast": self.checked.contrast})
        if (labels := self.checked.data.settled(self.config.label_options)) != LabelOptions():
            self.description = self.description.model_copy(update={"labels": labels})
        if self.config.flip is None:
            self.config = self.config.filled(flip=self.may_mirror())
        context.note(f"Plan: {self.plan_in_words()}.")
        context.note_validation(self.config.val_samples or facts.val, facts.val, self.sample_noun)
        return self.config

    def check(self) -> CheckedSet:
        """Check train and val, or the sample that there is time for. `max_images` then repeats that sample."""
        assert self.spec.need
        context = self.context
        options = self.config.label_options
        if context.resuming:
            options = self.stored_description().reading(options)
        data = read_labelled(self.data, options, need=self.spec.need)
        data = data.by_page() if self.config.split_pages else data
        history = self.history()
        seconds = None if context.settled or self.config.max_images else context.seconds_left()
        checked = check_labelled(
            data,
            self.spec.need,
            by_class=self.spec.has_classes,
            splits=("train", "val"),
            history=history,
            limit=self.config.max_images,
            time_limit=None if seconds is None else TimeLimit(CHECK_SHARE * seconds, context.agreed),
            cache=self.image_cache(data),
            contrast=self._contrast(),
        )
        if seconds is not None and checked.read < checked.total:
            context.warn_of_short_budget(checked.read, checked.total, "image")
            self.config = self.config.filled(max_images=checked.read)
        context.accept(checked.findings)
        context.trained_on = [*history.trained, *checked.descriptors("train")]
        return checked

    def _contrast(self) -> Contrast | Fitting:
        """A run that goes on reads its images as it has so far."""
        if self.context.resuming:
            return self.stored_description().contrast
        return Fitting(self.config.band_options, self.earlier_contrast())

    def history(self) -> History:
        return self.start.history()

    def earlier_contrast(self) -> Contrast | None:
        return self.start.earlier.contrast if self.start.earlier else None

    def stored_description(self) -> Description[Any]:
        folder = RunFolder(Path(self.config.out))
        return self.spec.predictor.load().described(folder.read_description(), folder.description)

    def choose_backbone(self) -> Backbone:
        """Settle `config.model`: it is the user's, or else the earlier run's, or else the default."""
        config = self.start.inherited(self.config)
        default = default_backbone(config, self.context.hardware) if config.pretrained else self.scratch_backbone
        self.config = config.filled(model=default)
        return backbone_named(config.model or default)

    def image_cache(self, data: LabelledSet) -> ImageCache | None:
        """Where the check may leave the images that it decodes."""
        return None

    def facts(self) -> Facts:
        return Facts(len(self.checked.splits["train"]), len(self.checked.splits["val"]))

    @abstractmethod
    def recipe(self) -> Recipe: ...

    def recipe_to_plan(self) -> Recipe:
        return self.recipe()

    @abstractmethod
    def set_up(self) -> None:
        """Make `description`, `scoring` and the training data, from settings of which only `flip` may be open."""

    def may_mirror(self) -> bool:
        return True

    @abstractmethod
    def plan_in_words(self) -> str: ...

    def build_model(self) -> nn.Module:
        classes = [len(self.classes)] if self.spec.has_classes else []
        return self.spec.network.load()(self.description.architecture, *classes, self.weights)

    def class_layers(self, model: Any) -> list[nn.Module]:
        """The layers that have a row for each class, which `--init` matches by name."""
        return []

    def initial_weights(self, model: nn.Module, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.start.by_class_name(stored, model, self.class_layers(model), self.classes)

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        """Training samples are stacked, and those that a predictor scores stay a list."""
        return default_collate(samples) if isinstance(samples[0], tuple) else samples

    def layer_rates(self, model: nn.Module, encoder: Encoder, top: float | None = None) -> dict[nn.Parameter, float]:
        """Multiples of the learning rate: 1 outside the backbone, and for each tuned layer less than for the next.

        `top` is that of the backbone's last layer, if not the usual one.
        """
        config = self.config
        # A new decoder must learn far faster than pretrained layers may. A linear head need not.
        is_below_decoder = isinstance(encoder, TokenEncoder) and config.pretrained
        top = top or (self.backbone.rates.share_of_decoder_lr if is_below_decoder else 1.0)
        decay = config.layer_decay or 1.0
        layers = self.backbone.layers(encoder.backbone)[-config.tune_layers :] if config.tune_layers else []
        in_backbone = set(encoder.backbone.parameters())
        rates = {each: 1.0 for each in model.parameters() if each not in in_backbone}
        return rates | {each: top * decay**depth for depth, layer in enumerate(reversed(layers)) for each in layer}

    def cached_tokens(
        self, encoder: TokenEncoder, views: Dataset[Tensor], calibration: Sequence[Tensor], batch_size: int
    ) -> list[Tensor]:
        """The tokens of as many of the first `views` as the budget allows."""
        cache = FeatureCache(encoder, self.context.hardware, calibration)
        seconds, share = self.context.seconds_left(), _TOKENS_OVERRUN * self.recipe().features_share
        return cache.precompute(self.context, views, batch_size, seconds and share * seconds)

    def subject(self) -> Subject:
        checked = self.checked
        return Subject(
            self.spec.meanings,
            self.sample_noun,
            self._val_total,
            len(checked.splits["train"]),
            checked.images_showing("train"),
            is_all_leaked=all(image.is_leaked for image in checked.splits["val"]),
            is_sampled=checked.read < checked.total,
            is_cut_short=self.context.is_cut_short,
            is_auditable=self.spec.is_auditable,
        )

    def fingerprint(self) -> dict[str, str]:
        return self.checked.fingerprint()


def default_backbone(config: ImageConfig, hardware: Hardware) -> str:
    """The default pretrained backbone. `--weights` without `--model` are the small one's on any machine."""
    return dinov2.BASE if hardware.is_large and not config.weights else dinov2.SMALL


def class_weights(counts: Tensor, scheme: str) -> Tensor:
    """A weight for each class, from its count. They average 1 over the data, so a loss is still a plain mean."""
    # The floor keeps a few stray pixels from outweighing everything else.
    floored = counts.double().clamp_min(counts.max().item() / 1000)
    weights = floored ** {"none": 0.0, "sqrt": -0.5, "balanced": -1.0}[scheme]
    return (weights * counts.sum() / (weights * counts).sum()).float()
