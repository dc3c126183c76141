"""The folder that `predict` writes into, alone or as one of several processes.

It replaces nothing but its own unchanged output for the same input.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from foveal.base.checksums import digest_of_file
from foveal.base.errors import UsageError, counted, some
from foveal.base.files import (
    as_json,
    locked,
    partial_in,
    remove_partials,
    replacing,
    staged,
    sync_folder,
    write_json_list,
)
from foveal.base.folders import PREDICTIONS_MARK, children, folded
from foveal.base.grouping import grouped
from foveal.base.images import page_named
from foveal.base.maps import Place
from foveal.base.process import Interrupted, StopRequest
from foveal.base.video import VideoSource
from foveal.predict.output_record import Record, digest_of, is_recorded, key_of, places_of, recording
from foveal.report.reporter import Reporter

OVERLAY = "overlays/{}.jpg"
_LOCK = ".foveal-predictions.lock"
_LONGEST_NAME = 255  # in bytes, on the usual file systems
_SECONDS_BETWEEN_COMMITS = 1.0
"""A kill loses the work of this long. A commit waits for the disk, which can take longer than a small model does."""

Inputs = str | Path | Sequence[str | Path]
Rows = Callable[[], Iterator[Any]]
"""Each call goes through a table's rows, one for each input or frame, without holding them in memory."""


@dataclass(frozen=True)
class Input:
    """What one prediction is made from."""

    paths: tuple[Path, ...] = ()
    """Its files, as the user named them."""
    stem: str = ""
    """What its outputs are named after."""
    repeat: int = 0
    """How often the command has had the same files before."""
    video: VideoSource | None = None

    @classmethod
    def of_video(cls, video: VideoSource) -> Self:
        """What a camera shows cannot be read again, so each recording is an input of its own, named by its time."""
        if video.is_endless:
            now = time.strftime("%Y%m%d-%H%M%S")
            name = f"{video.name} {now}.{time.time_ns() // 1_000_000 % 1000:03d}"  # two may start within a second
            return cls((), f"{video.stem}-{now}", video=dataclasses.replace(video, name=name))
        return cls((video.path,) if video.path else (), video.stem, video=video)

    @functools.cached_property
    def places(self) -> tuple[str, ...]:
        if self.video and not self.paths:
            return (self.video.name,)
        return tuple(str(located(path)) for path in self.paths)

    @functools.cached_property
    def key(self) -> str:
        return key_of(self.places, self.repeat)

    @property
    def absolute(self) -> Path:
        """The path of its first file for a table, which may be read from any working folder."""
        return self.paths[0] if self.paths[0].is_absolute() else Path(self.places[0])

    @property
    def cell(self) -> str:
        """What tables call it: its `absolute` path, or the name of its camera or URL."""
        return str(self.absolute) if self.paths else self.places[0]


@dataclass(frozen=True)
class Job:
    """A command, as one of its processes sees it."""

    recipe: str | None = None
    """All that the outputs follow from besides the inputs: the model and the options. None if that is not known."""
    rank: int = 0
    processes: int = 1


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
    video_files: Sequence[str] = ()
    """The names that a video has in place of `files`."""
    maps: Mapping[Path, Place | None] = field(default_factory=dict)
    """The place on the earth that each map's outputs get. It may come from a file beside the map."""

    def files_of(self, input: Input) -> Sequence[str]:
        return self.video_files if input.video else self.files


def write_list(file: BinaryIO, rows: Rows) -> None:
    """Write a table as a JSON list of its rows."""
    write_json_list(file, rows())


class _Pending(NamedTuple):
    """An input's outputs, from `add` until the next commit."""

    input: Input
    rows: Iterable[str]
    files: dict[str, tuple[Path, str]]
    """For each name, the partial file that will take it, and its digest."""
    stamp: str | None


class OutputFolder:
    """Making one settles the name of every output, and refuses what would be lost, before any is written."""

    def __init__(
        self, path: Path, layout: Layout, inputs: Sequence[Input], record: Record, stop: StopRequest, job: Job
    ) -> None:
        self._path = path
        self._layout = layout
        self._record = record
        self._stop = stop
        self._job = job
        self._owner = f"{job.rank}-" if job.processes > 1 else ""
        self._legend = digest_of(json.dumps(layout.legend).encode())
        self._pending: list[_Pending] = []
        self._committed_at = time.monotonic()
        self.added = 0
        record.load()
        for name in [name for name in record.files if not os.path.lexists(path / name)]:
            record.forget(name)
        self._tables = [*layout.tables]
        self._require_owned_by(layout.owner, self._tables)
        for each in inputs:
            self._require_owned_by(each, [name for name in layout.files if "{}" not in name])
        self._numbers = _numbered(inputs, layout, record)
        self._table = self._tables[0] if self._tables else ""
        self._require_no_labels_among([name for each in inputs for name in self._files_of(each)] + self._tables)
        share = inputs
        if job.processes > 1:
            keys = record.share([each.key for each in inputs], job.rank, job.processes)
            share = [each for each in inputs if each.key in keys]
        self._require_unchanged([name for each in share for name in self._files_of(each)] + self._tables)
        if not any(name in record.files for name in self._tables):  # whoever deletes the tables means their rows too
            record.drop_rows(self._table, published_only=True)
        # The newest command's rows come first, in its own order.
        self._positions = dict(zip(inputs, itertools.count(record.first_position(self._table) - len(inputs))))
        self._outdated = self._outdated_files(inputs)
        stamps = {each: self._stamp_of(each) for each in share}
        self.due = {each: own for each, own in stamps.items() if not own or own != record.stamp(self._table, each.key)}
        """The inputs that this process has to predict, in order, each with its stamp."""
        self._done_before = len(stamps) - len(self.due)
        record.join(job.rank)

    @property
    def count(self) -> int:
        """How many of this process's inputs have their outputs, from this command or from an earlier one."""
        return self.added + self._done_before

    @property
    def has_nothing(self) -> bool:
        """Whether the command has inputs, and outputs for none. One of several processes cannot know that."""
        return bool(self.due) and not self.count and self._job.processes == 1

    def name(self, input: Input, pattern: str) -> str:
        """The path, within the folder, of one of an input's files."""
        return _name(pattern, input.stem, self._numbers[input])

    def scratch(self) -> Path:
        """A name for a file that is too large for memory, to be written and then given to `add`."""
        return partial_in(self._path, self._owner)

    def add(
        self, input: Input, row: Any = None, files: Mapping[str, bytes | Path] | None = None, is_whole: bool = True
    ) -> None:
        """Keep an input's row, and write its files, which are given by their patterns in the layout.

        The next command predicts the input again unless its result `is_whole`.
        """
        self._add(input, [as_json(row, ascii_only=True)], files or {}, self.due[input] if is_whole else None)

    def add_frames(self, input: Input, rows: Path, files: Mapping[str, Path], is_whole: bool) -> None:
        """Do so for a video. `rows` is a scratch file with a line of JSON for each frame."""
        self._add(input, _lines_of(rows), files, self.due[input] if is_whole else None)

    def _add(self, input: Input, rows: Iterable[str], files: Mapping[str, bytes | Path], stamp: str | None) -> None:
        partials = {}
        for pattern, content in files.items():
            name = self.name(input, pattern)
            digest = _digest_at(content) if isinstance(content, Path) else digest_of(content)
            partials[name] = staged(content, self._path / name, self._owner), digest
        self._pending.append(_Pending(input, rows, partials, stamp))
        self.added += 1
        self.stop_if_asked()

    def stop_if_asked(self) -> None:
        """Long work calls this often, so it is also where what has been added is committed."""
        if self._pending and time.monotonic() - self._committed_at >= _SECONDS_BETWEEN_COMMITS:
            self._commit()
        if self._stop.signal:
            raise Interrupted(self._stop.signal)

    def _commit(self) -> None:
        """Put the pending files in their places, up to the first that would replace someone's work."""
        pending, self._pending = self._pending, []
        self.added -= len(pending)
        checked = []
        with self._record.turn():
            self._remove_outdated()
            try:
                for each in pending:
                    self._require_unchanged([*each.files])  # people go on working while a long command runs
                    checked.append(each)
            finally:
                self._put(checked)
        self._committed_at = time.monotonic()

    def _put(self, pending: list[_Pending]) -> None:
        files = [(each.input, name, *partial) for each in pending for name, partial in each.files.items()]
        for input, name, _, digest in files:
            self._record.expect(name, digest, input.key, self._numbers[input])
        self._record.commit()
        for _, name, partial, _ in files:
            partial.replace(self._path / name)
        for parent in {partial.parent for _, _, partial, _ in files}:
            sync_folder(parent)
        for _, name, _, digest in files:
            self._record.confirm(name, digest)
        for input, rows, _, stamp in pending if self._tables else ():
            self._record.put_rows(self._table, input.key, self._legend, self._positions[input], stamp, rows)
        self._record.commit()
        self.added += len(pending)

    def finish(self, has_failed: bool) -> None:
        """Commit what is left. The last process to finish writes the tables, unless it has failed to add anything."""
        try:
            if self._pending:
                self._commit()
        except BaseException:
            has_failed = True
            raise
        finally:
            with self._record.turn():
                is_last = self._record.leave(self._job.rank, self._job.processes)
                has_news = self.added or self._job.processes > 1 or not has_failed
                if is_last and has_news and not self._still_outdated():
                    self._publish()

    def _publish(self) -> None:
        """Write the tables, with the rows of every command so far."""
        self._record.move_rows(self._table, ((input.key, at) for input, at in self._positions.items()))
        for name, write in self._layout.tables.items():
            with replacing(self._path / name) as file:
                write(file, lambda: self._record.rows(self._table))
                self._record.reload(name)
                self._require_unchanged([name])
                digest = digest_of_file(file)
                self._record.expect(name, digest, self._layout.owner.key)
                self._record.commit()
            self._record.confirm(name, digest)
        self._record.mark_published(self._table)

    def remove_partials(self) -> None:
        """Remove those of this process, and of the one that was killed in its place."""
        patterns = [*self._layout.files, *self._layout.video_files]
        for parent in {self._path, *((self._path / name).parent for name in patterns)}:
            remove_partials(parent, self._owner)

    def _stamp_of(self, input: Input) -> str | None:
        """A digest of all that an input's outputs follow from, or None if they cannot be told to be up to date."""
        if not (self._job.recipe and input.paths):
            return None
        try:
            states = list(map(state_of, input.paths))
        except OSError:  # reading it will say why
            return None
        names = [input.cell, *input.places, *self._files_of(input)]
        place = repr(self._layout.maps.get(input.paths[0]))
        return digest_of(json.dumps([self._job.recipe, self._legend, names, states, place]).encode())

    def tell(self, reporter: Reporter) -> None:
        """Say which outputs have another name than usual, and what the folder holds besides."""
        if self._done_before:
            done = counted(self._done_before, "input")
            reporter.note(f"Passing over {done} that this model has predicted with these options, unchanged since.")
        for input in self.due:
            if self._numbers[input] > 1 and (names := self._files_of(input)):
                name = Path(names[0]).name
                given = (input.paths or input.places)[0]
                reporter.warn(f"Another input has the usual name, so the output of {given} is named {name}.")
        if kept := self._record.legends(self._table).keys() - {input.key for input in self._numbers}:
            reporter.note(f"{self._path} keeps the predictions for {counted(len(kept), 'earlier input')}.")
        if left := self._left_over():
            reporter.warn(
                f"{self._path} keeps {some(left)} from an earlier command, which may not match the new predictions. "
                "Delete what you do not need, or pass that command's flags again."
            )

    def _left_over(self) -> list[str]:
        """The files of inputs that are due which this command does not write, such as overlays without --draw."""
        due = {input.key: input for input in self.due}
        files = self._record.files.items()
        return sorted(name for name, own in files if own.input in due and name not in self._files_of(due[own.input]))

    def _files_of(self, input: Input) -> list[str]:
        return [self.name(input, pattern) for pattern in self._layout.files_of(input)]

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

    def _require_no_labels_among(self, names: list[str]) -> None:
        """People's own labels have the very same names, and no prediction may come to lie among them either."""
        own = {_top(name) for name in self._record.files}
        new = dict.fromkeys(top for top in map(_top, names) if top not in own)
        if others := [top for top in new if _holds_anything(self._path / top)]:
            raise self._not_written_error(others)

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
        return _digest_at(self._path / name) in self._record.files[name].digests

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

    def _still_outdated(self) -> list[str]:
        """Another process of the command may have removed them since."""
        self._outdated = self._outdated and self._outdated_files([*self._positions])
        return self._outdated

    def _remove_outdated(self) -> None:
        """All go at once, so that a command that is stopped leaves no masks of two legends."""
        if outdated := self._still_outdated():
            self._require_unchanged(outdated)
            for name in outdated:
                (self._path / name).unlink(missing_ok=True)
                self._record.forget(name)
            self._record.drop_rows(self._table)
            self._outdated = []


@contextlib.contextmanager
def writing_to(
    out: Path, layout: Layout, inputs: Sequence[Input], reporter: Reporter, job: Job | None = None
) -> Iterator[OutputFolder]:
    """Hold `out` for one command. However the block ends, the tables get the rows that it has added."""
    job, stop = job or Job(), StopRequest()
    is_shared = job.processes > 1
    with locked(out / _LOCK, part=job.rank if is_shared else None), recording(out, is_shared) as record:
        with record.turn():
            folder = OutputFolder(out, layout, inputs, record, stop, job)
            folder.tell(reporter)
        folder.remove_partials()
        with stop.listening(), contextlib.ExitStack() as stack:
            stack.callback(folder.remove_partials)
            stack.enter_context(_failures_named(out))
            try:
                yield folder
            except BaseException:
                folder.finish(has_failed=True)
                if folder.added and is_shared:
                    reporter.note(
                        f"Stopped early. The same command goes on from there, and writes the tables of {out}."
                    )
                elif folder.added:
                    reporter.note(f"Stopped early. {out} has the predictions for {counted(folder.count, 'input')}.")
                raise
            folder.finish(has_failed=False)
        folder.stop_if_asked()


@contextlib.contextmanager
def _failures_named(out: Path) -> Iterator[None]:
    """Writing to an open file fails without its name, as on a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(out)
        raise


def is_prediction(path: Path) -> bool:
    """Whether `predict` wrote this file."""
    return any(
        (folder / PREDICTIONS_MARK).exists() or is_recorded(folder, path.relative_to(folder).as_posix())
        for folder in path.parents[: 1 + (path.parent.name == "masks")]
    )


def _numbered(inputs: Sequence[Input], layout: Layout, record: Record) -> dict[Input, int]:
    """For each input, the number with which its names are no other input's, in any letter case."""
    owners = {folded(name): written.input for name, written in record.files.items()}
    earlier = grouped(record.files.values(), lambda written: written.input)
    numbers: dict[Input, int] = {}

    def claim(input: Input, number: int) -> bool:
        names = [folded(_name(pattern, input.stem, number)) for pattern in layout.files_of(input)]
        if is_free := all(owners.get(name, input.key) == input.key for name in names):
            owners.update(dict.fromkeys(names, input.key))
            numbers[input] = number
        return is_free

    # An input keeps the number that it had, and a plain name goes before a numbered one that is spelled alike.
    unnamed = [each for each in inputs if not any(claim(each, had.number) for had in earlier.get(each.key, ()))]
    clashing = [each for each in unnamed if not claim(each, 1)]
    taken = Counter[str]()  # counting on from the last keeps thousands of `0.png` linear
    for each in clashing:
        first = folded(_name(layout.files_of(each)[0], each.stem, 1))
        while not claim(each, 2 + taken[first]):
            taken[first] += 1
    return numbers


def _name(pattern: str, stem: str, number: int) -> str:
    """`masks/{}.png` as `masks/0-2.png`, with the stem cut short if the name would be too long for a file."""
    start, _, suffix = pattern.partition(".")
    end = f"-{number}.{suffix}" if number > 1 else f".{suffix}"
    while len(os.fsencode(stem + end)) > _LONGEST_NAME:
        stem = stem[:-1]
    return start.format(stem) + end


def located(path: Path) -> Path:
    """The path that holds from any working folder. A file that is a link keeps its own name."""
    return path.parent.resolve() / path.name


def state_of(path: Path) -> list[int]:
    """What any change to a file changes. The time of its last change of status cannot be set back."""
    stack, _ = page_named(path) or (path, 0)
    status = stack.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _lines_of(path: Path) -> Iterator[str]:
    with path.open(encoding="ascii") as file:
        yield from file
    path.unlink()


def _top(name: str) -> str:
    return name.partition("/")[0]


def _holds_anything(path: Path) -> bool:
    return bool(children(path)) if path.is_dir() else os.path.lexists(path)


def _digest_at(path: Path) -> str:
    with path.open("rb") as file:
        return digest_of_file(file)
