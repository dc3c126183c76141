"""From the command's arguments to a folder of images and an open store, with any labels imported."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from foveal.annotate.config import AnnotateConfig
from foveal.annotate.given_run import GivenRun
from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.importing import Import
from foveal.annotate.sources import Found, own_labels, read_source
from foveal.annotate.suspects import SuspectList
from foveal.annotate.video_frames import videos_of
from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import children
from foveal.datasets import store as stores
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.reader import locate
from foveal.datasets.store import Store
from foveal.report.reporter import Reporter

_LABEL_FILES = (".json", ".geojson", ".xml", ".yaml", ".yml", ".csv", ".tsv")


class Places(NamedTuple):
    images: Path
    """The folder of images, or the videos."""
    labels: Path
    """The folder of the store."""
    source: Path | None
    """Labels to import."""


class Project(NamedTuple):
    photos: ImageFolder
    store: Store
    suspects: SuspectList | None


def places(data: Path, config: AnnotateConfig) -> Places:
    """`data` is images, videos, a file of labels or a folder of the annotator's. Other labels are never written to."""
    source = Path(config.import_from) if config.import_from else None
    if path := stores.store_in(data):
        with contextlib.closing(Store(path)) as store:
            images = store.images
        if not images.is_dir():
            raise UsageError(f"The images of {data} are not in {images}. Name their folder, and pass --labels {data}.")
        if config.labels is None:
            return Places(images, path.parent, source)
        return _places_of(images, config, source or path)
    if data.is_file() and data.suffix.lower() in _LABEL_FILES:
        if source:
            raise UsageError(f"{data} and --import-from both name labels. Name the folder of images in its place.")
        return _places_of(locate(data)[0], config, data)
    if not data.is_dir() and not videos_of(data):
        raise UsageError(f"{data} is not a folder or a video. Name the folder that holds the images.")
    return _places_of(data, config, source)


def _places_of(images: Path, config: AnnotateConfig, source: Path | None) -> Places:
    if config.labels is None and not images.is_dir():  # a video's own folder is the user's data
        return Places(images, Path.cwd() / f"{images.stem}-labels", source)
    if config.labels is None:
        return Places(images, images.with_name(f"{images.name}-labels") if images.name else images / "labels", source)
    given = Path(config.labels)
    if given.name == stores.FILE:
        return Places(images, given.parent, source)
    if not given.exists() and given.suffix.lower() in _LABEL_FILES:
        raise UsageError(f"--labels {given} does not exist. Name labels to correct, or a folder to keep new ones in.")
    if not given.exists() or (given.is_dir() and (stores.is_store(given / stores.FILE) or not children(given))):
        return Places(images, given, source)
    if source:
        raise UsageError(f"--labels {given} holds other files. With labels to import, name a new folder.")
    return Places(images, given.with_name(f"{given.stem if given.is_file() else given.name}-corrected"), given)


def open_project(where: Places, config: AnnotateConfig, reporter: Reporter) -> Project:
    """Nothing is stored if the labels to import or the suspects are refused."""
    images, folder, _ = where
    path = folder / stores.FILE
    store = Store(path, images) if path.exists() else None
    photos = _photos(where, store)
    labelled_names = store.marks().keys() if store else set()
    missing = sorted(labelled_names - set(photos.names))
    is_elsewhere = store and store.images.resolve() != images.resolve()
    if store and is_elsewhere and labelled_names and (store.images.is_dir() or len(missing) == len(labelled_names)):
        raise UsageError(f"{folder} holds the labels of {store.images}, not of {images}. Pass another --labels.")

    suspects = SuspectList(Path(config.suspects), photos, reporter) if config.suspects else None
    settled = store.task if store and not store.is_new else None
    run = GivenRun(config.run) if config.run else None
    task = config.task or settled or (run.task if run else suspects.task if suspects else None)
    if run:
        run.require_task(task)
    found = _labels_to_import(photos, where.source, store, task, config, reporter)
    store = store or Store(path, images)
    with store.transaction():
        if task := found.task if found else task:
            store.choose_task(task)
        if found:
            options = config.label_options
            Import(found.labelled, photos, store, reporter, options, config.review, suspects is not None).run()
            if _record_masks(found.labelled, photos, store):
                photos = _photos(where, store)
        if run and not run.outlines:
            run.give_classes(store, reporter)
        store.ensure_class()
        store.point_at(images)
    if missing:
        reporter.warn(f"Labelled images are gone, and their labels are kept: {some(missing)}.")
    if photos.unnameable:
        reporter.warn(f"Left out, since their names are not valid Unicode: {counted(photos.unnameable, 'image')}.")
    return Project(photos, store, suspects)


def _photos(where: Places, store: Store | None) -> ImageFolder:
    if not store:
        return ImageFolder(where.images, where.labels)
    return ImageFolder(where.images, where.labels, store.get("has_masks", False), set(store.get("masks", [])))


def _record_masks(labelled: LabelledSet, photos: ImageFolder, store: Store) -> bool:
    """Note any label files among the images, so that masks are not listed as images. Returns whether there are any."""
    files = {each for image in labelled.images for each in image.files[1:] if each.is_relative_to(photos.root)}
    if files:
        store.set("has_masks", True)
        beside = {each for image in labelled.images for each in image.files[1:] if each.parent == image.files[0].parent}
        names = {each.relative_to(photos.root).as_posix() for each in files & beside} & set(photos.names)
        store.set("masks", sorted(names.union(store.get("masks", []))))
    return bool(files)


def _labels_to_import(
    photos: ImageFolder,
    source: Path | None,
    store: Store | None,
    task: str | None,
    config: AnnotateConfig,
    reporter: Reporter,
) -> Found | None:
    """Read `source`. Without one, a project with no labels yet takes those that the folder of images holds itself."""
    if source:
        return read_source(source, task, config.label_options, [photos.root / name for name in photos.names])
    is_empty = not store or not store.version
    if config.suspects and is_empty:
        return read_source(photos.root, task, config.label_options)
    is_first_start = not store or store.is_new or (is_empty and config.task)
    if is_first_start and config.own_labels and not photos.are_frames:
        return own_labels(photos, task, config.label_options, reporter)
    return None
