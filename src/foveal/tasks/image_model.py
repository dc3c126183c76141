"""A trained model that needs nothing but an image."""

import dataclasses
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from foveal.base.errors import UsageError, counted, some
from foveal.base.images import ImageSource
from foveal.base.reading import read_each
from foveal.predict.inputs import Inputs, images_in
from foveal.predict.output_folder import OVERLAY, Input, Layout, OutputFolder, writing_to
from foveal.report.panels import jpeg
from foveal.report.reporter import Reporter
from foveal.tasks.saved import Model, Result

Tell = Callable[[Any, str], None]
"""Takes an image's key, and what the user should know of how that image is predicted."""


class ImageModel(Model[Result]):
    _reads_ahead = False
    """Whether `_read` gives something small, so that a few dozen may wait in memory."""

    def predict(self, images: ImageSource | Iterable[ImageSource]) -> list[Result]:
        """One result for each image: a path, a PIL image, or an array [H, W, 3]."""
        sources = [images] if isinstance(images, ImageSource) else images
        return [result for _, result in self._stream((source, self._read(source)) for source in sources)]

    def write_predictions(self, inputs: Inputs, out: str | Path, draw: bool = False) -> int:
        """Predict for files and folders into the folder `out`. Returns how many images were read."""
        images = {path: Input((path,), path.stem) for path in images_in(inputs, Path(out))}
        layout, remarks = self._layout(), defaultdict[str, list[str]](list)
        if draw:
            layout = dataclasses.replace(layout, files=[*layout.files, OVERLAY])
        with (
            Reporter() as reporter,
            writing_to(Path(out), layout, [*images.values()], reporter) as folder,
            reporter.activity("predicting", len(images)) as advance,
        ):

            def readable() -> Iterator[tuple[Path, Any]]:
                for path, image in zip(images, read_each(self._read, images, self._reads_ahead), strict=True):
                    if isinstance(image, UsageError):
                        reporter.warn(f"{image} Skipped.")
                        folder.stop_if_asked()
                    else:
                        yield path, image
                    advance(1)

            for path, result in self._stream(readable(), lambda path, remark: remarks[remark].append(path.name)):
                row, files = self._outputs(images[path], result, folder)
                if draw:
                    files[OVERLAY] = jpeg(self._overlay(path, result))
                folder.add(images[path], row, files)
            if not folder.added:
                raise UsageError("None of the images could be read, so nothing was predicted.")
            for remark, names in remarks.items():
                reporter.warn(f"{counted(len(names), 'image')} ({some(names, 3)}): {remark}")
            if skipped := len(images) - folder.added:
                reporter.warn(f"{counted(skipped, 'unreadable image')} skipped.")
        return folder.added

    @abstractmethod
    def _read(self, source: ImageSource) -> Any:
        """Decode an image for `_stream`."""

    @abstractmethod
    def _stream(self, images: Iterable[tuple[Any, Any]], tell: Tell | None = None) -> Iterator[tuple[Any, Result]]:
        """Results for pairs of a key and a decoded image, holding few in memory at once."""

    @abstractmethod
    def _layout(self) -> Layout:
        """What `write_predictions` writes, besides overlays."""

    @abstractmethod
    def _outputs(self, image: Input, result: Result, folder: OutputFolder) -> tuple[Any, dict[str, bytes]]:
        """An image's row for the layout's tables, and the content of each of its own files."""

    @abstractmethod
    def _overlay(self, path: Path, result: Result) -> Image.Image: ...
