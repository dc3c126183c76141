"""A trained model that needs nothing but an image."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from foveal.data.images import ImageSource
from foveal.data.reading import read_each
from foveal.errors import UsageError, counted
from foveal.report.reporter import Reporter
from foveal.tasks.outputs import Inputs, claim, images_in, output_stems
from foveal.tasks.saved import Model, Result


class ImageModel(Model[Result]):
    _outputs: tuple[str, ...]
    """What `_write` puts in its folder."""
    _reads_ahead = False
    """Whether `_read` gives something small, so that a few dozen may wait in memory."""

    def predict(self, images: ImageSource | Iterable[ImageSource]) -> list[Result]:
        """One result for each image: a path, a PIL image, or an array [H, W, 3]."""
        sources = [images] if isinstance(images, ImageSource) else images
        return [result for _, result in self._stream((source, self._read(source)) for source in sources)]

    def write_predictions(self, inputs: Inputs, out: str | Path, draw: bool = False) -> int:
        """Predict for files and folders into the folder `out`. Returns how many images were read."""
        out = Path(out)
        paths = images_in(inputs, out)
        claim(out, [*self._outputs, "overlays"] if draw else self._outputs)
        skipped: list[Path] = []
        with Reporter() as reporter, reporter.activity("predicting", len(paths)) as advance:

            def readable() -> Iterator[tuple[Path, Any]]:
                for path, image in zip(paths, read_each(self._read, paths, self._reads_ahead), strict=True):
                    if isinstance(image, UsageError):
                        reporter.warn(f"{image} Skipped.")
                        skipped.append(path)
                    else:
                        yield path, image
                    advance(1)
                if len(skipped) == len(paths):
                    raise UsageError("None of the images could be read, so nothing was predicted.")

            stems = output_stems(paths, reporter.warn if draw or "masks" in self._outputs else None)
            self._write(self._stream(readable()), stems, out, draw)
            if skipped:
                reporter.warn(f"{counted(len(skipped), 'unreadable image')} skipped.")
        return len(paths) - len(skipped)

    @abstractmethod
    def _read(self, source: ImageSource) -> Any:
        """Decode an image for `_stream`."""

    @abstractmethod
    def _stream(self, images: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Result]]:
        """Results for pairs of a key and a decoded image, holding few in memory at once."""

    @abstractmethod
    def _write(self, results: Iterable[tuple[Path, Result]], stems: dict[Path, str], out: Path, draw: bool) -> None: ...
