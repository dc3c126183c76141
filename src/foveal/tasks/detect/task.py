"""`detect` as the engine sees it."""

from foveal.base.errors import UsageError
from foveal.datasets.check import CheckedSet
from foveal.recipe.boxes.task import BoxTask
from foveal.tasks.detect.config import DetectConfig


class DetectTask(BoxTask):
    config: DetectConfig

    @property
    def is_rotated(self) -> bool:
        return self.checked.data.rotated

    def check(self) -> CheckedSet:
        """The student of a rotated teacher is rotated too, unless it is told otherwise."""
        config = self.config
        is_taught = config.teacher and not self.context.resuming
        if is_taught and self.teacher.description.architecture.rotated:
            self.config = config.filled(rotated=True)
        checked = super().check()
        if is_taught and config.unlabelled and checked.data.rotated > self.teacher.description.architecture.rotated:
            raise UsageError(
                f"--teacher {config.teacher} finds upright boxes, so it cannot label images with rotated ones. "
                "Drop --unlabelled, pass --no-rotated, or train the teacher with --rotated."
            )
        return checked
