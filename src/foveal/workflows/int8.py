"""A graph with some of its backbone in 8 bits. Heads and decoders cost little and lose the most, so they stay."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto, helper, numpy_helper
from torch import Tensor

from foveal.nn.int8 import Coding
from foveal.predict.onnx import OnnxNetwork
from foveal.workflows.tracing import quiet

# isort: split
from onnxruntime import quantization  # after `predict.onnx`, which imports onnxruntime without its telemetry

_GROUPS = 8
_LARGEST_CODE = 64  # seven bits, which CPUs without VNNI need
# What lies between convolutions, so that their outputs need not leave 8 bits.
_CONVOLUTIONAL = ["Conv", "Add", "Relu", "Clip", "MaxPool", "AveragePool"]

Group = list[NodeProto]


class Quantiser:
    def __init__(self, graph: onnx.ModelProto, batches: list[list[np.ndarray]]) -> None:
        """It calibrates on `batches` of the graph's inputs."""
        self._graph, self._batches = graph, batches
        self._constants = {each.name: each for each in graph.graph.initializer}
        nodes = _of_the_backbone(graph)
        linear, convolutions = ([each for each in nodes if self._is_layer(each, kind)] for kind in ("MatMul", "Conv"))
        self._is_transformer = len(linear) >= len(convolutions)
        layers = linear if self._is_transformer else convolutions
        nodes = linear if self._is_transformer else nodes
        starts = [nodes.index(layer) for layer in layers[:: -(-len(layers) // _GROUPS) or 1]]
        self.groups: list[Group] = [nodes[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=False)]
        """Runs of layers from the input up, each quantised or not as a whole."""
        self._codings = self._calibrated(linear) if self._is_transformer and linear else {}

    def layers_in(self, groups: Sequence[Group]) -> int:
        kind = "MatMul" if self._is_transformer else "Conv"
        return sum(self._is_layer(node, kind) for group in groups for node in group)

    def quantised(self, groups: Sequence[Group]) -> onnx.ModelProto:
        names = [node.name for group in groups for node in group]
        return self._with_integer_products(set(names)) if self._is_transformer else self._with_convolutions(names)

    def _is_layer(self, node: NodeProto, kind: str) -> bool:
        weight = self._constants.get(node.input[1]) if node.op_type == kind else None
        return weight is not None and (kind == "Conv" or len(weight.dims) == 2)

    def _with_convolutions(self, names: list[str]) -> onnx.ModelProto:
        (model := onnx.ModelProto()).CopyFrom(self._graph)
        weights = {node.input[1] for node in model.graph.node if node.name in names and self._is_layer(node, "Conv")}
        for each in model.graph.initializer:
            if each.name in weights:
                each.CopyFrom(numpy_helper.from_array(_evenly_rounded(numpy_helper.to_array(each)), each.name))
        with tempfile.TemporaryDirectory() as scratch, quiet():
            onnx.save(model, path := Path(scratch) / "graph.onnx")
            quantization.quantize_static(
                path,
                path,
                _Feeds([each.name for each in self._graph.graph.input], self._batches),
                op_types_to_quantize=_CONVOLUTIONAL,
                nodes_to_quantize=names,
                per_channel=True,
                reduce_range=True,  # to the codes that the weights are already rounded to
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"CalibMovingAverage": True},  # a typical batch's range, not that of the worst pixel
            )
            return onnx.load(path)

    def _calibrated(self, layers: list[NodeProto]) -> dict[str, Coding]:
        """The graph itself takes the lowest, highest and mean value of each layer's input channels."""
        (probe := onnx.ModelProto()).CopyFrom(self._graph)
        del probe.graph.output[:]
        for layer in layers:
            probe.graph.node.append(helper.make_node("Flatten", layer.input[:1], [f"{layer.name}.rows"], axis=-1))
            for kind in ("ReduceMin", "ReduceMax", "ReduceMean"):
                name = f"{layer.name}.{kind}"
                probe.graph.node.append(helper.make_node(kind, [f"{layer.name}.rows", "int8.rows"], [name], keepdims=0))
                probe.graph.output.append(helper.make_empty_tensor_value_info(name))
        probe.graph.initializer.append(numpy_helper.from_array(np.array([0]), "int8.rows"))
        network = OnnxNetwork(probe.SerializeToString())
        seen = [
            torch.tensor(np.stack(each)) for each in zip(*(network(*batch) for batch in self._batches), strict=True)
        ]
        return {
            layer.name: Coding.of(self._weight(layer), lows.amin(0), highs.amax(0), means.mean(0))
            for layer, lows, highs, means in zip(layers, seen[::3], seen[1::3], seen[2::3], strict=True)
        }

    def _weight(self, layer: NodeProto) -> Tensor:
        return torch.tensor(numpy_helper.to_array(self._constants[layer.input[1]])).T

    def _with_integer_products(self, names: set[str]) -> onnx.ModelProto:
        (model := onnx.ModelProto()).CopyFrom(self._graph)
        graph, replaced = model.graph, set[str]()
        graph.ClearField("node")
        for node in self._graph.graph.node:
            if node.name in names:
                nodes, constants = _integer_product(node, self._codings[node.name])
                graph.node.extend(nodes)
                graph.initializer.extend(constants)
                replaced.add(node.input[1])
            else:
                graph.node.append(node)
        unused = replaced - {name for node in graph.node for name in node.input}
        for at in reversed(range(len(graph.initializer))):
            if graph.initializer[at].name in unused:
                del graph.initializer[at]
        return model


def _evenly_rounded(weight: np.ndarray) -> np.ndarray:
    """Each filter in steps of its own, rounded so that each kernel keeps its sum, as in SQuant.

    Neighbouring pixels are alike, so a kernel's errors then cancel. Seven bits become about as exact as eight.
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


def _integer_product(layer: NodeProto, coding: Coding) -> tuple[list[NodeProto], list[onnx.TensorProto]]:
    """What stands in for a MatMul: scale and shift the input into bytes, multiply those, and scale and shift back."""
    values = {name: tensor.numpy() for name, tensor in coding._asdict().items()}
    values |= {"codes": np.ascontiguousarray(values["codes"].T), "one": np.float32(1), "zero": np.uint8(0)}
    steps: list[tuple[str, list[str], dict[str, Any]]] = [
        ("Mul", ["gain"], {}),
        ("Add", ["offset"], {}),
        ("QuantizeLinear", ["one", "zero"], {}),
        ("MatMulInteger", ["codes", "zero"], {}),
        ("Cast", [], {"to": onnx.TensorProto.FLOAT}),
        ("Mul", ["scales"], {}),
        ("Add", ["bias"], {}),
    ]
    wires = [layer.input[0], *(f"{layer.name}.{at}" for at in range(1, len(steps))), layer.output[0]]
    nodes = [
        helper.make_node(kind, [wires[at], *(f"{layer.name}.{name}" for name in names)], [wires[at + 1]], **options)
        for at, (kind, names, options) in enumerate(steps)
    ]
    return nodes, [numpy_helper.from_array(np.asarray(each), f"{layer.name}.{name}") for name, each in values.items()]


def _of_the_backbone(graph: onnx.ModelProto) -> list[NodeProto]:
    """Its nodes, and between them those that the exporter fused, which no longer say where they came from."""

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
