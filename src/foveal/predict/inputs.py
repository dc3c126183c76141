"""Which files `predict` reads, and which are its own outputs."""

from collections.abc import Sequence
from pathlib import Path

from foveal.base.errors import UsageError, some
from foveal.base.folders import PREDICTIONS_MARK, find_images
from foveal.predict.output_record import RECORD, is_recorded

Inputs = str | Path | Sequence[str | Path]


def images_in(inputs: Inputs, out: Path) -> list[Path]:
    """Each image once, however many of the `inputs` lead to it."""
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    if not inputs:
        raise UsageError("INPUT is needed: image files, or folders to search for them.")
    is_used = (out / RECORD).exists() or (out / PREDICTIONS_MARK).exists()
    earlier = [out.resolve() / name for name in ("masks", "overlays") if is_used]
    paths: list[Path] = []
    for source in map(Path, inputs):
        if not source.exists():
            raise UsageError(f"{source} does not exist.")
        if not source.is_dir():
            paths.append(source)
        elif out.resolve().is_relative_to(source.resolve()) and source.resolve() != Path.cwd():
            raise UsageError(f"--out {out} is inside {source}, which is only ever read. Name a folder outside it.")
        else:
            paths += [path for path in find_images(source) if not earlier or path.parent.resolve() not in earlier]
    if not paths:
        raise UsageError(f"There are no images in {some(inputs)}.")
    return list({located(path): path for path in paths}.values())


def located(path: Path) -> Path:
    """The path that holds from any working folder. A file that is a link keeps its own name."""
    return path.parent.resolve() / path.name


def is_prediction(path: Path) -> bool:
    """Whether `predict` wrote this file."""
    return any(
        (folder / PREDICTIONS_MARK).exists() or is_recorded(folder, path.relative_to(folder).as_posix())
        for folder in path.parents[: 1 + (path.parent.name == "masks")]
    )
