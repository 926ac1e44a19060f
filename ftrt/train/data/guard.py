"""The checks that the script trains on a share rightly."""

import contextlib
from collections.abc import Iterator

from ftrt.train.core.interface import Event, Participant, Runtime, Stage
from ftrt.train.data.seeds import seed_generators
from ftrt.train.data.share import Share

_EXCHANGES = (Event.ALLREDUCE, Event.COLLECTIVE)


class ShareGuard(Participant):
    """Refuses the loops that would give a wrong gradient for a loader's latest share."""

    stage = Stage.DATA

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.share: Share | None = None
        self._offered = False
        """The script is in the body of `for share in loader`."""
        runtime.add(self)

    @property
    def trained(self) -> bool:
        share = self.share
        return (
            share is not None and bool(share._attempt.committed) and share._taken == share._length
        )

    @contextlib.contextmanager
    def offering(self, share: Share) -> Iterator[None]:
        self.share, self._offered = share, True
        seed_generators(share._before)
        try:
            yield
            self._require_trained("the loop moved on")
        finally:
            if share is self.share:
                self._offered = False
            if share._taken:  # or else `next(iter(loader))` may still train on it
                share._close()

    def forget_unfinished(self) -> None:
        """Its batches are offered again, so their gradients must not stay."""
        if (share := self.share) is None:
            return
        share._close()
        attempt = share._attempt
        if share._taken and not attempt.committed and (attempt.failed or not attempt.reduced):
            share._gradients.discard()
            for parameter in self._runtime.audited():
                parameter.grad = None
        if attempt is self._runtime.open_attempt and share._taken < share._length:
            self.share = None  # a loop that broke off has not used up its attempt

    def check(self, event: Event) -> None:
        if (share := self.share) is None:
            return
        if event is Event.VOTE or event is Event.UPDATE:
            self._require_trained("the step was to commit")
            if event is Event.VOTE and share._attempt is self._runtime.open_attempt:
                share._work.trial.before_update()
        elif event is Event.MOVE_ON:
            self._require_trained("the loop moved on")
        elif share._ended or not (share._taken and share._can_grow):
            return
        elif event is Event.ZERO and share._attempt.failed:
            self._require_trained("zero_grad() came")  # which ends the share of a failed attempt
            share._close()
        elif event in _EXCHANGES and share._attempt.reports:  # the script has given the step up
            share._end()
        elif event is Event.ZERO:
            raise RuntimeError(
                "zero_grad() inside `for batch in share` would lose the earlier batches: call it "
                "once, before that loop"
            )
        elif event in _EXCHANGES:
            raise RuntimeError(
                "a collective inside `for batch in share` would run a different number of times "
                "in each replica: add the values up, and reduce once after that loop"
            )
        elif event is Event.INTERLUDE:
            raise RuntimeError(
                "once() and evaluate() belong between steps: call them after `for batch in share`"
            )

    def _require_trained(self, event: str) -> None:
        share = self.share
        if share is None or share._attempt is not self._runtime.open_attempt:
            return
        if share._attempt.failed:
            if share._taken and not share._ended:
                share._end()  # the replica's other ranks are waiting in its reduction
            share._close()
            return
        if not (share._taken or self._offered):  # the script left the loop, and trains otherwise
            return
        if (share._can_grow and not share._ended) or share._taken < share._length:
            raise RuntimeError(
                f"{event} before `for batch in share` had ended, after {share._taken} of "
                f"{share._length} batches. Call step() after that loop; to give a step up, call "
                "manager.report_error"
            )
        if not share._ended:
            share._end()
        if share._idle and share._backwards != share._gradients.backwards:
            raise RuntimeError(
                "a backward pass ran after the share had moved past its batch, so its weight was "
                "lost: call backward() inside `for batch in share`, and do not read ahead"
            )
