"""Finding pretrained weights: in a folder that the user names, in the hub's cache, or on the hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from foveal.base.errors import UsageError

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "facebook/sam2.1-hiera-tiny": "de431c4043854a71d8101e17995dfe596bf101a5",
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": "331fb803779522b685cf942e15f914fb6741c1eb",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
"""The commit of each repository that foveal picks or offers by name, so that a later upload changes no result."""


def find_weights(model: str, repository: str | None, given: Path | str | None) -> Path:
    """The weights file of `model`: `given` (a file or its folder), or else the hub's `repository`."""
    if given:
        for path in (Path(given), *(Path(given) / name for name in _FILE_NAMES)):
            if path.is_file():
                return path
        raise UsageError(f"--weights {given} is neither a file nor a folder that holds {' or '.join(_FILE_NAMES)}.")
    ways_on = "pass --weights with the folder that holds them, or train from random weights with --no-pretrained."
    if not repository:
        raise UsageError(f"{model} has no pretrained weights on the Hugging Face hub. If you have some, {ways_on}")
    revision = REVISIONS.get(repository, "main")
    for name in _FILE_NAMES:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision), str):
            return Path(cached)
    try:
        return _download(repository, revision)
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        raise UsageError(
            f"The pretrained weights of {model} could not be downloaded ({str(error).splitlines()[0].rstrip('.')}).\n"
            f"Copy them from https://huggingface.co/{repository}/tree/{revision} and {ways_on}"
        ) from error


def _download(repository: str, revision: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _FILE_NAMES[0], revision=revision))
    except EntryNotFoundError as error:
        if isinstance(error, FileNotFoundError):  # the hub was not reached, so the other name would fail too
            raise
        return Path(huggingface_hub.hf_hub_download(repository, _FILE_NAMES[1], revision=revision))
