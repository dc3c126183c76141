"""From a request's body to one image file that is within the limits. No pixel is decoded here."""

import email.message
import io
import math
import re
from pathlib import Path

from PIL.PngImagePlugin import PngImageFile
from starlette.exceptions import HTTPException

from foveal.base.contrast import Contrast
from foveal.base.errors import counted
from foveal.base.images import MAX_PIXELS, UnreadableImage, opened
from foveal.base.samples import DeepImage

LONGEST_SIDE = 65_535
"""JPEG's own limit. A longer thread of pixels would be widened to the network's grid, into thousands of tiles."""
_PNG = b"\x89PNG\r\n\x1a\n"
_STARTS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": re.escape(_PNG),
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF....WEBP",
    "BMP": rb"BM",
    "GIF": rb"GIF8[79]a",
    "AVIF, HEIC": rb"....ftyp(?:avi[fs]|hei[cx]|hevc|m[is]f1)",
    "JPEG 2000": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "PNM": rb"P[1-6]\s",
    "DICOM": rb".{128}DICM",
}
"""The formats that `predict` looks for in a folder. Pillow knows more, and hands one of them to Ghostscript."""
_KNOWN_START = re.compile(b"|".join(_STARTS.values()), re.DOTALL)
_HOW_TO_SEND = "Send an image file's own bytes, as curl --data-binary @photo.jpg does."
_NAME = Path("upload")


def file_in(body: bytes, content_type: str) -> bytes:
    """The body itself, whatever type it claims, or the one part of a multipart form."""
    if not content_type.lower().startswith("multipart/form-data"):
        return body
    header = email.message.Message()
    header["content-type"] = content_type
    boundary = b"\r\n--" + header.get_boundary("").encode(errors="replace")
    match (b"\r\n" + body).split(boundary, 2):
        case [_, part, end] if end.startswith(b"--") and header.get_boundary():
            return part.partition(b"\r\n\r\n")[2]
    raise HTTPException(400, "A form must have just one part, which is the image file. Options go in the query.")


def checked(content: bytes, page: int | None, contrast: Contrast, most_pixels: int, scale: float = 1) -> bytes:
    """The file, or that `page` of a stack as a file. It must also be within the limits when enlarged by `scale`."""
    if not content:
        raise HTTPException(400, f"The body is empty. {_HOW_TO_SEND}")
    if not _KNOWN_START.match(content):
        raise HTTPException(415, f"The body is no image in a known format: {', '.join(_STARTS)}. {_HOW_TO_SEND}")
    if content.startswith(_PNG):  # `opened` would decode a deep one, in search of its orientation
        require_small(PngImageFile(io.BytesIO(content)).size, 1, most_pixels, scale)
        _require_page(page, 1)
        return content
    try:
        with opened(_NAME, content) as stored:
            pages, bands = (stored.pages, stored.bands) if isinstance(stored, DeepImage) else (1, 1)
            if contrast.guesses or pages * bands == contrast.count:  # the file is one image, as `pages_of` decides
                pages, bands = 1, pages * bands
            require_small(stored.size, bands, most_pixels, scale)
            _require_page(page, pages)
            return stored.page_as_tiff(page - 1) if page and pages > 1 and isinstance(stored, DeepImage) else content
    except UnreadableImage as error:
        if f"{MAX_PIXELS:,}" not in error.cause:
            raise
        raise HTTPException(413, f"The image has over {most_pixels:,} pixels, which is the limit. Shrink it.") from None


def exceeded_limit(size: tuple[int, int], bands: int, most_pixels: int, scale: float) -> str | None:
    """The limit that an image exceeds at this `scale`, in words. An image of many bands counts once for every four."""
    if max(size) * scale > LONGEST_SIDE:
        return f"{LONGEST_SIDE:,} pixels a side"
    if math.prod(size) * scale**2 * math.ceil(bands / 4) > most_pixels:
        return f"{most_pixels:,} pixels" + (" of up to four bands" if bands > 4 else "")
    return None


def require_small(size: tuple[int, int], bands: int, most_pixels: int, scale: float) -> None:
    if not (limit := exceeded_limit(size, bands, most_pixels, scale)):
        return
    enlarged = f", before a scale of {scale:g}" if scale > 1 else ""
    problem = f"The image has {size[0]:,}×{size[1]:,} pixels{enlarged}, and the limit is {limit}."
    raise HTTPException(413, f"{problem} Shrink it, or cut it into tiles.")


def _require_page(page: int | None, pages: int) -> None:
    if (page is None and pages > 1) or (page or 1) > pages:
        raise HTTPException(422, f"The file has {counted(pages, 'page')}. Name one in the query, as in ?page=1.")
