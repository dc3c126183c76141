"""Which of the two distributions is installed: the full `foveal`, or `foveal-runtime`, which has no PyTorch modules."""

from pathlib import Path


def is_runtime() -> bool:
    """The files tell, since PyTorch may be installed beside the runtime, and so may the full foveal."""
    return not (Path(__file__).parents[1] / "engine" / "trainer.py").exists()


def install_line(extra: str) -> str:
    return f"pip install '{'foveal-runtime' if is_runtime() else 'foveal'}[{extra}]'"
