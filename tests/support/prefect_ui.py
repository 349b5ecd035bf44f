"""Prefect's UI in a browser, as a user sees it through a forwarded port."""

import re
from contextlib import contextmanager

from tests.support.browser import browser, visit
from tests.support.outages import Relay


class PrefectUi:
    def __init__(self, page, address):
        self.page = page
        self.address = address

    def log_in(self, password):
        self.page.locator("input[type=password]").fill(password)
        self.page.keyboard.press("Enter")

    def open_run(self, name):
        self.page.get_by_role("link", name="Runs", exact=True).first.click()
        self.page.get_by_role("link", name=name, exact=True).click()
        self.page.get_by_role("tab", name="Logs").wait_for()

    def log(self, until):
        """The text of the open run's Logs tab, once it shows `until`."""
        self.page.get_by_role("tab", name="Logs").click()
        panel = self.page.get_by_role("tabpanel", name="Logs")
        panel.get_by_text(until).first.wait_for()
        return panel.inner_text()

    @contextmanager
    def artifact(self, name):
        """Opens an artifact of the open run, and yields the element with its content."""
        self.page.get_by_role("tab", name="Artifacts").click()
        self.page.get_by_role("heading", name=f"seatrial-{name}", exact=True).click()
        content = self.page.locator("[data-testid=markdown-display], [data-testid=table-display]")
        content.locator("p, td").first.wait_for()
        yield content
        self.page.go_back()

    def width(self):
        """How wide the page is, with all that one would have to scroll to."""
        return self.page.evaluate(
            "Math.max(...[document.documentElement, ...document.querySelectorAll('main')].map(e => e.scrollWidth))"
        )


@contextmanager
def forwarded_ui(address, **options):
    """Opens the UI through a relay on another port. A request to anywhere else is refused, and fails the test."""
    relay = Relay(address)
    strays = []

    def refuse(route):
        strays.append(route.request.url)
        route.abort()

    try:
        with browser() as chromium, visit(chromium, "about:blank", reduced_motion="reduce", **options) as seen:
            seen.page.context.route(re.compile(f"^(?!{re.escape(relay.url)}/)"), refuse)
            seen.page.on("websocket", lambda socket: strays.append(socket.url))
            seen.page.goto(relay.url)
            yield PrefectUi(seen.page, relay.url)
    finally:
        relay.cut()
    assert not strays
