"""Shares this machine's accelerators and cores out among replicas."""

import os
import subprocess

from ftrt import _env
from ftrt.launch import console

_VISIBILITY_VARIABLES = (
    "HIP_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)


def share_out(replicas: int, ranks: int) -> list[dict[str, str]]:
    """For each replica, the variables that keep it to its share."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = _env.text("OMP_NUM_THREADS") or str(max((cores or 1) // (replicas * ranks), 1))
    shares = [{"OMP_NUM_THREADS": threads} for _ in range(replicas)]
    variable, gpus = _visible_gpus()
    if gpus:
        if len(gpus) < replicas * ranks:
            console.say(
                f"warning: {replicas * ranks} ranks share {console.count(len(gpus), 'GPU')}, "
                "which Gloo allows and NCCL does not"
            )
        each = max(len(gpus) // replicas, min(ranks, len(gpus)))
        for index, share in enumerate(shares):
            share[variable] = ",".join(gpus[(index * each + i) % len(gpus)] for i in range(each))
    return shares


def _visible_gpus() -> tuple[str, list[str]]:
    for variable in _VISIBILITY_VARIABLES:
        if variable in os.environ:  # here an empty value means "none", as it does to the drivers
            names = [name.strip() for name in os.environ[variable].split(",")]
            return variable, [name for name in names if name not in ("", "-1")]
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        listing = ""
    found = sum(line.startswith("GPU ") for line in listing.splitlines())
    return "CUDA_VISIBLE_DEVICES", [str(index) for index in range(found)]
