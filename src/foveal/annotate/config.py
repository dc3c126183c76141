"""The settings of `foveal annotate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from foveal.base.settings import setting
from foveal.datasets import ClassTableSettings, LabelOptions
from foveal.recipe.config import BandSettings, MaskSettings

PORT = 8765
USUAL_FRAMES = 100


@dataclass(frozen=True, kw_only=True)
class AnnotateConfig(ClassTableSettings, MaskSettings, BandSettings):
    task: Literal["classify", "detect", "keypoints", "segment", "instances"] | None = setting(
        None, "What to label: classes, boxes, keypoints, masks or polygons [that of the labels, or ask]."
    )
    run: Path | str | None = setting(None, "A run that suggests labels, or an outline run to start from.")
    labels: Path | str | None = setting(None, "The folder to keep labels in, or labels to correct [IMAGES-labels].")
    import_from: Path | str | None = setting(None, "Labels in any format, for the images not worked on yet.")
    review: bool = setting(False, "Take imported labels as suggestions, even those with no score.")
    own_labels: bool = setting(True, "At the first start, import the labels or class folders among the images.")
    suspects: Path | str | None = setting(None, "The suspects.csv of foveal audit, to review one by one.")
    frames: int | None = setting(None, f"The most frames to take from each video [{USUAL_FRAMES}].", at_least=1)
    sam: bool = setting(True, "Without an outline run, let SAM propose polygons if it is installed.")
    order: Literal["model", "random", "name"] = setting("model", "The order in which images are offered to label.")
    train_config: Path | str | None = setting(None, "Settings for the Train button, as for train --config.")
    host: str = setting("127.0.0.1", "The address to listen on. Any but loopback needs the token.")
    port: int | None = setting(None, f"0 takes any free one [{PORT}, or the next free].", at_least=0, at_most=65535)
    token: str | None = setting(None, "The secret that browsers must bring; made up off loopback.")
    browser: bool = setting(True, "Open the page.")
    device: str = setting("auto", "auto, cpu, cuda, cuda:N or mps.")

    @property
    def label_options(self) -> LabelOptions:
        return self.applied_to(LabelOptions(self.mask_values, self.ignore))
