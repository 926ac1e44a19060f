"""What an operator is told of a real lighthouse's machines, on a made-up clock."""

import pytest

from ftrt.coord import messages as m
from ftrt.coord.custom.assembly import Assembly
from ftrt.coord.machines.job import Event
from ftrt.coord.monitor.observer import Observer
from tests.coord.machines.test_machines import Scene, at, roster


class Watched(Scene):
    """Replicas whose steps take half a second."""

    def __init__(self):
        super().__init__()
        self.step, job = 0, self.lighthouse.job
        self.observer = Observer(self.lighthouse, Assembly(job.settings, "", 0, 0), 0, 0)

    def _note(self, outgoing):
        super()._note(outgoing)
        while events := self.lighthouse.job.events:
            self.observer.record(events.popleft())
        self.observer.notice(self.now)
        self.observer.sample(self.now)

    def join(self, name, *report, job="job", expected=0, **more):
        self.say(
            name, m.Hello(m.Profile(name, name, job, expected_replicas=expected), *report, **more)
        )

    def start(self, names, step=0, **more):
        self.step, self.trained = step, {}
        for name in names:
            self.join(name, **more)
        self.ask(" ".join(names), at(step))

    def train(self, names, steps):
        for _ in range(steps):
            self.wait(0.5)
            self.step += 1
            for name in names:
                self.ask(name, at(self.step), intact=True)

    def leave(self, name, step=None, drain=False):
        version = at(self.step if step is None else step)
        self.say(name, m.Leave(True, version=version, drain=drain))
        self.close(name)

    @property
    def status(self):
        return self.observer.status(self.now, curves=False)

    @property
    def headline(self):
        return self.status.health, self.status.summary


def test_a_launchers_failure_is_the_headline_until_another_job_comes():
    scene = Watched()
    scene.start("a")
    scene.train("a", 3)
    scene.leave("a")
    scene.observer.record(Event(scene.now, "failed", "it exited with status 1", warning=True))
    assert scene.headline == ("failed", "it exited with status 1")
    scene.start("b", job="next")
    assert scene.status.health == "starting"


def test_a_failed_checkpoint_is_one_event_and_stands_until_a_later_one_is_written():
    scene, failure = Watched(), m.Report("checkpoint", 4, failure="a: the disk is full")
    scene.start("a")
    scene.train("a", 5)
    for report in (m.Report("checkpoint", 2), failure) * 2:  # writers repeat themselves
        scene.say("a", report)
    assert scene.headline == ("unsaved", "training goes on, but a: the disk is full")
    scene.train("a", 1)
    scene.say("a", m.Report("checkpoint", 5))
    scene.say("a", failure)
    assert scene.status.health == "training"
    assert [(e.kind, e.text) for e in scene.status.events if e.warning] == [
        ("unsaved", failure.failure)
    ]
    scene.leave("a")
    scene.say("a", m.Report("checkpoint", 6, failure="a: full again"))
    assert scene.headline == ("finished", "the job finished at step 6; a: full again")


@pytest.mark.parametrize("steps_without", [0, 4])
def test_a_replica_that_was_dropped_as_silent_and_then_drains_is_not_missed(steps_without):
    scene = Watched()
    scene.start("abc")
    scene.train("abc", 3)
    scene.close("c")
    scene.train("ab", steps_without)
    assert not steps_without or scene.status.health == "short-handed"
    scene.join("c")
    scene.leave("c", 3, drain=True)
    scene.train("ab", 2)
    cost_s = scene.status.fault_cost_s
    scene.train("ab", 10)
    assert (scene.status.health, scene.status.fault_cost_s) == ("training", cost_s)


def test_a_restarted_lighthouse_misses_a_replica_that_died_before():
    scene, old = Watched(), roster("K-4", "ab")
    scene.step = 50
    for name in "ab":
        scene.join(name, old, 7, at(50), True, expected=3)
        scene.trained[name] = m.Train(0, old.id, 7)
    scene.train("ab", 4)
    assert scene.status.health == "short-handed" and "2 of 3" in scene.status.summary
    scene.join("c", expected=3)
    scene.ask("c", at(scene.step + 1))
    scene.train("ab", 1)
    scene.train("abc", 2)
    assert scene.headline == ("training", "3 replicas train")


@pytest.mark.parametrize("unseen", [0, 37])
def test_a_frozen_lighthouse_books_only_the_time_in_which_nobody_trained(unseen):
    scene = Watched()
    scene.start("ab")
    scene.train("ab", 10)
    quorum = scene.lighthouse.job.quorum
    attempt, scene.step, scene.now = quorum.attempt + 1 + unseen, 11 + unseen, scene.now + 24
    scene.ask("a", at(11), intact=True)  # sent just after it froze
    assert scene.status.lost_s == 0
    for name in "ab":
        scene.close(name)
    if unseen:
        scene.trained = dict.fromkeys("ab", m.Train(0, quorum.roster.id, attempt))
    for name in "ab":
        report = (attempt, at(scene.step)) if unseen else (attempt - 1, at(10))
        scene.join(name, quorum.roster, *report, True, serial=1)
    if not unseen:
        scene.ask("a b", at(11), intact=True)
    scene.train("ab", 4)
    assert scene.status.steps_per_second <= 2
    scene.train("ab", 8)
    status = scene.status
    assert status.committed_s == status.step * 0.5 == scene.now - status.lost_s
    assert [(s.text, s.lost_s) for s in status.setbacks] == [
        ("the lighthouse stood still for 24.0 s", 23.5 - unseen * 0.5)
    ]


@pytest.mark.parametrize(
    ("drain", "job", "step", "undone"),
    [
        (True, "other", 0, 0),
        (True, "other", 30, 11),
        (True, "job", 0, 41),
        (False, "job+1", 30, 11),
        (False, "other", 30, 0),
    ],
)
def test_steps_are_undone_only_by_a_job_that_takes_up_the_last(drain, job, step, undone):
    scene = Watched()
    scene.start("a")
    scene.train("a", 41)
    scene.say("a", m.Report("checkpoint", 30))
    scene.leave("a", drain=drain)
    scene.wait(20)
    scene.start("b", step, job=job)
    if isinstance(scene.last("b"), m.Resume):
        scene.ask("b", at(step))
    scene.train("b", 2)
    status = scene.status
    assert (status.step, status.undone_steps) == (step + 2, undone)
    if not undone:
        assert not (
            status.fault_cost_s or status.checkpoint or any(e.warning for e in status.events)
        )


def test_a_drained_replicas_row_has_the_step_that_it_left_at():
    scene = Watched()
    scene.start("ab")
    scene.train("ab", 11)
    scene.leave("b", 12, drain=True)
    assert [row.step for row in scene.status.gone] == [12]


def test_a_slow_replica_stays_named_when_the_quotas_change():
    scene, healths = Watched(), {}
    scene.start("ab")
    for step in range(1, 40):
        scene.wait(0.5)
        for name, waited_s, batch_s in [("a", 0.4 * step, 0.03), ("b", 0, 0.15)]:
            scene.say(name, m.Heartbeat(waited_s=waited_s))
            claim = m.Claim(6, 6, batch_s=batch_s if step > 10 else 0)
            scene.ask(name, at(step), intact=True, claim=claim)
        if step > 10:
            healths[scene.status.health] = scene.lighthouse.job.quorum.roster.quotas
    assert healths == {"slowed": (5, 1)}


@pytest.mark.parametrize(("voted", "cause"), [(False, "stall"), (True, "pause")])
def test_a_lone_replicas_long_step_is_a_fault_and_its_work_between_steps_is_not(voted, cause):
    scene = Watched()
    scene.start("a")
    scene.train("a", 5)
    for _ in range(20):
        scene.say("a", m.Heartbeat(scene.trained["a"].attempt - 1 + voted))
        scene.wait(0.5)
    assert scene.status.health == "stalled"
    assert ("step 5 has not ended in a" in scene.status.summary) != voted
    scene.train("a", 1)
    assert scene.status.cost_by_cause == {cause: 10}
