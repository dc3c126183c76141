"""Learning from objects as they come. `foveal adapt` and the annotator both run this."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from foveal.base.errors import RunFailed, UsageError
from foveal.engine.config import TrainConfig
from foveal.engine.hardware import Hardware
from foveal.engine.loading import Part
from foveal.engine.seeds import Stream, derive, seed_all
from foveal.engine.step import Outcome, Stepper
from foveal.engine.task import Objective, Stage
from foveal.engine.world import World, even_parts
from foveal.nn.augment import recoloured
from foveal.predict.crops import Example
from foveal.predict.options import MENDED_IOU
from foveal.recipe.features import FeatureCache
from foveal.tasks.outline import recurrent_loss
from foveal.tasks.outline.config import AdaptConfig, OutlineConfig
from foveal.tasks.outline.data import Augmentation, image_of, training_sample
from foveal.tasks.outline.network import MaskNetwork, Network, mask_loss
from foveal.tasks.outline.outliner import outliner
from foveal.tasks.outline.self_critical import rewarded

_HOLD_OUT_EVERY = 5
_MOST_HELD_OUT = 16
_WARMUP_STEPS = 8
_EMA_DECAY = 0.97
_BACKBONE_RATE = 0.3
"""A backbone that learns does so at this multiple of the head's rate."""
_PRIOR_USES = 8
"""An object is drawn by the inverse square of its uses plus this, which limits how much a new one is favoured."""
_ROLLBACK_IOU = 0.1
"""New weights that are worse by this much IoU are given up, and learning goes on from the old ones."""
_UNEDITED_WEIGHT = 0.08
"""A proposal that was accepted unedited is learned from this often, against a polygon that a person shaped."""
_OLD_CEILING = MENDED_IOU
"""The most that the old weights' mean IoU with the model's own proposals counts for, corrected or not.

They match those almost perfectly. But people accept a polygon at about this IoU, so the truth itself may score no more.
"""
_NEW_CEILING = _OLD_CEILING + 0.02
"""The new weights' ceiling is a little higher, or a single other object among the proposals would decide alone."""
_TOKEN_MB = 1024

Key = tuple[str, int]
"""The name of an example is ("new", its number) or ("replay", its number)."""


@dataclass(frozen=True)
class Review:
    """The IoU of the old and the new weights on the held-out objects."""

    old: float
    new: float

    @property
    def is_taken(self) -> bool:
        return self.new >= self.old


def _keeps_backbone(network: Network) -> bool:
    """A backbone with strong features stays frozen online, so that its tokens can be cached."""
    return isinstance(network, MaskNetwork) and network.spec.has_strong_features


def twin_of(network: Network) -> Network:
    """A copy, which shares what learning never changes."""
    return copy.deepcopy(network, {id(network.backbone): network.backbone} if _keeps_backbone(network) else {})


def learned_weights(network: Network) -> dict[str, Tensor]:
    """A copy of the tensors that learning changes."""
    frozen = ("backbone.",) if _keeps_backbone(network) else ()
    return {name: each.clone() for name, each in network.state_dict().items() if not name.startswith(frozen)}


class Learner:
    """A student learns. `network` takes the student's weights only when they do no worse on held-out objects.

    Those are the newest of every fifth object, and older ones join the rest: on a fixed few, one lucky
    set of weights would keep out every later one.
    """

    def __init__(self, network: Network, replay: list[Example], config: AdaptConfig, hardware: Hardware) -> None:
        self.network = network
        self.config = config
        self.hardware = hardware
        self.examples: dict[int, Example] = {}
        self.steps = 0
        self._replay = replay
        self._uses: dict[int, int] = {}
        self._proposed: set[int] = set()
        self._unedited: set[int] = set()
        self._augmentation = Augmentation(8 if config.turn else 1, OutlineConfig.looseness, config.seed)
        self._caches = _keeps_backbone(network)
        self._student = twin_of(network)
        self._stepper = self._new_stepper()

    def _new_stepper(self) -> Stepper:
        student, config = self._student, self.config
        if isinstance(student, MaskNetwork):
            if config.reward:
                raise UsageError("--reward is for the recurrent model. The default model learns from masks as it is.")
            rates = dict.fromkeys(student.head.parameters(), 1.0)
            rates |= {} if self._caches else dict.fromkeys(student.backbone.parameters(), _BACKBONE_RATE)
            objectives = [Objective(mask_loss, rates, lr=config.lr or 2e-3)]
        elif config.reward:
            rates = dict.fromkeys(student.parameters(), 1.0)
            rates |= dict.fromkeys(student.pyramid.backbone.parameters(), _BACKBONE_RATE)
            objectives = [Objective(rewarded, rates, lr=config.lr or 1e-3, weight_decay=0)]
        else:
            objectives = [Objective(recurrent_loss.supervised, lr=config.lr or 2e-4)]
        self._batch_size = config.batch_size or (16 if isinstance(student, MaskNetwork) else 4)
        settings = TrainConfig(out="unused", weight_decay=0.05, ema=_EMA_DECAY, batch_size=self._batch_size)
        stage = Stage("online", objectives, on_device=recoloured)
        return Stepper(student, stage, lambda _: {}, list(student.parameters()), settings, self.hardware, World())

    def add(self, number: int, example: Example, is_proposed: bool = False, is_edited: bool = False) -> None:
        """Take in an object. Numbers rise, and none is used twice. A proposed one has vertices of the model's own."""
        self.examples[number] = example
        if is_proposed:
            self._proposed.add(number)
        if is_proposed and not is_edited:
            self._unedited.add(number)

    def forget(self, number: int) -> None:
        self.examples.pop(number, None)

    @property
    def _held_out(self) -> list[int]:
        return [number for number in self.examples if number % _HOLD_OUT_EVERY == 2][-_MOST_HELD_OUT:]

    @property
    def can_learn(self) -> bool:
        return len(self.examples) > len(self._held_out)

    def _draw_batch(self, generator: np.random.Generator) -> list[tuple[Key, int]]:
        """Examples and their views: the objects that were used the least, and a share of the run's own crops."""
        replayed = min(self._batch_size - 1, round(self.config.replay_share * self._batch_size)) if self._replay else 0
        held_out = self._held_out
        numbers = [number for number in self.examples if number not in held_out]
        weights = np.array([_UNEDITED_WEIGHT if number in self._unedited else 1.0 for number in numbers])
        uses = np.array([self._uses.get(number, 0) for number in numbers])
        odds = 1 / np.square(_PRIOR_USES + uses / weights) * weights
        chosen = generator.choice(numbers, self._batch_size - replayed, p=odds / odds.sum()).tolist()
        for number in chosen:
            self._uses[number] = self._uses.get(number, 0) + 1
        new = [(("new", number), int(generator.integers(self.config.views))) for number in chosen]
        old = [(("replay", at), 0) for at in generator.integers(max(1, len(self._replay)), size=replayed).tolist()]
        return [*new, *old]

    def step(self) -> Outcome:
        """Update the student once."""
        seed = derive(self.config.seed, Stream.MODEL, self.steps)
        seed_all(seed)
        wanted = self._draw_batch(np.random.default_rng(seed))
        samples = [training_sample(self._view(*each), self.network.architecture) for each in wanted]
        if self._caches:
            samples = [each._replace(tokens=own) for each, own in zip(samples, self._tokens_of(wanted), strict=True)]

        def in_parts(count: int) -> list[Part]:
            if len(parts := even_parts(len(samples), count, smallest=2)) < count:
                raise RunFailed(f"{self.hardware.device} ran out of memory. Pass --device cpu.")
            return [Part(default_collate(samples[part]), len(samples[part])) for part in parts]

        self.steps += 1
        self._stepper.train_mode()
        rate = min(1.0, self.steps / _WARMUP_STEPS)
        pending = self._stepper.step(in_parts(1), len(samples), rate, seed, lambda parts: in_parts(parts + 1))
        self._stepper.average.update(self.steps)
        return pending.result()

    def review(self) -> Review | None:
        """Give `network` the student's weights if they pass. There is no review while no object is held out."""
        if not (held_out := self._held_out):
            return None
        examples = [self.examples[number] for number in held_out]
        tokens = self.tokens(held_out)
        proposed = np.array([number in self._proposed for number in held_out])

        def iou(network: Network, ceiling: float) -> float:
            rings = outliner(network.eval(), tokens).rings(examples)
            ious = np.array([example.iou(ring.points) for example, ring in zip(examples, rings, strict=True)])
            excess = max(0, np.sum(ious[proposed] - ceiling))
            return float((ious.sum() - excess) / len(ious))

        with self._stepper.average.applied():
            review = Review(iou(self.network, _OLD_CEILING), iou(self._student, _NEW_CEILING))
            if review.is_taken:
                self.network.load_state_dict(learned_weights(self._student), strict=False)
        if review.new < review.old - _ROLLBACK_IOU:
            self.restart_from(learned_weights(self.network))
        return review

    def restart_from(self, weights: dict[str, Tensor]) -> None:
        for network in (self.network, self._student):
            network.load_state_dict(weights, strict=False)
        self._stepper = self._new_stepper()

    def tokens(self, numbers: list[int]) -> Tensor | None:
        """The frozen backbone's tokens of objects as they are, or None if the backbone learns too."""
        return torch.stack(self._tokens_of([(("new", number), 0) for number in numbers])) if self._caches else None

    def _view(self, key: Key, view: int) -> Example:
        return self._augmentation.view((self._replay if key[0] == "replay" else self.examples)[key[1]], key[1], view)

    @functools.cached_property
    def _features(self) -> FeatureCache:
        assert isinstance(self.network, MaskNetwork)
        first = [*self._replay[:12], *list(self.examples.values())[:4]]
        return FeatureCache(self.network, self.hardware, [image_of(each.plain()) for each in first], _TOKEN_MB)

    def _tokens_of(self, wanted: list[tuple[Key, int]]) -> list[Tensor]:
        return self._features.look_up(wanted, lambda each: image_of(self._view(*each)))

    def state_dict(self) -> dict[str, Any]:
        """The state is all but the examples, which their owner adds again."""
        weights = {"network": learned_weights(self.network), "student": learned_weights(self._student)}
        return {**weights, "stepper": self._stepper.state_dict(), "steps": self.steps, "uses": self._uses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"], strict=False)
        self._student.load_state_dict(state["student"], strict=False)
        self._stepper.load_state_dict(state["stepper"])
        self.steps = state["steps"]
        self._uses = state["uses"]
