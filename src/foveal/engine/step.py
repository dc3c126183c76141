"""One optimiser step: accumulate, add up over processes, guard, clip, update."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from foveal.base.errors import UsageError
from foveal.engine.config import TrainConfig
from foveal.engine.hardware import Hardware, is_out_of_memory
from foveal.engine.loading import Part
from foveal.engine.optimisers import Buffers, Gradients, LossScale, MovingAverage, build_optimiser, copy_into, step_if
from foveal.engine.profile import section
from foveal.engine.seeds import derive, seed_all
from foveal.engine.task import Objective, Stage, named, total_of
from foveal.engine.world import World

BatchNorm = nn.modules.batchnorm._BatchNorm
Units = Callable[[Any], Mapping[str, float]]
_MOST_GRADIENTLESS_PARTS = 50
"""One batch may have nothing to learn from, but so many in a row show a mistake in the loss."""


@dataclass
class Outcome:
    """What a step did, over all processes."""

    lr: float
    loss: float = 0.0
    terms: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0
    faulty: bool = False
    """Whether a loss or a gradient was not finite, so that its update was skipped."""

    def as_record(self) -> dict[str, Any]:
        terms = {"terms": self.terms} if len(self.terms) > 1 else {}
        return {"loss": self.loss, **terms, "lr": self.lr, "grad_norm": self.grad_norm}


class Pending:
    """An outcome on its way from the device, to be read while a GPU works on the next step."""

    def __init__(self, lr: float) -> None:
        self._lr = lr
        self._objectives: list[tuple[str, list[str], Tensor]] = []
        self._arrived: torch.Event | None = None

    def add(self, prefix: str, terms: dict[str, Tensor], grad_norm: Tensor, faulty: Tensor) -> None:
        """Start to copy the results of one objective to the host."""
        numbers = torch.stack([*terms.values(), grad_norm, faulty.float()])
        self._objectives.append((prefix, list(terms), numbers.to("cpu", non_blocking=numbers.is_cuda)))
        if numbers.is_cuda:
            self._arrived = torch.cuda.current_stream().record_event()

    def result(self) -> Outcome:
        """Wait for this step, and not for any that was queued after it."""
        if self._arrived:
            self._arrived.synchronize()
        outcome = Outcome(lr=self._lr)
        for prefix, names, numbers in self._objectives:
            *values, grad_norm, faulty = numbers.tolist()
            terms = dict(zip(names, values, strict=True))
            outcome.terms |= {prefix + name.lstrip("_"): value for name, value in terms.items()}
            outcome.loss += total_of(terms)
            outcome.grad_norm = math.hypot(outcome.grad_norm, grad_norm)
            outcome.faulty |= bool(faulty)
        return outcome


@dataclass
class _Update:
    """An objective with the state that it trains by."""

    objective: Objective
    units: Units
    parameters: list[nn.Parameter]
    gradients: Gradients
    optimiser: torch.optim.Optimizer
    scale: LossScale | None


class Stepper:
    """Takes the steps of one stage. Making it freezes whatever the stage does not train.

    A step reads nothing back from the device: even whether to skip it is decided there.
    """

    def __init__(
        self,
        model: nn.Module,
        stage: Stage,
        task_units: Units,
        trainable: list[nn.Parameter],
        config: TrainConfig,
        hardware: Hardware,
        world: World,
    ) -> None:
        self.model = model
        self.config = config
        self.hardware = hardware
        self.world = world
        self.updates = [self._set_up(objective, task_units, trainable) for objective in stage.objectives]
        self._on_device = stage.on_device
        self._gradientless_parts = 0
        groups = [group for update in self.updates for group in update.optimiser.param_groups]
        self._peak_lr = max((group["peak_lr"] for group in groups), default=0.0)

        trained = {parameter for update in self.updates for parameter in update.parameters}
        for parameter in model.parameters():
            parameter.requires_grad_(parameter in trained)
        self.train_mode()
        self.has_batch_norm = any(isinstance(each, BatchNorm) and each.training for each in model.modules())
        self._buffers = Buffers(model)
        moving: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.average = MovingAverage(moving + self._buffers.tensors, config.ema if self.updates else 0)

    def _set_up(self, objective: Objective, task_units: Units, trainable: list[nn.Parameter]) -> _Update:
        config = self.config
        chosen = trainable if objective.parameters is None else objective.parameters
        multiples = chosen if isinstance(chosen, Mapping) else dict.fromkeys(chosen, 1.0)
        if multiples.keys() - set(self.model.parameters()):
            raise UsageError(
                "An objective trains a parameter outside the model, which no checkpoint would hold. Add it."
            )
        unfrozen = set(trainable)
        lr = objective.lr or config.lr or 0.0
        rates = {parameter: lr * multiple for parameter, multiple in multiples.items() if parameter in unfrozen}
        if not rates:
            raise UsageError("An objective has no parameters to train. A generator of them can be used only once.")
        decay = config.weight_decay if objective.weight_decay is None else objective.weight_decay
        name = objective.optimizer or config.optimizer or "adamw"
        optimiser = build_optimiser(self.model, rates, name, config.momentum, decay or 0.0)
        scale = LossScale(self.hardware.device) if self.hardware.precision == "fp16" else None
        return _Update(objective, objective.units or task_units, list(rates), Gradients(rates), optimiser, scale)

    def train_mode(self) -> None:
        """Frozen modules stay in eval mode, as does batch norm when a batch is a single sample."""
        self.model.train()
        for module in self.model.modules():
            is_frozen = {parameter.requires_grad for parameter in module.parameters()} == {False}
            if is_frozen or (self.config.batch_size == 1 and isinstance(module, BatchNorm)):
                module.eval()

    def step(
        self, parts: list[Part], samples: int, rate: float, seed: int, smaller: Callable[[int], list[Part]]
    ) -> Pending:
        """Update once for each objective. `parts` are this process's share of a batch of `samples`.

        When memory runs out, `smaller(len(parts))` gives the same share in more parts.
        """
        pending = Pending(lr=rate * self._peak_lr)
        for number, update in enumerate(self.updates):
            units = self._global_units(update, parts)
            self._buffers.remember()
            while (terms := self._backward(update, parts, samples, units, derive(seed, number))) is None:
                self._buffers.restore()
                parts = smaller(len(parts))
            terms = self._over_all_processes(update, terms)
            # Every process now holds the same loss and gradients, so all decide alike.
            loss = torch.as_tensor(total_of(terms))
            norm = update.gradients.norm() / update.scale.value if update.scale else update.gradients.norm()
            is_finite = (loss + norm).isfinite()
            self._buffers.commit(is_finite, sum(part.samples for part in parts) / samples, self.world)
            self._apply(update, norm, rate, is_finite)
            is_excused = is_finite | update.scale.update(loss, is_finite) if update.scale else is_finite
            prefix = f"{update.objective.name or number}/" if len(self.updates) > 1 else ""
            pending.add(prefix, terms, norm, faulty=~is_excused)
        return pending

    def _global_units(self, update: _Update, parts: list[Part]) -> dict[str, float]:
        """How many pixels or objects the global batch holds, for the terms that average over them."""
        own = _add_up(update.units(part.batch) for part in parts)
        return _add_up(self.world.gather({name: float(count) for name, count in own.items()}))

    def _backward(
        self, update: _Update, parts: list[Part], samples: int, units: dict[str, float], seed: int
    ) -> dict[str, Tensor] | None:
        """Accumulate gradients, and return this process's share of each term, or None if memory ran out."""
        seed_all(seed, self.hardware.device)
        update.gradients.reset()
        try:
            return _add_up([self._backward_part(update, part, samples, units) for part in parts])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None  # leaving the handler frees the failed pass's activations

    def _backward_part(self, update: _Update, part: Part, samples: int, units: dict[str, float]) -> dict[str, Tensor]:
        with section("augmenting on the device"):
            batch = self._on_device(self.hardware.place(part.batch))
        with section("forward passes"), self.hardware.autocast():
            means = named(update.objective.loss(self.model, batch))
        own_units = update.units(part.batch)
        terms = {}
        for name, mean in means.items():
            weight = float(own_units[name]) / (units[name] or 1) if name in units else part.samples / samples
            terms[name] = mean if weight == 1 else mean * weight
        total = torch.as_tensor(total_of(terms))
        if total.requires_grad:
            scaled = total * update.scale.value if update.scale else total
            with section("backward passes"):
                scaled.backward(inputs=update.parameters if len(self.updates) > 1 else None)
        self._gradientless_parts = 0 if total.requires_grad else self._gradientless_parts + 1
        if self._gradientless_parts == _MOST_GRADIENTLESS_PARTS:
            raise UsageError("The loss does not depend on any parameter that the stage trains.")
        return self.hardware.place({name: term.detach().float().view(()) for name, term in terms.items()})

    def _over_all_processes(self, update: _Update, terms: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add up the gradients and the terms. A process with no samples in this step has no terms."""
        if self.world.size == 1:
            return terms
        with section("talking to other processes"):
            names = list(dict.fromkeys(name for own in self.world.gather(list(terms)) for name in own))
            zero = torch.zeros((), device=self.hardware.device)
            totals = torch.stack([terms.get(name, zero) for name in names])
            self.world.add_up(totals)
            update.gradients.add_up(self.world)
        return dict(zip(names, totals.unbind(), strict=True))

    @section("the optimiser")
    def _apply(self, update: _Update, norm: Tensor, rate: float, is_finite: Tensor) -> None:
        if self.config.clip or update.scale:
            clipping = ((self.config.clip or math.inf) / norm).clamp(max=1)
            update.gradients.scale(clipping / update.scale.value if update.scale else clipping)
        for group in update.optimiser.param_groups:
            group["lr"] = group["peak_lr"] * rate
        step_if(is_finite, update.optimiser)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimisers": [update.optimiser.state_dict() for update in self.updates],
            "scales": [update.scale and update.scale.state_dict() for update in self.updates],
            "precision": self.hardware.precision,
            "average": self.average.tensors,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A stage that had another number of objectives when it was stored goes on with new optimisers."""
        if len(state["optimisers"]) != len(self.updates):
            return
        for update, optimiser, scale in zip(self.updates, state["optimisers"], state["scales"], strict=True):
            update.optimiser.load_state_dict(optimiser)
            if self.hardware.precision == "fp16" == state["precision"]:
                update.scale = LossScale(self.hardware.device, **scale)
        copy_into(self.average.tensors, [tensor.to(self.hardware.device) for tensor in state["average"]])


def _add_up(tallies: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total: dict[str, Any] = {}
    for tally in tallies:
        for name, value in tally.items():
            total[name] = total[name] + value if name in total else value
    return total
