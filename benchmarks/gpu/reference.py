"""The model and the batches of the training checks, and the same training in one CPU process."""

import copy

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

STEPS, KILLED_AT = 7, 3
INNER_STEPS = 2


def new_model() -> nn.Sequential:
    """Half of it still fills two buckets, so that one starts during the backward pass."""
    torch.manual_seed(0)
    layers = nn.Linear(16, 730), nn.Tanh(), nn.Linear(730, 730), nn.Tanh(), nn.Linear(730, 4)
    model = nn.Sequential(*layers)
    model.register_buffer("constant", torch.arange(3))
    return model


def inner_optimizer(model: nn.Module, algorithm: str) -> torch.optim.Optimizer:
    # Replicas that train apart would each have a momentum of their own, which a kill loses.
    momentum = 0.9 if algorithm in ("ddp", "hsdp") else 0.0
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=momentum)


def outer_optimizer(model: nn.Module, algorithm: str) -> torch.optim.Optimizer:
    if algorithm == "local_sgd":  # which is what averaging the parameters comes to
        return torch.optim.SGD(model.parameters(), lr=1.0)
    return torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.5, nesterov=True)


def loss(model: nn.Module, device: torch.device, step: int, replica: int, part: int) -> Tensor:
    generator = torch.Generator().manual_seed((step * 10 + replica) * 10 + part)
    batch = torch.randn(8, 16, generator=generator).to(device, non_blocking=True)
    return (model(batch) - batch[:, :4]).square().mean()


def loss_apart(model: nn.Module, device: torch.device, step: int, replica: int, index: int):
    """The killed replica's inner steps are lost, so in that sync they are the survivor's."""
    return loss(model, device, step, 0 if step == KILLED_AT else replica, index)


def error_of(parameters: Tensor, algorithm: str, survivor_alone: bool) -> float:
    """How far they are from those of plain PyTorch, as a part of how far training moved those."""
    model = new_model()
    initial = flat(model)
    if algorithm in ("ddp", "hsdp"):
        _train_together(model, algorithm, survivor_alone)
    else:
        _train_apart(model, algorithm)
    return distance(parameters, flat(model), initial)


def distance(parameters: Tensor, right: Tensor, initial: Tensor) -> float:
    """From the right ones, as a part of how far those have moved."""
    return float((parameters - right).norm() / (right - initial).norm())


def flat(model: nn.Module) -> Tensor:
    wholes = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return torch.cat([whole.detach().cpu().flatten() for whole in wholes])


def _train_together(model: nn.Module, algorithm: str, survivor_alone: bool) -> None:
    optimizer, cpu = inner_optimizer(model, algorithm), torch.device("cpu")
    for step in range(STEPS):
        replicas = range(1 if survivor_alone and step >= KILLED_AT else 2)
        ranks = range(2 if algorithm == "hsdp" else 1)
        losses = [loss(model, cpu, step, replica, rank) for replica in replicas for rank in ranks]
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()


def _train_apart(model: nn.Module, algorithm: str) -> None:
    outer, cpu = outer_optimizer(model, algorithm), torch.device("cpu")
    for step in range(STEPS):
        replicas = [copy.deepcopy(model) for _ in range(2)]
        for replica, own in enumerate(replicas):
            inner = inner_optimizer(own, algorithm)
            for index in range(INNER_STEPS):
                inner.zero_grad()
                loss_apart(own, cpu, step, replica, index).backward()
                inner.step()
        for shared, *own in zip(*(m.parameters() for m in (model, *replicas)), strict=True):
            shared.grad = (shared - torch.stack(own).mean(0)).detach()
        outer.step()
