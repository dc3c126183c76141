"""What every predictor is: a network, its description and frozen options. It may be shared between threads."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import pydantic
from PIL import Image

from foveal.base.contrast import FORMAT_1, Contrast
from foveal.base.errors import UsageError, counted, some
from foveal.base.images import ImageSource, pages_of, read_image
from foveal.base.pictures import Blankness, Picture, Resizable, shown
from foveal.base.reading import read_each
from foveal.base.settings import Settings
from foveal.datasets import LabelOptions
from foveal.labels.labels import Labels
from foveal.labels.masks import Size
from foveal.predict.network import Network, Signature
from foveal.predict.output_folder import OVERLAY, Input, Inputs, images_in, writing_to
from foveal.predict.scale import ScaleGauge
from foveal.predict.writers import Writer
from foveal.report import drawing
from foveal.report.panels import jpeg
from foveal.report.reporter import Reporter

A = TypeVar("A")
Options = TypeVar("Options", bound=Settings)
Key = TypeVar("Key")
_SHOWS_LITTLE = "the model sees it as all but black, or as one flat colour. It may not have the training images' range."


class Description(pydantic.BaseModel, Generic[A], frozen=True):
    task: str
    architecture: A
    classes: list[str]
    preprocessing: dict[str, Any] = {}
    """The steps from an input to what the network takes, for programs other than foveal."""
    category_ids: list[tuple[int, int]] = []
    """For each class that has objects, its index and the id that the training data gave it."""
    contrast: Contrast = FORMAT_1
    scale_gauge: ScaleGauge | None = None
    labels: LabelOptions = LabelOptions()
    """How the run read its masks or tables, so that `eval` reads them alike."""
    trained_on: list[str] | dict[str, str] = []
    """In an exported file, the digests of the training images. Format 1 has a few, by the digests of their names."""
    held_out: list[str] = []
    """In an exported file, the digests of the validation images."""

    def as_json(self) -> dict[str, Any]:
        """The fields that were given, as JSON values."""
        return self.model_dump(mode="json", exclude_unset=True)


@dataclass(frozen=True)
class Predictor(ABC, Generic[A, Options]):
    network: Network
    description: Description[A]
    options: Options

    architecture_type: ClassVar[type]
    options_type: ClassVar[type[Settings]] = Settings
    batch_size: ClassVar[int] = 16
    input_noun: ClassVar[str] = "image"

    @classmethod
    def described(cls, stored: dict[str, Any], path: Path) -> Description[A]:
        """The description that the file `path` stores."""
        try:
            architecture: A = pydantic.TypeAdapter(cls.architecture_type).validate_python(stored.get("architecture"))
            return Description.model_validate(stored | {"architecture": architecture})
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "architecture"
            problem = f"{path} does not describe a model ({place}: {fault['msg']})."
            raise UsageError(f"{problem} Restore it from a copy.") from error

    @classmethod
    def of(cls, network: Network, description: Description[A]) -> Self:
        """A predictor with the default options."""
        return cls(network, description, cls.options_type())  # type: ignore[arg-type]

    def with_options(self, **values: Any) -> Self:
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **values))

    @property
    def architecture(self) -> A:
        return self.description.architecture

    @abstractmethod
    def signature(self) -> Signature:
        """What the network takes and gives. A `UsageError` says why it cannot be exported."""

    @abstractmethod
    def results(self, inputs: Any, /) -> list[Any]:
        """What `Model.predict` returns: one result for each input."""

    @abstractmethod
    def write(self, inputs: Inputs, out: Path, draw: bool, flags: Any) -> int:
        """Do what `foveal predict` does with the task's `flags`. Returns for how many inputs."""


class ImagePredictor(Predictor[A, Options]):
    """A predictor that needs nothing but an image."""

    overlay_side: ClassVar[int] = drawing.LARGEST

    @abstractmethod
    def __call__(self, images: Sequence[Any], warn: Callable[[str], None] | None = None) -> list[Labels]:
        """The labels of a batch of images as `read` gives them. `warn` hears of what had to be assumed."""

    @abstractmethod
    def result(self, labels: Labels) -> Any:
        """One image's labels as users get them in Python."""

    @abstractmethod
    def writer(self) -> Writer:
        """What turns its labels into files."""

    def writer_for(self, paths: Sequence[Path], warn: Callable[[str], None]) -> Writer:
        """The writer of a command with these inputs."""
        return self.writer()

    def read(self, source: ImageSource) -> Resizable:
        return read_image(source, None, self.description.contrast)

    def read_for_overlay(self, path: Path) -> Image.Image:
        return shown(read_image(path, self.overlay_side, self.description.contrast))

    def results(self, images: ImageSource | Iterable[ImageSource]) -> list[Any]:
        sources = [images] if isinstance(images, ImageSource) else images
        predictions = self.stream((None, self.read(page)) for source in sources for page in self._pages(source))
        return [self.result(labels) for _, labels, _ in predictions]

    def _pages(self, source: ImageSource) -> Sequence[ImageSource]:
        return pages_of(Path(source), self.description.contrast) if isinstance(source, str | Path) else [source]

    def stream(self, images: Iterable[tuple[Key, Resizable]]) -> Iterator[tuple[Key, Labels, list[str]]]:
        """For pairs of a key and an image: the key, the labels and the batch's warnings. One batch is in memory."""
        images = iter(images)
        while batch := list(itertools.islice(images, self.batch_size)):
            keys, pictures = zip(*batch, strict=True)
            warnings: list[str] = []
            for key, labels in zip(keys, self(pictures, warnings.append), strict=True):
                yield key, labels, warnings

    def write(self, inputs: Inputs, out: Path, draw: bool, flags: Any) -> int:
        with Reporter() as reporter:
            paths = images_in(inputs, out, reporter.warn)
            pages = [page for path in paths for page in pages_of(path, self.description.contrast)]
            return self._write(pages, self.writer_for(pages, reporter.warn), out, draw, reporter)

    def _write(self, paths: list[Path], writer: Writer, out: Path, draw: bool, reporter: Reporter) -> int:
        images = {path: Input((path,), path.stem) for path in paths}
        layout = writer.layout()
        if draw:
            layout = dataclasses.replace(layout, files=[*layout.files, OVERLAY])
        names_by_warning = defaultdict[str, list[str]](list)
        with (
            writing_to(out, layout, [*images.values()], reporter) as folder,
            reporter.activity("predicting", len(images)) as advance,
        ):

            def readable() -> Iterator[tuple[Path, Resizable]]:
                # Images that are predicted one by one may be huge, so only batched ones are read ahead.
                for path, image in zip(images, read_each(self.read, images, self.batch_size > 1), strict=True):
                    if isinstance(image, UsageError):
                        reporter.warn(f"{image} Skipped.")
                        folder.stop_if_asked()
                    elif isinstance(image, Picture):
                        if any(Blankness.of(image)):
                            names_by_warning[_SHOWS_LITTLE].append(path.name)
                        yield path, image
                    else:
                        with reporter.activity(f"rows of {path.name}", image.size[1]) as advance_rows:
                            yield path, _Watched(image, advance_rows, folder.stop_if_asked)
                    advance(1)

            for path, labels, warnings in self.stream(readable()):
                row, files = writer.outputs(images[path], labels, folder)
                if draw:
                    files = {**files, OVERLAY: jpeg(writer.overlay(self.read_for_overlay(path), labels))}
                folder.add(images[path], row, files)
                for warning in warnings:
                    names_by_warning[warning].append(path.name)
            if not folder.added:
                raise UsageError("None of the images could be read, so nothing was predicted.")
            for warning, names in names_by_warning.items():
                reporter.warn(f"{counted(len(names), 'image')} ({some(names, 3)}): {warning}")
            if skipped := len(images) - folder.added:
                reporter.warn(f"{counted(skipped, 'unreadable image')} skipped.")
        return folder.added


@dataclass
class _Watched:
    """An image that is read in windows, from the top down. It shows how far that has come, and can be stopped."""

    image: Resizable
    advance: Callable[[int], None]
    stop_if_asked: Callable[[], None]
    _rows: int = 0

    @property
    def size(self) -> Size:
        return self.image.size

    def resize(self, size: Size, resample: Any, box: tuple[float, float, float, float] | None = None, /) -> Picture:
        self.stop_if_asked()
        if box and (new := int(box[1]) - self._rows) > 0:
            self._rows += new
            self.advance(new)
        return self.image.resize(size, resample, box)
