"""The settings that every task shares."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foveal.base.errors import UsageError
from foveal.base.settings import Settings, setting

BUDGETS = ("epochs", "steps", "minutes")

OptimizerName = Literal["adamw", "adam", "muon", "sgd", "nesterov"]
ScheduleName = Literal["cosine", "poly", "step", "exponential", "constant", "plateau"]
PrecisionName = Literal["auto", "fp32", "bf16", "fp16"]
ServiceName = Literal["none", "mlflow", "wandb"]
InitialisationName = Literal["normal", "xavier", "kaiming", "orthogonal"]


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """How to train. A setting left as None is chosen by the task, or else by the engine."""

    out: Path | str = setting(None, "The run folder.", may_change=True)

    epochs: int | None = setting(None, "Budget: passes over the training data.", at_least=1)
    steps: int | None = setting(None, "Budget: optimiser steps.", at_least=1)
    minutes: float | None = setting(None, "Budget: wall-clock minutes for the whole command.", above=0)

    batch_size: int | None = setting(None, "Samples in a step, over all processes.", at_least=1)
    optimizer: OptimizerName | None = setting(None, "The optimiser; sgd and nesterov use --momentum.")
    lr: float | None = setting(None, "The peak learning rate.", above=0)
    momentum: float = setting(0.9, "SGD's momentum, or Adam's first beta.", at_least=0, at_most=0.9999)
    weight_decay: float | None = setting(None, "Spares norms, biases and recurrent weights.", at_least=0)
    schedule: ScheduleName = setting("cosine", "How the rate falls after the warm-up.")
    warmup: float = setting(0.05, "The share of each stage spent warming up.", at_least=0, at_most=0.9)
    patience: int = setting(2, "Validations without a gain before plateau halves the rate.", at_least=1)
    clip: float = setting(1.0, "The largest gradient norm; 0 does not clip.", at_least=0)
    ema: float = setting(0.0, "Decay of an average of the weights; 0 keeps none.", at_least=0, at_most=1)
    seed: int = setting(0, "Every random draw derives from it.", at_least=0, at_most=2**63 - 1)

    init: Path | str | None = setting(None, "Start from a run, a .safetensors or a weights-only .pth.")
    initialisation: InitialisationName | None = setting(None, "How layers that are not pretrained start.")

    val_every: int | None = setting(None, "Validate every N steps (epochs under --epochs).", at_least=1)
    val_samples: int | None = setting(None, "Validate on a fixed subset of this size.", at_least=1)
    keep_every: int | None = setting(None, "Keep weights every N steps (epochs under --epochs).", at_least=1)
    keep_best: tuple[str, ...] = setting((), "Also keep the best weights by these metrics, such as loss.")
    checkpoint_every: int | None = setting(None, "Also write a checkpoint every N steps.", at_least=1)
    checkpoint_seconds: float = setting(60.0, "Write a checkpoint at least this often.", above=0)

    precision: PrecisionName = setting("auto", "auto is bf16 where native, fp16 on older GPUs, else fp32.")
    deterministic: bool = setting(False, "Use only deterministic GPU kernels, for bit-exact resumes.")
    device: str = setting("auto", "auto, cpu, cuda, cuda:N or mps.", may_change=True)
    compile: bool | None = setting(None, "Use torch.compile; by default, in long runs on a GPU.", may_change=True)
    profile: bool = setting(False, "Print where the time went.", may_change=True)
    log_to: ServiceName = setting("none", "Also log the run to MLflow or Weights & Biases.", may_change=True)
    accumulate: int = setting(1, "Split each process's batch into N parts.", at_least=1, may_change=True)
    workers: int | None = setting(None, "Processes that load data.", at_least=0, may_change=True)
    threads: int | None = setting(None, "CPU threads for each process.", at_least=1, may_change=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out is None:
            raise UsageError("--out is needed: the folder that the run is written to.")
        budgets = [f"--{name}" for name in BUDGETS if getattr(self, name) is not None]
        if len(budgets) > 1:
            raise UsageError(f"{' and '.join(budgets)} are each a budget. Give one.")
        if self.optimizer == "nesterov" and not self.momentum:
            raise UsageError("--optimizer nesterov needs a --momentum above 0.")
        for metric in self.keep_best:
            if not re.fullmatch(r"\w+", metric):
                raise UsageError(f"--keep-best takes the names of metrics, such as loss, not {metric!r}.")

    @property
    def uses_sgd(self) -> bool:
        return self.optimizer in ("sgd", "nesterov")

    @property
    def has_decoupled_decay(self) -> bool:
        """Whether the optimiser shrinks the weights itself. The others add an L2 penalty to the gradient."""
        return self.optimizer in ("adamw", "muon")

    @property
    def budget(self) -> str:
        """The budget in words, or nothing if none is set."""
        return "".join(f"{amount:g} {name}" for name in BUDGETS if (amount := getattr(self, name)) is not None)
