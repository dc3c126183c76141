"""What a request's query may hold, and what it then asks of the server."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import parse_qsl

from foveal.base.errors import UsageError, nearest
from foveal.base.settings import Setting
from foveal.predict.predictor import Predictor
from foveal.serve.config import served_options

MOST_BOXES = 256
"""It bounds how long one request keeps a worker."""
_DRAW = Setting("draw", bool, False, (), False, "Also give `overlay`, a picture of the result.")
_PAGE = Setting("page", int, False, (), None, "The page of a stack to predict, counted from 1.", at_least=1)
_BOX = Setting("box", float, True, (), None, "x,y,width,height of an object; repeat it for more [the whole image].")
_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


def parameters_of(predictor: Predictor[Any, Any]) -> dict[str, Setting]:
    """The parameters that a query may have. Each option's default is the predictor's own value."""
    options = [
        dataclasses.replace(each, default=getattr(predictor.options, name), help=each.help.partition(": ")[2])
        for name, each in served_options().items()
        if name in predictor.options.declared()
    ]
    boxes = [_BOX] if predictor.description.task == "outline" else []
    return {each.name: each for each in (*options, *boxes, _PAGE, _DRAW)}


@dataclass(frozen=True)
class Query:
    predictor: Predictor[Any, Any]
    """The server's predictor, with the request's options."""
    boxes: Sequence[tuple[float, ...]] = ()
    page: int | None = None
    draw: bool = False

    @classmethod
    def parse(cls, text: bytes, predictor: Predictor[Any, Any]) -> Self:
        """A `UsageError` names the first parameter that is unknown or wrong."""
        known = parameters_of(predictor)
        pairs = parse_qsl(text.decode(errors="replace"), keep_blank_values=True)
        boxes = [_value_of(known, name, word) for name, word in pairs if name == _BOX.name]
        if len(boxes) > MOST_BOXES:
            raise UsageError(f"A request may have up to {MOST_BOXES} boxes. Send the others in a second one.")
        values = {name: _value_of(known, name, word) for name, word in dict(pairs).items() if name != _BOX.name}
        page, draw = values.pop(_PAGE.name, None), values.pop(_DRAW.name, False)
        return cls(predictor.with_options(**values), boxes, page, draw)


def _value_of(known: dict[str, Setting], name: str, word: str) -> Any:
    if name not in known:
        raise UsageError(f"There is no parameter {name!r}. This model takes {', '.join(known)}.{nearest(name, known)}")
    setting = known[name]
    try:
        return setting.accept(_SWITCHES.get(word.lower(), word) if setting.kind is bool else setting.parse(word))
    except UsageError as error:
        raise UsageError(name + str(error).removeprefix(setting.flag)) from error
