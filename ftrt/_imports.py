"""What a rank has imported by its first commit, so that its spare can import the same."""

import contextlib
import json
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

VARIABLE = "FTRT_IMPORTS"
"""Holds the path to write to. Only our launchers set it, under `--warm`."""


class Imports(NamedTuple):
    libraries: list[str]
    """Python's, the installed packages' and ftrt's modules, in the order of their import."""
    own: list[str]
    """The user's, which each restart must run afresh."""

    @classmethod
    def read(cls, path: Path) -> "Imports":
        return cls(*json.loads(path.read_bytes()))

    def write(self, path: Path) -> None:
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(json.dumps(self))
        draft.replace(path)


def record_once() -> None:
    if path := os.environ.pop(VARIABLE, None):
        with contextlib.suppress(OSError):  # then restarts stay cold
            _loaded().write(Path(path))


def _loaded() -> Imports:
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed = tuple(root + os.sep for root in roots)
    # Under `-m package.train` that package is the user's, wherever it is installed.
    script_package = (getattr(sys.modules["__main__"], "__package__", "") or "").partition(".")[0]
    found = Imports([], [])
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or name in ("__main__", "__mp_main__"):
            continue
        # Not with getattr, which would make a lazy module load.
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str) and os.path.isabs(file):
            package = name.partition(".")[0]
            is_library = file.startswith(installed) and package != script_package
            (found.libraries if is_library or package == "ftrt" else found.own).append(name)
    return found
