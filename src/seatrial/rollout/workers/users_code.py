"""Gives a worker the user's own agent or sandbox, where its module is a file of the project and not installed."""

import importlib
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from seatrial.base.errors import SetupError
from seatrial.config import Config

_runs_using: Counter[Path] = Counter()
"""On a worker: how many runs use each received module."""


def find_users_modules(config: Config) -> dict[str, Path]:
    """Returns the file or folder of each top-level module that the config's own classes may need, by its name.

    These are their modules, and any other from the same folder that has been imported.
    """
    projects = set()
    for name in (config.agent.name, config.sandbox.type):
        module, is_users, _ = name.partition(":")
        if is_users:
            importlib.import_module(module)
            location = _location(module.partition(".")[0])
            if location and not _is_installed(location):
                projects.add(location.parent)
    names = [name for name in list(sys.modules) if "." not in name and not name.startswith("__") and name != "seatrial"]
    locations = {name: _location(name) for name in names}
    return {name: path for name, path in locations.items() if path and path.parent in projects and path.stem == name}


def _location(name: str) -> Path | None:
    spec = getattr(sys.modules[name], "__spec__", None)
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    if spec.has_location:
        return Path(spec.origin)
    return None


def _is_installed(path: Path) -> bool:
    is_in_packages = path.parent.name in ("site-packages", "dist-packages")
    return is_in_packages or path.parent == Path(sysconfig.get_path("stdlib")) or path.name == "seatrial"


@contextmanager
def importable(modules: Mapping[str, Path]) -> Iterator[None]:
    """Lets this worker import the received modules during the block. The next run may then bring other code."""
    for name, path in modules.items():
        if any(other.stem == name and other != path for other in +_runs_using):
            raise SetupError(f"another run is using it with other code in the module {name}.")
    for path in modules.values():
        _runs_using[path] += 1
        sys.path.insert(0, str(path.parent))
    try:
        yield
    finally:
        for name, path in modules.items():
            _runs_using[path] -= 1
            sys.path.remove(str(path.parent))
            if not _runs_using[path]:
                _forget_module(name, path)


def _forget_module(name: str, path: Path) -> None:
    if name in sys.modules and _location(name) == path:
        for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
            del sys.modules[loaded]
