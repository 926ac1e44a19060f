"""One rank of torchtitan's own fault-tolerant trainer, on a CPU, recording each step.

Only the missing GPU and the downloads are stood in for. Importing this installs the alias.
"""

import hashlib
import json
import os
import time
import types
from dataclasses import dataclass
from pathlib import Path

import ftrt.compat

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false")
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
ftrt.compat.install()

import torch  # noqa: E402
from torchtitan.tools import utils  # noqa: E402


def nothing(*args, **kwargs):
    pass


# Before the rest of torchtitan copies these names.
utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.get_peak_flops = lambda name: 1e12
utils.device_module = types.SimpleNamespace(
    set_device=nothing,
    synchronize=nothing,
    empty_cache=nothing,
    reset_peak_memory_stats=nothing,
    get_device_name=lambda device: "cpu",
    current_device=lambda: 0,
    memory_stats=lambda device: {},
    get_device_properties=lambda *_: types.SimpleNamespace(total_memory=2**32, name="cpu"),
)
torch.distributed.set_timeout = nothing

import datasets  # noqa: E402
import tokenizers  # noqa: E402
import torchtitan.train  # noqa: E402
from torch.distributed.fsdp import FSDPModule  # noqa: E402
from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.experiments.torchft.llama3 import config_registry  # noqa: E402, F401
from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer  # noqa: E402
from torchtitan.hf_datasets import text_datasets  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402

from ftrt.ckpt.dtensor import local  # noqa: E402

STEPS, KILL_AFTER, SYNC_EVERY = 48, 8, 4
WORDS = [f"w{index}" for index in range(50)]


@dataclass(frozen=True)
class Scene:
    mode: str
    ranks: int
    checkpoints: bool = True
    """Without them, as in its stock configuration, torchtitan registers no state."""

    def __str__(self):
        return f"{self.mode}-{self.ranks}{'' if self.checkpoints else '-stateless'}"


def write_tokenizer(folder):
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", "<unk>", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')


def texts(_):
    rows = [" ".join(WORDS[(7 * row + at) % 50] for at in range(60)) for row in range(2000)]
    return datasets.Dataset.from_dict({"text": rows})


def flags(scene, folder, replica):
    return [
        "--module=torchft.llama3",
        "--config=llama3_torchft_debugmodel",
        *(["--checkpoint.enable", "--checkpoint.interval=1000"] if scene.checkpoints else []),
        "--profiler.no-enable-profiling",
        f"--hf_assets_path={folder}",
        f"--dump_folder={folder}/out",
        "--dataloader.dataset=c4_test",
        f"--training.steps={STEPS}",
        "--training.seq_len=16",
        "--training.local_batch_size=4",
        "--training.disable_cuda_graphs",
        "--training.mixed_precision_param=float32",
        "--parallelism.spmd_backend=partial_dtensor",
        "--comm.train_timeout_seconds=120",
        "--fault_tolerance.process_group=gloo",
        "--fault_tolerance.process_group_timeout_ms=60000",
        f"--fault_tolerance.replica_id={replica}",
        "--fault_tolerance.group_size=2",
        f"--fault_tolerance.semi_sync_method={None if scene.mode == 'hsdp' else scene.mode}",
        f"--fault_tolerance.sync_steps={SYNC_EVERY}",
    ]


def digest(tensors):
    hashed = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        hashed.update(local(tensor.detach()).contiguous().view(-1).view(torch.uint8).numpy())
    return hashed.hexdigest()


def run_rank(scene, folder: Path, replica, life, rank, port, lighthouse):
    """In a forked process. Each step adds a line to REPLICA.LIFE.RANK.jsonl."""
    name = f"{replica}.{life}.{rank}"
    log = os.open(folder / f"{name}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(scene.ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHFT_LIGHTHOUSE=lighthouse)
    os.environ.update(FTRT_REPLICAS="2", FTRT_AUDIT_EVERY="1")
    parse, train = ConfigManager.parse_args, FaultTolerantTrainer.train
    train_step, seen = FaultTolerantTrainer.train_step, {}

    def parse_for_cpu(self):
        config = parse(self, flags(scene, folder, replica))
        layers = config.model_spec.model.layers
        del layers[2:]
        for layer in layers:
            plain = ScaledDotProductAttention.Config()
            plain.sharding_config = layer.attention.inner_attention.sharding_config
            layer.attention.inner_attention = plain
        return config

    def watched_train(self):
        for module in self.model_parts[0].modules():
            if isinstance(module, FSDPModule) and scene.ranks > 1:  # Gloo has no AVG
                module.set_force_sum_reduction_for_comms(True)
        self.optimizers.optimizers[0].register_step_pre_hook(
            lambda inner, *_: seen.update(lr=inner.param_groups[0]["lr"])
        )
        report = self.metrics_processor.log

        def log_loss(step, loss, *args, **kwargs):
            seen.update(loss=loss)
            report(step, loss, *args, **kwargs)

        self.metrics_processor.log = log_loss
        (folder / f"{name}.ready").touch()
        train(self)

    def watched_step(self, batches):
        train_step(self, batches)
        manager, inner = self.ft_manager.manager, self.optimizers.optimizers[0]
        record = seen | {
            "step": self.step,
            "commits": manager.current_step(),
            "replicas": manager.num_participants(),
            "weights": digest(self.model_parts[0].parameters()),
            "optimizer": digest(t for state in inner.state.values() for t in state.values()),
        }
        with open(folder / f"{name}.jsonl", "a") as file:
            print(json.dumps(record), file=file)
        if (replica, life, self.step) == (1, 0, KILL_AFTER):
            time.sleep(3600)
        if replica == 0 and self.step >= KILL_AFTER + 5 and record["replicas"] < 2:
            while len(list(folder.glob("1.1.*.ready"))) < scene.ranks:  # do not finish alone
                time.sleep(0.05)
            time.sleep(1)

    text_datasets.DATASETS["c4_test"].loader = texts
    ConfigManager.parse_args = parse_for_cpu
    FaultTolerantTrainer.train, FaultTolerantTrainer.train_step = watched_train, watched_step
    torchtitan.train.main()
