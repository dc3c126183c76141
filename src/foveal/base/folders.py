"""Finding the files that people meant, among those that their tools left beside them."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"}
    | {".jp2", ".pbm", ".pgm", ".pnm", ".ppm"}
    # Pillow cannot decode these, but they are photos: named as unreadable, not passed over.
    | {".heic", ".heif"}
)
_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"})


def is_litter(name: str) -> bool:
    """Hidden files and folders, and what Finder, Explorer, Jupyter and network drives leave behind."""
    return name.startswith(".") or name.lower() in _LITTER


def natural_key(name: str) -> tuple[list[tuple[int, str]], str]:
    """Sorts `img2` before `img10`, the same way on every system."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [(int(part), "") if at % 2 else (-1, part) for at, part in enumerate(parts)], name


def children(folder: Path) -> list[Path]:
    """The entries of a folder without its litter, in natural order."""
    names = (entry.name for entry in folder.iterdir() if not is_litter(entry.name))
    return [folder / name for name in sorted(names, key=natural_key)]


def names_below(folder: Path, suffixes: Collection[str] | None = None) -> Iterator[str]:
    """Every file below `folder` with one of `suffixes` (in any letter case), following links but not loops."""

    def visit(current: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(current)) in above:
            return
        with os.scandir(current) as listing:
            entries = [entry for entry in listing if not is_litter(entry.name)]
        for entry in sorted(entries, key=lambda each: natural_key(each.name)):
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112 (it never raises)
                yield from visit(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif suffixes is None or entry.name[entry.name.rfind(".") :].lower() in suffixes:
                yield prefix + entry.name

    return visit(str(folder), "", frozenset())


def walk(folder: Path, suffixes: Collection[str] | None = None) -> Iterator[Path]:
    """`names_below` as paths."""
    return map(folder.joinpath, names_below(folder, suffixes))


def find_images(folder: Path) -> list[Path]:
    return list(walk(folder, IMAGE_SUFFIXES))
