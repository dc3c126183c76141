"""What `predict` reads, and where it may write."""

from collections.abc import Callable, Sequence
from pathlib import Path

from foveal.data.folders import find_images
from foveal.errors import UsageError, some
from foveal.files import write_text

Inputs = str | Path | Sequence[str | Path]
_MARK = ".foveal-predictions"


def images_in(inputs: Inputs, out: Path) -> list[Path]:
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    if not inputs:
        raise UsageError("INPUT is needed: image files, or folders to search for them.")
    paths: list[Path] = []
    for source in map(Path, inputs):
        if not source.exists():
            raise UsageError(f"{source} does not exist.")
        if source.is_dir() and out.resolve().is_relative_to(source.resolve()) and source.resolve() != Path.cwd():
            raise UsageError(f"--out {out} is inside {source}, which is only ever read. Name a folder outside it.")
        found = find_images(source) if source.is_dir() else [source]
        earlier = [out.resolve() / name for name in ("masks", "overlays") if source.is_dir() and (out / _MARK).exists()]
        paths += [path for path in found if not earlier or path.resolve().parent not in earlier]
    if not paths:
        raise UsageError(f"There are no images in {some(inputs)}.")
    return list(dict.fromkeys(paths))


def claim(out: Path, outputs: Sequence[str]) -> None:
    """Predictions replace only earlier predictions. People's own labels have the very same file names."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out {out} is a file. Name a folder.")
    if not (out / _MARK).exists():
        if taken := [name for name in outputs if (out / name).exists()]:
            raise UsageError(f"--out {out} holds {some(taken)}, which foveal predict did not write. Name a new folder.")
        write_text(out / _MARK, "foveal predict may replace its outputs in this folder.\n")


def is_prediction(path: Path) -> bool:
    """Whether `predict` wrote this file."""
    return any((folder / _MARK).exists() for folder in path.parents[: 1 + (path.parent.name == "masks")])


def output_stems(paths: list[Path], warn: Callable[[str], None] | None) -> dict[Path, str]:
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
