import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from label_files import build, stripes
from PIL import Image

import foveal
from foveal.base.errors import Findings
from foveal.report.page import check_page
from foveal.report.panels import Confusion, Gallery, Plot, Scores, Table, per_class_table
from foveal.report.reporter import Reporter
from foveal.report.verdict import Advice, Verdict


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.markup, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.markup.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.text += data


def report(folder, name):
    """A run's report with `name` in each of the 26 places that show a user's text, and as a colour."""
    panels = [
        Table(name, [name], [[name]]),
        Confusion(name, [name, "~"], [[3, 1], [0, 0]]),
        Gallery(name, [(b"jpeg", name)], [(name, name)]),
        Plot(name, name, {name: [(0, 0.5), (10, 0.7)]}),
    ]
    verdict = Verdict([name, name], [Advice(name, name), Advice(name, name)])
    with Reporter() as reporter:
        reporter.open(folder)
        for step in (1, 2):
            reporter.record({"step": step, "stage": "train", "val": {name: step / 4, "samples": 9}})
        reporter.warn(name)
        reporter.warn(f"Of {reporter.some([name, *'abc'], 1)}.")
        reporter.write_report(name, {"data": name}, Scores({name: 0.5}, {}, {name: 0.5}, 2), panels, verdict)
    return Parsed((folder / "report.html").read_text())


def test_users_names_stay_text(tmp_path):
    hostile = "\"'></title><img src=x onerror=hit()>&amp;{{ 7 * 7 }}"
    page, plain = report(tmp_path / "a/run", hostile), report(tmp_path / "b/run", "harmless")
    assert page.markup == plain.markup
    assert page.text == plain.text.replace("harmless", hostile)
    assert page.text.count(hostile) == 26


def page_of(folder, per_class, panels, findings=None):
    metrics = {"top1": 0.5, "per_class": per_class}
    with Reporter() as reporter:
        reporter.open(folder)
        reporter.tell(findings or Findings(warnings=["A warning."]))
        reporter.write_report("task", {}, Scores(metrics, {}, metrics, 1), panels, Verdict(["A verdict."]))
    return (folder / "report.html").read_text()


def rows_below(title, page):
    table = page.split(title)[1].split("</table>")[0]
    return [Parsed(re.sub("</t[hd]>", " ", row)).text.split() for row in table.split("<tr>")[1:]]


def test_a_report_opens_with_its_verdict_and_has_its_classes_worst_first(tmp_path):
    scores = {"good": 0.9, "unseen": None, "bad": 0.1}
    per_class = {name: {"iou": iou} for name, iou in scores.items()}
    confusion = Confusion("Matrix", [*scores, "background"], [[9, 0, 1, 0], [0] * 4, [5, 0, 2, 3], [4, 0, 0, 0]])
    legend = Gallery("Pictures", [], [(name, "red") for name in scores])
    page = page_of(tmp_path, per_class, [legend, confusion, per_class_table(per_class)])
    places = [page.index(text) for text in ("A verdict.", "A warning.", "top1", "Classes", "Pictures", "Settings")]
    assert places == sorted(places)
    assert [row[0] for row in rows_below("Classes", page)[1:]] == ["bad", "good", "unseen"]
    assert re.findall(r"</i>(\w+)", page) == ["bad", "good", "unseen"]
    header, *rows = rows_below("Matrix", page)
    assert header == ["bad", "good", "unseen", "background"]
    assert rows == [["bad", "2", "5", "3"], ["good", "1", "9"], ["unseen"], ["background", "4"]]


def test_every_confusion_of_many_classes_is_listed(tmp_path):
    names = [f"c{at}" for at in range(60)]
    counts = [[truth + 1 if said == (truth + 1) % 60 else 0 for said in range(60)] for truth in range(60)]
    rows = rows_below("Matrix", page_of(tmp_path, {}, [Confusion("Matrix", names, counts)]))[1:]
    assert rows == [[names[at], names[(at + 1) % 60], str(at + 1)] for at in reversed(range(60))]


def test_lists_that_begin_alike_are_each_whole(tmp_path):
    findings = Findings()
    for last in ("one", "other"):
        findings.warnings.append(f"Skipped {findings.some([*'abcdefg', last])}.")
    assert findings.warnings[0] == "Skipped a, b, c, d, e and 3 more."
    folds = re.findall(r"<details>.*?</details>", page_of(tmp_path, {}, [], findings), re.DOTALL)
    assert [re.findall("<li>(.*?)</li>", each) for each in folds] == [[*"abcdefg", "one"], [*"abcdefg", "other"]]


def test_a_list_past_the_bound_says_so():
    page = check_page("title", [], [Table("Files", ["path"], [[f"{at}.png"] for at in range(10_001)])])
    assert "The first 10,000 of 10,001 rows" in page
    assert ">9999.png<" in page and ">10000.png<" not in page


FAULTS = {
    "classify": {f"{name}/{at}.png": None for name in "ab" for at in range(3)}
    | {f"a/broken{at}.png": b"no image" for at in range(52)}
    | {f"stray{at}.png": None for at in range(7)}
    | {f"{'ab'[at % 2]}/copy{at}.png": Image.new("RGB", (8, 8), "red") for at in range(6)},
    "segment": {f"images/{at}.png": None for at in range(4)}
    | {f"masks/{at}.png": stripes(0, 1) for at in range(4)}
    | {f"images/stray{at}.png": None for at in range(9)}
    | {f"images/stray{at}.nii": b"" for at in range(4)},
}


@pytest.mark.parametrize("task", FAULTS)
def test_the_page_of_a_check_names_every_file_that_the_console_leaves_out(tmp_path, task):
    findings = foveal.check(task, build(tmp_path / "data", FAULTS[task]), out=tmp_path / "page")
    page = (tmp_path / "page/check.html").read_text()
    cut_short = re.compile(r"and (\d+ )?more")
    assert sum(bool(cut_short.search(each)) for each in findings.warnings) >= 2
    assert not cut_short.search(page)
    warnings = page.split("<h2>Warnings")[1].split("</section>")[0]
    assert all(name.split("/")[-1] in warnings for name in FAULTS[task] if re.search("broken|stray|copy", name))


def test_the_page_of_a_check_has_a_verdict_the_rarest_class_first_and_named_pictures(tmp_path):
    labels = ["common;rare"] * 2 + ["common"] * 12 + ["rare"]
    table = "path,kinds\n" + "".join(f"{at}.png,{own}\n" for at, own in enumerate(labels))
    data = build(tmp_path / "my data", {f"{at}.png": None for at in range(15)} | {"labels.csv": table})
    foveal.check("classify", data, out=tmp_path / "page", label_separator=";")
    page = (tmp_path / "page/check.html").read_text()
    verdict = Parsed(page.split("</section>")[0]).text
    assert "Train has few images of rare (2), against 11" in verdict and "Val has only 3 images" in verdict
    assert f"foveal train classify '{data}' --label-separator ';' --out run" in verdict
    assert rows_below("Labels", page)[1:] == [["rare", "2", "1"], ["common", "11", "3"], ["all", "12", "3"]]
    assert "<figcaption>0.png\ncommon, rare<" in page


def test_the_console_needs_none_of_a_run_folders_libraries():
    script = "import sys; from foveal.report.reporter import Reporter; Reporter().note('x'); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "tensorboard", "google_crc32c", "jinja2", "uharfbuzz"} & set(imported)
