import numpy as np
import pytest
from pycocotools.coco import COCO

from foveal.base.errors import UsageError
from foveal.datasets import Need
from foveal.datasets.check import check_labelled
from foveal.datasets.reader import read_labelled


@pytest.mark.parametrize(
    ("folder", "format", "images", "objects"),
    [
        ("ade20k", "ade20k", 1, 24),
        ("cityscapes", "cityscapes", 1, 13),
        ("coco-labelme", "coco", 3, 12),
        ("coco-rle", "coco", 3, 55),
        ("coco-roboflow", "coco", 2, 8),
        ("cvat", "cvat", 2, 25),
        ("labelme", "labelme", 3, 12),
        ("labelme-embedded", "labelme", 1, 4),
        ("labelme-shapes", "labelme", 1, 8),
        ("via", "via", 2, 73),
        ("voc", "voc", 3, 12),
        ("yolo-seg", "yolo", 4, 7),
    ],
)
def test_real_exports_pass_the_check(real_data, folder, format, images, objects):
    findings = check_labelled(read_labelled(real_data("label-formats") / folder, need=Need.MASKS), Need.MASKS).findings
    splits = findings.facts["splits"].values()
    assert (findings.ok, findings.facts["format"]) == (True, format)
    assert (sum(each["images"] for each in splits), sum(each["objects"] for each in splits)) == (
        images,
        objects,
    )


def test_a_real_export_of_boxes_says_so(real_data):
    with pytest.raises(UsageError, match="boxes and no masks"):
        read_labelled(real_data("label-formats") / "coco-roboflow-boxes-only", need=Need.MASKS)


def test_real_coco_masks_equal_pycocotools(real_data):
    path = real_data("label-formats") / "coco-rle/annotations/instances_train2017.json"
    oracle, data = COCO(path), read_labelled(path)
    for image in data.images:
        stored = oracle.imgToAnns[int(image.files[0].stem)]
        for ours, theirs in zip(image.read_labels().objects, stored, strict=True):
            assert ours.rle["counts"] == oracle.annToRLE(theirs)["counts"].decode()
            assert (data.category_ids[ours.class_id], ours.crowd) == (
                theirs["category_id"],
                theirs["iscrowd"],
            )


def test_labelme_agrees_with_its_own_voc_export(real_data):
    drawn, exported = (read_labelled(real_data("label-formats") / name) for name in ("labelme", "voc"))
    assert drawn.classes == exported.classes
    for ours, theirs in zip(drawn.images, exported.images, strict=True):
        assert np.mean(ours.read_labels().class_map == theirs.read_labels().class_map) > 0.98
