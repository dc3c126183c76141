"""What every predictor is: a network, its description and frozen options. It may be shared between threads."""

import dataclasses
import functools
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from foveal.base.video import USUAL_RATE, Frame, UnreadableVideo, Video, VideoSource, import_av
from foveal.datasets import LabelOptions
from foveal.datasets.parsing.separators import look_joined
from foveal.labels.labels import Labels
from foveal.labels.masks import Size
from foveal.predict import frame_files, sources
from foveal.predict.frame_files import FrameFile
from foveal.predict.network import Network, Signature
from foveal.predict.origin import Origin, Recent
from foveal.predict.output_folder import OVERLAY, Input, Inputs, Job, OutputFolder, writing_to
from foveal.predict.results import Result
from foveal.predict.scale import ScaleGauge
from foveal.predict.sources import Clip, Still
from foveal.predict.tracking import Tracker
from foveal.predict.video_outputs import write_video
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

    def reading(self, options: LabelOptions) -> LabelOptions:
        """`options` for more of the model's data, under which no name of a class is taken for several labels."""
        is_open = options.multi_label is None and not self.labels.multi_label
        return dataclasses.replace(options, multi_label=False) if is_open and look_joined({*self.classes}) else options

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
    def results(self, inputs: Any, /) -> Any:
        """What `Model.predict` returns: one result for each input."""

    @abstractmethod
    def write(self, inputs: Inputs, out: Path, draw: bool, flags: Any, job: Job) -> int:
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

    def for_video(self, video: VideoSource, first: Image.Image, note: Callable[[str], None]) -> Self:
        """The predictor for all frames of a video. What it would choose anew for each image, it chooses once."""
        return self

    def frame_files(self, track: bool, note: Callable[[str], None]) -> dict[str, FrameFile]:
        """The files that each video gets besides its overlay, by their names."""
        return {}

    def tracker(self) -> Tracker:
        raise UsageError("Tracking follows objects, so it needs a model of detect, keypoints or instances.")

    def stream(
        self, images: Iterable[tuple[Key, Resizable]], batch_size: int | None = None
    ) -> Iterator[tuple[Key, Labels, list[str]]]:
        """For pairs of a key and an image: the key, the labels and the batch's warnings. One batch is in memory."""
        images = iter(images)
        while batch := list(itertools.islice(images, batch_size or self.batch_size)):
            keys, pictures = zip(*batch, strict=True)
            warnings: list[str] = []
            for key, labels in zip(keys, self(pictures, warnings.append), strict=True):
                yield key, labels, warnings

    def frames(self, video: Video, track: bool, note: Callable[[str], None]) -> Iterator[tuple[Frame, Labels]]:
        """Each frame of an open video with its labels. A camera's frame does not wait for a batch to fill."""
        frames = iter(video)
        first = next(frames)
        predictor, tracker = self.for_video(video.source, first.image, note)._tracking(track)
        images = ((frame, predictor.read(frame.image)) for frame in itertools.chain([first], frames))
        for frame, labels, _ in predictor.stream(images, 1 if video.is_live else None):
            yield frame, tracker(labels, frame.seconds) if tracker else labels

    def _tracking(self, track: bool) -> tuple[Self, Tracker | None]:
        """A new tracker if one is wanted, and the predictor that gives all the objects which that uses."""
        if not track:
            return self, None
        tracker = self.tracker()
        return self.with_options(min_score=tracker.least_score), tracker

    def results(self, images: Any, *, stream: bool = False, track: bool = False, bgr: bool = False) -> Any:
        if track:
            self.tracker()
        results = self._results(images, stream, track, bgr)
        return results if stream else list(results)

    def _results(self, given: Any, stream: bool, track: bool, bgr: bool) -> Iterator[Any]:
        items = sources.sources_in(given, self.description.contrast, bgr, wants_videos=track)
        # An iterator may be the caller's own loop over a camera, whose frames should not wait for a batch to fill.
        batch_size = 1 if stream and isinstance(given, Iterator) else None
        group: Any
        for is_still, group in itertools.groupby(items, lambda item: isinstance(item, Still)):
            if is_still:
                yield from self._results_of_stills(group, track, batch_size)
            else:
                yield from (result for clip in group for result in self._results_of_video(clip, stream, track))

    def _results_of_stills(self, stills: Iterator[Still], track: bool, batch_size: int | None) -> Iterator[Any]:
        predictor, tracker = self._tracking(track)

        def readable() -> Iterator[tuple[ImageSource, Resizable]]:
            """Each image is read before the next is taken, since an iterator may give one object again and again."""
            for image, is_from_folder in stills:
                try:
                    picture = self.read(image)
                except UsageError as error:
                    if not is_from_folder:
                        raise
                    sources.warn(f"{error} Skipped.")
                else:
                    yield sources.snapshot(image), picture

        images = readable()
        if track:
            if len(first := list(itertools.islice(images, 2))) < 2:
                raise UsageError("track=True follows objects within one call. Pass a video, or all of its frames.")
            images = itertools.chain(first, images)
        for at, (image, labels, _) in enumerate(predictor.stream(images, batch_size)):
            labels = tracker(labels, at / USUAL_RATE) if tracker else labels
            path = Path(image) if isinstance(image, str | Path) else None
            yield self._result_from(labels, path, recent=Recent(None if path else image))

    def _results_of_video(self, clip: Clip, stream: bool, track: bool) -> Iterator[Any]:
        source = clip.video
        if source.is_endless and not stream:
            raise UsageError(f"{source.name} may never end. Pass stream=True, and loop over the results.")
        try:
            with Video(source, sources.warn) as video:
                for frame, labels in self.frames(video, track, lambda message: None):
                    moment = {"frame": frame.number, "seconds": frame.seconds}
                    yield self._result_from(labels, source.path or source.name, recent=Recent(frame.image), **moment)
        except UnreadableVideo as error:
            if not clip.is_from_folder:
                raise
            sources.warn(f"{error} Skipped.")

    def _result_from(self, labels: Labels, path: Path | str | None, **more: Any) -> Any:
        if not isinstance(result := self.result(labels), Result):
            return result
        start = Path.cwd() if isinstance(path, Path) and not path.is_absolute() else Path()
        return result.of(
            Origin(self.description.classes, self.description.contrast, path, working_folder=start, **more)
        )

    def write(self, inputs: Inputs, out: Path, draw: bool, flags: Any, job: Job) -> int:
        track = getattr(flags, "track", False)
        with Reporter() as reporter:
            paths, videos = sources.files_in(inputs, out, reporter.warn, wants_videos=track)
            self._require_suitable(paths, videos, track)
            pages = [page for path in paths for page in pages_of(path, self.description.contrast)]
            writer = self.writer_for(pages, reporter.warn)
            files = self.frame_files(track, reporter.note) if videos else {}
            layout = writer.layout()
            if draw:
                files[frame_files.OVERLAY_VIDEO] = functools.partial(frame_files.overlays, writer)
            layout = dataclasses.replace(layout, files=[*layout.files] + [OVERLAY] * draw, video_files=[*files])
            work = [*(Input((page,), page.stem) for page in pages), *map(Input.of_video, videos)]
            with writing_to(out, layout, work, reporter, job) as folder:
                self._write_images([each for each in folder.due if not each.video], writer, draw, folder, reporter)
                self._write_videos(len(work) == 1, writer, files, track, folder, reporter)
                noun = "input" if videos else "image"
                if folder.has_nothing:
                    raise UsageError(f"None of the {noun}s could be read, so nothing was predicted.")
                if skipped := len(folder.due) - folder.added:
                    reporter.warn(f"{counted(skipped, f'unreadable {noun}')} skipped.")
        return folder.count

    def _require_suitable(self, images: list[Path], videos: list[VideoSource], track: bool) -> None:
        if track and not videos:
            raise UsageError("--track follows objects through a video, and the inputs have none. Leave it out.")
        if len(images) + len(videos) > 1 and (endless := [each.name for each in videos if each.is_endless]):
            raise UsageError(f"{endless[0]} may never end, so it must be the only input. Give it a command of its own.")
        if videos:
            import_av()
        if track:
            self.tracker()

    def _write_images(
        self, images: list[Input], writer: Writer, draw: bool, folder: OutputFolder, reporter: Reporter
    ) -> None:
        names_by_warning = defaultdict[str, list[str]](list)

        def readable(advance: Callable[[int], None]) -> Iterator[tuple[Input, Resizable]]:
            # Images that are predicted one by one may be huge, so only batched ones are read ahead.
            pictures = read_each(self.read, (each.paths[0] for each in images), self.batch_size > 1)
            for input, image in zip(images, pictures, strict=True):
                if isinstance(image, UsageError):
                    reporter.warn(f"{image} Skipped.")
                    folder.stop_if_asked()
                elif isinstance(image, Picture):
                    if any(Blankness.of(image)):
                        names_by_warning[_SHOWS_LITTLE].append(input.paths[0].name)
                    yield input, image
                else:
                    with reporter.activity(f"rows of {input.paths[0].name}", image.size[1]) as advance_rows:
                        yield input, _Watched(image, advance_rows, folder.stop_if_asked)
                advance(1)

        with reporter.activity("predicting", len(images)) as advance:
            for input, labels, warnings in self.stream(readable(advance)):
                row, files = writer.outputs(input, labels, folder)
                if draw:
                    files = {**files, OVERLAY: jpeg(writer.overlay(self.read_for_overlay(input.paths[0]), labels))}
                folder.add(input, row, files)
                for warning in warnings:
                    names_by_warning[warning].append(input.paths[0].name)
        for warning, names in names_by_warning.items():
            reporter.warn(f"{counted(len(names), 'image')} ({some(names, 3)}): {warning}")

    def _write_videos(
        self,
        is_only_input: bool,
        writer: Writer,
        files: Mapping[str, FrameFile],
        track: bool,
        folder: OutputFolder,
        reporter: Reporter,
    ) -> None:
        predicted = functools.partial(self.frames, track=track, note=reporter.note)
        for input in (each for each in folder.due if each.video):
            try:
                write_video(input, predicted, writer, files, folder, reporter)
            except UnreadableVideo as error:
                if is_only_input:
                    raise
                reporter.warn(f"{error} Skipped.")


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
