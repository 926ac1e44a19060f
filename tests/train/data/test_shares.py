"""The order of the samples, and how a step's batches are shared out."""

import collections
import tracemalloc

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ftrt.train.data.indexed import IndexedSource
from ftrt.train.data.plan import Plan
from ftrt.train.data.seeds import Seeds
from ftrt.train.data.source import Seat

plans = st.builds(
    Plan,
    samples=st.integers(1, 120),
    batch_size=st.integers(1, 9),
    batches_per_step=st.integers(1, 9),
    shuffle=st.booleans(),
    seed=st.integers(-(2**70), 2**70),
    drop_last=st.booleans(),
)


def order(samples, seed=0, epoch=0):
    return Plan(samples, samples, 1, True, seed, False).indices(epoch, 0)


@given(plans, st.integers(0, 2), st.integers(1, 4), st.randoms(use_true_random=False))
def test_each_step_trains_its_part_of_the_order_whoever_is_there(plan, epoch, ranks, random):
    whole = order(plan.samples, plan.seed, epoch) if plan.shuffle else list(range(plan.samples))
    assert sorted(whole) == list(range(plan.samples))
    batches = [whole[at : at + plan.batch_size] for at in range(0, len(whole), plan.batch_size)]
    if plan.drop_last and len(batches[-1]) < plan.batch_size:
        batches.pop()
    assume(batches)
    size = plan.batches_per_step
    steps = [batches[at : at + size] for at in range(0, len(batches), size)]
    assert plan.steps_per_epoch == len(steps)

    source = IndexedSource(None, plan, epoch + 1, Seeds(plan.seed), dataset_changes=False)
    for source.position, wanted in enumerate(steps, epoch * len(steps)):
        step = source.step()
        contributors, weights, lengths = random.randint(1, 12), collections.Counter(), []
        for contributor in [*range(contributors), None]:
            seats = [Seat(contributor, contributors, rank, ranks) for rank in range(ranks)]
            shares = [seat.share(seat.part(step.batches)) for seat in seats]
            assert len(set(map(len, shares))) == 1 and shares[0]
            lengths.append(len(shares[0]))
            for assignment in (assignment for share in shares for assignment in share):
                indices = plan.indices(*step.number(assignment.place))
                assert indices in wanted
                assert contributor is not None or not assignment.counts
                weights.update(dict.fromkeys(indices, assignment.counts / step.samples))
        samples = [index for batch in wanted for index in batch]
        assert dict(weights) == pytest.approx(dict.fromkeys(samples, 1 / len(samples)))
        assert max(lengths) == -(-len(wanted) // (contributors * ranks))


def test_the_order_and_the_seeds_never_change():
    """A checkpoint holds only a position in them."""
    plan = Plan(10**12, 3, 1, True, 7, False)
    assert order(10) == [2, 6, 1, 4, 9, 7, 3, 0, 5, 8]
    assert plan.indices(2, 10**9) == [303313694946, 263686698623, 746175915751]
    assert plan.random_seed("train", 2, 5) == 256778224


def test_a_long_order_is_a_permutation_however_it_is_cut():
    whole, plan = order(20_001), Plan(20_001, 777, 1, True, 0, False)
    assert sorted(whole) == list(range(20_001))
    assert [index for batch in range(26) for index in plan.indices(0, batch)] == whole


def test_the_shuffle_is_even():
    counts = np.zeros((6, 6))
    for epoch in range(300):
        counts[range(6), order(6, epoch=epoch)] += 1
    assert ((counts - 50) ** 2 / 50).sum() < 70  # by chance about 30, give or take 8.5
    long = np.array(order(20_001))
    for other in (np.arange(len(long)), np.roll(long, 1), order(20_001, 1), order(20_001, 0, 1)):
        assert abs(np.corrcoef(long, other)[0, 1]) < 4 / len(long) ** 0.5


def test_memory_does_not_grow_with_the_dataset():
    plan = Plan(10**15, 8, 4, True, 0, False)
    tracemalloc.start()
    for batch in range(0, 10**14, 10**12):
        plan.indices(0, batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 2**20
