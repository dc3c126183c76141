"""`detect` as the engine sees it."""

from foveal.recipe.boxes.task import BoxTask
from foveal.tasks.detect.config import DetectConfig


class DetectTask(BoxTask):
    config: DetectConfig
