"""Finding the files that people meant, among those that their tools left beside them."""

import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from foveal.base.grouping import grouped

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"}
    | {".dcm", ".dicom", ".heic", ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".pnm", ".ppm"}
)
VIDEO_SUFFIXES = frozenset(
    {".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".ts", ".webm", ".wmv"}
    | {".3gp", ".asf", ".h264", ".h265", ".hevc", ".m2ts", ".mjpeg", ".mjpg", ".mts", ".mxf", ".y4m"}
)
PREDICTIONS_MARK = ".foveal-predictions"
"""The file that marks a folder of predictions of format 1. It says that `predict` wrote there, but not what."""
PREDICTIONS_RECORD = ".foveal-predictions.db"
"""The file in which `predict` records what it has written into its folder."""
_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"})


def is_litter(name: str) -> bool:
    """Whether a name is hidden, or is one that Finder, Explorer, Jupyter or a network drive leaves behind."""
    return name.startswith(".") or name.lower() in _LITTER


def natural_key(name: str) -> tuple[list[tuple[int, str]], str]:
    """A key that sorts `img2` before `img10`, the same way on every system."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [(int(part), "") if at % 2 else (-1, part) for at, part in enumerate(parts)], name


def children(folder: Path) -> list[Path]:
    """The entries of a folder without its litter, in natural order."""
    names = (entry.name for entry in folder.iterdir() if not is_litter(entry.name))
    return [folder / name for name in sorted(names, key=natural_key)]


def names_below(folder: Path, suffixes: Collection[str] | None = None) -> Iterator[str]:
    """Every file below `folder` with one of `suffixes` (in any letter case), following links but not loops.

    The overlays of a predictions folder are left out: they have the names of the photos, and would pass for them.
    """

    def visit(current: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(current)) in above:
            return
        with os.scandir(current) as listing:
            entries = [entry for entry in listing if not is_litter(entry.name) and not _is_overlays(entry)]
        for entry in sorted(entries, key=lambda each: natural_key(each.name)):
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112 (it never raises)
                yield from visit(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif suffixes is None or entry.name[entry.name.rfind(".") :].lower() in suffixes:
                yield prefix + entry.name

    return visit(str(folder), "", frozenset())


def _is_overlays(entry: os.DirEntry[str]) -> bool:
    return entry.name == "overlays" and Path(entry.path).with_name(PREDICTIONS_RECORD).exists()


def walk(folder: Path, suffixes: Collection[str] | None = None) -> Iterator[Path]:
    """The paths of the files that `names_below` finds."""
    return map(folder.joinpath, names_below(folder, suffixes))


def find_images(folder: Path) -> list[Path]:
    return list(walk(folder, IMAGE_SUFFIXES))


def folded(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def path_parts(written: str) -> list[str]:
    """The folders and the name of a path that was written on any system."""
    return [part for part in written.strip().replace("\\", "/").split("/") if part not in ("", ".")]


def shared_start(*places: Iterable[str]) -> int:
    """How many leading names all of `places` have in common."""
    levels = zip(*places, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def shared_folders(path: Path, parts: Sequence[str]) -> int:
    """How many folders directly above the file's name are the same in `path` and in the `parts` of a written path."""
    return shared_start(map(folded, reversed(path.absolute().parts[:-1])), map(folded, reversed(parts[:-1])))


class FileFinder:
    """Finds the file that a name means, though it was written on another machine or in another letter case."""

    def __init__(self, paths: Sequence[Path], photos: Sequence[Path] | None = None) -> None:
        """Only `photos`, which by default are all `paths`, are also found without their extensions."""
        self._by_name = grouped(paths, lambda path: folded(path.name))
        self._by_stem = grouped(paths if photos is None else photos, lambda path: folded(path.stem))

    def with_stem(self, stem: str) -> list[Path]:
        return self._by_stem.get(folded(stem), [])

    def find(
        self,
        written: str,
        fits: Callable[[Path], bool] = lambda path: True,
        rank: Callable[[Path], tuple[int, ...]] = lambda path: (),
        any_extension: bool = False,
    ) -> list[Path]:
        """The files that have the written name, and that `fits` allows. More than one is a tie.

        Only those are kept that have the most of the written folders, and of those, the highest `rank`.
        """
        parts = path_parts(written)
        name = folded(parts[-1]) if parts else ""
        named = self._by_name.get(name) or self._by_name.get(unquote(name)) or self.with_stem(name)
        if any_extension and not named:
            named = self.with_stem(Path(name).stem)
        if len(named := list(filter(fits, named))) < 2:
            return named
        by_merit = grouped(named, lambda path: (shared_folders(path, parts), rank(path)))
        return by_merit[max(by_merit)]
