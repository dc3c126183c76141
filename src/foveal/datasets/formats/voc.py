"""Pascal VOC: photos in JPEGImages, with masks in SegmentationClass and SegmentationObject."""

from pathlib import Path

from foveal.datasets.dataset import LabelledSet
from foveal.datasets.formats.masks import MaskFiles, read_files
from foveal.datasets.parsing.class_table import ClassTable, find_table
from foveal.datasets.parsing.layout import Role
from foveal.datasets.parsing.source import Source

# The first of each that exists is read. Older LabelMe exports keep their images in the folders with PNG.
_CLASS_FOLDERS = ("segmentationclass", "segmentationclasspng", "segmentationclassaug")
_OBJECT_FOLDERS = ("segmentationobject", "segmentationobjectpng")
_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
)


def find(source: Source) -> list[Path]:
    return _inside(source, _CLASS_FOLDERS) + _inside(source, _OBJECT_FOLDERS)


def read(source: Source, _: list[Path]) -> LabelledSet:
    photos = _inside(source, ("jpegimages",)) or source.images_of(Role.PHOTOS)
    files = MaskFiles(photos, _inside(source, _CLASS_FOLDERS), _inside(source, _OBJECT_FOLDERS))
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
