"""The commands, their arguments and their exit codes."""

import argparse
import io
import sys
from collections.abc import Sequence
from typing import Any

import foveal
from foveal.annotate.config import AnnotateConfig
from foveal.base.errors import RunFailed, UsageError, printable
from foveal.base.process import collect_garbage_rarely
from foveal.cli.flags import Parser, add_settings
from foveal.engine.config import TrainConfig
from foveal.tasks import TASKS
from foveal.tasks.outline.config import AdaptConfig
from foveal.tasks.register.config import ESTIMATORS, SAMPLINGS


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits 2 for a user's mistake, 1 for a failed run, and 128 plus the signal for a stopped one."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class's name may not fit the terminal's encoding
    if arguments is None:  # foveal is the program
        collect_garbage_rarely()
    try:
        values = vars(_parser().parse_args(list(sys.argv[1:] if arguments is None else arguments) or ["--help"]))
        from foveal.cli import commands

        del values["command"]
        getattr(commands, values.pop("function"))(**values)
    except UsageError as error:
        return _complain(str(error), 2)
    except RunFailed as error:
        return _complain(str(error), 1)
    except OSError as error:
        if error.filename is None:
            raise
        is_mistake = isinstance(
            error,
            PermissionError | FileNotFoundError | NotADirectoryError | IsADirectoryError | FileExistsError,
        )
        return _complain(f"{error.filename}: {error.strerror}.", 2 if is_mistake else 1)
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_code", 130)
    return 0


def _complain(message: str, exit_code: int) -> int:
    print("error: " + printable(message).replace("\n", "\n       "), file=sys.stderr)
    return exit_code


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        print(f"foveal {foveal.__version__}")
        parser.exit()


def _parser() -> Parser:
    root = Parser(prog="foveal", description="Point it at labelled data and get a trained, measured vision model.")
    root.add_argument(
        "--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version and exit"
    )
    commands = root.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, function: str = "") -> Any:
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.set_defaults(function=function or name)
        return parser

    demo = command("demo", "train on generated data, with no download")
    demo.add_argument("task", nargs="?", default="classify", choices=list(TASKS))
    demo.add_argument("--out", metavar="RUN", help="the run folder [runs/demo-TASK]")

    for parser, settings in _by_task(command("check", "say what the data holds and what is wrong with it")):
        parser.add_argument("--json", action="store_true", help="print one JSON object")
        parser.add_argument("--out", metavar="DIR", help="also write check.html there")
        add_settings(parser, (each for each in settings if each.rule.reads_labels))

    for parser, settings in _by_task(command("train", "train a model, or resume its unfinished run")):
        parser.add_argument("--config", metavar="FILE.toml", help="settings from a file; flags override them")
        add_settings(parser, settings)

    resume = command("resume", "go on with an unfinished run")
    resume.add_argument("run", metavar="RUN")
    add_settings(resume, (s for s in TrainConfig.declared().values() if s.rule.may_change and s.name != "out"))

    evaluate = _with_model(command("eval", "measure a run's model on labelled data", "evaluate"))
    evaluate.add_argument("data", metavar="DATA")
    evaluate.add_argument("--split", metavar="NAME", help="train, val, test or all [val, or all of unsplit new data]")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--batch-size", type=int, metavar="N", help="changes speed and memory, not the metrics")

    predict = _with_model(command("predict", "apply a run's model to new data"))
    predict.add_argument("inputs", metavar="INPUT", nargs="*", help="files, and folders to search; or two clouds")
    predict.add_argument("--out", metavar="DIR", required=True)
    predict.add_argument("--draw", action="store_true", help="also write overlay pictures")
    _task_flag(predict, "--min-score", "instances: drop objects below it [0.3]", type=float, metavar="X")
    _task_flag(predict, "--boxes", "outline: the COCO file whose boxes get polygons", metavar="FILE")
    for parser in (evaluate, predict):
        scale = "segment, instances: resize images by this factor; 0 fits each to the trained size [from the image]"
        _task_flag(parser, "--scale", scale, type=float, metavar="X")
        _task_flag(
            parser, "--detail", "outline: from 0, fewest vertices, to 1, best fit [0.5]", type=float, metavar="X"
        )
        _task_flag(parser, "--beam", "outline: the width of a recurrent model's search [1]", type=int, metavar="N")
    _task_flag(evaluate, "--clicks", "outline: count the edits of a simulated annotator", action="store_true")
    _task_flag(evaluate, "--threshold", "outline: the IoU that --clicks mends up to [0.8]", type=float, metavar="X")
    _task_flag(predict, "--pairs", "register: a file of SOURCE<tab>TARGET lines", metavar="FILE")
    for parser in (evaluate, predict):
        _task_flag(parser, "--voxel-size", "register: a cell's side; 0 lets foveal choose", type=float, metavar="X")
        _task_flag(parser, "--estimator", "register: how wrong matches are rejected [consistency]", choices=ESTIMATORS)
        _task_flag(parser, "--sampling", "register: which points are matched [scores]", choices=SAMPLINGS)
    _task_flag(evaluate, "--rotate", "register: first turn each source at random", action="store_true")
    _task_flag(evaluate, "--no-poses", "register: cut pairs from single scans", action="store_false", dest="poses")

    export = command("export", "write a run's model as one ONNX file")
    export.add_argument("run", metavar="RUN")
    export.add_argument("--out", metavar="FILE.onnx", required=True)
    export.add_argument("--int8", action="store_true", help="quantise as far as costs at most a point")
    export.add_argument("--data", metavar="DATA", help="to check and calibrate on [the run's own]")
    export.add_argument("--json", action="store_true", help="print one JSON object")

    adapt = command("adapt", "teach an outline model a new domain, a few objects at a time")
    adapt.add_argument("run", metavar="RUN")
    adapt.add_argument("data", metavar="DATA")
    add_settings(adapt, (each for each in AdaptConfig.declared().values() if each.name != "init"))

    annotate = command("annotate", "label images in the browser, with a model that learns from you")
    annotate.add_argument("images", metavar="IMAGES", help="a folder of images")
    add_settings(annotate, AnnotateConfig.declared().values())

    convert = command("convert", "write masks or polygons in another format")
    convert.add_argument("data", metavar="DATA")
    convert.add_argument("--to", required=True, choices=["coco", "labelme", "yolo", "masks"])
    convert.add_argument("--out", metavar="DIR", required=True)
    add_settings(convert, (each for each in TASKS["segment"].config.declared().values() if each.rule.reads_labels))
    return root


def _task_flag(parser: Any, flag: str, help: str, **options: Any) -> None:
    parser.add_argument(flag, help=help, default=argparse.SUPPRESS, **options)


def _by_task(command: Any) -> list[tuple[Any, list[Any]]]:
    """A parser for each task, with that task's settings."""
    tasks, parsers = command.add_subparsers(dest="task", metavar="TASK", required=True), []
    for entry in TASKS.values():
        parser = tasks.add_parser(entry.name, help=entry.summary, usage="%(prog)s DATA [options]")
        parser.add_argument("data", metavar="DATA", help="a folder or a file of labels")
        parsers.append((parser, list(entry.config.declared().values())))
    return parsers


def _with_model(parser: Any) -> Any:
    parser.add_argument("run", metavar="RUN", help="a run folder, or an exported .onnx file")
    parser.add_argument("--device", default="auto", metavar="NAME", help="auto, cpu, cuda, cuda:N or mps")
    return parser
