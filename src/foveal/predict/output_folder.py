"""What `predict` reads, and the folder that it writes into.

In that folder it replaces nothing but its own unchanged output for the same input.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from foveal.base.errors import UsageError, counted, some
from foveal.base.files import locked, partial_in, remove_partials, replacing, write_json_list
from foveal.base.folders import PREDICTIONS_MARK, PREDICTIONS_RECORD, children, find_images, folded, walk
from foveal.base.grouping import grouped
from foveal.base.image_kinds import UNREAD_SUFFIXES, unread_files
from foveal.base.images import page_named
from foveal.base.process import Interrupted, StopRequest
from foveal.predict.output_record import Record, digest_of, is_recorded, key_of, places_of, recording
from foveal.report.reporter import Reporter

OVERLAY = "overlays/{}.jpg"
_LOCK = ".foveal-predictions.lock"
_LONGEST_NAME = 255  # in bytes, on the usual file systems

Inputs = str | Path | Sequence[str | Path]
Rows = Callable[[], Iterator[Any]]
"""Each call goes through a table's rows, one for each input, without holding them in memory."""


@dataclass(frozen=True)
class Input:
    """What one prediction is made from."""

    paths: tuple[Path, ...] = ()
    """Its files, as the user named them."""
    stem: str = ""
    """What its outputs are named after."""
    repeat: int = 0
    """How often the command has had the same files before."""

    @functools.cached_property
    def places(self) -> tuple[str, ...]:
        return tuple(str(_located(path)) for path in self.paths)

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.places, self.repeat)

    @property
    def absolute(self) -> Path:
        """The path of its first file for a table, which may be read from any working folder."""
        return self.paths[0] if self.paths[0].is_absolute() else Path(self.places[0])


def images_in(inputs: Inputs, out: Path, warn: Callable[[str], None]) -> list[Path]:
    """Each image once, however many of the `inputs` lead to it."""
    inputs = [inputs] if isinstance(inputs, str | Path) else inputs
    if not inputs:
        raise UsageError("INPUT is needed: image files, or folders to search for them.")
    is_used = (out / PREDICTIONS_RECORD).exists() or (out / PREDICTIONS_MARK).exists()
    earlier = [out.resolve() / name for name in ("masks", "overlays", "probabilities") if is_used]
    paths: list[Path] = []
    unread: list[Path] = []
    for source in map(Path, inputs):
        if not (source.exists() or page_named(source)):
            raise UsageError(f"{source} does not exist.")
        if not source.is_dir():
            paths.append(source)
        elif out.resolve().is_relative_to(source.resolve()) and source.resolve() != Path.cwd():
            raise UsageError(f"--out {out} is inside {source}, which is only ever read. Name a folder outside it.")
        else:
            paths += [path for path in find_images(source) if not earlier or path.parent.resolve() not in earlier]
            unread += walk(source, UNREAD_SUFFIXES)
    if not paths:
        raise UsageError(f"There are no images in {some(inputs)}. {unread_files(unread)}".rstrip())
    if sentence := unread_files(unread):
        warn(sentence)
    return list({_located(path): path for path in paths}.values())


def distinct(inputs: Iterable[Input]) -> list[Input]:
    """The inputs with their repeats counted, so that a list which names one twice gets two rows."""
    counters = defaultdict[tuple[str, ...], Iterator[int]](itertools.count)
    return [Input(each.paths, each.stem, next(counters[each.places])) for each in inputs]


@dataclass(frozen=True)
class Layout:
    """What a task writes."""

    files: Sequence[str] = ()
    """The names of each input's own files, with `{}` for its stem. A name without that serves one input alone."""
    tables: Mapping[str, Callable[[BinaryIO, Rows], None]] = field(default_factory=dict)
    """The files that all inputs share, each with the function that writes it from their rows."""
    legend: Any = None
    """What gives the rows their meaning, such as the classes. A table holds rows of one legend."""
    owner: Input = Input()
    """The file that the tables are a new version of, if any. Such tables take no rows of a second command."""


def write_list(file: BinaryIO, rows: Rows) -> None:
    """Write a table as a JSON list of its rows."""
    write_json_list(file, rows())


class OutputFolder:
    """Making one settles the name of every output, and refuses what would be lost, before any is written."""

    def __init__(self, path: Path, layout: Layout, inputs: Sequence[Input], record: Record, stop: StopRequest) -> None:
        self._path = path
        self._layout = layout
        self._record = record
        self._stop = stop
        self._legend = digest_of(json.dumps(layout.legend).encode())
        self.added = 0
        for name in [name for name in record.files if not os.path.lexists(path / name)]:
            record.forget(name)
        self._tables = [*layout.tables]
        self._require_owned_by(layout.owner, self._tables)
        for each in inputs:
            self._require_owned_by(each, [name for name in layout.files if "{}" not in name])
        self._numbers = _numbered(inputs, layout.files, record)
        self._table = self._tables[0] if self._tables else ""
        self._require_replaceable([name for each in inputs for name in self._files_of(each)] + self._tables)
        if not any(name in record.files for name in self._tables):  # whoever deletes the tables means their rows too
            record.drop_rows(self._table, published_only=True)
        self._outdated = self._outdated_files(inputs)

    def name(self, input: Input, pattern: str) -> str:
        """The path, within the folder, of one of an input's files."""
        return _name(pattern, input.stem, self._numbers[input])

    def scratch(self) -> Path:
        """A name for a file that is too large for memory, to be written and then given to `add`."""
        return partial_in(self._path)

    def add(self, input: Input, row: Any = None, files: Mapping[str, bytes | Path] | None = None) -> None:
        """Keep an input's row, and write its files, which are given by their patterns in the layout."""
        contents = {self.name(input, pattern): content for pattern, content in (files or {}).items()}
        self._require_unchanged([*contents, *self._outdated])  # people go on working while a long command runs
        self._remove_outdated()
        for name, content in contents.items():
            with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as source:
                digest = _digest_of_file(source)
                self._record.expect(name, digest, input.key, self._numbers[input])
                source.seek(0)
                with replacing(self._path / name) as file:
                    shutil.copyfileobj(source, file)
            self._record.confirm(name, digest)
            if isinstance(content, Path):
                content.unlink()
        if self._tables:
            self._record.put_row(self._table, input.key, self._legend, row)
        self.added += 1
        self.stop_if_asked()

    def stop_if_asked(self) -> None:
        if self._stop.signal:
            raise Interrupted(self._stop.signal)

    def publish(self) -> None:
        """Write the tables, with the rows of every command so far."""
        self._record.commit()
        for name, write in self._layout.tables.items():
            with replacing(self._path / name) as file:
                write(file, lambda: self._record.rows(self._table))
                self._require_unchanged([name])
                digest = _digest_of_file(file)
                self._record.expect(name, digest, self._layout.owner.key)
            self._record.confirm(name, digest)
        self._record.mark_published(self._table)
        self._record.commit()

    def tell(self, reporter: Reporter) -> None:
        """Say which outputs have another name than usual, and what the tables hold besides."""
        for input, number in self._numbers.items():
            if number > 1 and (names := self._files_of(input)):
                name = Path(names[0]).name
                reporter.warn(f"Another input has the usual name, so the output of {input.paths[0]} is named {name}.")
        if kept := self._record.legends(self._table).keys() - {input.key for input in self._numbers}:
            reporter.note(f"{self._path} keeps the predictions for {counted(len(kept), 'earlier input')}.")

    def _files_of(self, input: Input) -> list[str]:
        return [self.name(input, pattern) for pattern in self._layout.files]

    def _require_owned_by(self, input: Input, names: list[str]) -> None:
        """Scripts read these files by their fixed names, so under another name the old result would pass for new."""
        for name in names:
            if (written := self._record.files.get(name)) and written.input != input.key:
                raise self._owned_by_others_error(name, [written.input])

    def _owned_by_others_error(self, name: str, keys: Sequence[str], difference: str = "") -> UsageError:
        inputs = some(" with ".join(places_of(key)) or "another task" for key in keys)
        return UsageError(
            f"{self._path / name} holds the predictions for {inputs}{difference}. "
            "Move the earlier outputs away, or pass another --out."
        )

    def _require_replaceable(self, names: list[str]) -> None:
        """People's own labels have the very same names, and no prediction may come to lie among them either."""
        own = {_top(name) for name in self._record.files}
        new = dict.fromkeys(top for top in map(_top, names) if top not in own)
        if others := [top for top in new if _holds_anything(self._path / top)]:
            raise self._not_written_error(others)
        self._require_unchanged(names)

    def _require_unchanged(self, names: list[str]) -> None:
        present = [name for name in names if os.path.lexists(self._path / name)]
        if others := [name for name in present if name not in self._record.files]:
            raise self._not_written_error(others)
        if changed := [name for name in present if not self._is_as_written(name)]:
            raise UsageError(
                f"--out {self._path} holds {some(changed)}, changed since foveal predict wrote it. "
                "Move your work out of the folder, or pass another --out."
            )

    def _is_as_written(self, name: str) -> bool:
        with (self._path / name).open("rb") as file:
            return _digest_of_file(file) in self._record.files[name].digests

    def _not_written_error(self, names: list[str]) -> UsageError:
        cause = "which foveal predict did not write"
        if (self._path / PREDICTIONS_MARK).exists():
            cause += ", or wrote before it kept a record to tell corrections by"
        return UsageError(f"--out {self._path} holds {some(names)}, {cause}. Move that away, or pass another --out.")

    def _outdated_files(self, inputs: Sequence[Input]) -> list[str]:
        """The files that this command's legend would make wrong. It must be about to replace all of them."""
        legends = self._record.legends(self._table)
        own = {input.key for input in inputs}
        if self._layout.owner.paths and (left := sorted(legends.keys() - own)):
            raise self._owned_by_others_error(self._table, left)
        keys = {key for key, legend in legends.items() if legend != self._legend}
        if left := sorted(keys - own):
            raise self._owned_by_others_error(self._table, left, ", made by a model with other classes")
        names = [name for input in inputs if input.key in keys for name in self._files_of(input)]
        return [*names, *self._tables] if keys else []

    def _remove_outdated(self) -> None:
        """All go at once, so that a command that is stopped leaves no masks of two legends."""
        if self._outdated:
            for name in self._outdated:
                (self._path / name).unlink(missing_ok=True)
                self._record.forget(name)
            self._record.drop_rows(self._table)
            self._outdated = []


@contextlib.contextmanager
def writing_to(out: Path, layout: Layout, inputs: Sequence[Input], reporter: Reporter) -> Iterator[OutputFolder]:
    """Hold `out` for one command. However the block ends, the tables get the rows that it has added."""
    stop = StopRequest()
    with locked(out / _LOCK), recording(out) as record, contextlib.ExitStack() as stack:
        stack.callback(remove_partials, out)
        folder = OutputFolder(out, layout, inputs, record, stop)
        folder.tell(reporter)
        if record.has_unpublished_rows():  # the last command was killed
            for parent in {(out / name).parent for name in [*layout.files, *layout.tables]}:
                remove_partials(parent)
        with stop.listening():
            try:
                yield folder
            except BaseException:
                if folder.added:
                    folder.publish()
                    reporter.note(f"Stopped early. {out} has the predictions for {counted(folder.added, 'input')}.")
                raise
            folder.publish()
        folder.stop_if_asked()


def is_prediction(path: Path) -> bool:
    """Whether `predict` wrote this file."""
    return any(
        (folder / PREDICTIONS_MARK).exists() or is_recorded(folder, path.relative_to(folder).as_posix())
        for folder in path.parents[: 1 + (path.parent.name == "masks")]
    )


def _numbered(inputs: Sequence[Input], patterns: Sequence[str], record: Record) -> dict[Input, int]:
    """For each input, the number with which its names are no other input's, in any letter case."""
    owners = {folded(name): written.input for name, written in record.files.items()}
    earlier = grouped(record.files.values(), lambda written: written.input)
    numbers: dict[Input, int] = {}

    def claim(input: Input, number: int) -> bool:
        names = [folded(_name(pattern, input.stem, number)) for pattern in patterns]
        if is_free := all(owners.get(name, input.key) == input.key for name in names):
            owners.update(dict.fromkeys(names, input.key))
            numbers[input] = number
        return is_free

    # An input keeps the number that it had, and a plain name goes before a numbered one that is spelled alike.
    unnamed = [each for each in inputs if not any(claim(each, had.number) for had in earlier.get(each.key, ()))]
    clashing = [each for each in unnamed if not claim(each, 1)]
    taken = Counter[str]()  # counting on from the last keeps thousands of `0.png` linear
    for each in clashing:
        first = folded(_name(patterns[0], each.stem, 1))
        while not claim(each, 2 + taken[first]):
            taken[first] += 1
    return numbers


def _name(pattern: str, stem: str, number: int) -> str:
    """`masks/{}.png` as `masks/0-2.png`, with the stem cut short if the name would be too long for a file."""
    start, _, suffix = pattern.rpartition(".")
    end = f"-{number}.{suffix}" if number > 1 else f".{suffix}"
    while len(os.fsencode(stem + end)) > _LONGEST_NAME:
        stem = stem[:-1]
    return start.format(stem) + end


def _located(path: Path) -> Path:
    """The path that holds from any working folder. A file that is a link keeps its own name."""
    return path.parent.resolve() / path.name


def _top(name: str) -> str:
    return name.partition("/")[0]


def _holds_anything(path: Path) -> bool:
    return bool(children(path)) if path.is_dir() else os.path.lexists(path)


def _digest_of_file(file: BinaryIO) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
