"""A trained model, as `foveal.load` returns it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import nn
from torch.utils.data import Dataset

from foveal.data.findings import Findings
from foveal.data.folders import find_images
from foveal.data.images import ImageSource, UnreadableImage
from foveal.data.splits import split_named
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import RunFolder
from foveal.engine.hardware import Hardware, choose_device
from foveal.engine.task import Task
from foveal.engine.weights import read_weights
from foveal.engine.world import joined
from foveal.errors import UsageError, counted, some
from foveal.files import plain, write_text
from foveal.report.reporter import Reporter

Result = TypeVar("Result")
_MARK = ".foveal-predictions"


class Model(ABC, Generic[Result]):
    """Needs only the run's `model.json` and `model.safetensors`."""

    classes: list[str]
    module: nn.Module
    """The network, in eval mode."""
    _batch_size = 16
    _outputs: tuple[str, ...]
    """What `_write` puts in its folder."""

    def __init__(self, folder: Path, description: dict[str, Any], device: str = "auto") -> None:
        self._folder, self._hardware = RunFolder(folder), Hardware(choose_device(device))
        try:
            self.classes = description["classes"]
            self.module = self._build(description)
            self.module.load_state_dict(read_weights(self._folder.best))
        except (KeyError, TypeError, RuntimeError) as error:
            raise UsageError(
                f"{self._folder.description} does not describe {self._folder.best}: {str(error)[:200]}\n"
                "Copy both files from one run."
            ) from error
        self.module.to(self._hardware.device).eval().requires_grad_(False)

    def predict(self, images: ImageSource | Iterable[ImageSource]) -> list[Result]:
        """One result for each image: a path, a PIL image, or an array [H, W, 3]."""
        sources = [images] if isinstance(images, ImageSource) else images
        return [result for _, result in self._stream((source, self._read(source)) for source in sources)]

    def evaluate(self, data: str | Path, split: str | None = None, batch_size: int | None = None) -> dict[str, Any]:
        """The metrics of a whole split: `val` by default, or all of a folder that has no splits."""
        if split is not None and split != "all" and split_named(split) is None:
            raise UsageError(f"--split is train, val, test or all, not {split!r}.")
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"--batch-size must be at least 1, not {batch_size}.")
        with joined(self._hardware.device) as world, Reporter(silent=not world.is_main) as reporter:
            task, dataset, findings = self._labelled(Path(data), split and (split_named(split) or split))
            reporter.tell(findings)
            evaluator = Evaluator(task, self.module, self._hardware, world, reporter, batch_size or self._batch_size)
            counts = evaluator.counts(dataset)
        return plain({**task.score(counts), "samples": counts["samples"]})

    def write_predictions(self, inputs: str | Path | Sequence[str | Path], out: str | Path, draw: bool = False) -> int:
        """Predict for files and folders into the folder `out`. Returns how many images were read."""
        out = Path(out)
        paths = _images_in([Path(each) for each in ([inputs] if isinstance(inputs, str | Path) else inputs)], out)
        _claim(out, [*self._outputs, "overlays"] if draw else self._outputs)
        skipped: list[Path] = []
        with Reporter() as reporter, reporter.activity("predicting", len(paths)) as advance:

            def readable() -> Iterator[tuple[Path, Any]]:
                for path in paths:
                    try:
                        yield path, self._read(path)
                    except UnreadableImage as error:
                        reporter.warn(f"{error} Skipped.")
                        skipped.append(path)
                    advance(1)
                if len(skipped) == len(paths):
                    raise UsageError("None of the images could be read, so nothing was predicted.")

            stems = _output_stems(paths, reporter.warn if draw or "masks" in self._outputs else None)
            self._write(self._stream(readable()), stems, out, draw)
            if skipped:
                reporter.warn(f"{counted(len(skipped), 'unreadable image')} skipped.")
        return len(paths) - len(skipped)

    def _default_split(
        self, named: set[str | None], digests: Mapping[str, Callable[[], str | None]], findings: Findings
    ) -> str:
        """Data without splits is scored whole, unless the run trained on it: then only its held-out part is."""
        if named & {"train", "val"}:
            return "val"
        if "test" in named:
            raise UsageError("The data has only a test split. Pass --split test.")
        if self._was_trained_on(digests):
            return "val"
        findings.notes.append("The data has no splits, so all of it is scored.")
        return "all"

    def _was_trained_on(self, digests: Mapping[str, Callable[[], str | None]]) -> bool:
        recorded = self._folder.recorded_data()
        shared = [name for name in digests if name in recorded]
        return any(digests[name]() == recorded[name].partition(" ")[0] for name in shared[:20])

    @abstractmethod
    def _build(self, description: dict[str, Any]) -> nn.Module: ...

    @abstractmethod
    def _read(self, source: ImageSource) -> Any:
        """Decode an image for `_stream`."""

    @abstractmethod
    def _stream(self, images: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Result]]:
        """Results for pairs of a key and a decoded image, holding few in memory at once."""

    @abstractmethod
    def _labelled(self, data: Path, split: str | None) -> tuple[Task, Dataset[Any], Findings]: ...

    @abstractmethod
    def _write(self, results: Iterable[tuple[Path, Result]], stems: dict[Path, str], out: Path, draw: bool) -> None: ...


def _images_in(inputs: list[Path], out: Path) -> list[Path]:
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out {out} is a file. Name a folder.")
    paths: list[Path] = []
    for source in inputs:
        if not source.exists():
            raise UsageError(f"{source} does not exist.")
        if source.is_dir() and out.resolve().is_relative_to(source.resolve()) and source.resolve() != Path.cwd():
            raise UsageError(f"--out {out} is inside {source}, which is only ever read. Name a folder outside it.")
        found = find_images(source) if source.is_dir() else [source]
        earlier = [out.resolve() / name for name in ("masks", "overlays") if source.is_dir() and (out / _MARK).exists()]
        paths += [path for path in found if path.resolve().parent not in earlier]
    if not paths:
        raise UsageError(f"There are no images in {some(inputs)}.")
    return list(dict.fromkeys(paths))


def _claim(out: Path, outputs: Sequence[str]) -> None:
    """Predictions replace only earlier predictions. People's own labels have the very same file names."""
    if not (out / _MARK).exists():
        if taken := [name for name in outputs if (out / name).exists()]:
            raise UsageError(f"--out {out} holds {some(taken)}, which foveal predict did not write. Name a new folder.")
        write_text(out / _MARK, "foveal predict may replace its outputs in this folder.\n")


def _output_stems(paths: list[Path], warn: Callable[[str], None] | None) -> dict[Path, str]:
    """Each image's stem, numbered where several share one, in any letter case."""
    stems: dict[Path, str] = {}
    natural, taken = {path.stem.casefold() for path in paths}, set[str]()
    for path in paths:
        stem, number = path.stem, 1
        while stem.casefold() in taken or (number > 1 and stem.casefold() in natural):
            number += 1
            stem = f"{path.stem}-{number}"
        if number > 1 and warn:
            warn(f"{path} has the stem of another image, so its output is named {stem}.")
        stems[path] = stem
        taken.add(stem.casefold())
    return stems
