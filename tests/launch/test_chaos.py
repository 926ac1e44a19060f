"""`ftrt chaos` and `ftrt status`, against replicas in real processes."""

import json
import random
import re
import time

import pytest

from ftrt.coord import LighthouseServer
from ftrt.launch.chaos import Chaos
from ftrt.launch.chaos_target import SlurmTarget
from ftrt.launch.slurm.commands import Slurm
from ftrt.launch.slurm.record import FORMAT, Record, RecordFile
from ftrt.launch.supervisor import Ledger
from tests.launch.scripts import holders
from tests.support.processes import tell
from tests.support.waiting import wait_until


def train(name):
    import torch

    import ftrt

    with ftrt.Manager(state={"model": torch.nn.Linear(1, 1)}, replica_id=name) as manager:
        tell("connected")
        while True:
            manager.start_quorum()
            manager.allreduce(torch.ones(1)).wait()
            manager.should_commit()
            time.sleep(0.01)


@pytest.fixture
def address():
    server = LighthouseServer("127.0.0.1:0", 1)
    yield server.address()
    server.shutdown()


@pytest.fixture
def start(address, processes):
    def start_replicas(*names, job="ours"):
        before = len(holders(address))
        env = {"FTRT_LIGHTHOUSE": address, "FTRT_JOB": job}
        children = {name: processes.start(train, name, env=env) for name in names}
        for child in children.values():
            child.hear()  # raises what went wrong in it
        wait_until(lambda: len(holders(address)) == before + len(names))
        return children

    return start_replicas


def living(children):
    return {name for name, child in children.items() if child.process.is_alive()}


def test_status_shows_each_replica_and_its_name_as_text(ftrt, address, start):
    start("plain", "red\x1b[31m\nname")
    table = ftrt("status", "--lighthouse", address).ends_with(0).stdout
    assert re.search(r"^plain +training +[1-9]", table, re.MULTILINE), table
    assert "red\\x1b[31m\\nname" in table and "\x1b" not in table
    assert "Waiting for" not in table or "so far" in table or "\nTraining: " not in table
    listed = ftrt("status", "--json", env={"TORCHFT_LIGHTHOUSE": address}).ends_with(0).stdout
    replicas = json.loads(listed)["replicas"]
    assert [r["replica_id"] for r in replicas] == ["plain", "red\x1b[31m\nname"]
    assert all(r["state"] == "training" and r["step"] > 0 for r in replicas)


def test_kill_one_reports_the_cost_and_the_return(ftrt, address, start):
    children = start("a", "b", "c")
    chaos = ftrt("chaos", "kill-one", "--lighthouse", address, "--wait-secs", 60)
    (victim,) = chaos.expect(r"killed (\w) at step")
    wait_until(lambda: living(children) == children.keys() - {victim})
    wait_until(lambda: victim not in holders(address))
    step = max(holders(address).values())
    wait_until(lambda: max(holders(address).values()) > step + 20)
    start(victim)
    chaos.ends_with(0).expect(rf"cost of {victim}: the longest wait .*; back after")


def test_the_last_up_to_date_replica_is_spared_unless_told_otherwise(ftrt, address, start):
    children = start("a", "b", "c")
    flags = ["--lighthouse", address, "--wait-secs", 0.2]
    (spared,) = ftrt("chaos", "kill-all", *flags).ends_with(0).expect(r"spared (\w) ")
    wait_until(lambda: living(children) == set(holders(address)) == {spared})
    assert "--include-last" in ftrt("chaos", "kill-one", *flags).ends_with(1).stderr
    assert living(children) == {spared}
    ftrt("chaos", "kill-all", "--include-last", *flags).ends_with(0)
    wait_until(lambda: not living(children))


def test_a_seeded_loop_repeats_its_victims_and_touches_only_its_job(ftrt, address, start):
    loop = ["chaos", "kill-loop", "--mtbf-secs", 0.05, "--num-failures", 2, "--seed", 5]
    loop += ["--lighthouse", address]
    children = start("a", "b", "c", "d")
    ftrt("chaos", "kill-all", "--lighthouse", address, "--job", "theirs").ends_with(1)
    assert living(children) == children.keys()
    orders = []
    for _ in range(2):
        chaos = ftrt(*loop, "--job", "ours", "--wait-secs", 1).ends_with(0)
        orders.append(chaos.expect(r"killed (\w+) at", 2))
        wait_until(lambda: len(holders(address)) == 2)
        assert children.keys() - holders(address).keys() == set(orders[-1])
        children |= start(*orders[-1])
    assert orders[0] == orders[1]


@pytest.mark.parametrize("names", [("replica_0", "replica_1"), ("a", "b")])
def test_a_slurm_job_that_is_ending_does_not_count_as_a_survivor(
    address, start, tmp_path, monkeypatch, names
):
    start(*names)
    states, cancelled = ["COMPLETING", "RUNNING"], []

    def slurm(self, program, *words):
        cancelled.extend(words if program == "scancel" else ())
        return [f"{i} {state} tag-{i}.0 None" for i, state in enumerate(states)]

    monkeypatch.setattr(Slurm, "call", slurm)
    file = RecordFile(tmp_path, "name")
    with file.locked():
        file.save(Record(FORMAT, "tag", [], Ledger("ours", {}), address))
    target = SlurmTarget(tmp_path, None)
    chaos = Chaos(target, print, random.Random(0), wait_s=0)
    assert not chaos.kill_one(target.look()) and not chaos.kill_all(target.look())
    assert not cancelled
    states[0] = "RUNNING"
    assert chaos.kill_one(target.look())
    assert cancelled in (["--signal=KILL", f"{job}.0", job] for job in "01")
