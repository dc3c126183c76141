"""Builds the runtime from foveal's own source, less every module that cannot be imported without PyTorch."""

import ast
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PYTORCH = {"torch", "torchvision", "timm"}


class TorchFreeSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise ValueError("The runtime holds a copy of the source, so it cannot be editable. Leave out -e.")
        project = self._project()
        source = project / "src"
        if self.target_name == "sdist":
            build_data["force_include"][str(project / "LICENSE")] = "LICENSE"
        else:
            build_data["extra_metadata"][str(project / "LICENSE")] = "LICENSE"
        for path in _torch_free_files(source):
            place = path.relative_to(project if self.target_name == "sdist" else source)
            build_data["force_include"][str(path)] = place.as_posix()

    def _project(self) -> Path:
        """The folder that holds `src`: an sdist has its own, and in a clone it is the one above."""
        root = Path(self.root)
        for folder in (root, root.parent):
            if (folder / "src/foveal/__init__.py").is_file():
                return folder
        raise FileNotFoundError(
            f"{root.parent / 'src/foveal'} is missing. Build the runtime in a whole clone of foveal."
        )


def _torch_free_files(source: Path) -> list[Path]:
    files = sorted(path for path in (source / "foveal").rglob("[!.]*") if path.is_file() and path.suffix != ".pyc")
    names = {path: ".".join(path.relative_to(source).with_suffix("").parts) for path in files if path.suffix == ".py"}
    imports = {name: _imports_of(path) for path, name in names.items()}
    left_out = set(_PYTORCH)
    while more := {name for name, own in imports.items() if own & left_out} - left_out:
        left_out |= more
    return [path for path in files if names.get(path) not in left_out]


def _imports_of(path: Path) -> set[str]:
    """What a module imports as it is itself imported, with the packages above each."""
    dotted = []
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Import):
            dotted += [each.name for each in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            dotted += [f"{statement.module}.{each.name}" for each in statement.names]
    return {name.rsplit(".", depth)[0] for name in dotted for depth in range(name.count(".") + 1)}
