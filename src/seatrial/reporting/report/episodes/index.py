"""Keeps the task and the outcome of every episode in one file, so that a report need not open each episode's.

The file is only a cache. Each line holds the episodes that one reader found, and a line that is torn is passed over.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass

from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import EpisodeSummary, read_summary
from seatrial.runs.records import Outcome

_FILE = ".episodes.jsonl"
_DAMAGE = (ValueError, KeyError, TypeError)
_DEFAULTS = vars(Outcome("finished"))


@dataclass(frozen=True)
class IndexedEpisodes:
    """All the episodes of a run, without their turns."""

    summaries: list[EpisodeSummary]
    """In the order of their ids."""
    unreadable: list[str]


class EpisodeIndex:
    """An entry holds while its episode's file has the same inode. A rollout that is run anew gets another."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._file = folder.path / _FILE
        self._indexed: set[tuple[str, int]] = set()

    def read(self) -> IndexedEpisodes:
        """Returns every episode that the folder has now, and adds the new ones to the file."""
        cached = self._cached()
        files = self._files()
        summaries = cached | self._add([file for file in files if file not in cached])
        self._indexed = set(summaries)
        return IndexedEpisodes(
            [summaries[file] for file in files if file in summaries],
            [name for name, inode in files if (name, inode) not in summaries],
        )

    def catch_up(self) -> None:
        """Adds the new episodes to the file. A run calls this after each step, so that its last report is quick."""
        self._indexed = self._indexed or set(self._cached())
        self._indexed.update(self._add([file for file in self._files() if file not in self._indexed]))

    def _files(self) -> list[tuple[str, int]]:
        """The id and the inode of each episode. Listing the folder gives both, with no call for each file."""
        with suppress(FileNotFoundError), os.scandir(self._folder.path / "episodes") as entries:
            return sorted((each.name.removesuffix(".json"), each.inode()) for each in entries if _is_episode(each.name))
        return []

    def _cached(self) -> dict[tuple[str, int], EpisodeSummary]:
        cached = {}
        with suppress(OSError), self._file.open("rb") as lines:
            for line in lines:
                with suppress(*_DAMAGE):
                    for name, inode, task, outcome in json.loads(line):
                        cached[name, inode] = EpisodeSummary(name, task, Outcome(**outcome))
        return cached

    def _add(self, files: list[tuple[str, int]]) -> dict[tuple[str, int], EpisodeSummary]:
        found = {}
        for name, inode in files:
            with suppress(*_DAMAGE):
                summary = read_summary(self._folder, name)
                if summary:
                    found[name, inode] = summary
        if found:
            rows = [[*file, each.task, _without_defaults(each.outcome)] for file, each in found.items()]
            with suppress(OSError), self._file.open("ab", buffering=0) as lines:
                lines.write(f"\n{json.dumps(rows)}".encode())
        return found


def _is_episode(file_name: str) -> bool:
    return file_name.endswith(".json") and not file_name.startswith(".")


def _without_defaults(outcome: Outcome) -> dict[str, object]:
    return {name: value for name, value in vars(outcome).items() if name == "ending" or value != _DEFAULTS[name]}
