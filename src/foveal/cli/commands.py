"""What each command does with its arguments. Imported only after they are parsed."""

import os
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal import api
from foveal.base.errors import UsageError, counted
from foveal.base.files import as_json
from foveal.cli.printing import print_export, print_findings, print_metrics, print_scores, say
from foveal.datasets.findings import Findings
from foveal.engine.folder import Run, RunFolder, read_recipe, shown
from foveal.tasks import task_named

if TYPE_CHECKING:
    from foveal.tasks.saved import Model


def demo(task: str, out: str | None) -> None:
    _sum_up(api.demo(task, out))


def train(task: str, data: str, **settings: Any) -> None:
    _sum_up(api.train(task, data, **settings))


def resume(run: str, **settings: Any) -> None:
    _sum_up(api.resume(run, **settings))


def check(task: str, data: str, json: bool, out: str | None, **settings: Any) -> None:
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


def adapt(run: str, data: str, **settings: Any) -> None:
    _sum_up(api.adapt(run, data, **settings))


def annotate(images: str, **settings: Any) -> None:
    api.annotate(images, **settings)


def evaluate(
    run: str, data: str, split: str | None, json: bool, batch_size: int | None, device: str, **flags: Any
) -> None:
    model = api.load(run, device)
    metrics = model.evaluate(data, split, batch_size, **_applied(model, flags))
    if _is_main_process():
        (_print_json if json else print_metrics)(metrics)


def predict(run: str, inputs: list[str], out: str, draw: bool, device: str, **flags: Any) -> None:
    model = api.load(run, device)
    if not 0 <= flags.get("min_score", 0) <= 1:
        raise UsageError("--min-score is a number from 0 to 1.")
    count = model.write_predictions(inputs, out, draw, **_applied(model, flags))
    say(f"Wrote the predictions for {counted(count, model._input)} to {out}")


def export(run: str, out: str, int8: bool, data: str | None, json: bool) -> None:
    result = api.export(run, out, int8=int8, data=data)
    (_print_json if json else print_export)(result)


def _applied(model: "Model[Any]", flags: dict[str, Any]) -> dict[str, Any]:
    """Set the flags that are attributes of the model, and return those that are arguments."""
    for name, value in flags.items():
        if name not in model._flags:
            flag = "--no-" if value is False else "--"
            raise UsageError(f"{flag}{name.replace('_', '-')} is not for this run's task. See the command's --help.")
        if hasattr(model, name):
            setattr(model, name, value)
    return {name: value for name, value in flags.items() if not hasattr(model, name)}


def convert(data: str, to: str, out: str, **options: Any) -> None:
    findings = api.convert(data, to, out, **options)
    print_findings(findings, [])
    say(f"Wrote {counted(findings.facts['images'], 'image')} and their labels to {out}")


def _sum_up(run: Run) -> None:
    if not _is_main_process():
        return
    folder = RunFolder(run.folder)
    recipe = read_recipe(folder.config)
    data, inputs = shlex.quote(shown(recipe.data or Path())), task_named(folder.read_description()["task"]).inputs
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
