"""DDP, DiLoCo and Streaming DiLoCo on a 100 Mbit/s link, and DiLoCo's numbers beside torchft's.

All three are ftrt's, on two replicas of the demo's model with the same batches. DiLoCo syncs every
50 steps. Bytes are counted on the interface. Of each sync's two waits the shorter counts, since the
other also waits for the slower replica.
"""

import contextlib
import importlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from benchmarks import harness, links
from benchmarks.harness import Row
from ftrt.launch.demo_model import CharDataset, CharTransformer, load_text, loss_fn

SYNC_EVERY, BATCH_SIZE, DELAY = 50, 16, 5
PORT = 29510  # in a namespace of our own


@dataclass(frozen=True)
class Variant:
    name: str
    ddp: bool = False
    streaming: bool = False
    fp8: bool = False
    buckets: bool = True
    delay: int = 0
    alpha: float = 0.0
    sync_every: int = SYNC_EVERY


DDP = Variant("DDP", ddp=True)
DILOCO = Variant("DiLoCo")
UNDELAYED = Variant("Streaming DiLoCo, FP8", streaming=True, fp8=True)
DELAYED = Variant(
    f"Streaming DiLoCo, FP8, delay {DELAY}", streaming=True, fp8=True, delay=DELAY, alpha=0.5
)
BESIDE_TORCHFT = [
    Variant("DiLoCo", buckets=False, sync_every=4),
    Variant("Streaming DiLoCo", streaming=True, buckets=False, delay=1, alpha=0.25, sync_every=6),
]


def waited_s() -> float:
    """A clock that runs only while this thread does not."""
    return time.perf_counter() - time.thread_time()


class Replica:
    def __init__(self, library: str, index: int, side: links.Side, lighthouse: str) -> None:
        self.library, self.index, self.side = library, index, side
        self.lighthouse = f"http://{lighthouse}:{PORT}"
        self.data = CharDataset(load_text())
        self.held_out = len(self.data) * 9 // 10

    def batch(self, low: int, high: int, size: int, generator: torch.Generator):
        starts = torch.randint(low, high - self.data.context, (size,), generator=generator)
        return [torch.stack(part) for part in zip(*(self.data[s] for s in starts), strict=True)]

    @torch.no_grad()
    def held_out_loss(self, model) -> float:
        x, y = self.batch(self.held_out, len(self.data), 256, torch.Generator().manual_seed(9))
        return loss_fn(model(x), y).item()

    @contextlib.contextmanager
    def manager(self, model):
        package, host = importlib.import_module(self.library), self.side.address
        store = torch.distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        manager = package.Manager(
            pg=package.ProcessGroupGloo(),
            load_state_dict=model.load_state_dict,
            state_dict=model.state_dict,
            min_replica_size=2,
            use_async_quorum=self.library == "ftrt",
            init_sync=False,
            rank=0,
            world_size=1,
            store_addr=host,
            store_port=store.port,
            lighthouse_addr=self.lighthouse,
            replica_id=f"replica{self.index}",
            hostname=host,
        )
        yield manager
        manager.shutdown()

    def algorithm(self, variant: Variant, manager, model, adam):
        module = "ftrt" if self.library == "ftrt" else "torchft.local_sgd"
        fragments = model.fragments() if variant.streaming else [model]
        outers = [torch.optim.SGD(f.parameters(), 0.7, 0.5, nesterov=True) for f in fragments]
        return importlib.import_module(module).DiLoCo(
            manager,
            fragments,
            adam,
            outers,
            variant.sync_every,
            pin_memory=False,
            use_bucketization=variant.buckets,
            should_quantize=variant.fp8,
            fragment_sync_delay=variant.delay,
            fragment_update_alpha=variant.alpha,
        )

    def train(self, variant: Variant, steps: int) -> dict:
        torch.manual_seed(0)
        module = model = CharTransformer(self.data.vocabulary_size)
        optimizer = adam = torch.optim.AdamW(module.parameters(), 3e-3)
        generator = torch.Generator().manual_seed(self.index)
        blocked, losses, since = [], [], [0.0]

        def start_clock(*_) -> None:
            since[0] = waited_s()

        with contextlib.ExitStack() as stack:
            manager = stack.enter_context(self.manager(module))
            for _ in range(2 * variant.fp8):  # compiles the kernels, and keeps the fragments' order
                manager.start_quorum()
                manager.allreduce(torch.ones(10**5), should_quantize=True)
                assert manager.should_commit()
            if variant.ddp:
                package = importlib.import_module(self.library)
                model = package.DistributedDataParallel(manager, module)
                optimizer = package.Optimizer(manager, adam)
            else:
                adam.register_step_post_hook(start_clock)  # DiLoCo's own hook runs after it
                stack.enter_context(self.algorithm(variant, manager, module, adam))
            sent, first_step = self.side.bytes_sent(), manager.current_step()
            began = time.perf_counter()
            for step in range(1, steps + 1):
                optimizer.zero_grad()
                x, y = self.batch(0, self.held_out, BATCH_SIZE, generator)
                loss = loss_fn(model(x), y)
                start_clock()
                loss.backward()
                optimizer.step()
                blocked.append(waited_s() - since[0])
                if step % SYNC_EVERY == 0:
                    losses.append(self.held_out_loss(module))
            seconds, sent = time.perf_counter() - began, self.side.bytes_sent() - sent
            period = 1 if variant.ddp else variant.sync_every // (1 + variant.streaming)
            assert manager.current_step() - first_step == steps // period, "a step was dropped"
        return {
            "bytes": sent,
            "seconds": seconds,
            "blocked": torch.tensor(blocked).view(-1, period).sum(1),
            "losses": losses,
            "weights": torch.nn.utils.parameters_to_vector(module.parameters()).detach(),
        }


def worker(job: dict) -> None:
    replica = Replica(job["library"], job["index"], links.Side(**job["side"]), job["lighthouse"])
    variants = [Variant(**variant) for variant in job["variants"]]
    torch.save([replica.train(variant, job["steps"]) for variant in variants], job["output"])


def lighthouse(library: str, host: str) -> None:
    coord = importlib.import_module("ftrt.coord" if library == "ftrt" else "torchft.coordination")
    server = coord.LighthouseServer(bind=f"{host}:{PORT}", min_replicas=2)
    print(server.address(), flush=True)
    sys.stdin.read()


def measure(library: str, variants: list[Variant], steps: int, apart: bool = True) -> list[tuple]:
    """Both replicas' results for each variant. Unless `apart`, they share one side's loopback."""
    with contextlib.ExitStack() as stack:
        sides = stack.enter_context(links.link(gbit_per_s=0.1, burst_kib=8))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((folder / "log").open("w+"))

        def start(side: links.Side, *arguments: str, **pipes) -> subprocess.Popen:
            command = [*side.prefix, sys.executable, "-m", "benchmarks.diloco", *arguments]
            child = subprocess.Popen(command, env=harness.environment(library), stderr=log, **pipes)
            stack.callback(child.wait)
            stack.callback(child.kill)
            return child

        host, pipe = sides[0].address, subprocess.PIPE
        start(sides[0], "lighthouse", library, host, stdin=pipe, stdout=pipe).stdout.readline()
        job = {"library": library, "lighthouse": host, "steps": steps}
        job["variants"] = [asdict(variant) for variant in variants]
        workers = []
        for index, side in enumerate(sides if apart else sides[:1] * 2):
            own = {"index": index, "side": asdict(side), "output": str(folder / str(index))}
            workers.append(start(side, "worker", json.dumps(job | own)))
        if any(child.wait(timeout=600) for child in workers):
            raise RuntimeError(f"a {library} replica failed:\n{Path(log.name).read_text()[-3000:]}")
        return list(zip(*(torch.load(folder / str(index)) for index in range(2)), strict=True))


@dataclass
class Outcome:
    megabytes: float
    seconds: float
    blocked_s: float
    """Summed over the syncs, for the replica that waited less: the other also waited for it."""
    losses: list[float]

    @classmethod
    def of(cls, left: dict, right: dict) -> "Outcome":
        return cls(
            (left["bytes"] + right["bytes"]) / 2e6,
            max(left["seconds"], right["seconds"]),
            torch.minimum(left["blocked"], right["blocked"]).sum().item(),
            [(a + b) / 2 for a, b in zip(left["losses"], right["losses"], strict=True)],
        )


def plot(outcomes: dict[Variant, Outcome]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.6), layout="constrained")
    sent, blocked, loss = figure.subplots(1, 3)
    colors = [f"C{index}" for index in range(len(outcomes))]
    for axes, title, values in [
        (sent, "Sent by each replica (MB)", [o.megabytes for o in outcomes.values()]),
        (blocked, "Blocked on the wire (s)", [o.blocked_s for o in outcomes.values()]),
    ]:
        axes.bar_label(axes.bar(range(len(values)), values, color=colors, log=True), fmt="%.3g")
        axes.set(title=title, xticks=[])
    for variant, outcome in outcomes.items():
        steps = [SYNC_EVERY * (index + 1) for index in range(len(outcome.losses))]
        loss.plot(steps, outcome.losses, marker=".", label=variant.name)
    loss.set(title="Held-out loss at equal tokens", xlabel="inner steps")
    loss.legend()
    harness.save_plot(figure, "diloco")


def on_a_slow_link(steps: int, quick: bool) -> list[Row]:
    variants = [DDP, DILOCO, UNDELAYED, DELAYED]
    results = measure("ftrt", variants, steps)
    outcomes = {v: Outcome.of(*pair) for v, pair in zip(variants, results, strict=True)}
    if not quick:
        plot(outcomes)
    ddp, rows = outcomes[DDP], []
    for variant in variants[1:]:
        own, what = outcomes[variant], f"{variant.name}, {steps} steps at 100 Mbit/s"
        fewer = ddp.megabytes / own.megabytes
        target = ("at least 100 times fewer", fewer >= 100) if variant.fp8 else ()
        sizes = f"{own.megabytes:.2f} MB", f"DDP {ddp.megabytes:.0f} MB"
        rows.append(Row(f"{what}: sent by each replica", *sizes, f"{fewer:.0f}", *target))
        base = UNDELAYED if variant.delay else DDP
        name, theirs = "no delay" if variant.delay else "DDP", outcomes[base].blocked_s
        share = own.blocked_s / theirs
        target = ("at most 0.5", share <= 0.5) if variant.delay else ()
        waits = f"{own.blocked_s:.3f} s", f"{name} {theirs:.3f} s"
        rows.append(Row(f"{what}: blocked on the wire", *waits, f"{share:.2g}", *target))
        times = f"{own.seconds:.1f} s", f"DDP {ddp.seconds:.1f} s"
        rows.append(Row(f"{what}: whole run", *times, f"{own.seconds / ddp.seconds:.2f}"))
        losses = f"{own.losses[-1]:.3f}", f"DDP {ddp.losses[-1]:.3f}"
        rows.append(
            Row(f"{what}: held-out loss", *losses, f"{own.losses[-1] / ddp.losses[-1]:.3f}")
        )
    return rows


def beside_torchft(steps: int = 24) -> list[Row]:
    # torchft meets at the machine's name, which cannot tell two namespaces apart.
    ours, theirs = (measure(name, BESIDE_TORCHFT, steps, False) for name in ("ftrt", "torchft"))
    rows = []
    for variant, own, peer in zip(BESIDE_TORCHFT, ours, theirs, strict=True):
        pairs = zip(own, peer, strict=True)
        gap = max((a["weights"] - b["weights"]).abs().max().item() for a, b in pairs)
        what = f"{variant.name}, {steps} steps: largest difference in a weight"
        rows.append(Row(what, f"{gap:g}", "torchft, unbucketed", "", "0", gap == 0))
    return rows


def run(quick: bool = False) -> list[Row]:
    try:
        return on_a_slow_link(100 if quick else 600, quick) + beside_torchft()
    except links.Unavailable as reason:
        print(f"skipped: {reason}", file=sys.stderr)
        return []


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker", job]:
            worker(json.loads(job))
        case ["lighthouse", library, host]:
            lighthouse(library, host)
        case _:
            harness.main(run)
