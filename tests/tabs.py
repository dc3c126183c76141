"""A browser tab on the annotator's page, driven as a user drives it."""

import numpy as np
from playwright.sync_api import expect


class Tab:
    def __init__(self, context, server, name=None, task=None):
        """Open the page at the image `name`. In a new project it chooses `task`, or polygons."""
        self.server, self.page, self.errors = server, context.new_page(), []
        if name:
            server.ask("PUT", "place", name=name)
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("dialog", lambda dialog: dialog.accept())
        is_new = server.ask("GET", "project")["is_new"]
        self.page.goto(server.url)
        if is_new:
            self.page.click(f"#task-cards [value={task or 'instances'}]")
        self.ready()

    def ready(self):
        """Wait for the page, and note the size of the image that is open."""
        self.page.wait_for_selector("body[data-ready]")
        if name := self.page.title().rpartition(" \N{EN DASH} ")[0]:
            labels = self.server.ask("GET", "labels", name=name)
            self.size = np.array([labels["width"], labels["height"]])

    def by_name(self):
        self.page.select_option("#order", "name")
        return self

    def at(self, point):
        """Where a point of the image is on the screen, while the image is fitted to the window."""
        frame = self.page.locator("#shapes").bounding_box()
        room = np.array([frame["width"], frame["height"]])
        return (frame["x"], frame["y"]) + room / 2 + (point - self.size / 2) * ((room - 32) / self.size).min()

    def drag(self, start, *through, button="left", release=True):
        self.page.mouse.move(*self.at(start))
        self.page.mouse.down(button=button)
        for point in through:
            self.page.mouse.move(*self.at(point), steps=3)
        if release:
            self.page.mouse.up(button=button)

    def click(self, point, **options):
        self.page.mouse.click(*self.at(point), **options)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def draw(self, *corners):
        self.press("Escape", "p")
        for corner in corners:
            self.click(corner)
        self.press("Enter")

    def hold(self, route):
        """Keep this tab's requests to a route from the server. Calling the result lets them all go on."""
        held, is_holding = [], [True]
        self.page.route(f"**/api/{route}?*", lambda each: held.append(each) if is_holding else each.continue_())
        return lambda: [is_holding.clear(), *(each.continue_() for each in held)]

    def add_class(self, name):
        self.page.fill("#class-name", name)
        self.press("Enter")
        expect(self.page.locator("#classes")).to_contain_text(name)
        self.press("Escape")

    def saved(self, objects):
        expect(self.page.locator("#objects li")).to_have_count(objects)
        expect(self.page.locator("#saving")).to_have_text("Saved")
