"""Headless Chromium: the one on PATH, or the one that FOVEAL_CHROMIUM names."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")
CHROMIUM = os.environ.get("FOVEAL_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="install Chromium or Chrome, or set FOVEAL_CHROMIUM")
expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
