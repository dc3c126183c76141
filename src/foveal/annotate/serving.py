"""`foveal annotate`: open the labels, take a port, and serve until Ctrl-C."""

import contextlib
import re
import secrets
import shlex
import signal
import socket
import threading
import webbrowser
from pathlib import Path

import uvicorn

from foveal.annotate.assistant import Assistant
from foveal.annotate.config import PORT, AnnotateConfig
from foveal.annotate.guard import Guard, is_loopback
from foveal.annotate.project import open_project, places
from foveal.annotate.routes import Routes
from foveal.annotate.version_index import is_untrained
from foveal.base.errors import UsageError, counted
from foveal.engine.folder import RunFolder, shown
from foveal.report.reporter import Reporter


def serve(images: Path, config: AnnotateConfig) -> None:
    if config.token is not None and not re.fullmatch(r"[\w.~-]{8,}", config.token, re.ASCII):
        raise UsageError("--token is 8 or more letters, digits and -_.~ so that it fits in an address.")
    token = config.token or (None if is_loopback(config.host) else secrets.token_urlsafe(24))
    folder, source = places(images, config)
    with contextlib.ExitStack() as stack:
        reporter = stack.enter_context(Reporter())
        stack.enter_context(RunFolder(folder, flag="--labels").locked())
        listener = stack.enter_context(_listening(config))
        photos, store = open_project(images, folder, source, config.review, reporter)
        stack.callback(store.close)
        assistant = stack.enter_context(contextlib.closing(Assistant(photos, store, config, reporter)))

        port = listener.getsockname()[1]
        host = {"0.0.0.0": socket.gethostname(), "::": socket.gethostname()}.get(config.host, config.host)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/{f'?token={token}' if token else ''}"
        reporter.note(f"{counted(len(photos.names), 'image')}. Labels are kept in {shown(folder)}")
        reporter.note(f"Train on them with: foveal train instances {shlex.quote(shown(folder))} --out RUN")
        reporter.note(f"Open {url} and stop with Ctrl-C.", "bold")
        if config.browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

        application = Guard(Routes(photos, store, assistant).application(), token, f"foveal-{port}")
        settings = uvicorn.Config(
            application, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=5
        )
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has stopped, which must leave time for the model to be saved.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(settings).run([listener])
        model = assistant.versions.folder
        state = "is not trained yet" if is_untrained(model.path) else f"is the run {model.quoted}"
        reporter.note(f"Stopping. The labels are saved, and the model {state}.")


def _listening(config: AnnotateConfig) -> socket.socket:
    """The same port as last time if it can be, since a browser keeps unsent edits by the address."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    for port in range(PORT, PORT + 20) if config.port is None else [config.port]:
        try:
            listener = socket.create_server((config.host, port), family=family)
        except OSError as error:
            failure = error
        else:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small replies wait 40 ms for an ACK
            return listener
    raise UsageError(
        f"{config.host}, port {port}, cannot be listened on: {failure.strerror}. Pass another --port or --host."
    )
