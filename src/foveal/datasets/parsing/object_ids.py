"""Whether the values of masks number objects, as those of Cellpose and StarDist do, and not classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from foveal.base.reading import read_each
from foveal.datasets import Need
from foveal.datasets.parsing import rasters
from foveal.datasets.parsing.class_table import ClassTable
from foveal.datasets.parsing.source import Source
from foveal.labels import masks
from foveal.labels.labels import is_background

_SAMPLE = 32
"""This many values of this many masks are looked at."""
_WHOLE = 0.8
"""The share of objects that are one connected region. The others are cut in two by what lies before them."""
_ENOUGH_MASKS = 8
_FEW = 4
"""So many classes are often one region each, as the optic disc and its cup are."""
_MANY = 16
"""Few masks have more classes than this that are each one region. Those that do, as of teeth, skip some numbers."""
_MOST = 64
"""No mask has more such classes than this."""


class _Content(NamedTuple):
    values: list[int]
    """Those that are neither the background nor unlabelled."""
    is_whole: list[bool]
    """Whether each of some of them is one connected region, of more than the lone pixel that noise leaves."""
    has_ground: bool


def hold_ids(source: Source, paths: Sequence[Path], table: ClassTable | None) -> bool:
    """Whether to read the masks as objects of one class. Where that is only likely, the task decides."""
    names = [name for name in table.names if not is_background(name)] if table else []
    if source.options.mask_values or (table and (len(table.names) > 2 or len(names) != 1 or table.colours)):
        return False
    if table and max(table.values or [0]) > 1:  # the list says what the values mean
        return False
    results = read_each(lambda path: _content(path, source.options.ignore), paths[:_SAMPLE])
    found = [each for each in results if isinstance(each, _Content) and each.values]  # reading names the others
    several = [each for each in found if len(each.values) > 1]
    if len(several) <= len(found) / 4 or np.mean([each.has_ground for each in several]) <= 0.5:
        return False
    if np.mean([whole for each in several for whole in each.is_whole]) < _WHOLE:
        return False
    most = max(len(each.values) for each in several)
    # Organs have the same values in every mask, and objects come in any number.
    are_fixed = len(several) >= _ENOUGH_MASKS and len({tuple(each.values) for each in several}) == 1
    is_cellpose = all(path.stem.endswith("_masks") for path in paths) and most > _FEW and not are_fixed
    are_counted = all(each.values[-1] == len(each.values) for each in several)
    are_many = most > (_MANY if are_counted else _MOST)
    if table or is_cellpose or are_many or (source.need is Need.MASKS and not are_fixed):
        source.note(
            "Each value of a mask is one region, so it is read as one object. If the values are classes, name them "
            "in classes.txt."
        )
        return True
    source.findings.warnings.append(
        "The values of the masks are read as classes, though each is one region. If they number objects, write "
        "the objects' one class in classes.txt; if they are classes, name them all there."
    )
    return False


def _content(path: Path, ignore: int | None) -> _Content:
    ids = rasters.read_raster(path, rasters.BLACK_AND_WHITE).values
    present = rasters.distinct(ids).tolist()
    values = [value for value in present if value not in (0, ignore, *rasters.WHITES, rasters.VOC_OUTLINE)]
    sample = values[:: len(values) // _SAMPLE + 1] if len(values) > 1 else []
    regions = masks.from_ids(np.where(np.isin(ids, sample), ids, 0)) if sample else {}
    patches = [masks.patch(regions[value])[0] for value in sample]
    is_whole = [each.size > 1 and cv2.connectedComponents(each.view(np.uint8))[0] == 2 for each in patches]
    return _Content(values, is_whole, 0 in present)
