"""Training through a kill, and NCCL's ways to fail, on the simulated device.

A check fails on any access that no wait orders, on a result that is not plain PyTorch's, and on a
step that makes the host wait too often.
"""

import pytest

from benchmarks.gpu.runner import PASSED
from tests.accelerator import rehearsal


@pytest.mark.parametrize(
    "name",
    [
        "collectives",
        "transports",
        "ddp",
        "ddp-fp8",
        "ddp-from-disk",
        "ddp-mends",
        "hsdp",
        "hsdp-mends",
        "hsdp-offload",
        "diloco",
        "diloco-fp8",
        "local-sgd",
        "frozen",
        "peer-aborts",
        "example-ddp",
        "mixed-precision",
    ],
)
def test_a_check_of_the_gpu_command_passes(name, processes, tmp_path):
    outcome = processes.start(rehearsal.check, name, tmp_path).result()
    assert outcome.verdict == PASSED, outcome.detail
