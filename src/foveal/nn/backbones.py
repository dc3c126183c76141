"""Backbones by name: DINOv2, or any timm model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from foveal.base.errors import UsageError, nearest, some
from foveal.nn import dinov2
from foveal.nn.initialise import keep_weights
from foveal.nn.pretrained import find_weights


@dataclass(frozen=True)
class Backbone:
    """What is known of a backbone without building it."""

    name: str
    repository: str | None
    size: int
    """The side of the images that it was pretrained on."""
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    has_fixed_size: bool = False

    @property
    def is_dinov2(self) -> bool:
        return self.name in dinov2.ARCHITECTURES

    def weights(self, given: Path | str | None) -> Path:
        return find_weights(self.name, self.repository, given)


def backbone_named(name: str) -> Backbone:
    name = name.removeprefix("timm/")
    for full_name in dinov2.ARCHITECTURES:
        if name in (full_name, full_name.partition("/")[2]):
            return Backbone(full_name, full_name, 224)
    if not timm.is_model(name):
        known = [*dinov2.ARCHITECTURES, *timm.list_models()]
        raise UsageError(f"--model {name} is neither DINOv2 nor a timm model.{nearest(name, known)}")
    try:
        facts = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UsageError(f"--model {name} has an unknown tag.{nearest(name, timm.list_pretrained())}") from error
    if facts is None:
        return Backbone(name, None, 224)
    return Backbone(name, facts.hf_hub_id, facts.input_size[-1], facts.mean, facts.std, facts.fixed_input_size)


def build_dinov2(name: str, blocks: int, weights: Path | None) -> dinov2.Dinov2:
    model = dinov2.Dinov2(name, blocks)
    if weights:
        stored = dinov2.from_transformers(_read(weights))
        own = model.state_dict()
        if misfits := [key for key in own if key not in stored or stored[key].shape != own[key].shape]:
            raise UsageError(f"{weights} does not hold the weights of {name}: it lacks {some(misfits, 3)}.")
        model.load_state_dict({key: stored[key] for key in own})
        keep_weights(model)
    return model


def build_timm(name: str, weights: Path | None, **arguments: Any) -> Any:
    """A timm model, pretrained only if `weights` is given: timm itself never reaches for the network."""
    if weights is None:
        return timm.create_model(name, **arguments)
    stored = _read(weights)
    overlay = {"state_dict": dict(stored), "custom_load": False}
    wrong_file = f"{weights} does not hold the weights of {name}"
    try:
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **arguments)
    except (RuntimeError, KeyError) as error:
        raise UsageError(f"{wrong_file}: {str(error)[:300]}") from error
    if _share_found(model, stored) < 0.8:
        raise UsageError(f"{wrong_file} under timm's names. To start from a run or your own file, pass --init.")
    for holder in ("pretrained_cfg", "default_cfg"):  # they would keep a second copy of the weights alive
        getattr(model, holder, {}).pop("state_dict", None)
    keep_weights(model)
    return model


def _share_found(model: nn.Module, stored: dict[str, Tensor]) -> float:
    """How many of the model's matrices came from `stored`. timm renames as it loads, and passes over misfits."""

    def signature(tensor: Tensor) -> tuple[int, float, float]:
        return tensor.numel(), tensor.min().item(), tensor.max().item()

    known = {signature(tensor) for tensor in stored.values() if isinstance(tensor, Tensor) and tensor.numel()}
    found = [signature(parameter) in known for parameter in model.parameters() if parameter.ndim > 1]
    return sum(found) / len(found)


def _read(weights: Path) -> dict[str, Tensor]:
    try:
        return timm.models.load_state_dict(str(weights), weights_only=True)
    except Exception as error:  # safetensors, zip and pickle each have their own errors
        raise UsageError(f"{weights} is damaged, or is not a weights file: {str(error)[:200]}") from error


def layers_of(model: Any) -> list[list[nn.Parameter]]:
    """A backbone's trainable parameters from the input up, in the groups that layer-wise decay treats alike."""
    if isinstance(model, dinov2.Dinov2):
        return model.layers()
    if not hasattr(model, "group_matcher"):
        return [parameters for child in model.children() if (parameters := list(child.parameters()))]
    groups = timm.models.group_parameters(model, model.group_matcher(), return_values=True)
    return [groups[number] for number in sorted(groups)]


class Normalise(nn.Module):
    """Images [B, 3, H, W], as bytes or from 0 to 1, to what a backbone was pretrained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = images / 255 if images.dtype == torch.uint8 else images
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
