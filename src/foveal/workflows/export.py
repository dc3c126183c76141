"""`foveal export`: a run's model as one ONNX file, checked against PyTorch and, if asked, quantised."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from foveal.base.checksums import has_checksum, with_checksum
from foveal.base.errors import RunFailed, UsageError
from foveal.base.files import write_bytes
from foveal.engine.evaluation import Evaluator
from foveal.engine.world import World
from foveal.predict.onnx import OnnxNetwork, as_metadata, read_file
from foveal.predict.signature import as_floats
from foveal.report.reporter import Reporter
from foveal.tasks.saved import Model
from foveal.workflows.int8 import Group, Quantiser
from foveal.workflows.tracing import serialised, traced

TOLERANCE = 1e-3
MOST_LOSS = 0.01
"""Of the task's metric, for int8."""
# In the model's own batches: 16 images or objects, or one image for the tasks that label every pixel.
_CHECKED, _CALIBRATING, _SCORED = 3, 12, 125

Batch = list[Tensor]


def export(model: Model[Any], out: Path, data: Path | None, int8: bool) -> dict[str, Any]:
    """Nothing is written unless it passes. Without `data`, the check is on noise alone."""
    signature = model._signature()
    _require_replaceable(out)
    if int8 and data is None:
        raise UsageError("--int8 calibrates on labelled data, and the run's own is not there. Pass --data.")
    with Reporter() as reporter, torch.no_grad():
        batches, val = list[Batch](), None
        if data and int8:
            batches = _Sample(model, data, "train", _CALIBRATING, reporter).inputs()
            val = _Sample(model, data, "val", _SCORED, reporter)
        elif data:
            try:
                batches = _Sample(model, data, "all", _CHECKED, reporter).inputs()
            except UsageError as error:
                reporter.warn(f"Checking on noise alone. {error}")
        reporter.note("Tracing the network.")
        try:
            graph = traced(model.module, signature)
        except torch.onnx.OnnxExporterError as error:
            raise _unexportable(model, str(error.__cause__ or error)) from error
        others = [signature.noise(1, height=32, width=96), signature.noise(3, height=160, width=128)]
        difference = _checked(model, graph, [*batches[:_CHECKED], *others])
        result = {"path": str(out), "difference": difference, "checked": sum(len(b[0]) for b in batches[:_CHECKED])}
        if val:
            graph, figures = _in_int8(model, graph, batches, val)
            result |= figures
    write_bytes(out, with_checksum(serialised(graph, as_metadata(model._for_export(signature)))))
    return result


def _require_replaceable(out: Path) -> None:
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UsageError(f"--out {out} is not the name of an .onnx file.")
    try:
        if out.exists() and not has_checksum(out.read_bytes()):
            read_file(out, "cpu")
    except UsageError as error:
        raise UsageError(f"--out {out} exists, and foveal export did not write it. Name a new file.") from error


def _unexportable(model: Model[Any], cause: str) -> UsageError:
    architecture: Any = model.module.architecture
    return UsageError(
        f"{architecture.backbone} cannot be exported for this task: {cause.strip().splitlines()[0][:200]}\n"
        "Use the run through foveal.load, or train with another --model."
    )


def _network(model: Model[Any], graph: onnx.ModelProto) -> OnnxNetwork:
    network = OnnxNetwork(graph.SerializeToString())
    network.architecture = model.module.architecture
    return network


def _outputs(network: Any, batch: Batch) -> Tensor:
    outputs = network.infer(*batch)
    return torch.cat([each.flatten() for each in (outputs if isinstance(outputs, tuple) else [outputs])])


def _checked(model: Model[Any], graph: onnx.ModelProto, batches: list[Batch]) -> float:
    """The largest difference from PyTorch's outputs: absolute up to 1, and relative above."""
    try:
        network = _network(model, graph)
        found = torch.cat([_outputs(network, batch) for batch in batches])
    except Exception as error:  # onnxruntime's errors share no base
        raise _unexportable(model, f"onnxruntime does not run its graph at every size. {error}") from error
    wanted = torch.cat([_outputs(model.module, batch) for batch in batches])
    if found.shape != wanted.shape:
        raise _unexportable(model, "its graph gives outputs of the wrong shapes.")
    difference = ((found - wanted).abs() / wanted.abs().clamp_min(1)).max().item()
    if not difference <= TOLERANCE:
        raise RunFailed(
            f"The graph's outputs differ from PyTorch's by {difference:.2g}, over the limit of {TOLERANCE:g}, so "
            "nothing was written. Use the run through foveal.load, or train with another --model."
        )
    return difference


class _Recorder(nn.Module):
    """Keeps what a task gives its network."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network, self.architecture, self.batches = network, network.architecture, list[Batch]()

    def infer(self, *inputs: Tensor) -> Any:
        self.batches.append([as_floats(each).contiguous() for each in inputs])
        return self.network.infer(*inputs)


@dataclass
class _Sample:
    """A fixed part of a split."""

    model: Model[Any]
    data: Path
    split: str
    batches: int
    reporter: Reporter

    def __post_init__(self) -> None:
        limit = self.batches * self.model._batch_size
        try:
            self.task, self._dataset, findings = self.model._labelled(self.data, self.split, limit)
            if findings.errors:
                raise UsageError(findings.errors[0])
        except UsageError as error:
            raise UsageError(f"{error}\nTo use other data, pass --data.") from error

    def scores(self, network: nn.Module) -> dict[str, Any]:
        model = self.model
        evaluator = Evaluator(self.task, network, model._hardware, World(), self.reporter, model._batch_size)
        counts = evaluator.counts(self._dataset, self.batches * model._batch_size)
        return self.task.score(counts) | {"samples": counts["samples"]}

    def inputs(self) -> list[Batch]:
        self.scores(recorder := _Recorder(self.model.module))
        tiles = recorder.batches  # a large image is many
        return tiles[:: max(1, len(tiles) // self.batches)][: self.batches]


def _in_int8(
    model: Model[Any], graph: onnx.ModelProto, batches: list[Batch], val: _Sample
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The graph with the most layers in 8 bits that loses no more than `MOST_LOSS`, and its figures."""
    plain, quantiser, metric = _network(model, graph), Quantiser(graph, batches), val.task.metric
    scores, total = val.scores(plain), quantiser.layers_in(quantiser.groups)
    before, after, layers, quick = scores[metric], scores[metric], 0, plain
    for groups in _ever_fewer(quantiser, plain, batches[0]):
        score = val.scores(network := _network(model, candidate := quantiser.quantised(groups)))[metric]
        count = quantiser.layers_in(groups)
        val.reporter.note(f"With {count} of {total} layers in int8, {metric} goes from {before:.4f} to {score:.4f}.")
        if before - score <= MOST_LOSS:
            graph, after, layers, quick = candidate, score, count, network
            break
    else:
        val.reporter.warn(f"No layer can be in int8 at a cost of {MOST_LOSS} or less, so the file is all in float.")
    pytorch, in_float, in_int8 = _milliseconds([model.module, plain, quick], batches[0])
    return graph, {
        "metric": metric,
        "scored": scores["samples"],
        "layers": {"int8": layers, "float": total - layers},
        "scores": {"float": before, "int8": after},
        "milliseconds": {"pytorch": pytorch, "float": in_float, "int8": in_int8},
    }


def _ever_fewer(quantiser: Quantiser, plain: OnnxNetwork, batch: Batch) -> Iterator[list[Group]]:
    """All groups first, and then without those that each change the outputs the most."""
    if not quantiser.groups:
        return
    yield quantiser.groups
    wanted = _outputs(plain, batch)

    def harm(group: Group) -> float:
        return (_outputs(OnnxNetwork(quantiser.quantised([group]).SerializeToString()), batch) - wanted).norm().item()

    ranked = sorted(quantiser.groups, key=harm)
    yield from (ranked[:-dropped] for dropped in (1, 2, 4, 6) if dropped < len(ranked))


def _milliseconds(networks: list[Any], batch: Batch) -> list[float]:
    """For each sample of a batch. The networks take turns, since a machine's speed drifts."""
    times: list[list[float]] = [[] for _ in networks]
    for _ in range(5):
        for network, own in zip(networks, times, strict=True):
            network.infer(*batch)  # until the threads of the one before have stopped spinning
            start = time.perf_counter()
            network.infer(*batch)
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) / len(batch[0]) for own in times]
