"""The run of `--run`. One of `outline` proposes polygons for boxes, and any other fills in suggestions."""

from pathlib import Path

from foveal.annotate.version_index import require_trained
from foveal.base.errors import UsageError, some
from foveal.datasets.store import KINDS, Store
from foveal.engine.folder import RunFolder
from foveal.labels.labels import Skeleton, is_background
from foveal.predict.predictor import Description
from foveal.report.reporter import Reporter
from foveal.tasks import TASKS

OUTLINE = "outline"


class GivenRun:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        require_trained(self.path)
        self._stored = RunFolder(self.path).read_description()
        trained = self._stored.get("task")
        if trained != OUTLINE and trained not in KINDS:
            tasks = ", ".join([*KINDS, OUTLINE])
            raise UsageError(f"{path} holds a model for {trained}. For --run, name a run of one of {tasks}.")
        self.outlines = trained == OUTLINE
        self.task: str = "instances" if self.outlines else str(trained)
        """The task of the projects that it serves."""

    def require_task(self, task: str | None) -> None:
        if task not in (None, self.task):
            raise UsageError(
                f"--run {self.path} proposes {KINDS[self.task].name}, and the task is {task}. Name a run of that task, "
                "or pass what foveal predict wrote to --import-from."
            )

    def give_classes(self, store: Store, reporter: Reporter) -> None:
        """A project with no classes yet takes the run's. In any other, those of the same names are suggested."""
        description = TASKS[self.task].predictor.load().described(self._stored, self.path / "model.json")
        names = {
            at: name
            for at, name in enumerate(description.classes)
            if store.task == "classify" or not is_background(name)
        }
        store.forget_placeholder()
        if not store.classes():
            for name in names.values():
                store.put_class(None, name)
        known = {at: numbers[0] for at, name in names.items() if (numbers := store.classes_once_named(name))}
        if unknown := [name for at, name in names.items() if at not in known]:
            reporter.warn(f"The run's classes {some(unknown)} are not suggested, until you add classes of those names.")
        for at, skeleton in skeletons_of(description).items():
            if at in known and known[at] not in store.skeletons():
                store.extend_skeleton(known[at], skeleton)


def skeletons_of(description: Description) -> dict[int, Skeleton]:
    """The keypoints of each class of a model, by its index. Only a model of keypoints has any."""
    return dict(enumerate(description.architecture.skeletons)) if description.task == "keypoints" else {}
