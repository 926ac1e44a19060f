"""An evaluation and a `once` every few steps. Rank 0 does the work, and the others wait for it."""

from ftrt.coord.messages import Deal, Task
from ftrt.train.core.machine import Event
from tests.simulator import sharing
from tests.simulator.network import TICK_S
from tests.simulator.training import QUORUM_TIMEOUT_S
from tests.simulator.truth import require

PARTS = 5


class Process(sharing.Process):
    def __init__(self, world, replica, index):
        super().__init__(world, replica, index)
        self.aside, self._visited = False, None

    def _step(self):
        every, step = self.world.shape.interlude_every, self.rank.version.step
        if self.index:
            leader = self.replica.ranks[0]
            yield lambda: not leader.aside or leader.dead
        elif every and step % every == 0 and step != self._visited and self.rank.valid:
            self._visited, self.aside = step, True
            self._advance(Event.INTERLUDE)
            yield from self._evaluate(step)
            yield from self._once(step)
            self._advance(Event.INTERLUDE_OVER)
            self.aside = False
        yield from super()._step()

    def _evaluate(self, step):
        rank, label = self.rank, self.world.label(self.weights)
        state = rank.version.history if rank.interlude.has_trained else label
        task = Task(rank.interlude.next_topic(False, step, state), "evaluate", step, PARTS, False)
        results = yield from self._take_part(task, lambda part: f"{label} {part} {self}")
        if results is not None:
            said = [result.split() for result in results]
            own = [[label, str(part)] for part in range(PARTS)]
            right = [words[:2] for words in said] == own
            require(right, "an evaluation holds each part once, on the caller's weights")
            self.world.counts["shared evaluations"] += len({words[2] for words in said}) > 1

    def _once(self, step):
        rank, world = self.rank, self.world
        task = Task(rank.interlude.next_topic(True, step, None), "once", step, 1, True)
        results = yield from self._take_part(task, lambda part: f"{step} {self}")
        if results:
            done_at, doer = results[0].split()
            require(int(done_at) == step, "once returns when a replica has done it at this step")
            world.counts["onces by another"] += doer != repr(self)
        elif results is not None:
            require(world.furthest_step > step, "once is skipped only if the job has gone on")
            world.counts["onces passed"] += 1

    def _take_part(self, task, work):
        """The results, or None if it failed everywhere or the lighthouse stayed away."""
        rank, results, error = self.rank, {}, None
        while True:
            rank.interlude.report(task, results, error)
            away_s = 0.0
            while rank.interlude.reply is None and away_s <= QUORUM_TIMEOUT_S:
                if rank.ended is not None:
                    self._end()
                yield from self._wait(lambda: rank.interlude.reply or rank.ended, TICK_S)
                away_s = away_s + TICK_S if self.connection is None else 0.0
            reply = rank.interlude.reply
            if not isinstance(reply, Deal):
                break
            self.world.counts[f"parts of {task.text}"] += len(reply.parts)
            yield from self._wait(lambda: False, self.world.shape.interlude_s)
            if self._strikes("work"):
                error = "it raised"
            else:
                results |= {part: work(part) for part in reply.parts}
        rank.interlude.end()
        if reply is None or reply.error is not None:
            self.world.counts["failed interludes"] += 1
            return None
        return reply.results
