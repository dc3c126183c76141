import re

import pytest
from browsers import chromium
from tabs import Tab


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def open_tab(browser):
    """`open_tab(server, name)` is a `Tab`. A test's tabs share one browser profile, and none may throw an error."""
    context, tabs = browser.new_context(viewport={"width": 1366, "height": 768}), []
    yield lambda *given, **named: tabs.append(Tab(context, *given, **named)) or tabs[-1]
    context.close()
    errors = [str(error) for tab in tabs for error in tab.errors]
    assert [error for error in errors if not re.search("not answering|other labels", error)] == []
