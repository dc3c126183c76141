"""What every server reads and writes alike: a body up to a limit, JSON, refusals and the files of a page."""

from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from foveal.base.files import as_json

_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


async def chunks_of(request: Request, most_bytes: int, too_large: str) -> AsyncIterator[bytes]:
    """The body as it arrives. One that is too large gets 413 with that message, if possible before any is read."""
    if int(request.headers.get("content-length", "0")) > most_bytes:
        raise HTTPException(413, too_large)
    arrived = 0
    try:
        async for chunk in request.stream():
            arrived += len(chunk)
            if arrived > most_bytes:
                raise HTTPException(413, too_large)
            yield chunk
    except ClientDisconnect:
        raise HTTPException(400, "The body is cut short.") from None


def json_response(value: Any, status: int = 200) -> Response:
    return Response(as_json(value, ascii_only=True), status, media_type="application/json")


def refusal(status: int, message: str, **more: Any) -> Response:
    return json_response({"error": message, **more}, status)


async def as_refusal(_: Request, error: Exception) -> Response:
    """Starlette's handler for an `HTTPException`."""
    assert isinstance(error, HTTPException)
    response = refusal(error.status_code, error.detail)
    response.headers.update(error.headers or {})
    return response


def page_routes(folder: Path) -> list[Route]:
    """The folder's `index.html` at `/`, and its files below `/page/`."""
    files = {"/": folder / "index.html"} | {f"/page/{path.name}": path for path in folder.iterdir()}
    return [Route(url, partial(_page_file, path)) for url, path in files.items() if path.suffix in _MEDIA]


def _page_file(path: Path, _: Request) -> Response:
    return FileResponse(path, media_type=_MEDIA[path.suffix])  # Windows's own table may call a script plain text
