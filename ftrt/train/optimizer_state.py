"""Heals and saves an optimizer that the script gave to `ftrt.Optimizer`, but did not register."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ftrt.train.core import zero
from ftrt.train.core.registry import Registry, optimizer_layout


def carry_state(registry: Registry, optim: torch.optim.Optimizer) -> "CarriedState":
    """For as long as the result is kept, since a script may replace its optimizer."""
    carried = CarriedState(registry, optim)
    registry.structure.add("optimizer", optim)
    load, save, layout = _weakly(carried.load), _weakly(carried.save), _weakly(carried.layout)
    registry.add_internal("optimizer", load, save, optional=True, layout=lambda: layout() or ())
    if carried.watched:
        optim.register_state_dict_pre_hook(_weakly(carried.was_read))
        optim.register_step_post_hook(_weakly(carried.was_stepped))
        optim.register_load_state_dict_post_hook(_weakly(carried.was_loaded))
    return carried


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Gives None once the method's object is gone."""
    reference = weakref.WeakMethod(method)
    return lambda *args: alive(*args) if (alive := reference()) else None


class CarriedState:
    def __init__(self, registry: Registry, optim: torch.optim.Optimizer) -> None:
        self._registry, self._optim = registry, optim
        plain = getattr(type(optim), "state_dict", None) is torch.optim.Optimizer.state_dict
        self.watched = plain and hasattr(optim, "param_groups")  # a container may wrap itself first
        """Its hooks show whether one of the script's own functions saves it."""
        self._registered = False
        self._saving = False
        self._blank = False
        """Its state is only what DCP made up, by a step of size zero, when we had it saved."""

    def was_read(self, *_: object) -> None:
        self._registered = self._registered or (self._registry.moving and not self._saving)

    def was_stepped(self, *_: object) -> None:
        self._blank = self._registry.moving and bool(self._optim.state)

    def was_loaded(self, *_: object) -> None:
        self._blank = False

    def before_update(self) -> None:
        if self._blank:  # or Adam would count one step more than in plain PyTorch
            self._optim.state.clear()

    def save(self) -> dict[str, Any] | None:
        if self._blank:
            return {"blank": True}
        if self._registered or self._registry.may_hold(self._optim, unseen=not self.watched):
            return None
        self._saving = True
        try:
            state = zero.savable(self._optim).state_dict()
        finally:
            self._saving = False
        # One with no state and no schedule is the same in every replica, as the script made it.
        scheduled = any("initial_lr" in group for group in self._optim.param_groups)
        return {"state": state} if state and (scheduled or state.get("state", True)) else None

    def layout(self) -> object:
        return optimizer_layout(self._optim, "state")

    def load(self, carried: dict[str, Any]) -> None:
        if "state" in carried:
            zero.savable(self._optim).load_state_dict(carried["state"])
        self._blank = "blank" in carried
