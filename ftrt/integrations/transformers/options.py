"""The options that cannot be honoured, each refused by name before anything is set up."""

import os
from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import DTensor

_USE_FSDP = "to shard a replica, pass fsdp=True and a plain model"


def check(args: Any, model: Any) -> None:
    if refusals := [f"{option}: {advice}" for option, advice in _refusals(args, model)]:
        raise ValueError(f"ftrt's Trainer does not support {'; nor '.join(refusals)}")


def check_dataloader(dataloader: Any) -> None:
    """It may be a subclass's."""
    has_batches = getattr(dataloader, "batch_sampler", None) is not None
    if not (has_batches and hasattr(dataloader, "dataset")):
        raise ValueError(
            "ftrt's Trainer does not support a get_train_dataloader whose result has no dataset "
            "and batch_sampler: return a DataLoader that makes the batches"
        )


def _refusals(args: Any, model: Any) -> Iterator[tuple[str, str]]:
    if args.deepspeed or args.deepspeed_plugin is not None:
        yield "deepspeed", _USE_FSDP
    if args.parallelism_config is not None:
        yield "parallelism_config", _USE_FSDP
    if model is not None and any(isinstance(p, DTensor) for p in model.parameters()):
        yield "a model that is sharded already, as by distributed_config or tp_plan", _USE_FSDP
    if args.fsdp and args.fsdp_config.get("xla"):
        yield "fsdp_config['xla']", "ftrt has no process group for XLA"
    if args.fsdp and int(args.fsdp_config.get("version", 2)) != 2:
        yield "fsdp_config['version'] = 1", "use version 2"
    if args.mixed_precision == "fp8":
        yield "fp8", "its scales would differ between the replicas, so use bf16"
    if args.auto_find_batch_size:
        yield "auto_find_batch_size", "all replicas need the same batches, so give their size"
    if args.accelerator_config.split_batches:
        yield "split_batches", "each batch goes to one rank, so give per_device_train_batch_size"
    if args.train_sampling_strategy == "batch_rebalance":
        yield "batch_rebalance", "it needs a fixed number of ranks, so use group_by_length"
    if not args.dataloader_in_order:
        yield "dataloader_in_order=False", "each batch has its place in a step"
    if args.save_on_each_node:
        yield "save_on_each_node", "one replica saves, to an output_dir that all of them share"
    if args.enable_jit_checkpoint:
        yield "enable_jit_checkpoint", "SIGTERM drains a replica, and an ftrt.Checkpointer saves"
    optim = args.optim.value
    if optim.endswith(("lomo", "layerwise")):
        yield f"optim={optim!r}", "it changes the weights before the replicas agree on the step"
    elif optim.startswith(("galore", "apollo")):
        yield f"optim={optim!r}", "its state holds objects that cannot be sent to a joiner"
    if args.n_gpu > 1:
        yield "DataParallel over several GPUs", "start a rank for each, with `ftrt run`"
    if (ranks := int(os.environ.get("WORLD_SIZE") or 1)) != args.world_size:
        advice = "on CPUs, pass use_cpu=True"
        yield f"WORLD_SIZE={ranks} where Transformers counts {args.world_size}", advice
