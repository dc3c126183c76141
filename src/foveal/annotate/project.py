"""Where the labels are kept, and what they start from."""

from pathlib import Path

from foveal.annotate.classes import colour_of
from foveal.annotate.config import AnnotateConfig
from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.importing import import_labels, read_for
from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import children
from foveal.datasets import store as stores
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.reader import NoLabels, read_labelled
from foveal.datasets.store import Store
from foveal.report.reporter import Reporter


def places(images: Path, config: AnnotateConfig) -> tuple[Path, Path | None]:
    """The folder of the store, and the labels to import. Labels in another format are never written to."""
    if not images.is_dir():
        raise UsageError(f"{images} is not a folder. Name the folder that holds the images.")
    source = Path(config.import_from) if config.import_from else None
    if config.labels is None:
        return images.with_name(f"{images.name}-labels") if images.name else images / "labels", source
    given = Path(config.labels)
    if given.name == stores.FILE:
        return given.parent, source
    if not given.exists() and given.suffix.lower() in (".json", ".xml", ".yaml", ".yml"):
        raise UsageError(f"--labels {given} does not exist. Name labels to correct, or a folder to keep new ones in.")
    if not given.exists() or (given.is_dir() and (stores.is_store(given / stores.FILE) or not children(given))):
        return given, source
    if source:
        raise UsageError(f"--labels {given} holds other files. With --import-from, name a new folder.")
    return given.with_name(f"{given.stem if given.is_file() else given.name}-corrected"), given


def open_project(
    images: Path, folder: Path, source: Path | None, review: bool, reporter: Reporter
) -> tuple[ImageFolder, Store]:
    path = folder / stores.FILE
    store = Store(path, images) if path.exists() else None
    is_new = not store or not store.classes()
    photos = ImageFolder(images, folder, has_masks=bool(store and store.get("has_masks")))
    labelled_names = store.marks().keys() if store else set()
    missing = sorted(labelled_names - set(photos.names))
    is_elsewhere = store and store.images.resolve() != images.resolve()
    if store and is_elsewhere and labelled_names and (store.images.is_dir() or len(missing) == len(labelled_names)):
        raise UsageError(f"{folder} holds the labels of {store.images}, not of {images}. Pass another --labels.")

    labelled = read_for(photos, source) if source else _labels_among(photos, reporter) if is_new else None
    store = store or Store(path, images)
    if labelled:
        import_labels(labelled, photos, store, review, reporter)
        if any(each.is_relative_to(images) for image in labelled.images for each in image.files[1:]):
            store.set("has_masks", True)
            photos = ImageFolder(images, folder, has_masks=True)
    if not store.classes():
        store.put_class(1, "object", colour_of(0))

    store.point_at(images)
    if missing:
        reporter.warn(f"Labelled images are gone, and their labels are kept: {some(missing)}.")
    if photos.unnameable:
        reporter.warn(f"Left out, since their names are not valid Unicode: {counted(photos.unnameable, 'image')}.")
    return photos, store


def _labels_among(photos: ImageFolder, reporter: Reporter) -> LabelledSet | None:
    """The labels that the folder of images holds itself, if any."""
    if not photos.may_hold_labels:
        return None
    try:
        return read_labelled(photos.root)
    except NoLabels:
        return None
    except UsageError as error:
        reporter.warn(f"The labels among the images are not imported. {error}")
        return None
