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


def share_out(
    replicas: list[int], ranks: int, first_rank: int = 0
) -> dict[int, list[dict[str, str]]]:
    """For each rank of each replica, the variables that keep it to its share."""
    processes = len(replicas) * ranks
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = _env.text("OMP_NUM_THREADS") or str(max((cores or 1) // processes, 1))
    shares = {index: [{"OMP_NUM_THREADS": threads} for _ in range(ranks)] for index in replicas}
    variable, gpus = _visible_gpus()
    if not gpus:
        return shares
    each = max(len(gpus) // len(replicas), min(ranks, len(gpus)))
    for position, replica in enumerate(replicas):
        for share in shares[replica]:
            share[variable] = ",".join(gpus[(position * each + i) % len(gpus)] for i in range(each))
    if len(gpus) < processes:
        outcome = _let_nccl_share(shares, first_rank, within_replicas=len(gpus) < ranks)
        console.say(
            f"warning: {processes} ranks share {console.count(len(gpus), 'GPU')}, {outcome}"
        )
    return shares


def _let_nccl_share(
    shares: dict[int, list[dict[str, str]]], first_rank: int, within_replicas: bool
) -> str:
    """NCCL refuses two ranks with the same host and GPU, so name hosts that differ."""
    if _env.text("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return "and take turns"
    if _env.text("NCCL_HOSTID"):
        return "which NCCL refuses while they have the same NCCL_HOSTID: unset it"
    for replica, ranks in shares.items():
        for rank, share in enumerate(ranks):
            # Ranks with GPUs of their own stay on one host, and keep NVLink for their own groups.
            share["NCCL_HOSTID"] = f"ftrt-{replica}-{first_rank + (rank if within_replicas else 0)}"
            # Multi-node NVLink would take these hosts for parts of one machine again.
            share["NCCL_MNNVL_ENABLE"] = _env.text("NCCL_MNNVL_ENABLE") or "0"
    return "and take turns"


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
