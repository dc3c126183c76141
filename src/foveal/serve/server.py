"""`foveal serve`: take a port, and answer with a predictor until a signal."""

import contextlib
import os
from typing import Any

from foveal.base.errors import counted
from foveal.predict.predictor import Predictor
from foveal.report.reporter import Reporter
from foveal.serve import hosting
from foveal.serve.config import TOKEN_VARIABLE, ServeConfig
from foveal.serve.guard import token_for
from foveal.serve.routes import Routes


def serve(predictor: Predictor[Any, Any], workers: int, config: ServeConfig) -> None:
    given = os.environ.get(TOKEN_VARIABLE) if config.token is None else config.token
    token = token_for(config.host, given, TOKEN_VARIABLE if config.token is None else "--token")
    with (
        Reporter() as reporter,
        hosting.stopping_on_sigterm(),
        hosting.listening(config.host, [config.port]) as listener,
        contextlib.closing(Routes(predictor, config, workers, has_token=bool(token))) as routes,
        contextlib.suppress(KeyboardInterrupt),  # a signal may come before uvicorn listens for it
    ):
        # The operator's own token outlives this process, so it stays out of the log.
        address = hosting.address_of(listener, config.host, "YOUR_TOKEN" if given else token)
        reporter.note(f"Open {address} and stop with Ctrl-C.", "bold")
        limits = f"{config.max_megabytes:g} MB and {config.max_megapixels:g} megapixels"
        task = predictor.description.task
        reporter.note(f"POST /predict takes an image of up to {limits}: {task}, on {counted(workers, 'worker')}.")
        hosting.run(routes.application(), listener, token)
