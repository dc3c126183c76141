"""What the engine sees of `outline`: one stage for the default model, and three for the recurrent one."""

import dataclasses
import functools

from torch import Tensor

from foveal.base.errors import UsageError, counted
from foveal.engine.task import Objective, Stage
from foveal.nn.augment import recoloured
from foveal.nn.backbones import Backbone, backbone_named
from foveal.recipe.features import megabytes_for_images
from foveal.recipe.plan import Facts, Recipe
from foveal.recipe.task import ImageTask
from foveal.tasks.outline import recurrent_loss, replay
from foveal.tasks.outline.config import SMALLEST_AREA, STAGES, TEMPERATURE, OutlineConfig
from foveal.tasks.outline.data import Augmentation, Cases, Samples, Views
from foveal.tasks.outline.network import Batch, MaskNetwork, Network, mask_loss
from foveal.tasks.outline.outliner import describe
from foveal.tasks.outline.recipe import architecture_of, recipe
from foveal.tasks.outline.recurrent import RecurrentNetwork
from foveal.tasks.outline.scoring import OutlineScoring
from foveal.tasks.outline.self_critical import rewarded

_CROPS_IN_A_PASS = 16
"""The frozen backbone takes this many crops at a time, and is calibrated on as many."""


class OutlineTask(ImageTask[OutlineConfig]):
    sample_noun = "object"

    def choose_backbone(self) -> Backbone:
        earlier = self.start.earlier.architecture if self.start.earlier else None
        self.architecture = architecture_of(self.config, earlier, self.context.hardware)
        if STAGES[0] not in self.config.stages and not self.config.init:
            raise UsageError(f"--stages without {STAGES[0]} needs a trained encoder. Pass --init RUN.")
        self.config = self.config.filled(blocks=self.architecture.blocks)
        return backbone_named(self.architecture.backbone)

    def facts(self) -> Facts:
        """The samples are objects. `set_up` then keeps as many of them as the plan says."""
        self.train = Cases.of(self.checked, self.checked.splits["train"], self.architecture.size)
        self.train = self.train.first(self.config.max_objects, cache_mb=0)
        self.val = Cases.of(self.checked, self.checked.splits["val"], self.architecture.size)
        if not len(self.train):
            raise UsageError(
                f"{self.data} has no object of {SMALLEST_AREA} pixels or more to train on. Label larger ones."
            )
        return Facts(len(self.train), len(self.val))

    def recipe(self) -> Recipe:
        return recipe(self.config, self.architecture, self.context.hardware)

    def set_up(self) -> None:
        config = self.config
        token_bytes = (config.views or 0) * len(self.train) * self.recipe().view_bytes(self.architecture.size)
        self.train = self.train.first(None, megabytes_for_images(config.cache_mb, token_bytes))
        self.val = self.val.first(config.val_samples, config.cache_mb // 8)
        if self.context.hardware.workers:
            self.train.cache.fill(self.train.__getitem__, len(self.train))
        self.augmentation = Augmentation((8 if config.turn else 2) if config.flip else 1, config.looseness, config.seed)
        self.description = describe(self.architecture).model_copy(update={"labels": config.label_options})
        self.scoring = OutlineScoring(self.val)

    def plan_in_words(self) -> str:
        used = f"{counted(len(self.train), 'object')} of {SMALLEST_AREA} px or more"
        kind = f"the {self.architecture.preset} recurrent model" if self.architecture.preset else "a mask head"
        how = f", frozen, with {counted(self.config.views, 'view')} of each" if self.config.views else ""
        return f"{used}; {kind} on {self.backbone.name}{how}; crops of {self.architecture.size} px"

    def train_data(self) -> Samples:
        return Samples(self.train, self.architecture, self.augmentation)

    def val_data(self) -> Cases:
        for at in range(len(self.val)):  # cut them now, or the engine would expect every validation to take as long
            self.val[at]
        return self.val

    def loss(self, model: Network, batch: Batch) -> dict[str, Tensor]:
        if isinstance(model, MaskNetwork):
            return mask_loss(model, batch)
        return recurrent_loss.teacher_forcing(model, batch)

    def stages(self, model: Network) -> list[Stage]:
        if kept := range(min(self.config.replay, len(self.train))):
            self.context.keep(replay.FILE, lambda: replay.packed(self.train[at].example for at in kept))
        if isinstance(model, MaskNetwork):
            data = functools.partial(self._data_with_tokens, model) if self.config.views else None
            objectives = [Objective(self.loss, self.layer_rates(model, model))]
            compilable = [*model.compilable(), model.head]
            return [Stage("train", objectives, data=data, on_device=recoloured, compilable=compilable)]
        wanted = [stage for stage in self._recurrent_stages(model) if stage.name in self.config.stages]
        return [dataclasses.replace(stage, on_device=recoloured) for stage in wanted]

    def _recurrent_stages(self, model: RecurrentNetwork) -> list[Stage]:
        config = self.config
        offsets = set(model.offsets.parameters())
        rates = {each: rate for each, rate in self.layer_rates(model, model.pyramid).items() if each not in offsets}
        decoders = dict.fromkeys(model.decoder.parameters(), 0.2) | dict.fromkeys(model.offsets.parameters(), 2.0)
        temperatures = config.vertex_temperature or TEMPERATURE, config.offset_temperature or TEMPERATURE
        reward = functools.partial(rewarded, temperatures=temperatures, with_maps=True)
        gentle = {each: 0.2 * rate for each, rate in rates.items()} | dict.fromkeys(model.offsets.parameters(), 0.5)
        return [
            Stage(STAGES[0], [Objective(self.loss, rates)], share=0.6),
            Stage(STAGES[1], [Objective(recurrent_loss.joint, decoders)], share=0.15),
            Stage(STAGES[2], [Objective(reward, gentle, weight_decay=0)], share=0.25),
        ]

    def _data_with_tokens(self, model: MaskNetwork) -> tuple[Samples, Cases]:
        views = Views(self.train, self.augmentation, self.config.views or 1)
        calibration = [views[at % len(views)] for at in range(_CROPS_IN_A_PASS)]
        tokens = self.cached_tokens(model, views, calibration, _CROPS_IN_A_PASS)
        self.context.warn_of_short_budget(len(tokens), len(self.train), "object")
        return dataclasses.replace(self.train_data(), tokens=tokens), self.val_data()
