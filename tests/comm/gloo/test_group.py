"""What ProcessGroupGloo has to make up for in Gloo, and its life in a process."""

import contextlib
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from ftrt.ckpt import PGTransport
from ftrt.comm import ProcessGroupGloo, ProcessGroupWrapper
from ftrt.comm.store import connect_store, serve_store
from ftrt.errors import ConfigError
from tests.comm.groups import Ranks
from tests.support.processes import listen, tell
from tests.support.waiting import in_threads, wait_until


@pytest.fixture
def ranks():
    with Ranks() as ranks:
        yield ranks


@pytest.mark.parametrize("name", ["allreduce", "alltoall", "send"])
def test_an_abort_in_the_middle_of_a_payload_reaches_all_and_nothing_writes_later(ranks, name):
    """Gloo itself leaves such an operation asleep until its timeout."""
    size = 2 if name == "send" else 3
    for pg in ranks.groups:
        pg.set_timeout(timedelta(seconds=600))
    outputs = torch.zeros(size, 4, 3_000_000)
    source = torch.ones(3_000_000)

    def start(pg, rank, output):
        if name == "send":
            return pg.send([source], 1, 0) if rank == 0 else pg.recv([output], 0, 0)
        if name == "alltoall":
            return pg.alltoall_base(output, source, [], [])
        return pg.allreduce([output.fill_(1)])

    def run(pg, rank):
        with pytest.raises(RuntimeError):
            while True:
                works = [start(pg, rank, output) for output in outputs[rank]]
                if rank == 0:
                    time.sleep(delay)
                    pg.abort()
                for work in works:
                    work.wait()
        outputs[rank].fill_(-1)

    for delay in (0.001, 0.004, 0.01):  # noqa: B007
        ranks.configure(size).run(run)
        ranks.configure().check_sum()
        assert outputs.max() == -1


def test_what_queues_behind_sleeping_operations_does_not_write_when_they_wake():
    with Ranks(count=2) as ranks:
        outputs = torch.zeros(2, 6, 2_000_000)

        def run(pg, rank):
            pg.set_timeout(timedelta(seconds=0.2))
            for output in outputs[rank]:
                pg.alltoall_base(output, source, [], [])
            time.sleep(0.003)
            pg.abort()
            outputs[rank].fill_(-1)

        source = torch.ones(2_000_000)
        before = set(threading.enumerate())
        ranks.configure().run(run)
    wait_until(lambda: not set(threading.enumerate()) - before, what="the groups to close")
    assert outputs.max() == -1


def test_a_collective_may_take_longer_than_dialling_may(ranks):
    for pg in ranks.groups:
        pg.set_timeout(timedelta(seconds=5))  # one second for dialling
    first, second, _ = ranks.configure(2).groups
    works = [first.allreduce([torch.ones(1)]), first.recv([torch.empty(1)], 1, 0)]
    with pytest.raises(TimeoutError, match="still running"):
        works[1].wait(1.3)
    second.send([torch.ones(1)], 0, 0).wait()
    second.allreduce([torch.ones(1)]).wait()
    assert [work.result()[0].item() for work in works] == [2, 1]


def test_the_timeout_in_a_collectives_options_is_honoured(ranks):
    options = torch.distributed.BarrierOptions()
    options.timeout = timedelta(seconds=0.1)
    with pytest.raises(TimeoutError):
        ranks.configure().groups[0].barrier(options).wait()


def test_pytorchs_ddp_and_its_hooks_run_on_it(ranks):
    def gradient(pg, rank):
        model = torch.nn.Linear(2, 1, bias=False)
        ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=pg, init_sync=False)
        if hook is not None:
            ddp.register_comm_hook(pg, hook)
        ddp(torch.tensor([3.0 * rank, 3.0])).backward()
        return model.weight.grad.tolist()

    ranks.configure()
    for hook in (None, default_hooks.allreduce_hook):  # noqa: B007
        assert ranks.run(gradient) == [[[3.0, 3.0]]] * 3


def _host_store():
    _store, address = serve_store("127.0.0.1")
    tell(address)
    listen()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_lost_store_is_named_quietly_and_does_not_hold_up_an_abort(processes, capfd, how):
    host = processes.start(_host_store)
    address = host.hear()
    host.signal(how)
    if how == signal.SIGKILL:
        host.process.join()
    else:
        wait_until(lambda: psutil.Process(host.pid).status() == psutil.STATUS_STOPPED)
    pg = ProcessGroupGloo(0.1)
    with pytest.raises(TimeoutError, match=address):
        pg.configure(f"{address}/a", "r", 0, 2)
    with pytest.raises(TimeoutError, match=address):
        connect_store(address, 0.05)
    pg.set_timeout(timedelta(seconds=600))
    with ThreadPoolExecutor() as pool:
        configuring = pool.submit(pg.configure, f"{address}/b", "r", 0, 2)
        wait_until(lambda: pg.abort() or configuring.done())
    assert "aborted" in str(configuring.exception())
    assert capfd.readouterr().err == ""


def test_a_latecomer_learns_at_once_that_a_rank_gave_up(ranks):
    address = ranks.fresh_address()
    ranks.groups[0].set_timeout(timedelta(seconds=0.3))
    with pytest.raises(TimeoutError):
        ranks.groups[0].configure(address, "r0", 0, 2)
    wait_until(lambda: ranks.store.get("0/ftrt/0/0") == b"gave up")
    with pytest.raises(RuntimeError, match="rank 0 gave up"):
        ranks.groups[1].configure(address, "r1", 1, 2)


def test_a_rendezvous_leaves_no_keys_behind(ranks):
    before = ranks.store.num_keys()
    ranks.configure().configure()
    assert ranks.store.num_keys() == before


def _join(address):
    ProcessGroupGloo().configure(address, "r1", 1, 2)


def test_a_rank_with_another_secret_is_refused(ranks, processes):
    address = ranks.fresh_address()
    processes.start(_join, address, env={"FTRT_SECRET": "other"})
    with pytest.raises(RuntimeError, match="FTRT_SECRET"):
        ranks.groups[0].configure(address, "r0", 0, 2)


def _listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}


@pytest.mark.parametrize(
    ("variables", "host", "expected"),
    [
        ({}, None, "127.0.0.1"),
        ({"FTRT_HOST": "127.0.0.2"}, None, "127.0.0.2"),
        ({"FTRT_HOST": "127.0.0.2"}, "127.0.0.3", "127.0.0.3"),
        ({"GLOO_SOCKET_IFNAME": "lo,lo"}, "127.0.0.3", "127.0.0.1"),
    ],
)
def test_where_it_listens(ranks, monkeypatch, variables, host, expected):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for pg in ranks.groups if host else []:
        pg.set_host(host)
    before = _listening()
    ranks.configure().check_sum()
    assert {address.ip for address in _listening() - before} == {expected}
    stuck = [ranks.groups[0].barrier() for _ in range(2)]  # one on each interface
    ranks.groups[0].abort()
    for work in stuck:
        with pytest.raises(RuntimeError, match="aborted"):
            work.wait()


@pytest.mark.parametrize("interfaces", ["", "lo"])
@pytest.mark.parametrize(("with_transport", "connections"), [(0, 1), (1, 1), (2, 1), (3, 2)])
def test_a_second_connection_is_opened_if_every_rank_has_a_transport(
    ranks, monkeypatch, interfaces, with_transport, connections
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interfaces)
    for pg in ranks.groups[:with_transport]:
        PGTransport(ProcessGroupWrapper(pg=pg))
    before = _listening()
    ranks.configure()
    for _ in range(2):  # collectives take the connections in turn
        ranks.check_sum()
    ports = _listening() - before
    accepted = [c for c in psutil.Process().net_connections() if c.raddr and c.laddr in ports]
    assert len(accepted) == 3 * connections  # for three pairs


def test_a_store_listens_only_on_its_host():
    before = _listening()
    _store, address = serve_store("127.0.0.2")
    assert [f"{new.ip}:{new.port}" for new in _listening() - before] == [address]
    connect_store(f"{address}/a", 30).set("key", "value")
    assert connect_store(f"tcp://{address}", 30).get("a/key") == b"value"
    with pytest.raises(ConfigError, match="store_port"):
        serve_store("127.0.0.2", int(address.split(":")[1]))


def test_ipv6(ranks):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")
    ranks.store, ranks.address = serve_store("::1")
    ranks.configure().check_sum()


def test_bad_input_names_its_cause(monkeypatch):
    pg = ProcessGroupGloo()
    with pytest.raises(RuntimeError, match=r"call configure\(\)"):
        pg.barrier()
    with pytest.raises(ConfigError, match="store_addr"):
        pg.configure("localhost/prefix", "r", 0, 1)
    with pytest.raises(ConfigError, match="rank 2"):
        pg.configure("localhost:1/prefix", "r", 2, 2)
    with pytest.raises(ConfigError, match="timeout"):
        ProcessGroupGloo(timedelta(0))
    pg.configure("localhost:1/prefix", "r", 0, 1)
    with pytest.raises(ValueError, match="not another rank"):
        pg.send([torch.ones(1)], 0, 0).wait()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    with pytest.raises(ConfigError, match=r"GLOO_SOCKET_IFNAME.*nosuch0"):
        pg.configure("localhost:1/prefix", "r", 0, 1)


def test_flight_recorder_dumps_are_kept_per_quorum(ranks, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "trace"))
    for quorum_id, wanted in [(5, ""), (6, "true"), (7, "false")]:
        monkeypatch.setenv("FTRT_TRIGGER_FR_ON_ABORT", wanted)
        pg = ranks.configure(quorum_id=quorum_id, global_ranks=[1, 3, 5]).groups[1]
        pg.allreduce([torch.ones(quorum_id)])
        pg.abort()
    dumps = sorted(tmp_path.glob("*/*"))
    assert dumps == [tmp_path / f"trace_quorum_{n}" / "rank_3" for n in (5, 6)]
    assert pickle.loads(dumps[1].read_bytes())["entries"][-1]["input_sizes"] == [[6]]


def _churn():
    """Descriptors, threads and resident memory after 100 reconfigurations, and after 300."""
    process, readings = psutil.Process(), []
    idle, connected = process.num_threads(), threading.Barrier(2)
    with Ranks(count=2) as ranks:
        addresses = [ranks.fresh_address() for _ in range(300)]

        def churn(pg, rank):
            for index, address in enumerate(batch):
                pg.configure(address, f"r{rank}", rank, 2)
                connected.wait(60)  # or the abort could fail the peer's configure
                with contextlib.suppress(RuntimeError):
                    if index % 3 == 1 and rank == 0:
                        pg.abort()
                    pg.allreduce([torch.ones(10_000)]).wait()
                    assert index % 3 != 1

        for batch in (addresses[:100], addresses[100:]):  # noqa: B007
            ranks.run(churn)
            wait_until(lambda: process.num_threads() <= idle + 10, what="threads to end")
            readings.append((process.num_fds(), process.memory_info().rss))
    return readings


def test_resources_level_off(processes):
    (descriptors, memory), (descriptors_later, memory_later) = processes.start(_churn).result()
    assert descriptors_later <= descriptors + 8
    assert memory_later - memory < 8 << 20


def test_a_dropped_group_closes_itself():
    before = set(threading.enumerate())
    _store, address = serve_store("127.0.0.1")
    in_threads(2, lambda rank: ProcessGroupGloo().configure(f"{address}/a", "r", rank, 2))
    gc.collect()
    wait_until(lambda: not set(threading.enumerate()) - before, what="the groups to close")


def _wait_for_ctrl_c(name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Ranks(count=2) as ranks:
        pg = ranks.configure().groups[0]
        pg.set_timeout(timedelta(seconds=600))
        wait = {
            "barrier": lambda: pg.barrier().wait,
            "recv": lambda: pg.recv([torch.empty(1)], 1, 0).wait,
            "configure": lambda: lambda: pg.configure(ranks.fresh_address(), "r", 0, 2),
        }[name]()
        threading.Timer(0.1, psutil.Process().send_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            wait()


@pytest.mark.parametrize("name", ["barrier", "recv", "configure"])
def test_ctrl_c_interrupts(processes, name):
    processes.start(_wait_for_ctrl_c, name).result(30)


_EXITS_WITH_WORK_IN_FLIGHT = """
import threading, torch, ftrt
from tests.comm.groups import Ranks
torch.freed_late = ftrt.ProcessGroupGloo()
ranks = Ranks().configure()
first, _, third = ranks.groups
first.allreduce([torch.ones(1)]).get_future().then(lambda future: None)
first.recv([torch.ones(1)], 1, 0).get_future()
def configure():
    try:
        third.configure(ranks.fresh_address(), "r", 0, 2)
    except RuntimeError:
        pass
threading.Thread(target=configure, daemon=True).start()
"""


def test_the_interpreter_exits_cleanly_without_shutdown(pytestconfig):
    command = [sys.executable, "-c", _EXITS_WITH_WORK_IN_FLIGHT]
    ended = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, timeout=50)
    assert (ended.returncode, ended.stderr) == (0, b"")


def policies_by_thread_name():
    policies = {}
    for thread in Path("/proc/self/task").iterdir():
        name = (thread / "comm").read_text().strip()
        policies.setdefault(name, set()).add(os.sched_getscheduler(int(thread.name)))
    return policies


def policies_after_configuring(policy):
    os.sched_setscheduler(0, policy, os.sched_param(0))
    pg = ProcessGroupGloo()
    pg.configure("127.0.0.1:1/unused", "alone", 0, 1)
    policies = policies_by_thread_name()
    pg.shutdown()
    return policies.pop("gloo_tcp_loop"), set().union(*policies.values())


@pytest.mark.parametrize(
    ("policy", "of_the_loop"), [(os.SCHED_OTHER, os.SCHED_BATCH), (os.SCHED_IDLE, os.SCHED_IDLE)]
)
def test_only_the_socket_loop_is_made_patient_and_a_users_policy_stays(
    processes, policy, of_the_loop
):
    result = processes.start(policies_after_configuring, policy).result()
    assert result == ({of_the_loop}, {policy})
