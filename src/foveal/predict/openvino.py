"""An ONNX file under OpenVINO, on the CPU and in full precision."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from foveal.base.errors import import_extra
from foveal.predict.network import as_floats

_TELEMETRY = "openvino_telemetry"


class OpenVinoNetwork:
    """Raises `RuntimeError` for a graph that OpenVINO cannot run."""

    def __init__(self, content: bytes, threads: int) -> None:
        """Each call runs on `threads` threads, or with 0 on one for each core."""
        self._core = _core_of(imported_openvino())
        self._model = self._core.read_model(content)
        self._settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 wherever the CPU has it
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # the calling thread is the program's, and other calls need other cores
        }
        self._idle = [self._compiled()]

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        try:
            request = self._idle.pop()
        except IndexError:  # a compiled model runs one call at a time
            request = self._compiled()
        try:
            return request.infer(list(map(as_floats, inputs)), share_inputs=True).to_tuple()
        finally:
            self._idle.append(request)

    def _compiled(self) -> Any:
        return self._core.compile_model(self._model, "CPU", self._settings).create_infer_request()


@functools.cache
def _core_of(openvino: ModuleType) -> Any:
    """One lasts as long as the process. Freeing it would unload its plugin, whose threads may still be running."""
    return openvino.Core()


def imported_openvino() -> ModuleType:
    """OpenVINO reports its import over the network, unless its telemetry package cannot be imported then."""
    with _hidden(_TELEMETRY):
        return import_extra("openvino", "openvino", "--device openvino")


@contextlib.contextmanager
def _hidden(package: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    own = modules.get(package)
    modules[package] = None
    try:
        yield
    finally:
        modules.pop(package, None)
        if own:
            modules[package] = own
