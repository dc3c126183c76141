"""Weights files: writing them, and starting a model from whatever part of one fits it."""

import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from foveal.base import checksums
from foveal.base.errors import UsageError, counted, some
from foveal.base.files import require_version, write_bytes

FORMAT = 1
SCAFFOLD = "_scaffold"
"""The name of a part of a model that only training needs. Checkpoints hold it, and weights files do not."""
Tensors = dict[str, Tensor]
_WORD = 8  # bytes: of the length that opens a safetensors file, and the multiple to which its header is padded
_WRAPPERS = ("module.", "model.", "_orig_mod.", "pyramid.", "encoder.", "backbone.")


def write_weights(path: Path, model: nn.Module) -> None:
    write_tensors(path, {name: each for name, each in model.state_dict().items() if not name.startswith(SCAFFOLD)})


def write_tensors(path: Path, state: Mapping[str, Any]) -> None:
    # Copies, since safetensors refuses tied weights.
    tensors = {
        name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items() if isinstance(tensor, Tensor)
    }
    metadata = {checksums.KEY: checksums.BLANK, "foveal_format": str(FORMAT)}
    # safetensors would write the metadata's keys in a random order, and equal weights must give equal files.
    entries, body = _split(safetensors.torch.save(tensors))
    header = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _WORD)
    write_bytes(path, checksums.with_checksum(len(header).to_bytes(_WORD, "little") + header + body))


def _split(content: bytes) -> tuple[dict[str, Any], memoryview]:
    """The header of a safetensors file, and the bytes of its tensors."""
    end = _WORD + int.from_bytes(content[:_WORD], "little")
    return json.loads(content[_WORD:end]), memoryview(content)[end:]


def read_weights(path: Path) -> Tensors:
    """The tensors of a run's best model, a `.safetensors` file or a weights-only PyTorch file."""
    tensors = _read(path)
    _require_finite(path, tensors)
    return tensors


def _read(path: Path) -> Tensors:
    if path.is_dir():
        path = path / "model.safetensors"
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Weights are a run folder, a .safetensors or a .pth file.")
    try:
        if path.suffix.lower() != ".safetensors":
            return _tensors_in(path, torch.load(path, map_location="cpu", weights_only=True))
        content = path.read_bytes()
        checksums.require_unchanged(path, content)
        tensors = safetensors.torch.load(content)
        metadata = _split(content)[0].get("__metadata__") or {}
        require_version(path, int(metadata.get("foveal_format", FORMAT)), FORMAT)
        return dict(sorted(tensors.items()))  # safetensors gives them in a random order
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} holds more than weights, and foveal runs no code from a file. Save only the state_dict()."
        ) from error
    except (safetensors.SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise UsageError(f"{path} is damaged, or is not a weights file: {error}") from error


def _require_finite(path: Path, tensors: Mapping[str, Tensor]) -> None:
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise UsageError(
            f"{path} is damaged: there are numbers that are not finite in {some(broken)}. "
            "Restore it from a copy, or make it again."
        )


def _tensors_in(path: Path, stored: Any) -> Tensors:
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    items = stored.items() if isinstance(stored, Mapping) else ()
    if tensors := {name: value for name, value in items if isinstance(value, Tensor)}:
        return tensors
    raise UsageError(f"{path} holds no named tensors. Save the model's state_dict().")


def warm_start(model: nn.Module, path: Path, adapted: Callable[[Any, Tensors], Tensors]) -> str:
    """Load what matches by name and shape, whatever wrapper prefixes either side has. Return a note of what did."""
    stored = adapted(model, _read(path))
    own = model.state_dict()
    by_bare_name = {_bare(name): name for name in stored}
    sources = {name: name if name in stored else by_bare_name.get(_bare(name)) for name in own}
    fits = {name: key for name, key in sources.items() if key and stored[key].shape == own[name].shape}
    if not fits:
        raise UsageError(f"--init {path}: none of its tensors fits this model. Pass the --model it was made with.")
    # Where the model itself has infinities, as in an attention mask, they are no sign of damage.
    _require_finite(path, {key: stored[key] for name, key in fits.items() if own[name].isfinite().all()})
    model.load_state_dict({name: stored[key] for name, key in fits.items()}, strict=False)
    note = f"Loaded {counted(len(fits), 'tensor')}."
    if fresh := [name for name in own if name not in fits]:
        note += f" Left as they were: {some(fresh, 20)}."
    if unused := sorted(stored.keys() - fits.values()):
        note += f" Not used: {some(unused, 20)}."
    return note


def _bare(name: str) -> str:
    while name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name
