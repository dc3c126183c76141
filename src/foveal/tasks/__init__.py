"""The built-in tasks, by name. Their parts are imported when asked for, so that `--help` needs no torch."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from foveal.base.errors import UsageError, nearest
from foveal.base.settings import Settings
from foveal.datasets import Need
from foveal.predict import options
from foveal.tasks.register.config import RegisterEvalFlags, RegisterPredictFlags


@dataclass(frozen=True)
class Entry:
    name: str
    summary: str
    eval_flags: type[Settings] = Settings
    predict_flags: type[Settings] = Settings
    inputs: str = "YOUR_IMAGES"
    """What `foveal predict` takes."""
    need: Need | None = None
    """What an image task needs of the labels."""
    by_class: bool = True
    """Whether its model tells classes apart."""

    def part(self, module: str, attribute: str) -> Any:
        return resolve_name(f"foveal.tasks.{self.name}.{module}:{attribute}")

    @property
    def config(self) -> Any:
        """Its subclass of `TrainConfig`."""
        return self.part("config", f"{self.name.title()}Config")

    @property
    def task(self) -> Any:
        """Its `Task`, made from the path of the data."""
        return self.part("task", f"{self.name.title()}Task")

    @property
    def model(self) -> Any:
        """Its subclass of `Model`."""
        return self.part("predict", f"{self.name.title()}Model")


TASKS = {
    entry.name: entry
    for entry in (
        Entry("classify", "image to class", need=Need.CLASSES),
        Entry(
            "segment", "image to the class of each pixel", options.DenseOptions, options.DenseOptions, need=Need.PIXELS
        ),
        Entry(
            "instances",
            "image to a mask, class and score for each object",
            options.DenseOptions,
            options.InstancesOptions,
            need=Need.MASKS,
        ),
        Entry(
            "outline",
            "image and box to an editable polygon",
            options.OutlineEvalFlags,
            options.OutlinePredictFlags,
            "YOUR_IMAGES --boxes BOXES.json",
            need=Need.MASKS,
            by_class=False,
        ),
        Entry(
            "register",
            "two point clouds to the rigid transform between them",
            RegisterEvalFlags,
            RegisterPredictFlags,
            "SOURCE TARGET",
        ),
    )
}


def task_named(name: str) -> Entry:
    if name not in TASKS:
        raise UsageError(f"There is no task {name!r}. The tasks are {', '.join(TASKS)}.{nearest(name, TASKS)}")
    return TASKS[name]
