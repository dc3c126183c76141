"""The kinds of image file that are not read, by name, so that a message can tell them from damaged ones."""

from collections.abc import Callable, Iterable
from pathlib import Path

from foveal.base.errors import some
from foveal.base.grouping import grouped

_SUFFIXES = {
    "camera RAW": ".arw .cr2 .cr3 .dng .nef .orf .pef .raf .rw2",
    "NIfTI": ".nii .nii.gz",
    "NRRD": ".nrrd",
    "MetaImage": ".mha .mhd",
    "MRC": ".mrc",
    "Zeiss CZI": ".czi",
    "Nikon ND2": ".nd2",
    "Leica LIF": ".lif",
    "Olympus": ".oib .oir .vsi",
    "Gatan": ".dm3 .dm4",
    "whole-slide": ".mrxs .ndpi .scn .svs",
    "FITS": ".fit .fits",
    "NetCDF": ".nc",
    "ENVI": ".bil .bip .bsq",
    "ECW or MrSID": ".ecw .sid",
    "NumPy": ".npy",
    "OpenEXR": ".exr",
    "JPEG XL": ".jxl",
    "SVG": ".svg",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
UNREAD_SUFFIXES = frozenset(suffix[suffix.rfind(".") :] for suffix in _KINDS)
FIX = "export it as TIFF or PNG"


def unread_kind(path: Path) -> str | None:
    suffixes = [suffix.lower() for suffix in path.suffixes]
    return _KINDS.get("".join(suffixes[-2:])) or _KINDS.get("".join(suffixes[-1:]))


def unread_files(paths: Iterable[Path], listed: Callable[[Iterable[str], int], str] = some) -> str:
    """A sentence that counts and names those of `paths` that are of such kinds, or nothing if none is."""
    kinds = [
        f"{len(files):,} {kind} ({listed((path.name for path in files), 3)})"
        for kind, files in grouped(paths, unread_kind).items()
        if kind
    ]
    return f"Files of kinds that foveal does not read: {'; '.join(kinds)}. Export them as TIFF or PNG." if kinds else ""
