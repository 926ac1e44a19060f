"""What an operator is told of a real lighthouse's machines, on a made-up clock."""

from ftrt.coord import messages as m
from ftrt.coord.custom.assembly import Assembly
from ftrt.coord.machines.job import Event
from ftrt.coord.monitor.observer import Observer
from tests.coord.machines.test_machines import Scene, at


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
