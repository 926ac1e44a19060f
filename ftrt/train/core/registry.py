"""The state that users register: what heals, and what is checkpointed."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ftrt.errors import ConfigError, RuntimeTimeoutError, StateMismatch
from ftrt.train.core import compare, zero
from ftrt.train.core.scalers import Scalers
from ftrt.train.core.structure import Structure
from ftrt.train.core.trainable import Trainable

logger = logging.getLogger("ftrt")

INTERNAL = "ftrt."
"""Starts the keys that our own wrappers register."""
_CHANGES = f"{INTERNAL}structure"

_TRANSPARENT = torch.nn.Module | torch.optim.Optimizer | LRScheduler | torch.amp.GradScaler
"""Objects whose state is known to be only their own."""

Load = Callable[[Any], object]
Save = Callable[[], Any]
Layout = Callable[[], Iterable[tuple[tuple[object, ...], torch.Tensor]]]
"""Gives places in a saved state, each with the parameter that its tensors are sharded like."""


def optimizer_layout(
    optimizer: object, *prefix: object
) -> Iterator[tuple[tuple[object, ...], torch.Tensor]]:
    groups = optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else ()
    for number, parameter in enumerate(p for group in groups for p in group["params"]):
        yield (*prefix, "state", number), parameter


def scripts_part(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if not key.startswith(INTERNAL)}


class Registry:
    def __init__(self) -> None:
        self.structure, self.scalers = Structure(), Scalers()
        self.unclaimed: dict[str, Any] = {}
        """Loaded for wrappers that the script has yet to make, such as a later epoch's loader."""
        self.moving = False
        """Whether the functions that save or load are running."""
        self.resharding = False
        """Whether the state that is loading was saved by ranks that divided it in another way."""
        self._layouts: dict[str, Layout] = {}
        self._functions: dict[str, tuple[Load, Save]] = {}
        self._optional: dict[str, tuple[Load, Save]] = {}
        self._owners: dict[str, object] = {}
        self._trainables: dict[str, Trainable] = {}
        self._as_loaded: dict[str, tuple[str, int]] = {}
        """Digests of the state after a load that left some of it unclaimed."""
        self._training = self._has_fallback = False
        self._in_use = threading.Lock()
        """Held while the state is being read, or while the user forbids that."""
        self._forbidden = False

    def __contains__(self, key: str) -> bool:
        return key in self._functions

    def add(self, key: str, load: Load, save: Save, replace: bool = False) -> None:
        if key in self._functions and not replace:
            raise ConfigError(f"state is already registered under the key {key!r}")
        if not (callable(load) and callable(save)):
            raise ConfigError(f"the state {key!r} needs both load_state_dict and state_dict")
        if self._training and key not in self._functions and not key.startswith(INTERNAL):
            logger.warning(
                "the state %r is registered after the first step began. A replica that joins or "
                "resumes before it has done the same will be refused: register it at the start",
                key,
            )
        owner = getattr(save, "__self__", None)
        self._trainables.pop(key, None)
        if isinstance(owner, Trainable):
            self._trainables[key] = owner
            owner = owner.module
        self._owners[key] = owner
        if (stand_in := zero.savable(owner)) is not owner and save.__name__ == "state_dict":
            load, save = stand_in.load_state_dict, stand_in.state_dict
        self._functions[key] = load, save
        self.structure.add(key, owner)
        self._layouts[key] = lambda: optimizer_layout(owner)
        owners = self._owners.values()
        self.scalers.registered = [o for o in owners if isinstance(o, torch.amp.GradScaler)]

    def add_objects(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise ConfigError('state must be a dict, such as {"model": model, "optim": optim}')
        for key, owner in state.items():
            if not (hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")):
                raise ConfigError(
                    f"state[{key!r}] is a {type(owner).__name__}, which has no state_dict and "
                    "load_state_dict. Pass the model or optimizer itself, not its state_dict(), "
                    "and use register_state_dict_fn for anything else"
                )
            self.add(key, owner.load_state_dict, owner.state_dict)

    def add_internal(
        self, name: str, load: Load, save: Save, optional: bool = False, layout: Layout = tuple
    ) -> None:
        """For a wrapper's own state. Wrappers are made in the same order in every replica.

        An `optional` one is saved after the others, and left out if it gives None.
        """
        functions = self._optional if optional else self._functions
        count = sum(key.startswith(f"{INTERNAL}{name}.") for key in functions)
        functions[key := f"{INTERNAL}{name}.{count}"] = load, save
        self._layouts[key] = layout
        if key in self.unclaimed:
            load(self.unclaimed.pop(key))

    def add_fallback(self, name: str, load: Load, save: Save) -> None:
        """A wrapper's model, which moves if the script registers no state at all."""
        self._has_fallback = True
        self.add_internal(name, load, lambda: None if self._has_scripts_state() else save(), True)

    def _has_scripts_state(self) -> bool:
        return not all(key.startswith(INTERNAL) for key in self._functions)

    def schedulers(self) -> dict[str, LRScheduler]:
        return {key: o for key, o in self._owners.items() if isinstance(o, LRScheduler)}

    def may_hold(self, optimizer: object, unseen: bool) -> bool:
        """Whether it is registered, or, with `unseen`, could be saved by the script's own code."""
        owners = [owner for key, owner in self._owners.items() if not key.startswith(INTERNAL)]
        if any(optimizer is o or optimizer is getattr(o, "optim", None) for o in owners):
            return True
        return unseen and not all(isinstance(owner, _TRANSPARENT) for owner in owners)

    def parameters(self) -> Iterator[torch.Tensor]:
        for owner in self._owners.values():
            if isinstance(owner, torch.nn.Module):
                yield from owner.parameters()

    def layout(self) -> dict[tuple[object, ...], torch.Tensor]:
        return {(key, *at): like for key, places in self._layouts.items() for at, like in places()}

    def with_frozen(self, state: dict[str, Any] | None) -> dict[str, Any] | None:
        """With the tensors that `trainable` leaves out here, and another job may have saved."""
        modules = {key: trainable.module for key, trainable in self._trainables.items()}
        return state and state | {key: module.state_dict() for key, module in modules.items()}

    def at_boundary(self) -> None:
        for trainable in self._trainables.values():
            trainable.mark_start()

    def before_attempt(self) -> None:
        self._training = True
        self.structure.mark_start()
        self.scalers.remember()

    def require_state(self) -> None:
        if not (self._has_scripts_state() or self._has_fallback):
            raise StateMismatch(
                "no state is registered, so none can move: pass state= to Manager, or call "
                "set_state_dict_fns or register_state_dict_fn before the first step"
            )

    def save(self) -> dict[str, Any]:
        """The live state, not a copy. Save hooks may hold collectives: call it on all ranks."""
        with self._moving():
            state = {key: save() for key, (_, save) in self._functions.items()}
            optional = {key: save() for key, (_, save) in self._optional.items()}
        optional[_CHANGES] = self.structure.save_changes()
        return state | {k: v for k, v in optional.items() if v is not None} | self.unclaimed

    def load(self, state: Mapping[str, Any]) -> None:
        self.check_keys(state)
        self.structure.mark_start()
        functions = (
            {_CHANGES: (self.structure.load_changes, None)} | self._functions | self._optional
        )
        with self._moving():
            for key, (load, _) in functions.items():
                if key in state:
                    load(state[key])
        self.scalers.remember()
        self.unclaimed = {key: value for key, value in state.items() if key not in functions}
        self._as_loaded = compare.digests(self.save()) if self.unclaimed else {}

    def check_keys(self, state: Mapping[str, Any]) -> None:
        unknown = state.keys() - self._functions.keys()
        if missing := sorted(key for key in unknown if not key.startswith(INTERNAL)):
            raise StateMismatch(f"the job's state has {missing}, which is not registered here")
        if extra := sorted(self._functions.keys() - state.keys()):
            raise StateMismatch(f"{extra} is registered here, but is not in the job's state")

    def require_all_claimed(self) -> None:
        if self.unclaimed:
            raise StateMismatch(
                f"the job's state has {sorted(self.unclaimed)}, which is not registered here. If "
                "the script makes it later, this replica must not train or run a collective first. "
                "Make every optimizer and scheduler before the first step"
            )

    def require_caught_up(self) -> None:
        """Before a share. On its way to a later loader, the script has run old code again."""
        self.require_all_claimed()
        loaded, self._as_loaded = self._as_loaded, {}
        now = compare.digests(self.save()) if loaded else {}
        if changed := sorted(key for key in loaded if now.get(key, loaded[key]) != loaded[key]):
            raise StateMismatch(
                f"{changed} changed while this replica passed over loaders that the job had "
                "finished, so code between them took effect twice: use one loader with epochs=, "
                "or make that code depend on manager.current_step()"
            )

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        self.moving = True
        try:
            yield
        finally:
            self.moving = False

    def forbid_reads(self) -> None:
        if not self._forbidden:
            self._in_use.acquire()
            self._forbidden = True

    def allow_reads(self) -> None:
        if self._forbidden:
            self._forbidden = False
            self._in_use.release()

    def begin_read(self, timeout_s: float) -> None:
        if not self._in_use.acquire(timeout=timeout_s):
            raise RuntimeTimeoutError(
                f"allow_state_dict_read was not called within {timeout_s:g} s"
            )

    def end_read(self) -> None:
        self._in_use.release()
