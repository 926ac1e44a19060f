"""When a step begins and ends. This is what Optimizer, DDP and the other wrappers build on."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ftrt.train.accumulate import Accumulation
from ftrt.train.audit import Audit, Source
from ftrt.train.heal import Healer
from ftrt.train.registry import Registry
from ftrt.train.replica import Replica
from ftrt.train.step import Step

if TYPE_CHECKING:
    from ftrt.train.backward import Backward

TOO_FEW_PAUSE_S = 0.25


@dataclass
class Request:
    """The arguments of a `start_quorum` whose step has not begun yet."""

    allow_heal: bool = True
    shrink_only: bool = False
    timeout_s: float | None = None
    error: Exception | None = None


class Lifecycle:
    def __init__(self, replica: Replica, registry: Registry, audit: Audit) -> None:
        self._replica, self._registry, self._audit = replica, registry, audit
        self._healer = Healer(replica, registry)
        self.step: Step | None = None
        """The open step, or else the last one."""
        self.wrapped = False
        """A wrapper calls `forward`, so `start_quorum` need not begin the step itself."""
        self.request: Request | None = None
        self.postponed = False
        """`zero_grad()` asked for a step while another optimizer had yet to apply the last."""
        self.accumulation = Accumulation(replica.settings.rank, replica.settings.world_size)
        self.ddp: Backward | None = None
        self.before_vote: list[Callable[[], None]] = []
        """Called as the script asks for a verdict. They raise if the step must not get one."""
        self.before_update: list[Callable[[Source], None]] = []
        """The same, for an optimizer that is about to update these parameters."""
        self.before_zeroing: list[Callable[[], None]] = []
        self.after_drop: list[Callable[[Step], None]] = []
        """They undo what a dropped step changed."""
        self.before_first_round: list[Callable[[], None]] = []
        self.between_steps: list[Callable[[], None]] = []
        """Called as a step begins, before its round: the state is whole, and may be exported."""
        self.at_clean_exit: list[Callable[[], None]] = []
        self._began_at = replica.rank.version
        self._forward_seen = False
        self._forward_pending = False
        """A forward pass has run whose gradients are still to come, so state must not move."""
        self._requests_lead: bool | None = None
        """Whether the loop calls `zero_grad()` before its forward pass, not after its `step()`."""

    @property
    def open_step(self) -> Step | None:
        step = self.step
        return step if step is not None and step.committed is None else None

    def start_quorum(self, request: Request) -> None:
        step = self.open_step
        if step is not None and not step.reduced and step.fatal is None:
            return
        self._close_last_step()
        if earlier := self.request:  # such as the script's own call, before the optimizer's
            request.allow_heal &= earlier.allow_heal
            request.shrink_only |= earlier.shrink_only
            request.timeout_s = request.timeout_s or earlier.timeout_s
            request.error = earlier.error
        self.request = request
        if not self.wrapped:
            self.begin()

    def forward(self) -> Step:
        """A wrapped model is about to run with gradients on."""
        step = self.open_step or self.begin()
        self._forward_pending = self._forward_seen = True
        return step

    def backward(self) -> Step:
        """The step that a wrapped model's gradients belong to. It is too late for state to move."""
        self._forward_pending = False
        if self.open_step is None and not self._forward_seen:
            # The script goes round the wrapper, so only `start_quorum` can let state move.
            self.wrapped = False
        return self.open_step or self.begin(can_move=False)

    def asked_about(self) -> Step | None:
        """The step that a question about the quorum refers to, joined."""
        step = self.step if self.request is None else self.begin(not self._forward_pending)
        if step is not None:
            step.join()
            if step.fatal is not None:
                raise step.fatal
        return step

    def for_collective(self) -> Step:
        """The step whose group a collective uses: after a vote, still that vote's step."""
        late, self._forward_pending = self._forward_pending, False
        if self.step is None:
            return self.begin(can_move=self.request is not None and not late)
        if self.postponed and not self.wrapped:
            return self.begin(can_move=False)
        if self.request is not None and (late or self._requests_lead):
            return self.begin(can_move=not late)
        return self.step

    def should_commit(self, timeout_s: float | None) -> bool:
        step = self.step
        if step is None or self.request is not None:
            step = self.begin(can_move=False)
        self._forward_pending = False
        if step.committed is None:
            for check in self.before_vote:
                check()
            try:
                return step.vote(stepped=True, all_skip=False, timeout_s=timeout_s)
            finally:
                self._undo_if_dropped(step)
        return step.committed

    def begin(self, can_move: bool = True, block: bool = False) -> Step:
        """Begin the next step, voting first on one that never reached its optimizer.

        `can_move` says that nothing has been computed from the state yet. With `block`, the round
        and any heal are over on return, even if they could have overlapped the forward pass.
        """
        replica, last = self._replica, self.step
        self._close_last_step()
        request, self.request, self.postponed = self.request, None, False
        if self._requests_lead is None:
            self._requests_lead = request is not None
        request = request or Request()
        if last is not None:
            last.drain()
            if last.too_few:
                time.sleep(TOO_FEW_PAUSE_S)
        if can_move:
            self._forward_pending = False
            while self.before_first_round:
                self.before_first_round.pop(0)()
            if replica.rank.valid:
                for hook in self.between_steps:
                    hook()
        self._registry.remember_scalers()

        deadline = None if request.timeout_s is None else time.monotonic() + request.timeout_s
        block = block or not replica.settings.overlap or replica.rank.must_block
        moves = block and can_move and request.allow_heal

        def ask() -> None:
            fingerprint = self._audit.fingerprint(replica.rank.version.step)
            replica.ask(moves, request.shrink_only, fingerprint)

        if moves:
            self._healer.until_training(ask, deadline)
        else:
            ask()
        self._began_at = replica.rank.version
        step = self.step = Step(replica, last, deadline)
        if request.error is not None:
            step.report(request.error)
        if block and can_move:
            self.asked_about()
        return step

    def finish(self) -> None:
        """The script is done. A collective after the last vote may still be in flight."""
        if self.step is not None and self.open_step is None:
            self.step.drain()
            if not self.step.committed:
                self._registry.restore_scalers()
        for hook in self.at_clean_exit:
            hook()

    def _undo_if_dropped(self, step: Step) -> None:
        # If the version has changed, the script has loaded other state, which must stay.
        if step.committed is False and self._replica.rank.version is self._began_at:
            for undo in self.after_drop:
                undo(step)

    def _close_last_step(self) -> None:
        if (step := self.open_step) is not None:
            if step.fatal is None:
                step.vote(stepped=False, all_skip=self._registry.overflowed(), timeout_s=None)
            else:
                step.close(committed=False)
            self._undo_if_dropped(step)
        if self.step is not None and not self.step.committed:
            self._registry.restore_scalers()
