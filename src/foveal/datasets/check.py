"""Reading every image and its labels once, to split the data and to find what is wrong with it."""

import copy
import dataclasses
import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveal.base.checksums import short_digest
from foveal.base.contrast import Contrast
from foveal.base.errors import Findings, UsageError
from foveal.base.images import decode, opened, upright_size
from foveal.base.pictures import Blankness
from foveal.base.reading import read_each
from foveal.datasets import BOXED, BandOptions, Need
from foveal.datasets.bands import contrast_of
from foveal.datasets.boxed import Boxed, Screening, screen
from foveal.datasets.dataset import ImageCache, LabelledImage, LabelledSet, decoded_side
from foveal.datasets.diagnosis import diagnose
from foveal.datasets.leaks import SplitPolicy, assign_splits
from foveal.datasets.near_copies import DECODED_SIDE, thumbnail
from foveal.datasets.splits import (
    NO_HISTORY,
    SPLITS,
    FingerprintEntry,
    History,
    ImageDescriptor,
    hold_out_by_class,
    interleave,
    rarest_classes,
)
from foveal.labels import masks
from foveal.labels.masks import Size

_FEWEST_OF_A_STRATUM = 2
"""However short the time is, this many images are read for each split, or for each class in each split."""


@dataclass(frozen=True, eq=False)
class Summary:
    """What the check keeps of an image that it could read. One with classes of its own has no counts."""

    size: Size
    descriptor: ImageDescriptor
    content: str
    """A digest that duplicates share: of the pixels where all were decoded, and else of the file."""
    labels: str
    """The names of its classes, joined, or else a digest that changes with the image or with its labels."""
    pixels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The number of pixels [C] of each class."""
    void: int = 0
    objects: Sequence[tuple[int, int]] = ()
    """The class and the area of each object that is not a crowd. Where boxes are needed, it is the box's area."""
    crowds: int = 0
    empty_objects: int = 0
    boxes: Screening | None = None
    """Where boxes are needed, all that the labels have, with their faults."""
    may_be_turned: bool = False
    """Whether it has an EXIF quarter turn, and boxes whose file does not show which way up they were drawn."""
    blankness: Blankness = field(default_factory=Blankness)


@dataclass
class CheckedSet:
    """The images of some splits that can be used, and what the check found."""

    data: LabelledSet
    need: Need
    asked: Sequence[str]
    """The splits that were asked for."""
    usable: dict[LabelledImage, Summary]
    """The images that could be read, each with its final split."""
    failures: dict[LabelledImage, UsageError]
    findings: Findings
    read: int
    """How many images were read. As `limit`, it repeats the sample that a `TimeLimit` gave."""
    total: int
    """How many images there were to read."""
    contrast: Contrast

    @property
    def images(self) -> list[LabelledImage]:
        return list(self.usable)

    @functools.cached_property
    def splits(self) -> dict[str, list[LabelledImage]]:
        """The images of each split that was asked for. A list may be empty."""
        return {split: [image for image in self.usable if image.split == split] for split in self.asked}

    @property
    def classes(self) -> list[str]:
        """The classes that a model learns. A classifier has only those of the train split, and a detector no ground."""
        if self.need in BOXED:
            return [self.data.classes[at] for at in sorted(self.data.category_ids)]
        return list(+self.count("images", "train")) if self.need is Need.CLASSES else self.data.classes

    @property
    def screenings(self) -> dict[LabelledImage, Screening]:
        """The boxes of each usable image, if boxes are needed."""
        return {image: summary.boxes for image, summary in self.usable.items() if summary.boxes}

    def count(self, unit: str, split: str) -> Counter[str]:
        """How many "images", "pixels" or "objects" each class has in a split, in the order of the classes."""
        images, classes = self.splits.get(split, []), self.data.classes
        summaries = [self.usable[image] for image in images]
        if unit == "pixels":
            pixels = sum((summary.pixels for summary in summaries), np.zeros(len(classes), np.int64))
            return Counter(dict(zip(classes, pixels.tolist(), strict=True)))
        objects = (classes[class_id] for summary in summaries for class_id, _ in summary.objects)
        whole = (name for image in images for name in image.class_names or ())
        found = Counter(objects if unit == "objects" else whole)
        return Counter({name: found[name] for name in classes})

    def images_showing(self, split: str) -> Counter[str]:
        """In how many images of a split each class is."""
        return Counter(name for image in self.splits.get(split, []) for name in self.classes_in(image))

    def classes_in(self, image: LabelledImage) -> list[str]:
        """The classes that a usable image has: as a whole, in its pixels or in its objects."""
        summary = self.usable[image]
        found = {*np.flatnonzero(summary.pixels).tolist(), *(class_id for class_id, _ in summary.objects)}
        return list(image.class_names or (self.data.classes[at] for at in sorted(found)))

    def descriptors(self, split: str) -> list[ImageDescriptor]:
        return [self.usable[image].descriptor for image in self.splits[split]]

    def fingerprint(self) -> dict[str, str]:
        """The items of a run's `data.json`."""
        return {
            image.name: str(FingerprintEntry(summary.descriptor.digest, image.split, summary.labels))
            for image, summary in self.usable.items()
        }


class TimeLimit(NamedTuple):
    """How long the check may read. It then stops at a sample of each split."""

    seconds: float
    agree: Callable[[int], int] = int
    """Takes how many images this process has read by then, and gives the number that all processes are to use."""


class Fitting(NamedTuple):
    """What a contrast is fitted with, where no model dictates one."""

    options: BandOptions = BandOptions()
    earlier: Contrast | None = None
    """That of the model which training starts from."""

    def on(self, images: Sequence[LabelledImage], findings: Findings) -> Contrast:
        train = [image for image in images if image.split == "train"] or images
        order = interleave([image.name for image in train], rarest_classes([image.class_names for image in train]))
        return contrast_of((train[at].opened for at in order), findings, self.options, self.earlier)


_FITTED = Fitting()


def check_labelled(
    data: LabelledSet,
    need: Need,
    *,
    by_class: bool = True,
    splits: Sequence[str] = SPLITS,
    policy: SplitPolicy | None = None,
    history: History = NO_HISTORY,
    limit: int | None = None,
    time_limit: TimeLimit | None = None,
    cache: ImageCache | None = None,
    contrast: Contrast | Fitting = _FITTED,
) -> CheckedSet:
    """Read the images of `splits`, or a stable sample of them, and no others unless val must be chosen among them.

    Without a `policy`, a val split is held out where the data has none. Without `by_class`, as for a model that knows
    no classes, rare and missing ones are no concern. Images that have a class of their own are decoded into `cache`.
    """
    findings = copy.deepcopy(data.findings)
    images = [dataclasses.replace(image, split=image.split or "train") for image in data.images]
    if policy is None and _needs_hold_out(images, need, splits):
        images = _provisionally_split(images, findings)
        policy = SplitPolicy.HOLD_OUT
    to_read = {*splits, "train", "val"} if policy is SplitPolicy.HOLD_OUT else splits
    first = contrast if isinstance(contrast, Contrast) else contrast.on(images, Findings())
    wanted = [dataclasses.replace(image, contrast=first) for image in images if image.split in to_read]
    if need is Need.CLASSES:
        summarise = functools.partial(_summarise_whole, cache or ImageCache(decoded_side(None)))
    else:
        summarise = functools.partial(_summarise_boxes if need in BOXED else _summarise_regions, len(data.classes))
    results = _read_sample(wanted, summarise, limit, time_limit)
    if limit and len(results) < len(wanted):
        findings.notes.append(f"To save time, a sample of {len(results):,} of the {len(wanted):,} images is used.")

    # A classifier takes its images in the order of reading, so that the first few hold every class.
    order = results if need is Need.CLASSES else wanted
    distinct = {(image.files[0], image.name, image.label, image.split): image for image in order}.values()
    summaries = {image: each for image in distinct if isinstance(each := results.get(image), Summary)}
    descriptors = {image: summary.descriptor for image, summary in summaries.items()}
    assigned = assign_splits(descriptors, policy or SplitPolicy.GIVEN, history, findings)
    # Images have moved between the splits since, or been left out. The contrast is that of what is trained on.
    final = contrast.on(assigned, findings) if isinstance(contrast, Fitting) and first.bands else first
    if cache and final != first:
        cache.clear()
    assigned = [dataclasses.replace(image, contrast=final) for image in assigned]
    usable = [each for each in zip(assigned, summaries.values(), strict=True) if each[0].split in splits]
    if need is not Need.CLASSES:
        usable.sort(key=lambda each: splits.index(each[0].split))
    failures = {image: result for image, result in results.items() if isinstance(result, UsageError)}
    checked = CheckedSet(data, need, splits, dict(usable), failures, findings, len(results), len(wanted), final)
    diagnose(checked, by_class)
    return checked


def split_by_names(images: Sequence[LabelledImage]) -> list[str]:
    """The split of each image if a fifth of each class is held out, going by names and not yet by near copies."""
    has_classes = any(image.class_names for image in images)
    keys = _names_of_first_copies(images) if has_classes else [image.name for image in images]
    held = hold_out_by_class(keys, [image.class_names for image in images])
    return ["val" if at in held else "train" for at in range(len(images))]


def _names_of_first_copies(images: Sequence[LabelledImage]) -> list[str]:
    """For each image, the name of the first with the same bytes. Only files that share their size are read."""
    sizes = [image.files[0].stat().st_size if image.files[0].is_file() else 0 for image in images]
    sharing = Counter(sizes)
    first: dict[str, str] = {}
    return [
        first.setdefault(image.digest() or image.name, image.name) if size and sharing[size] > 1 else image.name
        for image, size in zip(images, sizes, strict=True)
    ]


def _needs_hold_out(images: list[LabelledImage], need: Need, splits: Sequence[str]) -> bool:
    """Whether val must be chosen. Masks in a val split alone are divided too; a classifier refuses such data."""
    required = {"val"} if need is Need.CLASSES else {"train", "val"}
    return not required <= {image.split for image in images} and bool({"train", "val"} & set(splits))


def _provisionally_split(images: list[LabelledImage], findings: Findings) -> list[LabelledImage]:
    """A first division, before near copies are known. It sets the order of reading, and so what a sample holds."""
    pool = [image for image in images if image.split != "test"]
    if any(image.split == "val" for image in pool):
        findings.warnings.append(
            "There is no train split, so the val images are trained on, and scores on them mean little. "
            "Add a train split."
        )
    splits = dict(zip(pool, split_by_names(pool), strict=True))
    return [dataclasses.replace(image, split=splits.get(image, "test")) for image in images]


def _read_sample(
    images: list[LabelledImage],
    summarise: Callable[[LabelledImage], Summary],
    limit: int | None,
    time_limit: TimeLimit | None,
) -> dict[LabelledImage, Summary | UsageError]:
    """Read in an order in which every prefix is a stratified sample, so that it is fine to stop anywhere."""
    rarest = rarest_classes([image.class_names for image in images])
    strata = [(image.split, name) for image, name in zip(images, rarest, strict=True)]
    queue = [images[at] for at in interleave([image.name for image in images], strata)]
    fewest = len(set(strata))  # no split or class is ever left out
    count = max(limit, fewest) if limit else len(queue)
    results: list[Summary | UsageError] = []
    if time_limit:
        deadline = time.monotonic() + time_limit.seconds
        lacking = {image.split for image in queue}
        with closing(read_each(summarise, queue[:count])) as stream:
            for image, result in zip(queue, stream, strict=False):
                results.append(result)
                if isinstance(result, Summary):
                    lacking.discard(image.split)
                if time.monotonic() > deadline and len(results) >= _FEWEST_OF_A_STRATUM * fewest and not lacking:
                    break
        count = time_limit.agree(len(results))
    results += read_each(summarise, queue[len(results) : count])
    return dict(zip(queue[:count], results, strict=False))


def _summarise_whole(cache: ImageCache, image: LabelledImage) -> Summary:
    """Summarise an image that has classes of its own, and keep its pixels for training."""
    content = image.read_bytes()
    with opened(image.files[0], content) as stored:
        size = upright_size(stored)
        decoded = decode(stored, cache.short_side, image.contrast)
    pixels = np.asarray(decoded)
    cache.put(image, pixels)
    descriptor = ImageDescriptor(image.name, short_digest(content), thumbnail(decoded))
    return Summary(size, descriptor, short_digest(pixels.tobytes()), image.label or "", blankness=Blankness.of(decoded))


def look_at(image: LabelledImage) -> tuple[bytes, Size, ImageDescriptor, Blankness]:
    """The file, the size, the descriptor and the blankness of an image that can be decoded."""
    content = image.read_bytes()
    with opened(image.files[0], content) as stored:
        size = upright_size(stored)
        if isinstance(stored, Image.Image):
            stored.draft(None, (DECODED_SIDE, DECODED_SIDE))  # a JPEG shows its damage at an eighth of its size too
        picture = decode(stored, None, image.contrast)
    return content, size, ImageDescriptor(image.name, short_digest(content), thumbnail(picture)), Blankness.of(picture)


def _summarise_boxes(classes: int, image: LabelledImage) -> Summary:
    """Summarise an image of which only the boxes and any keypoints count."""
    assert isinstance(image.labels_for, Boxed), "the data was read with the same need"
    content, size, descriptor, blankness = look_at(image)
    with opened(image.files[0], content) as stored:
        is_turned = stored.size != size
    labels = image.labels_for.as_written(size)
    found = screen(labels.objects, size, image.labels_for)
    rows = found.rows[found.usable]
    single = found.usable & ~found.crowd
    areas = found.areas[single].round().clip(min=1).astype(int)
    return Summary(
        size,
        descriptor,
        content=descriptor.digest,
        labels=short_digest(descriptor.digest.encode() + rows.astype("<f4").tobytes()),
        pixels=np.zeros(classes, np.int64),
        objects=list(zip(found.class_id[single].tolist(), areas.tolist(), strict=True)),
        crowds=len(rows) - len(areas),
        empty_objects=labels.empty_objects,
        blankness=blankness,
        boxes=found,
        may_be_turned=is_turned and len(rows) > 0 and not image.labels_for.knows_size,
    )


def _summarise_regions(classes: int, image: LabelledImage) -> Summary:
    """Summarise an image whose labels are masks or polygons."""
    content, size, descriptor, blankness = look_at(image)
    labels = image.labels_for(size)

    # Counting and hashing the runs of one class, not the pixels, is several times quicker.
    flat = labels.class_map.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    values = flat[starts]
    lengths = np.diff(starts, append=flat.size)
    counts = np.bincount(values + 1, lengths, classes + 1).astype(np.int64)  # VOID comes first
    runs = values.astype("<i2").tobytes() + lengths.astype("<i8").tobytes()
    regions = "".join(f" {each.class_id} {each.crowd} {each.rle['counts']}" for each in labels.objects)

    objects = [(each.class_id, masks.area(each.rle)) for each in labels.objects if not each.crowd]
    return Summary(
        size,
        descriptor,
        content=descriptor.digest,
        labels=short_digest(content + runs + regions.encode()),
        pixels=counts[1:],
        void=int(counts[0]),
        objects=objects,
        crowds=len(labels.objects) - len(objects),
        empty_objects=labels.empty_objects,
        blankness=blankness,
    )
