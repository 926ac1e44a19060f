"""Healing a restarted replica through real Managers: the survivors' pause, and extra memory.

There is no loader, so the survivors wait for the whole transfer, which goes over loopback.
"""

import contextlib
import importlib
import re
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.transports import Worker, answer, warm_memory

EXTRA_MEMORY_TARGET_MIB = 128


class Heal(NamedTuple):
    pause_seconds: float
    donor_extra_mib: float
    joiner_extra_mib: float


def peak_mib() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak() -> float:
    Path("/proc/self/clear_refs").write_text("5")
    return peak_mib()


def lighthouse(library: str) -> None:
    coord = importlib.import_module("ftrt.coord" if library == "ftrt" else "torchft.coordination")
    server = coord.LighthouseServer(bind="127.0.0.1:0", min_replicas=1)
    answer(server.address())
    sys.stdin.read()


class Replica:
    """The state is `mib` of weights, and a step is 10 ms of work and a small allreduce."""

    def __init__(self, library: str, mib: int, value: float) -> None:
        import torch

        from ftrt.comm.store import serve_store

        self.library = importlib.import_module(library)
        self.new_manager = self.library.Manager
        self.store, _ = serve_store("127.0.0.1")
        self.state = {str(i): torch.full((4 << 20,), value) for i in range(mib // 16)}
        self.gradient = torch.zeros(1024)

    def join(self, name: str, address: str) -> None:
        self.manager = self.new_manager(
            pg=self.library.ProcessGroupGloo(),
            load_state_dict=lambda got: [t.copy_(got[key]) for key, t in self.state.items()],
            state_dict=lambda: self.state,
            min_replica_size=1,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=self.store.port,
            lighthouse_addr=address,
            replica_id=name,
            hostname="127.0.0.1",
            init_sync=False,
        )

    def commit(self) -> int:
        """Commit one step, and return how many replicas took part."""
        while True:
            self.manager.start_quorum()
            time.sleep(0.01)
            self.manager.allreduce(self.gradient).wait()
            if self.manager.should_commit():
                return self.manager.num_participants()


def survivor(library: str, name: str, address: str, mib: int) -> None:
    """Each line is a number of replicas: trains until there are that many, and reports."""
    replica = Replica(library, mib, 1.0)
    replica.join(name, address)
    wanted = []
    threading.Thread(target=lambda: wanted.extend(map(int, sys.stdin)), daemon=True).start()
    longest, baseline, last = 0.0, reset_peak(), time.monotonic()
    while True:
        size = replica.commit()
        longest, last = max(longest, time.monotonic() - last), time.monotonic()
        if wanted and wanted[0] == size:
            del wanted[0]
            answer([longest, peak_mib() - baseline])
            longest, baseline, last = 0.0, reset_peak(), time.monotonic()


def joiner(library: str, name: str, address: str, mib: int) -> None:
    replica = Replica(library, mib, 0.0)
    answer("ready")
    sys.stdin.readline()
    baseline = reset_peak()
    replica.join(name, address)
    for _ in range(10):
        replica.commit()
    extra = peak_mib() - baseline
    assert all(tensor.min() == tensor.max() == 1 for tensor in replica.state.values())
    answer(extra)
    while True:
        replica.commit()


def measure(library: str, mib: int, survivors: int, samples: int) -> Heal:
    """The median pause and the highest extra memory. Between samples the joiner is killed."""
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(Worker(__spec__.name, library, "lighthouse")).hear()

        def start(role: str, name: str) -> Worker:
            return Worker(__spec__.name, library, role, name, address, mib)

        def await_size(size: int) -> list[list[float]]:
            for process in staying:
                process.say(str(size))
            return [process.hear() for process in staying]

        staying = [stack.enter_context(start("survivor", f"s{i}")) for i in range(survivors)]
        heals = []
        for _ in range(samples):
            with start("joiner", "restarted") as joining:
                joining.hear()
                await_size(survivors)
                warm_memory(2 * min(mib, 1024))
                await_size(survivors)  # a pause is counted from here
                joining.say("go")
                pauses, extras = zip(*await_size(survivors + 1), strict=True)
                heals.append(Heal(max(pauses), max(extras), joining.hear()))
    pauses, donors, joiners = zip(*heals, strict=True)
    return Heal(statistics.median(pauses), max(donors), max(joiners))


def memory_row(what: str, ours: float, baseline: str) -> Row:
    target = f"at most {EXTRA_MEMORY_TARGET_MIB} MiB"
    return Row(what, f"{ours:.0f} MiB", baseline, "", target, ours <= EXTRA_MEMORY_TARGET_MIB)


def beside_torchft(mib: int, samples: int) -> list[Row]:
    ours, theirs = (measure(library, mib, 2, samples) for library in ("ftrt", "torchft"))
    what, ratio = f"Healing {mib} MiB", ours.pause_seconds / theirs.pause_seconds
    return [
        Row(
            f"{what}: two survivors' longest time between commits",
            f"{ours.pause_seconds:.2f} s",
            f"torchft {theirs.pause_seconds:.2f} s",
            f"{ratio:.2f}",
            "at most 0.5",
            ratio <= 0.5,
        ),
        *(
            memory_row(
                f"{what}: the {side}'s extra memory", ours[i], f"torchft {theirs[i]:.0f} MiB"
            )
            for i, side in ((1, "donor"), (2, "joiner"))
        ),
    ]


def eight_times(mib: int, samples: int) -> list[Row]:
    """With one survivor, so that two copies are all that must fit in memory."""
    what = f"Healing {8 * mib} MiB from one survivor"
    if psutil.virtual_memory().available < (16 * mib + 2048) << 20:
        return [Row(what, "not run: too little free memory")]
    small, large = measure("ftrt", mib, 1, samples), measure("ftrt", 8 * mib, 1, 1)
    ratio = large.pause_seconds / small.pause_seconds
    return [
        Row(
            f"{what}: its pause",
            f"{large.pause_seconds:.2f} s",
            f"{mib} MiB: {small.pause_seconds:.2f} s",
            f"{ratio:.1f}",
            "linear: at most 8, plus a quarter for noise",
            ratio <= 10,
        ),
        memory_row(
            f"{what}: extra memory on either side",
            max(large[1:]),
            f"{mib} MiB: {max(small[1:]):.0f} MiB",
        ),
    ]


def run(quick: bool = False) -> list[Row]:
    mib, samples = (128, 1) if quick else (1024, 3)
    return beside_torchft(mib, samples) + eight_times(mib, samples)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker", library, "lighthouse"]:
            lighthouse(library)
        case ["worker", library, role, name, address, mib]:
            {"survivor": survivor, "joiner": joiner}[role](library, name, address, int(mib))
        case _:
            harness.main(run)
