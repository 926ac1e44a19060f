"""An Accelerate loop, made fault tolerant. docs/accelerate.md says what changed, and why.

    pip install '.[accelerate]'
    ftrt run --replicas 3 examples/train_accelerate.py --out run1

Kill any replica while it runs: the losses and the weights are those of one plain process.
"""

import argparse

import torch
from accelerate import Accelerator
from torch.utils.data import Subset

import ftrt
from ftrt.launch.demo_model import CONTEXT, CharDataset, CharTransformer, load_text, loss_fn

parser = argparse.ArgumentParser()
parser.add_argument("--text", metavar="FILE", help="default: Python's language reference")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--batches-per-step", type=int, default=6, help="in the whole job")
parser.add_argument("--mixed-precision", choices=["no", "bf16", "fp16"])
parser.add_argument("--out", default="accelerate_run", metavar="DIR")
args = parser.parse_args()

accelerator = Accelerator(
    mixed_precision=args.mixed_precision,
    cpu=not torch.accelerator.is_available(),  # or several ranks on CPUs would not meet
    step_scheduler_with_optimizer=False,  # or the schedule would step once for each rank
)
# Variables can turn these on too.
if accelerator.distributed_type in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA"):
    parser.error(f"{accelerator.distributed_type.value} is not supported")
if accelerator.gradient_accumulation_steps != 1:
    parser.error("gradient_accumulation_steps is not supported: use --batches-per-step")

torch.manual_seed(0)
text = CharDataset(load_text(args.text))
starts = range(0, len(text), CONTEXT)
cut = len(starts) * 19 // 20
training, held_out = Subset(text, starts[:cut]), Subset(text, starts[cut:])

# evaluation_mode only leaves PyTorch's DDP out: the model gets its device and its autocast.
net = accelerator.prepare_model(CharTransformer(text.vocabulary_size), evaluation_mode=True)
adam = torch.optim.AdamW(net.parameters(), lr=3e-3)
state = {"model": net, "optim": adam}
if accelerator.scaler is not None:
    state["scaler"] = accelerator.scaler


def loss_of(model, batch):
    x, y = (tensor.to(accelerator.device) for tensor in batch)
    return loss_fn(model(x), y)


def score(batch):
    return {"loss": loss_of(net, batch) * len(batch[0]), "samples": len(batch[0])}


with ftrt.Manager(state=state) as manager:
    model = ftrt.DistributedDataParallel(manager, net)
    loader = ftrt.ElasticLoader(
        manager, training, args.batch_size, args.batches_per_step, args.epochs
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: 1 - step / len(loader))
    manager.register_state_dict_fn("schedule", schedule.load_state_dict, schedule.state_dict)
    optimizer, schedule = accelerator.prepare(adam, schedule)
    ftrt.Checkpointer(manager, f"{args.out}/checkpoints", every=100)

    for share in loader:  # one attempt at one step
        optimizer.zero_grad()
        for batch in share:  # this rank's part of the step's batches
            loss = loss_of(model, batch)
            share.record(loss=loss)
            accelerator.backward(loss)
        if not manager.should_commit():
            continue
        accelerator.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        if not optimizer.step_was_skipped:
            schedule.step()
        accelerator.print(f"step {manager.current_step()}  loss {share.means['loss']:.6f}")

    net.eval()
    sums = ftrt.evaluate(manager, held_out, args.batch_size, score)
    accelerator.print(f"held-out loss {sums['loss'] / sums['samples']:.6f}")
    manager.once(lambda: accelerator.save_model(net, args.out))
