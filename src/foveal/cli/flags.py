"""Flags from settings, on a parser whose mistakes are foveal's usual errors."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

from foveal.base.errors import UsageError, nearest
from foveal.base.settings import Setting

_METAVARS = {int: "N", float: "X", Path: "PATH", str: "NAME"}


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which a later flag could break, and suggests the nearest word for a wrong one."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(allow_abbrev=False, **arguments)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        # Before argparse looks for what is missing, which a mistyped flag often is.
        if self._subparsers is None:
            for word in args[: args.index("--")] if "--" in args else args:
                flag = word.partition("=")[0]
                if re.fullmatch(r"--?[a-zA-Z][\w-]*", flag) and flag not in self._option_string_actions:
                    raise UsageError(f"{self.prog} has no flag {flag}.{nearest(flag, self._option_string_actions)}")
        values, rest = super().parse_known_args(args, namespace)
        if self._subparsers is None and hasattr(values, "inputs"):  # argparse drops a list that follows a flag
            values.inputs, rest = [*values.inputs, *(word for word in rest if word != "--")], []
        return values, rest

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            options = ", ".join(action.choices)
            raise UsageError(f"{self.prog}: {value!r} is not one of {options}.{nearest(value, action.choices)}")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")


def add_settings(parser: argparse.ArgumentParser, settings: Iterable[Setting]) -> None:
    """A flag that is not given leaves no value, so that a config file or a default can speak."""
    for each in settings:
        has_default = each.default not in (None, ())
        help = each.rule.help + (f" [{each.default}]" if has_default else "")
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": help.replace("%", "%%")}
        if each.kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif each.kind is tuple:
            options |= {"type": _list_of(each.item), "metavar": "A,B"}
        else:
            options |= {"type": each.kind, "metavar": "|".join(each.choices) or _METAVARS[each.kind]}
        parser.add_argument(each.flag, **options)


def _list_of(item: type) -> Any:
    def comma_separated(text: str) -> list[Any]:
        return [item(word.strip()) for word in text.split(",")]

    return comma_separated
