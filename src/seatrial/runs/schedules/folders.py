"""Finds the folder of a schedule whose config sets no `run.dir`. It stays the same when the config is edited."""

from pathlib import Path

from seatrial.config import Config, load_config
from seatrial.config.resuming import StoredSettings, config_name_of
from seatrial.runs.schedules.series import Series


def claim_series(config: Config, schedule: str | None) -> Series:
    """The series of a schedule, which is begun if there is none. A schedule with no name has its config's."""
    if _names_its_folder(config):
        return Series(config.run_dir)
    config_name = config.origins.config_name
    schedule = schedule or config_name
    all_series = _all_series()
    series = next((each for each in all_series if each.owner().get("schedule") == schedule), None)
    series = series or _unclaimed_series(config, schedule, all_series) or _new_series(config)
    series.record_owner(schedule, config_name)
    return series


def folder_of(config: Config, schedule: str | None = None) -> Path:
    """Returns the folder that a config means in a command such as `status`: its run's, or else its schedule's."""
    if _names_its_folder(config) or (schedule is None and (config.run_dir / "run.json").exists()):
        return config.run_dir
    all_series = _all_series()
    by_schedule = [each for each in all_series if schedule and each.owner().get("schedule") == schedule]
    by_settings = [each for each in all_series if each.path.parent == config.run_dir]
    by_config = [each for each in all_series if each.owner().get("config") == config.origins.config_name]
    found = by_schedule or by_settings or by_config
    if found:
        return found[0].path.parent
    return config.run_dir


def resolve_folder(path: Path) -> Path:
    """Returns the folder that a user's RUN_DIR means, which may be given as its config."""
    path = path.expanduser().absolute()
    if path.is_file() and path.suffix.lower() in (".yaml", ".yml", ".toml", ".json"):
        return folder_of(load_config(path, only_scores=True, is_served=True))
    return path


def _names_its_folder(config: Config) -> bool:
    return config.origins.config_name == ""


def _all_series() -> list[Series]:
    """The series under ./runs. The one that ran last comes first."""
    found = [Series(folder) for folder in Path.cwd().glob("runs/*/")]
    existing = [series for series in found if series.path.is_dir()]
    return sorted(existing, key=lambda series: series.path.stat().st_mtime, reverse=True)


def _unclaimed_series(config: Config, schedule: str, all_series: list[Series]) -> Series | None:
    """Finds a series that no schedule has claimed, as format 1 left them, and that has these settings.

    Failing that, a schedule that is named after its config takes that config's latest series.
    """
    name = config.origins.config_name
    unclaimed = [each for each in all_series if not each.owner() and config_name_of(each.path.parent) == name]
    for series in unclaimed:
        stored = [StoredSettings.of(run.path) for run in series.runs()]
        if any(each.is_run_of(config) for each in stored if each):
            return series
    if unclaimed and schedule == name:
        return unclaimed[0]
    return None


def _new_series(config: Config) -> Series:
    series = Series(config.run_dir)
    number = 1
    while series.owner():
        number += 1
        series = Series(config.run_dir.with_name(f"{config.run_dir.name}-{number}"))
    return series
