"""What a visitor does on the page."""

from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from lookalike.gallery.store import case_id

MARKUP = "<img src=x onerror=alert(1)>"


def search_by(path):
    return f"#view=search&case={case_id(path)}"


def give(page, file):
    expect(page.locator("#file")).to_be_enabled()
    page.set_input_files("#file", file)


def settle(page):
    expect(page.locator("#busy")).to_be_hidden()


def rest(page):
    """Wait until the page shows the outcome of all that was done on it."""
    page.evaluate("async () => (await import('./actions.js')).untilSettled({ keepsFocus: true })")


def get(address, route, **asked):
    return httpx.get(f"{address}api/{route}", params=asked, trust_env=False, timeout=60).json()


class Network:
    """Holds back or fails the requests whose URL contains some text, as a slow or a broken server would."""

    def __init__(self, page, text):
        self._page, self._held, self.mode = page, [], "pass"
        # The route stays for good, since Chromium can lose running requests when the last route is removed.
        page.route(lambda url: text in url, self._answer)

    def _answer(self, route):
        if self.mode == "hold":
            self._held.append(route)
        elif self.mode == "fail":
            route.fulfill(status=500, body="")
        else:
            route.continue_()

    def wait(self):
        for _ in range(3000):
            if self._held:
                return
            self._page.wait_for_timeout(10)
        pytest.fail("No such request was made")

    def release(self):
        self.wait()
        self.mode = "pass"
        while self._held:
            self._held.pop(0).continue_()


def written_on_pictures(page):
    """From now on, record the text that the page draws on canvases. Returns a function that takes it out."""
    page.evaluate("""() => {
        const { fillText } = CanvasRenderingContext2D.prototype;
        window.written = [];
        CanvasRenderingContext2D.prototype.fillText = function (...values) {
            written.push(values[0]);
            fillText.apply(this, values);
        };
    }""")
    return lambda: " ".join(map(str, page.evaluate("written.splice(0)")))


def results(page, count=10):
    """Their names, once the search has come back."""
    expect(page.locator("#neighbours .open")).to_have_count(count)
    expect(page.locator("#found")).to_have_attribute("aria-busy", "false")
    return page.locator("#neighbours .open small:first-of-type").all_text_contents()


def names(rows):
    return [Path(row["path"]).name for row in rows]


def searching(page):
    return page.expect_response(lambda response: "/search?" in response.url)


def searches(page):
    return [url for url in page.asked if "/search?" in url]


def parameters(url):
    return parse_qs(urlsplit(url).query or urlsplit(url).fragment)


def type_filter(page, text):
    page.fill("#condition", text)
    page.press("#condition", "Enter")


def enter(field, text):
    """Key by key, since Firefox's driver cannot fill a field of numbers."""
    field.press("ControlOrMeta+a")
    field.press_sequentially(text)
    field.press("Enter")


def within(locator, x, y):
    frame = locator.bounding_box()
    return frame["x"] + x * frame["width"], frame["y"] + y * frame["height"]


def is_uncovered(locator):
    return locator.evaluate("(one, at) => one.contains(document.elementFromPoint(...at))", within(locator, 0.5, 0.5))


def drag(page, locator, *places):
    page.mouse.move(*within(locator, *places[0]))
    page.mouse.down()
    for place in places[1:]:
        page.mouse.move(*within(locator, *place))
    page.mouse.up()


def needs_chromium(page):
    if page.context.browser.browser_type.name != "chromium":
        pytest.skip("Only Chromium can be made to do this")


def downloaded(page, button, meanwhile=lambda: None):
    """Firefox saves it too, but its driver does not say so."""
    needs_chromium(page)
    with page.expect_download() as download:
        page.click(button)
        meanwhile()
    return download.value.path().read_bytes()


def swipe(page, locator, *fingers):
    """Each finger is a start and an end, as fractions of the element."""
    needs_chromium(page)
    session, ways = page.context.new_cdp_session(page), [[within(locator, *one) for one in own] for own in fingers]
    for step in range(6):
        points = [{"x": a[0] + step * (b[0] - a[0]) / 5, "y": a[1] + step * (b[1] - a[1]) / 5} for a, b in ways]
        session.send("Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": points})
    page.wait_for_timeout(150)  # So that it ends without a fling.
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def check_accessibility(page):
    from axe_playwright_python.sync_playwright import Axe

    settle(page)
    found = Axe().run(page).response["violations"]
    serious = [one for one in found if one["impact"] in ("serious", "critical")]
    assert [(one["id"], [node["html"] for node in one["nodes"]][:3]) for one in serious] == []
