"""Files past the stated limits are refused by name, and those within them are read."""

import json
import os

import pytest
from label_files import annotation, build, coco

import foveal

COCO = json.dumps(coco(["a.png"], [annotation((1, 1, 5, 5))]))
YOLO = {"images/a.png": None, "labels/a.txt": "0 0.5 0.5 0.5 0.5\n"}
VOC = "<object><name>cat</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></object>"


def nested(levels):
    return "[" * levels + "]" * levels


def with_value(suffix, value):
    """Labels of one cat, whose file also holds `value`."""
    return {
        "json": {"a.png": None, "labels.json": f'{COCO[:-1]}, "info": {value}}}'},
        "yaml": YOLO | {"labels.yaml": f"names: [cat]\ninfo: {value}\n"},
        "xml": {"a.png": None, "labels.xml": f"<annotation><filename>a.png</filename>{VOC}{value}</annotation>"},
    }[suffix]


def doubling(line):
    return "&a0 {x: y}\n" + "".join(line.format(n + 1, n) for n in range(40))


PAST = {
    "deep JSON": ("json", nested(5000), "nested over 100 levels"),
    "JSON just too deep": ("json", nested(100), "nested over 100 levels"),
    "deep YAML": ("yaml", "\n  " + "- " * 5000, "nested over 100 levels"),
    "YAML that holds itself": ("yaml", "&a [*a]", "nested over 100 levels"),
    "deep XML": ("xml", "<a>" * 5000 + "</a>" * 5000, "nested over 100 levels"),
    "a long number": ("json", "9" * 5000, "over 4,300 digits"),
    "aliases": ("yaml", doubling("a{0}: &a{0} [*a{1}, *a{1}]\n"), "aliases that expand to over 4 MB"),
    "merges": ("yaml", doubling("a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}\n"), "aliases that expand to over 4 MB"),
    "entities": ("xml", '<!ENTITY a "b">', "declares XML entities"),
}
WITHIN = {
    "nested JSON": ("json", nested(99)),
    "nested YAML": ("yaml", nested(99)),
    "an alias": ("yaml", "[&a [1], *a]"),
    "no such month": ("yaml", "2024-13-01"),
    "tags": ("yaml", "[!!timestamp 2024-13-01, !!int x]"),
    "a long number as text": ("yaml", "9" * 5000),
}


@pytest.mark.parametrize("case", PAST)
def test_labels_past_a_limit_are_refused(tmp_path, case):
    suffix, value, message = PAST[case]
    with pytest.raises(foveal.UsageError, match=rf"labels\.{suffix} .*{message}"):
        foveal.check("detect", build(tmp_path, with_value(suffix, value)))


@pytest.mark.parametrize("case", WITHIN)
def test_labels_within_the_limits_are_read(tmp_path, case):
    assert foveal.check("detect", build(tmp_path, with_value(*WITHIN[case]))).facts["classes"][-1] == "cat"


def test_a_large_file_is_refused_by_its_size(tmp_path):
    build(tmp_path, with_value("yaml", "x" * 70000))
    os.truncate(tmp_path / "labels.yaml", 5 * 10**6)
    with pytest.raises(foveal.UsageError, match="is over 4 MB, which is the limit for YAML"):
        foveal.check("detect", tmp_path)


SETTINGS = {
    "deep": (f"epochs = {nested(5000)}", "nested over 100 levels"),
    "dotted": ("a." * 5000 + "a = 1", "nested over 100 levels"),
    "long": (f"epochs = {'9' * 5000}", "over 4,300 digits"),
    "hexadecimal": (f"epochs = 0x{'f' * 5000}", "--epochs is a number of over 64 bits"),
    "no such month": ("date = 2024-13-01", "not valid TOML"),
    "large": ("#" * (10**6 + 1), "is over 1 MB"),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_settings_past_a_limit_are_refused(tmp_path, case):
    text, message = SETTINGS[case]
    build(tmp_path, {"settings.toml": text})
    with pytest.raises(foveal.UsageError, match=rf"settings\.toml.*{message}"):
        foveal.train("classify", tmp_path / "data", config=tmp_path / "settings.toml", out=tmp_path / "run")
