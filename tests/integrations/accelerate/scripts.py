"""examples/train_accelerate.py, and the ordinary Accelerate loop that it must equal."""

import contextlib
import io
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, Subset

import ftrt
from ftrt.launch.demo_model import CONTEXT, CharDataset, CharTransformer, load_text, loss_fn
from ftrt.train.data.plan import Plan
from tests.support.waiting import wait_until

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_accelerate.py"
BATCH_SIZE, PER_STEP, EPOCHS = 4, 4, 4
KILLED_AT = 3


def _choose_dtype(precision):
    torch.set_default_dtype(torch.float64 if precision == "no" else torch.float32)


def stock(text, precision):
    _choose_dtype(precision)
    accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=PER_STEP)
    torch.manual_seed(0)
    text = CharDataset(load_text(text))
    starts = range(0, len(text), CONTEXT)
    cut = len(starts) * 19 // 20
    assert cut % (BATCH_SIZE * PER_STEP) == 0, "Accelerate gives a short step less weight"
    plan = Plan(cut, cut, 1, True, 0, False)
    order = [starts[index] for epoch in range(EPOCHS) for index in plan.indices(epoch, 0)]
    loader = DataLoader(Subset(text, order), BATCH_SIZE)
    net = CharTransformer(text.vocabulary_size)
    adam, steps = torch.optim.AdamW(net.parameters(), lr=3e-3), len(loader) // PER_STEP
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: 1 - step / steps)
    net, optimizer, loader, schedule = accelerator.prepare(net, adam, loader, schedule)
    losses = []
    for x, y in loader:
        with accelerator.accumulate(net):
            losses.append(loss := loss_fn(net(x), y))
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    x, y = next(iter(DataLoader(Subset(text, starts[cut:]), len(starts))))
    means = torch.stack(losses).view(steps, PER_STEP).mean(1).tolist()
    losses = dict(enumerate(means, 1)) | {"held-out": loss_fn(net(x), y).item()}
    return {"weights": net.state_dict(), "losses": losses}


def example(text, precision):
    """The first replica dies in a step. The others wait for it to come back."""
    restarted, losses = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), {}
    shares, backward = ftrt.ElasticLoader.__iter__, Accelerator.backward
    manager = None

    def announce(loader):
        nonlocal manager
        manager = sys._getframe(1).f_globals["manager"]
        if restarted:
            Path("back").touch()
        return shares(loader)

    def backward_or_die(accelerator, loss):
        step = manager.current_step()
        if step == KILLED_AT and os.environ["REPLICA_GROUP_ID"] == "0" and not restarted:
            os.kill(os.getpid(), signal.SIGKILL)
        if step > KILLED_AT and manager.num_participants() < int(os.environ["FTRT_REPLICAS"]):
            wait_until(Path("back").exists)
            time.sleep(min(0.01 * 2 ** (step - KILLED_AT), 2))  # the job must outlast its return
        backward(accelerator, loss)

    def note(_, line):
        words = line.split()
        losses[int(words[1]) if words[0] == "step" else words[0]] = float(words[-1])

    ftrt.ElasticLoader.__iter__ = announce
    Accelerator.backward, Accelerator.print = backward_or_die, note
    _choose_dtype(precision)
    sizes = {"batch-size": BATCH_SIZE, "batches-per-step": PER_STEP, "epochs": EPOCHS}
    flags = sizes | {"text": text, "mixed-precision": precision, "out": "out"}
    sys.argv[1:] = [f"--{name}={value}" for name, value in flags.items()]
    return {"weights": runpy.run_path(str(EXAMPLE))["net"].state_dict(), "losses": losses}


def complaint(variables):
    os.environ.update(variables)
    sys.argv[1:] = []
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.suppress(SystemExit):
        runpy.run_path(str(EXAMPLE))
    return said.getvalue()
