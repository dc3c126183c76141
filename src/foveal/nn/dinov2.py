"""DINOv2 on timm's vision transformer, at any image size and any depth."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import timm
import torch
from torch import Tensor, nn

from foveal.nn import int8

PATCH = 14
SMALL, BASE = "facebook/dinov2-small", "facebook/dinov2-base"
VARIANTS = {
    SMALL: ("vit_small_patch14_dinov2", 12, 384),
    BASE: ("vit_base_patch14_dinov2", 12, 768),
    "facebook/dinov2-large": ("vit_large_patch14_dinov2", 24, 1024),
}
"""The name in timm, the depth and the width of each."""

_RENAMES = (
    ("embeddings.cls_token", "cls_token"),
    ("embeddings.position_embeddings", "pos_embed"),
    ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
    ("encoder.layer", "blocks"),
    ("attention.output.dense", "attn.proj"),
    ("layer_scale1.lambda1", "ls1.gamma"),
    ("layer_scale2.lambda1", "ls2.gamma"),
)


class _Linear(nn.Linear):
    """Frozen, in fp32 on an x86 CPU, it calls oneDNN on packed weights: two thirds of MKL's time on AMD's cores."""

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().forward(inputs)
        is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_frozen = not (self.weight.requires_grad or inputs.requires_grad)
        if not (is_plain and is_frozen and int8.is_available()):
            _PACKED.pop(self, None)
            return super().forward(inputs)
        state = self.weight.data_ptr(), self.weight.is_inference() or self.weight._version
        if self not in _PACKED or _PACKED[self][0] != state:
            _PACKED[self] = state, torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROWS)
        return torch.ops.mkldnn._linear_pointwise(inputs, _PACKED[self][1], self.bias, "none", [], "")


# Outside the modules, since a packed tensor cannot be copied.
_PACKED: WeakKeyDictionary[_Linear, tuple[object, Tensor]] = WeakKeyDictionary()
_TYPICAL_ROWS = 128


class Dinov2(nn.Module):
    """The first `blocks` blocks. There is no final norm: each reader normalises the blocks that it taps."""

    def __init__(self, name: str, blocks: int) -> None:
        super().__init__()
        vit: Any = timm.create_model(VARIANTS[name][0], depth=blocks, dynamic_img_size=True, weight_init="skip")
        self.patch_embed = vit.patch_embed
        self.blocks = vit.blocks
        self.cls_token = vit.cls_token
        for module in self.blocks.modules():
            if type(module) is nn.Linear:
                module.__class__ = _Linear
        self.pos_embed = nn.Parameter(vit.pos_embed.detach(), requires_grad=False)
        for table in (self.cls_token, self.pos_embed):
            nn.init.normal_(table, std=0.02)
        self._positions: tuple[object, Tensor] | None = None

    def forward(self, images: Tensor, taps: Collection[int]) -> Iterator[Tensor]:
        """Tokens [B, 1 + H/14 · W/14, C] after each block in `taps`, from normalised images [B, 3, H, W]."""
        patches = self.patch_embed(images)
        tokens = torch.cat([self.cls_token.expand(images.shape[0], -1, -1), patches.flatten(1, 2)], dim=1)
        tokens = tokens + self._positions_for(patches.shape[1], patches.shape[2])
        for number, block in enumerate(self.blocks):
            tokens = block(tokens)
            if number in taps:
                yield tokens

    def _positions_for(self, rows: int, columns: int) -> Tensor:
        """The table is frozen, so the last result is kept, unless the size is a symbol that an export left open."""
        if not (isinstance(rows, int) and isinstance(columns, int)):
            return _resampled(self.pos_embed, rows, columns)
        key = (rows, columns, self.pos_embed.device)
        kept = self._positions  # read once, since another thread may replace it
        if not kept or kept[0] != key:
            with torch.autocast(self.pos_embed.device.type, enabled=False):
                kept = self._positions = key, _resampled(self.pos_embed.detach(), rows, columns)
        return kept[1]

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._positions = None
        super()._load_from_state_dict(*arguments, **options)

    def evenly_spaced(self, count: int) -> set[int]:
        """The numbers of up to `count` blocks to tap, among them the last."""
        return {max(0, len(self.blocks) * (tap + 1) // count - 1) for tap in range(count)}


def _resampled(table: Tensor, rows: int, columns: int) -> Tensor:
    """Positions [1, 1 + side², C] for another grid: bicubic with antialiasing, in operations that ONNX has too."""
    side = math.isqrt(table.shape[1])

    def weights(count: int) -> Tensor:
        new, old = (torch.arange(each, device=table.device)[:, None] + 0.5 for each in (count, side))
        stride = side / torch.ones_like(new).sum()
        apart = ((old.T - new * stride) / stride.clamp_min(1)).abs().clamp_max(2)
        near, far = (1.5 * apart - 2.5) * apart**2 + 1, ((2.5 - 0.5 * apart) * apart - 4) * apart + 2
        cubic = torch.where(apart < 1, near, far)
        return cubic / cubic.sum(dim=1, keepdim=True)

    grid = weights(columns) @ (weights(rows) @ table[0, 1:].view(side, -1)).unflatten(1, (side, -1))
    return torch.cat([table[:, :1], grid.flatten(0, 1)[None]], dim=1)


def from_transformers(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Hugging Face's names as timm's, which keeps query, key and value in one matrix."""
    renamed = {}
    for name, tensor in stored.items():
        if ".query." in name:
            tensor = torch.cat([stored[name.replace("query", part)] for part in ("query", "key", "value")])
        for old, new in (*_RENAMES, ("attention.attention.query", "attn.qkv")):
            name = name.replace(old, new)
        renamed[name] = tensor
    return renamed
