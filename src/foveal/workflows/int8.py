"""A graph with some of its backbone in 8 bits. Heads and decoders cost little and lose the most, so they stay."""

import copy
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

from foveal.predict.onnx import OnnxNetwork  # first, as it imports onnxruntime without its telemetry
from foveal.workflows.tracing import quiet

# isort: split
from onnxruntime import quantization

_GROUPS = 8
_LARGEST_CODE = 64  # seven bits, which CPUs without VNNI need
# What lies between convolutions, so that their outputs need not leave 8 bits.
_CONVOLUTIONAL = ["Conv", "Add", "Relu", "Clip", "MaxPool", "AveragePool"]
_ONSET = "network.familiarity.onset"

Group = list[NodeProto]


class Quantiser:
    """Quantises a transformer's linear layers dynamically, and convolutions statically, as onnxruntime advises."""

    def __init__(self, graph: onnx.ModelProto, batches: list[list[np.ndarray]]) -> None:
        """Convolutions are calibrated on `batches` of the graph's inputs."""
        self._graph = graph
        self._batches = batches
        self._constants = {each.name: each for each in graph.graph.initializer}
        nodes = _backbone_nodes(graph)
        linear, convolutions = ([each for each in nodes if self._is_layer(each, kind)] for kind in ("MatMul", "Conv"))
        self._is_transformer = len(linear) >= len(convolutions)
        layers = linear if self._is_transformer else convolutions
        nodes = linear if self._is_transformer else nodes
        starts = [nodes.index(layer) for layer in layers[:: math.ceil(len(layers) / _GROUPS) or 1]]
        self.groups: list[Group] = [nodes[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=False)]
        """Runs of layers from the input up, each quantised or not as a whole."""

    def layers_in(self, groups: Sequence[Group]) -> int:
        kind = "MatMul" if self._is_transformer else "Conv"
        return sum(self._is_layer(node, kind) for group in groups for node in group)

    def quantised(self, groups: Sequence[Group]) -> onnx.ModelProto:
        nodes = [node for group in groups for node in group]
        options = {"nodes_to_quantize": [node.name for node in nodes], "per_channel": True, "reduce_range": True}
        with tempfile.TemporaryDirectory() as scratch, quiet():
            path = Path(scratch) / "graph.onnx"
            if self._is_transformer:
                onnx.save(self._graph, path)
                quantization.quantize_dynamic(path, path, **options)
            else:
                onnx.save(self._with_rounded_filters(nodes), path)
                quantization.quantize_static(
                    path,
                    path,
                    _Feeds([each.name for each in self._graph.graph.input], self._batches),
                    op_types_to_quantize=_CONVOLUTIONAL,
                    activation_type=quantization.QuantType.QUInt8,
                    extra_options={"CalibMovingAverage": True},  # a typical batch's range, not that of the worst pixel
                    **options,
                )
            return onnx.load(path)

    def _is_layer(self, node: NodeProto, kind: str) -> bool:
        weight = self._constants.get(node.input[1]) if node.op_type == kind else None
        return weight is not None and (kind == "Conv" or len(weight.dims) == 2)

    def _with_rounded_filters(self, nodes: list[NodeProto]) -> onnx.ModelProto:
        """A copy of the graph in which these convolutions' weights lie on the steps that the quantiser will choose."""
        model = copy.deepcopy(self._graph)
        weights = {node.input[1] for node in nodes if self._is_layer(node, "Conv")}
        for each in model.graph.initializer:
            if each.name in weights:
                each.CopyFrom(numpy_helper.from_array(_evenly_rounded(numpy_helper.to_array(each)), each.name))
        return model


def allow_for_rounding(quantised: onnx.ModelProto, exact: onnx.ModelProto, batches: list[list[np.ndarray]]) -> None:
    """Move a classifier's limit of familiarity out by the distance that 8 bits add to the images of `batches`."""
    onset = next((each for each in quantised.graph.initializer if each.name == _ONSET), None)
    if onset is None:  # another task, or a model that finds every image familiar
        return
    before, after = (np.exp(2 * _log_distances(each, batches)).mean() for each in (exact, quantised))
    moved = np.log(np.exp(2 * numpy_helper.to_array(onset)) + max(0, after - before)) / 2  # noise adds to the square
    onset.CopyFrom(numpy_helper.from_array(np.array(moved, np.float32), _ONSET))


def _log_distances(graph: onnx.ModelProto, batches: list[list[np.ndarray]]) -> np.ndarray:
    """What the graph compares with the onset, for each image."""
    model = copy.deepcopy(graph)
    name = next(node.input[0] for node in model.graph.node if _ONSET in node.input)
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    network = OnnxNetwork(model.SerializeToString())
    return np.concatenate([network(*batch)[-1] for batch in batches]).astype(float)


def _evenly_rounded(weight: np.ndarray) -> np.ndarray:
    """Round each filter to steps of its own, so that each of its kernels keeps its sum, as in SQuant.

    Neighbouring pixels are alike, so a kernel's errors then cancel. `benchmarks/int8.py` measures the gain.
    """
    filters = weight.reshape(len(weight), 1, -1)
    step = np.abs(filters).max(axis=2, keepdims=True).clip(1e-12) / _LARGEST_CODE
    exact = filters / step
    if (taps := weight[0, 0].size) > 1:  # a filter of single taps counts as one kernel
        exact = exact.reshape(len(weight), -1, taps)
    codes = exact.round()
    lacking = (exact - codes).sum(axis=2, keepdims=True).round()
    # Those that were nearest to being rounded the other way make up for it.
    rank = ((codes - exact) * np.sign(lacking)).argsort(axis=2).argsort(axis=2)
    return ((codes + np.sign(lacking) * (rank < np.abs(lacking))) * step).reshape(weight.shape).astype(weight.dtype)


def _backbone_nodes(graph: onnx.ModelProto) -> list[NodeProto]:
    """The backbone's nodes, and between them those that the exporter fused, which do not say where they came from."""

    def scope(node: NodeProto) -> str:
        return next((each.value for each in node.metadata_props if each.key == "namespace"), "")

    nodes = list(graph.graph.node)
    inside = [at for at, node in enumerate(nodes) if ".backbone" in scope(node)]
    return nodes[inside[0] : inside[-1] + 1] if inside else []


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, names: list[str], batches: list[list[np.ndarray]]) -> None:
        self._feeds = (dict(zip(names, batch, strict=True)) for batch in batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)
