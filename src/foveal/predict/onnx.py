"""An ONNX file in place of a network, and the description that it carries."""

import json
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from foveal.base import checksums
from foveal.base.errors import UsageError
from foveal.base.files import as_json, require_version
from foveal.predict.signature import as_floats

FORMAT = 2
_VERSION_KEY = "foveal_format"
_CUDA = "CUDAExecutionProvider"


def as_metadata(description: dict[str, Any]) -> dict[str, str]:
    """Each value as JSON, under its own key."""
    entries = {checksums.KEY: checksums.BLANK} | description | {_VERSION_KEY: FORMAT}
    return {key: as_json(value, ascii_only=True) for key, value in entries.items()}


class OnnxNetwork(nn.Module):
    architecture: Any
    """Its task sets it, as its own network has one."""

    def __init__(self, content: bytes, device: str = "cpu") -> None:
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow torch's threads
        self.session = onnxruntime.InferenceSession(content, options, _providers(device))

    def infer(self, *inputs: Tensor) -> Any:
        feed = {each.name: as_floats(own).numpy() for each, own in zip(self.session.get_inputs(), inputs, strict=True)}
        outputs = tuple(map(torch.from_numpy, self.session.run(None, feed)))
        return outputs if len(outputs) > 1 else outputs[0]


class _StoredNetwork(OnnxNetwork):
    """In a file without a checksum, weights that are not finite show only in the outputs."""

    def __init__(self, path: Path, device: str) -> None:
        checksums.require_unchanged(path, content := path.read_bytes())
        super().__init__(content, device)
        self._path = path

    def infer(self, *inputs: Tensor) -> Any:
        outputs = super().infer(*inputs)
        if not all(each.isfinite().all() for each in outputs):
            raise UsageError(f"{self._path} is damaged: it gives numbers that are not finite. Export it again.")
        return outputs


def read_file(path: Path, device: str) -> tuple[OnnxNetwork, dict[str, Any]]:
    try:
        network = _StoredNetwork(path, device)
    except (UsageError, OSError):
        raise
    except Exception as error:  # onnxruntime's errors share no base
        raise UsageError(f"{path} is damaged, or is not an ONNX file ({str(error)[:200]}). Export it again.") from error
    description = {}
    for key, text in network.session.get_modelmeta().custom_metadata_map.items():
        try:
            description[key] = json.loads(text)
        except ValueError:  # another tool's note
            description[key] = text
    description.pop(checksums.KEY, None)
    require_version(path, description.get(_VERSION_KEY), FORMAT)
    return network, description


def _providers(device: str) -> list[Any]:
    kind, _, number = device.partition(":")
    has_cuda = torch.cuda.is_available() and _CUDA in onnxruntime.get_available_providers()
    if has_cuda and (kind == "auto" or (kind == "cuda" and (number or "0").isdecimal())):
        return [(_CUDA, {"device_id": int(number or 0), "use_tf32": 0}), "CPUExecutionProvider"]
    if device not in ("auto", "cpu"):
        raise UsageError(f"--device {device}: an ONNX file runs on cpu, or on cuda with onnxruntime-gpu installed.")
    return ["CPUExecutionProvider"]
