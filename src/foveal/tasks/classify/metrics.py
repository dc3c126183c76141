"""Top-1, top-5 and per-class scores, from counts."""

from typing import Any

import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch import Tensor

from foveal.engine.task import Counts
from foveal.report.panels import Confusion, Gallery, Panel, jpeg, per_class_table
from foveal.tasks.classify.data import Images

_MISTAKES_SHOWN = 24


def count(logits: Tensor, labels: Tensor, indices: Tensor) -> Counts:
    """A label past the last logit is a class that the model lacks: always wrong, and left out of the loss."""
    logits = logits.double() if logits.device.type != "mps" else logits.cpu().double()
    labels = labels.to(logits.device)
    known = labels < logits.shape[1]
    confidences, predicted = logits.softmax(1).max(1)
    top5 = logits.argsort(dim=1, descending=True, stable=True)[:, :5]
    columns = (indices, labels, predicted, confidences)
    return {
        "in_top5": (top5 == labels[:, None]).sum(),
        "loss": F.cross_entropy(logits[known], labels[known], reduction="sum"),
        "known": known.sum(),
        "outcomes": list(zip(*(column.tolist() for column in columns), strict=True)),
    }


def score(counts: Counts, names: list[str]) -> dict[str, Any]:
    _, truths, predictions, _ = (torch.tensor(column) for column in zip(*counts["outcomes"], strict=True))
    hits, supports, claims = (
        torch.bincount(each, minlength=len(names)).tolist()
        for each in (truths[truths == predictions], truths, predictions)
    )
    return {
        "top1": sum(hits) / len(truths),
        "top5": counts["in_top5"].item() / len(truths),
        "loss": (counts["loss"] / counts["known"]).item(),
        "per_class": {
            name: {
                "precision": hit / max(1, claimed),
                "recall": hit / max(1, support),
                "f1": 2 * hit / max(1, support + claimed),
                "support": support,
            }
            for name, hit, support, claimed in zip(names, hits, supports, claims, strict=True)
        },
    }


def panels(counts: Counts, names: list[str], images: Images) -> list[Panel]:
    matrix = [[0] * len(names) for _ in names]
    for _, truth, predicted, _ in counts["outcomes"]:
        matrix[truth][predicted] += 1
    mistakes = sorted((each for each in counts["outcomes"] if each[1] != each[2]), key=lambda each: -each[3])
    pictures = [
        (
            jpeg(ImageOps.pad(images.image(index), (168, 168), color="white")),
            f"said {names[predicted]} ({confidence:.0%})\nlabelled {names[truth]}\n{images.name_of(index)}",
        )
        for index, truth, predicted, confidence in mistakes[:_MISTAKES_SHOWN]
    ]
    return [
        Confusion("Confusion matrix", names, matrix),
        per_class_table(score(counts, names)["per_class"]),
        Gallery("Most confident mistakes", pictures),
    ]
