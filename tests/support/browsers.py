"""Chromium and Firefox behind one small interface, so that a test of the report can run in both.

Playwright can't drive a distribution's Firefox, so that one is driven by Mozilla's Marionette. Clicks and keys are real
input events in both. Neither browser may use the network.
"""

import contextlib
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from marionette_driver import By
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette
from playwright.sync_api import sync_playwright

WINDOW_HEIGHT = 900
# A script that returns the RGBA values of a canvas, and one that tells whether it has a pixel of a colour.
PIXELS = """(canvas) => {
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  return copy.getImageData(0, 0, canvas.width, canvas.height).data;
}"""
PAINTED = f"""(canvas, [red, green, blue]) => {{
  const data = ({PIXELS})(canvas);
  const near = (at, value) => Math.abs(data[at] - value) < 12;
  return data.some((_, at) => at % 4 === 0 && near(at, red) && near(at + 1, green) && near(at + 2, blue));
}}"""

_VISITS = itertools.count()
_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-breakpad",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
_FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.newtabpage.enabled": False,
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "extensions.update.enabled": False,
    "general.smoothScroll": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "toolkit.telemetry.enabled": False,
}
_FIREFOX_KEYS = {
    "ArrowUp": Keys.ARROW_UP,
    "ArrowDown": Keys.ARROW_DOWN,
    "ArrowLeft": Keys.ARROW_LEFT,
    "ArrowRight": Keys.ARROW_RIGHT,
    "End": Keys.END,
    "Enter": Keys.ENTER,
    "Tab": Keys.TAB,
}


class Browser:
    """What both browsers do in the same way. Subclasses have `js`, `reload`, `click`, `fill`, `select` and `press`."""

    problems = ()
    """The page's errors, console messages and requests. Only Chromium reports them."""

    def open(self, path, width=1300, fragment=""):
        # Without a new query, a browser would not load a file again that it is already showing.
        self._go_to(f"{Path(path).absolute().as_uri()}?{next(_VISITS)}{fragment}", width)
        self.wait_for_drawing()
        assert not self.problems and self.count("main")

    def wait_for_drawing(self):
        self.js("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(() => resolve(null))))")

    def each(self, selector, expression):
        """Return the value of a JavaScript expression of `node`, for each element that matches."""
        return self.js(f"[...document.querySelectorAll({json.dumps(selector)})].map((node) => {expression})")

    def texts(self, selector):
        """Return the texts that the user can see, which leaves out whatever is folded."""
        texts = self.each(selector, "node.checkVisibility() ? node.innerText : null")
        return [text for text in texts if text is not None]

    def text(self, selector):
        """Return the visible text of the first element that matches, on one line."""
        return " ".join(self.texts(selector)[0].split())

    def count(self, selector):
        return len(self.each(selector, "0"))


class Chromium(Browser):
    def __init__(self, page):
        self.page = page
        self.problems = []
        page.set_default_timeout(20_000)
        page.on("console", lambda message: self.problems.append(message.text))
        page.on("pageerror", lambda error: self.problems.append(error))
        page.on("request", lambda request: request.is_navigation_request() or self.problems.append(request.url))

    def _go_to(self, address, width):
        self.problems.clear()
        self.page.set_viewport_size({"width": width, "height": WINDOW_HEIGHT})
        self.page.goto(address)

    def js(self, expression):
        return self.page.evaluate(expression)

    def reload(self):
        # The page reloads itself, because the browser's own process learns of a new URL only after a delay.
        with self.page.expect_event("load"):
            self.page.evaluate("location.reload()")

    def click(self, selector, index=0):
        self.page.locator(selector).nth(index).click()

    def fill(self, selector, text):
        self.page.fill(selector, text)

    def select(self, selector, value):
        self.page.select_option(selector, value)

    def press(self, key):
        self.page.keyboard.press(key)


class Firefox(Browser):
    def __init__(self, marionette):
        self._marionette = marionette

    def _go_to(self, address, width):
        self._marionette.set_window_rect(width=width, height=WINDOW_HEIGHT)
        self._marionette.navigate(address)

    def js(self, expression):
        return self._marionette.execute_script(f"return {expression}", sandbox=None)

    def reload(self):
        self._marionette.refresh()

    def click(self, selector, index=0):
        self._marionette.find_elements(By.CSS_SELECTOR, selector)[index].click()

    def fill(self, selector, text):
        field = self._marionette.find_element(By.CSS_SELECTOR, selector)
        field.send_keys(Keys.BACK_SPACE * len(field.get_property("value")) + text)

    def select(self, selector, value):
        self.click(f"{selector} option[value={json.dumps(value)}]")

    def press(self, key):
        code = _FIREFOX_KEYS[key]
        self._marionette.actions.sequence("key", "keyboard").key_down(code).key_up(code).perform()


def _find_program(*names):
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip(f"needs {names[0]} on the PATH")
    return program


@contextlib.contextmanager
def chromium():
    program = _find_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield Chromium(playwright.chromium.launch(executable_path=program, args=_CHROMIUM_FLAGS).new_page())


@contextlib.contextmanager
def firefox():
    program = Path(_find_program("firefox-esr", "firefox")).resolve()
    with tempfile.TemporaryDirectory(prefix="firefox") as folder:
        marionette = Marionette(
            bin=str(program),
            app="fxdesktop",
            port=0,
            headless=True,
            prefs=_FIREFOX_PREFERENCES,
            workspace=folder,
            gecko_log=f"{folder}/gecko.log",
        )
        try:
            marionette.start_session()
            yield Firefox(marionette)
        finally:
            marionette.cleanup()
