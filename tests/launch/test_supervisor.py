"""When the launchers restart, start anew, succeed and fail."""

import itertools

import msgspec
import pytest

from ftrt.launch.supervisor import Exit, Ledger, Sighting, Slot, Supervisor


class Job:
    def __init__(self, replicas, **options):
        self.now = 0.0
        self.ledger = Ledger("job", {index: Slot() for index in range(replicas)})
        self.news = []
        self.supervisor = Supervisor(self.ledger, self.news.append, **options)
        assert self.started() == list(range(replicas))

    def see(self, step, alive):
        self.supervisor.observe(Sighting(step, alive, alive, finished=False))

    def see_finished(self):
        self.supervisor.observe(Sighting(0, 0, 0, finished=True))

    def exit(self, replica, code, *marks):
        self.supervisor.exited(Exit(replica, code, f"exited {code}").with_marks(marks), self.now)

    def take_up(self, **options):
        stored = msgspec.json.encode(self.ledger)
        self.ledger = msgspec.json.decode(stored, type=Ledger)
        self.supervisor = Supervisor(self.ledger, lambda news: None, **options)
        self.see(0, 0)

    def started(self, after=0.0):
        self.now += after
        return [attempt.replica for attempt in self.supervisor.due(self.now)]

    @property
    def status(self):
        return (self.supervisor.verdict() or (None,))[0]


def test_restarts_back_off_and_stop_at_the_limit():
    job = Job(1, max_restarts=9)
    waits = []
    for _ in range(9):
        job.exit(0, -9)
        since = job.now
        while not job.started():
            job.now += 0.25
        waits.append(job.now - since)
    assert waits == [0, 0.25, 0.75, 1.75, 3.75, 7.75, 15.75, 30, 30]
    job.exit(0, -9)
    assert (job.started(after=100), job.status) == ([], 137)


@pytest.mark.parametrize("ending", [(86,), (0, "retired", "left"), (1, "retired")])
def test_a_retired_replica_restarts_only_on_another_machine(ending):
    job = Job(2)
    job.see(5, 2)
    job.exit(1, *ending)
    assert job.started(after=100) == [] and "not restarted" in job.news[-1]
    job.see_finished()
    job.exit(0, 0, "left")
    assert job.status == 0 and "replica 1 was retired" in job.supervisor.verdict()[1]

    job = Job(2, can_change_machines=True)
    job.exit(1, *ending)
    assert job.started() == [1]


def test_a_job_that_stopped_at_a_bad_batch_is_not_restarted():
    job = Job(2)
    job.see(5, 2)
    for replica in (0, 1):
        job.exit(replica, 1, "committed", "bad_batch")
    assert job.started(after=100) == [] and job.status == 1


def test_by_default_only_restarts_without_progress_are_limited():
    job = Job(2)
    for step in range(1, 50):
        job.see(step, 2)
        job.exit(1, 1, "committed")
        assert job.started() == [1]
    for step in (60, 70):
        job.see(step, 1)  # the progress is the other's alone
        job.exit(1, 1)
        assert job.started(after=100) == [1]
    job.exit(1, 1)
    assert (job.started(after=100), job.status) == ([], None)


def test_a_crash_at_the_same_step_every_time_is_no_progress():
    job = Job(1)
    for _ in range(4):
        assert job.status is None
        job.see(100, 1)
        job.exit(0, 3, "committed")
        job.started(after=100)
    assert job.status == 3


def test_a_restart_that_is_turned_away_after_failures_starts_the_job_anew():
    job = Job(2)
    job.see(40, 2)
    job.exit(0, 1)
    assert (job.started(), job.ledger.job) == ([0], "job")
    job.see_finished()
    job.exit(1, 1)
    assert job.started() == []
    job.exit(0, 0, "late")
    assert job.status is None
    assert (job.started(), job.ledger.job) == ([0, 1], "job+1")


def test_a_late_replica_waits_for_the_exit_of_one_that_is_still_saving():
    job = Job(2)
    job.see(99, 2)
    job.exit(0, -9)
    job.started()
    job.see_finished()
    job.exit(0, 0, "late")
    assert (job.started(after=100), job.status) == ([], None)
    job.exit(1, 0)
    assert job.supervisor.verdict() == (0, "the job finished, but replica 0 exited -9")


def test_a_script_that_fails_after_training_fails_the_job_in_either_order():
    for order in ([(0, 3), (1, 0)], [(1, 0), (0, 3)]):
        job = Job(2)
        job.see(99, 2)
        job.see_finished()
        for replica, code in order:
            job.exit(replica, code)
            assert job.started(after=100) == []
        assert job.status == 3


def test_one_that_left_early_with_status_0_does_not_vouch_for_the_end():
    job = Job(2, max_restarts=0)
    job.see(10, 2)
    job.exit(0, 0)
    job.see(50, 1)
    job.see_finished()
    job.exit(1, 4)
    assert job.status == 4


def test_one_that_exits_0_without_training_does_not_hide_anothers_failure():
    job = Job(2, max_restarts=0)
    job.see(0, 0)
    job.exit(0, 0)
    job.exit(1, 4)
    assert job.status == 4


def test_a_replica_that_dies_as_the_other_finishes_does_not_train_again():
    job = Job(2)
    job.see(99, 2)
    job.see(0, 0)
    job.exit(0, 0)
    job.exit(1, -9)
    assert (job.started(after=100), job.status) == ([], 0)


def test_the_job_fails_once_too_few_replicas_are_left():
    job = Job(3, max_restarts=0, min_replicas=2)
    job.exit(0, 5)
    assert job.status is None
    job.exit(1, 5)
    assert job.status == 5


def test_a_rehearsed_failure_counts_against_no_limit():
    job = Job(2, max_restarts=0)
    job.supervisor.pardon()
    job.exit(0, 1)
    assert job.started() == [0]
    job.exit(0, 1)
    assert job.started(after=100) == []


def test_a_job_that_other_launchers_share_is_never_renamed():
    job = Job(1, elsewhere=2)
    job.exit(0, 6)
    assert (job.started(), job.ledger.job) == ([0], "job")
    job.exit(0, 0, "late")
    assert (job.started(), job.status) == ([], 6)


def test_a_replica_that_trains_is_restarted_though_another_stays_queued():
    job = Job(3)
    for step in range(1000, 9000, 1000):
        job.see(step, 2)
        job.exit(0, -15, "committed")
        assert job.started() == [0]


def test_the_progress_of_other_launchers_does_not_excuse_a_crash_loop():
    job = Job(1, elsewhere=3)
    for step in (10, 20, 30, 40):
        assert job.status is None
        job.see(step, 3)
        job.exit(0, 5)
        job.started(after=100)
    assert job.status == 5


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize(("marks", "status"), [(["left"], 137), ([], 0), (["left", "late"], 0)])
def test_a_kill_fails_the_job_only_after_the_replica_has_left(order, marks, status):
    job = Job(2)
    job.see(100, 2)
    events = [job.see_finished, lambda: job.exit(0, -9, *marks), lambda: job.exit(1, 0, "left")]
    for index in order:
        events[index]()
    assert job.status == status


def test_one_that_leaves_cleanly_when_preempted_does_not_fail_a_job_that_goes_on():
    job = Job(2, max_restarts=0)
    job.see(10, 2)
    job.exit(0, -15, "left")
    job.take_up()
    job.see(100, 1)
    job.see_finished()
    job.exit(1, 0)
    assert job.status == 0


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_exit_that_nobody_watched_is_not_the_end_if_others_failed(order):
    job = Job(3)
    job.see(50, 3)
    job.take_up()
    for replica in order:
        job.exit(replica, 1 if replica else 0)
    job.take_up()
    assert job.status is None
    assert (job.started(), job.ledger.job) == ([1, 2], "job+1")


def test_an_exit_that_nobody_watched_is_the_end_if_no_other_failed_since():
    job = Job(2, max_restarts=0)
    job.see(50, 2)
    job.exit(1, 1)
    job.take_up()
    job.exit(0, 0)
    assert job.status == 0


def test_a_job_that_is_watched_again_ends_like_any_other():
    job = Job(2, max_restarts=0)
    job.take_up(max_restarts=0)
    job.see(99, 2)
    job.started()
    job.exit(1, -9)
    job.see_finished()
    job.exit(0, 0)
    assert job.status == 0


@pytest.mark.parametrize("code", [0, 143, -15])
def test_a_drained_replica_is_restarted_under_the_same_name_and_against_no_limit(code):
    job = Job(1, max_restarts=0)
    for step in range(1, 20):
        job.see(step, 0)
        job.exit(0, code, "committed", "drained")
        assert (job.status, job.started(), job.ledger.job) == (None, [0], "job")


def test_drains_that_lead_nowhere_end_the_job():
    job = Job(1)
    for _ in range(4):
        assert job.status is None
        job.see(100, 0)
        job.exit(0, 0, "committed", "drained")
        job.started(after=100)
    assert job.status == 143


def test_a_crash_is_a_failure_though_the_other_ranks_got_sigterm():
    job = Job(1, max_restarts=0)
    job.exit(0, 1, "committed", "drained")
    assert job.status == 1


@pytest.mark.parametrize(("marks", "status"), [(["left"], 0), (["dismissed"], 143)])
def test_one_that_an_operator_drained_stays_away_and_does_not_finish_the_job(marks, status):
    job = Job(2)
    job.see(10, 2)
    job.exit(0, 0, "dismissed")
    assert (job.started(after=100), job.status) == ([], None)
    job.see(20, 0)
    job.exit(1, 0, *marks)
    assert job.status == status


def test_after_a_drain_a_handlers_exit_before_the_manager_is_not_the_end():
    job = Job(1)
    job.see(10, 0)
    job.exit(0, 0, "committed", "drained")
    job.started()
    job.exit(0, 0)
    assert (job.status, job.started(after=100)) == (None, [0])


def test_a_stopped_job_goes_on_when_it_is_taken_up():
    job = Job(2, max_restarts=0)
    job.see(10, 2)
    job.supervisor.stopped(Exit(0, 0, "").with_marks(["committed", "drained"]))
    job.supervisor.stopped(Exit(1, -9, "").with_marks(["committed"]))
    job.take_up(max_restarts=0)
    assert (job.status, job.started(), job.ledger.job) == (None, [0, 1], "job")


@pytest.mark.parametrize("alive", [0, 1])
def test_replicas_that_run_for_long_with_no_manager_are_warned_of_once(alive):
    job = Job(2)
    job.see(0, alive)
    for now in (0, 1000):  # time in a queue does not count
        job.supervisor.expect_manager(now, lambda attempt: True)
    for now in (1000, 1119):
        job.supervisor.expect_manager(now, lambda attempt: False)
    assert job.news == []
    for now in (1120, 5000):
        job.supervisor.expect_manager(now, lambda attempt: False)
    assert ["ftrt.Manager in 120 s" in line for line in job.news] == [True] * (1 - alive)


@pytest.mark.parametrize("marks", [(), ("left",)])
def test_a_job_that_ends_with_no_sign_of_a_manager_is_warned_of(marks):
    job = Job(2)
    job.exit(0, 0, *marks)
    job.exit(1, 0)
    assert job.status == 0
    assert ["separate copy" in line for line in job.news] == ([] if marks else [True])


@pytest.mark.parametrize(
    ("ending", "failure"),
    [
        ((0, "left"), None),
        ((0, "drained", "dismissed"), None),
        ((1, "left"), "the job failed: no replica is left to restart (replica 0 exited 1)"),
    ],
)
def test_only_a_failure_is_told_to_the_dashboard_and_with_its_cause(ending, failure):
    job = Job(1, max_restarts=0)
    job.see(5, 1)
    job.exit(0, *ending)
    assert job.status is not None and job.supervisor.failure() == failure
