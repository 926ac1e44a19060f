"""Every setting that is too large, negative, NaN or empty is refused at once, by its name."""

import argparse
import importlib
import logging
import math
import re
from datetime import timedelta

import numpy as np
import pytest
import torch

import ftrt
from ftrt.ckpt import HTTPTransport, PGTransport
from ftrt.comm import ParameterServer, ProcessGroupDummy, ProcessGroupWrapper
from ftrt.coord import LighthouseClient, LighthouseServer, ManagerServer
from ftrt.launch import cli

BAD = [10**400, 1e300, -1, math.nan, ""]
BAD_TEXT = ["1e300", "9" * 400, "inf", "-1", "nan"]
MAY_BE_EMPTY = ["port", "store_port", "lighthouse_addr", "hostname", "store_addr"]
SECOND = timedelta(seconds=1)


class Server(ParameterServer):
    new_process_group = forward = None


def diloco(manager, **settings):
    net = torch.nn.Linear(2, 2)
    inner, outer = (torch.optim.SGD(net.parameters()) for _ in range(2))
    return ftrt.DiLoCo(manager, [net], inner, outer, **{"sync_every": 4} | settings)


def local_sgd(manager, **settings):
    net = torch.nn.Linear(2, 2)
    return ftrt.LocalSGD(manager, net, torch.optim.SGD(net.parameters()), **settings)


def manager_server(_, **settings):
    good = {"world_size": 1, "quorum_retries": 0, "hostname": "127.0.0.1", "bind": "127.0.0.1:0"}
    times = {"heartbeat_interval": SECOND, "connect_timeout": SECOND}
    return ManagerServer("a", "127.0.0.1:0", store_addr="", **good | times | settings)


def making(kind, *args, **good):
    return lambda _, **settings: kind(*args, **good | settings)


def wrapping(kind, *args, **good):
    return lambda manager, **settings: kind(manager, *args, **good | settings)


SAMPLER = {"replica_rank": 0, "num_replica_groups": 2, "group_rank": 0, "num_replicas": 2}
ARGUMENTS = {
    "Manager": (
        making(ftrt.Manager),
        "min_replica_size timeout quorum_timeout connect_timeout heartbeat_interval rank "
        "world_size port store_port max_retries quorum_retries audit_every lighthouse_addr "
        "hostname store_addr",
    ),
    "start_quorum": (wrapping(ftrt.Manager.start_quorum), "timeout"),
    "should_commit": (wrapping(ftrt.Manager.should_commit), "timeout"),
    "wrap_future": (wrapping(ftrt.Manager.wrap_future, torch.futures.Future(), 0), "timeout"),
    "Checkpointer": (wrapping(ftrt.Checkpointer, directory=".", every=1), "every keep"),
    "ElasticLoader": (
        wrapping(ftrt.ElasticLoader, [1], batch_size=1, batches_per_step=1, num_workers=1),
        "batch_size batches_per_step epochs num_workers prefetch_factor timeout",
    ),
    "evaluate": (
        wrapping(ftrt.evaluate, [1], batch_size=1, fn=lambda batch: {}, num_workers=1),
        "batch_size num_workers prefetch_factor timeout",
    ),
    "DistributedSampler": (making(ftrt.DistributedSampler, [1], **SAMPLER), " ".join(SAMPLER)),
    "DDP": (wrapping(ftrt.DistributedDataParallel, torch.nn.Linear(2, 2)), "bucket_cap_mb"),
    "DiLoCo": (diloco, "sync_every bucket_cap_mb fragment_sync_delay fragment_update_alpha"),
    "LocalSGD": (local_sgd, "sync_every"),
    "Gloo": (making(ftrt.ProcessGroupGloo), "timeout"),
    "BabyGloo": (making(ftrt.ProcessGroupBabyGloo), "timeout"),
    "NCCL": (making(ftrt.ProcessGroupNCCL), "timeout"),
    "Wrapper": (making(ProcessGroupWrapper), "timeout"),
    "Dummy": (making(ProcessGroupDummy, rank=0, world=1), "rank world"),
    "HTTPTransport": (making(HTTPTransport), "timeout num_chunks"),
    "PGTransport": (making(PGTransport, None), "timeout"),
    "ParameterServer": (making(Server, port=0), "port store_port"),
    "LighthouseServer": (
        making(LighthouseServer, bind="127.0.0.1:0", min_replicas=1),
        "bind min_replicas join_timeout_ms quorum_tick_ms heartbeat_timeout_ms",
    ),
    "ManagerServer": (manager_server, "world_size quorum_retries hostname bind"),
}


@pytest.fixture(autouse=True)
def own_log_handlers(monkeypatch):
    """A command adds one, which must not outlive the output that this test captures."""
    monkeypatch.setattr(logging.getLogger("ftrt"), "handlers", [])


@pytest.fixture
def manager(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ftrt.Manager(state={}) as made:
        yield made


@pytest.mark.parametrize("owner", ARGUMENTS)
def test_arguments(manager, owner):
    make, names = ARGUMENTS[owner]
    for name in names.split():
        for value in BAD:
            if owner == "Manager" and name in MAY_BE_EMPTY and value == "":
                continue
            with pytest.raises(ValueError, match=rf"^{name}\b.* must be "):
                make(manager, **{name: value})
                pytest.fail(f"{name}={value!r} was accepted")


def test_empty_addresses_are_left_out_as_in_the_first_release(caplog):
    with ftrt.Manager(state={}, **dict.fromkeys(MAY_BE_EMPTY, "")) as manager:
        manager.start_quorum()
        assert manager.should_commit()
    assert {f"{name} is empty, and is ignored" for name in MAY_BE_EMPTY} <= set(caplog.messages)


def test_empty_flags_are_left_out_as_in_the_first_release(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["lighthouse", "bind", "dashboard", "workspace-dir", "partition", "qos", "time", "mem"]
    command = ["--dry-run", "--gpus-per-node=0", "--no-python", "true"]
    assert cli.main(["slurm", *(f"--{flag}=" for flag in flags), *command]) == 0
    out, err = capfd.readouterr()
    assert re.findall(r"warning: --(\S+) is empty", err) == flags
    assert f"--chdir={tmp_path} " in out and "--partition" not in out


@pytest.mark.parametrize("seed", [10**400, math.nan, math.inf, 0.5, ""])
def test_seeds(manager, seed):
    with pytest.raises(ValueError, match=r"^seed must be"):
        ftrt.ElasticLoader(manager, [1], 1, 1, seed=seed)
    with pytest.raises(ValueError, match=r"^seed must be"):
        ftrt.DistributedSampler([1], 0, 1, seed=seed)


def both_spellings(*endings):
    return [f"{prefix}_{ending}" for prefix in ("FTRT", "TORCHFT") for ending in endings]


ALSO_IN_LAUNCHERS = both_spellings(
    "TIMEOUT_SEC", "QUORUM_TIMEOUT_SEC", "CONNECT_TIMEOUT_SEC", "QUORUM_RETRIES", "MANAGER_PORT"
) + both_spellings("USE_OTEL", "USE_BUCKETIZATION", "TRIGGER_FR_ON_ABORT")
ALSO_IN_LAUNCHERS += ["FTRT_GRACE_SEC", "FTRT_HANG_AFTER_SEC"]


@pytest.mark.parametrize(
    "name",
    [*ALSO_IN_LAUNCHERS, "WORLD_SIZE", "MASTER_PORT", "FTRT_REPLICAS", "NUM_REPLICA_GROUPS"],
)
def test_variables(monkeypatch, capsys, name):
    monkeypatch.setenv("PATH", "")  # so that a value which slips through reaches no cluster
    for value in BAD_TEXT:
        monkeypatch.setenv(name, value)
        with pytest.raises(ValueError, match=f"^{name} must be"):
            ftrt.Manager().shutdown()
        for command in ("run", "slurm") if name in ALSO_IN_LAUNCHERS else ():
            assert cli.main([command, __file__]) == 2
            assert f"{name} must be" in capsys.readouterr().err


def test_a_long_job_name_is_refused_by_the_launcher_too(monkeypatch, capsys):
    monkeypatch.setenv("FTRT_JOB", "x" * 1025)
    with pytest.raises(ValueError, match=r"^FTRT_JOB must be .* 1024 characters"):
        ftrt.Manager()
    assert cli.main(["run", "--no-python", "true"]) == 2
    assert "FTRT_JOB must be" in capsys.readouterr().err


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_flags(capsys, command):
    """It finds them itself, so a new flag is held to the rule too."""
    parser = argparse.ArgumentParser()
    importlib.import_module(cli._COMMANDS[command][0]).add_arguments(parser)
    flags = [action for action in parser._actions if action.option_strings and action.nargs is None]
    assert flags
    for action in flags:
        if type(action) is not argparse._StoreAction:  # it may be empty, or takes a list
            continue
        flag, values = action.option_strings[0], ["", " "]
        if action.metavar in ("N", "M", "K", "G", "I", "S", "MS"):
            values += ["nan", "inf", "9" * 400] + ["1e300", "-1"] * ("seed" not in flag)
        for value in values:
            with pytest.raises(SystemExit, match="2"):
                cli.main([command, f"{flag}={value}"])
            (line,) = capsys.readouterr().err.splitlines()
            assert re.search(rf"argument {flag}\b.*: must be", line), (value, line)


def test_whole_numbers_may_be_floats_or_numpys_everywhere(manager):
    loader = ftrt.ElasticLoader(manager, range(100), 1e1, np.int8(2), epochs=2.0, seed=-(2**70))
    assert len(loader) == 10 and type(loader.batch_size) is int
    assert len(ftrt.DistributedSampler(range(100), 1.0, 2.0, 0.0, 2.0)) == 25


def train_with_the_longest_times(index, address):
    times = ("timeout", "quorum_timeout", "connect_timeout", "heartbeat_interval")
    net = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(net.weight, index)
    with ftrt.Manager(
        state={"model": net},
        lighthouse_addr=address,
        replica_id=str(index),
        quorum_retries=2**63 - 1,
        **dict.fromkeys(times, timedelta.max),
    ) as manager:
        manager.start_quorum(timeout=math.inf)
        manager.allreduce(total := torch.tensor([2.0 * index])).wait()
        assert manager.should_commit(timeout=timedelta.max)
    return total.item(), net.weight.tolist()


def test_the_longest_times_that_are_accepted_also_work(processes):
    lighthouse = LighthouseServer("127.0.0.1:0", 2, math.inf, 2**64 - 1, 2**64 - 1)
    try:
        address = lighthouse.address()
        LighthouseClient(address, timedelta.max)
        envs = [{}, {"FTRT_TIMEOUT_SEC": "8e13", "FTRT_QUORUM_TIMEOUT_SEC": "8e13"}]
        replicas = [
            processes.start(train_with_the_longest_times, index, address, env=env)
            for index, env in enumerate(envs)
        ]
        first, second = (replica.result() for replica in replicas)
    finally:
        lighthouse.shutdown()
    assert first == second and first[0] == 1
