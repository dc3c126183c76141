"""An ONNX file as a predictor's network, and the metadata that it carries."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base import checksums
from foveal.base.errors import UsageError
from foveal.base.files import as_json, require_version
from foveal.base.process import default_variable
from foveal.predict.network import as_floats

with default_variable("ORT_DISABLE_TELEMETRY", "1"):  # onnxruntime reads it once, as it is imported
    import onnxruntime

FORMAT = 2
_VERSION_KEY = "foveal_format"
_CUDA = "CUDAExecutionProvider"
_CPU = "CPUExecutionProvider"
_FATAL_ERRORS_ONLY = 4


def as_metadata(description: dict[str, Any]) -> dict[str, str]:
    """The file's metadata: each value of the description as JSON, under its own key."""
    entries = {checksums.KEY: checksums.BLANK} | description | {_VERSION_KEY: FORMAT}
    return {key: as_json(value, ascii_only=True) for key, value in entries.items()}


class OnnxNetwork:
    def __init__(self, content: bytes, device: str = "cpu") -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ERRORS_ONLY
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS") or 0)  # 0 is one for each core
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the decoding
        self.session = onnxruntime.InferenceSession(content, options, _providers(device))
        self._mixes_samples = b"DynamicQuantizeLinear" in content
        if device.startswith("cuda") and _CUDA not in self.session.get_providers():
            raise UsageError(f"--device {device}: onnxruntime could not start CUDA. Pass --device cpu.")

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Dynamic int8 takes one range for a whole batch, so there each sample runs alone, to be the same in any."""
        if not self._mixes_samples:
            return self._run(inputs)
        alone = [self._run([each[at : at + 1] for each in inputs]) for at in range(len(inputs[0]))]
        return tuple(map(np.concatenate, zip(*alone, strict=True)))

    def _run(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        feed = {each.name: as_floats(own) for each, own in zip(self.session.get_inputs(), inputs, strict=True)}
        return tuple(self.session.run(None, feed))


class OnnxFile(OnnxNetwork):
    """A file that `foveal export` wrote."""

    def __init__(self, path: Path, device: str = "cpu") -> None:
        self._path = path
        checksums.require_unchanged(path, content := path.read_bytes())
        try:
            super().__init__(content, device)
        except UsageError:
            raise
        except Exception as error:  # onnxruntime's errors share no base
            cause = str(error)[:200]
            raise UsageError(f"{path} is damaged, or is not an ONNX file ({cause}). Export it again.") from error
        entries = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: _parsed(text) for key, text in entries.items()}
        require_version(path, self.metadata.get(_VERSION_KEY), FORMAT)

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """In a file without a checksum, weights that are not finite show only in the outputs."""
        outputs = super().__call__(*inputs)
        if not all(np.isfinite(each).all() for each in outputs):
            raise UsageError(f"{self._path} is damaged: it gives numbers that are not finite. Export it again.")
        return outputs


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # another tool's note
        return text


def _providers(device: str) -> list[Any]:
    kind, _, number = device.partition(":")
    is_asked_for = kind == "auto" or (kind == "cuda" and (number or "0").isdecimal())
    if is_asked_for and _CUDA in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()
        return [(_CUDA, {"device_id": int(number or 0), "use_tf32": 0}), _CPU]
    if device not in ("auto", "cpu"):
        raise UsageError(f"--device {device}: an ONNX file runs on cpu, or on cuda with onnxruntime-gpu installed.")
    return [_CPU]
