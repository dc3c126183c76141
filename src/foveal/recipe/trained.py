"""A run's best model as a predictor, from just its `model.json` and `model.safetensors`."""

from pathlib import Path
from typing import Any

import torch

from foveal.base.errors import UsageError
from foveal.engine.folder import RunFolder
from foveal.engine.weights import read_weights
from foveal.nn.inference import TorchNetwork
from foveal.recipe.spec import TaskSpec


def trained_predictor(spec: TaskSpec, run: Path, device: torch.device) -> Any:
    folder = RunFolder(run)
    description = spec.predictor.load().described(folder.read_description(), folder.description)
    classes = [len(description.classes)] if spec.has_classes else []
    try:
        with torch.random.fork_rng(devices=[]):  # its first weights are random, and the generator is the program's
            module = spec.network.load()(description.architecture, *classes)
        module.load_state_dict(read_weights(folder.best))
    except (KeyError, RuntimeError) as error:
        raise UsageError(
            f"{folder.description} does not describe {folder.best}: {str(error)[:200]}\nCopy both files from one run."
        ) from error
    module.to(device).eval().requires_grad_(False)
    return spec.predictor.load().of(TorchNetwork(module), description)
