"""Both transports between two processes, beside torchft's."""

import contextlib
import importlib
import json
import mmap
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from functools import partial

from benchmarks import harness
from benchmarks.harness import Row

TIMEOUT = timedelta(seconds=120)
CASES = {
    "http": "`HTTPTransport`",
    "chunks": "`HTTPTransport`, `num_chunks=4`",
    "pg": "`PGTransport` on Gloo",
    "pg_in_place": "`PGTransport` on Gloo, with `state_dict`",
}


def warm_memory(mib: int) -> None:
    """Touch and free memory, so that whoever allocates next pays only the kernel's price.

    A virtual machine may hand free pages back to its host, and they are then many times slower.
    """
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    mmap.mmap(-1, mib << 20, flags).close()


def worker(library: str, rank: int, port: int, mib: int) -> None:
    """Rank 0 sends and rank 1 receives, once for each case named on standard input."""
    import torch
    import torch.distributed as dist

    ckpt = ".ckpt" if library == "ftrt" else ".checkpointing.{}_transport"
    http = importlib.import_module(library + ckpt.format("http")).HTTPTransport
    over_group = importlib.import_module(library + ckpt.format("pg")).PGTransport
    store = dist.TCPStore("127.0.0.1", port)
    groups = importlib.import_module("ftrt.comm" if library == "ftrt" else "torchft.process_group")
    pg = groups.ProcessGroupGloo(TIMEOUT)
    state = {str(i): torch.zeros(4 << 20) for i in range(mib // 16)}
    transports = {
        "http": http(TIMEOUT, 0),
        "chunks": http(TIMEOUT, 4),
        "pg": over_group(pg, TIMEOUT, torch.device("cpu")),
        "pg_in_place": over_group(pg, TIMEOUT, torch.device("cpu"), lambda: state),
    }
    if library == "ftrt":  # last, as under a Manager
        pg.configure(f"127.0.0.1:{port}/ftrt", str(rank), rank, 2)
    else:
        pg.set_rank_info(str(rank), 0, 1)
        groups.reconfigure_with_store(pg, f"127.0.0.1:{port}/torchft", rank, 2)
    for step, line in enumerate(sys.stdin, 1):
        transport, key = transports[line.strip()], f"{library}/{step}"
        if rank == 0:
            for tensor in state.values():
                tensor[-1] = step
            store.set(key, transport.metadata())
        metadata = store.get(key).decode()
        pg.allreduce([torch.zeros(1)], dist.ReduceOp.SUM).wait()
        start = time.perf_counter()
        if rank == 0:
            transport.send_checkpoint([1], step, state, TIMEOUT)
        else:
            got = transport.recv_checkpoint(0, metadata, step, TIMEOUT)
        elapsed = time.perf_counter() - start
        if rank == 1:
            assert all(got[name][-1] == step for name in state)
            del got
        pg.allreduce([torch.zeros(1)], dist.ReduceOp.SUM).wait()
        transport.disallow_checkpoint()
        answer(elapsed)


class Worker(contextlib.AbstractContextManager):
    """`python -m MODULE worker LIBRARY ARGS`, which reads lines and answers in JSON."""

    def __init__(self, module: str, library: str, *args: object) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", module, "worker", library, *map(str, args)],
            env=harness.environment(library) | {"GLOO_SOCKET_IFNAME": "lo"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def say(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # `hear` says why
            print(line, file=self._process.stdin, flush=True)

    def hear(self):
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"a worker ended:\n{self._log.read()[-3000:]}")
        return json.loads(line)

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()


def answer(value: object) -> None:
    print(json.dumps(value), flush=True)


def run(quick: bool = False) -> list[Row]:
    from ftrt.comm.store import serve_store

    mib, samples = (128, 1) if quick else (1024, 15)
    store, _ = serve_store("127.0.0.1")
    rows = []
    with contextlib.ExitStack() as stack:
        pairs = {
            library: [
                stack.enter_context(Worker(__spec__.name, library, rank, store.port, mib))
                for rank in range(2)
            ]
            for library in ("ftrt", "torchft")
        }

        def transfer(library: str, case: str) -> float:
            if case != "pg_in_place":
                warm_memory(2 * mib)
            for process in pairs[library]:
                process.say(case)
            return [process.hear() for process in pairs[library]][1]

        for library in pairs:  # so that nobody is still importing while another is timed
            transfer(library, "pg_in_place")
        for case, name in CASES.items():
            samplers = {library: partial(transfer, library, case) for library in pairs}
            ours, theirs = harness.paired(
                samplers, samples * (3 if case == "pg_in_place" else 1)
            ).values()
            measure = f"{mib} MiB over loopback: {name}"
            figures = f"{ours:.2f} s", f"torchft {theirs:.2f} s", f"{ours / theirs:.2f}"
            rows.append(Row(measure, *figures, "≤ 1", ours <= theirs))
    return rows


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        worker(sys.argv[2], *map(int, sys.argv[3:]))
    else:
        harness.main(run)
