"""A step of ftrt's Trainer on two replicas, over the stock Trainer's under DDP on two ranks."""

import itertools
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import harness
from benchmarks.harness import Row

# Name, width, layers, tokens in a sample, steps.
CASES = [("9M parameters", 384, 4, 64, 20), ("0.2M parameters", 64, 2, 32, 200)]
WARM_UP, WORDS, BATCH_SIZE, BATCHES_PER_PROCESS, TARGET = 3, 512, 4, 2, 1.05


def _train(library: str, case: int, divisor: int) -> None:
    """Prints the median time from the end of one step to the end of the next."""
    import torch
    import transformers

    import ftrt.integrations.transformers

    _, width, layers, tokens, steps = CASES[case]
    steps, ends = WARM_UP + steps // divisor, []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    rows = torch.randint(WORDS, (steps * 2 * BATCHES_PER_PROCESS * BATCH_SIZE, tokens))
    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            # A step of the stock Trainer has these batches in each rank; ours, in the whole job.
            gradient_accumulation_steps=BATCHES_PER_PROCESS * (2 if library == "ftrt" else 1),
            ddp_find_unused_parameters=False,  # the stock Trainer's faster setting
            logging_steps=10,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = (ftrt.integrations.transformers if library == "ftrt" else transformers).Trainer(
            transformers.LlamaForCausalLM(config),
            args,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            callbacks=[Clock],
        )
        trainer.train()
    assert len(ends) == steps, "the two must train the same steps"
    # The second replica may spend the first step on loading the state.
    assert library != "ftrt" or trainer.manager.batches_committed() >= 2 * steps - 1
    times = [end - start for start, end in itertools.pairwise(ends[WARM_UP - 1 :])]
    print(f"seconds a step: {statistics.median(times)}", flush=True)


def _seconds_a_step(library: str, case: int, divisor: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = {
        "ftrt": "ftrt run --replicas 2 --max-restarts 0",
        "stock": f"torch.distributed.run --nproc-per-node 2 --master-port {port}",
    }[library]
    done = subprocess.run(
        [sys.executable, "-m", *launcher.split(), __file__, library, str(case), str(divisor)],
        env=harness.environment("ftrt") | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return max(map(float, re.findall(r"seconds a step: ([\d.]+)", done.stdout)))


def run(quick: bool = False) -> list[Row]:
    rows = []
    for case, (name, *_) in enumerate(CASES):
        samplers = {
            library: lambda library=library, case=case: _seconds_a_step(
                library, case, 10 if quick else 1
            )
            for library in ("stock", "ftrt")
        }
        stock, ours = harness.paired(samplers, 1 if quick else 4).values()
        rows.append(
            Row(
                f"A step of the Trainer over the stock one's, a Llama of {name}",
                f"{ours * 1e3:.1f} ms",
                f"the stock Trainer under DDP {stock * 1e3:.1f} ms",
                f"{ours / stock:.2f}",
                f"≤ {TARGET}",
                ours / stock <= TARGET,
            )
        )
    return rows


if __name__ == "__main__":
    if sys.argv[1:2] in (["stock"], ["ftrt"]):
        _train(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        harness.main(run)
