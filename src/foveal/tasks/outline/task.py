"""What the engine sees of `outline`: one stage for the default model, and three for the recurrent one."""

import dataclasses
import functools
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from foveal.base.errors import UsageError, counted
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled
from foveal.engine.context import Context
from foveal.engine.task import Objective, Stage
from foveal.nn.augment import recoloured
from foveal.predict.architectures import OutlineArchitecture
from foveal.recipe.checking import check_for_training, label_options
from foveal.recipe.origin import Origin
from foveal.recipe.scoring import ScoredTask
from foveal.recipe.tokens import cached_tokens, megabytes_for_images, token_bytes
from foveal.recipe.tuning import compilable_parts, layer_rates, rate_below_a_decoder
from foveal.tasks.outline import recurrent_loss, replay
from foveal.tasks.outline.config import SMALLEST_AREA, STAGES, OutlineConfig
from foveal.tasks.outline.data import Augmentation, Case, Cases, Samples, Views
from foveal.tasks.outline.network import TAPS, MaskNetwork, Network, build_network, mask_loss
from foveal.tasks.outline.outliner import describe
from foveal.tasks.outline.plan import architecture_of, plan
from foveal.tasks.outline.recurrent import RecurrentNetwork
from foveal.tasks.outline.scoring import OutlineScoring


class OutlineTask(ScoredTask):
    def prepare(self, context: Context) -> OutlineConfig:
        self.context, config, origin = context, cast(OutlineConfig, context.config), Origin.of(context, self.name)
        earlier = OutlineArchitecture(**origin.earlier["architecture"]) if origin.earlier else None
        self.architecture = architecture = architecture_of(config, earlier, context.hardware)
        if STAGES[0] not in config.stages and not config.init:
            raise UsageError(f"--stages without {STAGES[0]} needs a trained encoder. Pass --init RUN.")
        data = read_labelled(self.data, label_options(config), need=Need.MASKS)
        config, self.checked = check_for_training(data, Need.MASKS, config, context, origin.history(), by_class=False)
        self.weights = origin.weights(
            dataclasses.replace(config, model=architecture.backbone, blocks=architecture.blocks)
        )

        train, val = (Cases.of(self.checked, self.checked.splits[each], architecture.size) for each in ("train", "val"))
        if not (objects := min(len(train), config.max_objects or len(train))):
            raise UsageError(
                f"{self.data} has no object of {SMALLEST_AREA} pixels or more to train on. Label larger ones."
            )
        self.config = config = config if context.settled else plan(config, architecture, objects, context)
        megabytes = megabytes_for_images(config, objects * token_bytes(architecture.backbone, architecture.size, TAPS))
        self.train, self.val = train.first(objects, megabytes), val.first(config.val_samples, config.cache_mb // 8)
        self.description = describe(architecture).model_copy(update={"labels": label_options(config)})
        self.scoring = OutlineScoring(self.val)
        if context.hardware.workers:
            self.train.cache.fill(self.train.__getitem__, objects)
        self.augmentation = Augmentation((8 if config.turn else 2) if config.flip else 1, config.looseness, config.seed)

        kind = f"the {architecture.preset} recurrent model" if architecture.preset else "a mask head"
        how = f", frozen, with {counted(config.views, 'view')} of each" if config.views else ""
        used = f"{counted(objects, 'object')} of {SMALLEST_AREA} px or more"
        context.note(f"Plan: {used}; {kind} on {architecture.backbone}{how}; crops of {architecture.size} px.")
        context.note_validation(len(self.val), len(val), "object")
        return config

    def build_model(self) -> Network:
        return build_network(self.architecture, self.weights)

    def train_data(self) -> Samples:
        return Samples(self.train, self.architecture, self.augmentation)

    def val_data(self) -> Cases:
        for at in range(len(self.val)):  # cut them now, or the engine would expect every validation to take as long
            self.val[at]
        return self.val

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return samples if isinstance(samples[0], Case) else default_collate(samples)

    def loss(self, model: Network, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return (
            mask_loss(model, batch) if isinstance(model, MaskNetwork) else recurrent_loss.teacher_forcing(model, batch)
        )

    def stages(self, model: Network) -> list[Stage]:
        if kept := range(min(self.config.replay, len(self.train))):
            self.context.keep(replay.FILE, lambda: replay.packed(self.train[at].example for at in kept))
        if isinstance(model, MaskNetwork):
            data = functools.partial(self._cached_data, model) if self.config.views else None
            objectives = [Objective(self.loss, self._rates(model, model.backbone))]
            compilable = [*compilable_parts(model.backbone), model.head]
            return [Stage("train", objectives, data=data, on_device=recoloured, compilable=compilable)]
        wanted = [stage for stage in self._recurrent_stages(model) if stage.name in self.config.stages]
        return [dataclasses.replace(stage, on_device=recoloured) for stage in wanted]

    def _recurrent_stages(self, model: RecurrentNetwork) -> list[Stage]:
        config, offsets = self.config, set(model.offsets.parameters())
        rates = {each: rate for each, rate in self._rates(model, model.pyramid.backbone).items() if each not in offsets}
        decoders = dict.fromkeys(model.decoder.parameters(), 0.2) | dict.fromkeys(model.offsets.parameters(), 2.0)
        temperatures = config.vertex_temperature, config.offset_temperature
        return [
            Stage(STAGES[0], [Objective(self.loss, rates)], share=0.65),
            Stage(STAGES[1], [Objective(recurrent_loss.joint, decoders)], share=0.17),
            Stage(STAGES[2], recurrent_loss.rewards(model, temperatures, 0.03 * (config.lr or 0)), share=0.18),
        ]

    def _rates(self, model: nn.Module, backbone: nn.Module) -> dict[nn.Parameter, float]:
        return layer_rates(model, backbone, self.config, rate_below_a_decoder(self.config, self.architecture.backbone))

    def _cached_data(self, model: MaskNetwork) -> tuple[Samples, Cases]:
        context, views = self.context, Views(self.train, self.augmentation, self.config.views or 1)
        calibration = torch.stack([views[at % len(views)] for at in range(16)]).to(context.hardware.device)
        tokens = cached_tokens(context, views, model.token_bytes(context.hardware.precision, calibration), 16)
        context.warn_of_short_budget(len(tokens), len(self.train), "object")
        return dataclasses.replace(self.train_data(), tokens=tokens), self.val_data()

    def fingerprint(self) -> dict[str, str]:
        return self.checked.fingerprint()
