"""The options of each predictor, from which the flags of `eval` and `predict` follow. `--help` imports this."""

from dataclasses import dataclass
from pathlib import Path

from foveal.base.errors import UsageError
from foveal.base.settings import Settings, setting

SURE_SCORE = 0.3
"""The score from which people would call a prediction an object."""
MOST_SCALE = 16
DETAIL = 0.5
MENDED_IOU = 0.8
"""The IoU at which the simulated annotator accepts a polygon."""


@dataclass(frozen=True, kw_only=True)
class DenseOptions(Settings):
    scale: float | None = setting(
        None,
        "Tasks with tiles: resize images by this factor; 0 fits each to the trained size [from the image].",
        at_least=0,
        at_most=MOST_SCALE,
    )


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(DenseOptions):
    probabilities: bool = setting(False, "segment: also write each class's probability, as a band of a TIFF.")


@dataclass(frozen=True, kw_only=True)
class ObjectOptions(DenseOptions):
    min_score: float = setting(
        SURE_SCORE,
        "detect, keypoints, instances: drop objects below it. For the first two, the default is chosen on val.",
        at_least=0,
        at_most=1,
    )


@dataclass(frozen=True, kw_only=True)
class ObjectPredictFlags(ObjectOptions):
    track: bool = setting(False, "detect, keypoints, instances: give a video's objects ids, and count them.")


@dataclass(frozen=True, kw_only=True)
class OutlineOptions(Settings):
    detail: float = setting(DETAIL, "outline: from 0, fewest vertices, to 1, best fit.", at_least=0, at_most=1)
    beam: int = setting(1, "outline: the width of a recurrent model's search.", at_least=1, at_most=64)


@dataclass(frozen=True, kw_only=True)
class OutlineEvalFlags(OutlineOptions):
    clicks: bool = setting(False, "outline: count the edits of a simulated annotator.")
    threshold: float = setting(MENDED_IOU, "outline: the IoU that --clicks mends up to.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.threshold < 1 or (self.threshold != MENDED_IOU and not self.clicks):
            raise UsageError(f"--threshold is an IoU between 0 and 1 for --clicks, such as {MENDED_IOU}.")


@dataclass(frozen=True, kw_only=True)
class OutlinePredictFlags(OutlineOptions):
    boxes: Path | str | None = setting(None, "outline: the labels, in any format, whose boxes get polygons.")
