"""What the benchmarks share: result rows, paired sampling, the peer, and plots."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
PLOTS = ROOT / "docs" / "img"
PEER = ROOT / ".peer"
# torchft fails on import with a current OpenTelemetry, so it gets a folder of its own.
PEER_PACKAGE = "torchft-nightly==2026.10.26"
PEER_NEEDS = ["opentelemetry-sdk==1.39.1", "opentelemetry-exporter-otlp-proto-http==1.39.1"]


@dataclass
class Row:
    """One line of docs/benchmarks.md."""

    measure: str
    ours: str
    baseline: str = ""
    """What it is compared with, named: "torchft 5.1 s"."""
    ratio: str = ""
    target: str = ""
    met: bool | None = None


def _orders(names: list[str]) -> Iterator[list[str]]:
    for first in range(len(names)):
        yield (order := names[first:] + names[:first])
        yield order[::-1]


def paired(samplers: dict[str, Callable[[], float]], samples: int) -> dict[str, float]:
    """The median of each sampler. They take turns, in every order alike.

    One that follows itself finds its caches warm, so none may have the middle place for good.
    """
    taken = {name: [] for name in samplers}
    for order in itertools.islice(itertools.cycle(_orders(list(samplers))), samples):
        for name in order:
            taken[name].append(samplers[name]())
    return {name: statistics.median(values) for name, values in taken.items()}


def environment(library: str) -> dict[str, str]:
    """The environment of a worker that imports `library`. Installs torchft on first use."""
    paths = [ROOT]
    if library == "torchft":
        if not (PEER / "torchft").exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(PEER)]
            subprocess.run([*pip, *PEER_NEEDS], check=True)
            subprocess.run([*pip, "--no-deps", PEER_PACKAGE], check=True)
        paths.append(PEER)
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}


def save_plot(figure, name: str) -> None:
    PLOTS.mkdir(exist_ok=True)
    figure.savefig(PLOTS / f"{name}.png", dpi=110, bbox_inches="tight")


def table(rows: list[Row]) -> str:
    lines = ["| Measure | ftrt | Compared with | Ratio | Target |", "|---|---|---|---|---|"]
    for row in rows:
        verdict = {True: " (met)", False: " (**missed**)", None: ""}[row.met]
        cells = [row.measure, row.ours, row.baseline, row.ratio, row.target + verdict]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(run: Callable[..., list[Row]]) -> None:
    """The command line of one benchmark. A full run is saved for docs/benchmarks.md."""
    module = sys.modules[run.__module__]
    parser = argparse.ArgumentParser(description=module.__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer samples; nothing is saved")
    quick = parser.parse_args().quick
    rows = run(quick=quick)
    print(table(rows))
    if rows and not quick:
        RESULTS.mkdir(exist_ok=True)
        saved = json.dumps([asdict(row) for row in rows], indent=1)
        (RESULTS / f"{Path(module.__file__).stem}.json").write_text(saved + "\n")
