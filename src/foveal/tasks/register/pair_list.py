"""The file that `predict --pairs` takes."""

from pathlib import Path

from foveal.base.errors import UsageError
from foveal.base.text import read_text


def read_pair_list(path: Path) -> list[tuple[Path, Path]]:
    """A relative path is taken from the working folder, or else from the file's own. A header may name the columns."""
    pairs, columns, width = [], [0, 1], 2
    for number, line in enumerate(read_text(path).splitlines(), 1):
        cells = [cell.strip().strip('"') for cell in line.strip().split("\t") if cell.strip() or width > 2]
        if not any(cells) or cells[0].startswith("#"):
            continue
        if {"source", "target"} <= set(words := [cell.lower() for cell in cells]):
            columns, width = [words.index("source"), words.index("target")], len(cells)
            continue
        if not max(columns) < len(cells) <= width:
            raise UsageError(f"{path}, line {number}: {line.strip()[:80]!r} is not SOURCE, a tab and TARGET.")
        cells = [cells[at] for at in columns]
        ways = [(Path(cell), path.parent / cell, path.parent / cell.replace("\\", "/")) for cell in cells]
        source, target = (next((way for way in own if way.exists()), own[0]) for own in ways)
        pairs.append((source, target))
    if not pairs:
        raise UsageError(f"{path} lists no pairs. Write SOURCE, a tab and TARGET on each line.")
    return pairs
