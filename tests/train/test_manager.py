"""The Manager's arguments and methods."""

import logging
import socket
import threading
import time

import psutil
import pytest
import torch
from torch.distributed import ReduceOp
from torch.futures import Future

import ftrt
from tests.support.jobs import Model, assert_one_history, seconds
from tests.support.waiting import in_threads


@pytest.fixture
def together(new_lighthouse):
    """Runs `body(index, manager)` in each of `count` replicas."""

    def run(count, body, min_replicas=None, address=None, **options):
        address = address or new_lighthouse(min_replicas or count)

        def one(index):
            named = {"lighthouse_addr": address, "replica_id": f"r{index}"}
            with ftrt.Manager(**{"init_sync": False} | named | options) as manager:
                return body(index, manager)

        return in_threads(count, one)

    return run


@pytest.fixture
def alone():
    with ftrt.Manager() as manager:
        yield manager


def with_model(steps):
    def body(index, manager):
        model = Model(index)
        manager.set_state_dict_fns(model.load_state_dict, model.state_dict)
        return model.train(manager, index, steps)

    return body


@pytest.mark.parametrize("overlap", [True, False])
def test_replicas_seeded_differently_equal_one_process_from_step_one(together, overlap):
    states = together(3, with_model(4), init_sync=True, use_async_quorum=overlap)
    assert states[0]["contributors"] == [(0, 1, 2)] * 4
    assert_one_history(states)


def test_the_positional_form(new_lighthouse):
    address = new_lighthouse(2)

    def run(index):
        model = Model(index)
        group = ftrt.ProcessGroupGloo()
        manager = ftrt.Manager(
            group, model.load_state_dict, model.state_dict, 2, lighthouse_addr=address
        )
        state = model.train(manager, index, 3)
        counts = manager.current_step(), manager.batches_committed()
        manager.shutdown(wait=False)
        manager.shutdown()
        return state | {"counts": counts}

    states = in_threads(2, run)
    assert_one_history(states)
    assert states[0]["counts"] == (3, 6)


def test_with_nothing_named_it_embeds_a_lighthouse_and_says_so(caplog):
    model = Model(0)
    with ftrt.Manager(state={"model": model}) as manager:
        assert_one_history([model.train(manager, 0, 3)])
    assert "embeds one" in caplog.text


def test_steady_steps_log_nothing(together, caplog):
    def body(index, manager):
        for step in range(12):
            manager.start_quorum()
            if step == 4:
                time.sleep(0.3)  # the lighthouse reports the first quorum on its next tick
                caplog.clear()
            manager.allreduce(torch.ones(2))
            assert manager.should_commit()
            if step == 10:
                said = list(caplog.messages)
        return said

    caplog.set_level(logging.INFO)
    assert together(2, body) == [[], []]


def test_a_steady_round_overlaps_and_a_synchronous_one_does_not(together):
    def body(index, manager):
        manager.start_quorum()
        manager.should_commit()
        if index == 1:
            overlapped = returned.wait(1.5)
        manager.start_quorum()
        returned.set()
        assert manager.should_commit()
        return index == 1 and overlapped

    for overlap in (True, False):
        returned = threading.Event()
        assert together(2, body, use_async_quorum=overlap)[1] == overlap


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.bfloat16])
def test_reductions_are_exact_over_the_contributors(together, dtype):
    values = torch.tensor([[-7, 3, -2], [-5, 9, 4], [-100, 100, 50]], dtype=dtype)
    expected = {
        ReduceOp.SUM: [-12, 12, 2],
        ReduceOp.MIN: [-7, 3, -2],
        ReduceOp.MAX: [-5, 9, 4],
        ReduceOp.PRODUCT: [35, 27, -8],
    }
    if dtype.is_floating_point:
        expected[ReduceOp.AVG] = [-6, 6, 1]
    else:
        expected[ReduceOp.BAND] = [-7 & -5, 3 & 9, -2 & 4]

    def body(index, manager):
        manager.start_quorum()
        results = {op: values[index].clone() for op in expected}
        for op, tensor in results.items():
            manager.allreduce(tensor, reduce_op=op)
        assert manager.should_commit()
        assert {op: tensor.tolist() for op, tensor in results.items()} == expected
        return manager.participating_rank(), manager.is_participating(), manager.num_participants()

    spares = ftrt.WorldSizeMode.FIXED_WITH_SPARES
    roles = together(3, body, min_replica_size=2, world_size_mode=spares)
    assert roles == [(0, True, 2), (1, True, 2), (None, False, 2)]


def test_a_spare_takes_over(new_job):
    job = new_job()
    options = {"min_replica_size": 2, "world_size_mode": ftrt.WorldSizeMode.FIXED_WITH_SPARES}
    children = [job.start(index, env={"FTRT_REPLICAS": 3}, **options) for index in range(3)]
    job.await_commit(children[2], [0, 1])
    children[0].kill()
    job.await_commit(children[2], [1, 2])
    job.finish(children[1:])


def test_an_average_of_large_halves_does_not_overflow(together):
    def body(index, manager):
        manager.start_quorum()
        return manager.allreduce(torch.full((2,), 60000.0).half()).get_future().wait().tolist()

    assert together(2, body) == [[60000.0] * 2] * 2


def test_callbacks_run_in_order_may_change_type_and_are_done_after_wait(together):
    def body(index, manager):
        seen = []
        manager.start_quorum()
        work = manager.allreduce(torch.tensor([2.0 + 4 * index]))
        future = work.get_future()
        for change in (torch.Tensor.item, str, list):
            future = future.then(
                lambda f, change=change: seen.append(change(f.value())) or seen[-1]
            )
        work.wait()
        return list(seen), future.value(), manager.should_commit()

    assert together(2, body) == [([4.0, "4.0", ["4", ".", "0"]], ["4", ".", "0"], True)] * 2


@pytest.mark.parametrize("attach", ["then", "add_done_callback"])
@pytest.mark.parametrize("ended", [False, True])
def test_a_callback_that_raises_drops_the_step(alone, attach, ended):
    def copy_back(future):
        raise KeyError("no such gradient")

    alone.start_quorum()
    work = alone.allreduce(torch.ones(2))
    if ended:
        work.wait()
    getattr(work.get_future().then(lambda f: f.value()), attach)(copy_back)
    assert not alone.should_commit()
    assert isinstance(alone.errored().original_exception, KeyError)
    alone.start_quorum()
    alone.allreduce(torch.ones(2)).get_future().then(lambda f: f.value())
    assert alone.should_commit()


def test_a_chained_future_raises_what_its_callback_raised(alone):
    alone.start_quorum()
    future = alone.allreduce(torch.ones(2)).get_future().then(lambda f: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        future.then(lambda f: f.wait()).wait()


def test_impossible_reductions_are_errors_and_not_dropped_steps(alone):
    alone.start_quorum()
    with pytest.raises(ValueError, match="cannot hold an average"):
        alone.allreduce(torch.ones(2, dtype=torch.int64))
    with pytest.raises(ValueError, match="reduce_op"):
        alone.allreduce(torch.ones(2), reduce_op="mean")
    with pytest.raises(TypeError, match="one dense tensor"):
        alone.allreduce([torch.ones(2)])
    assert alone.should_commit()


def test_a_reported_error_drops_the_step_everywhere_and_the_next_commits(together):
    def body(index, manager):
        manager.start_quorum()
        assert manager.errored() is None or index == 1
        if index == 0:
            manager.report_error(error)
        manager.allreduce(torch.ones(2)).wait()
        cause, verdicts = manager.errored(), [manager.should_commit(), manager.should_commit()]
        manager.start_quorum()
        manager.allreduce(torch.ones(2))
        return cause, [*verdicts, manager.should_commit()], manager.current_step()

    error = ValueError("bad batch")
    first, second = together(2, body)
    assert first[0].original_exception is error
    assert second[0] is not None
    assert first[1:] == second[1:] == ([False, False, True], 1)


def test_wrap_future(alone):
    good, bad, never = Future(), Future(), Future()
    for future, expected, commits in [(good, 1, True), (bad, 0, False), (never, 0, False)]:
        alone.start_quorum()
        wrapped = alone.wrap_future(future, 0, timeout=seconds(0.2 if future is never else 60))
        if future is good:
            threading.Timer(0.1, good.set_result, [1]).start()
        elif future is bad:
            bad.set_exception(OSError("lost"))
        assert (alone.should_commit(), wrapped.done(), wrapped.value()) == (commits, True, expected)


def test_a_collective_after_the_vote_uses_that_steps_group(together):
    def body(index, manager):
        manager.start_quorum()
        manager.allreduce(torch.ones(1))
        assert manager.should_commit()
        first, second = torch.tensor([2.0 * index]), torch.tensor([7.0])
        manager.allreduce(first).wait()
        both_done.wait()
        if index == 0:
            manager.allreduce(second).wait()
        else:
            manager.report_error(OSError("the logger broke"))
        step = manager.current_step()
        while manager.current_step() < 2:
            manager.start_quorum()
            manager.allreduce(torch.ones(1))
            manager.should_commit()
        return first.item(), second.item(), step

    both_done = threading.Barrier(2)
    assert together(2, body) == [(1.0, 7.0, 1)] * 2


def test_a_step_that_reduced_is_voted_on_when_the_next_begins(alone):
    alone.start_quorum()
    alone.start_quorum()
    alone.allreduce(torch.ones(1))
    assert alone.current_step() == 0
    alone.start_quorum()
    assert alone.current_step() == 1


def test_too_few_replicas_commit_nothing(together):
    def body(index, manager):
        manager.start_quorum()
        return manager.should_commit(), manager.num_participants(), manager.current_step()

    assert together(1, body, min_replica_size=2, max_retries=0) == [(False, 1, 0)]


def test_max_retries_counts_own_errors_in_a_row():
    with ftrt.Manager(max_retries=1) as manager:

        def attempt(error=None):
            manager.start_quorum()
            if error:
                manager.report_error(error)
            return manager.should_commit()

        assert [attempt(OSError("a")), attempt(), attempt(OSError("b"))] == [False, True, False]
        with pytest.raises(RuntimeError, match="The first: OSError: b"):
            attempt(OSError("c"))


def test_without_allow_heal_a_replica_that_is_behind_sits_out(together, monkeypatch):
    def body(index, manager):
        manager.load_state_dict({"step": 5 - index, "batches_committed": 0})
        manager.start_quorum(allow_heal=False)
        manager.allreduce(torch.ones(1))
        return manager.is_participating(), manager.should_commit(), manager.current_step()

    monkeypatch.setenv("FTRT_REPLICAS", "2")
    assert together(2, body, min_replicas=1) == [(True, True, 6), (False, False, 4)]


def test_shrink_only_keeps_a_newcomer_waiting(new_lighthouse):
    address, models = new_lighthouse(), [Model(0), Model(1)]
    with ftrt.Manager(state={"m": models[0]}, lighthouse_addr=address) as first:
        models[0].step(first, 0)
        with ftrt.Manager(state={"m": models[1]}, lighthouse_addr=address) as second:

            def run(index):
                if index == 1:
                    with pytest.raises(TimeoutError):
                        second.start_quorum(timeout=seconds(0.5))
                    refused.set()
                    return models[1].step(second, 1)
                while not refused.is_set():
                    first.start_quorum(shrink_only=True)
                    models[0].step(first, 0)
                while models[0].contributors[-1] == (0,):
                    models[0].step(first, 0)

            refused = threading.Event()
            in_threads(2, run)
    assert_one_history([model.state_dict() for model in models])


def test_state_dict_carries_the_history(together):
    def train(index, manager):
        manager.start_quorum()
        manager.should_commit()
        return manager.state_dict()

    def resume(index, manager):
        manager.load_state_dict(saved[index])
        loads = []
        manager.set_state_dict_fns(loads.append, dict)
        manager.start_quorum()
        manager.should_commit()
        return len(loads)

    saved = together(2, train)
    assert saved[0] == saved[1] and (saved[0]["step"], saved[0]["batches_committed"]) == (1, 2)
    assert together(2, resume, init_sync=True) == [0, 0]
    saved[1] = together(1, train)[0]
    assert together(2, resume) == [0, 1]
    saved = [{"step": 1, "batches_committed": 2}] * 2
    assert together(2, resume) == [0, 0]
    assert together(2, resume, init_sync=True) == [0, 1]


@pytest.mark.parametrize("state", [{}, {"step": 1}, {"step": -1, "batches_committed": 0}])
def test_a_bad_state_dict_changes_nothing(alone, state):
    before = alone.state_dict()
    with pytest.raises(ValueError, match="needs"):
        alone.load_state_dict(state)
    assert alone.state_dict() == before


def test_the_quorum_timeout_says_what_was_missing_and_is_retried(new_lighthouse):
    options = {"quorum_timeout": seconds(0.3), "quorum_retries": 2}
    with ftrt.Manager(lighthouse_addr=new_lighthouse(2), **options) as manager:
        began = time.monotonic()
        with pytest.raises(TimeoutError, match="1 alive, and min_replicas is 2"):
            manager.start_quorum()
        assert time.monotonic() - began >= 0.8


def test_a_calls_timeout_is_a_deadline_and_the_step_can_be_retried(together):
    def body(index, manager):
        manager.start_quorum()
        manager.should_commit()
        if index == 0:
            manager.start_quorum()
            with pytest.raises(TimeoutError):
                manager.should_commit(timeout=seconds(0.2))
            gave_up.set()
        gave_up.wait()
        while manager.current_step() < 2:
            manager.start_quorum()
            manager.allreduce(torch.ones(1))
            manager.should_commit()
        return manager.num_participants()

    gave_up = threading.Event()
    assert together(2, body) == [2, 2]


def test_ranks_vote_together(new_lighthouse, free_port):
    options = {"lighthouse_addr": new_lighthouse(), "store_addr": "127.0.0.1"}
    options |= {"store_port": free_port(), "port": free_port(), "world_size": 2}

    def run(rank):
        with ftrt.Manager(rank=rank, heartbeat_interval=seconds(0.02), **options) as manager:
            verdicts = []
            for failing in (None, 0, None, 1, None):
                manager.start_quorum()
                if rank == failing:
                    manager.report_error(OSError())
                verdicts.append(manager.should_commit())
                if rank == 0 and len(verdicts) == 1:
                    socket.create_connection(("127.0.0.1", options["port"])).close()
            return verdicts, manager.state_dict()

    first, second = in_threads(2, run)
    assert first == second and first[0] == [True, False, True, False, True]


def test_rank_0_that_is_done_at_once_waits_for_the_others_to_find_it(new_lighthouse, free_port):
    options = {"lighthouse_addr": new_lighthouse(), "store_addr": "127.0.0.1", "world_size": 2}
    options |= {"store_port": free_port(), "connect_timeout": seconds(5)}
    first = ftrt.Manager(rank=0, **options)
    leaving = threading.Thread(target=first.shutdown)
    leaving.start()
    leaving.join(0.3)
    assert leaving.is_alive()
    ftrt.Manager(rank=1, **options).shutdown()
    leaving.join()


def test_replicas_of_different_shapes_are_refused(new_lighthouse):
    options = {"lighthouse_addr": new_lighthouse()}
    spares = ftrt.WorldSizeMode.FIXED_WITH_SPARES
    with ftrt.Manager(**options) as first:
        first.start_quorum()
        with ftrt.Manager(world_size_mode=spares, **options) as second:
            with pytest.raises(RuntimeError, match="same shape"):
                second.start_quorum()
            assert first.should_commit()


def listening_hosts():
    connections = psutil.Process().net_connections()
    return {(c.laddr.ip, c.laddr.port) for c in connections if c.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(
    ("bind", "hostname", "expected"),
    [
        ("127.0.0.1:0", None, "127.0.0.1"),
        ("127.0.0.1:0", "127.0.0.2", "127.0.0.2"),
        ("[::1]:0", None, "::1"),
    ],
)
def test_it_listens_only_where_it_must(together, new_lighthouse, bind, hostname, expected):
    address, before = new_lighthouse(2, bind), listening_hosts()

    def body(index, manager):
        return with_model(1)(index, manager) | {"hosts": listening_hosts() - before}

    states = together(2, body, address=address, init_sync=True, hostname=hostname)
    assert_one_history(states)
    assert {host for host, _ in states[0]["hosts"]} == {expected}


@pytest.mark.parametrize("prefix", ["FTRT", "TORCHFT"])
@pytest.mark.parametrize("scheme", ["", "http://", " tcp://"])
def test_variables(new_lighthouse, monkeypatch, prefix, scheme):
    monkeypatch.setenv(f"{prefix}_LIGHTHOUSE", new_lighthouse(2).replace("tcp://", scheme))
    monkeypatch.setenv(f"{prefix}_QUORUM_TIMEOUT_SEC", "0.1")
    monkeypatch.setenv(f"{prefix}_TIMEOUT_SEC", "")
    monkeypatch.setenv(f"{prefix}_QUORUM_RETRIES", "0.0")
    with ftrt.Manager() as manager, pytest.raises(TimeoutError, match="min_replicas is 2"):
        manager.start_quorum()


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({}, {"TORCHFT_TIMEOUT_SEC": "soon"}, "TORCHFT_TIMEOUT_SEC"),
        ({}, {"FTRT_MANAGER_PORT": "70000"}, "FTRT_MANAGER_PORT"),
        ({}, {"REPLICA_GROUP_ID": "1"}, "no lighthouse is named"),
        ({"lighthouse_addr": "nowhere"}, {}, "FTRT_LIGHTHOUSE must be HOST:PORT"),
        ({"hostname": "a..b"}, {}, "hostname or FTRT_HOST"),
        ({"world_size": 2, "rank": 0}, {}, "MASTER_ADDR"),
        ({"world_size": 2, "rank": 2}, {}, "rank"),
        ({"timeout": seconds(0)}, {}, "timeout must be"),
        ({"min_replica_size": 0}, {}, "min_replica_size"),
        ({"state": {"count": 3}}, {}, r"state\['count'\]"),
        ({"state_dict": dict}, {}, "both load_state_dict and state_dict"),
    ],
)
def test_bad_settings_name_their_cause(monkeypatch, options, env, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        ftrt.Manager(**options)


def test_a_wrong_address_and_a_taken_port_name_the_address_and_the_option(free_port):
    port = free_port()
    with pytest.raises(TimeoutError, match=f"127.0.0.1:{port}.*FTRT_LIGHTHOUSE"):
        ftrt.Manager(lighthouse_addr=f"127.0.0.1:{port}", connect_timeout=seconds(0.2))
    with socket.create_server(("127.0.0.1", port)):  # noqa: SIM117
        with pytest.raises(ValueError, match=f"{port}.*FTRT_MANAGER_PORT"):
            ftrt.Manager(port=port)


def test_a_secret_admits_only_its_holders(together, new_lighthouse, monkeypatch):
    monkeypatch.setenv("FTRT_SECRET", "right")
    address = new_lighthouse(2)
    assert_one_history(together(2, with_model(2), address=address, init_sync=True))
    for secret in ("wrong", ""):
        monkeypatch.setenv("FTRT_SECRET", secret)
        with pytest.raises(ConnectionError, match="FTRT_SECRET"):
            ftrt.Manager(lighthouse_addr=address)
