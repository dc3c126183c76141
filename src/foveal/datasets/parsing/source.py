"""A data folder while it is being read: its files, and what has been said about them."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from foveal.base.errors import Findings, UsageError
from foveal.base.folders import IMAGE_SUFFIXES, shared_start
from foveal.base.grouping import grouped
from foveal.datasets import LabelOptions, Need
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.layout import Role
from foveal.datasets.splits import SPLITS
from foveal.labels.labels import Skeleton

Parsed = TypeVar("Parsed")
SEVERAL_SPLITS = "Images listed in several splits are kept in the first of train, val and test"


@dataclass
class Source:
    root: Path
    files: list[Path]
    options: LabelOptions
    chosen: Path | None = None
    """The label file that the user named, in place of a folder."""
    need: Need | None = None
    box_file: Path | None = None
    """The first file of labels that turned out to have boxes and no masks at all."""

    def __post_init__(self) -> None:
        self.findings = Findings()
        self._concerns: dict[str, list[str]] = defaultdict(list)
        self._folders = functools.cache(lambda folder: Path(os.path.relpath(folder, self.root)).parts)
        self._split = functools.cache(layout.split_of)

    @property
    def needs_masks(self) -> bool:
        return self.need in (Need.PIXELS, Need.MASKS)

    def name(self, path: Path) -> str:
        return "/".join([*self.folders(path), path.name])

    def folders(self, path: Path) -> tuple[str, ...]:
        """The names of the folders between the root and a file."""
        return self._folders(path.parent)

    def is_outside(self, path: Path) -> bool:
        return self.folders(path)[:1] == ("..",)

    def split(self, path: Path) -> str | None:
        """The split that a file's folders name."""
        return self._split(self.folders(path))

    def split_of_labels(self, path: Path) -> str | None:
        """The split of a file that labels many images, which its own name may give."""
        return self.split(path) or layout.split_in(path.stem)

    def label_files(self, suffixes: Collection[str]) -> list[Path]:
        """The files to look for labels in."""
        candidates = [self.chosen] if self.chosen else self.files
        return [path for path in candidates if path.suffix.lower() in suffixes]

    @functools.cached_property
    def images(self) -> list[Path]:
        """Every image file, whether it is a photo or a mask."""
        return [path for path in self.files if path.suffix.lower() in IMAGE_SUFFIXES]

    def images_of(self, role: Role) -> list[Path]:
        return [path for path in self.images if self._roles[self.folders(path)] is role]

    @functools.cached_property
    def _roles(self) -> dict[tuple[str, ...], Role]:
        places = {self.folders(path) for path in self.images}
        # A folder that holds every image, such as `segmentation_v2`, does not tell them apart.
        shared = shared_start(*places)
        return {place: layout.role_of(place[shared:]) for place in places}

    def add(self, files: list[Path]) -> None:
        """Take in files from outside the root."""
        self.keep(list(dict.fromkeys([*self.files, *files])))

    def keep(self, files: list[Path]) -> None:
        """Go on with just these files."""
        self.files = files
        for stale in ("images", "_roles"):
            vars(self).pop(stale, None)

    def unmentioned(self, paths: Iterable[Path]) -> list[Path]:
        """Those of `paths` that no warning names."""
        mentioned = set().union(*self._concerns.values())
        return [path for path in paths if self.name(path) not in mentioned]

    def note(self, sentence: str) -> None:
        if sentence not in self.findings.notes:
            self.findings.notes.append(sentence)

    def warn(self, concern: str, *subjects: Path | str) -> None:
        """Raise a concern about files. All files with the same concern are counted and named in one warning."""
        self._concerns[concern] += [self.name(item) if isinstance(item, Path) else item for item in subjects]

    def subjects_of(self, concern: str) -> list[str]:
        return self._concerns.get(concern, [])

    def read_each(self, paths: Iterable[Path], read: Callable[["Source", Path], Parsed]) -> dict[Path, Parsed]:
        """Read label files of one image each. Those that fail are skipped, unless that leaves nothing."""
        results, failures = {}, []
        for path in paths:
            try:
                results[path] = read(self, path)
            except UsageError as error:
                failures.append(error)
                self.warn("Label files that cannot be read are skipped", str(error).rstrip("."))
        if failures and not any(results.values()):
            raise failures[0]
        return results

    def finish(
        self,
        format: str,
        classes: list[str],
        category_ids: dict[int, int],
        images: list[LabelledImage],
        photos: Iterable[Path] | None = None,
        skeletons: dict[int, Skeleton] | None = None,
    ) -> LabelledSet:
        """The result of reading, with a warning for those of `photos` that nothing has accounted for."""
        images = self._once_each(images)
        labelled = {image.files[0] for image in images}
        candidates = self.images_of(Role.PHOTOS) if photos is None else photos
        if self.chosen:  # the other folders belong to label files that were not asked for
            used = {image.files[0].parent for image in images}
            candidates = [path for path in candidates if path.parent in used]
        unlabelled = self.unmentioned(path for path in candidates if path not in labelled)
        self.warn("Images with no labels are skipped", *unlabelled)

        concerns = {concern: names for concern, names in self._concerns.items() if names}
        self.findings.facts["skipped"] = concerns
        for concern, names in concerns.items():
            self.findings.warnings.append(f"{concern} ({len(names):,}): {self.findings.some(dict.fromkeys(names))}.")
        has_masks = self.box_file is None
        return LabelledSet(self.root, format, classes, category_ids, images, self.findings, has_masks, skeletons or {})

    def require_images(self, labelled: LabelledSet) -> LabelledSet:
        if not labelled.images:
            summary = f"{self.chosen or self.root} has {labelled.format} labels, but no image to pair them with."
            fix = "Pass the folder that holds both the images and their labels, under matching names."
            raise UsageError("\n".join([summary, *self.findings.warnings, fix]))
        return labelled

    def _once_each(self, images: list[LabelledImage]) -> list[LabelledImage]:
        kept = []
        for name, rivals in grouped(images, lambda image: image.name).items():
            splits = [split for split in SPLITS if any(image.split == split for image in rivals)]
            if len(splits) > 1:
                self.warn(SEVERAL_SPLITS, name)
            first = [image for image in rivals if not splits or image.split == splits[0]]
            if len(first) == 1:
                kept += first
            else:
                where = " and ".join(dict.fromkeys(self.name(image.files[-1]) for image in first))
                self.warn(f"Images labelled twice, in {where}, are skipped; remove one set of labels", name)
        return kept
