"""`detect` as the engine sees it."""

from foveal.base.errors import UsageError
from foveal.datasets.check import CheckedSet
from foveal.recipe.boxes.recipe import lie_every_way
from foveal.recipe.boxes.task import BoxTask
from foveal.tasks.detect.config import DetectConfig


class DetectTask(BoxTask):
    config: DetectConfig

    @property
    def is_rotated(self) -> bool:
        return self.checked.data.rotated

    def set_up(self) -> None:
        super().set_up()
        if self.is_rotated:
            self.config = self.config.filled(turn=lie_every_way(self.objects))

    def plan_in_words(self) -> str:
        return super().plan_in_words() + "; boxes are rotated" * self.is_rotated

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
