"""The cycle that LocalSGD and DiLoCo share: a round, inner steps, a reduction, a vote.

One manager step is one sync. Its round follows the last vote at once, so state moves with no
reduction in flight, and a joiner takes inner steps of its own before it counts.

The first round runs on entering the context. A script written for torchft is not ready for it
there, so its first round runs inside its first `optimizer.step()`, before the update.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ftrt.errors import ConfigError, StateMismatch
from ftrt.train.core.interface import Attempt, Event, Participant, fingerprint, runtime_of
from ftrt.train.local.agreement import RepeatAgreement
from ftrt.train.local.average import Average
from ftrt.train.local.parameters import SyncedParameters, held_by
from ftrt.train.local.schedules import Schedules

if TYPE_CHECKING:
    from ftrt.train.manager import Manager

logger = logging.getLogger("ftrt")


class _Audit(Participant):
    trains_apart = True

    def __init__(self, shared: Callable[[], list[Tensor]]) -> None:
        self._shared = shared

    def audited(self) -> list[Tensor]:
        return self._shared()


class SyncCycle(ABC):
    def __init__(
        self, manager: "Manager", parameters: SyncedParameters, period: int, delay: int = 0
    ) -> None:
        """A sync ends every `period` inner steps, and its reduction begins `delay` earlier."""
        self._manager, self._parameters = manager, parameters
        self._runtime = runtime = runtime_of(manager, type(self).__name__)
        self._require_unwrapped()
        self._warn_of_unrelated_ranks()
        self._agreement = RepeatAgreement(runtime)
        self._period, self._delay = period, delay
        self._inner_steps = 0
        self._dropped_with: list[str] = []
        """The quorum of a dropped sync, until the next round shows whether to try it again."""
        self._loaded_fingerprint: int | None = None
        self._attempt: Attempt | None = None
        self._average: Average | None = None
        self._hooks: list[RemovableHandle] = []
        self._schedules = Schedules(runtime.registry.schedulers)
        self._mid_step = False
        """The state is that of an inner step's end, before the script's lines that follow it."""
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        """Gradients that the update in progress must not see."""
        self._replaying = False
        """The inner step in progress only stands in for the one that its donor was in."""
        name = type(self).__name__.lower()
        runtime.registry.add_internal(name, self._load, self._save, layout=self._layout)
        runtime.registry.add_fallback(f"{name}_model", parameters.load_model, parameters.save_model)
        runtime.add(_Audit(self._audited))

    @abstractmethod
    def _contribution(self) -> Average:
        """This replica's part of the sync that is due."""

    @abstractmethod
    def _commit(self, step: int, averages: list[Tensor]) -> None:
        """Apply the sync that was due at the manager's `step`."""

    @abstractmethod
    def _discard(self, step: int) -> None:
        """That sync has failed."""

    @abstractmethod
    def _audited(self) -> list[Tensor]:
        """What must be the same in every replica at this round."""

    def __enter__(self) -> Self:
        if self._hooks:
            raise RuntimeError(f"this {type(self).__name__} has already been entered")
        self._require_unwrapped()
        if self._attempt is None or self._attempt is not self._runtime.open_attempt:
            self._attempt = self._average = None
            if not self._runtime.settings.as_torchft:
                self._begin_next_sync()
                self._warn_of_hidden_schedule()
        self._hooks = [
            self._parameters.optimizer.register_step_pre_hook(self._before_inner_step),
            self._parameters.optimizer.register_step_post_hook(self._after_inner_step),
        ]
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if error is None and self._average is not None:
            self._average.wait()  # replicas that go on may still need this one's part

    def _before_inner_step(self, *_: object) -> None:
        if self._runtime.registry.moving:  # DCP steps an optimizer to create its state
            return
        if self._attempt is None and self._runtime.settings.as_torchft:
            self._join_before_update()
        if not self._replaying:
            self._schedules.catch_up()

    def _join_before_update(self) -> None:
        """A joiner leaves out this update, and so returns to the script just as its donor does."""
        before = fingerprint(self._parameters.all)
        self._hidden = [(p, p.grad) for p in held_by(self._parameters.optimizer)]
        for parameter, _ in self._hidden:
            parameter.grad = None
        try:
            self._begin_next_sync()
        except BaseException:
            self._show_gradients()
            raise
        self._replaying = self._mid_step
        if not self._replaying and fingerprint(self._parameters.all) == before:
            self._show_gradients()  # otherwise they are those of other weights

    def _show_gradients(self) -> None:
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden = []

    def _after_inner_step(self, *_: object) -> None:
        if self._runtime.registry.moving:
            return
        self._show_gradients()
        self._schedules.observe()
        replayed, self._replaying, self._mid_step = self._replaying, False, True
        try:
            if not replayed:
                self._count_inner_step()
        finally:
            self._mid_step = False

    def _count_inner_step(self) -> None:
        self._inner_steps += 1
        if self._attempt is None:  # the last round raised, and the script went on
            self._begin_next_sync()
        elif self._inner_steps >= self._period:
            self._sync()
        else:
            self._runtime.between_inner_steps()
            if self._inner_steps >= self._period - self._delay and self._average is None:
                self._start_reduction()

    def _sync(self) -> None:
        if self._attempt is None and self._runtime.settings.as_torchft:
            self._begin_next_sync()
        self._finish_sync(self._average or self._start_reduction())
        self._begin_next_sync()

    def _start_reduction(self, counts: bool = True) -> Average:
        self._require_own_step()
        self._parameters.require_unchanged()
        average = self._average = self._contribution()
        average.start(self._manager, counts)
        return average

    def _finish_sync(self, average: Average) -> None:
        self._require_own_step()
        step, members = self._manager.current_step(), self._members()
        self._average, self._inner_steps = None, 0
        if not self._manager.should_commit():
            self._dropped_with = members
            return
        self._dropped_with = []
        with self._runtime.updating():
            if (averages := average.result()) is None:
                self._discard(step)
            else:
                self._commit(step, averages)

    def _begin_next_sync(self) -> None:
        """A sync that was dropped because a replica went away is first repeated without it."""
        counts = True
        while True:
            attempt = self._join_round()
            before = set(self._dropped_with)
            survivors = before.intersection(self._members())
            would_repeat = bool(survivors) and survivors != before
            if not self._agreement.reach(attempt, would_repeat, self._parameters.all[0].device):
                if before:
                    self._dropped_with = []
                    self._discard(self._manager.current_step())
                return
            logger.info("%s: repeating the sync with those left", self._runtime.name)
            # A newcomer has no inner steps of its own, however often the sync is repeated.
            counts = counts and self._runtime.key in survivors
            self._finish_sync(self._start_reduction(counts))

    def _join_round(self) -> Attempt:
        runtime = self._runtime
        self._parameters.reshard()
        while True:
            # A GradScaler follows the inner steps, so a dropped sync must not roll it back.
            runtime.registry.scalers.forget()
            ours, self._attempt = self._attempt, None
            # One that the script's own `start_quorum()` has begun is taken over.
            if (begun := runtime.open_attempt) is None or begun is ours or begun.exchanged:
                runtime.send(Event.MOVE_ON)
            runtime.send(Event.SYNC, block=True)
            attempt = self._attempt = runtime.joined()
            assert attempt is not None
            self._require_healed_model()
            if not attempt.too_few:  # otherwise every inner step would be taken for nothing
                return attempt

    def _members(self) -> list[str]:
        roster = self._attempt.roster if self._attempt else None
        return list(roster.keys) if roster else []

    def _require_unwrapped(self) -> None:
        if self._runtime.gradients is not None:
            raise ConfigError(
                f"{type(self).__name__} needs the plain model, but this manager averages gradients "
                "in every backward pass: remove ftrt.DistributedDataParallel or ftrt.replicate"
            )

    def _warn_of_unrelated_ranks(self) -> None:
        settings, parameters = self._runtime.settings, self._parameters
        if settings.world_size > 1 and settings.rank == 0 and parameters.rank_local:
            logger.warning(
                "%s: %s averages each rank only with the same rank of other replicas, and %r is "
                "not sharded. Unless the script keeps this replica's %d ranks together, they "
                "train unrelated models: use fully_shard or PyTorch's DistributedDataParallel",
                *(self._runtime.name, type(self).__name__),
                *(parameters.names[id(parameters.rank_local[0])], settings.world_size),
            )

    def _warn_of_hidden_schedule(self) -> None:
        scheduled = any("initial_lr" in group for group in self._parameters.optimizer.param_groups)
        if self._mid_step and scheduled and not self._runtime.registry.schedulers():
            logger.warning(
                "%s: the state was saved inside the optimizer's step(), so a scheduler that is "
                "stepped after it is one step behind here. Pass it in Manager(state=...), where "
                "%s can step it",
                *(self._runtime.name, type(self).__name__),
            )

    def _require_own_step(self) -> None:
        if self._attempt is None or self._attempt is not self._runtime.open_attempt:
            raise RuntimeError(
                f"{type(self).__name__} begins and commits the manager's steps itself: inside it, "
                "do not call should_commit() or use ftrt.Optimizer or ftrt.ElasticLoader"
            )

    def _require_healed_model(self) -> None:
        expected, self._loaded_fingerprint = self._loaded_fingerprint, None
        if expected is not None and expected != fingerprint(self._parameters.all):
            problem = "the model's parameters were not part of the state that was just loaded"
            advice = "register the model with Manager(state=...) or register_state_dict_fn"
            self._runtime.give_up(StateMismatch(f"{problem}: {advice}"))

    @torch.no_grad()
    def _save(self) -> dict[str, Any]:
        return {
            "inner_steps": self._inner_steps,
            "dropped_with": self._dropped_with,
            "mid_step": self._mid_step,
            "schedules_due": self._schedules.due,
            "local_fingerprint": fingerprint(self._parameters.all),
        }

    def _load(self, state: dict[str, Any]) -> None:
        self._inner_steps, self._dropped_with = state["inner_steps"], list(state["dropped_with"])
        self._mid_step = state.get("mid_step", False)  # older checkpoints lack these two
        self._schedules.load(state.get("schedules_due", {}))
        if not self._runtime.registry.resharding:
            self._loaded_fingerprint = state["local_fingerprint"]

    def _layout(self) -> Iterator[tuple[tuple[object, ...], Tensor]]:
        return iter(())
