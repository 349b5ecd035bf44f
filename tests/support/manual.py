"""The commands and the code that the manual and the skill show."""

import re
import shlex

from tests.support.runs import ROOT

SKILL = ROOT / "skills/seatrial/SKILL.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), SKILL]

NOT_HERE = {
    r"^make test": "It is what runs the tests.",
    r"^pip install": "It would change the tests' own environment. test_package.py installs the package.",
    r"--device cuda": "It needs a GPU.",
    r"ranks\.nodes=2|^torchrun": "It needs two machines. test_ranks.py has a second node on this one.",
    r"reference_job": "It needs published rows and their repositories, and trains a real model for a long time.",
    r"^vllm serve .*tuned|--model tuned": "It needs a real vLLM, with its chat API.",
    r"pytest -m vllm": "It needs a real vLLM.",
}
"""The commands that no test runs, each with the reason."""
_PROGRAMS = "cd|cortex-training|export|make|mkdir|pip|prefect|pytest|python|seatrial|source|torchrun|vllm"


def command_lines(page):
    """Each shell command in the page's code, without its comment."""
    text = re.sub(r"\\\n *", "", page.read_text())
    lines = re.findall(r"^    (\S.*)", re.sub(r"(?ms)^```.*?^```", "", text), re.MULTILINE)
    lines = [line for line in lines if re.match(rf"(\w+=\S+ )*({_PROGRAMS}) ", line)]
    lines += "".join(blocks(page, "sh")).splitlines()
    return [re.sub(r" +# .*", "", line) for line in lines]


def runnable(page):
    return [line for line in command_lines(page) if not any(re.search(pattern, line) for pattern in NOT_HERE)]


def benchmark_line(name):
    """The command that docs/benchmarks.md gives for `benchmarks/NAME.py`."""
    return next(line for line in runnable(ROOT / "docs/benchmarks.md") if f"benchmarks/{name}.py" in line)


def commands(page):
    """The arguments of each `seatrial` command."""
    return [shlex.split(line)[1:] for line in command_lines(page) if line.startswith("seatrial ")]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
