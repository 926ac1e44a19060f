"""One rank's batches of one attempt, and the checks that the script trains on them rightly."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Self, SupportsFloat

import torch
from torch import Tensor

from ftrt.ckpt import dtensor
from ftrt.train.core.interface import (
    MAX_RECORDS,
    Attempt,
    Batch,
    Event,
    Number,
    Participant,
    Runtime,
    Stage,
    Tally,
)
from ftrt.train.data.plan import Seat
from ftrt.train.data.source import Fetcher, seed_generators


class Share:
    """This rank's batches of one step. Run each one's backward pass before taking the next."""

    def __init__(
        self, runtime: Runtime, attempt: Attempt, fetcher: Fetcher, position: int, seat: Seat
    ) -> None:
        assert runtime.gradients is not None
        self._runtime, self._gradients, self._attempt = runtime, runtime.gradients, attempt
        self._fetcher, self._position, self._seat = fetcher, position, seat
        plan, seed_for = fetcher.plan, fetcher.seed_for
        self._batches = plan.share(position, seat)
        self._seeds = [seed_for("train", epoch, number) for epoch, number, _ in self._batches]
        self._before, self._after = seed_for("before", position), seed_for("after", position)
        self._tally = Tally(plan.samples_of(position))
        self._can_grow = plan.batches_per_step > 1
        """Rules for long shares hold for short ones too, which grow as soon as a replica dies."""
        self._taken = 0
        self._ended = False
        self._backwards = self._gradients.backwards
        """The count when the latest batch was given out, or when the share ended."""
        self._idle = False
        """Some batch went by without a backward pass."""
        self.weight = 0.0
        """The latest batch's part of the step's samples; 0 for a repeat that pads the share."""
        self.index = 0
        """The latest batch's place among the step's batches, from 0."""

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Self:
        if self._ended and self._taken == len(self._batches):
            raise RuntimeError(
                "a share gives its batches once, and this one has ended. To train two models on "
                "them, as in a GAN, run both backward passes inside one `for batch in share`, and "
                "step both optimizers after it"
            )
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        place, backwards = self._taken, self._gradients.backwards
        self._idle = self._idle or (place > 0 and self._backwards == backwards)
        if place == len(self._batches):
            self._end()
            raise StopIteration
        self.weight = self._batches[place].weight
        self.index = self._batches[place].batch % self._fetcher.plan.batches_per_step
        batch = self._fetcher.fetch(self._position, self._seat, place, place + 1 == len(self))
        self._taken, self._backwards = place + 1, backwards
        self._tally.counts.append(round(self.weight * self._tally.samples))
        self._tally.records.append({})
        self._announce()
        seed_generators(self._seeds[place])
        return batch

    def weigh(self, count: int | float | Tensor) -> None:
        """Before `backward()`: this batch's mean loss stands for `count` items, such as tokens."""
        number = self._number("share.weigh", count)
        if not isinstance(number, Tensor) and not 0 <= number < math.inf:
            raise ValueError(f"share.weigh takes a count of at least 0, not {number}")
        if self._taken == 1 and self._can_grow and self._carries_gradients():
            raise RuntimeError(
                "share.weigh would rescale gradients from before `for batch in share`: call "
                "zero_grad() right before that loop, and run any other backward pass after it"
            )
        if self.weight:  # padding counts for nothing
            self._tally.counts[-1] = number
            self._announce()

    def record(self, **scalars: float | Tensor) -> None:
        """Before `backward()`: values of this batch, whose means over the step `means` gives."""
        numbers = {name: self._number("share.record", value) for name, value in scalars.items()}
        if len(numbers.keys() | self._tally.names()) > MAX_RECORDS:
            raise ValueError(f"share.record takes at most {MAX_RECORDS} names in a step")
        if numbers:
            self._tally.records[-1].update(numbers)

    @property
    def means(self) -> dict[str, float]:
        """What was recorded, weighted as the gradients are. All are NaN if the step is dropped."""
        attempt = self._attempt
        if attempt.committed is False or (attempt.committed is None and attempt.failed):
            return dict.fromkeys(self._tally.names(), math.nan)
        if not self._ended:
            raise RuntimeError("share.means is known only after `for batch in share`")
        return self._tally.means()

    def _number(self, call: str, value: object) -> Number:
        if self._ended or not self._taken or self._backwards != self._gradients.backwards:
            raise RuntimeError(
                f"call {call} inside `for batch in share`, before that batch's backward(), since "
                "its values travel with the gradients"
            )
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"{call} takes single numbers, not shape {list(value.shape)}")
            value = dtensor.local(value.detach()).reshape(())
            return float(value) if value.is_cpu else value.float().clone()
        if not isinstance(value, SupportsFloat):
            raise TypeError(f"{call} takes numbers or tensors, not {type(value).__name__}")
        return float(value)

    def _carries_gradients(self) -> bool:
        gradients = (parameter.grad for parameter in self._runtime.audited())
        flags = [dtensor.local(g).any() for g in gradients if g is not None]
        devices = {flag.device for flag in flags}  # the host waits once for each
        return any(torch.stack([f for f in flags if f.device == d]).any() for d in devices)

    def _announce(self) -> None:
        tally = self._tally
        per_item = self._seat.contributors * self._seat.ranks / tally.samples
        weight, usual = tally.counts[-1] * per_item, self._fetcher.plan.batch_size * per_item
        self._gradients.weigh(Batch(weight, usual, self._taken == len(self), tally))

    def _end(self) -> None:
        self._gradients.finish()
        self._close()
        self._backwards = self._gradients.backwards
        seed_generators(self._after)

    def _close(self) -> None:
        if not self._ended:
            self._ended = True
            self._gradients.weigh(None)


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
        return share is not None and bool(share._attempt.committed) and share._taken == len(share)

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
        if attempt is self._runtime.open_attempt and share._taken < len(share):
            self.share = None  # a loop that broke off has not used up its attempt

    def check(self, event: Event) -> None:
        if (share := self.share) is None:
            return
        if event is Event.VOTE or event is Event.UPDATE:
            self._require_trained("the step was to commit")
        elif event is Event.MOVE_ON:
            self._require_trained("the loop moved on")
        elif share._ended or not (share._taken and share._can_grow):
            return
        elif event is Event.ZERO and share._attempt.failed:
            share._close()
        elif event is Event.ZERO:
            raise RuntimeError(
                "zero_grad() inside `for batch in share` would lose the earlier batches: call it "
                "once, before that loop"
            )
        elif event is Event.ALLREDUCE or event is Event.COLLECTIVE:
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
        if (share._can_grow and not share._ended) or share._taken < len(share):
            raise RuntimeError(
                f"{event} before `for batch in share` had ended, after {share._taken} of "
                f"{len(share)} batches. To give a step up, call manager.report_error"
            )
        if not share._ended:
            share._end()
        if share._idle and share._backwards != share._gradients.backwards:
            raise RuntimeError(
                "a backward pass ran after the share had moved past its batch, so its weight was "
                "lost: call backward() inside `for batch in share`, and do not read ahead"
            )
