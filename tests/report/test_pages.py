import subprocess
import sys
from html.parser import HTMLParser

from foveal.report.panels import Confusion, Gallery, Plot, Scores, Table
from foveal.report.reporter import Reporter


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
    """A run's report with `name` in each of the 18 places that show a user's text, and as a colour."""
    panels = [
        Table(name, [name], [[name]]),
        Confusion(name, [name, "~"], [[3, 1], [0, 0]]),
        Gallery(name, [(b"jpeg", name)], [(name, name)]),
        Plot(name, name, {name: [(0, 0.5), (10, 0.7)]}),
    ]
    with Reporter() as reporter:
        reporter.open(folder)
        for step in (1, 2):
            reporter.record({"step": step, "stage": "train", "val": {name: step / 4, "samples": 9}})
        reporter.warn(name)
        reporter.write_report(name, {"data": name}, Scores({name: 0.5}, {}, {name: 0.5}, 2), panels)
    return Parsed((folder / "report.html").read_text())


def test_users_names_stay_text(tmp_path):
    hostile = "\"'></title><img src=x onerror=hit()>&amp;{{ 7 * 7 }}"
    page, plain = report(tmp_path / "a/run", hostile), report(tmp_path / "b/run", "harmless")
    assert page.markup == plain.markup
    assert page.text == plain.text.replace("harmless", hostile)
    assert page.text.count(hostile) == 18


def test_the_console_needs_none_of_a_run_folders_libraries():
    script = "import sys; from foveal.report.reporter import Reporter; Reporter().note('x'); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "tensorboard", "google_crc32c", "jinja2", "uharfbuzz"} & set(imported)
