import json
import re
from pathlib import Path

import pytest

from seatrial.base.errors import SetupError
from seatrial.config import load_config
from seatrial.config.template import reference_table, write_config

MINIMAL = "model:\n  name: org/model\ndata:\n  train: tasks\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "tasks").mkdir()
    monkeypatch.chdir(tmp_path)

    def load(*overrides, text=MINIMAL, name="run.yaml", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return load_config(name, overrides)

    return load


def test_every_format_and_encoding_gives_the_same_config(load):
    yaml = MINIMAL + "trainer:\n  learning_rate: 3e-6  # é\n"
    toml = 'model.name = "org/model"\ndata.train = ["tasks"]\n[trainer]\nlearning_rate = 3e-6\n'
    values = {"model": {"name": "org/model"}, "data": {"train": "./tasks/"}, "trainer.learning_rate": 3e-6}
    right = load(text=yaml)
    assert right.trainer.learning_rate == 3e-6
    for name, text in {"run.yaml": yaml, "run.toml": toml, "run.JSON": json.dumps(values, indent="\t")}.items():
        for mark, encoding in [
            ("", "utf-8"),
            ("", "utf-8-sig"),
            ("", "utf-16"),
            ("", "utf-16-be"),
            ("\ufeff", "utf-16-be"),
            ("", "cp1252"),
        ]:
            saved = mark + text.replace("\n", "\r\n")
            assert load(text=saved, name=name, encoding=encoding) == right, (name, encoding)


def test_paths_are_relative_to_the_file_and_overrides_to_the_working_directory(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "tasks"))
    text = "model: {name: ../tasks}\ndata: {train: ../tasks, eval: '~/'}\nrun: {dir: out é}"
    config = load(text=text, name="configs/run.yaml")
    assert {config.model.name, config.data.train[0].path, config.data.eval[0].path} == {str(tmp_path / "tasks")}
    assert config.run_dir == tmp_path / "configs" / "out é"
    for given, found in (("../tasks", tmp_path / "tasks"), ("last", "last")):
        earlier = text.replace("run: {", f"run: {{continue_from: {given}, ")
        assert load(text=earlier, name="configs/run.yaml").run.continue_from == found
    assert load("run.dir=2026", text=text, name="configs/run.yaml").run_dir == tmp_path / "2026"


def test_overrides_keep_their_siblings_and_their_text(load):
    config = load(
        "trainer.loss.algorithm=gspo",
        "trainer.betas=[0.5, 0.6]",
        "agent.kwargs.system_prompt=Rule: a=b # c",
        "agent.kwargs.max_line_chars=7",
        'rollout.stop="\\n"',
        "trainer.max_grad_norm=null",
        "data.train=tasks",
        text="model: {name: m}\ndata: {train: absent}\ntrainer: {loss: {kl_coefficient: 0.1}}\nsandbox:\n",
    )
    assert (config.trainer.loss.algorithm, config.trainer.loss.kl_coefficient) == ("gspo", 0.1)
    assert config.agent.kwargs == {"system_prompt": "Rule: a=b # c", "max_line_chars": 7}
    assert (config.trainer.betas, config.rollout.stop, config.trainer.max_grad_norm) == ((0.5, 0.6), ("\n",), None)


def test_the_default_run_folder_follows_the_settings_that_define_a_run(load):
    assert load().run_dir == load("trainer.max_training_steps=7").run_dir != load("run.seed=1").run_dir


MISTAKES = {
    "trainer.max_traning_steps=3": "no such setting. Did you mean trainer.max_training_steps?",
    "trainer.group_size=3": "Did you mean rollout.group_size?",
    "trainer.lr=1": "Did you mean trainer.learning_rate?",
    "rolout.max_turns=3": "rolout.max_turns: no such setting. Did you mean rollout.max_turns?",
    "trainer.loss.algorithm=GSP0": "Did you mean gspo?",
    "trainer.learning_rate=fast": "trainer.learning_rate: 'fast' will not do",
    "trainer.warmup_steps=true": "trainer.warmup_steps: true and false are not values",
    "rollout.temperature=0": "rollout.temperature: 0 will not do: it should be greater than 0",
    "rollout.top_p=0.8": "rollout.top_p: only 1 is accepted",
    "data.eval=./tsks": "data.eval: ./tsks does not exist. Did you mean ./tasks?",
    "model.name=./nowhere": "model.name: ./nowhere does not exist.",
    "agent=shell": "agent is a section, not a value. Did you mean agent.name?",
    "sandbox.kwargs.api_key=hunter2": "api_key looks like a secret",
    "steps": "'steps' is not an override",
}


def test_every_mistake_is_named_at_once(load):
    with pytest.raises(SetupError) as refusal:
        load(*MISTAKES)
    assert [words for words in MISTAKES.values() if words not in str(refusal.value)] == []
    assert len(refusal.value.problems) == len(MISTAKES) and "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.yaml", "", "model.name is required"),
        ("a.yaml", "- a list", "must hold sections"),
        ("a.yaml", "model:\n\tname: x", "line 2: .*not tabs"),
        ("a.yaml", MINIMAL + "model:\n  name: other", 'line 5: found duplicate key "model"'),
        ("a.yaml", "a: &a [*a]", "aliases"),
        ("a.yaml", "#" * (2 << 20), "limit of 1 MiB"),
        ("a.json", '{"model": {}, "model": {}}', "duplicate key"),
        ("a.yaml", "model:\n  name:\xa0x", "line 2 has a no-break space"),
        ("a.toml", "[model", "cannot be parsed"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_config_is_explained(load, name, text, words):
    with pytest.raises(SetupError, match=words):
        load(text=text, name=name)


@pytest.mark.parametrize("name", ["new.yaml", "new.toml", "new.json"])
def test_the_written_config_shows_the_true_defaults_and_overwrites_nothing(load, name):
    write_config(Path(name), all_settings=True)
    written = load_config(name)
    lines = Path(name).read_text().splitlines()
    uncommented = [line.replace("# ", "", 1) if line.lstrip().startswith("# ") else line for line in lines[2:]]
    assert load(text="\n".join([*lines[:2], *uncommented]), name=name) == written
    assert written.trainer == load().trainer
    with pytest.raises(SetupError, match="exists already"):
        write_config(Path(name))


def test_the_short_config_is_the_same_in_each_format_and_its_comments_are_settings(load):
    for name in ("new.yaml", "new.toml", "new.json"):
        write_config(Path(name))
        assert len(Path(name).read_text().splitlines()) <= 30
    assert load_config("new.yaml").trainer.max_training_steps == 3
    settings = [load_config(name, ["run.dir=run"]).model_dump() for name in ("new.yaml", "new.toml", "new.json")]
    assert settings[0] == settings[1] == settings[2]
    Path("held-out").mkdir()
    for name in ("new.yaml", "new.toml"):
        uncommented = re.sub(r"(?m)^( *)# (?=\w+(:| =) )", r"\1", Path(name).read_text())
        assert load(text=uncommented, name=name).trainer.lora.rank == 32


def test_the_reference_page_is_current():
    assert reference_table() in (Path(__file__).parents[2] / "docs/configuration.md").read_text()
