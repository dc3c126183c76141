"""The settings of `suggest`, `audit` and `align`."""

from dataclasses import dataclass
from pathlib import Path

from foveal.base.errors import UsageError
from foveal.base.settings import Setting, Settings, setting
from foveal.recipe.config import BandSettings, DenseConfig
from foveal.recipe.spec import TaskSpec
from foveal.tasks import TASKS

MOST_IMAGES = 40_000
"""The features of this many images take half a gigabyte, and a quarter of an hour on a laptop."""


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings(Settings):
    model: str | None = setting(None, "The backbone that compares images [facebook/dinov2-small].")
    pretrained: bool = setting(True, "Use pretrained weights.")
    weights: Path | str | None = setting(None, "A folder or file with the backbone's pretrained weights.")
    size: int | None = setting(None, "The image size that the backbone works at, in pixels.", at_least=8, at_most=4096)
    device: str = setting("auto", "auto, cpu, cuda, cuda:N or mps.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights and not self.pretrained:
            raise UsageError("--weights and --no-pretrained contradict each other. Give one.")


@dataclass(frozen=True, kw_only=True)
class SuggestConfig(BandSettings, EmbeddingSettings):
    count: int | None = setting(None, "How many images to choose.", at_least=1)
    out: Path | str | None = setting(None, "The text file to write their paths to, best first.")
    run: Path | str | None = setting(None, "A run or .onnx file. Its images count as labelled, and its doubts steer.")
    labelled: Path | str | None = setting(None, "A folder of images that are labelled already, or the annotator's.")
    val: int = setting(0, "Also draw N images at random for validation, into STEM.val.txt.", at_least=0)
    max_images: int = setting(MOST_IMAGES, "Choose among a fixed sample of N images.", at_least=1)
    cache: Path | str | None = setting(None, "The file that keeps the embeddings [.foveal-embeddings beside --out].")
    seed: int = setting(0, "The draw for --val derives from it.", at_least=0, at_most=2**63 - 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.count is None:
            raise UsageError("--count is needed: how many images to choose.")
        if self.out is None:
            raise UsageError("--out is needed: the text file that the paths are written to.")


@dataclass(frozen=True, kw_only=True)
class AlignConfig(Settings):
    out: Path | str | None = setting(None, "The folder to write the poses, the merged cloud and the report to.")
    run: Path | str | None = setting(None, "A run of register [learn from the clouds, into OUT/model].")
    minutes: float | None = setting(None, "Wall-clock minutes for the whole command [about 5 for 60 scans].", above=0)
    voxel_size: float | None = setting(None, "A cell's side in the files' units; 0 lets foveal choose.", at_least=0)
    fields: str | None = setting(None, "The fields of clouds with no header, as in xyzi or pnezd.")
    seed: int = setting(0, "Every random draw of learning derives from it.", at_least=0, at_most=2**63 - 1)
    device: str = setting("auto", "auto, cpu, cuda, cuda:N or mps.")
    threads: int | None = setting(None, "CPU threads.", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.out is None:
            raise UsageError("--out is needed: the folder that the poses and the merged cloud are written to.")


AUDITED = [name for name, spec in TASKS.items() if spec.is_auditable]
_OF_AN_AUDIT = ("minutes", "model", "pretrained", "weights", "size", "max_images", "device")
_OF_A_DENSE_AUDIT = ("epochs", "steps", "seed", "cache_mb")


def audit_settings(spec: TaskSpec) -> list[Setting]:
    """Those of a task's settings that its audit takes, besides `out`. A classifier is fitted, and takes no steps."""
    names = _OF_AN_AUDIT + _OF_A_DENSE_AUDIT * issubclass(spec.config, DenseConfig)
    return [each for each in spec.config.declared().values() if each.reads_labels or each.name in names]
