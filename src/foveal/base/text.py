"""Text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from foveal.base.errors import UsageError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, with `\\n` line ends and no byte-order mark."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    for encoding in _likely_encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        # Old Windows tools end a file with Ctrl-Z.
        return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")
    raise UsageError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def _likely_encodings(raw: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return [encoding]
    if b"\0" in raw[:2]:
        return ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    return ["utf-8", "cp1252"]
