"""One optimiser step: accumulate, add up over processes, guard, clip, update."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from foveal.engine.average import Average, copy_into
from foveal.engine.config import TrainConfig
from foveal.engine.gradients import Gradients, LossScale
from foveal.engine.hardware import Hardware
from foveal.engine.loading import Part
from foveal.engine.optimisers import build_optimiser
from foveal.engine.seeds import derive, seed_all
from foveal.engine.task import Objective, Stage, named, total_of
from foveal.engine.world import World
from foveal.errors import UsageError

BatchNorm = nn.modules.batchnorm._BatchNorm
_MOST_GRADIENTLESS_PARTS = 50


@dataclass
class Outcome:
    """What a step did, over all processes."""

    loss: float = 0.0
    terms: dict[str, float] = dataclasses.field(default_factory=dict)
    grad_norm: float = 0.0
    lr: float = 0.0
    faulty: bool = False
    """A loss or a gradient was not finite, and its update was skipped."""

    def as_record(self) -> dict[str, Any]:
        terms = {"terms": self.terms} if len(self.terms) > 1 else {}
        return {"loss": self.loss, **terms, "lr": self.lr, "grad_norm": self.grad_norm}


@dataclass
class _Update:
    """An objective with the state that it trains by."""

    objective: Objective
    parameters: list[nn.Parameter]
    gradients: Gradients
    optimiser: torch.optim.Optimizer
    scale: LossScale


class Stepper:
    """Takes the steps of one stage. Making it freezes whatever the stage does not train."""

    def __init__(
        self,
        model: nn.Module,
        stage: Stage,
        task_units: Callable[[Any], Mapping[str, float]],
        trainable: list[nn.Parameter],
        config: TrainConfig,
        hardware: Hardware,
        world: World,
    ) -> None:
        self.model, self.config, self.hardware, self.world = model, config, hardware, world
        objectives = [dataclasses.replace(each, units=each.units or task_units) for each in stage.objectives]
        self.updates = [self._set_up(objective, trainable) for objective in objectives]
        self._gradientless_parts = 0
        groups = [group for update in self.updates for group in update.optimiser.param_groups]
        self._peak_lr = max((group["peak_lr"] for group in groups), default=0.0)
        trained = {id(parameter) for update in self.updates for parameter in update.parameters}
        for parameter in model.parameters():
            parameter.requires_grad_(id(parameter) in trained)
        self.train_mode()
        self.has_batch_norm = any(isinstance(each, BatchNorm) and each.training for each in model.modules())
        stored = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        buffers = ((each, *named) for each in model.modules() for named in each.named_buffers(recurse=False))
        self._slots = [(module, name) for module, name, buffer in buffers if id(buffer) in stored]
        self._statistics_before = [buffer.clone() for buffer in self._statistics]
        moving: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.average = Average(moving + self._statistics, config.ema if self.updates else 0)

    @property
    def _statistics(self) -> list[Tensor]:
        """The stored buffers, looked up each time, since a module may replace one where batch norm updates it."""
        return [getattr(module, name).detach() for module, name in self._slots]

    def _set_up(self, objective: Objective, trainable: list[nn.Parameter]) -> _Update:
        config = self.config
        chosen = trainable if objective.parameters is None else objective.parameters
        multiples = chosen if isinstance(chosen, Mapping) else dict.fromkeys(chosen, 1.0)
        if multiples.keys() - set(self.model.parameters()):
            raise UsageError(
                "An objective trains a parameter outside the model, which no checkpoint would hold. Add it."
            )
        unfrozen = set(trainable)
        if not (multiples := {parameter: each for parameter, each in multiples.items() if parameter in unfrozen}):
            raise UsageError("An objective has no parameters to train. A generator of them can be used only once.")
        lr = objective.lr or config.lr or 0.0
        decay = config.weight_decay if objective.weight_decay is None else objective.weight_decay
        rates = {parameter: lr * multiple for parameter, multiple in multiples.items()}
        name = objective.optimizer or config.optimizer
        optimiser = build_optimiser(self.model, rates, name, config.momentum, decay or 0.0)
        scale = LossScale(2.0**14 if self.hardware.precision == "fp16" else 1.0)
        return _Update(objective, list(rates), Gradients(rates), optimiser, scale)

    def train_mode(self) -> None:
        """Frozen modules stay in eval mode, as does batch norm when a batch is a single sample."""
        self.model.train()
        for module in self.model.modules():
            needs = [parameter.requires_grad for parameter in module.parameters()]
            if (needs and not any(needs)) or (self.config.batch_size == 1 and isinstance(module, BatchNorm)):
                module.eval()

    def step(
        self, parts: list[Part], samples: int, rate: float, seed: int, smaller: Callable[[int], list[Part]]
    ) -> Outcome:
        """Update once for each objective. `parts` are this process's share of a batch of `samples`.

        When memory runs out, `smaller(len(parts))` gives the same share in more parts.
        """
        outcome = Outcome(lr=rate * self._peak_lr)
        for number, update in enumerate(self.updates):
            units = self._units(update.objective, parts)
            copy_into(self._statistics_before, self._statistics)
            while (terms := self._backward(update, parts, samples, units, derive(seed, number))) is None:
                copy_into(self._statistics, self._statistics_before)
                parts = smaller(len(parts))
            terms = _add_up(self.world.gather(terms))
            update.gradients.add_up(self.world)
            # Every process now holds the same loss and gradients, so all decide alike.
            loss, norm = total_of(terms), update.gradients.norm() / update.scale.value
            if math.isfinite(loss) and math.isfinite(norm):
                self._share_statistics(sum(part.samples for part in parts) / samples)
                self._apply(update, norm, rate)
            else:
                copy_into(self._statistics, self._statistics_before)
                if math.isfinite(loss) and update.scale.value > 1:
                    update.scale.overflowed()
                else:
                    outcome.faulty = True
            prefix = f"{update.objective.name or number}/" if len(self.updates) > 1 else ""
            outcome.terms.update({prefix + name.lstrip("_"): value for name, value in terms.items()})
            outcome.loss += loss
            outcome.grad_norm = math.hypot(outcome.grad_norm, norm)
        return outcome

    def _units(self, objective: Objective, parts: list[Part]) -> dict[str, float]:
        """How many pixels or objects the global batch holds, for the terms that average over them."""
        own = _add_up(objective.units(part.batch) for part in parts) if objective.units else {}
        return _add_up(self.world.gather(own))

    def _backward(
        self, update: _Update, parts: list[Part], samples: int, units: dict[str, float], seed: int
    ) -> dict[str, float] | None:
        """Accumulate gradients, and return this process's share of each term. None: memory ran out."""
        seed_all(seed, self.hardware.device)
        update.gradients.reset()
        try:
            return _add_up([self._backward_part(update, part, samples, units) for part in parts])
        except torch.OutOfMemoryError:
            return None  # leaving the handler frees the failed pass's activations

    def _backward_part(self, update: _Update, part: Part, samples: int, units: dict[str, float]) -> dict[str, float]:
        objective = update.objective
        with self.hardware.autocast():
            means = named(objective.loss(self.model, self.hardware.place(part.batch)))
        own_units = objective.units(part.batch) if objective.units else {}
        terms = {}
        for name, mean in means.items():
            weight = float(own_units[name]) / (units[name] or 1) if name in units else part.samples / samples
            terms[name] = mean if weight == 1 else mean * weight
        total = torch.as_tensor(total_of(terms))
        if total.requires_grad:
            scaled = total if update.scale.value == 1 else total * update.scale.value
            scaled.backward(inputs=update.parameters if len(self.updates) > 1 else None)
        # One batch may have nothing to learn from, but not every batch.
        self._gradientless_parts = 0 if total.requires_grad else self._gradientless_parts + 1
        if self._gradientless_parts == _MOST_GRADIENTLESS_PARTS:
            raise UsageError("The loss does not depend on any parameter that the stage trains.")
        return {name: term.item() for name, term in terms.items()}

    def _share_statistics(self, weight: float) -> None:
        """Average what the batch did to the buffers, so that all processes hold, save and validate one model."""
        pairs = zip(self._statistics, self._statistics_before, strict=True)
        floats = [(now, before) for now, before in pairs if now.is_floating_point()] if self.world.size > 1 else []
        if floats:
            # A constant mask may hold infinities, whose change is NaN.
            changes = torch.cat([(now - before).flatten() for now, before in floats]).nan_to_num_() * weight
            self.world.add_up(changes)
            for (now, before), change in zip(floats, changes.split([now.numel() for now, _ in floats]), strict=True):
                now.copy_(before + change.view_as(before))

    def _apply(self, update: _Update, norm: float, rate: float) -> None:
        clip = self.config.clip
        update.gradients.scale((clip / norm if 0 < clip < norm else 1.0) / update.scale.value)
        for group in update.optimiser.param_groups:
            group["lr"] = group["peak_lr"] * rate
        update.optimiser.step()
        if self.hardware.precision == "fp16":
            update.scale.stepped()

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimisers": [update.optimiser.state_dict() for update in self.updates],
            "scales": [dataclasses.asdict(update.scale) for update in self.updates],
            "precision": self.hardware.precision,
            "average": self.average.tensors,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for update, optimiser, scale in zip(self.updates, state["optimisers"], state["scales"], strict=True):
            update.optimiser.load_state_dict(optimiser)
            if self.hardware.precision == "fp16" == state["precision"]:
                update.scale = LossScale(**scale)
        copy_into(self.average.tensors, [tensor.to(self.hardware.device) for tensor in state["average"]])


def _add_up(tallies: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for tally in tallies:
        for name, value in tally.items():
            total[name] = total.get(name, 0.0) + float(value)
    return total
