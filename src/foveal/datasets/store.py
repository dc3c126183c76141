"""The annotator's labels: one SQLite file, in which a change is on the disk before its call returns."""

import contextlib
import json
import os
import sqlite3
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import shapely

from foveal.base.errors import UsageError
from foveal.base.files import require_version
from foveal.datasets import Need
from foveal.datasets.export import Header, Original
from foveal.datasets.stored_skeletons import StoredSkeleton
from foveal.labels.labels import Skeleton, is_background
from foveal.labels.palette import palette

FILE = "labels.sqlite"
FORMAT = 4
_APPLICATION = 0x666F766C  # "fovl"
_TABLES = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE classes (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, colour TEXT NOT NULL)",
    "CREATE TABLE sheets (image TEXT PRIMARY KEY, revision INTEGER NOT NULL, done INTEGER NOT NULL,"
    " width INTEGER NOT NULL, height INTEGER NOT NULL, accepted INTEGER NOT NULL, pending INTEGER NOT NULL,"
    " objects TEXT NOT NULL)",
    "CREATE TABLE lessons (number INTEGER PRIMARY KEY AUTOINCREMENT, image TEXT NOT NULL, object TEXT NOT NULL,"
    " source TEXT, first_iou REAL, edits INTEGER, UNIQUE (image, object))",
)
"""The tables of format 1. A new file starts with them, and is upgraded like an old one.

A row of `sheets` is a `StoredLabels`, and a row of `lessons` is an `AcceptedObject`.
"""
_TO_FORMAT_2 = (
    "CREATE TABLE removed_classes (id INTEGER PRIMARY KEY, name TEXT NOT NULL, colour TEXT NOT NULL)",
    "CREATE TABLE former_names (class INTEGER NOT NULL, name TEXT NOT NULL)",
    "CREATE TABLE splits (image TEXT PRIMARY KEY, split TEXT NOT NULL)",
    "CREATE TABLE backgrounds (image TEXT PRIMARY KEY)",
    "CREATE TABLE headers (id INTEGER PRIMARY KEY, content TEXT NOT NULL UNIQUE)",
    "CREATE TABLE originals (image TEXT PRIMARY KEY, header INTEGER NOT NULL, content TEXT NOT NULL)",
    "ALTER TABLE sheets ADD COLUMN untouched INTEGER NOT NULL DEFAULT 0",
    # In format 1, each suggestion names the revision that imported it.
    "UPDATE sheets SET untouched = NOT done AND NOT EXISTS"
    " (SELECT 1 FROM json_each(objects) WHERE json_extract(value, '$.batch') IS NOT revision)",
    "PRAGMA user_version = 2",
)
_TO_FORMAT_3 = (
    # A row for each row of `sheets`. A save gives it the highest version, and lists the accepted classes.
    "CREATE TABLE changes"
    " (version INTEGER PRIMARY KEY AUTOINCREMENT, image TEXT NOT NULL UNIQUE, classes TEXT NOT NULL)",
    "INSERT INTO changes SELECT NULL, image, (SELECT json_group_array(DISTINCT json_extract(value, '$.class'))"
    " FROM json_each(objects) WHERE json_extract(value, '$.accepted')) FROM sheets",
    "CREATE TABLE drawn_splits (image TEXT PRIMARY KEY, split TEXT NOT NULL)",
    "CREATE TABLE reviews (list TEXT NOT NULL, suspect INTEGER NOT NULL, PRIMARY KEY (list, suspect))",
    "PRAGMA user_version = 3",
)
_TO_FORMAT_4 = (
    # From here on, an object may also have an `angle` or `keypoints`.
    "CREATE TABLE skeletons (class INTEGER PRIMARY KEY, content TEXT NOT NULL)",
    "PRAGMA user_version = 4",
)
_UPGRADES = {1: _TO_FORMAT_2, 2: _TO_FORMAT_3, 3: _TO_FORMAT_4}
"""The statements that take a file of each format to the next."""
PREDICTED = "predicted-"
"""How the id of an object that a model suggested begins."""
PLACEHOLDER = "object"
"""The class that a project of regions has until someone names another, so that drawing can begin at once."""


class Kind(NamedTuple):
    """The kind of label that a task's project holds."""

    name: str
    key: str | None
    """The key of an object that holds its place in the image."""
    need: Need


KINDS = {
    "classify": Kind("image classes", None, Need.CLASSES),
    "detect": Kind("boxes", "box", Need.BOXES),
    "keypoints": Kind("keypoints", "keypoints", Need.KEYPOINTS),
    "segment": Kind("class masks", "mask", Need.PIXELS),
    "instances": Kind("polygons", "parts", Need.MASKS),
}


class StoredClass(TypedDict):
    id: int
    name: str
    colour: str


class Mark(TypedDict):
    """What a list of images shows of one."""

    done: bool
    accepted: int
    pending: int
    revision: int
    classes: list[int]
    """The ids of the classes of its accepted objects."""


@dataclass(frozen=True)
class StoredLabels:
    """The labels of one image."""

    objects: list[dict[str, Any]] = field(default_factory=list)
    """Each object has `id`, `class`, `accepted` and the key of its `Kind`; docs/annotate-files.md lists the others."""
    done: bool = False
    size: tuple[int, int] = (0, 0)
    revision: int = 0
    """How often it has been saved."""


@dataclass(frozen=True)
class AcceptedObject:
    """An accepted object. A change to its shape gives it a new, higher number."""

    number: int
    image: str
    object: str
    source: str | None
    first_iou: float | None
    edits: int | None


class Outdated(Exception):
    """An image's labels were saved by someone else since the revision that a change was made on."""

    def __init__(self, current: StoredLabels) -> None:
        self.current = current


def is_store(path: Path) -> bool:
    return path.name == FILE and path.is_file()


def store_in(data: Path) -> Path | None:
    """The absolute path of the store that `data` is or holds."""
    return next((path.absolute() for path in (data.expanduser(), data.expanduser() / FILE) if is_store(path)), None)


class Store:
    """An open labels.sqlite. Threads may share one, and several processes may each open the file."""

    def __init__(self, path: Path, images: Path | None = None) -> None:
        """With `images`, a file that does not exist is made for that folder, and one of an older format is upgraded.

        Without, a file of an older format stays as it is, and a copy in memory is read.
        """
        self.path = path
        self._lock = threading.RLock()
        try:
            self._db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            # EXTRA also syncs the folder once the journal is gone, which is the moment of the commit.
            self._db.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
            if images and not self._rows("SELECT 1 FROM sqlite_master"):
                self._create(images)
            is_ours = self._rows("PRAGMA application_id") == [(_APPLICATION,)]
            require_version(path, self._format if is_ours else None, FORMAT)
            if self._format < FORMAT:
                self._upgrade(in_place=images is not None)
        except sqlite3.Error as error:
            raise UsageError(f"{path} cannot be opened: {error}. If it is damaged, restore it from a copy.") from error

    def _create(self, images: Path) -> None:
        with self.transaction():
            for statement in (*_TABLES, f"PRAGMA application_id = {_APPLICATION}", "PRAGMA user_version = 1"):
                self._db.execute(statement)
            self.set("id", uuid.uuid4().hex)
            self.point_at(images)

    @property
    def _format(self) -> int:
        return self._rows("PRAGMA user_version")[0][0]

    def _upgrade(self, in_place: bool) -> None:
        if not in_place:
            with contextlib.closing(self._db) as stored:
                self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
                stored.backup(self._db)
        with self.transaction():
            for older in range(self._format, FORMAT):  # another process may have come first
                for statement in _UPGRADES[older]:
                    self._db.execute(statement)

    def copy_to(self, path: Path) -> None:
        """Write the labels as they are at this moment to a new store of the same images.

        Images that have nothing but suggestions are left out. After a round, those are nearly all of the file.
        """
        images = self.images
        tables = self._rows("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
        conditions = {
            "sheets": "done OR accepted",
            "backgrounds": "image NOT IN (SELECT image FROM source.sheets WHERE pending OR NOT untouched)",
        }
        with contextlib.closing(Store(path, images)) as copy:
            copy._rows("ATTACH ? AS source", os.fsencode(self.path))
            with copy.transaction():
                for (table,) in tables:
                    rows = f"SELECT * FROM source.{table} WHERE {conditions.get(table, 'true')}"
                    copy._rows(f"INSERT OR REPLACE INTO main.{table} {rows}")
                copy.point_at(images)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the block's changes are kept, or none. Blocks may nest."""
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield

    def _rows(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(statement, values).fetchall()

    def get(self, name: str, default: Any = None) -> Any:
        rows = self._rows("SELECT value FROM settings WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else default

    def set(self, name: str, value: Any) -> None:
        self._rows("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, json.dumps(value))

    def point_at(self, images: Path) -> None:
        ways = [str(images)]
        if images.drive == self.path.drive:  # so that both can be moved together
            ways.insert(0, Path(os.path.relpath(images.resolve(), self.path.parent.resolve())).as_posix())
        self.set("images", ways)

    @property
    def images(self) -> Path:
        """The folder that the names of images are below."""
        ways = [Path(os.path.normpath(self.path.parent.resolve() / way)) for way in self.get("images")]
        return next((way for way in ways if way.is_dir()), ways[-1])

    @property
    def task(self) -> str:
        """One of `KINDS`."""
        return self.get("task", "instances")

    @property
    def is_new(self) -> bool:
        """Whether the task is still open: none was chosen, and no image has labels."""
        return self.get("task") is None and not self._labelled_image("accepted OR pending OR done")

    def choose_task(self, task: str) -> None:
        """Set the task, unless a label would be lost or would change its meaning."""
        with self.transaction():
            # An image that is done and has no object is the same to every task of regions.
            empty_counts = "classify" in (task, self.task)
            image = self._labelled_image("accepted OR pending" + " OR done" * empty_counts)
            image = image or next(iter(self.backgrounds() if empty_counts else []), None)
            if task != self.task and image:
                raise UsageError(
                    f"{self.path.parent} holds {KINDS[self.task].name}, as for {image}, so its task stays "
                    f"{self.task}. For {KINDS[task].name}, start foveal annotate with another --labels."
                )
            if task == "classify":
                self.forget_placeholder()
            elif ground := [each["name"] for each in self.classes() if is_background(each["name"])]:
                raise UsageError(f"Among {KINDS[task].name}, {ground[0]} cannot be a class. Remove it first.")
            self.set("task", task)

    def _labelled_image(self, condition: str) -> str | None:
        rows = self._rows(f"SELECT image FROM sheets WHERE {condition} LIMIT 1")
        return rows[0][0] if rows else None

    def classes(self) -> list[StoredClass]:
        rows = self._rows("SELECT id, name, colour FROM classes ORDER BY id")
        return [{"id": number, "name": name, "colour": colour} for number, name, colour in rows]

    def put_class(self, number: int | None, name: str, colour: str = "") -> int:
        """Change the class `number`, or add one, and return its id. No id is ever given to a second class."""
        with self.transaction():
            colour = colour or f"#{bytes(palette(len(self.classes()) + 1)[-1]).hex()}"
            if self._rows("SELECT 1 FROM classes WHERE name = ? AND id IS NOT ?", name, number):
                raise UsageError(f"There is already a class named {name}.")
            if number is None:
                removed = self._rows("SELECT id FROM removed_classes WHERE name = ?", name)
                number = removed[0][0] if removed else max([0, *self.class_ids()]) + 1
            self._rows("INSERT INTO former_names SELECT id, name FROM classes WHERE id = ? AND name != ?", number, name)
            self._rows("DELETE FROM removed_classes WHERE id = ?", number)
            self._rows("INSERT OR REPLACE INTO classes VALUES (?, ?, ?)", number, name, colour)
        return number

    def add_class(self, name: str, colour: str = "") -> int:
        """Add a class, and return its id. It takes the place and the skeleton of a `PLACEHOLDER` with no objects."""
        with self.transaction():
            unused = self._unused_placeholder()
            number = self.put_class(None, name, colour)
            if unused is not None:
                self.remove_class(unused)
                self._rows(
                    "INSERT OR IGNORE INTO skeletons SELECT ?, content FROM skeletons WHERE class = ?", number, unused
                )
        return number

    def ensure_class(self) -> None:
        """Give a project of regions that has no class the `PLACEHOLDER`."""
        if self.task != "classify" and not self.classes():
            self.put_class(None, PLACEHOLDER)

    def forget_placeholder(self) -> None:
        """Remove a `PLACEHOLDER` that has no objects. If no image was ever saved, its id is free for another class."""
        with self.transaction():
            if (unused := self._unused_placeholder()) is not None:
                self._retire_class(unused)
                if not self.version:
                    self._rows("DELETE FROM removed_classes WHERE id = ?", unused)
                    self._rows("DELETE FROM skeletons WHERE class = ?", unused)

    def _unused_placeholder(self) -> int | None:
        classes = self.classes()
        is_alone = self.task != "classify" and [each["name"] for each in classes] == [PLACEHOLDER]
        return classes[0]["id"] if is_alone and not self._images_with(classes[0]["id"]) else None

    def removed_classes(self) -> list[StoredClass]:
        rows = self._rows("SELECT id, name, colour FROM removed_classes")
        return [{"id": number, "name": name, "colour": colour} for number, name, colour in rows]

    def class_ids(self) -> list[int]:
        """The ids of the classes, and of those that were removed: an undo may bring their objects back."""
        return [row[0] for row in self._rows("SELECT id FROM classes UNION SELECT id FROM removed_classes")]

    def classes_once_named(self, name: str) -> list[int]:
        """The ids of the class that has this name, and then of those that had it, latest first."""
        former = "SELECT class FROM former_names WHERE name = ? ORDER BY rowid DESC"
        queries = "SELECT id FROM classes WHERE name = ?", former, "SELECT id FROM removed_classes WHERE name = ?"
        return [row[0] for query in queries for row in self._rows(query, name)]

    def _restore_classes(self, objects: list[dict[str, Any]]) -> None:
        used = {each["class"] for each in objects}
        for number, name, colour in self._rows("SELECT * FROM removed_classes"):
            if number in used:
                taken = {each["name"] for each in self.classes()}
                self.put_class(number, f"{name} ({number})" if name in taken else name, colour)

    def remove_class(self, number: int) -> None:
        """Remove a class that only a model's suggestions have, and those with it."""
        with self.transaction():
            for image in self._images_with(number):
                if not self.has_only_predictions(image):
                    raise UsageError(f"That class has objects, as in {image}. Relabel or delete them first.")
                labels = self.labels(image)
                others = [each for each in labels.objects if each["class"] != number]
                self.save(image, replace(labels, objects=others), untouched=True)
            self._retire_class(number)
            if not self.classes() and self.task != "classify":
                raise UsageError("The last class cannot be removed. Rename it.")

    def _retire_class(self, number: int) -> None:
        self._rows("INSERT INTO removed_classes SELECT * FROM classes WHERE id = ?", number)
        self._rows("DELETE FROM classes WHERE id = ?", number)

    def _images_with(self, number: int) -> list[str]:
        """The images that have an object of this class. Those that someone has worked on come first."""
        has_class = "EXISTS (SELECT 1 FROM json_each(objects) WHERE json_extract(value, '$.class') = ?)"
        return [row[0] for row in self._rows(f"SELECT image FROM sheets WHERE {has_class} ORDER BY untouched", number)]

    def skeletons(self) -> dict[int, StoredSkeleton]:
        """The skeleton of each class that has or had one, by its id."""
        return {number: StoredSkeleton(**json.loads(each)) for number, each in self._rows("SELECT * FROM skeletons")}

    def skeletons_in_use(self) -> dict[int, StoredSkeleton]:
        """Those that have points, of the classes that a project of keypoints has now."""
        present = {each["id"] for each in self.classes() if self.task == "keypoints"}
        return {number: each for number, each in self.skeletons().items() if each.points and number in present}

    def put_skeleton(self, number: int, skeleton: StoredSkeleton) -> None:
        self._rows("INSERT OR REPLACE INTO skeletons VALUES (?, ?)", number, json.dumps(vars(skeleton)))

    def extend_skeleton(self, number: int, given: Skeleton) -> None:
        """Give a class those points of a label file or a model that it never had."""
        with self.transaction():
            others = self.skeletons()
            self.put_skeleton(number, others.pop(number, StoredSkeleton()).extended(given, others.values()))

    @property
    def boxes_follow_points(self) -> bool:
        """Whether objects are done, and none of them has a box of its own."""
        has_box = """done AND objects LIKE '%"box":%'"""
        return bool(self._labelled_image("done AND accepted")) and not self._labelled_image(has_box)

    def splits(self) -> dict[str, str]:
        """The split of each image that was imported with one."""
        return dict(self._rows("SELECT image, split FROM splits"))

    def put_split(self, image: str, split: str) -> None:
        self._rows("INSERT OR REPLACE INTO splits VALUES (?, ?)", image, split)

    def training_splits(self) -> dict[str, str]:
        """The split of each image that was imported with one, or else was drawn into one at random."""
        return dict(self._rows("SELECT image, split FROM drawn_splits")) | self.splits()

    def put_drawn_splits(self, splits: Mapping[str, str]) -> None:
        """Record splits that hold in training, and not in exports. An image keeps the first that it was drawn into."""
        with self.transaction():
            self._db.executemany("INSERT OR IGNORE INTO drawn_splits VALUES (?, ?)", splits.items())

    def reviewed(self, digest: str) -> frozenset[int]:
        """The positions of the rows that are marked as reviewed in the list of suspects that has this digest."""
        return frozenset(row[0] for row in self._rows("SELECT suspect FROM reviews WHERE list = ?", digest))

    def put_reviewed(self, digest: str, rows: Iterable[int], is_reviewed: bool) -> None:
        mark = "INSERT OR IGNORE INTO reviews VALUES (?, ?)"
        clear = "DELETE FROM reviews WHERE list = ? AND suspect = ?"
        with self.transaction():
            self._db.executemany(mark if is_reviewed else clear, [(digest, row) for row in rows])

    def backgrounds(self) -> list[str]:
        """The images that were imported as showing no object, and that have had no edit and no suggestion since."""
        changed = "SELECT image FROM sheets WHERE pending OR NOT untouched"
        return [row[0] for row in self._rows(f"SELECT image FROM backgrounds EXCEPT {changed}")]

    def put_background(self, image: str) -> None:
        self._rows("INSERT OR IGNORE INTO backgrounds VALUES (?)", image)

    def originals(self) -> dict[str, Original]:
        now = {"points_now": {str(number): each.points for number, each in self.skeletons_in_use().items()}}
        headers = {number: Header(**json.loads(each) | now) for number, each in self._rows("SELECT * FROM headers")}
        rows = self._rows("SELECT * FROM originals")
        return {image: Original(headers[header], *json.loads(content)) for image, header, content in rows}

    def put_originals(self, originals: Mapping[str, Original]) -> None:
        with self.transaction():
            numbers = {}
            for header in dict.fromkeys(each.header for each in originals.values()):
                self._rows("INSERT OR IGNORE INTO headers VALUES (NULL, ?)", content := json.dumps(vars(header)))
                numbers[header] = self._rows("SELECT id FROM headers WHERE content = ?", content)[0][0]
            for image, each in originals.items():
                content = json.dumps([each.image, each.entries, each.editable, each.boxes, each.digest])
                self._rows("INSERT OR REPLACE INTO originals VALUES (?, ?, ?)", image, numbers[each.header], content)

    def labels(self, image: str) -> StoredLabels:
        return self._labels_where("image = ?", image).get(image, StoredLabels())

    def all_labels(self, only_done: bool) -> dict[str, StoredLabels]:
        return self._labels_where("done" if only_done else "done OR accepted")

    def _labels_where(self, condition: str, *values: object) -> dict[str, StoredLabels]:
        columns = "image, objects, done, width, height, revision"
        rows = self._rows(f"SELECT {columns} FROM sheets WHERE {condition} ORDER BY image", *values)
        return {row[0]: StoredLabels(json.loads(row[1]), bool(row[2]), row[3:5], row[5]) for row in rows}

    @property
    def version(self) -> int:
        """A number that rises with every save."""
        return self._rows("SELECT max(version) FROM changes")[0][0] or 0

    def marks(self, since: int = 0) -> dict[str, Mark]:
        """The mark of each image that was saved after the `version` `since`."""
        columns = "image, done, accepted, pending, revision, classes"
        rows = self._rows(f"SELECT {columns} FROM changes JOIN sheets USING (image) WHERE version > ?", since)
        return {
            image: Mark(done=bool(done), accepted=accepted, pending=pending, revision=revision, classes=json.loads(ids))
            for image, done, accepted, pending, revision, ids in rows
        }

    def is_untouched(self, image: str) -> bool:
        """Whether an image was never saved, or last by an import of suggestions. Newer ones may replace those."""
        return not self._rows("SELECT 1 FROM sheets WHERE image = ? AND NOT untouched", image)

    def has_only_predictions(self, image: str) -> bool:
        """Whether a model may replace what an image has. Labels that were imported for review are a person's."""
        if not self.is_untouched(image):
            return False
        objects = self.labels(image).objects
        is_background = not objects and self._rows("SELECT 1 FROM backgrounds WHERE image = ?", image)
        return not is_background and all("score" in each or each["id"].startswith(PREDICTED) for each in objects)

    def save(self, image: str, labels: StoredLabels, untouched: bool = False) -> int:
        """Replace the revision that `labels` names, and return the new one.

        An image is not done if the save brings an object that is not accepted: it would train as background.
        """
        with self.transaction():
            if (old := self.labels(image)).revision != labels.revision:
                raise Outdated(old)
            accepted = sum(each["accepted"] for each in labels.objects)
            done = labels.done and _pending(labels) <= _pending(old)
            row = (image, old.revision + 1, done, *labels.size, accepted, len(labels.objects) - accepted)
            content = json.dumps(labels.objects)
            self._rows("INSERT OR REPLACE INTO sheets VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", *row, content, untouched)
            classes = dict.fromkeys(each["class"] for each in labels.objects if each["accepted"])
            self._rows("INSERT OR REPLACE INTO changes VALUES (NULL, ?, ?)", image, json.dumps(list(classes)))
            self._restore_classes(labels.objects)
            self._update_accepted(image, old.objects, labels.objects)
        return old.revision + 1

    def _update_accepted(self, image: str, before: list[dict[str, Any]], after: list[dict[str, Any]]) -> None:
        def trainable(objects: Iterable[dict[str, Any]]) -> dict[str, dict[str, Any]]:
            polygons = (each for each in objects if "parts" in each)
            return {each["id"]: each for each in polygons if each["accepted"] and not each.get("crowd")}

        old, new = trainable(before), trainable(after)
        same = {name for name in old.keys() & new.keys() if old[name]["parts"] == new[name]["parts"]}
        for name in old.keys() - same:
            self._rows("DELETE FROM lessons WHERE image = ? AND object = ?", image, name)
        for name, each in new.items():
            if name not in same:
                facts = each.get("source"), _first_iou(each), each.get("edits")
                self._rows("INSERT INTO lessons VALUES (NULL, ?, ?, ?, ?, ?)", image, name, *facts)

    def accepted_objects(self, most: int) -> list[AcceptedObject]:
        """The `most` newest objects to learn from, oldest first."""
        rows = self._rows("SELECT * FROM lessons ORDER BY number DESC LIMIT ?", most)
        return [AcceptedObject(*row) for row in reversed(rows)]


def _pending(labels: StoredLabels) -> set[str]:
    return {each["id"] for each in labels.objects if not each["accepted"]}


def _first_iou(item: dict[str, Any]) -> float | None:
    """The IoU of the polygon that was first proposed with the object as it is."""
    if "first" not in item:
        return None
    first, *parts = (shapely.make_valid(shapely.Polygon(ring)) for ring in (item["first"], *item["parts"]))
    final = shapely.union_all(parts)
    return first.intersection(final).area / (first.union(final).area or 1)
