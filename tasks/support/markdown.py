"""Writes the Markdown of artifacts. The names of tasks, paths and what a model wrote stay text in it."""

import html
import re
import shlex
import socket
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from seatrial.base.paths import display_path
from seatrial.base.text import printable
from seatrial.runs.folder import SCHEDULED_RUNS, SIDE_RUNS

_RELATIVE_PATH = re.compile(r"(?<![\w./])\./")
_CLOSING_COMMAND = re.compile(r"(?<=:) (seatrial .*)")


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

    A sentence becomes a paragraph, and indented lines become a code block. Each path of the run, and a command that
    ends a sentence, gets a code block of its own, which can be pasted anywhere.
    """
    blocks = []
    for is_indented, group in groupby("\n".join(lines).split("\n"), key=lambda line: line.startswith(" ")):
        if is_indented:
            blocks.append(code_block("\n".join(group)))
        else:
            for line in filter(None, group):
                blocks += _sentence(line, run_dir)
    if any(_has_other_relative_path(line, run_dir) for line in lines):
        blocks.append(paragraph(f"Relative paths begin in this folder on {socket.gethostname()}:"))
        blocks.append(code_block(str(Path.cwd())))
    return "\n\n".join(blocks)


def _sentence(line: str, run_dir: Path | None) -> list[str]:
    command = _CLOSING_COMMAND.search(line)
    if command:
        text = command[1]
        if _RELATIVE_PATH.search(text):
            text = f"cd {shlex.quote(str(Path.cwd()))} && {text}"
        return [paragraph(line[: command.start()]), code_block(text)]

    paths = _paths_of_run(line, run_dir)
    if paths and line[paths[-1].end() :] in ("", "."):
        line = line[: paths[-1].start()].rstrip()
    return [paragraph(line), *(code_block(str(Path(path[0]).absolute())) for path in paths)]


def _paths_of_run(line: str, run_dir: Path | None) -> list[re.Match[str]]:
    """Finds the paths inside the user's `run.dir`, which also holds checks, evaluations and scheduled runs."""
    if run_dir is None:
        return []
    while run_dir.parent.name in (SIDE_RUNS, SCHEDULED_RUNS):
        run_dir = run_dir.parent.parent
    return list(re.finditer(rf"(?<![\w./]){re.escape(display_path(run_dir))}(/\S*\w|(?![\w-]))", line))


def _has_other_relative_path(line: str, run_dir: Path | None) -> bool:
    return len(_RELATIVE_PATH.findall(line)) > len(_paths_of_run(line, run_dir))
