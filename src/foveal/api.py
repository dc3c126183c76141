"""The functions that `foveal` exports, and that the command line calls."""

import os
import shlex
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.annotate.config import AnnotateConfig
from foveal.base.errors import Findings, UsageError, require_full_foveal
from foveal.base.files import require_outside, write_text
from foveal.base.process import Clock
from foveal.engine.config import TrainConfig
from foveal.engine.folder import Recipe, Run, RunFolder, read_recipe
from foveal.recipe.config import STUDENTS, ImageConfig, TaughtConfig
from foveal.recipe.spec import TaskSpec
from foveal.report.verdict import Verdict
from foveal.tasks import TASKS, task_named
from foveal.tasks.outline.config import AdaptConfig
from foveal.workflows.config import AUDITED, AlignConfig, SuggestConfig, audit_settings
from foveal.workflows.train import fit, settings_in

if TYPE_CHECKING:
    from foveal.report.panels import Panel
    from foveal.workflows.model import Model

_OF_THE_DATA = ("flip", "turn", "thin", "class_weights", "max_images")
"""The settings that say something of the data. Where its user chose them for a teacher, they hold for a student."""


def train(task: str, data: str | Path, *, config: str | Path | None = None, **settings: Any) -> Run:
    """Train a built-in task. `settings` are the command line's flags, and override the TOML file `config`.

    Called again with the same settings, it resumes the run, or returns it if it is finished.
    """
    require_full_foveal("foveal train")
    clock, spec = Clock(), task_named(task)
    if config is not None:
        settings = settings_in(Path(config), spec, settings) | settings
    return _fit(spec, Path(data), spec.config.from_values(settings), clock)


def resume(run: str | Path, **settings: Any) -> Run:
    """Go on with an unfinished run. `settings` may change where it runs: `device`, `workers` and the like."""
    require_full_foveal("foveal resume")
    clock, folder = Clock(), RunFolder(Path(run))
    if not folder.config.is_file():
        raise UsageError(f"{run} has no config.toml, so it is not a run that has begun. Run its train command.")
    recipe = read_recipe(folder.config)
    if recipe.task == "adapt" and recipe.data:
        return adapt(recipe.settings.pop("init"), recipe.data, **recipe.settings | {"out": run} | settings)
    if recipe.task not in TASKS or recipe.data is None:
        raise UsageError(f"{run} trains {recipe.task}, which is not built in. Run its program again to resume it.")
    spec = TASKS[recipe.task]
    return _fit(spec, recipe.data, spec.config.from_values(recipe.settings | {"out": run} | settings), clock)


def distill(run: str | Path, *, data: str | Path | None = None, **settings: Any) -> Run:
    """Teach a small, fast network what `run` knows, into the new run `out`. `data` is by default the run's own.

    It is `train` with the run as the `teacher`, and with the settings by which the run read its labels.
    """
    require_full_foveal("foveal distill")
    clock, folder = Clock(), RunFolder(Path(run))
    spec = TASKS.get(task := folder.read_description().get("task", ""))
    if not (spec and issubclass(spec.config, TaughtConfig)):
        taught = ", ".join(name for name, each in TASKS.items() if issubclass(each.config, TaughtConfig))
        raise UsageError(f"{run} holds a model for {task}. Only these tasks have students: {taught}.")
    own = read_recipe(folder.config) if folder.config.is_file() else Recipe(task, None, {})
    if not (source := Path(data) if data else own.data) or not (data or source.exists()):
        where = f"at {source}" if source else "on record"
        raise UsageError(f"The data that {run} was trained on is not {where}. Pass --data.")
    declared = spec.config.declared()
    inherited = {
        name: value
        for name, value in own.settings.items()
        if name in declared and (declared[name].reads_labels or (name in _OF_THE_DATA and name not in own.chosen))
    }
    config = spec.config.from_values(inherited | settings | {"teacher": run})
    if config.pretrained and not (config.latency or config.init):
        config = config.filled(model=STUDENTS[0])
    return _fit(spec, source, config, clock)


def adapt(run: str | Path, data: str | Path, **settings: Any) -> Run:
    """Teach the outline model of `run` the objects of `data`, a few at a time, into the new run `out`.

    Called again with the same settings, it resumes that run, or returns it if it is finished.
    """
    require_full_foveal("foveal adapt")
    config = AdaptConfig.from_values({**settings, "init": run})
    if config.out is None:
        raise UsageError("--out is needed: the folder that the adapted run is written to.")
    data = Path(os.path.abspath(data))  # noqa: PTH100 (keeps the user's links)
    require_outside(Path(config.out), data)
    from foveal.workflows.adapt import adapt as learn

    return learn(data, config)


def annotate(images: str | Path, **settings: Any) -> None:
    """Serve the annotator for a folder of images until Ctrl-C. `settings` are the command line's flags."""
    require_full_foveal("foveal annotate")
    config = AnnotateConfig.from_values(settings)
    from foveal.annotate.serving import serve

    serve(Path(os.path.abspath(images)), config)  # noqa: PTH100 (keeps the user's links)


def suggest(images: str | Path, **settings: Any) -> dict[str, Any]:
    """Choose the `count` images of a folder to label next, and write their paths to the file `out`, best first.

    Returns them as `images`, and those that were drawn for validation as `val`.
    """
    require_full_foveal("foveal suggest")
    config = SuggestConfig.from_values(settings)
    folder = Path(os.path.abspath(images))  # noqa: PTH100 (keeps the user's links)
    for read in filter(None, (folder, config.labelled)):
        require_outside(Path(config.out or ""), Path(read))
        require_outside(Path(config.cache or config.out or ""), Path(read), "--cache")
    from foveal.workflows.suggest import suggest as choose

    return choose(folder, config)


def audit(task: str, data: str | Path, *, out: str | Path, **settings: Any) -> dict[str, Any]:
    """List the labels that are likeliest to be wrong, in `suspects.csv` and `audit.html` in `out`. Returns counts."""
    require_full_foveal("foveal audit")
    clock, spec = Clock(), task_named(task)
    if task not in AUDITED:
        raise UsageError(f"There is no audit for {task}. These tasks have one: {', '.join(AUDITED)}.")
    if unknown := sorted(settings.keys() - {each.name for each in audit_settings(spec)}):
        raise UsageError(f"An audit of {task} has no setting {unknown[0]}. See: foveal audit {task} --help")
    config: Any = spec.config.from_values({"out": out, **settings})
    source = Path(os.path.abspath(data))  # noqa: PTH100 (keeps the user's links)
    require_outside(Path(out), source)
    from foveal.workflows.audit import audit as find_suspects

    return find_suspects(spec, source, config, clock)


def align(*clouds: str | Path | Iterable[str | Path], **settings: Any) -> dict[str, Any]:
    """Put point clouds, or the clouds of folders, into the frame of the first, and write the result to `out`.

    They are given one by one or as a list. Returns the `poses`, the graph's `edges`, and the paths of the outputs.
    """
    require_full_foveal("foveal align")
    clock, config = Clock(), AlignConfig.from_values(settings)
    from foveal.workflows.align import align as join

    return join(_paths(clouds), config, clock)


def load(run: str | Path, device: str = "auto") -> "Model[Any]":
    """The best model of a run, or an exported one, ready to predict and evaluate. `"sam"` is SAM, which outlines."""
    from foveal.annotate.version_index import require_trained
    from foveal.workflows import model

    require_trained(Path(run))
    return model.load(Path(run), device)


def export(run: str | Path, out: str | Path, *, int8: bool = False, data: str | Path | None = None) -> dict[str, Any]:
    """Write a run's model as the ONNX file `out`, and return the figures of its check.

    The check and `int8` use `data`, which by default is what the run trained on.
    """
    require_full_foveal("foveal export")
    folder = RunFolder(Path(run))
    folder.read_description()
    if data is None and folder.config.is_file():
        own = read_recipe(folder.config).data
        data = own if own and own.exists() else None
    if data is not None:
        require_outside(Path(out), Path(data))
    from foveal.workflows.model import require_packages

    require_packages("onnx", "onnxruntime", "onnxscript")
    from foveal.workflows.export import export as write

    return write(load(run, "cpu").predictor, Path(run), Path(out), None if data is None else Path(data), int8)


def compare(
    *runs: str | Path | Sequence[str | Path],
    data: str | Path | None = None,
    split: str | None = None,
    speed: bool = True,
    device: str = "auto",
) -> dict[str, Any]:
    """The settings, scores and costs of runs and exported files, which are given one by one or as a list.

    With `data`, all are scored now on its `split`. Without `speed`, none is timed.
    """
    require_full_foveal("foveal compare")
    from foveal.workflows.compare import compare as side_by_side

    return side_by_side(_paths(runs), None if data is None else Path(data), split, speed, device)


def check(task: str, data: str | Path, *, out: str | Path | None = None, **settings: Any) -> Findings:
    """What the data holds and what is wrong with it. With `out`, also as a page with pictures there."""
    return inspect(task, data, out, settings)[0]


def inspect(
    task: str, data: str | Path, out: str | Path | None, settings: dict[str, Any]
) -> tuple[Findings, list["Panel"], Verdict]:
    require_full_foveal("foveal check")
    from foveal.engine.next_commands import reading_flags
    from foveal.report.data_verdict import judge_data
    from foveal.report.page import data_page
    from foveal.workflows.check import check as check_images

    spec = task_named(task)
    config = spec.config.from_values({"out": "unused", **settings})
    if out is not None:
        require_outside(Path(out), Path(data))
    if spec.need and isinstance(config, ImageConfig):
        findings, panels = check_images(Path(data), spec.need, config, spec.has_classes)
    else:
        assert spec.check
        findings, panels = spec.check.load()(Path(data), config)
    verdict = judge_data(task, findings, reading_flags(config), spec.is_auditable)
    verdict = verdict.with_paths(DATA=shlex.quote(str(data)))
    if out is not None:
        write_text(Path(out) / "check.html", data_page(f"{task}: {Path(data).name}", verdict, findings, panels))
    return findings, panels, verdict


def convert(
    data: str | Path,
    to: str,
    out: str | Path,
    *,
    rotated: bool = False,
    keypoints: bool = False,
    mask_values: Sequence[int] = (),
    ignore: int | None = None,
) -> Findings:
    """Copy images and their labels into the new folder `out`, in another format.

    `to` is `coco`, `labelme`, `yolo`, `voc`, `dota`, `deeplabcut` or `masks`; or for the classes of whole images,
    `folders` or `csv`. With `rotated` every object is its smallest rectangle. With `keypoints` the labels are read as
    that task reads them.
    """
    require_full_foveal("foveal convert")
    from foveal.datasets import LabelOptions
    from foveal.datasets.convert import convert as write

    return write(
        Path(data), to, Path(out), LabelOptions(tuple(mask_values), ignore, rotated=rotated or None), keypoints
    )


def demo(task: str = "classify", out: str | Path | None = None, *, rotated: bool = False) -> Run:
    """Train on generated data, which is written beside the run. For `detect`, its boxes may be `rotated`."""
    require_full_foveal("foveal demo")
    clock, spec = Clock(), task_named(task)
    if not (writer := spec.rotated_demo_data if rotated else spec.demo_data):
        raise UsageError(f"{task} has no rotated boxes. Run foveal demo detect --rotated.")
    suffix = "-rotated" * rotated
    run = Path(out or f"runs/demo-{task}{suffix}").absolute()
    data = run.with_name(f"{run.name.removesuffix(suffix)}{suffix}-data")
    if not data.exists():
        with tempfile.TemporaryDirectory(dir=_made(run.parent), prefix=".foveal-") as scratch:
            writer.load()(Path(scratch) / "data")
            (Path(scratch) / "data").rename(data)
    return _fit(spec, data, spec.config(out=run, **spec.demo_settings), clock)


def _paths(given: Iterable[str | Path | Iterable[str | Path]]) -> list[Path]:
    """Paths that are given one by one, or in lists."""
    paths = [path for each in given for path in ([each] if isinstance(each, str | os.PathLike) else each)]
    if others := [path for path in paths if not isinstance(path, str | os.PathLike)]:
        raise UsageError(f"This takes paths, not {type(others[0]).__name__}. Save it to a file.")
    return list(map(Path, paths))


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _fit(spec: TaskSpec, data: Path, config: TrainConfig, clock: Clock) -> Run:
    data = Path(os.path.abspath(data))  # noqa: PTH100 (keeps the user's links)
    require_outside(Path(config.out), data)
    return fit(spec, data, config, clock)
