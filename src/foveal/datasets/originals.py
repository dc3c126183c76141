"""Imported labels as their file had them, so that an export in that format changes only what was edited."""

from dataclasses import dataclass, field
from typing import Any

Entry = dict[str, Any]
"""A JSON object of a label file, with every key that it had."""


@dataclass(frozen=True, eq=False)
class Header:
    """What a label file says of all its images."""

    format: str
    fields: Entry = field(default_factory=dict)
    """Every key of a COCO file. Its `images` and `annotations` list only their ids, which give their order."""
    classes: dict[str, int] = field(default_factory=dict)
    """The annotator's class for each category id of the file."""


@dataclass(frozen=True)
class Original:
    """What a label file says of one image."""

    header: Header
    image: Entry
    entries: list[Entry]
    """Its COCO annotations or LabelMe shapes. An object names those that it was made of by their positions."""
    editable: list[int] = field(default_factory=list)
    """The positions that became objects. The other entries, such as plain boxes, are only carried along."""

    @property
    def carried(self) -> dict[int, Entry]:
        editable = set(self.editable)
        return {at: entry for at, entry in enumerate(self.entries) if at not in editable}
