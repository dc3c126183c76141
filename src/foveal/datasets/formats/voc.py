"""Pascal VOC: photos in JPEGImages, with masks in SegmentationClass and SegmentationObject."""

from pathlib import Path

from foveal.datasets import BOXED, Need
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.formats.masks import MaskFiles, read_files
from foveal.datasets.parsing.class_table import ClassTable, find_table
from foveal.datasets.parsing.layout import Role
from foveal.datasets.parsing.source import Source

# The first of each that exists is read. Older LabelMe exports keep their images in the folders with PNG.
_CLASS_FOLDERS = ("segmentationclass", "segmentationclasspng")
_MORE_CLASS_FOLDERS = ("segmentationclassaug",)
"""The masks that SBD adds for more images. They have no objects, and are coarser than Pascal's own."""
_OBJECT_FOLDERS = ("segmentationobject", "segmentationobjectpng")
_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)


def find(source: Source) -> list[Path]:
    return [path for each in (_CLASS_FOLDERS, _MORE_CLASS_FOLDERS, _OBJECT_FOLDERS) for path in _inside(source, each)]


def read(source: Source, _: list[Path]) -> LabelledSet:
    photos = _inside(source, ("jpegimages",)) or source.images_of(Role.PHOTOS)
    files = MaskFiles(photos, _inside(source, _CLASS_FOLDERS), _inside(source, _OBJECT_FOLDERS))
    own = {path.stem for path in files.semantic}
    more = [path for path in _inside(source, _MORE_CLASS_FOLDERS) if path.stem not in own]
    if more and not (own and files.instances and source.need in (Need.MASKS, *BOXED)):
        if own:
            source.note(
                f"Images with no mask of Pascal's own have that in {more[0].parent.name}. Objects are not read."
            )
        files = MaskFiles(photos, files.semantic + more, [] if own else files.instances)
    table = find_table(source)
    # Many data sets borrow the layout. Only Pascal's own, whose photos are named by year, has its classes.
    if not table and files.semantic and all(path.stem[:2] == "20" and path.stem[4:5] == "_" for path in photos):
        source.note("No classes.txt was found, so the classes are the 21 of Pascal VOC.")
        table = ClassTable(source.root / "classes.txt", _CLASSES.split())
    return read_files(source, "voc", files, table)


def _inside(source: Source, folders: tuple[str, ...]) -> list[Path]:
    for folder in folders:
        if found := [path for path in source.images if folder in map(str.lower, source.folders(path))]:
            return found
    return []
