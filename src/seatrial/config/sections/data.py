"""The `data` section of a config, and its sources of tasks."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    field_validator,
    model_validator,
)

from seatrial.base.settings import Settings
from seatrial.config.sections.fields import Text
from seatrial.config.warehouse import SNOWFLAKE, is_query, query_of


def source_prefix(path: str) -> str:
    """Return the prefix that names the kind of a task source, such as "hf:", or "" if the path has none."""
    match = re.match(r"[a-z][a-z0-9_-]*:", path)
    if match is None:
        return ""
    return match[0]


class Source(Settings):
    """One source of tasks. A plain string is short for `{path: ...}`."""

    path: Text
    """Where the tasks are: a folder of Harbor tasks, a file or folder of rows, a Hugging Face dataset, a Harbor \
dataset as `name@version`, a Snowflake table or query, or a `builtin:` name."""
    revision: str | None = None
    """The revision of a Hugging Face or Harbor dataset."""
    split: str | None = None
    """Read only the files of this split. By default the `train` split is read if there is one, and otherwise all \
files."""
    registry: str | None = None
    """The path or URL of a Harbor registry.json to use in place of Harbor's own registry."""
    shuffle_seed: NonNegativeInt | None = None
    """Shuffle the source with this seed before `rows` is applied. By default it is not shuffled."""
    shuffle: Literal["python", "arctic"] = "python"
    """How to shuffle. `python` uses Python's `random`. `arctic` drops the rows with an empty statement and then \
shuffles as pandas does, like the Arctic recipe."""
    rows: Annotated[str, Field(pattern=r"^(-?\d+)?:(-?\d+)?$")] = ":"
    """The rows or tasks to use, as a Python slice: `:800` is the first 800, and `-100:` is the last 100."""
    kind: Literal["localize", "fix"] = "localize"
    """The kind of task to make of SWE-smith, SWE-bench or SWE-Gym rows. In a `localize` task the agent names the code \
that must change. In a `fix` task it changes the code, and tests grade the change."""
    use_images: bool | None = None
    """Run fix tasks in the images that their rows name, instead of building each repository's environment with uv. By \
default the images are used, except in the `local` and `host` sandboxes."""
    name: Annotated[str, Field(pattern=r"^[\w-]{1,60}$")] | None = None
    """The source's name in the metrics, of letters, digits, `_` and `-`. By default it is the end of `path`."""
    weight: NonNegativeFloat | None = None
    """The source's share of the training draws, relative to the other sources' weights. A source without one counts \
as 1. If no source has one, every task is drawn equally often."""
    max_reward: PositiveFloat | None = None
    """Divide the source's rewards by this number, to put all sources on a common scale."""

    @property
    def prefix(self) -> str:
        """The prefix that names the kind of this source, such as "hf:". It is empty for a local path."""
        return source_prefix(self.path)

    @property
    def row_range(self) -> slice:
        start, stop = self.rows.split(":")
        return slice(int(start or 0), int(stop) if stop else None)

    @property
    def query(self) -> str | None:
        """The SQL that selects the rows of a Snowflake source. It is None for any other source."""
        if self.prefix != SNOWFLAKE:
            return None
        return query_of(self.path.removeprefix(SNOWFLAKE))

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any) -> Any:
        """Accept a bare string for `{path: ...}`, and `table` or `query` for a `snowflake:` path."""
        if isinstance(value, str):
            return {"path": value}
        if not isinstance(value, dict):
            return value
        given = [key for key in ("path", "table", "query") if key in value]
        if len(given) > 1:
            raise ValueError(f"a source has either {' or '.join(given)}")
        if given == ["query"] and not is_query(str(value["query"])):
            raise ValueError("a query must begin with SELECT or WITH")
        if given in (["table"], ["query"]):
            source = dict(value)
            source["path"] = f"{SNOWFLAKE}{source.pop(given[0])}"
            return source
        return value

    @model_validator(mode="after")
    def _only_files_have_splits(self) -> Self:
        if self.query and (self.split or self.revision):
            raise ValueError("a table has no split or revision. Choose its rows with a query")
        return self

    @model_validator(mode="after")
    def _a_shuffle_has_a_seed(self) -> Self:
        if self.shuffle == "arctic" and self.shuffle_seed is None:
            raise ValueError("shuffle needs a shuffle_seed. The Arctic recipe's is 42")
        return self


def source_names(sources: Sequence[Source]) -> list[str]:
    """Return a distinct name for each source. A repeated name gets a suffix: `tasks-2`, `tasks-3`."""
    taken = {source.name for source in sources}
    names = []
    for source in sources:
        name = source.name
        if name is None:
            last_part = Path(source.path.removeprefix(source.prefix)).name
            stem = re.sub(r"[^\w-]+", "-", last_part)[-60:].strip("-") or "source"
            candidates = [stem, *(f"{stem}-{number}" for number in range(2, len(sources) + 1))]
            name = next(candidate for candidate in candidates if candidate not in taken)
            taken.add(name)
        names.append(name)
    return names


class DataConfig(Settings):
    """The tasks to train and evaluate on."""

    train: tuple[Source, ...]
    """The tasks to train on: one source, or a list of sources. `seatrial eval` needs none if `data.eval` is set."""
    eval: tuple[Source, ...] = ()
    """The tasks to evaluate on: one source, or a list of sources. They are never trained on."""
    exclude: tuple[Text, ...] = ()
    """Patterns such as `db-*`. A task whose name matches one is neither trained on nor evaluated."""
    allow_hackable: bool = False
    """Train on the tasks that `seatrial check --all` found hackable. By default they are left out."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of `data.train` to hold out for evaluation when `data.eval` is not set. By default it is a third, \
up to 32 tasks, or a tenth if that is more."""
    reward_key: Text | None = None
    """The key in a verifier's reward.json that holds the reward. By default it is `reward`, or the file's only key."""
    repos: Path | None = None
    """A folder with git clones at `<owner>/<name>`. Rows and Arctic tasks use these clones instead of fetching from \
GitHub."""
    warm_start: Path | None = None
    """A Harbor job folder. Before RL starts, the model is fine-tuned on the job's rewarded trials."""

    @property
    def is_mixture(self) -> bool:
        """Whether any source has a `name`, a `weight` or a `max_reward`. The metrics are then kept by source too."""
        return any(source.name or source.weight is not None or source.max_reward for source in self.train + self.eval)

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each training source, by its name. It is empty if no source has a weight."""
        if all(source.weight is None for source in self.train):
            return {}
        weights = [1.0 if source.weight is None else source.weight for source in self.train]
        return dict(zip(source_names(self.train), weights, strict=True))

    @field_validator("train", "eval")
    @classmethod
    def _names_are_distinct(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        for name, uses in Counter(source.name for source in sources).items():
            if name and uses > 1:
                raise ValueError(f"{uses} sources have the name {name}. Give each its own")
        return sources

    @field_validator("train")
    @classmethod
    def _some_source_is_drawn(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        if sources and all(source.weight == 0 for source in sources):
            raise ValueError("every source has the weight 0, so no task would be drawn. Raise one")
        return sources

    @field_validator("eval")
    @classmethod
    def _evaluation_has_no_weights(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        if any(source.weight is not None for source in sources):
            raise ValueError("every held-out task counts equally, so these sources take no weight. Remove it")
        return sources
