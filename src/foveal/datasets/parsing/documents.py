"""JSON, YAML and XML files, with every fault in them turned into a message that names the file."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from foveal.base.errors import UsageError
from foveal.base.limits import MOST_BYTES, read_document, too_large

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
"""What Python raises where a file lacks a key or has a value of the wrong kind."""
_HEAD_BYTES = 65536


def mentions(path: Path, pattern: str) -> bool:
    """Whether the start of a file matches `pattern`: enough to tell its format, without parsing it."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    return re.search(pattern.encode(), head.replace(b"\r", b"\n")) is not None


def read_json(path: Path) -> Any:
    try:
        return read_document(path, "JSON", functools.partial(json.loads, strict=False))
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}). "
            "Mend it, or export it again."
        ) from error


class _TextLoader(yaml.SafeLoader):
    """It leaves values as they are written. YAML would take `010` for 8, `12:30` for 750 and `no` for false."""


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_TextLoader.yaml_constructors = yaml.SafeLoader.yaml_constructors | {
    f"tag:yaml.org,2002:{tag}": yaml.SafeLoader.construct_yaml_str for tag in ("bool", "float", "int", "timestamp")
}


def yaml_without(text: str, is_dropped: Callable[[str], object]) -> str:
    """A YAML mapping as it is written, less some of its keys and their values."""
    blocks = re.finditer(r"(?m)^(\w+) *:.*(\n(?!\w).*)*", text)
    return "".join(f"{block[0].rstrip()}\n" for block in blocks if not is_dropped(block[1]))


def read_yaml(path: Path) -> Any:
    """The lists and mappings of a file, in which every value is text or None."""
    try:
        return read_document(path, "YAML", functools.partial(_parse_yaml, path))
    except (yaml.YAMLError, OverflowError) as error:  # the second is of an escape past Unicode
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise UsageError(
            f"{path} is not valid YAML{where} ({getattr(error, 'problem', error)}). "
            "Indent with spaces, and put Windows paths in single quotes."
        ) from error


def _parse_yaml(path: Path, text: str) -> Any:
    """Aliases of aliases make a huge value of a few lines, so its size is measured before it is built."""

    @functools.cache
    def size(node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(size(key) + size(value) for key, value in node.value)
        return 1 + (sum(map(size, node.value)) if isinstance(node, yaml.SequenceNode) else len(node.value))

    loader = _TextLoader(text)
    if (root := loader.get_single_node()) and size(root) > MOST_BYTES["YAML"]:
        raise too_large(path, "YAML", "has aliases that expand to")
    return root and loader.construct_document(root)


def read_xml(path: Path) -> ElementTree.Element:
    def parse(text: str) -> ElementTree.Element:
        if "<!ENTITY" in text:  # entities can read other files, or expand without end
            raise UsageError(f"{path} declares XML entities, which are not read. Remove its DOCTYPE.")
        return ElementTree.fromstring(text.lstrip())

    try:
        return read_document(path, "XML", parse)
    except ElementTree.ParseError as error:
        raise UsageError(f"{path} is not valid XML ({error}). Mend it, or export it again.") from error


@contextlib.contextmanager
def expecting(path: Path, part: str) -> Iterator[None]:
    """Inside this block, a missing key or a value of the wrong kind is the fault of `part` of the file."""
    try:
        yield
    except UsageError:
        raise
    except MALFORMED as error:
        raise UsageError(f"{path}: {part} is malformed ({cause_of(error)}). Mend it, or export it again.") from error


def cause_of(error: Exception) -> str:
    """What one of `MALFORMED` says of the part of a file that raised it."""
    return f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")


def whole(value: Any) -> int:
    """A whole number, whether it was written as 3, 3.0 or "3"."""
    number = value if isinstance(value, int) else float(value)
    if number != int(number):
        raise ValueError(f"{value!r} is not a whole number")
    return int(number)


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """The size that a label file gives for its image. Tools that do not know it write nothing, 0 or -1."""
    size = whole(width or 0), whole(height or 0)
    return size if min(size) > 0 else None
