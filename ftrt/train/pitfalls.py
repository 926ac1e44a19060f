"""Warns of loops that go wrong beside other replicas, or once one of them fails.

Each is right in some scripts, so none can be refused.
"""

import torch

from ftrt.train.core.interface import Attempt, Event, Participant, Runtime

Optimizer = torch.optim.Optimizer


def pitfalls_of(runtime: Runtime) -> "Pitfalls":
    known = (part for part in runtime.participants if isinstance(part, Pitfalls))
    return next(known, None) or Pitfalls(runtime)


class Pitfalls(Participant):
    checked = (Event.ALLREDUCE,)

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._exchanged_in: Attempt | None = None
        """The script ran an allreduce of its own in it, which may have been of any gradient."""
        self._checked: dict[int, object] = {}
        """For each optimizer, the quorum and the groups for which its gradients were looked at."""
        self._rates_at_drop: list[tuple[Optimizer, list[float]]] = []
        self._optimizers: set[int] = set()
        self._commits: list[tuple[Attempt, set[int]]] = []
        """The last few, each with the optimizers that stepped."""
        runtime.add(self)

    def check(self, event: Event) -> None:
        self._exchanged_in = self._runtime.attempt

    def voted(self, optim: Optimizer, committed: bool) -> None:
        if (attempt := self._runtime.attempt) is None or not hasattr(optim, "param_groups"):
            return
        if committed:
            self._rates_at_drop.clear()
            self._look_for_local_gradients(optim, attempt)
            self._optimizers.add(id(optim))
            if len(self._optimizers) > 1:
                self._look_for_turns(optim, attempt)
        else:
            self._rates_at_drop.append((optim, _rates(optim)))

    def at_boundary(self) -> None:
        dropped, self._rates_at_drop = self._rates_at_drop, []
        if dropped and any(_rates(optim) != rates for optim, rates in dropped):
            self._runtime.warn_once(
                "the learning rate changed after a step that was dropped, so the schedule may run "
                "ahead of the steps: give the scheduler to ftrt.Optimizer, or step it only if "
                "optimizer.step() returned True"
            )

    def after_load(self) -> None:
        self._commits.clear()

    def _look_for_local_gradients(self, optim: Optimizer, attempt: Attempt) -> None:
        gradients, setting = self._runtime.gradients, (attempt.roster, len(optim.param_groups))
        if gradients is None or attempt.contributors < 2 or self._checked.get(id(optim)) == setting:
            return
        self._checked[id(optim)] = setting
        wrapped = {id(parameter) for parameter in gradients.audited()} | gradients.ignored
        trained = (p for group in optim.param_groups for p in group["params"] if p.grad is not None)
        outside = [list(parameter.shape) for parameter in trained if id(parameter) not in wrapped]
        if outside and self._exchanged_in is not attempt:
            self._runtime.warn_once(
                f"the optimizer trains parameters outside the wrapped model, of shapes "
                f"{outside[:5]}. Their gradients are not averaged, so the replicas drift apart: "
                "make them part of that model, or wrap their module too"
            )

    def _look_for_turns(self, optim: Optimizer, attempt: Attempt) -> None:
        commits = self._commits
        if not commits or commits[-1][0] is not attempt:
            if len(commits) == 3:
                first, second, third = (stepped for _, stepped in commits)
                if first.isdisjoint(second) and second.isdisjoint(third) and first == third:
                    self._runtime.warn_once(
                        "two optimizers take turns, and each turn is a step of its own. A joiner "
                        "or a resumed job can begin at either, so choose the turn by "
                        "manager.current_step(), or step both after one backward pass"
                    )
            commits[:] = [*commits[-2:], (attempt, set())]
        commits[-1][1].add(id(optim))


def _rates(optim: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optim.param_groups if group.get("lr") is not None]
