"""What fault tolerance adds to a step of PyTorch's DDP: two replicas on Gloo, a core each.

Plain DDP has its faster setting, `gradient_as_bucket_view=True`. ftrt regains some of its cost by
keeping Gloo's socket thread from spinning, which matters less where cores are free.
"""

import contextlib
import importlib
import json
import subprocess
import sys
import tempfile
import time

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.jobs import Job, new_manager

LIBRARIES = ("ftrt", "torchft")
# Name, width, layers, batch size, steps in a sample, samples, target.
CASES = [
    ("17M parameters", 2048, 4, 64, 1, 30, 1.03),
    ("0.26M parameters", 256, 4, 32, 10, 60, 1.1),
]


def _stepper(name: str, index: int, address: str | None, case: tuple, stack: contextlib.ExitStack):
    import torch

    _, width, layers, batch_size, steps, *_ = case
    torch.manual_seed(0)
    parts = [(torch.nn.Linear(width, width), torch.nn.ReLU()) for _ in range(layers)]
    module = torch.nn.Sequential(*(layer for part in parts for layer in part))
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)
    x, manager = torch.randn(batch_size, width) + index, None
    if name == "plain":
        model = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    else:
        library = importlib.import_module(name)
        manager, store = new_manager(library, module, address, index, 2, init_sync=False)
        stack.callback(lambda store: manager.shutdown(wait=False), store)
        model = library.DistributedDataParallel(manager, module)
        optimizer = library.Optimizer(manager, optimizer)

    def seconds_a_step() -> float:
        torch.distributed.barrier()
        before, began = manager and manager.current_step(), time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        seconds = (time.perf_counter() - began) / steps
        assert manager is None or manager.current_step() == before + steps, "a step was dropped"
        return seconds

    return seconds_a_step


def _replica(index: int, store: str, addresses: dict, case: tuple, samples: int) -> None:
    """All contenders share these processes, so that their samples can alternate."""
    import torch

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=index, world_size=2)
    with contextlib.ExitStack() as stack:
        steppers = {
            name: _stepper(name, index, address, case, stack) for name, address in addresses.items()
        }
        harness.paired(steppers, 3)
        print(json.dumps(harness.paired(steppers, samples)), flush=True)
        torch.distributed.barrier()


def _measure(case: tuple, samples: int) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(Job(name, min_replicas=2)) for name in LIBRARIES}
        addresses = {"plain": None} | {name: job.address for name, job in jobs.items()}
        store = stack.enter_context(tempfile.TemporaryDirectory()) + "/store"
        environment = harness.environment("torchft") | {"GLOO_SOCKET_IFNAME": "lo"}
        replicas = []
        for index in range(2):
            arguments = json.dumps([index, store, addresses, case, samples])
            script = (
                f"import json, benchmarks.ddp_step as b; b._replica(*json.loads({arguments!r}))"
            )
            replica = subprocess.Popen(
                [sys.executable, "-c", script],
                env=environment | {"RUST_LOG": "error"},
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.callback(replica.wait)
            stack.callback(replica.kill)
            replicas.append(replica)
        return json.loads(replicas[0].stdout.readline())


def run(quick: bool = False) -> list[Row]:
    rows = []
    for case in CASES:
        name, *_, samples, target = case
        plain, ours, theirs = _measure(case, samples // 4 if quick else samples).values()
        rows.append(
            Row(
                f"A training step over plain DDP's, {name}",
                f"{ours * 1e3:.1f} ms",
                f"plain DDP {plain * 1e3:.1f} ms; torchft {theirs / plain:.2f} times that",
                f"{ours / plain:.2f}",
                f"≤ {target}",
                ours / plain <= target,
            )
        )
    return rows


if __name__ == "__main__":
    harness.main(run)
