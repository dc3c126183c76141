"""The settings of `keypoints`."""

from dataclasses import dataclass

from foveal.base.settings import setting
from foveal.predict.options import DenseOptions
from foveal.recipe.config import BoxConfig


@dataclass(frozen=True, kw_only=True)
class KeypointsConfig(BoxConfig):
    flip: bool | None = setting(None, "Mirror training images; by default where left and right points are known.")
    mosaic: float = setting(0.0, "The chance that a training crop is two, joined at a seam.", at_least=0, at_most=1)
    rotate: float | None = setting(
        None, "Turn objects by up to this many degrees; by default 180 if they lie any way.", at_least=0, at_most=180
    )


@dataclass(frozen=True, kw_only=True)
class KeypointsEvalFlags(DenseOptions):
    sigmas: tuple[float, ...] = setting(
        (), "keypoints: the OKS sigma of all points, or of each [COCO's for its people, or else 0.05].", above=0
    )
