"""When a joiner's state moves, and what moves if the script registers little."""

import threading

import pytest
import torch

import ftrt
from ftrt.compat import install
from tests.support.waiting import in_threads
from tests.train.local_training import (
    Plan,
    Reference,
    assert_close,
    assert_identical,
    flat,
    inner_step,
    new_inner,
    new_manager,
    new_model,
    new_outer,
)

PERIOD = 3


def context(kind, manager, model, inner):
    if kind == "diloco":
        return ftrt.DiLoCo(manager, [model], inner, new_outer(model), PERIOD)
    return ftrt.LocalSGD(manager, model, inner, PERIOD)


def as_functions(parts):
    """State as torchft's scripts register it, which hides what it is."""
    return {
        "state": None,
        "load_state_dict": lambda state: [parts[k].load_state_dict(v) for k, v in state.items()],
        "state_dict": lambda: {key: part.state_dict() for key, part in parts.items()},
    }


def join_later(lighthouse, kind, register, alias=False, schedule_every=1):
    """Both replicas' learning rates in their last two cycles, and their parameters after those."""
    if alias:
        install()
    running = threading.Event()

    def replica(index):
        model, rates, last = new_model(seed=index), [], None
        inner = new_inner(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(inner, 0.999)
        options = register({"model": model, "inner": inner, "schedule": schedule})
        assert not index or running.wait(60)
        with new_manager(lighthouse, index, model, inner, audit_every=1, **options) as manager:
            with context(kind, manager, model, inner):
                while last is None or manager.current_step() < last:
                    inner_step(model, inner, index, len(rates))
                    rates.append(inner.param_groups[0]["lr"])
                    if len(rates) % schedule_every == 0:
                        schedule.step()
                    if manager.current_step() >= 2:
                        running.set()
                    if last is None and manager.num_participants() == 2:
                        last = manager.current_step() + 2
            return rates[-2 * PERIOD :], flat(model.parameters())

    return in_threads(2, replica)


def as_objects(parts):
    return {"state": parts}


def nothing(parts):
    return {"state": None}


@pytest.mark.parametrize("kind", ["diloco", "local_sgd"])
def test_a_joiners_schedule_is_level_with_the_jobs(new_lighthouse, kind):
    assert_identical(*join_later(new_lighthouse(), kind, as_objects))


@pytest.mark.parametrize("kind", ["diloco", "local_sgd"])
def test_so_is_one_inside_a_torchft_scripts_functions(processes, new_lighthouse, kind):
    child = processes.start(join_later, new_lighthouse(), kind, as_functions, alias=True)
    assert_identical(*child.result())


def test_without_the_alias_such_a_schedule_gets_a_warning(new_lighthouse, caplog):
    join_later(new_lighthouse(), "local_sgd", as_functions)
    assert caplog.text.count("one step behind here. Pass it in Manager(state=...)") == 1


def test_a_schedule_that_does_not_follow_the_inner_steps_is_left_alone(new_lighthouse):
    assert_identical(*join_later(new_lighthouse(), "diloco", as_objects, schedule_every=10**9))


@pytest.mark.parametrize("kind", ["diloco", "local_sgd"])
def test_the_model_heals_although_no_state_is_registered(new_lighthouse, caplog, kind):
    (_, veteran), (_, joiner) = join_later(new_lighthouse(), kind, nothing)
    assert_identical(joiner, veteran)
    assert "differ" not in caplog.text


@pytest.mark.parametrize("schedule_first", [False, True])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_resumed_schedule_goes_on_bit_for_bit(new_lighthouse, tmp_path, schedule_first):
    def run(seed):
        model = new_model(seed)
        inner = new_inner(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)
        state = {"model": model, "inner": inner, "schedule": schedule}
        with new_manager(new_lighthouse(), 0, model, inner, state=state) as manager:
            ftrt.Checkpointer(manager, tmp_path, every=2)
            with context("diloco", manager, model, inner):
                for step in range(manager.current_step() * PERIOD, 10):
                    if schedule_first:
                        schedule.step()
                    inner_step(model, inner, 0, step)
                    if not schedule_first:
                        schedule.step()
        return flat(model.parameters())

    assert_identical(run(seed=0), run(seed=1))


def start_together(lighthouse, asks_first):
    install()

    def replica(index):
        model, syncs = new_model(), []
        inner = new_inner(model)
        options = as_functions({"model": model, "inner": inner})
        with new_manager(lighthouse, index, model, inner, **options) as manager:
            manager.register_state_dict_fn("name", lambda _: diloco, lambda: type(diloco).__name__)
            with Plan().diloco(manager, model, inner, lambda *sync: syncs.append(sync)) as diloco:
                if asks_first:
                    manager.start_quorum()
                for step in range(2 * PERIOD):
                    inner_step(model, inner, index, step)
        return syncs

    return in_threads(2, replica)


@pytest.mark.parametrize("asks_first", [False, True])
def test_a_torchft_scripts_functions_wait_for_its_loop_and_no_step_is_lost(
    processes, new_lighthouse, asks_first
):
    for syncs in processes.start(start_together, new_lighthouse(2), asks_first).result():
        assert_close(syncs, Reference(Plan(), 2).run(2).syncs)
