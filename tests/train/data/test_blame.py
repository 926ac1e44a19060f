"""A sick replica is told from a bad sample by repeating its batches elsewhere."""

import math

import pytest

from tests.support.processes import ChildFailed
from tests.train.data.plotted import SAMPLES, Rows, Script, assert_plain, dropped, outcomes

BAD = 2 * SAMPLES + 9
"""In step 2, in the batch of the samples 56 and 57."""


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, True)])
def test_a_sick_replica_is_healed_and_the_second_time_retired(plotted, ranks, fsdp):
    job = plotted(ranks)
    logs = {(1, "stepped"): "allreduce", (4, "stepped"): "allreduce"}
    plots = logs | {(1, 0): math.nan, (4, 1): math.inf}, logs, logs
    sick, *others = job.start(*(Script(plot, Rows(6), fsdp=fsdp) for plot in plots))
    results = outcomes(*others)
    assert_plain(results, steps=6)
    assert not any(map(dropped, results))
    for rank in sick:
        with pytest.raises(ChildFailed, match="Retired: r0"):
            rank.result()
    said = [(kind, e.replica_id) for kind in ("sick", "retired") for e in job.events(kind)]
    assert [e.replica_id for e in job.events("heal") if "step 2" in e.text] == ["r0"]
    assert said == [("sick", "r0"), ("sick", "r0"), ("retired", "r0")]


def test_no_sample_is_blamed_when_the_replica_that_was_to_repeat_it_dies(plotted):
    job = plotted()
    suspect, _ = job.start(Script({(1, 0): math.nan}), Script({(1, 7): "die"}))
    results = outcomes(suspect)
    assert_plain(results)
    assert dropped(results[0]) == [1] and job.events("blame") and not job.events("bad_batch")


def test_a_sample_that_loads_elsewhere_is_the_replicas_fault(plotted):
    job = plotted()
    results = outcomes(*job.start(Script(), Script(rows=Rows(unreadable=3))))
    assert_plain(results)
    assert [dropped(result) for result in results] == [[], []]
    assert "truncated" in job.events("sick")[0].text


@pytest.mark.parametrize(
    ("rows", "replicas", "ranks", "named"),
    [
        (Rows(nan=BAD), 3, 1, r"not finite, from some of the samples \[56, 57\]"),
        (Rows(nan=BAD), 1, 1, r"not finite, from some of the samples \[48, .*57.* 71\]"),
        (Rows(unreadable=BAD), 3, 1, "error on loading sample 57"),
        (Rows(unreadable=BAD), 2, 2, "error on loading sample 57"),
    ],
)
def test_a_bad_sample_is_named_and_the_steps_before_it_are_saved(
    plotted, tmp_path, rows, replicas, ranks, named
):
    job, options = plotted(ranks), {"checkpoints": str(tmp_path), "fsdp": ranks > 1}
    for replica in job.start(*[Script(rows=rows, **options)] * replicas):
        for rank in replica:
            with pytest.raises(ChildFailed, match=f"step 2 has .*{named}"):
                rank.result()
    assert len(job.events("bad_batch")) == 1 and not job.events("sick")
    results = outcomes(*plotted(ranks).start(Script(**options)))
    assert [one.step for one in results[0].tries] == [2, 3]
    assert_plain(results)


@pytest.mark.parametrize("rows", [Rows(nan=BAD), Rows(unreadable=BAD)], ids=["nan", "unreadable"])
@pytest.mark.parametrize("mend", [True, False])
def test_skipping_passes_the_step_with_no_update(plotted, rows, mend):
    job, script = plotted(), Script(rows=rows, loader={"on_bad_batch": "skip", "mend": mend})
    results = outcomes(*job.start(script, script))
    assert_plain(results, skipped=[2])
    assert all([one.step for one in result.tries] == [0, 1, 2, 3] for result in results)
    assert "57" in job.events("bad_batch")[0].text and not job.events("sick")


def test_under_a_scaler_only_one_that_keeps_overflowing_alone_is_suspected(plotted):
    job, plot = plotted(), {(step, 0): math.inf for step in (0, 2, 3, 4)}
    results = outcomes(*job.start(*(Script(p, Rows(7), scaled=True) for p in ({}, plot, {}))))
    assert_plain(results, steps=7, skipped=[0, 2, 3])
    assert [event.text[:13] for event in job.events("sick")] == ["r1: at step 4"]


def test_a_norm_far_above_the_others_is_an_event(plotted):
    job = plotted()
    outcomes(*job.start(Script(rows=Rows(7)), Script({(6, 0): 1e4}, Rows(7))))
    assert [event.replica_id for event in job.events("outlier")] == ["r1"]
