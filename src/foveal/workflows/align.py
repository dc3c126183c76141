"""`foveal align`: any number of clouds into one frame, with a model that is given or learnt from the clouds."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from foveal import __version__
from foveal.base.checksums import short_digest
from foveal.base.errors import counted
from foveal.base.files import as_json, encoded
from foveal.base.process import Clock
from foveal.clouds.files import Cloud, read_cloud
from foveal.clouds.merge import Part, suffix_for, write_merged
from foveal.engine.checkpoints import Checkpoints
from foveal.engine.folder import RunFolder, read_recipe
from foveal.engine.trainer import Trainer
from foveal.report.reporter import Reporter
from foveal.tasks import TASKS
from foveal.tasks.register.config import RegisterConfig
from foveal.tasks.register.predict import RegisterPredictor
from foveal.tasks.register.scenes import CELLS, SCAN_LIST, ScanReader, write_scan_list
from foveal.tasks.register.survey import Survey, join
from foveal.tasks.register.task import RegisterTask
from foveal.workflows.align_folder import (
    MERGED,
    MERGED_NAMES,
    MODEL,
    POSES,
    REPORT,
    StoredAttempts,
    SurveyFolder,
    survey_folder,
)
from foveal.workflows.align_inputs import Given, find_clouds, read_clouds
from foveal.workflows.align_outcome import Outcome
from foveal.workflows.align_page import survey_page
from foveal.workflows.config import AlignConfig
from foveal.workflows.model import predictor_of_run

LEARNING_SHARE = 0.45
"""The share of the time between reading and writing that goes to learning, if no run is given."""
# Without --minutes, there is this long between reading and writing: five minutes for 60 scans.
_BASE_SECONDS, _SECONDS_FOR_A_SCAN = 120, 3
_WRITING_OVER_READING = 2.2
"""The merged cloud takes about this many times as long as reading its scans did, since they are read again."""
_CLOSING_SECONDS = 3.0
"""The time kept back for the report and Python's exit."""
_LEAST_LEARNING_SECONDS = 3.0
_CHECKPOINT_SECONDS = 10.0
"""A kill loses this much of learning. The network is small, so saving it often costs little."""


def align(names: Sequence[Path], config: AlignConfig, clock: Clock) -> dict[str, Any]:
    out = Path(config.out or "")
    run = RunFolder(Path(config.run or out / MODEL))
    if config.threads:
        torch.set_num_threads(config.threads)
    # Training has a reporter of its own, and a terminal shows the bars of only one at a time.
    with survey_folder(out, learns=not config.run) as folder:
        with Reporter() as reporter:
            paths = find_clouds(names, out, reporter)
            predictor = _predictor(run, config) if config.run or run.finished() else None
            cells = predictor.architecture.cells if predictor else CELLS
            voxel_size = predictor.options.voxel_size if predictor else config.voxel_size
            reader = ScanReader(run.path / SCAN_LIST, cells, voxel_size or None, config.fields, keeps_detail=True)
            given = read_clouds(paths, reader, reporter)
            folder.take_for([each.digest for each in given.members])
            seconds_left = _budget(config, given, clock, reporter)
            if predictor and not config.run:
                reporter.note(f"Using the model that is in {run.quoted}. To learn anew, delete that folder.")
        if not predictor:
            _learn(run, given, reader, config, LEARNING_SHARE * seconds_left())
            predictor = _predictor(run, config)
        with Reporter() as reporter:
            survey = _join(predictor, run, given, folder, seconds_left, reporter)
            outcome = Outcome(given, survey)
            for warning in outcome.warnings():
                reporter.warn(warning)
            merged = _write(outcome, folder, config.fields, reporter)
    return {
        "scans": len(paths),
        "placed": outcome.placed,
        "frame": outcome.frame and str(outcome.frame.path),
        "poses": outcome.poses,
        "edges": outcome.edges,
        "merged": merged and str(merged),
        "report": str(out / REPORT),
        "run": str(run.path),
    }


def _predictor(run: RunFolder, config: AlignConfig) -> RegisterPredictor:
    """A run that is given keeps its own cell size, unless the command has one."""
    predictor: RegisterPredictor = predictor_of_run(run.path, config.device, "register")
    keeps_its_own = config.run and config.voxel_size is None
    return predictor if keeps_its_own else predictor.with_options(voxel_size=config.voxel_size)


def _budget(config: AlignConfig, given: Given, clock: Clock, reporter: Reporter) -> Callable[[], float]:
    """A function that tells how many seconds are left until writing must begin."""
    count, points = len(given.members), sum(each.summary.count for each in given.members)
    closing = _CLOSING_SECONDS + _WRITING_OVER_READING * given.reading_seconds
    usual = clock.elapsed + _BASE_SECONDS + _SECONDS_FOR_A_SCAN * count + closing
    total = config.minutes * 60 if config.minutes else usual
    reporter.note(f"Aligning {counted(count, 'scan')} of {points:,} points in all, within {total / 60:.1f} minutes.")
    if clock.elapsed + closing >= total:
        reporter.warn(f"Reading and writing alone take all of --minutes. Without it, there would be {usual / 60:.0f}.")
    return lambda: total - closing - clock.elapsed


def _learn(run: RunFolder, given: Given, reader: ScanReader, config: AlignConfig, seconds: float) -> None:
    """Train on the scans for `seconds`. A run that has begun keeps its budget, but ends within those too."""
    seconds, clock = max(seconds, _LEAST_LEARNING_SECONDS), Clock()
    minutes = round(seconds / 60, 2)
    checkpoint = Checkpoints(run.checkpoints).load_newest(lambda _: None)  # the trainer names a damaged one
    if checkpoint and checkpoint["position"]["step"]:
        minutes = read_recipe(run.config).settings["minutes"]
        clock.add(max(0, 60 * minutes - checkpoint["elapsed"] - seconds))
    elif run.config.exists():  # it has learnt nothing, perhaps for a --voxel-size that is now mended
        shutil.rmtree(run.path)
    write_scan_list(reader.root, (each.path for each in given.members))
    task = RegisterTask(TASKS["register"], reader.root)
    task.reader = reader
    settings = RegisterConfig(
        out=run.path,
        minutes=minutes,
        poses=False,
        cells=reader.cells,
        voxel_size=reader.voxel_size,
        fields=config.fields,
        seed=config.seed,
        device=config.device,
        threads=config.threads,
        checkpoint_seconds=_CHECKPOINT_SECONDS,
    )
    Trainer(task, settings, data=reader.root, clock=clock).fit()


def _join(
    predictor: RegisterPredictor,
    run: RunFolder,
    given: Given,
    folder: SurveyFolder,
    seconds_left: Callable[[], float],
    reporter: Reporter,
) -> Survey:
    made_by = repr([__version__, predictor.description, predictor.options])
    model = short_digest(made_by.encode() + run.best.read_bytes())
    with reporter.activity("joining scans", len(given.members)) as advance:
        advance(joined := 1)

        def progress(largest: int) -> None:
            nonlocal joined
            advance(max(0, largest - joined))
            joined = max(joined, largest)

        attempts = StoredAttempts(folder, model, [each.digest for each in given.members], lambda: advance(0))
        if attempts:
            reporter.note(f"Going on from {counted(len(attempts), 'pair')} that this model has tried already.")
        return join(predictor, [each.scan for each in given.members], attempts, seconds_left, progress)


def _write(outcome: Outcome, folder: SurveyFolder, fields: str | None, reporter: Reporter) -> Path | None:
    """Write the outputs, and return the merged cloud's path. An earlier one goes first, as it has other poses."""
    frame = outcome.frame
    name = frame and MERGED + suffix_for(frame.path, frame.summary)
    folder.remove([*MERGED_NAMES, REPORT])
    with folder.writing(POSES) as file:
        file.write(encoded(as_json(outcome.poses, indent=2) + "\n"))
    with folder.writing(REPORT) as file:
        file.write(encoded(survey_page(f"align: {folder.path.name}", outcome)))
    if not (frame and name):
        return None
    parts = [Part(each.path, each.summary, transform, each.number) for each, transform in outcome.transforms.items()]
    with reporter.activity(f"writing {name}", len(parts)) as advance, folder.writing(name) as file:

        def read(path: Path) -> Cloud:
            advance(1)
            return read_cloud(path, fields, with_attributes=True)

        write_merged(file, Path(name).suffix, parts, frame.summary, read, reporter.warn)
    return folder.path / name
