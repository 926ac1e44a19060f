"""The holders compute a step while a joiner loads."""

import signal
import threading

import pytest
import torch

from ftrt.ckpt import HTTPTransport
from tests.support.processes import listen, tell
from tests.train.data.plotted import Rows, Script, assert_plain, batches_at, dropped, outcomes

STEPS = 6


class Slowly(Script):
    """A joiner that stops in the middle of its heal, until it is told to go on."""

    def __call__(self, index):
        receive, first = HTTPTransport.recv_checkpoint, threading.Lock()

        def held_up(*arguments):
            if first.acquire(blocking=False):
                tell("loading")
                listen()
            return receive(*arguments)

        HTTPTransport.recv_checkpoint = held_up
        return super().__call__(index)


def hear(*replicas):
    return {rank.hear() for ranks in replicas for rank in ranks}


def go_on(*replicas):
    for rank in (rank for ranks in replicas for rank in ranks):
        rank.say()


def joining(job, plot, fsdp=False, joiners_plot=()):
    """Returns once the holders have reached the plot's wait in step 2, with the joiner loading."""
    options = {"rows": Rows(STEPS), "fsdp": fsdp}
    holders = job.start(*(Script({(1, "after"): "wait"} | plot, **options) for _ in range(2)))
    hear(*holders)
    (joiner,) = job.start(Slowly(dict(joiners_plot), **options))
    job.await_waiting("r2")
    go_on(*holders)
    assert hear(joiner) == {"loading"}
    assert {step for step, _ in hear(*holders)} == {2}
    return holders, joiner


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, True)])
def test_the_holders_compute_while_the_joiner_loads(plotted, ranks, fsdp):
    job = plotted(ranks)
    holders, joiner = joining(job, {(2, 2): "wait"}, fsdp)
    go_on(*holders, joiner)
    results = outcomes(*holders, joiner)
    assert_plain(results, steps=STEPS)
    assert not any(map(dropped, results))
    assert list(map(len, batches_at(2, results))) == [6, 6, 0]
    assert list(map(len, batches_at(3, results))) == [4, 4, 4]
    assert len(job.events("overlap")) == 1 and not job.events("audit")


def test_a_cold_joiner_is_an_event(plotted):
    job = plotted()
    holders, joiner = joining(job, {(2, 2): "wait"}, joiners_plot={(2, 0): "compile"})
    go_on(*holders, joiner)
    outcomes(*holders, joiner)
    assert [event.replica_id for event in job.events("cold")] == ["r2"]


def test_a_joiners_death_costs_no_step(plotted):
    holders, (joiner,) = joining(plotted(), {(2, 2): "wait"})
    joiner.signal(signal.SIGKILL)
    go_on(*holders)
    results = outcomes(*holders)
    assert_plain(results, steps=STEPS)
    assert not any(map(dropped, results))


def test_a_holders_death_is_mended_with_the_joiner(plotted):
    (donor, (victim,)), joiner = joining(plotted(), {(2, 2): "wait"})
    victim.signal(signal.SIGKILL)
    go_on(donor, joiner)
    results = outcomes(donor, joiner)
    assert_plain(results, steps=STEPS)
    assert not any(map(dropped, results))


def test_a_write_to_the_served_parameters_fails_the_heal_and_the_next_one_blocks(plotted):
    job = plotted()
    holders, joiner = joining(job, {(2, 0): "write", (2, 2): "wait"})
    go_on(joiner)
    job.await_event("failure")
    go_on(*holders)
    assert_plain(outcomes(*holders, joiner), steps=STEPS)
    assert len(job.events("heal")) == 3 and len(job.events("overlap")) == 1


def test_a_collective_before_the_inner_loop_drops_the_overlapped_step(plotted):
    holders, joiner = joining(plotted(), {(2, "before"): "allreduce", (2, 2): "wait"})
    go_on(*holders, joiner)
    results = outcomes(*holders, joiner)
    assert_plain(results, steps=STEPS)
    assert dropped(results[0]) == [2]


def test_a_write_that_no_version_shows_is_found_by_the_audit_and_ends_nobody(plotted):
    job = plotted()
    holders, joiner = joining(job, {(2, 0): "write unseen", (2, 2): "wait", (2, 3): "undo"})
    go_on(joiner)
    job.await_waiting("r2")
    go_on(*holders)
    first, *others = (result.weights for result in outcomes(*holders, joiner))
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
    assert "no longer overlap" in job.events("audit")[0].text
    assert len(job.events("overlap")) == 1
