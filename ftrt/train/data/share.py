"""What the script iterates over in one attempt: this rank's batches."""

import math
from typing import Any, Self, SupportsFloat

import torch
from torch import Tensor

from ftrt.ckpt import dtensor
from ftrt.train.core.interface import MAX_RECORDS, Number, Runtime
from ftrt.train.data.mending import Workload
from ftrt.train.data.seeds import Seeds, seed_generators


class Share:
    """This rank's batches of one step. Run each one's backward pass before taking the next."""

    def __init__(self, runtime: Runtime, work: Workload, seeds: Seeds, can_grow: bool) -> None:
        self._runtime, self._work = runtime, work
        self._attempt, self._gradients, self._tally = work.attempt, work.gradients, work.tally
        position = work.step.position
        self._before, self._after = seeds("before", position), seeds("after", position)
        self._can_grow = can_grow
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
        self._work.last_is_known = True
        return self._length

    @property
    def _length(self) -> int:
        return len(self._work.batches)

    def __iter__(self) -> Self:
        if self._ended and self._taken == self._length:
            raise RuntimeError(
                "a share gives its batches once, and this one has ended. To train two models on "
                "them, as in a GAN, run both backward passes inside one `for batch in share`, and "
                "step both optimizers after it"
            )
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        work, turn, stopwatch = self._work, self._taken, self._tally.stopwatch
        if not turn:
            work.begin()
        else:
            stopwatch.stop()
            self._idle = self._idle or self._backwards == self._gradients.backwards
            work.trial.after_batch(work.batches[turn - 1], last=turn == self._length)
        if turn == self._length and not self._grows():
            raise StopIteration
        stopwatch.start()
        batch, samples = work.load(turn)
        self.weight, self.index = samples / work.step.samples, work.batches[turn].place
        self._taken, self._backwards = turn + 1, self._gradients.backwards
        seed_generators(work.step.train_seed(self.index))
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
            self._work.announce()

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

    def _grows(self) -> bool:
        """After the last batch. True if a mend has added more, and otherwise the share ends."""
        if (need := self._work.reduce()) == "more":
            return True
        self._close()
        self._backwards = self._gradients.backwards
        if need == "nothing":
            self._work.conclude()
        seed_generators(self._after)
        return False

    def _end(self) -> None:
        """The script has left the inner loop, so it cannot be given more batches."""
        self._work.forgo_mends()
        self._grows()

    def _close(self) -> None:
        if not self._ended:
            self._ended = True
            self._gradients.weigh(None)
