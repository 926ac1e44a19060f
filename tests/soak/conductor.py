"""Deals the faults, counts those that hit, and checks the result."""

import contextlib
import itertools
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch

from tests.soak import faults, training
from tests.soak.job import Job
from tests.support.network import Network, Unavailable

TOLERANCE = 1e-9


@dataclass
class Outcome:
    hits: Counter
    """By kind."""
    during: Counter
    """How many of those came while some replica was "mending", or "joining"."""
    outages: int
    """Of the lighthouse, on top of the faults."""
    steps: int
    dropped: int
    """Steps that several replicas dropped. Two victims of two faults are several."""
    redone: int
    """Steps that every replica that committed them had dropped first."""
    error: float
    """The largest, in any weight, logged loss or gradient norm."""


class Soak(contextlib.ExitStack):
    """The last replica is never ended, so that a leak has the whole run to show in it."""

    def __init__(self, directory, size, ranks, seed):
        super().__init__()
        self._chance, self._hits, self._outages = random.Random(seed), [], 0
        self.weights = dict(faults.WEIGHTS)
        try:
            network = self.enter_context(Network(size + 1))
        except Unavailable:
            network = None
            del self.weights[faults.partition]
        self.job = self.enter_context(Job(directory, size, ranks, network))

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self.job.start_all()
            undo.pop_all()
        return self

    def strike(self, count):
        """Until that many faults have hit in all."""
        chance = self._chance
        while len(self._hits) < count:
            if chance.random() < 0.04:
                self.job.await_everyone()
                chance.choice(faults.OUTAGES)(self.job, chance)
                self._outages += 1
            first, second = chance.choices(list(self.weights), list(self.weights.values()), k=2)
            self.episode(first, second, chance.choice((None, "mending", "joining")))

    def episode(self, first, second=None, moment=None):
        """One fault on a whole job, and `second` when some replica then reports `moment`."""
        job, chance = self.job, self._chance
        job.await_everyone()
        time.sleep(chance.uniform(0, 0.02))  # any phase of a step
        began = time.monotonic()
        victim, fault = self._begin(first, list(job.replicas.values()))
        if moment == "mending" and first in faults.SUDDEN:
            if first is faults.kill:
                victim.close()  # its other ranks
            # A NaN in the repeat too is what a bad sample looks like, and that ends the job.
            second = faults.kill if first is second is faults.nan else second
            if self._await_news(moment, began):
                others = [r for r in job.replicas.values() if r.index != victim.index]
                self._end(second, self._begin(second, others)[1])
        self._end(first, fault)
        if moment == "joining" and (joiner := self._await_news(moment, began)):
            self._end(second, self._begin(second, [joiner, *job.replicas.values()])[1])

    def leave_one(self):
        """Kill all but the last replica at once, which must then heal them all."""
        self.job.await_everyone()
        *others, _ = self.job.replicas.values()
        for _, fault in [self._begin(faults.kill, [replica]) for replica in others]:
            self._end(faults.kill, fault)

    def _begin(self, kind, candidates):
        job = self.job
        if kind in faults.ENDING:
            candidates = [replica for replica in candidates if replica.index < job.size - 1]
        victim = self._chance.choice(candidates)
        job.note(f"{kind.__name__} replica_{victim.index} {[rank.pid for rank in victim.ranks]}")
        fault = kind(job, victim, self._chance)
        next(fault)
        return victim, fault

    def _end(self, kind, fault):
        if (hit_at := next(fault)) is not None:
            self._hits.append((kind.__name__, hit_at))
        self.job.note(f"{kind.__name__} is over")

    def _await_news(self, kind, since):
        """The replica that reports it, unless the job gets by without."""
        job = self.job
        step, now = job.step(), time.monotonic()

        def reporter():
            replicas = (r for r in job.replicas.values() if not r.struck)
            return next((r for r in replicas if any(n.kind == kind for n in r.news(since))), None)

        def is_past():
            if kind == "mending":
                return job.step() > step + 2
            return all(
                any(news.kind == "commit" for news in r.news(now)) for r in job.replicas.values()
            )

        job.wait(lambda: reporter() or is_past(), f"step after waiting for a replica {kind}")
        time.sleep(self._chance.uniform(0, training.LINGER_S))
        return reporter()

    def finish(self):
        weights, lives = self.job.finish(), self.job.lives
        news = [(index, n) for index, ranks, _ in lives for told in ranks for n in told]
        commits = [n for _, n in news if n.kind == "commit"]
        steps = max(n.step for n in commits) + 1
        wanted, logs = training.one_process(steps)
        assert {n.step for n in commits} == set(range(steps)), "some step's loss was never logged"
        errors = []
        for n in sorted(commits, key=lambda n: n.step):
            errors += [abs(one - other) for one, other in zip(n.logged, logs[n.step], strict=True)]
            right = all(error <= TOLERANCE for error in errors[-2:])
            assert right, f"step {n.step} logged {n.logged}, and one process {logs[n.step]}"
        torch.testing.assert_close(weights, [weights[0]] * len(weights), rtol=0, atol=0)
        torch.testing.assert_close(weights[0], wanted, rtol=0, atol=TOLERANCE)
        errors += [float((weights[0][key] - wanted[key]).abs().max()) for key in wanted]
        droppers, committers = defaultdict(set), defaultdict(set)
        for index, n in news:
            if n.kind in ("drop", "commit"):
                (droppers if n.kind == "drop" else committers)[n.step].add(index)
        return Outcome(
            Counter(kind for kind, _ in self._hits),
            self.during(),
            self._outages,
            steps,
            sum(len(indices) > 1 for indices in droppers.values()),
            sum(committers[step] <= indices for step, indices in droppers.items()),
            max(errors),
        )

    def during(self):
        """A mend or a join lasts from its report until a rank of that replica ends the attempt."""
        living = [(0, [r.told for r in x.ranks], x.ended_at) for x in self.job.replicas.values()]
        spans = defaultdict(list)
        for _, ranks, ended_at in [*self.job.lives, *living]:
            end = ended_at
            for news in sorted(itertools.chain(*ranks), key=lambda news: -news.at):
                if news.kind in ("commit", "drop"):
                    end = news.at
                else:
                    spans[news.kind].append((news.at, end))
        return Counter(
            moment
            for moment in ("mending", "joining")
            for _, at in self._hits
            if any(start <= at <= end for start, end in spans[moment])
        )
