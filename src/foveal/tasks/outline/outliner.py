"""The predictor of a network that is still learning, in `adapt` and in the annotator."""

import numpy as np
import torch
from torch import Tensor

from foveal.base.contrast import PHOTOS
from foveal.nn.backbones import backbone_named
from foveal.nn.inference import TorchNetwork
from foveal.predict.network import OutlineArchitecture
from foveal.predict.outline import OutlinePredictor
from foveal.predict.predictor import Description
from foveal.tasks.outline.network import Network


def describe(architecture: OutlineArchitecture) -> Description[OutlineArchitecture]:
    """The description of a model, which knows no classes."""
    preprocessing = backbone_named(architecture.backbone).normalisation
    return Description(
        task="outline", architecture=architecture, classes=[], preprocessing=preprocessing, contrast=PHOTOS
    )


def outliner(network: Network, tokens: Tensor | None = None) -> OutlinePredictor:
    """The network's predictor. Given a frozen backbone's `tokens` of some crops, it is for just those crops."""

    @torch.no_grad()
    def from_tokens(*inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        assert tokens is not None
        device = TorchNetwork(network).device
        logits, _ = network(*(torch.from_numpy(each).to(device) for each in inputs), tokens.to(device))
        return (logits.cpu().numpy(),)

    description = Description(task="outline", architecture=network.architecture, classes=[])
    return OutlinePredictor.of(TorchNetwork(network) if tokens is None else from_tokens, description)
