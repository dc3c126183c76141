"""Images and frames of videos that have no labels, without those that would leak a held-out image into training."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from foveal.base.errors import Findings, UsageError, counted
from foveal.base.folders import IMAGE_SUFFIXES, VIDEO_SUFFIXES, walk
from foveal.base.images import page_named, pages_of
from foveal.base.reading import read_each
from foveal.base.video import UnreadableVideo, distinct_frames
from foveal.datasets.check import CheckedSet, look_at
from foveal.datasets.dataset import LabelledImage, shuffled
from foveal.datasets.near_copies import connected, find_groups
from foveal.datasets.splits import FingerprintEntry, ImageDescriptor, interleave
from foveal.labels.labels import Labels

_MOST_FRAMES = 2000
"""Frames are held in memory as JPEGs, and so many of full HD take about half a gigabyte."""
_JPEG_QUALITY = 92


@dataclass(frozen=True)
class Unlabelled:
    descriptors: dict[LabelledImage, ImageDescriptor] = field(default_factory=dict)
    """The images to train on, in an order in which every prefix is a fair sample."""
    findings: Findings = field(default_factory=Findings)

    def fingerprint(self) -> dict[str, str]:
        return {each.name: str(FingerprintEntry(each.digest, "train", "")) for each in self.descriptors.values()}


@dataclass(frozen=True)
class _Held:
    """An image's `extract`, where the image is in memory."""

    content: bytes

    def __call__(self, path: Path) -> bytes:
        return self.content


def read_unlabelled(source: Path, labelled: CheckedSet, limit: int) -> Unlabelled:
    """Up to `limit` images from a video, or from a folder of images and videos, that `labelled` does not have."""
    if not source.exists():
        raise UsageError(f"--unlabelled {source} does not exist. Name a video, or a folder of images or videos.")
    found = list(walk(source, IMAGE_SUFFIXES | VIDEO_SUFFIXES)) if source.is_dir() else [source]
    if not found:
        raise UsageError(f"--unlabelled {source} holds no images and no videos.")
    findings = Findings()
    own_files = {_stack_of(path).resolve() for image in labelled.data.images for path in image.files}
    new = [path for path in found if path.resolve() not in own_files]
    images = _sample_of(new, source if source.is_dir() else source.parent, labelled, limit, findings)

    distinct: dict[str, tuple[LabelledImage, ImageDescriptor]] = {}
    for image, descriptor in zip(images, read_each(lambda each: look_at(each)[2], images), strict=True):
        if isinstance(descriptor, UsageError):
            findings.warnings.append(f"{descriptor} Skipped.")
        else:
            distinct.setdefault(descriptor.digest, (image, descriptor))
    for descriptor in labelled.descriptors("train"):
        distinct.pop(descriptor.digest, None)
    candidates = list(distinct.values())
    leaked = _grouped_with([descriptor for _, descriptor in candidates], _held_out(labelled))
    if leaked:
        copies = counted(len(leaked), "unlabelled image")
        findings.notes.append(f"Left out {copies} that are near copies of val or test images, or from the same clips.")
    usable = dict(pair for at, pair in enumerate(candidates) if at not in leaked)
    if not usable:
        findings.warnings.append(f"--unlabelled {source} has no usable image that the labelled data lacks.")
    return Unlabelled(usable, findings)


def _stack_of(path: Path) -> Path:
    return page[0] if (page := page_named(path)) else path


def _held_out(labelled: CheckedSet) -> list[ImageDescriptor]:
    """All val and test images. Of those that the check has not read, only the pixels are looked at."""
    read = {image.name for image in labelled.usable}
    unread = (each for each in labelled.data.images if each.split in ("val", "test") and each.name not in read)
    others = read_each(lambda each: look_at(replace(each, contrast=labelled.contrast))[2], unread)
    # What cannot be read cannot be scored either, so it needs no guarding.
    return labelled.descriptors("val") + [each for each in others if isinstance(each, ImageDescriptor)]


def _sample_of(
    paths: Sequence[Path], root: Path, labelled: CheckedSet, limit: int, findings: Findings
) -> list[LabelledImage]:
    """Videos get what the images leave of the `limit`, and at least half of it."""

    def image(path: Path, extract: _Held | None = None) -> LabelledImage:
        name = f"unlabelled/{path.relative_to(root).as_posix()}"
        return LabelledImage(name, "train", (path,), Labels, extract, contrast=labelled.contrast)

    videos = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    stills = (path for path in paths if path.suffix.lower() not in VIDEO_SUFFIXES)
    images = [image(page) for path in stills for page in pages_of(path, labelled.contrast)]
    wanted = min(_MOST_FRAMES, max(limit - len(images), math.ceil(limit / 2)))
    frames = [
        image(video / f"{number}.jpg", _Held(content))
        for video in [videos[at] for at in interleave([each.name for each in videos])[:wanted]]
        for number, content in _frames_of(video, max(1, wanted // len(videos)), findings)
    ]
    if len(images) + len(frames) > limit:
        taken = f"{limit - len(frames):,} of the {len(images):,} unlabelled images"
        findings.notes.append(f"Using a sample of {taken}. To use more, pass --max-unlabelled.")
    sample = shuffled(images)[: limit - len(frames)]
    return shuffled(sample + frames)


def _frames_of(video: Path, count: int, findings: Findings) -> Iterator[tuple[int, bytes]]:
    try:
        for frame in distinct_frames(video, count, findings.warnings.append):
            frame.image.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
            yield frame.number, file.getvalue()
    except UnreadableVideo as error:
        findings.warnings.append(f"{error} Skipped.")


def _grouped_with(images: list[ImageDescriptor], held_out: list[ImageDescriptor]) -> set[int]:
    """The positions of those `images` that are in one group of near copies with a held-out image."""
    if not (images and held_out):
        return set()
    both = images + held_out
    digests = {each.digest for each in held_out}
    groups = connected(len(both), find_groups(both, range(len(both))))
    tainted = (members for members in groups if any(both[at].digest in digests for at in members))
    return {at for members in tainted for at in members if at < len(images)}
