"""The file that `predict --pairs` takes."""

from pathlib import Path

from foveal.base.errors import UsageError
from foveal.base.tables import read_table

_HEADINGS = {"source": ["source"], "target": ["target"]}


def read_pair_list(path: Path) -> list[tuple[Path, Path]]:
    """The source and the target of each row. A header may name their columns."""
    table = read_table(path, _HEADINGS, _HEADINGS, delimiters="\t,;", comment=r"\s*#")
    is_target_first = bool(table.header) and table.columns["target"] < table.columns["source"]
    pairs = []
    for row in table.rows:
        if len(list(filter(None, table.header))) > 2:
            cells = [row.cell(at) for at in table.columns.values()]
        else:  # several tabs may line the paths up
            cells = list(filter(None, row.cells))[:: -1 if is_target_first else 1]
        if len(cells) != 2 or not all(cells):
            shown = "\t".join(row.cells)[:80]
            raise UsageError(f"{path}, line {row.line}: {shown!r} is not SOURCE, a tab and TARGET.")
        pairs.append((_located(cells[0], path), _located(cells[1], path)))
    if not pairs:
        raise UsageError(f"{path} lists no pairs. Write SOURCE, a tab and TARGET on each line.")
    return pairs


def _located(listed: str, pair_list: Path) -> Path:
    """A relative path is taken from the working folder, or else from that of the list."""
    ways = [Path(listed), pair_list.parent / listed, pair_list.parent / listed.replace("\\", "/")]
    return next((way for way in ways if way.exists()), ways[0])
