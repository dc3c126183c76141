"""A classifier's mistakes in its report, each beside the training images that are most like it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch import Tensor

from foveal.base.pictures import Picture, shown
from foveal.datasets.dataset import LabelledImage
from foveal.labels.labels import joined
from foveal.metrics.classes import Outcome
from foveal.report import drawing
from foveal.report.panels import Gallery, Panel, Table, jpeg

GALLERY = "Most confident mistakes"
TABLE = "All mistakes, most confident first"
_HEADER = ["image", "labelled", "said", "confidence", "unfamiliar"]
_MOST_PICTURES = 24
_PICTURE = (128, 128)
_NEIGHBOURS = 3
_NO_LABEL = "(no label)"
_ROWS_AT_ONCE = 256

Read = Callable[[LabelledImage], Picture]


def mistake_panels(
    images: Sequence[LabelledImage], outcomes: Sequence[Outcome], names: Sequence[str], read: Read
) -> list[Panel]:
    """Pictures of the worst mistakes, and a table of all."""
    wrong = [(image, each) for image, each in zip(images, outcomes, strict=True) if not each.is_right]
    wrong.sort(key=lambda pair: -pair[1].confidence)
    table = Table(TABLE, _HEADER, [])
    pictures: list[tuple[bytes, str]] = []
    for image, each in wrong:
        truth, said = (joined(names[at] for at in classes) or _NO_LABEL for classes in (each.truth, each.predicted))
        table.rows.append([image.name, truth, said, each.confidence, "yes" if each.is_unfamiliar else ""])
        if len(pictures) < _MOST_PICTURES:
            caption = f"said {said} ({each.confidence:.0%}{', unfamiliar' * each.is_unfamiliar})\n"
            pictures.append((_strip([image], read), f"{caption}labelled {truth}: {image.name}"))
    return [Gallery(GALLERY, pictures), table]


@dataclass(frozen=True)
class Neighbours:
    """The nearest training images of the first mistakes, nearest first."""

    of_each: list[list[LabelledImage]]
    scope: str
    """What they were looked for among, for a title."""

    @classmethod
    def among(cls, train: Sequence[LabelledImage], embeddings: Tensor, mistakes: Tensor) -> "Neighbours":
        """By cosine similarity, from the `embeddings` [N, D] of the first training images and those of `mistakes`."""
        known = F.normalize(embeddings.float(), dim=1)
        count = min(_NEIGHBOURS, len(known))
        nearest = torch.cat([(rows.float() @ known.T).topk(count).indices for rows in mistakes.split(_ROWS_AT_ONCE)])
        sample = f" among {len(known):,} of {len(train):,}" if len(known) < len(train) else ""
        return cls([[train[at] for at in row] for row in nearest.tolist()], f"nearest training images{sample}")

    def added_to(self, panel: Panel, mistakes: Sequence[LabelledImage], read: Read) -> Panel:
        """One of `mistake_panels` with the neighbours in it. Any other panel stays as it is."""
        rows = [*self.of_each, *[[]] * (len(mistakes) - len(self.of_each))]
        if isinstance(panel, Table) and panel.title == TABLE:
            cells = ("; ".join(map(_named, row)) for row in rows)
            return Table(TABLE, [*_HEADER, self.scope], [[*a, b] for a, b in zip(panel.rows, cells, strict=True)])
        if not (isinstance(panel, Gallery) and panel.title == GALLERY):
            return panel
        pictures = []
        for (_, caption), image, row in zip(panel.pictures, mistakes, rows, strict=False):
            lines = [f"{place}. {_named(each)}" for place, each in enumerate(row, 1)]
            pictures.append((_strip([image, *row], read), "\n".join([caption, *lines])))
        return Gallery(f"{GALLERY}, each before its {self.scope}", pictures)


def listed_mistakes(panels: Sequence[Panel], images: Sequence[LabelledImage]) -> list[int]:
    """The place in `images` of each mistake that `panels` list."""
    places = {image.name: at for at, image in enumerate(images)}
    tables = (each for each in panels if isinstance(each, Table) and each.title == TABLE)
    return [places[str(row[0])] for table in tables for row in table.rows]


def _named(image: LabelledImage) -> str:
    return f"{image.label or _NO_LABEL}: {image.name}"


def _strip(images: Sequence[LabelledImage], read: Read) -> bytes:
    return jpeg(drawing.side_by_side([ImageOps.pad(shown(read(each)), _PICTURE, color="white") for each in images]))
