"""Trains torchtitan, unedited, in two replicas: one is killed, and joins again.

    python -m tests.clients.titan [SCENE...]

A scene is a mode and a number of ranks, such as `diloco-2`. One that fails keeps its logs.
"""

import contextlib
import itertools
import json
import multiprocessing
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.clients.titan_rank import (
    KILL_AFTER,
    STEPS,
    SYNC_EVERY,
    Scene,
    run_rank,
    write_tokenizer,
)
from tests.support.waiting import wait_until

SCENES = [
    *(Scene(mode, ranks) for ranks in (1, 2) for mode in ("hsdp", "diloco", "local_sgd")),
    Scene("diloco", 1, checkpoints=False),
    Scene("local_sgd", 2, checkpoints=False),
]
LIMIT_S = 600


def records(folder, replica, life, rank):
    path = folder / f"{replica}.{life}.{rank}.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def play(scene, folder):
    """Returns the exit statuses of the survivor's ranks and the restarted replica's."""
    with contextlib.ExitStack() as stack:

        def reserved_port():
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            return holder.getsockname()[1]

        def start(replica, life):
            port, fork = reserved_port(), multiprocessing.get_context("fork")
            ranks = [
                fork.Process(target=run_rank, args=(scene, folder, replica, life, rank, port, bind))
                for rank in range(scene.ranks)
            ]
            for process in ranks:
                process.start()
                stack.callback(process.kill)
            return ranks

        def statuses(ranks):
            return [process.exitcode for process in ranks]

        bind = f"127.0.0.1:{reserved_port()}"
        log = stack.enter_context(open(folder / "lighthouse.log", "w"))
        command = [sys.executable, "-m", "ftrt.lighthouse", "--bind", bind, "--min_replicas", "1"]
        command += ["--dashboard", "127.0.0.1:0"]
        stack.callback(subprocess.Popen(command, stdout=log, stderr=log).kill)
        survivor, victim = start(0, 0), start(1, 0)
        wait_until(
            lambda: any(statuses(survivor + victim)) or len(records(folder, 1, 0, 0)) >= KILL_AFTER,
            LIMIT_S,
        )
        if any(statuses(survivor + victim)):
            return statuses(survivor + victim)
        for process in victim:
            process.kill()
        ranks = survivor + start(1, 1)
        wait_until(lambda: any(statuses(ranks)) or None not in statuses(ranks), LIMIT_S)
        return statuses(ranks)


def problems(scene, folder):
    # Every round is audited, which for DiLoCo compares the global parameters.
    if "differ from" in (folder / "lighthouse.log").read_text():
        yield "an audit found that the replicas differ"
    for rank in range(scene.ranks):
        survivor, joiner = records(folder, 0, 0, rank), records(folder, 1, 1, rank)
        if [record["step"] for record in survivor] != list(range(1, STEPS + 1)):
            yield f"rank {rank} of the survivor did not take each step once"
            continue
        if not any(record["replicas"] == 1 for record in survivor[KILL_AFTER:]):
            yield "the survivor never trained alone"
        if joiner[0]["commits"] <= survivor[KILL_AFTER]["commits"]:
            yield "the restarted replica did not start from the survivor's progress"
        # With no state registered, torchtitan counts the joiner's steps from 1.
        offset = 0 if scene.checkpoints else _joined_at(survivor) - 1
        pairs = [
            (survivor[at], record)
            for record in joiner
            if (at := record["step"] + offset - 1) < STEPS and record["replicas"] == 2
        ]
        synced = [pair for pair in pairs if pair[0]["step"] % SYNC_EVERY == 0]
        if len(synced) < 2:
            yield "the replicas hardly trained together"
        equal = {"commits": pairs} | ({"lr": pairs} if scene.checkpoints else {})
        if scene.mode == "hsdp":
            equal |= {"weights": pairs, "optimizer": pairs}
        elif scene.mode == "local_sgd":
            equal |= {"weights": synced}
        for field, due in equal.items():
            if odd := [theirs["step"] for theirs, ours in due if theirs[field] != ours[field]]:
                yield f"rank {rank}: the replicas' {field} differ at steps {odd}"
        if not all(ends[-1]["loss"] < 0.8 * survivor[0]["loss"] for ends in (survivor, joiner)):
            yield "the loss did not fall"


def _joined_at(survivor):
    steps = itertools.pairwise(survivor)
    return next((b["step"] for a, b in steps if (a["replicas"], b["replicas"]) == (1, 2)), STEPS)


def main(names):
    known = {str(scene): scene for scene in SCENES}
    if unknown := set(names) - known.keys():
        sys.exit(f"no scene {sorted(unknown)}: choose from {list(known)}")
    failed = False
    for scene in map(known.get, names or known):
        folder = Path(tempfile.mkdtemp(prefix=f"titan-{scene}-"))
        write_tokenizer(folder)
        statuses = play(scene, folder)
        found = [f"exit statuses {statuses}"] if any(statuses) else list(problems(scene, folder))
        if found:
            print(f"{scene}: FAILED, see {folder}", *found, sep="\n  ", flush=True)
        else:
            losses = [record["loss"] for record in records(folder, 0, 0, 0)]
            print(f"{scene}: passed, loss {losses[0]:.2f} to {losses[-1]:.2f}", flush=True)
            shutil.rmtree(folder)
        failed |= bool(found)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
