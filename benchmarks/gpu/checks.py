"""The checks, in the order in which they start."""

import signal
from functools import partial

import ftrt
from benchmarks.gpu import collectives, faults, programs, speed
from benchmarks.gpu.runner import Check
from benchmarks.gpu.training import Job

FIRST = Check("nccl", collectives.first_allreduce, limit_s=60, alone=True)
"""If it fails, the others use Gloo."""

CHECKS = [
    FIRST,
    # These come before any check that could leave a stuck kernel on the GPU.
    Check("fp8-speed", speed.fp8_speed, limit_s=90, alone=True),
    Check("step-time", speed.step_time, limit_s=90, alone=True),
    Check("memory", faults.memory_after_reconfiguring, limit_s=90, alone=True),
    Check("fp8-bytes", speed.fp8_bytes),
    Check("collectives", collectives.every_collective),
    Check("baby-nccl", collectives.in_a_subprocess, needs_nccl=True),
    Check(
        "gloo",
        partial(collectives.every_collective, kind=ftrt.ProcessGroupGloo),
        needs_gpu="Gloo copies to and from a GPU in C++",
    ),
    Check("baby-gloo", partial(collectives.every_collective, kind=ftrt.ProcessGroupBabyGloo)),
    Check("transports", collectives.transports),
    Check("hsdp-survivor", Job("hsdp", survivor_alone=True), needs_nccl=True),
    Check("hsdp", Job("hsdp")),
    Check("hsdp-offload", Job("hsdp", offload=True, heals_over_group=True)),
    Check("ddp", Job("ddp")),
    Check("ddp-mends", Job("ddp", mends=True)),
    Check("hsdp-mends", Job("hsdp", mends=True)),
    Check("ddp-fp8", Job("ddp", fp8=True, heals_over_group=True)),
    Check("ddp-from-disk", Job("ddp", from_disk=True)),
    Check("diloco", Job("diloco")),
    Check("diloco-fp8", Job("diloco", fp8=True, heals_over_group=True)),
    Check("local-sgd", Job("local_sgd")),
    Check("killed-connecting", faults.killed_connecting, needs_nccl=True),
    Check("killed-in-collective", partial(faults.lost_in_collective, how=signal.SIGKILL)),
    Check("frozen", partial(faults.lost_in_collective, how=signal.SIGSTOP)),
    Check("peer-aborts", faults.peer_aborts),
    Check("example-ddp", programs.Example("train_ddp.py --steps 2"), needs_nccl=True),
    Check("example-hsdp", programs.Example("train_hsdp.py --steps 2", ranks=2), needs_nccl=True),
    Check("example-diloco", programs.Example("train_diloco.py --syncs 2 --fp8"), needs_nccl=True),
    Check("demo", programs.demo, needs_nccl=True),
    Check("mixed-precision", programs.Script("mixed_precision"), needs_nccl=True),
    Check("stream", programs.Script("stream", signal="SIGTERM"), needs_nccl=True),
    Check("accelerate", programs.Script("accelerate", warm=True), needs_nccl=True),
    Check("lightning", programs.Script("lightning"), needs_nccl=True),
    Check("trainer", programs.Script("trainer"), needs_nccl=True),
    Check("trainer-fsdp", programs.Script("trainer", ranks=2), needs_nccl=True),
]
