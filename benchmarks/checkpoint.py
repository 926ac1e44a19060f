"""How long a checkpoint holds up training, beside one copy of the state.

ftrt keeps a buffer of the state's size, and fills its pages in the background beforehand. Most of
`clone()`'s time goes to fresh pages, so `copy_()` is the floor.
"""

import statistics
import tempfile
import threading
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Row

EVERY = 3


def timed(function) -> float:
    start = time.perf_counter()
    result = function()  # freed after the clock has stopped
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def run(quick: bool = False) -> list[Row]:
    import torch

    import ftrt

    torch.set_num_threads(1)
    mib, samples = (128, 2) if quick else (1024, 5)
    state = {str(i): torch.ones(4 << 20) for i in range(mib // 16)}
    resident = [tensor.clone() for tensor in state.values()]
    pauses, clones, copies, writes = [], [], [], []
    with tempfile.TemporaryDirectory() as directory:
        with ftrt.Manager(ftrt.ProcessGroupGloo(), state.update, lambda: state) as manager:
            ftrt.Checkpointer(manager, directory, EVERY, keep=1)

            def step() -> None:
                manager.start_quorum()
                assert manager.should_commit()

            step()
            for _ in range(samples):
                while manager.current_step() % EVERY:
                    step()
                while any(thread.name == "ftrt-disk" for thread in threading.enumerate()):
                    time.sleep(0.005)  # as the steps between real checkpoints would take
                clones.append(timed(lambda: [tensor.clone() for tensor in state.values()]))
                copies.append(
                    timed(lambda: list(map(torch.Tensor.copy_, resident, state.values())))
                )
                written = Path(directory, f"step-{manager.current_step():08d}")
                pauses.append(timed(step))
                start = time.perf_counter()
                while not written.exists():
                    time.sleep(0.005)
                writes.append(time.perf_counter() - start)
        with ftrt.Manager(ftrt.ProcessGroupGloo(), state.update, lambda: state) as manager:
            ftrt.Checkpointer(manager, directory, EVERY)
            resume = timed(manager.start_quorum)
            assert manager.current_step() == samples * EVERY

    clone, copy, later = map(statistics.median, (clones, copies, pauses[1:]))
    what = f"Checkpoint of {mib} MiB"
    rows = [
        Row(
            f"{what}: the pause, {which}",
            f"{pause:.3f} s",
            f"`clone()` of the state {clone:.3f} s; `copy_()` into resident memory {copy:.3f} s",
            f"{pause / clone:.2f}; {pause / copy:.2f}",
            "at most one `clone()`",
            pause <= clone,
        )
        for which, pause in (("the first time", pauses[0]), ("later", later))
    ]
    return [
        *rows,
        Row(f"{what}: writing in the background", f"{statistics.median(writes):.2f} s"),
        Row(f"{what}: verifying and resuming, from the page cache", f"{resume:.2f} s"),
    ]


if __name__ == "__main__":
    harness.main(run)
