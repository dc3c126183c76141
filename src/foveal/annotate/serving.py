"""`foveal annotate`: open the labels, take a port, and serve until Ctrl-C."""

import contextlib
import shlex
import threading
import webbrowser
from pathlib import Path

from foveal.annotate.assistant import Assistant
from foveal.annotate.config import PORT, AnnotateConfig
from foveal.annotate.image_folder import ImageFolder
from foveal.annotate.importing import import_labels
from foveal.annotate.loop import Loop
from foveal.annotate.routes import Routes
from foveal.annotate.version_index import is_untrained
from foveal.annotate.video_frames import videos_of, write_frames
from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import children
from foveal.datasets import Need
from foveal.datasets import store as stores
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.reader import NoLabels, read_labelled
from foveal.datasets.store import Store
from foveal.engine.folder import RunFolder, shown
from foveal.report.reporter import Reporter
from foveal.serve import hosting
from foveal.serve.guard import token_for


def serve(images: Path, config: AnnotateConfig) -> None:
    token = token_for(config.host, config.token)
    # The same port as last time, if it is free, since a browser keeps unsent edits by the address.
    ports = range(PORT, PORT + 20) if config.port is None else [config.port]
    if not (videos := videos_of(images)) and config.frames:
        raise UsageError(f"--frames is for a video or a folder of nothing but videos, and {images} is neither.")
    folder, source = places(images, config)
    with contextlib.ExitStack() as stack:
        reporter = stack.enter_context(Reporter())
        stack.enter_context(RunFolder(folder, flag="--labels").locked())
        listener = stack.enter_context(hosting.listening(config.host, ports))
        if videos:
            images = write_frames(images, videos, folder, config.frames, reporter)
        photos, store = open_project(images, folder, source, config, reporter)
        stack.callback(store.close)
        assistant = stack.enter_context(contextlib.closing(Assistant(photos, store, config, reporter)))
        loop = stack.enter_context(contextlib.closing(Loop(photos, store, config, reporter)))

        url = hosting.address_of(listener, config.host, token)
        reporter.note(f"{counted(len(photos.names), 'image')}. Labels are kept in {shown(folder)}")
        reporter.note(f"Train on them with: foveal train {store.task} {shlex.quote(shown(folder))} --out RUN")
        reporter.note(f"Open {url} and stop with Ctrl-C.", "bold")
        if config.browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

        stack.enter_context(hosting.stopping_on_sigterm())  # which leaves time for the model to be saved
        hosting.run(Routes(photos, store, assistant).application(*loop.routes()), listener, token)
        model = assistant.model
        state = "is not trained yet" if is_untrained(model.path) else f"is the run {model.quoted}"
        reporter.note(f"Stopping. The labels are saved, and the model {state}.")


def places(images: Path, config: AnnotateConfig) -> tuple[Path, Path | None]:
    """Choose the store's folder and the labels to import. Labels in another format are never written to."""
    if not images.is_dir() and not videos_of(images):
        raise UsageError(f"{images} is not a folder or a video. Name the folder that holds the images.")
    source = Path(config.import_from) if config.import_from else None
    if config.labels is None and not images.is_dir():  # a video's own folder is the user's data
        return Path.cwd() / f"{images.stem}-labels", source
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
    images: Path, folder: Path, source: Path | None, config: AnnotateConfig, reporter: Reporter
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
    if task := config.task or ((config.run or labelled) and store.is_new and "instances"):
        store.choose_task(task)
    if labelled:
        import_labels(labelled, photos, store, config.review, reporter)
        if any(each.is_relative_to(images) for image in labelled.images for each in image.files[1:]):
            store.set("has_masks", True)
            photos = ImageFolder(images, folder, has_masks=True)
    store.ensure_class()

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
