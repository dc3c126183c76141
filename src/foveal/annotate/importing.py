"""Labels in any format that foveal reads, in the form that the annotator edits."""

import dataclasses
import filecmp
import functools
from collections.abc import Sequence
from pathlib import Path

from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.objects import Fields, objects_in
from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import FileFinder
from foveal.base.images import read_file
from foveal.datasets.convert import upright
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.export import Header, Original
from foveal.datasets.formats import coco, labelme
from foveal.datasets.formats.annotated import UNLABELLED
from foveal.datasets.parsing.drawn import Drawing
from foveal.datasets.store import PREDICTED, Store, StoredLabels
from foveal.labels.labels import VOID, Labels
from foveal.labels.masks import Size
from foveal.predict.output_folder import is_prediction
from foveal.report.reporter import Reporter

_ORIGINALS = {"coco": coco.originals, "labelme": labelme.originals}


@dataclasses.dataclass(frozen=True)
class _Imported:
    """The labels of an image of the folder. The class of each object is still an index of the labelled set."""

    image: LabelledImage
    size: tuple[int, int]
    objects: list[Fields]


def import_labels(labelled: LabelledSet, photos: ImageFolder, store: Store, review: bool, reporter: Reporter) -> None:
    """Put the labels into the store, in one transaction. What someone has worked on is never replaced."""
    reporter.tell(labelled.findings)
    names = {photos.root / name: name for name in photos.names}
    finder = FileFinder(list(names))
    found = {}
    unmatched = []
    failures = {}
    with reporter.activity("importing", len(labelled.images)) as advance:
        for image in labelled.images:
            try:
                path = image.files[0]
                own = [path] if path in names else finder.find(str(path), functools.partial(_is_copy, path))
                if len(own) == 1:
                    name = names[own[0]]
                    size = photos.size(name)
                    found[name] = _Imported(
                        image, size, objects_in(image.labels_for(size), store.task, labelled.object_ids)
                    )
                else:
                    unmatched.append(image.name)
            except UsageError as error:
                failures[image.name] = error
            advance(1)
    if len(unmatched) == len(labelled.images):
        raise UsageError(
            f"The labels in {labelled.root} are of other images than {photos.root} has: {some(unmatched)}."
        )

    is_predicted = any("score" in each for new in found.values() for each in new.objects)
    is_predicted |= any(is_prediction(path) for path in {image.files[-1] for image in labelled.images})
    review = review or is_predicted
    with store.transaction():
        untouched = {name: new for name, new in found.items() if store.is_untouched(name)}
        # An image with no objects may be one that nobody has got to, so it stays to do. See `_backgrounds`.
        fresh = {name: new for name, new in untouched.items() if new.objects or store.labels(name).objects}
        used = {each["class"] for new in fresh.values() for each in new.objects}
        ids = _class_ids(labelled, store, used) | {UNLABELLED: UNLABELLED}
        for name, new in fresh.items():
            objects = [each | {"class": ids[each["class"]]} for each in new.objects]
            if is_predicted or labelled.format not in _ORIGINALS:  # the store keeps no entries for them
                objects = [{key: value for key, value in each.items() if key != "entries"} for each in objects]
            _put(store, name, new.size, objects, PREDICTED if is_predicted else "imported-", not review)
        if not is_predicted:
            store.put_originals(originals := _originals(labelled, untouched, ids))
            for name, new in found.items():
                if new.image.split:
                    store.put_split(name, new.image.split)
            for name in () if review else _backgrounds(found, originals, reporter):
                store.put_background(name)
    if unmatched:
        reporter.warn(f"Labels of images that are not in {photos.root} are skipped: {some(unmatched)}.")
    if failures:
        reporter.warn(f"The labels of {some(failures)} are skipped. {next(iter(failures.values()))}")
    count = sum(len(new.objects) for new in fresh.values())
    how = "to accept" if review else "marked done"
    kept = len(found) - len(untouched)
    spared = f" {counted(kept, 'image')} with labels here already stay as they are." if kept else ""
    reporter.note(f"Imported {counted(count, 'object')} in {counted(len(fresh), 'image')}, {how}.{spared}")


def _backgrounds(found: dict[str, _Imported], originals: dict[str, Original], reporter: Reporter) -> list[str]:
    """The images that the labels show to have no object. They train as they would from the label files.

    Tools list an image that nobody has labelled yet in the same way, so labels that leave most images empty are
    taken to be unfinished.
    """
    boxed = {name for name, each in originals.items() if each.entries}
    empty = [name for name, new in found.items() if not new.objects and name not in boxed]
    if 2 * len(empty) <= len(found):
        return empty
    reporter.note(f"{len(empty):,} of {len(found):,} images have no object yet, and train only once marked done.")
    return []


def _is_copy(copy: Path, photo: Path) -> bool:
    """Whether a file is a photo as an export holds it: with the same bytes, or saved upright."""
    if not photo.is_file():
        return False
    return filecmp.cmp(photo, copy, shallow=False) or upright(photo, read_file(photo)) == read_file(copy)


def _class_ids(labelled: LabelledSet, store: Store, used: set[int]) -> dict[int, int]:
    """The store's id for each class's index. A new class keeps the user's own id if that is free.

    A class is known by its former names too, since a model predicts the names that it was trained with.
    """
    ids = {}
    is_first = not store.classes()
    for index, own in labelled.object_ids.items():
        name = labelled.classes[index]
        if known := store.classes_once_named(name):
            ids[index] = own if own in known else known[0]
        elif is_first or index in used:
            number = own if own >= 0 and own not in store.class_ids() else None
            ids[index] = store.put_class(number, name)
    return ids


def _originals(labelled: LabelledSet, found: dict[str, _Imported], ids: dict[int, int]) -> dict[str, Original]:
    """What the label files say of each image, if their format has more than the annotator edits."""
    if labelled.format not in _ORIGINALS:
        return {}
    read = functools.cache(_ORIGINALS[labelled.format])
    by_name = {labelled.classes[at]: number for at, number in ids.items() if at != UNLABELLED}

    @functools.cache
    def with_classes(header: Header) -> Header:
        names = coco.category_names(header.fields.get("categories", []))
        classes = {str(number): by_name[name] for number, name in names.items() if name in by_name}
        return dataclasses.replace(header, classes=classes)

    originals = {}
    for name, new in found.items():
        drawing = new.image.labels_for
        assert isinstance(drawing, Drawing)
        original = read(drawing.path)[drawing.key]
        editable = [at for each in new.objects for at in each.get("entries", ())]
        originals[name] = dataclasses.replace(original, header=with_classes(original.header), editable=editable)
    return originals


def suggest_labels(store: Store, name: str, labels: Labels, class_names: Sequence[str]) -> bool:
    """Make a prediction the suggestions of an image, unless it has a person's labels. Returns whether they changed.

    `class_names` are those that the model was trained with. Classes that were removed since are left out.
    """
    if store.task == "classify":
        assert labels.classes is not None
        found = [{"class": int(at), "score": float(labels.classes[at])} for at in labels.predicted_classes]
    else:
        found = objects_in(labels.without_empty_masks(), store.task, range(len(class_names)))
    with store.transaction():
        if not store.has_only_predictions(name):
            return False
        present = {each["id"] for each in store.classes()}
        known = {at: store.classes_once_named(class_names[at]) for at in {each["class"] for each in found} - {VOID}}
        ids = {at: numbers[0] for at, numbers in known.items() if numbers and numbers[0] in present}
        objects = [each | {"class": ids[each["class"]]} for each in found if each["class"] in ids]
        if is_changed := bool(objects or store.labels(name).objects):
            _put(store, name, labels.size, objects, PREDICTED, is_accepted=False)
    return is_changed


def _put(store: Store, name: str, size: Size, objects: list[Fields], prefix: str, is_accepted: bool) -> None:
    """Replace the objects of an image. The new ones share no id with those, which a page may still hold."""
    revision = store.labels(name).revision
    shared = {"source": "import", "accepted": is_accepted}
    objects = [{"id": f"{prefix}{revision}-{at}", **each, **shared} for at, each in enumerate(objects)]
    is_done = is_accepted and bool(objects)
    store.save(name, StoredLabels(objects, is_done, size, revision), untouched=not is_done)
