"""How large and how deeply nested a user's JSON, XML, YAML or TOML file may be. The limits lie far above real files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from foveal.base.errors import UsageError
from foveal.base.text import read_text

MOST_BYTES = {"JSON": 8 * 10**9, "XML": 2 * 10**9, "YAML": 4 * 10**6, "TOML": 10**6}
"""LVIS's train file is 1.1 GB of JSON, and 21,000 class names are under 1 MB of YAML. The XML parser ends at 2 GiB."""
MOST_LEVELS = 100
"""Label files have about ten."""
_CONTAINERS = frozenset({dict, list, Element})


def read_document(path: Path, kind: str, parse: Callable[[str], Any]) -> Any:
    """What `parse` makes of the text of a file, which must be within the limits of its `kind`."""
    if path.is_file() and path.stat().st_size > MOST_BYTES[kind]:
        raise too_large(path, kind)
    try:
        content = parse(read_text(path))
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        if "integer string conversion" not in str(error):
            raise
        raise UsageError(f"{path} has a number of over 4,300 digits, which is the limit. Mend that number.") from error
    level = [content] if type(content) in _CONTAINERS else []
    for _ in range(MOST_LEVELS):
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for group in groups for each in group if type(each) in _CONTAINERS]):
            return content
    raise too_deep(path)


def too_large(path: Path, kind: str, how: str = "is") -> UsageError:
    return UsageError(
        f"{path} {how} over {MOST_BYTES[kind] // 10**6:,} MB, which is the limit for {kind}. "
        "Check that it is the right file, or make it smaller."
    )


def too_deep(path: Path) -> UsageError:
    return UsageError(
        f"{path} is nested over {MOST_LEVELS} levels deep, which is the limit. Check that it is the right file."
    )
