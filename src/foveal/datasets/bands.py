"""Choosing one contrast for a set of images, from a sample of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveal.base.contrast import MOST_CHANNELS, PHOTOS, Contrast
from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.images import Stored, read_samples
from foveal.base.reading import read_each
from foveal.base.samples import DeepImage, Samples, is_deep
from foveal.datasets import BandOptions

Opener = Callable[[], AbstractContextManager[Stored]]

_VOTERS = 24
"""So many images decide which kind the set is of."""
_FEWEST_IMAGES = 8
_MOST_IMAGES = 256
_MOST_VALUES = 200_000_000
"""Between those numbers, ranges are fitted on as many images as hold so many values. That takes a few seconds."""
_PIXELS_OF_AN_IMAGE = 4096


class _Kind(NamedTuple):
    bands: int
    dtype: str
    pages: int


_PHOTO = _Kind(0, "uint8", 1)


class _Look(NamedTuple):
    kind: _Kind
    sample: Samples | None = None
    values: int = 0
    """How many values the whole image has."""


def contrast_of(
    images: Iterable[Opener], findings: Findings, options: BandOptions, earlier: Contrast | None
) -> Contrast:
    """The contrast of the commonest kind among `images`, of which every prefix is a fair sample.

    That of an `earlier` model is kept if it suits them. Images that cannot be read are left for the check to name.
    """
    is_forced = bool(options.bands or options.window or (earlier and earlier.bands and earlier.dtype == "uint8"))
    looks: list[_Look] = []
    for look in read_each(lambda image: _look_at(image, is_forced, options.as_shown), images, ahead=False):
        looks += [look] if isinstance(look, _Look) else []
        is_enough = len(looks) >= _MOST_IMAGES or sum(each.values for each in looks) > _MOST_VALUES
        if (is_enough and len(looks) >= _FEWEST_IMAGES) or (len(looks) == _VOTERS and _commonest(looks) == _PHOTO):
            break
    if (kind := _commonest(looks)) == _PHOTO:
        return PHOTOS
    if len(depths := sorted({each.kind.pages for each in looks})) > 1 and kind.pages > 1:
        raise UsageError(
            f"The images are stacks of {some(depths)} pages, each with one set of labels. If every page is an image "
            "with those labels, pass --split-pages. If the pages are the bands of one image, give every file as many."
        )
    inherited = [band.number for band in earlier.bands] if earlier and earlier.count == kind.bands else []
    numbers = _chosen(options.bands or inherited, kind.bands, 3 if options.as_shown else None, findings)
    samples = [each.sample for each in looks if each.kind == kind and each.sample]
    contrast = Contrast.fit(samples, kind.bands, numbers, options.window)
    if earlier and not options.window and earlier.resembles(contrast):
        contrast = earlier
    elif earlier:
        findings.warnings.append("The earlier model learnt from other bands or ranges, so it starts out less accurate.")
    findings.notes.append(_in_words(contrast, kind.pages, findings))
    return contrast


def contrast_as_shown(
    images: Sequence[Opener], findings: Findings, options: BandOptions, earlier: Contrast | None = None
) -> Contrast:
    """The contrast that people are shown unlabelled images with. Their order says nothing, so the sample is drawn."""
    order = np.random.default_rng(0).permutation(len(images))
    return contrast_of((images[at] for at in order), findings, replace(options, as_shown=True), earlier)


def _look_at(image: Opener, is_forced: bool, first_page_only: bool) -> _Look:
    """A plain photo is not decoded, unless its bands are asked for."""
    with image() as stored:
        if isinstance(stored, Image.Image) and not (is_forced or is_deep(stored) or stored.mode == "RGBA"):
            return _Look(_PHOTO)
        samples = read_samples(stored, first_page_only)
        pages = stored.pages if isinstance(stored, DeepImage) and not first_page_only else 1
    kind = _Kind(samples.count - samples.has_alpha, samples.values.dtype.name, pages)
    if kind in ((1, "uint8", 1), (3, "uint8", 1)) and not is_forced:
        return _Look(_PHOTO, values=samples.values.size)
    return _Look(kind, samples.thinned(_PIXELS_OF_AN_IMAGE), samples.values.size)


def _commonest(looks: Sequence[_Look]) -> _Kind:
    return next((kind for kind, _ in Counter(each.kind for each in looks).most_common(1)), _PHOTO)


def _chosen(asked: Sequence[int], count: int, most: int | None, findings: Findings) -> Sequence[int]:
    flag = f"--bands {','.join(map(str, asked))}"
    if asked and max(asked) > count:
        raise UsageError(f"{flag}: the images have {counted(count, 'band')}, counted from 1.")
    if len(set(asked)) < len(asked):
        raise UsageError(f"{flag} repeats a band. Name each once.")
    if most and len(asked) > most:
        raise UsageError(f"{flag}: outlines are drawn on the {most} bands that are shown. Name no more.")
    if most and not asked and count > most:
        findings.warnings.append(f"Outlines are drawn on the first {most} of {count} bands. --bands picks others.")
    return asked or range(1, min(count, most or count) + 1)


def _in_words(contrast: Contrast, pages: int, findings: Findings) -> str:
    ranges = findings.some((f"band {each.number} from {each.low:.4g} to {each.high:.4g}" for each in contrast.bands), 4)
    words = f"The images have {counted(contrast.count, 'band')} of {contrast.dtype}, read as {ranges}."
    if pages > 1:
        words += f" A file's {pages} pages are taken as its bands; with --split-pages, each is an image."
    if len(contrast.bands) > MOST_CHANNELS:
        words += f" Neighbouring bands are averaged into {MOST_CHANNELS} channels."
    if len(contrast.bands) > 3:
        words += f" The backbone runs {len(contrast.channels) // 3} times on each image; --bands picks fewer."
    return words
