"""A small job for LocalSGD and DiLoCo, and the papers' algorithms in one process."""

import copy
from dataclasses import dataclass, field
from datetime import timedelta

import torch
from torch import nn

import ftrt

OUTER_LR, OUTER_MOMENTUM = 0.7, 0.9


def new_model(seed=0):
    generator = torch.Generator().manual_seed(seed)  # the global one is shared between threads
    model = nn.Sequential(
        nn.Sequential(nn.Linear(5, 9), nn.Tanh()),
        nn.Sequential(nn.Linear(9, 7), nn.Tanh()),
        nn.Linear(7, 3),
    )
    for parameter in model.parameters():
        parameter.data.uniform_(-0.5, 0.5, generator=generator)
    return model


def new_inner(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def new_outer(module):
    return torch.optim.SGD(module.parameters(), OUTER_LR, OUTER_MOMENTUM, nesterov=True)


def split(model, count):
    return {1: [model], 2: [model[:2], model[2]], 3: list(model)}[count]


def batch(replica, index):
    generator = torch.Generator().manual_seed(1000 * replica + index)
    return torch.randn(4, 5, generator=generator), torch.randn(4, 3, generator=generator)


def inner_step(model, inner, replica, index):
    x, y = batch(replica, index)
    inner.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    inner.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def new_manager(lighthouse, replica, model, inner, **options):
    options.setdefault("timeout", timedelta(seconds=30))
    options.setdefault("state", {"model": model, "inner": inner})
    return ftrt.Manager(lighthouse_addr=lighthouse, replica_id=f"r{replica}", **options)


@dataclass
class Plan:
    fragments: int = 1
    period: int = 3
    """Inner steps from one fragment's sync to the next one's."""
    delay: int = 0
    alpha: float = 0.0
    shared_outer: bool = False
    options: dict = field(default_factory=dict)

    def diloco(self, manager, model, inner, on_sync=lambda *sync: None):
        """`on_sync` gets the manager's step, the fragment, its global values and its momentum."""
        pieces = split(model, self.fragments)
        outers = [new_outer(model)] if self.shared_outer else [new_outer(p) for p in pieces]

        def record(outer, *_):
            (index,) = [
                index
                for index, piece in enumerate(pieces)
                if outer is outers[index % len(outers)]
                and next(piece.parameters()).grad is not None
            ]
            own = list(pieces[index].parameters())
            momentum = flat(outer.state[parameter]["momentum_buffer"] for parameter in own)
            on_sync(manager.current_step(), index, flat(own), momentum)

        for outer in outers:
            outer.register_step_post_hook(record)
        return ftrt.DiLoCo(
            manager,
            pieces,
            inner,
            outers[0] if self.shared_outer else outers,
            self.period * self.fragments,
            fragment_sync_delay=self.delay,
            fragment_update_alpha=self.alpha,
            **self.options,
        )


class Reference:
    """Algorithm 2 of Streaming DiLoCo; with one fragment, Algorithm 1 of DiLoCo."""

    def __init__(self, plan, replicas):
        self.plan, self.syncs, self.replicas = plan, [], {}
        for replica in range(replicas):
            model = new_model()
            self.replicas[replica] = model, new_inner(model)
        self._taken = dict.fromkeys(self.replicas, 0)
        self._global = [flat(piece.parameters()) for piece in split(new_model(), plan.fragments)]
        self._momentum = [torch.zeros_like(values) for values in self._global]

    def local(self, replica):
        return flat(self.replicas[replica][0].parameters())

    def join(self, replica, donor):
        self.replicas[replica], self._taken[replica] = copy.deepcopy(self.replicas[donor]), 0

    def run(self, syncs=1, fails=False, loses=None):
        """A sync that `loses` a replica is repeated by the others, with no delay."""
        plan = self.plan
        for _ in range(syncs):
            index = len(self.syncs) % plan.fragments
            self.train(plan.period - plan.delay)
            delta = self._pseudo_gradient(index)
            self.train(plan.delay)
            if loses is not None:
                del self.replicas[loses]
                delta = self._pseudo_gradient(index)
            if not fails:
                momentum = self._momentum[index] = OUTER_MOMENTUM * self._momentum[index] + delta
                values = self._global[index] - OUTER_LR * (delta + OUTER_MOMENTUM * momentum)
                self._global[index] = values
                self.syncs.append((len(self.syncs) + 1, index, values, momentum))
            alpha = 0 if fails else plan.alpha
            for own in self._pieces(index):
                merged = alpha * flat(own) + (1 - alpha) * self._global[index]
                nn.utils.vector_to_parameters(merged, own)
        return self

    def train(self, steps):
        for replica, (model, inner) in self.replicas.items():
            for _ in range(steps):
                inner_step(model, inner, replica, self._taken[replica])
                self._taken[replica] += 1

    def _pieces(self, index):
        models = [model for model, _ in self.replicas.values()]
        return [list(split(model, self.plan.fragments)[index].parameters()) for model in models]

    def _pseudo_gradient(self, index):
        return torch.stack([self._global[index] - flat(own) for own in self._pieces(index)]).mean(0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
