"""The program's entry point. It gives each command the flags of its settings, and turns errors into exit codes."""

import functools
import inspect
import io
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

import foveal
from foveal.annotate.config import AnnotateConfig
from foveal.base.errors import RunFailed, UsageError, printable
from foveal.base.process import set_up_own_process
from foveal.base.settings import Setting, Settings
from foveal.cli import commands
from foveal.datasets import LabelOptions
from foveal.engine.config import TrainConfig
from foveal.recipe.config import LabelledConfig, TaughtConfig
from foveal.serve.config import ServeConfig, served_options
from foveal.tasks import TASKS
from foveal.tasks.outline.config import AdaptConfig
from foveal.workflows.config import AUDITED, AlignConfig, SuggestConfig, audit_settings

_WRONG_PATH = PermissionError | FileNotFoundError | NotADirectoryError | IsADirectoryError | FileExistsError
_METAVARS = {int: "N", float: "X", str: "NAME", Path: "PATH"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 2 for a user's mistake, 1 for a failed run, and 128 plus the signal for a stopped one."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class's name may not fit the terminal's encoding
    if arguments is None:  # foveal is the program, and not called from another
        set_up_own_process()
        arguments = sys.argv[1:]
    try:
        if list(arguments) in (["check"], ["train"], ["audit"]):  # cyclopts would print the help and succeed
            raise UsageError(
                f"foveal {arguments[0]} needs a task: {', '.join(AUDITED if arguments[0] == 'audit' else TASKS)}."
            )
        command, bound, _ = _app().parse_args(arguments, print_error=False, exit_on_error=False)
        command(*bound.args, **bound.kwargs)
    except CycloptsError as error:
        return _complain(f"{error}\nSee: {' '.join(['foveal', *(error.command_chain or ())])} --help", 2)
    except UsageError as error:
        return _complain(str(error), 2)
    except RunFailed as error:
        return _complain(str(error), 1)
    except OSError as error:
        if error.filename is None:
            raise
        return _complain(f"{error.filename}: {error.strerror}.", 2 if isinstance(error, _WRONG_PATH) else 1)
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_code", 130)
    return 0


def _complain(message: str, exit_code: int) -> int:
    print("error: " + printable(message).replace("\n", "\n       "), file=sys.stderr)
    return exit_code


@functools.cache
def _app() -> App:
    app = App(
        name="foveal",
        help=foveal.__doc__,
        version=f"foveal {foveal.__version__}",
        help_format="plaintext",
        default_parameter=Parameter(allow_repeating=True, negative_bool=(), metavar="PATH"),
    )
    check = app.command(App(name="check", help=commands.check.__doc__))
    train = app.command(App(name="train", help=commands.train.__doc__))
    for task in TASKS.values():
        check.command(_with_flags(commands.check, _for_labels(task.config), task.name), task.name, help=task.summary)
        train.command(_with_flags(commands.train, _declared(task.config), task.name), task.name, help=task.summary)
    audit = app.command(App(name="audit", help=commands.audit.__doc__))
    for task in map(TASKS.__getitem__, AUDITED):
        audit.command(_with_flags(commands.audit, audit_settings(task), task.name), task.name, help=task.summary)
    resumable = [each for each in _declared(TrainConfig) if each.may_change and each.name != "out"]
    app.command(commands.demo)
    app.command(commands.compare)
    app.command(commands.export)
    app.command(_with_flags(commands.resume, resumable))
    app.command(_with_flags(commands.evaluate, _declared(*(task.eval_flags for task in TASKS.values()))), "eval")
    app.command(_with_flags(commands.predict, _declared(*(task.predict_flags for task in TASKS.values()))))
    app.command(_with_flags(commands.serve, [*_declared(ServeConfig), *served_options().values()]))
    app.command(_with_flags(commands.distill, [each for each in _declared(TaughtConfig) if each.name != "teacher"]))
    app.command(_with_flags(commands.adapt, [each for each in _declared(AdaptConfig) if each.name != "init"]))
    app.command(_with_flags(commands.suggest, _declared(SuggestConfig)))
    app.command(_with_flags(commands.align, _declared(AlignConfig)))
    app.command(_with_flags(commands.annotate, _declared(AnnotateConfig)))
    app.command(
        _with_flags(commands.convert, [each for each in _declared(LabelledConfig) if each.name in vars(LabelOptions())])
    )
    return app


def _declared(*classes: type[Settings]) -> list[Setting]:
    return [each for settings in classes for each in settings.declared().values()]


def _for_labels(config: type[Settings]) -> list[Setting]:
    return [each for each in _declared(config) if each.reads_labels]


def _with_flags(function: Callable[..., None], settings: Iterable[Setting], *task: str) -> Callable[..., None]:
    """Wrap `function` in one whose signature has a flag for each setting, in place of its `**` parameter.

    A flag that is not given is not passed on, so that a config file or a default can speak. `task`, if there is one,
    is the function's first argument.
    """
    by_name = {each.name: each for each in settings}

    @functools.wraps(function, assigned=("__name__", "__doc__"))
    def command(*arguments: str, **flags: Any) -> None:
        parsed = {name: by_name[name].parse(flags[name]) for name in flags if name in by_name}
        function(*task, *arguments, **flags | parsed)

    declared = inspect.signature(functools.partial(function, *task)).parameters.values()
    own = [parameter for parameter in declared if parameter.kind is not parameter.VAR_KEYWORD]
    command.__signature__ = inspect.Signature([*own, *map(_as_parameter, by_name.values())])  # type: ignore[attr-defined]
    return command


def _as_parameter(setting: Setting) -> inspect.Parameter:
    """Declare a setting's flag. Its value stays text, since cyclopts would round 1.5 and splits nothing at commas."""
    default = ",".join(map(str, setting.default)) if setting.is_tuple else setting.default
    about = Parameter(
        help=setting.help,
        metavar="A,B" if setting.is_tuple else _METAVARS.get(setting.kind),
        choices=setting.choices or None,
        show_default=default not in (None, "") and str(default),
        negative_bool="no-",
    )
    hint = Annotated[bool | None, about] if setting.kind is bool else Annotated[str | None, about]
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
