"""Users' text files, which must be UTF-8. A guess at any other encoding could garble names without a word."""

from pathlib import Path

from foveal.base.errors import UsageError

_CTRL_Z = "\x1a"  # old Windows tools end a file with it


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with `\\n` line ends and no byte-order mark."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    if "\0" in text:  # UTF-16 without its mark is valid UTF-8
        raise not_utf8(path)
    return text.rstrip(_CTRL_Z)


def not_utf8(path: Path) -> UsageError:
    return UsageError(f'{path} is not UTF-8 text. Save it as UTF-8; in Excel, choose Save As and the type "CSV UTF-8".')
