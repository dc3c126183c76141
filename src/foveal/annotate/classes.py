"""The names and colours that a class may have."""

import re

from foveal.base.errors import UsageError
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.shapes import IGNORE
from foveal.labels.labels import is_background
from foveal.report.drawing import palette

_LONGEST_NAME = 100


def colour_of(position: int) -> str:
    return f"#{bytes(palette(position + 1)[position]).hex()}"


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip("\0 \t\r\n") or len(name) > _LONGEST_NAME:
        raise UsageError(f"A class name is 1 to {_LONGEST_NAME} letters.")
    if not (name := class_name(name.replace("\0", " ").strip() or "?")).isprintable():
        raise UsageError("A class name has only printable letters.")
    if is_background(name) or name == IGNORE:
        raise UsageError(f"{name} means what is no object in label files, so it cannot be a class.")
    return name


def checked_colour(colour: object) -> str:
    if not isinstance(colour, str) or not re.fullmatch(r"#[0-9a-fA-F]{6}", colour):
        raise UsageError("A colour is written as #rrggbb.")
    return colour
