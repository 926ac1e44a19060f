"""Optimizer: orders of calls, schedules, scalers and hooks, against one process."""

import copy
import threading
import warnings
from unittest import mock

import pytest
import torch
from torch.optim import lr_scheduler as schedules

import ftrt
from tests.train.together import assert_equal, loss_of, mlp, one_process, seeded, sgd, together

ORDERS = [
    "a0 forward backward a1",
    "forward a0 backward a1",
    "forward backward a1 a0",
    "a0 a0 forward backward a1 a0",
    "a0 b0 forward backward a1 b1",
    "forward b0 a0 backward a1 b1",
    "forward backward a1 b1 a0 b0",
    "forward backward a1 a0 b1 b0",
    "b0 forward backward a1 a0 b1",
]
"""0 is an optimizer's zero_grad, and 1 its step."""


class Run:
    """A replica whose state records how many contributed to each step."""

    def __init__(self, index, connect, wrapped=True, halves=False, **more):
        self.index, self.module, self.history = index, seeded(mlp, index), []
        parameters = list(self.module.parameters())
        self.inner = [sgd(parameters[:2]), sgd(parameters[2:])] if halves else [sgd(parameters)]
        state = {"model": self.module, "history": self} | dict(zip("ab", self.inner, strict=False))
        self.manager = connect(**state | more)
        self.wrapped = wrapped
        self.model = ftrt.DistributedDataParallel(self.manager, self.module) if wrapped else None

    def state_dict(self):
        return self.history

    def load_state_dict(self, history):
        self.history = list(history)

    def forward(self):
        return same_batch(self.model or self.module, 0, self.index)

    def backward(self, loss):
        loss.backward()
        for parameter in [] if self.wrapped else self.module.parameters():
            self.manager.allreduce(parameter.grad)


def same_batch(model, step, index):
    """The same in every step, since a heal inside the forward pass changes the step."""
    return loss_of(model, 0, index)


def with_a_joiner(body, **options):
    """Replica 1 joins when 0 has committed 3 steps. `done(run)` ends both 3 steps after that."""
    ready = threading.Event()

    def done(run):
        if len(run.history) >= 3:
            ready.set()
        return run.history.count(2) >= 3

    def replica(index, connect):
        assert index == 0 or ready.wait(30)
        return body(index, connect, done)

    return together(2, replica, min_replicas=1, **options)


@pytest.mark.parametrize(
    ("order", "wrapped"),
    [(order, True) for order in ORDERS]
    # With no wrapped model, zero_grad() begins the step, so it must precede the forward pass.
    + [(order, False) for order in ORDERS if "0 backward" not in order],
)
def test_every_order_counts_a_step_once_and_exports_only_whole_steps(order, wrapped):
    def body(index, connect, done):
        run = Run(index, connect, wrapped, halves="b" in order.replace("backward", ""))
        optimizers = [ftrt.Optimizer(run.manager, inner) for inner in run.inner]
        optimizers[0].register_step_post_hook(
            lambda *_: run.history.append(run.manager.num_participants())
        )
        if not wrapped:
            run.manager.start_quorum()
        while not done(run):
            for call in order.split():
                if call == "forward":
                    loss = run.forward()
                elif call == "backward":
                    run.backward(loss)
                elif call[1] == "0":
                    optimizers["ab".index(call[0])].zero_grad()
                else:
                    optimizers["ab".index(call[0])].step()
        assert run.manager.current_step() == len(run.history)
        return run

    runs = with_a_joiner(body)
    reference = one_process(seeded(mlp), map(range, runs[0].history), same_batch)
    assert_equal([run.module for run in runs], reference)


def test_optimizers_that_take_turns_each_get_a_step():
    for wrapped in (True, False):

        def body(index, connect, wrapped=wrapped):
            run = Run(index, connect, wrapped, halves=True)
            optimizers = [ftrt.Optimizer(run.manager, inner) for inner in run.inner]
            for turn in (0, 0, 1, 0, 1):
                optimizers[turn].zero_grad()
                run.backward(run.forward())
                assert optimizers[turn].step()
                run.module.zero_grad()
            assert run.manager.current_step() == 5
            return run.module

        reference = seeded(mlp)
        halves = [sgd(list(reference.parameters())[part]) for part in (slice(2), slice(2, None))]
        for turn in (0, 0, 1, 0, 1):
            reference.zero_grad()
            ((loss_of(reference, 0, 0) + loss_of(reference, 0, 1)) / 2).backward()
            halves[turn].step()
        assert_equal(together(2, body), reference)


SCHEDULES = {
    "warm-up": lambda o: schedules.LinearLR(o, 0.01, total_iters=10**4),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.1, total_steps=10**4),
    "sequence": lambda o: schedules.SequentialLR(
        o, [schedules.LambdaLR(o, lambda n: 1 / (n + 1)), schedules.MultiStepLR(o, [1, 3])], [2]
    ),
}


@pytest.mark.parametrize(
    ("schedule", "on_wrapper"),
    [("warm-up", False), ("one cycle", False), ("one cycle", True), ("sequence", True)],
)
def test_a_schedule_through_a_dropped_step_and_a_join(schedule, on_wrapper):
    def body(index, connect, done):
        run, make = Run(index, connect), SCHEDULES[schedule]
        (inner,) = run.inner
        optimizer = ftrt.Optimizer(run.manager, inner, None if on_wrapper else make(inner))
        if on_wrapper:
            optimizer.scheduler = make(optimizer)
        drops = {1} if index == 0 else set()
        while not done(run):
            optimizer.zero_grad()
            run.backward(run.forward())
            if len(run.history) in drops:
                drops.clear()
                run.manager.report_error(RuntimeError("no"))
            if optimizer.step():
                run.history.append(run.manager.num_participants())
        assert optimizer.param_groups is inner.param_groups
        return run

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        runs = with_a_joiner(body)
    history = map(range, runs[0].history)
    reference = one_process(seeded(mlp), history, same_batch, sgd, SCHEDULES[schedule])
    assert_equal([run.module for run in runs], reference)
    assert runs[0].inner[0].param_groups[0]["lr"] == runs[1].inner[0].param_groups[0]["lr"]


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_overflows_in_one_replica_also_in_a_failing_step_and_then_a_join(fused):
    """Replica 1 overflows in step 2, and in step 4, whose first attempt fails. Then 2 joins."""
    ready, overflows = threading.Event(), (2, 4)

    def parts(seed):
        module = seeded(mlp, seed).float()
        adam = torch.optim.Adam(module.parameters(), 0.01, eps=1.0, fused=fused)
        return module, adam, torch.amp.GradScaler("cpu", growth_interval=2)

    def loss(model, step, index):
        factor = torch.inf if index == 1 and step in overflows else 1
        return loss_of(lambda x: model(x.float()), step, index) * factor

    def body(index, connect):
        assert index < 2 or ready.wait(30)
        module, adam, scaler = parts(index)
        manager = connect(model=module, optim=adam, scaler=scaler)
        model = ftrt.DistributedDataParallel(manager, module)
        optimizer, sizes, fail = ftrt.Optimizer(manager, adam), {}, index == 0
        while list(sizes.values()).count(3) < 3:
            optimizer.zero_grad()
            size, step = manager.num_participants(), manager.current_step()
            scaler.scale(loss(model, step, index)).backward()
            if step == 4 and fail:
                fail = False
                manager.report_error(RuntimeError("no"))
            if scaler.step(optimizer) is not False:
                sizes[step] = size
            scaler.update()
            if step > 5:
                ready.set()
        return module, scaler.get_scale(), sizes

    modules, scales, (sizes, *_) = zip(*together(3, body, min_replicas=2), strict=True)
    module, adam, scaler = parts(0)
    for step in range(max(sizes) + 1):
        adam.zero_grad()
        mean = sum(loss(module, step, index) for index in range(sizes[step])) / sizes[step]
        scaler.scale(mean).backward()
        scaler.step(adam)
        scaler.update()
    assert scales == (scaler.get_scale(),) * 3
    assert_equal(modules, module, atol=1e-6)


@pytest.fixture
def run():
    with ftrt.Manager() as manager:
        yield Run(0, lambda **state: manager)


def test_it_is_a_whole_optimizer(run):
    (inner,), calls = run.inner, []
    optimizer = ftrt.Optimizer(run.manager, inner)
    assert isinstance(optimizer, torch.optim.Optimizer) and "SGD" in repr(optimizer)
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    handle = optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"extra": 1})
    for fails in (False, True, False):
        optimizer.zero_grad()
        run.backward(run.forward())
        if fails:
            run.manager.report_error(RuntimeError("no"))
            handle.remove()
        assert optimizer.step() is not fails
    assert calls == ["pre", "post", "pre"]

    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 0.5
    optimizer.load_state_dict(saved)
    assert saved["extra"] == 1 and optimizer.param_groups[0]["lr"] == 0.5
    optimizer.add_param_group({"params": [torch.zeros(1, requires_grad=True)]})
    assert len(inner.param_groups) == 2
    assert optimizer.state is inner.state and optimizer.defaults is inner.defaults
    optimizer.zero_grad(set_to_none=False)
    assert not run.module[0].weight.grad.any()


def test_a_container_that_wraps_itself_has_its_own_methods_called(run):
    class Container(torch.optim.Optimizer):
        def __init__(self):
            self.wrapper, self.inside = ftrt.Optimizer(run.manager, self), False
            super().__init__(run.module.parameters(), {})

        def through(self, name, *args):
            self.inside = not self.inside
            getattr(self.wrapper if self.inside else run.inner[0], name)(*args)

        def step(self):
            self.through("step")

        def zero_grad(self, *args):
            self.through("zero_grad", *args)

    container = Container()
    for _ in range(3):
        container.zero_grad()
        run.backward(run.forward())
        container.step()
    assert run.manager.current_step() == 3
    assert_equal([run.module], one_process(seeded(mlp), [[0]] * 3, same_batch), atol=0)


@pytest.mark.parametrize("make", [mock.MagicMock, lambda: mock.create_autospec(ftrt.Manager)])
@pytest.mark.parametrize("commits", [True, False])
def test_a_mock_manager(make, commits):
    manager, weight = make(), torch.zeros(1, requires_grad=True)
    manager.should_commit.return_value = commits
    optimizer = ftrt.Optimizer(manager, torch.optim.SGD([weight], lr=1))
    optimizer.zero_grad()
    weight.sum().backward()
    assert optimizer.step() is commits and weight.item() == -commits
    assert (manager.start_quorum.call_count, manager.should_commit.call_count) == (1, 1)


def test_misuse_is_named_and_changes_nothing(run):
    (inner,) = run.inner
    optimizer = ftrt.Optimizer(run.manager, inner)
    run.backward(run.forward())
    with pytest.raises(ValueError, match="closure"):
        optimizer.step(lambda: 0.0)
    assert optimizer.step()
    with pytest.raises(RuntimeError, match="twice in one step"):
        optimizer.step()
    assert_equal([run.module], one_process(seeded(mlp), [[0]]), atol=0)
    for arguments, message in [
        ((inner, run.manager), "Manager first"),
        ((run.manager, optimizer), "wrapped already"),
        ((run.manager, run.module), "must be an optimizer"),
        ((run.manager, inner, schedules.ReduceLROnPlateau(inner)), "needs a metric"),
        ((run.manager, inner, print), "must be an LRScheduler"),
    ]:
        with pytest.raises(ValueError, match=message):
            ftrt.Optimizer(*arguments)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)
