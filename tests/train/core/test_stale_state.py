"""State functions that save too little, or a stale copy."""

import contextlib
import threading

import pytest
import torch

import ftrt
from ftrt.errors import ConfigError
from tests.support.waiting import in_threads
from tests.train.together import (
    assert_equal,
    loss_of,
    mlp,
    one_process,
    seeded,
    sgd,
    together,
    wrapped,
)


class Container(torch.optim.Optimizer):
    """Holds the real optimizer, and saves what that gave at the start."""

    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {})
        self.optimizers, self.cached = [inner], inner.state_dict()

    def step(self):
        self.optimizers[0].step()

    def state_dict(self):
        return self.cached

    def load_state_dict(self, state):
        self.optimizers[0].load_state_dict(state)


@pytest.mark.parametrize("rate", [lambda: 0.1, lambda: torch.tensor(0.1)], ids=["float", "tensor"])
def test_a_stale_learning_rate_is_repaired(new_lighthouse, caplog, rate):
    lighthouse, running, contributors = new_lighthouse(), threading.Event(), []

    def new_optimizer(parameters):
        return torch.optim.SGD(parameters, lr=rate())

    def new_schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    def replica(index):
        net, joint_steps = seeded(mlp, index), 0
        inner = new_optimizer(net.parameters())
        schedule, container = new_schedule(inner), Container(inner)
        container.cached["param_groups"][0]["lr"] = rate()
        state = {"net": net, "optim": container, "schedule": schedule}
        assert not index or running.wait(60)
        with ftrt.Manager(state=state, lighthouse_addr=lighthouse, replica_id=f"r{index}") as m:
            model, optimizer = ftrt.DistributedDataParallel(m, net), ftrt.Optimizer(m, container)
            while joint_steps < 2:
                optimizer.zero_grad()
                m.wait_quorum()
                loss_of(model, m.current_step(), index).backward()
                if optimizer.step():
                    schedule.step()
                    running.set()
                    joint_steps += m.num_participants() == 2
                    if index == 0:
                        contributors.append(range(m.num_participants()))
        return net

    nets = in_threads(2, replica)
    assert_equal(nets, one_process(seeded(mlp), contributors, loss_of, new_optimizer, new_schedule))
    assert "repaired: SGD.param_groups[0]['lr'] was 0.1" in caplog.text


def with_a_factor_that_never_loads(index, connect):
    net = seeded(mlp)
    inner, factor = sgd(net.parameters()), 1.0 - 0.01 * index
    manager = connect(model=net, optim=inner)
    manager.register_state_dict_fn("decay", lambda _: None, lambda: {"factor": factor})
    model = ftrt.DistributedDataParallel(manager, net)
    optimizer = ftrt.Optimizer(manager, inner)
    try:
        while manager.current_step() < 8:
            optimizer.zero_grad()
            loss_of(model, 0, index).backward()
            if optimizer.step():
                net[0].bias.data *= factor
    except RuntimeError as error:
        return str(error)


def with_an_unregistered_schedule(index, connect):
    manager, model, optimizer = wrapped(connect)
    with pytest.raises(RuntimeError) if index else contextlib.nullcontext() as raised:
        while manager.current_step() < 8:
            optimizer.param_groups[0]["lr"] = 0.1 * (1 + index)
            optimizer.zero_grad()
            loss_of(model, 0, index).backward()
            optimizer.step()
    return raised and str(raised.value)


def test_the_audit_names_an_option_that_differs(monkeypatch):
    monkeypatch.setenv("FTRT_REPLICAS", "2")
    _, error = together(2, with_an_unregistered_schedule, min_replicas=1, audit_every=3)
    assert "SGD.param_groups[0]['lr'] at step 3 (0.2, not 0.1)" in error


@pytest.mark.parametrize("overlap", [False, True])
def test_the_audit_names_the_key_that_differs_and_the_fix(monkeypatch, overlap):
    monkeypatch.setenv("FTRT_AUDIT_EVERY", "2")
    monkeypatch.setenv("FTRT_REPLICAS", "2")
    survivor, error = together(2, with_a_factor_that_never_loads, 1, use_async_quorum=overlap)
    assert survivor is None and "FTRT_AUDIT_EVERY=0" in error
    assert "in state['decay']['factor'] (0.99, not 1.0), which its load function does not" in error
    assert overlap or "state['model']['0.bias']" in error


def test_the_variable_overrides_the_argument(monkeypatch):
    monkeypatch.setenv("FTRT_AUDIT_EVERY", "0")
    assert together(2, with_a_factor_that_never_loads, audit_every=1) == [None, None]
    monkeypatch.setenv("FTRT_AUDIT_EVERY", "often")
    with pytest.raises(ConfigError, match="FTRT_AUDIT_EVERY"):
        ftrt.Manager()


@pytest.mark.parametrize(
    ("state", "message"),
    [(None, "no state is registered"), ({"net": torch.nn.Identity()}, "not in the job's state")],
)
def test_a_donor_with_no_state_outlives_its_joiner(new_lighthouse, state, message):
    lighthouse, running, refused = new_lighthouse(), threading.Event(), threading.Event()

    def replica(index):
        options = {"lighthouse_addr": lighthouse, "replica_id": f"r{index}"}
        if index:
            assert running.wait(60)
            with ftrt.Manager(state=state, **options) as manager:
                with pytest.raises(ConfigError, match=message):
                    manager.start_quorum()
                return refused.set()
        with ftrt.Manager(**options) as manager:
            last = False
            while not last:
                last = refused.wait(0.002)
                manager.start_quorum()
                committed = manager.should_commit()
                running.set()
            return committed

    assert in_threads(2, replica)[0]
