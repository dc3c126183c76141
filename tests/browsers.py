"""Headless Chromium and Firefox: those on PATH, or those that FOVEAL_CHROMIUM and FOVEAL_FIREFOX name."""

import contextlib
import os
import shutil

import pytest
from marionette_driver.marionette import Marionette
from playwright.sync_api import expect, sync_playwright

NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome", "chrome")
"""The shell comes first: it has the same engine, and opens a page in about half the time."""
CHROMIUM = os.environ.get("FOVEAL_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
FIREFOX = os.environ.get("FOVEAL_FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="install Chromium or Chrome, or set FOVEAL_CHROMIUM")
needs_firefox = pytest.mark.skipif(not FIREFOX, reason="install Firefox, or set FOVEAL_FIREFOX")
expect.set_options(timeout=30_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@contextlib.contextmanager
def firefox():
    """Playwright drives only its own build of Firefox, so this is Mozilla's driver."""
    driver = Marionette(app="fxdesktop", bin=FIREFOX, port=0, headless=True, gecko_log="-")
    try:
        driver.start_session()
        driver.set_window_rect(width=1366, height=768)
        yield driver
    finally:
        driver.cleanup()
