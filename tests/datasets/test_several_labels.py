"""Data in which an image has any number of classes: how it is read, divided and checked."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import build, photo, said

import foveal
from foveal.base.checksums import short_digest
from foveal.datasets import ClassTableSettings, LabelOptions, Need
from foveal.datasets.check import check_labelled
from foveal.datasets.reader import read_labelled
from foveal.datasets.splits import hold_out_by_class

CLASSES = ["dirty", "glass", "metal"]
TRUTH = [["glass"], ["metal"], ["dirty"], ["glass", "dirty"], ["dirty", "metal"], ["metal", "glass"], []]
PHOTOS = {f"{at}.png": None for at in range(len(TRUTH))}


def rows(header, cells):
    return header + "\n" + "".join(f"{at}.png,{cell}\n" for at, cell in enumerate(cells))


def column(*cells, heading="label"):
    return rows(f"path,{heading}", [f'"{cell}"' for cell in cells])


def marks(yes, no):
    return rows("path,dirty,glass,metal", [",".join(yes if name in own else no for name in CLASSES) for own in TRUTH])


def read(root, text, **flags):
    data = build(root, PHOTOS | {"labels.csv": text})
    return read_labelled(data, ClassTableSettings(**flags).applied_to(LabelOptions()), need=Need.CLASSES)


def labels_of(data):
    """The classes of each image, as its `Labels` mark them."""
    return [{data.classes[at] for at in np.flatnonzero(image.read_labels().classes)} for image in data.images]


TABLES = {
    **{f"joined by {mark!r}": column(*map(mark.join, TRUTH)) for mark in ("|", " | ", ";", ", ", " ", "+", "/", "、")},
    "Python's lists": column(*TRUTH),
    "tuples": column(*map(tuple, TRUTH)),
    "NumPy's arrays": column(*map(np.array, TRUTH)),
    "Label Studio's choices": column(
        *('{""choices"": ' + str(own).replace("'", '""') + "}" if len(own) > 1 else "".join(own) for own in TRUTH),
        heading="choice",
    ),
    "repeated rows": "path,label\n" + "".join(f"{at}.png,{n}\n" for at, own in enumerate(TRUTH) for n in own or [""]),
    "0 and 1": marks("1", "0"),
    "NumPy's numbers": marks("1.000e+00", "0.000e+00"),
    "-1 and 1": marks("1", "-1"),
    "TRUE and FALSE": marks("TRUE", "FALSE"),
    "crosses": marks("x", ""),
    "numbered columns": rows("path,label 1,label 2", map(",".join, TRUTH)),
    "predictions": rows("path,label,confidence,unfamiliar", [f"{'|'.join(own)},0.900000,false" for own in TRUTH]),
}


@pytest.mark.parametrize("form", TABLES)
def test_each_way_to_write_several_labels_reads_alike(tmp_path, form):
    data = read(tmp_path, TABLES[form])
    assert (data.multi_label, data.classes, labels_of(data)) == (True, CLASSES, list(map(set, TRUTH)))
    assert data.findings.warnings == []


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        (column("nuts, bolts|traffic light", "nuts"), {}, [{"nuts, bolts", "traffic light"}, {"nuts"}]),
        (
            column("traffic light;car", "traffic light", "car"),
            {},
            [{"traffic light", "car"}, {"traffic light"}, {"car"}],
        ),
        (column("16 0", "7 0 16", "7 16", "7"), {}, [{"16", "0"}, {"7", "0", "16"}, {"7", "16"}, {"7"}]),
        (column("1,0", "1,2"), {"label_separator": ","}, [{"1", "0"}, {"1", "2"}]),
        (column("a & b", "c|a"), {"label_separator": "&"}, [{"a", "b"}, {"a", "c"}]),
        (column("clear road", "haze", heading="tags"), {"label_separator": "space"}, [{"clear", "road"}, {"haze"}]),
        (column("a,b", "c"), {"multi_label": True}, [{"a", "b"}, {"c"}]),
        (column("red fox", "", "#REF!"), {"multi_label": True}, [{"red fox"}, set()]),
        (column("a|b", "c"), {"multi_label": False}, [{"a|b"}, {"c"}]),
        ("gs://b/0.png,a,b\ngs://b/1.png,c\n", {"label_column": ["2", "3"]}, [{"a", "b"}, {"c"}]),
        (rows("path,a,b,Unlabeled", ["1,1,0", "0,0,0", "0,0,1", ",,"]), {}, [{"a", "b"}, set()]),
        (rows("path,label,split", ["a|b,train", ",train", ",test"]), {}, [{"a", "b"}, set()]),
    ],
)
def test_names_stay_whole_and_flags_settle_the_reading(tmp_path, text, flags, expected):
    assert labels_of(read(tmp_path, text, **flags)) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["traffic light", "traffic sign", "stop sign", "stop light"], None),
        (["nuts, bolts", "screws"], "If those are several labels, pass --label-separator ,."),
        (["apple, ripe", "apple, rotten", "pear, ripe", "pear, rotten"], "even 'apple, ripe'"),
        (["glass", "metal", "glass dirty", "metal dirty"], "pass --label-separator space"),
        (["0,5", "1,5", "2,5", "1", "2"], "even '0,5'"),
    ],
)
def test_a_name_with_a_mark_in_it_is_one_class_and_doubt_is_voiced(tmp_path, cells, message):
    data = read(tmp_path, column(*cells))
    assert (data.multi_label, labels_of(data)) == (False, [{cell} for cell in cells])
    assert message in said(data.findings) if message else "separator" not in said(data.findings)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (
            column("nuts", "bolts", "nuts, bolts"),
            {},
            "'nuts, bolts'. If so, pass --label-separator ,.*--no-multi-label",
        ),
        (column("rust", "scab", "scab rust"), {}, "'scab rust'. If so, pass --label-separator space"),
        (column("a", "b", "c", "a b", "b c", "a c", "traffic light"), {}, "may have several labels in one cell"),
        (column("clear road", "haze", heading="tags"), {}, "may have several labels in one cell: 'clear road'"),
        (marks("1", "0"), {"multi_label": False}, r"line 5: it has several labels \(dirty, glass\)"),
        (TABLES["repeated rows"], {"multi_label": False}, "3 images several labels, in several rows"),
        (rows("path,label,annotator", ["a,1", "a,1"]) + "0.png,b,2\n1.png,b,2\n", {}, "annotators may disagree"),
        (rows("path,a,b", ["1,-1", "0,1"]), {"label_column": ["a", "b"]}, "column 'b' has '-1', and not 0 or 1"),
        (marks("1", "0") + "Total,3,3,3\n", {}, "line 9: column 'dirty' has '3', and not 0 or 1"),
        (rows("path,a,b,age", ["1,1,30", "0,1,40"]), {}, "name them all: --label-column a,b"),
        (rows("path,a|b,c", ["1,1"]), {}, r"Rename 'a\|b'"),
        (column("a"), {"multi_label": False, "label_separator": ";"}, "Drop either"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_flag_that_settles_it(tmp_path, text, flags, message):
    with pytest.raises(foveal.UsageError, match=message):
        read(tmp_path, text, **flags)


def test_a_gap_among_marks_and_a_footnote_are_named(tmp_path):
    data = read(tmp_path, rows("path,a,b", ["1,1", "#REF!,1", "0,0"]))
    assert labels_of(data) == [{"a", "b"}, {"b"}, set()]
    assert "missing values are read as 0, at line 3." in said(data.findings)
    data = read(tmp_path, column("a|b", "") + "Labelled in May\n")
    assert labels_of(data) == [{"a", "b"}, set()]
    assert "without a path or a label, at line 4." in said(data.findings)


def test_a_few_repeated_rows_are_slips_unless_the_user_says_otherwise(tmp_path):
    text = column(*"aaabbbb") + "0.png,b\n"
    data = read(tmp_path, text)
    assert not data.multi_label
    assert "0.png (a, b). So few are more likely to be slips" in data.findings.warnings[0]
    assert labels_of(read(tmp_path, text, multi_label=True))[:2] == [{"a", "b"}, {"a"}]


def test_a_file_in_several_class_folders_has_their_labels_on_request(tmp_path):
    build(tmp_path, {"glass/1.png": photo("both"), "dirty/one.png": photo("both"), "glass/2.png": None})
    assert labels_of(read_labelled(tmp_path, LabelOptions(multi_label=True), need=Need.CLASSES)) == [
        {"glass", "dirty"},
        {"glass"},
    ]


def check(root, cells):
    files = {f"{at}.png": None for at in range(len(cells))} | {"labels.csv": column(*cells)}
    return foveal.check("classify", build(root, files))


def test_the_check_counts_each_label_and_holds_out_a_fifth_of_each_class(tmp_path):
    found = check(tmp_path, ["glass"] * 20 + ["glass|dirty"] * 5 + ["metal|glass"] * 10 + [""] * 5).as_json()
    assert (found["ok"], found["multi_label"], found["warnings"]) == (True, True, [])
    per_class = {"dirty": 1, "glass": 7, "metal": 2}
    assert found["splits"]["val"] == {"images": 8, "with_several_labels": 3, "with_no_label": 1, "per_class": per_class}


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["a", "b"] * 25 + ["a|b"], "Only 1 of 51 images have several labels: 50.png"),
        (["a|b", "a", "b"] + [""] * 4, "Most images have no label (4 of 7)"),
        (["a|b", "a"] * 3, "the model will always give them: a."),
    ],
)
def test_the_check_warns_of_odd_counts(tmp_path, cells, warning):
    assert warning in " ".join(check(tmp_path, cells).warnings)


def test_copies_with_other_labels_stay_on_one_side_and_are_named(tmp_path):
    files = {f"{at}.png": photo(str(at // 2)) for at in range(20)} | {"labels.csv": column(*["a|b", "a"] * 9, "b", "b")}
    checked = check_labelled(read_labelled(build(tmp_path, files), need=Need.CLASSES), Need.CLASSES)
    splits = {image.name: image.split for image in checked.images}
    assert all(splits[f"{at}.png"] == splits[f"{at + 1}.png"] for at in range(0, 20, 2))
    assert len(checked.splits["val"]) == 4
    assert len(checked.findings.facts["duplicates"]["across_classes"]) == 9


def test_a_fingerprint_has_the_labels_whichever_way_they_were_written(tmp_path):
    one, other = (check_labelled(read(tmp_path, TABLES[form]), Need.CLASSES) for form in ("tuples", "crosses"))
    assert one.fingerprint() == other.fingerprint()
    digest, _, labels = one.fingerprint()["3.png"].split(" ")
    assert (digest, labels) == (short_digest((tmp_path / "3.png").read_bytes()), "dirty|glass")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_every_class_has_about_a_fifth_held_out_in_any_order(seed):
    marked = np.random.default_rng(seed).random((300, 5)) < [0.6, 0.3, 0.1, 0.04, 0.02]
    classes = [tuple(itertools.compress("abcde", row)) for row in marked]
    keys = [f"{seed}/{at}" for at in range(len(classes))]
    held = hold_out_by_class(keys, classes)
    assert np.abs(marked[sorted(held)].sum(axis=0) - marked.sum(axis=0) / 5).max() <= 1
    assert {len(keys) - 1 - at for at in hold_out_by_class(keys[::-1], classes[::-1])} == held
