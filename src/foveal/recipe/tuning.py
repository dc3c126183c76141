"""Which backbone a run starts from, and how fast each of its layers learns."""

from torch import nn

from foveal.base.errors import UsageError
from foveal.engine.hardware import Hardware
from foveal.nn import dinov2
from foveal.nn.backbones import backbone_named, layers_of
from foveal.recipe.config import ImageConfig


def default_backbone(config: ImageConfig, hardware: Hardware) -> str:
    """A pretrained one. `--weights` without `--model` are the small one's on any machine."""
    return dinov2.BASE if hardware.is_large and not config.weights else dinov2.SMALL


def require_blocks(config: ImageConfig, backbone: str) -> None:
    if config.blocks and backbone not in dinov2.DEPTHS:
        raise UsageError(f"--blocks is for DINOv2. To freeze part of {backbone}, pass --tune-layers.")
    if config.blocks and config.blocks > dinov2.DEPTHS[backbone]:
        raise UsageError(f"--blocks {config.blocks}: {backbone} has {dinov2.DEPTHS[backbone]}.")


def layer_rates(model: nn.Module, backbone: nn.Module, config: ImageConfig, top: float) -> dict[nn.Parameter, float]:
    """Multiples of the learning rate: 1 outside the backbone, `top` for its last layer, and less for each before."""
    layers = layers_of(backbone)[-config.tune_layers :] if config.tune_layers else []
    in_backbone, decay = set(backbone.parameters()), config.layer_decay or 1.0
    rates = {each: 1.0 for each in model.parameters() if each not in in_backbone}
    return rates | {each: top * decay**depth for depth, layer in enumerate(reversed(layers)) for each in layer}


def rate_below_a_decoder(config: ImageConfig, backbone: str) -> float:
    """A new decoder must learn far faster than pretrained layers may."""
    facts = backbone_named(backbone)
    return 1.0 if not config.pretrained else 0.01 if facts.is_dinov2 or facts.has_fixed_size else 0.25


def compilable_parts(backbone: nn.Module) -> list[nn.Module]:
    """DINOv2's blocks are all alike, so compiling them one by one takes the time of one."""
    return list(backbone.blocks) if isinstance(backbone, dinov2.Dinov2) else [backbone]
