"""Choosing and checking the images that a trained model is scored on."""

import dataclasses
from collections.abc import Set
from pathlib import Path
from typing import Any

from foveal.base.contrast import Contrast
from foveal.base.errors import UsageError, counted
from foveal.datasets import LabelOptions, Need
from foveal.datasets.check import CheckedSet, check_labelled, split_by_names
from foveal.datasets.dataset import ImageCache, LabelledImage, LabelledSet
from foveal.datasets.leaks import SplitPolicy
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import VAL_SHARE, History, split_named, stable_rank

ALL = "all"
"""The value of `--split` that scores every image."""
SCORING_EVERYTHING = "The data has no splits, so all of it is scored."


def check_for_scoring(
    data: Path,
    need: Need,
    options: LabelOptions,
    contrast: Contrast,
    split: str | None,
    history: History,
    limit: int | None = None,
    by_class: bool = True,
    cache: ImageCache | None = None,
) -> CheckedSet:
    """Check the images that `--split` asks for, or a stable sample of about `limit` of them.

    Where the data has no val split, the model's `history` says which images it has not been trained on.
    """
    labelled = read_labelled(data, options, need=need).by_page(contrast)
    target = split_to_score(split, {image.split for image in labelled.images})
    images, policy = _choose(labelled, split, target, history)
    if policy is SplitPolicy.HOLD_OUT:
        limit = limit and round(limit / VAL_SHARE)
    labelled.images = [
        dataclasses.replace(image, split="train" if policy is SplitPolicy.HOLD_OUT else target) for image in images
    ]
    sample: dict[str, Any] = {"splits": (target,), "policy": policy, "history": history, "limit": limit}
    return check_labelled(labelled, need, by_class=by_class, cache=cache, contrast=contrast, **sample)


def split_to_score(asked: str | None, named: Set[str | None]) -> str:
    """The split that `--split` means in data with the splits `named`. `ALL` counts as test, which is never divided."""
    if asked is None and "test" in named and not named & {"train", "val"}:
        raise UsageError("The data has only a test split. Pass --split test.")
    if asked is None:
        return "val"
    if not (split := "test" if asked == ALL else split_named(asked)):
        raise UsageError(f"--split is train, val, test or all, not {asked!r}.")
    return split


def is_given(split: str, named: Set[str | None]) -> bool:
    """Whether the data itself says what `split` holds. A val split with nothing beside it does not."""
    return split == "test" or ("val" in named and bool(named & {"train", None}))


def _choose(
    data: LabelledSet, asked: str | None, split: str, history: History
) -> tuple[list[LabelledImage], SplitPolicy]:
    """The images to read, and how to find those of `split` among them."""
    named = {image.split for image in data.images}
    if asked == ALL:
        return data.images, SplitPolicy.GIVEN
    if is_given(split, named):
        return [image for image in data.images if (image.split or "train") == split], SplitPolicy.GIVEN

    pool = [image for image in data.images if image.split != "test"]
    if len(named - {"test"}) == 1 and _is_data_of_format_1_export(data.images, history):
        # Runs of that format held images out by their names, and knew no near copies.
        return [image for image, own in zip(pool, split_by_names(pool), strict=True) if own == split], SplitPolicy.GIVEN

    earlier = {image: history.split_of(image.name, image.digest()) for image in pool} if history.by_digest else {}
    trained = [image for image in earlier if earlier[image] == "train"]
    if trained and split == "train":
        return trained, SplitPolicy.GIVEN
    if 0 < len(trained) < len(pool):
        data.findings.notes.append(f"Left out {counted(len(trained), 'image')} that the run trained on.")
        return [image for image in pool if earlier[image] != "train"], SplitPolicy.UNSEEN
    if asked is None and "train" not in named:
        data.findings.notes.append(SCORING_EVERYTHING)
    elif split == "train" or not ("val" in named or any(earlier.values())):
        return pool, SplitPolicy.HOLD_OUT
    return pool, SplitPolicy.GIVEN


def _is_data_of_format_1_export(images: list[LabelledImage], history: History) -> bool:
    if not (digests := history.by_hashed_name):
        return False
    hashed = {stable_rank(image.name)[:8].hex(): image for image in images}
    return any(hashed[name].digest() == digests[name] for name in digests.keys() & hashed)
