"""`ftrt run --nodes`: one replica under several launchers."""

import json
import re
import signal
import socket

import pytest

from ftrt.launch import cli
from tests.launch.scripts import SAVE_STEPS, last_step, saved_step
from tests.support.network import Network, Unavailable

SECRET = {"FTRT_SECRET": "nodes"}


@pytest.fixture
def node(ftrt):
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        flags = ["--nodes", 2, "--master-addr", f"127.0.0.1:{holder.getsockname()[1]}"]
        yield lambda rank, *words: ftrt("run", *flags, "--node-rank", rank, *words, env=SECRET)


def test_a_replica_restarts_whole_when_a_rank_or_a_node_dies(node, script, tmp_path):
    path = script("""
        import json
        print("life", attempt, json.dumps(dict(os.environ)))
        wait_for(f"end{attempt}" if attempt == 2 or os.environ["RANK"] == "3" else "never")
        sys.exit(0 if attempt == 2 else 7)
    """)
    words = ["--nproc-per-replica", 4, path]
    second, first = node(1, *words), node(0, *words)
    lives = [json.loads(text) for n in (first, second) for text in n.expect("life 0 (.*)", 2)]
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    places = sorted("".join(life[name] for name in names) for life in lives)
    assert places == ["00042", "11042", "20142", "31142"]
    assert len({(life["MASTER_PORT"], life["FTRT_LIGHTHOUSE"]) for life in lives}) == 1
    assert "node 0 has --nodes 2 --nproc-per-replica 4" in node(1, path).ends_with(2).stderr

    (tmp_path / "end0").touch()
    first.expect("replica 0 exited with status 7 in rank 3; restarting it")
    second.expect("life 1", 2)
    second.process.kill()
    first.expect("replica 0 lost its node 1; restarting it")
    first.expect("waiting for node 1")
    (tmp_path / "end2").touch()
    node(1, *words).ends_with(0).expect("life 2", 2)
    first.ends_with(0).expect("life 2", 2)


def test_a_second_launcher_gets_only_a_place_whose_holder_is_gone(node, script, tmp_path):
    path = script("""
        print("life", attempt)
        wait_for("end" if attempt else "never")
    """)
    (tmp_path / "end").touch()
    first, holder = node(0, path, "--lr", 1, "x"), node(1, path, "--lr", 1, "x")
    holder.expect("life 0")
    node(1, path).ends_with(2).expect("another launcher has --node-rank 1, and is alive")
    assert holder.process.poll() is None
    assert not re.search("lost its node|other arguments", first.output)

    holder.process.send_signal(signal.SIGSTOP)
    heir = node(1, path, "--lr", 2, "x", "--fp8", "\udcff")
    first.expect("a second launcher has come as node 1", 2)
    holder.process.kill()
    heir.ends_with(0).expect("life 1")
    assert (
        "warning: node 1 runs the script with other arguments: `--lr 2` where node 0 has `--lr 1`, "
        "and `--fp8 '\\udcff'` where node 0 has nothing"
    ) in first.ends_with(0).stderr


def test_ranks_train_and_drain_across_two_machines(ftrt, script, tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    try:
        network = Network(2)
    except Unavailable as error:
        pytest.skip(str(error))
    path = script(SAVE_STEPS)
    flags = ["--nodes", 2, "--master-addr", f"{network.address(0)}:29500"]
    with network:
        first, second = (
            ftrt("run", *flags, "--node-rank", rank, path, env=SECRET, host=host)
            for rank, host in enumerate(network.hosts)
        )
        second.expect(r"\[replica 0 rank 1\] training")
        first.process.send_signal(signal.SIGTERM)
        steps = {last_step(launcher.ends_with(143).stdout) for launcher in (first, second)}
    assert steps == {saved_step(tmp_path)}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nodes 2 --node-rank 0", "--master-addr"),
        ("--nodes 2 --node-rank 2 --master-addr 127.0.0.1:1", "less than --nodes"),
        ("--nodes 2 --node-rank 1 --master-addr 127.0.0.1", "HOST:PORT"),
        ("--nodes 2 --node-rank 1 --master-addr 127.0.0.1:0", "not 0"),
        ("--nodes 2 --node-rank 1 --master-addr 127.0.0.1:1 --nproc-per-replica 3", "divide"),
        ("--nodes 2 --node-rank 1 --master-addr 127.0.0.1:1", "FTRT_SECRET"),
    ],
)
def test_mistakes_are_named(capsys, monkeypatch, flags, named):
    monkeypatch.delenv("FTRT_SECRET", raising=False)
    assert cli.main(["run", *flags.split(), __file__]) == 2
    assert re.search(f"error: .*{named}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flag", "ours"), [("--nnodes 2", "--nodes"), ("--nproc_per_node=2", "--nproc-per-replica")]
)
def test_torchruns_flags_point_to_ours(capsys, flag, ours):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", *flag.split(), __file__])
    assert f"see {ours}," in capsys.readouterr().err
