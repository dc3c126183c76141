"""`foveal annotate`: open the labels, take a port, and serve until Ctrl-C."""

import contextlib
import hmac
import ipaddress
import re
import secrets
import shlex
import signal
import socket
import threading
import webbrowser
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from foveal.annotate.assistant import Assistant
from foveal.annotate.config import PORT, AnnotateConfig
from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.importing import import_labels
from foveal.annotate.routes import Routes, refusal
from foveal.annotate.version_index import is_untrained
from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import children
from foveal.datasets import Need
from foveal.datasets import store as stores
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.reader import NoLabels, read_labelled
from foveal.datasets.store import Store
from foveal.engine.folder import RunFolder, shown
from foveal.report.reporter import Reporter

_HEADERS = [
    ("content-security-policy", "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-cache"),
]


def serve(images: Path, config: AnnotateConfig) -> None:
    if config.token is not None and not re.fullmatch(r"[\w.~-]{8,}", config.token, re.ASCII):
        raise UsageError("--token is 8 or more letters, digits and -_.~ so that it fits in an address.")
    token = config.token or (None if _is_loopback(config.host) else secrets.token_urlsafe(24))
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

        application = _Guard(Routes(photos, store, assistant).application(), token, f"foveal-{port}")
        settings = uvicorn.Config(
            application, headers=_HEADERS, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=5
        )
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again once it has stopped, which must leave time for the model to be saved.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(settings).run([listener])
        model = assistant.versions.folder
        state = "is not trained yet" if is_untrained(model.path) else f"is the run {model.quoted}"
        reporter.note(f"Stopping. The labels are saved, and the model {state}.")


def places(images: Path, config: AnnotateConfig) -> tuple[Path, Path | None]:
    """Choose the store's folder and the labels to import. Labels in another format are never written to."""
    if not images.is_dir():
        raise UsageError(f"{images} is not a folder. Name the folder that holds the images.")
    source = Path(config.import_from) if config.import_from else None
    if config.labels is None:
        return images.with_name(f"{images.name}-labels") if images.name else images / "labels", source
    given = Path(config.labels)
    if given.name == stores.FILE:
        return given.parent, source
    if not given.exists() and given.suffix.lower() in (".json", ".xml", ".yaml", ".yml"):
        raise UsageError(f"--labels {given} does not exist. Name labels to correct, or a folder to keep new ones in.")
    if not given.exists() or (given.is_dir() and (stores.is_store(given / stores.FILE) or not children(given))):
        return given, source
    if source:
        raise UsageError(f"--labels {given} holds other files. With --import-from, name a new folder.")
    return given.with_name(f"{given.stem if given.is_file() else given.name}-corrected"), given


def open_project(
    images: Path, folder: Path, source: Path | None, review: bool, reporter: Reporter
) -> tuple[ImageFolder, Store]:
    path = folder / stores.FILE
    store = Store(path, images) if path.exists() else None
    is_new = not store or not store.classes()
    photos = ImageFolder(images, folder, has_masks=bool(store and store.get("has_masks")))
    labelled_names = store.marks().keys() if store else set()
    missing = sorted(labelled_names - set(photos.names))
    is_elsewhere = store and store.images.resolve() != images.resolve()
    if store and is_elsewhere and labelled_names and (store.images.is_dir() or len(missing) == len(labelled_names)):
        raise UsageError(f"{folder} holds the labels of {store.images}, not of {images}. Pass another --labels.")

    labelled = _labels_to_import(photos, source, is_new, reporter)
    store = store or Store(path, images)
    if labelled:
        import_labels(labelled, photos, store, review, reporter)
        if any(each.is_relative_to(images) for image in labelled.images for each in image.files[1:]):
            store.set("has_masks", True)
            photos = ImageFolder(images, folder, has_masks=True)
    if not store.classes():
        store.put_class(1, "object")

    store.point_at(images)
    if missing:
        reporter.warn(f"Labelled images are gone, and their labels are kept: {some(missing)}.")
    if photos.unnameable:
        reporter.warn(f"Left out, since their names are not valid Unicode: {counted(photos.unnameable, 'image')}.")
    return photos, store


def _labels_to_import(photos: ImageFolder, source: Path | None, is_new: bool, reporter: Reporter) -> LabelledSet | None:
    """Read `source`. Without one, a new project takes the labels that the folder of images holds itself."""
    if source:
        return read_labelled(source, images=[photos.root / name for name in photos.names], need=Need.MASKS)
    if not (is_new and photos.may_hold_labels):
        return None
    try:
        return read_labelled(photos.root, need=Need.MASKS)
    except NoLabels:
        return None
    except UsageError as error:
        reporter.warn(f"The labels among the images are not imported. {error}")
        return None


def _listening(config: AnnotateConfig) -> socket.socket:
    """Take the same port as last time if it is free, since a browser keeps unsent edits by the address."""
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


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class _Guard:
    """Decides which requests reach the annotator. Any page that the user has open can send some to a local port."""

    app: ASGIApp
    token: str | None
    cookie: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._answer(Request(scope)) or self.app)(scope, receive, send)

    def _answer(self, request: Request) -> Response | None:
        """Refuse or redirect a request, or return None to let it through."""
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        # Another site's name can be made to resolve to this machine, but its requests still carry that name.
        if not self.token and not _is_loopback(_name_in(host)):
            return refusal(403, "The Host header is not a loopback address. Open the address that was printed.")
        is_foreign = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if (origin is not None and origin.partition("://")[2] != host) or (is_foreign and request.scope["path"] != "/"):
            return refusal(403, "Requests from other sites are refused.")
        if not self.token:
            return None
        if request.scope["path"] == "/" and self._is_token(request.query_params.get("token")):
            response = RedirectResponse("/", 303)  # which takes the token out of the address bar
            response.set_cookie(self.cookie, self.token, httponly=True, samesite="lax")
            return response
        brought = request.cookies.get(self.cookie), request.headers.get("authorization", "").removeprefix("Bearer ")
        if not any(map(self._is_token, brought)):
            return refusal(401, "The token is missing or wrong. Open the address that was printed.")
        return None

    def _is_token(self, given: str | None) -> bool:
        return hmac.compare_digest((given or "").encode(errors="replace"), (self.token or "").encode())


def _name_in(host: str) -> str:
    try:
        return "" if "@" in host or "/" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
