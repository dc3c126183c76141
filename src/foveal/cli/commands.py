"""What each command does and prints. Its signature declares its own arguments, and its docstring is its `--help`."""

import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from foveal import api
from foveal.base.errors import Findings, UsageError, counted, printable
from foveal.base.files import as_json
from foveal.base.process import cores_shared
from foveal.engine.folder import Run, RunFolder, read_recipe, shown
from foveal.report.comparison import comparison_table
from foveal.report.panels import Panel, Table, cell_text, interval_text, per_class_table, per_point_table
from foveal.report.reporter import tolerating_hangup
from foveal.report.verdict import Verdict
from foveal.tasks import TASKS, task_named

_Data = Annotated[str, Parameter(help="A folder, or a file of labels.")]
_Run = Annotated[str, Parameter(help="A run folder.")]
_Model = Annotated[str, Parameter(help="A run folder, or an exported .onnx file.")]
_Device = Annotated[
    str, Parameter(help="auto, cpu, cuda, cuda:N or mps; for an .onnx file, onnxruntime or openvino.", metavar="NAME")
]
_Json = Annotated[bool, Parameter(help="Print one JSON object.")]
_Format = Annotated[
    Literal["coco", "labelme", "yolo", "voc", "dota", "deeplabcut", "masks", "folders", "csv"],
    Parameter(help="The new format.", metavar="NAME"),
]
_MOST_CLASSES_IN_A_SUMMARY = 20


def demo(
    task: Annotated[str, Parameter(choices=TASKS)] = "classify", /, *, out: str | None = None, rotated: bool = False
) -> None:
    """Train on generated data, with no download.

    :param out: The run folder [runs/demo-TASK].
    :param rotated: For detect: learn rotated boxes.
    """
    _sum_up(api.demo(task, out, rotated=rotated))


def check(task: str, data: _Data, /, *, json: _Json = False, out: str | None = None, **settings: Any) -> None:
    """Say what the data holds and what is wrong with it.

    :param out: Also write check.html to this folder.
    """
    has_overlays = task not in ("classify", "register")
    if out is None and not json and has_overlays:  # they are the only way to see shifted labels
        out = tempfile.mkdtemp(prefix="foveal-check-")
    try:
        findings, panels, verdict = api.inspect(task, data, out, settings)
    except UsageError as error:
        findings, panels, verdict = Findings(errors=[str(error)]), [], Verdict()
    if json:
        _print_json(findings.as_json())
    else:
        _print_findings(findings, panels)
        if out and panels:
            _say(f"Page: {Path(out) / 'check.html'}")
        if findings.ok:
            _print_verdict(verdict)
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
        (_print_json if json else _print_metrics)(metrics)


def compare(
    *runs: str,
    data: str | None = None,
    split: Annotated[str | None, Parameter(metavar="NAME")] = None,
    speed: Annotated[bool, Parameter(negative_bool="no-")] = True,
    json: _Json = False,
    device: _Device = "auto",
) -> None:
    """Set runs side by side: settings, scores and speed.

    :param runs: Run folders and exported .onnx files.
    :param data: Score them all now on this labelled data [show each run's own validation].
    :param split: With --data: train, val, test or all [as in foveal eval].
    :param speed: Time each model on a few images, which takes some seconds each.
    """
    comparison = api.compare(*runs, data=data, split=split, speed=speed, device=device)
    if json:
        _print_json(comparison)
    else:
        _print_table(comparison_table(comparison, _table_console().width))
        _say("")
        _print_findings(Findings(warnings=comparison["warnings"], notes=comparison["notes"]), [])


def predict(run: str, /, *inputs: str, out: str, draw: bool = False, device: _Device = "auto", **flags: Any) -> None:
    """Apply a model to new data.

    :param run: A run folder, an exported .onnx file, or sam. With --boxes it may be left out, and is then sam.
    :param inputs: Images, videos and folders of them; a camera's number or a stream's URL; or two point clouds.
    :param out: The folder to write the predictions to.
    :param draw: Also write pictures or videos with the predictions drawn on them.
    """
    from foveal.base.video import VideoSource
    from foveal.workflows.model import SAM, names_images

    if "boxes" in flags and names_images(Path(run), is_alone=not inputs):
        run, inputs = SAM, (run, *inputs)
    rank, processes = _rank_and_processes()
    if processes > 1:
        flags["share"] = rank, processes
    with cores_shared():  # PyTorch is not imported yet
        model = api.load(run, device)
        count = model.write_predictions(list(inputs), out, draw, **flags)
    noun = model.predictor.input_noun if not any(map(VideoSource.named, inputs)) else "input"
    share = f", as the share of rank {rank} of {processes}" if processes > 1 else ""
    _say(f"Wrote the predictions for {counted(count, noun)} to {out}{share}")


def serve(run: _Model, /, *, device: _Device = "auto", **flags: Any) -> None:
    """Answer HTTP requests with a model's predictions."""
    api.load(run, device).serve(**flags)


def export(run: _Run, /, *, out: str, int8: bool = False, data: str | None = None, json: _Json = False) -> None:
    """Write a run's model as one ONNX file.

    :param out: The .onnx file to write.
    :param int8: Quantise as many layers as cost at most one point of the score.
    :param data: The data to check and calibrate on [the run's own].
    """
    result = api.export(run, out, int8=int8, data=data)
    (_print_json if json else _print_export)(result)


def distill(run: _Run, /, *, data: str | None = None, **settings: Any) -> None:
    """Teach a small, fast network what a run knows.

    :param data: The labelled data [the run's own].
    """
    _sum_up(api.distill(run, data=data, **settings))


def adapt(run: _Run, data: _Data, /, **settings: Any) -> None:
    """Teach an outline model a new domain, a few objects at a time."""
    _sum_up(api.adapt(run, data, **settings))


def annotate(
    images: Annotated[str, Parameter(help="A folder of images or videos, a video, or labelled data.")],
    /,
    **settings: Any,
) -> None:
    """Label images in the browser, with a model that learns from you."""
    api.annotate(images, **settings)


def suggest(
    images: Annotated[str, Parameter(help="A folder of images.")], /, *, json: _Json = False, **settings: Any
) -> None:
    """Choose the images to label next."""
    result = api.suggest(images, **settings)
    if json:
        _print_json(result)
        return
    pool = counted(result["unlabelled"], "unlabelled image")
    _say(f"Wrote the best {len(result['images']):,} of {pool} to {settings['out']}.")
    if result["val_file"]:
        _say(
            f"Wrote {counted(len(result['val']), 'random image')} for validation to {shown(Path(result['val_file']))}."
        )
    else:
        _say("Chosen images are not typical, so validate on others: --val N draws them at random.")


def audit(task: str, data: _Data, /, *, out: str, json: _Json = False, **settings: Any) -> None:
    """Find the labels that are likeliest to be wrong.

    :param out: The folder to write suspects.csv and audit.html to.
    """
    summary = api.audit(task, data, out=out, **settings)
    if json:
        _print_json(summary)
        return
    _say(f"{summary['suspect_images']:,} of {counted(summary['images'], 'image')} have a suspect.", "bold")
    if summary["suspects"]:
        _print_table(Table("", ["reason", "suspects"], [list(each) for each in summary["suspects"].items()]))
        _say(f"Page:   {Path(out) / 'audit.html'}")
        _say(f"Review: foveal annotate {shlex.quote(data)} --suspects {shlex.quote(str(Path(out) / 'suspects.csv'))}")


def align(*clouds: str, json: _Json = False, **settings: Any) -> None:
    """Join point clouds into one, with no poses given.

    :param clouds: Point clouds, or folders of them. The first sets the frame.
    """
    result = api.align(*clouds, **settings)
    if json:
        _print_json(result)
        return
    frame = f", in the frame of {result['frame']}" if result["frame"] else ""
    _say(f"Placed {result['placed']:,} of {counted(result['scans'], 'scan')}{frame}.", "bold")
    _say(f"Poses:  {shown(Path(result['report']).with_name('poses.json'))}")
    if result["merged"]:
        _say(f"Cloud:  {shown(Path(result['merged']))}")
    _say(f"Report: {shown(Path(result['report']))}")


def convert(
    data: _Data, /, *, to: _Format, out: str, rotated: bool = False, keypoints: bool = False, **settings: Any
) -> None:
    """Write images and their labels in another format.

    :param out: The new folder to write to.
    :param rotated: Write every object as its smallest rectangle.
    :param keypoints: Read the labels as the task keypoints does, and prefer keypoints to masks.
    """
    findings = api.convert(data, to, out, rotated=rotated, keypoints=keypoints, **settings)
    _print_findings(findings, [])
    _say(f"Wrote {counted(findings.facts['images'], 'image')} and their labels to {out}")


def _sum_up(run: Run) -> None:
    """Print a finished run's scores, and the commands to try next."""
    if not _is_main_process():
        return
    folder = RunFolder(run.folder)
    recipe = read_recipe(folder.config)
    data = shlex.quote(shown(recipe.data or Path()))
    inputs = task_named(folder.read_description()["task"]).inputs
    if run.metrics:
        _print_scores(run)
    _print_verdict(folder.with_paths(run.verdict))
    _say(f"Report: {shown(run.report)}")
    flags = ("" if run.metrics else " --split all") + ("" if recipe.settings.get("poses", True) else " --no-poses")
    _say(f"Next:   foveal eval {folder.quoted} {data}{flags}")
    _say(f"        foveal predict {folder.quoted} {inputs} --out predictions --draw")


def _print_json(value: Any) -> None:
    # Escaped to ASCII, so that it is valid whatever the encoding of the pipe.
    print(as_json(value, ascii_only=True))


def _rank_and_processes() -> tuple[int, int]:
    """What `torchrun` or another launcher says of this process."""
    words = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not (words[0] and words[1]):
        return 0, 1
    if not all(word and word.isdecimal() for word in words):
        raise UsageError(f"RANK and WORLD_SIZE are {words[0]!r} and {words[1]!r}. Set them to numbers, or unset them.")
    return int(words[0]), int(words[1])


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _say(message: str, style: str = "") -> None:
    """Print a line for people. It is a `Text`, so that users' words are never read as markup."""
    Console(file=tolerating_hangup(sys.stdout), soft_wrap=True).print(Text(printable(message), style))


def _print_table(table: Table) -> None:
    grid = RichTable(box=None, pad_edge=False)
    for column, name in enumerate(table.header):
        grid.add_column(Text(name), justify="right" if column else "left", overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(printable(cell_text(value))) for value in row))
    _table_console().print(grid)


def _table_console() -> Console:
    console = Console(file=tolerating_hangup(sys.stdout))
    console.width = console.width if console.is_terminal else 200
    return console


def _headline(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{name} {cell_text(value)}" for name, value in metrics.items() if isinstance(value, int | float))


def _print_metrics(metrics: dict[str, Any]) -> None:
    if "per_point" in metrics:
        _print_table(per_point_table(metrics["per_point"]))
        _say("")
    if "per_class" in metrics:
        _print_table(per_class_table(metrics["per_class"]))
        _say("")
    _say(_headline(metrics), "bold")


def _print_scores(run: Run) -> None:
    """Print a run's scores: those of its weakest classes, and the overall ones with their intervals."""
    _say("")
    if per_class := run.metrics.get("per_class"):
        _print_worst_first(per_class)
    _say(f"{'Validation' if run.intervals else 'Best validation'}: {_headline(run.metrics)}", "bold")
    if run.intervals:
        _say("95% intervals: " + "  ".join(f"{name} {interval_text(ends)}" for name, ends in run.intervals.items()))
    if run.metrics != run.best_validation:
        _say("What picking the best of several validations added is taken off, so foveal eval on val may show more.")


def _print_worst_first(per_class: dict[str, dict[str, Any]]) -> None:
    table = per_class_table(per_class)
    _print_table(Table(table.title, table.header, table.rows[:_MOST_CLASSES_IN_A_SUMMARY]))
    if (others := len(per_class) - _MOST_CLASSES_IN_A_SUMMARY) > 0:
        _say(f"The report has the other {counted(others, 'class', 'classes')}.")
    _say("")


def _print_verdict(verdict: Verdict) -> None:
    """A run of an earlier format has none."""
    if not verdict.summary:
        return
    _say(f"\n{verdict.summary[0]}", "bold")
    for sentence in verdict.summary[1:]:
        _say(f"  {sentence}")
    for number, advice in enumerate(verdict.advice, 1):
        _say(f"  {number}. {advice.text}")
        if advice.command:
            _say(f"     {advice.command}", "cyan")
    _say("")


def _print_findings(findings: Findings, panels: list[Panel]) -> None:
    for panel in panels:
        if isinstance(panel, Table):
            _print_table(panel)
            _say("")
    for note in findings.notes:
        _say(note)
    for warning in findings.warnings:
        _say(f"warning: {warning}", "yellow")


def _print_export(result: dict[str, Any]) -> None:
    inputs = f"{counted(result['checked'], 'real input')} and on noise" if result["checked"] else "noise alone"
    if result["difference"] is None:
        _say(f"It finds no object on {inputs}, so none was compared with PyTorch's.")
    else:
        _say(f"In float, it is within {result['difference']:.1e} of PyTorch on {inputs}.")
    if "scores" in result:
        scores = result["scores"]
        times = result["milliseconds"]
        layers = result["layers"]
        quantised = f"ONNX, {layers['int8']} of {sum(layers.values())} layers in int8"
        names = {"float": "ONNX", "int8": quantised}
        rows = [
            [name, scores[key], f"{times[key]:.2f}", f"{times['pytorch'] / times[key]:.1f}×"]
            for key, name in names.items()
        ]
        _print_table(Table("", ["", result["metric"], "ms a sample", "speed over PyTorch"], rows))
        change = scores["int8"] - scores["float"]
        _say(f"int8 changes {result['metric']} by {change:+.4f}, on {counted(result['scored'], 'sample')} of val.")
    _say(f"Wrote {result['path']} ({Path(result['path']).stat().st_size / 1e6:.1f} MB).", "bold")
