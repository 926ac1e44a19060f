"""`ftrt run` with scripts that import no torch: variables, output, restarts and signals."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from ftrt.coord import LighthouseServer
from tests.support.waiting import wait_until

PRINT_ENVIRONMENT = """
    import json
    print(json.dumps({"argv": sys.argv[1:], **os.environ}))
"""


def environments(command):
    lines = sorted(command.stdout.splitlines())
    return [json.loads(line[line.index("{") :]) for line in lines]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ranks_get_torchruns_variables_their_gpus_and_their_arguments_untouched(ftrt, script):
    arguments = ["--replicas", "9", "two words", "$HOME", "", "--", "-h", "naïve"]
    path = script(PRINT_ENVIRONMENT, "my script.py")
    flags = ["--replicas", "2.0", "--nproc_per_replica=2"]
    run = ftrt("run", *flags, path, *arguments, env={"CUDA_VISIBLE_DEVICES": "7, 3,5,1"})
    ranks = environments(run.ends_with(0))

    def column(name):
        return [rank[name] for rank in ranks]

    assert column("argv") == [arguments] * 4
    assert column("REPLICA_GROUP_ID") == ["0", "0", "1", "1"]
    assert column("RANK") == column("LOCAL_RANK") == ["0", "1", "0", "1"]
    assert column("CUDA_VISIBLE_DEVICES") == ["7,3", "7,3", "5,1", "5,1"]
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "NUM_REPLICA_GROUPS", "FTRT_REPLICAS"):
        assert column(name) == ["2"] * 4
    ports = column("MASTER_PORT")
    assert ports[0] == ports[1] != ports[2] == ports[3]
    assert set(column("FTRT_LIGHTHOUSE")) == {run.lighthouse()}
    assert "127.0.0.1" in run.lighthouse()
    (secret,) = set(column("FTRT_SECRET"))
    assert len(secret) >= 32 and secret not in run.stderr
    assert run.stderr.count("warning: no replica made an ftrt.Manager") == 1

    other = ftrt("run", "--replicas", 2, path, env={"CUDA_VISIBLE_DEVICES": "0"}).ends_with(0)
    assert "2 ranks share 1 GPU" in other.stderr
    assert len({rank["NCCL_HOSTID"] for rank in environments(other)}) == 2
    assert environments(other)[0]["FTRT_SECRET"] != secret
    assert environments(other)[0]["FTRT_JOB"] != ranks[0]["FTRT_JOB"]


def test_output_is_labelled_by_whole_lines_and_keeps_its_stream(ftrt, script):
    path = script(r"""
        for i in range(500):
            os.write(1, b"line ")
            os.write(1, b"%d\n" % i)
        os.write(2, b"\xff not UTF-8\n")
        os.write(1, b"no line end")
    """)
    run = ftrt("run", "--replicas", 2, path).ends_with(0)
    for label in ("[replica 0] ", "[replica 1] "):
        lines = [line for line in run.stdout.splitlines() if line.startswith(label)]
        assert lines == [f"{label}line {i}" for i in range(500)] + [f"{label}no line end"]
        assert f"{label}\udcff not UTF-8\n" in run.stderr


def test_a_dead_rank_restarts_its_whole_replica_and_no_other(ftrt, script):
    path = script("""
        print("job", os.environ["FTRT_JOB"])
        if replica == 1 and attempt == 1:
            Path("back").touch()
        elif replica == 1 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        wait_for("back")
        print("done in attempt", attempt)
    """)
    run = ftrt("run", "--replicas", 2, "--nproc-per-replica", 2, path).ends_with(0)
    assert "replica 1 was killed by SIGKILL in rank 1; restarting it" in run.stderr
    done = run.expect(r"replica (\d) rank \d\] done in attempt (\d)")
    assert sorted(done) == [("0", "0"), ("0", "0"), ("1", "1"), ("1", "1")]
    assert len(set(run.expect(r"\] job (\S+)"))) == 1


def test_a_script_that_keeps_failing_gives_its_status_and_each_try_is_a_new_job(ftrt, script):
    path = script("print('job', os.environ['FTRT_JOB']); sys.exit(7)")
    run = ftrt("run", "--replicas", 1, "--max-restarts", 2, path).ends_with(7)
    jobs = run.expect(r"\] job (\S+)")
    assert len(jobs) == len(set(jobs)) == 3
    assert "the job failed" in run.stderr.splitlines()[-1]


def test_being_told_that_the_job_finished_is_not_finishing_it(ftrt, script):
    path = script("""
        from ftrt.errors import JobFinished
        if replica == 0:
            sys.exit(1)
        raise JobFinished()
    """)
    ftrt("run", "--replicas", 2, "--max-restarts", 1, path).ends_with(1)
    only_late = script("from ftrt.errors import JobFinished; raise JobFinished()")
    assert "has finished before" in ftrt("run", only_late).ends_with(1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_launcher(ftrt, script, number):
    path = script("""
        import subprocess
        subprocess.Popen(["sleep", "100"])
        subprocess.Popen(["sleep", "100"], start_new_session=True)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: os.write(1, b"ignoring %d\\n" % number))
        print("ready")
        time.sleep(100)
    """)
    run = ftrt("run", "--replicas", 2, path)
    run.expect("ready", 2)
    started = run.descendants()
    assert len(started) >= 6
    run.process.send_signal(number)
    if number == signal.SIGKILL:
        wait_until(lambda: all(map(is_gone, started)), 20)
    else:
        run.expect(f"ignoring {number}", 2)
        time.sleep(0.2)  # or it would pass for an echo of the first
        run.process.send_signal(number)  # a second one cuts the grace short
        run.ends_with(128 + number, timeout=20)
        assert all(map(is_gone, started))
        assert "Traceback" not in run.output and "restart" not in run.output


def test_what_a_dead_replica_started_ends_before_its_restart(ftrt, script):
    path = script("""
        import subprocess
        if attempt == 0:
            Path("pid").write_text(str(subprocess.Popen(["sleep", "100"], process_group=0).pid))
            os._exit(1)
        print("still there:", Path("/proc", Path("pid").read_text()).exists())
    """)
    assert "still there: False" in ftrt("run", "--replicas", 1, path).ends_with(0).stdout


def test_an_outside_lighthouse_takes_the_environments_secret(ftrt, script, monkeypatch):
    path = script(PRINT_ENVIRONMENT)
    monkeypatch.setenv("FTRT_SECRET", "open sesame")
    server = LighthouseServer("127.0.0.1:0", 1)
    try:
        share = ["--replicas", 1, "--first-replica", 2, "--total-replicas", 3]
        words = ["run", "--lighthouse", server.address(), *share, path]
        (rank,) = environments(ftrt(*words, env={"FTRT_JOB": "shared"}).ends_with(0))
        assert (rank["FTRT_SECRET"], rank["FTRT_JOB"]) == ("open sesame", "shared")
        assert (rank["REPLICA_GROUP_ID"], rank["FTRT_REPLICAS"]) == ("2", "3")
        wrong = ftrt(*words, env={"FTRT_JOB": "shared", "FTRT_SECRET": "other"}).ends_with(1)
        assert "FTRT_SECRET" in wrong.stderr and len(wrong.output.splitlines()) == 1
    finally:
        server.shutdown()


def test_modules_and_programs_run_too(ftrt, script):
    script("print('module', __name__)", "trainer.py")
    assert "module __main__" in ftrt("run", "-m", "trainer").ends_with(0).stdout
    program = ftrt("run", "--no-python", "sh", "-c", "echo group $REPLICA_GROUP_ID").ends_with(0)
    assert "[replica 1] group 1" in program.stdout


def test_the_launcher_and_the_demos_driver_never_import_torch():
    modules = ", ".join(f"ftrt.launch.{name}" for name in ("run", "slurm", "status", "demo"))
    check = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.fixture
def addresses():
    """A port that is taken, and one that is ours and where nobody listens."""
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        yield {
            "TAKEN": f"127.0.0.1:{taken.getsockname()[1]}",
            "SILENT": f"127.0.0.1:{silent.getsockname()[1]}",
        }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run missing.py", "missing.py"),
        ("run --replicas 2", "script"),
        ("run .", "folder"),
        ("run --replicas 0 script.py", "--replicas"),
        ("run --max-restarts many script.py", "--max-restarts"),
        ("run --chaos-mtbf-secs nan script.py", "--chaos-mtbf-secs"),
        ("run --grace-secs 0 script.py", "--grace-secs"),
        ("FTRT_GRACE_SEC=1e6 slurm --dry-run script.py", "FTRT_GRACE_SEC"),
        ("drain 0", "--lighthouse"),
        ("run --colour script.py", "--colour"),
        ("run --replicas 2 --min-replicas 3 script.py", "--min-replicas"),
        ("run --total-replicas 4 script.py", "FTRT_JOB"),
        ("run --lighthouse nonsense script.py", "--lighthouse"),
        ("run --lighthouse SILENT script.py", "SILENT"),
        ("run --bind TAKEN script.py", "TAKEN"),
        ("run --dashboard TAKEN script.py", "TAKEN"),
        ("FTRT_TIMEOUT_SEC=soon run script.py", "FTRT_TIMEOUT_SEC"),
        ("FTRT_LIGHTHOUSE=nonsense status", "FTRT_LIGHTHOUSE"),
        ("status", "--lighthouse"),
        ("status --lighthouse SILENT", "SILENT"),
        ("chaos kill-one", "--lighthouse"),
        ("chaos kill-loop --lighthouse SILENT", "--mtbf-secs"),
        ("chaos kill-one --slurm", "--workspace-dir"),
        ("slurm --dry-run missing.py", "missing.py"),
        ("slurm --cancel script.py", "no unfinished job"),
        ("PATH=. slurm script.py", "PATH"),
        ("demo --text missing.txt", "missing.txt"),
        ("demo --algorithm local-sgd --fp8", "--fp8"),
        ("lighthouse --bind TAKEN", "TAKEN"),
        ("launch", "launch"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(
    line, cause, addresses, script, tmp_path, processes
):
    script("")
    words = [addresses.get(word, word) for word in line.split()]
    env = {"XDG_RUNTIME_DIR": tmp_path, "FTRT_CONNECT_TIMEOUT_SEC": "0.2"}
    if "=" in words[0]:
        env.update([words.pop(0).split("=")])
    assert processes.start(main_in, tmp_path, words, env=env).result() in (1, 2)
    (message,) = (tmp_path / "output").read_text().splitlines()
    assert addresses.get(cause, cause) in message


def main_in(folder, words):
    from ftrt.launch.cli import main

    os.chdir(folder)
    with open("output", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        return main(words)
    except SystemExit as exit:
        return exit.code
    finally:
        sys.stderr.flush()
