"""Survivors keep their gradients, compute what is missing, and commit the same step."""

import pytest

from tests.train.data.plotted import BATCHES, Script, assert_plain, batches_at, dropped, outcomes

EVERY_BATCH = list(range(BATCHES))
EVEN_S = 0.04
"""A mend deals by each replica's pace, which is mere noise if a batch takes no time."""


def assert_mended(results, step=1, **options):
    assert_plain(results, **options)
    assert [dropped(result) for result in results] == [[]] * len(results)
    assert sorted(b for batches in batches_at(step, results) for b in batches) == EVERY_BATCH


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, False), (2, True)])
def test_a_death_costs_no_step_and_no_batch_runs_twice(plotted, ranks, fsdp):
    job = plotted(ranks)
    options = {"fsdp": fsdp, "batch_s": EVEN_S}
    _, *survivors = job.start(*(Script(plot, **options) for plot in ({(1, 1): "die"}, {}, {})))
    results = outcomes(*survivors)
    assert_mended(results)
    assert [len(batches) for batches in batches_at(1, results)] == [6, 6]
    assert "4 batches are dealt again" in job.events("mend")[0].text


def test_a_death_during_a_mend(plotted):
    plots = {(1, 0): "die"}, {}, {(1, 3): "die"}, {}
    replicas = plotted().start(*(Script(plot, batch_s=EVEN_S) for plot in plots))
    assert_mended(outcomes(replicas[1], replicas[3]))


def test_several_backward_passes_for_each_batch_even_where_the_mend_adds_no_batch(plotted):
    plots = {(1, 0): "die"}, {}, {}, {}, {}
    _, *survivors = plotted().start(*(Script(plot, passes=2) for plot in plots))
    assert_mended(outcomes(*survivors), passes=2)


def test_a_replica_with_an_error_of_its_own_drops_its_share_and_joins_the_mend(plotted):
    results = outcomes(*plotted().start(Script(), Script({(1, 1): "report"}), Script()))
    assert_plain(results)
    assert [dropped(result) for result in results] == [[], [1], []]
    assert sorted(b for batches in batches_at(1, results) for b in batches) == EVERY_BATCH


@pytest.mark.parametrize(
    "options",
    [{"loader": {"mend": False}}, {"set_to_none": False}, {"plot": {(1, "before"): "allreduce"}}],
    ids=["turned off", "older gradients", "a collective"],
)
def test_a_step_that_cannot_be_mended_is_dropped(plotted, options):
    victim = Script(**options | {"plot": options.get("plot", {}) | {(1, 1): "die"}})
    _, survivor = plotted().start(victim, Script(**options))
    results = outcomes(survivor)
    assert_plain(results)
    assert dropped(results[0]) == [1]


@pytest.mark.parametrize("fsdp", [False, True])
def test_gradients_that_were_clipped_inside_the_inner_loop_are_not_kept(plotted, fsdp):
    scripts = (Script(plot, fsdp=fsdp, clips_inside=True) for plot in ({(0, 1): "die"}, {}))
    results = outcomes(plotted().start(*scripts)[1])
    assert_plain(results)
    assert dropped(results[0]) == [0]
