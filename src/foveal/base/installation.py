"""What is installed: the full `foveal` or `foveal-runtime`, which has no PyTorch modules, and which other packages."""

import importlib.util
from pathlib import Path


def is_runtime() -> bool:
    """The files tell, since PyTorch may be installed beside the runtime, and so may the full foveal."""
    return not (Path(__file__).parents[1] / "engine" / "trainer.py").exists()


def is_installed(module: str) -> bool:
    """A plain folder of that name, such as W&B's output, does not count: it would import, but has no origin."""
    spec = importlib.util.find_spec(module)
    return bool(spec and spec.origin)


def install_line(extra: str) -> str:
    return f"pip install '{'foveal-runtime' if is_runtime() else 'foveal'}[{extra}]'"
