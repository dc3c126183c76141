"""`foveal suggest`: the images to label next."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import Findings, UsageError, counted, some
from foveal.base.files import require_outside, write_bytes
from foveal.base.folders import find_images
from foveal.base.grouping import grouped
from foveal.base.pictures import Resizable
from foveal.base.reading import read_each
from foveal.datasets.bands import contrast_as_shown
from foveal.datasets.dataset import LabelledImage, shuffled
from foveal.datasets.parsing import layout
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import History, ImageDescriptor
from foveal.datasets.store import Store, store_in
from foveal.engine.folder import RunFolder, read_recipe
from foveal.labels.labels import Labels
from foveal.predict.predictor import ImagePredictor
from foveal.report.reporter import Reporter
from foveal.tasks import TASKS
from foveal.workflows.config import SuggestConfig
from foveal.workflows.embeddings import CACHE, Embedder, features_of
from foveal.workflows.evaluate import history_of
from foveal.workflows.model import load
from foveal.workflows.selection import WEAK_SCORE, Embeddings, doubt_of, next_images

_JUDGED_CLASSIFIED, _JUDGED_DENSE = 2000, 300
"""A model predicts at least this many of the most typical images, about a minute's work. The rest borrow its doubts."""
_JUDGED_FOR_A_CHOICE = 3


def suggest(folder: Path, config: SuggestConfig) -> dict[str, Any]:
    """Write the lists of paths, and return them with how many images there were."""
    assert config.out and config.count
    out = Path(config.out)
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder. Name a text file, such as {out / 'next.txt'}.")
    predictor = _predictor(Path(config.run), config.device) if config.run else None
    with Reporter() as reporter:
        history = history_of(predictor.description, Path(config.run or ""), reporter.warn) if predictor else History()
        photos = _photos_below(folder, reporter)
        labelled = _labelled(config, predictor, reporter)
        pool = _pool(photos, labelled, config.max_images, reporter)
        images = _as_shown(pool + shuffled(labelled)[: config.max_images], photos, config, reporter)
        with reporter.activity("embedding", len(images), forecast=True) as advance:
            cache = Path(config.cache or out.with_name(CACHE))
            features = features_of(images, cache, Embedder(images, config), advance)
        for failure in features.failures.values():
            reporter.warn(f"{failure} Skipped.")

        unlabelled, trained, held_out = _sides(images, features.descriptors, history)
        if not unlabelled:
            raise UsageError(f"{folder} has no image that can be read and is not labelled yet.")
        embeddings = features.embeddings
        val = _drawn(unlabelled, trained + held_out, embeddings, config)
        doubt = None
        if predictor:
            least = _JUDGED_CLASSIFIED if predictor.batch_size > 1 else _JUDGED_DENSE
            judged = max(least, _JUDGED_FOR_A_CHOICE * config.count)
            doubt = _doubts(
                predictor, images, next_images(embeddings, trained, judged, barred=val + held_out), reporter
            )
        chosen = next_images(embeddings, trained, config.count, doubt, barred=val + held_out, with_copies=False)
        for found, asked in ((chosen, config.count), (val, config.val)):
            if len(found) < asked:
                left = counted(len(found), "image")
                reporter.warn(f"Only {left} of the {asked:,} asked for are neither labelled nor near copies of others.")

    best, drawn = ([str(images[at].files[0]) for at in each] for each in (chosen, val))
    val_file = out.with_name(f"{out.stem}.val.txt")
    if config.val:
        _write_list(val_file, drawn)
    _write_list(out, best)
    return {
        "images": best,
        "val": drawn,
        "val_file": str(val_file) if config.val else None,
        "unlabelled": len(unlabelled),
    }


def _sides(
    images: list[LabelledImage], descriptors: dict[int, ImageDescriptor], history: History
) -> tuple[list[int], list[int], list[int]]:
    """Of the images that were read: the unlabelled, those of train, and those of val and test. Content decides."""
    splits = {each.digest: split for at, each in descriptors.items() if (split := images[at].split)}
    splits |= history.by_digest
    sides = grouped(descriptors, lambda at: splits.get(descriptors[at].digest))
    unlabelled, trained = sides.pop(None, []), sides.pop("train", [])
    return unlabelled, trained, [at for own in sides.values() for at in own]


def _predictor(run: Path, device: str) -> ImagePredictor[Any, Any]:
    predictor = load(run, device).predictor
    if not isinstance(predictor, ImagePredictor):
        problem = f"{run} holds a model for {predictor.description.task}, which has no doubts about whole images."
        raise UsageError(
            f"{problem} Name a run of classify, detect, keypoints, segment or instances, or leave --run out."
        )
    return predictor.with_options(min_score=WEAK_SCORE) if "min_score" in predictor.options.declared() else predictor


def _image(path: Path, split: str | None = None) -> LabelledImage:
    return LabelledImage(path.as_posix(), split, (path,), Labels)


def _labelled(
    config: SuggestConfig, predictor: ImagePredictor[Any, Any] | None, reporter: Reporter
) -> list[LabelledImage]:
    """The images of the run's data and of --labelled, each once and with a split."""
    found: list[LabelledImage] = []
    if (
        predictor
        and (recipe := RunFolder(Path(config.run or "")).config).is_file()
        and (data := read_recipe(recipe).data)
    ):
        if data.exists():
            require_outside(Path(config.out or ""), data)
            found += read_labelled(
                data, predictor.description.labels, need=TASKS[predictor.description.task].need
            ).images
        else:
            reporter.note(f"The run's data is no longer at {data}. If it has moved, name it with --labelled.")
    if config.labelled:
        found += _labelled_in(Path(config.labelled), reporter)
    return list({each.files[0].resolve(): replace(each, split=each.split or "train") for each in found}.values())


def _labelled_in(data: Path, reporter: Reporter) -> list[LabelledImage]:
    """The done images of the annotator's folder, or else all of a folder's photos."""
    if path := store_in(data):
        with contextlib.closing(Store(path)) as store:
            splits = store.training_splits()
            return [
                _image(store.images / name, splits.get(name)) for name, mark in store.marks().items() if mark["done"]
            ]
    return [_image(each, layout.split_of(each.relative_to(data).parts[:-1])) for each in _photos_below(data, reporter)]


def _photos_below(folder: Path, reporter: Reporter) -> list[Path]:
    """A folder's images, but for those that lie in a folder of masks and are named after a photo."""
    if not (paths := find_images(folder) if folder.is_dir() else []):
        raise UsageError(f"{folder} is not a folder with images in it.")
    if broken := [path for path in paths if len(str(path).splitlines()) > 1]:
        raise UsageError(f"The path {str(broken[0])!r} has a line break, so no list can hold it. Rename it.")
    by_role = grouped(paths, lambda path: layout.role_of(path.relative_to(folder).parts[:-1]) is layout.Role.PHOTOS)
    stems = {path.stem for path in by_role.get(True, [])}
    masks = {path for path in by_role.get(False, []) if path.stem in stems or path.stem.rpartition("_")[0] in stems}
    if masks:
        reporter.note(f"Left out {counted(len(masks), 'mask or preview', 'masks or previews')}, such as {min(masks)}.")
    return [path for path in paths if path not in masks]


def _pool(photos: list[Path], labelled: list[LabelledImage], limit: int, reporter: Reporter) -> list[LabelledImage]:
    known = {each.files[0].resolve() for each in labelled}
    pool = [_image(path) for path in photos if path.resolve() not in known]
    if len(pool) <= limit:
        return pool
    reporter.note(f"Choosing among a sample of {limit:,} of the {len(pool):,} images. --max-images takes more.")
    return shuffled(pool)[:limit]


def _as_shown(
    images: list[LabelledImage], photos: list[Path], config: SuggestConfig, reporter: Reporter
) -> list[LabelledImage]:
    """The contrast is that of all the folder's `photos`, so that it stays the cache's as they are labelled."""
    contrast = contrast_as_shown([_image(path).opened for path in photos], Findings(), config.band_options)
    if contrast.bands:
        reporter.note(f"Images are compared by the bands {some(band.number for band in contrast.bands)}. See --bands.")
    return [replace(image, contrast=contrast) for image in images]


def _drawn(unlabelled: list[int], labelled: list[int], embeddings: Embeddings, config: SuggestConfig) -> list[int]:
    """Images for validation, at random, since chosen ones are not typical. None is a near copy of another image."""
    is_copy = embeddings.is_copy_of_any(labelled)
    drawn: list[int] = []
    for at in np.random.default_rng(config.seed).permutation(unlabelled).tolist():
        if len(drawn) < config.val and not is_copy[at]:
            drawn.append(at)
            is_copy[embeddings.copies_of(at)] = True
    return drawn


def _doubts(
    predictor: ImagePredictor[Any, Any], images: list[LabelledImage], judged: list[int], reporter: Reporter
) -> np.ndarray:
    """The model's doubt [N] of the `judged` images, and NaN for the others."""
    doubts = np.full(len(images), np.nan)
    pictures = read_each(predictor.read, (images[at].files[0] for at in judged), ahead=predictor.batch_size > 1)

    def readable() -> Iterator[tuple[int, Resizable]]:
        for at, picture in zip(judged, pictures, strict=True):
            if isinstance(picture, UsageError):
                reporter.warn(f"{picture} The model does not judge it.")
            else:
                yield at, picture

    with reporter.activity("predicting", len(judged), forecast=True) as advance:
        for at, labels, _ in predictor.stream(readable()):
            doubts[at] = doubt_of(labels)
            advance(1)
    return doubts


def _write_list(path: Path, lines: list[str]) -> None:
    write_bytes(path, b"".join(os.fsencode(line) + b"\n" for line in lines))
