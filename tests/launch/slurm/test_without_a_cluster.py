"""What `ftrt slurm` stores, and what it asks of stand-ins for Slurm's commands."""

import itertools
import os
import signal

import pytest

from ftrt.launch import cli
from ftrt.launch.slurm import pace
from ftrt.launch.slurm.record import RecordFile

RELEASED_RECORD = (
    '{"format":1,"tag":"train-0a1b2c3d","request":["\'2 x 1 x 1\'","None","\'/w/train.py\'"],'
    '"ledger":{"name":"train-0a1b2c3d","slots":{"0":{"state":"running","attempts":1,"restarts":0,'
    '"fruitless":0,"due_at":0.0,"step":0,"failure":"","failure_after_leaving":null},"1":{"state":'
    '"due","attempts":1,"restarts":1,"fruitless":1,"due_at":0.0,"step":0,"failure":"exited with '
    'status 3","failure_after_leaving":null}},"generation":0,"step":7,"record_step":7,'
    '"failed_in_generation":true,"last_failure_code":3,"failure_after_end":[1,3,"exited with '
    'status 3",false,false,false]},"lighthouse":"tcp://127.0.0.1:4000"}'
)


def test_the_first_releases_record_opens(tmp_path):
    (tmp_path / "ftrt-slurm").mkdir()
    (tmp_path / "ftrt-slurm" / "train.json").write_text(RELEASED_RECORD)
    record = RecordFile(tmp_path, "train").load()
    assert (record.ledger.step, record.ledger.failure_after_end.code) == (7, 3)
    assert (record.cluster, record.excluded) == ("", [])


def test_a_quiet_job_asks_ever_less_and_a_sign_makes_it_ask_again(monkeypatch):
    asking, asked = pace.Pace(2), []
    for now in range(260):
        monkeypatch.setattr(pace.time, "monotonic", lambda now=now: now)
        if asking.is_due("a replica is gone" if now >= 250 else "all is well"):
            asked.append(now)
    pauses = [later - earlier for earlier, later in itertools.pairwise(asked)]
    assert pauses[:7] == [4, 8, 16, 32, 60, 60, 60] and 250 in asked


def test_every_command_goes_to_the_chosen_cluster(ftrt, script, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    answers = {
        "sinfo": "echo 'CLUSTER: far'; echo 127.0.0.1",
        "sbatch": 'for last; do :; done; echo "7 PENDING ${last#*=} Priority" > job; echo "7;far"',
        "squeue": "echo 'CLUSTER: far'; [ ! -e job ] || cat job",
        "scancel": "",
    }
    for name, answer in answers.items():
        (programs / name).write_text(f'#!/bin/sh\necho {name} "$1" >> calls\n{answer}\n')
        (programs / name).chmod(0o755)
    env, path = {"PATH": f"{programs}:{os.environ['PATH']}"}, script("")
    launcher = ftrt("slurm", "--replicas", 1, "--sbatch=-M far", path, env=env)
    launcher.expect(r"\(Slurm job 7\)")
    launcher.process.send_signal(signal.SIGINT)
    launcher.ends_with(130)
    ftrt("slurm", "--cancel", path, env=env).ends_with(0).expect("cancelled 1 Slurm job")
    calls = set((tmp_path / "calls").read_text().splitlines())
    assert calls == {f"{name} --clusters=far" for name in answers}


@pytest.mark.parametrize("words", ["--array=1-3", "-W", "--wrap true", "-M a,b", "-p", "--g=1"])
def test_options_that_cannot_work_are_refused(capsys, monkeypatch, words):
    monkeypatch.setenv("PATH", "")
    assert cli.main(["slurm", "--dry-run", f"--sbatch={words}", __file__]) == 2
    assert capsys.readouterr().err.count("\n") == 1
