"""Which class each value in a mask stands for, from the flags, the list of classes and the masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError, counted, some
from foveal.datasets.dataset import UnknownValue
from foveal.datasets.parsing import rasters
from foveal.datasets.parsing.class_table import ClassTable, is_void
from foveal.datasets.parsing.rasters import WHITES, Survey, survey, white_of
from foveal.datasets.parsing.source import Source
from foveal.labels.labels import BACKGROUND, VOID, is_background
from foveal.labels.masks import Size

# What stands for "unlabelled" unless a class has it.
_USUAL_VOIDS = (*WHITES, -1, rasters.VOC_OUTLINE)
_UNKNOWN = -2
# Unnamed values up to this keep their numbers as class indices, even with gaps between them.
_SMALL_VALUES = 32


@dataclass(frozen=True)
class Legend:
    classes: list[str]
    indices: dict[int, int]
    """The class index, or VOID, of each value."""
    by_colour: bool = False
    advice: str = "Mend the mask."
    """What to do about any other value."""
    levels: tuple[int, ...] = ()
    """The values that a blurred mask is restored to."""
    void: int | None = None
    """The value that these masks have for "unlabelled", if they were seen or said to have one."""

    @property
    def values(self) -> dict[int, int]:
        """The value of each class by its index, and of `VOID`."""
        values = {index: value for value, index in self.indices.items() if index != VOID}
        return values if self.void is None else values | {VOID: self.void}

    def read(self, path: Path, size: Size) -> np.ndarray:
        """The class of each pixel [H, W] of a mask."""
        values = rasters.read_values(path, size, self.by_colour, self.levels)
        if values.dtype == np.uint8:
            semantic = np.array([self.indices.get(value, _UNKNOWN) for value in range(256)], np.int16).take(values)
        else:
            known, indices = np.array(sorted(self.indices.items())).T
            at = np.searchsorted(known, values).clip(max=len(known) - 1)
            semantic = np.where(known[at] == values, indices[at], _UNKNOWN).astype(np.int16)
        if semantic.min() == _UNKNOWN:
            unknown = map(rasters.describe, np.unique(values[semantic == _UNKNOWN]).tolist())
            raise UnknownValue(f"{path} has values that are no class: {some(unknown)}. {self.advice}")
        return semantic


def infer_legend(source: Source, masks: Sequence[Path], table: ClassTable | None) -> Legend:
    """The legend of `masks`, with a note or a warning for all that had to be assumed."""
    options = source.options
    levels = _levels(source, table)
    found = survey(masks, lambda sample: bool(options.mask_values) or _is_settled(sample.values, table), levels)
    note_blur(source, found, levels)
    colours = None if options.mask_values else _table_colours(found, table)
    by_colour = bool(colours) or (found.palettes_differ and not options.mask_values)
    seen = found.colours if by_colour else found.values
    if not colours and any(map(rasters.is_colour, seen)):
        raise _needs_colour_table(table.path if table else source.root / "classes.txt", found, seen)

    stated = options.mask_values or colours or (table and table.values)
    values = list(stated) if stated else _guess_values(source, found, seen, table)
    entries = dict(zip(values, _names_for(values, table), strict=True))
    if 0 in seen and 0 not in entries and options.ignore != 0 and not options.mask_values:
        entries = _with_zero(source, entries, seen, table)

    # A void entry before other classes stays a class, so that indices remain the masks' own values.
    voids = [value for value, name in entries.items() if is_void(name) and (stated or value == values[-1])]
    kept = {value: name for value, name in entries.items() if value not in voids}
    indices = dict.fromkeys([*_USUAL_VOIDS, *voids], VOID) | {value: at for at, value in enumerate(kept)}
    if options.ignore is not None:
        indices[options.ignore] = VOID
    _explain_void(source, found, seen, indices, kept)

    listed = table.path.name if table else "classes.txt"
    advice = (
        f"The classes have the values {some(map(rasters.describe, kept), 12)}. "
        f"Add the missing class to {listed}, list the values of all with --mask-values, "
        'or pass a value that means "unlabelled" to --ignore.'
    )
    classes = list(kept.values())
    if classes and is_background(classes[0]):
        classes[0] = BACKGROUND  # one spelling, whichever tool wrote the list
    void = next((value for value in (*voids, *sorted(seen)) if indices.get(value) == VOID), options.ignore)
    return Legend(classes, indices, by_colour, advice, levels if found.blurred or seen <= set(levels) else (), void)


def _levels(source: Source, table: ClassTable | None) -> tuple[int, ...]:
    """The values that blurred masks would have been painted in: those that are stated, or else black and white."""
    options = source.options
    stated = options.mask_values or (table and (table.colours or table.values))
    levels = [*(stated or rasters.BLACK_AND_WHITE), *([] if options.ignore is None else [options.ignore])]
    # A list of classes often leaves out the black ground.
    return (() if options.mask_values else rasters.as_levels([*levels, 0])) or rasters.as_levels(levels)


def note_blur(source: Source, found: Survey, levels: Sequence[int]) -> None:
    if found.blurred:
        source.note(
            f"Compression or smoothing has blurred masks such as {source.name(found.blurred[0])}, so each pixel is "
            f"read as the nearest of {some(map(rasters.describe, levels))}."
        )


def _with_zero(source: Source, entries: dict[int, str], seen: set[int], table: ClassTable | None) -> dict[int, str]:
    """The name of each value, where the masks have a 0 that `entries` lack."""
    if not table or not any(map(is_background, entries.values())):
        source.findings.warnings.append(
            f"The masks have the value 0 besides one for each class, so it is read as {BACKGROUND}. If 0, "
            f'or the highest value, means "unlabelled", pass it to --ignore.'
        )
        return {0: BACKGROUND, **entries}
    if sorted(entries) != list(range(1, len(entries) + 1)) or len(entries) in seen:
        raise UsageError(
            f"The masks have the value 0, and {table.path} gives the background another. "
            'If 0 means "unlabelled", pass --ignore 0. If it is a class, add it to the list.'
        )
    source.findings.warnings.append(
        f"{source.name(table.path)} counts from 1 and the masks from 0, so its 1 is their 0. "
        'If 0 means "unlabelled", pass --ignore 0.'
    )
    return {value - 1: name for value, name in entries.items()}


def _is_settled(seen: set[int], table: ClassTable | None) -> bool:
    """Whether more masks could only add classes that the table has already."""
    if any(map(rasters.is_colour, seen)) or (table and (table.values or table.colours)):
        return True
    if white_of(seen):
        return not table or len(table.names) <= 2
    return table is not None and len(seen) > 1 and max(seen - set(WHITES), default=0) <= len(table.names)


def _table_colours(found: Survey, table: ClassTable | None) -> list[int] | None:
    """The table's colours, if the masks are painted in them. Index masks may come with colours too."""
    if not table or not table.colours:
        return None
    painted = found.palettes_differ or any(map(rasters.is_colour, found.values))
    return table.colours if painted or found.colours <= {0, *table.colours, rasters.VOC_OUTLINE} else None


def _needs_colour_table(path: Path, found: Survey, seen: set[int]) -> UsageError:
    colour = min(filter(rasters.is_colour, seen))
    example = " ".join(map(str, rasters.channels(colour)))
    return UsageError(
        f"{found.example(colour)} is a colour mask, and no table says which class each colour is. The masks "
        f"have {some(map(rasters.describe, sorted(seen)), 8)}. Write {path} with a "
        f'line "NAME RED GREEN BLUE" for each class, such as "road {example}".'
    )


def _guess_values(source: Source, found: Survey, seen: set[int], table: ClassTable | None) -> list[int]:
    """The value of each class, where nothing states it."""
    seen = seen - {source.options.ignore}
    if white := white_of(seen):
        if table and len(table.names) > 2:
            raise UsageError(
                f"{found.example(white)} and the other masks have no value but 0 and {white}, yet "
                f"there are {len(table.names)} classes. If {white} is your object, list just that class in "
                f'classes.txt. If it means "unlabelled", pass --ignore {white}.'
            )
        source.note(
            f"The masks hold only 0 and {white}, which are read as one class on a background "
            f'(--mask-values 0,{white}). If {white} means "unlabelled", pass --ignore {white}.'
        )
        return [0, white]
    _refuse_soft_edges(found, table)
    if not table:
        source.note("No classes.txt was found, so classes are named after their values in the masks.")
        used = sorted(value for value in seen if value not in _USUAL_VOIDS or {value - 1, value + 1} & seen - {0})
        highest = max(used, default=0)
        return list(range(highest + 1)) if highest <= max(_SMALL_VALUES, 2 * len(used)) else used

    count = len(table.names)
    lacks_background = not is_background(table.names[0]) and not is_void(table.names[0])
    if count in seen and count not in WHITES and lacks_background:
        return list(range(1, count + 1))
    spread = min(seen - {0}, default=0) > count  # grey levels that the eye can tell apart
    if spread and (len(seen) == count or (len(seen - {0}) == count and lacks_background)):
        values = sorted(seen)
        source.findings.warnings.append(
            f"The mask values {source.findings.some(values, 12)} are read as the classes in their listed order. "
            "To choose another order, pass --mask-values."
        )
        return values
    return list(range(count))


def _refuse_soft_edges(found: Survey, table: ClassTable | None) -> None:
    most = max(_SMALL_VALUES, len(table.names) + 2 if table else 0)
    for path, values in found.contents.items():
        # Blending black with white leaves levels all the way up, where class indices stay low.
        if len(values) > most and max(values) == 255 and sum(value > 200 for value in values) > 4:
            raise UsageError(
                f"{path} has {len(values)} grey levels, as a mask has after smoothing, resizing or JPEG "
                "compression, and they are not just the edges of white on black. If it was painted in a few greys, "
                "list those with --mask-values; or else threshold the masks. If each level is a class, name them all "
                "in classes.txt."
            )


def _names_for(values: list[int], table: ClassTable | None) -> list[str]:
    if not table:
        if len(values) == 2 and values[0] == 0 and values[1] in (1, *WHITES):
            return [BACKGROUND, "object"]
        return [f"class_{value}" if value else BACKGROUND for value in values]
    if len(values) == len(table.names):
        return table.names
    if len(values) == len(table.names) + 1 and not is_background(table.names[0]):
        return [BACKGROUND, *table.names]
    raise UsageError(
        f"{table.path} has {counted(len(table.names), 'class', 'classes')} for the mask values "
        f"{some(values, 12)}. List one class for each value, in the order of --mask-values."
    )


def _explain_void(
    source: Source, found: Survey, seen: set[int], indices: dict[int, int], names: dict[int, str]
) -> None:
    for value in sorted(seen - {source.options.ignore}):
        shown = rasters.describe(value)
        if indices.get(value) == VOID:
            source.note(
                f'The mask value {shown} is read as "unlabelled", and is left out of training and scores. '
                "If it is a class, list the value of every class with --mask-values."
            )
        elif is_void(names.get(value, "")):
            source.note(f'"{names[value]}" is learned as a class. To leave it out, pass --ignore {shown}.')
    if seen == {0, 1, 255} and not any({1, 255} <= values for values in found.contents.values()):
        source.findings.warnings.append(
            f"Some masks hold 0 and 1, as {source.name(found.example(1))} does, and others 0 and 255, as "
            f"{source.name(found.example(255))} does. If both mark the same class, save them all one way."
        )
