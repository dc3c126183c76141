"""What a step did. A GPU is not waited for: its numbers are read while it works on the next step."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from foveal.engine.task import total_of


@dataclass
class Outcome:
    """Over all processes."""

    loss: float = 0.0
    terms: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0
    lr: float = 0.0
    faulty: bool = False
    """A loss or a gradient was not finite, and its update was skipped."""

    def as_record(self) -> dict[str, Any]:
        terms = {"terms": self.terms} if len(self.terms) > 1 else {}
        return {"loss": self.loss, **terms, "lr": self.lr, "grad_norm": self.grad_norm}


class Pending:
    """An outcome on its way from the device."""

    def __init__(self, lr: float) -> None:
        self._lr = lr
        self._objectives: list[tuple[str, list[str], Tensor]] = []
        self._arrived: Any = None

    def add(self, prefix: str, terms: dict[str, Tensor], grad_norm: Tensor, faulty: Tensor) -> None:
        """The results of one objective."""
        numbers = torch.stack([*terms.values(), grad_norm, faulty.float()])
        self._objectives.append((prefix, list(terms), numbers.to("cpu", non_blocking=numbers.is_cuda)))
        if numbers.is_cuda:
            self._arrived = torch.cuda.current_stream().record_event()

    def result(self) -> Outcome:
        """Waits for this step, and not for any that was queued after it."""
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
