"""A stream gives one plain process's weights, whatever happens to the replicas."""

import math
import os
import time

import pytest
import torch

import ftrt
from ftrt.train.core.attempt import Attempt
from tests.support.processes import ChildFailed
from tests.support.waiting import wait_until
from tests.train.data.plotted import (
    BATCH_SIZE,
    Model,
    Outcome,
    Rows,
    assert_plain,
    batches_at,
    dropped,
    outcomes,
)
from tests.train.data.streamed import LANES, ORDER, Streamed, generator, resumable, steps_of
from tests.train.data.test_joins import go_on, hear
from tests.train.together import seeded, sgd

BAD = 305
"""In step 2, in lane 3."""


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"loader": {"num_workers": 2}}),
        (2, {"make_stream": resumable()}),
        (2, {"fsdp": True}),
    ],
    ids=["workers", "two ranks", "fsdp"],
)
def test_a_dead_replicas_lanes_are_taken_over_in_the_same_step(plotted, ranks, options):
    plots = {(3, 0): "die"}, {}, {}
    _, *survivors = plotted(ranks).start(*(Streamed(plot, **options) for plot in plots))
    results = outcomes(*survivors)
    assert_plain(results, order=ORDER)
    assert [[one.step for one in r.tries if one.stepped] for r in results] == [[*range(6)]] * 2
    assert not any(map(dropped, results))


class Spoiling(Streamed):
    def accumulate(self, share, model, scaler):
        given = []
        hook = model.register_forward_pre_hook(lambda _, batch: given.append(batch[0]))
        batches = super().accumulate(share, model, scaler)
        hook.remove()
        torch._foreach_zero_(given)
        return batches


@pytest.mark.parametrize("make_stream", [generator(), resumable()], ids=["generator", "state"])
def test_a_dropped_step_has_the_same_batches_though_the_script_changed_them(plotted, make_stream):
    options = {"make_stream": make_stream, "loader": {"mend": False, "num_workers": 1}}
    _, survivor = plotted().start(Spoiling({(2, 1): "die"}, **options), Spoiling(**options))
    results = outcomes(survivor)
    assert_plain(results, order=ORDER)
    assert dropped(results[0]) == [2]


def giving_up(index):
    """One rank alone leaves its share once, after the last backward pass."""
    module = seeded(Model)
    inner, mishaps = sgd(module.parameters()), [1] * (os.environ["RANK"] == "1")
    with ftrt.Manager(state={"model": module, "optim": inner}) as manager:
        model = ftrt.DistributedDataParallel(manager, module)
        optimizer = ftrt.Optimizer(manager, inner)
        for share in ftrt.StreamLoader(manager, generator(), BATCH_SIZE, LANES, num_workers=0):
            optimizer.zero_grad()
            try:
                for turn, (x, items) in enumerate(share, 1):
                    share.weigh(items.sum())
                    model(x, items).backward()
                    if turn == len(share) and manager.current_step() in mishaps:
                        raise MemoryError(mishaps.pop())
            except MemoryError as error:
                manager.report_error(error)
                optimizer.zero_grad()
                continue
            torch.nn.utils.clip_grad_norm_(module.parameters(), 0.2)
            optimizer.step()
    return Outcome(module.state_dict(), [])


def test_a_rank_that_gives_its_share_up_still_meets_the_others_in_their_collectives(plotted):
    assert_plain(outcomes(*plotted(2).start(giving_up)), order=ORDER)


def test_a_joiner_takes_lanes_over_after_a_step_that_overlapped_its_heal(plotted):
    job, options = plotted(), {"make_stream": resumable(), "loader": {"num_workers": 1}}
    holders = job.start(*(Streamed({(1, "after"): "wait"}, **options) for _ in range(2)))
    hear(*holders)
    (joiner,) = job.start(Streamed(**options))
    job.await_waiting("r2")
    go_on(*holders)
    results = outcomes(*holders, joiner)
    assert_plain(results, order=ORDER)
    assert job.events("overlap") and not any(map(dropped, results))
    assert list(map(len, batches_at(4, results))) == [1, 1, 1]


def test_a_slow_replica_gets_fewer_lanes(plotted):
    job, lengths = plotted(), [14] * LANES
    scripts = (Streamed(make_stream=generator(lengths=lengths), batch_s=s) for s in (0.0, 0.04))
    results = outcomes(*job.start(*scripts))
    lanes = [range(100 * lane, 100 * lane + 14) for lane in range(LANES)]
    assert_plain(results, order=steps_of(lanes))
    fast, slow = map(len, batches_at(6, results))
    assert fast > slow == LANES - fast


def test_a_suspects_cursors_count_for_nothing(plotted):
    job = plotted()
    results = outcomes(*job.start(Streamed({(1, 0): math.nan}), Streamed()))
    assert_plain(results, order=ORDER)
    assert [event.replica_id for event in job.events("sick")] == ["r0"]


def test_a_replica_that_cannot_read_past_a_sample_that_others_can_is_retired(plotted):
    job = plotted()
    sound, (sick,) = job.start(Streamed(), Streamed(make_stream=generator(Rows(unreadable=BAD))))
    assert_plain(outcomes(sound), order=ORDER)
    assert "truncated" in job.events("sick")[0].text
    with pytest.raises(ChildFailed, match="Retired"):
        sick.result()


@pytest.mark.parametrize(
    ("rows", "on_bad_batch", "said"),
    [
        (Rows(nan=BAD), "raise", "not finite, from some of the samples 4 to 5 of lane 3"),
        (Rows(unreadable=BAD), "skip", "samples 4 to 5 of lane 3.* cannot be skipped"),
    ],
    ids=["nan", "unreadable"],
)
def test_a_bad_sample_is_named_and_a_job_resumes_from_disk_once_it_is_repaired(
    plotted, tmp_path, rows, on_bad_batch, said
):
    options = {"checkpoints": str(tmp_path), "loader": {"on_bad_batch": on_bad_batch}}
    for (rank,) in plotted().start(*[Streamed(make_stream=resumable(rows), **options)] * 2):
        with pytest.raises(ChildFailed, match=f"step 2 has .*{said}"):
            rank.result()
    results = outcomes(*plotted(2).start(Streamed(make_stream=resumable(), **options)))
    assert [one.step for one in results[0].tries] == [2, 3, 4, 5]
    assert_plain(results, order=ORDER)


def collate_all_but_bad(samples):
    if any(x.equal(Rows()[BAD][0]) for x, _ in samples):
        raise ValueError("it does not decode")
    return torch.utils.data.default_collate(samples)


@pytest.mark.parametrize(
    ("rows", "collate"),
    [(Rows(nan=BAD), None), (Rows(), collate_all_but_bad)],
    ids=["nan", "raises"],
)
def test_a_skipped_step_moves_all_lanes_on(plotted, rows, collate):
    options = {"on_bad_batch": "skip", "collate_fn": collate}
    script = Streamed(make_stream=generator(rows), loader=options)
    assert_plain(outcomes(*plotted().start(script, script)), order=ORDER, skipped=[2])


def by_process(lane, lanes):
    """Its first batch is the same everywhere."""
    return (Rows()[lane + index + os.getpid() * (index >= BATCH_SIZE)] for index in range(12))


def shuffled_by_process(lane, lanes):
    return (Rows()[os.getpid() + index] for index in range(lane, 60, lanes))


@pytest.mark.parametrize(("replicas", "ranks"), [(2, 1), (1, 2)])
def test_a_stream_that_begins_differently_in_two_processes_stops_with_no_fault(
    plotted, replicas, ranks
):
    scripts = (Streamed(make_stream=shuffled_by_process) for _ in range(replicas))
    for replica in plotted(ranks).start(*scripts):
        for rank in replica:
            with pytest.raises(ChildFailed, match="lane 0 begins with other samples"):
                rank.result()


class SlowToLook(Streamed):
    """After each collective, it gives another replica time to leave and abort the step."""

    def __call__(self, index):
        confirm = Attempt.confirm

        def late(attempt):
            confirm(attempt)
            until = time.monotonic() + 0.15
            wait_until(lambda: attempt.failed or time.monotonic() > until)

        Attempt.confirm = late
        return super().__call__(index)


@pytest.mark.parametrize("mend", [True, False])
def test_the_first_to_stop_for_a_stream_that_differs_does_not_hide_it_from_the_other(plotted, mend):
    options = {"make_stream": shuffled_by_process, "loader": {"mend": mend}}
    for (rank,) in plotted().start(Streamed(**options), SlowToLook(**options)):
        with pytest.raises(ChildFailed, match="lane 0 begins with other samples"):
            rank.result()


def test_a_stream_that_differs_between_replicas_stops_the_job_at_a_takeover(plotted):
    scripts = (Streamed(plot, make_stream=by_process) for plot in ({(3, 0): "die"}, {}, {}))
    for (rank,) in plotted().start(*scripts)[1:]:
        with pytest.raises(ChildFailed, match=r"step 3 has .*does not repeat itself"):
            rank.result()
