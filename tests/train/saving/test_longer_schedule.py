"""A job that resumes with a longer schedule gets the saved length back, and must be told so."""

import functools

import pytest
import torch
from torch.optim import lr_scheduler as lr

import ftrt
from tests.train.saving.training import complaints


def decay(step, steps):
    return 1 - step / steps


def after_a_warm_up(sgd, steps):
    return lr.SequentialLR(sgd, [lr.ConstantLR(sgd), lr.CosineAnnealingLR(sgd, steps)], [1])


SCHEDULES = {
    "T_max": lr.CosineAnnealingLR,
    "T_0": lr.CosineAnnealingWarmRestarts,
    "total_iters": lr.PolynomialLR,
    "total_steps": lambda sgd, steps: lr.OneCycleLR(sgd, 0.1, steps),
    "milestones": lambda sgd, steps: lr.MultiStepLR(sgd, [steps]),
    "_schedulers": after_a_warm_up,
}


@pytest.fixture
def train(tmp_path, caplog):
    def two_steps(make, steps, given="to the optimizer", after_resuming=lambda schedule: None):
        """Gives the last learning rate, and the warnings about the schedule."""
        caplog.clear()
        net = torch.nn.Linear(2, 2)
        schedule = make(sgd := torch.optim.SGD(net.parameters(), lr=1), steps)
        in_state = {"decay": schedule} if given == "in state" else {}
        with ftrt.Manager(state={"model": net, "optim": sgd} | in_state) as manager:
            ftrt.Checkpointer(manager, tmp_path, every=2)
            if given == "after resuming":
                manager.current_step()
            optimizer = ftrt.Optimizer(manager, sgd, None if in_state else schedule)
            manager.current_step()
            after_resuming(schedule)
            for _ in range(2):
                optimizer.zero_grad()
                assert optimizer.step()
                if in_state:
                    schedule.step()
        return sgd.param_groups[0]["lr"], complaints(caplog, "schedule")

    return two_steps


@pytest.mark.parametrize("key", SCHEDULES)
def test_only_another_length_is_warned_of_by_its_key(train, key):
    train(SCHEDULES[key], 10)
    assert train(SCHEDULES[key], 10)[1] == []
    (warning,) = (line for line in train(SCHEDULES[key], 25)[1] if key in line)
    saved, own = warning.split("this script's")
    assert "10" in saved and "25" in own


@pytest.mark.parametrize(("given", "name"), [("in state", "decay"), ("after resuming", "schedul")])
def test_however_the_scheduler_is_given(train, given, name):
    train(lr.CosineAnnealingLR, 10, given)
    (warning,) = train(lr.CosineAnnealingLR, 25, given)[1]
    key = warning.partition(" is 10 ")[0]
    assert name in key and "T_max" in key and "this script's 25" in warning


def test_the_warnings_advice_works_and_lasts(train):
    assert train(lr.PolynomialLR, 10)[0] == pytest.approx(0.8)
    rate, _ = train(lr.PolynomialLR, 42, after_resuming=lambda s: setattr(s, "total_iters", 42))
    assert rate == pytest.approx(0.8 * 38 / 40)
    assert train(lr.PolynomialLR, 42) == (pytest.approx(0.8 * 36 / 40), [])


def test_a_length_inside_a_function_is_the_scripts(train):
    def make(sgd, steps):
        return lr.LambdaLR(sgd, functools.partial(decay, steps=steps))

    train(make, 10)
    assert train(make, 40) == (pytest.approx(0.9), [])
