import shutil
import unicodedata

import pytest
from photos import TINY, cli, cli_json, write_photos

import foveal


def counts(data):
    return {name: split["per_class"] for name, split in foveal.check("classify", data).facts["splits"].items()}


@pytest.mark.parametrize("val", ["val", "Valid", "VALIDATION"])
def test_splits_are_found_in_any_spelling_and_litter_is_not_data(tmp_path, val):
    write_photos(tmp_path, {"Train/a": 3, "Train/b": 2, f"{val}/a": 1, f"{val}/b": 1, "test/b": 1})
    write_photos(tmp_path, {"Train/.ipynb_checkpoints": 1, "Train/a/.ipynb_checkpoints": 1, "__MACOSX/Train/a": 1})
    for litter in (".DS_Store", "Train/a/._0.png", "Train/a/Thumbs.db"):
        (tmp_path / litter).write_bytes(b"\0")
    assert counts(tmp_path) == {"train": {"a": 3, "b": 2}, "val": {"a": 1, "b": 1}, "test": {"b": 1}}
    assert foveal.check("classify", tmp_path).facts["unreadable"] == []


@pytest.mark.parametrize("names", [("bus", "train"), ("invalid", "valid")])
def test_a_class_may_have_the_name_of_a_split(tmp_path, names):
    assert counts(write_photos(tmp_path, dict.fromkeys(names, 5)))["train"] == dict.fromkeys(names, 4)


def test_accents_are_one_class_however_the_system_stores_them(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    write_photos(tmp_path, {"train/café": 2, "train/thé vert": 2, f"val/{decomposed}": 1})
    assert counts(tmp_path)["val"] == {"café": 1}


def test_a_made_split_is_stratified_and_keeps_copies_together(tmp_path):
    write_photos(tmp_path, {"a": 20, "b": 10, "c": 1})
    assert counts(tmp_path) == {"train": {"a": 16, "b": 8, "c": 1}, "val": {"a": 4, "b": 2}}
    for number in range(20):
        shutil.copy(tmp_path / "a" / f"{number}.png", tmp_path / "a" / f"copy of {number}.png")
    findings = foveal.check("classify", tmp_path)
    assert findings.facts["duplicates"]["across_splits"] == []
    assert any("no validation split" in note for note in findings.notes)


def test_check_names_broken_files_imbalance_and_duplicates(tmp_path, capsys):
    write_photos(tmp_path, {"train/a": 12, "train/b": 2, "val/a": 2, "val/b": 1})
    (tmp_path / "train/a/empty.jpg").touch()
    (tmp_path / "train/a/cut.png").write_bytes((tmp_path / "train/a/0.png").read_bytes()[:300])
    shutil.copy(tmp_path / "train/a/1.png", tmp_path / "val/a/leak.png")
    shutil.copy(tmp_path / "train/a/2.png", tmp_path / "train/b/twin.png")
    report = cli_json(capsys, "check", "classify", tmp_path)
    assert {each["path"] for each in report["unreadable"]} == {
        str(tmp_path / "train/a" / n) for n in ("empty.jpg", "cut.png")
    }
    assert report["duplicates"] == {
        "across_splits": [["train/a/1.png", "val/a/leak.png"]],
        "across_classes": [["train/a/2.png", "train/b/twin.png"]],
    }
    assert (report["imbalance"], report["sizes"]["median"]) == (4, [24, 20])
    assert cli("check", "classify", tmp_path) == 0
    assert "Skipped 2 unreadable images" in capsys.readouterr().out


def test_one_class_is_an_error_that_says_why(tmp_path, capsys):
    data = write_photos(tmp_path / "data", {"cat": 5})
    assert not cli_json(capsys, "check", "classify", data, expect=2)["ok"]
    with pytest.raises(foveal.UsageError, match=r"only one class, 'cat'.*at least two"):
        foveal.train("classify", data, out=tmp_path / "run", **TINY)


ROWS = [("images/a/0.png", "a"), ("images/a/1.png", "a"), ("images/é b/0.png", "é, b"), ("images/é b/1.png", "é, b")]


def table(header="path,label\n", row='{0},"{1}"\n'):
    return header + "".join(row.format(*each) for each in ROWS)


TABLES = {
    "clean": table().encode(),
    "semicolons": table("Path;Label\n", "{0};{1}\n").encode(),
    "tabs": table("file name\tclass\n", "{0}\t{1}\n").encode(),
    "byte-order mark and CRLF": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "joined end to end": table().replace("images/é b/0", "path,label\nimages/é b/0").encode(),
    "blank rows": table("\npath,label\n,\n", '{0},"{1}"\n\n,\n').encode(),
    "title": table("My photos, 2024\nsep=;\n\npath;label\n", "{0};{1}\n").encode(),
    "a title that could be a heading": table("Labels\n\n").encode(),
    "no header": table("").encode(),
    "other columns": table("id,label,size,image\n", '7,"{1}",12,{0}\n').encode(),
    "spaces": table(" path , label \n", ' {0} , "{1}" \n').encode(),
    "Windows paths": table().replace("images/", "C:\\Users\\me\\images/").replace("/", "\\").encode(),
    "short paths without suffixes": table().replace("images/", "").replace(".png", "").encode(),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    write_photos(tmp_path, {"images/a": 2, "images/é b": 2})
    (tmp_path / "labels.csv").write_bytes(TABLES[form])
    expected = {"train": {"a": 1, "é, b": 1}, "val": {"a": 1, "é, b": 1}}
    assert counts(tmp_path / "labels.csv") == counts(tmp_path) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1251", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_table_is_utf8_or_is_refused_with_the_way_to_save_it(tmp_path, encoding):
    write_photos(tmp_path, {"x": 4})
    rows = "".join(f"x/{number}.png;{label}\n" for number, label in enumerate(["кошка", "кошка", "пёс", "пёс"]))
    (tmp_path / "labels.csv").write_text(f"path;label\n{rows}", encoding=encoding)
    if encoding.startswith("utf-8"):
        assert counts(tmp_path / "labels.csv")["train"] == {"кошка": 1, "пёс": 1}
    else:
        with pytest.raises(foveal.UsageError, match=r'labels\.csv is not UTF-8 text.*"CSV UTF-8"'):
            foveal.check("classify", tmp_path / "labels.csv")


def test_a_listed_image_that_is_gone_does_not_label_its_namesake(tmp_path):
    write_photos(tmp_path, {"x": 5})
    (tmp_path / "labels.csv").write_text("x/0.png,a\nx/1.png,a\nX/2.PNG,b\n3.png,b\ny/4.png,b\nx/4.jpg,b\n")
    assert counts(tmp_path / "labels.csv") == {"train": {"a": 1, "b": 1}, "val": {"a": 1, "b": 1}}


@pytest.mark.parametrize(("column", "train", "val"), [("Usage", "Training", "val"), ("is_valid", "False", "True")])
def test_a_table_from_pandas_keeps_its_splits_and_numbers(tmp_path, column, train, val):
    write_photos(tmp_path, {"x": 5})
    cells = [f"1,{train}", f"1.0,{train}", f"2,{train}", f"NaN,{train}", f"2.0,{val}"]
    rows = "".join(f"x/{number}.png,{each}\n" for number, each in enumerate(cells))
    (tmp_path / "labels.csv").write_text(f"path,label,{column}\n{rows}")
    assert counts(tmp_path / "labels.csv") == {"train": {"1": 2, "2": 1}, "val": {"2": 1}}


def test_a_table_may_name_the_splits_and_its_gaps_are_named(tmp_path):
    write_photos(tmp_path, {"x": 5})
    rows = "path,label,split\nx/0.png,a,train\nx/1.png,b,Train\nx/2.png,a,valid\nx/3.png,,train\nx/9.png,b,val\n"
    (tmp_path / "labels.csv").write_text(rows)
    assert counts(tmp_path / "labels.csv") == {"train": {"a": 1, "b": 1}, "val": {"a": 1}}
    warnings = " ".join(foveal.check("classify", tmp_path / "labels.csv").warnings)
    assert "at line 5" in warnings
    assert "9.png: No such file" in warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/0.png,cat,black\n", "not clear which column"),
        ("path,split\na/0.png,train\nb/0.png,val\n", "not clear which column"),
        ("filename,x,y,breed\na/0.png,1,2,pug\n", "not clear which column"),
        ("path,label\n0.png,cat\n", "0.png could be any of"),
        ("path,label,split\na/0.png,cat,fold1\n", "line 2: the split 'fold1'"),
        ("path,label\na/0.png,cat, black\n", "line 2: it has more cells"),
        ('path,label\na/0.png,"cat\nb/0.png,dog\n', "Close its quote"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    write_photos(tmp_path, {"a": 1, "b": 1})
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(foveal.UsageError, match=message):
        foveal.check("classify", tmp_path / "labels.csv")
