"""The grid of a classify project in a `Tab`, read and driven as a user does."""

from playwright.sync_api import expect


class Grid:
    def __init__(self, tab):
        self.tab, self.page, self.press = tab, tab.page, tab.press
        self.tiles = self.page.locator("#tiles .tile")
        self.loaded()

    def loaded(self):
        """Wait for the screen and its pictures."""
        expect(self.page.locator("#grid")).to_have_attribute("aria-busy", "false")
        self.page.wait_for_function("() => [...document.querySelectorAll('.tile img')].every((each) => each.complete)")

    def names(self, which=""):
        """The images on the screen whose tiles match a CSS selector."""
        return self.page.eval_on_selector_all(f"#tiles .tile{which}", "(all) => all.map((each) => each.dataset.name)")

    def having(self, state):
        return self.names(f"[data-state={state}]")

    @property
    def selected(self):
        return self.names("[aria-selected=true]")

    def tile(self, name):
        return self.tiles.nth(self.names().index(name))

    def click(self, name, *modifiers):
        self.tile(name).click(modifiers=modifiers)

    def turn(self, key):
        """Press a key that brings another screen, and return its images."""
        self.press(key)
        self.loaded()
        return self.names()

    def type_class(self, letters, key="Enter"):
        self.press("t")
        self.page.keyboard.type(letters)
        self.press(key)

    def stored(self):
        """The classes of each image that is done, as the server has them once the page says that all is saved."""
        expect(self.page.locator("#saving")).to_have_text("Saved")
        return classes_of_done(self.tab.server)


def classes_of_done(server):
    classes = {each["id"]: each["name"] for each in server.ask("GET", "project")["classes"]}
    labels = server.ask("POST", "labels/read", names=list(server.ask("GET", "images")["marks"]))["labels"]
    return {
        name: "+".join(sorted(classes[item["class"]] for item in each["objects"] if item["accepted"]))
        for name, each in labels.items()
        if each["done"]
    }
