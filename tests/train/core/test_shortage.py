"""A replica that is left with too few others."""

import logging.handlers

import pytest

import ftrt
from ftrt.compat import install
from tests.support.jobs import Model, assert_one_history, seconds
from tests.support.processes import listen, tell
from tests.support.waiting import in_threads, wait_until
from tests.train.sharded_training import start_replica


def until_the_timeout(index, directory, min_replica_size):
    model = Model(seed=0)
    options = {"replica_id": f"r{index}", "min_replica_size": min_replica_size}
    with ftrt.Manager(state={"model": model}, quorum_timeout=seconds(1), **options) as manager:
        ftrt.Checkpointer(manager, directory, every=100)
        tell(manager.current_step())
        listen()
        state = model.train(manager, index, 3)
        tell(None)
        listen()
        with pytest.raises(TimeoutError, match="min_replica") as raised:
            model.train(manager, index, 4)
        assert isinstance(raised.value, RuntimeError)
        return state, [path.name for path in directory.glob("step-*")]


def resumed(index, directory):
    model = Model(seed=9)
    with ftrt.Manager(state={"model": model}, replica_id=f"r{index}") as manager:
        ftrt.Checkpointer(manager, directory, every=100)
        return manager.current_step(), model.state_dict()


@pytest.mark.parametrize(("min_replicas", "min_replica_size"), [(1, 2), (2, 1)])
def test_all_ranks_save_before_the_timeout_is_raised(
    processes, new_lighthouse, tmp_path, min_replicas, min_replica_size
):
    lighthouse = new_lighthouse(min_replicas)
    survivor, victim = (
        start_replica(processes, lighthouse, index, until_the_timeout, tmp_path, min_replica_size)
        for index in range(2)
    )
    assert [child.hear() for child in survivor + victim] == [0] * 4
    for child in survivor + victim:
        child.say()
    for child in survivor + victim:
        child.hear()
    for child in victim:
        child.kill()
    for child in survivor:
        child.say()
    results = [child.result() for child in survivor]
    assert results[0][1] == ["step-00000003"]
    for child in start_replica(processes, new_lighthouse(), 0, resumed, tmp_path):
        step, state = child.result()
        assert step == 3
        assert_one_history([state, results[0][0]])


def wait_as_torchft_does(lighthouse):
    install()
    said = logging.handlers.BufferingHandler(10**6)
    logging.getLogger("ftrt").addHandler(said)

    def replica(index):
        if index:
            wait_until(lambda: any("waits until more" in r.getMessage() for r in said.buffer), 30)
        model = Model(seed=index)
        with ftrt.Manager(
            state={"model": model},
            min_replica_size=2,
            quorum_timeout=seconds(0.3),
            lighthouse_addr=lighthouse,
            replica_id=f"r{index}",
        ) as manager:
            return model.train(manager, index, 2)

    return in_threads(2, replica)


def test_under_the_alias_it_waits_past_the_timeout_and_says_why(processes, new_lighthouse):
    assert_one_history(processes.start(wait_as_torchft_does, new_lighthouse()).result())
