"""The one interface to backbones, and its two implementations: DINOv2, and any timm model."""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from foveal.base.errors import UsageError, nearest, some
from foveal.nn import depthwise, dinov2, int8
from foveal.nn.initialise import keep_weights, start_blocks_as_identities
from foveal.nn.pretrained import find_weights

TOKEN_STRIDE = 16
"""The side of the square of an image that one token describes, in pixels."""
TOKEN_LIMIT = 8.0
"""Normalised tokens are clamped to this, so that a byte holds one."""
_STEM_STRIDE = 4


class Rung(NamedTuple):
    """A way to run a backbone: the side of its input, and how many of its blocks are kept."""

    size: int
    blocks: int | None = None


class Rates(NamedTuple):
    """How fast a backbone's layers may learn. A decay is each pretrained layer's rate over the next one's."""

    lr: float
    decay: float
    share_of_decoder_lr: float
    """Below a new decoder, the last layer learns at this share of the decoder's rate."""
    decay_below_decoder: float
    scratch_lr: float
    """Muon's rate for the backbone and a decoder, when both start from random weights."""


@dataclass(frozen=True)
class Backbone(ABC):
    """What is known of a backbone, how to build it, and how to read the module that was built from normalised images.

    It is no module itself, so that the weights keep the names that timm gives them.
    """

    name: str
    repository: str | None
    size: int = 224
    """The side of the images that it was pretrained on."""
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    depth: int = 0
    """The number of blocks, if it can be cut short."""
    token_width: int = 384
    pooled_width: int = 2048
    """The channels of a tap's token and of a pooled vector. They plan a cache, so for timm they are typical values."""
    passes: int = 1
    """How often it runs on an image, which is once for every three channels. That plans the time."""
    rates: Rates = Rates(lr=1e-3, decay=0.9, share_of_decoder_lr=0.25, decay_below_decoder=1.0, scratch_lr=1e-2)

    has_strong_features: ClassVar[bool]
    """Whether its frozen features are so good that a short budget is better spent on pixels than on tuning."""
    stride: ClassVar[int]
    """The stride of its coarsest map. At `TOKEN_STRIDE` that is the only map, so cached tokens can stand in for it."""

    def weights(self, given: Path | str | None) -> Path:
        return find_weights(self.name, self.repository, given)

    @property
    def normalisation(self) -> dict[str, Any]:
        """The step that `Normalise` takes, as `model.json` states it."""
        return {"mean": self.mean, "std": self.std}

    def check_blocks(self, blocks: int | None) -> None:
        if blocks and not self.depth:
            raise UsageError(f"--blocks is for DINOv2. To freeze part of {self.name}, pass --tune-layers.")
        if blocks and blocks > self.depth:
            raise UsageError(f"--blocks {blocks}: {self.name} has {self.depth}.")

    def largest_size(self, has_large_gpu: bool) -> int:
        """The largest size that is chosen for pooled features."""
        return self.size

    @abstractmethod
    def ladder(self, size: int | None, largest: int, side: int, is_pretrained: bool) -> list[Rung]:
        """The ways to pool features from images of a mean `side`, best first. They are all at `size`, if given."""

    @abstractmethod
    def work(self, rung: Rung, is_pooled: bool) -> float:
        """The cost of a pass over one image, in a unit that a timing turns into seconds."""

    @abstractmethod
    def build_for_pooling(self, rung: Rung, weights: Path | None) -> nn.Module: ...

    @abstractmethod
    def pooled(self, module: Any, images: Tensor) -> Tensor:
        """Features [B, heads, D] of whole images."""

    def gist(self, pooled: Tensor) -> Tensor:
        """The part of `pooled` features [..., D] that says what an image shows."""
        return pooled

    def shows_stages(self, rung: Rung) -> bool:
        """Whether `pooled_with_stages` works."""
        return False

    def pooled_with_stages(self, module: Any, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """`pooled`, and from the same pass the maps [B, C, H, W] of the stages before the last."""
        raise NotImplementedError

    @abstractmethod
    def build_for_maps(self, blocks: int | None, weights: Path | None) -> nn.Module: ...

    @abstractmethod
    def maps(self, module: Any, images: Tensor, taps: int) -> list[Tensor]:
        """Feature maps [B, C, H, W], fine to coarse. Where blocks are alike, `taps` of them are read."""

    @abstractmethod
    def map_shapes(self, module: Any, taps: int) -> list[tuple[int, int]]:
        """The channels and the stride of each map."""

    @abstractmethod
    def tokens(self, module: Any, images: Tensor, taps: int, are_last: bool = False) -> Tensor:
        """One map [B, H/16, W/16, C] of normalised tokens, each within `TOKEN_LIMIT`.

        The taps are spread over the blocks, unless they `are_last`.
        """

    @abstractmethod
    def token_shape(self, module: Any, taps: int) -> tuple[int, int]:
        """A token's channels, as a number of groups and the channels of each."""

    @abstractmethod
    def layers(self, module: Any) -> list[list[nn.Parameter]]:
        """The trainable parameters from the input up, in the groups that layer-wise decay treats alike."""

    def stem(self, module: Any) -> list[nn.Parameter]:
        """The parameters that make the maps up to a stride of 4, if there are any."""
        return []

    def compilable(self, module: Any) -> list[nn.Module]:
        """The parts to give to `torch.compile`."""
        return [module]

    def quantised(self, module: nn.Module) -> nn.Module | None:
        """A copy in 8 bits for a CPU, which calibrates on its first batch, or None if there is none."""
        return None


_TRANSFORMER_RATES = Rates(lr=5e-5, decay=0.85, share_of_decoder_lr=0.01, decay_below_decoder=0.85, scratch_lr=4e-3)


def backbone_named(name: str) -> Backbone:
    name = name.removeprefix("timm/")
    for full_name, (_, depth, width) in dinov2.VARIANTS.items():
        if name in (full_name, full_name.partition("/")[2]):
            widths: dict[str, Any] = {"token_width": width, "pooled_width": 3 * width * depth // 2}
            return Dinov2Backbone(full_name, full_name, depth=depth, rates=_TRANSFORMER_RATES, **widths)
    if not timm.is_model(name):
        known = [*dinov2.VARIANTS, *timm.list_models()]
        raise UsageError(f"--model {name} is neither DINOv2 nor a timm model.{nearest(name, known)}")
    try:
        card = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise UsageError(f"--model {name} has an unknown tag.{nearest(name, timm.list_pretrained())}") from error
    if card is None:
        return TimmBackbone(name, None)
    is_fixed = card.fixed_input_size  # which is how timm's transformers are told from its convolutional networks
    rates = _TRANSFORMER_RATES._replace(decay_below_decoder=1.0) if is_fixed else Backbone.rates
    return TimmBackbone(name, card.hf_hub_id, card.input_size[-1], card.mean, card.std, rates=rates, is_fixed=is_fixed)


class Dinov2Backbone(Backbone):
    has_strong_features = True
    stride = TOKEN_STRIDE

    def largest_size(self, has_large_gpu: bool) -> int:
        return 336 if has_large_gpu else self.size

    def ladder(self, size: int | None, largest: int, side: int, is_pretrained: bool) -> list[Rung]:
        patch = dinov2.PATCH
        if size and size % patch:
            fitting = max(1, round(size / patch)) * patch
            raise UsageError(f"DINOv2 cuts images into patches of 14 px, so --size {size} does not fit. Try {fitting}.")
        # Small images are enlarged about twofold, and to at least 8 patches a side.
        most_patches = min(largest // patch, max(8, math.ceil(2.1 * side / patch)))
        whole = [Rung(size or patches * patch, self.depth) for patches in range(most_patches, 6, -1)]
        # Below 7 patches a side, fewer blocks cost less accuracy than fewer pixels.
        return whole + [Rung(size or patches * patch, self.depth * 2 // 3) for patches in (7, 6, 5)]

    def work(self, rung: Rung, is_pooled: bool) -> float:
        tokens = (rung.size / dinov2.PATCH) ** 2 + 1 if is_pooled else (rung.size / TOKEN_STRIDE) ** 2
        # Attention grows with the square of the tokens, and at 1,200 it is taken to cost as much as the rest.
        return (rung.blocks or self.depth) * tokens * (1 + tokens / 1200)

    def build_for_pooling(self, rung: Rung, weights: Path | None) -> nn.Module:
        return self.build_for_maps(rung.blocks, weights)

    def pooled(self, module: dinov2.Dinov2, images: Tensor) -> Tensor:
        """The class token, and the mean and spread of the patches, after every second block.

        Early blocks hold the colour and texture that the last one has learnt to ignore, and many labels need those.
        """
        parts = []
        for tokens in module(images, taps=range(len(module.blocks) - 1, -1, -2)):
            tokens = _normalised(tokens.float())
            mean = tokens[:, 1:].mean(1)
            spread = ((tokens[:, 1:] - mean[:, None]).square().mean(1) + 1e-6).sqrt()
            parts += [tokens[:, 0], mean, spread]
        return torch.cat(parts, dim=1)[:, None]

    def gist(self, pooled: Tensor) -> Tensor:
        """The last block's class token."""
        return pooled[..., -3 * self.token_width : -2 * self.token_width]

    def build_for_maps(self, blocks: int | None, weights: Path | None) -> nn.Module:
        module = dinov2.Dinov2(self.name, blocks or self.depth)
        if weights:
            stored = dinov2.from_transformers(_read(weights))
            own = module.state_dict()
            if misfits := [key for key in own if key not in stored or stored[key].shape != own[key].shape]:
                raise UsageError(f"{weights} does not hold the weights of {self.name}: it lacks {some(misfits, 3)}.")
            module.load_state_dict({key: stored[key] for key in own})
            keep_weights(module)
        return module

    def maps(self, module: dinov2.Dinov2, images: Tensor, taps: int) -> list[Tensor]:
        return [self.tokens(module, images, taps).permute(0, 3, 1, 2)]

    def map_shapes(self, module: dinov2.Dinov2, taps: int) -> list[tuple[int, int]]:
        return [(math.prod(self.token_shape(module, taps)), TOKEN_STRIDE)]

    def tokens(self, module: dinov2.Dinov2, images: Tensor, taps: int, are_last: bool = False) -> Tensor:
        rows, columns = (side // TOKEN_STRIDE for side in images.shape[2:])
        images = F.interpolate(images, (rows * dinov2.PATCH, columns * dinov2.PATCH), mode="bilinear")
        blocks = range(len(module.blocks))[-taps:] if are_last else module.evenly_spaced(taps)
        tokens = torch.cat([_normalised(each[:, 1:]) for each in module(images, blocks)], dim=2)
        return tokens.clamp(-TOKEN_LIMIT, TOKEN_LIMIT).unflatten(1, (rows, columns))

    def token_shape(self, module: dinov2.Dinov2, taps: int) -> tuple[int, int]:
        return len(module.evenly_spaced(taps)), self.token_width

    def layers(self, module: dinov2.Dinov2) -> list[list[nn.Parameter]]:
        embedding = [module.cls_token, *module.patch_embed.parameters()]
        return [embedding, *(list(block.parameters()) for block in module.blocks)]

    def compilable(self, module: dinov2.Dinov2) -> list[nn.Module]:
        """The blocks are all alike, so compiling them one by one takes the time of one."""
        return list(module.blocks)

    def quantised(self, module: nn.Module) -> nn.Module | None:
        return int8.quantised(module) if int8.is_available() else None


@dataclass(frozen=True)
class TimmBackbone(Backbone):
    is_fixed: bool = False
    """Whether the size of its input is chosen when it is built."""

    has_strong_features = False
    stride = 32

    def ladder(self, size: int | None, largest: int, side: int, is_pretrained: bool) -> list[Rung]:
        if size or self.is_fixed:
            return [Rung(size or self.size)]
        # Pretrained filters expect objects as large as ImageNet's; random ones gain nothing from enlarging.
        most_cells = min(largest, side * (2 if is_pretrained else 1)) // self.stride
        return [Rung(cells * self.stride) for cells in range(most_cells, 1, -1) or [1]]

    def work(self, rung: Rung, is_pooled: bool) -> float:
        return rung.size**2

    def build_for_pooling(self, rung: Rung, weights: Path | None) -> nn.Module:
        sized = {"img_size": rung.size} if self.is_fixed and rung.size != self.size else {}
        return self._build(weights, num_classes=0, **sized)

    def pooled(self, module: Any, images: Tensor) -> Tensor:
        if getattr(module, "dist_token", None) is not None:  # a distilled DeiT has a token for each of two heads
            return module.forward_features(images)[:, :2]
        return module(images)[:, None]

    @torch.no_grad()
    def shows_stages(self, rung: Rung) -> bool:
        """Most of timm's models have `forward_intermediates`, and in some it does not lead to `forward_head`."""
        try:
            module = self.build_for_pooling(rung, None).eval()
            image = torch.rand(1, 3, rung.size, rung.size)
            pooled, stages = self.pooled_with_stages(module, image)
            return bool(stages) and torch.equal(pooled, self.pooled(module, image))
        except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError):
            return False

    def pooled_with_stages(self, module: Any, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        last, stages = module.forward_intermediates(images)
        is_distilled = getattr(module, "dist_token", None) is not None
        return last[:, :2] if is_distilled else module.forward_head(last)[:, None], stages[:-1]

    def build_for_maps(self, blocks: int | None, weights: Path | None) -> nn.Module:
        options: dict[str, Any] = {}
        if self.name.startswith("hrnet"):
            options = {"feature_location": ""}  # the branches themselves, not the classifier's widened copies
        elif self.is_fixed and self.name.startswith("swin"):
            options = {"strict_img_size": False}
        elif self.is_fixed:
            options = {"dynamic_img_size": True, "dynamic_img_pad": True}
        try:
            module = self._build(weights, features_only=True, **options)
        except (RuntimeError, TypeError, AssertionError) as error:
            problem = f"--model {self.name} gives no feature maps at any image size ({error})."
            raise UsageError(f"{problem} Try resnet18.") from error
        if weights is None and self.name.startswith("hrnet"):  # timm does this itself for a ResNet
            start_blocks_as_identities(module)
        return module

    def maps(self, module: Any, images: Tensor, taps: int) -> list[Tensor]:
        is_channels_last = getattr(module, "output_fmt", "NCHW") == "NHWC"
        return [each.permute(0, 3, 1, 2) if is_channels_last else each for each in module(images)]

    def map_shapes(self, module: Any, taps: int) -> list[tuple[int, int]]:
        return list(zip(module.feature_info.channels(), module.feature_info.reduction(), strict=True))

    def tokens(self, module: Any, images: Tensor, taps: int, are_last: bool = False) -> Tensor:
        """The two coarsest maps, joined."""
        size = [side // TOKEN_STRIDE for side in images.shape[2:]]
        parts = [_normalised(resized(each, size).permute(0, 2, 3, 1)) for each in self.maps(module, images, taps)[-2:]]
        return torch.cat(parts, dim=3).clamp(-TOKEN_LIMIT, TOKEN_LIMIT)

    def token_shape(self, module: Any, taps: int) -> tuple[int, int]:
        return 1, sum(module.feature_info.channels()[-2:])

    def layers(self, module: Any) -> list[list[nn.Parameter]]:
        if not hasattr(module, "group_matcher"):
            return [parameters for child in module.children() if (parameters := list(child.parameters()))]
        groups = timm.models.group_parameters(module, module.group_matcher(), return_values=True)
        return [groups[number] for number in sorted(groups)]

    def stem(self, module: Any) -> list[nn.Parameter]:
        maps = getattr(module, "feature_info", [])
        ends = [each["module"] for each in getattr(maps, "info", maps) if each["reduction"] <= _STEM_STRIDE]
        named = list(module.named_parameters())
        inside = [at for at, (name, _) in enumerate(named) if ends and name.startswith(f"{ends[-1]}.")]
        return [parameter for _, parameter in named[: max(inside, default=-1) + 1]]

    def _build(self, weights: Path | None, **arguments: Any) -> nn.Module:
        """It is pretrained only if `weights` is given: timm itself never reaches for the network."""
        module = timm.create_model(self.name, **arguments) if weights is None else self._loaded(weights, arguments)
        depthwise.speed_up(module)
        return module.to(memory_format=torch.channels_last)

    def _loaded(self, weights: Path, arguments: dict[str, Any]) -> nn.Module:
        stored = _read(weights)
        overlay = {"state_dict": dict(stored), "custom_load": False}
        wrong_file = f"{weights} does not hold the weights of {self.name}"
        logger = logging.getLogger("timm.models._builder")
        logger.addFilter(_is_news)
        try:
            module = timm.create_model(self.name, pretrained=True, pretrained_cfg_overlay=overlay, **arguments)
        except (RuntimeError, KeyError) as error:
            raise UsageError(f"{wrong_file}: {str(error)[:300]}") from error
        finally:
            logger.removeFilter(_is_news)
        if _share_found(module, stored) < 0.8:
            raise UsageError(f"{wrong_file} under timm's names. To start from a run or your own file, pass --init.")
        for holder in ("pretrained_cfg", "default_cfg"):  # they would keep a second copy of the weights alive
            getattr(module, holder, {}).pop("state_dict", None)
        keep_weights(module)
        return module


def resized(maps: Tensor, size: Any) -> Tensor:
    return maps if maps.shape[-2:] == tuple(size) else F.interpolate(maps, size, mode="bilinear")


def _normalised(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:])


def _is_news(record: logging.LogRecord) -> bool:
    """timm warns of the classifier's weights that a backbone has no use for."""
    return not record.getMessage().startswith("Unexpected keys")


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


class Normalise(nn.Module):
    """Images [B, channels, H, W], as bytes or from 0 to 1, to what a backbone was pretrained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = images / 255 if images.dtype == torch.uint8 else images
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
