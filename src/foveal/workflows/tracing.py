"""A network's `infer` as an ONNX graph."""

import contextlib
import copy
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from foveal.predict.network import Signature

OPSET = 20


class _Inference(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:  # PyTorch 2.9 cannot export `*inputs`
        return self.network.infer(*inputs)


def traced(network: nn.Module, signature: Signature) -> onnx.ModelProto:
    """The network's graph. Raises `torch.onnx.OnnxExporterError` for a network that ONNX cannot express."""
    example = tuple(map(torch.from_numpy, signature.noise(2, height=224, width=288)))
    axes = tuple(
        {axis: side for axis, side in enumerate(("batch", *shape)) if isinstance(side, str)}
        for shape in signature.inputs.values()
    )
    with torch.no_grad(), quiet():
        inference = _Inference(network).eval()
        inference(example)  # what it keeps for one size becomes a constant
        program = torch.onnx.export(
            inference,
            (example,),
            input_names=list(signature.inputs),
            output_names=signature.outputs,
            opset_version=OPSET,
            dynamic_shapes=(axes,),
            verbose=False,
        )
    assert program
    return program.model_proto


def serialised(graph: onnx.ModelProto, metadata: dict[str, str]) -> bytes:
    """The file's bytes, with `metadata` and without the exporter's own notes, which hold this machine's paths."""
    model = copy.deepcopy(graph)
    for each in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.initializer):
        each.ClearField("metadata_props")
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter and the quantiser, which report on their own workings. The export's check finds faults."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
