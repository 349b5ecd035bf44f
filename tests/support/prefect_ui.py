"""Prefect's UI in a browser, as a user sees it through a forwarded port."""

import re
from contextlib import contextmanager

from tests.support.browser import visit
from tests.support.outages import Relay
from tests.support.processes import eventually


class PrefectUi:
    def __init__(self, page, address):
        self.page = page
        self.address = address

    def log_in(self, password):
        self.page.locator("input[type=password]").fill(password)
        self.page.keyboard.press("Enter")

    def log(self, until):
        """The messages of the open run's log, up to the one that holds `until`. The UI draws only those in view."""
        self.page.get_by_role("tab", name="Logs").click()
        messages = self.page.locator("[role=tabpanel] .select-auto")
        messages.first.wait_for()
        seen = {}

        def scroll():
            seen.update(dict.fromkeys(messages.all_inner_texts()))
            messages.last.evaluate("message => message.scrollIntoView()")
            return any(until in each for each in seen)

        assert eventually(scroll, 120), list(seen)
        return list(seen)

    @contextmanager
    def artifact(self, name):
        """Opens an artifact of the open run, and yields the element with its content."""
        self.page.get_by_role("tab", name="Artifacts").click()
        self.page.get_by_role("heading", name=f"seatrial-{name}", exact=True).click()
        content = self.page.locator("[data-testid=markdown-display], [data-testid=table-display]")
        content.locator("p, pre, td").first.wait_for()
        yield content
        self.page.go_back()

    def fits(self, content, width):
        """Whether the element needs no sideways scrolling in a window of this width."""
        size = self.page.viewport_size
        self.page.set_viewport_size(size | {"width": width})
        fits = eventually(lambda: content.evaluate("e => e.getBoundingClientRect().left + e.scrollWidth") <= width)
        self.page.set_viewport_size(size)
        return fits


def _without_timeline(route):
    route.fulfill(content_type="text/javascript", body="export const FlowRunGraph = () => null")


@contextmanager
def forwarded_ui(chromium, address):
    """Opens the UI through a relay on another port. A request to anywhere else is refused, and fails the test."""
    relay = Relay(address)
    strays = []

    def refuse(route):
        strays.append(route.request.url)
        route.abort()

    try:
        with visit(chromium, "about:blank", reduced_motion="reduce") as seen:
            seen.page.context.route(re.compile(f"^(?!{re.escape(relay.url)}/)"), refuse)
            # The timeline above the tabs is drawn with WebGL. With no GPU, that takes more CPU than all the rest.
            seen.page.context.route(f"{relay.url}/**/flow-run-graph-*.js", _without_timeline)
            seen.page.on("websocket", lambda socket: strays.append(socket.url))
            seen.page.goto(relay.url)
            yield PrefectUi(seen.page, relay.url)
    finally:
        relay.cut()
    assert not strays
