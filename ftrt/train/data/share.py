"""One rank's batches of one attempt. When a reduction fails, it grows by the missing ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, SupportsFloat

import torch
from torch import Tensor

from ftrt.ckpt import dtensor
from ftrt.train.core.interface import (
    MAX_BATCHES,
    MAX_RECORDS,
    Attempt,
    Batch,
    Claim,
    Gradients,
    Number,
    Runtime,
    Tally,
)
from ftrt.train.data.blame import Trial
from ftrt.train.data.history import History
from ftrt.train.data.plan import Assignment, Seat
from ftrt.train.data.source import Fetcher, seed_generators

MAX_MENDS = 5


class Share:
    """This rank's batches of one step. Run each one's backward pass before taking the next."""

    def __init__(
        self,
        runtime: Runtime,
        attempt: Attempt,
        fetcher: Fetcher,
        position: int,
        history: History,
        claim: Callable[[tuple[int, ...], bool], Claim],
    ) -> None:
        assert runtime.gradients is not None
        self._runtime, self._gradients, self._attempt = runtime, runtime.gradients, attempt
        self._fetcher, self._position = fetcher, position
        self._history, self._claim = history, claim
        self._seat = seat = _seat_of(attempt, self._gradients)
        """As the share was dealt. Its weights stay true to that through a mend."""
        plan, seed_for = fetcher.plan, fetcher.seed_for
        self._count = plan.batches_of(position)
        self._held: list[int] = []
        """The places in the step of all the replica's batches."""
        self._batches: list[Assignment] = []
        self._deal(attempt.allotment.batches if attempt.allotment else seat.part(self._count))
        self._before, self._after = seed_for("before", position), seed_for("after", position)
        self._tally = Tally(plan.samples_of(position), history.excuses(), history.stopwatch)
        self._trial = Trial(runtime, attempt, fetcher, position, history, self._tally)
        self._can_grow = plan.batches_per_step > 1
        """Rules for long shares hold for short ones too, which grow as soon as a replica dies."""
        self._mends_left = MAX_MENDS * history.mends
        self._keeps = False
        """Whether the gradients are kept for a mend. It is known from the first batch on."""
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
        stopwatch = self._history.stopwatch
        if not place:
            self._begin()
        else:
            stopwatch.stop()
            self._trial.after_batch(self._batches[place - 1], last=place == len(self))
        if place == len(self._batches) and not self._grows():
            raise StopIteration
        stopwatch.start()
        assignment, tally = self._batches[place], self._tally
        batch, self.weight = self._load(place)
        self.index = assignment.place
        self._taken, self._backwards = place + 1, self._gradients.backwards
        tally.counts.append(round(self.weight * tally.samples))
        tally.records.append({})
        if assignment.weight:
            tally.batches += 1
            tally.coverage += _coverage(self._position, [assignment.place])[1]
        self._announce()
        seed_generators(self._fetcher.seed_for("train", assignment.epoch, assignment.batch))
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
        tally, attempt, dealt = self._tally, self._attempt, self._seat.contributors
        per_item = dealt * self._seat.ranks / tally.samples
        weight, usual = tally.counts[-1] * per_item, self._fetcher.plan.batch_size * per_item
        rescale, last = attempt.contributors / dealt, self._taken == len(self)
        self._gradients.weigh(Batch(weight, usual, rescale, self._keeps, last, tally))

    def _begin(self) -> None:
        attempt = self._attempt
        attempt.sharing = True
        # A mend can neither repeat the script's collectives, nor tell older gradients from ours.
        self._keeps = self._mends_left > 0 and not attempt.exchanged
        self._keeps = self._keeps and not self._gradients.has_gradients()
        self._history.could_mend = self._keeps

    def _load(self, place: int) -> tuple[Any, float]:
        """The batch and its weight. One that will not load gives way to a repeat of another."""
        assignment, seat = self._batches[place], _seat_of(self._attempt, self._gradients)
        try:
            batch = self._fetcher.fetch(self._position, seat, self._batches[place:])
        except Exception as error:
            return self._trial.after_load_error(assignment, error)
        return batch, assignment.weight

    def _grows(self) -> bool:
        """Reduce, and mend until that has worked. True if that takes more batches first."""
        attempt, gradients = self._attempt, self._gradients
        while (need := self._review()) == "mend":
            pads = gradients.reductions > 1  # the others' last batch will reduce that often
            gradients.restore()
            self._tally.total, self._mends_left = None, self._mends_left - 1
            self._runtime.mend(self._claim(tuple(self._held), self._trial.suspect))
            if attempt.allotment is None or self._trial.lost_its_judges(self._seat.contributors):
                need = "drop"
                break
            if attempt.allotment.batches or pads:
                self._deal(attempt.allotment.batches)
                return True
            self._announce()
        if need == "drop":
            if not attempt.failed:
                attempt.drop("the step could not be mended")
            gradients.abandon()
        self._close()
        self._backwards = gradients.backwards
        if need == "nothing":
            self._trial.judge(self._batches)
        seed_generators(self._after)
        return False

    def _review(self) -> str:
        attempt, gradients, trial = self._attempt, self._gradients, self._trial
        gradients.finish()
        attempt.confirm()
        kept = self._keeps and gradients.restorable and not attempt.reports
        torn = attempt.failed or not attempt.grouped
        totals = None if torn else self._tally.read()
        if totals is not None and totals[1:3] != _coverage(self._position, range(self._count)):
            attempt.drop("the replicas did not compute each of the step's batches once")
            torn, kept = True, False
        mends = torn or (kept and trial.calls_for_repeat(totals))
        kept = kept and self._mends_left > 0
        review = attempt.review("mend" if mends else "nothing", kept, mends and trial.is_suspect())
        trial.suspect = trial.suspect or review.suspect
        return review.need

    def _deal(self, part: Sequence[int]) -> None:
        self._held += part
        self._batches += self._fetcher.plan.share(self._position, self._seat, part)

    def _end(self) -> None:
        """The script has left the inner loop, so it cannot be given more batches."""
        self._mends_left = 0
        self._grows()

    def _close(self) -> None:
        if not self._ended:
            self._ended = True
            self._gradients.weigh(None)


def _seat_of(attempt: Attempt, gradients: Gradients) -> Seat:
    quotas = attempt.roster.quotas if attempt.roster and attempt.grouped else ()
    quotas = quotas if len(quotas) == attempt.contributors else ()
    return Seat(attempt.contributor, attempt.contributors, *gradients.place, quotas)


def _coverage(position: int, places: Sequence[int]) -> tuple[int, int]:
    """How many batches, and a checksum that is small enough to be exact in float32."""
    modulus = 2**24 // MAX_BATCHES - 3
    return len(places), sum((place + position) ** 3 % modulus for place in places)
