"""The vertices of PLY files. Faces are not read: a mesh library would refuse files for what a cloud does not need."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from foveal.clouds.attributes import Attributes, Contents, attribute_columns, attributes_of
from foveal.clouds.fields import require_few, require_whole

_BYTE_ORDERS: dict[str, Literal["<", ">", "="]] = {"binary_little_endian": "<", "binary_big_endian": ">", "ascii": "="}
_NUMPY_NAMES = {"char": "int8", "uchar": "uint8", "int": "int32", "uint": "uint32", "float": "float32"}
_WRITTEN_TYPES = {"uchar": "u1", "int": "<i4", "float": "<f4", "double": "<f8"}
"""The types that are written, narrowest first. Open3D skips a property of another, such as `ushort`."""


@dataclass
class _Element:
    name: str
    count: int
    properties: list[tuple[str, list[np.dtype]]] = field(default_factory=list)
    """Each name with its type, or for a list with the types of its length and of its items."""

    @property
    def scalars(self) -> np.dtype:
        return np.dtype([(name, types[0]) for name, types in self.properties if len(types) == 1])

    @property
    def has_lists(self) -> bool:
        return any(len(types) > 1 for _, types in self.properties)


def read_ply(path: Path, with_attributes: bool) -> Contents:
    with path.open("rb") as file:
        is_text, elements = _header(file)
        at = next((at for at, element in enumerate(elements) if element.name == "vertex"), None)
        if at is None or not set("xyz") <= set(elements[at].scalars.names or ()):
            raise ValueError("its header has no element vertex with the properties x, y and z")
        require_few(count := elements[at].count)
        if not count:
            return Contents(np.zeros((0, 3)))
        contents = (_text_vertices if is_text else _binary_vertices)(file, elements[:at], elements[at], with_attributes)
        require_whole(len(contents.points), count)
        if not any(element.count for element in elements[at + 1 :]) and not is_text and file.read(64).strip():
            raise ValueError("it is longer than its header says")
    return contents


def write_vertices(
    file: BinaryIO,
    count: int,
    precision: np.dtype,
    types: Mapping[str, np.dtype],
    blocks: Iterable[tuple[np.ndarray, Attributes]],
) -> None:
    """Write `count` points, which come in blocks [N, 3] with attributes of these `types`."""
    kinds = {
        name: next((word for word, wider in _WRITTEN_TYPES.items() if np.can_cast(kind, wider)), "double")
        for name, kind in (dict.fromkeys("xyz", precision) | dict(types)).items()
    }
    row = np.dtype([(name, _WRITTEN_TYPES[kind]) for name, kind in kinds.items()])
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {count}"]
    lines += [f"property {kind} {re.sub('[^!-~]', '_', name)}" for name, kind in kinds.items()]
    file.write("\n".join([*lines, "end_header\n"]).encode())
    for points, attributes in blocks:
        rows = np.empty(len(points), row)
        for name, values in (dict(zip("xyz", points.T, strict=True)) | attributes).items():
            rows[name] = values
        file.write(rows.tobytes())


def _header(file: BinaryIO) -> tuple[bool, list[_Element]]:
    """Whether the rest is text, and its elements."""
    if file.readline(64).decode("utf-8-sig", "replace").strip().lower() != "ply":
        raise ValueError("it does not start with the word ply")
    form, elements = "", []
    for line in file:
        match line.decode("ascii", "replace").lower().split():  # its comments may be in any encoding
            case ["format", name, *_] if name in _BYTE_ORDERS:
                form = name
            case ["element", name, count] if count.isdecimal():
                elements.append(_Element(name, int(count)))
            case ["property", "list", *kinds, name] | ["property", *kinds, name] if form and elements:
                types = [np.dtype(_NUMPY_NAMES.get(kind, kind)).newbyteorder(_BYTE_ORDERS[form]) for kind in kinds]
                elements[-1].properties.append((name, types))
            case ["end_header"]:
                return form == "ascii", elements
            case ["format" | "element" | "property", *_] as words:
                raise ValueError(f"its header's line {' '.join(words)!r} is not valid there")
    raise ValueError("its header has no line end_header")


def _text_vertices(file: BinaryIO, before: list[_Element], vertex: _Element, with_attributes: bool) -> Contents:
    """They are read in 64 bits even if they are declared as `float`, which would round survey coordinates."""
    names = [name for name, _ in itertools.takewhile(lambda each: len(each[1]) == 1, vertex.properties)]
    if not set("xyz") <= set(names):
        raise ValueError("its vertices have a list before their coordinates")
    kept = attribute_columns(names if with_attributes else ())
    start = sum(element.count for element in before)
    lines = itertools.islice(filter(bytes.strip, file), start, start + vertex.count)
    if not (first := next(lines, None)):
        return Contents(np.zeros((0, 3)))
    rows = np.loadtxt(itertools.chain([first], lines), usecols=[*map(names.index, "xyz"), *kept.values()], ndmin=2)
    return Contents.of_table(rows, kept)


def _binary_vertices(file: BinaryIO, before: list[_Element], vertex: _Element, with_attributes: bool) -> Contents:
    for element in before:
        _scalar_bytes(file, element)
    data = _scalar_bytes(file, vertex)
    rows = np.frombuffer(data, vertex.scalars, len(data) // vertex.scalars.itemsize)
    return Contents(rows, attributes_of(rows) if with_attributes else {})


def _scalar_bytes(file: BinaryIO, element: _Element) -> bytes | bytearray:
    """The element's rows without their lists, as far as the file goes."""
    if not element.has_lists:
        require_few(element.count)
        return file.read(element.count * element.scalars.itemsize)
    data = bytearray()
    for _ in range(element.count):
        for _, (first, *items) in element.properties:
            if len(value := file.read(first.itemsize)) < first.itemsize:
                return data
            if items:
                file.seek(int(np.frombuffer(value, first)[0]) * items[0].itemsize, 1)
            else:
                data += value
    return data
