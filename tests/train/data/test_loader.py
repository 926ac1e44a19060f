"""ElasticLoader's loop, its options, and what it makes of misuse."""

import contextlib
import logging
import multiprocessing
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, get_worker_info

import ftrt
from ftrt.coord import LighthouseServer
from tests.support.waiting import wait_until
from tests.train.together import assert_equal, mlp, seeded, sgd, together

DATA = torch.arange(4 * 23, dtype=torch.float64).view(23, 4).sin()


class Script:
    def __init__(self, connect, data=DATA, batch_size=2, batches_per_step=3, state=(), **options):
        self.module = seeded(mlp)
        inner = sgd(self.module.parameters())
        self.manager = manager = connect(model=self.module, optim=inner, **dict(state))
        self.model = ftrt.DistributedDataParallel(manager, self.module)
        self.optimizer = ftrt.Optimizer(manager, inner)
        options.setdefault("shuffle", False)
        self.loader = ftrt.ElasticLoader(manager, data, batch_size, batches_per_step, **options)

    def backward(self, x):
        self.model(x).square().mean().backward()

    def attempt(self, share):
        self.optimizer.zero_grad()
        for x in share:
            self.backward(x)
        return self.optimizer.step()

    def run(self):
        return [self.attempt(share) for share in self.loader]


def one_process(steps):
    """Each step is one big batch."""
    module = seeded(mlp)
    optimizer = sgd(module.parameters())
    for x in steps:
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()
    return module


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, DATA.split(6)),
        ({"drop_last": True, "epochs": 2}, DATA[:22].split(6) * 2),
        ({"batch_size": 100}, [DATA]),
        ({"batches_per_step": 1, "batch_size": 9}, DATA.split(9)),
    ],
)
def test_each_step_is_the_mean_over_its_samples(options, steps):
    def body(index, connect):
        script = Script(connect, **options)
        assert script.run() == [True] * len(script.loader) == [True] * len(steps)
        assert script.loader.epoch == options.get("epochs", 1) - 1
        return script.module

    assert_equal(together(2, body), one_process(steps))


def test_replicas_go_3_2_3_with_a_dropped_step(monkeypatch):
    monkeypatch.setenv("FTRT_REPLICAS", "3")
    left = threading.Event()

    def body(index, connect):
        assert index < 3 or left.wait(30)
        script, sizes = Script(connect, epochs=10**6), []
        for share in script.loader:
            if index == 2 and len(sizes) == 2:
                break
            if index == 0 and len(sizes) == 4:
                script.manager.report_error(RuntimeError("no"))
            sizes.append(script.attempt(share) and script.manager.num_participants())
            if len(sizes) == 6:
                left.set()
            if sizes[0 if index == 3 else 2 :].count(3) == 3:
                break
        return script.module, script.manager.current_step(), sizes

    outcomes = together(4, body, min_replicas=2)
    del outcomes[2]
    modules, steps, sizes = zip(*outcomes, strict=True)
    assert False in sizes[0] and 2 in sizes[0]
    assert_equal(modules, one_process((DATA.split(6) * steps[0])[: steps[0]]))


def test_a_grad_scaler_skips_a_step_that_overflows_in_one_replica():
    data = DATA.clone()
    data[8] = torch.nan

    def body(index, connect):
        scaler = torch.amp.GradScaler("cpu")
        script = Script(connect, data, state={"scaler": scaler})
        for share in script.loader:
            script.optimizer.zero_grad()
            for x in share:
                scaler.scale(script.model(x).square().mean()).backward()
            scaler.unscale_(script.optimizer)
            scaler.step(script.optimizer)
            scaler.update()
        assert (scaler.get_scale(), script.manager.current_step()) == (2**15, 4)
        return script.module

    first, _, *rest = DATA.split(6)
    assert_equal(together(4, body), one_process([first, *rest]))


@pytest.mark.parametrize("style", ["two passes", "no_sync", "skips a batch", "zeroes last"])
def test_variants_of_the_inner_loop(style):
    def body(index, connect):
        script = Script(connect, DATA[:18])
        for share in script.loader:
            for x in share:
                if style == "two passes":
                    loss = script.model(x).square().mean()
                    (loss / 4).backward(retain_graph=True)
                    (loss * 3 / 4).backward()
                elif style != "skips a batch" or index == 0:
                    with script.model.no_sync() if style == "no_sync" else contextlib.nullcontext():
                        script.backward(x)
            if style == "skips a batch":  # which was one of three
                for parameter in script.module.parameters():
                    parameter.grad *= 3 / 2
            assert script.optimizer.step()
            script.optimizer.zero_grad()
            if style == "zeroes last":
                assert script.manager.num_participants() == 2
        assert script.manager.current_step() == 3
        return script.module

    kept = [0, 1, 4, 5] if style == "skips a batch" else slice(None)
    assert_equal(together(2, body), one_process(x[kept] for x in DATA[:18].split(6)))


def test_a_loop_that_breaks_off_goes_on_where_it_was(connect, caplog):
    script = Script(connect)
    for share in script.loader:
        script.attempt(share)
        break
    for _ in script.loader:
        break
    for share in script.loader:
        script.backward(next(share))
        break
    assert script.attempt(next(iter(script.loader)))
    assert script.run() == [True] * 2 and script.manager.current_step() == 4
    assert_equal([script.module], one_process(DATA.split(6)))
    with caplog.at_level(logging.WARNING, "ftrt"):
        assert script.run() == []
    assert "has finished" in caplog.text


def test_a_step_given_up_in_mid_share_is_offered_again(connect):
    script, attempts = Script(connect), 0
    for share in script.loader:
        attempts += 1
        if attempts in (2, 4):
            script.backward(next(share))
            script.manager.report_error(MemoryError())
            assert attempts == 2 or not script.optimizer.step()
        else:
            assert script.attempt(share)
    assert attempts == 6
    assert_equal([script.module], one_process(DATA.split(6)))


def test_a_collective_may_follow_a_share_that_was_given_up(connect):
    script = Script(connect)
    share = next(shares := iter(script.loader))
    script.backward(next(share))
    script.manager.report_error(MemoryError())
    script.manager.allreduce(torch.ones(1)).wait()
    assert not script.optimizer.step() and all(map(script.attempt, shares))
    assert_equal([script.module], one_process(DATA.split(6)))


def test_a_second_loader_takes_over_from_the_first(connect):
    script = Script(connect)
    script.run()
    script.loader = ftrt.ElasticLoader(script.manager, DATA[:8], 1, 4, shuffle=False)
    script.run()
    assert script.manager.current_step() == 6
    assert_equal([script.module], one_process(DATA.split(6) + DATA[:8].split(4)))


def reads_ahead(script, share):
    for x in list(share):
        script.backward(x)


def sums_the_losses(script, share):
    sum(script.model(x).mean() for x in share).backward()


def stops_early(script, share):
    script.backward(next(share))


def zeroes_inside(script, share):
    for x in share:
        script.optimizer.zero_grad()
        script.backward(x)


def steps_inside(script, share):
    for x in share:
        script.backward(x)
        script.optimizer.step()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (reads_ahead, "do not read ahead"),
        (sums_the_losses, "call backward.. inside"),
        (stops_early, "after 1 of 3 batches"),
        (zeroes_inside, "would lose the earlier batches"),
        (steps_inside, "before `for batch in share` had ended"),
        (lambda script, share: list(script.loader), "the loop moved on"),
    ],
)
def test_a_loop_that_would_train_wrongly_is_an_error(connect, misuse, message):
    script = Script(connect)
    with pytest.raises(RuntimeError, match=message):
        for share in script.loader:
            misuse(script, share)
            script.optimizer.step()
    assert script.manager.current_step() == 0
    assert_equal([script.module], seeded(mlp), atol=0)


def draws(connect, **options):
    script, drawn = Script(connect, **options), []
    for share in script.loader:
        drawn.append(torch.rand(()).item())
        drawn += [torch.rand(()).item() for _ in share]
        drawn.append(torch.rand(()).item())
    return drawn


def test_randomness_follows_the_seed_and_the_place_unless_turned_off(connect):
    first = draws(connect, epochs=2)
    assert first == draws(connect, epochs=2) and len(set(first)) == len(first)
    assert not set(first) & set(draws(connect, seed=1))
    torch.manual_seed(1)
    unseeded = draws(connect, seed_batches=False)
    torch.manual_seed(1)
    assert unseeded == [torch.rand(()).item() for _ in unseeded]


class Batched:
    tag = None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        raise NotImplementedError

    def __getitems__(self, indices):
        return [(self.tag, index) for index in indices]


def with_workers():
    def tag(worker):
        get_worker_info().dataset.tag = worker

    options = {"num_workers": 2, "prefetch_factor": 3, "worker_init_fn": tag, "collate_fn": tuple}
    script = Script(lambda **state: ftrt.Manager(state=state), Batched(), **options)
    seen, workers = [], set()
    for share in script.loader:
        seen += share
        workers.update(multiprocessing.active_children())
        if len(seen) == 3:
            script.manager.report_error(RuntimeError("no"))
    wait_until(lambda: not multiprocessing.active_children())
    return seen, len(workers)


def test_dataloader_options_and_workers_that_outlive_a_restart_but_not_the_loop(processes):
    seen, workers = processes.start(with_workers).result()
    assert [index for batch in seen for _, index in batch] == [*range(6), *range(12)]
    assert {tag for batch in seen for tag, _ in batch} == {0, 1} and workers == 2


def test_a_joiner_with_another_order_is_told_so():
    def body(index, connect):
        script = Script(connect, seed=index)
        if index == 1:
            with pytest.raises(ValueError, match="has seed=0, but this one has 1"):
                script.run()
        else:
            with contextlib.suppress(TimeoutError):
                script.run()

    together(2, body, quorum_timeout=0.3)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)

    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": Stream()}, "not an iterable one such as Stream.*ftrt.StreamLoader"),
        ({"data": iter(DATA)}, "__getitem__ and __len__"),
        ({"data": []}, "has 0 samples"),
        ({"batch_size": 24, "drop_last": True}, "drop_last"),
        ({"batch_size": 0}, "batch_size"),
        ({"batches_per_step": 1.5}, "batches_per_step"),
        ({"epochs": None}, "epochs"),
        ({"seed": "1"}, "seed"),
        ({"in_order": False}, "in_order"),
        ({"workers": 2}, "workers"),
    ],
)
def test_bad_arguments_are_named(connect, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Script(connect, **options)


def test_it_needs_a_wrapped_model(connect):
    loader = ftrt.ElasticLoader(connect(model=nn.Linear(1, 1)), DATA, 1, 1)
    with pytest.raises(ValueError, match=r"wrap it in ftrt\.DistributedDataParallel"):
        next(iter(loader))


def test_loading_in_the_training_process_shows_in_the_profiler(connect):
    script = Script(connect)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        script.run()
    assert [event.name for event in profile.events()].count("ftrt::load") == len(DATA.split(2))


def test_a_batch_knows_its_place_in_the_step_whichever_replica_has_it():
    def replica(index, connect):
        script, seen = Script(connect), []
        for share in script.loader:
            script.optimizer.zero_grad()
            for x in share:
                assert x[0].equal(DATA[6 * script.manager.current_step() + 2 * share.index])
                seen.append(share.index)
                script.backward(x)
            script.optimizer.step()
        return seen

    assert together(2, replica) == [[0, 2] * 4, [1] * 4]


@pytest.mark.parametrize("allow_heal", [True, False])
def test_a_round_that_times_out_gives_no_share(allow_heal):
    """Or this rank would enter a sharded forward pass without the others."""
    server, module = LighthouseServer("127.0.0.1:0", min_replicas=2), seeded(mlp)
    options = {"lighthouse_addr": server.address(), "quorum_timeout": 0.2}
    try:
        with pytest.raises(TimeoutError), ftrt.Manager(state={"m": module}, **options) as manager:
            ftrt.DistributedDataParallel(manager, module)
            shares = iter(ftrt.ElasticLoader(manager, DATA, 2, 3))
            manager.start_quorum(allow_heal=allow_heal)
            next(shares)
    finally:
        server.shutdown()
