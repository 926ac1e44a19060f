"""FP8 allreduce and reduce-scatter beside fp32 on the same Gloo group, between processes.

FP8 sends 1/3.94 of the bytes, which bounds its gain on the shaped link. On loopback, and above all
with more processes than cores, the rows compare CPU time.
"""

import contextlib
import json
import subprocess
import sys
import time

import torch
from torch.distributed import ReduceOp

from benchmarks import harness, links
from benchmarks.harness import Row
from ftrt.comm import ProcessGroupGloo, allreduce_quantized, reduce_scatter_quantized
from ftrt.comm.store import serve_store

MIB = 1 << 20
SHAPED = "1 Gbit/s"
TARGETS = {
    ("allreduce", 0.25, 2, SHAPED): 1.0,
    ("allreduce", 64, 2, SHAPED): 3.5,
    ("allreduce", 64, 2, "loopback"): 1.2,
}
LOOPBACK = ["env", "GLOO_SOCKET_IFNAME=lo"]


def _fp32_reduce_scatter(group, part: torch.Tensor, values: torch.Tensor, arrived) -> None:
    """Gloo's own is an allreduce, which sends twice these bytes."""
    rank, shares = group.rank(), values.view(group.size(), -1)
    peers = [peer for peer in range(len(shares)) if peer != rank]
    works = [group.recv([row], peer, 0) for row, peer in zip(arrived, peers, strict=True)]
    for work in works + [group.send([shares[peer]], peer, 0) for peer in peers]:
        work.wait()
    torch.add(shares[rank], arrived[0], out=part)
    for row in arrived[1:]:
        part += row


def _measure(group: ProcessGroupGloo, mib: float, samples: int) -> dict[str, float]:
    original = torch.randn(int(mib * MIB) // 4)
    values, part = original.clone(), torch.zeros(len(original) // group.size())
    op, arrived = ReduceOp.SUM, torch.zeros(group.size() - 1, len(part))
    calls = {
        "allreduce": lambda: allreduce_quantized([values], op, group).wait(),
        "fp32 allreduce": lambda: group.allreduce([values], op).wait(),
        "reduce-scatter": lambda: reduce_scatter_quantized(part, [values], op, group).wait(),
        "fp32 reduce-scatter": lambda: _fp32_reduce_scatter(group, part, values, arrived),
    }

    def sampler(call):
        def sample() -> float:
            values.copy_(original)
            group.barrier().wait()
            start = time.perf_counter()
            call()
            slowest = torch.tensor(time.perf_counter() - start)
            group.allreduce([slowest], ReduceOp.MAX).wait()
            return slowest.item()

        sample()
        return sample

    return harness.paired({name: sampler(call) for name, call in calls.items()}, samples)


def work(rank: int, size: int, address: str, sizes_mib: list[float], samples: int) -> None:
    """Rank 0 is given a host, and prints its store's address and then the results."""
    if rank == 0:
        _server, address = serve_store(address)
        print(address, flush=True)
    group = ProcessGroupGloo()
    group.configure(f"{address}/fp8", str(rank), rank, size)
    results = [_measure(group, mib, samples * (24 if mib < 1 else 1)) for mib in sizes_mib]
    if rank == 0:
        print(json.dumps(results))
    group.shutdown()


def _rows(wire: str, prefixes: list[list[str]], host: str, sizes_mib: list[float], samples: int):
    size = len(prefixes)
    with contextlib.ExitStack() as cleanup:

        def start(rank: int, address: str) -> subprocess.Popen:
            arguments = (rank, size, address, sizes_mib, samples)
            code = f"from benchmarks.fp8_collectives import work; work{arguments!r}"
            process = subprocess.Popen(
                [*prefixes[rank], sys.executable, "-W", "ignore::FutureWarning", "-c", code],
                env=harness.environment("ftrt"),
                stdout=subprocess.PIPE,
                text=True,
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        first = start(0, host)
        address = first.stdout.readline().strip()
        for process in [first, *(start(rank, address) for rank in range(1, size))]:
            if process.wait():
                raise RuntimeError(f"a worker exited with status {process.returncode}")
        results = json.loads(first.stdout.read())
    for name in ("allreduce", "reduce-scatter"):
        for mib, seconds in zip(sizes_mib, results, strict=True):
            ours, plain = seconds[name], seconds[f"fp32 {name}"]
            target = TARGETS.get((name, mib, size, wire))
            yield Row(
                f"FP8 {name}, {mib:g} MiB, {size} processes, {wire}",
                f"{ours * 1e3:.1f} ms",
                f"fp32 {plain * 1e3:.1f} ms",
                f"{plain / ours:.2f}x",
                f"at least {target}x" if target else "",
                plain / ours >= target if target else None,
            )


def run(quick: bool = False) -> list[Row]:
    sizes_mib = [64] if quick else [0.25, 4, 64]
    rows = []
    try:
        for mib in sizes_mib:
            with links.link(gbit_per_s=1, burst_kib=8 if mib < 1 else 128) as (left, right):
                prefixes = [left.prefix, right.prefix]
                rows += _rows(SHAPED, prefixes, left.address, [mib], 3 if quick else 7)
    except links.Unavailable as reason:
        rows.append(Row(f"FP8 collectives, {SHAPED}", f"unmeasured: {reason}"))
    rows += _rows("loopback", [LOOPBACK] * 2, "127.0.0.1", sizes_mib, 9 if quick else 31)
    for size in () if quick else (4, 8):
        rows += _rows("loopback", [LOOPBACK] * size, "127.0.0.1", [4, 64], 5)
    return rows


if __name__ == "__main__":
    harness.main(run)
