"""Weights files: writing them, and starting a model from whatever part of one fits it."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from foveal.errors import UsageError, counted, some
from foveal.files import require_version, write_bytes

FORMAT = 1
_WRAPPERS = ("module.", "model.", "_orig_mod.", "pyramid.", "backbone.")


def write_weights(path: Path, model: nn.Module) -> None:
    write_tensors(path, model.state_dict())


def write_tensors(path: Path, state: Mapping[str, Any]) -> None:
    # Copies, since safetensors refuses tied weights. One metadata key, since it orders several at random.
    tensors = {
        name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items() if isinstance(tensor, Tensor)
    }
    write_bytes(path, safetensors.torch.save(tensors, {"foveal_format": str(FORMAT)}))


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a run's best model, a `.safetensors` file or a weights-only PyTorch file."""
    if path.is_dir():
        path = path / "model.safetensors"
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Weights are a run folder, a .safetensors or a .pth file.")
    try:
        if path.suffix.lower() != ".safetensors":
            return _tensors_in(path, torch.load(path, map_location="cpu", weights_only=True))
        with safetensors.safe_open(path, "pt") as file:
            require_version(path, int((file.metadata() or {}).get("foveal_format", FORMAT)), FORMAT)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} holds more than weights, and foveal runs no code from a file. Save only the state_dict()."
        ) from error
    except (safetensors.SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise UsageError(f"{path} is damaged, or is not a weights file: {error}") from error


def _tensors_in(path: Path, stored: Any) -> dict[str, Tensor]:
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    items = stored.items() if isinstance(stored, Mapping) else ()
    if tensors := {name: value for name, value in items if isinstance(value, Tensor)}:
        return tensors
    raise UsageError(f"{path} holds no named tensors. Save the model's state_dict().")


@dataclass(frozen=True)
class WarmStart:
    loaded: list[str]
    fresh: list[str]
    """The model's tensors that the file lacks, or holds in another shape."""
    unused: list[str]

    def __str__(self) -> str:
        fresh = f" Left as they were: {some(self.fresh, 20)}." if self.fresh else ""
        unused = f" Not used: {some(self.unused, 20)}." if self.unused else ""
        return f"Loaded {counted(len(self.loaded), 'tensor')}.{fresh}{unused}"


def warm_start(model: nn.Module, path: Path) -> WarmStart:
    """Load what matches by name and shape, whatever wrapper prefixes either side has."""
    stored, own = read_weights(path), model.state_dict()
    by_bare_name = {_bare(name): name for name in stored}
    sources = {name: name if name in stored else by_bare_name.get(_bare(name)) for name in own}
    fits = {name: key for name, key in sources.items() if key and stored[key].shape == own[name].shape}
    if not fits:
        raise UsageError(f"--init {path}: none of its tensors fits this model. Pass the --model it was made with.")
    model.load_state_dict({name: stored[key] for name, key in fits.items()}, strict=False)
    return WarmStart(list(fits), [name for name in own if name not in fits], sorted(stored.keys() - fits.values()))


def _bare(name: str) -> str:
    while name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name
