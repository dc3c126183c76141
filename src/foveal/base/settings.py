"""Settings are declared once, as dataclass fields. Flags, TOML keys and Python arguments follow from them."""

import dataclasses
import functools
import os
import re
import tomllib
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from foveal.base.errors import UsageError, nearest
from foveal.base.limits import MOST_LEVELS, read_document, too_deep

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declare a field of `Settings`. A default of None means that foveal chooses. `rules` are fields of `Setting`."""
    return dataclasses.field(default=default, metadata={"setting": {"help": help, **rules}})


@dataclass(frozen=True)
class Setting:
    """One field of a `Settings` class."""

    name: str
    kind: type
    """The type of its value, or of each item if it is a tuple: bool, int, float, str or Path."""
    is_tuple: bool
    choices: tuple[str, ...]
    default: Any
    help: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    may_change: bool = False
    """Whether a resumed run may have another value."""
    reads_labels: bool = False
    """Whether it says how to read the data, so that `check` takes it too."""

    @classmethod
    def of(cls, field: dataclasses.Field[Any], hint: Any) -> Self:
        if typing.get_origin(hint) in (types.UnionType, typing.Union):
            hint = typing.get_args(hint)[0]
        is_tuple = typing.get_origin(hint) is tuple
        kind = typing.get_args(hint)[0] if is_tuple else hint
        choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else ()
        rules = field.metadata.get("setting", {})
        return cls(field.name, str if choices else kind, is_tuple, choices, field.default, **rules)

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def accept(self, value: Any) -> Any:
        """Return `value` in its stored form, or raise a `UsageError` that says what the setting takes."""
        # A user's subclass of `TrainConfig` may have fields of any other type.
        if (value is None and self.default is None) or self.kind not in _KINDS:
            return value
        if self.is_tuple:
            return tuple(self._checked(each) for each in (value if isinstance(value, list | tuple) else [value]))
        return self._checked(value)

    def parse(self, text: Any) -> Any:
        """Convert a flag's text, or a switch's bool, to a value for `accept`. Commas separate a tuple's items."""
        convert = str if self.kind is Path else self.kind
        try:
            return [convert(word.strip()) for word in text.split(",")] if self.is_tuple else convert(text)
        except ValueError:
            raise self._refusal(text) from None

    def _checked(self, value: Any) -> Any:
        if isinstance(value, int) and value.bit_length() > 64:
            raise UsageError(f"{self.flag} is a number of over 64 bits, which is the limit. Give a smaller one.")
        if self.kind is Path:
            return self._absolute(value)
        if self.kind in (int, float) and hasattr(value, "tolist"):  # pydantic knows no NumPy numbers
            value = value.tolist()
        from pydantic import ValidationError

        kind = Literal[self.choices] if self.choices else self.kind
        try:
            return _validator(kind, self.at_least, self.above, self.at_most).validate_python(value)
        except ValidationError as error:
            raise self._refusal(value, error.errors()[0]["type"]) from None

    def _absolute(self, path: Any) -> Path:
        if not isinstance(path, str | os.PathLike):
            raise self._refusal(path)
        if path == "":
            raise UsageError(f"{self.flag} is empty. Give a path, or leave it out.")
        # Unlike pathlib's, these keep the user's links and pass over an unknown ~name.
        return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111

    def _refusal(self, value: Any, cause: str = "") -> UsageError:
        """Build the error for `value`. `cause` is pydantic's name for the check that it failed."""
        demand = {
            "finite_number": "must be a finite number",
            "greater_than_equal": f"must be at least {self.at_least}",
            "greater_than": f"must be above {self.above}",
            "less_than_equal": f"must be at most {self.at_most}",
            "literal_error": f"is one of {', '.join(self.choices)}",
        }.get(cause, f"takes {_KINDS[self.kind]}")
        return UsageError(f"{self.flag} {demand}, not {value!r}.{nearest(str(value), self.choices)}")


@functools.cache
def _validator(kind: Any, at_least: float | None, above: float | None, at_most: float | None) -> Any:
    import pydantic  # here, since `--help` checks no values and would take half as long again

    limits = pydantic.Field(ge=at_least, gt=above, le=at_most)
    return pydantic.TypeAdapter(Annotated[kind, limits], config=pydantic.ConfigDict(strict=True, allow_inf_nan=False))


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
        """Construct the settings, and refuse a mistyped name with the nearest right one."""
        known = cls.declared()
        for name in values:
            if name not in known:
                raise UsageError(f"There is no setting {name!r}.{nearest(name, known)}")
        return cls(**values)

    def filled(self, **choices: Any) -> Self:
        """Return a copy in which the settings that were left as None have these values."""
        return dataclasses.replace(self, **{k: v for k, v in choices.items() if getattr(self, k) is None})

    def as_toml(self) -> dict[str, Any]:
        """Return the settings that have a value, in types that TOML can hold."""
        values = {name: getattr(self, name) for name in self.declared()}
        return {k: str(v) if isinstance(v, Path) else v for k, v in values.items() if v is not None}


def read_toml(path: Path) -> dict[str, Any]:
    """Read the settings in a TOML file. Its keys may be spelt as the flags are, with hyphens."""

    def parse(text: str) -> dict[str, Any]:
        # The parser's time and memory grow with the square of a dotted key's length.
        if re.search(rf"(?m)^([^.,=#\n]*\.){{{MOST_LEVELS}}}", text):
            raise too_deep(path)
        return tomllib.loads(text)

    try:
        table = read_document(path, "TOML", parse)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise UsageError(f"{path} gives a setting twice, once with hyphens and once with underscores.")
    return values
