"""Compares the alias with torchft: every public name, method and signature.

    python -m tests.clients.signatures [FOLDER...]

It reads the benchmarks' torchft, and another from each folder. A call that is valid there must be
valid here, with the same defaults. It exits 1 if docs/migrating.md does not name a difference.
"""

import importlib
import inspect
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


def differences(theirs, ours):
    """Each as the argument's name and what is wrong with it."""
    by_name = {name: (kind, default) for name, kind, default in ours}
    kinds = {kind for kind, _ in by_name.values()}
    order = [name for name, kind, _ in ours if kind in POSITIONAL]
    for index, (name, kind, default) in enumerate(theirs):
        if kind in VARIADIC:
            continue
        if name not in by_name:
            if not kinds.issuperset(VARIADIC):
                yield name, "is missing"
        elif kind in POSITIONAL and order[index : index + 1] != [name]:
            yield name, f"is not argument {index + 1}"
        elif default not in (REQUIRED, own := by_name[name][1]) and (
            default != HIDDEN or own == REQUIRED
        ):
            yield name, f"defaults to {default} there, and is {own} here"
    known = {name for name, _, _ in theirs}
    for name, (kind, default) in by_name.items():
        if name not in known and kind not in VARIADIC and default == REQUIRED:
            yield name, "is required only here"


def compare(surface):
    """Each difference, as the word that the manual must have for it and a description."""
    missing = []
    for place, theirs in surface.items():
        if any(re.match(rf"{re.escape(whole)}[.:]", place) for whole in missing):
            continue
        try:
            value = resolve(place)
        except (ImportError, AttributeError):
            missing.append(place)
            yield re.split("[.:]", place)[-1] if ":" in place else place, f"{place} is missing"
            continue
        if theirs is not None and (ours := parameters(value)) is not None:
            for name, problem in differences(theirs, ours):
                yield name, f"{place}({name}) {problem}"


def main(folders):
    from ftrt.compat import install

    code = " ".join(re.findall("`(.+?)`", (ROOT / "docs" / "migrating.md").read_text()))
    manual = {*re.findall(r"\w+", code), *re.findall(r"[\w.]+", code)}
    install()
    failed = False
    for folder in [PEER, *folders]:
        env = environment("torchft")
        env["PYTHONPATH"] = os.pathsep.join([str(folder), env["PYTHONPATH"]])
        surface = json.loads(subprocess.check_output([sys.executable, __file__], env=env))
        found = list(compare(surface))
        unlisted = [text for word, text in found if word not in manual]
        words = ", ".join(sorted({word for word, _ in found} & manual))
        print(f"{folder}: {len(surface)} names compared. Listed as different: {words}")
        for text in unlisted:
            print(f"  NOT LISTED: {text}")
        failed |= bool(unlisted)
    return failed


if __name__ == "__main__":
    if __spec__ is None:  # run by its path, beside the real torchft
        json.dump(public_surface(), sys.stdout)
    else:
        sys.exit(main(sys.argv[1:]))
