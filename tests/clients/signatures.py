"""Compares the alias with torchft: every public name, method and signature.

    python -m tests.clients.signatures [FOLDER...]

It reads the benchmarks' torchft, and another from each folder. A call that is valid there must be
valid here, with the same defaults. It exits 1 if docs/migrating.md does not name a difference.
"""

import importlib
import inspect
import itertools
import json
import os
import pkgutil
import re
import subprocess
import sys
from datetime import timedelta
from enum import Enum
from inspect import Parameter

from benchmarks.harness import PEER, ROOT, environment

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
REQUIRED = "required"
HIDDEN = "optional"
"""A compiled function does not show such a default."""


def parameters(function):
    """As (name, kind, default), or None if there is no signature to read."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [(p.name, int(p.kind), shown(p.default)) for p in found if p.name not in ("self", "cls")]


def shown(default):
    if default is Parameter.empty:
        return REQUIRED
    if default is ...:
        return HIDDEN
    plain = default is None or isinstance(default, int | float | str | timedelta | Enum)
    return str(default) if plain or "ReduceOp" in repr(default) else type(default).__name__


def public_surface():
    """In a process with the real torchft: `module:name[.member]`, with its parameters."""
    package = importlib.import_module("torchft")
    names = [found.name for found in pkgutil.walk_packages(package.__path__, "torchft.")]
    surface = {}
    for name in ["torchft", *names]:
        if re.search(r"_test$|_bench$|\._(?!torchft$)|\.examples", name):
            continue
        surface[name] = None
        try:
            module = importlib.import_module(name)
        except (ImportError, TypeError):  # it needs another library, or a later Python
            continue
        exported = getattr(module, "__all__", ())
        for key, value in vars(module).items():
            defined_here = getattr(value, "__module__", None) == name
            if not key.startswith("_") and callable(value) and (defined_here or key in exported):
                surface[f"{name}:{key}"] = parameters(value)
                for member in members(value):
                    surface[f"{name}:{key}.{member}"] = parameters(getattr(value, member))
    return surface


def members(value):
    """Those that the class defines, or inherits from another of torchft's."""
    bases = [b for b in getattr(value, "__mro__", ()) if b is value or "torchft" in b.__module__]
    return sorted({key for base in bases for key in vars(base) if not key.startswith("_")})


def resolve(place):
    module, _, path = place.partition(":")
    value = importlib.import_module(module)
    for key in filter(None, path.split(".")):
        if key in getattr(value, "__annotations__", ()) and not hasattr(value, key):
            return None  # a field of its instances
        value = getattr(value, key)
    return value


def differences(theirs, ours, other_defaults):
    """What is wrong with each argument. Only another default can be excused, by its name."""
    by_name = {name: (kind, default) for name, kind, default in ours}
    kinds = {kind for kind, _ in by_name.values()}
    order = [name for name, kind, _ in ours if kind in POSITIONAL]
    for index, (name, kind, default) in enumerate(theirs):
        if kind in VARIADIC:
            continue
        if name not in by_name:
            if not kinds.issuperset(VARIADIC):
                yield f"{name} is missing"
        elif kind in POSITIONAL and order[index : index + 1] != [name]:
            yield f"{name} is not argument {index + 1}"
        elif (own := by_name[name][1]) == REQUIRED and default != REQUIRED:
            yield f"{name} is required only here"
        elif default not in (REQUIRED, HIDDEN, own) and name not in other_defaults:
            yield f"{name} defaults to {default} there, and to {own} here"
    known = {name for name, _, _ in theirs}
    for name, (kind, default) in by_name.items():
        if name not in known and kind not in VARIADIC and default == REQUIRED:
            yield f"{name} is required only here"


def unlisted(surface, manual):
    first_cells = re.findall(r"^\|(.*?)\|", manual.partition("## Names that are missing")[2], re.M)
    missing = set(re.findall(r"`([\w.]+)`", " ".join(first_cells)))
    other_defaults = re.findall(r"`(\w+)` defaults to", manual)
    for place, theirs in surface.items():
        try:
            value = resolve(place)
        except (ImportError, AttributeError):
            words = re.split("[.:]", place)
            runs = itertools.combinations(range(len(words) + 1), 2)
            if missing.isdisjoint(".".join(words[start:end]) for start, end in runs):
                yield f"{place} is missing"
            continue
        if theirs is not None and (ours := parameters(value)) is not None:
            yield from (f"{place}: {text}" for text in differences(theirs, ours, other_defaults))


def main(folders):
    from ftrt.compat import install

    install()
    failed = False
    for folder in [PEER, *folders]:
        env = environment("torchft")
        env["PYTHONPATH"] = os.pathsep.join([str(folder), env["PYTHONPATH"]])
        surface = json.loads(subprocess.check_output([sys.executable, __file__], env=env))
        found = list(unlisted(surface, (ROOT / "docs" / "migrating.md").read_text()))
        print(f"{folder}: {len(surface)} names, {len(found)} unlisted differences")
        for text in found:
            print(f"  {text}")
        failed |= bool(found)
    return failed


if __name__ == "__main__":
    if __spec__ is None:  # run by its path, beside the real torchft
        json.dump(public_surface(), sys.stdout)
    else:
        sys.exit(main(sys.argv[1:]))
