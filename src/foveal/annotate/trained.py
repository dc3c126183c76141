"""Telling an annotator's model that has learned nothing from a run that can predict."""

from pathlib import Path

from foveal.base.errors import UsageError
from foveal.base.files import read_json
from foveal.datasets import store

FOLDER = "model"
INDEX = "versions.json"
FORMAT = 1


def is_untrained(run: Path) -> bool:
    """Whether `run` is an annotator's model that is still at its random start, or was stopped before even that."""
    if not (run / INDEX).is_file():
        return run.name == FOLDER and store.is_store(run.with_name(store.FILE))
    index = read_json(run / INDEX, FORMAT)
    return index["origin"] is None and index["current"] == 0


def require_trained(run: Path) -> None:
    if is_untrained(run):
        raise UsageError(
            f"{run} is not trained: it began with random weights and has learned nothing from your labels yet. "
            "Accept objects in foveal annotate until the page says that it has learned them, or name another run."
        )
