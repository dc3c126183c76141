"""What each command does. Its signature declares its own arguments, and its docstring is its `--help`."""

import os
import shlex
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from foveal import api
from foveal.base.errors import UsageError, counted
from foveal.base.files import as_json
from foveal.cli.printing import print_export, print_findings, print_metrics, print_scores, say
from foveal.datasets.findings import Findings
from foveal.engine.folder import Run, RunFolder, read_recipe, shown
from foveal.tasks import TASKS, task_named

_Data = Annotated[str, Parameter(help="A folder, or a file of labels.")]
_Run = Annotated[str, Parameter(help="A run folder.")]
_Model = Annotated[str, Parameter(help="A run folder, or an exported .onnx file.")]
_Device = Annotated[str, Parameter(help="auto, cpu, cuda, cuda:N or mps.", metavar="NAME")]
_Json = Annotated[bool, Parameter(help="Print one JSON object.")]
_Format = Annotated[Literal["coco", "labelme", "yolo", "masks"], Parameter(help="The new format.", metavar="NAME")]


def demo(task: Annotated[str, Parameter(choices=TASKS)] = "classify", /, *, out: str | None = None) -> None:
    """Train on generated data, with no download.

    :param out: The run folder [runs/demo-TASK].
    """
    _sum_up(api.demo(task, out))


def check(task: str, data: _Data, /, *, json: _Json = False, out: str | None = None, **settings: Any) -> None:
    """Say what the data holds and what is wrong with it.

    :param out: Also write check.html to this folder.
    """
    has_overlays = task not in ("classify", "register")
    if out is None and not json and has_overlays:  # they are the only way to see shifted labels
        out = tempfile.mkdtemp(prefix="foveal-check-")
    try:
        findings, panels = api.inspect(task, data, out, settings)
    except UsageError as error:
        findings, panels = Findings(errors=[str(error)]), []
    if json:
        _print_json(findings.as_json())
    else:
        print_findings(findings, panels)
        if out and panels:
            say(f"Page: {Path(out) / 'check.html'}")
        if findings.ok:
            say("The data can be trained on.", "green")
    if not findings.ok:
        raise UsageError("\n".join(findings.errors))


def train(task: str, data: _Data, /, *, config: str | None = None, **settings: Any) -> None:
    """Train a model, or resume its unfinished run.

    :param config: A TOML file of settings. Flags override it.
    """
    _sum_up(api.train(task, data, config=config, **settings))


def resume(run: _Run, /, **settings: Any) -> None:
    """Go on with an unfinished run."""
    _sum_up(api.resume(run, **settings))


def evaluate(
    run: _Model,
    data: _Data,
    /,
    *,
    split: Annotated[str | None, Parameter(metavar="NAME")] = None,
    json: _Json = False,
    # cyclopts's own conversion would round 1.5 to 2.
    batch_size: Annotated[int | None, Parameter(metavar="N", converter=lambda _, words: int(words[0].value))] = None,
    device: _Device = "auto",
    **flags: Any,
) -> None:
    """Measure a model on labelled data.

    :param split: train, val, test or all [val, or all of new data that has no splits].
    :param batch_size: Samples in a batch. It changes speed and memory, not the metrics.
    """
    model = api.load(run, device)
    metrics = model.evaluate(data, split, batch_size, **flags)
    if _is_main_process():
        (_print_json if json else print_metrics)(metrics)


def predict(run: _Model, /, *inputs: str, out: str, draw: bool = False, device: _Device = "auto", **flags: Any) -> None:
    """Apply a model to new data.

    :param inputs: Images and folders to search for images, or two point clouds.
    :param out: The folder to write the predictions to.
    :param draw: Also write pictures with the predictions drawn on them.
    """
    model = api.load(run, device)
    count = model.write_predictions(list(inputs), out, draw, **flags)
    say(f"Wrote the predictions for {counted(count, model.predictor.input_noun)} to {out}")


def export(run: _Run, /, *, out: str, int8: bool = False, data: str | None = None, json: _Json = False) -> None:
    """Write a run's model as one ONNX file.

    :param out: The .onnx file to write.
    :param int8: Quantise as many layers as cost at most one point of the score.
    :param data: The data to check and calibrate on [the run's own].
    """
    result = api.export(run, out, int8=int8, data=data)
    (_print_json if json else print_export)(result)


def adapt(run: _Run, data: _Data, /, **settings: Any) -> None:
    """Teach an outline model a new domain, a few objects at a time."""
    _sum_up(api.adapt(run, data, **settings))


def annotate(images: Annotated[str, Parameter(help="A folder of images.")], /, **settings: Any) -> None:
    """Label images in the browser, with a model that learns from you."""
    api.annotate(images, **settings)


def convert(data: _Data, /, *, to: _Format, out: str, **settings: Any) -> None:
    """Write images and their labels in another format.

    :param out: The new folder to write to.
    """
    findings = api.convert(data, to, out, **settings)
    print_findings(findings, [])
    say(f"Wrote {counted(findings.facts['images'], 'image')} and their labels to {out}")


def _sum_up(run: Run) -> None:
    """Print a finished run's scores, and the commands to try next."""
    if not _is_main_process():
        return
    folder = RunFolder(run.folder)
    recipe = read_recipe(folder.config)
    data = shlex.quote(shown(recipe.data or Path()))
    inputs = task_named(folder.read_description()["task"]).inputs
    if run.metrics:
        print_scores(run)
    say(f"Report: {shown(run.report)}")
    flags = ("" if run.metrics else " --split all") + ("" if recipe.settings.get("poses", True) else " --no-poses")
    say(f"Next:   foveal eval {folder.quoted} {data}{flags}")
    say(f"        foveal predict {folder.quoted} {inputs} --out predictions --draw")


def _print_json(value: Any) -> None:
    # Escaped to ASCII, so that it is valid whatever the encoding of the pipe.
    print(as_json(value, ascii_only=True))


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
