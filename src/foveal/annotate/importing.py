"""Putting labels into the annotator's store: those of any format that foveal reads, and a model's predictions."""

import dataclasses
import filecmp
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.objects import Fields, PointIds, objects_in, with_point_ids
from foveal.annotate.originals import Originals
from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import FileFinder
from foveal.base.images import read_file
from foveal.datasets import LabelOptions
from foveal.datasets.convert import upright
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.export import Original
from foveal.datasets.formats import annotated, label_table
from foveal.datasets.formats.annotated import IMPORTED_FORMAT, UNLABELLED
from foveal.datasets.store import PREDICTED, Store, StoredLabels
from foveal.labels.labels import BACKGROUND, VOID, Labels, Skeleton, is_background
from foveal.labels.masks import Size
from foveal.predict.output_folder import is_prediction
from foveal.report.reporter import Reporter

_NO_CLASS = ("unlabelled", "unlabeled")
"""What people call the folder of the images that they have not sorted yet."""


@dataclasses.dataclass(frozen=True)
class _Imported:
    """The labels of an image of the folder. The class of each object is still an index of the labelled set."""

    image: LabelledImage
    size: Size
    objects: list[Fields]


@dataclasses.dataclass
class Import:
    """Labels on their way into a store whose task they were read for."""

    labelled: LabelledSet
    photos: ImageFolder
    store: Store
    reporter: Reporter
    options: LabelOptions = dataclasses.field(default_factory=LabelOptions)
    review: bool = False
    """Whether a person's labels become suggestions too."""
    is_complete: bool = False
    """Whether an image with no object is known to have been labelled."""

    def __post_init__(self) -> None:
        self._task = self.store.task
        self._names = {self.photos.root / name: name for name in self.photos.names}
        self._finder = FileFinder(list(self._names))
        classes = self.labelled.classes
        self._own_ids = self.labelled.object_ids
        """The user's own id of each class by its index."""
        if self._task == "classify":
            self._own_ids = {at: at + 1 for at, name in enumerate(classes) if name.casefold() not in _NO_CLASS}
        has_rows = self.labelled.format == "csv" and self._task == "classify"
        self._rows = label_table.originals(self.labelled, self.options, self.photos.root) if has_rows else {}

    def run(self) -> None:
        """Store the labels, in one transaction. What someone has worked on is never replaced."""
        self.reporter.tell(self.labelled.findings)
        found = self._matched()
        files = {image.files[-1] for image in self.labelled.images if image.files[1:]}
        files |= {Path(each.image["table"]) for each in self._rows.values()}
        is_predicted = any("score" in each for new in found.values() for each in new.objects)
        is_predicted |= any(is_prediction(path) or path.name == "predictions.csv" for path in files)
        with self.store.transaction():
            self._store(found, is_predicted)

    def _name_of(self, path: Path) -> str | None:
        """The image of the folder that a labelled one is, or is a copy of."""
        if name := self._names.get(Path(os.path.normpath(path.absolute()))):
            return name
        own = self._finder.find(str(path), functools.partial(_is_copy, path))
        return self._names[own[0]] if len(own) == 1 else None

    def _matched(self) -> dict[str, _Imported]:
        labelled = self.labelled
        found = {}
        unmatched = []
        failures = {}
        with self.reporter.activity("importing", len(labelled.images)) as advance:
            for image in labelled.images:
                try:
                    if name := self._name_of(image.files[0]):
                        size = self.photos.size(name)
                        found[name] = _Imported(
                            image, size, objects_in(image.labels_for(size), self._task, self._own_ids)
                        )
                    else:
                        unmatched.append(image.name)
                except UsageError as error:
                    failures[image.name] = error
                advance(1)
        root = self.photos.root
        if len(unmatched) == len(labelled.images):
            raise UsageError(f"The labels in {labelled.root} are of other images than {root} has: {some(unmatched)}.")
        if unmatched:
            self.reporter.warn(f"Labels of images that are not in {root} are skipped: {some(unmatched)}.")
        if failures:
            self.reporter.warn(f"The labels of {some(failures)} are skipped. {next(iter(failures.values()))}")
        return found

    def _store(self, found: dict[str, _Imported], is_predicted: bool) -> None:
        store = self.store
        is_accepted = not (self.review or is_predicted)
        untouched = {name: new for name, new in found.items() if store.is_untouched(name)}
        ids = self._class_ids({each["class"] for new in untouched.values() for each in new.objects})
        point_ids = self._point_ids(ids)
        originals = {} if is_predicted else self._originals(untouched, ids, point_ids)
        counts = []
        for name, new in untouched.items():
            is_done = is_accepted and bool(new.objects or self._shows_nothing(new, originals.get(name)))
            if new.objects or is_done or store.labels(name).objects:
                objects = self._objects(new, ids, has_entries=name in originals, is_predicted=is_predicted)
                objects = [with_point_ids(each, point_ids.get(each["class"], []), new.size) for each in objects]
                _put(store, name, new.size, objects, PREDICTED if is_predicted else "imported-", is_done)
                counts.append(len(objects))
        if self.labelled.multi_label:
            store.set(annotated.MULTI_LABEL, True)
        if not is_predicted:
            store.put_originals(originals)
            store.set(IMPORTED_FORMAT, self.labelled.format)
            for name, new in found.items():
                if new.image.split:
                    store.put_split(name, new.image.split)
        if is_accepted and self._task != "classify":
            self._keep_backgrounds(found, originals)

        count = counted(sum(counts), "label" if self._task == "classify" else "object")
        how = "marked done" if is_accepted else "to accept"
        kept = len(found) - len(untouched)
        spared = f" {counted(kept, 'image')} with labels here already stay as they are." if kept else ""
        self.reporter.note(f"Imported {count} in {counted(len(counts), 'image')}, {how}.{spared}")

    def _shows_nothing(self, new: _Imported, original: Original | None) -> bool:
        """Whether an image with no objects was labelled so, by a mask or a row, and is not one that nobody got to."""
        if self._task == "classify":
            return not new.image.class_names
        is_painted = self._task == "segment" and not self.labelled.category_ids
        return (is_painted or self.is_complete) and not (original and original.carried)

    def _objects(self, new: _Imported, ids: dict[int, int], has_entries: bool, is_predicted: bool) -> list[Fields]:
        objects = [each | {"class": ids[each["class"]]} for each in new.objects]
        if not has_entries:
            objects = [{key: value for key, value in each.items() if key != "entries"} for each in objects]
        if is_predicted and len(objects) == 1 and (row := self._rows.get(new.image.files[0])):
            cells = dict(zip(row.header.fields["headings"], row.entries[0]["cells"], strict=False))
            if re.fullmatch(r"[01]([.,]\d+)?", confidence := cells.get("confidence", "")):
                objects[0]["score"] = float(confidence.replace(",", "."))
        return objects

    def _keep_backgrounds(self, found: dict[str, _Imported], originals: dict[str, Original]) -> None:
        """Record the images with no object that are not done. They train as they would from the label files.

        Tools list an image that nobody has labelled yet in the same way, so labels that leave most images empty are
        taken to be unfinished.
        """
        boxed = {name for name, each in originals.items() if each.entries}
        empty = [name for name, new in found.items() if not new.objects and name not in boxed]
        waiting = [name for name in empty if not self.store.labels(name).done]
        if waiting and 2 * len(empty) > len(found):
            share = f"{len(waiting):,} of {len(found):,}"
            self.reporter.note(f"{share} images have no object yet, and train only once marked done.")
        else:
            for name in waiting:
                self.store.put_background(name)

    def _class_ids(self, used: set[int]) -> dict[int, int]:
        """The store's id for each class's index. A new class keeps the user's own id if that is free.

        A class is known by its former names too, since a model predicts the names that it was trained with.
        """
        store = self.store
        store.forget_placeholder()
        ids = {VOID: UNLABELLED}
        is_first = not store.classes()
        for index, own in self._own_ids.items():
            name = self.labelled.classes[index]
            if known := store.classes_once_named(name):
                ids[index] = own if own in known and self._task != "classify" else known[0]
            elif is_first or index in used:
                number = own if own >= 0 and own not in store.class_ids() else None
                ids[index] = store.put_class(number, name)
        if is_first and self._task == "segment":
            grounds = {at: BACKGROUND for at, name in enumerate(self.labelled.classes) if is_background(name)}
            values = {at: at for at in range(len(self.labelled.classes))} | self.labelled.mask_values
            keys: dict[int, int | str] = {**grounds, **ids}
            store.set(annotated.LEGEND, [(keys[at], value) for at, value in values.items() if at in keys])
        return ids

    def _point_ids(self, ids: dict[int, int]) -> PointIds:
        """Each class gains those of the file's points that it lacks."""
        skeletons = self.labelled.skeletons if self._task == "keypoints" else {}
        given = {ids[at]: each for at, each in skeletons.items() if at in ids}
        for number, skeleton in given.items():
            self.store.extend_skeleton(number, skeleton)
        return _ids_of_points(self.store, given)

    def _originals(self, found: dict[str, _Imported], ids: dict[int, int], point_ids: PointIds) -> dict[str, Original]:
        """What the label files say of each image, if their format has more than the annotator edits."""
        originals = Originals(self.labelled, self._task, ids, point_ids)
        rows = {name: own for path, own in self._rows.items() if (name := self._name_of(path))}
        if rows:
            return {name: originals.of_rows(own) for name, own in rows.items() if self.store.is_untouched(name)}
        return {name: own for name, new in found.items() if (own := originals.of_image(new.image, new.objects))}


def _is_copy(copy: Path, photo: Path) -> bool:
    """Whether a file is a photo as an export holds it: with the same bytes, or saved upright.

    A table may name a file that is not there, and then the name alone tells.
    """
    if not photo.is_file():
        return False
    if not copy.is_file():
        return True
    return filecmp.cmp(photo, copy, shallow=False) or upright(photo, read_file(photo)) == read_file(copy)


def _ids_of_points(store: Store, given: Mapping[int, Skeleton]) -> PointIds:
    stored = store.skeletons()
    return {number: stored[number].ids_of(each) for number, each in given.items() if number in stored}


def suggest_labels(
    store: Store, name: str, labels: Labels, class_names: Sequence[str], skeletons: Mapping[int, Skeleton] | None = None
) -> bool:
    """Make a prediction the suggestions of an image, unless it has a person's labels. Returns whether they changed.

    `class_names` and `skeletons` are those that the model was trained with. Classes that were removed are left out.
    """
    found: list[Fields]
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
        if skeletons:
            point_ids = _ids_of_points(store, {number: skeletons[at] for at, number in ids.items()})
            follows = store.boxes_follow_points
            objects = [with_point_ids(each, point_ids.get(each["class"], []), labels.size, follows) for each in objects]
        if is_changed := bool(objects or store.labels(name).objects):
            _put(store, name, labels.size, objects, PREDICTED, is_done=False)
    return is_changed


def _put(store: Store, name: str, size: Size, objects: list[Fields], prefix: str, is_done: bool) -> None:
    """Replace the objects of an image. The new ones share no id with those, which a page may still hold."""
    revision = store.labels(name).revision
    shared = {"source": "import", "accepted": is_done}
    objects = [{"id": f"{prefix}{revision}-{at}", **each, **shared} for at, each in enumerate(objects)]
    store.save(name, StoredLabels(objects, is_done, size, revision), untouched=not is_done)
