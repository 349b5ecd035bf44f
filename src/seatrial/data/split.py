"""Splits the tasks into a training set and a held-out set.

With `run.continue_from`, a task that any of the earlier runs trained on is never held out.
"""

import hashlib
import logging
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal

from seatrial.base.errors import SetupError, did_you_mean
from seatrial.base.files import folder_digest
from seatrial.config.sections import DataConfig, source_names
from seatrial.data.snapshots import QuerySnapshots
from seatrial.data.sources import FixExporter, export_source
from seatrial.data.task_folders import read_metadata
from seatrial.runs.records import TaskHistory, TaskRef, TaskSplit

logger = logging.getLogger(__name__)

type ChangedFunctions = Mapping[TaskRef, Sequence[str]]
"""The functions in which each task has its bug, as its `[metadata]` lists them. Most tasks list none."""
type UnusableFinder = Callable[[Sequence[TaskRef]], Mapping[TaskRef, str]]
"""Returns those of the tasks that cannot run, each with a line that all tasks with its kind of problem share."""

CANNOT_RUN = "cannot run"
"""The verdict, in a split's `left_out`, of a task that the run itself found unusable."""
_FEWEST_TO_COMPARE = 6
"""On fewer tasks, `seatrial compare` finds no difference clear."""
_ENOUGH_TO_COMPARE = 32
"""By default, a third of the tasks is held out until there are this many, and a tenth once that is more."""


def export_split(
    data: DataConfig,
    *,
    eval_max_tasks: int | None,
    bad: Mapping[str, str] | None = None,
    snapshots: QuerySnapshots | None = None,
    earlier: TaskHistory | None = None,
    fix: FixExporter | None = None,
    find_unusable: UnusableFinder = lambda _: {},
    begun: TaskSplit | None = None,
    only_scores: bool = False,
) -> TaskSplit:
    """Export every source in `data`, and decide which tasks are trained on and which are evaluated on.

    `bad` maps the digests of broken tasks to their verdicts. Those tasks, the unusable ones and those that
    `data.exclude` names are removed after the split is made, so they do not affect it.

    `snapshots` is needed if a source is a Snowflake table or query. `earlier` is the split of the runs that this run
    continues. `fix` is needed if a source has rows of the kind `fix`. `begun` is the split of a run that is resumed.
    With `only_scores`, the training set may be empty, so that an evaluation can score the training tasks.
    """
    earlier = earlier or TaskHistory()
    train_functions = _export_tasks(data, "train", snapshots, fix)
    eval_functions = _export_tasks(data, "eval", snapshots, fix)
    train = list(train_functions)
    held_out = list(eval_functions)
    excluded = _excluded_among(train + held_out, data.exclude)
    if begun:
        late = _newly_usable_rows(train + held_out, begun) - excluded
        train = [task for task in train if task not in late]
        held_out = [task for task in held_out if task not in late]
    if not data.eval and eval_max_tasks != 0:
        held_out = hold_out(train, data.eval_fraction, earlier, train_functions)
    train = _without_held_out(train, held_out, warn=bool(data.eval) and not only_scores)
    if data.eval:
        _warn_of_shared_functions({task: train_functions[task] for task in train}, eval_functions)
        held_out = never_trained_on(held_out, train, earlier)

    wanted = [task for task in train + held_out if task not in excluded]
    left_out = _broken_among(wanted, bad or {})
    candidates = [task for task in wanted if left_out.get(task.digest, CANNOT_RUN) == CANNOT_RUN]
    unusable = find_unusable(candidates)
    left_out |= {task.digest: CANNOT_RUN for task in unusable}
    unavailable = excluded | {task for task in wanted if left_out.get(task.digest) == CANNOT_RUN}
    lost_training_set = unavailable.issuperset(train)
    lost_held_out_set = bool(held_out) and unavailable.issuperset(held_out)
    if not data.eval and held_out and (lost_training_set or lost_held_out_set):
        # So few tasks can run that they all fell on one side, and only a split of their own leaves two sets.
        available = [task for task in train + held_out if task not in unavailable]
        held_out = hold_out(available, data.eval_fraction, earlier, train_functions)
        train = _without_held_out(available, held_out, warn=False)
    if data.eval and eval_max_tasks != 0 and lost_held_out_set:
        raise _none_left("data.eval", held_out, unusable)
    needs_training_set = not (only_scores and data.eval)
    if needs_training_set and unavailable.issuperset(train):
        raise _none_left("data.train", train or wanted, unusable)
    _log_unusable(unusable, len(wanted))

    train = [task for task in train if task not in excluded and task.digest not in left_out]
    held_out = [task for task in held_out if task not in excluded and task.digest not in left_out]
    if needs_training_set and not train:
        raise _none_left("data.train", [], unusable)

    held_out = in_scoring_order(held_out, earlier)
    scored = held_out[:eval_max_tasks]
    unscored = [task.name for task in held_out[len(scored) :]]
    return TaskSplit(tuple(train), tuple(scored), left_out, unscored, earlier)


def drawn_task(tasks: Sequence[TaskRef], seed: int, draw: int) -> TaskRef:
    """Return the task of draw number `draw`. Each epoch has every task once, in an order that only the seed decides."""
    epoch, place = divmod(draw, len(tasks))
    return tasks[_epoch_order(len(tasks), seed, epoch)[place]]


@lru_cache(maxsize=4)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}:{epoch}").sample(range(count), count)


def hold_out(
    tasks: Sequence[TaskRef], fraction: float | None, earlier: TaskHistory, functions: ChangedFunctions | None = None
) -> list[TaskRef]:
    """Choose about `fraction` of the tasks for evaluation, or without one, enough to compare two models.

    Whole families (repositories) are held out where their sizes allow it, so that the model is not evaluated on a
    repository that it was trained on. Tasks with a bug in the same function are always on the same side. A task,
    function or family stays in the set in which earlier runs put it.
    """
    if fraction == 0 or len({task.digest for task in tasks}) < 2:
        return []
    trained_names = set(earlier.trained_names)
    trained_digests = set(earlier.trained_digests)
    held_names = set(earlier.held_out_names)
    trained = {task for task in tasks if task.name in trained_names or task.digest in trained_digests}
    clusters = _clusters(tasks, functions or {})
    for cluster in clusters:
        if trained.intersection(cluster):
            trained.update(task for task in cluster if task.name not in held_names)
        elif any(task.name in held_names for task in cluster):
            held_names.update(task.name for task in cluster)
    untrained = [task for task in tasks if task not in trained]
    already_held = [task for task in untrained if task.name in held_names]
    wanted, limit = _held_out_size(len(tasks), fraction)

    trained_families = {task.family for task in trained}
    sizes = Counter(task.family for task in untrained if task.family not in trained_families)
    held_families = {task.family for task in already_held} - trained_families
    count = sum(task.family in held_families or task.name in held_names for task in untrained)
    shuffled = {family: sizes[family] for family in sorted(sizes.keys() - held_families, key=_stable_rank)}
    chosen = _first_that_fit(shuffled.items(), wanted - count, limit - count)
    if fraction is None and chosen.total() < wanted - count:  # Small families may have left no room for a larger one.
        largest_first = _first_that_fit(Counter(shuffled).most_common(), wanted - count, limit - count)
        chosen = max(chosen, largest_first, key=Counter.total)
    held_families.update(chosen)
    if held_families:
        return [task for task in untrained if task.family in held_families or task.name in held_names]

    # No whole family fits, so clusters are held out.
    held = already_held
    undecided = [cluster for cluster in clusters if cluster[0] not in trained and cluster[0].name not in held_names]
    for cluster in undecided:
        if len(held) < wanted and len(held) + len(cluster) <= limit:
            held += cluster
    if not held and undecided and len(clusters) > 1:
        return min(undecided, key=len)
    if len(clusters) == 1 and not held:
        logger.warning("No task is held out, because the bugs of all the tasks share a function.")
    return held


def _held_out_size(total: int, fraction: float | None) -> tuple[int, int]:
    """Return how many of `total` tasks to hold out, and the most that may be held out to keep a family whole."""
    if fraction is not None:
        wanted = max(1, round(fraction * total))
        return wanted, min(2 * wanted, total - 1)
    half = total // 2
    fewest = _FEWEST_TO_COMPARE if half >= _FEWEST_TO_COMPARE else 2  # A standard error needs two.
    wanted = max(fewest, min(round(total / 3), _ENOUGH_TO_COMPARE), round(total / 10))
    return min(wanted, half), min(2 * wanted, half)


def _first_that_fit(family_sizes: Iterable[tuple[str, int]], wanted: int, limit: int) -> Counter[str]:
    """Take families in their order until they have `wanted` tasks, passing over those that would exceed `limit`."""
    chosen: Counter[str] = Counter()
    count = 0
    for family, size in family_sizes:
        if count < wanted and count + size <= limit:
            chosen[family] = size
            count += size
    return chosen


def _clusters(tasks: Sequence[TaskRef], functions: ChangedFunctions) -> list[list[TaskRef]]:
    """Group the tasks that are linked by bugs in the same functions, and shuffle the groups as every run does.

    A task that lists no function is a group of its own.
    """
    tasks_by_function: dict[tuple[str, str], list[TaskRef]] = {}
    for task in tasks:
        for function in functions.get(task, ()):
            tasks_by_function.setdefault((task.family, function), []).append(task)
    clusters = []
    placed = set()
    for first in sorted(tasks, key=lambda task: _stable_rank(task.name)):
        cluster = []
        pending = [first]
        while pending:
            task = pending.pop()
            if task in placed:
                continue
            placed.add(task)
            cluster.append(task)
            for function in functions.get(task, ()):
                pending += tasks_by_function.pop((task.family, function), [])
        if cluster:
            clusters.append(cluster)
    # The rank of a group's first task would favour large groups.
    return sorted(clusters, key=lambda cluster: _stable_rank(min(functions.get(cluster[0]) or [cluster[0].name])))


def _warn_of_shared_functions(train: ChangedFunctions, held_out: ChangedFunctions) -> None:
    trained = {(task.family, function) for task, functions in train.items() for function in functions}
    shared = [task for task in held_out if trained & {(task.family, function) for function in held_out[task]}]
    if shared:
        logger.warning(
            "%d tasks of data.eval have their bug in a function that also has a bug in data.train. "
            "To keep them apart, list both folders in data.train, and leave out data.eval.",
            len(shared),
        )


def never_trained_on(held_out: Sequence[TaskRef], train: Sequence[TaskRef], earlier: TaskHistory) -> list[TaskRef]:
    """Return the tasks of `data.eval` that no earlier run trained on, and warn about the others.

    A task is recognised by its content. The two sets may use one name for different tasks, so a task is recognised by
    its name only if that name has moved from the training set to `data.eval`.
    """
    trained_digests = set(earlier.trained_digests)
    moved_names = set(earlier.trained_names) - set(earlier.held_out_names) - {task.name for task in train}
    unseen = [task for task in held_out if task.digest not in trained_digests and task.name not in moved_names]
    if len(unseen) < len(held_out):
        logger.warning(
            "%d tasks of data.eval are not scored, because an earlier run trained these weights on them.",
            len(held_out) - len(unseen),
        )
    return unseen


def in_scoring_order(held_out: Sequence[TaskRef], earlier: TaskHistory) -> list[TaskRef]:
    """Sort the held-out tasks, of which `trainer.eval_max_tasks` takes the first.

    The tasks that earlier runs held out come first, so that the scores of the runs can be compared.
    """
    places = {name: place for place, name in enumerate(earlier.held_out_names)}
    return sorted(held_out, key=lambda task: (places.get(task.name, len(places)), _stable_rank(task.name)))


def _stable_rank(name: str) -> bytes:
    """Return a sort key that shuffles names in the same way in every run."""
    return hashlib.sha256(name.encode(errors="replace")).digest()


def _export_tasks(
    data: DataConfig, part: Literal["train", "eval"], snapshots: QuerySnapshots | None, fix: FixExporter | None
) -> ChangedFunctions:
    """Export the sources of `data.train` or `data.eval`. A repeated task name gets a suffix: `name~2`, `name~3`."""
    tasks = {}
    uses: Counter[str] = Counter()
    sources = getattr(data, part)
    for source, source_name in zip(sources, source_names(sources), strict=True):
        name_in_metrics = source_name if data.is_mixture else None
        try:
            if snapshots and source.query:
                source = snapshots.as_file(source)
            folders = export_source(source, data.repos, fix)
        except SetupError as error:
            raise SetupError(f"data.{part}: {error}") from error
        for folder, name in folders.items():
            uses[name] += 1
            if uses[name] > 1:
                name = f"{name}~{uses[name]}"
            metadata = read_metadata(folder)
            family = str(metadata.get("family") or metadata.get("repo") or name)
            task = TaskRef(
                name, str(folder), folder_digest(folder.resolve()), family, name_in_metrics, source.max_reward
            )
            tasks[task] = _functions_in(metadata)
    return tasks


def _newly_usable_rows(tasks: Sequence[TaskRef], begun: TaskSplit) -> set[TaskRef]:
    """Return the tasks of rows that were skipped when the run began, as when their repository could not be fetched.

    A resumed run does without them, because one task more would change the split and every draw.
    """
    if not begun.left_out.keys() <= {task.digest for task in tasks}:
        return set()  # A task that was left out has changed, and cannot be told from a new one.
    exports = {task.row_export for task in begun.train + begun.eval} - {None}
    names = {task.name for task in begun.train + begun.eval}.union(begun.unscored)
    digests = {task.digest for task in tasks if task.name in names}.union(begun.left_out)
    return {task for task in tasks if task.row_export in exports and task.digest not in digests}


def _functions_in(metadata: Mapping[str, Any]) -> list[str]:
    functions = metadata.get("changed_functions")
    if not isinstance(functions, list):
        return []
    return [str(function) for function in functions]


def _without_held_out(train: list[TaskRef], held_out: list[TaskRef], *, warn: bool) -> list[TaskRef]:
    """Return the training tasks whose content is not also held out, and log how the two sets overlap."""
    digests = {task.digest for task in held_out}
    kept = [task for task in train if task.digest not in digests]
    if warn and len(kept) < len(train):
        logger.warning("%d tasks of data.train are also in data.eval, and are not trained on.", len(train) - len(kept))
    families = {task.family for task in kept if task.family != task.name}
    shared = sum(task.family in families for task in held_out)
    if shared:
        logger.info("%d held-out tasks are from repositories that are also trained on.", shared)
    return kept


def _broken_among(tasks: Sequence[TaskRef], verdicts: Mapping[str, str]) -> dict[str, str]:
    """Return the verdicts that concern these tasks, by digest, and log the counts of those that an audit gave."""
    broken = {task.digest: verdicts[task.digest] for task in tasks if task.digest in verdicts}
    audited = Counter(verdict for verdict in broken.values() if verdict != CANNOT_RUN)
    if audited:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in audited.most_common())
        logger.info("%d tasks are left out, as `seatrial check` found: %s.", audited.total(), counts)
    return broken


def _excluded_among(tasks: Sequence[TaskRef], patterns: Sequence[str]) -> set[TaskRef]:
    """Return the tasks that `data.exclude` names, and warn of a pattern that names none."""
    excluded: set[TaskRef] = set()
    for pattern in patterns:
        matched = {task for task in tasks if _is_named(task, pattern)}
        if not matched:
            suggestion = did_you_mean(pattern, [task.name for task in tasks])
            logger.warning("data.exclude: %r matches no task.%s", pattern, suggestion)
        excluded |= matched
    if excluded:
        logger.info("%d tasks are left out, because data.exclude names them.", len(excluded))
    return excluded


def _is_named(task: TaskRef, pattern: str) -> bool:
    """A name may be a path, such as `web/login`. A pattern may match all of it, or any folders within it."""
    pattern = pattern.removeprefix("./").strip("/")
    name = f"/{re.sub(r'~\d+$', '', task.name)}/"  # The suffix only tells two tasks of one name apart.
    return task.name == pattern or fnmatchcase(name, f"*/{pattern}/*") or fnmatchcase(task.name, pattern)


def _log_unusable(unusable: Mapping[TaskRef, str], total: int) -> None:
    if unusable:
        lines = [f"  - {line}" for line, _ in Counter(unusable.values()).most_common()]
        heading = f"{len(unusable)} of {total} tasks are left out, because they cannot run here:"
        logger.warning("%s", "\n".join([heading, *lines]))


def _none_left(key: str, tasks: Sequence[TaskRef], unusable: Mapping[TaskRef, str]) -> SetupError:
    reasons = Counter(unusable[task] for task in tasks if task in unusable)
    if reasons:
        return SetupError(*(f"{key}: {line}" for line, _ in reasons.most_common()))
    left_out = "the tasks of data.exclude and those found broken"
    if key == "data.train":
        left_out = "the tasks of data.eval, those of data.exclude and those found broken"
    return SetupError(f"{key}: none is left, once {left_out} are left out.")
