"""Forks a job's ranks, and restarts a replica that is killed or drains, as a launcher would."""

import gc
import multiprocessing
import os
import pickle
import pkgutil
import signal
import socket
import sys
from pathlib import Path

from tests.support.waiting import wait_until

RESTARTED = (-signal.SIGKILL, 143)


def _rank(script, folder, options, variables, name):
    os.chdir(folder)
    os.environ.update({key: str(value) for key, value in variables.items()})
    output = os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    Path(f"{name}.result").write_bytes(pickle.dumps(script(**options)))


def run(script, folder, options, job=None, replicas=1, ranks=1, deaths=None):
    def start(replica, attempt):
        with socket.create_server(("127.0.0.1", 0)) as holder:
            port = holder.getsockname()[1]
        shared = {"FTRT_REPLICAS": replicas, "REPLICA_GROUP_ID": replica}
        shared |= {"TORCHELASTIC_RESTART_COUNT": attempt}
        shared |= {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        shared |= {"LOCAL_WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"}
        started = []
        for rank in range(ranks):
            variables = job | shared | {"RANK": rank, "LOCAL_RANK": rank} if job else {}
            arguments = script, folder, options, variables, f"{replica}.{rank}"
            started.append(multiprocessing.Process(target=_rank, args=arguments))
            started[-1].start()
        return started

    def end(processes):
        for process in processes:
            process.kill()
            process.join()

    def supervise():
        for replica, processes in running.items():
            codes = {process.exitcode for process in processes}
            if not codes.isdisjoint(RESTARTED):
                end(processes)
                attempts[replica] += 1
                running[replica] = start(replica, attempts[replica])
            elif codes - {0, None}:
                raise AssertionError(f"replica {replica} exited with {codes}")
        return all(p.exitcode == 0 for processes in running.values() for p in processes)

    script = pkgutil.resolve_name(script)
    gc.freeze()  # or each child would copy the whole heap as it collects garbage
    for old in [*folder.glob("*.result"), *folder.glob("*.log")]:
        old.unlink()
    attempts = dict.fromkeys(range(replicas), 0)
    running = {replica: start(replica, 0) for replica in range(replicas)}
    try:
        wait_until(supervise, 100, "the job")
        assert deaths in (None, sum(attempts.values())), f"restarts: {attempts}"
    except AssertionError as error:
        for log in sorted(folder.glob("*.log")):
            error.add_note(f"--- {log.name}\n{log.read_text()[-6000:]}")
        raise
    finally:
        for processes in running.values():
            end(processes)
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.result"))]
