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

from foveal.base.errors import UsageError, counted, some
from foveal.base.images import ImageSource, read_image
from foveal.base.reading import read_each
from foveal.base.settings import Settings
from foveal.datasets import LabelOptions
from foveal.labels.labels import Labels
from foveal.predict.network import Network, Signature
from foveal.predict.output_folder import OVERLAY, Input, Inputs, images_in, writing_to
from foveal.predict.scale import ScaleGauge
from foveal.predict.writers import Writer
from foveal.report.panels import jpeg
from foveal.report.reporter import Reporter

A = TypeVar("A")
Options = TypeVar("Options", bound=Settings)
Key = TypeVar("Key")


class Description(pydantic.BaseModel, Generic[A], frozen=True):
    task: str
    architecture: A
    classes: list[str]
    preprocessing: dict[str, Any] = {}
    """The steps from an input to what the network takes, for programs other than foveal."""
    category_ids: list[tuple[int, int]] = []
    """For each class that has objects, its index and the id that the training data gave it."""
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

    @abstractmethod
    def __call__(self, images: Sequence[Image.Image], warn: Callable[[str], None] | None = None) -> list[Labels]:
        """The labels of a batch of images as `read` gives them. `warn` hears of what had to be assumed."""

    @abstractmethod
    def result(self, labels: Labels) -> Any:
        """One image's labels as users get them in Python."""

    @abstractmethod
    def writer(self) -> Writer:
        """What turns its labels into files."""

    def read(self, source: ImageSource) -> Image.Image:
        return read_image(source)

    def results(self, images: ImageSource | Iterable[ImageSource]) -> list[Any]:
        sources = [images] if isinstance(images, ImageSource) else images
        predictions = self.stream((None, self.read(source)) for source in sources)
        return [self.result(labels) for _, labels, _ in predictions]

    def stream(self, images: Iterable[tuple[Key, Image.Image]]) -> Iterator[tuple[Key, Labels, list[str]]]:
        """For pairs of a key and an image: the key, the labels and the batch's warnings. One batch is in memory."""
        images = iter(images)
        while batch := list(itertools.islice(images, self.batch_size)):
            keys, pictures = zip(*batch, strict=True)
            warnings: list[str] = []
            for key, labels in zip(keys, self(pictures, warnings.append), strict=True):
                yield key, labels, warnings

    def write(self, inputs: Inputs, out: Path, draw: bool, flags: Any) -> int:
        images = {path: Input((path,), path.stem) for path in images_in(inputs, out)}
        writer = self.writer()
        layout = writer.layout()
        if draw:
            layout = dataclasses.replace(layout, files=[*layout.files, OVERLAY])
        names_by_warning = defaultdict[str, list[str]](list)
        with (
            Reporter() as reporter,
            writing_to(out, layout, [*images.values()], reporter) as folder,
            reporter.activity("predicting", len(images)) as advance,
        ):

            def readable() -> Iterator[tuple[Path, Image.Image]]:
                # Images that are predicted one by one may be huge, so only batched ones are read ahead.
                for path, image in zip(images, read_each(self.read, images, self.batch_size > 1), strict=True):
                    if isinstance(image, UsageError):
                        reporter.warn(f"{image} Skipped.")
                        folder.stop_if_asked()
                    else:
                        yield path, image
                    advance(1)

            for path, labels, warnings in self.stream(readable()):
                row, files = writer.outputs(images[path], labels, folder)
                if draw:
                    files[OVERLAY] = jpeg(writer.overlay(path, labels))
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
