"""Tells the step machine what an optimizer's `zero_grad()` and `step()` mean in this loop."""

import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ftrt._torch.autograd import version
from ftrt.ckpt import tree
from ftrt.train.core.interface import Attempt, Event, Participant, Runtime


class Updates(Participant):
    def __init__(self, runtime: Runtime, optim: torch.optim.Optimizer) -> None:
        self._runtime, self._optim = runtime, optim
        self._stepped_on: Attempt | None = None
        self._spent: list[tuple[weakref.ref[Tensor], int]] = []
        """The gradients, and their versions, as they were after the last step or zeroing."""
        self._others = [other for other in runtime.participants if isinstance(other, Updates)]
        runtime.add(self)
        for other in self._others:
            other._others.append(self)

    def request(self, start_quorum: Callable[[], None]) -> None:
        runtime = self._runtime
        runtime.send(Event.ZERO)
        if self._others and self._another_has_yet_to_step():
            runtime.send(Event.EARLY_REQUEST)
            return
        # With no wrapper to say so, throwing new gradients away is how a skipped step shows.
        bare = runtime.gradients is None
        attempt = runtime.open_attempt if bare else None
        skips = bare and self._has_unspent_gradients()
        runtime.request_as(self, skips, start_quorum)
        if attempt and attempt.committed and not skips:
            runtime.warn_once(  # it looks just like a skip that the replicas agreed on
                "a step was counted although it trained nothing, because zero_grad() came again "
                "after an allreduce. Unless that step was skipped on purpose, call zero_grad() "
                "only once in a step"
            )

    def vote(self, should_commit: Callable[[], bool]) -> bool:
        runtime = self._runtime
        again = self._stepped_on is not None and self._stepped_on is runtime.attempt
        runtime.send(Event.SECOND_UPDATE if again else Event.UPDATE)
        if runtime.gradients is not None:
            runtime.gradients.require_averaged(self.audited())
        committed = should_commit()
        self._stepped_on = runtime.attempt
        return committed

    def spend_gradients(self) -> None:
        if self._others or self._runtime.gradients is None:
            self._spent = [(weakref.ref(g), version(g)) for g in self._gradients()]

    def at_boundary(self) -> None:
        """Gradients that are left from a skipped or dropped attempt say nothing of the next."""
        if self._runtime.gradients is None and self._stepped_on is not self._runtime.attempt:
            self.spend_gradients()

    def audited(self) -> Iterator[Tensor]:
        for group in getattr(self._optim, "param_groups", ()):
            yield from group["params"]

    def updated(self) -> Iterator[Tensor]:
        yield from self.audited()
        for _, tensor in tree.tensors(list(getattr(self._optim, "state", {}).values())):
            yield tensor

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self.audited() if p.grad is not None]

    def _another_has_yet_to_step(self) -> bool:
        attempt = self._runtime.attempt
        if attempt is None or not (attempt.reduced or attempt.committed):
            return False
        behind = (other for other in self._others if other._stepped_on is not attempt)
        return any(other._has_unspent_gradients() for other in behind)

    def _has_unspent_gradients(self) -> bool:
        spent = {(id(reference()), at) for reference, at in self._spent}
        return any((id(g), version(g)) not in spent for g in self._gradients())
