"""`foveal annotate`: open the labels, take a port, and serve until Ctrl-C."""

import contextlib
import shlex
import threading
import webbrowser
from pathlib import Path

from foveal.annotate.assistant import Assistant
from foveal.annotate.config import PORT, AnnotateConfig
from foveal.annotate.loop import Loop
from foveal.annotate.opening import open_project, places
from foveal.annotate.routes import Routes
from foveal.annotate.version_index import is_untrained
from foveal.annotate.video_frames import videos_of, write_frames
from foveal.base.errors import UsageError, counted
from foveal.engine.folder import RunFolder, shown
from foveal.report.reporter import Reporter
from foveal.serve import hosting
from foveal.serve.guard import token_for


def serve(data: Path, config: AnnotateConfig) -> None:
    token = token_for(config.host, config.token)
    # The same port as last time, if it is free, since a browser keeps unsent edits by the address.
    ports = range(PORT, PORT + 20) if config.port is None else [config.port]
    if not (videos := videos_of(data)) and config.frames:
        raise UsageError(f"--frames is for a video or a folder of nothing but videos, and {data} is neither.")
    where = places(data, config)
    folder = where.labels
    with contextlib.ExitStack() as stack:
        reporter = stack.enter_context(Reporter())
        stack.enter_context(RunFolder(folder, flag="--labels").locked())
        listener = stack.enter_context(hosting.listening(config.host, ports))
        if videos:
            where = where._replace(images=write_frames(data, videos, folder, config.frames, reporter))
        photos, store, suspects = open_project(where, config, reporter)
        stack.callback(store.close)
        assistant = stack.enter_context(contextlib.closing(Assistant(photos, store, config, reporter)))
        loop = stack.enter_context(contextlib.closing(Loop(photos, store, config, reporter)))

        url = hosting.address_of(listener, config.host, token)
        reporter.note(f"{counted(len(photos.names), 'image')}. Labels are kept in {shown(folder)}")
        if suspects:
            reporter.note(f"{counted(len(suspects.rows), 'suspect')} to review, from {shown(suspects.path)}")
        task = "TASK" if store.is_new else store.task
        reporter.note(f"Train on them with: foveal train {task} {shlex.quote(shown(folder))} --out RUN")
        reporter.note(f"Open {url} and stop with Ctrl-C.", "bold")
        if config.browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

        stack.enter_context(hosting.stopping_on_sigterm())  # which leaves time for the model to be saved
        hosting.run(Routes(photos, store, assistant, suspects).application(*loop.routes()), listener, token)
        model = assistant.model
        state = "is not trained yet" if is_untrained(model.path) else f"is the run {model.quoted}"
        outliner = f", and the model {state}" if store.task == "instances" else ""
        reporter.note(f"Stopping. The labels are saved{outliner}.")
