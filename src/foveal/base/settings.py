"""Settings are declared once, as dataclass fields. Flags, TOML keys and Python arguments follow from them."""

import dataclasses
import math
import numbers
import os
import tomllib
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from foveal.base.errors import UsageError, nearest
from foveal.base.text import read_text


@dataclass(frozen=True)
class Rule:
    """What a setting means and which values it takes, beyond its type."""

    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    may_change: bool = False
    """Whether a resumed run may have another value."""
    reads_labels: bool = False
    """Whether it says how to read the data, so that `check` takes it too."""


def setting(default: Any, help: str, **limits: Any) -> Any:
    """Declare a field of `Settings`. A default of None means that foveal chooses."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, **limits)})


@dataclass(frozen=True)
class Setting:
    """One field of a `Settings` class."""

    name: str
    kind: type
    """bool, int, float, str, Path, or a tuple of `item`."""
    item: type
    choices: tuple[str, ...]
    default: Any
    rule: Rule

    @classmethod
    def of(cls, field: dataclasses.Field[Any], hint: Any) -> Self:
        if typing.get_origin(hint) in (types.UnionType, typing.Union):
            hint = typing.get_args(hint)[0]
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        rule = field.metadata.get("rule", Rule(""))
        if origin is Literal:
            return cls(field.name, str, str, arguments, field.default, rule)
        return cls(field.name, origin or hint, arguments[0] if origin else hint, (), field.default, rule)

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def accept(self, value: Any) -> Any:
        """`value` in its stored form, or a `UsageError` that says what the setting takes."""
        if value is None and self.default is None:
            return None
        if self.kind is tuple:
            return tuple(self._one(each) for each in (value if isinstance(value, list | tuple) else [value]))
        return self._one(value)

    def _one(self, value: Any) -> Any:
        accepted, wanted = _TYPES.get(self.item, (object, ""))
        if not isinstance(value, accepted) or (isinstance(value, bool) and self.item in (int, float)):
            raise UsageError(f"{self.flag} takes {wanted}, not {value!r}.")
        if self.choices and value not in self.choices:
            options = ", ".join(self.choices)
            raise UsageError(f"{self.flag} is one of {options}, not {value!r}.{nearest(value, self.choices)}")
        if self.item is Path:
            if value == "":
                raise UsageError(f"{self.flag} is empty. Give a path, or leave it out.")
            # Unlike pathlib's, these keep the user's links and pass over an unknown ~name.
            return Path(os.path.abspath(os.path.expanduser(value)))  # noqa: PTH100, PTH111
        if self.item in (int, float):
            self._check_range(value)
            return self.item(value)
        return value

    def _check_range(self, value: float) -> None:
        rule = self.rule
        for broken, wanted in (
            (not math.isfinite(value), "a finite number"),
            (rule.at_least is not None and value < rule.at_least, f"at least {rule.at_least}"),
            (rule.above is not None and value <= rule.above, f"above {rule.above}"),
            (rule.at_most is not None and value > rule.at_most, f"at most {rule.at_most}"),
        ):
            if broken:
                raise UsageError(f"{self.flag} must be {wanted}, not {value}.")


_TYPES: dict[type, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
    Path: (str | os.PathLike, "a path"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A frozen group of settings that checks its values when it is made."""

    def __post_init__(self) -> None:
        for each in self.declared().values():
            object.__setattr__(self, each.name, each.accept(getattr(self, each.name)))

    @classmethod
    def declared(cls) -> dict[str, Setting]:
        hints = typing.get_type_hints(cls)
        return {field.name: Setting.of(field, hints[field.name]) for field in dataclasses.fields(cls)}

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but a mistyped name is refused with the nearest right one."""
        known = cls.declared()
        for name in values:
            if name not in known:
                raise UsageError(f"There is no setting {name!r}.{nearest(name, known)}")
        return cls(**values)

    def filled(self, **choices: Any) -> Self:
        """A copy in which the settings that were left open have these values."""
        return dataclasses.replace(self, **{k: v for k, v in choices.items() if getattr(self, k) is None})

    def as_toml(self) -> dict[str, Any]:
        """The settings that have a value, as TOML can hold them."""
        values = {name: getattr(self, name) for name in self.declared()}
        return {k: str(v) if isinstance(v, Path) else v for k, v in values.items() if v is not None}


def read_toml(path: Path) -> dict[str, Any]:
    """The keys of a TOML file. They may be spelt as the flags are, with hyphens."""
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise UsageError(f"{path} gives a setting twice, once with hyphens and once with underscores.")
    return values
