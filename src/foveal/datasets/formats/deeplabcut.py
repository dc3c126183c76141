"""DeepLabCut's table: a row for each frame, and columns of x and y under the rows that name animals and body parts."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from foveal.base.errors import UsageError
from foveal.base.files import replacing, write_text
from foveal.base.folders import folded, path_parts
from foveal.base.text import Row, heading_key, read_table, read_text, write_table
from foveal.datasets import LabelOptions
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.export import Export, Header, Item, Original
from foveal.datasets.parsing import cells, drawn
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.documents import expecting, mentions, read_yaml, yaml_without
from foveal.datasets.parsing.drawn import Drawing, Shape, reading_box
from foveal.datasets.parsing.keypoints import Skeletons, keypoints_of
from foveal.datasets.parsing.pairing import NO_IMAGE, ImageFinder
from foveal.datasets.parsing.source import Source
from foveal.labels.labels import HIDDEN, UNLABELLED, VISIBLE, Object, Skeleton

FROM_H5 = "Keep the CSV file that DeepLabCut saves beside it, or write one with `pandas.read_hdf(path).to_csv(...)`."
_FRAMES = "labeled-data"
_TABLE = "CollectedData"
_CONFIG = "config.yaml"
_HEADINGS = ("individuals", "bodyparts", "coords")
_SINGLE = "single"
"""The individual that has the unique body parts, such as the corners of an arena."""
_ANIMAL, _UNIQUE = "animal", "unique"
_SCORER = "foveal"
_DIGITS = 3

Columns = dict[str, dict[str, dict[str, int]]]
"""The position of a column, by its individual, its body part, and "x" or "y"."""


def find(source: Source) -> list[Path]:
    """The tables of labels. Those of predictions have likelihoods, and a training set repeats the labelled frames."""
    is_project = source.chosen and source.chosen.name == _CONFIG
    paths = (
        [path for path in source.files if path.suffix == ".csv"] if is_project else source.label_files({".csv", ".tsv"})
    )
    tables = [
        path
        for path in paths
        if (path.name.startswith(_TABLE) or mentions(path, r"(?im)^\W*body ?parts\W*[,;\t]"))
        and not mentions(path, r"(?im)^\W*coords\b.*likelihood")
    ]
    return [path for path in tables if _FRAMES in source.folders(path)] or tables


def is_h5(path: Path) -> bool:
    return path.name.startswith(_TABLE) and path.suffix == ".h5"


def read(source: Source, paths: list[Path]) -> LabelledSet:
    config_path = _config_of(paths[0])
    config = read_yaml(config_path) if config_path else {}
    with expecting(config_path or paths[0], "the project"):
        # Of several people's tables of one video, DeepLabCut takes that of the project's scorer.
        preferred = {path.parent: path for path in paths if path.stem == f"{_TABLE}_{config.get('scorer')}"}
    others = [path for path in paths if preferred.get(path.parent, path) != path]
    source.warn(f"Tables of other scorers than that of {_CONFIG} are skipped", *others)
    folders = {path.parent for path in paths}
    lone = [path for path in source.files if is_h5(path) and path.parent not in folders and not source.chosen]
    source.warn("Labels that are only in an .h5 file are not read; save them as CSV", *lone)

    skeletons = Skeletons(source)
    written = [each for path in paths if path not in others for each in _drawings(source, path, skeletons)]
    drawings = drawn.narrowed(source, written)
    with expecting(config_path or paths[0], "`skeleton`"):
        joined = {label: _with_edges(each, config) for label, each in skeletons.by_label.items()}
    overlays = {folder.with_name(f"{folder.name}_labeled") for folder in folders}  # DeepLabCut draws the labels there
    source.keep([path for path in source.files if path.parent not in overlays])
    finder = ImageFinder(source)
    pairs = [(photo, each) for each in drawings if (photo := _find_frame(finder, each))]
    return drawn.labelled_set(source, "deeplabcut", pairs, drawn.numbered(drawn.labels_in(drawings)), joined)


def originals(path: Path) -> dict[str, Original]:
    """What a table that `read` has accepted says of each frame besides its points: whose they are."""
    source = Source(path.parent, [], LabelOptions())  # its remarks were made by `read`
    drawings = _drawings(source, path, Skeletons(source))
    config = _config_of(path)
    listed = read_yaml(config).get("individuals") if config else None
    found = [shape.group for each in drawings for shape in each.shapes]
    fields = {
        "scorer": path.stem.partition("_")[2] if path.stem.startswith(f"{_TABLE}_") else _SCORER,
        "individuals": [*dict.fromkeys([*(listed if isinstance(listed, list) else []), *found])] if any(found) else [],
        "config": read_text(config) if config else "",
    }
    header = Header("deeplabcut", fields)
    return {each.key: Original(header, {}, [{"individual": own.group} for own in each.shapes]) for each in drawings}


def _config_of(table: Path) -> Path | None:
    return next((at / _CONFIG for at in table.parents[:3] if _is_config(at / _CONFIG)), None)


def _is_config(path: Path) -> bool:
    return path.is_file() and mentions(path, r"(?m)^\W*(multianimal)?bodyparts\s*:")


def _with_edges(skeleton: Skeleton, config: Mapping[str, Any]) -> Skeleton:
    """A new project's `skeleton` names parts that no one has, and is often left so."""
    places = {name: at for at, name in enumerate(skeleton.names)}
    pairs = [tuple(map(class_name, pair)) for pair in config.get("skeleton") or []]
    edges = [(places[pair[0]], places[pair[1]]) for pair in pairs if len(pair) == 2 and places.keys() >= set(pair)]
    return Skeleton(skeleton.names, tuple(edges))


def _find_frame(finder: ImageFinder, drawing: Drawing) -> Path | None:
    """Every video has an img0001.png, so a frame is in the folder that its row names, or else beside its table."""
    table, parts = drawing.path, path_parts(drawing.image_name)
    found = finder.candidates(drawing.image_name, table, None)
    own = [path for path in found if parts[:-1] and folded(path.parent.name) == folded(parts[-2])]
    own = own or [path for path in found if path.parent == table.parent]
    if len(own) == 1:
        return own[0]
    if _FRAMES in table.parts[-3:-1] or any(path.parent.parent.name == _FRAMES for path in found):
        finder.source.warn(NO_IMAGE, f"{drawing.image_name} in {finder.source.name(table)}")
        return None
    return finder.find(drawing.image_name, table, drawing.split)


def _drawings(source: Source, path: Path, skeletons: Skeletons) -> list[Drawing]:
    rows = read_table(path, {"scorer": ("scorer",)}, {"scorer"}).rows
    number = cells.number_reader(cell for row in rows for cell in row.cells)
    heads: dict[str, Row] = {}
    columns: Columns = {}
    drawings = []
    for row in rows:
        if (heading := heading_key(row.cell(0))) in _HEADINGS:
            heads[heading] = row
            columns = _columns(path, heads, skeletons) if heading == "coords" else {}
        elif columns:
            first = min(at for parts in columns.values() for axes in parts.values() for at in axes.values())
            name = "/".join(filter(None, row.cells[:first]))
            if shapes := _shapes(source, f"{source.name(path)}: line {row.line}", row, columns, skeletons, number):
                drawings.append(Drawing(path, shapes, image_name=name, split=_split_of(source, path), key=name))
            else:
                source.warn("Frames with no labelled point are skipped, as DeepLabCut skips them", name)
    if not columns:
        raise UsageError(f"{path} has no row `coords` with x and y below its row `bodyparts`. Save the labels again.")
    return drawings


def _split_of(source: Source, table: Path) -> str | None:
    """The name of a table in a video's folder is a person's, and gives no split."""
    return None if _FRAMES in table.parts else source.split_of_labels(table)


def _label_of(individual: str) -> str:
    return _UNIQUE if individual == _SINGLE else _ANIMAL


def _columns(path: Path, heads: Mapping[str, Row], skeletons: Skeletons) -> Columns:
    """The columns that the header names. A name in merged cells holds for the columns after it."""
    columns: Columns = defaultdict(lambda: defaultdict(dict))
    individual = part = ""
    with expecting(path, "the header"):
        for at, axis in enumerate(map(heading_key, heads["coords"].cells)):
            if axis in ("x", "y"):
                individual = heads.get("individuals", Row(0, [])).cell(at) or individual
                part = class_name(heads["bodyparts"].cell(at) or part)
                if columns[individual][part].setdefault(axis, at) != at:
                    raise ValueError(f"it has {axis} of {part} twice")
        if lacking := [name for parts in columns.values() for name, axes in parts.items() if len(axes) < 2]:
            raise ValueError(f"it should have both x and y of {lacking[0]}")
    for label in dict.fromkeys(map(_label_of, columns)):
        names = dict.fromkeys(name for each, parts in columns.items() if _label_of(each) == label for name in parts)
        skeletons.declare(label, Skeleton(tuple(names)), path)
    return columns


def _shapes(
    source: Source, where: str, row: Row, columns: Columns, skeletons: Skeletons, number: Callable[[str], float]
) -> list[Shape]:
    """An object for each individual that has a point."""
    shapes: list[Shape] = []
    for individual, parts in columns.items():
        texts = {name: [cells.value_in(row.cell(axes[axis])) for axis in "xy"] for name, axes in parts.items()}
        if filled := {name: pair for name, pair in texts.items() if any(pair)}:
            shapes.append(shape := Shape(_label_of(individual), where=where, entries=(len(shapes),), group=individual))
            with reading_box(source, where):
                keypoints = keypoints_of([[*map(number, pair), VISIBLE] for pair in filled.values()])
                shape.keypoints = skeletons.arranged(shape.label, dict(zip(filled, keypoints, strict=True)))
    return shapes


def write(export: Export) -> None:
    """Write a project with a folder of frames for each split. Objects of all classes but `unique` are its animals.

    Labels that came from DeepLabCut keep their videos' folders, their scorer, their individuals and their settings.
    """
    imported = export.headers[0].fields if export.headers else {}
    scorer = imported.get("scorer", _SCORER)
    known = [name for each in export.headers for name in each.fields["individuals"] if name != _SINGLE]
    individuals = dict.fromkeys(known or [f"{_ANIMAL}1"])
    skeletons, classes = export.data.skeletons, export.data.classes
    frames = defaultdict[str, dict[str, dict[tuple[str, str], list[float]]]](dict)
    for item in export.items:
        objects = export.without_crowds(list(item.labels.objects))
        posed = [each for each in objects if each.keypoints is not None and each.keypoints[:, 2].any()]
        unique = [each for each in posed if classes[each.class_id] == _UNIQUE][:1]
        animals = [each for each in posed if classes[each.class_id] != _UNIQUE]
        export.lose("Objects with no labelled keypoint are not written", len(posed) < len(objects))
        export.lose("Boxes, masks and the names of classes are not written", posed)
        export.lose("Images with no keypoint do not train as background", not posed)
        export.lose_mirroring(posed)
        video = "_".join(part for part in item.folder.split("/") if part != _FRAMES)
        image = item.write_image(export.out / _FRAMES / ((video if imported else item.split) or "frames"))
        places = frames[image.parent.name][image.name] = {}
        names = _individuals_of(item, animals, known)
        named = [*zip(names, animals, strict=True), *((_SINGLE, each) for each in unique)]
        for individual, each in named:
            assert each.keypoints is not None
            rows = zip(skeletons[each.class_id].names, each.keypoints.round(_DIGITS).tolist(), strict=False)
            places |= {(individual, name): [x, y] for name, (x, y, seen) in rows if seen > UNLABELLED}
        export.lose(
            "Hidden keypoints become visible", any(HIDDEN in np.asarray(each.keypoints)[:, 2] for each in posed)
        )
        individuals |= dict.fromkeys(names)

    def parts(are_unique: bool) -> list[str]:
        own = (each for at, each in skeletons.items() if (classes[at] == _UNIQUE) == are_unique)
        return list(dict.fromkeys(name for each in own for name in each.names))

    columns = [(each, name) for each in individuals for name in parts(False)] + [(_SINGLE, at) for at in parts(True)]
    is_multi = bool(known or len(individuals) > 1 or parts(True))
    for folder, own in frames.items():
        _write_table(export.out / _FRAMES / folder, own, columns, is_multi, scorer)
    multi = {"individuals": [*individuals], "uniquebodyparts": parts(True), "multianimalbodyparts": parts(False)}
    config = {
        "scorer": scorer,
        "multianimalproject": is_multi,
        **(multi | {"bodyparts": "MULTI!"} if is_multi else {"bodyparts": parts(False)}),
        "skeleton": [[each.names[at] for at in edge] for each in skeletons.values() for edge in each.edges],
    }
    kept = yaml_without(imported.get("config", ""), lambda key: key in config)
    write_text(export.out / _CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True) + kept)


def _individuals_of(item: Item, animals: list[Object], known: list[str]) -> list[str]:
    """Each animal is the individual that it was imported as, or else the first that no other in its frame is."""
    own = [next((entry["individual"] for entry in each.values()), "") for each in item.entries_of(animals)]
    names = itertools.chain(
        dict.fromkeys(known), (f"{_ANIMAL}{at}" for at in itertools.count(1) if f"{_ANIMAL}{at}" not in known)
    )
    free = (name for name in names if name not in own)
    return [name if name in known else next(free) for name in own]


def _write_table(
    folder: Path,
    frames: Mapping[str, Mapping[tuple[str, str], list[float]]],
    columns: list[tuple[str, str]],
    is_multi: bool,
    scorer: str,
) -> None:
    heads = [(individual, part, axis) for individual, part in columns for axis in "xy"]
    rows: list[list[Any]] = [[heading, "", "", *(each[at] for each in heads)] for at, heading in enumerate(_HEADINGS)]
    for name, places in frames.items():
        rows.append([_FRAMES, folder.name, name, *(at for each in columns for at in places.get(each, ["", ""]))])
    with replacing(folder / f"{_TABLE}_{scorer}.csv") as file:
        write_table(file, ["scorer", "", "", *[scorer] * len(heads)], rows if is_multi else rows[1:])
