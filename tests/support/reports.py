"""Reads a report, as a file or in a browser."""

import json
import re


def embedded_json(page_file, name):
    """The page's `data`, which has its tables, or its `texts`, which has the embedded episodes by their id."""
    return json.loads(re.search(f'<script id="{name}"[^>]*>(.*?)</script>', page_file.read_text())[1])


def texts(within, selector):
    """The text of each match in the view that is shown, with its white space collapsed."""
    return [" ".join(text.split()) for text in exact_texts(within, selector)]


def exact_texts(within, selector):
    return within.locator(selector).filter(visible=True).all_text_contents()


def after_move(page, move):
    """Does something that changes the address, and waits until the page has been drawn for it."""
    page.evaluate("() => { window.moved = new Promise((done) => addEventListener('hashchange', done, {once: true})) }")
    move()
    page.evaluate("() => window.moved.then(() => null)")


def follow(page, name, within=None):
    """Clicks the first visible link whose text begins with `name`."""
    link = (within or page).locator("a").filter(has_text=re.compile(f"^{re.escape(name)}"), visible=True).first
    after_move(page, link.click)


def go(page, address):
    after_move(page, lambda: page.evaluate("(address) => { location.hash = address }", address))
