"""`foveal suggest`: the images to label next."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.errors import Findings, UsageError, counted
from foveal.base.files import write_bytes
from foveal.base.folders import IMAGE_SUFFIXES, names_below
from foveal.base.reading import read_each
from foveal.datasets.bands import contrast_as_shown
from foveal.datasets.dataset import LabelledImage
from foveal.datasets.parsing import layout
from foveal.datasets.splits import History, stable_rank
from foveal.datasets.store import Store, store_in
from foveal.engine.folder import RunFolder, read_recipe
from foveal.labels.labels import Labels
from foveal.predict.predictor import ImagePredictor
from foveal.report.reporter import Reporter
from foveal.workflows.config import SuggestConfig
from foveal.workflows.embeddings import CACHE, features_of
from foveal.workflows.evaluate import history_of
from foveal.workflows.model import load
from foveal.workflows.selection import WEAK_SCORE, Embeddings, doubt_of, next_images

_JUDGED_CLASSIFIED, _JUDGED_DENSE = 2000, 300
"""A model predicts at least this many of the most typical images, about a minute's work. The rest borrow its doubts."""
_JUDGED_FOR_A_CHOICE = 3

Splits = dict[Path, str | None]
"""The split of each image that is labelled, by its real path."""


def suggest(folder: Path, config: SuggestConfig) -> dict[str, Any]:
    """Write the lists of paths, and return them with how many images there were."""
    assert config.out and config.count
    out = Path(config.out)
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder. Name a text file, such as {out / 'next.txt'}.")
    predictor = _predictor(Path(config.run), config.device) if config.run else None
    with Reporter() as reporter:
        history = history_of(predictor.description, Path(config.run or ""), reporter.warn) if predictor else History()
        splits = _labelled_by(config, history, reporter)
        pool = _pool(folder, splits, config.max_images, reporter)
        images = _as_shown([*pool, *splits], config, reporter)
        with reporter.activity("embedding", len(images), forecast=True) as advance:
            features = features_of(images, Path(config.cache or out.with_name(CACHE)), config, advance)
        for failure in features.failures.values():
            reporter.warn(f"{failure} Skipped.")

        # An image is also labelled if the run knows its content, wherever it lies now.
        sides = {at: history.by_digest.get(each.digest) for at, each in features.descriptors.items()}
        sides |= {at: sides.get(at) or split or "train" for at, split in enumerate(splits.values(), len(pool))}
        unlabelled = [at for at, side in sides.items() if side is None]
        if not unlabelled:
            raise UsageError(f"{folder} has no image that can be read and is not labelled yet.")
        embeddings = features.embeddings
        trained = [at for at, side in sides.items() if side == "train"]
        val = _drawn(unlabelled, trained, images, embeddings, config)
        barred = [*val, *(at for at, side in sides.items() if side not in (None, "train"))]

        doubt = None
        if predictor:
            least = _JUDGED_CLASSIFIED if predictor.batch_size > 1 else _JUDGED_DENSE
            typical = next_images(embeddings, trained, max(least, _JUDGED_FOR_A_CHOICE * config.count), barred=barred)
            doubt = _doubts(predictor, images, typical, reporter)
        chosen = next_images(embeddings, trained, config.count, doubt, barred=barred, with_copies=False)
        for found, asked in ((chosen, config.count), (val, config.val)):
            if len(found) < asked:
                left = counted(len(found), "image")
                reporter.warn(f"Only {left} of the {asked:,} asked for are neither labelled nor near copies of others.")

    lists = {"images": [str(pool[at]) for at in chosen], "val": [str(pool[at]) for at in val]}
    val_file = out.with_name(f"{out.stem}.val.txt")
    if config.val:
        _write_list(val_file, lists["val"])
    _write_list(out, lists["images"])
    return (
        lists
        | {"val_file": str(val_file) if config.val else None}
        | {"unlabelled": len(unlabelled), "labelled": len(sides) - len(unlabelled)}
    )


def _predictor(run: Path, device: str) -> ImagePredictor[Any, Any]:
    predictor = load(run, device).predictor
    if not isinstance(predictor, ImagePredictor):
        problem = f"{run} holds a model for {predictor.description.task}, which has no doubts about whole images."
        raise UsageError(f"{problem} Name a run of classify, detect, segment or instances, or leave --run out.")
    return predictor.with_options(min_score=WEAK_SCORE) if "min_score" in predictor.options.declared() else predictor


def _labelled_by(config: SuggestConfig, history: History, reporter: Reporter) -> Splits:
    """The images of --labelled, and those of the data that the run was trained on."""
    splits: Splits = {}
    if config.run and (recipe := RunFolder(Path(config.run)).config).is_file() and (data := read_recipe(recipe).data):
        if data.exists():
            splits |= _labelled_in(data if data.is_dir() or store_in(data) else data.parent, history)
        else:
            reporter.note(f"The run's data is no longer at {data}. If it has moved, name it with --labelled.")
    if config.labelled:
        if not (found := _labelled_in(Path(config.labelled))):
            raise UsageError(f"--labelled {config.labelled} holds no labelled image. Name a folder of them.")
        splits |= found
    return splits


def _labelled_in(data: Path, history: History | None = None) -> Splits:
    """The done images of the annotator's folder, or else a folder's photos: all, or those that a `history` names."""
    if path := store_in(data):
        with contextlib.closing(Store(path)) as store:
            splits = store.training_splits()
            done = (name for name, mark in store.marks().items() if mark["done"])
            return {(store.images / name).resolve(): splits.get(name) for name in done}
    names = _photos_below(data) if data.is_dir() else []
    known = (name for name in names if history is None or name in history.by_name)
    return {(data / name).resolve(): layout.split_of(name.split("/")[:-1]) for name in known}


def _photos_below(folder: Path) -> list[str]:
    """The names of the images, but for those in folders of masks."""
    names = list(names_below(folder, IMAGE_SUFFIXES))
    return [name for name in names if layout.role_of(name.split("/")[:-1]) is layout.Role.PHOTOS] or names


def _pool(folder: Path, labelled: Splits, limit: int, reporter: Reporter) -> list[Path]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Name the folder of the images to choose from.")
    if not (names := _photos_below(folder)):
        raise UsageError(f"There are no images in {folder}.")
    if broken := [name for name in names if name.splitlines() != [name]]:
        raise UsageError(f"The name {broken[0]!r} in {folder} has a line break, so no list can hold it. Rename it.")
    names = [name for name in names if (folder / name).resolve() not in labelled]
    if len(names) > limit:
        reporter.note(f"Choosing among a sample of {limit:,} of the {len(names):,} images. --max-images takes more.")
        names = sorted(names, key=stable_rank)[:limit]
    if not names:
        raise UsageError(f"Every image in {folder} is labelled already.")
    return [folder / name for name in names]


def _as_shown(paths: Sequence[Path], config: SuggestConfig, reporter: Reporter) -> list[LabelledImage]:
    def read_with(**contrast: Any) -> list[LabelledImage]:
        return [LabelledImage(path.as_posix(), None, (path,), Labels, **contrast) for path in paths]

    findings = Findings()
    contrast = contrast_as_shown([image.opened for image in read_with()], findings, config.band_options)
    for note in findings.notes:
        reporter.note(note)
    return read_with(contrast=contrast)


def _drawn(
    unlabelled: list[int],
    trained: list[int],
    images: list[LabelledImage],
    embeddings: Embeddings,
    config: SuggestConfig,
) -> list[int]:
    """Images for validation, at random, since chosen ones are not typical. None is a copy of another or of train."""
    is_copy = np.zeros(len(images), bool)
    for at in trained:
        is_copy[embeddings.copies_of(at)] = True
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

    def readable() -> Any:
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
