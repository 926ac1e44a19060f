"""ElasticLoader with a sampler of the script's."""

import pytest
import torch
from torch.utils import data

import ftrt
from tests.support.processes import ChildFailed
from tests.train.data import test_loader
from tests.train.data.plotted import BATCHES, Rows, Script, assert_plain, dropped, outcomes
from tests.train.data.test_joins import go_on, hear
from tests.train.data.test_loader import DATA
from tests.train.together import assert_equal

ROWS = Rows(2)


class Weighted(data.WeightedRandomSampler):
    """With a generator of its own, each epoch's order depends on the earlier ones."""

    def __init__(self):
        weights, generator = torch.arange(len(ROWS)) + 1.0, torch.Generator().manual_seed(0)
        super().__init__(weights, 41, generator=generator)

    def __reduce__(self):
        return Weighted, ()


class Uneven:
    """Batches of differing sizes, and more of them in each epoch."""

    def __init__(self, differs_in=None):
        self.differs_in = differs_in

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for batch in range(14 + 6 * self.epoch + (self.epoch == self.differs_in)):
            yield [(7 * batch + at + self.epoch) % len(ROWS) for at in range(1 + batch % 4)]


def order_of(batch_sampler, epochs):
    """As a plain loop over the epochs would take them."""
    steps = []
    for epoch in range(epochs):
        getattr(batch_sampler, "set_epoch", id)(epoch)
        batches = list(batch_sampler)
        for first in range(0, len(batches), BATCHES):
            steps.append([index for batch in batches[first : first + BATCHES] for index in batch])
    return steps


@pytest.mark.parametrize(
    ("option", "plain"),
    [
        ({"sampler": Weighted()}, data.BatchSampler(Weighted(), 2, False)),
        ({"batch_sampler": Uneven()}, Uneven()),
    ],
    ids=["sampler", "batch_sampler"],
)
def test_through_a_kill_and_a_join_in_a_later_epoch(plotted, option, plain):
    job, options = plotted(), {"rows": ROWS, "loader": {"epochs": 3, **option}}
    plots = {(1, 0): "die"}, {(3, "after"): "wait"}
    _, survivor = job.start(*(Script(plot, **options) for plot in plots))
    hear(survivor)
    (joiner,) = job.start(Script(**options))
    job.await_waiting("r2")
    go_on(survivor)
    results = outcomes(survivor, joiner)
    assert_plain(results, order=order_of(plain, 3))
    assert not any(map(dropped, results)) and results[1].tries[-1].batches


@pytest.mark.parametrize("ranks", [1, 2])
def test_orders_that_come_apart_stop_the_job_after_saving_it(plotted, tmp_path, ranks):
    def script(differs_in=None):
        options = {"epochs": 2, "batch_sampler": Uneven(differs_in)}
        return Script(rows=ROWS, loader=options, checkpoints=str(tmp_path))

    for replica in plotted(ranks).start(script(), script(differs_in=1)):
        for rank in replica:
            with pytest.raises(ChildFailed, match="order of epoch 1 is not the same"):
                rank.result()
    with pytest.raises(ChildFailed, match="order of epoch 0 is not the same"):
        outcomes(*plotted().start(script(differs_in=0)))
    results = outcomes(*plotted().start(script()))
    assert results[0].tries[0].step == 2
    assert_plain(results, order=order_of(Uneven(), 2))


def test_batches_of_differing_sizes_are_weighted_by_their_samples(connect):
    batches = [[0], torch.arange(1, 9), (9, 10, 11), range(12, 14), [3, 3]]
    script = test_loader.Script(connect, batch_size=None, batch_sampler=batches)
    assert script.run() == [True] * len(script.loader) == [True] * 2
    assert_equal([script.module], test_loader.one_process([DATA[:12], DATA[[12, 13, 3, 3]]]))


class Recording(data.RandomSampler):
    def __init__(self, calls):
        super().__init__(range(5))
        self.calls = calls

    def set_epoch(self, epoch):
        self.calls.append(epoch)

    def __iter__(self):
        self.calls.append("listed")
        return super().__iter__()


def test_it_is_listed_as_each_epoch_begins_and_under_the_epochs_seed(connect):
    def run(**options):
        calls, orders = [], [[], [], []]
        sampler = data.BatchSampler(Recording(calls), 2, False)
        torch.manual_seed(len(options))
        before = torch.get_rng_state()
        options |= {"batch_sampler": sampler, "epochs": 3, "seed_batches": False}
        script = test_loader.Script(connect, range(5), batches_per_step=2, **options)
        for share in script.loader:
            orders[script.loader.epoch] += torch.cat(list(share)).tolist()
            script.optimizer.step()
            script.loader.state_dict()
            assert calls == [c for e in range(script.loader.epoch + 1) for c in (e, "listed")]
        assert before.equal(torch.get_rng_state())
        return orders

    first = run()
    assert first == run(seed=0) != run(seed=1)
    assert len(set(map(tuple, first))) == 3 and sorted(first[2]) == [0, 1, 2, 3, 4]


def test_a_dataset_may_take_any_keys_and_drop_last_applies(connect):
    keyed = {("row", n): row for n, row in enumerate(DATA[:7])}
    script = test_loader.Script(connect, keyed, sampler=list(keyed), drop_last=True)
    assert script.run() == [True]
    assert_equal([script.module], test_loader.one_process([DATA[:6]]))


def test_the_state_of_a_job_with_another_kind_of_order_is_refused(connect):
    sampled, plain = test_loader.Script(connect, sampler=range(9)), test_loader.Script(connect)
    with pytest.raises(ValueError, match="has a sampler, but this one has none"):
        plain.loader.load_state_dict(sampled.loader.state_dict())
    with pytest.raises(ValueError, match="another kind"):
        sampled.loader.load_state_dict(plain.loader.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": []}, "gives no batch in epoch 0"),
        ({"sampler": iter(range(4)), "epochs": 2}, "epoch 1.*an iterator"),
        ({"sampler": 3}, "must be iterable"),
        ({"sampler": [0], "batch_size": None}, "batch_size"),
        ({"sampler": data.DistributedSampler(DATA, 2, 0)}, "only one shard"),
        ({"sampler": [0], "batch_sampler": [[0]]}, "no sampler or drop_last"),
        ({"batch_sampler": [0, 1]}, "lists of indices"),
        ({"sampler": data.BatchSampler(range(4), 2, False)}, "pass it as batch_sampler="),
        ({"batch_sampler": [[0], []]}, "batch 1 is empty"),
    ],
)
def test_bad_samplers_are_named(connect, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        test_loader.Script(connect, **options).run()


def test_a_dataloader_in_the_datasets_place_is_named():
    with ftrt.Manager() as manager, pytest.raises(ValueError, match=r"give it that \.dataset"):
        ftrt.ElasticLoader(manager, data.DataLoader(DATA), 2, 2)
