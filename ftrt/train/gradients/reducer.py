"""Averages one model's gradients, bucket by bucket, while its backward pass runs.

Every replica issues the same collectives in the same order, whatever it used and however long it
has been running: only the moment at which a bucket starts differs.
"""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ftrt._torch import autograd
from ftrt.ckpt import dtensor
from ftrt.comm import streams
from ftrt.comm.work import Work
from ftrt.train.core.interface import TALLY_SIZE, Attempt, Event, Number, Tally
from ftrt.train.gradients import buckets
from ftrt.train.gradients.passes import Passes
from ftrt.train.gradients.weights import Weights

_NO_NOTES = torch.empty(0, device="cpu")
_FP16_HEADROOM = 16


class Reducer(ABC):
    quantize = False
    as_views = False
    """Gradients become views of their buckets."""
    has_no_sync = False
    """The script may keep this model's gradients local while it steps another."""
    advice: str
    """What to do about gradients that were never averaged."""

    def __init__(self, passes: Passes, module: nn.Module, groups: list[dist.ProcessGroup]) -> None:
        self.passes, self.module = passes, module
        self.groups = groups
        """Together they span the ranks of this replica that take different data."""
        self.parameters: list[Tensor] = []
        """The trainable ones, in the buckets' order."""
        self.sync = True
        """Whether the latest forward pass was outside `no_sync()`."""
        self.unreduced = False
        """The gradients hold something that only this rank has."""
        self.weights = Weights()
        self.layouts: list[buckets.Layout] = []
        self.works: list[Work] = []
        self._hooks: list[RemovableHandle] = []
        self._early = 0
        """How many buckets may start before the backward pass has ended."""
        self._expected: list[int] = []
        """Reentrant checkpointing delivers a gradient in parts. These are the most seen so far."""
        self._arrivals: list[int] | None = None
        """For each parameter, during a backward pass."""
        self._waiting: list[int] = []
        """For each bucket, how many of its gradients are still to come."""
        self._streams: defaultdict[int, set[torch.Stream]] = defaultdict(set)
        """For each bucket, where its gradients were made: on the forward pass's, or on FSDP2's."""
        self._overlapping: Attempt | None = None
        self._started: list[buckets.Bucket] = []
        self._kept: list[tuple[Tensor, Tensor | None]] = []
        """Parameters with autograd's own gradients, for as long as a mend may need those."""
        self._notes = _NO_NOTES
        """For each parameter whether it has a gradient, and then the share's tally."""

    # What differs between DDP and FSDP2.

    @abstractmethod
    def refresh(self) -> None:
        """Follow what has been frozen, thawed, moved or replaced. `build` does the rest."""

    @abstractmethod
    def between_attempts(self) -> None: ...

    @abstractmethod
    def weigh(self, first: bool) -> None:
        """The batch, or its weight, has changed. `first` says that a share begins."""

    @abstractmethod
    def filled(self, index: int, attempt: Attempt) -> buckets.Bucket:
        """That bucket, with this rank's part of the mean."""

    @abstractmethod
    def write_tally(self, tally: Tally, into: Tensor) -> None: ...

    @abstractmethod
    def audited(self) -> Iterable[Tensor]: ...

    def accelerator_of(self, parameter: Tensor) -> torch.device | None:
        """Where its gradient is computed, unless that is the CPU."""
        return None if parameter.is_cpu else parameter.device

    def add_up(self, attempt: Attempt, flat: Tensor, quantize: bool) -> None:
        if flat.numel():
            self.works.append(attempt.allreduce(flat, dist.ReduceOp.SUM, quantize))

    def finish(self, attempt: Attempt) -> None:
        """All buckets have started."""
        self.wait()

    # What they share.

    def build(self, layouts: list[buckets.Layout], early: int, expected: int) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self.layouts, self.parameters = layouts, []
        for number, layout in enumerate(layouts):
            for parameter in layout:
                where = len(self.parameters), number, self.accelerator_of(parameter)
                hook = functools.partial(self._arrived, *where)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
                self.parameters.append(parameter)
        # The last bucket waits for the end, so that the attempt can fail everywhere until then.
        self._early = min(early, len(layouts) - 1)
        self._expected = [expected] * len(self.parameters)
        self.weigh(first=False)

    def new_bucket(self, index: int, sparse: set[int]) -> buckets.Bucket:
        """The notes ride in the last one, unless it would round them."""
        layout = self.layouts[index]
        exact = not self.quantize and buckets.dtype_of(layout[0]) in (torch.float32, torch.float64)
        extra = len(self.parameters) + TALLY_SIZE if exact and layout is self.layouts[-1] else 0
        return buckets.Bucket(layout, extra, self.quantize, sparse)

    def before_forward(self) -> Attempt | None:
        """With gradients on, and outside a backward pass, where checkpointing repeats one."""
        attempt = self.passes.runtime.send(Event.FORWARD)
        self.refresh()
        accumulating = self.passes.batch and self.unreduced and attempt and not attempt.failed
        if accumulating and not self.has_gradients():
            raise RuntimeError(
                "the gradients were cleared inside `for batch in share`, which loses the earlier "
                "batches: call zero_grad() once, before that loop"
            )
        return attempt

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters)

    def never_averaged(self) -> RuntimeError:
        problem = "this step's gradients were never averaged over the replicas"
        return RuntimeError(f"{problem}: {self.advice}")

    def _arrived(self, index: int, bucket: int, device: torch.device | None, _: Tensor) -> None:
        if self._arrivals is None:
            self.unreduced = True
            if not autograd.in_backward():  # a pipeline schedule has FSDP2 call this
                return
            self._arrivals = [0] * len(self.parameters)
            self._waiting = [len(layout) for layout in self.layouts]
            self._overlapping = self.passes.reached(self)
        if device is not None:
            self._streams[bucket].add(torch.accelerator.current_stream(device))
        arrivals = self._arrivals[index] = self._arrivals[index] + 1
        if (attempt := self._overlapping) is None:
            return
        if arrivals == self._expected[index]:
            self._waiting[bucket] -= 1
            while len(self._started) < self._early and not self._waiting[len(self._started)]:
                with torch.no_grad():
                    self._start_next(attempt)
        elif arrivals > self._expected[index] and bucket < len(self._started):
            attempt.report(RuntimeError("a gradient grew after its reduction had begun"))
        elif arrivals > self._expected[index]:
            self._waiting[bucket] = -1

    def end_backward(self) -> None:
        if self._arrivals is not None:
            self._expected = list(map(max, self._expected, self._arrivals))
            self._arrivals = self._overlapping = None

    def _start_next(self, attempt: Attempt) -> None:
        index = len(self._started)
        try:
            attempt.join()
            batch = self.passes.batch
            if batch is not None and batch.keep and not self.weights.normalised:
                self._kept += [(parameter, parameter.grad) for parameter in self.layouts[index]]
            self._started.append(bucket := self._fill_in_order(index, attempt))
            if batch is not None:
                batch.tally.norms[self, index] = bucket.norm()
            if index == len(self.layouts) - 1:
                self._write_notes(bucket)
            self.add_up(attempt, bucket.flat, self.quantize)
            if index == len(self.layouts) - 1 and self._notes is not bucket.extra:
                self.add_up(attempt, self._notes, quantize=False)
        except Exception as error:
            self._overlapping = None
            attempt.report(error)

    def _fill_in_order(self, index: int, attempt: Attempt) -> buckets.Bucket:
        makers = self._streams.pop(index, set())
        if self.layouts[index][0].is_cpu:
            for stream in makers:  # torch 2.11's FSDP2 calls hooks while its offload is under way
                stream.synchronize()
            return self.filled(index, attempt)
        streams.follow(makers)
        bucket = self.filled(index, attempt)
        streams.lead(makers)  # they reuse the memory of the gradients that views have replaced
        return bucket

    def _write_notes(self, last: buckets.Bucket) -> None:
        count = len(self.parameters)
        notes = last.extra
        if not notes.numel():
            notes = last.flat.new_empty(count + TALLY_SIZE).float()
        self._notes = notes.fill_(1)  # outside a share, nobody reads the tally
        here = [parameter.grad is not None for parameter in self.parameters]
        if not all(here):
            notes[:count].copy_(torch.tensor(here, device="cpu"), non_blocking=True)
        if self.passes.batch is not None:
            self.write_tally(self.passes.batch.tally, notes[count:].zero_())

    @torch.no_grad()
    def reduce(self, attempt: Attempt) -> None:
        """Start what has not started, and wait. A failure leaves zeros, or the own gradients."""
        if not self.layouts:
            return
        for _ in self.layouts[len(self._started) :]:
            self._start_next(attempt)
        started, count, batch = self._started, len(self.parameters), self.passes.batch
        self.finish(attempt)
        if attempt.failed:
            if batch is not None and batch.keep:
                self.restore()
            else:
                self.clear(to_none=False)
            return
        used = [parameter.grad is not None for parameter in self.parameters]
        if not all(used) or attempt.contributor is None:  # reading waits for the device
            used = (self._notes[:count] != 0).tolist()
        if batch is not None:
            batch.tally.total, attempt.tally = self._notes[count:].clone(), batch.tally
            self._normalise([bucket.flat for bucket in started], batch.tally.divisor())
        self._notes, flags = _NO_NOTES, iter(used)
        for bucket in started:
            bucket.give_back(flags, self.as_views, overwrite=not self._kept)
        self.unreduced = False

    def _normalise(self, sums: list[Tensor], items_per_sample: Number) -> None:
        if any(flat.dtype == torch.float16 for flat in sums) and items_per_sample > _FP16_HEADROOM:
            self.passes.runtime.warn_once(
                "share.weigh's counts can overflow the gradients of fp16 parameters: divide every "
                "count by one constant, such as the sequence length"
            )
        self.weights.normalise(sums, items_per_sample)
        self.weigh(first=False)

    def restore(self) -> None:
        for parameter, gradient in self._kept:
            parameter.grad = gradient
        self.release()
        self.unreduced = self.has_gradients()
        self.weights.reopen()

    def release(self) -> None:
        self._kept = []

    def wait(self) -> None:
        """For what has started, and be ready for the next backward pass."""
        works, self.works, self._started = self.works, [], []
        for work in works:
            work.wait()

    @torch.no_grad()
    def clear(self, to_none: bool) -> None:
        self.unreduced, self._kept = False, []
        for parameter in self.parameters:
            if to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def discard(self) -> None:
        self.clear(to_none=self.unreduced)

    def close(self) -> None:
        """Leave the module as it was before it was wrapped."""
        self.build([], 0, 0)
        self.weights.unhook()

    def device(self) -> torch.device | None:
        return dtensor.local(self.parameters[0]).device if self.parameters else None
