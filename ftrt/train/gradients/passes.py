"""Follows each backward pass through all the wrapped models of one manager."""

import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from ftrt._torch import autograd
from ftrt.ckpt import dtensor
from ftrt.train.core.interface import Attempt, Batch, Event, Gradients, Runtime

if TYPE_CHECKING:
    from ftrt.train.gradients.reducer import Reducer

_AFTER_BACKWARD = {
    *(Event.REQUEST, Event.REPEAT, Event.FORWARD, Event.SHARE, Event.MOVE_ON),
    *(Event.UPDATE, Event.SECOND_UPDATE, Event.VOTE, Event.INTERLUDE),
}
_ENDS_ATTEMPT = {Event.VOTE, Event.MOVE_ON}


class _Watched:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = weakref.ref(tensor), autograd.version(tensor)
        # PyTorch's foreach operations do not count as changes to a DTensor.
        self._sum = _sum_of(tensor) if dtensor.is_dtensor(tensor) else None

    def changed(self) -> bool:
        if (tensor := self._tensor()) is None:
            return False
        moved = self._sum is not None and not self._sum.equal(_sum_of(tensor))
        return moved or autograd.version(tensor) != self._version


def _sum_of(tensor: Tensor) -> Tensor:
    return dtensor.local(tensor).sum().nan_to_num()


def passes_of(runtime: Runtime) -> "Passes":
    return runtime.gradients if isinstance(runtime.gradients, Passes) else Passes(runtime)


class Passes(Gradients):
    """Nothing may raise out of a backward pass, since other ranks wait in its collectives."""

    checked = _AFTER_BACKWARD

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.backwards, self.reductions, self.restorable, self.ignored = 0, 0, True, set()
        self.reducers: list[Reducer] = []
        self.batch: Batch | None = None
        """The loader's, inside a share."""
        self.error: Exception | None = None
        """What could not be raised out of `backward()`."""
        self._reached: list[Reducer] = []
        """Those that the running backward pass has given a gradient."""
        self._attempt: Attempt | None = None
        self._reduced_on: Batch | None = None
        self._witness: tuple[Attempt, Tensor, int] | None = None
        """A parameter, and its version when that attempt's gradients were reduced."""
        self._partial: _Watched | None = None
        """A gradient after a batch that is not the share's last."""
        self._final: _Watched | None = None
        """One after the last."""

    def add(self, reducer: "Reducer", place: tuple[int, int], options: dict[str, object]) -> None:
        """`options` are those that the model's collectives depend on."""
        if not self.reducers:
            self.runtime.add(self)
        self.reducers.append(reducer)
        self.place = place
        self.runtime.registry.structure.add_wrapped(reducer.module, options)
        self.runtime.send(Event.WRAP)

    # A backward pass.

    def entered(self) -> None:
        self.backwards += 1
        autograd.after_backward(self._end)

    def reached(self, reducer: "Reducer") -> Attempt | None:
        """At a model's first gradient. Returns the attempt if its buckets may start early."""
        if not self._reached:
            self.entered()
            try:
                self._attempt = self.runtime.send(Event.BACKWARD)
            except Exception as error:
                self._attempt, self.error = None, error
        self._reached.append(reducer)
        if reducer.weights.normalised:  # a further pass adds to gradients that are reduced
            self.restorable = False
        # The buckets of several models could start in another order in another replica.
        early = len(self.reducers) == 1 and self._attempt and self._attempt.grouped
        return self._attempt if early and self._is_due(reducer) else None

    def _is_due(self, reducer: "Reducer") -> bool:
        return reducer.sync if self.batch is None else self.batch.last

    def _take_reached(self) -> list["Reducer"]:
        reached, self._reached = self._reached, []
        for reducer in reached:
            reducer.end_backward()
        return reached

    def _end(self) -> None:
        reached, self._partial = self._take_reached(), None
        due = [reducer for reducer in reached if self._is_due(reducer)]
        if due and self._attempt is not None:
            self._reduce(self._attempt, due)
            if self.batch is not None:
                gradients = (p.grad for r in due for p in r.parameters if p.grad is not None)
                self._final = next(map(_Watched, gradients), None)
        elif self.batch is not None and reached and reached[0].parameters:
            gradient = reached[0].parameters[0].grad
            if type(gradient) is Tensor:  # FSDP2 may still be adding to a DTensor
                self._partial = _Watched(gradient)

    def _reduce(self, attempt: Attempt, due: list["Reducer"]) -> None:
        batch = self._reduced_on = self.batch
        self.reductions += 1
        if batch is not None:
            batch.tally.stopwatch.stop()
            if not attempt.grouped:  # the mend reduces
                return
        try:
            if len(self.reducers) == 1:
                due = self.reducers
            else:
                wanted = [r in due or (batch is not None and r.unreduced) for r in self.reducers]
                due = self._agree(attempt, wanted)
            for reducer in due:
                reducer.reduce(attempt)
                for parameter in reducer.parameters[:1]:
                    self._witness = attempt, parameter, autograd.version(parameter)
        except Exception as error:
            attempt.report(error)
        self.runtime.send(Event.AVERAGED)

    def _agree(self, attempt: Attempt, wanted: list[bool]) -> list["Reducer"]:
        """The models that any rank of any contributor has gradients for."""
        groups = list({id(g): g for reducer in self.reducers for g in reducer.groups}.values())
        flags = torch.tensor([*wanted, False], dtype=torch.int32, device=self.device())
        for group in groups:
            dist.all_reduce(flags, group=group)
        attempt.allreduce(flags, dist.ReduceOp.SUM, False).wait()
        flags[-1] = attempt.failed
        for group in groups:  # the attempt may have failed in some ranks only
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=group)
        *anywhere, failed = flags.tolist()
        due = []
        for reducer, here, needed in zip(self.reducers, wanted, anywhere, strict=True):
            if needed and not failed:
                due.append(reducer)
            elif here and not (failed and self.batch and self.batch.keep):
                self.restorable = False
                reducer.clear(to_none=not failed)
        return due

    def _settle(self) -> None:
        """Outside a backward pass: deal with one that raised, or could not."""
        if self._reached:
            if self._attempt is not None and self._attempt.committed is None:
                self._attempt.report(RuntimeError("a backward pass raised an exception"))
            for reducer in self._take_reached():
                reducer.wait()
                reducer.unreduced = False
        error, self.error = self.error, None
        if error is not None:
            raise error

    # What the loader and the optimizer call.

    def weigh(self, batch: Batch | None) -> None:
        partial, self._partial, self._final = self._partial, None, None
        if partial and batch and partial.changed():
            self.runtime.warn_once(
                "the gradients were changed inside `for batch in share`, where they hold only some "
                "batches, so the result can depend on the number of replicas: clip after that loop"
            )
        first, self.batch = self.batch is None, batch
        self.reductions, self.restorable = 0, first or self.restorable
        for reducer in self.reducers:
            if batch is None:
                reducer.release()
            reducer.weigh(first)

    def finish(self) -> None:
        self._settle()
        if self._reduced_on is not self.batch and (attempt := self.runtime.send(Event.BACKWARD)):
            self._reduce(attempt, [])

    def were_changed(self) -> bool:
        return self._final is not None and self._final.changed()

    def restore(self) -> None:
        self._witness = None
        for reducer in self.reducers:
            reducer.restore()

    def abandon(self) -> None:
        for reducer in self.reducers:
            reducer.clear(to_none=False)

    def device(self) -> torch.device:
        return next(filter(None, (r.device() for r in self.reducers)), torch.device("cpu"))

    def max_in_replica(self, values: Tensor) -> Tensor:
        for group in self.reducers[-1].groups:  # `place` is that model's too
            dist.all_reduce(values := values.to(self.device()), dist.ReduceOp.MAX, group=group)
        return values

    def has_gradients(self) -> bool:
        return any(reducer.has_gradients() for reducer in self.reducers)

    def require_averaged(self, parameters: Iterable[Tensor]) -> None:
        if local := {id(p): reducer for reducer, p in self._local_gradients()}:
            for parameter in parameters:
                if id(parameter) in local:
                    raise local[id(parameter)].never_averaged()

    def _local_gradients(self) -> Iterator[tuple["Reducer", Tensor]]:
        if (attempt := self.runtime.open_attempt) and attempt.failed:  # then none is applied
            return
        for reducer in self.reducers:
            if reducer.unreduced:
                yield from ((reducer, p) for p in reducer.parameters if p.grad is not None)

    # What the runtime calls.

    def check(self, event: Event) -> None:
        unsettled = self._reached or self.error is not None
        if not (unsettled or event in _ENDS_ATTEMPT) or autograd.in_backward():
            return
        self._settle()
        attempt = self.runtime.open_attempt
        if event is Event.VOTE and attempt is not None:
            for reducer, _ in self._local_gradients():
                if not (attempt.reduced and reducer.has_no_sync):
                    raise reducer.never_averaged()
        elif event is Event.MOVE_ON and self._witness is not None:
            # An attempt that ends with no vote, as after an overflow, should change no weights.
            reduced_in, parameter, version = self._witness
            if reduced_in is attempt and autograd.version(parameter) != version:
                self.runtime.warn_once(
                    "the weights changed without a vote, so a failed step would be applied too: "
                    "step through ftrt.Optimizer, or only if manager.should_commit()"
                )

    def at_boundary(self) -> None:
        for reducer in self.reducers:
            reducer.between_attempts()

    at_start = after_load = at_boundary

    def discard(self) -> None:
        for reducer in self.reducers:
            reducer.discard()

    def close(self) -> None:
        for reducer in self.reducers:
            reducer.close()

    def audited(self) -> Iterator[Tensor]:
        for reducer in self.reducers:
            yield from reducer.audited()
