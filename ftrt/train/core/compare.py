"""Finds what a load would undo, and what a script has changed since one."""

import logging
import re
from collections.abc import Iterator, Mapping

from ftrt.ckpt import tree
from ftrt.ckpt.manifest import MAX_DEPTH
from ftrt.train.core.audit import fingerprint

logger = logging.getLogger("ftrt")

_LENGTH = re.compile(
    r"T_max|T_0|_?milestones|end_step|total(_size)?|"
    r".*(total|max|num|train|training|warmup|decay)_(steps|iters|epochs)"
)
"""What PyTorch's schedulers, and most others, call their lengths."""


def _scalars(state: object, path: tree.Path = ()) -> Iterator[tuple[tree.Path, object]]:
    if isinstance(state, int | float | str):
        yield path, state
    elif isinstance(state, Mapping | list | tuple) and len(path) < MAX_DEPTH:
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _scalars(value, (*path, key))


def _lengths(state: object, path: tree.Path = (), inside: bool = False) -> dict[tree.Path, str]:
    """`inside` says that `state` is part of a scheduler's."""
    found = {}
    if isinstance(state, Mapping | list | tuple) and len(path) < MAX_DEPTH:
        inside = inside or (isinstance(state, Mapping) and "last_epoch" in state)
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            if inside and isinstance(key, str) and _LENGTH.fullmatch(key):
                found[*path, key] = repr(dict(value) if isinstance(value, Mapping) else value)
            elif isinstance(value, Mapping | list | tuple):
                found |= _lengths(value, (*path, key), inside)
    return found


def warn_of_other_lengths(theirs: object, ours: object, name: str, source: str) -> None:
    """For each length of a schedule that loading `theirs`, from `source`, changes."""
    own = _lengths(ours)
    for path, length in (_lengths(theirs) if own else {}).items():
        if own.get(path, length) != length:
            logger.warning(
                "%s: %s is %s in the state of %s, which replaces this script's %s. To change a "
                "resumed job's schedule, call manager.current_step() and then set it",
                *(name, tree.show(path), length, source, own[path]),
            )


def leaves(state: object) -> dict[tree.Path, object]:
    """Each plain value, and then each tensor's fingerprint."""
    found = dict(_scalars(state))
    return found | {path: _Bits(fingerprint([tensor])) for path, tensor in tree.tensors(state)}


class _Bits(int):
    """A tensor's fingerprint."""


def differences(
    ours: dict[tree.Path, object], theirs: dict[tree.Path, object]
) -> dict[tree.Path, str]:
    """The `leaves` that both have, with other values."""
    found = {}
    for path, value in theirs.items():
        if repr(own := ours.get(path, value)) != repr(value):  # as text, so that NaN equals NaN
            values = "" if isinstance(value, _Bits) else f" ({own!r}, not {value!r})"
            found[path] = tree.show(path) + values
    return found


def digests(state: Mapping[str, object]) -> dict[str, tuple[str, int]]:
    """For each key, a value that changes if its state does."""
    return {
        key: (repr(list(_scalars(value))), fingerprint(t for _, t in tree.tensors(value)))
        for key, value in state.items()
    }
