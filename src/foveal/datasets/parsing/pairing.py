"""Which image a label belongs to. Where there is doubt, the files are named and nothing is paired."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from foveal.base.folders import IMAGE_SUFFIXES, FileFinder, folded, path_parts, shared_start
from foveal.base.grouping import grouped
from foveal.base.text import read_text
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.source import SEVERAL_SPLITS, Source
from foveal.datasets.splits import SPLITS, split_named

Key = Callable[[Path], Hashable]
Matches = list[tuple[list[Path], list[Path]]]

SHARED_STEM = "Images that share a name, so that their labels cannot be told apart, are skipped"
NO_IMAGE = "Labels with no image are skipped"
_UPLOAD_PREFIX = re.compile(r"^([0-9a-f]{8}(-|__))+")
_UPLOADS = "Labels are paired with images that lack the prefix that Label Studio gives to an upload."


def path_in(address: str) -> str:
    """The path in an image's address, which may be a URL, or a link to one of Label Studio's local files."""
    if "/?d=" in address:
        return unquote(address.partition("/?d=")[2])
    return unquote(urlsplit(address).path) if re.match(r"\w+://[^\[\]/]*/", address) else address


def _as_uploaded(stem: str) -> str:
    """What Label Studio leaves of a file's stem when that is uploaded."""
    return re.sub(r"[^-\w.]", "", folded(stem).strip().replace(" ", "_"))


def _without_upload_prefix(stem: str) -> str | None:
    """What follows the prefix that Label Studio puts before the name of an upload, if the stem has one."""
    rest, count = _UPLOAD_PREFIX.subn("", stem)
    return _as_uploaded(unquote(rest)) if count else None


def pair_by_name(
    source: Source, images: Sequence[Path], labels: Sequence[Path], loosely: bool = False
) -> dict[Path, Path]:
    """The label file of each image that has one of its own.

    Folders that mirror each other are paired first. Looser rules apply only to folders in which nothing
    has been paired, so a stray label never takes an image that merely lacks its own. With `loosely`, names
    may differ in all that the files of their folders have in common.
    """
    places: list[Key] = [
        lambda path: tuple(filter(None, map(layout.own_words, source.folders(path)))),
        source.split,
        lambda path: None,
    ]
    pairs: dict[Path, Path] = {}
    matched: set[Path] = set()
    for place in places:
        for match in (_match_stems, _match_words, _match_uploads, *[_match_differences] * loosely):
            taken = {path.parent for path in matched}
            free_images, free_labels = ([p for p in side if p.parent not in taken] for side in (images, labels))
            for photos, files in match(source, free_images, free_labels, place):
                if len({source.split(photos[0]), source.split(files[0])} - {None}) > 1:
                    continue
                matched.update(photos, files)
                photos = [photo for photo in photos if not source.is_outside(photo)] or photos  # an export's own copy
                if len(photos) > 1:
                    source.warn(SHARED_STEM, *photos)
                elif len(files) > 1:
                    source.warn("Images with several label files are skipped; keep one for each", *photos, *files)
                else:
                    pairs[photos[0]] = files[0]
    source.warn(NO_IMAGE, *(path for path in labels if path not in matched))
    return {image: pairs[image] for image in images if image in pairs}


def _match_stems(source: Source, images: list[Path], labels: list[Path], place: Key) -> Matches:
    """Match `0007.jpg` with `0007.png`, or with `0007_mask.png` if that is how the labels are named."""
    by_stem = grouped(images, lambda path: (place(path), folded(path.stem)))
    endings: Counter[str] = Counter()
    for path in labels:
        where, stem = place(path), folded(path.stem)
        endings.update(stem[cut:] for cut in range(1, len(stem) + 1) if (where, stem[:cut]) in by_stem)

    def is_suffix(ending: str) -> bool:
        common = sum(folded(path.stem).endswith(ending) for path in labels) > max(1, len(labels) / 2)
        # `img10` is not `img1` with a suffix.
        return not ending[0].isdigit() and (common or layout.role_in(ending) is not None)

    suffix = next((ending for ending, _ in endings.most_common(5) if ending and is_suffix(ending)), "")

    def image_key(label: Path) -> Hashable:
        exact = place(label), folded(label.stem)
        return exact if exact in by_stem else (exact[0], exact[1].removesuffix(suffix))

    if suffix:
        source.note(f'Label files add "{suffix}" to the names of their images.')
    return _matches(by_stem, grouped(labels, image_key))


def _match_words(source: Source, images: list[Path], labels: list[Path], place: Key) -> Matches:
    """Match `image_7.jpg` with `mask_7.png`, and `7_sat.jpg` with `7_mask.png`."""

    def key(path: Path) -> Hashable:
        return place(path), layout.own_words(path.stem)

    matches = _matches(grouped(images, key), grouped(labels, key))
    for photos, files in matches[:1]:
        source.note(f"Files are paired as {source.name(photos[0])} is with {source.name(files[0])}.")
    return matches


def _match_uploads(source: Source, images: list[Path], labels: list[Path], place: Key) -> Matches:
    """Match `my cat.jpg` with `3f9a01bc-my_cat.txt`."""
    if not (uploads := [path for path in labels if _without_upload_prefix(path.stem)]):
        return []
    by_stem = grouped(images, lambda path: (place(path), _as_uploaded(path.stem)))
    if matches := _matches(by_stem, grouped(uploads, lambda path: (place(path), _without_upload_prefix(path.stem)))):
        source.note(_UPLOADS)
    return matches


def _match_differences(source: Source, images: list[Path], labels: list[Path], place: Key) -> Matches:
    """Match `RGB_Vegas_img7.tif` with `buildings_Vegas_img7.geojson`, if most images find a file in that way."""

    def by_difference(paths: list[Path]) -> dict[Any, list[Path]]:
        keys: dict[Path, tuple[str, ...]] = {}
        for siblings in grouped(paths, lambda path: path.parent).values():
            names = [layout.words(path.stem) for path in siblings]
            start, end = shared_start(*names), shared_start(*map(reversed, names))
            keys |= {path: tuple(name[start : len(name) - end]) for path, name in zip(siblings, names, strict=True)}
        return grouped((path for path in paths if keys[path]), lambda path: (place(path), keys[path]))

    matches = _matches(by_difference(images), by_difference(labels))
    if sum(len(photos) for photos, _ in matches) <= len(images) / 2:
        return []
    source.note(f"Files are paired as {source.name(matches[0][0][0])} is with {source.name(matches[0][1][0])}.")
    return matches


def _matches(images: dict[Any, list[Path]], labels: dict[Any, list[Path]]) -> Matches:
    return [(images[key], labels[key]) for key in images if key in labels]


class ImageFinder:
    """Finds the image that a label file names. Splits and the layout of the data folder decide between namesakes."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.files = FileFinder(source.images, source.images_of(layout.Role.PHOTOS))
        self.folders = {path.parent for path in source.images}
        self._folder_names = {folded(folder.name) for folder in self.folders}
        self._splits = {source.split(path) for path in source.images} - {None}

    def find(self, written: str, label_file: Path, split: str | None) -> Path | None:
        """The one image that fits, or None with a warning."""
        found = self.candidates(written, label_file, split)
        if len(found) == 1:
            if Path(written).suffix.lower() in IMAGE_SUFFIXES - {found[0].suffix.lower()}:
                self.source.warn("Images are paired with labels that give them another extension", found[0])
            return found[0]
        if found:
            self.source.warn(SHARED_STEM, *found)
        else:
            self.source.warn(NO_IMAGE, f"{written} in {self.source.name(label_file)}")
        return None

    def candidates(self, written: str, label_file: Path, split: str | None) -> list[Path]:
        """The images that fit best. If the data folder has none, the path is followed as it was written."""
        parts = path_parts(written := path_in(written))
        folder = folded(parts[-2]) if len(parts) > 1 else None

        def fits(path: Path) -> bool:
            if folder in self._folder_names:
                return folded(path.parent.name) == folder
            return split not in self._splits or self.source.split(path) in (split, None)

        def rank(path: Path) -> tuple[int, ...]:
            folders = self.source.folders(path)
            return (
                self.source.split(path) == split,
                shared_start(folders, self.source.folders(label_file)),
                path.parent == label_file.parent,
                layout.role_of(folders) is layout.Role.PHOTOS,
                path.name == parts[-1],
                not self.source.is_outside(path),  # an export's own copy, before the image that it was made from
            )

        if found := self.files.find(written, fits, rank, any_extension=True):
            return found
        outside = Path(os.path.normpath(label_file.parent / written.replace("\\", "/")))
        if os.path.isfile(outside):  # noqa: PTH113, as it never raises
            return [outside]
        stem = Path(parts[-1]).stem if written.lower().endswith(tuple(IMAGE_SUFFIXES)) else "".join(parts[-1:])
        if found := list(filter(fits, self.uploaded_as(stem))):
            self.source.note(_UPLOADS)
        return found

    def uploaded_as(self, stem: str) -> list[Path]:
        """The images that Label Studio could have given this stem."""
        return self._by_upload.get(rest, []) if (rest := _without_upload_prefix(stem)) else []

    @functools.cached_property
    def _by_upload(self) -> dict[str, list[Path]]:
        return grouped(self.source.images_of(layout.Role.PHOTOS), lambda path: _as_uploaded(path.stem))


def splits_of(source: Source, images: Iterable[Path], challenge: str = "segmentation") -> dict[Path, str | None]:
    """The split of each image: that of its folder, or of the list, such as `val.txt`, that names it."""
    splits = {image: source.split(image) for image in images}
    if any(splits.values()):
        return splits
    lists = [path for path in source.files if path.suffix.lower() == ".txt" and split_named(path.stem)]
    # Pascal VOC has such lists in a folder for each of its challenges.
    lists = [path for path in lists if folded(path.parent.name) == challenge] or lists
    if not lists:
        return splits
    finder = ImageFinder(source)
    members = defaultdict[str | None, list[Path]](list)
    for path in lists:
        for line in filter(str.strip, read_text(path).splitlines()):
            # A line may go on to name the mask.
            found = finder.candidates(line, path, None) or finder.candidates(line.split()[0], path, None)
            members[split_named(path.stem)] += [image for image in found if image in splits]
    splits |= first_splits(source, members)
    unlisted = [image for image, split in splits.items() if split is None]
    source.warn(f"Images in no split list, such as {source.name(lists[0])}, count as train", *unlisted)
    return splits


def first_splits(source: Source, members: Mapping[Any, list[Path]]) -> dict[Path, str]:
    """The split of each image, given the images of each split."""
    splits: dict[Path, str] = {}
    for split in SPLITS:
        for image in members.get(split, []):
            if splits.setdefault(image, split) != split:
                source.warn(SEVERAL_SPLITS, image)
    return splits
