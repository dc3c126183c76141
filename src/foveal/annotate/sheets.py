"""A sheet as a request brings it: nothing reaches the store that a reader could not take."""

from collections.abc import Callable, Collection
from typing import Any

from foveal.base.errors import UsageError
from foveal.datasets.formats.annotated import UNLABELLED
from foveal.datasets.store import StoredLabels
from foveal.labels import masks

_MOST_OBJECTS = 5000
_FARTHEST = 1e6


def _is_whole(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**53


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _FARTHEST


def _is_list(value: Any, is_item: Callable[[Any], bool], fewest: int, most: float = float("inf")) -> bool:
    return isinstance(value, list) and fewest <= len(value) <= most and all(map(is_item, value))


def _is_point(value: Any) -> bool:
    return _is_list(value, is_number, 2, 2)


def _is_ring(value: Any) -> bool:
    return _is_list(value, _is_point, 3)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= 64 and value.isprintable()


_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "id": (_is_word, "text of up to 64 letters"),
    "class": (_is_whole, "the id of a class"),
    "parts": (lambda value: _is_list(value, _is_ring, 1), "a list of polygons, each of three or more [x, y]"),
    "accepted": (lambda value: isinstance(value, bool), "true or false"),
    "crowd": (lambda value: isinstance(value, bool), "true or false"),
    "box": (lambda value: _is_list(value, is_number, 4, 4), "[x, y, width, height]"),
    "first": (_is_ring, "a polygon"),
    "fixed": (lambda value: _is_list(value, _is_point, 0), "a list of [x, y]"),
    "edits": (lambda value: _is_whole(value) and value >= 0, "a count"),
    "batch": (_is_whole, "the revision that imported it"),
    "entries": (lambda value: _is_list(value, _is_whole, 0), "a list of positions in the imported file"),
    "score": (is_number, "a number"),
    "source": (_is_word, "text of up to 64 letters"),
    "mask": (lambda value: isinstance(value, dict) and value.keys() == {"size", "counts"}, "COCO's RLE"),
}
_NEEDED = ("id", "class", "parts", "accepted")


def sheet_from(body: dict[str, Any], size: tuple[int, int], classes: Collection[int]) -> StoredLabels:
    objects = body.get("objects")
    if not _is_whole(body.get("revision")) or not isinstance(body.get("done"), bool):
        raise UsageError('"revision" is the whole number that was last read, and "done" is true or false.')
    if not isinstance(objects, list) or not _is_list(objects, lambda each: isinstance(each, dict), 0, _MOST_OBJECTS):
        raise UsageError(f'"objects" is a list of up to {_MOST_OBJECTS:,} objects.')
    for position, item in enumerate(objects, 1):
        if fault := _fault_of(item, size, classes):
            raise UsageError(f"Object {position}: {fault}.")
    if len({each["id"] for each in objects}) < len(objects):
        raise UsageError("Two objects have the same id.")
    return StoredLabels(objects, body["done"], size, body["revision"])


def _fault_of(item: dict[str, Any], size: tuple[int, int], classes: Collection[int]) -> str | None:
    for key in (*_NEEDED, *item):
        if key not in _FIELDS:
            return f"there is no key {key!r}"
        if not _FIELDS[key][0](item.get(key)):
            return f'"{key}" is {_FIELDS[key][1]}'
    if item["class"] not in (*classes, UNLABELLED):
        return f"there is no class {item['class']}"
    if "mask" in item:
        try:
            masks.from_runs(masks.runs(item["mask"]), size)
        except (ValueError, AttributeError):
            return "its mask is damaged, or not of the image's size"
        if item["mask"]["size"] != list(size[::-1]):
            return "its mask is not of the image's size"
    return None
