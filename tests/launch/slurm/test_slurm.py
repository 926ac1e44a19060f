"""`ftrt slurm` and `ftrt chaos --slurm`, against a real Slurm."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from ftrt.launch import cli
from tests.launch.scripts import COUNT_STEPS, SAVE_STEPS, holders, last_step, saved_step
from tests.launch.slurm import slurm_cluster
from tests.support.waiting import wait_until

QUICKLY = ("--poll-secs", "0.2")


@pytest.fixture(scope="module")
def cluster():
    with slurm_cluster.running() as started:
        yield started


@pytest.fixture
def slurm(cluster, ftrt):
    commands = []

    def start(*words, env=None):
        commands.append(ftrt(*words, env=cluster.env | (env or {})))
        return commands[-1]

    yield start
    for command in commands:
        command.process.kill()
    cluster.empty()


def test_a_dry_run_prints_sound_scripts_without_the_secret(ftrt, script, tmp_path):
    env = {"FTRT_SECRET": "open sesame", "NCCL_DEBUG": "a b", "PATH": str(tmp_path)}
    flags = ["--replicas", 2, "--nodes", 3, "--nproc-per-node", 8, "--sbatch=--comment='x y'"]
    words = ["slurm", "--dry-run", "--workspace-dir", "new", *flags, script(""), "it's"]
    printed = ftrt(*words, env=env).ends_with(0).stdout
    assert printed.count("#!/bin/sh") == 2 and "open sesame" not in printed
    assert printed.count("--nodes=3") == 4  # for sbatch and for srun
    for expected in ("--gpus-per-node=8", "'--comment=x y'", "NCCL_DEBUG='a b'"):
        assert printed.count(expected) == 2
    assert printed.count("--signal=TERM@30 ") == 2
    assert subprocess.run(["sh", "-n"], input=printed, text=True).returncode == 0
    assert not (tmp_path / "new").exists()


def test_ranks_on_two_nodes_get_their_variables_and_arguments(slurm, cluster, script, tmp_path):
    path = script("""
        import json
        report = json.dumps({"argv": sys.argv[1:], **os.environ})
        time.sleep(2 * (os.environ["RANK"] == "3"))  # longer than the site's WaitTime
        Path(f"rank{os.environ['RANK']}").write_text(report)
    """)
    workspace = tmp_path / "100% work 'space'"
    arguments = ["two words", "$(touch oops)", "it's", "", "a\nb"]
    flags = ["--replicas", 1, "--nodes", 2, "--nproc-per-node", 2, "--workspace-dir", workspace]
    env = {"GLOO_SOCKET_IFNAME": "lo", "FTRT_TIMEOUT_SEC": "9", "FTRT_SECRET": "open sesame"}
    words = ["slurm", *QUICKLY, *flags, "--sbatch=--export=NONE", path, *arguments]
    profile = {"SBATCH_ARRAY_INX": "1-3", "SBATCH_WAIT": "1", "SBATCH_DISTRIBUTION": "cyclic"}
    profile |= {"SINFO_PARTITION": "none", "SQUEUE_NAMES": "other", "SBATCH_TIMELIMIT": "9"}
    launcher = slurm(*words, env=env | profile).ends_with(0)
    launcher.expect("ignoring SBATCH_ARRAY_INX, SBATCH_DISTRIBUTION, SBATCH_WAIT")
    launcher.expect("also reads SBATCH_TIMELIMIT=9")
    ranks = [json.loads((workspace / f"rank{rank}").read_text()) for rank in range(4)]
    assert [r["LOCAL_RANK"] + r["GROUP_RANK"] for r in ranks] == ["00", "10", "01", "11"]
    shared = env | {"argv": arguments, "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}
    shared["MASTER_PORT"] = ranks[0]["MASTER_PORT"]
    assert int(shared["MASTER_PORT"]) < 32768, "the kernel could give it to another socket"
    assert all({name: rank[name] for name in shared} == shared for rank in ranks)
    (log,) = workspace.glob("ftrt-slurm/*/*.log")
    assert not (log.parent / "secret").exists()


def test_a_job_goes_on_through_a_cancelled_replica_and_a_killed_launcher(
    slurm, cluster, script, tmp_path
):
    words = ["slurm", *QUICKLY, "--replicas", 2, script(COUNT_STEPS)]
    first = slurm(*words)
    address = first.lighthouse()
    first.expect("started replica", 2)
    (secret_file,) = tmp_path.glob("ftrt-slurm/*/secret")
    secret = secret_file.read_text()
    assert secret_file.stat().st_mode & 0o777 == 0o600
    assert "another `ftrt slurm`" in slurm(*words).ends_with(2).stderr
    wait_until(lambda: len(holders(address, secret)) == 2)
    jobs = cluster.queue()
    for job, _ in jobs.values():
        stored = cluster.call("scontrol", "write", "batch_script", job, "-")
        assert "srun" in stored and secret not in stored

    first.process.kill()
    first.process.wait()
    second = slurm(*words)
    assert second.lighthouse() == address
    wait_until(lambda: len(holders(address, secret)) == 2)
    assert cluster.queue() == jobs

    chaos = slurm("chaos", "kill-one", "--slurm", "--wait-secs", 60).ends_with(0)
    assert re.search(r"longest wait for a step .* back after", chaos.stdout), chaos.stdout
    assert "not back" not in chaos.stdout
    second.expect(r"(ended as CANCELLED .*|killed by SIGKILL); restarting it")
    assert len(cluster.queue().items() & jobs.items()) == 1

    (tmp_path / "stop").touch()
    second.ends_with(0)
    assert second.stderr.count("started replica") == 1
    results = [(tmp_path / f"result{replica}").read_text().split() for replica in range(2)]
    assert all(steps == total for steps, total in results)


def test_preemption_and_sigterm_save_the_last_step_and_let_every_rank_clean_up(
    slurm, cluster, script, tmp_path
):
    flags = ["--replicas", 1, "--nproc-per-node", 2, "--max-restarts", 0]
    launcher = slurm("slurm", *QUICKLY, *flags, script(SAVE_STEPS))

    def log(attempt):
        return "".join(p.read_text() for p in tmp_path.glob(f"ftrt-slurm/*/*_0.{attempt}.*.log"))

    wait_until(lambda: "training" in log(0), 90)
    (tmp_path / "slow").touch()
    wait_until(lambda: "slow step" in log(0))
    everything = ["--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
    cluster.call("sbatch", *everything, "--wrap=true")
    launcher.expect("replica 0 drained; restarting it")
    (tmp_path / "slow").unlink()
    wait_until(lambda: "PREEMPTED" in cluster.call("squeue", "--states=all", "--format=%T"))
    assert log(0).count("cleaned up") == 2 and saved_step(tmp_path) == last_step(log(0))

    wait_until(lambda: "training" in log(1), 90)
    assert f"training from step {last_step(log(0))}\n" in log(1)
    launcher.process.send_signal(signal.SIGTERM)
    launcher.ends_with(143).expect("repeat the command")
    assert log(1).count("cleaned up") == 2 and saved_step(tmp_path) == last_step(log(1))
    assert not cluster.queue()


def test_a_stopped_job_is_killed_after_its_grace_and_can_be_taken_up(
    slurm, cluster, script, tmp_path
):
    path = script("""
        if attempt == 0:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0) if replica else None)
            Path(f"ready{replica}").touch()
            wait_for("never")
        sys.exit(9)
    """)
    words = ["slurm", *QUICKLY, "--grace-secs", 0.5, "--max-restarts", 0, path]
    launcher = slurm(*words)
    wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2, 60)
    launcher.process.send_signal(signal.SIGTERM)
    launcher.ends_with(143)
    wait_until(lambda: not cluster.queue(), 8, "an end before Slurm's KillWait")
    slurm(*words).ends_with(9).expect("restarted replica", 2)


def test_a_pending_job_is_not_dead_and_can_be_cancelled(slurm, cluster, script):
    path = script("")
    words = ["slurm", "--poll-secs", 0.01, "--replicas", 1, "--sbatch=--hold", path]
    launcher = slurm(*words)
    launcher.expect("replica 0 waits in the queue .*: JobHeld")
    slurm("status").ends_with(0)  # which leaves it the time for many polls
    launcher.process.send_signal(signal.SIGINT)
    launcher.ends_with(130)
    assert [state for _, state in cluster.queue().values()] == ["PENDING"]
    assert "restart" not in launcher.stderr
    assert "other arguments" in slurm(*words, "--lr=1").ends_with(2).stderr
    slurm("slurm", "--cancel", path).ends_with(0)
    assert not cluster.queue()


def test_failures_give_their_cause_and_status(slurm, script):
    path = script("sys.exit(9)")
    refused = slurm("slurm", "--partition", "nowhere", path).ends_with(1)
    assert "nowhere" in refused.stderr.splitlines()[-1]
    outer = {"SLURM_JOB_ID": "9999", "SLURM_NTASKS": "7", "SLURM_MEM_PER_CPU": "100"}
    outer |= {"SLURM_CPU_BIND": "mask_cpu:0x1000", "SRUN_CPUS_PER_TASK": "64"}
    slurm("slurm", *QUICKLY, "--replicas", 1, "--max-restarts", 0, path, env=outer).ends_with(9)


@pytest.mark.parametrize(
    ("words", "variables", "gpus"),
    [
        ("", {}, False),
        ("-p accelerated", {}, True),
        ("-pmain --part accelerated,main --gres=tmp:1G", {}, True),
        ("", {"SBATCH_PARTITION": "accelerated"}, True),
        ("-p accelerated --gres=gpu:1", {}, False),
        ("-p accelerated", {"SBATCH_GPUS_PER_TASK": "1"}, False),
    ],
)
def test_gpus_follow_the_partition_however_it_is_named(
    cluster, monkeypatch, capfd, words, variables, gpus
):
    for name, value in (cluster.env | variables).items():
        monkeypatch.setenv(name, value)
    assert cli.main(["slurm", "--dry-run", f"--sbatch={words}", __file__]) == 0
    assert ("--gpus-per-node=1" in capfd.readouterr().out) == gpus


def test_a_retired_replica_moves_although_its_job_is_stuck_completing(
    slurm, cluster, script, tmp_path
):
    path = script("""
        Path(f"node{attempt}").write_text(os.environ["SLURMD_NODENAME"])
        sys.exit(0 if attempt else 86)
    """)
    cluster.slow_epilog.touch()
    try:
        launcher = slurm("slurm", *QUICKLY, "--replicas", 1, "--sbatch=-x off", path)
        launcher.expect("restarted replica 0")
        job = launcher.expect(r"restarted replica 0 \(Slurm job (\d+)")[0]
        assert "COMPLETING" in [state for _, state in cluster.queue().values()]
    finally:
        cluster.slow_epilog.unlink()
    launcher.ends_with(0)
    retired = (tmp_path / "node0").read_text()
    assert (tmp_path / "node1").read_text() != retired
    excluded = re.search(r"ExcNodeList=(\S+)", cluster.call("scontrol", "show", "job", job))[1]
    assert set(excluded.split(",")) == {"off", retired}


def test_a_warm_replica_restarts_on_its_two_nodes_without_a_new_job(slurm, script, tmp_path):
    path = script("""
        from ftrt import _marks
        was_warm = "wave" in sys.modules
        import wave
        _marks.put("committed")
        print("life", attempt, os.environ["SLURMD_NODENAME"], os.environ["FTRT_JOB"], was_warm)
        wait_for(f"end{attempt}.{os.environ['RANK']}")
        sys.exit(5)
    """)
    flags = ["--warm", "--replicas", 1, "--nodes", 2, "--max-restarts", 2]
    launcher = slurm("slurm", *QUICKLY, *flags, path)

    def logged(pattern):
        (log,) = list(tmp_path.glob("ftrt-slurm/*/*.log")) or [path]
        return re.findall(pattern, log.read_text())

    wait_until(lambda: len(logged("ready for warm")) == 2, 60)
    for attempt in range(3):
        wait_until(lambda n=attempt: len(logged(f"life {n}")) == 2, 30)
        (tmp_path / f"end{attempt}.{attempt % 2}").touch()
    launcher.ends_with(5).expect("status 5 in rank 1; restarting it")
    assert launcher.stderr.count("in place, in Slurm job") == 2
    assert sorted(logged(r"life 2 (\S+) \S+\+2 True")) == ["first", "second"]


def test_ftrt_run_spans_the_nodes_of_an_allocation(cluster, script, tmp_path):
    path = script("""
        print("rank", os.environ["RANK"], "on", os.environ["SLURMD_NODENAME"], "in life", attempt)
        sys.exit(0 if attempt else 1)
    """)
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{holder.getsockname()[1]}"
        flags = f"--nodes 2 --node-rank $SLURM_NODEID --master-addr {master}"
        launch = ["sh", "-c", f'exec "$0" -m ftrt run {flags} "$1"', sys.executable, path]
        env = os.environ | cluster.env | {"FTRT_SECRET": "s", "XDG_RUNTIME_DIR": str(tmp_path)}
        output = subprocess.check_output(["srun", "-N2", "--wait=0", *launch], env=env, text=True)
    assert "rank 0 on first in life 1" in output and "rank 1 on second in life 1" in output


def refusing(tmp_path, program):
    """Variables with which `program` fails, and adds a line to "refused", while "down" exists."""
    wrapper = tmp_path / "bin" / program
    wrapper.parent.mkdir()
    wrapper.write_text(
        "#!/bin/sh\n"
        "if [ -e down ]; then echo >> refused; echo busy >&2; exit 1; fi\n"
        f'exec {shutil.which(program)} "$@"\n'
    )
    wrapper.chmod(0o755)
    (tmp_path / "refused").touch()
    return {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}


def test_a_refused_restart_is_tried_again_and_counts_against_no_limit(slurm, script, tmp_path):
    path = script("if attempt == 0: Path('down').touch(); sys.exit(1)")
    flags = ["--replicas", 1, "--max-restarts", 1]
    launcher = slurm("slurm", *QUICKLY, *flags, path, env=refusing(tmp_path, "sbatch"))
    launcher.expect("sbatch failed: busy")
    wait_until(lambda: len((tmp_path / "refused").read_text()) >= 2)
    (tmp_path / "down").unlink()
    launcher.ends_with(0)


def test_a_broken_workspace_does_not_end_the_launcher(slurm, script, tmp_path):
    path = script("wait_for('go'); sys.exit(9 if attempt else 1)")
    launcher = slurm("slurm", *QUICKLY, "--replicas", 1, "--max-restarts", 1, path)
    launcher.expect("started replica")
    record = tmp_path / "ftrt-slurm" / "script.json"
    record.unlink()
    record.mkdir()
    (secret,) = tmp_path.glob("ftrt-slurm/*/secret")
    (unreadable := secret.with_name("replica_0.0.status")).mkdir()
    (tmp_path / "go").touch()
    launcher.expect("until that can be read")
    unreadable.rmdir()
    launcher.ends_with(9)
    assert launcher.stderr.count("record is out of date") == 1
    assert "the job failed" in launcher.stderr.splitlines()[-1]
    assert not list(record.parent.glob(".*"))


def test_a_failure_to_cancel_keeps_the_verdict_and_the_record(slurm, cluster, script, tmp_path):
    path = script("sys.exit(9) if replica else wait_for('never')")
    flags = ["--min-replicas", 2, "--max-restarts", 0]
    (tmp_path / "down").touch()
    launcher = slurm("slurm", *QUICKLY, *flags, path, env=refusing(tmp_path, "scancel"))
    launcher.ends_with(9).expect("scancel failed: busy.*--cancel")
    slurm("slurm", "--cancel", path).ends_with(0).expect("cancelled 1 Slurm job")
