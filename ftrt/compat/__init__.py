"""Runs code that was written for torchft: after `install()`, `import torchft` gives ftrt."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ftrt import _dialect, telemetry
from ftrt.compat.names import CONSTANTS, MODULES

__all__ = ["install"]

SHIM = str(Path(__file__).parent / "shim")


def install() -> None:
    """Make `torchft` and its submodules resolve to ftrt, here and in spawned processes."""
    loaded = sys.modules.get("torchft")
    if loaded is not None and not isinstance(loaded, _Alias):
        raise ImportError("torchft is already imported: call ftrt.compat.install() before that")
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if SHIM not in sys.path:  # multiprocessing passes the path on, but not the finder
        sys.path.insert(0, SHIM)
    _dialect.as_torchft = True
    telemetry.mirror_loggers("torchft")


class _Alias(ModuleType):
    """A module whose names are looked up in ftrt on first use."""

    def __getattr__(self, name: str) -> Any:
        if f"{self.__name__}.{name}" in MODULES:
            return importlib.import_module(f"{self.__name__}.{name}")
        target = MODULES[self.__name__].get(name)
        if target is None:
            raise AttributeError(
                f"module {self.__name__!r} has no attribute {name!r} (it is provided by "
                "ftrt.compat; ftrt's docs/migrating.md lists what that lacks)"
            )
        module, _, original = target.partition(":")
        value = getattr(importlib.import_module(module), original or name)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *MODULES[self.__name__]})


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in MODULES)
        return ModuleSpec(name, self, origin=__file__, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        names = [name for name in MODULES[module.__name__] if not name.startswith("_")]
        vars(module).update(CONSTANTS.get(module.__name__, {}), __all__=names)


_finder = _Finder()
