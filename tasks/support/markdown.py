"""Writes the Markdown of artifacts. The names of tasks, paths and what a model wrote stay text in it."""

import html
import re
import socket
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from seatrial.base.paths import display_path
from seatrial.base.text import printable
from seatrial.runs.folder import SCHEDULED_RUNS, SIDE_RUNS

_RELATIVE_PATH = r"(?<![\w./])\./"


def paragraph(text: str) -> str:
    """It is written as HTML, because Markdown turns an address into a link even if every character is escaped."""
    escaped = html.escape(printable(text), quote=False)
    return "<p>" + escaped.replace("\n", "<br>") + "</p>"


def code_block(text: str) -> str:
    text = printable(text)
    longest_backticks = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_backticks + 1)
    return f"{fence}\n{text}\n{fence}"


def from_log_lines(lines: Sequence[str], run_dir: Path | None = None) -> str:
    """Turns lines that were written for a terminal into a page, whose reader has another working directory.

    A sentence becomes a paragraph, and indented lines become a code block. Paths in `run_dir` are given in full.
    """
    text = "\n".join(lines)
    root = None
    if run_dir:
        root = _outermost_folder(run_dir)
        shown = re.escape(display_path(root))
        text = re.sub(rf"(?<![\w./]){shown}(?![\w-])", lambda _: str(root), text)

    blocks = []
    for is_indented, group in groupby(text.split("\n"), key=lambda line: line.startswith(" ")):
        if is_indented:
            blocks.append(code_block("\n".join(group)))
        else:
            blocks += [_sentence(line, root) for line in group if line]
    if re.search(_RELATIVE_PATH, text):
        blocks += [
            paragraph(f"Relative paths begin in this folder on {socket.gethostname()}:"),
            code_block(str(Path.cwd())),
        ]
    return "\n\n".join(blocks)


def _sentence(line: str, root: Path | None) -> str:
    """A path of the run that ends the line gets a block of its own, from which it is easy to copy."""
    if root:
        ending = re.search(rf" ({re.escape(str(root))}(/\S*[^\s.])?)\.?$", line)
        if ending:
            return f"{paragraph(line[: ending.start()])}\n\n{code_block(ending[1])}"
    return paragraph(line)


def _outermost_folder(run_dir: Path) -> Path:
    """The `run.dir` that the user set, which holds the folders of checks, evaluations and scheduled runs."""
    while run_dir.parent.name in (SIDE_RUNS, SCHEDULED_RUNS):
        run_dir = run_dir.parent.parent
    return run_dir
