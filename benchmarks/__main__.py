"""Run the benchmarks, each in a process of its own, and write docs/benchmarks.md."""

import argparse
import ast
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import harness

SECTIONS = {
    "round": "The cost of a round",
    "ddp_step": "A step, against plain DDP",
    "trainers": "A step of the Trainer, Lightning and Accelerate",
    "recovery": "Recovery from a kill",
    "mending": "Deaths, joins and slow replicas, with the loader",
    "warm": "Warm restarts",
    "heal": "Healing",
    "soak": "Soak",
    "finetune": "Fine-tuning a real model through a kill",
    "scale": "The lighthouse at scale",
    "reconfigure": "Reconfiguring a group",
    "transports": "State transports",
    "checkpoint": "Checkpoints",
    "many_tensors": "A state of many small tensors",
    "export": "Exporting a model",
    "trainable": "Only what trains",
    "loader": "The data loader",
    "streams": "Streams",
    "evaluation": "A shared evaluation",
    "fp8_kernels": "FP8 kernels on a CPU",
    "fp8_collectives": "FP8 collectives",
    "fp8_loss": "FP8 and the loss",
    "fp8_gpu": "FP8 kernels on a GPU",
    "diloco": "DiLoCo on a slow link",
    "drop_in": "The same script on both libraries",
}
MACHINE = harness.RESULTS / "machine.txt"


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}, {memory:.0f} GiB, "
        f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')}, "
        f"{harness.PEER_PACKAGE.replace('==', ' ')}"
    )


def page() -> str:
    parts = [
        "# Benchmarks",
        "`make bench` runs them all and writes this page. Where two things are compared, both were "
        "measured in the same run. Except for the GPU's rows, all processes shared one machine:",
        MACHINE.read_text().strip() + ".",
    ]
    for name, title in SECTIONS.items():
        saved = harness.RESULTS / f"{name}.json"
        method = ast.get_docstring(ast.parse(Path(__file__).with_name(f"{name}.py").read_text()))
        parts += [f"## {title}", f"`python -m benchmarks.{name}`", method]
        if not saved.exists():
            parts.append("Not measured.")
            continue
        parts.append(harness.table([harness.Row(**row) for row in json.loads(saved.read_text())]))
        plots = sorted(harness.PLOTS.glob(f"{name}*.png"))
        parts += [f"![{title}](img/{plot.name})" for plot in plots]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--page-only", action="store_true", help="use the saved results")
    args = parser.parse_args()
    if unknown := set(args.names) - SECTIONS.keys():
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    failed = []
    for name in [] if args.page_only else args.names or SECTIONS:
        print(f"\n{SECTIONS[name]}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if subprocess.run(command, cwd=harness.ROOT).returncode:
            failed.append(name)
    if not (args.page_only and MACHINE.exists()):
        harness.RESULTS.mkdir(exist_ok=True)
        MACHINE.write_text(machine() + "\n")
    (harness.ROOT / "docs" / "benchmarks.md").write_text(page())
    if failed:
        print(f"failed, so any earlier results stand: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
