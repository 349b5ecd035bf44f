"""What the manual says exists. tests/flows/test_manual_commands.py runs its commands."""

import json
import re

import jsonschema
import pytest
import typer

from seatrial.cli.app import app
from seatrial.cli.commands.training import DEMO_CONFIG
from seatrial.config import Config
from seatrial.config.files import parse_yaml, read_config_file
from seatrial.config.keys import all_keys, is_section
from seatrial.config.schema import SCHEMA_FILE, schema_text
from tests.support.manual import PAGES, SKILL, blocks, commands
from tests.support.runs import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
NOT_IN_THE_SKILL = {"demo", "skill", "sync", "trajectory"}


@each_page
def test_its_commands_parse(page):
    group = typer.main.get_command(app)
    for name, *arguments in commands(page):
        group.commands[name].make_context(name, arguments)
    for name, rest in re.findall(r"`seatrial ([a-z][a-z-]*)([^`]*)`", page.read_text()):
        options = {option for parameter in group.commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= {"--help", *options}, name + rest


@pytest.mark.parametrize(("page", "left_out"), [(ROOT / "docs/runs.md", set()), (SKILL, NOT_IN_THE_SKILL)])
def test_it_has_every_command(page, left_out):
    named = set(re.findall(r"(?m)(?:^|`)seatrial ([a-z-]+)", page.read_text()))
    assert set(typer.main.get_command(app).commands) - named == left_out


def test_the_skills_own_figures_are_the_benchmarks():
    """The skill is installed without the manual, so it has copies."""
    rows = [row for row in SKILL.read_text().partition("## Reference figures")[2].splitlines() if row.startswith("|")]
    measured = [cell for row in rows[2:] if "Arctic" not in row for cell in row.split("|")[2:4]]
    figures = set(re.findall(r"\d[\d.,]*\d", " ".join(measured)))
    assert figures and figures <= set(re.findall(r"\d[\d.,]*\d", (ROOT / "docs/benchmarks.md").read_text()))


def test_the_tutorials_algorithm_is_the_example():
    example = (ROOT / "examples/custom_algorithm.py").read_text()
    assert example in blocks(ROOT / "docs/tutorial-own-parts.md", "python")


@each_page
def test_its_keys_exist(page):
    sections = "|".join({key.partition(".")[0] for key in all_keys()})
    text = re.sub(r"```python.*?```", "", page.read_text(), flags=re.DOTALL)
    if page.name == "arctic.md":  # That section is about SkyRL's keys.
        text = re.sub(r"## Overrides.*?\n## ", "", text, flags=re.DOTALL)
    named = set(re.findall(rf"[` ]((?:{sections})\.[a-z_.]*[a-z])[`= ]", text))
    known = {key for key in named if is_section(key) or any(f"{key}.".startswith(f"{real}.") for real in all_keys())}
    assert named - known <= {"run.log", "run.json", "trainer.log", "trainer.yaml", "run.state", "model.model_class"}


@each_page
def test_its_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else [""]
        assert heading in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], heading


@each_page
def test_its_yaml_is_a_part_of_a_config(page):
    for text in blocks(page, "yaml"):
        Config.model_validate({"model": {"name": "a"}, "data": {"train": "b"}} | parse_yaml(text))


def test_the_readme_lists_every_page_and_the_tutorials_first():
    listed = re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text().partition("## Manual")[2])
    assert set(listed) == {page.name for page in ROOT.glob("docs/*.md")}
    assert set(listed[:3]) == {page.name for page in ROOT.glob("docs/tutorial-*.md")}


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "src/seatrial").glob("**/*.py"))
    source += "".join(path.read_text() for top in ("flows", "tasks", "trainer") for path in (ROOT / top).rglob("*.py"))
    source = re.sub(r'"\s+f?"', "", source)
    quoted = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    parts = [part.strip() for message in quoted for part in message.split("...")]
    assert len(quoted) > 10 and not [part for part in parts if part not in source]


def test_the_schema_is_current_and_takes_configs_as_people_write_them():
    assert SCHEMA_FILE.read_text() == schema_text(), "run `make reference`"
    validator = jsonschema.Draft202012Validator(json.loads(schema_text()))
    for path in (DEMO_CONFIG, *ROOT.glob("examples/**/*.yaml")):
        validator.validate(read_config_file(path))
    assert validator.is_valid({"data": {"train": ["a", {"table": "A.B.C"}]}, "agent": None})
    for wrong in ({"rollout": {"group_size": 1}}, {"trainer": {"steps": 1}}, {"trainer": {"backend": "jax"}}):
        assert not validator.is_valid(wrong)
