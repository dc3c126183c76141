"""Finding pretrained weights: in a folder that the user names, in the hub's cache, or on the hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from foveal.errors import UsageError

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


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
    for name in _FILE_NAMES:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name), str):
            return Path(cached)
    try:
        return _download(repository)
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        raise UsageError(
            f"The pretrained weights of {model} could not be downloaded ({str(error).splitlines()[0].rstrip('.')}).\n"
            f"Copy them from https://huggingface.co/{repository} and {ways_on}"
        ) from error


def _download(repository: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _FILE_NAMES[0]))
    except EntryNotFoundError as error:
        if isinstance(error, FileNotFoundError):  # the hub was not reached, so the other name would fail too
            raise
        return Path(huggingface_hub.hf_hub_download(repository, _FILE_NAMES[1]))
