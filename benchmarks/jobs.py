"""One small job, the same on either library: the processes, and the script that they run."""

import argparse
import contextlib
import importlib
import subprocess
import sys
import threading
import time

from benchmarks import harness


class Job(contextlib.ExitStack):
    """A lighthouse with its command's defaults, and replicas that report their commits."""

    def __init__(self, library: str, min_replicas: int = 1) -> None:
        super().__init__()
        self._library = library
        self.commits: dict[int, list[tuple[float, int, int]]] = {}
        """For each replica: the time, step and number of participants of each commit."""
        self.batches: dict[int, int] = {}
        """For each step: how many replicas gave it a batch, when it was last committed."""
        self.address = self._start("lighthouse", str(min_replicas)).stdout.readline().strip()

    def _start(self, *args: str) -> subprocess.Popen:
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.jobs", self._library, *args],
            env=harness.environment(self._library),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start(self, role: str, index: int, amount: float) -> subprocess.Popen:
        return self._start(role, str(amount), self.address, str(index))

    def train(self, index: int, step_s: float) -> subprocess.Popen:
        process = self.start("train", index, step_s)
        commits = self.commits[index] = []

        def read() -> None:
            for line in process.stdout:
                at, step, participants = line.split()
                commits.append((float(at), int(step), int(participants)))
                self.batches[int(step)] = int(participants)

        threading.Thread(target=read, daemon=True).start()
        return process

    def await_commits(self, index: int, participants: int, count: int) -> None:
        since, deadline = len(self.commits[index]), time.monotonic() + 180
        while sum(commit[2] == participants for commit in self.commits[index][since:]) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self._library} made no step with {participants} replicas")
            time.sleep(0.01)


def _lighthouse(library: str, min_replicas: int) -> None:
    module = "ftrt.coord" if library == "ftrt" else "torchft.coordination"
    server = importlib.import_module(module).LighthouseServer(
        bind="127.0.0.1:0", min_replicas=min_replicas, join_timeout_ms=60_000
    )
    print(f"http://127.0.0.1:{server.address().rpartition(':')[2]}", flush=True)
    threading.Event().wait()


def new_manager(library, model, address: str, index, min_replica_size: int, init_sync: bool):
    """Either library's Manager, and the store that torchft's needs kept alive."""
    import torch

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = library.Manager(
        pg=library.ProcessGroupGloo(),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=min_replica_size,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=address,
        replica_id=f"replica_{index}",
        hostname="127.0.0.1",
        init_sync=init_sync,
    )
    return manager, store


def _replica(args: argparse.Namespace) -> None:
    import torch

    library = importlib.import_module(args.library)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
    inner = torch.optim.SGD(model.parameters(), lr=1e-3)
    init_sync = args.role != "rounds"  # torchft's first heal can hang when steps are empty
    manager, _store = new_manager(library, model, args.address, args.index, 1, init_sync)
    if args.role == "rounds":
        for rounds in (200, int(args.amount)):  # the first lot warms up
            began = time.perf_counter()
            for _ in range(rounds):
                manager.start_quorum()
                manager.wait_quorum()
                assert manager.should_commit()
        print((time.perf_counter() - began) / rounds, flush=True)
        threading.Event().wait()
    wrapped = library.DistributedDataParallel(manager, model)
    optimizer = library.Optimizer(manager, inner)
    while True:
        step = manager.current_step()
        optimizer.zero_grad()
        loss = wrapped(torch.randn(8, 256)).square().mean()
        time.sleep(args.amount)  # stands for an accelerator: more replicas than cores can run
        loss.backward()
        optimizer.step()
        if manager.current_step() > step:
            print(time.monotonic(), manager.current_step(), manager.num_participants(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("library")
    parser.add_argument("role", choices=["lighthouse", "train", "rounds"])
    parser.add_argument("amount", type=float, help="min_replicas, seconds a step, or rounds")
    parser.add_argument("address", nargs="?")
    parser.add_argument("index", nargs="?")
    arguments = parser.parse_args()
    if arguments.role == "lighthouse":
        _lighthouse(arguments.library, int(arguments.amount))
    else:
        _replica(arguments)
