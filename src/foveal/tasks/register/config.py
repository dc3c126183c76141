"""The settings of `register`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foveal.base.settings import Settings, setting
from foveal.engine.config import PrecisionName, TrainConfig


@dataclass(frozen=True, kw_only=True)
class RegisterConfig(TrainConfig):
    model: Literal["invariant", "kpconv"] | None = setting(None, "The convolution's kernel [invariant].")
    width: int | None = setting(None, "Channels at the finest level.", at_least=8, at_most=256)
    cells: int | None = setting(None, "About how many cells a cloud is thinned to.", at_least=200, at_most=50000)
    voxel_size: float | None = setting(None, "A cell's side in the files' units.", above=0, reads_labels=True)
    poses: bool = setting(True, "Use the poses; without, pairs are cut from single scans.", reads_labels=True)
    fields: str | None = setting(None, "The fields of clouds with no header, as in xyzi or pnezd.", reads_labels=True)
    max_scans: int | None = setting(None, "Use only the first N scans of each scene.", at_least=1)
    saliency_after: float = setting(0.05, "The matching recall that switches saliency on.", at_least=0, at_most=1)
    precision: PrecisionName = setting("fp32", "These small layers are slower in 16 bits on a CPU.")
    keep_best: tuple[str, ...] = setting(("loss", "recall"), "Also keep the best weights by these metrics.")


@dataclass(frozen=True, kw_only=True)
class RegisterOptions(Settings):
    voxel_size: float | None = setting(None, "register: a cell's side; 0 lets foveal choose.", at_least=0)
    fields: str | None = setting(None, "register: the fields of clouds with no header, as in xyzi or pnezd.")
    estimator: Literal["consistency", "ransac"] = setting("consistency", "register: how wrong matches are rejected.")
    sampling: Literal["scores", "random"] = setting("scores", "register: which points are matched.")
    points: int = setting(500, "register: how many points of each cloud are matched.", at_least=10, at_most=2500)


@dataclass(frozen=True, kw_only=True)
class RegisterEvalFlags(RegisterOptions):
    rotate: bool = setting(False, "register: first turn each source at random.")
    poses: bool = setting(True, "register: use the poses; without, pairs are cut from single scans.")


@dataclass(frozen=True, kw_only=True)
class RegisterPredictFlags(RegisterOptions):
    pairs: Path | str | None = setting(None, "register: a file of SOURCE<tab>TARGET lines.")
