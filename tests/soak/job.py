"""The soak's processes, started as a launcher would, and what they have reported."""

import contextlib
import itertools
import time

from tests.soak import training
from tests.support import jobs
from tests.support.network import on_host
from tests.support.processes import Processes

HEARTBEAT_TIMEOUT_S = 0.5
PATIENCE_S = 60.0


def lighthouse(directory, bind):
    training.log_to(directory / "log")
    heartbeat_ms = 1000 * HEARTBEAT_TIMEOUT_S
    jobs.lighthouse(bind, 1, join_timeout_ms=2000, heartbeat_timeout_ms=heartbeat_ms)


class Replica(Processes):
    """One life of one."""

    def __init__(self, index):
        super().__init__()
        self.index, self.ranks = index, []
        self.struck = False
        """A fault is about to end it."""
        self.poisonings = 0
        self.ended_at = float("inf")

    @property
    def alive(self):
        return all(rank.process.is_alive() for rank in self.ranks)

    def news(self, since=0.0):
        """Of all its ranks, and for each the newest first."""
        for rank in self.ranks:
            yield from itertools.takewhile(lambda news: news.at > since, reversed(rank.told))

    def close(self):
        super().close()
        self.ended_at = min(self.ended_at, time.monotonic())


class Job(contextlib.ExitStack):
    def __init__(self, directory, size, ranks, network):
        """The last host of `network`, if there is one, is the lighthouse's."""
        super().__init__()
        self.directory, self.size, self.ranks, self.network = directory, size, ranks, network
        self.address = f"{network.address(size) if network else '127.0.0.1'}:0"
        self.replicas, self.lives = {}, []
        """The present life of each replica, and the news and end of every earlier one."""
        self._processes = self.enter_context(Processes())
        self.callback(lambda: [replica.close() for replica in self.replicas.values()])

    def start_all(self):
        self.start_lighthouse()
        for index in range(self.size):
            self.restart(index)

    def _start(self, processes, host, function, *args, **options):
        if self.network is None:
            return processes.start(function, *args, **options)
        return processes.start(on_host, self.network.hosts[host], function, *args, **options)

    def start_lighthouse(self):
        place = self.directory, self.address
        self.lighthouse = self._start(self._processes, self.size, lighthouse, *place)
        self.address = self.lighthouse.hear()

    def restart(self, index):
        if (last := self.replicas.get(index)) is not None:
            self._bury(last)
        replica = self.replicas[index] = Replica(index)
        place = self.directory, self.address, index, f"{index}-{len(self.lives)}"
        env = {"FTRT_REPLICAS": self.size, "FTRT_JOB": "soak"}
        for rank in range(self.ranks):
            args = training.train, *place, rank, self.ranks
            replica.ranks.append(self._start(replica, index, *args, env=env))

    def _bury(self, replica):
        replica.close()
        self.lives.append((replica.index, [rank.told for rank in replica.ranks], replica.ended_at))

    def note(self, text):
        with open(self.directory / "log", "a") as log:
            print(f"{time.time():.3f} SOAK {text}", file=log)

    def wait(self, condition, what):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if time.monotonic() > deadline:
                self._show_stacks()
                raise AssertionError(f"no {what} in {PATIENCE_S:g} s")
            self._restart_the_retired()
            time.sleep(0.003)

    def _show_stacks(self):
        for replica in self.replicas.values():
            for number, rank in enumerate(replica.ranks):
                if rank.process.is_alive():
                    self.note(f"the stacks of replica_{replica.index}, rank {number}")
                    rank.signal(training.SHOW_STACKS)
                    time.sleep(0.2)  # so that they do not mix

    def _restart_the_retired(self):
        """Nobody else may end unless a fault ended it."""
        for replica in list(self.replicas.values()):
            if not replica.struck and not replica.alive:
                ended = next(rank for rank in replica.ranks if not rank.process.is_alive())
                ending = ended.result()
                assert ending == "retired" and replica.poisonings > 1, f"a replica ended: {ending}"
                self.restart(replica.index)

    def step(self):
        """The furthest that a living replica has committed."""
        ranks = [rank for replica in self.replicas.values() for rank in replica.ranks]
        lasts = (next((n for n in reversed(r.told) if n.kind == "commit"), None) for r in ranks)
        return max((news.step for news in lasts if news), default=0)

    def await_everyone(self):
        since = time.monotonic()

        def trains(replica):
            return any(news.replicas == self.size for news in replica.news(since))

        self.wait(lambda: all(map(trains, self.replicas.values())), "step by all replicas")

    def finish(self):
        """Returns every rank's weights."""
        self.await_everyone()
        last = self.step() + 10
        (self.directory / "next").write_text(str(last))
        (self.directory / "next").rename(self.directory / "last")
        weights = [rank.result() for replica in self.replicas.values() for rank in replica.ranks]
        for replica in self.replicas.values():
            self._bury(replica)
        return weights
