"""Networks as ONNX files: making them, quantising them and running them. It knows no task."""

import importlib.util
import os

from foveal.base.errors import UsageError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UsageError(f"ONNX files need {' and '.join(missing)}. Install them: pip install 'foveal[export]'")
