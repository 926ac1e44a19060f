"""A launcher that forks: it gives each rank what `ftrt run` does, and restarts killed replicas."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import time
from pathlib import Path

import torch

from tests.integrations.transformers import scripts

TIMEOUT_S = 100
_context = multiprocessing.get_context("fork")


def _rank(script, folder, arguments, environment, name):
    os.chdir(folder)
    os.environ.update({key: str(value) for key, value in environment.items()})
    with open(f"{name}.log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.save(getattr(scripts, script)(**arguments), f"{name}.result")


def run(script, folder, arguments, job=None, replicas=1, ranks=1, deaths=0):
    def start(replica, attempt):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        processes = []
        for rank in range(ranks):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            place |= {"REPLICA_GROUP_ID": replica, "FTRT_REPLICAS": replicas}
            place |= {"TORCHELASTIC_RESTART_COUNT": attempt, "LOCAL_WORLD_SIZE": ranks}
            given = script, folder, arguments, job | place if job else {}, f"{replica}-{rank}"
            processes.append(_context.Process(target=_rank, args=given))
            processes[-1].start()
        return processes

    def end(processes):
        for process in processes:
            process.kill()
            process.join()

    def logs():
        return "\n".join(f"== {log.name}\n{log.read_text()}" for log in folder.glob("*.log"))

    for old in [*folder.glob("*.result"), *folder.glob("*.log")]:
        old.unlink()
    running = {replica: start(replica, 0) for replica in range(replicas)}
    attempts, deadline = dict.fromkeys(running, 0), time.monotonic() + TIMEOUT_S
    try:
        while running:
            assert time.monotonic() < deadline, f"the job did not end\n{logs()}"
            time.sleep(0.01)
            for replica, processes in list(running.items()):
                codes = [process.exitcode for process in processes]
                if -signal.SIGKILL in codes:
                    end(processes)
                    attempts[replica] += 1
                    running[replica] = start(replica, attempts[replica])
                elif None not in codes:
                    assert not any(codes), f"replica {replica} ended with {codes}\n{logs()}"
                    del running[replica]
    finally:
        for processes in running.values():
            end(processes)
    assert sum(attempts.values()) == deaths, logs()
    results = sorted(Path(folder).glob("*.result"))
    return [torch.load(path, weights_only=False) for path in results]
