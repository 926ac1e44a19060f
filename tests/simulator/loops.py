"""Scripts in several orders, whose calls go through the real step machine."""

from ftrt.coord.messages import Fault, Train
from ftrt.train.core import machine
from ftrt.train.core.machine import Effect, Event
from tests.simulator import training

LOOPS = {
    "bare": ("zero_grad", "forward", "backward", "step"),
    "zero first": ("zero_grad", "forward", "backward", "step"),
    "zero between": ("forward", "zero_grad", "backward", "step"),
    "zero last": ("forward", "backward", "step", "zero_grad"),
    "loader": ("share", "forward", "backward", "step", "zero_grad", "move_on"),
    "shares": ("share", "zero_grad", "batches", "step", "move_on", "retire"),
}
"""All but the first have a wrapped model."""


class Process(training.Process):
    def __init__(self, world, replica, index):
        super().__init__(world, replica, index)
        self._wrapped = world.shape.loop != "bare"
        self._calls = LOOPS[world.shape.loop]
        self._state = machine.State()
        if self._wrapped:
            self._advance(Event.WRAP)
        self._requested = self._reported = self._overflowed = False

    # What the runtime does.

    def _advance(self, event):
        self._state, effects = machine.advance(self._state, event)
        return effects

    def _feed(self, event):
        while effects := self._advance(event):
            for effect in effects:
                try:
                    outcome = yield from self._perform(effect)
                except Exception:
                    self._advance(Event.RAISED)
                    raise
                self._advance(outcome)

    def _perform(self, effect):
        counts = self.world.counts
        if effect is Effect.BEGIN or effect is Effect.BEGIN_LATE:
            counts["late beginnings"] += effect is Effect.BEGIN_LATE
            yield from self._begin(can_move=effect is Effect.BEGIN)
            return Event.BEGUN
        counts["steps with no update"] += effect is Effect.VOTE_WITHOUT_UPDATE
        yield from self._decide(effect is Effect.VOTE, self._overflowed)
        self._requested = False
        return Event.DECIDED

    # What the script does.

    def _step(self):
        for call in self._calls:
            yield from getattr(self, f"_call_{call}")()

    def _call_zero_grad(self):
        yield from self._feed(Event.REPEAT if self._requested else Event.REQUEST)
        self._requested = True

    def _call_share(self):
        yield from self._feed(Event.SHARE)

    def _call_move_on(self):
        yield from self._feed(Event.MOVE_ON)

    def _call_forward(self):
        if self._wrapped:
            yield from self._feed(Event.FORWARD)
        yield from self._forward()

    def _call_backward(self):
        yield from self._feed(Event.BACKWARD if self._wrapped else Event.ALLREDUCE)
        yield from self._join()
        answer, self._reported, self._overflowed = self._answer, False, False
        if not isinstance(answer, Train):
            return
        if self._strikes("error"):
            self.rank.fail(Fault("own", "out of memory"))
            self._reported = True
            self._advance(Event.REPORT)
            return
        self._update = yield from self._reduce(answer)
        self._overflowed = self._update is not None and self.world.overflows(answer)
        if self._wrapped and self.world.reduces(self.weights.step):
            self._advance(Event.AVERAGED)

    def _call_step(self):
        shape = self.world.shape
        zeroes_first = shape.loop in ("bare", "zero first", "loader", "shares")
        if self._reported and zeroes_first:
            self.world.counts["abandoned attempts"] += 1
        elif self._overflowed or (isinstance(self._answer, Train) and self._strikes("skip")):
            # A rank that ran a sharded forward pass before its vote could wait for one that votes.
            sharded = shape.sharded and shape.ranks > 1 and not zeroes_first
            if sharded or self._update is None:
                yield from self._feed(Event.MOVE_ON)
        else:
            yield from self._feed(Event.VOTE)
