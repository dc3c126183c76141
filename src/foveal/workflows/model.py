"""A trained model, as `foveal.load` returns it. An exported file loads and predicts without PyTorch."""

import hashlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, TypeVar, overload

from foveal import __version__
from foveal.base import checksums
from foveal.base.errors import UsageError, require_full_foveal
from foveal.base.folders import IMAGE_SUFFIXES, walk
from foveal.base.settings import Settings
from foveal.engine.folder import RunFolder
from foveal.predict.output_folder import Inputs, Job, state_of
from foveal.predict.output_record import digest_of
from foveal.predict.predictor import Predictor
from foveal.recipe.spec import TaskSpec
from foveal.serve.config import ServeConfig, served_options
from foveal.tasks import TASKS

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from foveal.base.images import ImageSource
    from foveal.clouds.files import CloudSource
    from foveal.predict.outline import Outline, OutlinePredictor
    from foveal.tasks.register.predict import RegisterPredictor, Registration


Result = TypeVar("Result")
SAM = "sam"
_SAM_NAMES = (SAM, "sam2", "sam2.1", "facebook/sam2.1-hiera-tiny")


class Model(Generic[Result]):
    """Its task's options, such as `min_score`, are its attributes. Setting one gives it a new `predictor`."""

    def __init__(
        self, path: Path, predictor: Predictor[Any, Any], device: str = "auto", digest: str | None = None
    ) -> None:
        """By the `digest` of its weights, `write_predictions` knows its own earlier outputs."""
        self.path = path
        self._device = device
        self.predictor = predictor
        self._digest = digest

    @property
    def classes(self) -> list[str]:
        return self.predictor.description.classes

    @overload
    def predict(self, *inputs: Any, stream: Literal[True], **named: Any) -> Iterator[Result]: ...

    @overload
    def predict(self, *inputs: Any, **named: Any) -> list[Result]: ...

    def predict(self, *inputs: Any, **named: Any) -> Any:
        """One result for each image or frame of one input, or of several in a list or any other iterable.

        An input is the path of an image, a folder or a video, a camera's number, a stream's URL, a file's bytes,
        an open file, a PIL image, an array [H, W, C] or a tensor [C, H, W]. `outline` and `register` take other inputs.

        `stream=True` gives an iterator in place of a list. `track=True` gives each object a `track_id`. Arrays and
        tensors are RGB, unless `bgr=True` says that they are in OpenCV's order.
        """
        return self.predictor.results(*inputs, **named)

    def evaluate(
        self, data: str | Path, split: str | None = None, batch_size: int | None = None, **flags: Any
    ) -> dict[str, Any]:
        """The metrics of a whole split: `val` by default, or all of a folder that has no splits."""
        require_full_foveal("foveal eval")
        from foveal.workflows.evaluate import evaluate

        predictor, checked = self._under(self._spec.eval_flags, flags)
        return evaluate(predictor, self.path, Path(data), split, batch_size, checked)

    def write_predictions(
        self, inputs: Inputs, out: str | Path, draw: bool = False, *, share: tuple[int, int] = (0, 1), **flags: Any
    ) -> int:
        """Do what `foveal predict` does with these flags. Returns for how many inputs.

        Processes divide the inputs if each gives its rank and their number as its `share`.
        """
        rank, processes = share
        if not 0 <= rank < processes:
            raise UsageError(f"A process cannot have the rank {rank} among {processes}. Ranks count from 0.")
        predictor, checked = self._under(self._spec.predict_flags, flags)
        made_by = repr([__version__, self._digest, predictor.description, predictor.options, checked])
        job = Job(self._digest and digest_of(made_by.encode()), rank, processes)
        return predictor.write(inputs, Path(out), draw, checked, job)

    def serve(self, **flags: Any) -> None:
        """Do what `foveal serve` does with these flags, until Ctrl-C or SIGTERM."""
        from foveal.workflows.serve import serve

        options = {name: flags.pop(name) for name in served_options() if name in flags}
        predictor, _ = self._under(type(self.predictor.options), options)
        reload = (lambda: _of_file(self.path, self._device).network) if _is_exported(self.path) else None
        serve(predictor, ServeConfig.from_values(flags), reload)

    @property
    def _spec(self) -> TaskSpec:
        return TASKS[self.predictor.description.task]

    def _under(self, allowed: type[Settings], flags: dict[str, Any]) -> tuple[Predictor[Any, Any], Settings]:
        """The predictor with those of a command's `flags` that are its options, and all of them once checked."""
        for name, value in flags.items():
            if name not in allowed.declared():
                flag = ("--no-" if value is False else "--") + name.replace("_", "-")
                raise UsageError(f"{flag} is not for this run's task. See the command's --help.")
        options = {name: flags[name] for name in flags.keys() & self.predictor.options.declared()}
        return self.predictor.with_options(**options), allowed(**flags)

    def __getattr__(self, name: str) -> Any:
        if name == "predictor" or name not in self.predictor.options.declared():
            raise AttributeError(f"This model has no attribute {name!r}.")
        return getattr(self.predictor.options, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("path", "_device", "_digest", "predictor"):
            if name not in self.predictor.options.declared():
                raise AttributeError(f"This model has no option {name!r}.")
            name, value = "predictor", self.predictor.with_options(**{name: value})
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.predictor.options.declared()]


class OutlineModel(Model[list["Outline"]]):
    predictor: "OutlinePredictor"

    def outline(self, image: "ImageSource", box_xywh: "ArrayLike", fixed: "ArrayLike" = ()) -> "Outline":
        """The polygon of the object in a box. It keeps the vertices `fixed` [K, 2] and redraws the rest."""
        return self.predictor.outlines(image, [box_xywh], fixed)[0]


class SamModel(OutlineModel):
    def evaluate(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError("SAM only predicts. To score an outline model, name a run of foveal train outline.")


class RegisterModel(Model["Registration"]):
    predictor: "RegisterPredictor"

    def register(self, source: "CloudSource", target: "CloudSource") -> "Registration":
        """Each cloud is a path, or an array [N, 3]."""
        return self.predictor.results([(source, target)])[0]


def load(path: Path, device: str) -> Model[Any]:
    if _is_sam(path):
        require_full_foveal("SAM")
        from foveal.tasks.outline.sam import SamPredictor

        return SamModel(path, SamPredictor.pretrained(device))
    if not _is_exported(path):
        RunFolder(path).read_description()  # a wrong path is said to be that
        require_full_foveal(f"{path} is a run folder, which")
    weights = path if _is_exported(path) else RunFolder(path).best
    before = state_of(weights) if weights.is_file() else None
    predictor = _of_file(path, device) if _is_exported(path) else predictor_of_run(path, device)
    kinds: dict[str, type[Model[Any]]] = {"outline": OutlineModel, "register": RegisterModel}
    digest = _digest_of_weights(weights, predictor.network)
    is_unchanged = state_of(weights) == before  # a run that is still training replaces the file
    return kinds.get(predictor.description.task, Model)(path, predictor, device, digest if is_unchanged else None)


def _digest_of_weights(path: Path, network: Any) -> str:
    if _is_exported(path) and checksums.KEY in network.metadata:  # it has just been checked
        return network.metadata[checksums.KEY]
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def names_images(path: Path, is_alone: bool) -> bool:
    """Whether the first argument of `predict` is an input, and no model. A model would have inputs after it."""
    if _is_sam(path) or _is_run(path) or _is_exported(path):
        return False
    return is_alone or path.suffix.lower() in IMAGE_SUFFIXES or (path.is_dir() and any(walk(path, IMAGE_SUFFIXES)))


def _is_sam(path: Path) -> bool:
    return path.as_posix().lower() in _SAM_NAMES and not _is_run(path)


def _is_exported(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def _is_run(path: Path) -> bool:
    return RunFolder(path).description.is_file()


def predictor_of_run(run: Path, device: str, task: str | None = None) -> Any:
    """A run's predictor, from just `model.json` and `model.safetensors`. With `task`, any other is refused."""
    from foveal.engine.hardware import choose_device
    from foveal.recipe.trained import trained_predictor

    stored = RunFolder(run).read_description()
    if task and stored.get("task") != task:
        raise UsageError(f"{run} holds a model for {stored.get('task')}. Name a run of foveal train {task}.")
    return trained_predictor(_spec_of(run, stored), run, choose_device(device))


def _of_file(path: Path, device: str) -> Predictor[Any, Any]:
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name a run, or a file that foveal export wrote.")
    require_packages("onnxruntime")
    from foveal.predict.onnx import OnnxFile

    file = OnnxFile(path, device)
    predictor = _spec_of(path, file.metadata).predictor.load()
    return predictor.of(file, predictor.described(file.metadata, path))


def _spec_of(path: Path, stored: dict[str, Any]) -> TaskSpec:
    if stored.get("task") not in TASKS:
        raise UsageError(
            f"{path} trains {stored.get('task')}, which is not built in. Build its model, "
            f"and load {path / 'model.safetensors'} into it with safetensors."
        )
    return TASKS[stored["task"]]


def require_packages(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UsageError(f"ONNX files need {' and '.join(missing)}. Install them: pip install 'foveal[export]'")
