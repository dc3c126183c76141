"""DINOv2 on timm's vision transformer, at any image size and any depth."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import timm
import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from foveal.nn import int8

PATCH = 14
SMALL = "facebook/dinov2-small"
ARCHITECTURES = {
    SMALL: "vit_small_patch14_dinov2",
    "facebook/dinov2-base": "vit_base_patch14_dinov2",
    "facebook/dinov2-large": "vit_large_patch14_dinov2",
}
DEPTHS = dict(zip(ARCHITECTURES, (12, 12, 24), strict=True))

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
        is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_frozen = not (self.weight.requires_grad or inputs.requires_grad)
        if not (is_plain and is_frozen and int8.is_available()) or torch.compiler.is_compiling():
            _PACKED.pop(self, None)
            return super().forward(inputs)
        state = self.weight.data_ptr(), self.weight._version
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
        vit: Any = timm.create_model(ARCHITECTURES[name], depth=blocks, dynamic_img_size=True, weight_init="skip")
        self.patch_embed, self.blocks, self.width = vit.patch_embed, vit.blocks, vit.embed_dim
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
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches.flatten(1, 2)], dim=1)
        tokens = tokens + self._positions_for(patches.shape[1], patches.shape[2])
        for number, block in enumerate(self.blocks):
            tokens = block(tokens)
            if number in taps:
                yield tokens

    def _positions_for(self, rows: int, columns: int) -> Tensor:
        """The table is frozen, and resampling it costs as much as a small image does: keep the last result."""
        key = (rows, columns, self.pos_embed.device)
        if not self._positions or self._positions[0] != key:
            self._positions = key, resample_abs_pos_embed(self.pos_embed.detach(), [rows, columns])
        return self._positions[1]

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._positions = None
        super()._load_from_state_dict(*arguments, **options)

    def layers(self) -> list[list[nn.Parameter]]:
        """The trainable parameters from the input up."""
        return [
            [self.cls_token, *self.patch_embed.parameters()],
            *(list(b.parameters()) for b in self.blocks),
        ]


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
