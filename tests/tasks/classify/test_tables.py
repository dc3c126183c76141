"""Tables of labels as competitions, labelling tools and spreadsheets write them."""

import json

import pytest
from label_files import build, said
from photos import TINY, cli_json

import foveal

IDS = ["0012", "0013", "0107", "2000", "31", "100000"]
BREEDS = ["pug", "collie", "pug", "red fox", "collie", "pug"]
EXPECTED = {"pug": 3, "collie": 2, "red fox": 1}
HOT = {"pug": "1,0,0", "collie": "0,1,0", "red fox": "0,0,1"}


def images(folder="images", ids=IDS):
    return {f"{folder}/{name}.png": None for name in ids}


def table(header, row, labels=BREEDS, ids=IDS):
    cells = enumerate(zip(ids, labels, strict=True))
    return header + "".join(row.format(n=n, id=id, label=label, hot=HOT.get(label)) + "\n" for n, (id, label) in cells)


def counts(data, splits=("train", "val"), **flags):
    found = foveal.check("classify", data, **flags).facts["splits"]
    per_class = [found[split]["per_class"] for split in splits if split in found]
    return {name: sum(each.get(name, 0) for each in per_class) for own in per_class for name in own}


PLAIN = table("id,breed\n", "{id},{label}")
TABLES = {
    "another heading": PLAIN,
    "a title": "Dogs,\n\n" + PLAIN,
    "no known heading": table("Foto;Rasse\n", "{id};{label}"),
    "ids and no header": table("", "{id},{label}"),
    "a data frame's index": table(",id_code,diagnosis\n", "{n},{id},{label}"),
    "the class under id": table("Image,Id\n", "{id}.png,{label}"),
    "the class under name": table("id,name\n", "{id},{label}"),
    "one-hot": table("image,pug,collie,red fox\n", "{id},{hot}"),
    "one-hot with decimals": table("image,pug,collie,red fox,UNK\n", "{id},{hot},0").replace(",1", ",1.0"),
    "Label Studio": table(
        "annotation_id,annotator,choice,created_at,id,image,lead_time,updated_at\n",
        "{n},1,{label},2024-01-0{n},{n},/data/upload/1/3f9a01b{n}-{id}.png,1.5,2024-01-09",
    ),
    "Vertex AI": table("", "UNASSIGNED,gs://bucket/dogs/{id}.png,{label}"),
    "URLs": table("Url,Label,LabelConfidence\n", "https://host/dogs/{id}.png?sig=a,{label},1.0"),
    "lists of one": table("path,labels\n", "{id}.png,['{label}']"),
    "ids from a spreadsheet": table("id,breed\n", "{id},{label}", ids=["12", "13.0", "107", "2000", "31", "1E+05"]),
}


@pytest.mark.parametrize("form", TABLES)
def test_the_columns_of_other_tools_are_found(tmp_path, form):
    assert counts(build(tmp_path, images() | {"labels.csv": TABLES[form]})) == EXPECTED


UNLABELLED = images("test_images", ["31", "9"])
PARTS = images("HAM_images_part_1", IDS[:3]) | images("HAM_images_part_2", IDS[3:])
LAYOUTS = {
    "a sample submission": images("train_images")
    | UNLABELLED
    | {"train.csv": PLAIN, "sample_submission.csv": "id,breed\n9,pug\n"},
    "a test table of other facts": images("train_images")
    | UNLABELLED
    | {"train.csv": PLAIN, "test.csv": "id,site\n9,arm\n", "val_scores.csv": "id,label\n31,pug\n"},
    "a test table to fill in": images("train") | UNLABELLED | {"labels.csv": PLAIN, "test.csv": "id,breed\n9,\n"},
    "folders of parts": PARTS | {"metadata.csv": PLAIN},
    "truth beside metadata": images() | {"X_Training_GroundTruth.csv": PLAIN, "X_Training_Metadata.csv": "id,age\n"},
    "a table in a folder of its own": images() | {"annotations/labels.csv": PLAIN},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_beside_folders_of_images_gives_the_classes(tmp_path, layout):
    data = build(tmp_path, LAYOUTS[layout])
    assert counts(data) == EXPECTED
    assert counts(data, ["test"]) == {}
    assert "Skipped" not in " ".join(foveal.check("classify", data).warnings)


def test_each_split_may_have_its_own_table(tmp_path):
    files = {}
    for split in ("train", "valid", "test"):
        rows = table("filename, pug, collie, red fox, Unlabeled\n", "{id}.png,{hot},0") + "7.png,0,0,0,1\n"
        files |= images(split, [*IDS, "7"]) | {f"{split}/_classes.csv": rows}
    data = build(tmp_path, files)
    assert [counts(data, [split]) for split in ("train", "val", "test")] == [EXPECTED] * 3


def test_splits_may_have_longer_names(tmp_path):
    data = build(tmp_path, images("training_set/a") | images("training_set/b") | images("test_set/a", ["1"]))
    assert (counts(data), counts(data, ["test"])) == ({"a": 6, "b": 6}, {"a": 1})


def test_masks_and_an_old_table_beside_class_folders_change_nothing(tmp_path):
    photos = images("train/pug", IDS[:3]) | images("train/collie", IDS[3:])
    old = table("id,label\n", "{id},{label}", ["collie", "pug", "pug", "collie", "collie", "collie"])
    assert counts(build(tmp_path / "a", photos | images("train_masks/pug", IDS[:3]))) == {"pug": 3, "collie": 3}
    assert counts(build(tmp_path / "b", photos | {"labels.csv": old})) == {"pug": 3, "collie": 3}


def test_one_name_made_of_two_others_is_a_class(tmp_path):
    names = ["tiger", "shark", "tiger shark", *"abcdefghi"]
    rows = table("id,label\n", "{id},{label}", names, ids := list(map(str, range(12))))
    assert counts(build(tmp_path, images(ids=ids) | {"labels.csv": rows})) == dict.fromkeys(names, 1)


def test_folders_and_a_table_that_disagree_are_both_named(tmp_path):
    files = images("home", IDS[:3]) | images("park", IDS[3:])
    data = build(tmp_path, files | {"labels.csv": PLAIN.replace("breed", "label")})
    with pytest.raises(foveal.UsageError, match=r"folders \(home, park\) or the labels in labels\.csv \(collie"):
        counts(data)
    assert counts(data, label_column="label") == EXPECTED
    assert counts(data, label_column="folders") == {"home": 3, "park": 3}


@pytest.mark.parametrize("other", [b"id,owner\n0012,Ann\n0013,Bo\n", "id,имя\n".encode("cp1251"), b"epoch,loss\n"])
def test_class_folders_stay_classes_beside_a_table_of_something_else(tmp_path, other):
    files = images("cat_images", IDS[:3]) | images("dog_images", IDS[3:]) | {"other.csv": other}
    assert counts(build(tmp_path, files)) == {"cat_images": 3, "dog_images": 3}


def with_labels(*labels, heading="label"):
    return table(f"id,{heading}\n", '{id},"{label}"', labels * (6 // len(labels)))


REFUSED = {
    "two columns": (table("id,breed,sex\n", "{id},{label},f"), "among 'breed', 'sex'.*--label-column"),
    "predictions without labels": (table("path,confidence\n", "{id}.png,1.000000"), "not clear which column"),
    "those with notes": (table("path,confidence,notes\n", "{id}.png,0.9{n},ok"), "not clear which column"),
    "those without a header": (table("", "{id}.png,0.9{n}"), "not clear which column"),
    "regions": (with_labels('[{""x"": 1}]'), "it has regions"),
    "no rows": ("id,breed\n", "has no rows"),
    "a long number": (with_labels("9" * 5000), "over 4,096 characters"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_unclear_columns_are_refused(tmp_path, case):
    text, message = REFUSED[case]
    with pytest.raises(foveal.UsageError, match=message):
        counts(build(tmp_path, images() | {"labels.csv": text}))


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        (table("id,label,Dog Breed\n", "{id},x,{label}"), "dog_breed", EXPECTED),
        (table("", "{id},3,{label}"), "3", EXPECTED),
        (table("id,age,pug,collie,red fox\n", "{id},{n},{hot}"), ["pug", "collie", "red fox"], EXPECTED),
    ],
)
def test_label_column_picks_the_reading(tmp_path, text, column, expected):
    data = build(tmp_path, images() | {"labels.csv": text})
    assert counts(data, label_column=column) == expected
    with pytest.raises(foveal.UsageError, match="has no column 'typo'"):
        counts(data, label_column="typo")


def test_a_run_keeps_its_label_column_and_eval_may_name_another(tmp_path, capsys):
    text = table("id,label,breed,checked,several\n", "{id},x,{label},pug,{label}|wet")
    data = build(tmp_path / "data", images() | {"labels.csv": text})
    run = foveal.train("classify", data, out=tmp_path / "run", label_column="breed", steps=1, workers=0, **TINY).folder
    for flags, pugs in (([], 3), (["--label-column", "checked"], 6)):
        assert cli_json(capsys, "eval", run, data, "--split", "all", *flags)["per_class"]["pug"]["support"] == pugs
    with pytest.raises(foveal.UsageError, match="has several labels an image, and the model gives one"):
        foveal.load(run).evaluate(data, "all", label_column="several")


@pytest.mark.parametrize(
    ("labels", "expected", "warning"),
    [
        (("red fox", "red\u00a0fox", "\u200bred fox"), {"red fox": 6}, ""),
        (('12"" pipe', "#2 rebar"), {'12" pipe': 3, "#2 rebar": 3}, ""),
        (("010", "12:30"), {"010": 3, "12:30": 3}, ""),
        (("1", "1.0", "1,0"), {"1": 6}, ""),
        (("a", "#REF!", "n/a"), {"a": 2}, "skipped 4 rows"),
        (("010", "10"), {"010": 3, "10": 3}, "one number, spelt in several ways: 010 and 10"),
        (("1.23E+11", "02-Jan"), {"1.23E+11": 3, "02-Jan": 3}, "rewriting of other names: 02-Jan, 1.23E+11"),
    ],
)
def test_labels_keep_their_names_or_get_a_warning(tmp_path, labels, expected, warning):
    data = build(tmp_path, images() | {"labels.csv": with_labels(*labels)})
    assert counts(data) == expected
    assert warning in said(foveal.check("classify", data))


def test_a_table_of_boxes_has_the_same_ids_labels_and_flag(tmp_path):
    text = "image_id,species,x,y,w,h\n12,1.0,1,1,4,4\n13,1,1,1,4,4\n"
    findings = foveal.check("detect", build(tmp_path, images(ids=IDS[:2]) | {"b.csv": text}), label_column="species")
    assert [split["per_class"]["1"]["objects"] for split in findings.facts["splits"].values()] == [1, 1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kaggle-train-images", {"0": 3, "1": 3, "2": 3}),
        ("csv-other-heading", {"collie": 3, "pug": 3}),
        ("csv-one-hot", {"BCC": 2, "MEL": 2, "NV": 2}),
    ],
)
def test_ordinary_tables(real_data, name, expected):
    assert counts(real_data("ordinary-files") / name) == expected


def test_a_model_of_one_label_keeps_its_class_names_whole_in_other_tables(tmp_path):
    trained, scored = ["glass", "metal", "glass dirty", "metal dirty"], ["glass", "dirty", "glass dirty"]

    def data(name, labels):
        ids = [f"{name}{at}" for at in range(len(labels))]
        return build(
            tmp_path / name, images(ids=ids) | {"labels.csv": table("id,label\n", "{id},{label}", labels, ids)}
        )

    run = foveal.train("classify", data("first", trained * 2), out=tmp_path / "run", steps=1, **TINY)
    per_class = foveal.load(run.folder).evaluate(data("second", scored), split="all")["per_class"]
    assert {name for name, own in per_class.items() if own["support"]} == set(scored)


def test_a_run_that_took_a_bar_for_part_of_a_name_resumes_and_is_scored(tmp_path):
    data = build(tmp_path / "data", images() | {"labels.csv": PLAIN.replace("pug", "pug|old")})
    run = foveal.train("classify", data, out=tmp_path / "run", steps=1, multi_label=False, **TINY).folder
    # As format 1 has it: unfinished, and with no word on several labels.
    (run / "result.json").unlink()
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("multi_label = false\n", ""))
    description = json.loads((run / "model.json").read_text())
    del description["labels"]
    (run / "model.json").write_text(json.dumps(description))

    assert "top1" in foveal.resume(run).metrics
    assert foveal.load(run).evaluate(data, split="all")["per_class"]["pug|old"]["support"] == 3
