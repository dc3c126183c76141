"""What a predictor must know beside its network: a run's `model.json`, or the metadata of an exported file."""

from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from foveal.datasets.dataset import LabelOptions
from foveal.predict.scale import ScaleGauge

A = TypeVar("A")


class Description(BaseModel, Generic[A], frozen=True):
    task: str
    architecture: A
    classes: list[str]
    preprocessing: dict[str, Any] = {}
    """The steps from an input to what the network takes, for programs other than foveal."""
    category_ids: list[tuple[int, int]] = []
    """For each class that has objects, its index and the id that the training data gave it."""
    scale_gauge: ScaleGauge | None = None
    labels: LabelOptions = LabelOptions()
    """How the run read its masks, so that `eval` reads them alike."""
    trained_on: list[str] | dict[str, str] = []
    """In an exported file, the digests of the training images. Format 1 has a few, by the digests of their names."""
    held_out: list[str] = []
    """In an exported file, the digests of the validation images."""

    def as_json(self) -> dict[str, Any]:
        """The fields that were given, as JSON values."""
        return self.model_dump(mode="json", exclude_unset=True)
