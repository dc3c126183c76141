"""An ONNX file as a predictor's network, and the metadata that it carries."""

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foveal.base import checksums
from foveal.base.errors import UsageError
from foveal.base.files import as_json, require_version
from foveal.base.installation import is_installed
from foveal.base.process import default_variable, given_threads, usable_cores
from foveal.predict.agreement import are_finite
from foveal.predict.network import Network, as_floats
from foveal.predict.openvino import OpenVinoNetwork
from foveal.predict.trial import Checked, Trial

with default_variable("ORT_DISABLE_TELEMETRY", "1"):  # onnxruntime reads it once, as it is imported
    import onnxruntime

FORMAT = 2
ONNXRUNTIME = "onnxruntime"
OPENVINO = "openvino"
ENGINES = (ONNXRUNTIME, OPENVINO)
"""As a device, the name of an engine means the CPU under that engine."""
_VERSION_KEY = "foveal_format"
_CUDA = "CUDAExecutionProvider"
_CPU = "CPUExecutionProvider"
_FATAL_ERRORS_ONLY = 4


def as_metadata(description: dict[str, Any]) -> dict[str, str]:
    """The file's metadata: each value of the description as JSON, under its own key."""
    entries = {checksums.KEY: checksums.BLANK} | description | {_VERSION_KEY: FORMAT}
    return {key: as_json(value, ascii_only=True) for key, value in entries.items()}


class OnnxNetwork:
    """A graph under onnxruntime."""

    def __init__(self, content: bytes, device: str = "cpu") -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ERRORS_ONLY
        options.intra_op_num_threads = _threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the decoding
        self.session = onnxruntime.InferenceSession(content, options, _providers(device))
        self.is_quantised = b"QuantizeLinear" in content
        self._mixes_samples = self.is_quantised and b"DynamicQuantizeLinear" in content
        if device.startswith("cuda") and _CUDA not in self.session.get_providers():
            raise UsageError(f"--device {device}: onnxruntime could not start CUDA. Pass --device cpu.")

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Dynamic int8 takes one range for a whole batch, so there each sample runs alone, to be the same in any."""
        if not self._mixes_samples or len(inputs[0]) == 1:
            return self._run(inputs)
        alone = [self._run([each[at : at + 1] for each in inputs]) for at in range(len(inputs[0]))]
        return tuple(map(np.concatenate, zip(*alone, strict=True)))

    def _run(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        feed = {each.name: as_floats(own) for each, own in zip(self.session.get_inputs(), inputs, strict=True)}
        return tuple(self.session.run(None, feed))


class OnnxFile:
    """A file that `foveal export` wrote. On a CPU, it tries OpenVINO if that is installed and no engine is named."""

    def __init__(self, path: Path, device: str = "cpu") -> None:
        self._path = path
        checksums.require_unchanged(path, content := path.read_bytes())
        try:
            first = OnnxNetwork(content, device)
        except UsageError:
            raise
        except Exception as error:  # onnxruntime's errors share no base
            cause = str(error)[:200]
            raise UsageError(f"{path} is damaged, or is not an ONNX file ({cause}). Export it again.") from error
        entries = first.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: _parsed(text) for key, text in entries.items()}
        require_version(path, self.metadata.get(_VERSION_KEY), FORMAT)
        self._has_checksum = checksums.KEY in entries
        self._network = self._on_engine(first, content, device)

    def _on_engine(self, first: OnnxNetwork, content: bytes, device: str) -> Network:
        under_openvino = functools.partial(OpenVinoNetwork, content, _threads())
        outputs = [each.name for each in first.session.get_outputs()]
        if device == OPENVINO:
            if first.is_quantised:
                raise UsageError(
                    f"{self._path} is in int8, which OpenVINO rounds in its own way, so its scores would not be those "
                    "that foveal export measured. Leave out --device openvino, or export it without --int8."
                )
            complaint = f"OpenVINO gives other outputs for {self._path} than onnxruntime. Pass --device {ONNXRUNTIME}."
            try:
                return Checked(under_openvino(), first, outputs, complaint)
            except RuntimeError as error:
                cause = " ".join(str(error).split())[-200:]
                raise UsageError(f"OpenVINO cannot run {self._path} ({cause}). Pass --device {ONNXRUNTIME}.") from error
        may_move = device != ONNXRUNTIME and _CUDA not in first.session.get_providers() and not first.is_quantised
        if may_move and is_installed(OPENVINO):
            return Trial(first, under_openvino, outputs)
        return first

    @property
    def engine(self) -> str:
        """The name of the engine that is in use."""
        network = self._network.network if isinstance(self._network, Trial | Checked) else self._network
        return OPENVINO if isinstance(network, OpenVinoNetwork) else ONNXRUNTIME

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """In a file without a checksum, weights that are not finite show only in the outputs."""
        outputs = self._network(*inputs)
        if not self._has_checksum and not are_finite(outputs):
            raise UsageError(f"{self._path} is damaged: it gives numbers that are not finite. Export it again.")
        return outputs


def _threads() -> int:
    """The threads of one call. With 0, an engine takes all cores, even those that the process may not use."""
    return given_threads() or (usable_cores() if usable_cores() != os.cpu_count() else 0)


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
        index = int(number or os.environ.get("LOCAL_RANK", "0"))  # under torchrun, each process has its own GPU
        return [(_CUDA, {"device_id": index, "use_tf32": 0}), _CPU]
    if is_asked_for and kind == "cuda":
        raise UsageError(
            f"--device {device} needs onnxruntime-gpu, whose files the onnxruntime that foveal installs overwrites. "
            "Pass --device cpu, or run: pip uninstall onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    if device not in ("auto", "cpu", *ENGINES):
        raise UsageError(
            f"--device {device}: an ONNX file runs on cpu, or on cuda with onnxruntime-gpu installed. "
            f"{ONNXRUNTIME} and {OPENVINO} mean the CPU under that engine."
        )
    return [_CPU]
