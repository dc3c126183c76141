"""The HTTP routes. Each is a plain function that runs on a thread, and docs/annotate.md lists them."""

import itertools
import json
import sqlite3
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from foveal.annotate.assistant import Assistant
from foveal.annotate.classes import checked_colour, checked_name, colour_of
from foveal.annotate.image_folder import ImageFolder, NoSuchImage
from foveal.annotate.sheets import is_number, sheet_from
from foveal.base.errors import UsageError, some
from foveal.base.files import as_json
from foveal.base.images import UnreadableImage
from foveal.datasets.convert import WRITERS, write_as
from foveal.datasets.formats import annotated
from foveal.datasets.store import Outdated, Store, StoredLabels
from foveal.tasks.outline.config import DETAIL
from foveal.tasks.outline.outliner import fixed_vertices

LARGEST_BODY = 16 << 20
_PAGE = Path(__file__).with_name("page")
_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

Fields = dict[str, Any]
"""A request's query, and over it the keys of its JSON body."""


@dataclass
class Routes:
    photos: ImageFolder
    store: Store
    assistant: Assistant
    _exporting: threading.Lock = field(default_factory=threading.Lock)

    def application(self) -> Starlette:
        table = {
            "GET /api/project": self.project,
            "GET /api/images": self.images,
            "GET /api/image": self.image,
            "GET /api/labels": self.labels,
            "PUT /api/labels": self.save,
            "PUT /api/place": self.place,
            "POST /api/classes": self.put_class,
            "POST /api/outline": self.outline,
            "GET /api/learning": self.learning,
            "POST /api/learning": self.steer,
            "POST /api/export": self.export,
        }
        project = self.store.get("id")
        routes = [
            Route(key.split()[1], _endpoint(each, project), methods=key.split()[:1]) for key, each in table.items()
        ]
        files = {"/": _PAGE / "index.html"} | {f"/page/{path.name}": path for path in _PAGE.iterdir()}
        routes += [Route(url, FileEndpoint(path)) for url, path in files.items() if path.suffix in _MEDIA]
        return Starlette(routes=routes, exception_handlers={HTTPException: _as_error})

    def project(self, _: Fields) -> Fields:
        places = {"images": str(self.photos.root), "labels": str(self.store.path.parent)}
        return {"id": self.store.get("id"), **places, "classes": self.store.classes(), "place": self.store.get("place")}

    def images(self, _: Fields) -> Fields:
        return {"names": self.photos.names, "marks": self.store.marks(), "broken": dict(self.photos.broken)}

    def image(self, fields: Fields) -> Response:
        side = fields.get("side", "0")
        if not (side.isascii() and side.isdecimal() and len(side) < 7):
            raise UsageError('"side" is a whole number of pixels.')
        return Response(self.photos.picture(_name(fields), int(side)), media_type="image/jpeg")

    def labels(self, fields: Fields) -> Fields:
        size, sheet = self.photos.size(name := _name(fields)), self.store.labels(name)
        self.assistant.look_at(name)
        resized = {"labelled_at": sheet.size} if sheet.objects and sheet.size != size else {}
        return _as_fields(sheet) | {"width": size[0], "height": size[1]} | resized

    def save(self, fields: Fields) -> Fields:
        sheet = sheet_from(fields, self.photos.size(name := _name(fields)), self.store.class_ids())
        revision = self.store.save(name, sheet)
        self.assistant.trainer.wake()
        return {"revision": revision}

    def place(self, fields: Fields) -> Fields:
        self.photos.path(name := _name(fields))
        self.store.set("place", name)
        threading.Thread(target=self.photos.warm, args=[name], daemon=True).start()
        return {}

    def put_class(self, fields: Fields) -> Fields:
        classes = self.store.classes()
        old: Fields = next(
            (each for each in classes if each["id"] == fields.get("id")), {"colour": colour_of(len(classes))}
        )
        if "id" in fields and "id" not in old:
            raise UsageError(f"There is no class {fields['id']!r}.")
        new = old | fields
        if fields.get("remove") is True and "id" in old:
            self.store.remove_class(number := old["id"])
        else:
            number = self.store.put_class(old.get("id"), checked_name(new.get("name")), checked_colour(new["colour"]))
        return {"classes": self.store.classes(), "id": number}

    def outline(self, fields: Fields) -> Fields:
        if not is_number(detail := fields.get("detail", DETAIL)) or not 0 <= detail <= 1:
            raise UsageError('"detail" is a number from 0 to 1.')
        return self.assistant.outline(_name(fields), fields.get("box"), fixed_vertices(fields.get("fixed", ())), detail)

    def learning(self, _: Fields) -> Fields:
        return self.assistant.status()

    def steer(self, fields: Fields) -> Fields:
        if "version" in fields:
            self.assistant.go_back(fields["version"])
        elif isinstance(fields.get("paused"), bool):
            self.assistant.pause(fields["paused"])
        else:
            raise UsageError('Give "paused" as true or false, or the "version" to go back to.')
        return self.assistant.status()

    def export(self, fields: Fields) -> Fields:
        if (to := fields.get("format")) not in list(WRITERS):
            raise UsageError(f'"format" is one of {some(WRITERS)}.')
        with self._exporting:
            folders = (self.store.path.parent / "exports" / f"{to}-{number}" for number in itertools.count(1))
            out = next(folder for folder in folders if not folder.exists())
            labelled = annotated.read(self.store, only_done=fields.get("unfinished") is not True, to=to)
            findings = write_as(labelled, str(to), out)
        return {"folder": str(out), "images": findings.facts["images"], "notes": findings.notes + findings.warnings}


class FileEndpoint:
    def __init__(self, path: Path) -> None:
        self.path = path

    async def __call__(self, *connection: Any) -> None:
        # The type is given, since Windows's own table may call a script plain text.
        await FileResponse(self.path, media_type=_MEDIA[self.path.suffix])(*connection)


def _name(fields: Fields) -> str:
    if not isinstance(name := fields.get("name"), str):
        raise UsageError('"name" is the path of an image below the folder, as /api/images lists it.')
    return name


def _as_fields(sheet: StoredLabels) -> Fields:
    return {"revision": sheet.revision, "done": sheet.done, "objects": sheet.objects}


def _endpoint(handler: Callable[[Fields], Any], project: str) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        fields = dict(request.query_params) | (await _body(request) if request.method in ("PUT", "POST") else {})
        if fields.get("project", project) != project:
            raise HTTPException(412, "The server now keeps other labels than this page was opened on.")
        try:
            result = await run_in_threadpool(handler, fields)
        except Outdated as clash:
            return _json({"error": "These labels were changed elsewhere.", **_as_fields(clash.current)}, 409)
        except (NoSuchImage, UsageError) as error:
            status = 404 if isinstance(error, NoSuchImage) else 422 if isinstance(error, UnreadableImage) else 400
            return _json({"error": str(error)}, status)
        except (sqlite3.OperationalError, OSError) as error:
            return _json({"error": f"The disk cannot be read or written: {error}."}, 503)
        return result if isinstance(result, Response) else _json(result)

    return endpoint


async def _body(request: Request) -> Fields:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the Content-Type application/json.")
    too_large, content = HTTPException(413, f"A request may have up to {LARGEST_BODY >> 20} MB."), bytearray()
    if int(request.headers.get("content-length", "0")) > LARGEST_BODY:
        raise too_large
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > LARGEST_BODY:
                raise too_large
        body = json.loads(content)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise HTTPException(400, "The body is not valid JSON.") from error
    if not isinstance(body, dict):
        raise HTTPException(400, "The body is not a JSON object.")
    return body


def _json(value: Any, status: int = 200) -> Response:
    return Response(as_json(value, ascii_only=True), status, media_type="application/json")


def _as_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _json({"error": error.detail}, error.status_code)
