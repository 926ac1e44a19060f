"""The books that the lighthouse keeps: on a made-up clock, and beside the simulator's faults."""

import math
from itertools import pairwise

import msgspec
import pytest

from ftrt.coord.custom.assembly import Assembly
from ftrt.coord.machines.job import Event
from ftrt.coord.messages import MAX_MEANS, Report, Roster
from ftrt.coord.monitor.curves import MAX_POINTS, Curves
from ftrt.coord.monitor.ledger import KEPT_SETBACKS, Ledger
from ftrt.coord.monitor.observer import Observer
from tests.simulator import world
from tests.simulator.schedule import run_schedule


class Books:
    """A job of four replicas whose usual step takes 2 s, resumed at step 500."""

    def __init__(self):
        self.ledger, self.now, self.step, self.quorum = Ledger(0), 0, 500, 0
        self.regroup("abcd")

    def regroup(self, names, retry=""):
        self.quorum, self.attempt = self.quorum + 1, 1
        self.ledger.notice(self.quorum, 1, self.step, self.now, retry)
        self.ledger.regroup(Roster("", self.quorum, "", tuple(names), tuple(names)), 0, self.now)

    def commit(self, after_s):
        self.now, self.step = self.now + after_s, self.step + 1
        self.ledger.notice(self.quorum, self.attempt, self.step, self.now)

    def train(self, steps, each_s=2):
        for _ in range(steps):
            self.commit(each_s)
            self.attempt += 1
            self.ledger.notice(self.quorum, self.attempt, self.step, self.now)

    def happens(self, after_s, kind, name=""):
        self.now += after_s
        self.ledger.record(Event(self.now, kind, kind, name, True, self.step), kind)

    def setbacks(self):
        return [
            (
                setback.cause,
                setback.lost_s,
                setback.short_handed_s,
                setback.dropped_steps,
                setback.mended_steps,
            )
            for setback in self.ledger.setbacks(self.now)
        ]


def test_a_death_is_charged_its_step_the_missing_work_and_the_heal():
    books = Books()
    books.train(3)
    books.happens(1.5, "failure", "a")  # a survivor notices first
    books.happens(0, "death", "d")
    books.regroup("abc", "drop")
    books.train(3)
    books.commit(2)
    books.happens(0, "heal", "d2")
    books.now += 0.5
    books.regroup("abce")  # its replacement has another name
    books.train(2)
    assert books.setbacks() == [("death", 1.5, 4 * 2 / 4, 1, 0), ("heal", 0.5, 0, 0, 0)]
    books.happens(1, "death", "a")
    books.regroup("bce", "mend")
    books.commit(1.75)
    books.happens(0, "heal", "a")
    books.now += 3
    books.regroup("abce")
    books.train(1)
    assert books.setbacks()[2:] == [("death", 0.75 + 3, 2 / 4, 0, 1)]
    ledger = books.ledger
    assert (ledger.committed_s, ledger.lost_s(books.now)) == (2 * 11, books.now - 2 * 11)
    assert (ledger.dropped_steps, ledger.mended_steps, ledger.missing) == (1, 1, [])


def test_a_hang_stays_lost_when_its_step_commits_and_so_do_steps_that_are_undone():
    books = Books()
    ledger = books.ledger
    books.train(1, each_s=90)  # it compiles
    ledger.pace.sized(7)
    books.train(4)
    assert (ledger.lost_s(books.now + 4.9), ledger.rates(books.now + 4.9)) == (0, (5 / 98, 35 / 98))
    assert (ledger.lost_s(books.now + 100), ledger.rates(books.now + 100)[0]) == (98, 0)
    ledger.explain("wait", "for b", "b")
    books.train(1, each_s=100)
    books.train(4)
    assert books.setbacks() == [("wait", 98, 0, 0, 0)]
    books.step -= 5
    books.regroup("abcd", "drop")
    assert (ledger.undone_steps, ledger.costs(books.now)["fallback"]) == (5, 108 / 2)
    books.happens(0, "finished")
    assert (ledger.committed_s, ledger.lost_s(10**6)) == (54, 98 + 54)


def test_a_long_run_keeps_a_bounded_record_of_all_of_it():
    books, curves = Books(), Curves()
    books.train(1)
    books.happens(1000, "death", "z")
    for _ in range(400):
        books.happens(0.5, "failure")
        books.regroup("abcd", "drop")
        for _ in range(50):
            books.train(1)
            means = ("time", books.now), (f"name {books.step}", math.nan)
            curves.add_step(Report("step", books.step, 1, means), books.now)
    setbacks, shown = books.setbacks(), curves.shown()
    assert len(setbacks) == KEPT_SETBACKS and setbacks[0][:2] == ("death", 1000.5)
    assert books.ledger.lost_s(books.now) == 1000 + 400 * 0.5
    assert books.ledger.unlisted == 400 - KEPT_SETBACKS
    assert len(shown) == MAX_MEANS
    for points in (shown["time"], books.ledger.pace.points):
        times = [point[0] for point in points if point[0] > 1000]
        assert len(points) <= MAX_POINTS and sum(t > books.now - 60 for t in times) >= 29
        assert max(b - a for a, b in pairwise(times)) < books.now / 40
    for before, (time, _, mean) in pairwise(shown["time"]):
        assert mean == pytest.approx((before[0] + time) / 2 + 1, abs=1)


def test_the_books_balance_through_the_simulators_faults(monkeypatch):
    healths, causes = set(), set()

    class Observed(world.LighthouseProcess):
        def __init__(self, *args):
            super().__init__(*args)
            job = self.machine.job
            assembly = Assembly(job.settings, "", job.now, 0)
            self.observer, self.last = Observer(self.machine, assembly, job.now, 0), None

        def _send(self, outgoing):
            for event in self.machine.job.events:
                self.observer.record(event)
            self.observer.notice(self.world.now)
            super()._send(outgoing)

        def tick(self):
            super().tick()
            self.observer.sample(self.world.now)
            status = self.observer.status(self.world.now, curves=True)
            msgspec.json.encode(status)
            assert status.committed_s + status.lost_s <= status.time - status.started + 0.01
            spent_s = sum(status.cost_by_cause.values())
            assert spent_s == pytest.approx(status.lost_s + status.short_handed_s)
            assert status.lost_s >= (self.last.lost_s if self.last else 0) - 1e-9
            if status.health == "training":
                assert not any(row.state in ("lagging", "healing") for row in status.replicas)
            self.last = status
            healths.add(status.health)
            causes.update(status.cost_by_cause)

    monkeypatch.setattr(world, "LighthouseProcess", Observed)
    for seed in range(60):
        run_schedule(seed)
    assert {"training", "short-handed", "healing", "dropping", "stalled", "starved"} <= healths
    assert {"death", "failure", "late", "heal", "fallback"} <= causes
