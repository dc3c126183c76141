"""A trained model that is measured on masks or polygons."""

from PIL import Image

from foveal.base.images import ImageSource, read_image
from foveal.tasks.saved import Model, Result


class LabelledModel(Model[Result]):
    def _read(self, source: ImageSource) -> Image.Image:
        return read_image(source)
