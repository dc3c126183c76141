"""Keypoints go into the annotator, outlast edits of their skeletons, and come out changed only by their edits."""

import json
import random

import numpy as np
import pytest
import yaml
from annotator import edit, exported, opened
from label_files import build, coco, labelme, shape
from pycocotools.coco import COCO

import foveal
from foveal.annotate.routes import Routes
from foveal.annotate.schemas import PutClass, Save, Schema, parse
from foveal.datasets import Need
from foveal.datasets.reader import read_labelled

NAMES = ["nose", "ear", "tail"]


def in_coco(*annotations, names=NAMES):
    shared = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 6], "area": 8, "iscrowd": 0}
    content = coco(["a.png"], [shared | each for each in annotations]) | {"info": {}}
    content["categories"][0] |= {"keypoints": names, "skeleton": [[2, 1]], "supercategory": "animal"}
    return content


def project_of(tmp_path, files, **settings):
    return opened(build(tmp_path / "data", {"a.png": None} | files), **settings)


def skeleton_of(project):
    return Routes(*project, assistant=None).project(Schema())["classes"][0]["skeleton"]


def put_skeleton(project, points, **others):
    fields = {"id": project[1].classes()[0]["id"], "skeleton": {"points": points, **others}}
    Routes(*project, assistant=None).put_class(parse(PutClass, fields))


def reorder(project):
    """Rename the nose and put it last, and add a paw before the rest."""
    nose, *others = skeleton_of(project)["points"]
    put_skeleton(project, [{"name": "paw"}, *others, nose | {"name": "snout"}])


def points_in(folder):
    """The labelled points of each object of the first image, by their names."""
    read = read_labelled(folder, need=Need.KEYPOINTS)
    return [
        {
            name: row
            for name, row in zip(read.skeletons[each.class_id].names, each.keypoints.round(3).tolist(), strict=False)
            if row[2]
        }
        for each in read.images[0].read_labels().objects
    ]


def test_coco_keypoints_change_only_by_their_edits(tmp_path):
    masked = {"keypoints": [2, 2, 2, 3.5, 3, 1, 9, 9, 0], "num_keypoints": 2, "segmentation": [[1, 1, 5, 1, 5, 5]]}
    content = in_coco(
        masked, {"keypoints": [4, 4, 2, 0, 0, 0, 6, 6, 2], "by": "Ada"}, {"bbox": [0, 0, 2, 2], "iscrowd": 1}
    )
    _, store = project = project_of(tmp_path, {"labels.json": content})
    assert store.task == "keypoints"

    def written():
        return COCO(exported(project, "coco") / "annotations/instances.json").dataset

    assert written() == content
    edit(store, "a.png", lambda own: [own[0]["keypoints"].update({"1": [2.5, 2, 1]}), own[1]["keypoints"].pop("3")])
    content["annotations"][0]["keypoints"][:3] = 2.5, 2, 1
    content["annotations"][1] |= {"keypoints": [4, 4, 2, 0, 0, 0, 0, 0, 0], "num_keypoints": 1}
    assert written() == content

    reorder(project)
    content["categories"][0] |= {"keypoints": ["paw", "ear", "tail", "snout"], "skeleton": []}
    content["annotations"][0]["keypoints"] = [0, 0, 0, 3.5, 3, 1, 0, 0, 0, 2.5, 2, 1]
    content["annotations"][1]["keypoints"] = [0] * 9 + [4, 4, 2]
    assert written() == content


@pytest.mark.parametrize("seen", [" 2.0", ""], ids=["with visibility", "without"])
def test_yolo_poses_change_only_by_their_edits(seen, tmp_path):
    rows = [f"0 0.50 0.5 0.75 0.75 0.2500 0.25{seen} 0.5 0.50{seen} 0.75 0.{at}{seen}" for at in (5, 75)]
    described = {"kpt_shape": [3, 2 + bool(seen)], "kpt_names": {0: NAMES}, "flip_idx": [0, 2, 1], "by": "Ada"}
    files = {"a.txt": "\n".join(rows), "data.yaml": yaml.safe_dump({"names": ["cat"], **described})}
    _, store = project = project_of(tmp_path, files)
    edit(store, "a.png", lambda own: own[1]["keypoints"].update({"2": [3, 6, 2]}))
    out = exported(project, "yolo")
    rows[1] = rows[1].replace(f"0.5 0.50{seen}", f"0.25 0.75{seen[:2]}")
    assert next(out.rglob("a.txt")).read_text().splitlines() == rows
    assert yaml.safe_load((out / "data.yaml").read_text()).items() >= described.items()
    assert read_labelled(store.path, need=Need.KEYPOINTS).skeletons[1].mirrored == (0, 2, 1)

    reorder(project)
    content = yaml.safe_load(((out := exported(project, "yolo")) / "data.yaml").read_text())
    assert (content["by"], content.get("flip_idx")) == ("Ada", None), "no one has said what mirrors the paw"
    assert points_in(out)[1] == {"snout": [3, 2, 2], "ear": [3, 6, 2], "tail": [9, 6, 2]}


def drawn_points():
    return [
        shape("cat", [[0, 0], [6, 7]], "rectangle", group_id=None),
        shape("nose", [[2, 2]], "point", group_id=None, description="wet"),
        shape("tail", [[5, 6]], "point", group_id=None, flags={"occluded": True, "long": True}),
        shape("cat", [[7, 0], [12, 7]], "rectangle", group_id=4),
        shape("nose", [[8, 2]], "point", group_id=4),
        shape("tail", [[10, 6]], "point", group_id=4),
    ]


def shapes_of(project):
    return json.loads((exported(project, "labelme") / "a.json").read_text())["shapes"]


def test_labelme_points_change_only_by_their_edits_and_stay_with_their_objects(tmp_path):
    _, store = project = project_of(tmp_path, {"a.json": labelme("a.png", *(shapes := drawn_points()))})
    assert shapes_of(project) == shapes
    reorder(project)
    moved = {"1": [9, 3, 2], "2": [5, 6, 2], "3": [3, 3, 1]}  # the nose is now in the other cat's box
    edit(store, "a.png", lambda own: [own[0].update(keypoints=moved), own[1]["keypoints"].pop("2")])
    assert shapes_of(project) == [
        shapes[0] | {"group_id": 1},
        shapes[1] | {"group_id": 1, "label": "snout", "points": [[9, 3]]},
        shapes[2] | {"group_id": 1, "flags": {"occluded": False, "long": True}},
        shapes[3],
        shapes[4] | {"label": "snout"},
        shape("paw", [[3, 3]], "point", group_id=1, flags={"occluded": True}),
    ]
    assert points_in(exported(project, "labelme")) == points_in(store.path)


def test_points_with_no_box_get_one_in_labelme_only_once_it_is_drawn(tmp_path):
    _, store = project = project_of(tmp_path, {"a.json": labelme("a.png", *(shapes := drawn_points()[1:3]))})
    assert shapes_of(project) == shapes and "box" not in store.labels("a.png").objects[0]
    edit(store, "a.png", lambda own: own[0].update(box=[1, 1, 8, 6]))
    (found,) = read_labelled(exported(project, "labelme"), need=Need.KEYPOINTS).images[0].read_labels().objects
    assert (found.xyxy.tolist(), found.keypoints.tolist()) == ([1, 1, 9, 7], [[2, 2, 2], [5, 6, 1]])


@pytest.mark.parametrize("to", ["coco", "labelme"])
def test_a_project_of_boxes_keeps_the_keypoints_of_a_box_that_is_edited(to, tmp_path):
    files = {
        "coco": {"labels.json": in_coco({"keypoints": [2, 2, 2, 0, 0, 0, 5, 6, 1]})},
        "labelme": {"a.json": labelme("a.png", *drawn_points())},
    }
    _, store = project = project_of(tmp_path, files[to], task="detect")
    assert opened(tmp_path / "data")[1].task == "detect"
    store.put_class(1, "lynx")
    edit(store, "a.png", lambda own: own[0].update(box=[0, 0, 11, 8]))
    assert points_in(out := exported(project, to)) == points_in(tmp_path / "data")
    assert read_labelled(out, need=Need.BOXES).images[0].read_labels().objects.xyxy[0].tolist() == [0, 0, 11, 8]


@pytest.mark.parametrize("to", ["coco", "yolo", "labelme", "deeplabcut"])
def test_boxes_are_given_points_and_exported(to, tmp_path):
    content = coco(["a.png"], [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 6]}])
    _, store = project = project_of(tmp_path, {"labels.json": content}, task="keypoints")
    put_skeleton(project, [{"name": name} for name in NAMES])
    new = {"id": "new", "class": 1, "accepted": True, "keypoints": {"2": [7, 5, 2]}}
    edit(store, "a.png", lambda own: [own[0].update(keypoints={"1": [2, 2, 2], "3": [4.5, 6, 2]}), own.append(new)])
    assert points_in(exported(project, to)) == [{"nose": [2, 2, 2], "tail": [4.5, 6, 2]}, {"ear": [7, 5, 2]}]


def test_no_edits_of_a_skeleton_move_or_lose_a_label(tmp_path):
    chance, names = random.Random(0), [f"p{at}" for at in range(5)]
    truth = {name: [at + 1, 3, 2] for at, name in enumerate(names)}
    content = in_coco({"keypoints": np.ravel([*truth.values()]).tolist()}, names=names)
    project = project_of(tmp_path, {"labels.json": content})
    removed = []
    for step in range(60):
        points = skeleton_of(project)["points"]
        chance.shuffle(points)
        match chance.choice(["rename", "swap", "add", "remove", "restore"]):
            case "rename":
                truth[f"n{step}"] = truth.pop(points[0]["name"], None)
                points[0]["name"] = f"n{step}"
            case "swap":
                one, other = points[0]["name"], points[1]["name"]
                points[0]["name"], points[1]["name"] = other, one
                truth[one], truth[other] = truth.get(other), truth.get(one)
            case "add":
                points.append({"name": f"n{step}"})
            case "remove" if len(points) > 2:
                removed.append(points.pop()["name"])
            case "restore" if removed:
                points.append({"name": removed.pop(0)})
        put_skeleton(project, points)
        assert points_in(project[1].path) == [
            {each["name"]: truth[each["name"]] for each in points if truth.get(each["name"])}
        ]


def test_later_imports_find_points_by_former_names_or_by_their_order(tmp_path):
    content = in_coco({"keypoints": [2, 2, 2, 0, 0, 0, 5, 6, 1]})
    project = project_of(tmp_path, {"labels.json": content, "b.png": None, "c.png": None})
    reorder(project)
    for image, names in {"b.png": ["fin", "nose"], "c.png": list("12345")}.items():
        content = in_coco({"keypoints": [value for at in range(len(names)) for value in (at + 1, 3, 2)]}, names=names)
        content["images"][0]["file_name"] = image
        store = opened(tmp_path / "data", import_from=build(tmp_path, {"more.json": content}) / "more.json")[1]
    read = read_labelled(store.path, need=Need.KEYPOINTS)
    assert read.skeletons[1].names == ("paw", "ear", "tail", "snout", "fin")
    across = [image.read_labels().objects.keypoints[0, :, 0].tolist() for image in read.images]
    assert across == [[0, 0, 5, 2, 0], [0, 0, 0, 2, 1], [1, 2, 3, 4, 5]]


REFUSED_SKELETONS = {
    "Two points are both a": {"points": [{"name": "a"}, {"name": " a"}]},
    "no point with the id '9'": {"points": [{"id": "9", "name": "a"}]},
    "two different points": {"points": [{"name": "a"}], "edges": [[0, 1]]},
    "changed elsewhere": {"points": [], "revision": 0},
    "printable letters": {"points": [{"name": ""}]},
    "up to 1,000 points": {"points": [{"name": str(at)} for at in range(1001)]},
}
REFUSED_OBJECTS = {
    "neither a keypoint nor a box": {"keypoints": {}},
    "with the id 'nose'": {"keypoints": {"nose": [1, 1, 2]}},
    "1 for hidden and 2 for visible": {"keypoints": {"1": [1, 1, 0]}},
    'has no "angle"': {"keypoints": {}, "box": [1, 1, 2, 2], "angle": 5},
    "no area": {"keypoints": {}, "box": [1, 1, 0, 2]},
}


def test_faulty_skeletons_and_objects_are_refused_and_change_nothing(tmp_path):
    project = project_of(tmp_path, {"labels.json": in_coco({"keypoints": [2, 2, 2, 0, 0, 0, 5, 6, 1]})})
    before = skeleton_of(project)
    for words, fields in REFUSED_SKELETONS.items():
        with pytest.raises(foveal.UsageError, match=words):
            put_skeleton(project, **fields)
    for words, fields in REFUSED_OBJECTS.items():
        save = {
            "name": "a.png",
            "revision": 1,
            "done": True,
            "objects": [{"id": "a", "class": 1, "accepted": True, **fields}],
        }
        with pytest.raises(foveal.UsageError, match=words):
            Routes(*project, assistant=None).save(parse(Save, save))
    assert (skeleton_of(project), project[1].labels("a.png").revision) == (before, 1)


def test_a_deeplabcut_project_keeps_its_videos_scorer_individuals_and_settings(tmp_path):
    heads = [
        "scorer,,," + ",".join(["Ada"] * 8),
        "individuals,,," + ",".join(["Tom"] * 4 + ["Kit"] * 4),
        "bodyparts,,," + ",".join(["nose", "nose", "tail", "tail"] * 2),
        "coords,,," + ",".join("xy" * 4),
    ]
    rows = {"day": ",,,,2.5,2.5,5.5,6.5", "night": "1.5,1.5,3.5,3.5,7.5,2.5,,"}
    files = {"config.yaml": "Task: cats\nscorer: Ada\nindividuals:\n- Tom\n- Kit\nbodyparts: MULTI!\ndotsize: 3\n"}
    for video, row in rows.items():
        files[f"labeled-data/{video}/img0.png"] = None
        files[f"labeled-data/{video}/CollectedData_Ada.csv"] = "\n".join(
            [*heads, f"labeled-data,{video},img0.png,{row}"]
        )
    _, store = project = opened(build(tmp_path / "data", files))
    new = {"id": "new", "class": 1, "accepted": True, "keypoints": {"2": [9.5, 4.5, 2]}}
    edit(
        store,
        "labeled-data/day/img0.png",
        lambda own: [own[0]["keypoints"].update({"1": [0.5, 0.5, 2]}), own.append(new)],
    )
    rows["day"] = ",,9.5,4.5,0.5,0.5,5.5,6.5"
    out = exported(project, "deeplabcut")
    for video, row in rows.items():
        written = (out / f"labeled-data/{video}/CollectedData_Ada.csv").read_text("utf-8-sig").splitlines()
        assert written == [*heads, f"labeled-data,{video},img0.png,{row}"]
    assert yaml.safe_load((out / "config.yaml").read_text()).items() >= yaml.safe_load(files["config.yaml"]).items()


def test_polygons_stay_polygons_beside_a_skeleton_that_no_object_has(tmp_path):
    content = in_coco({"keypoints": [0] * 9, "segmentation": [[1, 1, 5, 1, 5, 5]]})
    _, store = project_of(tmp_path, {"labels.json": content})
    assert store.task == "instances"
