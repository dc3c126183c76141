"""`foveal eval`: a predictor's scores on a split of labelled data."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from foveal.base.errors import Findings, UsageError
from foveal.base.settings import Settings
from foveal.datasets.splits import History
from foveal.engine.checkpoints import read_history
from foveal.engine.evaluation import Evaluator
from foveal.engine.folder import RunFolder
from foveal.engine.hardware import Hardware
from foveal.engine.world import joined
from foveal.metrics.metric import Scores
from foveal.nn.inference import TorchNetwork
from foveal.predict.predictor import Description, Predictor
from foveal.recipe.scoring import Request, Scoring
from foveal.report.reporter import Reporter
from foveal.tasks import TASKS


def evaluate(
    predictor: Predictor[Any, Any], run: Path, data: Path, split: str | None, batch_size: int | None, flags: Settings
) -> Scores:
    """The scores of a split. Under `torchrun`, the processes share the samples out."""
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"--batch-size must be at least 1, not {batch_size}.")
    network = predictor.network
    hardware = Hardware(network.device) if isinstance(network, TorchNetwork) else Hardware()
    with joined(hardware.device) as world, Reporter(silent=not world.is_main) as reporter:
        scoring, findings = scoring_of(predictor, run, data, split, flags)
        reporter.tell(findings)
        evaluator = Evaluator(scoring, predictor, hardware, world, reporter, batch_size or predictor.batch_size)
        return evaluator.metrics(evaluator.counts(scoring.data))


def scoring_of(
    predictor: Predictor[Any, Any], run: Path, data: Path, split: str | None, flags: Settings, limit: int | None = None
) -> tuple[Scoring, Findings]:
    """The scoring of a split, or of a fixed sample of about `limit` from it, by the model that is stored at `run`."""
    warnings: list[str] = []
    history = history_of(predictor.description, run, warnings.append)
    spec = TASKS[predictor.description.task]
    request = Request(spec, predictor, history, data, split, limit, flags)
    scoring, findings = spec.scoring.load().requested(request)
    findings.warnings += warnings
    return scoring, findings


def history_of(description: Description[Any], run: Path, warn: Callable[[str], None]) -> History:
    """An exported file holds the digests of its run's images, and a run their thumbnails too."""
    if run.is_dir():
        return read_history(RunFolder(run), warn)
    return History.of_export(description.trained_on, description.held_out)
