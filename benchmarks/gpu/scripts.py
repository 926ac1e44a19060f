"""Scripts as users write them. Each trains with ftrt, or with `stock` as it would without.

Their labels are random, so every batch moves the weights its own way, and a lost one shows.
"""

import os
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import ftrt
from benchmarks.gpu.victim import Victim

STEPS, PER_STEP, BATCH_SIZE = 24, 4, 4
_WORDS, _LENGTH, _WIDTH = 64, 16, 64
_SGD = {"lr": 0.05, "momentum": 0.9}
_ON_GPU = torch.accelerator.is_available()
_DEVICE = "cuda" if _ON_GPU else "cpu"
_HALF = torch.float16 if _ON_GPU else torch.bfloat16


def _samples() -> Tensor:
    shape = (STEPS * PER_STEP * BATCH_SIZE, _LENGTH)
    return torch.randint(_WORDS, shape, generator=torch.Generator().manual_seed(0))


class _Net(nn.Sequential):
    def __init__(self, dropout: float = 0.0) -> None:
        hidden = nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Dropout(dropout)
        super().__init__(nn.Embedding(_WORDS, _WIDTH), *hidden, nn.Linear(_WIDTH, _WORDS))

    def forward(self, tokens: Tensor) -> Tensor:
        logits = super().forward(tokens[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def _stock_shares() -> Iterator[tuple[Tensor, ...]]:
    return (step.chunk(PER_STEP) for step in _samples().chunk(STEPS))


def mixed_precision(victim: Victim, stock: bool) -> nn.Module:
    """Autocast, a GradScaler that meets an overflow, a fused optimizer and pinned batches."""
    net = victim.watch(_Net()).to(_DEVICE)
    sgd = torch.optim.SGD(net.parameters(), **_SGD, fused=True)
    scaler = torch.amp.GradScaler(_DEVICE, init_scale=1024, growth_interval=5)

    def train(model, optimizer, shares, step_now, parts):
        for index, share in enumerate(shares):
            optimizer.zero_grad()
            for batch in share:
                with torch.autocast(_DEVICE, _HALF):
                    loss = model(batch.to(_DEVICE, non_blocking=True)) / parts
                scaler.scale(loss * (1e38 if step_now(index) == 1 else 1)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

    if stock:
        train(net, sgd, _stock_shares(), lambda index: index, PER_STEP)
        return net
    with ftrt.Manager(state={"model": net, "sgd": sgd, "scaler": scaler}) as manager:
        victim.follow(lambda: manager)
        options = {"shuffle": False, "num_workers": 1, "pin_memory": _ON_GPU}
        loader = ftrt.ElasticLoader(manager, _samples(), BATCH_SIZE, PER_STEP, **options)
        model, optimizer = ftrt.DistributedDataParallel(manager, net), ftrt.Optimizer(manager, sgd)
        train(model, optimizer, loader, lambda _: manager.current_step(), 1)
    return net


def stream(victim: Victim, stock: bool) -> nn.Module:
    """A compiled model with dropout. Its draws are ftrt's, so `stock` is a lone replica."""
    net = victim.watch(_Net(dropout=0.3)).to(_DEVICE)
    for layer in net:
        layer.compile(backend="inductor" if _ON_GPU else "aot_eager")
    sgd = torch.optim.SGD(net.parameters(), **_SGD)
    with ftrt.Manager(state={"model": net, "sgd": sgd}) as manager:
        victim.follow(lambda: manager)
        model, optimizer = ftrt.DistributedDataParallel(manager, net), ftrt.Optimizer(manager, sgd)
        for share in ftrt.StreamLoader(manager, _lane, BATCH_SIZE, PER_STEP):
            optimizer.zero_grad()
            for batch in share:
                model(batch.to(_DEVICE)).backward()
            optimizer.step()
    return net


def _lane(lane: int, lanes: int) -> Iterator[Tensor]:
    yield from _samples()[lane::lanes]


def accelerate(victim: Victim, stock: bool) -> nn.Module:
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="fp16" if _ON_GPU else "bf16", cpu=not _ON_GPU)
    net = accelerator.prepare_model(victim.watch(_Net()), evaluation_mode=True)
    sgd = torch.optim.SGD(net.parameters(), **_SGD)

    def train(model, shares, commits, parts):
        optimizer = accelerator.prepare(sgd)
        for share in shares:
            optimizer.zero_grad()
            for batch in share:
                accelerator.backward(model(batch.to(accelerator.device)) / parts)
            if commits():
                accelerator.clip_grad_norm_(net.parameters(), 1.0)
                optimizer.step()

    if stock:
        train(net, _stock_shares(), lambda: True, PER_STEP)
        return net
    state = {"model": net, "sgd": sgd} | ({"scaler": accelerator.scaler} if _ON_GPU else {})
    with ftrt.Manager(state=state) as manager:
        victim.follow(lambda: manager)
        loader = ftrt.ElasticLoader(manager, _samples(), BATCH_SIZE, PER_STEP, shuffle=False)
        train(ftrt.DistributedDataParallel(manager, net), loader, manager.should_commit, 1)
    return net


def lightning(victim: Victim, stock: bool) -> nn.Module:
    import lightning as L

    from ftrt.integrations.lightning import Strategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = victim.watch(_Net())

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch), on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.net(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), **_SGD)

    trainer = L.Trainer(
        strategy="auto" if stock else Strategy(),
        precision="16-mixed" if _ON_GPU else "bf16-mixed",
        accumulate_grad_batches=PER_STEP,
        gradient_clip_val=1.0,
        max_epochs=1,
        logger=L.pytorch.loggers.CSVLogger("."),
        enable_progress_bar=False,
    )
    victim.follow(lambda: trainer.strategy.manager)
    loaders = DataLoader(_samples(), BATCH_SIZE), DataLoader(_samples()[:8], BATCH_SIZE)
    trainer.fit(module := Module(), *loaders)
    return module.net


def trainer(victim: Victim, stock: bool) -> nn.Module:
    """A replica of several ranks shards the model."""
    import transformers

    import ftrt.integrations.transformers

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=_WORDS, num_hidden_layers=2, **sizes)
    args = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=PER_STEP // ranks,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=_SGD["lr"],
        fp16=_ON_GPU,
        fsdp=ranks > 1,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=not _ON_GPU,
    )
    samples = [{"input_ids": row, "labels": row} for row in _samples()]
    net = victim.watch(transformers.LlamaForCausalLM(config))
    kind = (transformers if stock else ftrt.integrations.transformers).Trainer
    made = kind(net, args, train_dataset=samples, eval_dataset=samples[:32])
    victim.follow(lambda: made.manager)
    made.train()
    return net


if __name__ == "__main__":
    name, *how = sys.argv[1:]
    torch.manual_seed(0)
    victim = Victim(*how)
    victim.save(globals()[name](victim, stock=not how))
