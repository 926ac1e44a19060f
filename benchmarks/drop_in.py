"""One script, examples/train_torchft_api.py, unchanged on both libraries."""

import json
import subprocess
import sys

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.jobs import Job

SCRIPT = harness.ROOT / "examples" / "train_torchft_api.py"


def weights(library: str) -> list[float]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1"]
    script = ["-m", "ftrt.compat", SCRIPT] if library == "ftrt" else [SCRIPT]
    with Job(library, min_replicas=2) as job:
        variables = {"TORCHFT_LIGHTHOUSE": job.address, "NUM_REPLICA_GROUPS": "2"}
        replicas = [
            subprocess.Popen(
                [*torchrun, *script],
                env=harness.environment(library) | variables | {"REPLICA_GROUP_ID": str(index)},
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            for index in range(2)
        ]
        outputs = [replica.communicate(timeout=120)[0] for replica in replicas]
    return json.loads(outputs[0].partition("step 20 weights ")[2])


def run(quick: bool = False) -> list[Row]:
    gap = max(abs(a - b) for a, b in zip(weights("ftrt"), weights("torchft"), strict=True))
    measure = "Largest difference in the weights after 20 steps (float64)"
    return [Row(measure, f"{gap:.1g}", "torchft", target="≤ 1e-12", met=gap <= 1e-12)]


if __name__ == "__main__":
    harness.main(run)
